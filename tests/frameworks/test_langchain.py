"""LangChain and LangGraph, in this process: what is taken from the framework, with no option."""

import asyncio
import json
import os
import threading
from functools import partial

import pytest
from harness import OFFLINE, outline

os.environ.update(OFFLINE)

from langchain.agents import create_agent, middleware
from langchain.agents.structured_output import ToolStrategy
from langchain.tools import ToolRuntime
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_core.tools import StructuredTool, ToolException, tool
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, create_react_agent, tools_condition
from langgraph.types import Command, interrupt
from langgraph_supervisor import create_supervisor
from loop import conftest as both_providers
from opentelemetry import trace
from pydantic import BaseModel
from support import mcp_shop
from support.model import Model, http
from support.wire import Say, call

import turnspan
from turnspan.testing import replay

provider, traced = both_providers.provider, both_providers.traced
pytestmark = [pytest.mark.filterwarnings("ignore:.*create_react_agent")]

ASK = {"messages": [("user", "Where is order 7?")]}
THREAD = {"configurable": {"thread_id": "ticket-9"}}
LOOKUP, ANSWER = call("lookup", order="7"), "It has shipped."
SHIPPED = [("lookup", "order 7 has shipped")]


def lookup(order: str) -> str:
    """Find an order."""
    return f"order {order} has shipped"


def refund(order: str) -> str:
    """Refund an order."""
    raise ConnectionError("the bank is down")


def chat(*replies, decide=None):
    transport = http.MockTransport(Model(*replies, decide=decide).handle)
    return ChatOpenAI(
        model="gpt-4o",
        api_key="unused",
        base_url="http://127.0.0.1/v1",
        max_retries=0,
        stream_usage=True,
        use_responses_api=False,
        http_client=http.Client(transport=transport),
        http_async_client=http.AsyncClient(transport=transport),
    )


def graph_of(name=None, /, **nodes):
    """The nodes, one after another."""
    builder = StateGraph(MessagesState).add_sequence(list(nodes.items()))
    return builder.add_edge(START, next(iter(nodes))).compile(name=name)


def with_tool_node(model, tools, name=None, **options):
    bound = model.bind_tools(tools)
    builder = StateGraph(MessagesState)
    builder.add_node("think", lambda state: {"messages": bound.invoke(state["messages"])})
    builder.add_node("act", ToolNode(tools)).add_edge(START, "think").add_edge("act", "think")
    builder.add_conditional_edges("think", tools_condition, {"tools": "act", "__end__": "__end__"})
    return builder.compile(name=name, **options)


def by_hand(model, functions, messages):
    tools = {function.__name__: tool(function) for function in functions}
    bound, messages = model.bind_tools(list(tools.values())), list(messages)
    while (reply := bound.invoke(messages)).tool_calls:
        messages += [reply, *[tools[asked["name"]].invoke(asked) for asked in reply.tool_calls]]
    return reply


def with_own_loop(model, tools, name):
    return graph_of(name, loop=lambda state: {"messages": by_hand(model, tools, state["messages"])})


async def drain(stream):
    return [item async for item in stream]


def names(runs):
    return [run["gen_ai.agent.name"] for run in runs]


def outcomes(runs):
    return [run["react.run.outcome"] for run in runs]


def one_run(spans, name, turns):
    (run,) = spans.runs
    assert (run["gen_ai.agent.name"], outline(run), run["react.run.outcome"]) == (name, turns, "final")
    assert not any(span["react.inferred"] or span.under("tool") for span in spans.tools)
    return run


WAYS = {
    "invoke": lambda agent: agent.invoke(ASK),
    "ainvoke": lambda agent: asyncio.run(agent.ainvoke(ASK)),
    "stream": lambda agent: list(agent.stream(ASK, stream_mode="messages")),
    "astream": lambda agent: asyncio.run(drain(agent.astream(ASK))),
    "astream_events": lambda agent: asyncio.run(drain(agent.astream_events(ASK))),
    "batch": lambda agent: agent.batch([ASK]),
}
each_call = pytest.mark.parametrize("way", [WAYS["invoke"], WAYS["ainvoke"]], ids=["sync", "async"])


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("build", [create_agent, create_react_agent, with_tool_node, with_own_loop])
def test_a_graph_is_a_named_run_with_measured_tools(traced, build, way):
    WAYS[way](build(chat(LOOKUP, ANSWER), [lookup], name="support"))

    run = one_run(traced.spans(), "support", [SHIPPED, ANSWER])
    assert (run["react.answer"], run["react.run.input_tokens"], run.flags) == (ANSWER, 200, set())


