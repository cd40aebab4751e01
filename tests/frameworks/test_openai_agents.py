"""Agents of the OpenAI Agents SDK, traced with no option."""

import asyncio
import copy
import os

import mcp
import pytest
from harness import OFFLINE, outline
from loop import conftest as both_providers
from mcp.server.mcpserver import MCPServer
from pydantic import BaseModel
from support import programs
from support.model import Model
from support.wire import Say, call

import turnspan
import turnspan.testing

os.environ.update(OFFLINE)

import agents
import agents.mcp
from agents import Agent, GuardrailFunctionOutput, RunConfig, Runner, RunState, function_tool

agents.set_trace_processors([])  # so that nothing is uploaded, even where a test turns its tracing on

provider, traced = both_providers.provider, both_providers.traced


class Place(BaseModel):
    city: str


@function_tool
def find(order: int) -> str:
    return f"order {order} shipped"


def refund(order: int) -> str:
    raise ConnectionError("the ledger is down")


def agent(name, model, api=agents.OpenAIResponsesModel, **options):
    return Agent(name, model=api("gpt-4o", model.async_client()), **options)


def awaited(*args, **options):
    return asyncio.run(Runner.run(*args, **options))


def blocking(*args, **options):
    return Runner.run_sync(*args, **options)


def streamed(*args, **options):
    async def read():
        result = Runner.run_streamed(*args, **options)
        async for _ in result.stream_events():
            pass
        return result

    return asyncio.run(read())


@pytest.fixture(params=[awaited, blocking, streamed])
def run(request):
    return request.param


def runs(spans):
    return [(run["gen_ai.agent.name"], run["react.run.outcome"]) for run in spans.runs]


@pytest.mark.parametrize("api", [agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel])
def test_a_run_has_its_name_and_measured_tools_and_sends_the_same_requests(traced, run, api):
    def ask():
        model = Model(call("find", order=7), "Shipped.")
        config = RunConfig(group_id="g")  # without one, each run makes up a key for the prompt cache
        result = run(agent("clerk", model, api, tools=[find]), "Order 7?", run_config=config)
        return result.final_output, model.requests

    seen, spans = ask(), traced.final_spans()
    assert seen == ask()
    assert runs(spans) == [("clerk", "final")]
    assert outline(spans.runs[0]) == [[("find", "order 7 shipped")], "Shipped."]
    assert not spans.tools[0].get("react.inferred")


def test_a_tool_keeps_the_exception_that_the_model_reads_as_text(traced, run):
    run(agent("clerk", Model(call("refund", order=7), "Sorry."), tools=[function_tool(refund)]), "Refund 7")
    spans = traced.spans()
    [tool] = spans.tools
    assert tool.failed
    assert tool["error.type"] == "ConnectionError"
    assert "the ledger is down" in tool.status
    assert runs(spans) == [("clerk", "final")]


def test_an_unhandled_exception_ends_the_run(traced, run):
    tool = function_tool(refund, failure_error_function=None)
    with pytest.raises(agents.UserError):
        run(agent("clerk", Model(call("refund", order=7)), tools=[tool]), "Refund 7")
    spans = traced.spans()
    assert (runs(spans), spans.tools[0]["error.type"]) == ([("clerk", "error")], "ConnectionError")


def test_running_out_of_turns_is_an_error(traced, run):
    with pytest.raises(agents.MaxTurnsExceeded):
        run(agent("clerk", Model(call("find", order=7)), tools=[find]), "Order 7?", max_turns=1)
    assert [span["error.type"].split(".")[-1] for span in traced.spans().runs] == ["MaxTurnsExceeded"]


def test_each_turn_of_a_handoff_is_in_the_run_of_the_agent_that_took_it(traced, run):
    started = []

    class Hooks(agents.RunHooks):
        async def on_agent_start(self, context, agent):
            started.append(agent.name)

    model = Model(call("transfer_to_clerk"), call("find", order=7), "Shipped.")
    run(agent("triage", model, handoffs=[agent("clerk", model, tools=[find])]), "Order 7?", hooks=Hooks())
    spans = traced.spans()
    assert [turn.parent["gen_ai.agent.name"] for turn in spans.turns] == ["triage", "clerk", "clerk"]
    assert [tool["gen_ai.tool.name"] for tool in spans.tools] == ["transfer_to_clerk", "find"]
    assert len({span.trace_id for span in spans}) == 1
    assert not any(span.failed or span.flags for span in spans)
    assert started == ["triage", "clerk"]


