"""Where spans go, and what happens when they cannot."""

import json
import os
import random
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import openai
import pytest
import wrapt
from opentelemetry import propagate, trace
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from opentelemetry.sdk.trace import SpanLimits, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from review.auditing import command
from support import programs
from support.loops import ask, native_loop, opening
from support.model import Model
from support.otlp import decode_spans
from support.wire import call

import turnspan
from turnspan._deliver.otlp import delivery

ONE_RUN = """
    import turnspan
    turnspan.instrument()
    solve = turnspan.agent("solve")(turnspan.llm(lambda prompt: "Answer: 4"))
"""


def one_run():
    return turnspan.agent(native_loop)(Model(call("lookup", order="7"), "Shipped.").client())


def in_memory(**options):
    provider, exporter = TracerProvider(shutdown_on_exit=False, **options), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    return provider, exporter


@pytest.fixture
def refusing_endpoint():
    """A port of our own that nothing listens on."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}"


def test_grpc_with_a_burst_larger_than_one_message(monkeypatch):
    bodies = []

    class Service(trace_service_pb2_grpc.TraceServiceServicer):
        def Export(self, request, context):
            bodies.append(request.SerializeToString())
            return trace_service_pb2.ExportTraceServiceResponse()

    server = grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(Service(), server)
    monkeypatch.setenv(
        "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    )
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
    server.start()
    turnspan.instrument()
    echo = turnspan.tool("echo")(lambda text: text)
    for number in range(5000):
        echo("长" * 5000 if number < 400 else "short")

    assert turnspan.flush(60)
    server.stop(0)
    assert len(decode_spans(bodies)) == 5000
    assert max(map(len, bodies)) < 4 * 1024 * 1024 < sum(map(len, bodies))


def test_with_no_endpoint_a_tree_and_a_journal(capsys):
    turnspan.instrument()
    native_loop(Model(call("lookup", "Look\x1b[2J it up.", order="7"), "Shipped.").client())
    turnspan.uninstrument()

    out, err = capsys.readouterr()
    assert (out, "\x1b" in err) == ("", False)
    lines = [" ".join(line.split()) for line in err.splitlines()]
    assert lines[2:5] == [
        r"│ thought Look\x1b[2J it up.",
        '│ action lookup {"order": "7"}',
        "│ observation order 7 has shipped",
    ]
    assert lines[1].startswith("├─ turn 1 · gpt-4o") and lines[1].endswith("100 in, 10 out · $0.000350")
    assert lines[-1].startswith("└─ final · 2 turns")
    assert list(Path(".turnspan").rglob("*.jsonl"))


def test_with_no_endpoint_a_nested_run_is_in_its_callers_trace(capsys):
    turnspan.instrument(journal="journal")
    client = Model("Shipped.", "Shipped.").client()

    @turnspan.agent
    def clerk():
        assert not trace.get_current_span().get_span_context().is_valid  # so no request carries our ids
        return native_loop(client)

    @turnspan.agent
    def manager():
        return clerk()

    manager()
    manager()
    turnspan.uninstrument()

    capsys.readouterr()
    traces = [run["trace_id"] for run in json.loads(command(capsys, "runs", "--json")[1])]
    assert sorted(map(traces.count, set(traces))) == [2, 2]


def test_with_an_endpoint_neither(traced, capsys):
    one_run()

    assert (len(traced.spans()), capsys.readouterr().err, os.listdir()) == (6, "", [])


def test_a_provider_that_is_passed_is_used_and_left_running(traced):
    provider, exporter = in_memory()
    turnspan.instrument(tracer_provider=provider)
    one_run()
    turnspan.uninstrument()
    provider.get_tracer("application").start_span("after").end()

    assert (len(exporter.get_finished_spans()), traced.receiver.bodies) == (7, [])


def test_a_provider_that_is_not_the_sdks():
    turnspan.instrument(tracer_provider=trace.NoOpTracerProvider(), journal="journal")

    assert (one_run(), turnspan.flush()) == ("Shipped.", True)
    assert "2" in programs.turnspan("runs", "--journal", "journal").stdout


def test_a_provider_set_after_instrument_is_respected(receiver):
    script = (
        ONE_RUN
        + """
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter

    provider = TracerProvider()
    exporter = ConsoleSpanExporter(formatter=lambda span: span.name + ";")
    provider.add_span_processor(BatchSpanProcessor(exporter))
    trace.set_tracer_provider(provider)
    turnspan.llm(lambda prompt: "Action: search[x]")("left open until exit")
    """
    )
    done = programs.python(programs.write("app.py", script), env=receiver.environment)

    assert (done.stdout, done.stderr, receiver.bodies) == ("chat;turn;invoke_agent app;", "", [])


def test_repeating_instrument_and_uninstrument_is_harmless(traced):
    turnspan.instrument()
    one_run()
    assert len(traced.spans().chats) == 2

    turnspan.uninstrument(), turnspan.uninstrument()
    one_run()
    assert len(traced.receiver.spans().chats) == 2
    assert not hasattr(openai.OpenAI.request, "__wrapped__")
    assert not hasattr(threading.Thread.start, "__wrapped__")


def test_a_disabled_tracer_is_left_out(receiver, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.url)
    monkeypatch.setenv("OTEL_PYTHON_DISABLED_INSTRUMENTATIONS", "redis, rival.openai")
    turnspan.instrument()
    rival, web = trace.get_tracer("rival.openai"), trace.get_tracer("web")
    with (
        web.start_as_current_span("GET /"),
        rival.start_as_current_span("theirs", attributes={"gen_ai.request.model": "m"}),
    ):
        ask(Model("Hi.").client(), "?")

    assert turnspan.flush()
    spans = receiver.spans()
    assert [span.name for span in spans if span.role is None] == ["GET /"]
    assert spans.runs[0].parent.name == "GET /"


@pytest.mark.parametrize("place", [(openai.resources.chat.Completions, "create"), (openai.OpenAI, "request")])
def test_a_tracer_that_patched_the_client_first_does_not_hide_its_calls(traced, monkeypatch, place):
    turnspan.uninstrument()
    namespace = {"__name__": "rival.tracing"}
    exec("def around(wrapped, instance, args, kwargs): return wrapped(*args, **kwargs)", namespace)
    monkeypatch.setattr(*place, wrapt.FunctionWrapper(getattr(*place), namespace["around"]))
    turnspan.instrument()
    ask(Model("Hi.").client(), "?")

    assert len(traced.spans().chats) == 1


@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"OTEL_METRICS_EXEMPLAR_FILTER": "always_on"},
        {"OTEL_EXPORTER_OTLP_METRICS_DEFAULT_HISTOGRAM_AGGREGATION": "base2_exponential_bucket_histogram"},
    ],
)
def test_a_program_that_seeds_random_gets_the_same_numbers(traced, monkeypatch, variables):
    turnspan.uninstrument()
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    turnspan.instrument()
    solve = turnspan.agent(turnspan.llm(lambda prompt: str(random.random())))

    def program():
        random.seed(1)
        return solve("1"), solve("2"), turnspan.flush(), random.random()

    with_us = program() + program()
    assert len({run.trace_id for run in traced.spans().runs}) == 4
    turnspan.uninstrument()
    assert with_us == program() + program()


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_an_outage_draws_no_random_numbers_and_warns_once(refusing_endpoint, monkeypatch, caplog, protocol):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", refusing_endpoint)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "0.5")
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "600000")
    state = random.getstate()
    turnspan.instrument()
    for _ in range(3):
        turnspan.tool("echo")(lambda: "hi")()
        assert not turnspan.flush(0.1)
    turnspan.uninstrument()

    assert random.getstate() == state
    assert [record.getMessage()[:40] for record in caplog.records] == [
        "turnspan: 3 spans could not be delivered"
    ]


def test_what_other_code_writes_on_a_span_cannot_lose_the_batch(traced, caplog):
    with trace.get_tracer("web").start_as_current_span("GET \ud83d") as span:
        span.set_attributes({"path": "/\ud83d", "parts": ["a", "\ud83d"], "big": 2**70, "small": 7})
        span.add_event("sent \ud83d", {"to": "\ud83d"})
        span.set_status(trace.StatusCode.ERROR, "bad \ud83d")
        turnspan.tool("rename")(lambda: trace.get_current_span().set_attribute("note", "\ud83d"))()

    theirs, ours = traced.spans()
    assert (theirs.name, theirs.status) == ("GET \ufffd", "bad \ufffd")
    assert theirs.attributes == {"path": "/\ufffd", "parts": ["a", "\ufffd"], "big": str(2**70), "small": 7}
    assert theirs.events == [("sent \ufffd", {"to": "\ufffd"})]
    assert (ours["note"], ours.parent) == ("\ufffd", theirs)
    assert caplog.records == []


def test_a_providers_limits_and_processors_hold():
    at_start = []

    class Watcher(SpanProcessor):
        def on_start(self, span, parent_context=None):
            at_start.append(set(span.attributes))

    provider, exporter = in_memory(span_limits=SpanLimits(max_attribute_length=300))
    provider.add_span_processor(Watcher())
    turnspan.instrument(tracer_provider=provider)
    turnspan.agent(native_loop)(Model("Hi.").client(), messages=opening("word " * 500))

    chat = exporter.get_finished_spans()[0]
    assert json.loads(chat.attributes["gen_ai.input.messages"])
    assert max(len(value) for value in chat.attributes.values() if isinstance(value, str)) <= 300
    assert {"gen_ai.provider.name", "gen_ai.request.model", "server.address"} <= at_start[2]


def test_trace_context_crosses_to_another_service(traced):
    def delegate():
        propagate.inject(headers := {})
        return headers

    headers = turnspan.agent(turnspan.tool(delegate))()
    with trace.get_tracer("web").start_as_current_span("POST /solve", propagate.extract(headers)):
        one_run()

    assert traced.spans().runs[1].parent.parent.name == "execute_tool delegate"


def test_a_tools_http_requests_nest_under_it(traced):
    instrumentation = pytest.importorskip("opentelemetry.instrumentation.requests").RequestsInstrumentor()
    import requests

    instrumentation.instrument()
    try:
        with Model("Hi.") as server:
            post = turnspan.tool("lookup")(
                lambda order: requests.post(f"{server.url}/completions", json={}).ok
            )
            native_loop(Model(call("lookup", order="7"), "Done.").client(), {"lookup": post})
        traced.spans()
        spans = traced.spans()
    finally:
        instrumentation.uninstrument()

    (request,) = [span for span in spans if span.role is None]
    assert (request.parent.name, request["http.status_code"]) == ("execute_tool lookup", 200)
    assert request["http.url"] == f"{server.url}/completions"


@pytest.mark.parametrize("status", [400, 401, 500])
def test_flush_is_false_when_the_backend_refuses(receiver, monkeypatch, caplog, status):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", f"{receiver.url}/v1/traces")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "2")
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "600000")
    turnspan.instrument()
    receiver.status = status
    one_run()
    assert not turnspan.flush()

    receiver.status = 200
    one_run()
    assert turnspan.flush()
    turnspan.uninstrument()
    assert [record.getMessage()[:40] for record in caplog.records] == [
        "turnspan: 6 spans could not be delivered"
    ] * 2  # when it happens, and at the end


def test_flush_is_false_when_time_runs_out(traced):
    traced.receiver.delay = 0.5
    one_run()

    assert (turnspan.flush(0.01), turnspan.flush()) == (False, True)


def test_the_queue_is_bounded_and_its_losses_are_counted(traced, monkeypatch):
    monkeypatch.setattr(delivery, "QUEUE_BYTES", 50_000)
    traced.receiver.delay = 0.2
    echo = turnspan.tool("echo")(lambda text: text)
    for _ in range(100):
        echo("word " * 400)

    assert not turnspan.flush()
    delivered = len(traced.spans())
    assert 0 < delivered < 100
    assert traced.receiver.metrics()["react.lost_spans"][1][0][1].as_int == 100 - delivered


def test_exit_gives_up_on_a_backend_that_is_down(refusing_endpoint):
    script = programs.write("app.py", ONE_RUN + '    solve("?")')
    # Were exit to wait for the exporter, this would outlast the test's own limit.
    waits = {"OTEL_EXPORTER_OTLP_TIMEOUT": "900", "OTEL_BSP_SCHEDULE_DELAY": "600000"}
    done = programs.python(script, env={"OTEL_EXPORTER_OTLP_ENDPOINT": refusing_endpoint, **waits})

    assert (done.returncode, len(done.stderr.splitlines())) == (0, 1)
    assert "3 spans could not be delivered" in done.stderr


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_workers_deliver_their_runs_and_not_their_parents(receiver):
    script = (
        ONE_RUN
        + """
    import multiprocessing, os

    def work(prompt):
        return solve(prompt)

    turnspan.llm(lambda prompt: "Action: search[x]")("open in the parent")
    if os.fork() == 0:
        solve("child")
        os._exit(0)
    os.wait()
    with multiprocessing.get_context("fork").Pool(2) as pool:
        pool.map(work, "abcd")
    """
    )
    done = programs.python("-W", "ignore", programs.write("app.py", script), env=receiver.environment)

    assert (done.returncode, done.stderr) == (0, "")
    assert (
        sorted(run.name for run in receiver.spans().runs) == ["invoke_agent app"] + ["invoke_agent solve"] * 5
    )


def test_a_serverless_handler_delivers_before_it_freezes(traced, monkeypatch):
    monkeypatch.setenv("AWS_LAMBDA_FUNCTION_NAME", "handler")
    one_run()

    assert len(traced.receiver.spans()) == 6


def test_a_sampled_out_run_skips_its_content_and_still_counts(receiver, monkeypatch):
    seen = []
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.url)
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "always_off")
    turnspan.instrument(redactor=lambda text: seen.append(text) or text)
    one_run()

    assert turnspan.flush()
    assert (receiver.bodies, [text for text in seen if "shipped" in text.lower()]) == ([], [])
    assert sum(point.as_int for _, point in receiver.metrics()["react.tokens"][1]) == 220
