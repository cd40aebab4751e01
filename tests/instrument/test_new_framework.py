"""A framework's integration, and what it gets from `_wrap/declared/`. `install` is the example to follow."""

import asyncio
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import toy_framework as toy
from support.loops import ask, lookup
from support.model import Model
from support.traced import Traced
from support.wire import Say, call

import turnspan
from turnspan import Blocked, Guard, _integrations
from turnspan._base.naming import program_name
from turnspan._offline.cli import main
from turnspan._runs import active
from turnspan._wrap.declared import (
    AgentFacts,
    DeclaredAgent,
    DeclaredTool,
    Failed,
    FrameworkPatches,
    Role,
    ToolFacts,
    current_agent,
    patch_agent,
    patch_tool,
)
from turnspan.testing import replay


def install(patches):
    def agent(instance, args, kwargs):
        tools = {tool.name for tool in instance.tools}
        return AgentFacts(
            instance.name, kwargs.get("user"), guarded_tools=tools, read_result=lambda r: r.output
        )

    def tool(instance, args, kwargs):
        return ToolFacts(instance.name, args[1], args[0], read_message, lambda text, _: toy.ToolMessage(text))

    def read_message(message):
        return Failed(message.content, type(message.error).__name__) if message.error else message.content

    skills = {}

    def listen(event, *details):
        with patches.fitting():
            if event == "handoff":
                current_agent().hand_over(details[0].name, {tool.name for tool in details[0].tools})
            elif event == "skill_start":
                skills[details[0]] = DeclaredTool(patches, *details[1:], call_id=details[0])
            else:
                skills.pop(details[0]).end(details[1])

    patch_agent(patches, toy.Agent, "run", agent)
    patch_agent(patches, toy.Agent, "run_async", agent)
    patch_agent(patches, toy.Agent, "check", lambda *_: AgentFacts(None, role=Role.SIDE_JOB))
    patch_agent(patches, toy.Team, "run", lambda team, *_: AgentFacts(team.name, role=Role.GROUP))
    patch_tool(patches, toy.Tool, "run", tool)
    toy.listeners.append(listen)
    patches.on_undo(lambda: toy.listeners.remove(listen))


@pytest.fixture(autouse=True)
def listed(monkeypatch):
    module = types.ModuleType("turnspan._integrations.frameworks.toy")
    module.install, module.__spec__ = install, toy.__spec__
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setitem(_integrations.INTEGRATIONS, "frameworks.toy", (toy.__name__,))


@pytest.fixture
def start(receiver, monkeypatch):
    def start(**settings):
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.url)
        turnspan.instrument(**settings)
        return Traced(receiver)

    return start


LOOK, SHIPPED = call("lookup", order="7"), "It has shipped."


def agent(name, *replies, function=lookup, **options):
    options.setdefault("tools", [toy.Tool("lookup", function)])
    return toy.Agent(name, Model(*replies).client(), **options)


def tree(traced):
    """Each top-level run as (name, turns, outcome, *the runs under it)."""

    def runs_under(span):
        return [
            run
            for child in span.children
            for run in ([of(child)] if child.role == "run" else runs_under(child))
        ]

    def of(run):
        return (run["gen_ai.agent.name"], run["react.run.turns"], run["react.run.outcome"], *runs_under(run))

    return [of(run) for run in traced.spans().runs if run.parent is None]


def handoff():
    return agent("triage", call("transfer", to="billing"), peers=[agent("billing", LOOK, SHIPPED)])


def team():
    return toy.Team("desk", [agent("finder", LOOK, "Found it."), agent("writer", SHIPPED)])


def supervisor():
    worker = agent("worker", "Found it.")
    return agent("lead", LOOK, SHIPPED, function=lambda order: worker.run(order).output)


