"""Enforcement, which is opt-in."""

import asyncio
import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import programs
from support.loops import LOOKUP, ask, lookup, native_loop, opening, text_loop
from support.model import Model
from support.wire import call

import turnspan
from turnspan import Blocked, Guard


def endless(same=False):
    """A model that never answers."""
    return Model(decide=lambda request: call("lookup", order="7" if same else str(len(request["messages"]))))


def refusal(function, *arguments):
    with pytest.raises(Blocked) as raised:
        function(*arguments)
    return raised.value


class Tool:
    """A wrapped tool that counts how often it really ran."""

    def __init__(self, body=lambda order: "sent", **options):
        self.runs = 0

        def lookup(order: str):
            self.runs += 1
            return body(order)

        self.wrapped = turnspan.tool(**options)(lookup)

    def drive(self, guard, *replies, permissions=None):
        model = Model(*(replies or [call("lookup", order="7")]), "Done.")
        loop = turnspan.agent(guard=guard, permissions=permissions)(native_loop)
        loop(model.client(), {"lookup": self.wrapped})
        return [message["content"] for message in model.requests[-1]["messages"] if message["role"] == "tool"]


@pytest.mark.parametrize("wrapped", [True, False])
@pytest.mark.parametrize(
    ("rule", "limit", "calls"),
    [("max_turns", 3, 3), ("max_tokens", 220, 2), ("max_cost_usd", 0.001, 3), ("max_repeats", 2, 3)],
)
def test_a_budget_stops_the_next_model_call(traced, wrapped, rule, limit, calls):
    model, guard = endless(same=rule == "max_repeats"), Guard(**{rule: limit})
    if not wrapped:
        turnspan.instrument(guard=guard)
    blocked = refusal(turnspan.agent(guard=guard)(native_loop) if wrapped else native_loop, model.client())

    spans = traced.spans()
    assert (blocked.rule, len(model.requests)) == (rule, calls)
    for span in (spans.turns[-1], *spans.runs):
        assert (span["react.guard.rule"], span["react.guard.reason"]) == (rule, blocked.reason)
    assert (spans.turns[-1]["react.turn.outcome"], spans.runs[0]["react.run.outcome"]) == (
        "blocked",
        "blocked",
    )
    assert all("react.observation.text" in turn for turn in spans.turns[:-1])


def test_a_run_within_its_budget_is_left_alone(traced):
    assert Tool().drive(Guard(max_turns=2, max_tokens=111, max_repeats=1, max_seconds=600)) == ["sent"]


def test_max_seconds(traced):
    assert refusal(Tool(lambda order: time.sleep(0.3)).drive, Guard(max_seconds=0.25)).rule == "max_seconds"


def test_retrying_a_refused_call_does_not_start_afresh(traced):
    turnspan.instrument(guard="max_turns=1")
    model, messages = endless(), opening()
    for _ in range(3):
        refusal(native_loop, model.client(), None, messages)

    assert (len(model.requests), len(traced.spans().turns)) == (1, 2)


def test_a_budget_covers_the_agents_that_a_run_calls(traced):
    model = endless()
    outer = turnspan.agent(guard=Guard(max_tokens=300))(lambda: turnspan.agent(native_loop)(model.client()))

    assert (refusal(outer).rule, len(model.requests)) == ("max_tokens", 3)


def test_a_budget_covers_a_model_function_before_it_runs(traced):
    asked = []
    complete = turnspan.llm(lambda prompt: asked.append(prompt) or "Action: search[x]")
    refusal(turnspan.agent(guard=Guard(max_turns=2))(lambda: [complete(str(n)) for n in range(5)]))

    assert asked == ["0", "1"]


def test_a_budget_that_cannot_be_measured_says_so(traced, caplog):
    turnspan.agent(guard=Guard(max_cost_usd=1))(native_loop)(Model("Done.").client(), model="no-such-model")

    assert traced.spans().runs[0]["react.guard.unmeasured"] == ["max_cost_usd"]
    assert "max_cost_usd cannot count" in caplog.text


@pytest.mark.parametrize("wrap", [turnspan.tool, lambda tool: tool], ids=["wrapped", "bare"])
def test_a_guard_holds_without_instrument_and_records_nothing(capsys, wrap):
    solve = turnspan.agent(guard=Guard(allow=["search"], max_turns=2))(native_loop)
    try:
        assert refusal(solve, endless().client(), {"lookup": wrap(lookup)}).rule == "allow"
        assert refusal(solve, Model(decide=lambda _: call("search")).client(), {}).rule == "max_turns"
    finally:
        turnspan.uninstrument()
    assert (tuple(capsys.readouterr()), Path(".turnspan").exists()) == (("", ""), False)


def test_instrument_records_after_a_guard_has_held_without_it():
    solve = turnspan.agent(guard=Guard(max_turns=2))(native_loop)
    try:
        solve(Model("Before.").client())
        turnspan.instrument()
        solve(Model("After.").client())
    finally:
        turnspan.uninstrument()
    shown = programs.turnspan("show", "last").stdout
    assert "After." in shown and "Before." not in shown


def crash(*_):
    raise RuntimeError


