"""Starting and ending our own background threads."""

import contextvars
import threading
from collections.abc import Callable

_JOIN_SECONDS = 0.1


def start_thread(name: str, target: Callable[[], object]) -> threading.Thread:
    """Start a daemon thread. Its context is empty, so it does not inherit the run that first needed it."""
    thread = threading.Thread(target=target, name=f"turnspan-{name}", daemon=True)
    contextvars.Context().run(thread.start)
    return thread


def join_briefly(thread: threading.Thread | None) -> None:
    """Wait for a thread that was told to stop. One that is held up by a slow backend ends by itself."""
    if thread is not None and thread is not threading.current_thread():
        thread.join(_JOIN_SECONDS)
