"""The providers that we make when an OTLP endpoint is set and the application has none."""

import contextlib
import os
import threading
import time
from typing import Any, cast

from opentelemetry import trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader, Metric, MetricExportResult
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.id_generator import IdGenerator

from turnspan._export import otlp
from turnspan._export.delivery import Delivery, milliseconds, tame_exporters, without_tracing
from turnspan._export.metrics import Metrics
from turnspan._export.resource import make_resource
from turnspan._export.spans import new_id
from turnspan._export.tally import SDK_VARIABLES, TalliedMetrics
from turnspan._faults import contained, warn_once
from turnspan._model import names
from turnspan._patching import Patches
from turnspan._threads import start_thread
from turnspan._version import VERSION


class PrivateIds(IdGenerator):
    """Makes span and trace ids without drawing on `random`, which the program may have seeded."""

    def generate_span_id(self) -> int:
        return new_id(64)

    def generate_trace_id(self) -> int:
        return new_id(128)


class MetricSender:
    def __init__(self, resource: Resource) -> None:
        self._exporter = exporter = otlp.metric_exporter()
        tame_exporters()
        self._reader = InMemoryMetricReader(exporter._preferred_temporality, exporter._preferred_aggregation)
        provider = MeterProvider([self._reader], resource, shutdown_on_exit=False)
        kind = Metrics if any(map(os.environ.get, SDK_VARIABLES)) else TalliedMetrics
        self.metrics = kind(provider.get_meter(names.SCOPE, VERSION))
        self.metrics.count(names.METRIC_LOST_SPANS, (), 0)
        self._interval = milliseconds("OTEL_METRIC_EXPORT_INTERVAL", 60_000)
        self._changed = threading.Condition()
        self._asked = self._sent = 0
        self._closed = False
        self.is_failing = False
        start_thread("metrics", without_tracing(self._work))

    def ask(self) -> None:
        with self._changed:
            self._asked += 1
            self._changed.notify_all()

    def wait(self, timeout: float) -> None:
        with self._changed:
            asked = self._asked
            if not self._changed.wait_for(lambda: self._sent >= asked, timeout):
                self.is_failing = True

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._closed or self._sent < self._asked, self._interval)
                if self._closed:
                    break
                asked = self._asked
            delivered = False
            # Older exporters raise when the connection fails.
            with contained("the metric exporter"), contextlib.suppress(OSError):
                if (data := self._reader.get_metrics_data()) is not None:
                    if isinstance(self.metrics, TalliedMetrics):
                        ours = data.resource_metrics[0].scope_metrics[0].metrics
                        cast("list[Metric]", ours).extend(self.metrics.histograms())
                    delivered = self._exporter.export(data) is MetricExportResult.SUCCESS
            with self._changed:
                self._sent, self.is_failing = asked, not delivered
                self._changed.notify_all()
        self._exporter.shutdown()


class DefaultProviders:
    def __init__(self, program_name: str) -> None:
        self._program_name = program_name
        self._resource = make_resource(program_name)
        self._delivery = Delivery(otlp.span_exporter, self._count_loss)
        self.tracer_provider = TracerProvider(
            resource=self._resource, shutdown_on_exit=False, id_generator=PrivateIds()
        )
        self.tracer_provider.add_span_processor(self._delivery)
        self._sends_metrics = otlp.endpoint("metrics") is not None
        self._sender: MetricSender | None = None
        self._lock = threading.Lock()

    @property
    def is_failing(self) -> bool:
        return self._delivery.is_failing

    def start(self, *, with_metrics: bool) -> Metrics | None:
        """Threads start on first use, since a forked child may never trace anything."""
        with self._lock:
            self._delivery.start()
            if with_metrics and self._sends_metrics and self._sender is None:
                self._sender = MetricSender(self._resource)
        return None if self._sender is None else self._sender.metrics

    def lend(self, patches: Patches) -> None:
        """Other instrumentation exports through us for as long as the application sets no provider.

        Setting the global provider would do the same, but for good: the application could no longer
        set its own.
        """
        original = vars(trace.ProxyTracer).get("_tracer")
        if not isinstance(original, property):
            warn_once("lend", "spans of other instrumentation need a global TracerProvider to be exported.")
            return
        lent: dict[tuple[str, str | None], trace.Tracer] = {}
        # A framework that traces itself has no other switch: without us it would export nothing.
        disabled = os.environ.get("OTEL_PYTHON_DISABLED_INSTRUMENTATIONS", "").replace(",", " ").split()

        def tracer_of(proxy: Any) -> Any:
            tracer = original.__get__(proxy)
            if tracer is not proxy._noop_tracer or proxy._instrumenting_module_name in disabled:
                return tracer
            key = (proxy._instrumenting_module_name, proxy._instrumenting_library_version)
            if key not in lent:
                lent[key] = self.tracer_provider.get_tracer(*key, proxy._schema_url)
            self.start(with_metrics=False)
            return lent[key]

        patches.replace(trace.ProxyTracer, "_tracer", property(tracer_of))

    def after_fork(self) -> None:
        self._lock, self._sender = threading.Lock(), None
        self._resource = make_resource(self._program_name)
        self._delivery.after_fork()

    def flush(self, timeout: float) -> bool:
        deadline, sender = time.monotonic() + timeout, self._sender
        if sender is not None:
            sender.ask()
        delivered = self._delivery.force_flush(int(timeout * 1000))
        if sender is not None and delivered:
            sender.wait(max(deadline - time.monotonic(), 0))
            self._warn_of_metrics(sender)
        return delivered

    def close(self, timeout: float) -> None:
        deadline, sender = time.monotonic() + timeout, self._sender
        if sender is not None:
            sender.ask()
        self._delivery.close(timeout * 0.9)
        if sender is not None:
            if self.is_failing:
                sender.ask()  # with the count of what was lost
            sender.wait(max(deadline - time.monotonic(), 0))
            sender.close()
            self._warn_of_metrics(sender)

    def _warn_of_metrics(self, sender: MetricSender) -> None:
        if sender.is_failing and not self.is_failing:
            warn_once(
                "metrics",
                "the endpoint took the spans but not the metrics. If it stores only traces, as Jaeger "
                "does, set OTEL_METRICS_EXPORTER=none.",
            )

    def _count_loss(self, count: int) -> None:
        if self._sender is not None:
            self._sender.metrics.count(names.METRIC_LOST_SPANS, (), count)
