"""The standard variables and the retries, against HTTP and gRPC servers on loopback."""

import contextlib
import gzip
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import grpc
import pytest
from google.rpc.error_details_pb2 import RetryInfo
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2, metrics_service_pb2_grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from support import programs
from support.otlp import decode_spans

import turnspan


def send_one_span(monkeypatch, **variables):
    """A lower-case keyword is an OTEL_EXPORTER_OTLP_ variable."""
    for name, value in variables.items():
        monkeypatch.setenv(name if name.isupper() else f"OTEL_EXPORTER_OTLP_{name.upper()}", value)
    turnspan.instrument()
    turnspan.tool("echo")(lambda: "hi")()
    return turnspan.flush()


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr("turnspan._deliver.otlp.client.FIRST_PAUSE", 0.001)


@pytest.fixture
def http():
    """Answers spans with each of `statuses`, then with 200. Keeps (headers, body) by path."""
    seen = SimpleNamespace(statuses=[], requests={"/v1/traces": [], "/v1/metrics": []})

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            seen.requests[self.path].append(
                (self.headers, self.rfile.read(int(self.headers["content-length"])))
            )
            self.send_response(seen.statuses.pop(0) if seen.statuses and "traces" in self.path else 200)
            self.send_header("Retry-After", "0")
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        seen.url = f"http://127.0.0.1:{server.server_port}"
        yield seen
        turnspan.uninstrument()
        server.shutdown()


@pytest.mark.parametrize(("compression", "expand"), [("gzip", gzip.decompress), ("deflate", zlib.decompress)])
def test_compression(http, monkeypatch, compression, expand):
    assert send_one_span(monkeypatch, endpoint=http.url, compression=compression)

    [(headers, body)] = http.requests["/v1/traces"]
    assert headers["Content-Encoding"] == compression
    assert decode_spans([expand(body)]).shape() == ["execute_tool echo"]


def test_a_signals_own_variable_wins(http, monkeypatch):
    assert send_one_span(monkeypatch, endpoint=http.url, headers="team=all", metrics_headers="Team=a%20few")

    assert [found[0][0]["team"] for found in http.requests.values()] == ["all", "a few"]


@pytest.mark.parametrize("variable", [{"timeout": "soon"}, {"timeout": "-1"}, {"compression": "zip"}])
def test_a_bad_value_is_named_and_ignored(http, monkeypatch, caplog, variable):
    assert send_one_span(monkeypatch, endpoint=http.url, **variable)

    [warning] = caplog.messages
    assert f"OTEL_EXPORTER_OTLP_{next(iter(variable)).upper()}" in warning


@pytest.mark.parametrize(
    ("statuses", "attempts", "delivered"),
    [([429, 502, 503, 504], 5, True), ([400], 1, False), ([500], 1, False), ([503] * 9, 10, True)],
)
def test_http_retries_when_the_server_says(http, monkeypatch, statuses, attempts, delivered):
    http.statuses = list(statuses)

    assert send_one_span(monkeypatch, endpoint=http.url, timeout="7") is delivered
    assert len(http.requests["/v1/traces"]) == attempts


def test_a_credential_provider_gives_the_session(http, monkeypatch, tmp_path, caplog):
    entry_point = "[opentelemetry_otlp_credential_provider]\ncloud = cloud_login:session"
    programs.write("cloud_login-1.dist-info/entry_points.txt", entry_point)
    programs.write("cloud_login-1.dist-info/METADATA", "Name: cloud-login\nVersion: 1")
    source = """
        import requests

        def session():
            made = requests.Session()
            made.headers["account"] = "shop"
            return made
    """
    programs.write("cloud_login.py", source)
    monkeypatch.syspath_prepend(tmp_path)

    send_one_span(monkeypatch, endpoint=http.url, OTEL_PYTHON_EXPORTER_OTLP_HTTP_CREDENTIAL_PROVIDER="fog")
    assert "'fog' is ignored" in caplog.text
    turnspan.uninstrument()
    assert send_one_span(monkeypatch, OTEL_PYTHON_EXPORTER_OTLP_HTTP_CREDENTIAL_PROVIDER="cloud")
    assert http.requests["/v1/traces"][-1][0]["account"] == "shop"


@pytest.mark.parametrize(
    ("codes", "attempts", "delivered"),
    [
        (["UNAVAILABLE", "RESOURCE_EXHAUSTED", "ABORTED", "CANCELLED"], 5, True),
        (["INVALID_ARGUMENT"], 1, False),
    ],
)
def test_grpc_retries_when_the_server_says(monkeypatch, codes, attempts, delivered):
    failures, traces, metrics = list(codes), [], []

    class Traces(trace_service_pb2_grpc.TraceServiceServicer):
        def Export(self, request, context):
            traces.append(request)
            if failures:
                at_once = RetryInfo(retry_delay={"nanos": 1000}).SerializeToString()
                context.set_trailing_metadata([("google.rpc.retryinfo-bin", at_once)])
                context.abort(grpc.StatusCode[failures.pop(0)], "not now")
            return trace_service_pb2.ExportTraceServiceResponse()

    class Metrics(metrics_service_pb2_grpc.MetricsServiceServicer):
        def Export(self, request, context):
            metrics.extend(metric.name for metric in request.resource_metrics[0].scope_metrics[0].metrics)
            return metrics_service_pb2.ExportMetricsServiceResponse()

    server = grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(Traces(), server)
    metrics_service_pb2_grpc.add_MetricsServiceServicer_to_server(Metrics(), server)
    endpoint = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    with contextlib.ExitStack() as stack:
        stack.callback(server.stop, 0)
        stack.callback(turnspan.uninstrument)
        variables = {"endpoint": endpoint, "protocol": "grpc", "compression": "gzip", "timeout": "7"}
        assert send_one_span(monkeypatch, **variables) is delivered

    assert len(traces) == attempts
    assert "gen_ai.execute_tool.duration" in metrics
