"""A replay never runs a tool that the program reaches without its wrapper."""

import asyncio
import contextlib
import functools
import gc
import inspect
import json
import sys
from types import ModuleType

import pytest
from support.loops import ask, native_loop, offer, opening
from support.model import Model
from support.wire import Say, call
from testing.test_replay import failure, recording

import turnspan
from turnspan._offline.replay import replay
from turnspan._offline.replay.bare_functions import Tripwires, functions_behind
from turnspan._record import turn_span as turn_spans

REFUND = call("refund", order="7")


@pytest.fixture
def shop(monkeypatch):
    """A module with a tool, a registry that holds it bare, and a list of its effects."""
    gc.collect()  # earlier tests' wrappers
    shop = ModuleType("shop")
    shop.effects, shop.said = [], "refunded"

    def refund(order):
        shop.effects.append(order)
        return shop.said

    shop.refund, shop.TOOLS = refund, {"refund": refund}
    monkeypatch.setitem(sys.modules, "shop", shop)
    return shop


def refusal(shop, solve, *replies, then=lambda: None):
    """Record `solve`, call `then`, and return why the replay refuses."""
    with recording():
        solve(Model(*replies).client())
    shop.effects.clear()
    then()
    said = failure(lambda: solve(Model().client()), kind=ValueError)
    assert shop.effects == []
    assert "--allow-unwrapped" in said
    return said


def test_a_registry_filled_before_wrapping_is_refused_until_a_target_wraps_it(shop):
    shop.refund = turnspan.tool(shop.refund)
    solve = functools.partial(native_loop, registry=shop.TOOLS)
    assert "answered a call of refund without" in refusal(shop, solve, REFUND, "Done.")
    with replay("last", allow_unwrapped=True):
        solve(Model().client())
    with replay("last"):
        turnspan.patch(tools="shop:TOOLS")
        assert solve(Model().client()) == "Done."
    assert shop.effects == ["7"]


def test_a_wrapper_added_since_the_recording_is_not_trusted(shop):
    def wrap_the_name_only():
        shop.refund = turnspan.tool(shop.refund)

    solve = functools.partial(native_loop, registry=shop.TOOLS)
    assert "stopped before it ran" in refusal(shop, solve, REFUND, "Done.", then=wrap_the_name_only)
    assert shop.TOOLS["refund"]("8") == "refunded"


def test_an_older_recording_needs_a_target(shop, monkeypatch):
    monkeypatch.setattr(turn_spans, "write_unused_wrappers", lambda *_: None)
    solve, bare = functools.partial(native_loop, registry=shop.TOOLS), shop.refund
    assert "does not show" in refusal(shop, solve, REFUND, "Done.", then=lambda: turnspan.tools(shop.TOOLS))
    shop.TOOLS["refund"] = bare
    with replay("last"):
        turnspan.patch(tools="shop:TOOLS")
        assert solve(Model().client()) == "Done."
    assert shop.effects == []


@pytest.mark.parametrize("is_dispatched", [False, True])
@pytest.mark.parametrize("is_parallel", [False, True])
def test_a_tool_that_is_wrapped_for_one_call_and_bare_for_another(shop, is_dispatched, is_parallel):
    def execute(name, arguments):
        return shop.TOOLS[name](**arguments)

    wrapped = turnspan.tool(execute if is_dispatched else shop.refund)

    def choose(order):
        if order == "8":
            return shop.refund(order)
        return wrapped("refund", {"order": order}) if is_dispatched else wrapped(order)

    both = Say(calls=[(None, "refund", {"order": order}) for order in "78"])
    replies = [both] if is_parallel else [REFUND, call("refund", order="8")]
    solve = functools.partial(native_loop, registry={"refund": choose})
    assert "answered a call of refund without" in refusal(shop, solve, *replies, "Done.")


def test_the_last_action_of_a_nested_run_that_was_cut_short(shop):
    shop.refund = turnspan.tool(shop.refund)
    inner = turnspan.agent("inner")(lambda client: (ask(client, "Go"), shop.TOOLS["refund"]("7")))
    assert "does not show" in refusal(shop, turnspan.agent(lambda client: inner(client)), REFUND)


