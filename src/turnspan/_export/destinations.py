"""Where a run's spans go. It is decided as each run starts, since a provider may be set at any time."""

import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from opentelemetry import metrics as otel_metrics
from opentelemetry import trace

from turnspan._export import otlp
from turnspan._export.metrics import Metrics
from turnspan._faults import contained
from turnspan._model import names
from turnspan._model.entries import Attributes, Sink
from turnspan._patching import Patches
from turnspan._settings import DEFAULT_JOURNAL, Settings
from turnspan._text.fit import CONTENT_BYTES
from turnspan._threads import start_thread
from turnspan._version import VERSION

if TYPE_CHECKING:
    from turnspan._export.default_providers import DefaultProviders

_FREEZING_HOSTS = ("AWS_LAMBDA_FUNCTION_NAME", "FUNCTION_TARGET", "FUNCTIONS_WORKER_RUNTIME", "VERCEL")
_RUN_END_SECONDS = 2.5

# A meter keeps its first callbacks, so a later `instrument` must go on with the same counters.
_metrics_by_provider: "weakref.WeakKeyDictionary[Any, Metrics]" = weakref.WeakKeyDictionary()


class Route(NamedTuple):
    tracer: trace.Tracer
    sinks: Sequence[Sink]
    metrics: Metrics | None
    has_journal: bool
    ceiling: int  # the longest value that the provider keeps whole


def _is_set(provider: object) -> bool:
    return "Proxy" not in type(provider).__name__


def _global(variable: str, getter: Callable[[], Any]) -> Any:
    with contained(f"loading {variable}"):
        provider = getter()
        return provider if _is_set(provider) else None
    return None


class Destinations:
    def __init__(self, settings: Settings, program_name: str) -> None:
        self._settings = settings
        self._program_name = program_name
        self._default_journal = Path(DEFAULT_JOURNAL).absolute()
        self._lock = threading.RLock()
        self._known: tuple[tuple[Any, ...], Route] | None = None
        self._on_new_provider: Callable[[], None] = lambda: None
        self._providers: dict[int, Any] = {}
        self._journal: Sink | None = None
        self._console: Sink | None = None
        self._own: DefaultProviders | None = None
        if self._tracer_provider() is None and otlp.endpoint() is not None:
            from turnspan._export import default_providers

            self._own = default_providers.DefaultProviders(program_name)
        if settings.journal or settings.signing_key:
            self._open_journal()

    def start(self, patches: Patches, on_new_provider: Callable[[], None]) -> None:
        self._on_new_provider = on_new_provider
        if self._own is not None:
            self._own.lend(patches)
            self._own.start(with_metrics=self._meter_provider() is None)

    def _tracer_provider(self) -> Any:
        return self._settings.tracer_provider or _global(
            "OTEL_PYTHON_TRACER_PROVIDER", trace.get_tracer_provider
        )

    def _meter_provider(self) -> Any:
        return self._settings.meter_provider or _global(
            "OTEL_PYTHON_METER_PROVIDER", otel_metrics.get_meter_provider
        )

    def current(self) -> Route:
        key = (self._tracer_provider(), self._meter_provider())
        if (known := self._known) is None or known[0] != key:
            with self._lock:
                known = self._known = (key, self._build(key[0], key[1]))
        return known[1]

    def _build(self, tracer_provider: Any, meter_provider: Any) -> Route:
        settings, metrics = self._settings, None
        for provider in (tracer_provider, meter_provider):
            if provider is not None and id(provider) not in self._providers:
                self._providers[id(provider)] = provider
                self._on_new_provider()
        if tracer_provider is None and self._own is not None:
            tracer_provider = self._own.tracer_provider
            metrics = self._own.start(with_metrics=meter_provider is None)
        if meter_provider is not None:
            with contained("the meter provider"):
                if meter_provider not in _metrics_by_provider:
                    _metrics_by_provider[meter_provider] = Metrics(
                        meter_provider.get_meter(names.SCOPE, VERSION)
                    )
                metrics = _metrics_by_provider[meter_provider]
        embedded = tracer_provider is None and not otlp.is_switched_off()
        sinks: list[Sink] = []
        if embedded if settings.console is None else settings.console:
            from turnspan._render.tree import TerminalTree

            self._console = self._console or TerminalTree()
            sinks.append(self._console)
        has_journal = embedded if settings.journal is None else bool(settings.journal)
        if has_journal:
            sinks.append(self._open_journal())
        tracer = (tracer_provider or trace.NoOpTracerProvider()).get_tracer(names.SCOPE, VERSION)
        limit = getattr(getattr(tracer_provider, "_span_limits", None), "max_span_attribute_length", None)
        ceiling = min(CONTENT_BYTES, limit) if type(limit) is int else CONTENT_BYTES
        return Route(tracer, sinks, metrics, has_journal, ceiling)

    def _open_journal(self) -> Sink:
        if self._journal is None:
            from opentelemetry.sdk.resources import Resource

            from turnspan._export.resource import make_resource
            from turnspan._journal.writer import JournalWriter

            settings = self._settings
            provider = self._tracer_provider() or (self._own and self._own.tracer_provider)
            resource = getattr(provider, "resource", None)
            if not isinstance(resource, Resource):
                resource = make_resource(self._program_name)
            self._journal = JournalWriter(
                settings.journal if isinstance(settings.journal, Path) else self._default_journal,
                resource=cast("Attributes", dict(resource.attributes)),
                content=settings.content,
                signing_key=settings.signing_key,
            )
        return self._journal

    def after_fork(self) -> None:
        self._lock, self._known = threading.RLock(), None
        if self._own is not None:
            self._own.after_fork()

    @staticmethod
    def is_ephemeral_process() -> bool:
        """A pool's worker is killed without notice, and a serverless host freezes after its handler."""
        pools = sys.modules.get("multiprocessing.process")
        in_pool = pools is not None and pools.current_process().daemon
        return in_pool or any(map(os.environ.get, _FREEZING_HOSTS))

    def after_run(self) -> None:
        if self.is_ephemeral_process():
            # A backend that is down must not slow every run.
            if self._own is None or not self._own.is_failing:
                self.flush(_RUN_END_SECONDS)
            elif self._journal is not None:
                self._journal.flush(_RUN_END_SECONDS)

    def flush(self, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        flushed = [_flush_within(provider) for provider in list(self._providers.values())]
        whole = self._journal is None or self._journal.flush(timeout)
        if self._own is not None:
            whole &= self._own.flush(max(deadline - time.monotonic(), 0))
        for wait in flushed:
            whole &= wait(max(deadline - time.monotonic(), 0))
        return whole

    def close(self, timeout: float) -> None:
        """The application's providers are its own to flush and shut down."""
        deadline = time.monotonic() + timeout
        if self._journal is not None:
            with contained("closing the journal"):
                self._journal.close(timeout)
        if self._own is not None:
            self._own.close(max(deadline - time.monotonic(), 0))


def _flush_within(provider: Any) -> Callable[[float], bool]:
    """On a thread, because the SDK's `force_flush` ignores its timeout."""
    flushed: list[bool] = []

    def flush() -> None:
        with contained("the provider's flush"):
            flushed.append(provider.force_flush() is not False if hasattr(provider, "force_flush") else True)

    thread = start_thread("flush", flush)

    def wait(timeout: float) -> bool:
        thread.join(timeout)
        return flushed == [True]

    return wait
