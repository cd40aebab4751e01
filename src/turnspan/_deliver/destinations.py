"""Where a run's spans go. It is decided as each run starts, since a provider may be set at any time."""

import os
import sys
import time
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from opentelemetry import metrics as otel_metrics
from opentelemetry import trace

from turnspan._base.faults import contained
from turnspan._base.locks import RLock
from turnspan._base.patching import Patches
from turnspan._base.threads import call_program, start_thread
from turnspan._base.version import VERSION
from turnspan._deliver import sdk_compat
from turnspan._deliver.metrics import Metrics
from turnspan._deliver.otlp import targets
from turnspan._model import names
from turnspan._model.entries import Attributes, Sink
from turnspan._settings import DEFAULT_JOURNAL, Settings
from turnspan._text.fit import CONTENT_BYTES

if TYPE_CHECKING:
    from turnspan._deliver.journal.writer import JournalWriter
    from turnspan._deliver.otlp.default_providers import DefaultProviders

_FREEZING_HOSTS = ("AWS_LAMBDA_FUNCTION_NAME", "FUNCTION_TARGET", "FUNCTIONS_WORKER_RUNTIME", "VERCEL")
_RUN_END_SECONDS = 2.5

# A meter keeps its first callbacks, so a later `instrument` must go on with the same counters.
_metrics_by_provider: "weakref.WeakKeyDictionary[Any, Metrics]" = weakref.WeakKeyDictionary()

# They add up, so that a test can capture a replay.
_overrides: list[Callable[[], Sequence[Sink]]] = []


class Route(NamedTuple):
    """Where one run's spans and metrics go."""

    tracer: trace.Tracer
    sinks: Sequence[Sink]
    metrics: Metrics | None
    has_journal: bool
    ceiling: int  # the longest value that the provider keeps whole
    may_wait: bool = False  # no terminal, test or replay follows the run as it goes


NOWHERE = Route(trace.NoOpTracer(), (), metrics=None, has_journal=False, ceiling=CONTENT_BYTES)


def override_sinks(sinks: Callable[[], Sequence[Sink]]) -> Callable[[], None]:
    """Send new runs to `sinks()` and nowhere else, until the function that is returned is called.

    It holds for every `Destinations`. One that is made meanwhile makes no providers of its own.
    """
    _overrides.append(sinks)
    return lambda: _overrides.remove(sinks)


def is_serverless() -> bool:
    """Whether the host freezes the process when its handler returns."""
    return any(map(os.environ.get, _FREEZING_HOSTS))


def _global_provider(variable: str, getter: Callable[[], Any]) -> Any:
    """The global provider that the application has set, or that `variable` names. Otherwise None."""
    with contained(f"loading {variable}"):
        provider = getter()
        return None if sdk_compat.is_placeholder(provider) else provider
    return None


