"""What is kept, split and lost when a backend is unwell, over HTTP and gRPC alike."""

import contextlib
import email.utils
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
import pytest
from google.rpc import error_details_pb2, status_pb2
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as stubs
from support.otlp import decode_spans

import turnspan
from turnspan._deliver.otlp.delivery import Delivery
from turnspan._offline.cli import main

LIMIT = 20_000
CODES = {503: "UNAVAILABLE", 429: "RESOURCE_EXHAUSTED", 401: "UNAUTHENTICATED"}
echo = turnspan.tool("echo")(lambda text: text)


class Backend(stubs.TraceServiceServicer):
    """Stores only traces, in requests of up to LIMIT bytes. `status` is HTTP's, or the like in gRPC."""

    def __init__(self):
        self.status, self.pause, self.as_date = 200, None, False
        self.attempts, self.bodies = 0, []
        self.answer = messages.ExportTraceServiceResponse()

    def Export(self, request, context):
        self.attempts += 1
        if self.status != 200:
            code = grpc.StatusCode[CODES[self.status]]
            if self.pause:
                status = status_pb2.Status(code=code.value[0], message="no")
                status.details.add().Pack(error_details_pb2.RetryInfo(retry_delay={"seconds": self.pause}))
                context.set_trailing_metadata([("grpc-status-details-bin", status.SerializeToString())])
            context.abort(code, "no")
        self.bodies.append(request.SerializeToString())
        return self.answer

    def post(self, handler):
        body = handler.rfile.read(int(handler.headers["content-length"]))
        status = 404 if "metrics" in handler.path else 413 if len(body) > LIMIT else self.status
        self.attempts += status != 404
        self.bodies += [body] * (status == 200)
        handler.send_response(status)
        if self.pause:
            date = email.utils.formatdate(time.time() + self.pause, usegmt=True)
            handler.send_header("Retry-After", date if self.as_date else self.pause)
        handler.end_headers()
        handler.wfile.write(self.answer.SerializeToString())


@pytest.fixture(params=["http/protobuf", "grpc"])
def backend(request, monkeypatch):
    backend = Backend()
    with contextlib.ExitStack() as stack:
        if request.param == "grpc":
            server = grpc.server(ThreadPoolExecutor(1), options=[("grpc.max_receive_message_length", LIMIT)])
            stubs.add_TraceServiceServicer_to_server(backend, server)
            port = server.add_insecure_port("127.0.0.1:0")
            server.start()
            stack.callback(server.stop, 0)
        else:
            methods = {"do_POST": lambda self: backend.post(self), "log_message": lambda *_: None}
            handler = type("Handler", (BaseHTTPRequestHandler,), methods)
            server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), handler))
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
            stack.callback(server.shutdown)
            port = server.server_port
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{port}")
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", request.param)
        monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "600000")
        monkeypatch.setattr("turnspan._deliver.otlp.client.FIRST_PAUSE", 0.001)
        monkeypatch.setattr("turnspan._deliver.otlp.client.LONGEST_PAUSE", 0.004)
        stack.callback(turnspan.uninstrument)
        yield backend


def test_an_outage_loses_nothing(backend):
    backend.status = 503
    turnspan.instrument()
    while backend.attempts < 20:
        echo("hi")
        assert not turnspan.flush(0.05)
    backend.status = 200
    echo("last")

    assert turnspan.flush()
    assert len(decode_spans(backend.bodies)) > 1


@pytest.mark.parametrize("status", [200, 401])
def test_spans_are_freed_once_the_backend_has_answered(backend, monkeypatch, status):
    backend.status, queued, on_end = status, [], Delivery.on_end
    monkeypatch.setattr(
        Delivery, "on_end", lambda self, span: queued.append(weakref.ref(span)) or on_end(self, span)
    )
    turnspan.instrument()
    for _ in range(3):
        echo("hi")
    assert turnspan.flush() == (status == 200)

    deadline = time.monotonic() + 10  # a flush returns just before the sending thread does
    while any(span() for span in queued) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert [span() for span in queued] == [None] * 3


@pytest.mark.parametrize("as_date", [False, True])
def test_flush_does_not_cut_short_the_servers_pause(backend, as_date):
    backend.status, backend.pause, backend.as_date = 429, 2, as_date
    turnspan.instrument()
    echo("hi")
    while not backend.attempts:
        turnspan.flush(0.05)
    assert (turnspan.flush(0.3), backend.attempts) == (False, 1)
    backend.status = 200

    assert (turnspan.flush(), len(decode_spans(backend.bodies))) == (True, 1)


def test_a_large_batch_is_split_and_only_a_span_that_cannot_fit_is_lost(backend, caplog):
    from opentelemetry import trace

    turnspan.instrument()
    for number in range(60):
        trace.get_tracer("web").start_span(
            "GET", attributes=dict.fromkeys("ab", "x " * (LIMIT if number == 9 else 250))
        ).end()

    assert (turnspan.flush(), len(decode_spans(backend.bodies))) == (False, 59)
    assert "1 spans could not be delivered" in caplog.text
    backend.attempts, backend.bodies = 0, []
    for _ in range(60):
        echo("word " * 100)
    assert turnspan.flush()
    assert backend.attempts == len(backend.bodies) > 1


def test_a_refusal_is_not_retried_and_its_cause_is_told_once(backend, caplog):
    backend.status = 401
    turnspan.instrument()
    for _ in range(3):
        echo("hi")
        assert not turnspan.flush()

    [warning] = caplog.messages
    assert backend.attempts == 3
    assert "HTTP 401" in warning or "UNAUTHENTICATED" in warning


def test_export_halves_what_was_kept_until_it_fits(backend, capsys):
    backend.status = 401
    turnspan.instrument()
    for _ in range(60):
        echo("word " * 100)
    turnspan.uninstrument()
    backend.status = 200

    assert (main(["export"]), capsys.readouterr().out) == (0, "Sent 60 spans.\n")
    assert len(decode_spans(backend.bodies)) == 60


def test_a_partial_success_is_a_loss_and_its_message_is_made_safe(backend, monkeypatch, caplog):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "key=opensesame")
    backend.answer.partial_success.rejected_spans = 2
    backend.answer.partial_success.error_message = "\x1b[2J\nopensesame is over quota"
    turnspan.instrument()
    echo("a"), echo("b"), echo("c")

    assert (turnspan.flush(), turnspan.flush(), backend.attempts) == (False, True, 1)
    assert r"2 spans could not be delivered (rejected by the backend: \x1b[2J [REDACTED] is" in caplog.text


def test_the_sizes_of_the_queue_and_of_a_batch(backend, monkeypatch, caplog):
    monkeypatch.setenv("OTEL_BSP_MAX_QUEUE_SIZE", "4")
    monkeypatch.setenv("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", "1")
    backend.status = 503
    turnspan.instrument()
    echo("in flight")
    while not backend.attempts:
        time.sleep(0.01)
    for _ in range(10):
        echo("hi")
    backend.status = 200

    assert (turnspan.flush(), len(backend.bodies)) == (False, 5)
    turnspan.uninstrument()
    assert "6 spans could not be delivered" in caplog.text


def test_metrics_that_a_backend_stops_taking_are_a_loss(traced):
    assert turnspan.flush()
    traced.receiver.status = 401
    assert not turnspan.flush()
