"""The openai, anthropic and groq clients, which one generator wrote. Each sends its calls through `request`.

Their HTTP library would show the same calls. But here a guard's refusal is not taken for a network error and
tried again, the body need not be decoded, and a replay needs no credentials.
"""

import copy
import functools
import json
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt

from turnspan._base.faults import contained, warn_once
from turnspan._integrations.clients import httpx_responses, other_tracers
from turnspan._model.records import RecordedReply, Server, frozen
from turnspan._read.formats import format_named
from turnspan._read.formats.servers import server_at
from turnspan._read.formats.wire import Body, json_body, mapping
from turnspan._record import pricing
from turnspan._runs.runtime import Runtime
from turnspan._wrap.requests import exchanges
from turnspan._wrap.requests.exchanges import Exchange, TracedRequest
from turnspan._wrap.requests.http_calls import ReplayedResponse

_LIBRARIES = ("openai", "anthropic", "groq")
_PROVIDER_BY_CLASS = {
    "AzureOpenAI": "azure.ai.openai",
    "Bedrock": "aws.bedrock",
    "Vertex": "gcp.vertex_ai",
    "Groq": "groq",
}
_LEFT_OUT = ("Omit", "NotGiven")  # the classes of the values that stand for no field
PATCH_POINTS = tuple(
    f"{library}._base_client:{kind}APIClient.request" for library in _LIBRARIES for kind in ("Sync", "Async")
)


def install(runtime: Runtime) -> None:
    """Patch each client when the program imports it. Neither is imported here."""
    for library in _LIBRARIES:
        for module in _WRAPPERS:
            wrapt.register_post_import_hook(
                functools.partial(_patch, runtime, library), f"{library}.{module}"
            )


def _patch(runtime: Runtime, library: str, module: ModuleType) -> None:
    if runtime.stopped:
        return
    pricing.import_what_clients_share()
    for class_name, method, wrap in _WRAPPERS[module.__name__.rpartition(".")[2]]:
        owner = getattr(module, class_name, None)
        if (original := getattr(owner, method, None)) is None:
            missing = f"{module.__name__}.{class_name}.{method}"
            warn_once(missing, f"this version of {library} has no {missing}, so some calls are not traced.")
        else:
            runtime.patches.replace(owner, method, wrap(runtime, library, original))
            for subclass in getattr(owner, "__subclasses__", list)():
                # A tracer that came first holds the unpatched method, and would pass us by.
                if other_tracers.tracer_in(theirs := vars(subclass).get(method)) is not None:
                    runtime.patches.replace(subclass, method, wrap(runtime, library, _bound_late(theirs)))


def _bound_late(method: Any) -> Any:
    """A plain function that calls `method`, which may be any descriptor, on its first argument."""

    @functools.wraps(method)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return method.__get__(self, type(self))(*args, **kwargs)

    return call


def _wrap_request(runtime: Runtime, library: str, original: Any) -> Any:
    @functools.wraps(original)
    def request(self: Any, cast_to: Any, options: Any, *args: Any, **kwargs: Any) -> Any:
        sending = _ClientRequest(runtime, library, self, options)
        if (exchange := sending.exchange()) is not None:
            sending.trace(exchanges.begin(runtime, exchange), exchange.body)
        try:
            if (recorded := sending.recorded_reply()) is None:
                result = sending.send(lambda: original(self, cast_to, options, *args, **kwargs))
            else:
                response, parsing = sending.replayed_response(recorded, cast_to, **kwargs)
                if _is_read_first(self, response, parsing):
                    response.read()
                result = self._process_response(response=response, **parsing)
        except BaseException as error:
            sending.failed(error)
            raise
        return sending.returned(result, is_stream=bool(kwargs.get("stream")), is_async=False)

    return request


def _wrap_async_request(runtime: Runtime, library: str, original: Any) -> Any:
    @functools.wraps(original)
    async def request(self: Any, cast_to: Any, options: Any, *args: Any, **kwargs: Any) -> Any:
        sending = _ClientRequest(runtime, library, self, options)
        if (exchange := sending.exchange()) is not None:
            sending.trace(await exchanges.begin_async(runtime, exchange), exchange.body)
        try:
            if (recorded := sending.recorded_reply()) is None:
                result = await sending.send(
                    lambda: original(self, cast_to, options, *args, **kwargs), is_async=True
                )
            else:
                if recorded.value is None:
                    await recorded.wait_if_cancelled()
                response, parsing = sending.replayed_response(recorded, cast_to, **kwargs)
                if _is_read_first(self, response, parsing):
                    await response.aread()
                result = await self._process_response(response=response, **parsing)
        except BaseException as error:
            sending.failed(error)
            raise
        return sending.returned(result, is_stream=bool(kwargs.get("stream")), is_async=True)

    return request


