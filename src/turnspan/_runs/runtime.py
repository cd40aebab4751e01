"""`Runtime`: everything that exists between `instrument` and `uninstrument`."""

import dataclasses
import os
import time
from collections.abc import Callable
from functools import partial

from turnspan._base.faults import contained
from turnspan._base.naming import program_name
from turnspan._base.patching import Patches
from turnspan._base.threads import start_thread
from turnspan._checks.specs import AgentSpec
from turnspan._deliver.destinations import Destinations, is_serverless
from turnspan._runs.tracker import RunTracker
from turnspan._settings import Settings

# The settings that say how runs are read and checked. A change of any other needs new `Destinations`.
_ABOUT_RUNS = {
    *("guard", "policy", "rules", "flags", "parser", "control_flow", "prices", "stream_usage"),
    *("agent", "tool", "tools", "llm", "idle_timeout", "baggage", "sigterm", "subprocesses"),
}


class Runtime:
    """The settings in force, the patches, the open runs and where they go."""

    def __init__(self, settings: Settings, is_replaying: Callable[[], bool] = lambda: False) -> None:
        self.stopped = False
        self.only_guards = False  # it was started for a decorator's guard, and records nothing
        self.program_name = program_name()
        self.patches = Patches()
        self.tool_frameworks: set[str] = set()  # the integrations that wrap their framework's tools
        self.needless_targets: set[str] = set()  # methods that only lead to one that an integration wraps
        self.setting_patches = Patches()  # made afresh whenever the settings change
        self._exporting, self._export_patches = _how_exported(settings), Patches()
        destinations = Destinations(settings, self.program_name)
        self.runs = RunTracker(settings, destinations, self.program_name, is_replaying)
        self._on_new_provider: Callable[[], None] = lambda: None

    @property
    def settings(self) -> Settings:
        """Those in force."""
        return self.runs.settings

    @property
    def destinations(self) -> Destinations:
        """Where a run that starts now goes."""
        return self.runs.destinations

    def start(self, on_new_provider: Callable[[], None]) -> None:
        """Begin exporting. `on_new_provider` is called when the application may have set a provider."""
        self._on_new_provider = on_new_provider
        self.destinations.start(self._export_patches, on_new_provider)
        on_new_provider()

    def change(self, settings: Settings) -> None:
        """Put other settings in force. The open runs go on, and so do the guards' counts of calls."""
        exporting = _how_exported(settings)
        is_moved = exporting != self._exporting
        name = program_name()
        destinations = Destinations(settings, name) if is_moved else self.destinations
        if name != self.program_name:
            self.program_name, self.runs.unnamed_agent = name, AgentSpec(name)
        for earlier, guard in zip(self.settings.guards, settings.guards, strict=False):
            if (earlier.rate_limit, earlier.max_failures) == (guard.rate_limit, guard.max_failures):
                object.__setattr__(guard, "_ledger", earlier._ledger)
        if is_moved:
            self._export_patches.undo()
        self._exporting = exporting
        self.runs.configure(settings, destinations)
        if is_moved:
            self.start(self._on_new_provider)

    def sends_to(self, provider: object) -> bool:
        """Whether this is a provider of the application's that runs go to."""
        return any(provider in each.application_providers() for each in self.runs.all_destinations())

    def after_fork(self) -> None:
        """In a forked child, drop the parent's runs and queues."""
        self.runs.after_fork()
        for destinations in self.runs.all_destinations():
            destinations.after_fork()

    def flush(self, timeout: float) -> bool:
        """End what the program has left, and deliver what is queued. True if all of it arrived in time."""
        deadline = time.monotonic() + timeout
        if is_serverless():  # the process may be frozen next, and never thawed
            is_whole = self.runs.hand_on_finished(timeout, is_last_chance=True)
        else:
            is_whole = self.runs.settle(timeout)
        for destinations in self.runs.all_destinations():
            is_whole &= destinations.flush(max(deadline - time.monotonic(), 0))
        return is_whole

    def stop(self, timeout: float) -> None:
        """Remove the patches, end the open runs, and deliver what is queued."""
        self.stopped = True
        for patches in (self.setting_patches, self._export_patches, self.patches):
            patches.undo()
        self.runs.stop(timeout / 8)
        self._close_all(Destinations.close, timeout)

    def deliver_before_dying(self) -> None:
        """End the open runs and deliver them within 3 s. The patches stay, so guards hold in other threads.

        Each step has a thread, since a signal may have stopped this one while it held a lock.
        """
        began = time.monotonic()
        steps: list[tuple[Callable[[float], None], float]] = [
            (lambda _: self.runs.stop(0.3), 1.4),
            (partial(self._close_all, Destinations.close_and_flush_providers), 2.3),
            (partial(self._close_all, Destinations.seal_journal), 2.6),  # what other threads wrote meanwhile
        ]
        for work, deadline in steps:
            seconds = max(began + deadline - time.monotonic(), 0)
            start_thread("last-work", partial(_try, work, seconds)).join(seconds)

    def _close_all(self, close: Callable[[Destinations, float], None], timeout: float) -> None:
        deadline = time.monotonic() + timeout
        for destinations in self.runs.all_destinations():
            close(destinations, max(deadline - time.monotonic(), 0))


def _how_exported(settings: Settings) -> list[object]:
    """All that `Destinations` is made from."""
    names = [field.name for field in dataclasses.fields(settings) if field.name not in _ABOUT_RUNS]
    variables = {name: value for name, value in os.environ.items() if name.startswith("OTEL_")}
    return [program_name(), variables, *[getattr(settings, name) for name in names]]


def _try(work: Callable[[float], None], seconds: float) -> None:
    with contained("stopping"):
        work(seconds)
