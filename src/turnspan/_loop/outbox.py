"""Work that is put in order under a run's lock, and done after that lock is released."""

from collections.abc import Callable

from turnspan._faults import contained
from turnspan._locks import Lock
from turnspan._loop.pricing import price_table


class Outbox:
    """Runs jobs in order, one at a time, without making a thread wait for another's job.

    Writing a span calls the user's redactor, rules and span processors, which may block or call a tool.
    """

    __slots__ = ("_jobs", "_working")

    def __init__(self) -> None:
        self._jobs: list[Callable[[], None]] = []
        self._working = Lock()

    def add(self, job: Callable[[], None]) -> None:
        """Queue a job for the next `drain`, unless all writing is waiting for the price table."""
        if not price_table.take_job(job):
            self._jobs.append(job)

    def drain(self) -> None:
        """Do the queued jobs. If some thread is doing them already, leave them to it."""
        while self._jobs and self._working.acquire(blocking=False):
            try:
                while self._jobs:
                    with contained("writing a span"):
                        self._jobs.pop(0)()
            finally:
                self._working.release()

    def wait(self, timeout: float) -> bool:
        """Wait for another thread to finish the jobs, and do any that it left. False if time runs out."""
        if not self._working.acquire(timeout=max(timeout, 0)):
            return False
        self._working.release()
        self.drain()
        return True
