"""A span processor whose queue is bounded in bytes and whose flush tells the truth."""

import threading
from collections import deque
from collections.abc import Callable

from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor

from turnspan._export import otlp, sdk_compat
from turnspan._export.batches import BATCH_BYTES, BATCH_SPANS, encode, span_bytes
from turnspan._export.client import OtlpClient
from turnspan._faults import contained, warn_once
from turnspan._threads import join_briefly, start_thread

QUEUE_BYTES = 64 * 1024 * 1024
_DELAY_MILLISECONDS = 1000


class Delivery(SpanProcessor):
    """Queues finished spans and sends them in batches from one thread. `on_loss` gets each count lost."""

    def __init__(self, on_loss: Callable[[int], None]) -> None:
        self._on_loss = on_loss
        self._delay = otlp.interval("OTEL_BSP_SCHEDULE_DELAY", _DELAY_MILLISECONDS)
        self._begin_process()
        self._client: OtlpClient | None = OtlpClient("traces")  # now, so that a bad variable raises

    def after_fork(self) -> None:
        """Forget the queue and the connection, which are the parent's."""
        self._client = None
        self._begin_process()

    def _begin_process(self) -> None:
        self._thread: threading.Thread | None = None
        self._changed = threading.Condition(threading.RLock())
        self._queue: deque[tuple[ReadableSpan, int]] = deque()
        self._bytes = 0
        self._accepted = self._settled = self._wanted = 0
        self._lost = self._lost_at_flush = 0
        self._closed = False
        self.is_failing = False

    def on_end(self, span: ReadableSpan) -> None:
        """Queue a sampled span, or count it as lost if the queue is full."""
        if not span.context.trace_flags.sampled:
            return
        size = span_bytes(span)
        with self._changed:
            if self._closed:
                return
            if self._bytes + size > QUEUE_BYTES:
                self._lose(1)
                return
            self._queue.append((span, size))
            self._bytes += size
            self._accepted += 1
            if len(self._queue) == BATCH_SPANS or self._bytes - size < BATCH_BYTES <= self._bytes:
                self._changed.notify_all()

    def start(self) -> None:
        """Start the thread that sends."""
        self._thread = start_thread("spans", self._work)

    def force_flush(self, timeout_millis: int = 30000) -> bool:
        """Send what is queued. False if time ran out, or if any span was lost since the last flush."""
        with self._changed:
            self._wanted = wanted = self._accepted
            self._changed.notify_all()
            in_time = self._changed.wait_for(lambda: self._settled >= wanted, timeout_millis / 1000)
            whole, self._lost_at_flush = self._lost == self._lost_at_flush, self._lost
            self.is_failing |= not in_time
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
        if self._client is not None:
            self._client.stop_retrying()
        join_briefly(self._thread)
        if self._lost:
            warn_once(
                "lost spans",
                f"{self._lost} spans could not be delivered. `turnspan doctor` tests the endpoint; "
                "with a journal, `turnspan export` sends them later.",
            )

    def _lose(self, count: int) -> None:
        self._lost += count
        self._on_loss(count)

    def _is_due(self) -> bool:
        full = len(self._queue) >= BATCH_SPANS or self._bytes >= BATCH_BYTES
        return self._closed or full or (self._settled < self._wanted)

    def _work(self) -> None:
        sdk_compat.suppress_instrumentation()
        while True:
            with self._changed:
                self._changed.wait_for(self._is_due, self._delay)
                if self._closed:
                    break
                batch, size = self._next_batch()
            if not batch:
                continue
            delivered = self._export(batch)
            with self._changed:
                self._bytes -= size
                self._settled += len(batch)
                self.is_failing = not delivered
                if not (delivered or self._closed):
                    self._lose(len(batch))
                self._changed.notify_all()
                # A server would not hear of it before exit. A short script is told once, then.
                tell_now = not delivered and not self._closed and self._settled > self._wanted
            if tell_now:
                warn_once(
                    "losing spans",
                    f"{len(batch)} spans could not be delivered, and more may follow: react.lost_spans "
                    "counts them. `turnspan doctor` tests the endpoint.",
                )
        if self._client is not None:
            self._client.close()

    def _next_batch(self) -> tuple[list[ReadableSpan], int]:
        batch: list[ReadableSpan] = []
        total = 0
        while (
            self._queue
            and len(batch) < BATCH_SPANS
            and not (batch and total + self._queue[0][1] > BATCH_BYTES)
        ):
            span, size = self._queue.popleft()
            batch.append(span)
            total += size
        return batch, total

    def _export(self, batch: list[ReadableSpan]) -> bool:
        with contained("the exporter"):
            self._client = self._client or OtlpClient("traces")
            return self._client.send(encode(batch))
        return False