def test_a_graph_with_no_name_has_the_runs_name_or_the_programs(traced):
    by_hand(chat(ANSWER), [lookup], [HumanMessage("Hello.")])
    create_agent(chat(ANSWER)).invoke(ASK)
    create_agent(chat(ANSWER)).with_config(run_name="triage").invoke(ASK)

    program, *graphs = names(traced.final_spans().runs)
    assert graphs == [program, "triage"]


def test_an_entrypoint_is_named_for_its_function(traced):
    model = chat(LOOKUP, ANSWER)

    @entrypoint()
    def support(state):
        return task(by_hand)(model, [lookup], state["messages"]).result()

    support.invoke(ASK)
    one_run(traced.spans(), "support", [SHIPPED, ANSWER])


def test_a_graph_that_calls_no_model_leaves_nothing(traced):
    graph_of(count=lambda state: {}).invoke(ASK)

    assert traced.spans() == []


def test_a_loop_by_hand_has_measured_tools(traced):
    by_hand(chat(LOOKUP, ANSWER), [lookup], ASK["messages"])

    spans = traced.final_spans()
    assert [outline(run) for run in spans.runs] == [[SHIPPED, ANSWER]]
    assert [span["react.inferred"] for span in spans.tools] == [False]


@pytest.mark.parametrize("place", ["metadata", "configurable"])
@pytest.mark.parametrize("key", ["thread_id", "session_id"])
def test_users_at_once_keep_their_own_runs(traced, place, key):
    together = threading.Barrier(2, timeout=30)

    def decide(request):
        together.wait()
        return ANSWER if len(request["messages"]) > 1 else Say(calls=[("call_1", "lookup", {"order": "7"})])

    configs = [{place: {"user_id": user, key: number}} for number, user in enumerate(["ann", "bob"])]
    create_agent(chat(decide=decide), [lookup]).batch([ASK, ASK], configs)

    assert sorted((r["user.id"], r["gen_ai.conversation.id"], outline(r)) for r in traced.spans().runs) == [
        ("ann", "0", [SHIPPED, ANSWER]),
        ("bob", "1", [SHIPPED, ANSWER]),
    ]


@each_call
def test_a_tool_is_the_parent_of_its_work_and_hides_what_was_injected(traced, way):
    inside = []

    def lookup(order: str, runtime: ToolRuntime) -> str:
        """Find an order."""
        inside.append(f"{trace.get_current_span().get_span_context().span_id:016x}")
        return runtime.tool_call_id

    both = Say(calls=[("a", "lookup", {"order": "7"}), ("b", "lookup", {"order": "7"})])
    way(create_agent(chat(both, ANSWER), [lookup]))

    tools = traced.spans().tools
    assert sorted(inside) == sorted(span.span_id for span in tools)
    assert [span.json("gen_ai.tool.call.arguments") for span in tools] == [{"order": "7"}] * 2
    assert all(span["gen_ai.tool.call.id"] == span["gen_ai.tool.call.result"] for span in tools)


@each_call
def test_a_tool_that_raises_ends_its_run_as_an_error(traced, way):
    with pytest.raises(ConnectionError):
        way(create_agent(chat(call("refund", order="7")), [refund]))

    spans = traced.spans()
    assert [span["error.type"] for span in (*spans.runs, *spans.tools)] == ["ConnectionError"] * 2


def test_each_try_of_a_tool_is_a_span_of_its_turn(traced):
    retry = middleware.ToolRetryMiddleware(max_retries=1, initial_delay=0)
    create_agent(chat(call("refund", order="7"), ANSWER), [refund], middleware=[retry]).invoke(ASK)

    first, last = traced.spans().turns
    assert [span["error.type"] for span in first.under("tool")] == ["ConnectionError"] * 2
    assert (first.flags, last["react.answer"]) == ({"tool_error"}, ANSWER)


@each_call
def test_a_second_try_that_works_is_the_same_action(traced, way):
    failures = [ConnectionError()]

    def lookup(order: str) -> str:
        """Find an order."""
        if failures:
            raise failures.pop()
        return "shipped"

    retry = middleware.ToolRetryMiddleware(initial_delay=0)
    way(create_agent(chat(LOOKUP, ANSWER), [lookup], middleware=[retry]))

    turn, _ = traced.spans().turns
    tries = [(span.failed, span.get("gen_ai.tool.call.result")) for span in turn.under("tool")]
    assert tries == [(True, None), (False, "shipped")]
    assert (turn["react.observation.text"], turn.flags) == ("shipped", set())


