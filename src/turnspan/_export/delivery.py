"""A span processor whose queue is bounded in bytes and whose flush tells the truth."""

from collections import deque
from collections.abc import Callable

from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor

from turnspan._export import sdk_compat, sdk_options
from turnspan._export.batches import BATCH_BYTES, span_bytes
from turnspan._export.client import OtlpClient, cause
from turnspan._export.console import ConsoleClient
from turnspan._export.transport import Response
from turnspan._faults import contained, warn_once
from turnspan._locks import Condition
from turnspan._threads import Thread, join_briefly, start_thread

QUEUE_BYTES = 64 * 1024 * 1024
_ADVICE = "`turnspan doctor` tests the endpoint; with a journal, `turnspan export` sends them later."

Client = OtlpClient | ConsoleClient


class Delivery(SpanProcessor):
    """Queues finished spans and sends them in batches from one thread. `on_loss` gets each count lost."""

    def __init__(self, make_client: Callable[[], Client], on_loss: Callable[[int], None]) -> None:
        self._make_client = make_client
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
        self._bytes = 0
        self._accepted = self._settled = self._wanted = 0
        self._lost = self._lost_at_flush = self._lost_and_told = 0
        self._causes_told: set[object] = set()
        self._closed = False
        self._has_failed = False

    @property
    def is_failing(self) -> bool:
        """Whether there is an outage, or the latest export or flush failed."""
        return self._has_failed or (self._client is not None and self._client.outage is not None)

    def on_end(self, span: ReadableSpan) -> None:
        """Queue a sampled span, or count it as lost if the queue is full."""
        if not span.context.trace_flags.sampled:
            return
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
            self._lose(1)
        warn_once("full queue", f"the queue is full, so new spans are lost until it has room. {_ADVICE}")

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

    def close(self, timeout: float) -> None:
        """Flush, count what is left as lost, end the thread, and warn once of the total lost."""
        self.force_flush(int(timeout * 1000))
        with self._changed:
            if undelivered := self._accepted - self._settled:
                self._lose(undelivered)
            self._closed = True
            self._queue.clear()
            self._changed.notify_all()
        outage = None
        if self._client is not None:
            outage = self._client.outage
            self._client.stop_retrying()
        join_briefly(self._thread)
        if self._lost > self._lost_and_told:
            why = f" ({cause(outage)})" if outage else " in all"
            warn_once("lost spans", f"{self._lost} spans could not be delivered{why}. {_ADVICE}")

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
                batch, size = self._next_batch()
            if batch:
                self._export(batch, size)
        if self._client is not None:
            self._client.close()

    def _next_batch(self) -> tuple[list[ReadableSpan], int]:
        batch: list[ReadableSpan] = []
        total = 0
        while (
            self._queue
            and len(batch) < self._batch_spans
            and not (batch and total + self._queue[0][1] > BATCH_BYTES)
        ):
            span, size = self._queue.popleft()
            batch.append(span)
            total += size
        return batch, total

    def _export(self, batch: list[ReadableSpan], size: int) -> None:
        """Send a batch, however long that takes. It keeps its room in the queue until then."""
        left = len(batch)
        with contained("the exporter"):
            self._client = self._client or self._make_client()
            for count, response in self._client.send_spans(batch):
                left -= count
                self._settle(count, response, freed_bytes=0 if left else size)
        if left:
            self._settle(left, Response("unanswered", "the exporter failed"), freed_bytes=size)

    def _settle(self, count: int, response: Response, freed_bytes: int) -> None:
        """Account for spans that will not be sent again, and warn of the first loss from each cause."""
        lost, kind = response.lost(count), (response.kind, response.status)
        if lost and not self._closed and kind not in self._causes_told:
            self._causes_told.add(kind)
            self._lost_and_told += lost
            warn_once(
                f"lost spans {kind}",
                f"{lost} spans could not be delivered ({cause(response)}). More may follow, and "
                f"react.lost_spans counts them. {_ADVICE}",
            )
        with self._changed:
            if self._closed:
                return
            self._bytes -= freed_bytes
            self._settled += count
            self._has_failed = lost > 0 and response.kind not in ("rejected", "too_large")
            if lost:
                self._lose(lost)
            self._changed.notify_all()
