"""`Recorder`: the queue of a run's records, and the one place from which they are written."""

import time
from collections.abc import Callable
from contextvars import Context, ContextVar, copy_context

from turnspan._base.faults import contained
from turnspan._base.locks import Lock
from turnspan._base.threads import DelayedJobs
from turnspan._record import chat_span, records, run_span, tool_span, turn_span
from turnspan._record.writer import RunWriter
from turnspan._turns.states import RunKind

MOST_WAITING = 64  # records of one run. Past that, the program's thread writes them.
# A span processor on the background thread may need a lock that the waiting thread holds.
_WAIT_SECONDS = 2.0

is_writing = ContextVar("turnspan is writing spans", default=False)


class Recorder:
    """Writes a run's records in order, as spans, metrics and journal entries.

    Records wait until the run asks its model, and are written in the `background` meanwhile. They never wait
    past a moment at which the program may be done with the run. With no `background`, they do not wait.

    Writing calls the user's redactor, rules and span processors, which may block or call a tool. So `add`
    only queues, and is the one method that may be called under the run's lock.
    """

    __slots__ = (
        "__weakref__",
        "_background",
        "_is_due",
        "_is_in_background",
        "_queue",
        "_writer",
        "_writing",
        "may_wait",
    )

    def __init__(self, writer: RunWriter, background: DelayedJobs | None = None) -> None:
        self.may_wait, self._background = background is not None, background
        self._writer = writer
        self._queue: list[tuple[records.Record | Callable[[], None], Context | None]] = []
        self._writing = Lock()
        self._is_due = self._is_in_background = False

    def add(self, record: records.Record | Callable[[], None]) -> None:
        """Queue a record, or a function to call once the records before it are written."""
        if isinstance(record, records.RunEnded):
            self.may_wait = False
        # A span processor may read the program's context variables.
        self._queue.append((record, copy_context() if self.may_wait else None))

    def hand_on(self) -> None:
        """Write the queued records, unless they may wait: only a wrapped run is sure to show its end."""
        is_wrapped = self._writer.identity.kind is RunKind.WRAPPED
        if not (self.may_wait and is_wrapped) or len(self._queue) > MOST_WAITING:
            self.write_queued()

    def write_meanwhile(self) -> None:
        """Have the queued records written while the program waits, as it is about to for its model."""
        if self._queue:
            self._is_due = True
            if not (self.may_wait and self._background and self._background.add(self._write_in_background)):
                self.write_queued()

    def write_queued(self) -> None:
        """Write the queued records. If another thread of the program's is doing so, leave them to it."""
        self._write_all()
        if self._is_in_background and not is_writing.get():
            self.wait_until_written(_WAIT_SECONDS)

    def _write_in_background(self) -> None:
        self._is_in_background = True
        try:
            if self.may_wait:
                self._write_all()
        finally:
            self._is_in_background = False

    def _write_all(self) -> None:
        while self._queue and self._writing.acquire(blocking=False):
            try:
                while self._queue:
                    record, context = self._queue.pop(0)
                    if context is None:
                        self._write_contained(record)
                    else:
                        context.run(self._write_contained, record)
                self._is_due = False
            finally:
                self._writing.release()

    def _write_contained(self, record: records.Record | Callable[[], None]) -> None:
        token = is_writing.set(True)
        try:
            with contained("writing a span"):
                self._write(record)
        finally:
            is_writing.reset(token)

    def _write(self, record: records.Record | Callable[[], None]) -> None:
        writer = self._writer
        match record:
            case records.CallEnded():
                chat_span.write_call(writer, record)
                for call in record.end.provider_calls:
                    tool_span.write_provider_call(writer, record.placement.turn, call)
            case records.ToolEnded():
                tool_span.write_wrapped_tool(writer, record)
            case records.TurnClosed():
                turn_span.write_turn(writer, record)
            case records.UsageReported():
                chat_span.write_reported_usage(writer, record)
            case records.ToolJoinedTurn():
                writer.move_into(record.turn, record.span)
            case records.RunEnded():
                run_span.write_run(writer, record)
            case _:
                record()

    def journal_now(self, record: records.ToolStarted | records.ToolEnded) -> None:
        """Fill in a tool's span and give the journal a copy, ahead of the queue, in case the process dies."""
        if isinstance(record, records.ToolStarted):
            if self._is_due or self._is_in_background:  # the turns before this one go first
                self.write_queued()
            with contained("recording a tool's start"):
                tool_span.journal_start(self._writer, record)
        else:
            with contained("recording a tool's end"):
                tool_span.journal_end(self._writer, record)

    def wait_until_written(self, timeout: float) -> bool:
        """Wait for another thread's writing, and write any records that it left. False if time runs out."""
        deadline = time.monotonic() + timeout
        while self._writing.acquire(timeout=max(deadline - time.monotonic(), 0)):
            self._writing.release()
            if not self._queue:
                return True
            self._write_all()
        return False
