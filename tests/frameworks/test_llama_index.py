"""LlamaIndex: each agent's name and end, its handoffs, and each tool's own result and exception."""

# ruff: noqa: F811 - each test names the imported fixture

import asyncio
import os

import pytest
from harness import OFFLINE, outline
from loop.conftest import provider, traced  # noqa: F401 - fixtures
from pydantic import BaseModel
from support.model import Model, Raw, http
from support.wire import Say, call

import turnspan
from turnspan.testing import replay

os.environ.update(OFFLINE)

from llama_index.core.agent.workflow import AgentWorkflow, FunctionAgent, ReActAgent
from llama_index.core.workflow import (
    Context,
    HumanResponseEvent,
    InputRequiredEvent,
    StartEvent,
    StopEvent,
    Workflow,
    step,
)
from llama_index.llms.openai import OpenAI

LOOKUP, SHIPPED = call("lookup", order="7"), [("lookup", "order 7 has shipped")]
ACT = 'Thought: Find it.\nAction: lookup\nAction Input: {"order": "7"}'
ANSWER = "Thought: I can answer.\nAnswer: Done."


def lookup(order: str) -> str:
    """Find an order."""
    if order == "missing":
        raise LookupError("no order has that number")
    return f"order {order} has shipped"


def agent(model, kind=FunctionAgent, tools=(lookup,), name="clerk", **options):
    client = http.AsyncClient(transport=http.MockTransport(model.handle))
    llm = OpenAI("gpt-4o", api_key="unused", max_retries=0, async_http_client=client)
    return kind(name=name, description="Knows orders.", tools=list(tools), llm=llm, **options)


def ask(workflow):
    async def main():
        return await workflow.run("Order 7?")

    return asyncio.run(main())


def named(spans):
    return [(run["gen_ai.agent.name"], outline(run)) for run in spans.runs if run.under("turn")]


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(
    ("kind", "replies"), [(FunctionAgent, [LOOKUP, "Done."]), (ReActAgent, [ACT, ANSWER])]
)
def test_an_agent_is_a_named_run_with_measured_tools(traced, kind, replies, streaming):
    assert str(ask(agent(Model(*replies), kind, streaming=streaming))) == "Done."
    spans = traced.spans()
    assert named(spans) == [("clerk", [SHIPPED, "Done."])]
    assert not spans.tools[0].get("react.inferred")


def test_parallel_tools_each_have_their_own_result_or_exception(traced):
    both = Say(calls=[("a", "lookup", {"order": "missing"}), ("b", "lookup", {"order": "7"})])
    ask(agent(Model(both, "Done."), streaming=False))
    tools = {span["gen_ai.tool.call.id"]: span for span in traced.spans().tools}
    assert (tools["a"].failed, tools["a"]["error.type"]) == (True, "LookupError")
    assert (tools["b"].failed, tools["b"]["gen_ai.tool.call.result"]) == (False, "order 7 has shipped")


def test_each_turn_of_a_handoff_belongs_to_the_agent_that_took_it(traced):
    model = Model(call("handoff", to_agent="clerk", reason="Orders."), LOOKUP, "Done.")
    ask(AgentWorkflow([agent(model, name="desk"), agent(model)], root_agent="desk"))
    spans = traced.spans()
    (first, [[(action, *_)]]), second = named(spans)
    assert (first, action, second) == ("desk", "handoff", ("clerk", [SHIPPED, "Done."]))
    assert len({span.trace_id for span in spans}) == 1
    assert not any(run.flags or run.failed for run in spans.runs)


def test_an_agent_as_a_tool_is_below_that_tool(traced):
    model = Model(call("ask_clerk"), LOOKUP, "Shipped.", "Done.")

    async def ask_clerk() -> str:
        """Ask the clerk."""
        return str(await agent(model).run("Look."))

    ask(agent(model, tools=[ask_clerk], name="lead"))
    inner = [SHIPPED, "Shipped."]
    assert named(traced.spans()) == [
        ("lead", [[("ask_clerk", "Shipped.", inner)], "Done."]),
        ("clerk", inner),
    ]


def test_a_workflow_of_agents_is_one_trace(traced):
    model = Model(LOOKUP, "Shipped.", "Done.")

    class Support(Workflow):
        @step
        async def answer(self, event: StartEvent) -> StopEvent:
            found = await agent(model).run("Order 7?")
            return StopEvent(await agent(model, name="writer").run(str(found)))

    async def main():
        await Support().run()

    asyncio.run(main())
    spans = traced.spans()
    assert named(spans) == [("clerk", [SHIPPED, "Shipped."]), ("writer", ["Done."])]
    assert len({span.trace_id for span in spans}) == 1


