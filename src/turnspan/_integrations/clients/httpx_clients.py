"""httpx and httpx2, which have one interface. Every request of theirs passes `send`."""

import functools
from types import ModuleType
from typing import Any

from turnspan._base.patching import Patches
from turnspan._integrations.clients import httpx_responses
from turnspan._read.formats.wire import Body
from turnspan._runs.carrying import when_imported
from turnspan._runs.runtime import Runtime
from turnspan._wrap.requests import exchanges, http_calls
from turnspan._wrap.requests.exchanges import Exchange, TracedRequest

_LIBRARIES = ("httpx", "httpx2")
PATCH_POINTS = tuple(f"{name}:{kind}.send" for name in _LIBRARIES for kind in ("Client", "AsyncClient"))


def install(runtime: Runtime) -> None:
    for name in _LIBRARIES:
        when_imported(runtime.patches, name, functools.partial(_patch, runtime))


def _patch(runtime: Runtime, patches: Patches, http: ModuleType) -> None:
    send, send_async = http.Client.send, http.AsyncClient.send

    @functools.wraps(send)
    def traced_send(client: Any, request: Any, **options: Any) -> Any:
        exchange = _exchange(http, request)
        if exchange is None or (traced := exchanges.begin(runtime, exchange)) is None:
            return send(client, request, **options)
        with traced:
            traced.ask_for_usage()
            if (replayed := http_calls.replayed_response(traced)) is None:
                response = traced.send(
                    lambda added: send(client, _with_fields(http, request, exchange, added), **options),
                    lambda rejection: rejection.is_closed or rejection.close(),
                )
            else:
                response = httpx_responses.replayed(http, request, replayed)
                if not options.get("stream"):
                    response.read()
        return _follow(http, traced, response, is_async=False)

    async def send_model_call(exchange: Exchange, client: Any, request: Any, **options: Any) -> Any:
        if (traced := await exchanges.begin_async(runtime, exchange)) is None:
            return await send_async(client, request, **options)
        with traced:
            traced.ask_for_usage()
            if (replayed := await http_calls.replayed_response_async(traced)) is None:
                response = await traced.send_async(
                    lambda added: send_async(client, _with_fields(http, request, exchange, added), **options),
                    _close,
                )
            else:
                response = httpx_responses.replayed(http, request, replayed)
                if not options.get("stream"):
                    await response.aread()
        return _follow(http, traced, response, is_async=True)

    @functools.wraps(send_async)
    async def traced_send_async(client: Any, request: Any, **options: Any) -> Any:
        if (exchange := _exchange(http, request)) is None:
            return await send_async(client, request, **options)
        return await send_model_call(exchange, client, request, **options)

    patches.replace(http.Client, "send", traced_send)
    patches.replace(http.AsyncClient, "send", traced_send_async)


def _exchange(http: ModuleType, request: Any) -> Exchange | None:
    if request.method != "POST":
        return None

    def url_and_body() -> tuple[str, Any]:
        try:
            return str(request.url), request.content
        except http.RequestNotRead:
            return str(request.url), None

    path = request.url.raw_path.decode()
    return http_calls.exchange(http.__name__, "POST", path, url_and_body)


def _with_fields(http: ModuleType, request: Any, exchange: Exchange, added: Body) -> Any:
    if not added:
        return request
    headers, content = (
        http_calls.less_length(request.headers.raw),
        http_calls.with_fields(exchange.body, added),
    )
    return http.Request("POST", request.url, headers=headers, content=content, extensions=request.extensions)


async def _close(response: Any) -> None:
    if not response.is_closed:
        await response.aclose()


def _follow(http: ModuleType, traced: TracedRequest, response: Any, *, is_async: bool) -> Any:
    head = httpx_responses.head_of(response)
    if not (response.is_stream_consumed or response.is_closed):
        reader = traced.stream(head)
        httpx_responses.attach(reader, response, is_async=is_async)
        reader.end_when_dropped(response)
    elif traced.hides_usage and response.is_success:
        content = b"".join(traced.stream(head).read(response.iter_bytes()))
        return httpx_responses.with_content(http, response, content)
    else:
        traced.finish_with_content(head, lambda: response.content)
    return response
