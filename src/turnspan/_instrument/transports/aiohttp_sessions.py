"""aiohttp, whose sessions send a POST through `post` or `request`."""

import functools
from collections.abc import Callable
from http.client import responses as reasons
from types import ModuleType
from typing import Any

import wrapt

from turnspan._instrument import exchanges, http_calls
from turnspan._instrument.carrying import outside_any_run, when_imported
from turnspan._instrument.exchanges import Exchange
from turnspan._instrument.http_calls import ReplayedResponse
from turnspan._instrument.response_body import Head
from turnspan._instrument.stream_reader import StreamReader
from turnspan._model.records import RecordedReply
from turnspan._patching import Patches
from turnspan._runtime import Runtime

PATCH_POINTS = ("aiohttp:ClientSession.post", "aiohttp:ClientSession.request")


def install(runtime: Runtime) -> None:
    when_imported(runtime.patches, "aiohttp", functools.partial(_patch, runtime))


def _patch(runtime: Runtime, patches: Patches, aiohttp: ModuleType) -> None:
    post, request = aiohttp.ClientSession.post, aiohttp.ClientSession.request

    def sent(send: Callable[[], Any], session: Any, method: str, url: Any, options: dict[str, Any]) -> Any:
        pending = send()  # nothing happens until it is awaited
        exchange = http_calls.exchange("aiohttp", method, str(url), lambda: _url_and_body(url, options))
        if exchange is None:
            return pending
        # The class that makes a coroutine serve `async with` too has no public name.
        return type(pending)(_send_model_call(runtime, aiohttp, exchange, pending, session, options))

    @functools.wraps(post)
    def traced_post(session: Any, url: Any, **options: Any) -> Any:
        return sent(lambda: post(session, url, **options), session, "POST", url, options)

    @functools.wraps(request)
    def traced_request(session: Any, method: str, url: Any, **options: Any) -> Any:
        return sent(lambda: request(session, method, url, **options), session, method, url, options)

    patches.replace(aiohttp.ClientSession, "post", traced_post)
    patches.replace(aiohttp.ClientSession, "request", traced_request)


def _url_and_body(url: Any, options: dict[str, Any]) -> tuple[str, Any]:
    data = options.get("data")
    return str(url), options.get("json") if data is None or isinstance(data, dict) else data


async def _send_model_call(
    runtime: Runtime, aiohttp: ModuleType, exchange: Exchange, pending: Any, session: Any, options: Any
) -> Any:
    try:
        if (traced := await exchanges.begin_async(runtime, exchange)) is None:
            return await pending
        with traced:
            if (replayed := await http_calls.replayed_response_async(traced)) is None:
                response = await pending
            else:
                response = await _made_up(aiohttp, replayed)
    finally:
        pending.close()
    reader = traced.stream(Head(response.status, response.headers))
    decompresses = options.get("auto_decompress")
    is_raw = not (session.auto_decompress if decompresses is None else decompresses)
    response.content = _Content(response.content, reader, replayed and replayed.recorded, is_raw=is_raw)
    for name in ("close", "release"):
        setattr(response, name, functools.partial(_close_too, reader, getattr(response, name)))
    reader.end_when_dropped(response)
    return response


def _close_too(reader: StreamReader, close: Callable[[], Any]) -> Any:
    reader.closed()
    return close()


def _watched(name: str) -> Any:
    async def read(self: "_Content", *args: Any, **options: Any) -> Any:
        with self._self_reader:
            result = await getattr(self.__wrapped__, name)(*args, **options)
            data = result[0] if type(result) is tuple else result
            if (recorded := self._self_recorded) and (not data or (name == "read" and not args)):
                await recorded.wait_if_cancelled()
                recorded.raise_failure()
        self._saw(data)
        return result

    return read


def _iterating(name: str) -> Any:
    """The stream's own method, which only binds one of the reading methods, applied to the proxy."""
    return lambda self, *args, **options: getattr(type(self.__wrapped__), name)(self, *args, **options)


class _Content(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """A response's `content`, whose class has no room for shadowed methods."""

    def __init__(
        self, content: Any, reader: StreamReader, recorded: RecordedReply | None, *, is_raw: bool
    ) -> None:
        super().__init__(content)
        self._self_reader, self._self_is_raw = reader, is_raw
        self._self_recorded = recorded if recorded is not None and recorded.failure else None

    def _saw(self, data: bytes) -> None:
        is_last = self.__wrapped__.at_eof() and self._self_recorded is None
        self._self_reader.saw(data, is_last=is_last, is_raw=self._self_is_raw)

    read, readany, readchunk = _watched("read"), _watched("readany"), _watched("readchunk")
    readline, readuntil, readexactly = _watched("readline"), _watched("readuntil"), _watched("readexactly")
    __aiter__, iter_any = _iterating("__aiter__"), _iterating("iter_any")
    iter_chunked, iter_chunks = _iterating("iter_chunked"), _iterating("iter_chunks")

    def read_nowait(self, n: int = -1) -> bytes:
        data: bytes = self.__wrapped__.read_nowait(n)
        self._saw(data)
        return data


async def _made_up(aiohttp: ModuleType, replayed: ReplayedResponse) -> Any:
    """A real response, from a server of our own on loopback: aiohttp has no public way to make one."""
    import asyncio

    body = b"".join(replayed.chunks)
    lines = [
        f"HTTP/1.1 {replayed.status} {reasons.get(replayed.status, '')}",
        *(f"{name}: {' '.join(value.split())}" for name, value in replayed.headers.items()),
        f"content-length: {len(body)}\r\n\r\n",
    ]

    async def answer(request: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        await request.readuntil(b"\r\n\r\n")
        writer.write("\r\n".join(lines).encode() + body)
        writer.close()

    with outside_any_run():
        server = await asyncio.start_server(answer, "127.0.0.1", 0)
        async with server, aiohttp.ClientSession(read_bufsize=max(len(body), 2**16)) as session:
            port = server.sockets[0].getsockname()[1]
            response = await session.get(f"http://127.0.0.1:{port}", allow_redirects=False)
            await response.content.wait_eof()
    return response
