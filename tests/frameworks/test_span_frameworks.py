"""The frameworks that are read from their own spans: Strands, Google ADK, AutoGen and Agent Framework."""

import asyncio
import os
import threading

import pytest
from harness import OFFLINE
from support import application
from support.model import Model, Raw
from support.traced import Traced
from support.wire import Say, call

import turnspan

os.environ.update(OFFLINE, AWS_EC2_METADATA_DISABLED="true", AGENT_FRAMEWORK_USER_AGENT_DISABLED="true")

import agent_framework
import agent_framework.openai
import pydantic
import pydantic_ai
import strands
import strands.models.openai
import strands.multiagent
import strands.telemetry.tracer
from autogen_agentchat import agents as autogen_agents
from autogen_agentchat import conditions, teams
from autogen_agentchat import tools as autogen_tools
from autogen_ext.models.openai import OpenAIChatCompletionClient
from google.adk import agents as adk_agents
from google.adk.models.lite_llm import LiteLlm
from google.adk.runners import InMemoryRunner
from google.adk.tools.agent_tool import AgentTool
from google.genai import types
from opentelemetry import trace
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

MODEL = "gpt-4o-2024-08-06"


def find(order: int) -> str:
    """Find an order."""
    return f"parcel P{order}"


def stock(sku: str) -> str:
    """Count an item."""
    raise RuntimeError("the warehouse is offline")


class Strands:
    def agent(self, url, name, tools=(), **options):
        model = strands.models.openai.OpenAIModel(
            client_args={"base_url": url, "api_key": "unused", "max_retries": 0}, model_id=MODEL
        )
        tools = [tool if hasattr(tool, "tool_spec") else strands.tool(tool) for tool in tools]
        return strands.Agent(model, tools=tools, name=name, callback_handler=None, **options)

    def as_tool(self, agent):
        return agent.as_tool(description="Ask it."), "input"

    async def run(self, agent, task):
        await agent.invoke_async(task)


class Adk:
    def agent(self, url, name, tools=(), **options):
        model = LiteLlm(f"openai/{MODEL}", api_base=url, api_key="unused", max_retries=0)
        return adk_agents.Agent(
            name=name,
            model=model,
            tools=list(tools),
            on_tool_error_callback=lambda error, **_: {"error": str(error)},
            **options,
        )

    def as_tool(self, agent):
        return AgentTool(agent), "request"

    async def run(self, agent, task, user="ann"):
        runner = InMemoryRunner(agent)
        await runner.session_service.create_session(
            app_name=runner.app_name, user_id=user, session_id=f"chat-{user}"
        )
        message = types.Content(role="user", parts=[types.Part(text=task)])
        async for _ in runner.run_async(user_id=user, session_id=f"chat-{user}", new_message=message):
            pass


class AutoGen:
    def agent(self, url, name, tools=(), max_tool_iterations=5):
        client = OpenAIChatCompletionClient(model=MODEL, base_url=url, api_key="unused", max_retries=0)
        return autogen_agents.AssistantAgent(
            name, client, tools=list(tools), max_tool_iterations=max_tool_iterations
        )

    def as_tool(self, agent):
        return autogen_tools.AgentTool(agent), "task"

    async def run(self, agent, task):
        await agent.run(task=task)


class AgentFramework:
    def agent(self, url, name, tools=()):
        client = agent_framework.openai.OpenAIChatCompletionClient(MODEL, base_url=url, api_key="unused")
        return agent_framework.Agent(client, name=name, tools=list(tools))

    def as_tool(self, agent):
        return agent.as_tool(), "task"

    async def run(self, agent, task):
        await agent.run(task)


class StreamedAgentFramework(AgentFramework):
    async def run(self, agent, task):
        async for _ in agent.run(task, stream=True):
            pass


each_framework = pytest.mark.parametrize(
    "framework",
    [Strands(), Adk(), AutoGen(), AgentFramework(), StreamedAgentFramework()],
    ids=lambda framework: type(framework).__name__,
)


