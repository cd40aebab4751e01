"""LangGraph's own name for a conversation, which is the same in every process that resumes it."""

import sys


def current_thread_id() -> str | None:
    """The `thread_id` of the graph that is running here, if the program uses LangGraph."""
    if (get_config := getattr(sys.modules.get("langgraph.config"), "get_config", None)) is None:
        return None
    try:
        thread_id = get_config().get("configurable", {}).get("thread_id")
    except RuntimeError:  # no graph is running
        return None
    return None if thread_id is None else str(thread_id)
