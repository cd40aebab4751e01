"""`instrument`, `uninstrument` and `flush`, and what happens at a fork, at exit and on SIGTERM."""

import atexit
import os
from collections.abc import Callable, Iterable, Mapping
from re import Pattern
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from turnspan._base.faults import contained, forget_warnings
from turnspan._base.locks import RLock
from turnspan._runs import active

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider
    from opentelemetry.trace import TracerProvider

    from turnspan._checks.guard import Guard
    from turnspan._runs.runtime import Runtime
    from turnspan._settings import Settings

# Under the 3 s that we promise, to leave room for ending the open runs and the interpreter.
EXIT_SECONDS = 2.2

_lock = RLock()
_given: dict[str, Any] = {}
_hooked = False


class Keywords(TypedDict, total=False):
    """The keywords of `instrument`, for type checkers."""

    content: str | Iterable[str] | None
    content_budget: int | None
    full_history: bool | None
    redact: str | Iterable[str] | None
    redact_patterns: str | Pattern[str] | Iterable[str | Pattern[str]] | None
    redactor: Callable[[str], str] | None
    journal: str | os.PathLike[str] | bool | None
    console: bool | None
    signing_key: str | os.PathLike[str] | None
    tracer_provider: "TracerProvider | None"
    meter_provider: "MeterProvider | None"
    baggage: str | Iterable[str] | None
    metric_tags: str | Iterable[str] | None
    stream_usage: bool | None
    prices: Mapping[str, Mapping[str, float]] | str | os.PathLike[str] | None
    parser: Callable[[str], Mapping[str, Any] | None] | None
    control_flow: type[BaseException] | Iterable[type[BaseException] | str] | None
    idle_timeout: float | None
    sigterm: bool | None
    flags: Mapping[str, bool | float] | str | bool | None
    rules: Iterable[Callable[[Any], object]] | Mapping[str, Callable[[Any], object]] | None
    guard: "Guard | str | None"
    policy: str | os.PathLike[str] | None
    subprocesses: bool | None
    agent: str | Iterable[str] | None
    tool: str | Iterable[str] | None
    tools: str | Iterable[str] | None
    llm: str | Iterable[str] | None


def instrument(**settings: Unpack[Keywords]) -> None:
    """Start tracing. Each setting is also a `TURNSPAN_*` variable; docs/settings.md lists them.

    Calling it again changes nothing, unless new settings are given: those join the earlier ones, and apply
    to the runs that start afterwards. A bad setting raises `ValueError` and leaves everything as it was.
    """
    from turnspan import _settings
    from turnspan._integrations import children, logs
    from turnspan._process import sigterm
    from turnspan._runs import scope
    from turnspan._wrap import targets

    with _lock:
        merged = {**_given, **settings}
        chosen, runtime = _settings.load(merged), active.runtime
        earlier = None if runtime is None or runtime.only_guards else runtime.settings
        if earlier is not None and (not settings or chosen == earlier):
            return
        if earlier is None:
            forget_warnings()
        if runtime is not None:
            targets.apply_settings(chosen)
            runtime.change(chosen)
        try:
            if runtime is None:
                runtime = _start(chosen)
                targets.apply_settings(chosen)
            runtime.only_guards = False
            _given.update(merged)
            _settings.warn_of_unknown_variables()
            if earlier is None:
                logs.install(runtime.patches)
                runtime.patches.on_undo(lambda: setattr(scope, "ambient", None))
            scope.ambient = scope.Ambient(chosen.baggage, children.is_recorded())
            if chosen.sigterm:
                sigterm.install(runtime.deliver_before_dying, runtime.patches)
            else:
                sigterm.remove()
            runtime.setting_patches.undo()
            children.install(runtime, merged)
        except BaseException:
            uninstrument()
            raise


