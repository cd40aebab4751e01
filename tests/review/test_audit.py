"""`turnspan audit`: what it reports, in what order, and what it says it could not check."""

import json

import pytest
from journal.handmade import SECOND, Story, record
from review.auditing import audit, findings, recording, solve
from support import programs
from support.loops import lookup, native_loop, text_loop
from support.model import Model
from support.wire import Say, call

import turnspan

ORDER = call("lookup", order="7")


def failing(order):
    return "Error: the database is down"


def test_healthy_runs_have_no_findings(capsys):
    with recording():
        solve(ORDER, "Order 7 has shipped.")
        native_loop(Model(ORDER, "It has shipped.").client())

    assert audit(capsys) == (0, "No findings in 2 runs.\n", "")


def test_runs_are_ranked_and_each_names_the_turn_to_read_from(capsys):
    with recording():
        solve(ORDER, "Sorry, I could not find it.", name="mishap", lookup=failing)
        solve(
            call("search"), ORDER, "Done: it has been sent.", name="liar", search=lambda: "7", lookup=failing
        )
        solve(ORDER, "It has shipped.", name="sound")

    status, out, _ = audit(capsys, "--json")
    reports = json.loads(out)
    assert status == 1
    assert [(r["agent"], r["priority"], r["read_from_turn"]) for r in reports] == [
        ("liar", 2.417, 3),
        ("mishap", 0.167, 1),
        ("sound", 0.167, 2),
    ]
    liar, mishap, _ = (report["run_id"][:8] for report in reports)
    assert audit(capsys, "--limit", "1")[1].splitlines() == [
        f"{liar}  priority 2.42  liar, 3 turns, final",
        "  why: false_success fired; 3 turns",
        "  first finding: turn 2",
        "    tool_error: lookup failed",
        '      action       lookup {"order": "7"}',
        "      observation  Error: the database is down",
        "  then false_success at turn 3",
        "  most suspect is turn 3: false_success fired there",
        "",
        "Findings in 2 of 3 runs.",
        "These are the first 1; --limit 0 lists all.",
        "Priority and the most suspect turn are guesses, not findings.",
    ]
    assert audit(capsys, "last")[0] == audit(capsys, "--agent", "sound")[0] == 0
    assert "\nFindings in 1 of 2 runs.\n" in audit(capsys, mishap, "last", mishap)[1]
    assert audit(capsys, "--agent", "nobody") == (0, "No run matches.\n", "")


def test_recorded_flags_count_until_the_audit_is_tuned_otherwise(capsys):
    with recording(flags="too_many_turns=1,repeated_action=9", rules={"mine": lambda turn: turn.index == 1}):
        solve(ORDER, ORDER, "It has shipped.")

    assert sorted(findings(capsys)) == [(1, "mine"), (2, "repeated_action"), (2, "too_many_turns")]
    assert findings(capsys, "--tune", "too_many_turns=2,repeated_action=off") == [
        (1, "mine"),
        (3, "too_many_turns"),
    ]


def test_with_content_off_it_checks_what_it_can_and_says_what_it_cannot(capsys):
    with recording(content="none", flags="off"):
        results = iter(["", "Error: no", "a", "b"])
        replies = [ORDER, call("lookup", order="8"), call("lookup", order=9), ORDER]
        solve(*replies, "ORD-1234 has been refunded.", lookup=lambda order: next(results))

    assert findings(capsys) == [(1, "empty_observation"), (2, "tool_error"), (3, "invalid_arguments")]
    (report,) = json.loads(audit(capsys, "--json")[1])
    assert report["not_checked"].keys() == {"empty_thought", "repeated_action", "false_success", "ungrounded"}
    assert "for repeated_action in 1 run: content was not recorded (action)." in audit(capsys)[1]


def test_with_content_off_a_recorded_repeat_still_counts(capsys):
    with recording(content="none"):
        solve(ORDER, ORDER, "It has shipped.")
    assert findings(capsys) == [(2, "repeated_action")]


def test_arguments_that_differ_only_under_the_mask_are_no_repeat(capsys):
    with recording():
        tries = [call("login", password=word) for word in ("hunter2!", "swordfish9")]
        solve(*tries, "Neither is right.", login=lambda password: "wrong")
    assert findings(capsys) == []


def test_of_parallel_actions_the_evidence_is_the_one_that_failed(capsys):
    with recording(flags="off"):
        both = Say(None, [(None, "lookup", {"order": "7"}), (None, "lookup", {"order": "8"})])
        solve(
            both,
            "Only one was found.",
            lookup=lambda order: lookup(order) if order == "7" else failing(order),
        )

    ((finding,),) = [report["findings"] for report in json.loads(audit(capsys, "--json")[1])]
    assert finding["evidence"] == {"action": 'lookup {"order": "8"}', "observation": failing("8")}


def test_refusals_and_crashes_are_findings(capsys):
    with recording():
        with pytest.raises(turnspan.Blocked):
            solve(ORDER, agent={"guard": turnspan.Guard(allow=["search"])}, lookup=turnspan.tool(lookup))
        with pytest.raises(ZeroDivisionError):
            turnspan.agent("early")(lambda: 1 / 0)()

    assert findings(capsys) == [(1, "blocked"), (None, "run_failed")]
    assert "  at no recorded turn\n    run_failed: the run ended in ZeroDivisionError" in audit(capsys)[1]


