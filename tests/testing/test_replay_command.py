"""`turnspan replay`, on programs in another process, with the model's server gone."""

import json
from pathlib import Path

import pytest
from support import programs
from support.model import Model
from support.wire import call

SCRIPT = """\
import json, os, sys
from openai import OpenAI

client = OpenAI(base_url=os.environ["MODEL_URL"])

def lookup(order):
    with open("effects", "a") as effects:
        effects.write(order)
    return {"state": "shipped"}

def solve(question):
    messages = [{"role": "system", "content": "Look it up, then answer."}]
    messages.append({"role": "user", "content": question})
    while True:
        message = client.chat.completions.create(model="m", messages=messages).choices[0].message
        if not message.tool_calls:
            return message.content
        messages.append(message)
        for call in message.tool_calls:
            result = lookup(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": json.dumps(result)})

for question in sys.argv[1:]:
    print(solve(question))
"""
QUESTIONS = ("Where is 7?", "--and 8?", "Where is 7?")


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """A journal of three runs by one process of a program that never imports turnspan."""
    folder = tmp_path_factory.mktemp("recorded")
    programs.write(folder / "agent.py", SCRIPT)
    replies = [reply for number in "123" for reply in (call("lookup", order=number), f"Answer {number}")]
    with Model(*replies) as model:
        environment = {"MODEL_URL": model.url, "OPENAI_API_KEY": "unused", "TURNSPAN_JOURNAL": "journal"}
        done = programs.turnspan(
            "run", "--tool", "lookup", "agent.py", *QUESTIONS, cwd=folder, env=environment
        )
    assert done.returncode == 0, done.stderr
    listed = programs.turnspan("runs", "--json", "--journal", folder / "journal")
    return folder / "journal", model.url, [run["run_id"][:8] for run in json.loads(listed.stdout)][::-1]


@pytest.fixture
def replay(recorded):
    journal, url, ids = recorded
    before = {path: path.read_bytes() for path in journal.glob("*.jsonl")}

    def replay(number, *words, script=SCRIPT, env=None):
        programs.write("agent.py", script)
        done = programs.turnspan(
            "replay", ids[number], "--journal", journal, *words, env={"MODEL_URL": url, **(env or {})}
        )
        done.stderr = done.stderr.replace(ids[number], "RUN")
        return done

    yield replay
    assert {path: path.read_bytes() for path in journal.glob("*.jsonl")} == before
    assert {path.name for path in Path().iterdir()} <= {"agent.py", "__pycache__"}


def test_a_script_of_several_runs_replays_with_no_server_key_or_export(replay, receiver):
    script = "import turnspan\nturnspan.instrument(journal='own', console=True)\n" + SCRIPT
    variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url, "TURNSPAN_JOURNAL": "more"}
    done = replay(2, "--tool", "lookup", "agent.py", *QUESTIONS, script=script, env=variables)
    assert done.stderr.endswith("Run RUN replayed the same: 2 turns, 2 model calls, 1 wrapped tool call.\n")
    assert (done.returncode, done.stdout) == (0, "Answer 1\nAnswer 2\nAnswer 3\n")
    assert receiver.bodies + receiver.metric_bodies == []


def test_one_run_alone_as_a_module_with_a_part_ignored(replay):
    script = SCRIPT.replace("Look it", "Look them")
    done = replay(1, "--ignore", r"Look \w+", "--tool", "lookup", "-m", "agent", QUESTIONS[1], script=script)
    assert (done.returncode, done.stdout) == (0, "Answer 2\n"), done.stderr


def test_a_change_in_a_later_run_does_not_fail_this_one(replay):
    done = replay(0, "--tool", "lookup", "agent.py", QUESTIONS[0], "--and 9?")
    assert done.returncode == 0
    assert "which the program makes after run RUN, differs at turn 1" in done.stderr


def test_a_changed_character_stops_even_a_program_that_retries_for_ever(replay):
    script = SCRIPT.replace("up,", "up;").replace(
        "    print(solve(question))",
        "    while True:\n        try: solve(question)\n        except: __import__('time').sleep(0.05)",
    )
    done = replay(0, "--tool", "lookup", "agent.py", QUESTIONS[0], script=script)
    assert done.returncode == 1
    assert done.stderr.startswith("Run RUN differs at turn 1: the request is not the recorded one.")
    assert "line 1, column 11 (',' became ';')" in done.stderr


@pytest.mark.parametrize("ending", ["raise KeyError('early')", "import os; os._exit(0)"])
def test_a_program_that_ends_before_its_run_fails(replay, ending):
    done = replay(0, "agent.py", script=ending)
    assert done.returncode == 1
    assert "never starts the run" in done.stderr
    assert ("KeyError: 'early'" in done.stderr) == ("raise" in ending)


@pytest.mark.parametrize(("allowed", "status"), [("lookup", 0), ("search", 1)])
def test_a_new_policy_can_be_tried_on_an_old_run(replay, tmp_path_factory, allowed, status):
    policy = programs.write(tmp_path_factory.mktemp("policy") / "p.toml", f'[guard]\nallow = ["{allowed}"]')
    done = replay(0, "--policy", policy, "--tool", "lookup", "agent.py", QUESTIONS[0])
    assert (done.returncode, "Blocked" in done.stderr) == (status, bool(status)), done.stderr


def test_a_tool_that_is_no_longer_wrapped_is_refused(replay):
    done = replay(0, "agent.py", QUESTIONS[0])
    assert done.returncode == 2
    assert "lookup is not wrapped, and would really run" in done.stderr
    assert "Traceback" not in done.stderr
