"""Every reply of two public corpora gives one turn, as decoded from OTLP."""

import contextvars
import functools
import itertools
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


RULES = "Be brief, and cite what you found. " * 10
TEACHING = "Write Action: search[words], Action: lookup[word] or Action: finish[answer]."


def templated(messages, number, *, is_growing):
    """The messages as a server sends them, with the time near the top and the question after fixed text."""
    policy = [message["content"] for message in messages if message["role"] == "system"]
    system = {"role": "system", "content": "\n".join([RULES, f"It is 9:{number:03}.", *policy])}
    question, *steps = messages[len(policy) :]
    text = f"{TEACHING}\nQuestion: {question['content']}"
    if is_growing:
        return [system, {"role": "user", "content": "\n".join([text, *[step["content"] for step in steps]])}]
    return [system, {"role": "user", "content": text}, *steps]


@pytest.mark.parametrize("provider", ["default"])
@pytest.mark.parametrize("keeps_context", [True, False])
@pytest.mark.parametrize(
    ("name", "is_growing"), [*[(name, False) for name in CORPORA], ("fireact-hotpotqa.jsonl", True)]
)
def test_runs_that_overlap_at_their_first_turn_stay_apart(traced, name, is_growing, keeps_context):
    rows = [row["messages"] for row in load(name)][:40]
    client = Model(decide=lambda _: completion(rows[number][at])).client()
    for first in range(0, len(rows), 2):
        for step, number in itertools.product(range(2), (first, first + 1)):
            for at in replies(rows[number])[step : step + 1]:
                messages = templated(rows[number][:at], number, is_growing=is_growing)
                body = {"model": "gpt-4o", "messages": messages, "seed": number}
                send_it = functools.partial(client.post, "/chat/completions", cast_to=object, body=body)
                send_it() if keeps_context else contextvars.Context().run(send_it)

    senders = defaultdict(set)
    for chat in traced.final_spans().chats:
        senders[chat["gen_ai.conversation.id"]].add(chat["gen_ai.request.seed"])
    mixed = [numbers for numbers in senders.values() if len(numbers) > 1]
    assert (len(mixed), len(senders)) == (0, len(rows))
