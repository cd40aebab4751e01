"""aiohttp, whose sessions send a POST through `post` or `request`."""

import functools
from collections.abc import Callable
from http.client import responses as reasons
from types import ModuleType
from typing import Any

import wrapt

from turnspan._base.patching import Patches
from turnspan._model.records import RecordedReply
from turnspan._read.formats.wire import Body
from turnspan._runs.carrying import outside_any_run, when_imported
from turnspan._runs.runtime import Runtime
from turnspan._wrap.requests import exchanges, http_calls
from turnspan._wrap.requests.exchanges import Exchange
from turnspan._wrap.requests.http_calls import ReplayedResponse
from turnspan._wrap.requests.response_body import Head
from turnspan._wrap.requests.stream_reader import StreamReader

PATCH_POINTS = ("aiohttp:ClientSession.post", "aiohttp:ClientSession.request")


def install(runtime: Runtime) -> None:
    when_imported(runtime.patches, "aiohttp", functools.partial(_patch, runtime))


def _patch(runtime: Runtime, patches: Patches, aiohttp: ModuleType) -> None:
    post, request = aiohttp.ClientSession.post, aiohttp.ClientSession.request

    def sent(send: Callable[..., Any], session: Any, method: str, url: Any, options: dict[str, Any]) -> Any:
        exchange = http_calls.exchange("aiohttp", method, str(url), lambda: _url_and_body(url, options))
        pending = send(**options)  # nothing happens until it is awaited
        if exchange is None:
            return pending
        pending.close()
        # The class that makes a coroutine serve `async with` too has no public name.
        return type(pending)(_send_model_call(runtime, aiohttp, exchange, send, session, options))

    @functools.wraps(post)
    def traced_post(session: Any, url: Any, **options: Any) -> Any:
        return sent(functools.partial(post, session, url), session, "POST", url, options)

    @functools.wraps(request)
    def traced_request(session: Any, method: str, url: Any, **options: Any) -> Any:
        return sent(functools.partial(request, session, method, url), session, method, url, options)

    patches.replace(aiohttp.ClientSession, "post", traced_post)
    patches.replace(aiohttp.ClientSession, "request", traced_request)


def _url_and_body(url: Any, options: dict[str, Any]) -> tuple[str, Any]:
    data = options.get("data")
    return str(url), options.get("json") if data is None or isinstance(data, dict) else data


def _with_fields(options: dict[str, Any], body: Body, added: Body) -> dict[str, Any]:
    if not added:
        return options
    given = options.get("headers") or {}
    headers = http_calls.less_length(given.items() if hasattr(given, "items") else given)
    if (data := options.get("data")) is None:
        return {**options, "headers": headers, "json": {**body, **added}}
    content = http_calls.with_fields(body, added)
    return {**options, "headers": headers, "data": content.decode() if isinstance(data, str) else content}


async def _discard(response: Any) -> None:
    response.close()


async def _send_model_call(
    runtime: Runtime, aiohttp: ModuleType, exchange: Exchange, send: Any, session: Any, options: Any
) -> Any:
    if (traced := await exchanges.begin_async(runtime, exchange)) is None:
        return await send(**options)
    with traced:
        traced.ask_for_usage()
        if (replayed := await http_calls.replayed_response_async(traced)) is None:
            response = await traced.send_async(
                lambda added: send(**_with_fields(options, exchange.body, added)), _discard
            )
        else:
            response = await _made_up(aiohttp, replayed)
    reader, content = traced.stream(Head(response.status, response.headers)), response.content
    decompresses = options.get("auto_decompress")
    is_raw = not (session.auto_decompress if decompresses is None else decompresses)
    # Once a middleware or a recorder has read the body, `read` and `json` never come to `content`.
    is_read = content.at_eof() or (type(content) is not aiohttp.StreamReader and content.is_eof())
    if is_read and replayed is None:
        with reader:
            body = await response.read()
        reader.saw(body, is_last=True, is_raw=is_raw)
    kind = _FilteredContent if reader.filters else _Content
    response.content = kind(content, reader, replayed and replayed.recorded, is_raw=is_raw)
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


class _FilteredContent(_Content):
    """The same, where some bytes may be held back or left out. The program reads those that are ready."""

    async def _fill(self, has_enough: Callable[[bytearray], object]) -> bytearray:
        reader = self._self_reader
        while not (reader.is_drained or has_enough(reader.ready)):
            await _Content.readany(self)
        return reader.ready

    async def read(self, n: int = -1) -> bytes:
        await self._fill(lambda ready: n == 0 or (n > 0 and ready))
        return self._self_reader.take(n)

    async def readany(self) -> bytes:
        await self._fill(len)
        return self._self_reader.take()

    async def readchunk(self) -> tuple[bytes, bool]:
        return (data := await self.readany()), bool(data)

    async def readuntil(self, separator: bytes = b"\n", **_: Any) -> bytes:
        at = (await self._fill(lambda ready: separator in ready)).find(separator)
        return self._self_reader.take(None if at < 0 else at + len(separator))

    readline = readuntil

    async def readexactly(self, n: int) -> bytes:
        import asyncio

        await self._fill(lambda ready: len(ready) >= n)
        if len(data := self._self_reader.take(n)) < n:
            raise asyncio.IncompleteReadError(data, n)
        return data

    def read_nowait(self, n: int = -1) -> bytes:
        if not self._self_reader.is_drained:
            _Content.read_nowait(self)
        return self._self_reader.take(n)

    def at_eof(self) -> bool:
        return bool(self._self_reader.is_drained or self.__wrapped__.at_eof()) and not self._self_reader.ready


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