async def deny_later(name, arguments):
    return False, "supervisor"


REFUSALS = {
    "allow": {"allow": ["search"]},
    "enforce_permissions": {"enforce_permissions": True},
    "validate_arguments": {"validate_arguments": True},
    "approve": {"risky": ["lookup"], "approve": deny_later},
    "approve, crashing": {"risky": ["lookup"], "approve": crash},
    "approve, in words": {"risky": ["lookup"], "approve": lambda name, arguments: "no"},
}


@pytest.mark.parametrize("case", REFUSALS)
@pytest.mark.parametrize("on_block", ["raise", "return"])
def test_a_refused_tool_never_runs(traced, case, on_block):
    tool, guard = Tool(requires=["orders:read"]), Guard(**REFUSALS[case], on_block=on_block)
    if on_block == "raise":
        refusal(tool.drive, guard, call("lookup", order=7))
    else:
        assert tool.drive(guard, call("lookup", order=7))[0].startswith("Error: the call was refused: ")

    spans = traced.spans()
    assert tool.runs == 0
    assert (spans.turns[0]["react.turn.outcome"], spans.turns[0]["react.guard.rule"]) == (
        "blocked",
        case.split(",")[0],
    )
    assert spans.runs[0]["react.run.outcome"] == {"raise": "blocked", "return": "final"}[on_block]
    assert spans.turns[0].get("react.approval.decision") == ("denied" if "approve" in case else None)


def test_a_tool_that_passes_every_check_runs(traced):
    asked = []
    guard = Guard(
        allow=["lookup"],
        enforce_permissions=True,
        validate_arguments=True,
        tool_timeout=60,
        risky="lookup",
        approve=lambda *question: (asked.append(question) or True, "supervisor"),
    )
    assert Tool(requires=["read"]).drive(guard, permissions=["read"]) == ["sent"]

    spans = traced.spans()
    assert asked == [("lookup", {"order": "7"})]
    for span in (spans.turns[0], spans.tools[0]):
        assert (span["react.approval.decision"], span["react.approval.by"]) == ("approved", "supervisor")


@pytest.mark.parametrize("kind", ["coroutine", "generator", "async generator"])
def test_every_kind_of_tool_is_guarded(traced, kind):
    ran = []

    async def coroutine():
        ran.append(True)

    def generator():
        yield ran.append(True)

    async def async_generator():
        yield ran.append(True)

    tool = turnspan.tool("risky")(locals()[kind.replace(" ", "_")])

    @turnspan.agent(guard=Guard(risky=["risky"], approve=deny_later, on_block="return"))
    async def solve():
        if kind == "coroutine":
            return await tool()
        return "".join(tool() if kind == "generator" else [item async for item in tool()])

    assert ("not approved" in asyncio.run(solve()), ran) == (True, [])


def test_a_dispatcher_is_guarded_by_the_tool_that_it_is_asked_for(traced):
    tool = Tool(requires=["write"])
    execute = turnspan.tool(lambda name, arguments: tool.wrapped(**arguments))

    def attempt(guard):
        return turnspan.agent(guard=guard)(execute)("lookup", {"order": "7"})

    assert refusal(attempt, Guard(allow=["search"])).rule == "allow"
    assert refusal(attempt, Guard(enforce_permissions=True)).rule == "enforce_permissions"
    assert (tool.runs, attempt(Guard(allow=["lookup"], rate_limit=(1, 60)))) == (0, "sent")


def test_a_rate_limit_holds_across_threads_and_runs(traced):
    tool, barrier = Tool(), threading.Barrier(8)

    @turnspan.agent(guard=Guard(rate_limit=(5, 600), on_block="return"))
    def solve(_):
        barrier.wait(10)
        return [tool.wrapped("7") for _ in range(10)]

    with ThreadPoolExecutor(8) as pool:
        results = [result for results in pool.map(solve, range(8)) for result in results]
    assert tool.runs == results.count("sent") == 5


def test_a_breaker_rests_a_failing_tool_and_then_tries_it_again(traced):
    tool = Tool(lambda order: {"error": "down"} if order == "bad" else "sent")
    attempt = turnspan.agent(guard=Guard(max_failures=2, cooldown=1))(tool.wrapped)
    attempt("bad"), attempt("good"), attempt("bad"), attempt("bad")

    assert (refusal(attempt, "good").rule, tool.runs) == ("max_failures", 4)
    time.sleep(1)
    assert [attempt("good"), attempt("good")] == ["sent", "sent"]


def test_a_timeout_abandons_a_sync_tool_and_cancels_an_async_one(traced):
    release, cancelled = threading.Event(), []

    @turnspan.tool
    async def wait():
        try:
            await asyncio.sleep(60)
        finally:
            cancelled.append(True)

    guard = Guard(tool_timeout=0.05, on_block="return")
    assert "no result within 0.05 s" in Tool(lambda order: release.wait(60)).drive(guard)[0]
    release.set()
    assert "no result within" in asyncio.run(turnspan.agent(guard=guard)(wait)())

    spans = traced.spans()
    assert (cancelled, "tool_timeout" in spans.turns[0].flags) == ([True], True)
    waited_for = [tool for tool in spans.tools if tool.get("react.call.outcome") != "late"]
    assert [tool["error.type"] for tool in waited_for] == ["TimeoutError"] * 2