class Destinations:
    """The providers, the journal and the terminal that runs may go to, and the choice among them."""

    def __init__(self, settings: Settings, program_name: str) -> None:
        self._settings = settings
        self._program_name = program_name
        named = settings.journal
        self._journal_folder = named if isinstance(named, Path) else Path(DEFAULT_JOURNAL).absolute()
        self._lock = RLock()
        self._known: tuple[tuple[Any, ...], Route] | None = None
        self._on_new_provider: Callable[[], None] = lambda: None
        self._providers: dict[int, Any] = {}
        self._journal: JournalWriter | None = None
        self._has_forked = False
        self._console: Sink | None = None
        self._defaults: DefaultProviders | None = None
        if (
            not _overrides
            and self._tracer_provider() is None
            and any(map(targets.is_exported, ("traces", "metrics")))
        ):
            from turnspan._deliver.otlp import default_providers

            self._defaults = default_providers.DefaultProviders(settings, program_name, self._journal_folder)
        if settings.journal or settings.signing_key:
            self._open_journal()

    def start(self, patches: Patches, on_new_provider: Callable[[], None]) -> None:
        """Begin exporting. `on_new_provider` is called when a run first uses one of the application's."""
        self._on_new_provider = on_new_provider
        if self._defaults is not None and self._defaults.sends_spans:
            sdk_compat.route_proxy_tracers(patches, self._defaults.tracer_for)
            self._defaults.tracer_provider()
        else:
            sdk_compat.route_proxy_tracers(patches, lambda *_: None)
        if self._defaults is not None and self._meter_provider() is None:
            self._defaults.metrics()

    def exports_for(self, tracer: object) -> bool:
        """Whether a tracer belongs to the provider that we made."""
        return self._defaults is not None and getattr(tracer, "resource", None) is self._defaults.resource

    def _tracer_provider(self) -> Any:
        return self._settings.tracer_provider or _global_provider(
            "OTEL_PYTHON_TRACER_PROVIDER", trace.get_tracer_provider
        )

    def _meter_provider(self) -> Any:
        return self._settings.meter_provider or _global_provider(
            "OTEL_PYTHON_METER_PROVIDER", otel_metrics.get_meter_provider
        )

    def current(self) -> Route:
        """The route for a run that starts now."""
        if _overrides:
            sinks = [sink for override in _overrides for sink in override()]
            return Route(trace.NoOpTracer(), sinks, metrics=None, has_journal=True, ceiling=CONTENT_BYTES)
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
        if tracer_provider is None and self._defaults is not None:
            tracer_provider = self._defaults.tracer_provider() if self._defaults.sends_spans else None
            metrics = self._defaults.metrics() if meter_provider is None else None
        if meter_provider is not None:
            with contained("the meter provider"):
                if meter_provider not in _metrics_by_provider:
                    _metrics_by_provider[meter_provider] = Metrics(meter_provider)
                metrics = _metrics_by_provider[meter_provider]
        has_no_backend = tracer_provider is None and not targets.is_switched_off()
        sinks: list[Sink] = []
        if has_no_backend if settings.console is None else settings.console:
            from turnspan._deliver.terminal import TerminalTree

            self._console = self._console or TerminalTree()
            sinks.append(self._console)
        has_journal = has_no_backend if settings.journal is None else bool(settings.journal)
        if has_journal:
            sinks.append(self._open_journal())
        tracer = (tracer_provider or trace.NoOpTracerProvider()).get_tracer(names.SCOPE, VERSION)
        limit = sdk_compat.attribute_length_limit(tracer_provider)
        ceiling = CONTENT_BYTES if limit is None else min(CONTENT_BYTES, limit)
        return Route(tracer, sinks, metrics, has_journal, ceiling, may_wait=self._console not in sinks)

    def _resource(self) -> Attributes:
        """The resource that this process's spans carry, or would if they were exported."""
        from opentelemetry.sdk.resources import Resource

        from turnspan._deliver.resource import make_resource

        resource = getattr(self._tracer_provider() or self._defaults, "resource", None)
        if not isinstance(resource, Resource):
            resource = make_resource(self._program_name)
        return cast("Attributes", dict(resource.attributes))

    def _open_journal(self) -> Sink:
        if self._journal is None:
            from turnspan._deliver.journal.writer import JournalWriter

            settings = self._settings
            self._journal = JournalWriter(
                self._journal_folder,
                resource=self._resource(),
                content=settings.content,
                signing_key=settings.signing_key,
            )
        elif self._has_forked:
            # Not in `after_fork`, where an application's provider may not have its new resource yet.
            self._journal.set_resource(self._resource())
        self._has_forked = False
        return self._journal

    def after_fork(self) -> None:
        """In a forked child, have the next run decide its route and resource afresh."""
        self._known, self._has_forked = None, True
        if self._defaults is not None:
            self._defaults.after_fork()

    @staticmethod
    def is_ephemeral_process() -> bool:
        """Whether the process may stop without running its exit handlers.

        A pool's worker is killed without notice, and a serverless host freezes after its handler.
        """
        pools = sys.modules.get("multiprocessing.process")
        in_pool = pools is not None and pools.current_process().daemon
        return in_pool or is_serverless()

    def after_run(self) -> None:
        """In an ephemeral process, deliver the run that has just ended."""
        if self.is_ephemeral_process():
            # A backend that is down must not slow every run.
            if self._defaults is None or not self._defaults.is_failing:
                self.flush(_RUN_END_SECONDS)
            elif self._journal is not None:
                self._journal.flush(_RUN_END_SECONDS)
            if self._defaults is not None:
                self._defaults.copy_to_disk()

    def flush(self, timeout: float) -> bool:
        """Deliver what is queued everywhere. True only if all of it arrived in time."""
        deadline = time.monotonic() + timeout
        flushed = [_flush_within(provider) for provider in list(self._providers.values())]
        whole = self._journal is None or self._journal.flush(timeout)
        if self._defaults is not None:
            whole &= self._defaults.flush(max(deadline - time.monotonic(), 0))
        for wait in flushed:
            whole &= wait(max(deadline - time.monotonic(), 0))
        return whole

    def close(self, timeout: float) -> None:
        """Close the journal and our providers. The application's are its own to flush and shut down."""
        deadline = time.monotonic() + timeout
        if self._journal is not None:
            with contained("closing the journal"):
                self._journal.close(timeout)
        if self._defaults is not None:
            self._defaults.close(max(deadline - time.monotonic(), 0))

    def application_providers(self) -> list[Any]:
        """The application's tracer and meter providers, each once."""
        providers = [*self._providers.values(), self._tracer_provider(), self._meter_provider()]
        return list({id(each): each for each in providers if each}.values())

    def close_and_flush_providers(self, timeout: float) -> None:
        """As `close`, in a process that will not run the exit handlers of the application's providers."""
        deadline = time.monotonic() + timeout
        flushed = list(map(_flush_within, self.application_providers()))
        self.close(timeout)
        for wait in flushed:
            wait(max(deadline - time.monotonic(), 0))

    def seal_journal(self, timeout: float) -> None:
        """Store and seal what the journal has been given."""
        if self._journal is not None:
            self._journal.close(timeout)


def _flush_within(provider: Any) -> Callable[[float], bool]:
    """Start a provider's flush, and return a function that waits for its result.

    It runs on a thread, because the SDK's `force_flush` ignores its timeout.
    """
    flushed: list[bool] = []

    def flush() -> None:
        with contained("the provider's flush"):
            flushed.append(provider.force_flush() is not False if hasattr(provider, "force_flush") else True)

    thread = start_thread("flush", lambda: call_program(flush))

    def wait(timeout: float) -> bool:
        thread.join(timeout)
        return flushed == [True]

    return wait
