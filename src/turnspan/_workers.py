"""Which thread, task or greenlet is running, under whichever libraries the program has imported."""

import sys
import threading
import weakref
from contextlib import suppress
from typing import Any, NamedTuple

_per_thread = threading.local()


class Worker(NamedTuple):
    """One line of work. Two are equal only if they are the same: unlike an id, neither part is reused."""

    thread: object
    task: "weakref.ref[Any] | None"  # a task of asyncio or trio, or a greenlet
    is_coroutine: bool = False

    def needs(self, thread: object) -> bool:
        """Whether it stands still while that thread is blocked, as a task on the thread's event loop does."""
        return self.thread is thread and self.is_coroutine


def current_worker() -> Worker:
    """The thread and the task that are running now."""
    if (thread := getattr(_per_thread, "token", None)) is None:
        thread = _per_thread.token = object()
    task = _trio_task() or _asyncio_task()
    if task is not None:
        return Worker(thread, weakref.ref(task), is_coroutine=True)
    if getcurrent := getattr(sys.modules.get("greenlet"), "getcurrent", None):
        task = None if (greenlet := getcurrent()).parent is None else greenlet
    return Worker(thread, None if task is None else weakref.ref(task))


async def sleep(seconds: float) -> None:
    """Sleep on the event loop that is running, whether that is trio's or asyncio's."""
    if _trio_task() is None:
        import asyncio

        await asyncio.sleep(seconds)
    else:
        await sys.modules["trio"].sleep(seconds)


def _asyncio_task() -> Any:
    with suppress(KeyError, AttributeError, RuntimeError):  # not imported, half imported, or not running
        return sys.modules["asyncio"].current_task()
    return None


def _trio_task() -> Any:
    if "trio" in sys.modules:
        with suppress(AttributeError, RuntimeError):
            return sys.modules["trio"].lowlevel.current_task()
    return None
