"""Our own meter provider, and the thread that sends its metrics."""

from collections.abc import Sequence
from typing import Any

from opentelemetry.exporter.otlp.proto.common.metrics_encoder import encode_metrics
from opentelemetry.sdk.metrics import (
    AlignedHistogramBucketExemplarReservoir,
    ExemplarReservoir,
    MeterProvider,
)
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.metrics.view import View
from opentelemetry.sdk.resources import Resource

from turnspan._base.faults import contained
from turnspan._base.locks import Condition
from turnspan._base.threads import join_briefly, start_thread
from turnspan._deliver import sdk_compat
from turnspan._deliver.metrics import Metrics
from turnspan._deliver.otlp import console, sdk_options, targets
from turnspan._deliver.otlp.client import OtlpClient, cause
from turnspan._deliver.otlp.transport import Response
from turnspan._model import names


def _latest_exemplars(boundaries: Sequence[float] = (), **_: Any) -> ExemplarReservoir:
    """Keep the latest exemplar of each bucket. Without buckets, the SDK's default would draw on `random`."""
    return AlignedHistogramBucketExemplarReservoir(boundaries)


class _MeterProvider(sdk_compat.IgnoresForks, MeterProvider):
    """The SDK's meter provider, for one process."""


class MetricSender:
    """Sends `metrics` at intervals and on request. Unlike the SDK's reader, it tells if they arrived."""

    def __init__(self, resource: Resource) -> None:
        options = sdk_options.metric_options()
        self._client = OtlpClient("metrics") if targets.endpoint("metrics") else None
        self._is_printed = targets.is_printed("metrics")
        self._reader = InMemoryMetricReader(options.temporalities, options.aggregations)
        builder: Any = _latest_exemplars  # the SDK's type says a dict, but it passes keywords
        view = View(instrument_name="*", exemplar_reservoir_factory=lambda _: builder)
        provider = _MeterProvider(
            [self._reader], resource, options.exemplar_filter, shutdown_on_exit=False, views=[view]
        )
        self._provider = provider  # `Metrics` does not keep it alive
        self.metrics = Metrics(provider)
        self.metrics.count(names.METRIC_LOST_SPANS, (), 0)
        self._interval = options.interval
        self._changed = Condition()
        self._asked = self._sent = 0
        self._closed = False
        self._was_ever_taken = self._has_lost = False
        self.refusal: str | None = None  # why the latest export did not arrive whole
        self._thread = start_thread("metrics", self._work)

    def ask(self) -> None:
        """Have the metrics sent now, without waiting for them."""
        if self._client is not None:
            self._client.hurry()
        with self._changed:
            self._asked += 1
            self._changed.notify_all()

    def wait(self, timeout: float) -> bool:
        """Wait for the export that was last asked for. False if it is not done, or metrics were lost.

        A backend that has refused every export is taken to store only traces, and that is no loss.
        """
        with self._changed:
            asked = self._asked
            in_time = self._changed.wait_for(lambda: self._sent >= asked, timeout)
            has_lost, self._has_lost = self._has_lost, False
            if not in_time and self._client is not None and (outage := self._client.outage):
                self.refusal = cause(outage)
        return in_time and not has_lost

    def close(self) -> None:
        """End the thread, and send nothing more."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        if self._client is not None:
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
            response = Response("unanswered", "the exporter failed")
            with contained("the metric exporter"):
                response = self._export()
            refusal = None if response.kind == "accepted" else cause(response)
            with self._changed:
                self._was_ever_taken |= response.kind in ("accepted", "rejected")
                stores_only_traces = response.kind in ("status", "page") and not self._was_ever_taken
                self._has_lost |= refusal is not None and not stores_only_traces
                self._sent, self.refusal = asked, refusal
                self._changed.notify_all()
        if self._client is not None:
            self._client.close()

    def _export(self) -> Response:
        response = Response("accepted")
        if (data := self._reader.get_metrics_data()) is not None:
            if self._is_printed:
                response = console.show(data.to_json())
            if self._client is not None:
                response = self._client.send(encode_metrics(data))
        return response
