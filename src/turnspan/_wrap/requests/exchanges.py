"""A request to a model from start to end, which `trace_request` shows.

Each client has a subclass of `Exchange` for what is particular to its library. Its patch makes one for each
request, and gives `trace_request` to `run_steps` or `run_steps_async`.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from opentelemetry import context as otel_context
from opentelemetry import trace

from turnspan._base.errors import Blocked
from turnspan._base.faults import contained, report, warn_once
from turnspan._base.steps import Steps
from turnspan._deliver import repeated_tokens
from turnspan._model import names
from turnspan._model.records import UNREAD_CALL, Reply, Request, Server
from turnspan._read.formats import format_of_request, framing_of, unread_calls
from turnspan._read.formats.wire import Body
from turnspan._read.formats.wire_format import WireFormat
from turnspan._runs import active, budgets, dispatch, scope, silence
from turnspan._runs.enforcing.claims import Claim
from turnspan._runs.model_call import ModelCall, unread
from turnspan._runs.runtime import Runtime
from turnspan._wrap.requests import growing_bodies
from turnspan._wrap.requests.response_body import Head, ResponseBody
from turnspan._wrap.requests.stream_reader import StreamReader
from turnspan._wrap.requests.usage_request import UsageRequest

# Set while a traced request is being sent, so that a client further in leaves it alone.
_SENDING = otel_context.create_key("turnspan.request")
_is_own_request = ContextVar("turnspan.is_own_request", default=False)


def trace_request(exchange: "Exchange") -> Steps:
    """Send a request, and trace it if it is a model call. Returns the response that the program gets.

    An error of ours never reaches the program. Under a guard it raises `Blocked`, as a refusal does.
    """
    runs, here = exchange.runtime.runs, scope.EMPTY
    request = call = claim = None

    # Read the request. An `llm` function round it may have begun its call already.
    try:
        if (found := exchange.read_request()) is not None:
            # An embedding alone does not show that a framework's nameless chain is an agent.
            agent = (here := scope.in_force()).declared
            here = scope.resolved(here, start=not found.is_billed_only or bool(agent and agent.name))
            if here.llm is not None and not found.is_billed_only:
                call = here.llm.hand_over(found)
            if here.llm is None or found.api != UNREAD_CALL:  # or else that function's call stands for it
                exchange.warn_if_unread()
                if call is None and not exchange.is_session:
                    claim = dispatch.claim_budgets(runs, here, found)
                request = found
    except Exception as error:
        on_unread_request(error)

    # Wait while the calls in flight could use up a budget. An interrupt is raised here, not in `_waits`.
    if claim is not None:
        for seconds in _waits(claim, is_async=exchange.is_async):  # noqa: UP028
            yield seconds
        here = scope.live()

    # Find its run, whose guards may refuse it.
    try:
        if request is not None and call is None:
            begin = dispatch.begin_billed_call if request.is_billed_only else dispatch.begin_call
            call = begin(runs, here, request, claim=claim)
        if call is not None:
            exchange.begin(call)
    except Exception as error:
        on_unread_request(error)

    # Send it, asking for a stream's token counts if need be. A replay answers in the model's place.
    try:
        if active.replayer is not None and (replayed := active.replayer.request(exchange)) is not None:
            response = yield from replayed
        elif exchange.usage is not None:
            response = yield from exchange.usage.send(exchange.send, exchange.discard)
        else:
            response = yield functools.partial(exchange.send, {})
    except BaseException as error:
        if exchange.is_traced:
            # The garbage collector may be what closed a pending coroutine, while a run's lock is held.
            runs.reaper.run_outside_gc(functools.partial(exchange.fail, error))
        raise
    if call is None or not exchange.is_traced:
        return response
    exchange.leave_span()

    # Follow a response that the program has yet to read. Its `StreamReader` takes the last two steps.
    if (followed := (yield functools.partial(exchange.follow, response))) is not None:
        return followed

    # Read the reply.
    reply = None
    with contained("reading a reply", call.on_fault):
        reply = exchange.read_reply(response)

    # End the call, which asks the guards about the reply's actions and answer.
    call.finish(reply)
    if call.refusal is not None:
        raise call.refusal
    return response


class Exchange:
    """One request and its response. A subclass overrides what it needs of `read` to `reply_before_error`.

    For an async client, `send`, `discard` and `follow` may return an awaitable.
    """

    can_add_fields = True  # whether `send` can add to the body
    is_from_model_client = False  # then a request is taken to be billed, whatever its host
    is_session = False  # it opens a connection, over which the model calls go unseen
    is_traced = is_being_sent = False
    unread_endpoint: str | None = None  # of a billed call that no wire format reads
    usage: UsageRequest | None = None
    inner_headers: Any = None  # of the response that an HTTP client further in got for this request
    # Set by `read_request`:
    _settled: growing_bodies.Settled | None = None
    body: Body
    format: WireFormat
    request: Request
    # Set by `begin`:
    call: ModelCall

    def __init__(self, runtime: Runtime, *, is_async: bool) -> None:
        self.runtime, self.is_async = runtime, is_async

    def read(self) -> tuple[str, Body, Server] | None:
        """The URL, body and server of a POST, or else None. The URL may start after the base URL."""
        raise NotImplementedError

    def prepare(self) -> None:
        """Get ready to send a request that has turned out to be a model call."""

    def send(self, added: Body) -> Any:
        """Call the library's own method, with these fields added to the body."""
        raise NotImplementedError

    def discard(self, response: Any) -> object:
        """Close a response that rejects the added fields."""
        return response.close()

    def follow(self, response: Any) -> Any:
        """Pass an unread response's bytes through `stream`, and give what the program gets. Else None."""

    def read_reply(self, response: Any) -> Reply:
        """The reply in a response that the library has read to its end."""
        raise NotImplementedError

    def reply_before_error(self) -> Reply | None:
        """A reply that came, and so was billed, before the library raised."""

    def read_request(self) -> Request | None:
        """The request in its wire format's terms, or None if it is no model call of the program's."""
        if self.runtime.stopped or _is_own_request.get() or (sent := self.read()) is None:
            return None
        url, body, server = sent
        if isinstance(body, growing_bodies.GrowingBody):
            self._settled, body = body.settled, dict(body)
        if (wire_format := format_of_request(url, body)) is None:
            is_providers = self.is_from_model_client or unread_calls.is_model_endpoint(url)
            if not is_providers or (wire_format := unread_calls.format_of_unread(url, body)) is None:
                return None
            self.unread_endpoint = unread_calls.endpoint_of(url)
        if server.provider is None:
            server = Server(wire_format.provider, server.address, server.port, server.url)
        self.body, self.format, self.request = body, wire_format, wire_format.read_request(url, body, server)
        return self.request

    def warn_if_unread(self) -> None:
        if (endpoint := self.unread_endpoint) is not None:
            warn_once(
                f"unread {endpoint}",
                f"calls to {self.runtime.runs.sanitizer.name(endpoint)} are not read, so they make no turns. "
                "Each counts in its run as a call without usage, unless its reply has token counts.",
            )

    def begin(self, call: ModelCall) -> None:
        """Trace the request as `call`, whose span is the current one until the response is in."""
        self.call, span = call, call.span.span
        if self.unread_endpoint or not self.request.is_billed_only:
            silence.suppress_no_calls_warning()
        if self.is_session:
            why = f"the calls in a session at {self.unread_endpoint} are not seen"
            budgets.note_unenforced(call.run.principal.guards, budgets.RULES, why)
        sending = repeated_tokens.count_only_on(span, otel_context.set_value(_SENDING, self))
        self._token = otel_context.attach(trace.set_span_in_context(span, sending))
        self.is_traced = self.is_being_sent = True
        self.is_streamed = self.request.sampling.get(names.STREAM) is True
        with contained("preparing a request"):
            if self._settled is not None:
                growing_bodies.keep(self._settled, call.run.state.history)
            self.prepare()
            if self.is_streamed and self.can_add_fields and (option := self.format.usage_option) is not None:
                self.usage = UsageRequest.of(
                    self.runtime, option, self.request, self.body, has_budget=call.has_budget
                )

    def leave_span(self) -> None:
        self.is_being_sent = False  # a thread or task that was started meanwhile keeps a copy of the context
        # A pending coroutine that is closed from elsewhere has no context left to restore.
        if trace.get_current_span() is self.call.span.span:
            otel_context.detach(self._token)

    def fail(self, error: BaseException) -> None:
        """End the call with the error that sending raised."""
        self.leave_span()
        reply = None
        with contained("reading a reply", self.call.on_fault):
            reply = self.reply_before_error()
        self.call.finish(reply, error)

    @property
    def added_fields(self) -> Body:
        """What is added to the body to ask for token counts. The program must not see their event."""
        return {} if self.usage is None else self.usage.fields

    def reply_in(self, head: Head, content: bytes | None, *, is_raw: bool = False) -> Reply:
        """The reply in a whole response's bytes. `is_raw` says that they may still be compressed."""
        body = ResponseBody(self.format, head, None)
        body.take(content or b"", is_raw=is_raw)
        return body.reply()[0]

    def stream(self, head: Head, *, is_framed: bool = False) -> StreamReader:
        """A reader to pass the response's bytes through, which ends the call.

        The content type says how they are framed. With `is_framed`, the wire format says so if that does not.
        """
        hides_usage = bool(self.added_fields)
        framing = framing_of(head.headers.get("content-type") or "")
        framing = framing or (self.format.framing if is_framed or hides_usage else None)
        body = ResponseBody(self.format, head, framing, hides_usage=hides_usage)
        return StreamReader(self.call, body, self.runtime.runs.reaper.run_outside_gc)