@pytest.fixture(params=["default", "application"])
def traced(request, receiver, monkeypatch):
    if request.param == "default":
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.url)
        turnspan.instrument()
        yield Traced(receiver)
        return
    with application.providers(receiver.url) as providers:
        # The global provider can be set only once, so each tracer is pointed at this one.
        monkeypatch.setattr(trace, "get_tracer_provider", lambda: providers[0])
        monkeypatch.setattr(trace.ProxyTracer, "_tracer", property(tracer_of(providers[0])))
        turnspan.instrument()
        yield Traced(receiver, *providers)
        turnspan.uninstrument()


def tracer_of(provider):
    return lambda proxy: provider.get_tracer(proxy._instrumenting_module_name)


@pytest.fixture(autouse=True)
def fresh_strands_tracer(monkeypatch):
    monkeypatch.setattr(strands.telemetry.tracer, "_tracer_instance", None)


def ours(spans):
    return [span for span in spans if "react.run.id" in span]


def checked(traced, model):
    """The spans, which must be one whole trace that has each token once."""
    spans = traced.spans()
    assert len({span.trace_id for span in spans if span.role}) == 1
    assert not [span.name for span in spans if span.parent_id and span.parent is None]
    assert sum(span.get("gen_ai.usage.input_tokens", 0) for span in spans.chats) == 100 * len(model.requests)
    assert not [s.name for s in spans if "gen_ai.usage.input_tokens" in s and "react.run.id" not in s]
    if traced.tracer_provider is None:
        assert [span.name for span in spans if span.role and "react.run.id" not in span] == []
    return spans


@each_framework
def test_an_agent_with_a_sub_agent_and_a_tool_that_raises_is_one_tree(framework, traced):
    with Model() as model:
        tracker, argument = framework.as_tool(framework.agent(model.url, "tracker", [find]))
        model._replies += [call("tracker", **{argument: "Look."}), call("find", order=7), "In Leeds."]
        model._replies += [call("stock", sku="A1"), "Done."]
        asyncio.run(framework.run(framework.agent(model.url, "support", [tracker, stock]), "Where is it?"))

    spans = checked(traced, model)
    support, tracker = ours(spans.runs)
    assert (support["gen_ai.agent.name"], tracker["gen_ai.agent.name"]) == ("support", "tracker")
    assert [run["react.run.outcome"] for run in (support, tracker)] == ["final", "final"]
    assert [len(run.under("turn")) for run in (support, tracker)] == [3, 2]
    asked, found, failed = ours(spans.tools)
    assert tracker.parent is asked and found.parent.parent is tracker and failed.parent.parent is support
    assert not any(tool.get("react.inferred") for tool in (asked, found, failed))
    assert "parcel P7" in found["gen_ai.tool.call.result"]
    assert (found.json("gen_ai.tool.call.arguments"), found["gen_ai.tool.call.id"]) == (
        {"order": 7},
        "call_2_0",
    )
    assert failed.failed and failed["error.type"] == (
        "TOOL_ERROR" if type(framework) is Adk else "RuntimeError"
    )


@each_framework
def test_parallel_calls_of_one_tool_each_have_their_own_time(framework, traced):
    async def wait(order: int) -> str:
        """Wait for an order."""
        if order == 1:
            await asyncio.wait_for(second_is_done.wait(), 20)
        else:
            asyncio.current_task().add_done_callback(lambda _: second_is_done.set())
        return f"order {order}"

    second_is_done = asyncio.Event()
    with Model(Say(calls=[("a", "wait", {"order": 1}), ("b", "wait", {"order": 2})]), "Done.") as model:
        asyncio.run(framework.run(framework.agent(model.url, "support", [wait]), "Wait."))

    tools = {tool["gen_ai.tool.call.id"]: tool for tool in ours(checked(traced, model).tools)}
    assert sorted(tools) == ["a", "b"] and tools["b"].end < tools["a"].end
    assert "order 1" in tools["a"]["gen_ai.tool.call.result"]