def test_an_agent_is_one_run_however_often_it_is_declared(traced):
    assert asyncio.run(agent("support", LOOK, SHIPPED).run_async("Where?", user="ann")).output == SHIPPED

    spans = traced.spans()
    assert tree(traced) == [("support", 2, "final")]
    assert (spans.runs[0]["user.id"], spans.runs[0]["react.answer"]) == ("ann", SHIPPED)
    [tool] = spans.tools
    assert (tool.parent, tool["gen_ai.tool.call.id"]) == (spans.turns[0], "call_1_0")
    assert not tool["react.inferred"]


def test_work_that_calls_no_model_leaves_nothing(traced):
    toy.Team("desk", []).run("Where?")
    assert traced.spans() == []


def test_a_group_has_its_first_members_task_and_the_cost_of_all(traced):
    team().run("Where?")
    [desk] = [run for run in traced.spans().runs if run["gen_ai.agent.name"] == "desk"]
    assert desk.json("gen_ai.input.messages")[0]["parts"] == [{"type": "text", "content": "Where?"}]
    assert desk["react.run.total_cost_usd"] == pytest.approx(
        sum(chat["react.call.cost_usd"] for chat in traced.spans().chats)
    )


def test_an_agent_with_no_name_takes_the_programs(traced):
    agent(None, SHIPPED).run("Where?")
    [run] = traced.spans().runs
    assert run["gen_ai.agent.name"] == run["react.run.program"]


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (handoff, ("triage", 1, "final", ("billing", 2, "final"))),
        (team, ("desk", 0, "final", ("finder", 2, "final"), ("writer", 1, "final"))),
        (supervisor, ("lead", 2, "final", ("worker", 1, "final"))),
    ],
)
class TestSeveralAgents:
    def test_are_one_trace(self, traced, make, expected):
        make().run("Where?")
        assert tree(traced) == [expected]
        assert traced.spans().runs[0]["react.answer"] == SHIPPED

    def test_nest_in_the_programs_own_agent(self, traced, make, expected):
        turnspan.agent("mine")(lambda: make().run("Where?"))()
        assert tree(traced) == [("mine", *expected[1:])]

    def test_nest_in_a_target_on_the_frameworks_method(self, start, make, expected):
        traced = start(agent=f"{toy.__name__}:{type(make()).__name__}.run")
        make().run("Where?")
        [(_, *rest)] = tree(traced)
        assert [part if type(part) is not tuple else part[1:] for part in rest] == [
            part if type(part) is not tuple else part[1:] for part in expected[1:]
        ]

    @pytest.mark.parametrize("is_on_agent", [False, True])
    def test_share_one_limit_of_turns(self, start, make, expected, is_on_agent):
        def run(turns):
            start(guard=None if is_on_agent else Guard(max_turns=turns))
            mine = turnspan.agent(guard=Guard(max_turns=turns)) if is_on_agent else lambda function: function
            mine(lambda: make().run("Where?"))()

        run(3)
        with pytest.raises(Blocked, match="turn 2"):
            run(2)

    def test_have_only_their_final_answer_checked(self, start, make, expected):
        seen = []
        start(guard=Guard(check_answer=lambda answer: seen.append(answer) or "wrong"))
        with pytest.raises(Blocked, match="wrong"):
            make().run("Where?")
        assert seen == [SHIPPED]


def test_a_sub_agent_goes_under_its_tool_and_a_successor_under_its_turn(traced):
    supervisor().run("Where?")
    handoff().run("Where?")
    assert [run.parent.role for run in traced.spans().runs if run.parent] == ["tool", "turn"]


def test_a_handoff_is_printed_before_the_turns_of_its_target(capsys):
    turnspan.instrument(journal="journal", console=True)
    agent("triage", call("transfer", to="billing"), peers=[agent("billing", SHIPPED)]).run("Where?")
    lines = [" ".join(line.split()) for line in capsys.readouterr().err.splitlines()]
    assert lines[1:3] == ["├─ turn 1 begins", '│ action transfer {"to": "billing"}']
    assert lines[3].startswith("│ billing · run") and lines[4].startswith("│ ├─ turn 1")


