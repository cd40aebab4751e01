"""A recorded reply as the response, stream or error that each client's library would have given."""

import asyncio
import io
import json
import sys
from collections.abc import AsyncIterator, Iterator
from functools import partial, singledispatch
from http.client import responses as reasons
from types import ModuleType
from typing import Any, NamedTuple

import wrapt

from turnspan._base.steps import Steps
from turnspan._integrations.clients.aiohttp_sessions import AiohttpExchange
from turnspan._integrations.clients.generated_clients import LIBRARIES, GeneratedExchange
from turnspan._integrations.clients.httpx_clients import HttpxExchange
from turnspan._integrations.clients.lm15_sockets import Lm15Exchange
from turnspan._integrations.clients.urllib3_pools import Urllib3Exchange
from turnspan._model import evidence
from turnspan._offline.replay.results import RecordedResult
from turnspan._read.formats import format_named
from turnspan._read.formats.wire import mapping
from turnspan._read.formats.wire_format import WireFormat
from turnspan._runs.carrying import outside_any_run
from turnspan._wrap.requests.exchanges import Exchange


class RecordedResponse(NamedTuple):
    """A response in terms that belong to no library. After its chunks comes the recorded failure, if any."""

    status: int
    headers: dict[str, str]
    chunks: Iterator[bytes]
    outcome: RecordedResult

    def content(self) -> Iterator[bytes]:
        yield from self.chunks
        self.outcome.raise_failure()

    async def content_async(self) -> AsyncIterator[bytes]:
        for chunk in self.chunks:
            yield chunk
        await self.outcome.wait_if_cancelled()
        self.outcome.raise_failure()


def unrecorded_request(exchange: Exchange) -> str | None:
    """The method and path of a request that is no model call, if a model's client is sending it."""
    if not isinstance(exchange, GeneratedExchange):
        return exchange.unread_endpoint and f"a request to {exchange.unread_endpoint}"
    return f"{exchange.options.method.upper()} {str(exchange.options.url).partition('?')[0]}"


def respond(exchange: Exchange, outcome: RecordedResult) -> Steps:
    """Give what the library gave for the recorded request, or raise what it raised."""
    if outcome.value is None and exchange.is_async:
        yield outcome.wait_if_cancelled
    if isinstance(exchange, GeneratedExchange):
        return (yield from _parsed_by_client(exchange, outcome))
    if outcome.value is None:
        raise outcome.exception()
    if error := mapping(outcome.value.get(evidence.HTTP_ERROR)):
        recorded = RecordedResponse(
            error["status"], error["headers"], iter([error["text"].encode()]), outcome
        )
    else:
        recorded = _success(exchange, outcome, exchange.format if exchange.is_streamed else None)
    return (yield partial(make_response, exchange, recorded))


def _success(exchange: Exchange, outcome: RecordedResult, streamed_as: WireFormat | None) -> RecordedResponse:
    """The recorded reply, whole or as a stream. A stream that was cut short stops where it did."""
    if streamed_as is None:
        content_type, chunks = "application/json", iter([json.dumps(outcome.value).encode()])
    else:
        content_type, body = streamed_as.framing.content_type, {**exchange.body, **exchange.added_fields}
        chunks = streamed_as.write_stream(outcome.value, body, not outcome.failure)
    return RecordedResponse(200, {"content-type": content_type}, chunks, outcome)


def _parsed_by_client(exchange: GeneratedExchange, outcome: RecordedResult) -> Steps:
    """Have the client parse a response into its own types. Nothing is authenticated, retried or sent."""
    client, options, stream = exchange.client, exchange.options, exchange.keywords.get("stream", False)
    cast_to = client._maybe_override_cast_to(exchange.cast_to, options)
    headers = {name: value for name, value in (options.headers or {}).items() if type(value) is str}
    request = client._client.build_request("POST", client._prepare_url(options.url), headers=headers)
    http = sys.modules[type(request).__module__.partition(".")[0]]  # httpx or httpx2
    if outcome.value is None:
        raise _client_error(client, outcome, http, request)
    if not stream:
        recorded = _success(exchange, outcome, None)
    elif type(client._make_sse_decoder()).__name__ == "AWSEventStreamDecoder":
        recorded = _success(exchange, outcome, format_named("bedrock_messages"))
    else:
        recorded = _success(exchange, outcome, exchange.format)
    if not stream and any(map(outcome.value.get, ("choices", "output", "content"))):
        # If such a call failed, `parse` rejected its reply, and will do so again.
        response = http.Response(
            200, headers=recorded.headers, stream=http.ByteStream(b"".join(recorded.chunks)), request=request
        )
    else:
        response = _httpx_response(http, request, recorded)
    if not (stream or client._should_stream_response_body(request=request)):
        yield response.aread if exchange.is_async else response.read
    parsing = {"cast_to": cast_to, "stream": stream, "stream_cls": exchange.keywords.get("stream_cls")}
    return (yield partial(client._process_response, response=response, options=options, **parsing))


