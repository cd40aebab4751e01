"""Agents of Pydantic AI, traced with no option."""

import asyncio
import os

import pytest
from harness import OFFLINE, outline
from loop import conftest as both_providers
from pydantic import BaseModel
from support.model import Model, Raw
from support.wire import call

import turnspan
import turnspan.testing

os.environ.update(OFFLINE)

from pydantic_ai import Agent, ApprovalRequired, DeferredToolRequests, ModelRetry, RunContext, ToolOutput
from pydantic_ai.capabilities import ProcessHistory
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from pydantic_ai.toolsets import CombinedToolset, FunctionToolset

provider, traced = both_providers.provider, both_providers.traced


class Place(BaseModel):
    days: int


def find(order: int) -> str:
    return f"order {order} shipped"


def refund(order: int) -> str:
    raise ConnectionError("the ledger is down")


def gpt(model):
    return OpenAIChatModel("gpt-4o", provider=OpenAIProvider(openai_client=model.async_client()))


def awaited(agent, *args, **options):
    return asyncio.run(agent.run(*args, **options)).output


def blocking(agent, *args, **options):
    return agent.run_sync(*args, **options).output


def streamed(agent, *args, **options):
    async def read():
        async with agent.run_stream(*args, **options) as result:
            return await result.get_output()

    return asyncio.run(read())


def stepped(agent, *args, **options):
    async def step():
        async with agent.iter(*args, **options) as steps:
            async for _ in steps:
                pass
        return steps.result.output

    return asyncio.run(step())


@pytest.fixture(params=[awaited, blocking, streamed, stepped])
def run(request):
    return request.param


def runs(spans):
    return [(run["gen_ai.agent.name"], run["react.run.outcome"]) for run in spans.runs]


def test_a_run_has_its_name_and_measured_tools_and_sends_the_same_requests(traced, run):
    def ask():
        model = Model(call("find", order=7), "Shipped.")
        return run(Agent(gpt(model), name="clerk", tools=[find]), "Order 7?"), model.requests

    seen, spans = ask(), traced.final_spans()
    assert seen == ask()
    assert runs(spans) == [("clerk", "final")]
    assert outline(spans.runs[0]) == [[("find", "order 7 shipped")], "Shipped."]
    assert not spans.tools[0].get("react.inferred")


def test_an_agent_with_no_name_is_named_after_its_variable_as_when_untraced(traced):
    async def ask():
        first, second, third = (Agent(gpt(Model("Hello."))) for _ in range(3))
        await first.run("Hi")
        async with second.run_stream("Hi") as result:
            await result.get_output()
        async with third.iter("Hi") as steps:
            async for _ in steps:
                pass
        await (unnamed := [Agent(gpt(Model("Hello.")))])[0].run("Hi")
        return [first.name, second.name, third.name, unnamed[0].name]

    names, spans = asyncio.run(ask()), traced.final_spans()
    assert names == asyncio.run(ask()) == ["first", "second", "third", None]
    assert [name for name, _ in runs(spans)][:3] == names[:3]


def test_a_tool_in_nested_toolsets_has_one_span_with_the_name_that_the_model_used(traced):
    toolset = CombinedToolset([FunctionToolset([find])]).prefixed("shop")
    awaited(Agent(gpt(Model(call("shop_find", order=7), "Shipped.")), toolsets=[toolset]), "Order 7?")
    assert [(t["gen_ai.tool.name"], t.get("react.inferred", False)) for t in traced.spans().tools] == [
        ("shop_find", False)
    ]


def test_a_retry_is_the_tools_error_and_an_exception_is_the_runs(traced, run):
    def track(parcel: str) -> str:
        raise ModelRetry("no such parcel")

    model = Model(call("track", parcel="P0"), call("refund", order=7))
    with pytest.raises(ConnectionError):
        run(Agent(gpt(model), name="clerk", tools=[track, refund]), "Refund 7")
    spans = traced.spans()
    assert [tool["error.type"].split(".")[-1] for tool in spans.tools] == ["ModelRetry", "ConnectionError"]
    assert runs(spans) == [("clerk", "error")]


