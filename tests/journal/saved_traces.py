"""Exported spans in each form that people save them in, and a backend that serves them."""

import base64
import copy
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from google.protobuf.json_format import MessageToDict
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


def groups_of(bodies):
    """OTLP's resource spans as protobuf writes them in JSON: base64 ids and named status codes."""
    requests = map(ExportTraceServiceRequest.FromString, bodies)
    return [group for request in requests for group in MessageToDict(request)["resourceSpans"]]


def spans_of(groups):
    return [span for group in groups for scope in group["scopeSpans"] for span in scope["spans"]]


def value_of(span, name):
    return next((_plain(pair["value"]) for pair in span["attributes"] if pair["key"] == name), None)


def only(groups, keep):
    groups = copy.deepcopy(groups)
    for scope in (scope for group in groups for scope in group["scopeSpans"]):
        scope["spans"] = list(filter(keep, scope["spans"]))
    return groups


def cut_as_tempo_does(groups):
    groups = copy.deepcopy(groups)
    for value in (pair["value"] for span in spans_of(groups) for pair in span["attributes"]):
        if "stringValue" in value:
            value["stringValue"] = value["stringValue"].encode()[:2048].decode(errors="replace")
    return groups


def in_hex(groups):
    groups = copy.deepcopy(groups)
    for span in spans_of(groups):
        for key in {"traceId", "spanId", "parentSpanId"} & span.keys():
            span[key] = base64.b64decode(span[key]).hex()
        if "code" in span.get("status", {}):
            span["status"]["code"] = 2 if span["status"]["code"] == "STATUS_CODE_ERROR" else 1
    return groups


def _plain(value):
    ((kind, inner),) = value.items()
    if kind == "arrayValue":
        return [_plain(item) for item in inner.get("values", ())]
    return int(inner) if kind == "intValue" else inner


def as_jaeger(groups, *, typed=True):
    def tag(key, value):
        kind = {bool: "bool", int: "int64", float: "float64"}.get(type(value)) if typed else None
        text = value if kind or isinstance(value, str) else json.dumps(value)
        return {"key": key, "type": kind or "string", "value": text}

    def tags(owner):
        return [tag(pair["key"], _plain(pair["value"])) for pair in owner.get("attributes", ())]

    def converted(span):
        start, end = (int(span[key]) // 1000 for key in ("startTimeUnixNano", "endTimeUnixNano"))
        own = [tag("span.kind", "internal"), tag("otel.scope.name", "turnspan")]
        if span.get("status", {}).get("code") == 2:
            own += [tag("error", True), tag("otel.status_description", span["status"].get("message", ""))]
        parents = [span["parentSpanId"]] if "parentSpanId" in span else []
        return {
            "traceID": span["traceId"].lstrip("0"),
            "spanID": span["spanId"],
            "operationName": span["name"],
            "references": [{"refType": "CHILD_OF", "spanID": parent} for parent in parents],
            "startTime": start,
            "duration": end - start,
            "tags": tags(span) + own,
            "logs": [
                {
                    "timestamp": int(log["timeUnixNano"]) // 1000,
                    "fields": [tag("event", log["name"]), *tags(log)],
                }
                for log in span.get("events", ())
            ],
            "processID": "p1",
        }

    spans = [converted(span) for span in spans_of(in_hex(groups))]
    processes = {"p1": {"serviceName": "shop", "tags": []}}
    return {
        "data": [{"traceID": spans[0]["traceID"], "spans": spans, "processes": processes}],
        "errors": None,
    }


class QueryServer:
    """Answers each path in `routes` with its (status, headers, body), and any other with 404."""

    def __init__(self):
        self.routes, self.asked = routes, asked = {}, []

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                asked.append((self.path, dict(self.headers)))
                status, headers, body = routes.get(self.path.partition("?")[0], (404, {}, ""))
                self.send_response(status)
                for header in headers.items():
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(body.encode())

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
