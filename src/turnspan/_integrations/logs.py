"""Giving log records the trace of the inferred run that their thread or task is serving.

Inside an `@agent`, the current span is the turn's already. An inferred run's span is never left current,
since the thread's next request would then nest under it. So it is made current only while `logging` works.

A thread that serves several undeclared runs in turn gets no id. One that has abandoned a run keeps that
run's id until its next model call, or until it leaves the run's `context`.
"""

import functools
import logging
from collections.abc import Callable
from typing import Any

from opentelemetry import context as otel_context
from opentelemetry import trace
from opentelemetry.context import Context

from turnspan._base.faults import contained
from turnspan._base.patching import Patches, when_imported
from turnspan._runs import dispatch, scope

# None is on the stack round a handler's `emit`, where one that looks for its caller would find our frame.
_STEPS = ((logging.Logger, "makeRecord"), (logging.Filterer, "filter"), (logging.Handler, "format"))
# Those that have OpenTelemetry's `LoggingHandler`, in one version or another.
_HANDLER_MODULES = ("opentelemetry.instrumentation.logging.handler", "opentelemetry.sdk._logs")


def install(patches: Patches) -> None:
    """Patch the steps of `logging` in which a record may be given its trace id."""
    for owner, name in _STEPS:
        patches.replace(owner, name, _in_turn(getattr(owner, name)))
    for module in _HANDLER_MODULES:
        when_imported(patches, module, _patch_handler)


def _patch_handler(patches: Patches, module: Any) -> None:
    if (handler := vars(module).get("LoggingHandler")) is not None:
        patches.replace(handler, "emit", _in_turn(handler.emit))


def _in_turn(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def step(*args: Any, **kwargs: Any) -> Any:
        hint = scope.last_inferred.get()
        if hint is None or hint.run is None or (context := _turn_context()) is None:
            return original(*args, **kwargs)
        token = otel_context.attach(context)
        try:
            return original(*args, **kwargs)
        finally:
            otel_context.detach(token)

    return step


def _turn_context() -> Context | None:
    """A context with the open turn's span, unless a span is current or it is in doubt whose turn it is."""
    with contained("finding a log record's turn"):
        if trace.get_current_span().get_span_context().is_valid:
            return None
        match = dispatch.sender_in(scope.live()).likely_run
        if match is None or (run := match.run) is None:
            return None
        if match.position.owner.is_declared or not match.shares_worker:
            return trace.set_span_in_context(run.writer.started_span(run.state.turn).span)
    return None
