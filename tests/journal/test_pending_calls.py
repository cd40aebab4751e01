"""Tool calls reach the journal ahead of their turns.

`fixture_killed` is what `killed_agent.py` left. Every later version must open it, so never record it again.
"""

import contextvars
import shutil
import signal
import threading
from pathlib import Path

import pytest
from journal import independent
from journal.forgery import rechain, records_of, segments
from journal.killed_agent import RECEIPT
from support import programs
from support.loops import native_loop
from support.model import Model
from support.wire import call

import turnspan
from turnspan._model import names
from turnspan._offline.journal.reader import Journal

NEVER_ENDED = "turn 2, which never ended"


@pytest.fixture
def killed(folder):
    shutil.copytree(Path(__file__).with_name("fixture_killed"), folder)


def check_what_the_killed_agent_left(folder, command):
    assert command("verify").status == 0 and independent.verify(folder)
    run = command("show", "--json").json
    (pending,) = run["pending"]
    assert (run["whole"], len(run["turns"]), pending["turn"], pending["turn_ended"]) == (True, 1, 2, False)
    assert [action["name"] for action in pending["actions"]] == ["refund", "erase", "notify"]
    refund, book, erase, notify = pending["calls"]
    assert refund["attributes"][names.TOOL_RESULT] == RECEIPT
    assert refund["attributes"][names.PERMISSIONS_MISSING] == ["orders:write"]
    assert (book["parent_id"], book["error"]) == (refund["span_id"], "the ledger is locked")
    assert erase["attributes"][names.GUARD_RULE] == "allow"
    assert (notify["end"], notify["attributes"][names.TOOL_ARGUMENTS]) == (None, '{"order": "7"}')


@pytest.mark.parametrize("before_dying", ["flush", "wait"])
def test_kill_9_hides_no_tool_call(folder, command, before_dying):
    done = programs.python("-m", "journal.killed_agent", folder, before_dying, cwd=Path(__file__).parents[1])
    assert done.returncode == -signal.SIGKILL, done.stderr
    check_what_the_killed_agent_left(folder, command)


def test_the_stored_journal_opens(killed, folder, command):
    check_what_the_killed_agent_left(folder, command)


def test_show_and_runs_mark_the_calls(killed, command):
    shown = command("show").out.partition(f"\n{NEVER_ENDED}\n")[2]
    for text in ("receipt-4711", "lacks orders:write", "ledger is locked", "allow: erase", "none: it began"):
        assert shown.count(text) == 1, shown
    assert "receipt-4711" in command("show", "--turn", 2).out
    assert "receipt-4711" not in command("show", "--turn", 1).out
    assert "unfinished, 4 calls pending" in command("runs", "--tool", "refund").out


def test_search_finds_them(killed, command):
    (hit,) = command("search", "RECEIPT-4711", "--json").json
    assert (hit["turn"], hit["action"], hit["pending"]) == (2, "refund", NEVER_ENDED)
    newest = command("search", "order", "--json").json
    assert [hit["action"] for hit in newest] == ["notify", "erase", "book", "refund", "lookup"]
    assert NEVER_ENDED in command("search", "--tool", "book").out
    assert command("search", "receipt", "--agent", "another", "--json").json == []


def test_audit_and_report_tell_of_them(killed, command, tmp_path):
    (audit,) = command("audit", "--json").json
    found = {finding["rule"] for finding in audit["findings"] if NEVER_ENDED in finding["reason"]}
    assert found == {"missing_permission", "tool_error", "blocked"}
    assert f"{NEVER_ENDED}: notify began, with no result" in command("audit").out
    assert command("report", "last", "-o", tmp_path / "page.html").status == 0
    page = (tmp_path / "page.html").read_text().partition(NEVER_ENDED.capitalize())[2]
    for text in ("receipt-4711", "the ledger is locked", "may have had its effect"):
        assert page.count(text) == 1
    assert "orders:write" in page


def test_export_sends_them_once(killed, command, receiver, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.url)
    assert command("export").status == 0 and command("export").out == "Nothing new to send.\n"
    sent = [span.name for span in receiver.spans() if span.get("react.pending") == NEVER_ENDED]
    tools = ["book", "erase", "notify (began, no result)", "refund"]
    assert sorted(sent) == [f"execute_tool {tool}" for tool in tools]


def test_both_verifiers_notice_a_result_that_was_taken_out(killed, folder, command):
    (path,) = segments(folder)
    rechain(path, [record for record in records_of(path) if record.get("text") != RECEIPT])
    assert [problem["kind"] for problem in command("verify", "--json").json["problems"]] == [
        "content_missing"
    ]
    with pytest.raises(independent.Invalid, match="step 4"):
        independent.verify(folder)


def test_a_run_opens_from_its_calls_alone(killed, folder, command):
    (path,) = segments(folder)
    rechain(path, [record for record in records_of(path) if record["type"] not in ("start", "turn")])
    run = command("show", "--json").json
    assert (run["whole"], run["attributes"][names.AGENT_NAME]) == (False, "support")
    assert len(run["pending"][-1]["calls"]) == 4


def test_nothing_is_told_twice_once_the_turn_has_ended(folder, command, receiver, monkeypatch):
    turnspan.instrument(journal=folder, console=False)

    @turnspan.tool
    def refund(order):
        assert turnspan.flush()
        return RECEIPT

    def refund_and_export(order):
        result = refund(order)
        assert turnspan.flush()
        with monkeypatch.context() as patch:
            patch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.url)
            assert command("export", "--json").json["spans"] == 1
        return result

    client = Model(call("refund", order="7"), "Done.").client()
    turnspan.agent(native_loop)(client, {"refund": refund_and_export})
    turnspan.uninstrument()
    (path,) = segments(folder)
    assert [record["type"] for record in records_of(path)].count("action") == 2
    assert path.read_text().count("receipt-4711") == 1
    assert command("verify").status == 0 and independent.verify(folder)
    assert command("show", "--json").json["pending"] == []
    assert command("runs", "--json").json[0]["pending_calls"] == 0
    assert [hit["pending"] for hit in command("search", "receipt", "--json").json] == [None]
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.url)
    assert command("export", "--json").json["spans"] == 5
    assert [span.name for span in receiver.spans()].count("execute_tool refund") == 1
    assert command("export", "--again", "--json").json["spans"] == 6


def test_a_call_in_no_turn_and_one_that_outlives_its_run_are_kept(folder):
    turnspan.instrument(journal=folder, console=False)
    began, may_end = threading.Event(), threading.Event()

    @turnspan.tool
    def slow():
        began.set()
        may_end.wait(30)
        return "late"

    @turnspan.agent
    def hasty():
        turnspan.tool(lambda: "early")()
        assert turnspan.flush()
        with Journal(folder) as journal:
            assert [group.place for group in journal.run("last").pending] == ["outside any turn"]
        with turnspan.turn():
            thread = threading.Thread(target=contextvars.copy_context().run, args=(slow,))
            thread.start()
            began.wait(30)
        return thread

    thread = hasty()
    may_end.set()
    thread.join()
    turnspan.uninstrument()
    with Journal(folder) as journal:
        run = journal.run("last")
    assert [call.result for call in run.loose_calls] == ["early"]
    assert [(group.place, group.calls[0].result) for group in run.pending] == [("outlived turn 1", "late")]
