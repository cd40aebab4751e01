"""The patch that makes mcp's `call_tool` a tool."""

import functools
import inspect
from typing import Any

from turnspan._base.faults import contained
from turnspan._base.patching import Patches
from turnspan._integrations.mcp import propagation
from turnspan._runs import active
from turnspan._runs.carrying import when_imported
from turnspan._wrap import call_hooks
from turnspan._wrap.decorators import mcp_opener


def _patch_call_tool(patches: Patches, kind: Any, *, sends: bool) -> None:
    original, opener = inspect.getattr_static(kind, "call_tool"), mcp_opener(None)
    takes_trace = sends and "meta" in inspect.signature(original).parameters

    @functools.wraps(original)
    async def call_tool(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        method = original.__get__(self, type(self))
        if (runtime := active.runtime) is None:
            return await method(*args, **kwargs)

        async def send() -> Any:
            if takes_trace:
                with contained("passing on the trace"):
                    kwargs["meta"] = propagation.with_trace(kwargs.get("meta"))
            return await method(*args, **kwargs)

        begin = functools.partial(opener, runtime, method, self, args, kwargs)
        return await call_hooks.call_deferred(begin, send, (), {})

    patches.replace(kind, "call_tool", call_tool)


def _patch_session(patches: Patches, module: Any) -> None:
    _patch_call_tool(patches, module.ClientSession, sends=True)


def _patch_client(patches: Patches, module: Any) -> None:
    """mcp 2's `Client` calls its session again each time the server wants input. All that is one action."""
    _patch_call_tool(patches, module.Client, sends=False)


def install(patches: Patches) -> None:
    """Patch mcp's clients, now or when they are imported."""
    when_imported(patches, "mcp.client.session", _patch_session)
    when_imported(patches, "mcp.client.client", _patch_client)