def _client_error(client: Any, outcome: RecordedResult, http: ModuleType, request: Any) -> Any:
    """The exception that the client raised for a request that got no reply."""
    failure = outcome.failure
    assert failure is not None
    if type(status := failure.get("status")) is not int:
        error = outcome.exception()
        if failure["module"].partition(".")[0] in LIBRARIES:
            vars(error)["request"] = request
        return error
    body = failure.get("body")
    if type(body) is dict and any(kind.__module__ == "openai._base_client" for kind in type(client).__mro__):
        body = {"error": body}  # that client keeps only what is under this key
    content = {"text": body} if type(body) is str else {"json": body}
    response = http.Response(status, request=request, **content)
    return client._make_status_error(failure["message"], body=body, response=response)


@singledispatch
def make_response(exchange: Exchange, recorded: RecordedResponse) -> Any:
    """The library's own kind of response, or for an async one an awaitable of it. Each library registers."""
    raise NotImplementedError(f"a replay cannot make the response of a {type(exchange).__name__}")


@make_response.register
def _for_httpx(exchange: HttpxExchange, recorded: RecordedResponse) -> Any:
    response = _httpx_response(exchange.http, exchange.http_request, recorded)

    async def read_first() -> Any:
        await response.aread()
        return response

    if not exchange.options.get("stream"):
        if exchange.is_async:
            return read_first()
        response.read()
    return response


def _httpx_response(http: ModuleType, request: Any, recorded: RecordedResponse) -> Any:
    class Content(http.SyncByteStream, http.AsyncByteStream):  # type: ignore[misc, name-defined]
        """The body, for a client of either kind."""

        __iter__, __aiter__ = staticmethod(recorded.content), staticmethod(recorded.content_async)

    return http.Response(recorded.status, headers=recorded.headers, stream=Content(), request=request)


@make_response.register
def _for_urllib3(exchange: Urllib3Exchange, recorded: RecordedResponse) -> Any:
    return sys.modules["urllib3"].HTTPResponse(
        _File(recorded.content()),
        recorded.headers,
        recorded.status,
        reason=reasons.get(recorded.status),
        preload_content=exchange.options.get("preload_content", True),
        decode_content=exchange.options.get("decode_content", True),
    )


class _File(io.RawIOBase):
    """Chunks of bytes as a file."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._rest = filter(None, chunks), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, target: Any) -> int:
        rest = self._rest or memoryview(next(self._chunks, b""))
        size = min(len(rest), len(target))
        target[:size], self._rest = rest[:size], rest[size:]
        return size


@make_response.register
def _for_lm15(exchange: Lm15Exchange, recorded: RecordedResponse) -> Any:
    async def release_nothing(_: bool) -> None:
        """A recorded response has no connection."""

    return exchange.response_class(
        status=recorded.status,
        reason="",
        headers=list(recorded.headers.items()),
        http_version="HTTP/1.1",
        chunks=recorded.content_async() if exchange.is_async else recorded.content(),
        release=release_nothing if exchange.is_async else bool,
    )


@make_response.register
async def _for_aiohttp(exchange: AiohttpExchange, recorded: RecordedResponse) -> Any:
    """A real response, from a server of our own on loopback: aiohttp has no public way to make one."""
    body = b"".join(recorded.chunks)
    lines = [
        f"HTTP/1.1 {recorded.status} {reasons.get(recorded.status, '')}",
        *(f"{name}: {' '.join(value.split())}" for name, value in recorded.headers.items()),
        f"content-length: {len(body)}\r\n\r\n",
    ]

    async def answer(request: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        await request.readuntil(b"\r\n\r\n")
        writer.write("\r\n".join(lines).encode() + body)
        writer.close()

    with outside_any_run():
        server = await asyncio.start_server(answer, "127.0.0.1", 0)
        async with server, exchange.aiohttp.ClientSession(read_bufsize=max(len(body), 2**16)) as session:
            port = server.sockets[0].getsockname()[1]
            response = await session.get(f"http://127.0.0.1:{port}", allow_redirects=False)
            await response.content.wait_eof()
    if recorded.outcome.failure:
        response.content = _FailingContent(response.content, recorded.outcome)
    return response


def _failing_at_end(name: str) -> Any:
    async def read(self: "_FailingContent", *args: Any, **options: Any) -> Any:
        result = await getattr(self.__wrapped__, name)(*args, **options)
        if not (result[0] if type(result) is tuple else result) or (name == "read" and not args):
            await self._self_outcome.wait_if_cancelled()
            self._self_outcome.raise_failure()
        return result

    return read


class _FailingContent(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """An aiohttp response's `content`, which raises the recorded failure where it would end."""

    def __init__(self, content: Any, outcome: RecordedResult) -> None:
        super().__init__(content)
        self._self_outcome = outcome

    def at_eof(self) -> bool:
        return False

    read, readany, readchunk = map(_failing_at_end, ("read", "readany", "readchunk"))
    readline, readuntil, readexactly = map(_failing_at_end, ("readline", "readuntil", "readexactly"))