@pytest.mark.parametrize("is_async", [False, True])
def test_a_tool_that_calls_itself_is_guarded_each_time(traced, is_async):
    ran = []

    def lookup(order: str) -> str:
        """Find an order."""
        ran.append(order)
        return itself.invoke({"order": order + "0"})

    async def lookup_async(order: str) -> str:
        return lookup(order)

    itself = StructuredTool.from_function(lookup, lookup_async)
    guard = turnspan.Guard(
        risky=["lookup"], approve=lambda _, given: given["order"] != "700", on_block="return"
    )
    turnspan.instrument(guard=guard)
    WAYS["ainvoke" if is_async else "invoke"](create_agent(chat(LOOKUP, ANSWER), [itself]))

    first, second, refused = traced.spans().tools
    assert (ran, second.parent, refused.parent) == (["7", "70"], first, second)
    assert "refused" in refused["gen_ai.tool.call.result"]


def test_a_failure_that_the_tool_handles_is_still_one(traced):
    def lookup(order: str) -> str:
        raise ToolException("Try the other shop.")

    handled = StructuredTool.from_function(lookup, description="Find an order.", handle_tool_error=True)
    create_agent(chat(LOOKUP, ANSWER), [handled]).invoke(ASK)

    (span,) = traced.spans().tools
    assert (span.failed, span["gen_ai.tool.call.result"]) == (True, "Try the other shop.")


@each_call
def test_an_agent_as_a_tool_is_below_that_tool(traced, way):
    model = chat(call("ask", request="Find 7."), LOOKUP, "Shipped.", ANSWER)
    clerk = create_agent(model, [lookup], name="clerk")

    def ask(request: str) -> str:
        """Ask the clerk."""
        return clerk.invoke({"messages": request})["messages"][-1].text

    way(create_agent(model, [ask], name="support"))

    runs = traced.spans().runs
    assert names(runs) == ["support", "clerk"]
    assert outline(runs[0]) == [[("ask", "Shipped.", [SHIPPED, "Shipped."])], ANSWER]


@each_call
def test_agents_that_are_nodes_are_runs_of_one_trace(traced, way):
    model = chat(LOOKUP, "Shipped.", ANSWER)
    way(graph_of("desk", first=create_agent(model, [lookup], name="clerk"), writer=create_agent(model)))

    desk, *members = runs = traced.spans().runs
    assert (names(runs), outcomes(runs)) == (["desk", "clerk", "writer"], ["final"] * 3)
    assert desk.children == members
    assert [outline(run) for run in members] == [[SHIPPED, "Shipped."], [ANSWER]]


def test_nodes_that_run_side_by_side_have_their_own_turns(traced):
    together = threading.Barrier(2, timeout=30)

    def decide(request):
        together.wait()
        return (
            ANSWER
            if len(request["messages"]) > 1
            else call("lookup", order=request["messages"][0]["content"])
        )

    def work(order, state):
        return {"messages": by_hand(chat(decide=decide), [lookup], [("user", order)])}

    builder = StateGraph(MessagesState)
    for order in "78":
        builder.add_node(order, partial(work, order)).add_edge(START, order)
    builder.compile().invoke(ASK)

    spans = traced.spans()
    assert sorted(map(outline, spans.runs)) == [
        [[("lookup", f"order {n} has shipped")], ANSWER] for n in "78"
    ]
    assert len({span.trace_id for span in spans}) == 1


def supervised():
    model = chat(call("transfer_to_clerk"), LOOKUP, "Shipped.", ANSWER)
    return create_supervisor([create_agent(model, [lookup], name="clerk")], model=model).compile(name="desk")


@each_call
def test_a_supervisor_and_its_worker_each_have_their_own_turns(traced, way):
    way(supervised().with_config(THREAD))

    spans = traced.spans()
    desk, *members = spans.runs
    assert (names(members), desk.children) == (["supervisor", "clerk", "supervisor"], members)
    assert [outline(run) for run in members] == [
        [[("transfer_to_clerk", "Successfully transferred to clerk")]],
        [SHIPPED, "Shipped."],
        [ANSWER],
    ]
    assert not any(span.failed or span.flags for span in spans)
    assert "unfinished" not in outcomes(spans.runs)


@each_call
def test_a_summary_costs_but_is_no_turn(traced, way):
    model = chat(LOOKUP, call("lookup", order="8"), "They asked about 7.", ANSWER)
    summarise = middleware.SummarizationMiddleware(model, trigger=("messages", 5), keep=("messages", 2))
    way(create_agent(model, [lookup], middleware=[summarise], name="support"))

    run = one_run(traced.spans(), "support", [SHIPPED, [("lookup", "order 8 has shipped")], ANSWER])
    assert run["react.run.input_tokens"] == 400
    assert not run.flags


