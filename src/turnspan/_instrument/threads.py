"""Carrying the run into threads and thread pools, which start with an empty context."""

import functools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from opentelemetry import context as otel_context

from turnspan._loop import scope
from turnspan._loop.scope import Activation
from turnspan._patching import Patches

_submitting = threading.local()


def _carrier() -> Callable[..., Any] | None:
    """A function that calls another in the scope that is in force now. None if there is nothing to carry.

    Only our own variables and the trace context go along, so the program sees no other change.
    """
    here, hint = scope.current.get(), scope.last_inferred.get()
    if here == scope.EMPTY and (hint is None or hint.run is None):
        return None
    context = otel_context.get_current()

    def carry(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        token = scope.last_inferred.set(hint)
        try:
            with Activation(here, context):
                return function(*args, **kwargs)
        finally:
            scope.last_inferred.reset(token)

    return carry


def install(patches: Patches) -> None:
    """Patch `Thread.start` and `ThreadPoolExecutor.submit`."""
    original_start = threading.Thread.start
    original_submit: Any = ThreadPoolExecutor.submit

    @functools.wraps(original_start)
    def start(self: threading.Thread) -> None:
        # A pool's worker serves later runs too, so it takes each task's scope and none of its own.
        carry = None if getattr(_submitting, "now", False) or self.ident is not None else _carrier()
        if carry is not None:
            run, own = self.run, vars(self).get("run")

            def run_carried() -> None:
                del self.run
                if own is not None:
                    self.run = own  # type: ignore[method-assign]
                carry(run)

            self.run = run_carried  # type: ignore[method-assign]
        original_start(self)

    @functools.wraps(original_submit)
    def submit(self: ThreadPoolExecutor, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        carry = _carrier()
        if carry is None or type(self).__name__ == "InterpreterPoolExecutor":
            return original_submit(self, function, *args, **kwargs)
        _submitting.now = True
        try:
            return original_submit(self, carry, function, *args, **kwargs)
        finally:
            _submitting.now = False

    patches.replace(threading.Thread, "start", start)
    patches.replace(ThreadPoolExecutor, "submit", submit)
