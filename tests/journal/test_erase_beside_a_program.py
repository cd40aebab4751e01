"""Erasing from a journal that a traced program in another process is still writing."""

import json
import subprocess
import sys

import pytest
from support import programs
from support.model import Model
from support.wire import call

SHARED = "Refunds take five working days. " * 10
ANN = "ann@example.com"

# It serves one customer for each line of its input, and answers once their run is on the disk.
PROGRAM = f"""
import sys

import openai
import turnspan

client = openai.OpenAI()
tools = [{{"type": "function", "function": {{"name": "lookup", "parameters": {{"type": "object"}}}}}}]


@turnspan.tool
def lookup():
    return {SHARED!r}


@turnspan.agent
def support(question):
    messages = [{{"role": "user", "content": question}}]
    while True:
        reply = client.chat.completions.create(model="gpt-4o", messages=messages, tools=tools)
        messages.append(message := reply.choices[0].message)
        if not message.tool_calls:
            return message.content
        messages.append({{"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": lookup()}})


turnspan.instrument(journal=sys.argv[1], console=False)
for line in sys.stdin:
    user, question = line.split()
    with turnspan.context(user_id=user):
        answer = support(question)
    assert turnspan.flush(60)
    print(answer, flush=True)
"""


def decide(request):
    return "Five days." if request["messages"][-1]["role"] == "tool" else call("lookup")


@pytest.fixture
def start(folder, monkeypatch):
    """Starts the program, which is killed at the end of the test."""
    started = []

    def launch():
        words = [sys.executable, programs.write("shop.py", PROGRAM), folder]
        started.append(subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))
        return started[-1]

    with Model(decide=decide) as model:
        for name, value in model.environment.items():
            monkeypatch.setenv(name, value)
        yield launch
        for program in started:
            with program:
                program.kill()


def serve(program, user, question):
    print(user, question, file=program.stdin, flush=True)
    assert program.stdout.readline() == "Five days.\n"


def finish(program):
    program.stdin.close()
    assert program.wait(60) == 0


def kill(program):
    program.kill()
    program.wait(60)


def is_held(folder, text):
    return any(text.encode() in path.read_bytes() for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("stop", [finish, kill])
def test_a_run_in_an_open_segment_is_named_and_goes_once_its_writer_stops(stop, start, folder, command):
    earlier, program = start(), start()
    serve(earlier, ANN, "narcolepsy?")
    finish(earlier)
    serve(program, ANN, "insomnia?")
    serve(program, "bob", "teapot?")
    waiting, erased = (run["run_id"] for run in command("runs", "--user", ANN, "--json").json)
    head = command("verify", "--checkpoint", "--json").json["head"]

    first = command("erase", "--user", ANN)
    assert first.status == 1 and waiting[:8] in first.out + first.err
    assert not is_held(folder, "narcolepsy") and not is_held(folder, erased)
    assert command("show", waiting, "--json").json["whole"]

    serve(program, "cho", "kettle?")
    stop(program)
    assert command("erase", "--user", ANN).status == 0
    assert [text for text in (ANN, "insomnia", waiting) if is_held(folder, text)] == []
    checked = command("verify", "--head", head, "--json").json
    assert (checked["intact"], checked["turns"]) == (True, 4)
    for user in ("bob", "cho"):
        (run,) = command("runs", "--user", user, "--json").json
        shown = command("show", run["run_id"], "--json").json
        assert shown["whole"] and SHARED in json.dumps(shown["turns"])
