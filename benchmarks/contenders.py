"""Each way of tracing the agent. A function here sets one up and returns its flush."""

import io
import os
import socket

from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace import SpanLimits, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult
from workload import replace

# Encoded OTLP requests, in place of a backend.
received: dict[str, list[bytes]] = {"spans": [], "metrics": []}
# Whatever makes a figure worthless: a swallowed error, or a try at the network.
faults: list[str] = []

FLOOR_ATTRIBUTES = {
    **{f"bench.text.{index}": f"value-{index}" for index in range(9)},
    **{f"bench.count.{index}": 100 + index for index in range(4)},
    "bench.ratio": 0.25,
    "bench.flag": True,
}


def forbid_network():
    def refuse(*arguments, **_):
        faults.append(f"it tried the network: {arguments}")
        raise OSError("the benchmark has no network")

    socket.getaddrinfo = socket.socket.connect = socket.socket.connect_ex = refuse


class MemoryExporter(SpanExporter):
    """Encodes as the stock OTLP exporter does."""

    def export(self, spans):
        received["spans"].append(encode_spans(spans).SerializePartialToString())
        return SpanExportResult.SUCCESS


def batch_processor():
    # A model that answers at once would overflow the stock queue.
    return BatchSpanProcessor(MemoryExporter(), max_queue_size=100_000)


def sdk_provider(**options):
    provider = TracerProvider(shutdown_on_exit=False, **options)
    provider.add_span_processor(batch_processor())
    return provider


def untraced(agent):
    return lambda: True


def floor(agent):
    provider = sdk_provider()
    tracer = provider.get_tracer("floor")

    def in_span(name, function):
        def traced(*arguments):
            with tracer.start_as_current_span(name, attributes=FLOOR_ATTRIBUTES):
                return function(*arguments)

        return traced

    # The last turn calls no tool, and the run's span makes up for it.
    agent.solve, agent.step = in_span("run", agent.solve), in_span("turn", agent.step)
    agent.ask, agent.act = in_span("chat", agent.ask), in_span("tool", agent.act)
    return provider.force_flush


def _receive(transport, body, timeout):
    from requests import Response

    received["spans" if transport._connection.signal == "traces" else "metrics"].append(body)
    answer = Response()
    answer.status_code, answer.raw = 200, io.BytesIO()
    return answer


def turnspan_inferred(agent):
    import turnspan
    from turnspan import _faults
    from turnspan._export.http_transport import HttpTransport

    replace(HttpTransport, "_post", _receive)
    _faults.listeners.append(lambda stage, error: faults.append(f"{stage} failed: {error!r}"))
    os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] = "http://collector.invalid:4318"
    turnspan.instrument()
    return lambda: turnspan.flush(120)


def turnspan_agent(agent):
    import turnspan

    agent.solve, agent.listen = turnspan.agent(agent.solve), turnspan.agent(agent.listen)
    agent.tools = {name: turnspan.tool(function) for name, function in agent.tools.items()}
    return turnspan_inferred(agent)


def turnspan_sampled_out(agent):
    os.environ["OTEL_TRACES_SAMPLER"] = "always_off"
    return turnspan_agent(agent)


def turnspan_on_sdk(agent):
    """The application's own provider, with the stock processor and encoder. Like the rivals, no metrics."""
    import turnspan

    turnspan_agent(agent)
    turnspan.instrument(tracer_provider=sdk_provider())
    return lambda: turnspan.flush(120)


def genai(agent):
    os.environ["OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"] = "SPAN_ONLY"
    from opentelemetry.instrumentation.genai.openai import OpenAIInstrumentor

    provider = sdk_provider()
    OpenAIInstrumentor().instrument(tracer_provider=provider)
    return provider.force_flush


def openinference(agent):
    from openinference.instrumentation.openai import OpenAIInstrumentor

    # It makes attributes for each message, and would lose most under the SDK's limit of 128.
    provider = sdk_provider(span_limits=SpanLimits(max_span_attributes=10_000))
    OpenAIInstrumentor().instrument(tracer_provider=provider)
    return provider.force_flush


def langfuse(agent):
    import langfuse.openai  # importing it patches the client

    client = langfuse.Langfuse(
        public_key="unused",
        secret_key="unused",
        base_url="http://langfuse.invalid",
        span_exporter=MemoryExporter(),
    )
    return client.flush


def logfire(agent):
    import logfire

    logfire.configure(send_to_logfire=False, console=False, additional_span_processors=[batch_processor()])
    logfire.instrument_openai(agent.client)
    return logfire.force_flush
