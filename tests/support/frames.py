"""Reading a reply with a format's own parts, as a transport does."""

from dataclasses import replace

from turnspan._read.formats.wire import json_body


def frames_in(framing, chunks):
    buffer = bytearray()
    for chunk in chunks:
        old_bytes, start = len(buffer), 0
        buffer += chunk
        for end in framing.frame_ends(buffer, old_bytes):
            yield bytes(buffer[start:end])
            start = end
        del buffer[:start]
    if buffer:
        yield bytes(buffer)


def events_in(framing, chunks):
    events = (json_body(framing.payload(frame)) for frame in frames_in(framing, chunks))
    return [event for event in events if event]


def joined(wire_format, events):
    accumulator = wire_format.accumulator()
    for event in events:
        if accumulator.add(event):
            break
    return accumulator.body()


def replayed(wire_format, body):
    """The body that a replay's stream of this one is joined into."""
    return joined(wire_format, events_in(wire_format.framing, wire_format.write_stream(body, {}, True)))


def meaning(wire_format, body):
    """A reply as it is read, less the body that it keeps."""
    return replace(wire_format.read_reply(body), wire=None)
