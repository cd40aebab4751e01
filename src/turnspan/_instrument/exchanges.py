"""Tracing a request that a transport has intercepted: finding its format, then beginning and ending its call.

A transport calls `begin` or `begin_async`, sends the request, and then calls `fail`, `finish` or `stream`.
"""

import dataclasses
import functools
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from opentelemetry import context as otel_context
from opentelemetry import trace

from turnspan import _workers
from turnspan._errors import Blocked
from turnspan._faults import contained, report
from turnspan._formats import format_of_request
from turnspan._formats.wire import Body
from turnspan._formats.wire_format import WireFormat
from turnspan._instrument import other_tracers
from turnspan._instrument.stream_reader import StreamReader
from turnspan._loop import dispatch, scope
from turnspan._loop.model_call import ModelCall
from turnspan._model.records import RecordedReply, Reply, Request, Server
from turnspan._runtime import Runtime

# Set while a traced request is being sent, to the name of the transport that traces it.
_SENDING = otel_context.create_key("turnspan.transport")


class Exchange(NamedTuple):
    """An HTTP request that is about to be sent, in terms that belong to no library."""

    method: str
    url: str  # whole, or from the server's base URL on
    body: Body
    server: Server
    transport: str  # the name of the module that intercepted it
    library: str  # the package that sends it, for warnings to name


def begin(runtime: Runtime, exchange: Exchange) -> "TracedRequest | None":
    """Begin a model call. None if the request is no such call, or a transport further out traces it.

    Under a guard it may wait for calls in flight. It raises only `Blocked`, and then nothing must be sent.
    """
    if (pending := _read(runtime, exchange)) is None:
        return None
    for seconds in pending.waits(is_async=False):
        time.sleep(seconds)
    return pending.begin()


async def begin_async(runtime: Runtime, exchange: Exchange) -> "TracedRequest | None":
    """As `begin`, for a request that is sent from an event loop."""
    if (pending := _read(runtime, exchange)) is None:
        return None
    for seconds in pending.waits(is_async=True):
        await _workers.sleep(seconds)
    return pending.begin()


def _read(runtime: Runtime, exchange: Exchange) -> "_PendingRequest | None":
    with contained("reading a request"):
        if runtime.stopped or exchange.method.upper() != "POST":
            return None
        wire_format = format_of_request(exchange.url, exchange.body)
        if wire_format is not None and otel_context.get_value(_SENDING) in (None, exchange.transport):
            return _PendingRequest(runtime, exchange, wire_format)
    return None


class _PendingRequest:
    """A model call that has been read, and has yet to be let through and given to a run."""

    def __init__(self, runtime: Runtime, exchange: Exchange, wire_format: WireFormat) -> None:
        self._runtime, self._exchange, self._format = runtime, exchange, wire_format
        server = exchange.server
        if server.provider is None:
            server = dataclasses.replace(server, provider=wire_format.provider)
        self._request = request = wire_format.read_request(exchange.url, exchange.body, server)
        other_tracers.check_enclosing_span(exchange.library)
        here = scope.live()
        function = None if request.is_billed_only else here.llm
        self._call: ModelCall | None = None if function is None else function.hand_over(request)
        self._claim = None if self._call is not None else dispatch.claim_budgets(runtime.runs, here, request)

    def waits(self, *, is_async: bool) -> Iterator[float]:
        if self._claim is not None:
            with contained("waiting for a budget"):
                yield from self._claim.waits(is_async=is_async)

    def begin(self) -> "TracedRequest | None":
        try:
            begin_call = dispatch.begin_billed_call if self._request.is_billed_only else dispatch.begin_call
            call = self._call or begin_call(
                self._runtime.runs, scope.live(), self._request, claim=self._claim
            )
            if call is None:
                return None
            return TracedRequest(self._runtime, self._exchange, self._format, self._request, call)
        except Blocked:
            raise
        except Exception as error:
            report("reading a request", error)
            return None


class TracedRequest:
    """A model call on its way through a transport. Its span is the current one until the response is in."""

    __slots__ = ("_body", "_call", "_hides_usage", "_request", "_runtime", "_token", "format")

    def __init__(
        self, runtime: Runtime, exchange: Exchange, wire_format: WireFormat, request: Request, call: ModelCall
    ) -> None:
        self.format = wire_format
        self._runtime, self._body, self._request, self._call = runtime, exchange.body, request, call
        self._hides_usage = False
        sending = otel_context.set_value(_SENDING, exchange.transport)
        self._token = otel_context.attach(trace.set_span_in_context(call.span.span, sending))

    def ask_for_usage(self) -> Body:
        """The fields that the transport must add to a streamed request under the `stream_usage` setting."""
        option = self.format.usage_option
        added = option.fields_to_add(self._body) if option and self._runtime.settings.stream_usage else {}
        if added:
            self._body, self._hides_usage = {**self._body, **added}, True
        return added

    def recorded_reply(self) -> RecordedReply | None:
        """In a replay, what the transport must answer with, sending nothing. Otherwise None."""
        replayer = self._runtime.replayer
        return None if replayer is None else replayer.reply(self._call, self._request)

    def recorded_frames(self, recorded: RecordedReply) -> Iterator[bytes]:
        """A recorded reply as a stream. One that failed, or that the program left, stops where it did."""
        return self.format.write_stream(recorded.value, self._body, not recorded.failure)

    def fail(self, error: BaseException, read_body: Callable[[], Body] | None = None) -> None:
        """End the call with the error that sending raised, and with the reply if one had come."""
        # The garbage collector may be what closed a pending coroutine, while a run's lock is held.
        self._runtime.runs.reaper.run_outside_gc(functools.partial(self._end, read_body, error))

    def finish(self, read_body: Callable[[], Body]) -> None:
        """End the call with a whole reply. Raises `Blocked` if a guard refuses that reply."""
        self._end(read_body, None)
        if self._call.refusal is not None:
            raise self._call.refusal

    def stream(self, *, is_framed: bool = True) -> StreamReader:
        """Leave the call open, for a reader that the transport passes the response's bytes through.

        A response that is not framed is one JSON body, which the program has yet to read.
        """
        self._leave_span()
        return StreamReader(
            self._call,
            self.format,
            self._runtime.runs.reaper.run_outside_gc,
            is_framed=is_framed,
            hides_usage=self._hides_usage,
        )

    def _end(self, read_body: Callable[[], Body] | None, error: BaseException | None) -> None:
        self._leave_span()
        reply: Reply | None = None
        if read_body is not None:
            with contained("reading a reply"):
                reply = self.format.read_reply(read_body())
        self._call.finish(reply, error)

    def _leave_span(self) -> None:
        # A pending coroutine that is closed from elsewhere has no context left to restore.
        if trace.get_current_span() is self._call.span.span:
            otel_context.detach(self._token)