def hold_guards() -> "Runtime":
    """The runtime in force. If there is none, start one that enforces guards and records nothing."""
    from opentelemetry import metrics, trace

    from turnspan import _settings
    from turnspan._integrations import children

    with _lock:
        if (runtime := active.runtime) is None:
            prices = os.environ.get(variable := _settings.variable("prices"))
            settings = _settings.Settings(
                journal=False,
                console=False,
                tracer_provider=trace.NoOpTracerProvider(),
                meter_provider=metrics.NoOpMeterProvider(),
                prices=_settings.read("prices", prices, variable) if prices else {},
            )
            runtime = _start(settings)
            runtime.only_guards = True
            children.install(runtime, {})
        return runtime


def _start(settings: "Settings") -> "Runtime":
    """Put a runtime in force, with the patches that no setting changes."""
    from turnspan import _integrations
    from turnspan._integrations import last_chances
    from turnspan._process import sigterm
    from turnspan._runs import reaper, scope
    from turnspan._runs.runtime import Runtime

    # `agent_calls` and `tool_calls` are only loaded, so that the first call does not stall an event loop.
    from turnspan._wrap import agent_calls, targets, tool_calls  # noqa: F401

    runtime = Runtime(settings, lambda: active.replayer is not None)
    runtime.runs.before_run += [sigterm.before_run, targets.wrap_new_entries, scope.note_run]
    _hook_process()
    reaper.watch_collector()
    _integrations.install(runtime)
    last_chances.flush_before_lambda_freezes(runtime)
    last_chances.deliver_before_os_exit(runtime.patches, _before_os_exit)
    provider_watch = last_chances.ProviderWatch(runtime)

    def on_new_provider() -> None:
        provider_watch.watch_providers()
        _run_first_at_exit()

    active.runtime = runtime
    runtime.start(on_new_provider)
    return runtime


def uninstrument() -> None:
    """End the open runs, deliver what is queued, remove every patch and end our threads.

    docs/run-in-production.md names the few hooks that cannot be removed, which then do nothing.
    """
    if active.replayer is None:  # in a replay, the patches keep the model and the tools from running
        _stop()
        with contained("stopping"):
            from turnspan._wrap import targets

            targets.undo()


def given_settings() -> dict[str, Any]:
    """The keywords that `instrument` was given for the runtime in force."""
    with _lock:
        return dict(_given)


def _stop() -> None:
    """Stop the runtime in force. What `patch` and the settings have wrapped stays wrapped."""
    with _lock:
        runtime, active.runtime = active.runtime, None
        _given.clear()
        if runtime is not None:
            from turnspan._process import sigterm
            from turnspan._runs import reaper

            with contained("stopping"):
                runtime.stop(EXIT_SECONDS)
            with contained("stopping"):
                sigterm.remove()  # only now, so that the signal cannot cut the delivery short
            reaper.unwatch_collector()
        atexit.unregister(uninstrument)


def flush(timeout: float = 10.0) -> bool:
    """Deliver what is queued. True only if all of it arrived within `timeout` seconds."""
    if (runtime := active.runtime) is None:
        return True
    with contained("flush"):
        return runtime.flush(timeout)
    return False


def _run_first_at_exit() -> None:
    """Register `uninstrument` anew, so that it ends the open runs before a provider shuts down.

    Exit handlers run in reverse order.
    """
    atexit.unregister(uninstrument)
    atexit.register(uninstrument)


def _hook_process() -> None:
    """Register the handlers for exit and for a fork. The latter cannot be removed, so it is added once."""
    global _hooked
    _run_first_at_exit()
    if not _hooked and hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_after_fork)
    _hooked = True


def _before_os_exit() -> None:
    """Deliver what this process has recorded."""
    if (runtime := active.runtime) is not None and runtime.runs.has_begun:
        runtime.deliver_before_dying()
    else:
        uninstrument()  # which under gevent lets no greenlet of a forked child's parent run


def _after_fork() -> None:
    """In a forked child, drop the parent's runs and queues."""
    if (runtime := active.runtime) is None:
        return
    with contained("forking"):
        runtime.after_fork()
        from turnspan._wrap import targets

        targets.suppress_target_warnings()
