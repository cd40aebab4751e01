"""Other libraries' spans: their text passes our gate, and they do not repeat a call's tokens."""

import asyncio
import json
from http import HTTPStatus

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from support import application, programs
from support.loops import ask
from support.model import Model

import turnspan

PASSWORD = "Zx81kqP0swordfish"
TOKENS = "gen_ai.usage.input_tokens"
LABELS = {"gen_ai.tool.name": "lookup", "http.status_code": HTTPStatus.OK, TOKENS: 5, "cached": True}
framework = trace.get_tracer("framework")


def write_everywhere(span, text):
    nested = json.dumps([{"toolResult": json.dumps({"text": f"first\n{text}"})}])
    attributes = {"plain": text, "list": ["a", text], "nested": nested}
    span.set_attributes(attributes | LABELS)
    span.add_event(f"got {text}", attributes)
    span.add_link(span.get_span_context(), attributes)
    span.record_exception(ValueError(text))
    span.set_status(trace.StatusCode.ERROR, text)
    span.update_name(f"execute_tool lookup {text}")


def on_its_own_span(text):
    with framework.start_as_current_span("step") as span:
        write_everywhere(span, text)


@turnspan.tool("lookup")
def on_our_tools_span(text):
    write_everywhere(trace.get_current_span(), text)


@turnspan.agent("solve")
def on_our_runs_span(text):
    write_everywhere(trace.get_current_span(), text)


WRITERS = pytest.mark.parametrize("write", [on_its_own_span, on_our_tools_span, on_our_runs_span])


@WRITERS
def test_a_secret_is_masked_wherever_it_is_written(traced, write):
    write(f"DB_PASSWORD={PASSWORD}")

    assert PASSWORD.encode() not in traced.exported_bytes()
    [span] = [span for span in traced.spans() if "plain" in span]
    assert (span["plain"], span["list"]) == ("DB_PASSWORD=[REDACTED]", ["a", "DB_PASSWORD=[REDACTED]"])
    assert "first" in span.json("nested")[0]["toolResult"]
    assert span.attributes.items() >= LABELS.items()


@WRITERS
@pytest.mark.parametrize("content", ["none", "thought,answer,messages,state"])
def test_text_of_unknown_kind_is_withheld_while_any_kind_is_off(traced, write, content):
    turnspan.instrument(content=content)
    write("diabetes")

    assert b"diabetes" not in traced.exported_bytes()
    [span] = [span for span in traced.spans() if "cached" in span]
    assert span.attributes.items() >= LABELS.items()
    assert span.failed and span.name.startswith("execute_tool lookup")
    assert span.events[1] == ("exception", {"exception.type": "ValueError"})


def test_text_of_a_known_kind_follows_that_kind_and_a_number_may_be_content(traced):
    turnspan.instrument(content="action")
    given = {"gen_ai.tool.call.arguments": "order 7", "gen_ai.tool.call.result": "sent", "args.pin": 4821}
    framework.start_span("Agent.run", attributes=given).end()

    [span] = traced.spans()
    assert (span.name, span.attributes) == ("Agent.run", {"gen_ai.tool.call.arguments": "order 7"})


def test_a_key_marks_its_value_as_secret_and_the_users_patterns_apply(traced):
    turnspan.instrument(redact_patterns=r"MRN-\d+")
    given = {"db.password": "plain", "http.request.header.authorization": ["opensesame"], "note": "MRN-7"}
    framework.start_span("step", attributes=given).end()

    assert list(traced.spans()[0].attributes.values()) == ["[REDACTED]", ["[REDACTED]"], "[REDACTED]"]


def test_the_console_exporter_is_behind_the_gate(monkeypatch, capsys):
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "console")
    turnspan.instrument()
    on_its_own_span(f"DB_PASSWORD={PASSWORD}")

    assert turnspan.flush()
    assert PASSWORD not in (printed := capsys.readouterr().out) and "DB_PASSWORD=" in printed


def test_a_redactor_may_call_a_traced_service(traced):
    turnspan.instrument(redactor=lambda text: framework.start_span(f"POST {text}").end() or text)
    framework.start_span("step").end()

    assert traced.spans().shape() == ["step"]


@pytest.fixture(params=["ours", "the application's"])
def tracer(request, traced):
    """Another library's tracer, on the provider that our spans go to."""
    if request.param == "ours":
        yield framework
        return
    with application.providers(traced.receiver.url) as (provider, _):
        turnspan.instrument(tracer_provider=provider)
        yield provider.get_tracer("framework")
        turnspan.uninstrument()