@each_framework
def test_a_decorated_tool_has_one_span(framework, traced):
    with Model(call("find", order=7), "Done.") as model:
        asyncio.run(framework.run(framework.agent(model.url, "support", [turnspan.tool(find)]), "Where?"))

    [tool] = ours(checked(traced, model).tools)
    assert "parcel P7" in tool["gen_ai.tool.call.result"]


@each_framework
def test_with_no_backend_the_journal_has_the_names_and_the_requests_are_unchanged(framework, capsys):
    def requests():
        with Model(call("stock", sku="A1"), "Done.") as model:
            asyncio.run(framework.run(framework.agent(model.url, "support", [stock]), "Count."))
        return model.requests

    untraced = requests()
    turnspan.instrument()
    assert requests() == untraced
    turnspan.uninstrument()
    assert "support" in capsys.readouterr().err


def test_adk_gives_each_of_two_users_at_once_their_own_run(traced):
    both_have_asked = threading.Barrier(2)

    def decide(request):
        if request["messages"][-1]["role"] == "tool":
            return "Done."
        both_have_asked.wait(20)
        return call("find", order=7)

    async def serve(agent):
        await asyncio.gather(*(Adk().run(agent, "Where?", user) for user in ("ann", "bob")))

    with Model(decide=decide) as model:
        asyncio.run(serve(Adk().agent(model.url, "support", [find])))

    runs = ours(traced.spans().runs)
    assert sorted(
        (run["user.id"], run["gen_ai.conversation.id"], len(run.under("turn"))) for run in runs
    ) == [
        ("ann", "chat-ann", 2),
        ("bob", "chat-bob", 2),
    ]


def turn_takers(spans):
    assert not [
        run.name for run in ours(spans.runs) if run["react.run.outcome"] in ("unfinished", "cancelled")
    ]
    return [turn.parent["gen_ai.agent.name"] for turn in spans.turns]


def test_adk_transfers_to_another_agent(traced):
    with Model(call("transfer_to_agent", agent_name="billing"), call("find", order=7), "Done.") as model:
        billing = Adk().agent(model.url, "billing", [find])
        asyncio.run(Adk().run(Adk().agent(model.url, "triage", sub_agents=[billing]), "Refund me."))

    assert turn_takers(checked(traced, model)) == ["triage", "billing", "billing"]


def test_an_autogen_group_chat_whose_agents_stop_after_their_tools(traced):
    with Model(call("find", order=7), "Looks right.", "Thanks.") as model:
        members = [AutoGen().agent(model.url, name, [find], 1) for name in ("writer", "critic")]
        team = teams.RoundRobinGroupChat(members, termination_condition=conditions.MaxMessageTermination(4))
        asyncio.run(team.run(task="Where is it?"))

    spans = checked(traced, model)
    assert turn_takers(spans) == ["writer", "critic", "writer"]
    others = {span.name.split()[0] for span in spans if "react.run.id" not in span}
    if traced.tracer_provider is None:
        group, *members = spans.runs
        assert (others, group.children) == (set(), members)
    else:
        assert others >= {"autogen", "create_agent"}


def test_a_strands_swarm(traced):
    with Model(call("handoff_to_agent", agent_name="billing", message="Yours."), "Passed.", "Done.") as model:
        strands.multiagent.Swarm([Strands().agent(model.url, name) for name in ("triage", "billing")])(
            "Help."
        )

    assert turn_takers(checked(traced, model)) == ["triage", "triage", "billing"]


