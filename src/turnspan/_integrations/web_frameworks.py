"""Following the streamed responses of web frameworks, none of which is imported here.

The program keeps the very same response. Only its body is replaced, through the framework's public attribute.
"""

import copy
import functools
import io
import itertools
import sys
import weakref
from collections.abc import Sized
from contextlib import nullcontext
from typing import Any

from turnspan._base.patching import Patches, when_imported
from turnspan._runs.carrying import Origin, carry_async, carry_if_needed, is_anything_in_force
from turnspan._runs.runtime import Runtime
from turnspan._wrap import lazy_results
from turnspan._wrap.bodies import AsyncBody, Body
from turnspan._wrap.call_hooks import CallHooks, abandon
from turnspan._wrap.lazy_results import OpenBody

# By the response's id: the calls that wait for its body, the innermost agent's first.
_waiting: dict[int, list[CallHooks]] = {}
_task_origins: "weakref.WeakKeyDictionary[Any, Origin]" = weakref.WeakKeyDictionary()


def _follow(response: Any, open_body: OpenBody) -> bool:
    """If this is a web response, have its streamed body, if any, run in the hooks that `open_body` gives."""
    for module, name, follow_kind in _FRAMEWORKS:
        if issubclass(type(response), getattr(sys.modules.get(module), name, ())):
            follow_kind(response, open_body)
            return True
    return False


def _wait_for(response: Any, hooks: CallHooks) -> CallHooks:
    if id(response) not in _waiting:
        weakref.finalize(response, _waiting.pop, id(response), None).atexit = False
    _waiting.setdefault(id(response), []).append(hooks)
    return hooks


def _follow_starlette(response: Any, open_body: OpenBody) -> None:
    if hasattr(body := getattr(response, "body_iterator", None), "__aiter__"):
        response.body_iterator = AsyncBody(_wait_for(response, open_body()), body)
    for name in ("data_sender_callable", "client_close_handler_callable"):  # of sse-starlette
        if (function := getattr(response, name, None)) is not None:
            setattr(response, name, carry_async(function))
    # A list of tasks may still be added to, and each of its tasks knows where it was made.
    task = getattr(response, "background", None)
    if task is not None and not hasattr(task, "tasks") and task not in _task_origins:
        response.background = carry_async(task)


def _follow_werkzeug(response: Any, open_body: OpenBody) -> None:
    body = response.response
    # A server may send a file by itself, if it gets back the wrapper that it offered.
    is_wrapped_file = response.direct_passthrough and type(body).__name__.endswith("Wrapper")
    if not (isinstance(body, Sized | io.IOBase) or is_wrapped_file):
        response.response = Body(open_body(), body)


def _follow_django(response: Any, open_body: OpenBody) -> None:
    if getattr(response, "file_to_stream", None) is not None:
        return
    # The content refers to the response that gave it. Taken from a copy, it makes no cycle.
    content, hooks = copy.copy(response).streaming_content, _wait_for(response, open_body())
    # Nor does a chain, which has no `close` for the response to keep. Django closes the original itself.
    body = AsyncBody(hooks, content) if response.is_async else itertools.chain(Body(hooks, content))
    response.streaming_content = body


_FRAMEWORKS = (
    ("starlette.responses", "Response", _follow_starlette),
    ("werkzeug.wrappers.response", "Response", _follow_werkzeug),
    ("django.http.response", "StreamingHttpResponse", _follow_django),
)


def install(runtime: Runtime) -> None:
    """Patch the places where a framework is done with a response, or puts work off until it is."""
    patches = runtime.patches
    lazy_results.followers.append(_follow)
    patches.on_undo(lambda: lazy_results.followers.remove(_follow))
    when_imported(patches, "starlette.responses", functools.partial(_patch_sending, "StreamingResponse"))
    when_imported(patches, "sse_starlette.sse", functools.partial(_patch_sending, "EventSourceResponse"))
    when_imported(patches, "starlette.background", _patch_background_tasks)
    when_imported(patches, "werkzeug.wrappers.response", _patch_werkzeug)
    when_imported(patches, "django.http.response", _patch_django)


def _stop_waiting(response: Any) -> None:
    for hooks in _waiting.pop(id(response), ()):
        abandon(hooks)


def _patch_sending(class_name: str, patches: Patches, module: Any) -> None:
    """Starlette does not close a body whose client has gone, so the end of sending stands for that."""
    kind = getattr(module, class_name)
    original = kind.__call__

    @patches.replacing(kind, "__call__")
    async def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return await original(self, *args, **kwargs)
        finally:
            _stop_waiting(self)


def _patch_background_tasks(patches: Patches, module: Any) -> None:
    kind = module.BackgroundTask
    original_init, original_call = kind.__init__, kind.__call__

    @patches.replacing(kind, "__init__")
    def __init__(self: Any, /, *args: Any, **kwargs: Any) -> None:
        original_init(self, *args, **kwargs)
        if is_anything_in_force():
            _task_origins[self] = Origin()

    @patches.replacing(kind, "__call__")
    async def __call__(self: Any) -> Any:
        origin = _task_origins.get(self)
        with nullcontext() if origin is None else origin.in_force():
            return await original_call(self)


def _patch_werkzeug(patches: Patches, module: Any) -> None:
    original = module.Response.call_on_close

    @patches.replacing(module.Response, "call_on_close")
    def call_on_close(self: Any, func: Any) -> Any:
        original(self, carry_if_needed(func))
        return func


def _patch_django(patches: Patches, module: Any) -> None:
    original = module.HttpResponseBase.close

    @patches.replacing(module.HttpResponseBase, "close")
    def close(self: Any) -> Any:
        waiting = _waiting.get(id(self))
        try:
            with waiting[0].activation if waiting else nullcontext():  # the body's `finally` runs in here
                return original(self)
        finally:
            _stop_waiting(self)
