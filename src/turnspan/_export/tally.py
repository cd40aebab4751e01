"""Histograms summed in plain lists, for our own exporter: the SDK takes ten times as long over each value."""

import time
from bisect import bisect_left
from typing import Any

from opentelemetry.metrics import Meter
from opentelemetry.sdk.metrics import Exemplar
from opentelemetry.sdk.metrics.export import AggregationTemporality, Histogram, HistogramDataPoint, Metric

from turnspan._export.metrics import HISTOGRAMS, Labels, Metrics
from turnspan._export.spans import OpenSpan
from turnspan._faults import report

# Each of these asks for something that only the SDK's own histograms do.
SDK_VARIABLES = (
    "OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE",
    "OTEL_EXPORTER_OTLP_METRICS_DEFAULT_HISTOGRAM_AGGREGATION",
    "OTEL_METRICS_EXEMPLAR_FILTER",
)


class _Series:
    __slots__ = ("bounds", "counts", "exemplars", "highest", "lowest", "start", "total")

    def __init__(self, bounds: list[float], first: float) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.exemplars: dict[int, tuple[float, int, Any]] = {}  # the latest in each bucket
        self.total: float = 0
        self.lowest = self.highest = first
        self.start = time.time_ns()

    def point(self, labels: Labels, now: int) -> HistogramDataPoint:
        exemplars = [
            Exemplar({}, value, at or now, ids.span_id, ids.trace_id)
            for value, at, ids in self.exemplars.values()
            if ids.trace_flags.sampled
        ]
        self.exemplars = {}
        counts = tuple(self.counts)
        summary = (sum(counts), self.total, counts, self.bounds, self.lowest, self.highest)
        return HistogramDataPoint(
            {key: value or "" for key, value in labels}, self.start, now, *summary, exemplars
        )


class TalliedMetrics(Metrics):
    def __init__(self, meter: Meter) -> None:
        super().__init__(meter)
        self._tallies: dict[str, dict[Labels, _Series]] = {name: {} for name in HISTOGRAMS}

    def record(self, name: str, labels: Labels, value: float, span: OpenSpan) -> None:
        try:
            key = (self._bounded.get(labels) or self._bound(labels))[0]
            with self._lock:
                series = self._tallies[name].get(key)
                if series is None:
                    series = self._tallies[name][key] = _Series(HISTOGRAMS[name][2], value)
                bucket = bisect_left(series.bounds, value)
                series.counts[bucket] += 1
                series.exemplars[bucket] = (value, span.data.end, span.ids)
                series.total += value
                if value < series.lowest:
                    series.lowest = value
                elif value > series.highest:
                    series.highest = value
        except Exception as error:
            report("recording metrics", error)

    def histograms(self) -> list[Metric]:
        now, found = time.time_ns(), []
        with self._lock:
            for name, (unit, summary, _) in HISTOGRAMS.items():
                if points := [series.point(labels, now) for labels, series in self._tallies[name].items()]:
                    found.append(
                        Metric(name, summary, unit, Histogram(points, AggregationTemporality.CUMULATIVE))
                    )
        return found
