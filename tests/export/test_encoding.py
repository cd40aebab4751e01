"""Our encoding of spans, against the SDK's."""

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event, ReadableSpan, SpanLimits, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import Link, SpanContext, SpanKind, Status, StatusCode, TraceFlags, TraceState

from turnspan._deliver.otlp.batches import encode

VALUES = {"text": "é", "empty": "", "no": False, "zero": 0, "least": -(2**63), "half": 0.5, "none": ()}
REMOTE = SpanContext(2**128 - 1, 2**64 - 1, True, TraceFlags(1), TraceState([("a", "1"), ("b", "2")]))
LOCAL = SpanContext(1, 2, False, TraceFlags(1))


def test_the_spans_of_mixed_providers_and_libraries_are_encoded_as_the_sdk_does():
    exporter, tracers = InMemorySpanExporter(), []
    tight = SpanLimits(max_attributes=2, max_events=1, max_links=1)
    for service, limits in (("a", None), ("b", tight), ("a", tight)):
        provider = TracerProvider(
            resource=Resource({"service.name": service}, "schema"), span_limits=limits, shutdown_on_exit=False
        )
        provider.add_span_processor(SimpleSpanProcessor(exporter))
        tracers += [provider.get_tracer("bare"), provider.get_tracer("full", "1", "schema", {"n": 1})]
    for kind in SpanKind:
        for tracer, parent in zip(tracers, [trace.INVALID_SPAN_CONTEXT, REMOTE, LOCAL] * 2, strict=True):
            context = trace.set_span_in_context(trace.NonRecordingSpan(parent))
            span = tracer.start_span("step", context, kind, VALUES, [Link(LOCAL), Link(REMOTE, VALUES)])
            span.add_event("bare")
            span.add_event("full", VALUES)
            if parent.is_valid:
                span.set_status(Status(StatusCode.ERROR, "why") if parent.is_remote else StatusCode.OK)
            span.end()
    spans = exporter.get_finished_spans()
    assert len(spans) == 30
    assert encode(spans).SerializeToString() == encode_spans(spans).SerializeToString()


def handmade(text, attributes):
    events, links = [Event(text, attributes, 3)], [Link(LOCAL, attributes)]
    status = Status(StatusCode.ERROR, text)
    return ReadableSpan(text, LOCAL, None, Resource({}), attributes, events, links, status=status)


def test_nested_values_are_encoded_as_the_sdk_does():
    spans = [handmade("step", {"bytes": b"\xff", "list": [1, ["a"], {}], "map": {"inner": VALUES}})]
    assert encode(spans) == encode_spans(spans)


def test_what_otlp_cannot_hold_is_mended_wherever_it_is():
    broken = handmade("a\ud800", {"k\ud800": ["b\ud800", {"big": 2**63}]})
    mended = handmade("a\ufffd", {"k\ufffd": ["b\ufffd", {"big": str(2**63)}]})
    assert encode([broken]) == encode_spans([mended])
