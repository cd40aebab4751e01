"""Which thread, task or greenlet is running, and waiting in the way that its library needs."""

import importlib
import sys
import threading
import weakref
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, NamedTuple

from turnspan._base.gevent import yielding_greenlet

_per_thread = threading.local()


class Worker(NamedTuple):
    """A thread, and the task or greenlet on it. It holds objects, since ids can be reused."""

    thread: object
    task: "weakref.ref[Any] | None"  # a task of asyncio or trio, or a greenlet
    is_coroutine: bool = False

    def needs(self, thread: object) -> bool:
        """Whether blocking `thread` would also block this worker, as a task on its event loop."""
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


async def within(seconds: float, awaitable: Awaitable[Any], overdue: Callable[[], Exception]) -> Any:
    """Give the awaitable's result, or cancel it after `seconds` and raise what `overdue` makes."""
    if _trio_task() is not None:
        with sys.modules["trio"].move_on_after(seconds):
            return await awaitable
        raise overdue()
    import asyncio

    try:
        async with asyncio.timeout(seconds) as limit:
            return await awaitable
    except TimeoutError:
        if limit.expired():
            raise overdue() from None
        raise


def block_on(awaitable: Awaitable[Any]) -> Any:
    """Give the awaitable's result to sync code.

    It runs on a new loop of the caller's kind, on another thread, since this one may have a loop already.
    """
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    async def result() -> Any:
        return await awaitable

    uses_trio = _trio_task() is not None
    if not uses_trio and _is_trio_worker_thread():
        return sys.modules["trio"].from_thread.run(result)  # the program's own loop is free
    executor: Any = ThreadPoolExecutor
    if yielding_greenlet() is not None:  # a patched thread is a greenlet, and those share one running loop
        executor = importlib.import_module("gevent.threadpool").ThreadPoolExecutor
    job = (sys.modules["trio"].run, result) if uses_trio else (asyncio.run, result())
    with executor(1) as pool:
        return pool.submit(*job).result()


def _is_trio_worker_thread() -> bool:
    with suppress(KeyError, AttributeError, RuntimeError):
        sys.modules["trio"].from_thread.check_cancelled()
        return True
    return False


def _asyncio_task() -> Any:
    with suppress(KeyError, AttributeError, RuntimeError):  # not imported, half imported, or not running
        return sys.modules["asyncio"].current_task()
    return None


def _trio_task() -> Any:
    if "trio" in sys.modules:
        with suppress(AttributeError, RuntimeError):
            return sys.modules["trio"].lowlevel.current_task()
    return None
