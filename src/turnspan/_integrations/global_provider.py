"""The patch that notices when the application sets OpenTelemetry's global tracer provider."""

from opentelemetry import trace

from turnspan._deliver import repeated_tokens
from turnspan._runs.runtime import Runtime


def install(runtime: Runtime) -> None:
    """Watch the provider as soon as it is set, since a framework starts its spans before our first run."""
    original = trace.set_tracer_provider

    @runtime.patches.replacing(trace, "set_tracer_provider")
    def set_tracer_provider(tracer_provider: trace.TracerProvider) -> None:
        original(tracer_provider)
        if not runtime.stopped and runtime.settings.tracer_provider is None:
            repeated_tokens.watch(trace.get_tracer_provider())
