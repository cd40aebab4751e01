"""Reading and writing the frames of a stream of server-sent events."""

import json
import re

from turnspan._read.formats.wire import Body
from turnspan._read.formats.wire_format import Framing

END_FRAME = b"data: [DONE]\n\n"
_BLANK_LINE = re.compile(rb"\n\r?\n|\r\r")
_TWO_NEWLINES = re.compile(rb"\n\n")  # several times as quick to find, where no line ends in another way
_CARRIAGE_RETURN = ord("\r")


def frame(event: Body) -> bytes:
    return f"data: {json.dumps(event)}\n\n".encode()


def named_frame(event: Body) -> bytes:
    """A frame that repeats the event's type on an `event:` line."""
    return f"event: {event['type']}\n".encode(errors="replace") + frame(event)


def is_one_frame(chunk: bytes) -> bool:
    """Whether the bytes are one whole frame, with the usual line ends."""
    return 0 < chunk.find(b"\n\n") == len(chunk) - 2 and _CARRIAGE_RETURN not in chunk


def _frame_ends(buffer: bytearray, old_bytes: int) -> list[int]:
    start = max(old_bytes - 2, 0)  # the blank line may have begun in the old bytes
    blank_line = _TWO_NEWLINES if buffer.find(_CARRIAGE_RETURN, start) < 0 else _BLANK_LINE
    return [found.end() for found in blank_line.finditer(buffer, start)]


def _payload(frame: bytes) -> bytes:
    return b"\n".join([line[5:] for line in frame.splitlines() if line[:5] == b"data:"]).strip()


def payloads(frames: bytes) -> list[bytes]:
    """The JSON text in each of several frames."""
    blank_line = _BLANK_LINE if _CARRIAGE_RETURN in frames else _TWO_NEWLINES
    return [_payload(frame) for frame in blank_line.split(frames) if frame]


FRAMING = Framing("text/event-stream", _frame_ends, _payload, end_mark=b"[DONE]")
