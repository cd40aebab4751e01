"""Every reply of two public corpora gives one turn, as decoded from OTLP."""

import json
import re
from collections import defaultdict

import pytest
from support import programs
from support.corpora import completion, data_file, load, replies, send
from support.model import Model

import turnspan

CORPORA = {"tau-bench-airline.jsonl": 1381, "fireact-hotpotqa.jsonl": 659}
FIELDS = ("thought", "action.name", "action.input", "observation.text", "answer")
# The loops as written: a few threads, the real client, and no word of turnspan.
SENDER = """
    import json, sys
    from concurrent.futures import ThreadPoolExecutor
    import openai

    client = openai.OpenAI()

    def send(numbered):
        number, line = numbered
        messages = json.loads(line)["messages"]
        for at, message in enumerate(messages):
            if message["role"] == "assistant":
                body = {"model": "gpt-4o", "messages": messages[:at], "seed": number}
                client.post("/chat/completions", cast_to=object, body=body)

    with ThreadPoolExecutor(4) as pool, open(sys.argv[1]) as lines:
        list(pool.map(send, enumerate(lines)))
"""


def expected_turns(messages):
    positions = replies(messages)
    for at in positions:
        reply = messages[at]
        sent_back = messages[at + 1]["content"] if at != positions[-1] else None
        if reply.get("tool_calls"):
            function = reply["tool_calls"][0]["function"]
            yield (
                reply["content"] and reply["content"].strip(),
                function["name"],
                function["arguments"],
                sent_back,
                None,
            )
        elif found := re.fullmatch(
            r"Thought: (.*)\nAction: (\w+)\[(.*)\]", reply["content"].strip(), re.DOTALL
        ):
            thought, name, given = (group.strip() for group in found.groups())
            observation = sent_back and sent_back.removeprefix("Observation:").strip()
            yield (
                (thought, None, None, None, given)
                if name == "finish"
                else (thought, name, given, observation, None)
            )
        else:
            yield None, None, None, None, reply["content"]


def assert_match(turns, messages):
    expected = list(expected_turns(messages))
    assert len(turns) == len(expected)
    for turn, wanted in zip(turns, expected, strict=True):
        for field, whole in zip(FIELDS, wanted, strict=True):
            found = turn.get(f"react.{field}")
            if found is not None and found.endswith("…[cut]"):
                assert whole.startswith(found.removesuffix("…[cut]"))
            elif field == "action.input" and whole and "\\u" in whole:
                assert json.loads(found) == json.loads(whole)
            else:
                assert found == whole, field


@pytest.mark.parametrize("name", CORPORA)
def test_a_wrapped_agent(traced, name):
    rows = load(name)
    for row in rows:
        turnspan.agent(send)(row["messages"])

    spans = traced.spans()
    assert len(spans.turns) == CORPORA[name]
    for run, row in zip(spans.runs, rows, strict=True):
        assert_match(run.under("turn"), row["messages"])


@pytest.mark.parametrize("name", CORPORA)
def test_a_program_that_never_imports_turnspan(receiver, name):
    rows = load(name)
    model = Model(
        decide=lambda request: completion(rows[request["seed"]]["messages"][len(request["messages"])])
    )
    with model:
        script = programs.write("sender.py", SENDER)
        done = programs.turnspan("run", script, data_file(name), env=model.environment | receiver.environment)
    assert (done.returncode, done.stderr) == (0, "")

    spans = receiver.spans()
    assert len(spans.turns) == CORPORA[name]
    conversations = defaultdict(list)
    for run in spans.runs:
        conversations[run["gen_ai.conversation.id"]].append(run)
    assert len(conversations) == len(rows)
    for runs in conversations.values():
        turns = [turn for run in runs for turn in run.under("turn")]
        (number,) = {turn.under("chat")[0]["gen_ai.request.seed"] for turn in turns}
        assert_match(turns, rows[number]["messages"])
        # A run ends at each answer, and nowhere else but at the end of its conversation.
        assert all(run["react.run.outcome"] == "final" for run in runs[:-1])
        assert not any("react.answer" in turn for run in runs for turn in run.under("turn")[:-1])