@pytest.mark.parametrize("way", ["wrapped", "inferred", "returned stream"])
@pytest.mark.parametrize("check", [lambda answer: "it names a rival", crash])
def test_a_refused_answer(traced, way, check):
    client, guard = Model("Try Acme.").client(), Guard(check_answer=check)
    if way == "inferred":
        turnspan.instrument(guard=guard)
    program = {
        "wrapped": lambda: turnspan.agent(guard=guard)(native_loop)(client),
        "inferred": lambda: native_loop(client),
        "returned stream": lambda: list(turnspan.agent(guard=guard)(ask)(client, "?", stream=True)),
    }[way]

    assert refusal(program).rule == "check_answer"
    spans = traced.spans()
    assert (spans.turns[0]["react.turn.outcome"], spans.runs[0]["react.run.outcome"]) == (
        "blocked",
        "blocked",
    )


def test_a_check_may_itself_ask_a_model(traced):
    client = Model("Shipped.", "fine").client()
    turnspan.instrument(
        guard=Guard(check_answer=lambda answer: ask(client, answer).choices[0].message.content == "fine")
    )

    assert native_loop(client, tools=[LOOKUP]) == "Shipped."


def test_a_fault_of_ours_refuses_too(traced, monkeypatch, caplog):
    caplog.set_level(logging.CRITICAL)
    tool = Tool()
    monkeypatch.setattr("turnspan._runs.tool_dispatch.begin_tool", crash)

    assert (refusal(tool.drive, Guard(allow=["lookup"])).rule, tool.runs) == ("guard", 0)


@pytest.mark.parametrize(
    "arguments",
    [{"max_turns": 0}, {"max_seconds": "9"}, {"rate_limit": 5}, {"on_block": "skip"}, {"risky": ["x"]}],
)
def test_a_bad_guard_is_named(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        Guard(**arguments)


def test_a_tool_that_outlives_its_run_is_still_guarded(traced):
    tool, tasks = Tool(), []

    async def later():
        return tool.wrapped("7")

    @turnspan.agent(guard=Guard(risky=["lookup"], approve=lambda name, arguments: False))
    async def solve():
        tasks.append(asyncio.create_task(later()))

    async def program():
        await solve()
        await tasks[0]

    assert (refusal(asyncio.run, program()).rule, tool.runs) == ("approve", 0)


def test_a_tool_that_only_looks_like_a_dispatcher_is_guarded_by_its_own_name(traced):
    ran = []

    def run_script(name, args):
        ran.append(name)

    solve = turnspan.agent(guard=Guard(risky=["run_script"], approve=deny_later))(native_loop)
    refusal(
        solve,
        Model(call("run_script", name="cleanup", args=[])).client(),
        turnspan.tools({"run_script": run_script}),
    )

    spans = traced.spans()
    assert (ran, [tool.name for tool in spans.tools], spans.turns[0].flags) == (
        [],
        ["execute_tool run_script"],
        set(),
    )


def test_a_class_based_tool_is_guarded_once_and_a_bare_entry_is_named(traced, caplog):
    class Refund:
        def use(self, order):
            return "refunded"

        async def arun(self, order):
            return self.use(order)

    registry = turnspan.tools({"refund": Refund(), "odd": object()})

    assert refusal(turnspan.agent(guard=Guard(allow=[]))(registry["refund"].use), "7").rule == "allow"
    assert (
        turnspan.agent(guard=Guard(rate_limit=(1, 60)))(lambda: asyncio.run(registry["refund"].arun("7")))()
        == "refunded"
    )
    assert (len(traced.spans().tools), "entry 'odd' holds no function" in caplog.text) == (2, True)


@pytest.mark.parametrize("wrapped", [True, False])
@pytest.mark.parametrize(
    ("reply", "complaint"),
    [("Hello there.", "Observation: invalid format"), ("Thought: hm", None), ("", None)],
)
def test_max_turns_stops_a_loop_that_never_acts(traced, wrapped, reply, complaint):
    model, messages = Model(decide=lambda request: reply), opening()
    turnspan.instrument(guard="max_turns=3")

    def loop():
        for _ in range(20):
            model.client().chat.completions.create(model="gpt-4o", messages=messages)
            messages.extend([{"role": "assistant", "content": reply}] if reply else [])
            messages.extend([{"role": "user", "content": complaint}] if complaint else [])

    assert refusal(turnspan.agent(loop) if wrapped else loop).rule == "max_turns"
    assert len(model.requests) == (3 if complaint else 6)


def test_an_unclear_answer_is_checked_or_said_to_be_unchecked(traced):
    turnspan.instrument(guard=Guard(check_answer=lambda answer: False))
    reply = "Try this.\n```python\nprint(1)\n```"

    assert refusal(ask, Model(reply).client(), "?").rule == "check_answer"
    text_loop(Model(reply).client(), messages=opening(system="Act by writing ```python blocks."))
    assert traced.spans().runs[1]["react.guard.unmeasured"] == ["check_answer"]
