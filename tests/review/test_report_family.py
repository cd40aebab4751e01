"""What the report says of nested runs and parallel calls."""

import re

import pytest
from review import families
from review.reporting import JOURNAL, REPORT, report, words


def rows(agent):
    """The words in each row of an agent's timeline, without the times."""
    articles = REPORT.read_text(encoding="utf-8").split('<article class="run"')
    article = next(each for each in articles if f"<h2><bdi>{agent}<" in each)
    found = re.findall(r'<a class="(?:row|branch)\b.*?</a>', article, flags=re.DOTALL)
    return [re.sub(r" [\d.]+ m?s\b| , flagged", "", words(row)) for row in found]


def test_the_tree_has_each_nested_run_under_its_call_with_sums():
    families.planner(JOURNAL)
    said = report()
    assert rows("planner") == [
        "Turn 1 find_flights, find_hotels 932,500 $0.9325",
        "gpt-4o 62,500 $0.0625",
        "find_flights 610,000 $0.6100",
        "flights 610,000 $0.6100",
        "Turn 1 check_fare 365,000 $0.3650",
        "gpt-4o 245,000 $0.2450",
        "check_fare 120,000 $0.1200",
        "checker 120,000 $0.1200",
        "Turn 1 final 120,000 $0.1200",
        "Turn 2 final 245,000 $0.2450",
        "find_hotels 260,000 $0.2600",
        "hotels 260,000 $0.2600",
        "Turn 1 final 260,000 $0.2600",
        "Turn 2 final 62,500 $0.0625",
    ]
    assert "Cost $0.9950 Without 3 nested runs $0.1250" in said
    assert "Tokens 1,700,000 Cost $1.70" in said


def test_a_cost_that_is_unknown_is_said_at_each_level():
    families.planner(JOURNAL, checker_model="house-model")
    assert "Cost at least $0.8750" in report()
    assert {"checker 120,000 unknown", "flights 610,000 ≥ $0.4900"} <= set(rows("planner"))


@pytest.mark.parametrize("chosen", ["--agent=planner", "--agent=checker", "--tool=check_fare"])
def test_a_filter_that_keeps_one_member_keeps_the_family(chosen):
    families.planner(JOURNAL)
    said = report(chosen, "--limit=1")
    assert "Tokens 995,000 Cost $0.9950" in said
    assert [rows(agent) != [] for agent in ("planner", "flights", "checker", "hotels")] == [True] * 4
    assert "loner" not in said


def test_each_parallel_call_has_its_own_row_and_its_own_model_call():
    families.parallel(JOURNAL)
    said, found = report(), rows("analyst")
    assert "visa failed" in found
    for tool, figures in (("reviews", "300,000 $0.3000"), ("weather", "20,000 $0.0200")):
        assert found[found.index(f"{tool} {figures}") + 1] == f"gpt-4o {figures}"
    owners = re.findall(r"Action (\w+) (?:(?!Action).)*?Its model call [^$]*(\S+)", said)
    assert owners == [("reviews", "$0.3000"), ("weather", "$0.0200")]


def test_a_tool_that_nothing_watched_is_given_no_time():
    families.unwatched(JOURNAL)
    assert "Action locate read from the conversation not timed" in report()
    assert "web_search by provider not timed" in rows("forecaster")
    page = REPORT.read_text(encoding="utf-8")
    bars = re.findall(r'<rect class="is-(chat|untimed)" x="([\d.]+)%"', page)
    assert bars[-2:] == [("chat", bars[-1][1]), ("untimed", bars[-1][1])]
