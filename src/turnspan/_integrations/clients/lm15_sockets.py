"""lm15, which writes HTTP to sockets by itself. DSPy's default engine is a copy of it."""

import functools
from collections.abc import Generator
from types import ModuleType
from typing import Any

from turnspan._base.patching import Patches, when_imported
from turnspan._base.steps import run_steps, run_steps_async
from turnspan._model.records import Server
from turnspan._read.formats.wire import Body
from turnspan._runs.runtime import Runtime
from turnspan._wrap.requests import http_calls
from turnspan._wrap.requests.exchanges import Exchange, trace_request
from turnspan._wrap.requests.response_body import Head

_MODULES = ("lm15.transports", "dspy._vendor.lm15.transports")
PATCH_POINTS = tuple(f"{name}:Stdlib{kind}Transport.stream" for name in _MODULES for kind in ("", "Async"))


def install(runtime: Runtime) -> None:
    for name in _MODULES:
        when_imported(runtime.patches, name, functools.partial(_patch, runtime))


def _patch(runtime: Runtime, patches: Patches, lm15: ModuleType) -> None:
    stream, stream_async = lm15.StdlibTransport.stream, lm15.StdlibAsyncTransport.stream

    @patches.replacing(lm15.StdlibTransport, "stream")
    def traced_stream(transport: Any, request: Any) -> Any:
        if not http_calls.could_be_model_call(request.method, request.url):
            return stream(transport, request)
        send = functools.partial(stream, transport)
        return run_steps(trace_request(Lm15Exchange(runtime, lm15, send, request, is_async=False)))

    @patches.replacing(lm15.StdlibAsyncTransport, "stream")
    def traced_stream_async(transport: Any, request: Any) -> Any:
        if not http_calls.could_be_model_call(request.method, request.url):
            return stream_async(transport, request)
        send = functools.partial(stream_async, transport)
        return _Pending(Lm15Exchange(runtime, lm15, send, request, is_async=True))


class Lm15Exchange(Exchange):
    """One call of a transport's `stream`. Every response comes unread."""

    can_add_fields = False

    def __init__(
        self, runtime: Runtime, lm15: ModuleType, send: Any, request: Any, *, is_async: bool
    ) -> None:
        super().__init__(runtime, is_async=is_async)
        self._send, self._http_request = send, request
        self.response_class = lm15.AsyncTransportResponse if is_async else lm15.TransportResponse

    def read(self) -> tuple[str, Body, Server] | None:
        return http_calls.read(self._http_request.url, self._http_request.body)

    def send(self, added: Body) -> Any:
        return self._send(self._http_request)

    def follow(self, response: Any) -> Any:
        reader = self.stream(Head(response.status, {name.lower(): value for name, value in response.headers}))
        close = response.aclose if self.is_async else response.close

        def release(_: bool) -> Any:
            reader.closed()
            return close()

        chunks = reader.read_async(aiter(response)) if self.is_async else reader.read(iter(response))
        fields = {name: getattr(response, name) for name in ("status", "reason", "headers", "http_version")}
        return self.response_class(**fields, chunks=chunks, release=release)


class _Pending:
    """A request that is sent when it is awaited, or entered with `async with`."""

    def __init__(self, exchange: Lm15Exchange) -> None:
        self._exchange = exchange

    def __await__(self) -> Generator[Any, None, Any]:
        return run_steps_async(trace_request(self._exchange)).__await__()

    async def __aenter__(self) -> Any:
        self._response = await self
        return self._response

    async def __aexit__(self, *_: object) -> None:
        await self._response.aclose()
