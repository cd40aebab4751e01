"""The OTLP that the workload's processes really sent, and when each export is taken to have come."""

import uuid
from dataclasses import dataclass, field

from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span as OtlpSpan
from services.servers import run_workload, web_server
from services.workload import USERS

# Dashboards are asked about the last 30 minutes, which leaves out "status".
WINDOW_MINUTES = 30
STORIES_IN_WINDOW = {"follow-up", "refund", "loop", "outage", "admin"}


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
    metric_exports: list[tuple[int, ExportMetricsServiceRequest]] = field(default_factory=list)  # minutes ago
    spans: dict[str, Span] = field(default_factory=dict)  # by span id

    def labels(self, span_ids):
        return sorted(self.spans[span_id.zfill(16)].label for span_id in span_ids)


def record():
    recording = Recording()
    exports = []

    def receive(path, body):
        if path == "/v1/traces":
            recording.trace_requests.append(body)
        elif path == "/v1/metrics":
            exports.append(ExportMetricsServiceRequest.FromString(body))
        else:
            return 400, "text/plain", b""
        return 200, "application/x-protobuf", b""

    def process(words, exited_minutes_ago, **variables):
        """What it exported up to a `flush` is moved to before the window."""
        exports.clear()
        settings = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{address}",
            "OTEL_SERVICE_NAME": recording.service,
        }
        result = run_workload(*words.split(), **settings | variables)
        assert exports, f"no metrics came from {words}: {result.stderr}"
        flushed = int(result.stdout or 0)
        early = [export for export in exports if _collected(export) < flushed]
        assert early or not flushed, "flush sent no metrics"
        recording.metric_exports += [(WINDOW_MINUTES + 10, export) for export in early[-1:]]
        recording.metric_exports.append((exited_minutes_ago, exports[-1]))
        return result.stderr

    with web_server(receive) as address:
        server = process("status flush follow-up loop", 20)
        restarted = process("refund", 5)
        script = process("outage admin", 1)
        assert server + restarted + script == ""
        process(
            "status",
            2,
            OTEL_SERVICE_NAME="lossy",
            OTEL_RESOURCE_ATTRIBUTES="service.namespace=staging",
            OTEL_EXPORTER_OTLP_TRACES_ENDPOINT=f"http://{address}/refused",
        )
    recording.spans = _labelled(recording.trace_requests)
    return recording


def _collected(export):
    metric = export.resource_metrics[0].scope_metrics[0].metrics[0]
    return getattr(metric, metric.WhichOneof("data")).data_points[0].time_unix_nano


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
