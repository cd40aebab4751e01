"""Tracing a request that a transport has intercepted: finding its format, then beginning and ending its call.

A transport calls `begin` or `begin_async`, and sends the request inside `with traced:`. Then it calls
`finish`, `finish_with_content` or `stream`. In a replay it answers with `replayed_response` and sends
nothing. If two transports see one request, the outer one traces it. A transport that can add to a body calls
`ask_for_usage`, and then sends through `send` or `send_async`.
"""

import dataclasses
import functools
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from opentelemetry import context as otel_context
from opentelemetry import trace

from turnspan._base import workers
from turnspan._base.errors import Blocked
from turnspan._base.faults import contained, report
from turnspan._deliver import repeated_tokens
from turnspan._model import names
from turnspan._model.records import RecordedReply, Reply, Request, Server
from turnspan._read.formats import format_of_request, framing_of
from turnspan._read.formats.wire import Body
from turnspan._read.formats.wire_format import WireFormat
from turnspan._runs import active, dispatch, scope, silence
from turnspan._runs.model_call import ModelCall, unread
from turnspan._runs.runtime import Runtime
from turnspan._wrap.requests.response_body import Head, ResponseBody
from turnspan._wrap.requests.stream_reader import StreamReader
from turnspan._wrap.requests.usage_request import Response, UsageRequest

# Set while a traced request is being sent, so that a transport further in leaves it alone.
_SENDING = otel_context.create_key("turnspan.request")
_is_own_request = ContextVar("turnspan.is_own_request", default=False)


class Exchange(NamedTuple):
    """An HTTP request that is about to be sent, in terms that belong to no library."""

    method: str
    url: str  # whole, or from the server's base URL on
    body: Body
    server: Server
    library: str  # the package that sends it, for warnings to name


def being_sent() -> Exchange | None:
    """The traced request that a transport further out is sending."""
    traced = otel_context.get_value(_SENDING)
    return traced.exchange if isinstance(traced, TracedRequest) else None


@contextmanager
def own_requests() -> Iterator[None]:
    """Mark the model calls inside as turnspan's own, which are neither traced nor guarded."""
    token = _is_own_request.set(True)
    try:
        yield
    finally:
        _is_own_request.reset(token)


def is_guarded() -> bool:
    """Whether any guard has a say in a model call that is made here."""
    here, runtime = scope.live(), active.runtime
    if runtime is None or _is_own_request.get():
        return False
    run = here.run or dispatch.hinted_run(here)
    around = runtime.settings.guards or (run is not None and run.principal.guards)
    return bool(here.principal.guards or (around and not here.principal.is_checking))


def refuse_if_guarded(error: Exception) -> None:
    """A request could not be read. Under a guard, raise `Blocked` so that it is not sent."""
    if is_guarded():
        raise unread("the request to the model") from error


