"""Reading a response as the program reads it, whatever the HTTP library and the framing."""

import re
import time
import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from turnspan._asyncgen import first_step
from turnspan._faults import contained
from turnspan._instrument.response_body import ResponseBody
from turnspan._loop.model_call import ModelCall

# How each format opens a tool call. Bedrock's `bytes` wraps another format's event, which is not looked into.
_TOOL_CALL = re.compile(
    rb'"tool_calls"\s*:\s*\[\s*\{|"(?:function_call|functionCall|toolUse)"\s*:\s*\{|"bytes"\s*:'
    rb'|"(?:type|event_type)"\s*:\s*"(?:tool_use|tool-calls?-[\w-]+|\w*_call)"'
)


class StreamReader:
    """Passes a response's bytes on to the program, builds the reply from them, and ends the call.

    `is_raw` says of some bytes that the library has not undone their `Content-Encoding`.
    """

    def __init__(
        self, call: ModelCall, body: ResponseBody, run_outside_gc: Callable[[Callable[[], None]], None]
    ) -> None:
        self._call: ModelCall | None = call
        self._body = body
        self._run_outside_gc = run_outside_gc
        self.is_waiting = False  # for the server's next bytes
        self.read_at = time.monotonic()
        # When the program left its loop over the stream. It may retry without reading an error at all.
        self.paused_at = self.read_at if body.is_error else None
        # From the first sign of an action, what is read waits here until the guards have seen the reply.
        self._held: list[bytes] = []
        self._is_acting = call.guards_actions and (call.may_act_in_text or not body.is_framed)
        call.keep_open(self)

    def end_when_dropped(self, owner: object) -> None:
        """End the call once `owner`, without which no more can be read, is collected."""
        weakref.finalize(owner, self._run_outside_gc, self.end).atexit = False

    def pause_when_dropped(self, iterator: object) -> None:
        """Note that the program is looping over the stream, until `iterator` is collected."""
        self.paused_at = None
        weakref.finalize(iterator, self._pause).atexit = False

    def _pause(self) -> None:
        self.paused_at = time.monotonic()

    def closed(self) -> None:
        """End the call because the response was closed."""
        # A response closes itself on reaching its end, before the last of it has been handed on.
        if not self.is_waiting:
            self._run_outside_gc(self.end)

    def __enter__(self) -> None:
        """Begin one read from the server."""
        self.is_waiting = True

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.is_waiting = False
        if error is not None:
            self.end(error)

    def saw(self, chunk: bytes, *, is_last: bool = False, is_raw: bool = False) -> None:
        """Take bytes that the program is about to get. Raises `Blocked` if a guard refuses the reply."""
        self._take(chunk, is_last=is_last, is_raw=is_raw)
        if self._is_acting and self._call is not None and self._body.is_framed:
            self._call.has_shown_actions = True

    def _take(self, chunk: bytes, *, is_last: bool, is_raw: bool) -> None:
        call = self._call
        for frame in self._frames(chunk, is_raw=is_raw):
            self._record(frame)
        if is_last:
            self._record(self._body.last_frame())
            self.end(exhausted=True)
        _raise_refusal(call)

    def read(
        self, source: Iterator[bytes], *, by_frame: bool = False, is_raw: bool = False
    ) -> Iterator[bytes]:
        """Yield the bytes of `source`, a frame at a time or else in its own chunks."""
        try:
            while True:
                with self:
                    chunk = next(source, None)
                yield from self._pass_on(chunk, by_frame=by_frame, is_raw=is_raw)
                if chunk is None:
                    return
        except GeneratorExit:
            self._pause()
            raise
        finally:
            getattr(source, "close", tuple)()

    async def read_async(
        self, source: Any, *, by_frame: bool = False, is_raw: bool = False
    ) -> AsyncIterator[bytes]:
        """As `read`, for an asynchronous source."""
        step = first_step(source)
        try:
            while True:
                with self:
                    try:
                        chunk = await step
                    except StopAsyncIteration:
                        chunk = None
                for piece in self._pass_on(chunk, by_frame=by_frame, is_raw=is_raw):
                    yield piece
                if chunk is None:
                    return
                step = source.__anext__()
        except GeneratorExit:
            self._pause()
            raise
        finally:
            if hasattr(source, "aclose"):
                await source.aclose()

    def _pass_on(self, chunk: bytes | None, *, by_frame: bool, is_raw: bool) -> Iterator[bytes]:
        """Yield what the program may have now. Raises `Blocked`, dropping what is held, at a refusal."""
        for piece in self._pieces(chunk, by_frame=by_frame, is_raw=is_raw):
            self._held.append(piece)
            if self._call is None or not self._is_acting:
                yield from self._release()
        if self._call is None:
            yield from self._release()

    def _release(self) -> list[bytes]:
        held, self._held = self._held, []
        return held

    def _pieces(self, chunk: bytes | None, *, by_frame: bool, is_raw: bool) -> Iterator[bytes]:
        """Record and yield a chunk, or end at None. A frame is recorded only as the program reaches it."""
        if not (by_frame and self._body.is_framed):
            self._take(chunk or b"", is_last=chunk is None, is_raw=is_raw)
            if chunk is not None:
                yield chunk
            return
        call = self._call
        for frame in [self._body.last_frame()] if chunk is None else self._frames(chunk, is_raw=False):
            is_shown = self._record(frame)
            _raise_refusal(call)
            if is_shown and frame:
                yield frame
        if chunk is None:
            self.end(exhausted=True)
            _raise_refusal(call)

    def _frames(self, chunk: bytes, *, is_raw: bool) -> list[bytes]:
        self.paused_at, self.read_at = None, time.monotonic()
        with contained("reading a stream"):
            return self._body.take(chunk, is_raw=is_raw)
        return []

    def _record(self, frame: bytes) -> bool:
        """Add a frame's event to the reply. False for a usage event that the program did not ask for."""
        self.paused_at, body, is_shown = None, self._body, True
        if frame:
            with contained("reading a stream"):
                is_shown = body.add(frame)
            if (call := self._call) is not None and body.has_events:
                call.first_chunk_at = call.first_chunk_at or time.time_ns()
            if call is not None and call.guards_actions and _TOOL_CALL.search(frame):
                self._is_acting = True
            if body.is_over:
                self.end(exhausted=True)
        return is_shown

    def end(self, error: BaseException | None = None, *, exhausted: bool = False) -> None:
        """End the call, once, with what has been read. `exhausted` says that there is no more."""
        call, self._call = self._call, None
        if call is None:
            return
        reply, is_whole = None, False
        with contained("reading a reply"):
            reply, is_whole = self._body.reply()
        call.finish(reply, error, partial=not (exhausted or is_whole))


def _raise_refusal(call: ModelCall | None) -> None:
    if call is not None and call.refusal is not None:
        raise call.refusal