def _wrap_iteration(runtime: Runtime, library: str, original: Any) -> Any:
    """Wrap a stream's `__iter__` to detect `break`: mark the stream paused when its iterator is collected."""

    @functools.wraps(original)
    def iterate(self: Any) -> Any:
        iterator = original(self)
        with contained("watching a stream"):
            if (reader := httpx_responses.reader_of(self.response)) is not None:
                reader.pause_when_dropped(iterator)
        return iterator

    return iterate


_WRAPPERS = {
    "_base_client": (
        ("SyncAPIClient", "request", _wrap_request),
        ("AsyncAPIClient", "request", _wrap_async_request),
    ),
    "_streaming": (("Stream", "__iter__", _wrap_iteration), ("AsyncStream", "__aiter__", _wrap_iteration)),
}


class _ClientRequest:
    """One call of a client's `request`, traced if it is a model call. Both kinds of client use it."""

    __slots__ = ("_before_parsing", "_client", "_library", "_options", "_runtime", "_traced")

    def __init__(self, runtime: Runtime, library: str, client: Any, options: Any) -> None:
        self._runtime, self._library, self._client, self._options = runtime, library, client, options
        self._before_parsing: list[Any] = []  # the reply as it was before the program's own parser saw it
        self._traced: TracedRequest | None = None

    def trace(self, traced: TracedRequest | None, body: Body) -> None:
        """Take the model call that was begun for the request, if one was."""
        self._traced = traced
        if traced is not None:
            with contained("preparing a request"):
                self._prepare(traced, body)

    def exchange(self) -> Exchange | None:
        """The request in neutral terms, if it has a JSON body."""
        options = self._options
        with contained("reading a request", exchanges.refuse_if_guarded):
            if not self._runtime.stopped and type(body := options.json_data) is dict:
                given = {**body, **options.extra_json} if options.extra_json else body
                body = {key: value for key, value in given.items() if type(value).__name__ not in _LEFT_OUT}
                server = _server_of(self._client)
                return Exchange(options.method, str(options.url), body, server, self._library)
        return None

    def _prepare(self, traced: TracedRequest, body: Body) -> None:
        options = self._options
        if body.get("stream") is True:
            traced.ask_for_usage()
        elif callable(parse := getattr(options, "post_parser", None)):
            options.post_parser = functools.partial(_keep_then_parse, self._before_parsing, parse)

    def send(self, send: Callable[[], Any], *, is_async: bool = False) -> Any:
        """Call the client's own `request`, with any fields that the traced one adds."""
        if (traced := self._traced) is None or not traced.hides_usage:
            return send()
        options, own = self._options, self._options.extra_json

        def send_with(added: Body) -> Any:
            options.extra_json = {**(own or {}), **added} or own
            return send()

        # These clients raise at a rejection, so there is never a response to discard.
        return (traced.send_async if is_async else traced.send)(send_with, lambda response: response.close())

    def failed(self, error: BaseException) -> None:
        if self._traced is not None:
            self._traced.fail(error, self._unparsed_body if self._before_parsing else None)

    def returned(self, result: Any, *, is_stream: bool, is_async: bool) -> Any:
        """End the call, or follow a response that is still to be read. Gives what the program gets."""
        if (traced := self._traced) is None:
            return result
        with contained("reading a reply", traced.on_fault):
            response = getattr(result, "__dict__", {}).get("http_response")
            if is_stream or (response is not None and not hasattr(response, "_content")):
                return _follow(traced, result, response, is_stream=is_stream, is_async=is_async)
        traced.finish(functools.partial(self._whole_body, result))
        return result

    def _whole_body(self, result: Any) -> Body:
        if (response := getattr(result, "__dict__", {}).get("http_response")) is not None:
            return json_body(response.content)
        return self._unparsed_body() if self._before_parsing else mapping(frozen(result))

    def _unparsed_body(self) -> Body:
        return mapping(frozen(self._before_parsing[-1]))

    def recorded_reply(self) -> RecordedReply | None:
        """In a replay, the reply to give. Any request that is not a model call then ends the replay."""
        if self._traced is not None:
            return self._traced.recorded_reply()
        if (replayer := self._runtime.replayer) is not None:
            what = f"{self._options.method.upper()} {str(self._options.url).partition('?')[0]}"
            replayer.refuse(f"the program sends {what}, and only chat requests are recorded")
        return None

    def replayed_response(
        self, recorded: RecordedReply, cast_to: Any, *, stream: bool = False, stream_cls: Any = None
    ) -> tuple[Any, dict[str, Any]]:
        """An HTTP response, and the arguments with which the client parses it into its own types.

        The client's own `request` is never entered, so nothing is authenticated, retried or sent.
        """
        client, options, traced = self._client, self._options, self._traced
        assert traced is not None
        cast_to = client._maybe_override_cast_to(cast_to, options)
        headers = {name: value for name, value in (options.headers or {}).items() if type(value) is str}
        request = client._client.build_request("POST", client._prepare_url(options.url), headers=headers)
        http = sys.modules[type(request).__module__.partition(".")[0]]  # httpx or httpx2
        if recorded.value is None:
            raise self._replayed_error(recorded, http, request)
        if stream:
            is_in_aws_frames = type(client._make_sse_decoder()).__name__ == "AWSEventStreamDecoder"
            written_as = format_named("bedrock_messages") if is_in_aws_frames else None
            content_type, chunks = traced.recorded_stream(recorded, written_as)
        else:
            content_type, chunks = "application/json", iter([json.dumps(recorded.value).encode()])
        # A whole reply with a failure is one that `parse` rejected, as it will again.
        fails = stream or not any(map(recorded.value.get, ("choices", "output", "content")))
        replayed = ReplayedResponse(200, {"content-type": content_type}, chunks, recorded)
        response = httpx_responses.replayed(http, request, replayed, may_fail=fails)
        return response, {"cast_to": cast_to, "options": options, "stream": stream, "stream_cls": stream_cls}

    def _replayed_error(self, recorded: RecordedReply, http: ModuleType, request: Any) -> Any:
        """The exception that the client raised for a request that got no reply."""
        failure = recorded.failure or {}
        if type(status := failure.get("status")) is not int:
            error = recorded.exception()
            if failure["module"].partition(".")[0] in _LIBRARIES:
                vars(error)["request"] = request
            return error
        body = failure.get("body")
        if self._library == "openai" and type(body) is dict:
            body = {"error": body}  # that client keeps only what is under this key
        content = {"text": body} if type(body) is str else {"json": body}
        response = http.Response(status, request=request, **content)
        return self._client._make_status_error(failure["message"], body=body, response=response)


