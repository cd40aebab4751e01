"""Watching and making the responses of httpx and httpx2, for any transport whose library uses them."""

from collections.abc import AsyncIterator, Iterator
from types import ModuleType
from typing import Any

from turnspan._instrument.stream_reader import StreamReader
from turnspan._model.records import RecordedReply

_READER = "_turnspan_reader"


def attach(reader: StreamReader, response: Any, *, is_async: bool) -> None:
    """Pass the response's bytes through `reader`. Its methods are shadowed, so that its type stays."""
    setattr(response, _READER, reader)
    if is_async:
        read, close = response.aiter_bytes, response.aclose

        def aiter_bytes(chunk_size: int | None = None) -> AsyncIterator[bytes]:
            return reader.read_async(read(chunk_size), by_frame=chunk_size is None)

        async def aclose() -> None:
            reader.closed()
            await close()

        response.aiter_bytes, response.aclose = aiter_bytes, aclose
    else:
        read, close = response.iter_bytes, response.close

        def iter_bytes(chunk_size: int | None = None) -> Iterator[bytes]:
            return reader.read(read(chunk_size), by_frame=chunk_size is None)

        def close_too() -> None:
            reader.closed()
            close()

        response.iter_bytes, response.close = iter_bytes, close_too


def reader_of(response: Any) -> StreamReader | None:
    return getattr(response, _READER, None)


def replayed(
    http: ModuleType, request: Any, content_type: str, chunks: Iterator[bytes], ending: RecordedReply | None
) -> Any:
    """A response that gives `chunks`, and then raises the failure of `ending`, if it has one."""

    class Content(http.SyncByteStream, http.AsyncByteStream):  # type: ignore[misc, name-defined]
        """The body, for a client of either kind."""

        def __iter__(self) -> Iterator[bytes]:
            yield from chunks
            if ending is not None:
                ending.raise_failure()

        async def __aiter__(self) -> AsyncIterator[bytes]:
            for chunk in chunks:
                yield chunk
            if ending is not None:
                await ending.wait_if_cancelled()
                ending.raise_failure()

    return http.Response(200, headers={"content-type": content_type}, stream=Content(), request=request)
