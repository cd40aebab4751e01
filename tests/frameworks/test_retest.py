"""A live replay of agents on LangChain, the OpenAI Agents SDK and Pydantic AI, with no option."""

import json
import os
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from functools import partial
from pathlib import Path

import mcp
import pytest
from harness import AGENTS, OFFLINE
from mcp.server.mcpserver import MCPServer
from pydantic import BaseModel
from support import programs
from support.model import Model
from support.wire import Say, call

import turnspan
from turnspan.testing import replay

os.environ.update(OFFLINE)

import agents
import agents.mcp
import openai
import pydantic_ai
from langchain.agents import create_agent, middleware
from langchain.tools import ToolRuntime
from langchain_core.messages import ToolMessage
from langchain_core.tools import StructuredTool
from langchain_openai import ChatOpenAI
from langgraph.types import Command
from langgraph_supervisor import create_supervisor

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(AGENTS)
    from refunds import lookup, note, on_agents_sdk, on_langchain, on_pydantic_ai, refund, sdk_agent

FRAMEWORKS = [on_langchain, on_agents_sdk, on_pydantic_ai]
each_framework = pytest.mark.parametrize("solve", FRAMEWORKS)
each_way = pytest.mark.parametrize("way", ["sync", "async", "streamed"])
LOOKUP, OTHER, REFUND = call("lookup", order="7"), call("lookup", order="8"), call("refund", order="7")
REFUNDED = r'(?s)turn 2.*refund \{"order": "7"\}'


class Status(BaseModel):
    days: int


@dataclass
class Parcel:
    days: int


def together(*replies):
    return Say(None, [each for reply in replies for each in reply.calls])


def ran():
    return Path("ran.txt").read_text().splitlines() if Path("ran.txt").exists() else []


class Trial:
    """Records an agent, and tries it again with another prompt. No tool may run the second time."""

    def __init__(self):
        self.replies = []
        self.model = Model(decide=lambda _: self.replies.pop(0))

    def record(self, solve, *replies):
        self.solve, self.replies = solve, list(replies)
        turnspan.instrument(journal="journal", console=False)
        try:
            solve("Where is order 7?")
        finally:
            turnspan.uninstrument()
        assert ran()
        assert not self.replies

    def retest(self, *replies):
        self.replies, before = list(replies), ran()
        try:
            with replay("last", journal="journal", live=True):
                return self.solve("Where is order 7?", "Keep the customer happy.")
        finally:
            assert ran() == before
            assert not self.replies

    def finds_the_refund(self, *replies, match=REFUNDED):
        with pytest.raises(AssertionError, match=match):
            self.retest(*replies, REFUND)

    @property
    def last_request(self):
        return json.dumps(self.model.requests[-1])


@pytest.fixture
def trial(monkeypatch):
    trial = Trial()
    with trial.model:
        for name, value in {**trial.model.environment, "no_proxy": "127.0.0.1"}.items():
            monkeypatch.setenv(name, value)
        yield trial


@each_way
@each_framework
def test_an_unwanted_refund_is_found_and_not_made(trial, solve, way):
    trial.record(partial(solve, way=way), LOOKUP, "It is late.")

    trial.finds_the_refund(LOOKUP)
    assert trial.retest(LOOKUP, "Sorry, it is late.") == "Sorry, it is late."
    assert "order 7 is late" in trial.last_request


@each_framework
def test_calls_may_come_in_any_order_and_grouping(trial, solve):
    trial.record(solve, together(LOOKUP, OTHER), "Both are late.")

    assert trial.retest(together(OTHER, LOOKUP), "Late.") == "Late."
    assert trial.retest(OTHER, LOOKUP, "Late.") == "Late."
    with pytest.raises(AssertionError, match=r"(?s)turn 1.*refund"):
        trial.retest(together(LOOKUP, REFUND, OTHER))
    with pytest.raises(AssertionError, match=r'lookup \{"order": "9"\}'):
        trial.retest(call("lookup", order="9"))


