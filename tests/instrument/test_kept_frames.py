"""Most frames of a stream are kept unread until its end, which must not show in what is recorded."""

import json
import random
import sys

import pytest
from support import format_samples
from support.frames import events_in, joined, meaning
from support.loops import ask
from support.model import Model, Raw
from support.wire import sse

from turnspan._read.formats import anthropic_messages, openai_chat, openai_responses, server_sent_events
from turnspan._read.formats.openai_chunks import join_alike
from turnspan._wrap.requests.response_body import Head, ResponseBody

REPLIES = {
    "chat": (openai_chat.FORMAT, format_samples.CHAT.reply),
    "responses": (openai_responses.FORMAT, format_samples.RESPONSES.reply),
    "messages": (anthropic_messages.FORMAT, format_samples.MESSAGES.reply),
}
ERROR = server_sent_events.frame({"type": "error", "error": {"type": "overloaded", "message": "Later."}})


def body_after(wire_format, frames):
    body = ResponseBody(wire_format, Head(200, {}), wire_format.framing)
    for frame in frames:
        if not (body.has_events and body.keep(frame)):
            body.add(frame)
    return body


def saying(*texts):
    return sse([{"id": "c" * 300, "choices": [{"index": 0, "delta": {"content": text}}]} for text in texts])


def said(traced):
    return traced.spans().chats[0].json("gen_ai.output.messages")[0]["parts"][0]["content"]


@pytest.mark.parametrize(("wire_format", "reply"), REPLIES.values(), ids=REPLIES)
def test_a_stream_that_stops_at_any_frame_gives_what_had_come(wire_format, reply):
    frames = list(wire_format.write_stream(reply, {}, True))
    for count in range(1, len(frames) + 1):
        body = body_after(wire_format, frames[:count])
        expected = meaning(wire_format, joined(wire_format, events_in(wire_format.framing, frames[:count])))

        assert body.is_over == (count == len(frames))
        assert body.reply()[0].outputs == expected.outputs
        assert body_after(wire_format, [*frames[:count], ERROR]).is_over


def test_frames_that_say_nothing_do_not_pile_up():
    ping = server_sent_events.named_frame({"type": "ping", "padding": "x" * 1000})
    holders = sys.getrefcount(ping)
    body = body_after(anthropic_messages.FORMAT, [ping] * 1000)

    assert not body.is_over
    assert sys.getrefcount(ping) - holders < 100


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n"])
@pytest.mark.parametrize("chunk_bytes", [None, 50, 1400])
def test_a_long_stream_keeps_its_order_however_it_is_cut(traced, line_end, chunk_bytes):
    words = [f"w{number} " for number in range(300)]
    chunks = [frame.replace(b"\n", line_end) for frame in saying(*words)]
    if chunk_bytes:
        content = b"".join(chunks)
        chunks = [content[at : at + chunk_bytes] for at in range(0, len(content), chunk_bytes)]

    with ask(Model(Raw(chunks)).client(), "?", stream=True) as stream:
        read = [next(stream).choices[0].delta.content for _ in range(290)]

    assert read == words[:290]
    assert said(traced).split() == "".join(read).split()


def test_a_frame_with_half_a_surrogate_pair_is_read(traced):
    list(ask(Model(Raw(saying("One", " two \ud83d", " three"))).client(), "?", stream=True))

    assert said(traced).split()[:2] == ["One", "two"]


def arguments(index, piece):
    return {"tool_calls": [{"index": index, "function": {"arguments": piece}}]}


DELTAS = [
    lambda piece: {"content": piece},
    lambda piece: {"reasoning_content": piece},
    lambda piece: {"refusal": piece},
    lambda piece: {"content": piece, "reasoning": "again"},
    lambda piece: arguments(0, piece),
    lambda piece: arguments(1, piece),
    lambda piece: {**arguments(0, piece), "content": "again"},
]
PIECES = ["", " word", '"', "\\", "\n\n", "é😀", '"}]}', '{"content":"', ',"obfuscation":"a"}\n\n']


@pytest.mark.parametrize("seed", range(20))
def test_joining_like_frames_leaves_the_reply_as_it_was(seed):
    rng, frames = random.Random(seed), []
    separators = (",", ":") if seed % 2 else None
    for delta in rng.choices(DELTAS, k=30):
        indexes = rng.choice([[0], [0], [1], [0, 1]])
        for piece in rng.choices(PIECES, k=rng.randint(1, 5)):
            choices = [{"index": index, "delta": delta(piece), "finish_reason": None} for index in indexes]
            event = {"id": "c", "choices": choices, "obfuscation": "x" * rng.randrange(9) * (seed % 2)}
            text = json.dumps(event, separators=separators, ensure_ascii=seed < 10)
            frames.append(f"data: {text}\n\n".encode())

    def read(content):
        events = events_in(server_sent_events.FRAMING, [content])
        return len(events), joined(openai_chat.FORMAT, events)["choices"]

    count, choices = read(join_alike(b"".join(frames)))
    assert count < len(frames)
    assert choices == read(b"".join(frames))[1]


@pytest.mark.parametrize("damage", [b"\xff", b"\\x", b"\\u12", b"\t"])
def test_a_damaged_frame_does_not_spoil_its_neighbours(damage):
    frames = saying("a", "b", "c", "DAMAGE", "d", "e")
    reply, _ = body_after(openai_chat.FORMAT, [frame.replace(b"DAMAGE", damage) for frame in frames]).reply()

    assert reply.message["parts"][0]["content"].replace("\ufffd", "") == "abcde"