def test_a_person_is_asked_once_about_a_risky_handoff(traced):
    asked = []
    guard = turnspan.Guard(risky=["transfer_to_clerk"], approve=lambda name, _: not asked.append(name))
    turnspan.instrument(guard=guard)
    model = Model(call("transfer_to_clerk"), "Hello.")
    awaited(agent("triage", model, handoffs=[agent("clerk", model)]), "Hi")
    assert asked == ["transfer_to_clerk"]


def test_an_agent_used_as_a_tool_is_under_that_tool(traced, run):
    model = Model(call("ask", input="7?"), "It left.", "Shipped.")
    run(agent("boss", model, tools=[agent("clerk", model).as_tool("ask", "Ask.")]), "Order 7?")
    spans = traced.spans()
    assert runs(spans) == [("boss", "final"), ("clerk", "final")]
    assert outline(spans.runs[0]) == [[("ask", "It left.", ["It left."])], "Shipped."]


def screened(kind, verdict, **options):
    async def screen(context, _, text):
        said = await Runner.run(agent("checker", Model(verdict)), text)
        return GuardrailFunctionOutput(None, tripwire_triggered=said.final_output != "SAFE")

    guardrail = getattr(agents, f"{kind}_guardrail")(screen, **options)
    model = Model(call("find", order=7), "Shipped.")
    return agent("clerk", model, tools=[find], **{f"{kind}_guardrails": [guardrail]})


GUARDRAILS = [("input", {}), ("input", {"run_in_parallel": False}), ("output", {})]


@pytest.mark.parametrize(("kind", "options"), GUARDRAILS)
def test_a_guardrail_costs_but_takes_no_turn(traced, run, kind, options):
    run(screened(kind, "SAFE", **options), "Order 7?")
    spans = traced.spans()
    assert runs(spans) == [("clerk", "final")]
    assert outline(spans.runs[0]) == [[("find", "order 7 shipped")], "Shipped."]
    assert [chat.trace_id for chat in spans.chats] == [spans.runs[0].trace_id] * 3
    assert not any("react.thought" in turn for turn in spans.turns)


@pytest.mark.parametrize(("kind", "options"), GUARDRAILS)
def test_a_tripwire_ends_the_run_with_its_exception(traced, run, kind, options):
    with pytest.raises(agents.AgentsException) as raised:
        run(screened(kind, "UNSAFE", **options), "Order 7?")
    assert [span["error.type"].split(".")[-1] for span in traced.spans().runs] == [raised.type.__name__]


@pytest.mark.parametrize("sdk_traces", [False, True])
def test_the_conversation_is_the_group_or_the_session(traced, sdk_traces):
    def ask(**options):
        awaited(agent("clerk", Model("Hello.")), "Hi", **options)

    agents.set_tracing_disabled(not sdk_traces)
    try:
        ask(run_config=RunConfig(group_id="a"))
        ask(session=agents.SQLiteSession("b"))
        with agents.trace("support", group_id="c"):
            ask()
        ask(conversation_id="d")
    finally:
        agents.set_tracing_disabled(True)
    assert [run["gen_ai.conversation.id"] for run in traced.spans().runs] == list("abcd")


def test_a_structured_output_is_the_answer(traced, run):
    result = run(agent("clerk", Model('{"city": "Leeds"}'), output_type=Place), "Where?")
    assert result.final_output == Place(city="Leeds")
    assert [outline(run) for run in traced.spans().runs] == [['{"city": "Leeds"}']]


def test_an_approval_pauses_one_run_and_another_carries_out_the_action(traced, run):
    def pay(order: int) -> str:
        return "paid"

    model = Model(Say(None, [("call_Qm7vXk2LpR9sT4wYb8NcZ1dE", "pay", {"order": 7})]), "Paid.")
    clerk = agent("clerk", model, tools=[function_tool(pay, needs_approval=True)])
    state = asyncio.run(RunState.from_string(clerk, run(clerk, "Pay 7").to_state().to_string()))
    state.approve(*state.get_interruptions())
    run(clerk, state)
    spans = traced.spans()
    assert runs(spans) == [("clerk", "paused"), ("clerk", "final")]
    assert outline(spans.runs[1]) == [[("pay", "paid")], "Paid."]
    assert len({run["gen_ai.conversation.id"] for run in spans.runs}) == 1


def test_a_guard_refuses_a_tool_before_it_runs(traced, run):
    turnspan.instrument(guard=turnspan.Guard(allow=["find"]))
    with pytest.raises(turnspan.Blocked):
        run(agent("clerk", Model(call("refund", order=7)), tools=[function_tool(refund)]), "Refund 7")
    assert runs(traced.spans()) == [("clerk", "blocked")]


