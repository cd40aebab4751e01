"""What the patches on plain HTTP libraries share: knowing a model call, and adding to its body."""

import json
from collections.abc import Iterable
from typing import Any

from turnspan._model.records import Server
from turnspan._read.formats import formats_at, unread_calls
from turnspan._read.formats.servers import server_at
from turnspan._read.formats.wire import Body
from turnspan._wrap.requests import growing_bodies
from turnspan._wrap.requests.exchanges import being_sent
from turnspan._wrap.requests.response_body import MOST_BYTES


def could_be_model_call(method: str, url: str, headers: Any = None) -> bool:
    """Whether a request is worth reading, by its method, its URL and the client that sends it."""
    return method in ("POST", "post") and (
        bool(formats_at(url)) or unread_calls.is_model_endpoint(url) or is_from_model_client(headers)
    )


def is_from_model_client(headers: Any) -> bool:
    """Whether a request's headers, if they are a mapping, say that a provider's own client sends it."""
    agent = hasattr(headers, "get") and (headers.get("user-agent") or headers.get("User-Agent"))
    return type(agent) is str and unread_calls.is_model_client(agent)


def read(url: str, body: Any) -> tuple[str, Body, Server] | None:
    """What `Exchange.read` gives for such a request. None if a client further out is tracing it.

    A body that is a file or an iterator is never read. One that is no JSON object is given as empty.
    """
    url = url.partition("#")[0]  # never sent, but Mistral's client leaves one on
    server, outer = server_at(url.partition("?")[0]), being_sent()
    if outer is not None:
        theirs = outer.request.server
        if (theirs.address, theirs.port) == (server.address, server.port):
            return None
    if isinstance(body, bytes | bytearray | str) and len(body) <= MOST_BYTES:
        body = growing_bodies.decode(body.encode(errors="replace") if isinstance(body, str) else body)
    if type(body) not in (dict, growing_bodies.GrowingBody):
        return (url, {}, server) if outer is None else None
    return (url, body, server) if outer is None or _outline(outer.body) != _outline(body) else None


def _outline(body: Body) -> tuple[Any, ...]:
    """Enough of a request to know it again, when the program's own transport has sent it elsewhere."""
    history = next((body[key] for key in ("messages", "contents", "input") if key in body), None)
    return body.get("model"), len(history) if isinstance(history, list | str) else None


def with_fields(body: Body, added: Body) -> bytes:
    """The content of a request, with some fields added to its body."""
    return json.dumps({**body, **added}, separators=(",", ":")).encode()


def without_length(headers: Iterable[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
    """The headers for a body that has been added to. The library works its length out again."""
    return [
        (name, value) for name, value in headers if name.lower() not in ("content-length", b"content-length")
    ]
