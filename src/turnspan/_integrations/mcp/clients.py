"""The patch that makes mcp's `call_tool` a tool."""

import functools
import inspect
from typing import Any

from turnspan._base.faults import contained
from turnspan._base.patching import Patches, when_imported
from turnspan._integrations.mcp import propagation
from turnspan._runs import active
from turnspan._wrap import call_hooks
from turnspan._wrap.decorators import mcp_opener


def _patch_call_tool(class_name: str, patches: Patches, module: Any) -> None:
    kind = getattr(module, class_name)
    original, opener = inspect.getattr_static(kind, "call_tool"), mcp_opener(None)
    takes_trace = class_name == "ClientSession" and "meta" in inspect.signature(original).parameters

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


def install(patches: Patches) -> None:
    """Patch mcp's clients, now or when they are imported."""
    when_imported(patches, "mcp.client.session", functools.partial(_patch_call_tool, "ClientSession"))
    # mcp 2's `Client` calls its session again each time the server wants input. All that is one action.
    when_imported(patches, "mcp.client.client", functools.partial(_patch_call_tool, "Client"))
