"""Tracing, guards and replay on each event loop."""

import functools

import anyio
import pytest
import trio
from support.loops import ask
from support.model import Model
from support.wire import call

import turnspan
from turnspan.testing import replay

LOOPS = {
    "trio": trio.run,
    "anyio on trio": functools.partial(anyio.run, backend="trio"),
    "anyio on asyncio": anyio.run,
    "uvloop": functools.partial(anyio.run, backend_options={"use_uvloop": True}),
}


@pytest.fixture(params=LOOPS)
def run(request):
    return LOOPS[request.param]


async def wait(seconds):
    await anyio.sleep(seconds)
    return "done"


async def agree(*_):
    await anyio.sleep(0.001)
    return True


def test_a_timeout_stops_only_the_slow_tool(traced, run):
    tool = turnspan.tool(wait)

    @turnspan.agent(guard=turnspan.Guard(tool_timeout=0.2, on_block="return"))
    async def solve():
        return [await tool(0), await tool(60)]

    assert run(solve) == ["done", "Error: the call was refused: wait gave no result within 0.2 s."]


def test_async_callbacks_serve_async_tools_sync_tools_and_worker_threads(traced, run):
    pay, tool = turnspan.tool(lambda: "paid", name="pay"), turnspan.tool(wait)

    @turnspan.agent(guard=turnspan.Guard(risky=["pay", "wait"], approve=agree, check_answer=agree))
    async def solve():
        return [await tool(0), pay(), await anyio.to_thread.run_sync(pay)]

    assert run(solve) == ["done", "paid", "paid"]


def test_a_cancelled_generator_is_recorded_as_cancelled(traced, run):
    @turnspan.agent
    async def solve():
        yield (await ask(Model("Hello").async_client(), "Hi")).choices[0].message.content
        await anyio.sleep_forever()

    async def main():
        with anyio.CancelScope() as limit:
            async for item in solve():
                assert item == "Hello"
                limit.cancel()

    run(main)
    (span,) = traced.spans().runs
    assert (span["react.run.outcome"], span.failed, len(span.under("turn"))) == ("cancelled", False, 1)


def test_a_cancelled_tool_is_replayed(run, tmp_path):
    started = []

    @turnspan.tool
    async def stall():
        started.append(True)
        async with anyio.create_task_group() as group:
            group.start_soon(anyio.sleep_forever)

    @turnspan.agent
    async def solve():
        await ask(Model(call("stall")).async_client(), "Hi")
        with anyio.move_on_after(0.1) as limit:
            await stall()
        return limit.cancelled_caught

    turnspan.instrument(journal=tmp_path / "journal")
    assert run(solve) and turnspan.flush()
    with replay("last", journal=tmp_path / "journal"):
        assert run(solve)
    assert len(started) == 1
