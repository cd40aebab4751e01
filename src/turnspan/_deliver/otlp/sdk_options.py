"""The standard variables that shape our own providers. The SDK would raise at a bad value of some."""

from typing import Any, NamedTuple

from opentelemetry.sdk import metrics
from opentelemetry.sdk.metrics.export import AggregationTemporality
from opentelemetry.sdk.metrics.view import Aggregation, ExponentialBucketHistogramAggregation
from opentelemetry.sdk.trace import SpanLimits, sampling

from turnspan._deliver.otlp import variables
from turnspan._deliver.otlp.batches import BATCH_SPANS

_SAMPLERS = ("always_on", "always_off", "traceidratio")
_COUNT_LIMIT = 128
# For each temporality preference, the kinds of instrument that report deltas.
_DELTAS: dict[str, tuple[type, ...]] = {
    "cumulative": (),
    "delta": (metrics.Histogram, metrics.ObservableCounter),
    "lowmemory": (metrics.Histogram,),
}
_HISTOGRAMS = ("explicit_bucket_histogram", "base2_exponential_bucket_histogram")
_EXEMPLAR_FILTERS: dict[str, Any] = {
    "trace_based": metrics.TraceBasedExemplarFilter,
    "always_on": metrics.AlwaysOnExemplarFilter,
    "always_off": metrics.AlwaysOffExemplarFilter,
}


class QueueOptions(NamedTuple):
    """What the `OTEL_BSP_*` variables say of the queue of spans."""

    delay: float  # in seconds
    batch_spans: int
    most_spans: int | None


class MetricOptions(NamedTuple):
    """How metrics are gathered, and how often they are sent."""

    interval: float  # in seconds
    temporalities: dict[type, AggregationTemporality]
    aggregations: dict[type, Aggregation]
    exemplar_filter: metrics.ExemplarFilter


def queue_options() -> QueueOptions:
    most = variables.count("OTEL_BSP_MAX_QUEUE_SIZE", least=1)
    batch = variables.count("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", least=1) or BATCH_SPANS
    return QueueOptions(variables.interval("OTEL_BSP_SCHEDULE_DELAY", 1), min(batch, most or batch), most)


def metric_options() -> MetricOptions:
    preference = variables.choice("OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE", _DELTAS)
    histogram = variables.choice("OTEL_EXPORTER_OTLP_METRICS_DEFAULT_HISTOGRAM_AGGREGATION", _HISTOGRAMS)
    exemplars = variables.choice("OTEL_METRICS_EXEMPLAR_FILTER", _EXEMPLAR_FILTERS)
    return MetricOptions(
        variables.interval("OTEL_METRIC_EXPORT_INTERVAL", 60),
        dict.fromkeys(_DELTAS[preference or "cumulative"], AggregationTemporality.DELTA),
        {metrics.Histogram: ExponentialBucketHistogramAggregation()} if histogram == _HISTOGRAMS[1] else {},
        _EXEMPLAR_FILTERS[exemplars or "trace_based"](),
    )


def sampler() -> sampling.Sampler:
    known = [*_SAMPLERS, *(f"parentbased_{name}" for name in _SAMPLERS)]
    name = variables.choice("OTEL_TRACES_SAMPLER", known) or "parentbased_always_on"
    root: sampling.Sampler = sampling.ALWAYS_OFF if name.endswith("always_off") else sampling.ALWAYS_ON
    if name.endswith("traceidratio"):
        share = variables.number("OTEL_TRACES_SAMPLER_ARG", "a number from 0 to 1", most=1)
        root = sampling.TraceIdRatioBased(1.0 if share is None else share)
    return sampling.ParentBased(root) if name.startswith("parentbased_") else root


def span_limits() -> SpanLimits:
    def limit(name: str, default: int) -> int:
        value = variables.count(f"OTEL_{name}_LIMIT")
        return default if value is None else value

    attributes = limit("ATTRIBUTE_COUNT", _COUNT_LIMIT)
    length = limit("ATTRIBUTE_VALUE_LENGTH", SpanLimits.UNSET)
    return SpanLimits(
        max_attributes=attributes,
        max_events=limit("SPAN_EVENT_COUNT", _COUNT_LIMIT),
        max_links=limit("SPAN_LINK_COUNT", _COUNT_LIMIT),
        max_span_attributes=limit("SPAN_ATTRIBUTE_COUNT", attributes),
        max_event_attributes=limit("EVENT_ATTRIBUTE_COUNT", attributes),
        max_link_attributes=limit("LINK_ATTRIBUTE_COUNT", attributes),
        max_attribute_length=length,
        max_span_attribute_length=limit("SPAN_ATTRIBUTE_VALUE_LENGTH", length),
    )
