"""The openai, anthropic and groq clients, which share generated code. Each sends through `request`.

Their HTTP library would show the same calls. But here a guard's refusal is not taken for a network error and
tried again, the body need not be decoded, and a replay needs no credentials.
"""

import copy
import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt

from turnspan._base.faults import contained, warn_once
from turnspan._base.steps import run_steps, run_steps_async
from turnspan._integrations.clients import httpx_responses, other_tracers
from turnspan._model.records import Reply, Server, frozen
from turnspan._read.formats.billing_headers import add_billing_headers
from turnspan._read.formats.servers import server_at
from turnspan._read.formats.wire import Body, json_body, mapping
from turnspan._record import pricing
from turnspan._runs.runtime import Runtime
from turnspan._wrap.requests.exchanges import Exchange, trace_request

LIBRARIES = ("openai", "anthropic", "groq")
_PROVIDER_BY_CLASS = {
    "AzureOpenAI": "azure.ai.openai",
    "Bedrock": "aws.bedrock",
    "Vertex": "gcp.vertex_ai",
    "Groq": "groq",
}
_LEFT_OUT = ("Omit", "NotGiven")  # the classes of the values that mean "leave this field out"
PATCH_POINTS = tuple(
    f"{library}._base_client:{kind}APIClient.request" for library in LIBRARIES for kind in ("Sync", "Async")
)


def install(runtime: Runtime) -> None:
    """Patch each client when the program imports it. None is imported here."""
    for library in LIBRARIES:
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
            runtime.patches.replace(owner, method, wrap(runtime, original))
            for subclass in getattr(owner, "__subclasses__", list)():
                # Another tracer that wrapped the subclass earlier calls the unpatched method.
                if other_tracers.tracer_in(theirs := vars(subclass).get(method)) is not None:
                    runtime.patches.replace(subclass, method, wrap(runtime, _bound_late(theirs)))


def _bound_late(method: Any) -> Any:
    """A plain function that calls `method`, which may be any descriptor, on its first argument."""

    @functools.wraps(method)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return method.__get__(self, type(self))(*args, **kwargs)

    return call


def _wrap_request(runtime: Runtime, original: Any) -> Any:
    @functools.wraps(original)
    def request(self: Any, cast_to: Any, options: Any, *args: Any, **kwargs: Any) -> Any:
        send = functools.partial(original, self, cast_to, options, *args, **kwargs)
        return run_steps(trace_request(GeneratedExchange(runtime, send, is_async=False)))

    return request


def _wrap_async_request(runtime: Runtime, original: Any) -> Any:
    @functools.wraps(original)
    async def request(self: Any, cast_to: Any, options: Any, *args: Any, **kwargs: Any) -> Any:
        send = functools.partial(original, self, cast_to, options, *args, **kwargs)
        return await run_steps_async(trace_request(GeneratedExchange(runtime, send, is_async=True)))

    return request


def _wrap_iteration(runtime: Runtime, original: Any) -> Any:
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


class GeneratedExchange(Exchange):
    """One call of a client's `request`. `send` is the unpatched method, with that call's arguments."""

    is_from_model_client = True

    def __init__(self, runtime: Runtime, send: functools.partial[Any], *, is_async: bool) -> None:
        super().__init__(runtime, is_async=is_async)
        self._send, self.keywords = send, send.keywords
        self.client, self.cast_to, self.options = send.args[:3]
        self._before_parsing: list[Any] = []  # the reply as it was before the program's own parser saw it

    def read(self) -> tuple[str, Body, Server] | None:
        options = self.options
        if options.method.upper() != "POST":
            return None
        body = options.json_data if type(options.json_data) is dict else {}
        self._own_fields = options.extra_json
        given = {**body, **options.extra_json} if options.extra_json else body
        body = {key: value for key, value in given.items() if type(value).__name__ not in _LEFT_OUT}
        return str(options.url), body, _server_of(self.client)

    def prepare(self) -> None:
        if not self.is_streamed and callable(parse := getattr(self.options, "post_parser", None)):
            self.options.post_parser = functools.partial(_keep_then_parse, self._before_parsing, parse)

    def send(self, added: Body) -> Any:
        if self.usage is not None:
            self.options.extra_json = {**(self._own_fields or {}), **added} or self._own_fields
        return self._send()

    def follow(self, result: Any) -> Any:
        with contained("reading a reply", self.call.on_fault):
            raw, is_stream = _raw_response(result), bool(self.keywords.get("stream"))
            if is_stream or (raw is not None and not hasattr(raw, "_content")):
                response = result.response if raw is None else raw
                reader = self.stream(httpx_responses.head_of(response), is_framed=is_stream)
                httpx_responses.attach(reader, response, is_async=self.is_async, by_frame=raw is None)
                if raw is None and "_iterator" in vars(result):
                    # Older clients' streams are in a cycle with their iterator. A copy is freed when dropped.
                    result = copy.copy(result)
                # What `parse` makes of a raw response may outlive `result`, and still be reading.
                reader.end_when_dropped(result if raw is None else raw)
                return result
        return None

    def read_reply(self, result: Any) -> Reply:
        if (raw := _raw_response(result)) is not None:
            return add_billing_headers(self.format.read_reply(json_body(raw.content)), raw.headers)
        unparsed = self._before_parsing[-1] if self._before_parsing else result
        return add_billing_headers(
            self.format.read_reply(mapping(frozen(unparsed))), self.inner_headers or {}
        )

    def reply_before_error(self) -> Reply | None:
        return self.read_reply(None) if self._before_parsing else None


def _raw_response(result: Any) -> Any:
    """The HTTP response in a result of `with_raw_response` or `with_streaming_response`, or else None."""
    return getattr(result, "__dict__", {}).get("http_response")


def _keep_then_parse(kept: list[Any], parse: Callable[[Any], Any], reply: Any) -> Any:
    """Keep the reply before `parse` sees it: one that it rejects was still billed."""
    kept.append(reply)
    return parse(reply)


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
