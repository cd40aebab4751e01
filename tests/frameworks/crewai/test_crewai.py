"""CrewAI: a crew is one trace, with its agents by their roles and each tool's own result and exception."""

# ruff: noqa: F811 - each test names the imported fixture

import asyncio
import json
import os
import tempfile

import pytest
from harness import OFFLINE, outline
from loop.conftest import provider, traced  # noqa: F401 - fixtures
from pydantic import BaseModel
from support.model import Model, Raw
from support.wire import Say, call

import turnspan
from turnspan.testing import replay

os.environ.update(
    OFFLINE,
    ANONYMIZED_TELEMETRY="false",
    CREWAI_DISABLE_TELEMETRY="true",
    CREWAI_DISABLE_TRACKING="true",
    CREWAI_DISABLE_VERSION_CHECK="true",
    CREWAI_TESTING="true",  # otherwise it offers to upload its own traces
    CREWAI_TRACING_ENABLED="false",
    HOME=(STORAGE := tempfile.TemporaryDirectory()).name,  # where it looks for a login
    PYTHON_DOTENV_DISABLED="1",
    XDG_DATA_HOME=STORAGE.name,
)

from crewai import LLM, Agent, Crew, Process, Task
from crewai.flow.flow import Flow, listen, start
from crewai.telemetry import Telemetry
from crewai.tools import BaseTool, tool

LOOKUP, SHIPPED = call("lookup", order="7"), [("lookup", "order 7 has shipped")]
DELEGATE = call("delegate_work_to_coworker", task="Look.", context="An order.", coworker="Clerk")


def lookup(order: str) -> str:
    """Find an order."""
    if order == "missing":
        raise LookupError("no order has that number")
    return f"order {order} has shipped"


class LookupTool(BaseTool):
    name: str = "Lookup"
    description: str = "Find an order."

    def _run(self, order: str) -> str:
        return lookup(order)


@pytest.fixture
def script():
    """Gives an LLM that says these replies."""
    models = []

    def serve(*replies, decide=None):
        models.append(model := Model(*replies, decide=decide).__enter__())
        serve.requests = model.requests
        return LLM("openai/gpt-4o", base_url=model.url, api_key="unused", max_retries=0)

    yield serve
    for model in models:
        model.__exit__()


def agent(llm, role="Clerk", tools=None, **options):
    tools = [tool(lookup)] if tools is None else tools
    return Agent(role=role, goal="Help.", backstory="You keep a shop.", llm=llm, tools=tools, **options)


def task(agent=None, **options):
    return Task(description="Order 7?", expected_output="A sentence.", agent=agent, **options)


def crew(*agents, **options):
    return Crew(agents=list(agents), tasks=[task(each) for each in agents], **options)


def named(spans):
    assert len({span.trace_id for span in spans}) == 1
    return [(run["gen_ai.agent.name"], outline(run)) for run in spans.runs if run.under("turn")]


def streamed(crew):
    crew.stream = True
    list(output := crew.kickoff())
    return output.result


@pytest.mark.parametrize("kickoff", ["kickoff", "kickoff_async", "akickoff", "streamed"])
def test_a_crew_is_one_trace_with_a_run_for_each_task(traced, script, kickoff):
    llm = script(LOOKUP, "Shipped.", "Done.")
    team = crew(agent(llm), agent(llm, "Writer\n", []))
    result = streamed(team) if kickoff == "streamed" else getattr(team, kickoff)()
    assert (asyncio.run(result) if asyncio.iscoroutine(result) else result).raw == "Done."
    spans = traced.spans()
    assert named(spans) == [("Clerk", [SHIPPED, "Shipped."]), ("Writer", ["Done."])]
    assert not spans.tools[0].get("react.inferred")
    assert len(spans.runs) == 3


def test_parallel_tools_each_have_their_own_result_or_exception(traced, script):
    both = Say(calls=[("a", "lookup", {"order": "missing"}), ("b", "lookup", {"order": "7"})])
    crew(agent(script(both, "Done."), tools=[LookupTool()])).kickoff()
    tools = {span["gen_ai.tool.call.id"]: span for span in traced.spans().tools}
    assert (tools["a"].failed, tools["a"]["error.type"]) == (True, "LookupError")
    assert (tools["b"].failed, tools["b"]["gen_ai.tool.call.result"]) == (False, "order 7 has shipped")


def test_actions_in_text_are_measured(traced, script, monkeypatch):
    llm = script('Thought: Find it.\nAction: lookup\nAction Input: {"order": "7"}', "Final Answer: Done.")
    monkeypatch.setattr(type(llm), "supports_function_calling", lambda _: False)
    crew(agent(llm)).kickoff()
    spans = traced.spans()
    assert named(spans) == [("Clerk", [SHIPPED, "Done."])]
    assert not spans.tools[0].get("react.inferred")


@pytest.mark.parametrize("targets", [[], ["crewai:Agent.execute_task"]], ids=["alone", "as_a_target"])
def test_a_managers_coworker_is_below_the_delegation(traced, script, targets):
    turnspan.instrument(agent=targets)
    llm = script(DELEGATE, LOOKUP, "Shipped.", "Done.")
    Crew(agents=[agent(llm)], tasks=[task()], process=Process.hierarchical, manager_llm=llm).kickoff()
    inner = [SHIPPED, "Shipped."]
    outer = [[("delegate_work_to_coworker", "Shipped.", inner)], "Done."]
    names, outlines = zip(*named(traced.spans()), strict=True)
    assert outlines == (outer, inner)
    assert targets or names == ("Crew Manager", "Clerk")


