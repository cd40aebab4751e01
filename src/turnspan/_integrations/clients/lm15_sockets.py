"""lm15, which writes HTTP to sockets by itself. DSPy's default engine is a copy of it."""

import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Generator
from types import ModuleType
from typing import Any

from turnspan._base.patching import Patches
from turnspan._runs.carrying import when_imported
from turnspan._runs.runtime import Runtime
from turnspan._wrap.requests import exchanges, http_calls
from turnspan._wrap.requests.exchanges import Exchange
from turnspan._wrap.requests.http_calls import ReplayedResponse
from turnspan._wrap.requests.response_body import Head

_MODULES = ("lm15.transports", "dspy._vendor.lm15.transports")
PATCH_POINTS = tuple(f"{name}:Stdlib{kind}Transport.stream" for name in _MODULES for kind in ("", "Async"))


def install(runtime: Runtime) -> None:
    for name in _MODULES:
        when_imported(runtime.patches, name, functools.partial(_patch, runtime))


def _patch(runtime: Runtime, patches: Patches, lm15: ModuleType) -> None:
    stream, stream_async = lm15.StdlibTransport.stream, lm15.StdlibAsyncTransport.stream

    @functools.wraps(stream)
    def traced_stream(transport: Any, request: Any) -> Any:
        exchange = _exchange(request)
        if exchange is None or (traced := exchanges.begin(runtime, exchange)) is None:
            return stream(transport, request)
        with traced:
            if (replayed := http_calls.replayed_response(traced)) is None:
                inner = stream(transport, request)
            else:
                inner = lm15.TransportResponse(**_fields(replayed), chunks=replayed.content(), release=bool)
        reader = traced.stream(_head_of(inner))

        def release(_: bool) -> None:
            reader.closed()
            inner.close()

        return lm15.TransportResponse(**_fields(inner), chunks=reader.read(iter(inner)), release=release)

    async def send_model_call(exchange: Exchange, transport: Any, request: Any) -> Any:
        if (traced := await exchanges.begin_async(runtime, exchange)) is None:
            return await stream_async(transport, request)
        with traced:
            if (replayed := await http_calls.replayed_response_async(traced)) is None:
                inner = await stream_async(transport, request)
            else:
                inner = lm15.AsyncTransportResponse(
                    **_fields(replayed), chunks=_content(replayed), release=_release_nothing
                )
        reader = traced.stream(_head_of(inner))

        async def release(_: bool) -> None:
            reader.closed()
            await inner.aclose()

        chunks = reader.read_async(aiter(inner))
        return lm15.AsyncTransportResponse(**_fields(inner), chunks=chunks, release=release)

    @functools.wraps(stream_async)
    def traced_stream_async(transport: Any, request: Any) -> Any:
        if (exchange := _exchange(request)) is None:
            return stream_async(transport, request)
        return _Pending(functools.partial(send_model_call, exchange, transport, request))

    patches.replace(lm15.StdlibTransport, "stream", traced_stream)
    patches.replace(lm15.StdlibAsyncTransport, "stream", traced_stream_async)


def _exchange(request: Any) -> Exchange | None:
    return http_calls.exchange("lm15", request.method, request.url, lambda: (request.url, request.body))


def _head_of(response: Any) -> Head:
    return Head(response.status, {name.lower(): value for name, value in response.headers})


def _fields(response: Any) -> dict[str, Any]:
    """The keywords with which to make a response like this one, or like this recorded one."""
    if isinstance(response, ReplayedResponse):
        headers = list(response.headers.items())
        return {"status": response.status, "reason": "", "headers": headers, "http_version": "HTTP/1.1"}
    return {name: getattr(response, name) for name in ("status", "reason", "headers", "http_version")}


async def _content(replayed: ReplayedResponse) -> AsyncIterator[bytes]:
    for chunk in replayed.content():
        yield chunk


async def _release_nothing(_: bool) -> None:
    """A recorded response has no connection."""


class _Pending:
    """A request that is sent when it is awaited, or entered with `async with`."""

    def __init__(self, send: Callable[[], Awaitable[Any]]) -> None:
        self._send = send

    def __await__(self) -> Generator[Any, None, Any]:
        return self._send().__await__()

    async def __aenter__(self) -> Any:
        self._response = await self._send()
        return self._response

    async def __aexit__(self, *_: object) -> None:
        await self._response.aclose()
