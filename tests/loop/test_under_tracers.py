"""A debugger or a coverage tool sees the same of a program, and its runs are read the same."""

import asyncio
import itertools
import json
import sys

import pytest
from support import programs
from support.loops import ask, offer
from support.model import Model
from support.wire import call

import turnspan

# Each prompt is built anew, so only the call that it comes from shows that this is one run.
SURVEY = """
    import asyncio, openai, turnspan

    turnspan.instrument(guard="max_turns=3")
    TOOLS = [{"type": "function", "function": {"name": "lookup"}}]

    def request(notes):
        return dict(model="gpt-4o", tools=TOOLS, messages=[{"role": "user", "content": f"Survey. {notes}"}])

    def survey(client, notes=None):
        for _ in range(8):
            notes = client.chat.completions.create(**request(notes)).choices[0].message.tool_calls

    async def survey_async(client, notes=None):
        for _ in range(8):
            notes = (await client.chat.completions.create(**request(notes))).choices[0].message.tool_calls

    for start in (lambda: survey(openai.OpenAI()), lambda: asyncio.run(survey_async(openai.AsyncOpenAI()))):
        try:
            start()
        except turnspan.Blocked:
            print("stopped")
"""


@pytest.fixture
def provider():
    return "default"


def surveyed():
    numbers = itertools.count()
    return Model(decide=lambda _: call("lookup", harbour=f"harbour {next(numbers)}"))


@pytest.mark.parametrize("core", ["ctrace", *["sysmon"] * (sys.version_info >= (3, 12))])
def test_max_turns_holds_under_coverage_which_misses_no_line(core):
    script = programs.write("survey.py", SURVEY)
    with surveyed() as model:
        environment = model.environment | {"COVERAGE_CORE": core}
        done = programs.python("-m", "coverage", "run", "--include", script, script, env=environment)
    assert (done.stdout, len(model.requests)) == ("stopped\n" * 2, 6), done.stderr
    assert "CoverageWarning" not in done.stderr

    report = json.loads(programs.python("-m", "coverage", "json", "-q", "-o", "-").stdout)
    assert report["files"][script]["missing_lines"] == []


def test_max_turns_holds_in_pdb_which_stops_at_every_pass():
    script = programs.write("survey.py", SURVEY)
    commands = "break 12\n" + "continue\n" * 4 + "clear 1\ncontinue\nquit\n"
    with surveyed() as model:
        done = programs.python("-m", "pdb", script, input=commands, env=model.environment)
    assert (done.stdout.count("stopped\n"), len(model.requests)) == (2, 6)
    assert done.stdout.count("(12)survey()") == 4


def survey(client, notes=None, midway=lambda: None):
    for step in range(3):
        notes = ask(client, f"Survey. {notes}", tools=offer("lookup")).choices[0].message.tool_calls
        if step == 0:
            midway()


async def survey_async(client, notes=None, midway=lambda: None):
    for step in range(3):
        notes = (await ask(client, f"Survey. {notes}", tools=offer("lookup"))).choices[0].message.tool_calls
        await asyncio.sleep(0)
        if step == 0:
            midway()


def events_in(loop, *, attaches_midway):
    """What a debugger is told of the loop's own frame."""
    events, usual = [], sys.gettrace()

    def debugger(frame, event, _):
        if frame.f_code is not loop.__code__:
            return None
        events.append((event, frame.f_lineno))
        return debugger

    def attach():
        sys._getframe(1).f_trace = debugger
        sys.settrace(debugger)

    options = {"midway": attach} if attaches_midway else {}
    sys.settrace(None if attaches_midway else debugger)
    try:
        if loop is survey:
            loop(surveyed().client(), **options)
        else:
            asyncio.run(loop(surveyed().async_client(), **options))
    finally:
        sys.settrace(usual)
    return [each for each in events if each[0] == "line"]


@pytest.mark.parametrize("attaches_midway", [False, True])
@pytest.mark.parametrize("loop", [survey, survey_async])
def test_a_debugger_sees_every_line_and_each_call_is_one_run(traced, loop, attaches_midway):
    seen = [events_in(loop, attaches_midway=attaches_midway) for _ in range(2)]
    assert [run["react.run.turns"] for run in traced.final_spans().runs] == [3, 3]

    turnspan.uninstrument()
    untraced = events_in(loop, attaches_midway=attaches_midway)
    assert untraced
    assert seen == [untraced, untraced]
