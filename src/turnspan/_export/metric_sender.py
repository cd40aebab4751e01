"""Our own meter provider, and the thread that sends its metrics."""

import os
import threading
from collections.abc import Sequence
from typing import Any

from opentelemetry.exporter.otlp.proto.common.metrics_encoder import encode_metrics
from opentelemetry.sdk.metrics import (
    AlignedHistogramBucketExemplarReservoir,
    ExemplarReservoir,
    Histogram,
    MeterProvider,
    ObservableCounter,
)
from opentelemetry.sdk.metrics.export import AggregationTemporality, InMemoryMetricReader
from opentelemetry.sdk.metrics.view import Aggregation, ExponentialBucketHistogramAggregation, View
from opentelemetry.sdk.resources import Resource

from turnspan._export import otlp, sdk_compat
from turnspan._export.client import OtlpClient
from turnspan._export.metrics import Metrics
from turnspan._faults import contained
from turnspan._model import names
from turnspan._threads import join_briefly, start_thread
from turnspan._version import VERSION

# For each temporality preference, those of our two kinds of instrument that it makes deltas.
_DELTAS: dict[str, tuple[type, ...]] = {"delta": (Histogram, ObservableCounter), "lowmemory": (Histogram,)}


def _preference(name: str) -> str:
    return os.environ.get(f"OTEL_EXPORTER_OTLP_METRICS_{name}", "").strip().lower()


def _make_reader() -> InMemoryMetricReader:
    """Make a reader with the temporality and the kind of histogram that the standard variables ask for."""
    deltas = _DELTAS.get(_preference("TEMPORALITY_PREFERENCE"), ())
    aggregations: dict[type, Aggregation] = {}
    if _preference("DEFAULT_HISTOGRAM_AGGREGATION") == "base2_exponential_bucket_histogram":
        aggregations[Histogram] = ExponentialBucketHistogramAggregation()
    return InMemoryMetricReader(dict.fromkeys(deltas, AggregationTemporality.DELTA), aggregations)


def _latest_exemplars(boundaries: Sequence[float] = (), **_: Any) -> ExemplarReservoir:
    """Keep the latest exemplar of each bucket. Without buckets, the SDK's default would draw on `random`."""
    return AlignedHistogramBucketExemplarReservoir(boundaries)


class MetricSender:
    """Sends `metrics` at intervals and on request. Unlike the SDK's reader, it tells if they arrived."""

    def __init__(self, resource: Resource) -> None:
        self._client = OtlpClient("metrics")
        self._reader = _make_reader()
        builder: Any = _latest_exemplars  # the SDK's type says a dict, but it passes keywords
        view = View(instrument_name="*", exemplar_reservoir_factory=lambda _: builder)
        provider = MeterProvider([self._reader], resource, shutdown_on_exit=False, views=[view])
        self.metrics = Metrics(provider.get_meter(names.SCOPE, VERSION))
        self.metrics.count(names.METRIC_LOST_SPANS, (), 0)
        self._interval = otlp.interval("OTEL_METRIC_EXPORT_INTERVAL", 60_000)
        self._changed = threading.Condition()
        self._asked = self._sent = 0
        self._closed = False
        self.is_failing = False
        self._thread = start_thread("metrics", self._work)

    def ask(self) -> None:
        """Have the metrics sent now, without waiting for them."""
        with self._changed:
            self._asked += 1
            self._changed.notify_all()

    def wait(self, timeout: float) -> None:
        """Wait for the export that was last asked for. `is_failing` then says how it went."""
        with self._changed:
            asked = self._asked
            if not self._changed.wait_for(lambda: self._sent >= asked, timeout):
                self.is_failing = True

    def close(self) -> None:
        """End the thread, and send nothing more."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._client.stop_retrying()
        join_briefly(self._thread)

    def _work(self) -> None:
        sdk_compat.suppress_instrumentation()
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._closed or self._sent < self._asked, self._interval)
                if self._closed:
                    break
                asked = self._asked
            delivered = False
            with contained("the metric exporter"):
                data = self._reader.get_metrics_data()
                delivered = data is None or self._client.send(encode_metrics(data))
            with self._changed:
                self._sent, self.is_failing = asked, not delivered
                self._changed.notify_all()
        self._client.close()
