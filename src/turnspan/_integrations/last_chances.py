"""Handing on runs at the moments after which it may be too late.

Those are when the application flushes or shuts down a provider, when Lambda freezes, and at `os._exit`.
"""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from turnspan._base.faults import contained
from turnspan._base.gevent import native_thread_id, own_thread_ids
from turnspan._base.patching import Patches, when_imported
from turnspan._deliver.destinations import is_serverless
from turnspan._record.recorder import is_writing
from turnspan._runs.runtime import Runtime

_WAIT_SECONDS = 2.5


class ProviderWatch:
    """Hands on the runs that have ended before a provider of the application's flushes or shuts down.

    A span processor of ours would hear of it too late, after those that the application added first.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._watched: set[type] = set()
        when_imported(
            runtime.patches,
            "opentelemetry.sdk.trace.export",
            lambda _, export: self._watch(export.BatchSpanProcessor),
        )

    def watch_providers(self) -> None:
        """Watch the providers that the application has at this moment."""
        for provider in self._runtime.destinations.application_providers():
            with contained("watching a provider"):
                self._watch(type(provider))

    def _watch(self, kind: type) -> None:
        if kind not in self._watched:
            self._watched.add(kind)
            for name in ("force_flush", "shutdown"):
                if hasattr(kind, name):
                    self._runtime.patches.replace(kind, name, self._preceded(getattr(kind, name), name))

    def _preceded(self, method: Callable[..., Any], name: str) -> Callable[..., Any]:
        @functools.wraps(method)
        def hand_on_first(owner: Any, *args: Any, **kwargs: Any) -> Any:
            # A flush that we asked for, or that one of our spans set off, is no sign that a loop is over.
            if not (self._runtime.stopped or is_writing.get() or native_thread_id() in own_thread_ids):
                with contained("flush"):
                    is_last = (name == "shutdown" or is_serverless()) and self._runtime.sends_to(owner)
                    self._runtime.runs.hand_on_finished(_WAIT_SECONDS, is_last_chance=is_last)
            return method(owner, *args, **kwargs)

        return hand_on_first


def flush_before_lambda_freezes(runtime: Runtime) -> None:
    """Lambda freezes a process when it asks for its next event. The caller has had its response by then."""

    def patch(patches: Patches, module: Any) -> None:
        wait = module.LambdaRuntimeClient.wait_next_invocation

        @patches.replacing(module.LambdaRuntimeClient, "wait_next_invocation")
        def flush_then_wait(*args: Any, **kwargs: Any) -> Any:
            with contained("flush"):
                # Each run is flushed as it ends.
                runtime.runs.hand_on_finished(_WAIT_SECONDS, is_last_chance=True)
            return wait(*args, **kwargs)

    when_imported(runtime.patches, "awslambdaric.lambda_runtime_client", patch)


def deliver_before_os_exit(patches: Patches, deliver: Callable[[], None]) -> None:
    """Forked workers leave by `os._exit`, which runs no exit handlers."""
    leave = os._exit

    @patches.replacing(os, "_exit")
    def deliver_then_exit(status: int) -> NoReturn:
        try:
            deliver()
            sys.stderr.flush()
        finally:
            leave(status)