def test_a_handoff_back_resumes_the_first_run(traced):
    billing = agent("billing", call("transfer", to="triage"))
    agent("triage", call("transfer", to="billing"), SHIPPED, peers=[billing]).run("Where?")
    assert tree(traced) == [("triage", 2, "final", ("billing", 1, "final"))]


def test_the_programs_agent_keeps_every_call_of_one_framework_agent(traced):
    support = agent("support", "Hello.", SHIPPED)
    turnspan.agent("chat")(lambda: [support.run("Hi."), support.run("Where?")])()
    assert tree(traced) == [("chat", 2, "final")]


def test_structured_output_is_the_answer(traced):
    agent("support", call("final_result", status="shipped")).run("Where?")
    assert tree(traced) == [("support", 1, "final")]
    assert "shipped" in traced.spans().runs[0]["react.answer"]


def fail_with(error):
    def function(order):
        raise error

    return function


def test_a_crash_ends_its_runs_at_once(traced):
    with pytest.raises(OSError, match="disk"):
        toy.Team("desk", [agent("finder", LOOK, function=fail_with(OSError("disk")))]).run("Where?")
    assert tree(traced) == [("desk", 0, "error", ("finder", 1, "error"))]


def test_a_failure_that_the_framework_handles_is_on_the_tool(traced):
    agent("support", LOOK, "No such order.", function=fail_with(KeyError("7"))).run("Where?")
    assert traced.spans().tools[0]["error.type"] == "KeyError"
    assert tree(traced) == [("support", 2, "final")]


@pytest.mark.parametrize("is_agent", [False, True])
def test_a_side_job_costs_and_is_no_turn(traced, is_agent):
    screen = agent("screen", "Fine.").run if is_agent else lambda task: ask(Model("Fine.").client(), task)
    agent("support", SHIPPED, screen=screen).run("Where?")

    spans = traced.spans()
    assert tree(traced) == [("support", 1, "final")]
    assert spans.runs[0]["react.run.input_tokens"] == sum(c["gen_ai.usage.input_tokens"] for c in spans.chats)
    assert len(spans.chats) == 2


def test_the_programs_context_outranks_the_frameworks_user(traced):
    with turnspan.context(user_id="bob"):
        agent("support", SHIPPED).run("Where?", user="ann")
    agent("support", SHIPPED).run("Where?", user="cat")
    agent("support", SHIPPED).run("Where?")
    assert [run.get("user.id") for run in traced.spans().runs] == ["bob", "cat", None]


def test_a_refused_tool_gives_the_frameworks_own_kind_of_result(start):
    traced = start(guard=Guard(allow=["other"], on_block="return"))
    support = agent("support", LOOK, "I may not.", function=fail_with(AssertionError()))
    assert support.run("Where?").output == "I may not."
    assert traced.spans().turns[0]["react.turn.outcome"] == "blocked"


def test_a_refusal_stops_the_run_though_the_framework_catches_it(start):
    traced, model = start(guard=Guard(allow=["other"])), Model(LOOK, SHIPPED)
    with pytest.raises(Blocked, match="lookup"):
        toy.Agent("support", model.client(), [toy.Tool("lookup", lookup)]).run("Where?")
    assert len(model.requests) == 1
    assert tree(traced) == [("support", 1, "blocked")]


def test_a_tool_that_a_hook_only_watches_is_checked_at_the_reply(start):
    start(guard=Guard(allow=["other"]))
    with pytest.raises(Blocked, match="lookup"):
        agent("support", LOOK, tools=[], skills={"lookup": fail_with(AssertionError())}).run("Where?")


@pytest.mark.parametrize("is_watched", [False, True])
def test_the_programs_own_tool_shares_the_span(traced, is_watched):
    mine = turnspan.tool(requires=["orders:read"])(lookup)
    options = {"tools": [], "skills": {"lookup": mine}} if is_watched else {"function": mine}
    with turnspan.context(permissions=[]):
        agent("support", LOOK, SHIPPED, **options).run("Where?")

    assert len(traced.spans().tools) == 1
    assert "missing_permission" in traced.spans().turns[0].flags


