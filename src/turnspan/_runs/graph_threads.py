"""A framework's own id for a conversation, which is the same in every process that resumes it.

Without a framework there is none. `_integrations/langgraph.py` replaces both functions.
"""


def current_thread_id() -> str | None:
    """The id of the conversation that a graph is running here."""
    return None


def thread_of_tool_node() -> str | None:
    """That id, if the node that is running is the one that carries out the model's calls."""
    return None
