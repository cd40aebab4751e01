"""Work that is put in order under a run's lock, and done after that lock is released."""

import time
from collections.abc import Callable
from contextvars import ContextVar

from turnspan._base.faults import contained
from turnspan._base.locks import Lock

MOST_PUT_OFF = 2048  # jobs, over all runs. Past that, each thread does its own.

is_writing = ContextVar("turnspan is writing spans", default=False)


class Backlog:
    """The outboxes whose jobs are left for a thread of ours, so that the agent does not wait for them."""

    def __init__(self) -> None:
        self._waiting: dict[Outbox, None] = {}
        self._jobs = 0  # roughly, since threads add to it unlocked

    def take(self, outbox: "Outbox", jobs: int) -> bool:
        """Take on an outbox that has so many new jobs. False if there is no room."""
        if self._jobs >= MOST_PUT_OFF:
            return False
        self._jobs += jobs
        self._waiting[outbox] = None
        return True

    def work_off(self) -> None:
        """Do the jobs that have been left."""
        for outbox in list(self._waiting):
            self._waiting.pop(outbox, None)
            outbox.drain()
        self._jobs = 0


class Outbox:
    """Runs jobs in order, one at a time, without making a thread wait for another's job.

    Writing a span calls the user's redactor, rules and span processors, which may block or call a tool.
    """

    __slots__ = ("_jobs", "_new_jobs", "_working", "backlog")

    def __init__(self, backlog: Backlog | None = None) -> None:
        self.backlog = backlog  # only while no code of the user's can tell when a job is done
        self._jobs: list[Callable[[], None]] = []
        self._new_jobs = 0
        self._working = Lock()

    def add(self, job: Callable[[], None]) -> None:
        """Queue a job for the next `hand_on`."""
        self._jobs.append(job)
        self._new_jobs += 1

    def hand_on(self) -> None:
        """Leave the queued jobs to the backlog, or else do them."""
        jobs, self._new_jobs = self._new_jobs, 0
        if self._jobs and not (self.backlog is not None and self.backlog.take(self, jobs)):
            self.drain()

    def drain(self) -> None:
        """Do the queued jobs. If some thread is doing them already, leave them to it."""
        while self._jobs and self._working.acquire(blocking=False):
            token = is_writing.set(True)
            try:
                while self._jobs:
                    with contained("writing a span"):
                        self._jobs.pop(0)()
            finally:
                is_writing.reset(token)
                self._working.release()

    def wait(self, timeout: float) -> bool:
        """Wait for another thread to finish the jobs, and do any that it left. False if time runs out."""
        deadline = time.monotonic() + timeout
        while self._working.acquire(timeout=max(deadline - time.monotonic(), 0)):
            self._working.release()
            if not self._jobs:
                return True
            self.drain()
        return False