def tokens(traced):
    return [(span.name, span[TOKENS]) for span in traced.spans() if TOKENS in span]


def test_spans_around_and_inside_a_call_leave_its_tokens_to_ours(traced, tracer, caplog):
    def answer(request):
        with tracer.start_as_current_span("inside") as inside:
            inside.set_attribute(TOKENS, 100)
        return "Hi."

    with tracer.start_as_current_span("agent") as agent, tracer.start_as_current_span("around") as around:
        never_current = tracer.start_span("beside")
        ask(Model(decide=answer).client(), "?")
        for span in (agent, around, never_current):
            span.set_attributes({TOKENS: 100, "gen_ai.request.model": "m"})
        never_current.end()

    assert tokens(traced) == [("chat gpt-4o", 100)]
    assert {"inside", "around", "beside"} < {span.name for span in traced.spans()}
    assert [span["gen_ai.request.model"] for span in traced.spans() if span.name == "around"] == ["m"]
    assert caplog.text == ""


def test_so_do_those_on_a_global_provider_that_is_set_after_instrument(receiver):
    source = """
        import openai, turnspan
        turnspan.instrument()
        from opentelemetry import trace
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.trace import TracerProvider, export

        trace.set_tracer_provider(provider := TracerProvider())
        provider.add_span_processor(export.BatchSpanProcessor(OTLPSpanExporter()))
        tracer = trace.get_tracer("framework")
        with tracer.start_as_current_span("agent") as agent, tracer.start_as_current_span("step"):
            openai.OpenAI().chat.completions.create(model="m", messages=[{"role": "user", "content": "?"}])
            agent.set_attribute("gen_ai.usage.input_tokens", 100)
    """
    with Model("Hi.") as model:
        programs.python(programs.write("app.py", source), env=receiver.environment | model.environment)

    spans = receiver.spans()
    assert (spans[0].name, [span.name for span in spans if TOKENS in span]) == ("agent", ["chat m"])


def test_a_call_that_we_do_not_see_keeps_its_tokens(traced, tracer):
    async def unseen(is_over):
        with tracer.start_as_current_span("unseen") as span:
            await is_over.wait()
            span.set_attribute(TOKENS, 7)

    async def both():
        task = asyncio.create_task(unseen(is_over := asyncio.Event()))
        await asyncio.sleep(0)
        await Model("Hi.").async_client().chat.completions.create(model="gpt-4o", messages=[])
        is_over.set()
        await task

    with tracer.start_as_current_span("POST /solve"):
        asyncio.run(both())

    assert tokens(traced) == [("unseen", 7), ("chat gpt-4o", 100)]


def test_a_tracer_on_another_provider_keeps_its_tokens_and_is_warned_of(traced, caplog):
    provider, exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    rival = provider.get_tracer("rival.openai")
    for _ in range(2):
        with rival.start_as_current_span("chat", attributes={"gen_ai.request.model": "m"}) as span:
            ask(Model("Hi.").client(), "?")
            span.set_attribute(TOKENS, 100)

    assert [span.attributes[TOKENS] for span in exporter.get_finished_spans()] == [100, 100]
    assert caplog.text.count("rival.openai also traces model calls") == 1


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("is_async", [False, True])
def test_the_anthropic_client_keeps_its_spans_without_the_tokens(traced, caplog, stream, is_async):
    anthropic = pytest.importorskip("anthropic")
    if not hasattr(anthropic.Anthropic, "open_telemetry"):
        pytest.skip("this version does not trace itself")
    request = {
        "model": "m",
        "max_tokens": 9,
        "messages": [{"role": "user", "content": "?"}],
        "stream": stream,
    }

    async def ask_async(client):
        reply = await client.messages.create(**request)
        return [event async for event in reply] if stream else reply

    with application.providers(traced.receiver.url) as (provider, _):
        turnspan.instrument(tracer_provider=provider)
        option = {"open_telemetry": {"tracer_provider": provider}}
        if is_async:
            asyncio.run(ask_async(Model("Cold.").async_client(anthropic.AsyncAnthropic, **option)))
        else:
            list(Model("Cold.").client(anthropic.Anthropic, **option).messages.create(**request))

        assert tokens(traced) == [("chat m", 100)]
        assert "anthropic.messages.create" in [span.name for span in traced.spans()]
        turnspan.uninstrument()
    assert "twice" not in caplog.text
