"""One background thread, for what must end although the program will not come back to it."""

import gc
import queue
import threading
from collections.abc import Callable

from turnspan._faults import contained
from turnspan._threads import start_thread

_collecting_thread: int | None = None


def _watch_collector(phase: str, _: object) -> None:
    global _collecting_thread
    _collecting_thread = threading.get_ident() if phase == "start" else None


class Reaper:
    def __init__(self, sweep: Callable[[], None], interval: float) -> None:
        self._interval = interval
        self._sweep = sweep
        self._postponed: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._working = threading.RLock()
        self._stopped = threading.Event()
        self._started = False
        if _watch_collector not in gc.callbacks:
            gc.callbacks.append(_watch_collector)

    def start(self) -> None:
        if not self._started:
            self._started = True
            try:
                start_thread("reaper", self._work)
            except RuntimeError:  # the interpreter is exiting, and will end what is open
                self._started = False

    def stop(self) -> None:
        self._stopped.set()

    def run_outside_gc(self, job: Callable[[], None]) -> None:
        """Runs `job` now, unless this is the garbage collector, which may have interrupted any lock."""
        if _collecting_thread == threading.get_ident():
            self._postponed.put(job)
        else:
            with contained("ending a span"):
                job()

    def catch_up(self) -> None:
        with self._working:
            while not self._postponed.empty():
                with contained("ending a span"):
                    self._postponed.get()()

    def _work(self) -> None:
        while not self._stopped.wait(self._interval):
            self.catch_up()
            with contained("ending idle runs"):
                self._sweep()
