"""Turning the bytes of a model's response into a reply."""

import zlib
from typing import Any, NamedTuple

import pydantic_core

from turnspan._model import evidence
from turnspan._model.records import Reply
from turnspan._model.values import from_json
from turnspan._read.formats import server_sent_events
from turnspan._read.formats.billing_headers import add_billing_headers
from turnspan._read.formats.wire import Body, as_text, dicts, mapping
from turnspan._read.formats.wire_format import Framing, WireFormat

MOST_BYTES = 64 * 2**20  # of a whole body, or of one frame. Past it the reply is not read.
_MOST_ERROR_BYTES = 16_384
_MOST_UNREAD_BYTES = 65_536
_BRACE = ord("{")
_KEPT_HEADERS = ("content-type", "location", "x-amzn-errortype")  # which a client acts on
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


class Head(NamedTuple):
    """A response's status, and its headers in any mapping that takes lower-case names."""

    status: int
    headers: Any


class ResponseBody:
    """The body of one response, as far as it has come. With a `framing` it is read event by event."""

    def __init__(
        self, wire_format: WireFormat, head: Head, framing: Framing | None, *, hides_usage: bool = False
    ) -> None:
        self._format, self._head = wire_format, head
        self.is_error = head.status >= 300
        self._framing = None if self.is_error else framing
        self._hidden_usage = wire_format.usage_option if hides_usage else None
        self._urgent_mark = wire_format.urgent_mark if self._framing is server_sent_events.FRAMING else None
        self._unread = bytearray()  # whole frames
        self.is_compressed = (head.headers.get("content-encoding") or "identity") != "identity"
        self._accumulator = wire_format.accumulator()
        self._inflater: Any = None
        self._buffer = bytearray()
        self._last_frame = b""
        self._is_unreadable = False
        self.has_events = self.is_over = False

    @property
    def is_framed(self) -> bool:
        """Whether `take` divides it into frames."""
        return self._framing is not None

    @property
    def hides_usage(self) -> bool:
        """Whether one of its frames is not for the program."""
        return self._hidden_usage is not None and self.is_framed

    def abandon(self, chunk: bytes) -> list[bytes]:
        """Stop reading it, after a failure to take `chunk`. Gives the bytes that were in no frame yet."""
        rest, self._is_unreadable = bytes(self._buffer), True
        self._buffer.clear()
        return [rest if rest.endswith(chunk) else rest + chunk]

    def take(self, chunk: bytes, *, is_raw: bool) -> list[bytes]:
        """Add some bytes, and take out the frames that they complete."""
        if self._is_unreadable:
            return [chunk] if self.is_framed else []
        buffer, old_bytes = self._buffer, len(self._buffer)
        buffer += self._inflated(chunk) if is_raw else chunk
        frames, start = [], 0
        for end in self._framing.frame_ends(buffer, old_bytes) if self._framing is not None else ():
            frames.append(bytes(buffer[start:end]))
            start = end
        del buffer[:start]
        if len(buffer) > MOST_BYTES:
            self._is_unreadable = True
            frames += [bytes(buffer)] if self.is_framed else []
            buffer.clear()
        return frames

    def _inflated(self, chunk: bytes) -> bytes:
        if not self.is_compressed:
            return chunk
        self._inflater = self._inflater or zlib.decompressobj(_GZIP_OR_ZLIB)
        try:
            inflated: bytes = self._inflater.decompress(chunk, MOST_BYTES + 1)
        except zlib.error:  # another compression, or a damaged one
            self._is_unreadable, inflated = True, b""
        return inflated

    def last_frame(self) -> bytes:
        """What is left of a stream that has ended without ending its frame."""
        if self.is_framed:
            self._last_frame = bytes(self._buffer)
        return self._last_frame

    def keep(self, frame: bytes) -> bool:
        """Keep a frame to be read later, if nothing hangs on it. If False, give it to `add`."""
        if self._urgent_mark is None or self._is_unreadable or len(self._unread) > _MOST_UNREAD_BYTES:
            return False
        if _BRACE not in frame or self._urgent_mark.search(frame):  # an end mark has no brace
            return False
        self._unread += frame
        return True

    def keep_chunk(self, chunk: bytes, is_raw: bool) -> bool:
        """As `keep`, for bytes from the server, which are often one frame. If False, give them to `take`."""
        is_plain = not (self._buffer or (is_raw and self.is_compressed)) and type(chunk) is bytes
        return is_plain and server_sent_events.is_one_frame(chunk) and self.keep(chunk)

    def add(self, frame: bytes) -> bool:
        """Add a frame's event to the reply. False for a usage event that the program did not ask for."""
        framing = self._framing or self._format.framing
        payload = b"" if self._is_unreadable else framing.payload(frame)
        if framing.end_mark is not None and payload.startswith(framing.end_mark):
            self.is_over = True
            return True
        if type(event := _decoded(payload)) is not dict:
            self._read_kept({})
            return True  # the client will say so
        self._read_kept(event)
        self._add_event(event)
        return self._hidden_usage is None or not self._hidden_usage.is_usage_event(event)

    def _read_kept(self, next_event: Body) -> None:
        frames, self._unread = bytes(self._unread), bytearray()
        payloads = server_sent_events.payloads(self._format.condense(frames, next_event)) if frames else []
        for event in map(_decoded, payloads):
            if type(event) is dict:
                self._accumulator.add(event)

    def _add_event(self, event: Body) -> None:
        self.has_events = True
        self.is_over = self.is_over or self._accumulator.add(event)

    def reply(self) -> tuple[Reply, bool]:
        """The reply so far, and whether it is whole."""
        if self.is_error:
            return self._error(), True
        self._read_kept({})
        if not self.has_events:
            # A server may ignore a request to stream, or label its stream wrongly.
            whole = _decoded(self._buffer)
            if type(whole) is dict:
                return add_billing_headers(self._format.read_reply(whole), self._head.headers), True
            for event in dicts(whole):
                self._add_event(event)
            if whole is None and not self.is_framed:
                self._framing, content = self._format.framing, bytes(self._buffer)
                self._buffer.clear()
                for frame in (*self.take(content, is_raw=False), self.last_frame()):
                    self.add(frame)
        reply = self._format.read_reply(self._accumulator.body())
        reply.is_unread |= self._is_unreadable
        return add_billing_headers(reply, self._head.headers, is_streamed=True), self._accumulator.complete

    def _error(self) -> Reply:
        status, headers = self._head
        text = self._buffer[:_MOST_ERROR_BYTES].decode(errors="replace")
        body = mapping(_decoded(text))
        details = body.get("error") or body.get("message") or text
        kept = {name: value for name in _KEPT_HEADERS if (value := headers.get(name))}
        return Reply(
            [],
            error=(str(status), as_text(mapping(details).get("message") or details)),
            wire={evidence.HTTP_ERROR: {"status": status, "headers": kept, "text": text}},
        )


def _decoded(text: bytes | bytearray | str) -> Any:
    try:
        return pydantic_core.from_json(text, cache_strings="keys") if text else None
    except ValueError:  # the standard library is slower, and takes more, such as half a surrogate pair
        return from_json(text)
