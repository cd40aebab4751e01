"""Reading a response as the program reads it, beneath the client's own stream classes."""

import json
import re
import time
import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from turnspan._asyncgen import first_step
from turnspan._faults import contained, report
from turnspan._formats.wire import Api
from turnspan._loop.model_call import Call

TAP = "_turnspan_tap"
_EVENT_END = re.compile(rb"\n\r?\n|\r\r")


class StreamReader:
    def __init__(self, call: Call, api: Api, *, is_events: bool, hides_usage: bool) -> None:
        self._call: Call | None = call
        self._run_outside_gc = call.run.runtime.reaper.run_outside_gc
        self._api = api
        self._is_events = is_events
        self._hides_usage = hides_usage
        self._accumulator = api.accumulator()
        self._buffer = bytearray()
        self.is_waiting = False  # for the server's next bytes
        self.paused_at: float | None = None  # when the program left its loop over the stream
        self.read_at = time.monotonic()
        call.keep_open(self)

    def attach(self, response: Any, *, is_async: bool) -> None:
        """The response's own methods are shadowed on the instance, so its type stays the same."""
        setattr(response, TAP, self)
        if is_async:
            read, close = response.aiter_bytes, response.aclose
            response.aiter_bytes = lambda chunk_size=None: self._read_async(read(chunk_size), chunk_size)

            async def aclose() -> None:
                self._closed()
                await close()

            response.aclose = aclose
        else:
            read, close = response.iter_bytes, response.close
            response.iter_bytes = lambda chunk_size=None: self._read(read(chunk_size), chunk_size)

            def close_too() -> None:
                self._closed()
                close()

            response.close = close_too

    def follow(self, owner: object, then: Callable[[], None]) -> None:
        weakref.finalize(owner, then).atexit = False

    def dropped(self) -> None:
        self._run_outside_gc(self.end)

    def pause(self) -> None:
        self.paused_at = time.monotonic()

    def _closed(self) -> None:
        # A response closes itself on reaching its end, before the last of it has been handed on.
        if not self.is_waiting:
            self._run_outside_gc(self.end)

    def _read(self, source: Iterator[bytes], chunk_size: int | None) -> Iterator[bytes]:
        try:
            while True:
                self.is_waiting = True
                try:
                    chunk = next(source, None)
                finally:
                    self.is_waiting = False
                yield from self._pass_on(chunk, split=chunk_size is None)
                if chunk is None:
                    return
        except GeneratorExit:
            self.pause()
            raise
        except BaseException as error:
            self.end(error)
            raise
        finally:
            getattr(source, "close", tuple)()

    async def _read_async(self, source: Any, chunk_size: int | None) -> AsyncIterator[bytes]:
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
                for piece in self._pass_on(chunk, split=chunk_size is None):
                    yield piece
                if chunk is None:
                    return
                step = source.__anext__()
        except GeneratorExit:
            self.pause()
            raise
        except BaseException as error:
            self.end(error)
            raise
        finally:
            if hasattr(source, "aclose"):
                await source.aclose()

    def _pass_on(self, chunk: bytes | None, *, split: bool) -> Iterator[bytes]:
        """One event at a time, so that what is recorded is what the program has read."""
        call, buffer = self._call, self._buffer
        split = split and self._is_events
        if chunk is None:
            rest = bytes(buffer)
            if self._is_events and self._take(rest) and split and rest:
                yield rest
            self.end(exhausted=True)
        else:
            searched = max(len(buffer) - 2, 0)
            buffer += chunk
            start = 0
            ends = [found.end() for found in _EVENT_END.finditer(buffer, searched)] if self._is_events else []
            events = []
            for end in ends:
                events.append(bytes(buffer[start:end]))
                start = end
            del buffer[:start]
            for event in events:
                is_shown = self._take(event)
                if call is not None and call.refusal is not None:
                    break
                if is_shown and split:
                    yield event
            if not split:
                yield chunk
        if call is not None and call.refusal is not None:
            raise call.refusal

    def _take(self, event: bytes) -> bool:
        """False for the usage chunk that we asked for and the program did not."""
        self.paused_at, self.read_at = None, time.monotonic()
        data = b"\n".join([line[5:] for line in event.splitlines() if line.startswith(b"data:")]).strip()
        if data.startswith(b"[DONE]"):
            self.end(exhausted=True)
            return True
        try:
            parsed = json.loads(data) if data else None
        except (ValueError, RecursionError):
            return True  # the client will say so
        if type(parsed) is not dict:
            return True
        if (call := self._call) is not None:
            call.first_chunk_at = call.first_chunk_at or time.time_ns()
            try:
                if self._accumulator.add(parsed):
                    self.end(exhausted=True)
            except Exception as error:
                report("reading a stream", error)
        return not (self._hides_usage and parsed.get("usage") and not parsed.get("choices"))

    def end(self, error: BaseException | None = None, *, exhausted: bool = False) -> None:
        call, self._call = self._call, None
        if call is None:
            return
        reply = None
        with contained("reading a reply"):
            body = self._accumulator.body()
            if exhausted and call.first_chunk_at is None:
                body = json_body(self._buffer)
            reply = self._api.read_reply(body)
        call.finish(reply, error, partial=not (exhausted or self._accumulator.complete))


def json_body(content: bytes | bytearray) -> dict[str, Any]:
    try:
        body = json.loads(content)
    except (ValueError, RecursionError):
        return {}
    return body if type(body) is dict else {}
