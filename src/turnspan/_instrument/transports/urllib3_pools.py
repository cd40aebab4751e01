"""urllib3, and so requests and botocore. Every request of theirs passes a pool's `urlopen`."""

import functools
import io
from collections.abc import Iterator
from http.client import responses as reasons
from types import ModuleType
from typing import Any

from turnspan._errors import Blocked
from turnspan._instrument import exchanges, http_calls
from turnspan._instrument.carrying import when_imported
from turnspan._instrument.http_calls import ReplayedResponse
from turnspan._instrument.response_body import Head
from turnspan._instrument.stream_reader import StreamReader
from turnspan._patching import Patches
from turnspan._runtime import Runtime

PATCH_POINTS = ("urllib3:HTTPConnectionPool.urlopen",)


def install(runtime: Runtime) -> None:
    when_imported(runtime.patches, "urllib3", functools.partial(_patch, runtime))
    when_imported(runtime.patches, "botocore.httpsession", _let_refusals_through)


def _patch(runtime: Runtime, patches: Patches, urllib3: ModuleType) -> None:
    original = urllib3.HTTPConnectionPool.urlopen

    @functools.wraps(original)
    def urlopen(pool: Any, method: str, url: str, body: Any = None, *args: Any, **options: Any) -> Any:
        exchange = http_calls.exchange("urllib3", method, url, lambda: (_whole_url(pool, url), body))
        if exchange is None or (traced := exchanges.begin(runtime, exchange)) is None:
            return original(pool, method, url, body, *args, **options)
        with traced:
            if (replayed := http_calls.replayed_response(traced)) is None:
                response = original(pool, method, url, body, *args, **options)
            else:
                response = _made_up(urllib3, replayed, options)
        head = Head(response.status, response.headers)
        if options.get("preload_content", True):
            traced.finish_with_content(head, lambda: response.data, is_raw=not response.decode_content)
        else:
            _attach(traced.stream(head), response)
        return response

    patches.replace(urllib3.HTTPConnectionPool, "urlopen", urlopen)


def _whole_url(pool: Any, url: str) -> str:
    if not url.startswith("/"):
        return url  # the pool is a proxy's
    host = f"[{pool.host}]" if ":" in pool.host else pool.host
    is_usual = pool.port in (None, 443 if pool.scheme == "https" else 80)
    return f"{pool.scheme}://{host}{'' if is_usual else f':{pool.port}'}{url}"


def _attach(reader: StreamReader, response: Any) -> None:
    """Shadow each way to read the response. They call one another, and the outermost tells `reader`."""

    def is_raw(decode_content: bool | None) -> bool:
        return not (response.decode_content if decode_content is None else decode_content)

    def watch_read(read: Any, *, reads_all: bool) -> Any:
        def watched(
            amt: int | None = None, decode_content: bool | None = None, *args: Any, **more: Any
        ) -> Any:
            if reader.is_waiting or amt == 0:
                return read(amt, decode_content, *args, **more)
            with reader:
                data = read(amt, decode_content, *args, **more)
            is_last = not data or (
                reads_all and (amt is None or amt < 0 or len(data) < amt) and response.closed
            )
            reader.saw(data or b"", is_last=is_last, is_raw=is_raw(decode_content))
            return data

        return watched

    def watch_chunks(chunks: Any) -> Any:
        def watched(*args: Any, **more: Any) -> Any:
            decode_content = args[1] if len(args) > 1 else more.get("decode_content")
            source = chunks(*args, **more)
            return source if reader.is_waiting else reader.read(source, is_raw=is_raw(decode_content))

        return watched

    def close_too() -> None:
        reader.closed()
        close()

    close, response.close = response.close, close_too
    response.read = watch_read(response.read, reads_all=True)
    if hasattr(response, "read1"):  # from urllib3 2.2
        response.read1 = watch_read(response.read1, reads_all=False)
    response.stream, response.read_chunked = (
        watch_chunks(response.stream),
        watch_chunks(response.read_chunked),
    )
    reader.end_when_dropped(response)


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


def _made_up(urllib3: ModuleType, replayed: ReplayedResponse, options: dict[str, Any]) -> Any:
    return urllib3.HTTPResponse(
        _File(replayed.content()),
        replayed.headers,
        replayed.status,
        reason=reasons.get(replayed.status),
        preload_content=options.get("preload_content", True),
        decode_content=options.get("decode_content", True),
    )


def _let_refusals_through(patches: Patches, module: ModuleType) -> None:
    """botocore wraps whatever urllib3 raises, which would hide a guard's `Blocked` from the program."""
    original = module.URLLib3Session.send

    @functools.wraps(original)
    def send(session: Any, request: Any) -> Any:
        try:
            return original(session, request)
        except Exception as error:
            if isinstance(refusal := error.__context__, Blocked):
                raise refusal from None
            raise

    patches.replace(module.URLLib3Session, "send", send)
