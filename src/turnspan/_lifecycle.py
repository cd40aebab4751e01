"""`instrument`, `uninstrument` and `flush`, and what happens at a fork, at exit and on SIGTERM."""

import atexit
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from re import Pattern
from typing import TYPE_CHECKING, Any, NoReturn, TypedDict, Unpack

from turnspan import _active
from turnspan._faults import contained, forget_warnings
from turnspan._locks import RLock

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider
    from opentelemetry.trace import TracerProvider

    from turnspan._checks.guard import Guard
    from turnspan._runtime import Runtime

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

    Calling it again changes nothing, unless new settings are given: those join the earlier ones.
    A bad setting raises `ValueError` and leaves everything as it was.
    """
    from turnspan import _settings

    # `agent_calls` and `tool_calls` are only loaded, so that the first call does not stall an event loop.
    from turnspan._instrument import (  # noqa: F401
        agent_calls,
        children,
        graph_pauses,
        greenlets,
        logs,
        mcp_clients,
        processes,
        responses,
        targets,
        threads,
        tool_calls,
        transports,
    )
    from turnspan._loop import ambient, reaper
    from turnspan._runtime import Runtime

    with _lock:
        merged = {**_given, **settings}
        chosen, previous = _settings.load(merged), _active.runtime
        if previous is not None and (not settings or chosen == previous.settings):
            return
        if previous is None:
            forget_warnings()
        runtime = Runtime(chosen, lambda: _active.replayer)
        if previous is not None:
            _stop()
            forget_warnings()
        _given.update(merged)
        _settings.warn_of_unknown_variables()
        _hook_process()
        reaper.watch_collector()
        _active.runtime = runtime
        try:
            runtime.destinations.start(runtime.patches, on_new_provider=_run_first_at_exit)
            ambient.install(runtime.patches, chosen.baggage, is_recorded=children.is_recorded())
            transports.install(runtime)
            logs.install(runtime.patches)
            mcp_clients.install(runtime.patches)
            graph_pauses.install(runtime.patches)
            for carrier in (threads, greenlets, processes, responses):
                carrier.install(runtime.patches)
            if chosen.sigterm:
                _hook_sigterm(runtime)
            targets.apply_settings(runtime)
            children.install(runtime, merged, uninstrument)
        except BaseException:
            uninstrument()
            raise


def uninstrument() -> None:
    """End the open runs, deliver what is queued, remove every patch and end our threads.

    docs/run-in-production.md names the few hooks that cannot be removed, which then do nothing.
    """
    if _active.replayer is None:  # in a replay, the patches keep the model and the tools from running
        _stop()
        if (targets := sys.modules.get("turnspan._instrument.targets")) is not None:
            with contained("stopping"):
                targets.undo()


def given_settings() -> dict[str, Any]:
    """The keywords that `instrument` was given for the runtime in force."""
    with _lock:
        return dict(_given)


def _stop() -> None:
    """Stop the runtime in force. What `patch` and the settings have wrapped stays wrapped."""
    with _lock:
        runtime, _active.runtime = _active.runtime, None
        _given.clear()
        if runtime is not None:
            from turnspan import _sigterm
            from turnspan._loop import reaper

            with contained("stopping"):
                runtime.stop(EXIT_SECONDS)
            with contained("stopping"):
                _sigterm.remove()  # only now, so that the signal cannot cut the delivery short
            reaper.unwatch_collector()
        atexit.unregister(uninstrument)


def flush(timeout: float = 10.0) -> bool:
    """Deliver what is queued. True only if all of it arrived within `timeout` seconds."""
    if (runtime := _active.runtime) is None:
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


def _hook_sigterm(runtime: "Runtime") -> None:
    """Deliver before SIGTERM kills the process. The patches stay, so that guards hold in other threads."""
    from turnspan import _sigterm

    destinations = runtime.destinations
    steps = [
        _sigterm.Step(lambda _: runtime.runs.stop(EXIT_SECONDS / 8), deadline=1.4),
        _sigterm.Step(destinations.close_and_flush_providers, deadline=2.3),
        # Again, for what other threads have written meanwhile.
        _sigterm.Step(destinations.seal_journal, deadline=2.6),
    ]
    _sigterm.install(steps, runtime.patches)
    runtime.runs.before_run.insert(0, _sigterm.before_run)


def _after_fork() -> None:
    """In a forked child, drop the parent's runs and queues, and arrange to deliver the child's own."""
    if (runtime := _active.runtime) is None:
        return
    with contained("forking"):
        runtime.after_fork()
        sys.modules["turnspan._instrument.targets"].suppress_target_warnings()
        leave = os._exit

        def deliver_then_exit(status: int) -> NoReturn:
            """Stand in for `os._exit`, by which forked workers leave without running exit handlers."""
            try:
                uninstrument()
                sys.stderr.flush()
            finally:
                leave(status)

        runtime.patches.replace(os, "_exit", deliver_then_exit)