def being_sent() -> Exchange | None:
    """The traced request that a client further out is sending."""
    outer = otel_context.get_value(_SENDING)
    return outer if isinstance(outer, Exchange) and outer.is_being_sent else None


@contextmanager
def own_requests() -> Iterator[None]:
    """Mark the model calls inside as turnspan's own, which are neither traced nor guarded."""
    token = _is_own_request.set(True)
    try:
        yield
    finally:
        _is_own_request.reset(token)


def is_guarded() -> bool:
    """Whether any guard, or a live replay, has a say in a model call that is made here."""
    here, runtime = scope.live(), active.runtime
    if runtime is None or _is_own_request.get():
        return False
    if active.replayer is not None and active.replayer.live:
        return True
    run = here.run or dispatch.hinted_run(here)
    around = runtime.settings.guards or (run is not None and run.principal.guards)
    return bool(here.principal.guards or (around and not here.principal.is_checking))


def on_unread_request(error: Exception) -> None:
    """Report an error in reading a request. Under a guard, raise `Blocked` so that it is not sent."""
    if isinstance(error, Blocked):
        raise error
    report("reading a request", error)
    if is_guarded():
        raise unread("the request to the model") from error


def _waits(claim: Claim, *, is_async: bool) -> Iterator[float]:
    try:
        yield from claim.waits(is_async=is_async)
    except Exception as error:
        on_unread_request(error)
