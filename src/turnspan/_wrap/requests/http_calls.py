"""What the transports for plain HTTP libraries share: knowing a model call, and answering one in a replay."""

import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from turnspan._base.faults import contained
from turnspan._model import evidence
from turnspan._model.records import RecordedReply
from turnspan._read.formats import formats_at
from turnspan._read.formats.servers import server_at
from turnspan._read.formats.wire import Body, json_body, mapping
from turnspan._wrap.requests import exchanges
from turnspan._wrap.requests.exchanges import Exchange, TracedRequest
from turnspan._wrap.requests.response_body import MOST_BYTES


def exchange(
    library: str, method: str, path: str, url_and_body: Callable[[], tuple[str, Any]]
) -> Exchange | None:
    """The request in neutral terms, if its method and path could be a model call's.

    Nothing else of it is looked at until then. A body that is a file or an iterator is never read, and a
    request that a transport further out traces is left to that.
    """
    if method not in ("POST", "post") or not formats_at(path):
        return None
    with contained("reading a request", exchanges.refuse_if_guarded):
        url, body = url_and_body()
        url = url.partition("#")[0]  # never sent, but Mistral's client leaves one on
        server = server_at(url.partition("?")[0])
        outer = exchanges.being_sent()
        if outer is not None and (outer.server.address, outer.server.port) == (server.address, server.port):
            return None
        if isinstance(body, bytes | bytearray | str) and len(body) <= MOST_BYTES:
            body = json_body(body.encode(errors="replace") if isinstance(body, str) else body)
        if type(body) is dict and (outer is None or _outline(outer.body) != _outline(body)):
            return Exchange("POST", url, body, server, library)
    return None


def _outline(body: Body) -> tuple[Any, ...]:
    """Enough of a request to know it again, when the program's own transport has sent it elsewhere."""
    history = next((body[key] for key in ("messages", "contents", "input") if key in body), None)
    return body.get("model"), len(history) if isinstance(history, list | str) else None


def with_fields(body: Body, added: Body) -> bytes:
    """The content of a request, with some fields added to its body."""
    return json.dumps({**body, **added}, separators=(",", ":")).encode()


def less_length(headers: Iterable[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
    """The headers for a body that has been added to. The library works its length out again."""
    return [
        (name, value) for name, value in headers if name.lower() not in ("content-length", b"content-length")
    ]


class ReplayedResponse(NamedTuple):
    """A response to make up from a recording. After its chunks comes the recorded failure, if any."""

    status: int
    headers: dict[str, str]
    chunks: Iterator[bytes]
    recorded: RecordedReply

    def content(self) -> Iterator[bytes]:
        """The body, which then raises as the recorded one did."""
        yield from self.chunks
        self.recorded.raise_failure()


def replayed_response(traced: TracedRequest) -> ReplayedResponse | None:
    """In a replay, the response to give. Raises what the request raised, if it had none."""
    return None if (recorded := traced.recorded_reply()) is None else _response(traced, recorded)


async def replayed_response_async(traced: TracedRequest) -> ReplayedResponse | None:
    """As `replayed_response`, on an event loop."""
    if (recorded := traced.recorded_reply()) is None:
        return None
    if recorded.value is None:
        await recorded.wait_if_cancelled()
    return _response(traced, recorded)


def _response(traced: TracedRequest, recorded: RecordedReply) -> ReplayedResponse:
    if recorded.value is None:
        raise recorded.exception()
    if error := mapping(recorded.value.get(evidence.HTTP_ERROR)):
        return ReplayedResponse(error["status"], error["headers"], iter([error["text"].encode()]), recorded)
    if traced.is_streamed:
        content_type, chunks = traced.recorded_stream(recorded)
    else:
        content_type, chunks = "application/json", iter([json.dumps(recorded.value).encode()])
    return ReplayedResponse(200, {"content-type": content_type}, chunks, recorded)
