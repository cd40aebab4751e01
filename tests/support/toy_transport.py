"""A transport in one file: it traces what is sent through a synchronous httpx client."""

import json

from support.model import http
from turnspan._formats import formats_at
from turnspan._formats.servers import server_at
from turnspan._formats.wire import json_body
from turnspan._instrument import exchanges, httpx_responses

PATCH_POINTS = (f"{http.__name__}:Client.send",)


def install(runtime):
    original = http.Client.send

    def send(client, request, *, stream=False, **options):
        url, traced = str(request.url), None
        if formats_at(url):
            body, server = json_body(request.content), server_at(url)
            exchange = exchanges.Exchange(request.method, url, body, server, __name__, http.__name__)
            traced = exchanges.begin(runtime, exchange)
        if traced is None:
            return original(client, request, stream=stream, **options)
        try:
            if (recorded := traced.recorded_reply()) is None:
                response = original(client, request, stream=stream, **options)
            else:
                whole = [json.dumps(recorded.value).encode()]
                chunks = traced.recorded_frames(recorded) if stream else whole
                response = httpx_responses.replayed(http, request, "application/json", chunks, recorded)
        except BaseException as error:
            traced.fail(error)
            raise
        if stream:
            httpx_responses.attach(traced.stream(), response, is_async=False)
        else:
            traced.finish(lambda: json_body(response.read()))
        return response

    runtime.patches.replace(http.Client, "send", send)
