"""What wrapped tools give in a replay, and which tools stop one."""

import asyncio
import contextlib
import gc
import json
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path

import pydantic
import pytest
from support.loops import ask, native_loop, offer, opening, text_loop
from support.model import Model
from support.wire import Say, call
from testing.test_replay import failure, recording

import turnspan
from turnspan._offline.replay import replay


@pytest.fixture
def dead():
    model = Model()
    yield model
    assert model.requests == []


@pytest.fixture
def ran():
    return []


class OutOfStock(LookupError):
    def __init__(self, item, *, left):
        super().__init__(item)
        self.left, self.shelf = left, object()

    def __str__(self):
        return f"{self.args[0]} is out ({type(self.shelf).__name__})"


def outcomes(act, live):
    """What the loop gets from one tool call."""

    @turnspan.agent
    def solve(model):
        ask(model.client(), "Go")
        got = []
        try:
            result = act()
            got += result if hasattr(result, "__next__") else [result]
        except Exception as error:
            got.append(error)
        return got

    with recording():
        before = solve(Model(call("act")))
    live.clear()
    with replay("last"):
        after = solve(Model())
    assert not live
    return before, after


@pytest.mark.parametrize("value", ["", "7", 7, 1.0, None, True, [], {"b": [1, None], "a": "é\n"}, '{"a": 1}'])
def test_results_come_back_with_their_types(value, ran):
    before, after = outcomes(turnspan.tool("act")(lambda: ran.append(1) or value), ran)
    assert repr(after) == repr(before) == repr([value])


@pytest.mark.parametrize(
    "error",
    [
        KeyError("order"),
        FileNotFoundError(2, "No such file", "a.txt"),
        json.JSONDecodeError("Expecting value", "x", 0),
        UnicodeDecodeError("utf-8", b"\xff", 0, 1, "invalid start byte"),
        OutOfStock("tea", left=0),
    ],
)
def test_exceptions_come_back_with_their_types_and_texts(error, ran):
    @turnspan.tool
    def act():
        ran.append(1)
        raise error

    _, (restored,) = outcomes(act, ran)
    assert isinstance(restored, type(error))
    assert (type(restored).__name__, str(restored)) == (type(error).__name__, str(error))
    for name in ("errno", "pos", "left"):
        assert getattr(restored, name, None) == getattr(error, name, None)


def test_a_journal_cannot_make_a_replay_import_or_call_anything(ran, tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    for module, name in (("planted", "Trouble"), ("os", "mkdir")):

        @turnspan.tool
        def act(module=module, name=name):
            kind = type("Passing", (Exception,), {"__module__": module, "__qualname__": name})
            raise kind("made")

        with recording(), contextlib.suppress(Exception):
            turnspan.agent(lambda: (ask(Model(call("act")).client(), "Go"), act()))()
        gc.collect()
        with replay("last"), pytest.raises(Exception, match="made"):
            turnspan.agent(lambda: (ask(Model().client(), "Go"), act()))()
    assert not Path("made").exists()


@pytest.mark.parametrize("pieces", [[], ["a", "b"], [{"n": 1}, ValueError("midway")]])
@pytest.mark.parametrize("is_returned", [False, True])
def test_generators_give_their_pieces(pieces, is_returned, ran):
    def act():
        ran.append(1)
        for piece in pieces:
            if isinstance(piece, Exception):
                raise piece
            yield piece

    before, after = outcomes(turnspan.tool("act")((lambda: act()) if is_returned else act), ran)
    assert repr(after) == repr(before) == repr(pieces)


@dataclass
class Order:
    number: int


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        (Order(7), "at turn 1, the tool lookup gave an object of type Order"),
        ({"pair": (1, 2)}, "gave a dict that JSON cannot hold"),
        ({"image": "QUJD" * 300}, "gave base64 data"),
    ],
)
def test_a_result_that_cannot_be_restored_is_refused_before_the_program_starts(value, reason):
    @turnspan.agent
    def solve():
        ask(Model(call("lookup")).client(), "Go")
        turnspan.tool("lookup")(lambda: value)()

    with recording():
        solve()
    assert reason in failure(pytest.fail, kind=ValueError)


def test_unwrapped_tools_run_only_if_allowed(dead, ran):
    answers = iter(["shipped", "shipped", "lost"])
    tools = {"lookup": lambda order: ran.append(order) or next(answers)}
    with recording():
        native_loop(Model(call("lookup", order="7"), "Done.").client(), tools)

    def solve():
        return native_loop(dead.client(), tools)

    assert "lookup is not wrapped, and would really run" in failure(solve, kind=ValueError)
    assert ran == ["7"]
    with replay("last", allow_unwrapped=True):
        solve()
    assert "+ lost" in failure(solve, allow_unwrapped=True)
    turnspan.tools(tools)
    with replay("last"):
        assert solve() == "Done."
    assert ran == ["7"] * 3


