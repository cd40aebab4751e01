"""Watching the responses of httpx and httpx2, for any transport whose library uses them."""

from contextlib import suppress
from types import ModuleType
from typing import Any

from turnspan._wrap.requests.response_body import Head
from turnspan._wrap.requests.stream_reader import StreamReader

_READER = "_turnspan_reader"


def head_of(response: Any) -> Head:
    return Head(response.status_code, response.headers)


def attach(reader: StreamReader, response: Any, *, is_async: bool, by_frame: bool = False) -> None:
    """Pass the response's bytes through `reader`. Its methods are replaced, and it keeps its type.

    `by_frame` changes where the chunks end, so it is for a program that sees only parsed events.
    """
    prefix, read = ("a", reader.read_async) if is_async else ("", reader.read)
    decoded, raw, close = (getattr(response, prefix + name) for name in ("iter_bytes", "iter_raw", "close"))

    def iter_bytes(chunk_size: int | None = None) -> Any:
        if reader.is_drained:  # it gives again the content that `read` has kept
            return decoded(chunk_size)
        return read(decoded(chunk_size), chunk_size, by_frame=by_frame and chunk_size is None)

    def iter_raw(chunk_size: int | None = None) -> Any:
        # `iter_bytes` calls it too.
        return raw(chunk_size) if reader.is_waiting else read(raw(chunk_size), chunk_size, is_raw=True)

    def close_too() -> None:
        reader.closed()
        close()

    async def aclose_too() -> None:
        reader.closed()
        await close()

    def state_without_ours() -> dict[str, Any]:
        """What a copy or a pickle holds."""
        return {name: value for name, value in state().items() if name not in names}

    state = response.__getstate__
    shadows = {
        _READER: reader,
        f"{prefix}iter_bytes": iter_bytes,
        f"{prefix}iter_raw": iter_raw,
        f"{prefix}close": aclose_too if is_async else close_too,
        "__getstate__": state_without_ours,
    }
    names = frozenset(shadows)
    vars(response).update(shadows)


def with_content(http: ModuleType, response: Any, content: bytes) -> Any:
    """A response like one that has been read to its end, with other content."""
    other = http.Response(response.status_code, content=content, request=response.request)
    for name in ("headers", "extensions", "history", "next_request", "default_encoding", "elapsed"):
        with suppress(RuntimeError):  # one that a mock made has no `elapsed`
            setattr(other, name, getattr(response, name))
    return other


def reader_of(response: Any) -> StreamReader | None:
    return getattr(response, _READER, None)
