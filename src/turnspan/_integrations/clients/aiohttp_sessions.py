"""aiohttp, whose sessions send a POST through `post` or `request`. Its own `request` uses neither."""

import functools
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from types import ModuleType
from typing import Any
from urllib.parse import urljoin
from weakref import WeakKeyDictionary

import wrapt

from turnspan._base.patching import Patches, when_imported
from turnspan._base.steps import run_steps_async
from turnspan._model.records import Server
from turnspan._read.formats.wire import Body
from turnspan._runs.runtime import Runtime
from turnspan._wrap.requests import http_calls
from turnspan._wrap.requests.exchanges import Exchange, trace_request
from turnspan._wrap.requests.response_body import Head
from turnspan._wrap.requests.stream_reader import StreamReader

PATCH_POINTS = (
    "aiohttp:ClientSession.post",
    "aiohttp:ClientSession.request",
    "aiohttp:ClientSession.__init__",
)


def install(runtime: Runtime) -> None:
    when_imported(runtime.patches, "aiohttp", functools.partial(_patch, runtime))


def _patch(runtime: Runtime, patches: Patches, aiohttp: ModuleType) -> None:
    post, request = aiohttp.ClientSession.post, aiohttp.ClientSession.request
    init, request_alone = aiohttp.ClientSession.__init__, aiohttp.request
    base_urls: WeakKeyDictionary[Any, str] = WeakKeyDictionary()  # a session does not tell its own

    @patches.replacing(aiohttp.ClientSession, "__init__")
    def remember_base_url(session: Any, *args: Any, **options: Any) -> None:
        init(session, *args, **options)
        if base_url := args[0] if args else options.get("base_url"):
            base_urls[session] = str(base_url)

    def sent(send: Callable[..., Any], session: Any, method: str, url: Any, options: dict[str, Any]) -> Any:
        pending = send(**options)  # nothing happens until it is awaited
        url = urljoin(base_urls[session], str(url)) if session in base_urls else str(url)
        if not http_calls.could_be_model_call(method, url, options.get("headers")):
            return pending
        pending.close()
        exchange = AiohttpExchange(runtime, aiohttp, send, session, url, options)
        # The class that makes a coroutine serve `async with` too has no public name.
        return type(pending)(run_steps_async(trace_request(exchange)))

    @patches.replacing(aiohttp.ClientSession, "post")
    def traced_post(session: Any, url: Any, **options: Any) -> Any:
        return sent(functools.partial(post, session, url), session, "POST", url, options)

    @patches.replacing(aiohttp.ClientSession, "request")
    def traced_request(session: Any, method: str, url: Any, **options: Any) -> Any:
        return sent(functools.partial(request, session, method, url), session, method, url, options)

    @asynccontextmanager
    async def sent_alone(method: str, url: Any, options: dict[str, Any]) -> AsyncIterator[Any]:
        async with AsyncExitStack() as sessions:

            def send(**given: Any) -> Any:
                return sessions.enter_async_context(request_alone(method, url, **given))

            yield await run_steps_async(
                trace_request(AiohttpExchange(runtime, aiohttp, send, None, str(url), options))
            )

    @functools.wraps(request_alone)
    def traced_alone(method: str, url: Any, **options: Any) -> Any:
        if http_calls.could_be_model_call(method, str(url), options.get("headers")):
            return sent_alone(method, url, options)
        return request_alone(method, url, **options)

    patches.replace_copies("request", request_alone, traced_alone)


class AiohttpExchange(Exchange):
    """One call of a session's `post` or `request`, or of aiohttp's `request`, for which `session` is None."""

    def __init__(
        self, runtime: Runtime, aiohttp: ModuleType, send: Any, session: Any, url: str, options: Any
    ) -> None:
        super().__init__(runtime, is_async=True)
        self.aiohttp, self._send, self._session, self._url, self._options = (
            aiohttp,
            send,
            session,
            url,
            options,
        )
        self.is_from_model_client = http_calls.is_from_model_client(options.get("headers"))

    def read(self) -> tuple[str, Body, Server] | None:
        data = self._options.get("data")
        return http_calls.read(
            self._url, self._options.get("json") if data is None or isinstance(data, dict) else data
        )

    def send(self, added: Body) -> Any:
        options = dict(self._options)
        if added:
            given = options.get("headers") or {}
            options["headers"] = http_calls.without_length(
                given.items() if hasattr(given, "items") else given
            )
            if (data := options.get("data")) is None:
                options["json"] = {**self.body, **added}
            else:
                content = http_calls.with_fields(self.body, added)
                options["data"] = content.decode() if isinstance(data, str) else content
        return self._send(**options)

    async def follow(self, response: Any) -> Any:
        reader, content = self.stream(Head(response.status, response.headers)), response.content
        decompresses = self._options.get("auto_decompress")
        is_raw = not (
            getattr(self._session, "auto_decompress", True) if decompresses is None else decompresses
        )
        # Once a middleware or a recorder has read the body, `read` and `json` never come to `content`.
        if content.at_eof() or (content.__class__ is not self.aiohttp.StreamReader and content.is_eof()):
            with reader:
                body = await response.read()
            reader.saw(body, is_last=True, is_raw=is_raw)
        response.content = (_FilteredContent if reader.filters else _Content)(content, reader, is_raw=is_raw)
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
        self._saw(result[0] if type(result) is tuple else result)
        return result

    return read


def _iterating(name: str) -> Any:
    """The stream's own way to iterate, called on the proxy so that it uses the proxy's reading methods."""
    return lambda self, *args, **options: getattr(self.__wrapped__.__class__, name)(self, *args, **options)


class _Content(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """A proxy for a response's `content`, whose methods cannot be replaced on the object itself."""

    def __init__(self, content: Any, reader: StreamReader, *, is_raw: bool) -> None:
        super().__init__(content)
        self._self_reader, self._self_is_raw = reader, is_raw

    def _saw(self, data: bytes) -> None:
        self._self_reader.saw(data, is_last=self.__wrapped__.at_eof(), is_raw=self._self_is_raw)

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
