"""A rule that is added to the table, and nowhere else, works from end to end."""

import json
import runpy
from pathlib import Path

import pytest
from support.loops import native_loop
from support.model import Model

import turnspan
from turnspan._checks.rules import RULES, Checker, Rule, Threshold, tuned
from turnspan._model.facts import ActionFacts, TurnFacts
from turnspan._offline import cli

GRAFANA = Path(__file__).parents[2] / "grafana"


def long_answer(turn, most_words, memory):
    words = len((turn.answer or "").split())
    return f"the answer has {words} words" if words > most_words else None


@pytest.fixture(autouse=True)
def listed():
    RULES.append(
        rule := Rule("long_answer", long_answer, threshold=Threshold(4), is_serious=True, needs=("answer",))
    )
    yield
    RULES.remove(rule)


def solve():
    turnspan.agent("solve")(native_loop)(Model("It has shipped at long last.").client())


def audited(capsys, **settings):
    turnspan.instrument(journal="journal", console=False, **settings)
    solve()
    turnspan.uninstrument()
    cli.main(["audit", "--journal", "journal", "--json"])
    [report] = json.loads(capsys.readouterr().out)
    return report


def test_it_flags_a_turn(traced):
    solve()

    [turn] = traced.spans().turns
    assert turn.flags == {"long_answer"}
    assert [event["react.flag_reason"] for _, event in turn.events] == ["the answer has 6 words"]


def test_the_settings_tune_it(traced):
    with pytest.raises(ValueError, match="long_answer takes a whole number from 2"):
        turnspan.instrument(flags="long_answer=0.5")
    turnspan.instrument(flags="long_answer=6")
    solve()

    assert traced.spans().turns[0].flags == set()


def test_an_audit_applies_it_and_weighs_it(capsys):
    report = audited(capsys, flags="long_answer=off")
    assert [finding["rule"] for finding in report["findings"]] == ["long_answer"]
    assert report["priority_reason"].startswith("long_answer fired")


def test_an_audit_says_what_it_lacks(capsys):
    assert (
        audited(capsys, content="thought")["not_checked"]["long_answer"]
        == "content was not recorded (answer)"
    )


def test_the_dashboards_offer_it(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(GRAFANA)
    runpy.run_path(str(GRAFANA / "generate.py"))["main"](tmp_path)
    assert ",long_answer," in (tmp_path / "turns.json").read_text()


@pytest.mark.parametrize(
    ("seconds", "order"), [(1, ["tool_error", "tool_timeout"]), (9, ["tool_timeout", "tool_error"])]
)
def test_flags_come_by_action_from_the_last_and_then_by_the_table(seconds, order):
    actions = [ActionFacts("first", known=False), ActionFacts("second", error="Timeout", seconds=seconds)]
    turn = TurnFacts(1, "action", actions=actions, expects_thought=True, dropped_messages=1)

    fired = Checker(tuned({"tool_timeout": 5})).check(turn)
    assert list(fired) == [*order, "unknown_tool", "empty_thought", "history_dropped"]
    assert fired["tool_timeout"] == "second timed out"