def _keep_then_parse(kept: list[Any], parse: Callable[[Any], Any], reply: Any) -> Any:
    """Keep the reply before `parse` sees it: one that it rejects was still billed."""
    kept.append(reply)
    return parse(reply)


def _is_read_first(client: Any, response: Any, parsing: dict[str, Any]) -> bool:
    return not (parsing["stream"] or client._should_stream_response_body(request=response.request))


def _follow(traced: TracedRequest, result: Any, raw_response: Any, *, is_stream: bool, is_async: bool) -> Any:
    """Read the response as the program does. Gives the object to hand to the program."""
    response = result.response if raw_response is None else raw_response
    reader = traced.stream(httpx_responses.head_of(response), is_framed=is_stream)
    httpx_responses.attach(reader, response, is_async=is_async, by_frame=raw_response is None)
    if raw_response is not None:
        # What `parse` makes of it may outlive it, so only the response's own end counts.
        reader.end_when_dropped(response)
        return result
    if "_iterator" in vars(result):
        # Older clients' streams are in a cycle with their iterator. A copy is freed when dropped.
        result = copy.copy(result)
    reader.end_when_dropped(result)
    return result


_latest_server: list[tuple[object, type | None, Server]] = [(None, None, Server())]


def _server_of(client: Any) -> Server:
    """The client's server. The last is kept, since printing a URL is slow and most programs have one."""
    url, kind, server = _latest_server[0]
    if client.base_url is not url or client.__class__ is not kind:
        class_names = " ".join(each.__name__ for each in client.__class__.__mro__)
        provider = next((name for mark, name in _PROVIDER_BY_CLASS.items() if mark in class_names), None)
        server = server_at(str(client.base_url), provider)
        _latest_server[0] = (client.base_url, client.__class__, server)
    return server