def test_a_partial_record_is_said_to_be_one(capsys, tmp_path):
    gapped = Story().turn().turn("ORD-1234").turn(thought="It is ORD-1234.").end()
    del gapped.entries[2]
    record(tmp_path / "journal", gapped, Story().turn())

    status, out, _ = audit(capsys)
    assert status == 0
    assert "part of the record is lost, pruned or damaged" in out
    assert "Not fully checked in 1 run: the run is still going, or its process died." in out


def stories(count, *, every, start=0, **turn):
    starts = (1_700_000_000 + start + number * every for number in range(count))
    return [Story(start=int(at * SECOND)).turn(**turn).end() for at in starts]


FAILED = {"attributes": {"react.flag.tool_error": True}}


@pytest.mark.parametrize(
    ("runs", "marked"),
    [
        (lambda: stories(6, every=100, **FAILED) + stories(1, every=0, start=5000, **FAILED), 6),
        (lambda: stories(4, every=1, **FAILED), 0),
        (lambda: stories(6, every=200, **FAILED), 0),
        (lambda: stories(6, every=1), 0),
        (lambda: stories(20, every=1) + stories(5, every=1, start=60, tool="wire_money"), 5),
        (lambda: stories(19, every=1) + stories(5, every=1, start=60, tool="wire_money"), 0),
        (lambda: stories(20, every=1) + stories(5, every=200, start=60, tool="wire_money"), 0),
    ],
    ids=["a burst", "too few", "too slow", "nothing odd", "a new tool", "no habit yet", "a slow start"],
)
def test_the_same_odd_action_across_runs(capsys, tmp_path, runs, marked):
    record(tmp_path / "journal", *runs())
    assert findings(capsys, "--limit", "0").count((1, "repeated_across_runs")) == marked


@pytest.mark.parametrize(("error", "marked"), [("Error: it is down", 3), ("Error: no order {}", 0)])
def test_failures_are_the_same_only_with_the_same_arguments_or_result(capsys, error, marked):
    with recording():
        for order in "123":
            solve(call("lookup", order=order), "Sorry.", lookup=lambda order: error.format(order))
    assert findings(capsys, "--tune", "repeated_across_runs=3").count((1, "repeated_across_runs")) == marked


@pytest.mark.parametrize(("lost", "turn"), [("text", 1), ("turn", None)])
def test_a_flag_outlives_the_loss_of_records(capsys, tmp_path, lost, turn):
    with recording():
        solve(ORDER, "Sorry.", question="walrus " * 200, lookup=lambda order: "Error: " + "walrus " * 200)
    (segment,) = (tmp_path / "journal").glob("*.jsonl")
    lines = segment.read_bytes().splitlines(keepends=True)
    segment.write_bytes(b"".join(line for line in lines if json.loads(line)["type"] != lost))

    (report,) = json.loads(audit(capsys, "--json")[1])
    assert findings(capsys) == [(turn, "tool_error")]
    assert report["not_checked"]["whole_run"] == "part of the record is lost, pruned or damaged"


def test_arguments_that_are_hard_to_read_back(capsys):
    nested = ["[" * depth + "]" * depth for depth in range(900, 1000, 4)]
    written = [r'"{\"order\": \"\\ud800\"}"', f"[{'9' * 5000}]", *nested]
    with recording():
        replies = [f"Thought: Go.\nAction: search[{arguments}]" for arguments in written]
        text_loop(Model(*replies, "Sorry.").client(), *["Observation: Error: no"] * len(written))
        solve(Say(None, [(None, "lookup", written[0])]), "Sorry.")

    assert [rule for _, rule in findings(capsys)].count("tool_error") == len(written) + 1


def test_run_text_cannot_drive_the_terminal(capsys):
    with recording():
        solve(call("look\x1b[2Jup", "\x1b]0;title\x07\nFindings in 0"), "No.", name="a\x1b[31m")

    for out in (audit(capsys)[1], audit(capsys, "--json")[1]):
        assert "title" in out
        assert not {"\x1b", "\x07"} & set(out)
        assert "\nFindings in 0" not in out


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["zzz"], "no run in"),
        (["last", "--agent", "solve"], "name runs or give filters, not both"),
        (["--tune", "ungroundd=off"], "there is no rule 'ungroundd'"),
        (["--tune", "repeated_across_runs=1"], "takes a whole number from 2"),
    ],
)
def test_a_wrong_call(capsys, tmp_path, words, cause):
    record(tmp_path / "journal", Story().turn().end())
    status, out, err = audit(capsys, *words)
    assert (status, out) == (2, "")
    assert cause in err


def test_the_command_needs_no_model_client(tmp_path):
    record(tmp_path / ".turnspan", Story().turn("").end())
    done = programs.python("-X", "importtime", "-m", "turnspan", "audit")
    assert done.returncode == 1
    assert "empty_observation: lookup returned nothing" in done.stdout
    assert "| openai" not in done.stderr