def test_a_reply_that_cannot_be_parsed_is_retried_in_the_same_run(traced):
    ask(agent(Model("Thought: Find it.\nAction: lookup", ACT, ANSWER), ReActAgent))
    (run,) = traced.spans().runs
    assert [turn["react.turn.outcome"] for turn in run.under("turn")] == ["unparsed", "action", "final"]
    assert "history_dropped" not in run.flags


def test_shaping_the_answer_costs_but_is_no_turn(traced):
    class Status(BaseModel):
        shipped: bool

    model = Model(LOOKUP, "Done.", '{"shipped": true}')
    assert ask(agent(model, output_cls=Status)).structured_response == {"shipped": True}
    spans = traced.spans()
    assert (named(spans), len(spans.chats)) == ([("clerk", [SHIPPED, "Done."])], 3)


def test_a_crash_ends_the_run_as_an_error(traced):
    with pytest.raises(Exception, match="400"):
        ask(agent(Model(LOOKUP, Raw({"error": {"message": "no"}}, 400))))
    (run,) = traced.spans().runs
    assert (run.failed, run["error.type"]) == (True, "BadRequestError")


def test_agents_at_once_keep_their_own_turns(traced):
    model = Model(decide=lambda request: "Done." if "shipped" in str(request["messages"]) else LOOKUP)
    clerk = agent(model)

    async def serve(user):
        with turnspan.context(user_id=user):
            await clerk.run("Order 7?")

    async def main():
        await asyncio.gather(serve("ann"), serve("bo"))

    asyncio.run(main())
    spans = traced.spans()
    assert named(spans) == [("clerk", [SHIPPED, "Done."])] * 2
    assert {run["user.id"] for run in spans.runs} == {"ann", "bo"}


def test_waiting_for_a_person_is_no_error(traced):
    async def confirm(ctx: Context) -> str:
        """Ask a person."""
        reply = await ctx.wait_for_event(HumanResponseEvent, waiter_event=InputRequiredEvent(), waiter_id="q")
        return reply.response

    async def main():
        handler = agent(Model(call("confirm"), "Done."), tools=[confirm]).run("Refund it?")
        async for event in handler.stream_events():
            if isinstance(event, InputRequiredEvent):
                handler.ctx.send_event(HumanResponseEvent(response="yes"))
        await handler

    asyncio.run(main())
    spans = traced.spans()
    assert not any(span.failed or span.flags for span in spans)
    assert spans.tools[-1]["gen_ai.tool.call.result"] == "yes"
    assert [turn["react.turn.outcome"] for turn in spans.turns] == ["action", "final"]


def test_a_refused_tool_does_not_run(traced):
    turnspan.instrument(guard=turnspan.Guard(allow=["refund"], on_block="return"))
    model = Model(LOOKUP, "Done.")
    ask(agent(model))
    assert model.requests[-1]["messages"][-1]["content"].startswith("Error: the call was refused")


def test_decorators_on_top_add_no_second_span(traced):
    @turnspan.agent(name="clerk")
    async def answer():
        return await agent(Model(LOOKUP, "Done."), tools=[turnspan.tool(lookup)]).run("Order 7?")

    asyncio.run(answer())
    spans = traced.spans()
    assert (named(spans), len(spans.runs), len(spans.tools)) == ([("clerk", [SHIPPED, "Done."])], 1, 1)


def test_a_replay_needs_no_model_and_no_tool_and_the_requests_are_as_untraced():
    looked_up = []

    def find(order: str) -> dict:
        """Find an order."""
        looked_up.append(order)
        return {"order": order, "shipped": True}

    def serve(*replies):
        model = Model(*replies)
        desk, clerk = agent(model, name="desk"), agent(model, tools=[find])
        answer = ask(AgentWorkflow([desk, clerk], root_agent="desk"))
        # A traced stream is asked for its usage.
        return str(answer), [request | {"stream_options": None} for request in model.requests]

    replies = call("handoff", to_agent="clerk", reason="Orders."), call("find", order="7"), "Done."
    untraced = serve(*replies)
    turnspan.instrument(journal="journal", console=False)
    assert serve(*replies) == untraced
    turnspan.uninstrument()

    with replay("last", journal="journal"):
        assert serve() == ("Done.", [])
    assert looked_up == ["7", "7"]
