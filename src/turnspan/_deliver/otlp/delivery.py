"""A span processor whose queue is bounded in bytes, and whose flush says whether every span arrived."""

import shlex
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor

from turnspan._base.faults import contained, warn_once
from turnspan._base.locks import Condition
from turnspan._base.threads import Thread, join_briefly, start_thread
from turnspan._deliver import sdk_compat
from turnspan._deliver.otlp import sdk_options
from turnspan._deliver.otlp.batches import BATCH_BYTES, span_bytes
from turnspan._deliver.otlp.client import OtlpClient, cause
from turnspan._deliver.otlp.console import ConsoleClient
from turnspan._deliver.otlp.transport import Response
from turnspan._deliver.otlp.undelivered import Receipts, UndeliveredSpans, span_id_of

QUEUE_BYTES = 64 * 1024 * 1024

Client = OtlpClient | ConsoleClient


class Delivery(SpanProcessor):
    """Queues finished spans and sends them in batches from one thread.

    `on_loss` gets each count that did not arrive, and those spans are kept on disk under `folder`.
    With `make_receipts`, the ids of those that did arrive are noted.
    """

    def __init__(
        self,
        make_client: Callable[[], Client],
        on_loss: Callable[[int], None],
        folder: Path | None = None,
        make_receipts: Callable[[], Receipts | None] = lambda: None,
    ) -> None:
        self._make_client = make_client
        self._folder = folder
        self._make_receipts = make_receipts
        self._on_loss = on_loss
        self._delay, self._batch_spans, self._most_spans = sdk_options.queue_options()
        self._begin_process()
        self._client: Client | None = make_client()  # now, so that `instrument` reports on the variables

    def after_fork(self) -> None:
        """Forget the queue and the connection, which are the parent's."""
        self._client = None
        self._begin_process()

    def _begin_process(self) -> None:
        self._thread: Thread | None = None
        self._changed = Condition()
        self._queue: deque[tuple[ReadableSpan, int]] = deque()
        self._sending: list[ReadableSpan] = []
        self._on_disk = None if self._folder is None else UndeliveredSpans(self._folder)
        self._receipts = self._make_receipts()
        self._bytes = 0
        # Counts of spans: those ever queued, those done with, and those that a flush waits for.
        self._accepted = self._settled = self._wanted = 0
        self._lost = self._lost_at_flush = self._lost_and_told = 0
        self._causes_told: set[object] = set()
        self._latest_cause: str | None = None
        self._is_closing = self._closed = False
        self._has_failed = False

    @property
    def is_failing(self) -> bool:
        """Whether there is an outage, or the latest export or flush failed."""
        return self._has_failed or (self._client is not None and self._client.outage is not None)

    def on_end(self, span: ReadableSpan) -> None:
        """Queue a span. If that overfills the queue, its newest spans go to disk."""
        size = span_bytes(span)
        with self._changed:
            if self._closed:
                return
            if self._bytes + size <= QUEUE_BYTES and len(self._queue) != self._most_spans:
                self._queue.append((span, size))
                self._bytes += size
                self._accepted += 1
                if len(self._queue) == self._batch_spans or self._bytes - size < BATCH_BYTES <= self._bytes:
                    self._changed.notify_all()
                return
            overflow = [span]
            # Many at once, or each span would be a file of its own.
            for _ in range(min(len(self._queue) // 4, self._batch_spans) if self._on_disk else 0):
                newest, size = self._queue.pop()
                overflow.append(newest)
                self._bytes -= size
                self._settled += 1
            self._lose(len(overflow))
        self._keep(overflow)
        warn_once("full queue", f"the queue is full, so new spans are not being sent. {self._advice()}")

    def start(self) -> None:
        """Start the thread that sends."""
        self._thread = start_thread("spans", self._work)

    def force_flush(self, timeout_millis: int = 30000) -> bool:
        """Send what is queued. False if time ran out, or if any span was lost since the last flush."""
        if self._client is not None:
            self._client.hurry()
        with self._changed:
            self._wanted = wanted = self._accepted
            self._changed.notify_all()
            in_time = self._changed.wait_for(lambda: self._settled >= wanted, timeout_millis / 1000)
            whole, self._lost_at_flush = self._lost == self._lost_at_flush, self._lost
            self._has_failed |= not in_time
        return in_time and whole

    def copy_to_disk(self) -> None:
        """Store unsent spans in case the process is killed. Each copy is removed on delivery."""
        if self._on_disk is not None:
            with contained("keeping undelivered spans"):
                self._on_disk.copy(self._waiting())

    def close(self, timeout: float) -> None:
        """Flush, keep what is left on disk, end the thread, and warn of all that did not arrive."""
        if self._closed:
            return
        deadline, self._is_closing = time.monotonic() + timeout, True
        # Writing takes time too, and whoever is ending the process may not wait beyond the timeout.
        self.force_flush(int(timeout * 1000 / 3))
        self.copy_to_disk()
        self.force_flush(int(max(deadline - time.monotonic(), 0) * 1000))
        with self._changed:
            if undelivered := self._accepted - self._settled:
                self._lose(undelivered)
            self._closed = True
            self._changed.notify_all()
        if self._client is not None:
            if (outage := self._client.outage) is not None:
                self._latest_cause = cause(outage)
            self._client.stop_retrying()
        self.copy_to_disk()
        if self._on_disk is not None:
            self._on_disk.keep_copies()
        self._queue.clear()
        join_briefly(self._thread)
        if self._lost > self._lost_and_told or (self._on_disk is not None and self._on_disk.kept):
            why = f" ({self._latest_cause})" if self._latest_cause else " in all"
            warn_once("lost spans", f"{self._lost} spans could not be delivered{why}. {self._advice()}")

    def _waiting(self) -> list[ReadableSpan]:
        with self._changed:
            return [*self._sending, *(span for span, _ in self._queue)]

    def _keep(self, spans: list[ReadableSpan]) -> None:
        if self._on_disk is not None:
            with contained("keeping undelivered spans"):
                self._on_disk.keep(spans)

    def _advice(self) -> str:
        advice, on_disk = "`turnspan doctor` tests the endpoint.", self._on_disk
        if on_disk is not None and on_disk.problem is not None:
            advice += f" Some could not be kept in {on_disk.folder} ({on_disk.problem})."
        if on_disk is not None and on_disk.kept:
            command = f"turnspan export --journal {shlex.quote(str(self._folder))}"
            advice += f" {on_disk.kept} are kept in {on_disk.folder}, and `{command}` sends them."
        return advice

    def _lose(self, count: int) -> None:
        self._lost += count
        self._on_loss(count)

    def _is_due(self) -> bool:
        full = len(self._queue) >= self._batch_spans or self._bytes >= BATCH_BYTES
        return self._closed or full or (self._settled < self._wanted)

    def _work(self) -> None:
        sdk_compat.suppress_instrumentation()
        while True:
            with self._changed:
                self._changed.wait_for(self._is_due, self._delay)
                if self._closed:
                    break
                self._sending, size = self._next_batch()  # a local would keep sent spans through the wait
            if self._sending:
                self._export(self._sending, size)
        if self._client is not None:
            self._client.close()

    def _next_batch(self) -> tuple[list[ReadableSpan], int]:
        batch: list[ReadableSpan] = []
        total = 0
        while self._queue and len(batch) < self._batch_spans:
            if batch and total + self._queue[0][1] > BATCH_BYTES:
                break
            span, size = self._queue.popleft()
            batch.append(span)
            total += size
        return batch, total

    def _export(self, batch: list[ReadableSpan], size: int) -> None:
        """Send a batch, however long that takes. It keeps its room in the queue until then."""
        with contained("the exporter"):
            self._client = self._client or self._make_client()
            for count, response in self._client.send_spans(batch):
                part, batch = batch[:count], batch[count:]
                self._settle(part, response, freed_bytes=0 if batch else size)
        if batch:
            self._settle(batch, Response("unanswered", "the exporter failed"), freed_bytes=size)

    def _settle(self, spans: list[ReadableSpan], response: Response, freed_bytes: int) -> None:
        """Account for spans that will not be sent again, and warn of the first loss from each cause."""
        lost, kind = response.lost(len(spans)), (response.kind, response.status)
        if self._receipts is not None and response.kind == "accepted":
            self._receipts.add(map(span_id_of, spans))
        if self._closed:
            return
        if not response.is_final:
            self._keep(spans)
        self._sending = self._sending[len(spans) :]
        if self._on_disk is not None and self._on_disk.has_copies:
            self._on_disk.drop_copies(self._waiting())
        if lost:
            self._latest_cause = cause(response)
        if lost and not self._is_closing and kind not in self._causes_told:
            self._causes_told.add(kind)
            self._lost_and_told += lost
            warn_once(
                f"lost spans {kind}",
                f"{lost} spans could not be delivered ({self._latest_cause}). More may follow, and "
                f"react.lost_spans counts them. {self._advice()}",
            )
        with self._changed:
            if self._closed:
                return
            self._bytes -= freed_bytes
            self._settled += len(spans)
            self._has_failed = not response.is_final
            if lost:
                self._lose(lost)
            self._changed.notify_all()
