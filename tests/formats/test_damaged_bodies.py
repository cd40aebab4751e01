"""A body or a stream that is wrongly written, or cut short, raises nothing."""

import copy
import json
import random

import pytest
from support import format_samples
from support.frames import events_in, frames_in, joined, meaning, replayed

from turnspan._model.records import Server
from turnspan._read.formats import (
    aws_frames,
    format_of_events,
    format_of_reply,
    format_of_request,
    json_lines,
    server_sent_events,
)

SAMPLES = pytest.mark.parametrize("sample", format_samples.ALL, ids=lambda sample: sample.url)
FRAMINGS = [server_sent_events, json_lines, aws_frames]
ODD = [None, True, 0, -1, 7, 1.5, 10**30, float("nan"), "", "x", "\ud800", [], [None], [[]], [{}], ["x"], {}]
ODD += [{"type": []}, {"text": 1}, {"error": 1}]


def places(value):
    for key in value if type(value) is dict else range(len(value)) if type(value) is list else ():
        yield value, key
        yield from places(value[key])


def damaged(value, seed, times=300):
    """Copies of a value, each with up to three of its pieces replaced or taken out."""
    chance = random.Random(seed)
    for _ in range(times):
        changed = json.loads(json.dumps(value))
        for _ in range(chance.randint(1, 3)):
            if found := list(places(changed)):
                holder, key = chance.choice(found)
                if chance.random() < 0.2:
                    del holder[key]
                else:
                    holder[key] = copy.deepcopy(chance.choice([*ODD, holder]))
        yield changed


def check_message(message):
    assert type(message["role"]) is str
    for part in message["parts"]:
        assert part["type"] not in ("text", "reasoning") or type(part["content"]) is str
        assert part["type"] != "tool_call" or type(part["name"]) is str


def check_reply(wire_format, body):
    reply = wire_format.read_reply(body)
    for message in reply.outputs:
        check_message(message)
    assert {type(reply.usage.input), type(reply.usage.output)} <= {int, type(None)}


def stream_of(sample):
    return b"".join(sample.format.write_stream(sample.reply, {}, True))


@SAMPLES
def test_a_damaged_request(sample):
    for body in damaged(sample.request, seed=1):
        format_of_request(sample.url, body)
        request = sample.format.read_request(sample.url, body, Server())
        for message in request.messages():
            check_message(message)
        assert all(
            type(request.convert_tool(tool)["name"]) is str for tool in request.tools if type(tool) is dict
        )


@SAMPLES
def test_a_damaged_reply_and_its_replay(sample):
    for body in damaged(sample.reply, seed=2):
        format_of_reply(body)
        check_reply(sample.format, body)
        check_reply(sample.format, replayed(sample.format, body))


@SAMPLES
def test_damaged_events(sample):
    for events in damaged(events_in(sample.format.framing, [stream_of(sample)]), seed=3):
        events = [event for event in events if type(event) is dict]
        format_of_events(events)
        check_reply(sample.format, joined(sample.format, events))


@SAMPLES
def test_a_stream_that_is_cut_or_garbled(sample):
    chance, whole = random.Random(4), stream_of(sample)
    for _ in range(60):
        at = chance.randrange(len(whole))
        for stream in (whole[:at], whole[at:], whole[:at] + chance.randbytes(3) + whole[at + 2 :]):
            for framing in (module.FRAMING for module in FRAMINGS):
                assert b"".join(frames_in(framing, [stream[:50], stream[50:]])) == stream
                check_reply(sample.format, joined(sample.format, events_in(framing, [stream])))


@SAMPLES
def test_a_stream_split_at_every_byte_gives_the_reply(sample):
    events = events_in(sample.format.framing, [bytes([byte]) for byte in stream_of(sample)])
    assert meaning(sample.format, joined(sample.format, events)) == meaning(sample.format, sample.reply)


@pytest.mark.parametrize("module", FRAMINGS)
def test_the_bytes_of_an_unfinished_frame_are_not_searched_again(module):
    """Ends that are planted among the old bytes would be found by a framing that looked there."""
    frame = bytearray(module.frame({"delta": {"text": "x" * 5000}}))
    planted = module.frame({"delta": {}})
    frame[100 : 100 + len(planted)] = planted

    assert module.FRAMING.frame_ends(frame[:-5], len(frame) - 10) == []
    assert module.FRAMING.frame_ends(frame, len(frame) - 5) == [len(frame)]