def begin(runtime: Runtime, exchange: Exchange) -> "TracedRequest | None":
    """Begin a model call. None if the request is no such call.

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
        await workers.sleep(seconds)
    return pending.begin()


def _read(runtime: Runtime, exchange: Exchange) -> "_PendingRequest | None":
    with contained("reading a request", refuse_if_guarded):
        if runtime.stopped or exchange.method.upper() != "POST" or _is_own_request.get():
            return None
        if (wire_format := format_of_request(exchange.url, exchange.body)) is not None:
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
        here = scope.live()
        function = None if request.is_billed_only else here.llm
        self._call: ModelCall | None = None if function is None else function.hand_over(request)
        self._claim = None if self._call is not None else dispatch.claim_budgets(runtime.runs, here, request)

    def waits(self, *, is_async: bool) -> Iterator[float]:
        if self._claim is not None:
            with contained("waiting for a budget", refuse_if_guarded):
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
            refuse_if_guarded(error)
            return None


class TracedRequest:
    """A model call on its way through a transport. Its span is the current one until the response is in."""

    __slots__ = ("_body", "_call", "_request", "_runtime", "_token", "_usage", "exchange", "format")

    def __init__(
        self, runtime: Runtime, exchange: Exchange, wire_format: WireFormat, request: Request, call: ModelCall
    ) -> None:
        self.format = wire_format
        self.exchange: Exchange | None = exchange  # until it has been sent
        self._runtime, self._body, self._request, self._call = runtime, exchange.body, request, call
        self._usage: UsageRequest | None = None
        silence.explain()
        sending = repeated_tokens.count_only_on(call.span.span, otel_context.set_value(_SENDING, self))
        self._token = otel_context.attach(trace.set_span_in_context(call.span.span, sending))

    def __enter__(self) -> None:
        """Begin to send it. An error that leaves the block ends the call."""

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self.fail(error)

    @property
    def is_streamed(self) -> bool:
        """Whether the request asks for a stream."""
        return self._request.sampling.get(names.STREAM) is True

    @property
    def hides_usage(self) -> bool:
        """Whether the stream will hold an event that the program did not ask for."""
        return self._usage is not None and bool(self._usage.fields)

    def ask_for_usage(self) -> None:
        """Have `send` ask for the stream's token counts, where they are wanted and would not come."""
        if self.is_streamed and (option := self.format.usage_option) is not None:
            with contained("preparing a request"):
                self._usage = UsageRequest.of(
                    self._runtime, option, self._request, self._body, has_budget=self._call.has_budget
                )

    def send(self, send: Callable[[Body], Response], discard: Callable[[Response], object]) -> Response:
        """Call `send` with the fields to add to the body. `discard` closes a response that rejects them."""
        return send({}) if self._usage is None else self._usage.send(send, discard)

    def send_async(
        self, send: Callable[[Body], Awaitable[Response]], discard: Callable[[Response], Awaitable[object]]
    ) -> Awaitable[Response]:
        """As `send`, on an event loop."""
        return send({}) if self._usage is None else self._usage.send_async(send, discard)

    def recorded_reply(self) -> RecordedReply | None:
        """In a replay, what the transport must answer with, sending nothing. Otherwise None."""
        replayer = self._runtime.replayer
        return None if replayer is None else replayer.reply(self._call, self._request)

    def recorded_stream(
        self, recorded: RecordedReply, wire_format: WireFormat | None = None
    ) -> tuple[str, Iterator[bytes]]:
        """A recorded reply as a stream, with its content type. One that was cut short stops where it did."""
        written_as = wire_format or self.format
        body = self._body if self._usage is None else {**self._body, **self._usage.fields}
        frames = written_as.write_stream(recorded.value, body, not recorded.failure)
        return written_as.framing.content_type, frames

    def on_fault(self, error: Exception) -> None:
        """The transport could not follow the response. Under a guard, `finish` then raises."""
        self._call.on_fault(error)

    def fail(self, error: BaseException, read_body: Callable[[], Body] | None = None) -> None:
        """End the call with the error that sending raised, and with the reply if one had come."""
        read = None if read_body is None else lambda: self.format.read_reply(read_body())
        # The garbage collector may be what closed a pending coroutine, while a run's lock is held.
        self._runtime.runs.reaper.run_outside_gc(functools.partial(self._end, read, error))

    def finish(self, read_body: Callable[[], Body]) -> None:
        """End the call with a whole reply, already decoded. Raises `Blocked` if a guard refuses it."""
        self._finish(lambda: self.format.read_reply(read_body()))

    def finish_with_content(self, head: Head, content: Callable[[], bytes], *, is_raw: bool = False) -> None:
        """As `finish`, for a response whose bytes the library has read to their end."""

        def read() -> Reply:
            body = ResponseBody(self.format, head, None)
            body.take(content() or b"", is_raw=is_raw)
            return body.reply()[0]

        self._finish(read)

    def stream(self, head: Head, *, is_framed: bool = False) -> StreamReader:
        """Leave the call open, for a reader that the transport passes the response's bytes through.

        The content type says how they are framed. `is_framed` says that they are, whatever that is.
        """
        self._leave_span()
        framing = framing_of(head.headers.get("content-type") or "")
        framing = framing or (self.format.framing if is_framed or self.hides_usage else None)
        body = ResponseBody(self.format, head, framing, hides_usage=self.hides_usage)
        return StreamReader(self._call, body, self._runtime.runs.reaper.run_outside_gc)

    def _finish(self, read: Callable[[], Reply]) -> None:
        self._end(read, None)
        if self._call.refusal is not None:
            raise self._call.refusal

    def _end(self, read: Callable[[], Reply] | None, error: BaseException | None) -> None:
        self._leave_span()
        reply: Reply | None = None
        if read is not None:
            with contained("reading a reply", self._call.on_fault):
                reply = read()
        self._call.finish(reply, error)

    def _leave_span(self) -> None:
        self.exchange = None  # a thread or task that was started meanwhile keeps a copy of the context
        # A pending coroutine that is closed from elsewhere has no context left to restore.
        if trace.get_current_span() is self._call.span.span:
            otel_context.detach(self._token)