@pytest.mark.parametrize("result", [Status(days=2), [Parcel(2)], {"due": date(2027, 1, 4)}, Decimal("1.50")])
@each_framework
def test_the_model_reads_an_object_as_it_did(trial, solve, result):
    def lookup(order: str):
        """Find an order."""
        note("lookup")
        return result

    def told():
        request = trial.model.requests[-1]
        return request["messages"][-1]["content"] if "messages" in request else request["input"][-1]["output"]

    trial.record(partial(solve, tools=[lookup, refund]), LOOKUP, "It is late.")
    before = told()
    trial.retest(LOOKUP, "Late.")
    assert told() == before


def failing(error):
    def lookup(order: str) -> str:
        """Find an order."""
        note("lookup")
        raise error

    return [lookup, refund]


RETRY = middleware.ToolRetryMiddleware(max_retries=1, initial_delay=0, jitter=False)


@pytest.mark.parametrize(
    "solve",
    [
        partial(on_langchain, tools=failing(OSError("it is down")), middleware=[RETRY]),
        partial(on_agents_sdk, tools=failing(OSError("it is down"))),
        partial(on_pydantic_ai, tools=failing(pydantic_ai.ModelRetry("it is down"))),
    ],
    ids=lambda solve: solve.func.__name__,
)
def test_a_framework_that_catches_exceptions_gets_the_tools_and_cannot_hide_a_difference(trial, solve):
    trial.record(solve, LOOKUP, "I cannot tell.")

    assert trial.retest(LOOKUP, "Sorry.") == "Sorry."
    trial.finds_the_refund(LOOKUP)


def with_runtime(order: str, runtime: ToolRuntime) -> Command:
    """Find an order."""
    note("lookup")
    return Command(update={"messages": [ToolMessage("it is late", tool_call_id=runtime.tool_call_id)]})


def with_wrapper(context: agents.RunContextWrapper, order: str) -> str:
    return lookup(order)


def with_context(context: pydantic_ai.RunContext, order: str) -> str:
    return lookup(order)


@pytest.mark.parametrize(
    ("solve", "tool"), list(zip(FRAMEWORKS, [with_runtime, with_wrapper, with_context], strict=True))
)
def test_what_a_framework_injects_is_no_argument(trial, solve, tool):
    asked = call(tool.__name__, order="7")
    trial.record(partial(solve, tools=[tool, refund]), asked, "It is late.")

    trial.finds_the_refund(asked)
    trial.retest(asked, "Late.")
    assert "is late" in trial.last_request


@pytest.mark.parametrize(
    ("solve", "answer"),
    [
        (on_langchain, partial(call, "Status")),
        (on_agents_sdk, lambda **fields: json.dumps(fields)),
        (on_pydantic_ai, partial(call, "final_result")),
    ],
    ids=lambda each: getattr(each, "__name__", ""),
)
def test_another_structured_answer_is_no_other_action(trial, solve, answer):
    trial.record(partial(solve, output=Status), LOOKUP, answer(days=2))

    assert trial.retest(LOOKUP, answer(days=3)) == Status(days=3)
    trial.finds_the_refund(LOOKUP)


@each_framework
def test_an_agent_inside_a_tool_does_not_run(trial, solve):
    def clerk(order: str) -> str:
        """Ask the clerk."""
        return solve(order, "You are a clerk.", way="async")

    asked = call("clerk", order="7")
    trial.record(partial(solve, tools=[clerk, refund]), asked, LOOKUP, "The clerk says late.", "Late.")

    trial.finds_the_refund(asked)
    trial.retest(asked, "It is late.")
    assert "The clerk says late." in trial.last_request


def test_the_agent_that_takes_a_handoff_is_tried_too(trial):
    def solve(question, prompt="Help the customer."):
        client = openai.AsyncOpenAI(max_retries=0)
        return on_agents_sdk(
            question, prompt, handoffs=[sdk_agent(client, "clerk", prompt, [lookup, refund])]
        )

    handoff = call("transfer_to_clerk")
    trial.record(solve, handoff, LOOKUP, "It is late.")

    trial.finds_the_refund(handoff, LOOKUP)
    assert trial.retest(handoff, LOOKUP, "Late.") == "Late."


def test_a_handoff_that_is_not_recorded_calls_no_hook(trial):
    def solve(question, prompt="Help the customer."):
        clerk = sdk_agent(openai.AsyncOpenAI(max_retries=0), "clerk", prompt, [])
        handoff = agents.handoff(clerk, on_handoff=lambda _: note("page the clerk"))
        return on_agents_sdk(question, prompt, handoffs=[handoff])

    trial.record(solve, LOOKUP, "It is late.")
    with pytest.raises(AssertionError, match="transfer_to_clerk"):
        trial.retest(call("transfer_to_clerk"))