def test_a_strands_graph_with_a_user_and_a_session(traced):
    who = {"user.id": "ann", "session.id": "chat-1"}
    with Model("A draft.", "Fine.") as model:
        builder = strands.multiagent.GraphBuilder()
        for name in ("writer", "critic"):
            builder.add_node(Strands().agent(model.url, name, trace_attributes=who), name)
        builder.add_edge("writer", "critic")
        builder.set_max_node_executions(2).build()("Write.")

    spans = checked(traced, model)
    assert turn_takers(spans) == ["writer", "critic"]
    assert {(turn["user.id"], turn["gen_ai.conversation.id"]) for turn in spans.turns} == {("ann", "chat-1")}


@each_framework
def test_a_model_that_fails_ends_the_run_as_an_error(framework, traced):
    with (
        Model(Raw({"error": {"message": "No such model."}}, 404)) as model,
        pytest.raises(Exception, match="No such"),
    ):
        asyncio.run(framework.run(framework.agent(model.url, "support", [find]), "Where?"))

    [run] = ours(traced.spans().runs)
    assert run.failed and (run["gen_ai.agent.name"], run["react.run.outcome"]) == ("support", "error")


def test_a_strands_agent_that_waits_for_a_person_is_paused(traced):
    @strands.tool(context=True)
    def refund(tool_context: strands.ToolContext) -> str:
        """Refund the order."""
        return tool_context.interrupt("approval")

    with Model(call("refund"), "Refunded.") as model:
        agent = Strands().agent(model.url, "support", [refund])
        [asked] = agent("Refund me.").interrupts
        agent([{"interruptResponse": {"interruptId": asked.id, "response": "Yes."}}])

    spans = traced.spans()
    assert [run["react.run.outcome"] for run in ours(spans.runs)] == ["paused", "final"]


def test_a_strands_structured_answer_ends_the_run(traced):
    class Parcel(pydantic.BaseModel):
        city: str

    with Model(call("Parcel", city="Leeds")) as model:
        Strands().agent(model.url, "support")("Where?", structured_output_model=Parcel)

    [run] = ours(checked(traced, model).runs)
    assert run["react.run.outcome"] == "final"


def test_an_instrumented_pydantic_ai_agent_is_there_once(traced):
    with Model(call("find", order=7), "Done.") as model:
        provider = OpenAIProvider(base_url=model.url, api_key="unused")
        agent = pydantic_ai.Agent(OpenAIChatModel(MODEL, provider=provider), name="support", tools=[find])
        agent.instrument = True
        asyncio.run(agent.run("Where?"))

    spans = checked(traced, model)
    assert [span.name for span in ours(spans.runs + spans.tools)] == [
        "invoke_agent support",
        "execute_tool find",
    ]


@pytest.mark.parametrize("is_streamed", [False, True])
def test_an_agent_framework_session_kept_by_the_server_is_one_conversation(traced, is_streamed):
    async def chat(agent):
        first, second = (agent.create_session(session_id=name) for name in "ab")
        for session in (first, second, first, first):
            reply = agent.run("Where is it?", session=session, stream=is_streamed)
            await (reply.get_final_response() if is_streamed else reply)

    with Model(call("find", order=7), "In Leeds.", "In York.", "In Hull.", "In Bath.") as model:
        client = agent_framework.openai.OpenAIChatClient(MODEL, base_url=model.url, api_key="unused")
        asyncio.run(chat(agent_framework.Agent(client, name="support", tools=[find])))

    assert [run["gen_ai.conversation.id"] for run in ours(traced.spans().runs)] == ["a", "b", "a", "a"]


def test_agent_framework_sessions_that_take_up_a_servers_conversation_have_its_id(traced):
    async def chat(agent):
        for question in ("Where is it?", "And now?"):
            await agent.run(question, session=agent.get_session(service_session_id="conv_1"))

    with Model("In Leeds.", "In York.") as model:
        client = agent_framework.openai.OpenAIChatClient(MODEL, base_url=model.url, api_key="unused")
        asyncio.run(chat(agent_framework.Agent(client, name="support")))

    assert [run["gen_ai.conversation.id"] for run in ours(traced.spans().runs)] == ["conv_1"] * 2
