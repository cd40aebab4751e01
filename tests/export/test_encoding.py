"""Our quicker paths give what the SDK's own would."""

import random

import pytest
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import SpanLimits, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from support.loops import lookup, native_loop, opening
from support.model import Model
from support.wire import call

import turnspan
from turnspan._export import encoding
from turnspan._export.metrics import Metrics
from turnspan._export.spans import OpenSpan
from turnspan._export.tally import TalliedMetrics
from turnspan._model import names
from turnspan._model.entries import SpanData


def finished_spans(provider, loop):
    exporter = InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    turnspan.instrument(tracer_provider=provider)
    turnspan.agent(permissions=["read"])(loop)()
    return exporter.get_finished_spans()


def by_scope(request):
    (group,) = request.resource_spans
    spans = {span.span_id: (scope.scope, span) for scope in group.scope_spans for span in scope.spans}
    for _, span in spans.values():
        span.attributes.sort(key=lambda pair: pair.key)
    return group.resource, spans


def test_the_encoder():
    provider = TracerProvider(shutdown_on_exit=False)
    values = {"numbers": (1, 2), "empty": (), "bytes": b"x", "chinese": "长"}

    def annotate(order):
        trace.get_current_span().set_attribute("own", values.get(order, 0.5))
        provider.get_tracer("other").start_span("query").end()
        return {"error": "down"} if order == "fail" else lookup(order)

    model = Model(*[call("lookup", order=order) for order in ["1", "2", *values, "fail"]], "Done.")
    registry = {"lookup": turnspan.tool("lookup", requires=["read"])(annotate)}
    spans = finished_spans(provider, lambda: native_loop(model.client(), registry, stop=["a", "b"]))

    assert sum(map(encoding._is_plain, spans)) > 15
    assert by_scope(encoding.encode(encoding.Batch(spans))) == by_scope(encode_spans(spans))


def test_a_providers_limits_and_processors_still_hold():
    seen = []
    provider = TracerProvider(shutdown_on_exit=False, span_limits=SpanLimits(max_attribute_length=300))
    watcher = type(
        "Watcher", (SpanProcessor,), {"on_start": lambda _, span, **__: seen.append(dict(span.attributes))}
    )
    provider.add_span_processor(watcher())
    spans = finished_spans(
        provider, lambda: native_loop(Model("Hi.").client(), messages=opening("word " * 500))
    )

    assert spans[0].attributes["gen_ai.input.messages"].endswith("}]")
    assert all(
        len(value) <= 300 for span in spans for value in span.attributes.values() if isinstance(value, str)
    )
    assert {
        "gen_ai.operation.name",
        "gen_ai.provider.name",
        "gen_ai.request.model",
        "server.address",
    } <= seen[2].keys()


def test_the_histograms():
    reader = InMemoryMetricReader()
    stock, ours = (
        kind(MeterProvider(readers, shutdown_on_exit=False).get_meter("test"))
        for kind, readers in ((Metrics, [reader]), (TalliedMetrics, []))
    )
    span = OpenSpan(
        trace.INVALID_SPAN, trace.INVALID_SPAN_CONTEXT, None, SpanData("turn", "turn", 1, 1, None, 1)
    )
    numbers = random.Random(1)
    for value in [0, 0.05, 0.1, 1e6, *[numbers.expovariate(0.2) for _ in range(200)]]:
        for metrics in (stock, ours):
            metrics.record(names.METRIC_TURN_DURATION, ((names.AGENT_NAME, "solve"),), value, span)

    (expected,), (found,) = (
        reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics,
        ours.histograms(),
    )
    assert (found.name, found.unit, found.description) == (expected.name, expected.unit, expected.description)
    for field in ("attributes", "count", "sum", "bucket_counts", "explicit_bounds", "min", "max"):
        assert getattr(found.data.data_points[0], field) == pytest.approx(
            getattr(expected.data.data_points[0], field)
        )
