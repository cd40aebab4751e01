"""Reading and writing a stream that has one JSON event on each line."""

import json
import re

from turnspan._read.formats.wire import Body
from turnspan._read.formats.wire_format import Framing

_LINE_END = re.compile(rb"\n")


def frame(event: Body) -> bytes:
    return f"{json.dumps(event)}\n".encode()


def _frame_ends(buffer: bytearray, old_bytes: int) -> list[int]:
    return [found.end() for found in _LINE_END.finditer(buffer, old_bytes)]


FRAMING = Framing("application/x-ndjson", _frame_ends, bytes.strip)
