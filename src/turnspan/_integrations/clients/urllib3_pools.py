"""urllib3, and so requests and botocore. Every request of theirs passes a pool's `urlopen`."""

import functools
import math
from types import ModuleType
from typing import Any

from turnspan._base.errors import Blocked
from turnspan._base.patching import Patches, when_imported
from turnspan._base.steps import run_steps
from turnspan._model.records import Reply, Server
from turnspan._read.formats.wire import Body
from turnspan._runs.runtime import Runtime
from turnspan._wrap.requests import http_calls
from turnspan._wrap.requests.exchanges import Exchange, trace_request
from turnspan._wrap.requests.response_body import Head
from turnspan._wrap.requests.stream_reader import StreamReader

PATCH_POINTS = ("urllib3:HTTPConnectionPool.urlopen",)


def install(runtime: Runtime) -> None:
    when_imported(runtime.patches, "urllib3", functools.partial(_patch, runtime))
    when_imported(runtime.patches, "botocore.httpsession", _let_refusals_through)


def _patch(runtime: Runtime, patches: Patches, urllib3: ModuleType) -> None:
    original = urllib3.HTTPConnectionPool.urlopen

    @patches.replacing(urllib3.HTTPConnectionPool, "urlopen")
    def urlopen(pool: Any, method: str, url: str, body: Any = None, *args: Any, **options: Any) -> Any:
        headers = args[0] if args else options.get("headers")
        if method.upper() != "POST" or not http_calls.could_be_model_call(
            "POST", _whole_url(pool, url), headers
        ):
            return original(pool, method, url, body, *args, **options)
        send = functools.partial(original, pool, method, url)
        return run_steps(trace_request(Urllib3Exchange(runtime, send, pool, url, body, args, options)))


class Urllib3Exchange(Exchange):
    """One call of a pool's `urlopen`. `args` are its positional arguments after the body."""

    def __init__(
        self, runtime: Runtime, send: Any, pool: Any, url: str, body: Any, args: Any, options: Any
    ) -> None:
        super().__init__(runtime, is_async=False)
        self._send, self._pool, self._url, self._content, self._args = send, pool, url, body, args
        self.options, self._is_preloaded = options, options.get("preload_content", True)
        self.is_from_model_client = http_calls.is_from_model_client(
            args[0] if args else options.get("headers")
        )
        self.can_add_fields = not self._is_preloaded  # no event can be taken out of a body that urllib3 keeps

    def read(self) -> tuple[str, Body, Server] | None:
        return http_calls.read(_whole_url(self._pool, self._url), self._content)

    def send(self, added: Body) -> Any:
        args, options = self._args, self.options
        if not added:
            return self._send(self._content, *args, **options)
        given = args[0] if args else options.get("headers")
        headers = dict(http_calls.without_length((self._pool.headers if given is None else given).items()))
        rest = {name: value for name, value in options.items() if name != "headers"}
        return self._send(http_calls.with_fields(self.body, added), headers, *args[1:], **rest)

    def discard(self, response: Any) -> None:
        response.drain_conn()
        response.release_conn()

    def follow(self, response: Any) -> Any:
        if self._is_preloaded:
            return None
        _attach(self.stream(Head(response.status, response.headers)), response)
        return response

    def read_reply(self, response: Any) -> Reply:
        head = Head(response.status, response.headers)
        return self.reply_in(head, response.data, is_raw=_is_raw(response, None))


def _whole_url(pool: Any, url: str) -> str:
    if not url.startswith("/"):
        return url  # the pool is a proxy's
    host = f"[{pool.host}]" if ":" in pool.host else pool.host
    is_usual = pool.port in (None, 443 if pool.scheme == "https" else 80)
    return f"{pool.scheme}://{host}{'' if is_usual else f':{pool.port}'}{url}"


def _is_raw(response: Any, decode_content: bool | None) -> bool:
    """Whether a read leaves the content compressed. A mock, such as vcrpy's, cannot decode at all."""
    if not hasattr(response, "decode_content"):
        return True
    return not (response.decode_content if decode_content is None else decode_content)


def _attach(reader: StreamReader, response: Any) -> None:
    """Wrap each method that reads the response. They call one another, so the outermost tells `reader`.

    Their arguments are passed on as they were given, since a mock may take fewer.
    """

    def read_as(args: tuple[Any, ...], options: dict[str, Any]) -> tuple[int | None, bool]:
        given = {**dict(zip(("amt", "decode_content"), args, strict=False)), **options}
        amt = given.get("amt")
        return None if amt is None or amt < 0 else amt, _is_raw(response, given.get("decode_content"))

    def watch_read(read: Any, *, fills: bool = True) -> Any:
        def watched(*args: Any, **options: Any) -> Any:
            amt, is_raw = read_as(args, options)
            if reader.is_waiting or amt == 0:
                return read(*args, **options)
            wanted = (amt or math.inf) if fills else 1
            while not reader.filters or not (reader.is_drained or len(reader.ready) >= wanted):
                with reader:
                    data = read(*args, **options)
                is_last = not data or (fills and (amt is None or (len(data) < amt and response.closed)))
                reader.saw(data or b"", is_last=is_last, is_raw=is_raw)
                if not reader.filters:
                    return data
            return reader.take(amt)

        return watched

    def watch_chunks(chunks: Any) -> Any:
        def watched(*args: Any, **options: Any) -> Any:
            source, (amt, is_raw) = chunks(*args, **options), read_as(args, options)
            return source if reader.is_waiting else reader.read(source, amt, is_raw=is_raw)

        return watched

    def close_too() -> None:
        reader.closed()
        close()

    close, response.close = response.close, close_too
    watch_read1 = functools.partial(watch_read, fills=False)
    ways: dict[str, Any] = {
        "read": watch_read,
        "read1": watch_read1,
        "stream": watch_chunks,
        "read_chunked": watch_chunks,
    }
    for name, watch in ways.items():
        if hasattr(response, name):
            setattr(response, name, watch(getattr(response, name)))
    reader.end_when_dropped(response)


def _let_refusals_through(patches: Patches, module: ModuleType) -> None:
    """botocore wraps whatever urllib3 raises, which would hide a guard's `Blocked` from the program."""
    original = module.URLLib3Session.send

    @patches.replacing(module.URLLib3Session, "send")
    def send(session: Any, request: Any) -> Any:
        try:
            return original(session, request)
        except Exception as error:
            if isinstance(refusal := error.__context__, Blocked):
                raise refusal from None
            raise
