"""Reading a streamed response as the program reads it, whatever the HTTP library and the framing."""

import json
import time
import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from turnspan._asyncgen import first_step
from turnspan._faults import contained, report
from turnspan._formats.wire import json_body
from turnspan._formats.wire_format import WireFormat
from turnspan._loop.model_call import ModelCall


class StreamReader:
    """Passes a response's bytes on to the program, builds the reply from them, and ends the call."""

    def __init__(
        self,
        call: ModelCall,
        wire_format: WireFormat,
        run_outside_gc: Callable[[Callable[[], None]], None],
        *,
        is_framed: bool,
        hides_usage: bool,
    ) -> None:
        self._call: ModelCall | None = call
        self._run_outside_gc = run_outside_gc
        self._format = wire_format
        self._is_framed = is_framed
        self._hidden_usage = wire_format.usage_option if hides_usage else None
        self._accumulator = wire_format.accumulator()
        self._buffer = bytearray()
        self.is_waiting = False  # for the server's next bytes
        self.paused_at: float | None = None  # when the program left its loop over the stream
        self.read_at = time.monotonic()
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

    def read(self, source: Iterator[bytes], *, by_frame: bool) -> Iterator[bytes]:
        """Yield the bytes of `source`, a frame at a time or else in its own chunks."""
        try:
            while True:
                self.is_waiting = True
                try:
                    chunk = next(source, None)
                finally:
                    self.is_waiting = False
                yield from self._pass_on(chunk, by_frame=by_frame)
                if chunk is None:
                    return
        except GeneratorExit:
            self._pause()
            raise
        except BaseException as error:
            self.end(error)
            raise
        finally:
            getattr(source, "close", tuple)()

    async def read_async(self, source: Any, *, by_frame: bool) -> AsyncIterator[bytes]:
        """As `read`, for an asynchronous source."""
        step = first_step(source)
        try:
            while True:
                self.is_waiting = True
                try:
                    chunk = await step
                except StopAsyncIteration:
                    chunk = None
                finally:
                    self.is_waiting = False
                for piece in self._pass_on(chunk, by_frame=by_frame):
                    yield piece
                if chunk is None:
                    return
                step = source.__anext__()
        except GeneratorExit:
            self._pause()
            raise
        except BaseException as error:
            self.end(error)
            raise
        finally:
            if hasattr(source, "aclose"):
                await source.aclose()

    def _pass_on(self, chunk: bytes | None, *, by_frame: bool) -> Iterator[bytes]:
        """Record and yield a chunk, or end at None. A frame is recorded only as the program reaches it."""
        call = self._call
        by_frame = by_frame and self._is_framed
        if chunk is None:
            rest = bytes(self._buffer)
            if self._is_framed and self._record(rest) and by_frame and rest:
                yield rest
            self.end(exhausted=True)
        else:
            for frame in self._whole_frames(chunk):
                is_shown = self._record(frame)
                if call is not None and call.refusal is not None:
                    break
                if is_shown and by_frame:
                    yield frame
            if not by_frame:
                yield chunk
        if call is not None and call.refusal is not None:
            raise call.refusal

    def _whole_frames(self, chunk: bytes) -> list[bytes]:
        """Add a chunk to the buffer, and take out the frames that it completes."""
        buffer, old_bytes = self._buffer, len(self._buffer)
        buffer += chunk
        frames, start = [], 0
        for end in self._format.framing.frame_ends(buffer, old_bytes) if self._is_framed else ():
            frames.append(bytes(buffer[start:end]))
            start = end
        del buffer[:start]
        return frames

    def _record(self, frame: bytes) -> bool:
        """Add a frame's event to the reply. False for a usage event that the program did not ask for."""
        self.paused_at, self.read_at = None, time.monotonic()
        framing = self._format.framing
        payload = framing.payload(frame)
        if framing.end_mark is not None and payload.startswith(framing.end_mark):
            self.end(exhausted=True)
            return True
        try:
            event = json.loads(payload) if payload else None
        except (ValueError, RecursionError):
            return True  # the client will say so
        if type(event) is not dict:
            return True
        if (call := self._call) is not None:
            call.first_chunk_at = call.first_chunk_at or time.time_ns()
            try:
                if self._accumulator.add(event):
                    self.end(exhausted=True)
            except Exception as error:
                report("reading a stream", error)
        return self._hidden_usage is None or not self._hidden_usage.is_usage_event(event)

    def end(self, error: BaseException | None = None, *, exhausted: bool = False) -> None:
        """End the call, once, with what has been read. `exhausted` says that there is no more."""
        call, self._call = self._call, None
        if call is None:
            return
        reply = None
        with contained("reading a reply"):
            body = self._accumulator.body()
            if exhausted and call.first_chunk_at is None:
                body = json_body(self._buffer)
            reply = self._format.read_reply(body)
        call.finish(reply, error, partial=not (exhausted or self._accumulator.complete))