def test_an_action_in_the_last_turn_or_in_text_is_unwrapped_too(dead):
    with recording():
        ask(Model(call("refund", order="7")).client(), "Go")
    assert "refund is not wrapped" in failure(lambda: ask(dead.client(), "Go"), kind=ValueError)
    with recording():
        text_loop(Model("Action: Search[x]", "Final Answer: y").client(), "Observation: y")
    assert "Search is not wrapped" in failure(
        lambda: text_loop(dead.client(), "Observation: y"), kind=ValueError
    )


def test_a_tool_that_was_not_on_offer_but_ran_is_unwrapped(dead):
    def solve(model):
        return native_loop(model.client(), {"wipe": lambda: "wiped"}, tools=offer("lookup"))

    with recording():
        solve(Model(call("wipe"), "Done."))
    assert "wipe is not wrapped" in failure(lambda: solve(dead), kind=ValueError)


def test_an_exception_that_cannot_be_rebuilt_is_refused(dead):
    tools = turnspan.tools({"lookup": lambda order: pydantic.TypeAdapter(int).validate_python(order)})
    with recording():
        native_loop(Model(call("lookup", order="x"), "Sorry.").client(), tools)
    said = failure(lambda: native_loop(dead.client(), tools), kind=ValueError)
    assert "the tool lookup raised ValidationError, which cannot be made" in said


THREE_CALLS = Say(calls=[(None, "wait", {"steps": steps}) for steps in (3, 1, 2)])


def test_parallel_calls_in_threads_finish_in_the_recorded_order(dead, ran):
    @turnspan.tool
    def wait(steps):
        time.sleep(steps * 0.06)
        ran.append(steps)
        return steps

    @turnspan.agent
    def solve(model):
        asked = ask(model.client(), "Go").choices[0].message.tool_calls
        with ThreadPoolExecutor(3) as pool:
            futures = [pool.submit(wait, **json.loads(each.function.arguments)) for each in asked]
            order = [future.result() for future in as_completed(futures)]
        ask(model.client(), f"Results: {order}")
        return order

    with recording():
        assert solve(Model(THREE_CALLS, "Done.")) == [1, 2, 3]
    with replay("last"):
        assert solve(dead) == [1, 2, 3]
    assert len(ran) == 3


def test_parallel_calls_may_start_and_be_reported_in_another_order(dead):
    @turnspan.tool
    async def wait(steps):
        await asyncio.sleep(steps * 0.01)
        return f"waited {steps}"

    async def solve(model, arrange):
        create, messages = model.async_client().chat.completions.create, opening()
        messages.append((await create(model="m", messages=messages)).choices[0].message)
        asked = arrange(messages[-1].tool_calls)
        results = await asyncio.gather(*(wait(**json.loads(each.function.arguments)) for each in asked))
        for each, result in zip(asked, results, strict=True):
            messages.append({"role": "tool", "tool_call_id": each.id, "content": result})
        await create(model="m", messages=messages)
        return results

    with recording():
        asyncio.run(solve(Model(THREE_CALLS, "Done."), list))
    with replay("last"):
        assert asyncio.run(solve(dead, lambda asked: asked[::-1])) == ["waited 2", "waited 1", "waited 3"]


def test_model_calls_that_overlapped_and_a_timeout(dead):
    @turnspan.llm
    async def think(prompt):
        await asyncio.sleep(5 if prompt == "slow" else 0.01)
        return prompt.upper()

    @turnspan.tool
    async def hang():
        await asyncio.sleep(5)

    @turnspan.agent
    async def solve():
        votes = await asyncio.gather(*map(think, "abc"))
        for slow in (hang, lambda: think("slow")):
            try:
                await asyncio.wait_for(slow(), 0.02)
            except TimeoutError:
                votes.append("late")
        return await think(" ".join(votes))

    with recording():
        asyncio.run(solve())
    with replay("last"):
        assert asyncio.run(solve()) == "A B C LATE LATE"


def test_a_dispatcher_its_coroutines_and_a_guard(dead, ran):
    @turnspan.tool(requires=["orders:write"])
    def refund(order):
        ran.append("refund")

    async def lookup(order):
        ran.append("lookup")
        return "shipped"

    @turnspan.tool
    def execute(name, arguments):
        return {"lookup": lookup, "refund": refund}[name](**arguments)

    async def solve(model):
        ask(model.client(), "Go")
        return await execute("lookup", {"order": "7"}), execute("refund", {"order": "7"})

    guarded = turnspan.agent(guard=turnspan.Guard(enforce_permissions=True, on_block="return"))(solve)
    with recording():
        before = asyncio.run(guarded(Model(call("lookup", order="7"))))
    with replay("last"):
        assert asyncio.run(guarded(dead)) == before
    assert "refused" in before[1]
    assert "nothing refuses it now" in failure(lambda: asyncio.run(turnspan.agent(solve)(dead)))
    assert ran == ["lookup"]
