"""Which runs an audit says to read first, and from which turn."""

from collections import Counter
from pathlib import Path

import pytest
from review.auditing import audit, recording, reports, solve
from support.wire import call

import turnspan
from turnspan._offline.audit.priority import lengths_of

TOOLS = {"lookup": lambda **given: "found", "refund": lambda order, **more: {"7": "ok", "8": "ok"}[order]}
LOOK, RIGHT, WRONG = call("lookup", order="7"), call("refund", order="7"), call("refund", order="8")
BY_TASK = ("--siblings", "tag:task", "--policy", "policy.toml")


@pytest.fixture(autouse=True)
def policy():
    Path("policy.toml").write_text("[tools.refund]\nwrites = true")


def attempt(name, *replies, task="a", answer="Done.", tools=TOOLS):
    with turnspan.context(tags={"task": task}, conversation_id=task):
        solve(*replies, answer, name=name, question=f"Orders 7, 8 and 9: do {task}.", **tools)


def ranked(capsys, *words):
    return {report["agent"]: report for report in reports(capsys, *words)}


@pytest.mark.parametrize("key", ["conversation", "question", "tag:task"])
def test_the_run_that_wrote_something_else_comes_first(capsys, key):
    with recording():
        attempt("odd", RIGHT, WRONG)
        attempt("long", LOOK, call("lookup", order="8"), RIGHT)
        attempt("short", RIGHT)
        attempt("alone", WRONG, task="b")
    words = ("--siblings", key, "--policy", "policy.toml")
    found = ranked(capsys, *words)
    assert list(found) == ["odd", "long", "short", "alone"]
    assert [report["read_from_turn"] for report in found.values()] == [2, 3, 1, 1]
    status, out, _ = audit(capsys, *words)
    assert out.splitlines()[:3] == [
        f"{found['odd']['run_id'][:8]}  priority 1.31  odd, 3 turns, final",
        "  why: its writes differ from those of 2 of 2 siblings; 3 turns",
        "  most suspect is turn 2: refund is its least shared write, made by 0 of 2 siblings",
    ]
    assert (status, "No findings in 4 runs." in out, "first finding" in out) == (0, True, False)
    assert f"1 run had no sibling by {key}." in out


def test_with_no_options_only_runs_with_findings_are_listed_and_count_towards_the_limit(capsys):
    with recording():
        attempt("failing", call("refund", order="9"), answer="Sorry.")
        attempt("long", LOOK, RIGHT, WRONG)
    found = ranked(capsys)
    assert list(found) == ["long", "failing"]
    assert (found["long"]["read_from_turn"], found["long"]["findings"]) == (4, [])
    out = audit(capsys, "--limit", "1")[1]
    assert out.startswith(found["failing"]["run_id"][:8])
    assert found["long"]["run_id"][:8] not in out
    assert "--limit 0" not in out


def test_a_write_counts_if_it_worked_however_it_was_spelt_and_as_often_as_it_was_made(capsys):
    tools = {**TOOLS, "refund": turnspan.tool(TOOLS["refund"], name="refund", writes=True)}
    plain, respelt = call("refund", order="7", amount=5), call("refund", amount=5.0, order="7")
    with recording():
        attempt("plain", plain, tools=tools)
        attempt("retried", call("refund", order="9"), respelt, tools=tools)
        attempt("twice", plain, plain, tools=tools)
    found = ranked(capsys, "--siblings", "tag:task")
    assert [(name, report["read_from_turn"]) for name, report in found.items()] == [
        ("twice", 2),
        ("retried", 2),
        ("plain", 1),
    ]
    assert "1 of 2 siblings" in found["retried"]["priority_reason"]


@pytest.mark.parametrize("others_write", [False, True])
def test_with_no_writes_the_answers_are_compared(capsys, others_write):
    with recording():
        for name, answer in (("odd", "Lyon"), ("one", "Paris"), ("two", "paris.")):
            attempt(name, LOOK, answer=answer)
        attempt("other", RIGHT if others_write else LOOK, task="b")
    first, second, *_ = reports(capsys, *BY_TASK)
    assert (first["agent"], first["read_from_turn"]) == ("odd", 2)
    assert first["priority"] > second["priority"]
    assert "its answer shares 0% of its words with 2 siblings" in first["priority_reason"]


def test_a_passing_sibling_outweighs_the_majority(capsys):
    with recording():
        attempt("passing", RIGHT)
        for name in ("failing", "unscored", "another"):
            attempt(name, RIGHT, WRONG)
    before = ranked(capsys, *BY_TASK)
    with recording():
        turnspan.score("correct", True, run=before["passing"]["run_id"])
        turnspan.score("correct", 0, run=before["failing"]["run_id"])
    after = ranked(capsys, *BY_TASK)
    assert (next(iter(before)), list(after)[-1]) == ("passing", "passing")
    assert after["failing"]["priority_reason"].startswith("it failed a score")
    assert after["unscored"]["read_from_turn"] == 2
    assert "made by 0 of 1 passing sibling" in after["unscored"]["read_from_reason"]


def test_a_broken_rule_comes_before_all_else(capsys):
    with recording():
        attempt("limited", LOOK, RIGHT)
        attempt("usual", RIGHT)
        attempt("odd", LOOK, RIGHT, WRONG)
    with Path("policy.toml").open("a") as file:
        file.write('\n[tools.lookup]\nrequires = ["read"]\n[agents.limited]\npermissions = []')
    first = reports(capsys, *BY_TASK)[0]
    assert (first["agent"], first["read_from_turn"]) == ("limited", 1)
    assert first["read_from_reason"] == "missing_permission fired there"


def test_a_named_run_is_compared_with_the_whole_journal(capsys):
    with recording():
        attempt("usual", RIGHT)
        attempt("odd", RIGHT, WRONG)
    assert reports(capsys, "last", *BY_TASK) == [ranked(capsys, *BY_TASK)["odd"]]


def test_it_says_when_arguments_were_not_recorded(capsys):
    with recording(content=["answer"]):
        attempt("usual", RIGHT)
        attempt("odd", WRONG)
    assert "whose arguments were not recorded" in reports(capsys, *BY_TASK)[0]["priority_reason"]


@pytest.mark.parametrize("key", ["task", "tag:", ""])
def test_a_wrong_key_is_refused(capsys, key):
    with pytest.raises(SystemExit):
        audit(capsys, "--siblings", key)
    assert "conversation, question and tag:KEY" in capsys.readouterr().err


def test_a_percentile_is_quoted_only_among_enough_runs():
    assert lengths_of(Counter({1: 18, 9: 1}))[9][1] == "9 turns"
    assert lengths_of(Counter({1: 18, 9: 2}))[9] == (0.95, "9 turns, at percentile 95 for length")
