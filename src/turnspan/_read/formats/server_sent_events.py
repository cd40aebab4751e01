"""Reading and writing the frames of a stream of server-sent events."""

import json
import re

from turnspan._read.formats.wire import Body
from turnspan._read.formats.wire_format import Framing

END_FRAME = b"data: [DONE]\n\n"
_BLANK_LINE = re.compile(rb"\n\r?\n|\r\r")


def frame(event: Body) -> bytes:
    return f"data: {json.dumps(event)}\n\n".encode()


def named_frame(event: Body) -> bytes:
    """A frame that repeats the event's type on an `event:` line."""
    return f"event: {event['type']}\n".encode(errors="replace") + frame(event)


def _frame_ends(buffer: bytearray, old_bytes: int) -> list[int]:
    # The blank line may have begun in the old bytes.
    return [found.end() for found in _BLANK_LINE.finditer(buffer, max(old_bytes - 2, 0))]


def _payload(frame: bytes) -> bytes:
    return b"\n".join([line[5:] for line in frame.splitlines() if line.startswith(b"data:")]).strip()


FRAMING = Framing("text/event-stream", _frame_ends, _payload, end_mark=b"[DONE]")
