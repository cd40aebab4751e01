"""LangGraph's own name for a conversation, which is the same in every process that resumes it."""

import sys
from typing import Any


def _config() -> dict[str, Any]:
    if (get_config := getattr(sys.modules.get("langgraph.config"), "get_config", None)) is None:
        return {}
    try:
        return dict(get_config())
    except RuntimeError:  # no graph is running
        return {}


def current_thread_id() -> str | None:
    """The `thread_id` of the graph that is running here, if the program uses LangGraph."""
    thread_id = _config().get("configurable", {}).get("thread_id")
    return None if thread_id is None else str(thread_id)


def thread_of_tool_node() -> str | None:
    """That id, if the node that is running is the one that carries out the model's calls."""
    node = _config().get("metadata", {}).get("langgraph_node")
    return current_thread_id() if "tool" in str(node).lower() else None
