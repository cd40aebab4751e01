"""httpx and httpx2, which have one interface. Every request of theirs passes `send`."""

import functools
from types import ModuleType
from typing import Any

from turnspan._base.patching import Patches, when_imported
from turnspan._base.steps import run_steps, run_steps_async
from turnspan._integrations.clients import httpx_responses
from turnspan._model.records import Reply, Server
from turnspan._read.formats.wire import Body
from turnspan._runs import active
from turnspan._runs.runtime import Runtime
from turnspan._wrap.requests import http_calls
from turnspan._wrap.requests.exchanges import Exchange, being_sent, trace_request

_LIBRARIES = ("httpx", "httpx2")
PATCH_POINTS = tuple(f"{name}:{kind}.send" for name in _LIBRARIES for kind in ("Client", "AsyncClient"))


def install(runtime: Runtime) -> None:
    for name in _LIBRARIES:
        when_imported(runtime.patches, name, functools.partial(_patch, runtime))


def _patch(runtime: Runtime, patches: Patches, http: ModuleType) -> None:
    send, send_async = http.Client.send, http.AsyncClient.send

    @patches.replacing(http.Client, "send")
    def traced_send(client: Any, request: Any, **options: Any) -> Any:
        if _is_traced_further_out(request):
            return _shown_to_outer(send(client, request, **options))
        if not _could_be_model_call(request):
            return send(client, request, **options)
        exchange = HttpxExchange(
            runtime, http, functools.partial(send, client), request, options, is_async=False
        )
        return _shown_to_outer(run_steps(trace_request(exchange)))

    @patches.replacing(http.AsyncClient, "send")
    async def traced_send_async(client: Any, request: Any, **options: Any) -> Any:
        if _is_traced_further_out(request):
            return _shown_to_outer(await send_async(client, request, **options))
        if not _could_be_model_call(request):
            return await send_async(client, request, **options)
        exchange = HttpxExchange(
            runtime, http, functools.partial(send_async, client), request, options, is_async=True
        )
        return _shown_to_outer(await run_steps_async(trace_request(exchange)))


def _is_traced_further_out(request: Any) -> bool:
    """Whether a provider's client is sending its traced request. A replay must see it all the same."""
    if (outer := being_sent()) is None or active.replayer is not None or request.method != "POST":
        return False
    url, server = request.url, outer.request.server
    return (url.host, url.port or (443 if url.scheme == "https" else 80)) == (server.address, server.port)


def _shown_to_outer(response: Any) -> Any:
    """Give a client further out the headers, which its library drops when it parses the reply."""
    if (outer := being_sent()) is not None:
        outer.inner_headers = response.headers
    return response


def _could_be_model_call(request: Any) -> bool:
    return request.method == "POST" and http_calls.could_be_model_call(
        "POST", str(request.url), request.headers
    )


class HttpxExchange(Exchange):
    """One call of a client's `send`."""

    def __init__(
        self, runtime: Runtime, http: ModuleType, send: Any, request: Any, options: Any, *, is_async: bool
    ) -> None:
        super().__init__(runtime, is_async=is_async)
        self.http, self._send, self.http_request, self.options = http, send, request, options
        self.is_from_model_client = http_calls.is_from_model_client(request.headers)

    def read(self) -> tuple[str, Body, Server] | None:
        try:
            return http_calls.read(str(self.http_request.url), self.http_request.content)
        except self.http.RequestNotRead:
            return http_calls.read(str(self.http_request.url), None)

    def send(self, added: Body) -> Any:
        request = self.http_request
        if added:
            request = self.http.Request(
                "POST",
                request.url,
                headers=http_calls.without_length(request.headers.raw),
                content=http_calls.with_fields(self.body, added),
                extensions=request.extensions,
            )
        return self._send(request, **self.options)

    def discard(self, response: Any) -> object:
        return response.is_closed or (response.aclose() if self.is_async else response.close())

    def follow(self, response: Any) -> Any:
        head = httpx_responses.head_of(response)
        if not (response.is_stream_consumed or response.is_closed):
            reader = self.stream(head)
            httpx_responses.attach(reader, response, is_async=self.is_async)
            reader.end_when_dropped(response)
            return response
        if self.added_fields and response.is_success:  # a stream that was read whole, usage event and all
            content = b"".join(self.stream(head).read(response.iter_bytes()))
            return httpx_responses.with_content(self.http, response, content)
        return None

    def read_reply(self, response: Any) -> Reply:
        return self.reply_in(httpx_responses.head_of(response), response.content)
