"""A guard holds for calls made side by side and after its run has ended, or says that it cannot."""

import asyncio
import contextlib
import contextvars
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from greenlet import greenlet
from support.loops import ask, lookup, native_loop
from support.model import Model
from support.wire import call

import turnspan
from turnspan import Blocked, Guard

CALLS = 12


def slowly(request):
    time.sleep(0.02)
    return "Done."


def in_threads(model, *, stream=False):
    client = model.client()

    def one(number):
        with contextlib.suppress(Blocked):
            options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
            reply = ask(client, f"Part {number}", **options)
            return list(reply) if stream else reply

    with ThreadPoolExecutor(CALLS) as pool:
        list(pool.map(one, range(CALLS)))


def in_streams(model):
    in_threads(model, stream=True)


def in_tasks(model):
    async def everything():
        client = model.async_client()
        await asyncio.gather(
            *[ask(client, f"Part {number}") for number in range(CALLS)], return_exceptions=True
        )

    asyncio.run(everything())


def in_llm_functions(model):
    @turnspan.llm(model="gpt-4o")
    async def complete(prompt):
        model.requests.append(prompt)
        await asyncio.sleep(0.02)
        turnspan.current_turn().usage(100, 10)
        return "Done."

    # Until a function has been called, it is not known to answer by itself, and is counted as it returns.
    contextvars.Context().run(asyncio.run, complete("Hello"))
    model.requests.clear()

    async def everything():
        await asyncio.gather(*[complete(f"Part {number}") for number in range(CALLS)], return_exceptions=True)

    asyncio.run(everything())


@pytest.mark.parametrize("budget", [{"max_tokens": 300}, {"max_cost_usd": 0.25}, {"max_turns": 3}], ids=str)
@pytest.mark.parametrize("fan_out", [in_threads, in_streams, in_tasks, in_llm_functions])
def test_calls_side_by_side_get_no_further_than_calls_in_a_row(traced, fan_out, budget):
    turnspan.instrument(prices={"gpt-4o": {"input": 1000, "output": 1}})
    model = Model(decide=slowly)
    turnspan.agent(fan_out, guard=Guard(**budget))(model)

    assert len(model.requests) == 3
    assert traced.spans().runs[0]["react.run.input_tokens"] == 300


def test_calls_that_are_far_from_the_budget_do_not_wait(traced):
    together = threading.Barrier(CALLS, timeout=20)
    model = Model(decide=lambda _: f"Done, as number {together.wait()}.")
    turnspan.agent(in_threads, guard=Guard(max_tokens=1_000_000, max_cost_usd=100))(model)

    assert len(traced.spans().chats) == CALLS


def test_a_call_does_not_wait_for_a_stream_that_only_its_caller_can_read(traced):
    client = Model(decide=lambda _: "Done.").client()

    @turnspan.agent(guard=Guard(max_tokens=1000))
    def solve():
        with ThreadPoolExecutor(2) as pool:
            streams = list(pool.map(lambda prompt: ask(client, prompt, stream=True), "ab"))
        return str([len(list(stream)) for stream in streams])

    solve()
    assert len(traced.spans().chats) == 2


def afterwards(work, **declared):
    """Has a thread of an agent do `work` once the agent's run is over. Gives the rule that refused it."""
    is_over, rules = threading.Event(), [None]

    def later():
        is_over.wait()
        try:
            work()
        except Blocked as refusal:
            rules[0] = refusal.rule

    thread = threading.Thread(target=later)
    turnspan.agent(lambda: thread.start(), **declared)()
    is_over.set()
    thread.join()
    return rules[0]


@pytest.mark.parametrize("wrap", [turnspan.agent, lambda loop: loop], ids=["agent", "loop"])
@pytest.mark.parametrize(
    "limit", [{"max_turns": 2}, {"max_tokens": 200}, {"max_repeats": 1}, {"allow": ["search"]}], ids=str
)
def test_a_loop_begun_after_the_run_has_ended_is_still_guarded(traced, limit, wrap):
    client, tools = Model(*[call("lookup", order="7")] * 9).client(), {"lookup": turnspan.tool(lookup)}

    assert [afterwards(lambda: wrap(native_loop)(client, tools), guard=Guard(**limit))] == list(limit)


@pytest.mark.parametrize(("granted", "rule"), [(["read"], "enforce_permissions"), (["write"], None)])
def test_grants_stay_as_narrow_after_the_run_has_ended(traced, granted, rule):
    refund = turnspan.tool(lambda: "refunded", name="refund", requires=["write"])
    with turnspan.context(permissions=["read", "write"]):
        assert afterwards(refund, permissions=granted, guard=Guard(enforce_permissions=True)) == rule


def test_a_timeout_does_not_cover_an_unwrapped_tool_and_says_so(traced, caplog):
    turnspan.instrument(guard=Guard(allow=["lookup"], rate_limit=(1, 9), max_failures=1, tool_timeout=9))
    native_loop(Model(call("lookup", order="7"), "Shipped.").client())

    assert list(traced.spans().runs[0]["react.guard.unmeasured"]) == ["tool_timeout"]
    assert "tool_timeout cannot be enforced" in caplog.text


def execute(name, arguments):
    return "done"


def test_a_loop_with_a_dispatcher_has_not_run_the_action_that_it_stopped_at(traced, caplog):
    dispatch = turnspan.tool(execute)
    client = Model("Action: search[7]", "Action: refund[7]").client()

    @turnspan.agent(guard=Guard(allow=["search"]))
    def two_steps():
        ask(client, "Refund order 7.")
        ask(client, f"Refund order 7.\nAction: search[7]\nObservation: {dispatch('search', '7')}")

    two_steps()

    spans = traced.spans()
    assert [turn["react.action.name"] for turn in spans.turns] == ["search", "refund"]
    assert "react.guard.unmeasured" not in spans.runs[0]
    assert caplog.text == ""


def test_a_nested_runs_unwrapped_tool_is_listed_on_the_run_with_the_guard(traced):
    client = Model(call("lookup", order="7"), "Shipped.").client()
    turnspan.agent(lambda: turnspan.agent(native_loop)(client), guard=Guard(tool_timeout=9))()

    assert list(traced.spans().runs[0]["react.guard.unmeasured"]) == ["tool_timeout"]


def test_a_timeout_does_not_cover_a_generators_items_and_says_so(traced):
    read = turnspan.tool(lambda: (line for line in "ab"), name="read")
    turnspan.agent(lambda: list(read()), guard=Guard(tool_timeout=9))()

    assert list(traced.spans().runs[0]["react.guard.unmeasured"]) == ["tool_timeout"]


def test_silence_means_enforced(traced, caplog):
    guard = Guard(allow=[], enforce_permissions=True, on_block="return")
    client = Model(call("lookup", order="7"), "I may not.").client()
    turnspan.agent(native_loop, guard=guard)(client, {"lookup": turnspan.tool(lookup)})

    assert "react.guard.unmeasured" not in traced.spans().runs[0]
    assert caplog.text == ""


def test_a_guard_follows_a_bare_greenlet(traced):
    refund = turnspan.tool(lambda: "refunded", name="refund")

    def in_greenlet():
        with turnspan.context(user_id="alice"):
            return refund()

    with pytest.raises(Blocked):
        turnspan.agent(lambda: greenlet(in_greenlet).switch(), guard=Guard(allow=[]))()
    spans = traced.spans()
    assert spans.tools[0]["react.run.id"] == spans.runs[0]["react.run.id"]
