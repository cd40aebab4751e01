"""A turn's work grows neither with its run nor, for each of its calls, with their number."""

import json
import random
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from openai.types.chat import ChatCompletionMessage
from support.loops import offer, opening
from support.model import Model
from support.wire import Say

import turnspan
from turnspan._model.records import Request, text_message
from turnspan._turns.history import History

SOURCE = str(Path(turnspan.__file__).parent)
WRAPS = pytest.mark.parametrize("wrap", [turnspan.agent, lambda loop: loop], ids=["wrapped", "inferred"])


@pytest.fixture
def instrumented(tmp_path):
    """With a journal, a turn is written on the agent's thread. Given prices need no wait for the list."""
    prices, guard = {"gpt-4o": {"input": 2, "output": 8}}, turnspan.Guard(max_turns=100, allow=["lookup"])
    turnspan.instrument(journal=tmp_path, console=False, prices=prices, guard=guard)


@contextmanager
def counting_lines(counts):
    """Add to `counts` the number of our lines that run in the block, but for cutting text to size."""
    counts.append(0)

    def count(frame, event, _):
        if not frame.f_code.co_filename.startswith(SOURCE) or "_text" in frame.f_code.co_filename:
            return None
        counts[-1] += event == "line"
        return count

    tracer = sys.gettrace()
    sys.settrace(count)
    try:
        yield
    finally:
        sys.settrace(tracer)


def ask(client, messages):
    body = {"model": "gpt-4o", "messages": messages, "tools": offer("lookup")}
    return client.post("/chat/completions", cast_to=object, body=body)["choices"][0]["message"]


def result_of(call, text):
    return {"role": "tool", "tool_call_id": call["id"], "content": text}


def lookup(order):
    return f"order {order} has shipped"


@WRAPS
@pytest.mark.parametrize("kind", ["in order", "reversed", "all alike", "other arguments", "unwrapped"])
def test_a_call_in_a_wide_turn_costs_no_more_than_one_in_a_narrow_turn(instrumented, wrap, kind):
    tool, lines = lookup if kind == "unwrapped" else turnspan.tool(lookup), []

    def solve(client, question):
        messages = opening(question)
        messages.append(ask(client, messages))
        for call in messages[-1]["tool_calls"][:: -1 if kind == "reversed" else 1]:
            order = json.loads(call["function"]["arguments"])["order"]
            messages.append(result_of(call, tool(f"#{order}" if kind == "other arguments" else order)))
        ask(client, messages)

    for width in (2, 15, 90):
        calls = [(None, "lookup", {"order": 0 if kind == "all alike" else at}) for at in range(width)]
        client = Model(Say(None, calls), "Done.").client()
        with counting_lines(lines):
            wrap(solve)(client, f"Where are these {width}?")

    assert lines[2] / 90 < lines[1] / 15


def with_marker(message):
    part = {"type": "text", "text": message["content"], "cache_control": {"type": "ephemeral"}}
    return {**message, "content": [part]}


def reminded(messages):
    return [*messages, {"role": "user", "content": f"You have used {len(messages)} steps."}]


def windowed(messages):
    """One exchange leaves at every second turn, so that the window grows as it slides."""
    return messages[:2] + messages[2 + (len(messages) - 2) // 4 * 2 :]


def dated(messages):
    return [{"role": "system", "content": f"It is step {len(messages)}."}, *messages[1:]]


SHAPES = {
    "plain": list,
    "temporary last message": reminded,
    "sliding window": windowed,
    "changing system prompt": dated,
    "moving cache marker": lambda messages: [*messages[:-1], with_marker(messages[-1])],
    "all at once": lambda messages: reminded(dated(windowed(messages))),
}


@WRAPS
@pytest.mark.parametrize("shape", SHAPES)
def test_a_late_turn_costs_no_more_than_an_early_one(instrumented, wrap, shape):
    replies = [Say(None, [(None, "lookup", {"order": at})], usage=(900 + 50 * at, 10)) for at in range(50)]
    client, lines = Model(*replies).client(), []

    def solve():
        messages = opening()
        for turn in range(50):
            with counting_lines(lines):
                reply = ask(client, SHAPES[shape](messages))
            messages += [reply, result_of(reply["tool_calls"][0], lookup(turn))]

    wrap(solve)()

    assert sum(lines[46:50]) < 1.03 * sum(lines[14:18])


def test_a_message_object_is_read_again_only_if_it_changes():
    history, read = History(), []

    def convert(item):
        read.append(item["content"])
        return text_message("assistant", item["content"])

    def advance():
        read.clear()
        return history.advance(Request("chat_completions", "gpt-4o", list(items), convert))

    items = [ChatCompletionMessage(role="assistant", content=text) for text in "abc"]
    advance()
    items.append({"content": "d"})
    advance()
    assert read == ["d"]

    items[1].content = "edited"
    items.append({"content": "e"})
    assert advance().new == [text_message("assistant", "edited"), text_message("assistant", "e")]


def test_what_is_new_and_what_is_carried_make_up_each_request():
    rng, history, items, before = random.Random(1), History(), [], []

    def some():
        return [[rng.choice(["user", "assistant"]), str(rng.randrange(9))] for _ in range(rng.randrange(4))]

    for _ in range(500):
        at = rng.randint(0, len(items))
        items = [*items[:at], *some(), *items[at + rng.randrange(6) :], *some()][-30:]
        request = Request("chat_completions", "gpt-4o", items, lambda item: text_message(*item))
        delta, sent = history.advance(request), request.messages()

        whole = list(delta.new)
        for at, earlier, length in delta.carried:
            whole[at:at] = before[earlier : earlier + length]
        assert history.messages == sent
        assert whole == sent or delta.shape == "grown"
        assert history.held_bytes == weight_of(request)
        before = sent


def weight_of(request):
    (history := History()).advance(request)
    return history.held_bytes