def test_a_delegate_is_under_the_tool_that_asked_it(traced, run):
    model = Model(call("ask"), call("find", order=7), "It left.", "Shipped.")

    async def ask() -> str:
        return (await Agent(gpt(model), name="clerk", tools=[find]).run("7?")).output

    run(Agent(gpt(model), name="boss", tools=[ask]), "Order 7?")
    spans = traced.spans()
    assert runs(spans) == [("boss", "final"), ("clerk", "final")]
    inner = [[("find", "order 7 shipped")], "It left."]
    assert outline(spans.runs[0]) == [[("ask", "It left.", inner)], "Shipped."]
    assert not any(tool.get("react.inferred") for tool in spans.tools)


@pytest.mark.parametrize("name", ["final_result", "place"])
def test_a_structured_output_is_the_final_turn(traced, run, name):
    clerk = Agent(gpt(Model(call(name, days=2))), name="clerk", output_type=ToolOutput(Place, name=name))
    assert run(clerk, "When?") == Place(days=2)
    spans = traced.spans()
    assert runs(spans) == [("clerk", "final")]
    assert ([turn["react.turn.outcome"] for turn in spans.turns], spans.tools) == (["final"], [])
    assert spans.runs[0].json("react.answer") == {"days": 2}


def test_a_rejected_structured_output_is_an_error_and_no_answer(traced):
    model = Model(*[call("final_result", days=days) for days in ("soon", -1, 2)])
    clerk = Agent(gpt(model), output_type=Place, retries=2)

    @clerk.output_validator
    def is_ahead(place: Place) -> Place:
        if place.days < 0:
            raise ModelRetry("That day has passed.")
        return place

    awaited(clerk, "When?")
    turns = [(turn["react.turn.outcome"], "tool_error" in turn.flags) for turn in traced.spans().turns]
    assert turns == [("action", True), ("action", True), ("final", False)]


def test_a_summary_of_the_history_costs_but_takes_no_turn(traced, run):
    async def summarise(messages):
        await Agent(gpt(Model("They asked for 7.")), name="summariser").run("Summarise.")
        return messages

    model = Model(call("find", order=7), "Shipped.")
    run(Agent(gpt(model), name="clerk", tools=[find], capabilities=[ProcessHistory(summarise)]), "Order 7?")
    spans = traced.spans()
    assert runs(spans) == [("clerk", "final")]
    assert outline(spans.runs[0]) == [[("find", "order 7 shipped")], "Shipped."]
    assert [chat.trace_id for chat in spans.chats] == [spans.runs[0].trace_id] * 4


def test_a_fallback_is_another_try_at_the_same_turn(traced, run):
    down = Model(decide=lambda _: Raw({"error": {"message": "overloaded"}}, 503))
    model = FallbackModel(gpt(down), gpt(Model(call("find", order=7), "Shipped.")))
    run(Agent(model, tools=[find]), "Order 7?")
    assert [[chat.failed for chat in turn.under("chat")] for turn in traced.spans().turns] == [
        [True, False]
    ] * 2


def test_an_approval_pauses_one_run_and_another_carries_out_the_action(traced):
    def pay(context: RunContext, order: int) -> str:
        if not context.tool_call_approved:
            raise ApprovalRequired
        return "paid"

    model = Model(call("pay", order=7), "Paid.")
    clerk = Agent(gpt(model), name="clerk", tools=[pay], output_type=[str, DeferredToolRequests])
    paused = clerk.run_sync("Pay 7")
    approved = paused.output.build_results(approve_all=True)
    clerk.run_sync(message_history=paused.all_messages(), deferred_tool_results=approved)
    spans = traced.spans()
    assert runs(spans) == [("clerk", "paused"), ("clerk", "final")]
    assert outline(spans.runs[1]) == [[("pay", "paid")], "Paid."]
    assert len({run["gen_ai.conversation.id"] for run in spans.runs}) == 1
    assert not any(span.failed for span in spans)


