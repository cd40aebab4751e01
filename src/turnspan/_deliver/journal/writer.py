"""The sink that keeps the journal: a bounded queue in front of one background thread."""

import os
import time
import weakref
from collections import deque
from collections.abc import Collection, Mapping
from pathlib import Path

from turnspan._base import faults
from turnspan._base.locks import Condition, Event
from turnspan._base.threads import Thread, join_briefly, start_thread
from turnspan._deliver.journal import late_scores
from turnspan._deliver.journal.appender import Appender
from turnspan._deliver.journal.process import describe_process
from turnspan._deliver.journal.signing import SigningKey
from turnspan._model.entries import AttributeValue, Entry
from turnspan._model.scores import LateScore

QUEUE_BYTES = 64 * 1024 * 1024
_SPAN_BYTES = 2048  # a span's attributes and evidence, roughly
_GATHER_SECONDS = 0.1  # waking once for many entries costs the agent less than waking for each
_RETRY_SECONDS = 1.0
_WRITE_BYTES = 256 * 1024


class _LostEntries:
    """A marker in the queue, which counts the entries that were turned away there."""

    entries = 0


class _FlushRequest:
    """A `flush` or a `close` that waits for the thread."""

    def __init__(self, *, seal: bool) -> None:
        self.seal = seal
        self.stored = False
        self.done = Event()


