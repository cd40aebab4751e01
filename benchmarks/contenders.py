"""Each way of tracing the agent. A function here sets one up and returns its flush."""

import math
import os
import socket

from opentelemetry.exporter.otlp.proto.common.metrics_encoder import encode_metrics
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import MetricExporter, MetricExportResult, PeriodicExportingMetricReader
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import SpanLimits, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult
from workload import replace

# The service's name on the stock provider, by which its spans are known in the exported bytes.
STOCK = "stock-provider"
# Those whose spans do not come from it.
OWN_PROVIDER = ("turnspan_own_agent", "turnspan_own_inferred")

# Encoded OTLP requests, in place of a backend.
received: dict[str, list[bytes]] = {"spans": [], "metrics": []}
# Whatever makes a figure worthless: a swallowed error, or a try at the network.
faults: list[str] = []


def forbid_network(but=None):
    """`but` is the address of the benchmark's own server, if it has one."""

    def guard(function, address_in):
        def guarded(*arguments, **options):
            if address_in(arguments) == but:
                return function(*arguments, **options)
            faults.append(f"it tried the network: {arguments}")
            raise OSError("the benchmark has no network")

        return guarded

    socket.getaddrinfo = guard(socket.getaddrinfo, lambda arguments: arguments[:2])
    socket.socket.connect = guard(socket.socket.connect, lambda arguments: arguments[1])
    socket.socket.connect_ex = guard(socket.socket.connect_ex, lambda arguments: arguments[1])


class MemoryExporter(SpanExporter):
    """Encodes as the stock OTLP exporter does."""

    def export(self, spans):
        received["spans"].append(encode_spans(spans).SerializePartialToString())
        return SpanExportResult.SUCCESS


class MemoryMetricExporter(MetricExporter):
    """Encodes as the stock OTLP exporter does."""

    def export(self, metrics_data, timeout_millis=0, **_):
        received["metrics"].append(encode_metrics(metrics_data).SerializePartialToString())
        return MetricExportResult.SUCCESS

    def force_flush(self, timeout_millis=0):
        return True

    def shutdown(self, timeout_millis=0, **_):
        pass


def batch_processor():
    # A model that answers at once would overflow the stock queue.
    return BatchSpanProcessor(MemoryExporter(), max_queue_size=100_000)


def sdk_provider(**options):
    provider = TracerProvider(
        resource=Resource.create({"service.name": STOCK}), shutdown_on_exit=False, **options
    )
    provider.add_span_processor(batch_processor())
    return provider


def sdk_meter_provider():
    """It exports when flushed, and at no other time."""
    reader = PeriodicExportingMetricReader(MemoryMetricExporter(), export_interval_millis=math.inf)
    return MeterProvider([reader], shutdown_on_exit=False)


def untraced(agent):
    return lambda: True


def _receive(transport, url, body, timeout):
    from turnspan._deliver.otlp.http_connection import Answer

    received["spans" if transport._connection.signal == "traces" else "metrics"].append(body)
    return Answer(200, "OK", {}, b"")


def start_turnspan(**settings):
    import turnspan
    from turnspan._base import faults as _faults

    _faults.listeners.append(lambda stage, error: faults.append(f"{stage} failed: {error!r}"))
    turnspan.instrument(**settings)
    return lambda: turnspan.flush(120)


def wrap(agent, as_agent, as_tool):
    agent.solve = as_agent(agent.solve)
    agent.tools = {name: as_tool(function) for name, function in agent.tools.items()}


def decorate(agent):
    import turnspan

    wrap(agent, turnspan.agent, turnspan.tool)


def turnspan_inferred(agent):
    return start_turnspan(tracer_provider=sdk_provider(), meter_provider=sdk_meter_provider())


def turnspan_agent(agent):
    decorate(agent)
    return turnspan_inferred(agent)


def turnspan_sampled_out(agent):
    os.environ["OTEL_TRACES_SAMPLER"] = "always_off"
    return turnspan_agent(agent)


def turnspan_own_inferred(agent):
    """On the providers that turnspan makes when it is given only an endpoint."""
    from turnspan._deliver.otlp.http_transport import HttpTransport

    replace(HttpTransport, "_post", _receive)
    os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] = "http://collector.invalid:4318"
    return start_turnspan()


def turnspan_own_agent(agent):
    decorate(agent)
    return turnspan_own_inferred(agent)


def genai(agent):
    os.environ["OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"] = "SPAN_ONLY"
    from opentelemetry.instrumentation.genai.openai import OpenAIInstrumentor
    from opentelemetry.util.genai.handler import TelemetryHandler
    from opentelemetry.util.genai.types import InputMessage, OutputMessage, TextPart

    provider = sdk_provider()
    OpenAIInstrumentor().instrument(tracer_provider=provider)
    handler = TelemetryHandler(tracer_provider=provider)

    def as_agent(solve):
        def traced(question):
            with handler.invoke_local_agent(agent_name=solve.__name__) as invocation:
                invocation.input_messages = [InputMessage("user", [TextPart(question)])]
                answer = solve(question)
                invocation.output_messages = [OutputMessage("assistant", [TextPart(answer)])]
                return answer

        return traced

    def as_tool(function):
        def traced(**arguments):
            with handler.tool(function.__name__, tool_type="function") as invocation:
                invocation.arguments = arguments
                invocation.tool_result = result = function(**arguments)
                return result

        return traced

    wrap(agent, as_agent, as_tool)
    return provider.force_flush


def openinference(agent):
    from openinference.instrumentation import OITracer, TraceConfig
    from openinference.instrumentation.openai import OpenAIInstrumentor

    # It makes attributes for each message, and would lose most under the SDK's limit of 128.
    provider = sdk_provider(span_limits=SpanLimits(max_span_attributes=10_000))
    OpenAIInstrumentor().instrument(tracer_provider=provider)
    tracer = OITracer(provider.get_tracer("agent"), TraceConfig())
    wrap(agent, tracer.agent, tracer.tool)
    return provider.force_flush


def langfuse(agent):
    import langfuse.openai  # importing it patches the client

    # It adds a processor of its own to the provider. That is told to keep nothing, so only ours exports.
    provider = sdk_provider()
    langfuse.Langfuse(
        public_key="unused",
        secret_key="unused",
        base_url="http://langfuse.invalid",
        tracer_provider=provider,
        span_exporter=MemoryExporter(),
        should_export_span=lambda span: False,
    )
    wrap(agent, langfuse.observe(as_type="agent"), langfuse.observe(as_type="tool"))
    return provider.force_flush
