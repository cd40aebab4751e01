"""The spans that the workload's processes really sent, with a label for each span."""

import uuid
from dataclasses import dataclass, field

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span as OtlpSpan
from services.servers import run_workload
from services.workload import USERS
from support.otlp import Receiver


def plain(value):
    kind = value.WhichOneof("value")
    return (
        [plain(item) for item in value.array_value.values] if kind == "array_value" else getattr(value, kind)
    )


def attributes(pairs):
    return {pair.key: plain(pair.value) for pair in pairs}


@dataclass
class Span:
    otlp: OtlpSpan
    attributes: dict
    story: str = ""
    label: str = ""  # "refund" is a run, "refund/2" its second turn, "refund/2/chat" that turn's model call

    @property
    def operation(self):
        return self.attributes["gen_ai.operation.name"]

    @property
    def seconds(self):
        return (self.otlp.end_time_unix_nano - self.otlp.start_time_unix_nano) / 1e9


@dataclass
class Recording:
    # A new name each time, so that a Tempo can be used again.
    service: str = field(default_factory=lambda: f"shop-{uuid.uuid4().hex[:8]}")
    trace_requests: list[bytes] = field(default_factory=list)
    spans: dict[str, Span] = field(default_factory=dict)  # by span id

    def add(self, requests):
        self.trace_requests += requests
        self.spans = _labelled(self.trace_requests)

    def labels(self, span_ids):
        return sorted(self.spans[span_id.zfill(16)].label for span_id in span_ids)


def run_stories(service, **variables):
    """Runs a server, its restart and a short script. Returns when "status" was flushed, in nanoseconds."""
    results = [
        run_workload(*words.split(), OTEL_SERVICE_NAME=service, **variables)
        for words in ("status flush follow-up loop", "refund", "outage admin")
    ]
    assert [result.stderr for result in results] == ["", "", ""]
    return int(results[0].stdout)


def run_long_reads(service, **variables):
    """Runs the stories that fetch a long page: one that uses the cache, and two that miss it."""
    assert run_workload("reading", "clock", "shuffle", OTEL_SERVICE_NAME=service, **variables).stderr == ""


def record(run=run_stories):
    """The stories' spans, taken straight from the program."""
    recording = Recording()
    receiver = Receiver()
    try:
        run(recording.service, **receiver.environment)
    finally:
        receiver.close()
    recording.add(receiver.bodies)
    return recording


def _labelled(requests):
    spans = {
        span.span_id.hex(): Span(span, attributes(span.attributes))
        for request in requests
        for resource in ExportTraceServiceRequest.FromString(request).resource_spans
        for scope in resource.scope_spans
        for span in scope.spans
    }

    def label(span):
        if span.operation == "invoke_agent":
            return next(story for story, user in USERS.items() if user == span.attributes["user.id"])
        own = span.attributes.get("react.turn.index") if span.operation == "react" else None
        own = own or span.attributes.get("gen_ai.tool.name", span.operation)
        return f"{label(spans[span.otlp.parent_span_id.hex()])}/{own}"

    for span in spans.values():
        span.label = label(span)
        span.story = span.label.partition("/")[0]
    return spans
