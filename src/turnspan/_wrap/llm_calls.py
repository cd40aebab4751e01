"""One call of a function wrapped with `llm`."""

import functools
import time
from collections.abc import Callable
from typing import Any

from opentelemetry import trace

from turnspan._base.errors import Blocked
from turnspan._base.faults import contained, warn_once
from turnspan._base.steps import Steps
from turnspan._checks.specs import CallHistory
from turnspan._model.records import Reply, Request, Usage, text_message
from turnspan._model.values import Snapshot, model_fields, result_snapshot
from turnspan._read.formats import format_of_events, format_of_reply, openai_chat, wire
from turnspan._read.formats.usage import openai_usage
from turnspan._runs import active, dispatch, scope, silence
from turnspan._runs.model_call import ModelCall
from turnspan._runs.runtime import Runtime
from turnspan._runs.scope import Activation, Scope
from turnspan._wrap import returned_streams
from turnspan._wrap.call_hooks import CallHooks
from turnspan._wrap.llm_arguments import request_of
from turnspan._wrap.requests import exchanges
from turnspan._wrap.requests.stream_reader import TOOL_CALL


def open_function_call(
    runtime: Runtime, model: str | None, arguments: dict[str, Any], history: CallHistory
) -> CallHooks | None:
    """Begin tracing a call of an `llm` function, unless it is made inside another."""
    here = scope.live(start=True)
    silence.suppress_no_calls_warning()
    if here.llm is None:
        try:
            return FunctionCall(runtime, here, request_of(model, arguments), history)
        except Exception as error:
            exchanges.on_unread_request(error)
    return None


def _reply(result: Any) -> Reply:
    """Read what the function returned: a reply in a wire format, a message, or else text."""
    snapshot = result_snapshot(result)
    value = snapshot.value
    if type(result) is tuple:  # such as (text, usage)
        value = next((item for item in value if type(item) in (str, dict)), value)
    fields = wire.mapping(value)
    if (wire_format := format_of_reply(fields)) is not None:
        reply = wire_format.read_reply(fields)
    else:
        said = wire.mapping(fields.get("message")) or fields
        if "tool_calls" in said or (
            "content" in said and ("role" in said or model_fields(result) is not None)
        ):
            message = openai_chat.read_message({**said, "role": "assistant"})
        else:
            message = text_message("assistant", wire.as_text(value))
        reply = Reply([{**message, "finish_reason": "stop"}], usage=openai_usage(fields))
    reply.wire = {"result": snapshot.value, "exact": snapshot.exact}
    return reply


def _piece_text(piece: Any) -> str | None:
    """The text that a piece of a stream carries, or None if its shape is not known."""
    fields = wire.mapping(wire.mapping(piece).get("message")) or wire.mapping(piece)
    key = next((key for key in ("content", "response", "text", "delta") if key in fields), None)
    return wire.string(piece) if key is None else wire.as_text(fields[key])


def _streamed_reply(pieces: list[Any], call: ModelCall) -> tuple[Reply, bool]:
    """Read a reply from pieces of text, or from a format's events. True if they say that it is whole."""
    events = wire.dicts(pieces)
    if (wire_format := format_of_events(events)) is None:
        texts = list(map(_piece_text, pieces))
        # Pieces of an unknown shape are written as JSON, whose punctuation would hide a split secret.
        shown = call.run.writer.safe_pieces(pieces) if None in texts else pieces
        pairs = zip(texts, shown, strict=True)
        return _reply("".join(wire.as_text(piece) if text is None else text for text, piece in pairs)), False
    accumulator = wire_format.accumulator()
    for chunk in events:
        accumulator.add(chunk)
    return _reply(accumulator.body()), accumulator.complete