@pytest.mark.parametrize("keeps_question", [True, False])
def test_trimming_is_flagged_only_if_it_loses_the_question(traced, keeps_question):
    @middleware.wrap_model_call
    def trim(request, handler):
        question, *rest = request.messages
        return handler(request.override(messages=[question] * (keeps_question or len(rest) < 3) + rest[-2:]))

    model = chat(LOOKUP, call("lookup", order="8"), ANSWER)
    create_agent(model, [lookup], middleware=[trim], name="support").invoke(ASK)
    assert ("history_dropped" in traced.spans().runs[0].flags) is not keeps_question


def test_a_guardrail_costs_but_is_no_turn(traced):
    model = chat("SAFE", LOOKUP, ANSWER, "SAFE")

    def check(state, runtime):
        model.invoke(state["messages"])

    checks = [middleware.before_agent(name="ask")(check), middleware.after_agent(name="answer")(check)]
    create_agent(model, [lookup], middleware=checks, name="support").invoke(ASK)

    run = one_run(traced.spans(), "support", [SHIPPED, ANSWER])
    assert (run["react.answer"], run["react.run.input_tokens"]) == (ANSWER, 400)


class Status(BaseModel):
    days: int


each_mode = pytest.mark.parametrize(
    "mode",
    [
        {"stream_mode": "values"},
        {"stream_mode": "messages"},
        {"stream_mode": "messages", "version": "v2"},
        {"stream_mode": ["messages", "custom"], "subgraphs": True},
        {"stream_mode": ["messages", "updates"]},
    ],
    ids=str,
)


@each_mode
def test_a_structured_answer_is_final_after_its_retry(traced, mode):
    model = chat(LOOKUP, call("Status", days="soon"), call("Status", days=2))
    list(create_agent(model, [lookup], response_format=ToolStrategy(Status)).stream(ASK, **mode))

    spans = traced.spans()
    assert (outcomes(spans.runs), len(spans.turns)) == (["final"], 3)
    assert json.loads(spans.runs[0]["react.answer"]) == {"days": 2}


@each_mode
def test_a_tool_that_returns_directly_gives_the_answer(traced, mode):
    model = chat(LOOKUP, "SAFE")
    check = middleware.after_agent(name="check")(lambda state, runtime: model.invoke("Is it safe?") and None)
    agent = create_agent(model, [tool(lookup, return_direct=True)], middleware=[check])
    asyncio.run(drain(agent.astream(ASK, **mode)))

    (run,) = traced.spans().runs
    assert (run["react.run.outcome"], run["react.answer"]) == ("final", "order 7 has shipped")


def test_an_answer_that_is_structured_afterwards_stays_one_run(traced):
    model = chat(LOOKUP, ANSWER, '{"days": 2}')
    create_react_agent(model, [lookup], response_format=Status).invoke(ASK)

    spans = traced.spans()
    assert [turn["react.turn.outcome"] for turn in spans.turns] == ["action", "thought", "final"]
    assert [run["react.answer"] for run in spans.runs] == ['{"days": 2}']


def asks_first(order: str) -> str:
    """Refund an order."""
    return interrupt(order)


APPROVE = {"decisions": [{"type": "approve"}]}
PAUSES = {
    "in the tool": (
        lambda model, **o: with_tool_node(model, [tool("lookup")(asks_first)], **o),
        SHIPPED[0][1],
    ),
    "before the node": (
        lambda model, **o: with_tool_node(model, [lookup], interrupt_before=["act"], **o),
        None,
    ),
    "in middleware": (
        lambda model, **o: create_agent(
            model, [lookup], middleware=[middleware.HumanInTheLoopMiddleware({"lookup": True})], **o
        ),
        APPROVE,
    ),
}


@pytest.mark.parametrize("where", PAUSES)
def test_a_pause_and_its_resumption_are_runs_of_one_conversation(traced, where):
    build, decision = PAUSES[where]
    agent = build(chat(LOOKUP, ANSWER), checkpointer=InMemorySaver())
    list(agent.stream(ASK, THREAD, stream_mode="messages"))
    agent.invoke(decision and Command(resume=decision), THREAD)

    spans = traced.spans()
    assert outcomes(spans.runs) == ["paused", "final"]
    assert outline(spans.runs[1]) == [SHIPPED, ANSWER]
    assert {run["gen_ai.conversation.id"] for run in spans.runs} == {"ticket-9"}
    assert not any(span.failed or span.flags for span in spans)


