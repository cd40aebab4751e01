"""Calls that no turn waits for: one that finishes after its timeout, and one outside any run."""

import asyncio
import threading

import pytest
from journal import independent
from support.loops import native_loop, opening
from support.model import Model

import turnspan
from turnspan._model import names


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("outlives_the_run", [False, True])
def test_a_tool_that_finishes_after_its_timeout(traced, folder, command, fails, outlives_the_run):
    turnspan.instrument(journal=folder)
    began, may_finish, threads = threading.Event(), threading.Event(), []

    @turnspan.tool(writes=True)
    def refund(order):
        threads.append(threading.current_thread())
        began.set()
        may_finish.wait(30)
        if fails:
            raise ValueError("receipt R-991 bounced")
        return "receipt R-991"

    def let_it_finish():
        may_finish.set()
        assert began.wait(30)
        threads[0].join(30)

    @turnspan.agent(guard=turnspan.Guard(tool_timeout=0.01, on_block="return"))
    def solve():
        with turnspan.turn():
            assert "no result within" in refund(7)
            if not outlives_the_run:
                let_it_finish()

    solve()
    let_it_finish()

    (timed_out,) = traced.spans().turns[0].children
    (late,) = timed_out.children
    assert timed_out[names.ERROR_TYPE] == "TimeoutError"
    assert (late[names.CALL_OUTCOME], late[names.TOOL_WRITES]) == ("late", True)
    assert late.get(names.ERROR_TYPE) == ("ValueError" if fails else None)
    assert late.get(names.TOOL_RESULT) == (None if fails else "receipt R-991")
    assert "R-991" in command("show").out.partition("\nfinished after its timeout in turn 1\n")[2]
    assert "finished after its timeout in turn 1: refund" in command("audit").out
    assert len(command("search", "R-991", "--json").json) == 1
    assert command("verify").status == 0 and independent.verify(folder)


def test_a_writing_tool_outside_any_run(traced, folder, command, tmp_path):
    turnspan.instrument(journal=folder)
    native_loop(Model("Done.").client())

    @turnspan.tool(writes=True, requires=["orders:write"])
    async def refund(order):
        return "receipt R-991"

    with turnspan.context(user_id="ann", tags={"plan": "pro"}, permissions=["orders:read"]):
        asyncio.run(refund(7))
        turnspan.tool(lambda order: "only read")(7)

    assert len(traced.spans().runs) == 1
    lone, run = command("runs", "--json").json
    assert (lone["outcome"], lone["user_id"], lone["tags"]) == ("outside any run", "ann", {"plan": "pro"})
    assert "outside any run" in command("runs", "--tool", "refund").out
    shown = command("show", lone["run_id"]).out
    assert all(text in shown for text in ("outside any run", "R-991", "ann", "lacks orders:write"))
    assert "incomplete" not in shown and "unfinished" not in shown
    assert command("show", "last", "--json").json["run_id"] == run["run_id"]
    audited = command("audit", lone["run_id"], "--json").json[0]
    assert ([found["rule"] for found in audited["findings"]], audited["not_checked"]) == (
        ["missing_permission"],
        {},
    )
    assert sum(group["count"] for group in command("stats", "--by", "user", "--json").json) == 1
    assert command("report", "--output", tmp_path / "report.html").status == 0
    page = (tmp_path / "report.html").read_text()
    assert "R-991" in page and "No end was recorded" not in page
    assert command("verify").status == 0 and independent.verify(folder)
    assert not any(b"only read" in path.read_bytes() for path in folder.glob("*.jsonl"))


def test_a_call_that_proves_to_resume_a_run_is_listed_once(folder, command):
    turnspan.instrument(journal=folder, console=False)
    result = turnspan.tool(name="refund", writes=True)(lambda order: "receipt R-991")("7")
    asked = {"id": "c1", "type": "function", "function": {"name": "refund", "arguments": '{"order": "7"}'}}
    history = [
        {"role": "assistant", "tool_calls": [asked]},
        {"role": "tool", "tool_call_id": "c1", "content": result},
    ]
    native_loop(Model("Done.").client(), messages=[*opening(), *history])
    assert turnspan.flush()

    assert [(run["outcome"], run["turns"]) for run in command("runs", "--json").json] == [("final", 2)]
    assert [hit["pending"] for hit in command("search", "R-991", "--tool", "refund", "--json").json] == [None]