class FunctionCall(CallHooks):
    """Traces a call of an `llm` function as a chat span, unless it calls a client that is traced.

    Which it does is not known beforehand. So the span is begun when the function returns, unless a guard or a
    replay needs it first, or earlier calls of the function used no client.
    """

    def __init__(self, runtime: Runtime, here: Scope, request: Request, history: CallHistory) -> None:
        self.runtime, self._here, self._request, self._history = runtime, here, request, history
        self._start = time.time_ns()
        self._context = context = here.trace_context()
        self._call: ModelCall | None = None
        self._called_client = False
        self._exact = True  # whether every piece is plain JSON
        self._pieces: list[Any] | None = None
        self._first_piece_at: int | None = None
        self._usage: Usage | None = None
        self._replay = None if active.replayer is None else active.replayer.function(request)
        is_replayed = self._replay is not None
        self._was_refused = self._is_acting = self._has_lost_piece = False
        self._is_guarded = exchanges.is_guarded()
        # If it is known to call a client, that client's request waits for the budgets.
        may_answer = is_replayed or not history.calls_a_client
        self._claim = dispatch.claim_budgets(runtime.runs, here, request) if may_answer else None
        must_wait = self._claim is not None and not self._claim.take(is_async=True, anyway=is_replayed)
        self.intercepts = is_replayed or must_wait
        # A budget must be checked beforehand, unless nothing can have been spent yet.
        run = here.run or dispatch.hinted_run(here)
        has_begun = run is not None and bool(run.state.turn_count or run.parent or run.llm_functions_called)
        guarded = bool(here.principal.guards and run is None) or bool(
            run and run.principal.guards and has_begun
        )
        if run is not None:
            run.llm_functions_called += 1
        is_expected = history.answers_itself or guarded
        if is_replayed or (may_answer and is_expected and not must_wait):
            context = trace.set_span_in_context(self._begin_call().span.span)
        self.activation = Activation(here._replace(llm=self), context)

    def _begin_call(self, start: int | None = None) -> ModelCall:
        claim, self._claim = self._claim, None
        try:
            self._call = dispatch.begin_call(self.runtime.runs, self._here, self._request, start, claim)
        except Blocked:
            self._was_refused = True
            raise
        return self._call

    def hand_over(self, request: Request) -> ModelCall | None:
        """Note that the function calls a client. Gives the call for it to use, if one was started early."""
        self._called_client = self._history.calls_a_client = True
        if self._claim is not None:
            self._claim.release()
        call, self._call = self._call, None
        if call is not None:
            call.adopt(request)
        return call

    def set_usage(self, usage: Usage, model: str | None) -> None:
        self._usage = usage
        if model is not None and not self._called_client:
            self._request.model = model
            if self._call is not None:
                self._call.adopt(self._request)

    def steps(self, body: Callable[[], Any], *, is_async: bool) -> Steps:
        if self._replay is not None and self._call is not None:
            replayed = self._replay(self._call, is_async)
            return (yield body) if replayed is None else (yield from replayed)
        if self._claim is not None:
            yield from self._claim.waits(is_async=is_async)
        self._begin_call()
        return (yield body)

    def take(self, item: Any) -> None:
        self._pieces = self._pieces or []
        self._first_piece_at = self._first_piece_at or time.time_ns()
        if not self._called_client:
            had_lost_piece, self._has_lost_piece = self._has_lost_piece, True
            self._pieces.append((snapshot := Snapshot(item)).value)
            self._exact &= snapshot.exact
            self._has_lost_piece = had_lost_piece

    def holds_back(self) -> bool:
        # A client holds back its own stream.
        if self._is_guarded and not (self._called_client or self._is_acting):
            try:
                if (call := self._own_call()).guards_actions:
                    latest = wire.as_text((self._pieces or [""])[-1]).encode(errors="replace")
                    self._is_acting = (
                        self._has_lost_piece or call.may_act_in_text or bool(TOOL_CALL.search(latest))
                    )
            except Exception as error:
                exchanges.on_unread_request(error)
        return self._is_acting

    def finish(self, result: Any) -> None:
        if self._called_client:
            return
        try:
            call = self._own_call()
        except Exception as error:
            exchanges.on_unread_request(error)
            return
        if not returned_streams.is_iterator(result):
            self._end(call, result, None)
        elif returned_streams.can_follow(result):
            self._exact = False  # a replay could not make such an object
            end = functools.partial(self._end_stream, call)
            returned_streams.Follower(self.runtime, result, call, self, end)
        else:
            kind = type(result).__name__
            warn_once(kind, f"the {kind} that an @llm function returns cannot be read: use `yield from`.")
            call.finish(Reply([], wire={"exact": False}, is_unread=True), partial=True)
        if call.refusal is not None:
            raise call.refusal

    def fail(self, error: BaseException) -> None:
        if not (self._called_client or self._was_refused):
            self._end(self._own_call(), None, error)

    def _own_call(self) -> ModelCall:
        """The function's own call, begun now if need be, for when it has called no client."""
        self._history.answers_itself = True
        if self._call is not None:
            return self._call
        with Activation(self._here, self._context):
            return self._begin_call(self._start)

    def _end_stream(self, call: ModelCall, error: BaseException | None) -> None:
        if not self._called_client:  # a stream that sent its request when first read has handed the call over
            self._end(call, None, error)

    def _end(self, call: ModelCall, result: Any, error: BaseException | None) -> None:
        if call.ended:
            return
        call.stated_usage, call.first_chunk_at = self._usage, self._first_piece_at
        call.deferred = self.deferred
        reply, is_whole = None, False
        with contained("reading a reply", call.on_fault):
            if self._pieces is not None:
                reply, is_whole = _streamed_reply(self._pieces, call)
                reply.wire.update(pieces=self._pieces, exact=self._exact)
                reply.is_unread = self._has_lost_piece
            elif error is None:
                reply = _reply(result)
        left = isinstance(error, GeneratorExit) and reply is not None
        call.finish(reply, None if left else error, partial=left and not is_whole)
