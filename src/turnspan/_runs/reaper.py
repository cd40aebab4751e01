"""The background thread that ends abandoned runs and streams, and writes the records that may wait."""

import gc
from collections import deque
from collections.abc import Callable

from turnspan._base.faults import contained
from turnspan._base.gevent import native_thread_id
from turnspan._base.locks import Event, RLock
from turnspan._base.threads import Thread, call_program, join_briefly, start_thread

_collecting_thread: int | None = None


def _note_collection(phase: str, _: object) -> None:
    global _collecting_thread
    _collecting_thread = native_thread_id() if phase == "start" else None


def watch_collector() -> None:
    """Keep track of when the garbage collector runs, which `Reaper.run_outside_gc` needs to know."""
    if _note_collection not in gc.callbacks:
        gc.callbacks.append(_note_collection)


def unwatch_collector() -> None:
    """Undo `watch_collector`."""
    global _collecting_thread
    if _note_collection in gc.callbacks:
        gc.callbacks.remove(_note_collection)
    _collecting_thread = None


class Reaper:
    """Calls `sweep` every `interval()` seconds, and runs the jobs that finalizers had to put off."""

    def __init__(self, sweep: Callable[[], None], interval: Callable[[], float]) -> None:
        self._interval = interval
        self._sweep = sweep
        self._postponed: deque[Callable[[], None]] = deque()
        self._working = RLock()
        self._stopped = Event()
        self._started = False
        self._thread: Thread | None = None

    def start(self) -> None:
        """Start the thread, unless it has been started."""
        if not self._started:
            self._started = True
            try:
                self._thread = start_thread("reaper", self._work)
            except RuntimeError:  # the interpreter is exiting, and will end what is open
                self._started = False

    def stop(self) -> None:
        """End the thread."""
        self._stopped.set()
        join_briefly(self._thread)

    def run_outside_gc(self, job: Callable[[], None]) -> None:
        """Run `job` now, or later if this is the garbage collector, which may have interrupted any lock."""
        if _collecting_thread == native_thread_id():
            self._postponed.append(job)
        else:
            with contained("ending a span"):
                job()

    def catch_up(self) -> None:
        """Run the jobs that were put off."""
        with self._working:
            while self._postponed:
                with contained("ending a span"):
                    self._postponed.popleft()()

    def _work(self) -> None:
        while not self._stopped.wait(self._interval()):
            call_program(self._tidy)

    def _tidy(self) -> None:
        self.catch_up()
        with contained("ending idle runs"):
            self._sweep()