def test_the_programs_own_tool_may_have_another_name(traced):
    agent("support", LOOK, SHIPPED, function=turnspan.tool("find_order", writes=True)(lookup)).run("Where?")
    [tool] = traced.spans().tools
    assert (tool["gen_ai.tool.name"], tool["react.tool.writes"]) == ("lookup", True)


def test_a_target_on_the_frameworks_tool_shares_the_span(start):
    traced = start(tool=f"{toy.__name__}:Tool.run")
    agent("support", LOOK, SHIPPED).run("Where?")
    assert [tool["gen_ai.tool.name"] for tool in traced.spans().tools] == ["lookup"]


def test_an_agent_that_is_left_in_scope_keeps_no_user(traced):
    patches = FrameworkPatches(active.runtime, "toy")
    with turnspan.context(user_id="ann"):
        (left := DeclaredAgent(patches, AgentFacts("first", user_id="bob"))).enter()
        ask(Model(SHIPPED).client(), "Where?")
        left.end()
    agent("second", SHIPPED).run("Where?")
    assert [(run.parent, run.get("user.id")) for run in traced.spans().runs] == [(None, "ann"), (None, None)]


def test_what_names_the_script_still_applies(tmp_path, capsys):
    policy = tmp_path / "policy.toml"
    policy.write_text(f'[tools.lookup]\nrequires = ["read"]\n[agents."{program_name()}"]\npermissions = []\n')
    turnspan.instrument(journal="journal", console=False)
    agent("support", LOOK, SHIPPED).run("Where?")
    turnspan.uninstrument()

    main(["runs", "--journal", "journal", "--agent", program_name()])
    assert "support" in capsys.readouterr().out
    main(["audit", "--journal", "journal", "--policy", str(policy)])
    assert "lookup requires read" in capsys.readouterr().out

    policy.write_text(policy.read_text() + "[guard]\nenforce_permissions = true\n")
    turnspan.instrument(policy=policy, console=False)
    with turnspan.context(permissions=["read"]), pytest.raises(Blocked, match="requires read"):
        agent("support", LOOK, SHIPPED).run("Where?")


def test_tools_are_replayed_with_no_targets():
    turnspan.instrument(journal="journal", console=False)
    supervisor().run("Where?")
    turnspan.uninstrument()

    with replay("last", journal="journal"):
        assert agent("lead", function=fail_with(OSError())).run("Where?").output == SHIPPED


def test_a_handoff_and_a_structured_answer_are_replayed():
    def run(*replies):
        return agent("triage", *replies[:1], peers=[agent("billing", *replies[1:])]).run("Where?").output

    turnspan.instrument(journal="journal", console=False)
    run(call("transfer", to="billing"), LOOK, call("final_result", status="shipped"))
    turnspan.uninstrument()

    with replay("last", journal="journal"):
        assert run() == {"status": "shipped"}


def test_a_replay_does_not_let_a_watched_tool_run():
    turnspan.instrument(journal="journal", console=False)
    agent("support", LOOK, SHIPPED, tools=[], skills={"lookup": lookup}).run("Where?")
    turnspan.uninstrument()

    with pytest.raises(ValueError, match="lookup is not wrapped"), replay("last", journal="journal"):
        agent("support", tools=[], skills={"lookup": fail_with(OSError())}).run("Where?")


def test_a_call_is_matched_by_its_id(traced):
    def second_first(order):
        return toy.Tool("find", lookup).run("b", {"order": order})

    model = Model(Say(None, [("a", "find", {"order": "7"}), ("b", "find", {"order": "7"})]))

    @turnspan.agent
    def solve():
        ask(model.client(), "Where?")
        second_first("7")

    solve()
    assert [tool["gen_ai.tool.call.id"] for tool in traced.spans().tools] == ["b"]


