"""Handing a recorded reply to a client as an HTTP response, for it to parse into its own types.

The client's own `request` is never entered, so nothing is authenticated, retried or sent.
"""

import json
import sys
from collections.abc import AsyncIterator, Iterator
from typing import Any

from turnspan._formats.wire import mapping
from turnspan._model.evidence import RaisedException
from turnspan._testing.replay import streams
from turnspan._testing.replay.results import RecordedResult, restore_exception


def respond(outcome: RecordedResult, api: str, client: Any, cast_to: Any, options: Any, **how: Any) -> Any:
    response, parsing = _prepare(outcome, api, client, cast_to, options, **how)
    if _is_read_first(client, response, parsing):
        response.read()
    return client._process_response(response=response, **parsing)


async def respond_async(
    outcome: RecordedResult, api: str, client: Any, cast_to: Any, options: Any, **how: Any
) -> Any:
    if outcome.value is None:
        await outcome.wait_if_cancelled()
    response, parsing = _prepare(outcome, api, client, cast_to, options, **how)
    if _is_read_first(client, response, parsing):
        await response.aread()
    return await client._process_response(response=response, **parsing)


def _is_read_first(client: Any, response: Any, parsing: dict[str, Any]) -> bool:
    return not (parsing["stream"] or client._should_stream_response_body(request=response.request))


def _prepare(
    outcome: RecordedResult,
    api: str,
    client: Any,
    cast_to: Any,
    options: Any,
    *,
    stream: bool = False,
    stream_cls: Any = None,
) -> tuple[Any, dict[str, Any]]:
    cast_to = client._maybe_override_cast_to(cast_to, options)
    headers = {name: value for name, value in (options.headers or {}).items() if type(value) is str}
    request = client._client.build_request("POST", client._prepare_url(options.url), headers=headers)
    http = sys.modules[type(request).__module__.partition(".")[0]]  # httpx or httpx2
    if outcome.value is None:
        assert outcome.failure is not None
        raise _client_error(outcome.failure, api, client, http, request)
    if stream:
        body = {**options.json_data, **(options.extra_json or {})}
        usage_apart = bool(mapping(body.get("stream_options")).get("include_usage"))
        chunks = streams.events(api, outcome.value, usage_apart=usage_apart, is_whole=not outcome.failure)
    else:
        chunks = iter([json.dumps(outcome.value).encode()])
    # A whole reply with a failure is one that `parse` rejected, as it will again.
    fails = stream or not any(map(outcome.value.get, ("choices", "output", "content")))

    class Content(http.SyncByteStream, http.AsyncByteStream):  # type: ignore[misc, name-defined]
        def __iter__(self) -> Iterator[bytes]:
            yield from chunks
            if fails:
                outcome.raise_failure()

        async def __aiter__(self) -> AsyncIterator[bytes]:
            for chunk in chunks:
                yield chunk
            if fails:
                await outcome.wait_if_cancelled()
                outcome.raise_failure()

    kind = "text/event-stream" if stream else "application/json"
    response = http.Response(200, headers={"content-type": kind}, stream=Content(), request=request)
    return response, {"cast_to": cast_to, "options": options, "stream": stream, "stream_cls": stream_cls}


def _client_error(failure: RaisedException, api: str, client: Any, http: Any, request: Any) -> BaseException:
    body = failure.get("body")
    if type(status := failure.get("status")) is not int:
        error = restore_exception(failure)
        if failure["module"].partition(".")[0] in ("openai", "anthropic"):
            vars(error)["request"] = request
        return error
    if api != "messages" and type(body) is dict:
        body = {"error": body}  # the openai client keeps only what is under this key
    content = {"text": body} if type(body) is str else {"json": body}
    response = http.Response(status, request=request, **content)
    return client._make_status_error(failure["message"], body=body, response=response)  # type: ignore[no-any-return]
