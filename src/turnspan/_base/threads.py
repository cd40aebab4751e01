"""Starting and ending our own background threads.

They are native threads that `threading` does not list. gevent would make a `threading.Thread` a greenlet,
which blocks the program at each write to disk and lives on in a forked child. One that was started before
gevent's patches would fail as it ended.
"""

import contextvars
import os
import sys
import time
from collections import deque
from collections.abc import Callable
from weakref import WeakMethod

from turnspan._base.gevent import (
    main_hub,
    native_thread_id,
    own_thread_ids,
    sleep_without_yielding,
    start_native_thread,
)
from turnspan._base.locks import Condition, Event

_JOIN_SECONDS = 0.1
_MOST_JOBS = 256
_PAUSE_SECONDS = 0.00005

_current: "contextvars.ContextVar[Thread | None]" = contextvars.ContextVar("turnspan thread", default=None)


class Thread:
    """One of our background threads. It does not keep the process from exiting."""

    def __init__(self, name: str) -> None:
        self.name = f"turnspan-{name}"
        self._ended = Event()
        self._hub = main_hub()
        self._process = os.getpid()

    def is_alive(self) -> bool:
        return self._process == os.getpid() and not self._ended.is_set()

    def join(self, timeout: float | None = None) -> None:
        """Wait for it to end, for at most `timeout` seconds."""
        if self.is_alive():
            self._ended.wait(timeout)

    def _run(self, target: Callable[[], object]) -> None:
        _current.set(self)
        own_thread_ids.add(native_thread_id())
        try:
            target()
        finally:
            self._ended.set()
            own_thread_ids.discard(native_thread_id())


def start_thread(name: str, target: Callable[[], object]) -> Thread:
    """Start a thread. Its context is empty, so it does not inherit the run that first needed it."""
    thread = Thread(name)
    contextvars.Context().run(start_native_thread, contextvars.Context().run, (thread._run, target))
    return thread


def join_briefly(thread: Thread | None) -> None:
    """Wait for a thread that was told to stop. One that is held up by a slow backend ends by itself."""
    if thread is not None and thread is not _current.get():
        thread.join(_JOIN_SECONDS)


class DelayedJobs:
    """A thread that calls each method `delay` seconds after it was added, if its object is still alive."""

    def __init__(self, name: str, delay: float) -> None:
        self._name, self._delay = name, delay
        self._jobs: deque[tuple[float, WeakMethod[Callable[[], None]]]] = deque()
        self._changed = Condition()
        self._is_stopped = False
        self._thread: Thread | None = None

    def add(self, method: Callable[[], None]) -> bool:
        """Add a job. False if the thread has stopped or is too far behind."""
        with self._changed:
            if self._is_stopped or len(self._jobs) >= _MOST_JOBS:
                return False
            try:
                self._thread = self._thread or start_thread(self._name, self._work)
            except RuntimeError:  # the interpreter is exiting
                return False
            self._jobs.append((time.monotonic() + self._delay, WeakMethod(method)))
            self._changed.notify_all()
        return True

    def stop(self) -> None:
        """End the thread, and drop the jobs that it has not begun."""
        with self._changed:
            self._is_stopped = True
            self._changed.notify_all()
        join_briefly(self._thread)

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._jobs or self._is_stopped)
                if self._is_stopped:
                    return
                due, job = self._jobs.popleft()
            # Even a late job pauses, or an event loop would wait 5 ms for the GIL after each system call.
            sleep_without_yielding(max(due - time.monotonic(), _PAUSE_SECONDS))
            if method := job():
                method()
                del method  # or it would keep its object alive until the next job


def call_program(job: Callable[[], object]) -> None:
    """From one of our threads, do a job that calls the program's code, such as its span processors.

    Under gevent the job runs in a greenlet of the main thread, the only one that may use its sockets.
    """
    thread = _current.get()
    if thread is None or thread._hub is None:
        job()
        return
    done = Event()

    def run() -> None:
        try:
            if thread.is_alive():  # a forked child inherits the hub's callbacks
                job()
        finally:
            done.set()

    thread._hub.loop.run_callback_threadsafe(sys.modules["gevent"].spawn, run)
    done.wait()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=own_thread_ids.clear)