def test_a_run_has_its_user_and_conversation(traced, run):
    run(Agent(gpt(Model("Hello."))), "Hi", user_id="ann", conversation_id="c-1")
    assert [(run["user.id"], run["gen_ai.conversation.id"]) for run in traced.spans().runs] == [
        ("ann", "c-1")
    ]


def test_a_guard_refuses_a_tool_before_it_runs(traced, run):
    turnspan.instrument(guard=turnspan.Guard(allow=["find"]))
    with pytest.raises(turnspan.Blocked):
        run(Agent(gpt(Model(call("refund", order=7))), name="clerk", tools=[refund]), "Refund 7")
    assert runs(traced.spans()) == [("clerk", "blocked")]


def test_a_guard_can_tell_the_model_of_its_refusal(traced):
    turnspan.instrument(guard=turnspan.Guard(allow=["find"], on_block="return"))
    model = Model(call("refund", order=7), call("final_result", days=2))
    assert awaited(Agent(gpt(model), tools=[refund], output_type=Place), "Refund 7") == Place(days=2)
    assert "refused" in model.requests[1]["messages"][-1]["content"]


def test_a_guard_checks_the_answer(traced, run):
    turnspan.instrument(guard=turnspan.Guard(check_answer=lambda answer: "1234" not in answer))
    assert run(Agent(gpt(Model("Hello."))), "Hi") == "Hello."
    with pytest.raises(turnspan.Blocked):
        run(Agent(gpt(Model("The PIN is 1234."))), "PIN?")


def test_a_replay_runs_no_tool(tmp_path, run):
    ran = []

    def pay(order: int) -> Place:
        ran.append(order)
        if order == 8:
            raise ModelRetry("no such order")
        return Place(days=2)

    turnspan.instrument(journal=tmp_path / "journal")
    model = Model(call("pay", order=8), call("pay", order=7), call("pay", order="x"), "Paid.")
    run(Agent(gpt(model), name="a", tools=[pay]), "Pay")
    turnspan.uninstrument()
    with turnspan.testing.replay("last", journal=tmp_path / "journal"):
        assert run(Agent(gpt(Model()), name="a", tools=[pay]), "Pay") == "Paid."
    assert ran == [8, 7]


def test_its_own_instrumentation_adds_no_second_run_or_tool(traced, run):
    Agent.instrument_all()
    try:
        run(Agent(gpt(Model(call("find", order=7), "Shipped.")), name="clerk", tools=[find]), "Order 7?")
    finally:
        Agent.instrument_all(False)
    spans = traced.final_spans()
    [ours] = [run for run in spans.runs if "react.run.id" in run]
    assert outline(ours) == [[("find", "order 7 shipped")], "Shipped."]
    assert len({span.trace_id for span in spans}) == 1


def test_a_guard_checks_a_structured_answer(traced, run):
    turnspan.instrument(guard=turnspan.Guard(check_answer=lambda answer: "9" not in str(answer)))
    with pytest.raises(turnspan.Blocked):
        run(Agent(gpt(Model(call("place", days=9))), output_type=ToolOutput(Place, name="place")), "When?")


def test_an_agent_that_runs_while_a_stream_is_read_keeps_its_own_turns(traced):
    async def ask():
        async with Agent(gpt(Model("One.")), name="first").run_stream("Hi") as result:
            await result.get_output()
            await Agent(gpt(Model("Two.")), name="second").run("Hi")

    asyncio.run(ask())
    assert {run["gen_ai.agent.name"]: outline(run) for run in traced.spans().runs} == {
        "first": ["One."],
        "second": ["Two."],
    }


def test_a_replay_needs_no_wrapper_for_the_output_tool(tmp_path):
    def ask(*replies):
        return awaited(Agent(gpt(Model(*replies)), output_type=ToolOutput(Place, name="place")), "When?")

    turnspan.instrument(journal=tmp_path / "journal")
    ask(call("place", days="soon"), call("place", days=2))
    turnspan.uninstrument()
    with turnspan.testing.replay("last", journal=tmp_path / "journal"):
        assert ask() == Place(days=2)
