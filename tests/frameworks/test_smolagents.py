"""smolagents: each agent's name and end, and each tool's own result and exception."""

# ruff: noqa: F811 - each test names the imported fixture

import os

import pytest
from harness import OFFLINE, outline
from loop.conftest import provider, traced  # noqa: F401 - fixtures
from support.model import Model, Raw
from support.wire import Say, call

import turnspan
from turnspan.testing import replay

os.environ.update(OFFLINE)

from smolagents import AgentGenerationError, CodeAgent, OpenAIServerModel, ToolCallingAgent, tool

LOOKUP, SHIPPED = call("lookup", order="7"), [("lookup", "order 7 has shipped")]
DONE = call("final_answer", answer="Done.")


def lookup(order: str) -> str:
    """Find an order.

    Args:
        order: Its number.
    """
    if order == "missing":
        raise LookupError("no order has that number")
    return f"order {order} has shipped"


LOOKUP_TOOL = tool(lookup)


def code(source):
    return f"Thought: Next.\n<code>\n{source}\n"


def agent(model, kind=ToolCallingAgent, tools=(LOOKUP_TOOL,), name="clerk", **options):
    llm = OpenAIServerModel("gpt-4o", api_key="unused", retry=False)
    llm.client = model.client()
    return kind(list(tools), llm, name=name, description="Knows orders.", verbosity_level=-1, **options)


@pytest.mark.parametrize("stream_outputs", [False, True])
@pytest.mark.parametrize("stream", [False, True])
def test_an_agent_is_a_named_run_with_measured_tools(traced, stream, stream_outputs):
    result = agent(Model(LOOKUP, DONE), stream_outputs=stream_outputs).run("Order 7?", stream=stream)
    assert (list(result)[-1].output if stream else result) == "Done."
    spans = traced.spans()
    (run,) = spans.runs
    assert (run["gen_ai.agent.name"], outline(run)) == ("clerk", [SHIPPED, "Done."])
    assert not spans.tools[0].get("react.inferred")


def test_parallel_tools_each_have_their_own_result_or_exception(traced):
    both = Say(calls=[("a", "lookup", {"order": "missing"}), ("b", "lookup", {"order": "7"})])
    agent(Model(both, DONE)).run("Order 7?")
    tools = {span["gen_ai.tool.call.id"]: span for span in traced.spans().tools}
    assert (tools["a"].failed, tools["a"]["error.type"]) == (True, "LookupError")
    assert (tools["b"].failed, tools["b"]["gen_ai.tool.call.result"]) == (False, "order 7 has shipped")


@pytest.mark.parametrize("how", [{}, {"return_full_result": True}, {"stream": True}])
def test_the_answer_of_code_is_its_value(traced, how):
    model = Model(code('found = lookup("7")\nprint(found)'), code("final_answer(found.upper())"))
    result = agent(model, CodeAgent).run("Order 7?", **how)
    if "stream" in how:
        list(result)
    spans = traced.spans()
    (run,) = spans.runs
    assert outline(run) == [SHIPPED, "ORDER 7 HAS SHIPPED"]
    assert spans.tools[0].json("gen_ai.tool.call.arguments") == {"order": "7"}


def test_code_is_an_action_if_it_calls_no_tool_or_fails_by_itself(traced):
    sources = [
        "print(6 * 7)",
        "print(missing)",
        'lookup("7")\n1 / 0',
        'lookup("missing")',
        "final_answer(42)",
    ]
    agent(Model(*map(code, sources)), CodeAgent).run("Order 7?")
    spans = traced.spans()
    assert [(tool["gen_ai.tool.name"], tool.get("error.type")) for tool in spans.turns[2].under("tool")] == [
        ("code", "InterpreterError"),
        ("lookup", None),
    ]
    first, second, *_, last = spans.tools
    assert "42" in first["gen_ai.tool.call.result"]
    assert [tool.get("error.type") for tool in (first, second, last)] == [
        None,
        "InterpreterError",
        "LookupError",
    ]
    assert [tool["react.inferred"] for tool in spans.tools] == [False] * 5
    assert spans.runs[0]["react.answer"] == "42"


@pytest.mark.parametrize(
    ("kind", "asks", "ends"),
    [
        (ToolCallingAgent, call("clerk", task="Look."), DONE),
        (CodeAgent, code("print(clerk(task='Look.'))"), code("final_answer('Done.')")),
    ],
)
def test_a_managed_agent_is_below_the_call_that_started_it(traced, kind, asks, ends):
    model = Model(asks, LOOKUP, call("final_answer", answer="Shipped."), ends)
    agent(model, kind, [], "lead", managed_agents=[agent(model)]).run("Order 7?")
    lead, clerk = traced.spans().runs
    assert [run["gen_ai.agent.name"] for run in (lead, clerk)] == ["lead", "clerk"]
    assert outline(clerk) == [SHIPPED, "Shipped."]
    assert (clerk.parent.name, clerk.parent.parent.parent) == ("execute_tool clerk", lead)
    assert not clerk.parent.get("react.inferred")


@pytest.mark.parametrize("stream_outputs", [False, True])
def test_plans_cost_but_are_no_turns(traced, stream_outputs):
    model = Model("1. Find it.", LOOKUP, "1. Answer.", DONE)
    agent(model, planning_interval=1, stream_outputs=stream_outputs).run("Order 7?")
    spans = traced.spans()
    (run,) = spans.runs
    assert (outline(run), len(spans.chats)) == ([SHIPPED, "Done."], 4)
    assert (run["react.run.input_tokens"], run.flags) == (400, set())


def test_the_answer_after_the_last_step_is_the_runs_last_turn(traced):
    assert agent(Model(LOOKUP, "Shipped."), max_steps=1).run("Order 7?") == "Shipped."
    (run,) = traced.spans().runs
    assert outline(run) == [SHIPPED, "Shipped."]


def test_a_crash_ends_the_run_as_an_error(traced):
    with pytest.raises(AgentGenerationError):
        agent(Model(LOOKUP, Raw({"error": {"message": "no"}}, 400))).run("Order 7?")
    (run,) = traced.spans().runs
    assert (run.failed, run["error.type"]) == (True, "AgentGenerationError")


def test_a_guard_refuses_a_tool_that_code_calls(traced):
    model = Model(code('print(lookup("7"))'), code("final_answer('Done.')"))
    turnspan.instrument(guard=turnspan.Guard(allow=["final_answer"], on_block="return"))
    agent(model, CodeAgent).run("Order 7?")
    told = str(model.requests[-1]["messages"][-1])
    assert "refused" in told
    assert "has shipped" not in told


def test_a_decorator_on_top_adds_no_second_run(traced):
    @turnspan.agent(name="support")
    def answer():
        return agent(Model(LOOKUP, DONE), name=None).run("Order 7?")

    answer()
    (run,) = traced.spans().runs
    assert (run["gen_ai.agent.name"], outline(run)) == ("support", [SHIPPED, "Done."])


@pytest.mark.parametrize(
    ("kind", "replies"),
    [
        (ToolCallingAgent, [LOOKUP, DONE]),
        (CodeAgent, [code('found = lookup("7")'), code("final_answer(found.upper())")]),
    ],
)
def test_a_replay_needs_no_model_and_no_tool(kind, replies, monkeypatch):
    turnspan.instrument(journal="journal", console=False)
    answer = agent(Model(*replies), kind).run("Order 7?")
    turnspan.uninstrument()

    monkeypatch.setattr(LOOKUP_TOOL, "forward", pytest.fail)
    with replay("last", journal="journal"):
        assert agent(Model(), kind).run("Order 7?") == answer
