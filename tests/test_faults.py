"""Each stage of ours raises in turn. The program is the same, spans still end, and it is said once."""

import pytest
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from support.loops import lookup, native_loop, text_loop
from support.model import Model
from support.otlp import decode_spans
from support.wire import call

import turnspan


def crash(*_, **__):
    raise RuntimeError("canary")


def program(agent=None, tool=None):
    native = Model(call("lookup", order="7"), "Shipped.")
    text = Model("Action: search[cats]", "Answer: four")
    registry = {"lookup": turnspan.tool(**tool or {})(lookup)}
    solve = turnspan.agent(**agent or {})(
        lambda: (native_loop(native.client(), registry), text_loop(text.client(), "4"))
    )
    return solve(), native.requests, text.requests


@pytest.fixture
def expect_fault(swallowed, caplog):
    def check(outcome, stage):
        turnspan.uninstrument()
        assert outcome == program()
        assert {failed for failed, _ in swallowed} == {stage}
        assert caplog.text.count(f"{stage} failed with RuntimeError") == 1
        assert "canary" not in caplog.text
        swallowed.clear()

    return check


@pytest.mark.parametrize(
    ("stage", "settings", "options"),
    [
        ("the parser", {"parser": crash}, {}),
        ("redaction", {"redactor": crash}, {}),
        ("the rule crash", {"rules": [crash]}, {}),
        ("the state callable", {}, {"agent": {"state": crash}}),
        ("the permissions callable", {}, {"agent": {"permissions": crash}}),
        ("a tool's `failed` callable", {}, {"tool": {"failed": crash}}),
    ],
)
def test_a_users_hook(traced, expect_fault, stage, settings, options):
    turnspan.instrument(**settings)
    outcome = program(**options)

    spans = traced.spans()
    assert [len(spans.runs), len(spans.turns), len(spans.chats), len(spans.tools)] == [1, 4, 4, 2]
    assert (b"shipped" in traced.exported_bytes()) == (stage != "redaction")
    expect_fault(outcome, stage)


@pytest.mark.parametrize(
    ("stage", "target"),
    [
        ("the price lookup", "turnspan._record.pricing.call_cost"),
        ("reading a reply", "turnspan._read.grammar.read_reply"),
        ("reading a reply", "turnspan._runs.model_call.read_message"),
        ("reading a request", "turnspan._record.chat_span._write_input"),
        ("reading observations", "turnspan._turns.transitions.on_next_request"),
        ("reading a tool's result", "turnspan._runs.tool_call.result_snapshot"),
        ("ending a turn", "turnspan._checks.rules.Checker.check"),
        ("writing a span", "turnspan._model.hashing.chain_link"),
        ("recording metrics", "turnspan._deliver.metrics.Metrics._bound"),
    ],
)
def test_a_stage_of_ours(traced, expect_fault, monkeypatch, stage, target):
    monkeypatch.setattr(target, crash)
    outcome = program()

    spans = traced.spans()
    assert (len(spans.runs), len(spans.chats)) == (1, 4)
    assert all(span.parent is not None for span in spans[1:])
    expect_fault(outcome, stage)


@pytest.mark.parametrize("method", ["on_start", "on_end"])
def test_a_span_processor(expect_fault, swallowed, method):
    ended = []
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(
        type("Keeper", (SpanProcessor,), {"on_end": lambda _, span: ended.append(span)})()
    )
    provider.add_span_processor(type("Broken", (SpanProcessor,), {method: crash})())
    turnspan.instrument(tracer_provider=provider)
    outcome = program()

    if swallowed:
        expect_fault(outcome, "span processor")
    else:  # newer SDKs catch it themselves
        turnspan.uninstrument()
        assert outcome == program()
    if method == "on_end":
        assert len(decode_spans([encode_spans(ended).SerializeToString()])) == 11


def test_the_exporter(traced, expect_fault, monkeypatch):
    monkeypatch.setattr("turnspan._deliver.otlp.client.encode", crash)
    outcome = program()

    assert not turnspan.flush()
    expect_fault(outcome, "the exporter")


def test_a_missing_patch_point_leaves_the_others(receiver, monkeypatch, caplog):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.url)
    monkeypatch.delattr("openai._base_client.AsyncAPIClient.request")
    turnspan.instrument()
    text_loop(Model("Hi.").client())

    assert turnspan.flush()
    assert (
        len(receiver.spans().chats),
        "has no openai._base_client.AsyncAPIClient.request" in caplog.text,
    ) == (1, True)