def test_tasks_at_once_keep_their_own_turns(traced, script):
    llm = script(decide=lambda request: "Done." if "shipped" in str(request["messages"]) else LOOKUP)
    agents = [agent(llm, role) for role in ("A", "B", "C")]
    tasks = [task(each, async_execution=each.role != "C") for each in agents]
    Crew(agents=agents, tasks=tasks, cache=False).kickoff()
    assert sorted(named(traced.spans())) == [(role, [SHIPPED, "Done."]) for role in "ABC"]


def test_a_flow_is_one_trace(traced, script):
    llm = script(LOOKUP, "Shipped.", "Done.")

    class Support(Flow):
        @start()
        def find(self):
            return crew(agent(llm)).kickoff().raw

        @listen(find)
        async def write(self, found):
            return (await agent(llm, "Writer", []).kickoff_async(found)).raw

    assert Support().kickoff() == "Done."
    spans = traced.spans()
    assert named(spans) == [("Clerk", [SHIPPED, "Shipped."]), ("Writer", ["Done."])]
    assert [run["gen_ai.agent.name"] for run in spans.runs] == ["Support", "crew", "Clerk", "Writer"]


@pytest.mark.parametrize("in_a_loop", [False, True])
def test_an_agent_alone_is_one_run(traced, script, in_a_loop):
    clerk = agent(script(LOOKUP, "Done."))

    async def main():
        return await clerk.kickoff("Order 7?")

    assert (asyncio.run(main()) if in_a_loop else clerk.kickoff("Order 7?")).raw == "Done."
    spans = traced.spans()
    assert (named(spans), len(spans.runs)) == ([("Clerk", [SHIPPED, "Done."])], 1)


def test_plans_and_guardrails_cost_but_are_no_turns(traced, script):
    plan = {"list_of_plans_per_task": [{"task_number": 1, "task": "Order 7?", "plan": "Look."}]}
    llm = script(json.dumps(plan), LOOKUP, "Done.", '{"valid": true, "feedback": null}')
    clerk = agent(llm)
    Crew(
        agents=[clerk], tasks=[task(clerk, guardrail="Be brief.")], planning=True, planning_llm=llm
    ).kickoff()
    spans = traced.spans()
    assert (named(spans), len(spans.chats)) == ([("Clerk", [SHIPPED, "Done."])], 4)


def test_converting_the_answer_costs_but_is_no_turn(traced, script):
    class Status(BaseModel):
        shipped: bool

    # The agent asks once more itself, and only then is a converter made.
    clerk = agent(script(LOOKUP, "Done.", "Done.", '{"shipped": true}'))
    assert Crew(agents=[clerk], tasks=[task(clerk, output_pydantic=Status)]).kickoff().pydantic.shipped
    spans = traced.spans()
    assert [chat.parent.role for chat in spans.chats] == ["turn", "turn", "turn", "run"]
    assert spans.runs[1]["react.answer"] == "Done."


def test_a_crash_ends_the_agent_and_its_crew_as_errors_after_its_retries(traced, script):
    llm = script(decide=lambda _: Raw({"error": {"message": "no"}}, 400))
    with pytest.raises(Exception, match="400"):
        crew(agent(llm, max_retry_limit=1)).kickoff()
    runs = traced.spans().runs
    assert [(run["gen_ai.agent.name"], run.failed) for run in runs] == [("crew", True), ("Clerk", True)]


def test_a_refused_tool_does_not_run(traced, script):
    turnspan.instrument(guard=turnspan.Guard(allow=["refund"], on_block="return"))
    crew(agent(script(LOOKUP, "Done."))).kickoff()
    (told,) = [each["content"] for each in script.requests[-1]["messages"] if each["role"] == "tool"]
    assert told.startswith("Error: the call was refused")


def test_a_decorated_tool_has_one_span(traced, script):
    crew(agent(script(LOOKUP, "Done."), tools=[tool(turnspan.tool(lookup))])).kickoff()
    assert len(traced.spans().tools) == 1


def test_a_replay_needs_no_model_and_no_tool_and_the_requests_are_as_untraced(script, monkeypatch):
    def serve(*replies):
        llm = script(*replies)
        return crew(agent(llm, tools=[LookupTool()]), agent(llm, "Writer", [])).kickoff().raw, script.requests

    untraced = serve(LOOKUP, "Shipped.", "Done.")
    turnspan.instrument(journal="journal", console=False)
    assert serve(LOOKUP, "Shipped.", "Done.") == untraced
    turnspan.uninstrument()

    monkeypatch.setitem(globals(), "lookup", pytest.fail)
    with replay("last", journal="journal"):
        assert serve() == ("Done.", [])


def test_its_own_telemetry_stays_off(traced, script):
    crew(agent(script(LOOKUP, "Done."))).kickoff()
    assert not Telemetry().ready
    assert {span.role for span in traced.spans()} == {"run", "turn", "chat", "tool"}
