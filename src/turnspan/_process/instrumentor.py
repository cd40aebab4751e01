"""The entry point that `opentelemetry-instrument` loads."""

from collections.abc import Collection
from typing import Any

from turnspan._process.lifecycle import instrument, uninstrument


class TurnspanInstrumentor:
    """turnspan as an OpenTelemetry instrumentor.

    It has the methods of `BaseInstrumentor` without inheriting them, so that package is no dependency.
    """

    def instrumentation_dependencies(self) -> Collection[str]:
        return ()

    def instrument(self, **options: Any) -> None:
        instrument(
            tracer_provider=options.get("tracer_provider"), meter_provider=options.get("meter_provider")
        )

    def uninstrument(self, **options: Any) -> None:
        uninstrument()