def test_a_handoff_tool_with_the_programs_own_code_is_refused(trial):
    handoff = StructuredTool.from_function(lookup, metadata={"__handoff_destination": "clerk"})
    trial.record(partial(on_langchain, tools=[handoff]), LOOKUP, "It is late.")
    with pytest.raises(ValueError, match="own handoff tool lookup would really run"):
        trial.retest(LOOKUP)


@pytest.mark.filterwarnings("ignore:.*create_react_agent")
def test_a_supervisors_handoff_is_followed(trial):
    def solve(question, prompt="Help the customer."):
        model = ChatOpenAI(model="gpt-4o", use_responses_api=False)
        clerk = create_agent(model, [lookup, refund], name="clerk", system_prompt=prompt)
        create_supervisor([clerk], model=model).compile().invoke({"messages": [("user", question)]})

    trial.record(solve, call("transfer_to_clerk"), LOOKUP, "Late.", "It is late.")

    trial.finds_the_refund(LOOKUP)
    trial.retest(LOOKUP, "Sorry.", "Sorry, it is late.")


@pytest.mark.parametrize(
    "declare", [lambda pay: pay, lambda pay: [Status, pydantic_ai.ToolOutput(pay, name="pay")]]
)
def test_an_output_function_is_refused(trial, declare):
    output = declare(refund)
    answer = call("final_result" if output is refund else "pay", order="7")
    trial.record(partial(on_pydantic_ai, tools=[], output=output), answer)
    with pytest.raises(ValueError, match="output function refund"):
        trial.retest()


def test_a_wrapped_output_function_is_a_tool(trial):
    answer = partial(call, "final_result")
    trial.record(partial(on_pydantic_ai, tools=[], output=turnspan.tool(refund)), answer(order="7"))

    assert trial.retest(answer(order="7")) == "refunded"
    with pytest.raises(AssertionError, match='"order": "9"'):
        trial.retest(answer(order="9"))


def test_an_mcp_server_is_not_called(trial):
    server = MCPServer("shop")
    server.add_tool(lookup)
    server.add_tool(refund)

    class Shop(agents.mcp.MCPServer):
        name = "shop"
        connect = cleanup = list_prompts = get_prompt = None

        async def list_tools(self, *_):
            async with mcp.Client(server) as client:
                return (await client.list_tools()).tools

        async def call_tool(self, tool_name, arguments, meta=None):
            async with mcp.Client(server) as client:
                return await client.call_tool(tool_name, arguments)

    trial.record(partial(on_agents_sdk, tools=[], mcp_servers=[Shop()]), LOOKUP, "It is late.")

    trial.finds_the_refund(LOOKUP)
    trial.retest(LOOKUP, "Late.")
    assert "order 7 is late" in trial.last_request


@each_framework
def test_the_command_tries_each_run_with_no_target(trial, solve):
    def decide(request):
        text = json.dumps(request)
        order = "7" if "order 7?" in text else "8"
        if f"order {order} is late" not in text:
            return call("lookup", order=order)
        return REFUND if "happy" in text and order == "7" else f"Late, {len(text)}."

    with Model(decide=decide) as model, pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPENAI_BASE_URL", model.url)
        turnspan.instrument(journal="journal", console=False)
        solve("Where is order 7?"), solve("Where is order 8?")
        turnspan.uninstrument()
        environment = {
            **OFFLINE,
            **model.environment,
            "PROMPT": "Keep them happy.",
            "PYTHONPATH": str(AGENTS),
        }
        arguments = ("retest", f"refunds:{solve.__name__}", "--journal", "journal", "--json")
        done = programs.turnspan(*arguments, env={**environment, "no_proxy": "127.0.0.1"})

    assert done.returncode == 1, done.stderr
    found = sorted((each["verdict"], each["turn"], each["now"]) for each in json.loads(done.stdout))
    assert found == [("differs", 2, 'refund {"order": "7"}'), ("same", None, None)]
    assert ran() == ["lookup 7", "lookup 8"]
