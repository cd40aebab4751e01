"""A span processor whose queue is bounded in bytes and whose flush tells the truth."""

import logging
import os
import random
import sys
import threading
from collections import deque
from collections.abc import Callable

from opentelemetry import context as otel_context
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult

from turnspan._export import encoding
from turnspan._export.otlp import BATCH_BYTES, BATCH_SPANS, span_bytes
from turnspan._faults import logger, report, warn_once
from turnspan._text.sanitizer import fix_surrogates
from turnspan._threads import start_thread

QUEUE_BYTES = 64 * 1024 * 1024
_DELAY_MILLISECONDS = 1000


class _Hush(logging.Filter):
    """The stock exporters log every retry. On our threads, one warning of ours says it all."""

    def filter(self, record: logging.LogRecord) -> bool:
        if not (record.threadName or "").startswith("turnspan-"):
            return True
        logger.debug("turnspan: the exporter says: %s", record.getMessage())
        return False


_HUSH = _Hush()


def tame_exporters() -> None:
    for name, module in list(sys.modules.items()):
        if name.startswith("opentelemetry.exporter."):
            for key, value in list(vars(module).items()):
                if type(value) is logging.Logger:
                    value.addFilter(_HUSH)
                elif value is random:
                    # They draw a jitter at every export, which would change a seeded program's numbers.
                    setattr(module, key, random.SystemRandom())


def without_tracing(job: Callable[[], None]) -> Callable[[], None]:
    """With HTTP instrumentation on, each export would otherwise make a span to export."""

    def run() -> None:
        otel_context.attach(otel_context.set_value(otel_context._SUPPRESS_INSTRUMENTATION_KEY, True))
        job()

    return run


def milliseconds(variable: str, default: float) -> float:
    """In seconds. As in the SDK, a value that cannot be read leaves the default."""
    try:
        return max(float(os.environ.get(variable) or default), 1.0) / 1000
    except ValueError:
        return default / 1000


class Delivery(SpanProcessor):
    def __init__(self, make_exporter: Callable[[], SpanExporter], on_loss: Callable[[int], None]) -> None:
        self._make_exporter = make_exporter
        self._on_loss = on_loss
        self._delay = milliseconds("OTEL_BSP_SCHEDULE_DELAY", _DELAY_MILLISECONDS)
        self.after_fork()
        self._exporter: SpanExporter | None = make_exporter()
        tame_exporters()

    def after_fork(self) -> None:
        self._exporter = None  # its connection is the parent's
        self._changed = threading.Condition(threading.RLock())
        self._queue: deque[tuple[ReadableSpan, int]] = deque()
        self._bytes = 0
        self._accepted = self._settled = self._wanted = 0
        self._lost = self._lost_at_flush = 0
        self._started = self._closed = False
        self.is_failing = False

    def on_end(self, span: ReadableSpan) -> None:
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
        if not self._started:
            self._started = True
            start_thread("spans", without_tracing(self._work))

    def force_flush(self, timeout_millis: int = 30000) -> bool:
        """False if time ran out, or if any span was lost since the last flush."""
        with self._changed:
            self._wanted = wanted = self._accepted
            self._changed.notify_all()
            in_time = self._changed.wait_for(lambda: self._settled >= wanted, timeout_millis / 1000)
            whole, self._lost_at_flush = self._lost == self._lost_at_flush, self._lost
            self.is_failing |= not in_time
        return in_time and whole

    def close(self, timeout: float) -> None:
        self.force_flush(int(timeout * 1000))
        with self._changed:
            if undelivered := self._accepted - self._settled:
                self._lose(undelivered)
            self._closed = True
            self._queue.clear()
            self._changed.notify_all()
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
        if self._exporter is not None:
            self._exporter.shutdown()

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
        try:
            for span in batch:
                if span.instrumentation_scope is None or span.instrumentation_scope.name != "turnspan":
                    _mend_in_place(span)
            self._exporter = self._exporter or self._make_exporter()
            encoding.use_for(self._exporter)
            return self._exporter.export(encoding.Batch(batch)) is SpanExportResult.SUCCESS
        except OSError:  # older exporters raise when the connection fails
            return False
        except Exception as error:
            report("the exporter", error)
            return False


def _mend_in_place(span: ReadableSpan) -> None:
    """Other instrumentation's spans share our batches, which one lone surrogate would lose."""
    span._name = fix_surrogates(span.name)
    if span.status.description:
        span._status = type(span.status)(span.status.status_code, fix_surrogates(span.status.description))
    for event in span.events:
        event._name = fix_surrogates(event.name)
