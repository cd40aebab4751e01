"""Reading a response as the program reads it, whatever the HTTP library and the framing."""

import re
import time
import weakref
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from typing import Any

from turnspan._base.async_generators import first_step
from turnspan._base.faults import contained
from turnspan._runs.model_call import ModelCall
from turnspan._wrap.requests.response_body import ResponseBody

# How each format opens a tool call. Bedrock's `bytes` wraps another format's event, which is not looked into.
TOOL_CALL = re.compile(
    rb'"tool_calls"\s*:\s*\[\s*\{|"(?:function_call|functionCall|toolUse)"\s*:\s*\{|"bytes"\s*:'
    rb'|"(?:type|event_type)"\s*:\s*"(?:tool_use|tool-calls?-[\w-]+|\w*_call)"'
)


class StreamReader:
    """Passes a response's bytes on to the program, builds the reply from them, and ends the call.

    Bytes that come with `is_raw` may still be compressed.
    """

    def __init__(
        self, call: ModelCall, body: ResponseBody, run_outside_gc: Callable[[Callable[[], None]], None]
    ) -> None:
        self._call: ModelCall | None = call  # until there is no more for it to record or check
        self._body = body
        self._run_outside_gc = run_outside_gc
        self.is_waiting = False  # for the server's next bytes
        self.read_at = time.monotonic()
        # When the program stopped reading. An error starts so, since a program may retry without reading it.
        self.paused_at = self.read_at if body.is_error else None
        # From the first sign of an action, what is read waits here until the guards have seen the reply.
        self._held: list[bytes] = []
        self._is_acting = call.guards_actions and (call.may_act_in_text or not body.is_framed)
        self._refusal: BaseException | None = None
        self._may_read_later = False  # true from the first event, unless a guard must see each as it comes
        # Whether the program's bytes may be held back or left out. If so, `saw` puts them in `ready`.
        self.filters = call.guards_actions or body.hides_usage
        self.ready = bytearray()
        self.is_drained = False  # the server has no more
        call.keep_open(self)

    def end_when_dropped(self, owner: object) -> None:
        """End the call when `owner` is collected, after which nothing can read the response."""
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
        """Take bytes from the server. Raises `Blocked` if a guard refuses the reply."""
        for each in (chunk, None) if is_last else (chunk,):
            for piece in self._pass_on(each, by_frame=False, is_raw=is_raw):
                if self.filters:
                    self.ready += piece

    def take(self, size: int | None = None) -> bytes:
        """Hand over what is `ready`, or at most `size` bytes of it."""
        taken = bytes(self.ready if size is None or size < 0 else self.ready[:size])
        del self.ready[: len(taken)]
        return taken

    def read(
        self,
        source: Iterator[bytes],
        size: int | None = None,
        *,
        by_frame: bool = False,
        is_raw: bool = False,
    ) -> Iterator[bytes]:
        """Yield the bytes of `source`, a frame at a time or else in its own chunks of at most `size`."""
        try:
            yield from _cut([self.take()] if self.ready else [], size)
            while True:
                with self:
                    chunk = next(source, None)
                pieces = self._pass_on(chunk, by_frame=by_frame, is_raw=is_raw)
                yield from _cut(pieces, size) if size and self.filters else pieces
                if chunk is None:
                    return
        except GeneratorExit:
            self._pause()
            raise
        finally:
            getattr(source, "close", tuple)()

    async def read_async(
        self, source: Any, size: int | None = None, *, by_frame: bool = False, is_raw: bool = False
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
                pieces = self._pass_on(chunk, by_frame=by_frame, is_raw=is_raw)
                for piece in _cut(pieces, size) if size and self.filters else pieces:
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

    def _pass_on(self, chunk: bytes | None, *, by_frame: bool, is_raw: bool) -> Iterable[bytes]:
        """What the program may have now. Raises `Blocked`, dropping what is held, at a refusal."""
        if self._may_read_later and chunk and self._body.keep_chunk(chunk, is_raw):
            self.paused_at, self.read_at = None, time.monotonic()
            return (chunk,)
        return self._checked_pieces(chunk, by_frame=by_frame, is_raw=is_raw)

    def _checked_pieces(self, chunk: bytes | None, *, by_frame: bool, is_raw: bool) -> Iterator[bytes]:
        for piece in self._pieces(chunk, by_frame=by_frame, is_raw=is_raw):
            if self._may_read_later:
                yield piece
            else:
                self._held.append(piece)
                yield from self._release()
        if chunk is None:
            self.is_drained = True
            self.end(exhausted=True)
        yield from self._release()

    def _release(self) -> list[bytes]:
        if self._call is not None and self._call.refusal is not None:
            self.end(exhausted=True)
        if self._refusal is not None:
            self._held.clear()
            raise self._refusal
        if self._is_acting and self._call is not None:
            return []
        held, self._held = self._held, []
        return held

    def _pieces(self, chunk: bytes | None, *, by_frame: bool, is_raw: bool) -> Iterator[bytes]:
        """Record and yield a chunk. None means the stream has ended, and yields what is left.

        With `by_frame`, a frame is recorded only as the program reaches it. A filter needs whole frames.
        """
        body = self._body
        frames = [body.last_frame()] if chunk is None else self._frames(chunk, is_raw=is_raw)
        shown = (frame for frame in frames if frame and self._record(frame))
        is_packed = is_raw and body.is_compressed
        if by_frame and body.is_framed:
            yield from shown
        elif self.filters and body.is_framed and not is_packed:
            yield from filter(None, [b"".join(shown)])
        else:
            list(shown)
            self._is_acting |= self._call is not None and self._call.guards_actions
            yield from () if chunk is None else (chunk,)

    def _frames(self, chunk: bytes, *, is_raw: bool) -> list[bytes]:
        self.paused_at, self.read_at = None, time.monotonic()
        with contained("reading a stream", self._on_fault):
            return self._body.take(chunk, is_raw=is_raw)
        return self._body.abandon(chunk)

    def _record(self, frame: bytes) -> bool:
        """Add a frame's event to the reply. False for a usage event that the program did not ask for."""
        self.paused_at, body, is_shown = None, self._body, True
        if self._may_read_later and body.keep(frame):
            return True
        with contained("reading a stream", self._on_fault):
            is_shown = body.add(frame)
        if (call := self._call) is not None and body.has_events:
            call.first_chunk_at = call.first_chunk_at or time.time_ns()
            self._may_read_later = not (call.guards_actions or self._is_acting) and call.refusal is None
        if call is not None and call.guards_actions and TOOL_CALL.search(frame):
            self._is_acting = True
        if body.is_over:
            self.end(exhausted=True)
        return is_shown

    def _on_fault(self, error: Exception) -> None:
        self._may_read_later = False
        if (call := self._call) is not None:
            call.on_fault(error)

    def end(self, error: BaseException | None = None, *, exhausted: bool = False) -> None:
        """End the call, once, with what has been read. `exhausted` says that there is no more."""
        if (call := self._call) is None or (call.ended and not exhausted):
            return
        reply, is_whole, self._may_read_later = None, False, False
        with contained("reading a reply", call.on_fault):
            reply, is_whole = self._body.reply()
        is_whole = exhausted or is_whole
        if not call.ended:
            call.finish(reply, error, partial=not is_whole)
        elif reply is not None:
            call.check_actions(reply)
        self._refusal = call.refusal
        # The program may come back to a stream that it seemed to have left, so the guards stay on watch.
        if self._refusal is not None or not call.guards_actions or (is_whole and error is None):
            self._call = None


def _cut(pieces: Iterable[bytes], size: int | None) -> Iterator[bytes]:
    for piece in pieces:
        yield from (
            [piece[at : at + size] for at in range(0, len(piece), size)] if size and size > 0 else [piece]
        )