def test_the_next_request_gives_a_result_that_no_hook_told(traced):
    agent("support", LOOK, SHIPPED, tools=[], skills={"lookup": lambda order: None}).run("Where?")
    [tool] = traced.spans().tools
    assert (tool["gen_ai.tool.call.result"], tool["react.inferred"]) == ("Done.", False)


def test_a_follow_up_joins_its_conversation(traced):
    def chat(*texts):
        messages = [{"role": ["user", "assistant"][at % 2], "content": text} for at, text in enumerate(texts)]
        with DeclaredAgent(FrameworkPatches(active.runtime, "toy"), AgentFacts("support")) as declared:
            Model(SHIPPED).client().chat.completions.create(model="gpt-4o", messages=messages)
        declared.end()

    chat("Where?")
    chat("Where?", SHIPPED, "When?")
    chat("Where?", "It is lost.", "Why?")
    first, second, other = (run["gen_ai.conversation.id"] for run in traced.spans().runs)
    assert first == second != other


def test_a_crash_ends_the_tool_that_a_hook_was_watching(traced):
    with pytest.raises(OSError, match="disk"):
        agent("support", LOOK, tools=[], skills={"lookup": fail_with(OSError("disk"))}).run("Where?")
    assert traced.spans().tools[0]["error.type"] == "OSError"


def test_a_context_inside_the_agent_outranks_the_frameworks_user(traced):
    declared = DeclaredAgent(FrameworkPatches(active.runtime, "toy"), AgentFacts("support", user_id="bob"))
    with declared, turnspan.context(user_id="ann"):
        ask(Model(SHIPPED).client(), "Where?")
    declared.end()
    assert [(run["gen_ai.agent.name"], run["user.id"]) for run in traced.spans().runs] == [("support", "ann")]


def test_two_steps_of_one_agent_side_by_side_keep_their_own_answers(traced):
    both_asked = threading.Barrier(2, timeout=30)

    def reply(request):
        both_asked.wait()
        return f"On {request['messages'][0]['content']}."

    with DeclaredAgent(FrameworkPatches(active.runtime, "toy"), AgentFacts("graph")) as declared:
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda topic: ask(Model(decide=reply).client(), topic), ["cats", "dogs"]))
        declared.end()

    assert sorted(turn["react.answer"] for turn in traced.spans().turns) == ["On cats.", "On dogs."]
    assert tree(traced) == [("graph", 1, "final", ("graph", 1, "final"))]


def test_it_can_be_switched_off(start, monkeypatch):
    monkeypatch.setenv("OTEL_PYTHON_DISABLED_INSTRUMENTATIONS", "httpx, turnspan.toy")
    traced = start()
    agent("support", LOOK, SHIPPED).run("Where?")
    assert traced.spans().runs[0]["react.inferred"]


def test_a_version_that_does_not_fit_is_inferred(start, monkeypatch, swallowed, caplog):
    monkeypatch.delattr(toy.Team, "run")
    traced = start()
    agent("support", LOOK, SHIPPED).run("Where?")

    [run] = traced.spans().runs
    assert (run["react.inferred"], run["react.run.turns"], toy.listeners) == (True, 2, [])
    assert caplog.text.count("does not fit") == 1
    assert swallowed.pop()[0] == "reading toy"


def test_a_misfit_lets_no_tool_past_a_guard(start, swallowed):
    start(guard=Guard(allow=["other"]))
    tool, ran = toy.Tool("lookup", lambda order: ran.append(order)), []
    tool.run = lambda call_id, arguments: toy.Tool.run(tool, call_id=call_id, arguments=arguments)
    with pytest.raises(Blocked):
        agent("support", LOOK, SHIPPED, tools=[tool]).run("Where?")
    assert ran == []
    assert swallowed.pop()[0] == "reading toy"


def test_uninstrument_removes_it():
    before = dict(vars(toy.Agent)), dict(vars(toy.Tool))
    turnspan.instrument(console=False)
    turnspan.uninstrument()
    assert (dict(vars(toy.Agent)), dict(vars(toy.Tool)), toy.listeners) == (*before, [])