def test_a_guard_can_tell_the_model_of_its_refusal(traced):
    turnspan.instrument(guard=turnspan.Guard(allow=["find"], on_block="return"))
    model = Model(call("refund", order=7), "I may not.")
    awaited(agent("clerk", model, tools=[function_tool(refund)]), "Refund 7")
    assert "refused" in model.requests[1]["input"][-1]["output"]


def test_a_guard_checks_the_answer(traced, run):
    turnspan.instrument(guard=turnspan.Guard(check_answer=lambda answer: "1234" not in answer))
    assert run(agent("clerk", Model("Hello.")), "Hi").final_output == "Hello."
    with pytest.raises(turnspan.Blocked):
        run(agent("clerk", Model("The PIN is 1234.")), "PIN?")


def test_a_replay_runs_no_tool(tmp_path, run):
    ran = []

    def pay(order: int) -> Place:
        ran.append(order)
        return Place(city="Leeds") if order == 7 else refund(order)

    def ask(model):
        clerk = agent("clerk", model, tools=[function_tool(pay)])
        return run(agent("triage", model, handoffs=[clerk]), "Pay").final_output

    turnspan.instrument(journal=tmp_path / "journal")
    ask(Model(call("transfer_to_clerk"), call("pay", order=7), call("pay", order=8), "One is paid."))
    turnspan.uninstrument()
    with turnspan.testing.replay("last", journal=tmp_path / "journal"):
        assert ask(Model()) == "One is paid."
    assert ran == [7, 8]


def test_the_programs_own_decorators_add_no_span(traced, run):
    @function_tool
    @turnspan.tool
    def track(parcel: str) -> str:
        return "in Leeds"

    @turnspan.agent(name="desk")
    def solve():
        return run(agent("clerk", Model(call("track", parcel="P7"), "Leeds."), tools=[track]), "P7?")

    solve()
    spans = traced.spans()
    assert runs(spans) == [("desk", "final")]
    assert (outline(spans.runs[0]), len(spans.tools)) == ([[("track", "in Leeds")], "Leeds."], 1)


def test_parallel_tools_of_two_users_stay_in_their_own_runs(traced):
    async def serve():
        all_started = asyncio.Barrier(4)

        async def meet(who: str) -> str:
            await all_started.wait()
            return who

        async def ask(user):
            model = Model(Say(None, [(None, "meet", {"who": f"{user}{n}"}) for n in (1, 2)]), user)
            with turnspan.context(user_id=user):
                await Runner.run(agent("clerk", model, tools=[function_tool(meet)]), "Go")

        await asyncio.gather(ask("a"), ask("b"))

    asyncio.run(serve())
    assert {run["user.id"]: outline(run) for run in traced.spans().runs} == {
        user: [[("meet", f"{user}1"), ("meet", f"{user}2")], user] for user in "ab"
    }


def test_a_tool_that_has_been_traced_can_still_be_copied(traced):
    awaited(agent("clerk", Model("Hello."), tools=[find]), "Hi")
    for tool in copy.copy(find), copy.deepcopy(find):
        awaited(agent("clerk", Model(call("find", order=7), "Shipped."), tools=[tool]), "Order 7?")
    assert [tool["gen_ai.tool.call.result"] for tool in traced.spans().tools] == ["order 7 shipped"] * 2


def test_an_mcp_servers_tool_has_one_span(traced):
    server = MCPServer("shop")
    server.tool(name="track")(lambda parcel: "in Leeds")

    class Shop(agents.mcp.MCPServer):
        name = "shop"
        connect = cleanup = list_prompts = get_prompt = None

        async def list_tools(self, *_):
            async with mcp.Client(server) as client:
                return (await client.list_tools()).tools

        async def call_tool(self, tool_name, arguments, meta=None):
            async with mcp.Client(server) as client:
                return await client.call_tool(tool_name, arguments)

    awaited(agent("clerk", Model(call("track", parcel="P7"), "Leeds."), mcp_servers=[Shop()]), "P7?")
    [tool] = [tool for tool in traced.spans().tools if "react.run.id" in tool]
    assert (tool.parent.role, tool.get("react.inferred", False)) == ("turn", False)
    assert "in Leeds" in tool["gen_ai.tool.call.result"]


def test_a_programs_own_package_of_that_name_is_left_alone(tmp_path):
    (tmp_path / "agents.py").write_text("class Runner:\n    run = len\n")
    source = "import agents, turnspan; turnspan.instrument(journal='j'); print(agents.Runner.run is len)"
    done = programs.python("-c", source, cwd=tmp_path)
    assert (done.stdout, done.stderr) == ("True\n", "")
