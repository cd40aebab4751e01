"""A provider's flush, a freeze and `os._exit` find every run that has ended."""

import os

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from support import programs
from support.loops import LOOKUP, ask, native_loop, text_loop
from support.model import Model
from support.wire import call

import turnspan


class Application:
    """A program with a tracer provider of its own."""

    def __init__(self, processor=BatchSpanProcessor):
        self.exporter, self.provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
        self.processor = processor(self.exporter)
        self.provider.add_span_processor(self.processor)
        turnspan.instrument(tracer_provider=self.provider)

    def runs(self):
        spans = [span.attributes for span in self.exporter.get_finished_spans()]
        return [(s["react.run.outcome"], s["react.run.turns"]) for s in spans if "react.run.outcome" in s]


@pytest.fixture
def app():
    application = Application()
    yield application
    turnspan.uninstrument()
    application.provider.shutdown()


@pytest.mark.parametrize("method", ["force_flush", "shutdown"])
@pytest.mark.parametrize("owner", ["provider", "processor"])
def test_an_application_that_flushes_has_the_run_that_has_just_answered(app, owner, method):
    ask(Model("Hello.").client(), "Hi")
    getattr(getattr(app, owner), method)()
    assert app.runs() == [("final", 1)]


def test_a_flush_leaves_alone_a_loop_that_is_running_its_tool(app):
    client = Model(call("lookup", order="7"), "Shipped.").client()
    native_loop(client, {"lookup": lambda order: app.provider.force_flush()})
    app.provider.force_flush()
    assert app.runs() == [("final", 2)]


def test_only_the_shutdown_of_its_own_provider_ends_a_run_that_stopped_at_an_action(app):
    ask(Model(call("lookup", order="7")).client(), "Where is order 7?", tools=[LOOKUP])
    TracerProvider(shutdown_on_exit=False).shutdown()
    app.provider.force_flush()
    assert app.runs() == []
    app.provider.shutdown()
    assert app.runs() == [("unfinished", 1)]


def test_a_processor_that_flushes_after_each_span_splits_no_run():
    class Eager(SimpleSpanProcessor):
        def on_end(self, span):
            super().on_end(span)
            app.provider.force_flush()

    app = Application(Eager)
    client = Model("I will think about where the order could be.", "It has shipped.").client()
    text_loop(client, "Invalid format. Try again.")
    app.provider.force_flush()
    assert app.runs() == [("final", 2)]


@pytest.mark.parametrize("whose", ["turnspan", "provider"])
def test_on_a_serverless_host_a_flush_delivers_the_last_turn(app, monkeypatch, whose):
    monkeypatch.setenv("AWS_LAMBDA_FUNCTION_NAME", "shop")
    ask(Model(call("lookup", order="7")).client(), "Where is order 7?", tools=[LOOKUP])
    assert turnspan.flush() if whose == "turnspan" else app.provider.force_flush()
    assert app.runs() == [("unfinished", 1)]


def test_on_a_serverless_host_the_end_of_one_run_ends_no_other(app, monkeypatch):
    monkeypatch.setenv("AWS_LAMBDA_FUNCTION_NAME", "shop")

    def lookup(order):
        with turnspan.context(user_id="bo"):
            return ask(Model("Hello.").client(), "Hi").choices[0].message.content

    native_loop(Model(call("lookup", order="7"), "Shipped.").client(), {"lookup": lookup})
    assert app.runs() == [("final", 1), ("final", 2)]


TASK = """
import os, httpx2

def task():
    import turnspan

    turnspan.instrument()
    tools = [{"type": "function", "function": {"name": "lookup"}}]
    body = {"model": "gpt-4o", "messages": [{"role": "user", "content": "Order 7?"}], "tools": tools}
    httpx2.post(os.environ["OPENAI_BASE_URL"] + "/chat/completions", json=body)
"""
OWN_PROVIDER = """
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

trace.set_tracer_provider(provider := TracerProvider())
provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
"""


def actions_delivered(receiver, source, **env):
    env |= receiver.environment | {"OTEL_BSP_SCHEDULE_DELAY": "600000"}
    with Model(call("lookup", order="7")) as model:
        programs.python(programs.write("app.py", source), env=model.environment | env)
    return [turn["react.action.name"] for turn in receiver.spans().turns]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it forks")
@pytest.mark.parametrize(
    "source",
    [
        "task(); os._exit(0)",
        "os.wait() if os.fork() else (task(), os._exit(0))",
        f"{OWN_PROVIDER}os.wait() if os.fork() else (task(), os._exit(0))",
        "import signal; signal.signal(15, lambda *_: os._exit(0)); task(); signal.raise_signal(15)",
    ],
    ids=["unforked", "forked", "own provider", "in a signal handler"],
)
def test_a_task_that_leaves_by_os_exit_is_delivered(receiver, source):
    assert actions_delivered(receiver, TASK + source) == ["lookup"]


def test_lambda_freezes_only_after_the_last_turn_is_delivered(receiver):
    frozen = "import os\nclass LambdaRuntimeClient:\n def wait_next_invocation(self): os.kill(os.getpid(), 9)"
    programs.write("awslambdaric/__init__.py", "")
    programs.write("awslambdaric/lambda_runtime_client.py", frozen)
    source = f"""{TASK}
from awslambdaric.lambda_runtime_client import LambdaRuntimeClient
client = LambdaRuntimeClient()
task()
client.wait_next_invocation()
"""
    assert actions_delivered(receiver, source, AWS_LAMBDA_FUNCTION_NAME="shop") == ["lookup"]
