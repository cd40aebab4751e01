"""The openai client's fetching of a background response, which ends the call that queued it."""

import functools
from types import ModuleType
from typing import Any, cast

from turnspan._base.faults import contained
from turnspan._base.patching import Patches, when_imported
from turnspan._base.steps import Steps, run_steps, run_steps_async
from turnspan._integrations.clients import httpx_responses
from turnspan._model.records import frozen
from turnspan._read.formats import openai_responses, server_sent_events
from turnspan._read.formats.wire import json_body, mapping
from turnspan._runs import background, dispatch, scope
from turnspan._runs.model_call import ModelCall
from turnspan._runs.runtime import Runtime
from turnspan._wrap.requests.response_body import ResponseBody
from turnspan._wrap.requests.stream_reader import StreamReader

MODULES = ("openai.resources.responses.responses", "openai.resources.beta.responses.responses")
_METHODS = ("retrieve", "cancel")
PATCH_POINTS = tuple(f"{MODULES[0]}:{kind}Responses.{name}" for kind in ("", "Async") for name in _METHODS)


def install(runtime: Runtime) -> None:
    for name in MODULES:
        for method in _METHODS:
            when_imported(runtime.patches, name, functools.partial(_patch, runtime, method))


def _patch(runtime: Runtime, method: str, patches: Patches, module: ModuleType) -> None:
    fetch, fetch_async = getattr(module.Responses, method), getattr(module.AsyncResponses, method)

    @patches.replacing(module.Responses, method)
    def traced(*args: Any, **options: Any) -> Any:
        return run_steps(_poll(runtime, functools.partial(fetch, *args, **options), is_async=False))

    @patches.replacing(module.AsyncResponses, method)
    async def traced_async(*args: Any, **options: Any) -> Any:
        send = functools.partial(fetch_async, *args, **options)
        return await run_steps_async(_poll(runtime, send, is_async=True))


def _poll(runtime: Runtime, send: functools.partial[Any], *, is_async: bool) -> Steps:
    """Fetch a response, and show it to the call that waits for it. Raises `Blocked` if that refuses it."""
    result, call = (yield send), None
    with contained("finding a background response's call"):
        reply_id, here = str(send.keywords.get("response_id") or send.args[1]), scope.live(start=False)
        if (run := here.run or dispatch.hinted_run(here)) is not None:
            run.end_streams(only_paused=True)  # the program may have just left this response's stream
        call = cast("ModelCall | None", background.call_awaiting(reply_id))
    if call is None:
        return result
    with contained("reading a reply", call.on_fault):
        raw = vars(result).get("http_response")
        if send.keywords.get("stream") is True or (raw is not None and not raw.is_closed):
            response = result.response if raw is None else raw
            reader = _reader(runtime, call, reply_id, response, is_framed=send.keywords.get("stream") is True)
            httpx_responses.attach(reader, response, is_async=is_async, by_frame=raw is None)
            reader.end_when_dropped(result if raw is None else raw)
        else:
            body = mapping(frozen(result)) if raw is None else json_body(raw.content)
            background.take(call, openai_responses.read_reply({**body, "background": True}))
    if call.refusal is not None:
        raise call.refusal
    return result


def _reader(
    runtime: Runtime, call: ModelCall, reply_id: str, response: Any, *, is_framed: bool
) -> StreamReader:
    framing = server_sent_events.FRAMING if is_framed else None
    body = ResponseBody(openai_responses.FORMAT, httpx_responses.head_of(response), framing)
    if is_framed:  # a stream that is resumed does not say again which response it is
        begun = {"id": reply_id, "status": "in_progress", "background": True}
        body.add(server_sent_events.frame({"type": "response.in_progress", "response": begun}))
    return StreamReader(call, body, runtime.runs.reaper.run_outside_gc)