class JournalWriter:
    """Appends entries to the journal in `directory`. See `Sink` for its methods."""

    def __init__(
        self,
        directory: str | Path,
        *,
        resource: Mapping[str, AttributeValue],
        content: Collection[str],
        signing_key: str | Path | None = None,
    ) -> None:
        self._directory = Path(directory).absolute()  # the program may change its working directory
        self._resource = dict(resource)
        self._content = tuple(content)
        self._key = SigningKey(Path(signing_key)) if signing_key else None
        self._appender: Appender | None = None
        self._reset()
        _writers.add(self)

    def _reset(self) -> None:
        if self._appender is not None:
            self._appender.release_file()
        self._appender = None
        # Re-entrant, because a finalizer can end a run on a thread that is already in here.
        self._lock = self._changed = Condition()
        self._queue: deque[tuple[Entry | LateScore | _LostEntries, int]] = deque()
        self._queued_bytes = 0
        self._requests: list[_FlushRequest] = []
        self._thread: Thread | None = None
        self._idle = False
        self._lost_since_flush = False

    def set_resource(self, resource: Mapping[str, AttributeValue]) -> None:
        """Describe a forked child by its own resource. Call it before the child's first `write`."""
        self._resource = dict(resource)

    def write(self, entry: Entry | LateScore) -> None:
        weight = _weigh(entry) if isinstance(entry, Entry) else _SPAN_BYTES
        with self._lock:
            accepted = self._queued_bytes < QUEUE_BYTES
            if accepted:
                self._queue.append((entry, weight))
                self._queued_bytes += weight
            else:
                self._count_loss()
            if self._thread is None:
                self._start_thread()
            elif self._idle or self._queued_bytes - weight < QUEUE_BYTES // 8 <= self._queued_bytes:
                self._idle = False
                self._changed.notify_all()
        if not accepted:
            self._warn("it cannot keep up, so entries are being dropped; the journal records how many")

    def flush(self, timeout: float) -> bool:
        return self._ask(_FlushRequest(seal=False), timeout)

    def close(self, timeout: float) -> None:
        """Seal the open segment. A later `write` opens another."""
        thread = self._thread
        if self._ask(_FlushRequest(seal=True), timeout):
            join_briefly(thread)
        else:
            self._warn("some entries were not stored before it was closed")

    def _count_loss(self) -> None:
        last = self._queue[-1][0] if self._queue else None
        if not isinstance(last, _LostEntries):
            last = _LostEntries()
            self._queue.append((last, 0))
        last.entries += 1
        self._lost_since_flush = True

    def _warn(self, what: str) -> None:
        faults.warn_once("journal", f"the journal in {self._directory} is incomplete: {what}.")

    def _start_thread(self) -> bool:
        try:
            self._thread = start_thread("journal", self._work)
        except RuntimeError:  # Python 3.12 starts no thread once it is exiting
            self._thread = None
        return self._thread is not None

    def _ask(self, request: _FlushRequest, timeout: float) -> bool:
        with self._lock:
            if self._thread is None and not self._queue and not self._has_open_segment():
                return True
            self._requests.append(request)
            if self._thread is None and not self._start_thread():
                self._serve()
            self._changed.notify_all()
        return request.done.wait(timeout) and request.stored

    def _has_open_segment(self) -> bool:
        return self._appender is not None and self._appender.seconds_left is not None

    def _work(self) -> None:
        healthy = True
        while True:
            with self._lock:
                if healthy and not self._queue and not self._requests:
                    seconds_left = self._appender.seconds_left if self._appender else None
                    if seconds_left is None:
                        self._thread = None
                        return
                    self._idle = True
                    self._changed.wait(seconds_left)
                    self._idle = False
                if not self._requests and not (healthy and self._queued_bytes >= QUEUE_BYTES // 8):
                    self._changed.wait(_GATHER_SECONDS if healthy else _RETRY_SECONDS)
            healthy = self._serve()

    def _serve(self) -> bool:
        """Store what is queued now and answer those who wait for it. False if the disk refused."""
        with self._lock:
            requests, self._requests = self._requests, []
            count = len(self._queue)
        stored = False
        with faults.contained("writing the journal"):
            try:
                self._store(count, seal=any(request.seal for request in requests))
                stored = True
            except OSError as error:
                self._warn(
                    f"it cannot be written ({error.strerror}). The agent is not affected, and entries "
                    f"wait in memory, up to {QUEUE_BYTES >> 20} MiB, in case that changes"
                )
        with self._lock:
            for request in requests:
                request.stored = stored and not self._lost_since_flush
                request.done.set()
            if requests:
                self._lost_since_flush = False
        return stored

    def _store(self, count: int, *, seal: bool) -> None:
        if self._appender is None:
            process = describe_process(self._resource, self._content)
            self._appender = Appender(self._directory, process, self._key)
        appender = self._appender
        appender.restart_if_deleted()
        appender.store()
        with self._lock:
            batch = list(self._queue)[:count]
        superseded = _superseded([item for item, _ in batch])
        del batch  # so that each entry is freed once it is stored
        for position in range(count):
            if appender.seconds_left == 0:
                appender.seal()
            with self._lock:
                item, weight = self._queue.popleft()
                self._queued_bytes -= weight
            if position not in superseded:
                self._add(appender, item)
            if appender.unwritten_bytes >= _WRITE_BYTES:
                appender.store()
        if seal or appender.seconds_left == 0:
            appender.seal()
        else:
            appender.store()

    def _add(self, appender: Appender, item: Entry | LateScore | _LostEntries) -> None:
        if isinstance(item, _LostEntries):
            appender.add("loss", {"time": time.time_ns(), "entries": item.entries})
            return
        with faults.contained("encoding a journal entry"):
            if isinstance(item, LateScore):
                appender.add(late_scores.RECORD_TYPE, late_scores.encode(item))
            else:
                appender.add_entry(item)
            return
        appender.add("loss", {"time": time.time_ns(), "entries": 1})
        self._lost_since_flush = True


def _superseded(batch: list[Entry | LateScore | _LostEntries]) -> set[int]:
    """Return the positions of the action entries whose span a later entry of the batch holds too."""
    positions: dict[tuple[str, int], int] = {}
    superseded = set()
    for position, item in enumerate(batch):
        if isinstance(item, Entry):
            for span in item.spans:
                if (earlier := positions.pop((item.run_id, span.span_id), None)) is not None:
                    superseded.add(earlier)
            if item.kind == "action":
                positions[item.run_id, item.spans[0].span_id] = position
    return superseded


def _weigh(entry: Entry) -> int:
    """Estimate the memory that an entry holds, without walking all of it."""
    weight = _SPAN_BYTES * len(entry.spans)
    for span in entry.spans:
        for value in span.content.values():
            if isinstance(value, str):
                weight += len(value)
                continue
            for message in value:
                for part in message.get("parts", (message,)) if isinstance(message, dict) else ():
                    text = (part.get("content") or part.get("response")) if isinstance(part, dict) else part
                    weight += len(text) if isinstance(text, str) else 256
    return weight


_writers: "weakref.WeakSet[JournalWriter]" = weakref.WeakSet()


def _after_fork() -> None:
    # What is queued is the parent's to write. The child starts a chain of its own.
    for writer in _writers:
        writer._reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