def test_a_call_that_a_person_declined_is_the_resumed_runs_first_turn(traced):
    agent = PAUSES["in middleware"][0](chat(LOOKUP, "I may not."), checkpointer=InMemorySaver())
    agent.invoke(ASK, THREAD)
    agent.invoke(Command(resume={"decisions": [{"type": "reject", "message": "Not this one."}]}), THREAD)

    declined, _ = traced.spans().runs[1].under("turn")
    assert declined["react.action.name"] == "lookup"
    assert "Not this one." in declined["react.observation.text"]


def test_a_members_pause_is_its_graphs_too(traced):
    clerk = create_agent(chat(call("asks_first", order="7")), [asks_first], name="clerk")
    graph_of("desk", clerk=clerk).builder.compile(InMemorySaver()).invoke(ASK, THREAD)

    assert outcomes(traced.spans().runs) == ["paused", "paused"]


@each_call
def test_a_refusal_reaches_the_model_as_the_tools_message(traced, way):
    agent = create_agent(chat(call("refund", order="7"), ANSWER), [lookup, refund])
    turnspan.instrument(guard=turnspan.Guard(allow=["lookup"], on_block="return"))
    message = way(agent)["messages"][2]

    assert (type(message), message.status, message.name) == (ToolMessage, "error", "refund")
    assert "refused" in message.text
    assert len(traced.spans().tools) == 1


def test_the_programs_own_wrappers_add_no_span(traced):
    agent = create_agent(chat(LOOKUP, ANSWER), [turnspan.tool(lookup)], name="support")
    turnspan.agent(name="mine")(lambda: agent.invoke(ASK))()

    one_run(traced.spans(), "mine", [SHIPPED, ANSWER])


def test_targets_on_the_frameworks_methods_add_no_span(traced):
    turnspan.instrument(
        agent=["langgraph.pregel.main:Pregel.invoke"], tool=["langchain_core.tools.base:BaseTool.invoke"]
    )
    create_agent(chat(LOOKUP, ANSWER), [lookup]).invoke(ASK)

    one_run(traced.spans(), "invoke", [SHIPPED, ANSWER])


def test_targets_add_no_run_to_a_supervisors(traced):
    turnspan.instrument(
        agent=["langgraph.pregel.main:Pregel.invoke"], tool=["langchain_core.tools.base:BaseTool.invoke"]
    )
    supervised().invoke(ASK)

    spans = traced.spans()
    assert [len(run.under("turn")) for run in spans.runs] == [0, 1, 2, 1]
    assert [span["gen_ai.tool.name"] for span in spans.tools] == ["transfer_to_clerk", "lookup"]


def test_a_tool_that_calls_an_mcp_server_is_one_span(traced):
    with mcp_shop.serving(mcp_shop.shop([]).streamable_http_app()) as url:

        async def lookup(order: str) -> str:
            """Find an order."""
            async with mcp_shop.connected(f"{url}/mcp") as session:
                return (await session.call_tool("lookup", {"order": order})).content[0].text

        asyncio.run(create_agent(chat(LOOKUP, ANSWER), [lookup], name="support").ainvoke(ASK))

    run = one_run(traced.spans(), "support", [SHIPPED, ANSWER])
    assert [span.name for span in run.under("turn")[0].under("tool")] == ["execute_tool lookup"]


@each_call
def test_a_replay_runs_no_tool(tmp_path, way):
    ran = []

    def lookup(order: str) -> dict:
        """Find an order."""
        ran.append(order)
        return {"shipped": True}

    turnspan.instrument(journal=tmp_path / "journal")
    recorded = way(create_agent(chat(LOOKUP, ANSWER), [lookup]))["messages"]
    turnspan.uninstrument()
    with replay("last", journal=tmp_path / "journal"):
        replayed = way(create_agent(chat(), [lookup]))["messages"]

    assert ran == ["7"]
    assert [(type(m), m.content) for m in replayed] == [(type(m), m.content) for m in recorded]


def test_a_replay_follows_a_handoff(tmp_path):
    turnspan.instrument(journal=tmp_path / "journal")
    supervised().invoke(ASK)
    turnspan.uninstrument()
    # The supervisor makes up a random id for each handoff back.
    with replay("last", journal=tmp_path / "journal", ignore=[r"[0-9a-f-]{36}"]):
        assert supervised().invoke(ASK)["messages"][-1].text == ANSWER


def test_uninstrument_leaves_the_framework_untraced(traced):
    turnspan.uninstrument()
    create_agent(chat(LOOKUP, ANSWER), [lookup]).invoke(ASK)

    assert traced.final_spans() == []
