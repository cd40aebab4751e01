"""The OpenTelemetry providers of an application that sets up its own."""

import contextlib

from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

tracer_provider = meter_provider = None
# Variables, not keywords, so that they still hold when a test calls `instrument` after `uninstrument`.
ENVIRONMENT = {
    "TURNSPAN_TRACER_PROVIDER": f"{__name__}:tracer_provider",
    "TURNSPAN_METER_PROVIDER": f"{__name__}:meter_provider",
}
_QUEUED_SPANS = 10_000  # room for a whole corpus


@contextlib.contextmanager
def providers(url):
    """Makes the two providers that `ENVIRONMENT` names. They export over OTLP to `url`."""
    global tracer_provider, meter_provider
    tracer_provider = TracerProvider()
    tracer_provider.add_span_processor(
        BatchSpanProcessor(OTLPSpanExporter(f"{url}/v1/traces"), max_queue_size=_QUEUED_SPANS)
    )
    meter_provider = MeterProvider([PeriodicExportingMetricReader(OTLPMetricExporter(f"{url}/v1/metrics"))])
    try:
        yield tracer_provider, meter_provider
    finally:
        tracer_provider.shutdown()
        meter_provider.shutdown()
