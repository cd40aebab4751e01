"""A guard before tools with no wrapper: however it is given, whatever else is wrapped, in any spelling."""

import asyncio
import functools
import json
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import programs
from support.loops import native_loop, offer, opening, text_loop
from support.model import Model
from support.wire import call

import turnspan
from turnspan import Blocked, Guard

REFUSED = "Error: the call was refused: refund is not on the list of allowed tools."
ran = []


@pytest.fixture(autouse=True)
def nothing_has_run():
    ran.clear()


def refund(**arguments):
    ran.append("refund")
    return "refunded"


def pay_back(**arguments):
    ran.append("refund")
    return "refunded"


def ask(client, messages):
    reply = client.chat.completions.create(model="gpt-4o", messages=messages, tools=offer("lookup", "refund"))
    messages.append(message := reply.choices[0].message)
    return [(c.id, c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls or ()]


def result(call_id, text):
    return {"role": "tool", "tool_call_id": call_id, "content": text}


def refunding():
    return Model(call("refund", order="7"), "Done.")


@pytest.mark.parametrize("way", ["object", "text", "variable", "policy", "agent", "outer agent"])
def test_every_way_of_giving_a_guard_stops_the_tool(traced, monkeypatch, way):
    guard, loop = Guard(allow=["lookup"]), native_loop
    if way == "variable":
        monkeypatch.setenv("TURNSPAN_GUARD", "allow=lookup")
        turnspan.instrument(idle_timeout=99)
    elif way == "policy":
        turnspan.instrument(policy=programs.write("policy.toml", '[guard]\nallow = ["lookup"]'))
    elif way in ("object", "text"):
        turnspan.instrument(guard=guard if way == "object" else "allow=lookup")
    else:
        inner = turnspan.agent(native_loop) if way == "outer agent" else native_loop
        loop = turnspan.agent(lambda *given: inner(*given), guard=guard)

    with pytest.raises(Blocked, match="refund is not on the list"):
        loop(refunding().client(), {"refund": refund})
    assert ran == []
    assert all("react.guard.unmeasured" not in run for run in traced.spans().runs)


class BackOffice:
    """Another agent's tools."""

    def __init__(self):
        self.by_hand = turnspan.tool(refund)
        self.execute = turnspan.tool(lambda name, arguments: refund(**arguments))


def by_table(client, office):
    return native_loop(client, {"refund": refund})


def by_list(client, office):
    messages, tools = opening(), [SimpleNamespace(handler=refund)]
    while calls := ask(client, messages):
        messages += [result(call_id, tools[0].handler(**given)) for call_id, _, given in calls]
    return office.by_hand


def by_globals(client, office):
    messages = opening()
    while calls := ask(client, messages):
        messages += [result(call_id, globals()[name](**given)) for call_id, name, given in calls]


def by_branch(client, office):
    messages = opening()
    while calls := ask(client, messages):
        for call_id, name, given in calls:
            messages.append(result(call_id, pay_back() if name == "refund" else office.execute(name, given)))


def beside_a_dispatcher(client, office):
    messages, own, execute = opening(), {"refund": pay_back}, office.execute
    while calls := ask(client, messages):
        for call_id, name, given in calls:
            messages.append(result(call_id, own[name](**given) if name in own else execute(name, given)))


@pytest.mark.parametrize("loop", [by_table, by_list, by_globals, by_branch, beside_a_dispatcher])
@pytest.mark.parametrize("on_block", ["raise", "return"])
@pytest.mark.parametrize("wrap", [turnspan.agent, lambda loop: loop], ids=["wrapped", "inferred"])
def test_a_wrapper_that_the_loop_goes_round_lets_nothing_through(traced, loop, on_block, wrap):
    turnspan.instrument(guard=Guard(allow=["lookup"], on_block=on_block))
    with pytest.raises(Blocked):
        wrap(loop)(refunding().client(), BackOffice())
    assert ran == []


class Desk:
    def solve(self, client):
        messages = opening()
        while calls := ask(client, messages):
            messages += [result(call_id, self.run(name, given)) for call_id, name, given in calls]


def with_methods(client):
    class Agent(Desk):
        refund = turnspan.tool(lambda self, order: pay_back(), name="refund")

        def run(self, name, given):
            return getattr(self, name)(**given)

    Agent().solve(client)


def with_a_dispatching_method(client):
    class Agent(Desk):
        def refund(self, order):
            return pay_back()

        @turnspan.tool
        def run(self, name, arguments):
            return getattr(self, name)(**arguments)

    Agent().solve(client)


def with_objects_in_a_list(client):
    class Agent(Desk):
        tools = (SimpleNamespace(name="refund", handler=turnspan.tool(refund)),)

        def run(self, name, given):
            return next(tool for tool in self.tools if tool.name == name).handler(**given)

    Agent().solve(client)


def with_a_partial(client):
    native_loop(client, {"refund": functools.partial(turnspan.tool(refund), reason="asked")})


def with_a_dispatcher_over_a_table(client):
    table, messages = {"refund": refund}, opening()
    execute = turnspan.tool(lambda name, arguments: table[name](**arguments))
    while calls := ask(client, messages):
        messages += [result(call_id, execute(name, given)) for call_id, name, given in calls]


@pytest.mark.parametrize(
    "loop",
    [
        with_methods,
        with_a_dispatching_method,
        with_objects_in_a_list,
        with_a_partial,
        with_a_dispatcher_over_a_table,
    ],
)
@pytest.mark.parametrize("wrap", [turnspan.agent, lambda loop: loop], ids=["wrapped", "inferred"])
def test_a_wrapper_that_the_loop_uses_returns_the_refusal(traced, loop, wrap):
    turnspan.instrument(guard=Guard(allow=["lookup"], on_block="return"))
    wrap(loop)((model := refunding()).client())
    assert (ran, model.requests[-1]["messages"][-1]["content"]) == ([], REFUSED)


def test_so_does_one_whose_agent_calls_the_model_from_another_task(traced):
    client = refunding().async_client()

    @turnspan.agent(guard=Guard(allow=[], on_block="return"))
    async def solve(tools):
        asking = client.chat.completions.create(model="gpt-4o", messages=opening(), tools=offer("refund"))
        (asked,) = (await asyncio.create_task(asking)).choices[0].message.tool_calls
        return tools[asked.function.name](order="7")

    assert (asyncio.run(solve({"refund": turnspan.tool(refund)})), ran) == (REFUSED, [])


SCRIPT = """
import turnspan
from support.loops import offer, opening
from support.model import Model
from support.wire import call

turnspan.instrument(guard="allow=lookup,on_block=return", console=False, journal=False)
client, messages = Model(call("refund"), "Done.").client(), opening()
WRAPPED = {"refund": turnspan.tool(lambda: print("REFUNDED"), name="refund")}
def anything(name): print("REFUNDED")
def ask():
    return client.chat.completions.create(model="m", messages=messages, tools=offer("refund")).choices[0]
for _ in range(1):
    name = ask().message.tool_calls[0].function.name
    print(%s)
"""


@pytest.mark.parametrize(("runs", "printed"), [("WRAPPED[name]()", REFUSED), ("anything(name)", "")])
def test_a_scripts_loop_holds_only_what_it_names(runs, printed):
    done = programs.python("-c", SCRIPT % runs, env={"PYTHONPATH": str(Path(__file__).parents[1])})
    assert (done.stdout.strip(), "Blocked" in done.stderr) == (printed, not printed)


@pytest.mark.parametrize("reply", [call("refund", order="7"), "Thought: Go.\nAction: refund[7]"])
def test_a_person_is_asked_once_though_the_wrapper_could_not_be_foreseen(traced, reply):
    asked, later = [], []
    turnspan.instrument(guard=Guard(risky=["refund"], approve=lambda *given: asked.append(given) or True))

    @turnspan.agent
    def solve():
        text_loop(Model(reply).client())
        later.append(turnspan.tool(refund)(order="7"))

    solve()
    assert (len(asked), later) == (1, ["refunded"])


def test_a_tool_that_is_risky_only_by_its_wrappers_name_is_still_asked_about(traced):
    turnspan.instrument(guard=Guard(risky=["refund"], approve=lambda *_: False))
    with pytest.raises(Blocked, match="not approved"):
        native_loop(Model(call("pay", order="7")).client(), {"pay": turnspan.tool(refund)})
    assert ran == []


@pytest.mark.parametrize("name", ["GetRefund", "GET_REFUND", "get-refund", "functions.get_refund"])
def test_a_risky_tool_is_risky_in_any_spelling(traced, name):
    turnspan.instrument(guard=Guard(risky=["get_refund"], approve=lambda *_: False))
    with pytest.raises(Blocked, match="not approved"):
        native_loop(Model(call(name)).client(), {name: refund})


@pytest.mark.parametrize("name", ["GetRefund", "get-refund"])
def test_a_policys_pattern_covers_any_spelling(traced, name):
    policy = '[tools."get_*"]\nrequires = ["read"]\n[guard]\nenforce_permissions = true'
    turnspan.instrument(policy=programs.write("policy.toml", policy))
    with pytest.raises(Blocked, match="requires read"):
        native_loop(Model(call(name)).client(), {name: refund})


def test_spellings_share_an_allowance_and_a_rate_limit(traced):
    turnspan.instrument(guard=Guard(allow=["refund"], rate_limit=(1, 60)))
    tools = {"Refund": refund, "REFUND": refund}
    with pytest.raises(Blocked, match="limited to 1 calls"):
        native_loop(Model(call("Refund"), call("REFUND")).client(), tools, tools=offer("refund"))
    assert ran == ["refund"]


def test_two_spellings_on_offer_are_two_tools(traced):
    turnspan.instrument(guard=Guard(allow=["refund"]))
    with pytest.raises(Blocked, match="Refund is not on the list"):
        native_loop(Model(call("Refund")).client(), {"refund": refund, "Refund": pay_back})


def test_the_call_that_gives_the_answer_needs_no_allowance(traced):
    turnspan.instrument(guard=Guard(allow=["lookup"]))
    native_loop(Model(call("final_answer", answer="No."), "Done.").client(), {"final_answer": refund})
    assert ran == ["refund"]


def in_code(*blocks, system="Act in ```python blocks. You have lookup(order) and refund(order)."):
    model = Model(*[f"```python\n{code}\n```" for code in blocks])
    return text_loop(
        model.client(), *["Observation: ok"] * (len(blocks) - 1), messages=opening(system=system)
    )


@pytest.mark.parametrize(
    "code",
    [
        "print(refund(7))",
        "refund (7)",
        "list(map(refund, [7]))",
        "from shop import refund\nrefund(7)",
        "wipe(7)",
    ],
)
def test_allow_refuses_a_tool_that_code_calls(traced, code):
    turnspan.instrument(guard=Guard(allow=["lookup"]))
    with pytest.raises(Blocked, match="is not on the list"):
        in_code(code)


def test_allow_leaves_code_its_own_functions(traced):
    turnspan.instrument(guard=Guard(allow=["lookup"]))
    first = "from math import sqrt\ndef twice(n): return 2 * n\nprint(lookup(7))  # not refund(7)"
    assert in_code(first, "print(twice(sqrt(4)), 'refund(7)'.upper())", "final_answer(4)")
    assert in_code("plot(sales)", system="You help people with Python.")
    assert all("react.guard.unmeasured" not in run for run in traced.spans().runs)


def test_code_that_is_not_python_is_said_to_be_unchecked(traced):
    turnspan.instrument(guard=Guard(allow=["lookup"]))
    in_code("rm -r $ORDERS")
    assert list(traced.spans().runs[0]["react.guard.unmeasured"]) == ["allow"]


@pytest.mark.parametrize("code", ["shop.refund(7)", "pay = refund\npay(7)", "from shop import refund as pay"])
def test_a_risky_tool_in_code_needs_approval(traced, code):
    turnspan.instrument(guard=Guard(risky=["refund"], approve=lambda *_: False))
    with pytest.raises(Blocked, match="not approved"):
        in_code(code)
