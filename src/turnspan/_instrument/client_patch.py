"""The patch on `request`, through which every call of the openai and anthropic clients passes."""

import copy
import functools
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

import wrapt
from opentelemetry import context as otel_context
from opentelemetry import trace

from turnspan._errors import Blocked
from turnspan._faults import contained, report, warn_once
from turnspan._formats import anthropic_messages, openai_chat, openai_responses
from turnspan._formats.servers import server_of
from turnspan._formats.wire import Api, mapping
from turnspan._instrument import other_tracers
from turnspan._instrument.stream_reader import TAP, StreamReader, json_body
from turnspan._loop import dispatch, scope
from turnspan._loop.model_call import Call
from turnspan._model.records import Request, frozen

if TYPE_CHECKING:
    from turnspan._runtime import Runtime

APIS: dict[str, dict[str, Api]] = {
    "openai": {"completions": openai_chat.API, "responses": openai_responses.API},
    "anthropic": {"messages": anthropic_messages.API},
}
PATCH_POINTS = tuple(
    f"{library}._base_client:{kind}APIClient.request" for library in APIS for kind in ("Sync", "Async")
)


class TracedRequest:
    """One request on its way through a client."""

    __slots__ = ("_before_parsing", "_hides_usage", "_token", "api", "call", "request")

    def __init__(self, call: Call, request: Request, api: Api, options: Any, body: dict[str, Any]) -> None:
        self.call, self.request, self.api = call, request, api
        self._before_parsing: Any = None
        self._hides_usage = False
        self._token = otel_context.attach(trace.set_span_in_context(call.span.span))
        with contained("preparing a request"):
            if body.get("stream") is True:
                self._ask_for_usage(options, body)
            elif callable(parse := getattr(options, "post_parser", None)):
                options.post_parser = functools.partial(self._keep_then, parse)

    def _ask_for_usage(self, options: Any, body: dict[str, Any]) -> None:
        asked = mapping(body.get("stream_options"))
        if (
            self.call.run.settings.stream_usage
            and self.api.usage_is_opt_in
            and not asked.get("include_usage")
        ):
            options.extra_json = {
                **(options.extra_json or {}),
                "stream_options": {**asked, "include_usage": True},
            }
            self._hides_usage = True

    def _keep_then(self, parse: Callable[[Any], Any], reply: Any) -> Any:
        """A reply that `parse` rejects was still billed."""
        self._before_parsing = reply
        return parse(reply)

    def failed(self, error: BaseException) -> None:
        self._detach()
        reply = None
        if self._before_parsing is not None:
            with contained("reading a reply"):
                reply = self.api.read_reply(mapping(frozen(self._before_parsing)))
        self.call.finish(reply, error)

    def returned(self, result: Any, *, is_stream: bool, is_async: bool) -> Any:
        self._detach()
        reply = None
        try:
            response = getattr(result, "__dict__", {}).get("http_response")
            if is_stream or (response is not None and not hasattr(response, "_content")):
                return self._tap(result, response, is_stream, is_async)
            if response is not None:
                body = json_body(response.content)
            else:
                body = mapping(frozen(result if self._before_parsing is None else self._before_parsing))
            reply = self.api.read_reply(body)
        except Exception as error:
            report("reading a reply", error)
        self.call.finish(reply)
        if self.call.refusal is not None:
            raise self.call.refusal
        return result

    def _detach(self) -> None:
        # A pending coroutine that is closed from elsewhere has no context left to restore.
        if trace.get_current_span() is self.call.span.span:
            otel_context.detach(self._token)

    def _tap(self, result: Any, raw_response: Any, is_stream: bool, is_async: bool) -> Any:
        response = result.response if raw_response is None else raw_response
        tap = StreamReader(self.call, self.api, is_events=is_stream, hides_usage=self._hides_usage)
        tap.attach(response, is_async=is_async)
        if raw_response is not None:
            # What `parse` makes of it may outlive it, so only the response's own end counts.
            tap.follow(response, tap.dropped)
            return result
        if "_iterator" in vars(result):
            # Older clients' streams are in a cycle with their iterator. A copy is freed when dropped.
            result = copy.copy(result)
        tap.follow(result, tap.dropped)
        return result


