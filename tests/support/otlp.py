"""An OTLP receiver on loopback, and what it has decoded."""

import json
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

_ROLES = {"invoke_agent": "run", "react": "turn", "chat": "chat", "execute_tool": "tool"}
_ROLES |= dict.fromkeys(["text_completion", "generate_content"], "chat")


def _value(value):
    kind = value.WhichOneof("value")
    return (
        [_value(item) for item in value.array_value.values] if kind == "array_value" else getattr(value, kind)
    )


def _attributes(pairs):
    return {pair.key: _value(pair.value) for pair in pairs}


@dataclass(eq=False)
class Span:
    name: str
    trace_id: str
    span_id: str
    parent_id: str
    start: int
    end: int
    failed: bool
    status: str
    attributes: dict
    events: list  # (name, attributes)
    resource: dict = field(repr=False)
    kind: str = field(repr=False)
    parent: "Span | None" = field(default=None, repr=False)
    children: list = field(default_factory=list, repr=False)

    def __getitem__(self, name):
        return self.attributes[name]

    def __contains__(self, name):
        return name in self.attributes

    def get(self, name, default=None):
        return self.attributes.get(name, default)

    def json(self, name):
        return json.loads(self.attributes[name])

    @property
    def role(self):
        return _ROLES.get(self.get("gen_ai.operation.name"))

    @property
    def flags(self):
        return {
            name.removeprefix("react.flag.") for name in self.attributes if name.startswith("react.flag.")
        }

    def under(self, role):
        return [child for child in self.children if child.role == role]

    def shape(self):
        return (self.name, [child.shape() for child in self.children]) if self.children else self.name


class Spans(list):
    """In the order they started, each linked to its parent and children."""

    def _of(self, role):
        return [span for span in self if span.role == role]

    runs = property(lambda self: self._of("run"))
    turns = property(lambda self: self._of("turn"))
    chats = property(lambda self: self._of("chat"))
    tools = property(lambda self: self._of("tool"))

    def shape(self):
        return [span.shape() for span in self if span.parent is None]


def decode_spans(bodies):
    spans = Spans()
    for body in bodies:
        for group in ExportTraceServiceRequest.FromString(body).resource_spans:
            resource = _attributes(group.resource.attributes)
            for raw in (raw for scope in group.scope_spans for raw in scope.spans):
                events = [(event.name, _attributes(event.attributes)) for event in raw.events]
                ids = (raw.trace_id.hex(), raw.span_id.hex(), raw.parent_span_id.hex())
                times = (raw.start_time_unix_nano, raw.end_time_unix_nano)
                status = (raw.status.code == 2, raw.status.message)
                kind = raw.SpanKind.Name(raw.kind).removeprefix("SPAN_KIND_").lower()
                spans.append(
                    Span(raw.name, *ids, *times, *status, _attributes(raw.attributes), events, resource, kind)
                )
    spans.sort(key=lambda span: span.start)
    by_id = {span.span_id: span for span in spans}
    assert len(by_id) == len(spans), "a span was exported twice"
    for span in spans:
        span.parent = by_id.get(span.parent_id)
        if span.parent is not None:
            span.parent.children.append(span)
    return spans


class Receiver:
    """`status` and `delay` make it a backend that is unwell."""

    def __init__(self):
        self.bodies = []
        self.metric_bodies = []
        self.status = 200
        self.delay = 0
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"

            def do_POST(self):
                body = self.rfile.read(int(self.headers["content-length"]))
                time.sleep(receiver.delay)
                if receiver.status == 200:
                    (receiver.bodies if self.path == "/v1/traces" else receiver.metric_bodies).append(body)
                self.send_response(receiver.status)
                self.send_header("content-length", "0")
                self.end_headers()

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._server.handle_error = lambda *_: None  # a client that gave up on a slow answer
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        self.environment = {"OTEL_EXPORTER_OTLP_ENDPOINT": self.url}
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def spans(self):
        return decode_spans(self.bodies)

    def metrics(self):
        """From the latest export: name -> (the metric, [(labels, data point)])."""
        found = {}
        for group in ExportMetricsServiceRequest.FromString(self.metric_bodies[-1]).resource_metrics:
            for metric in (metric for scope in group.scope_metrics for metric in scope.metrics):
                points = getattr(metric, metric.WhichOneof("data")).data_points
                found[metric.name] = (metric, [(_attributes(point.attributes), point) for point in points])
        return found