@pytest.mark.parametrize("said", ["Error: the bank is down", "Error: no such tool"])
def test_a_tool_that_only_looked_invented(shop, said):
    shop.said = said
    solve = functools.partial(native_loop, registry=shop.TOOLS, tools=offer("lookup"))
    assert "refund is not wrapped" in refusal(shop, solve, REFUND, "Done.")


@pytest.mark.parametrize("first", [call("teleport"), Say(calls=[(None, "refund", '{"order": ')])])
def test_an_invented_tool_and_broken_arguments_still_replay(shop, first):
    turnspan.tools(shop.TOOLS)
    with recording():
        native_loop(Model(first, REFUND, "Done.").client(), shop.TOOLS)
    with replay("last"):
        assert native_loop(Model().client(), shop.TOOLS) == "Done."
    assert shop.effects == ["7"]


def acting_loop(act):
    @turnspan.agent
    def solve(client):
        messages = opening()
        while True:
            text = client.chat.completions.create(model="m", messages=messages).choices[0].message.content
            if "Final Answer" in text or (result := act(text)) is None:
                return
            messages += [
                {"role": "assistant", "content": text},
                {"role": "user", "content": f"Observation: {result}"},
            ]

    return solve


@pytest.mark.parametrize("code", ["note('a')\nrefund('7')", "refund('7')\nfinal_answer('Done.')"])
def test_code_that_calls_a_bare_tool(shop, code):
    known = {"note": turnspan.tool("note")(lambda text: "ok"), "final_answer": print, **shop.TOOLS}

    def run(text):
        exec(code, known)
        return None if "final_answer" in text else "ok"

    reply = f"Thought: Now.\n```python\n{code}\n```"
    assert "refund" in refusal(shop, acting_loop(run), reply, "Final Answer: Done.")


def test_a_text_action_that_another_wrapped_call_was_taken_for(shop):
    note = turnspan.tool("note")(lambda text: "ok")
    solve = acting_loop(lambda text: note(text) and shop.refund("7"))
    assert "calls refund without" in refusal(shop, solve, "Action: refund[7]", "Final Answer: Done.")


def test_a_structure_with_no_secret_replays_as_it_was():
    payment = {"auth": {"status": "approved"}, "args": ["-p", "out"]}
    tools = turnspan.tools({"pay": lambda: payment})

    @turnspan.agent
    def solve(model):
        ask(model.client(), "Go")
        ask(model.client(), json.dumps(result := tools["pay"]()))
        return result

    with recording():
        solve(Model(call("pay"), "Done."))
    with replay("last"):
        assert solve(Model()) == payment


def every_kind_of_tool():
    effects = []

    def plain(first, /, second=2, *rest, third: int = 3, **more):
        effects.append(1)

    async def coroutine(order):
        effects.append(1)

    def generator(order):
        yield effects.append(1)

    class Tool:
        def __call__(self, order):
            effects.append(super())

    tools = [plain, coroutine, generator, Tool(), Tool().__call__, functools.partial(plain, 1)]
    return [(tool, effects) for tool in [*tools, functools.cache(plain), lambda order: effects.append(1)]]


@pytest.mark.parametrize(("tool", "effects"), every_kind_of_tool())
def test_a_tripwire_stops_any_python_callable_and_leaves_it_as_it_was(tool, effects):
    def run():
        result = tool("7")
        return asyncio.run(result) if inspect.iscoroutine(result) else list(result or ())

    effects.clear()
    signature, tripwires = inspect.signature(tool), Tripwires(sys.exit)
    with contextlib.ExitStack() as stack:
        stack.callback(tripwires.remove_all)
        tripwires.set("run", dict.fromkeys(functions_behind(tool), "refund"))
        assert inspect.signature(tool) == signature
        with pytest.raises(SystemExit, match="refund"):
            run()
    assert effects == []
    run()
    assert len(effects) == 1