def _begin(runtime: "Runtime", library: str, client: Any, options: Any) -> TracedRequest | None:
    if runtime.stopped:
        return None
    try:
        api = APIS[library].get(str(options.url).partition("?")[0].rstrip("/").rpartition("/")[2])
        body = options.json_data
        if api is None or options.method.lower() != "post" or type(body) is not dict:
            return None
        if options.extra_json:
            body = {**body, **options.extra_json}
        request = api.read_request(body, server_of(library, client))
        other_tracers.check_enclosing_span(library)
        if library not in runtime.called_clients:
            runtime.called_clients.add(library)
            other_tracers.check_patches(library, client)
        here = scope.live()
        call = None if here.llm is None else here.llm.hand_over(request)
        return TracedRequest(call or dispatch.begin_call(runtime, here, request), request, api, options, body)
    except Blocked:
        raise
    except Exception as error:
        report("reading a request", error)
        return None


def _sender(runtime: "Runtime", exchange: TracedRequest | None, original: Any, *, is_async: bool) -> Any:
    if (replayer := runtime.replayer) is None:
        return original
    call, request = (None, None) if exchange is None else (exchange.call, exchange.request)
    return replayer.sender(call, request, is_async=is_async)


def _traced(runtime: "Runtime", library: str, original: Any) -> Any:
    @functools.wraps(original)
    def request(self: Any, cast_to: Any, options: Any, *args: Any, **kwargs: Any) -> Any:
        exchange = _begin(runtime, library, self, options)
        send = _sender(runtime, exchange, original, is_async=False)
        if exchange is None:
            return send(self, cast_to, options, *args, **kwargs)
        try:
            result = send(self, cast_to, options, *args, **kwargs)
        except BaseException as error:
            exchange.failed(error)
            raise
        return exchange.returned(result, is_stream=bool(kwargs.get("stream")), is_async=False)

    return request


def _traced_async(runtime: "Runtime", library: str, original: Any) -> Any:
    @functools.wraps(original)
    async def request(self: Any, cast_to: Any, options: Any, *args: Any, **kwargs: Any) -> Any:
        exchange = _begin(runtime, library, self, options)
        send = _sender(runtime, exchange, original, is_async=True)
        if exchange is None:
            return await send(self, cast_to, options, *args, **kwargs)
        try:
            result = await send(self, cast_to, options, *args, **kwargs)
        except BaseException as error:
            runtime.reaper.run_outside_gc(functools.partial(exchange.failed, error))
            raise
        return exchange.returned(result, is_stream=bool(kwargs.get("stream")), is_async=True)

    return request


def _watched(runtime: "Runtime", library: str, original: Any) -> Any:
    """A `break` shows only in that the loop's iterator is freed while the stream lives on."""

    @functools.wraps(original)
    def iterate(self: Any) -> Any:
        iterator = original(self)
        with contained("watching a stream"):
            if (tap := getattr(self.response, TAP, None)) is not None:
                tap.paused_at = None
                tap.follow(iterator, tap.pause)
        return iterator

    return iterate


_POINTS = {
    "_base_client": (("SyncAPIClient", "request", _traced), ("AsyncAPIClient", "request", _traced_async)),
    "_streaming": (("Stream", "__iter__", _watched), ("AsyncStream", "__aiter__", _watched)),
}


def install(runtime: "Runtime") -> None:
    """A client is patched when the program imports it, and never imported by us."""
    for library in APIS:
        for module in _POINTS:
            wrapt.register_post_import_hook(
                functools.partial(_patch, runtime, library), f"{library}.{module}"
            )


def _patch(runtime: "Runtime", library: str, module: ModuleType) -> None:
    if runtime.stopped:
        return
    for class_name, method, wrap in _POINTS[module.__name__.rpartition(".")[2]]:
        owner = getattr(module, class_name, None)
        if (original := getattr(owner, method, None)) is None:
            missing = f"{module.__name__}.{class_name}.{method}"
            warn_once(missing, f"this version of {library} has no {missing}, so some calls are not traced.")
        else:
            runtime.patches.replace(owner, method, wrap(runtime, library, original))
            runtime.clients.add(library)
            for subclass in getattr(owner, "__subclasses__", list)():
                # A tracer that came first holds the unpatched method, and would pass us by.
                if other_tracers.tracer_in(theirs := vars(subclass).get(method)) is not None:
                    runtime.patches.replace(subclass, method, wrap(runtime, library, _bound_late(theirs)))


def _bound_late(method: Any) -> Any:
    @functools.wraps(method)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return method.__get__(self, type(self))(*args, **kwargs)

    return call
