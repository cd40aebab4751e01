"""LangGraph: the conversation that a graph is running, and its pauses for a person."""

import sys
from typing import Any

from turnspan._base.faults import contained
from turnspan._base.patching import Patches, when_imported
from turnspan._runs import active, graph_threads, pauses, scope
from turnspan._runs.runtime import Runtime


def _patch_interrupt(patches: Patches, module: Any) -> None:
    """The graph catches its own exception, so a pause is noticed when that is made."""
    original = module.GraphInterrupt.__init__

    @patches.replacing(module.GraphInterrupt, "__init__")
    def initialise(self: Any, /, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if (runtime := active.runtime) is not None:
            with contained("noting a pause"):
                pauses.note_pause(runtime.runs, scope.live())


def _config() -> dict[str, Any]:
    if (get_config := getattr(sys.modules.get("langgraph.config"), "get_config", None)) is None:
        return {}
    try:
        return dict(get_config())
    except RuntimeError:  # no graph is running
        return {}


def _thread_id() -> str | None:
    thread_id = _config().get("configurable", {}).get("thread_id")
    return None if thread_id is None else str(thread_id)


def _thread_of_tool_node() -> str | None:
    node = _config().get("metadata", {}).get("langgraph_node")
    return _thread_id() if "tool" in str(node).lower() else None


def install(runtime: Runtime) -> None:
    """Notice pauses, and give runs the `thread_id` of their graph."""
    when_imported(runtime.patches, "langgraph.errors", _patch_interrupt)
    runtime.patches.replace(graph_threads, "current_thread_id", _thread_id)
    runtime.patches.replace(graph_threads, "thread_of_tool_node", _thread_of_tool_node)
