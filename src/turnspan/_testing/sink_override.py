"""Sending runs to a test in place of wherever they would go, and then putting everything back."""

import functools
from collections.abc import Callable, Sequence

from opentelemetry import trace

from turnspan import _active, _lifecycle, _runtime
from turnspan._export.destinations import Destinations, Route
from turnspan._model.entries import Sink
from turnspan._patching import Patches
from turnspan._runtime import Runtime
from turnspan._text.fit import CONTENT_BYTES

_NO_PROVIDER = trace.NoOpTracerProvider()

# They add up, so that a test can capture a replay.
_in_force: list[Callable[[Runtime], Sequence[Sink]]] = []


def _route() -> Route:
    runtime = _active.runtime
    sinks = [] if runtime is None else [sink for sinks_for in _in_force for sink in sinks_for(runtime)]
    return Route(trace.NoOpTracer(), sinks, metrics=None, has_journal=True, ceiling=CONTENT_BYTES)


class _DivertedRoutes(Destinations):
    def _tracer_provider(self) -> trace.TracerProvider:
        return _NO_PROVIDER  # so that no exporter is made

    def current(self) -> Route:
        return _route()


class SinkOverride:
    """In force from when it is made until `end`. `sinks_for` is asked as each run starts."""

    def __init__(self, sinks_for: Callable[[Runtime], Sequence[Sink]]) -> None:
        self._found, self._found_settings = _active.runtime, dict(_lifecycle._given)
        self._patches = Patches()
        _in_force.append(sinks_for)
        self._patches.on_undo(functools.partial(_in_force.remove, sinks_for))
        # This covers a program that calls `instrument` during the test, whatever its settings.
        self._patches.replace(_runtime, "Destinations", _DivertedRoutes)
        if self._found is not None:
            # The runtime stays, because stopping it would undo what `patch` has wrapped.
            settle(self._found)
            self._patches.replace(self._found, "route", _route)
            return
        try:
            _lifecycle.instrument()
        except BaseException:
            self._patches.undo()
            raise

    def end(self) -> None:
        replaced = _active.runtime is not self._found
        if replaced:
            _lifecycle.uninstrument()
        self._patches.undo()
        if replaced and self._found is not None:
            _lifecycle.instrument(**self._found_settings)


def settle(runtime: Runtime) -> None:
    """End the streams and runs that the program has left, as `flush` does."""
    runtime.reaper.catch_up()
    runtime._sweep(impatient=True)


def end_open_runs(is_ours: Callable[[str], bool], *, wrapped_too: bool) -> None:
    """A run with no `@agent` that stopped short of an answer would otherwise wait for its timeout."""
    if (runtime := _active.runtime) is None:
        return
    settle(runtime)
    for run in reversed(list(runtime._runs)):
        if is_ours(run.id) and (wrapped_too or (run.inferred and not run.busy)):
            run.end("exit")
