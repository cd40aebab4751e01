"""Reading and writing the binary frames of an AWS event stream.

A frame is a prelude (its length, its headers' length and a checksum), headers, a payload and a checksum.
"""

import base64
import json
import struct
from zlib import crc32

from turnspan._read.formats.wire import Body, as_text, json_body, mapping, string
from turnspan._read.formats.wire_format import Framing

_PRELUDE = struct.Struct(">III")
_CHECKSUM_BYTES = 4
_MOST_BYTES = 25 * 2**20  # a little over what AWS allows in a frame
_BYTES_TYPE, _STRING_TYPE = 6, 7
# The size of a header's value, by its type, for those that do not state a length.
_VALUE_BYTES = {0: 0, 1: 0, 2: 1, 3: 2, 4: 4, 5: 8, 8: 8, 9: 16}


def frame(event: Body) -> bytes:
    """The frame of an event written as `{type: fields}`, or of an exception written as `{"error": ...}`."""
    if "error" in event:
        error = mapping(event["error"])
        kind = string(error.get("type")) or "internalServerException"
        return _frame("exception", kind, {"message": as_text(error.get("message"))})
    [(kind, fields)] = event.items()
    return _frame("event", kind, fields)


def chunk_frame(event: Body) -> bytes:
    """The frame in which Bedrock's `invoke` passes on an event in the model's own format."""
    if as_text(mapping(event.get("error")).get("type")).endswith("Exception"):  # Bedrock's, not the model's
        return frame(event)
    return _frame("event", "chunk", {"bytes": base64.b64encode(json.dumps(event).encode()).decode()})


def _frame(message_type: str, kind: str, fields: Body) -> bytes:
    named = {
        f":{message_type}-type": kind[:255],
        ":content-type": "application/json",
        ":message-type": message_type,
    }
    headers = b"".join(_header(name.encode(), text.encode(errors="replace")) for name, text in named.items())
    payload = json.dumps(fields).encode()
    lengths = struct.pack(">II", _PRELUDE.size + len(headers) + len(payload) + _CHECKSUM_BYTES, len(headers))
    return _with_checksum(_with_checksum(lengths) + headers + payload)


def _header(name: bytes, value: bytes) -> bytes:
    return bytes([len(name)]) + name + struct.pack(">BH", _STRING_TYPE, len(value)) + value


def _with_checksum(data: bytes) -> bytes:
    return data + crc32(data).to_bytes(_CHECKSUM_BYTES, "big")


def _lengths(data: bytes | bytearray, start: int) -> tuple[int, int] | None:
    """The lengths of a frame and of its headers, or None if no frame starts here."""
    whole, headers, checksum = _PRELUDE.unpack_from(data, start)
    fits = _PRELUDE.size + headers + _CHECKSUM_BYTES <= whole <= _MOST_BYTES
    return (whole, headers) if fits and checksum == crc32(data[start : start + 8]) else None


def _frame_ends(buffer: bytearray, old_bytes: int) -> list[int]:
    ends, start = [], 0
    while len(buffer) - start >= _PRELUDE.size:
        lengths = _lengths(buffer, start)
        # Skip bytes that are not a frame, so that they do not wait in the buffer.
        start = len(buffer) if lengths is None else start + lengths[0]
        if start <= len(buffer):
            ends.append(start)
    return ends


def _read_headers(data: bytes) -> dict[bytes, str]:
    """The headers whose values are strings, as far as they can be read."""
    found, at = {}, 0
    while at < len(data) and (type_at := at + 1 + data[at]) < len(data):
        name, kind = data[at + 1 : type_at], data[type_at]
        if kind in (_BYTES_TYPE, _STRING_TYPE):
            start = type_at + 3
            at = start + int.from_bytes(data[type_at + 1 : start], "big")
            found[name] = data[start:at].decode(errors="replace")
        elif kind in _VALUE_BYTES:
            at = type_at + 1 + _VALUE_BYTES[kind]
        else:
            break
    return found


def _payload(frame: bytes) -> bytes:
    lengths = _lengths(frame, 0) if len(frame) >= _PRELUDE.size else None
    if lengths is None or lengths[0] != len(frame):
        return b""
    start = _PRELUDE.size + lengths[1]
    headers, payload = _read_headers(frame[_PRELUDE.size : start]), frame[start:-_CHECKSUM_BYTES]
    if headers.get(b":message-type") in ("exception", "error"):
        fields = json_body(payload)
        error = {
            "type": headers.get(b":exception-type") or headers.get(b":error-code"),
            "message": as_text(
                fields.get("message") or fields.get("Message") or headers.get(b":error-message")
            ),
        }
        return json.dumps({"type": "error", "error": error}).encode()
    kind = headers.get(b":event-type")
    if kind == "chunk":
        try:
            return base64.b64decode(string(json_body(payload).get("bytes")) or "")
        except ValueError:
            return b""
    return b"{%b: %b}" % (json.dumps(kind).encode(), payload or b"{}") if kind else b""


FRAMING = Framing("application/vnd.amazon.eventstream", _frame_ends, _payload)
