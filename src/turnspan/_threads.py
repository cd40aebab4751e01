"""Starting our own background threads."""

import contextvars
import threading
from collections.abc import Callable


def start_thread(name: str, target: Callable[[], object]) -> threading.Thread:
    """Start a daemon thread. Its context is empty, so it does not inherit the run that first needed it."""
    thread = threading.Thread(target=target, name=f"turnspan-{name}", daemon=True)
    contextvars.Context().run(thread.start)
    return thread
