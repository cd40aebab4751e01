"""The providers that we make when the standard variables ask for export and the application has none."""

import time
from pathlib import Path
from typing import Any

from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.id_generator import IdGenerator

from turnspan._base.faults import warn_once
from turnspan._base.locks import RLock
from turnspan._deliver.metrics import Metrics
from turnspan._deliver.otlp import sdk_options, targets
from turnspan._deliver.otlp.client import OtlpClient
from turnspan._deliver.otlp.console import ConsoleClient
from turnspan._deliver.otlp.delivery import Delivery
from turnspan._deliver.otlp.foreign_text import TextGate
from turnspan._deliver.otlp.metric_sender import MetricSender
from turnspan._deliver.otlp.undelivered import Receipts
from turnspan._deliver.otlp.variables import disabled_instrumentations
from turnspan._deliver.resource import for_this_process, make_resource
from turnspan._deliver.sdk_compat import IgnoresForks
from turnspan._deliver.spans import chosen_span_id, new_id
from turnspan._model import names
from turnspan._settings import Settings

# Given real spans, Anthropic's client would add a trace header to the program's requests.
_ANTHROPIC_SCOPES = "com.anthropic.sdk.python"


class PrivateIds(IdGenerator):
    """Makes span and trace ids without drawing on `random`, which the program may have seeded."""

    def generate_span_id(self) -> int:
        return chosen_span_id.get() or new_id(64)

    def generate_trace_id(self) -> int:
        return new_id(128)


class _NoSpans(trace.NoOpTracer):
    """A tracer whose spans have no ids. `NoOpTracer` reuses the current span's, which would be sent."""

    def start_span(self, *_: Any, **__: Any) -> trace.Span:
        return trace.INVALID_SPAN


class _TracerProvider(IgnoresForks, TracerProvider):
    """The SDK's tracer provider, for one process."""


class DefaultProviders:
    """Our tracer provider and meter provider, which share one resource and export as the variables say."""

    def __init__(self, settings: Settings, program_name: str, journal_folder: Path) -> None:
        self._settings = settings
        self.resource = make_resource(program_name)
        self._deliveries: list[Delivery] = []
        if targets.is_printed():
            self._deliveries.append(Delivery(ConsoleClient, self._count_loss))
        if (endpoint := targets.endpoint()) is not None:
            delivery = Delivery(
                lambda: OtlpClient("traces"),
                self._count_loss,
                None if settings.journal is False else journal_folder,
                lambda: Receipts(journal_folder, endpoint) if settings.journal else None,
            )
            self._deliveries.append(delivery)
        self.sends_spans = bool(self._deliveries)
        self._sends_metrics = targets.is_exported("metrics")
        # Frameworks that trace themselves export only through our provider, so this must switch them off.
        self._disabled = disabled_instrumentations()
        self._begin_process()

    def _begin_process(self) -> None:
        self._lock = RLock()
        self._tracer_provider: TracerProvider | None = None
        self._tracers: dict[tuple[str, str | None], trace.Tracer] = {}
        self._sender: MetricSender | None = None
        self._has_lost_spans = False

    def after_fork(self) -> None:
        """Leave the parent's providers and queue. The child makes its own when it first traces."""
        self.resource = for_this_process(self.resource)
        self._begin_process()
        for delivery in self._deliveries:
            delivery.after_fork()

    @property
    def is_failing(self) -> bool:
        """Whether the latest export of spans failed, or a flush has timed out since."""
        return any(delivery.is_failing for delivery in self._deliveries)

    def tracer_provider(self) -> TracerProvider:
        """This process's provider. The first call makes it, and starts delivery."""
        with self._lock:
            if self._tracer_provider is None:
                provider = _TracerProvider(
                    resource=self.resource,
                    shutdown_on_exit=False,
                    id_generator=PrivateIds(),
                    sampler=sdk_options.sampler(),
                    span_limits=sdk_options.span_limits(),
                )
                provider.add_span_processor(TextGate(self._settings, self._deliveries))
                for delivery in self._deliveries:
                    delivery.start()
                self._tracer_provider = provider
            return self._tracer_provider

    def metrics(self) -> Metrics | None:
        """This process's metrics, unless they are switched off. The first call starts sending them."""
        with self._lock:
            if self._sends_metrics and self._sender is None:
                self._sender = MetricSender(self.resource)
            return None if self._sender is None else self._sender.metrics

    def tracer_for(self, name: str, version: str | None, schema_url: str | None) -> trace.Tracer | None:
        """The tracer for another library's spans, or None if that library is to be left out."""
        if name.startswith(_ANTHROPIC_SCOPES):
            return _NoSpans()
        if name in self._disabled:
            return None
        if (name, version) not in self._tracers:
            self._tracers[name, version] = self.tracer_provider().get_tracer(name, version, schema_url)
        return self._tracers[name, version]

    def flush(self, timeout: float) -> bool:
        """Send the queued spans and the metrics. True if they all arrived in time."""
        deadline, sender = time.monotonic() + timeout, self._sender
        if sender is not None:
            sender.ask()
        delivered = True
        for delivery in self._deliveries:
            delivered &= delivery.force_flush(int(max(deadline - time.monotonic(), 0) * 1000))
        if sender is not None and delivered:
            delivered = sender.wait(max(deadline - time.monotonic(), 0))
            self._warn_of_metrics(sender)
        return delivered

    def copy_to_disk(self) -> None:
        """Store the spans that have yet to arrive, in case the process is killed."""
        for delivery in self._deliveries:
            delivery.copy_to_disk()

    def close(self, timeout: float) -> None:
        """Send what is left for up to `timeout` seconds, then end the threads."""
        deadline, sender = time.monotonic() + timeout, self._sender
        if sender is not None:
            sender.ask()
        for delivery in self._deliveries:
            delivery.close(max(deadline - timeout * 0.1 - time.monotonic(), 0))
        if sender is not None:
            if self._has_lost_spans:
                sender.ask()  # with the count of what was lost
            sender.wait(max(deadline - time.monotonic(), 0))
            sender.close()
            self._warn_of_metrics(sender)

    def _warn_of_metrics(self, sender: MetricSender) -> None:
        if sender.refusal is not None and not self.is_failing:
            warn_once(
                "metrics",
                f"the endpoint took the spans but not the metrics ({sender.refusal}). If it stores only "
                "traces, as Jaeger does, set OTEL_METRICS_EXPORTER=none.",
            )

    def _count_loss(self, count: int) -> None:
        self._has_lost_spans = True
        if self._sender is not None:
            self._sender.metrics.count(names.METRIC_LOST_SPANS, (), count)
