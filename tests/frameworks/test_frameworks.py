"""Agents that never import turnspan, built on the frameworks in requirements.txt."""

import functools

import pytest
from cases import ANSWER, CASES, ONE_BY_ONE, THOUGHT
from harness import AGENTS, Trial, outline

EVERY_CASE = [(program, name) for program, cases in CASES.items() for name in cases]


@pytest.fixture(scope="module")
def trial(tmp_path_factory):
    @functools.cache
    def of(program):
        scripts = {name: case.replies for name, case in CASES[program].items()}
        return Trial(program, scripts, tmp_path_factory.mktemp("program"))

    return of


def check(outcome, name, case, expected):
    runs = outcome.runs(name)
    if callable(case.replies):
        runs.sort(key=lambda run: run["react.answer"])
    assert [outline(run) for run in runs] == expected
    assert {run["react.run.outcome"] for run in runs} == {"final"}
    traces = {run.trace_id for run in runs}
    assert set().union(*[span.flags for span in outcome.spans if span.trace_id in traces]) == case.flags


def test_no_agent_knows_of_turnspan():
    sources = [path.read_text() for path in AGENTS.glob("*.py")]
    assert sources and not any("turnspan" in source for source in sources)


@pytest.mark.parametrize(("program", "name"), EVERY_CASE)
def test_runs_turns_and_observations(trial, program, name):
    case = CASES[program][name]
    check(trial(program).traced, name, case, case.runs)


@pytest.mark.parametrize(("program", "name"), EVERY_CASE)
def test_wrapped_tools_join_the_turn_that_asked(trial, program, name):
    case = CASES[program][name]
    check(trial(program).decorated, name, case, case.runs)


@pytest.mark.parametrize("way", ["traced", "decorated"])
@pytest.mark.parametrize("program", CASES)
def test_the_program_is_the_same(trial, program, way):
    plain, traced = trial(program).plain, getattr(trial(program), way)

    assert traced.requests == plain.requests  # the tools' schemas among them
    assert traced.output == plain.output
    assert ANSWER in plain.output
    assert "turnspan" not in traced.errors
    assert len(traced.spans.chats) == len(plain.requests)
    assert {span.role for span in traced.spans if span.parent is None} == {"run"}


@pytest.mark.parametrize("program", CASES)
def test_only_wrapped_tools_are_measured(trial, program):
    def inferred(outcome):
        return {tool["react.inferred"] for tool in outcome.spans.tools if tool.name == "execute_tool refund"}

    assert inferred(trial(program).traced) == {program == "on_litellm.py"}
    assert inferred(trial(program).decorated) == {False}


@pytest.mark.parametrize("program", CASES)
def test_a_turn_alone_answers_a_search(trial, program):
    (run,) = trial(program).traced.runs(next(iter(CASES[program])))
    turn = run.under("turn")[0]

    assert (turn.name, turn["react.thought"]) == ("turn lookup", THOUGHT)
    assert turn.json("react.action.input") == {"order": "7"}
    assert turn["react.observation.text"] == "order 7 has shipped"
    assert (run["react.run.turns"], run["react.run.input_tokens"], run["react.answer"]) == (3, 300, ANSWER)


@pytest.mark.parametrize(("program", "name"), [case for case in EVERY_CASE if "follow_up" in case[1]])
def test_a_follow_up_keeps_its_conversation(trial, program, name):
    first, second = trial(program).traced.runs(name)

    assert first["gen_ai.conversation.id"] == second["gen_ai.conversation.id"]


@pytest.mark.parametrize("case", ["own_http", "own_http_streamed"])
def test_a_provider_with_no_client_library_is_traced_once_named_or_not(trial, case):
    scripts = {case: ONE_BY_ONE.replies}
    run = trial("on_litellm.py").run

    for options in ((), ("--llm", "litellm:completion")):
        (traced,) = run(scripts, options=options).spans.runs
        assert [outline(traced)] == ONE_BY_ONE.runs
        assert traced["react.run.input_tokens"] == 300
