"""`Recorder`: the queue of a run's records, and the one place from which they are written."""

import time
from collections.abc import Callable, Iterable
from contextvars import ContextVar

from turnspan._base.faults import contained
from turnspan._base.locks import Lock
from turnspan._record import chat_span, records, run_span, tool_span, turn_span
from turnspan._record.writer import RunWriter

MOST_WAITING = 2048  # records, over all runs. Past that, each thread writes its own.

is_writing = ContextVar("turnspan is writing spans", default=False)


class Recorder:
    """Writes a run's records in order, as spans, metrics and journal entries.

    Writing calls the user's redactor, rules and span processors, which may block or call a tool. So `add`
    only queues, and is the one method that may be called under the run's lock.
    """

    __slots__ = ("_queue", "_writer", "_writing", "may_wait")

    _waiting = 0  # approximate, since threads add to it without a lock

    def __init__(self, writer: RunWriter, *, may_wait: bool = False) -> None:
        # Whether the reaper's thread may do the writing. True only if that calls none of the user's code.
        self.may_wait = may_wait
        self._writer = writer
        self._queue: list[records.Record | Callable[[], None]] = []
        self._writing = Lock()

    def add(self, record: records.Record | Callable[[], None]) -> None:
        """Queue a record, or a function to call once the records before it are written."""
        self._queue.append(record)
        if self.may_wait:
            Recorder._waiting += 1

    def hand_on(self) -> None:
        """Write the queued records now, unless they may wait for the reaper's thread."""
        if self._queue and not (self.may_wait and Recorder._waiting <= MOST_WAITING):
            self.write_queued()

    def write_queued(self) -> None:
        """Write the queued records. If another thread is doing so, leave them to it."""
        while self._queue and self._writing.acquire(blocking=False):
            token = is_writing.set(True)
            try:
                while self._queue:
                    with contained("writing a span"):
                        self._write(self._queue.pop(0))
            finally:
                is_writing.reset(token)
                self._writing.release()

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
                self.may_wait = False  # the reaper will not come back for a call that outlives its run
                run_span.write_run(writer, record)
            case _:
                record()

    def journal_now(self, record: records.ToolStarted | records.ToolEnded) -> None:
        """Fill in a tool's span and give the journal a copy, ahead of the queue, in case the process dies."""
        if isinstance(record, records.ToolStarted):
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
            self.write_queued()
        return False

    @staticmethod
    def write_waiting(recorders: Iterable["Recorder"]) -> None:
        """Write the records that were left for the reaper's thread."""
        for recorder in recorders:
            if recorder.may_wait:
                recorder.write_queued()
        Recorder._waiting = 0
