"""Carrying the run into threads, thread pools and futures' callbacks, which have a context of their own.

A thread gets the scope of the code that starts it. A pool's worker gets none, and each job its submitter's.
Tasks need nothing, since asyncio, anyio and trio copy the context into them.
"""

import _thread
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from turnspan._base.patching import Patches, when_imported
from turnspan._integrations.concurrency import processes, queues
from turnspan._runs.carrying import (
    Carried,
    carry,
    carry_if_needed,
    carrying,
    detached,
    is_anything_in_force,
    outside_any_run,
)
from turnspan._runs.runtime import Runtime

# These libraries give each job a copy of its caller's context, and have no public place that starts a worker.
_WORKER_NAMES = ("AnyIO worker thread", "Trio thread ")


def install(runtime: Runtime) -> None:
    """Patch the places where a thread starts, a job is submitted or a callback is added."""
    patches = runtime.patches
    _patch_threads(patches)
    _patch_futures(patches)
    queues.install(patches)
    when_imported(patches, "trio.lowlevel", _patch_trio)


def _patch_threads(patches: Patches) -> None:
    original_start = threading.Thread.start

    @patches.replacing(threading.Thread, "start")
    def start(self: threading.Thread) -> None:
        if self.ident is not None or not is_anything_in_force():
            original_start(self)
        elif self.name.startswith(_WORKER_NAMES):
            with outside_any_run():
                original_start(self)
        else:
            run, own = Carried(self.run, is_job=False), vars(self).get("run")

            def run_carried() -> None:
                del self.run
                if own is not None:
                    self.run = own  # type: ignore[method-assign]
                run()

            self.run = run_carried  # type: ignore[method-assign]
            original_start(self)

    start_new = carrying(_thread.start_new_thread, using=carry_if_needed, function=0)
    patches.replace(_thread, "start_new_thread", start_new)


def _patch_futures(patches: Patches) -> None:
    original_submit = detached(ThreadPoolExecutor.submit)

    @patches.replacing(ThreadPoolExecutor, "submit")
    def submit(self: ThreadPoolExecutor, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _uses_interpreters(self):
            processes.note_handover()
        else:
            function = carry(function)
        return original_submit(self, function, *args, **kwargs)

    original_init = ThreadPoolExecutor.__init__
    carrying_init = carrying(original_init, using=carry_if_needed, initializer=3)

    @patches.replacing(ThreadPoolExecutor, "__init__")
    def __init__(self: ThreadPoolExecutor, *args: Any, **kwargs: Any) -> None:
        (original_init if _uses_interpreters(self) else carrying_init)(self, *args, **kwargs)

    patches.replace(Future, "add_done_callback", carrying(Future.add_done_callback, fn=1))


def _uses_interpreters(pool: ThreadPoolExecutor) -> bool:
    """Whether the pool's jobs are pickled for other interpreters, as from Python 3.14 they may be."""
    return any(kind.__name__ == "InterpreterPoolExecutor" for kind in type(pool).__mro__)


def _patch_trio(patches: Patches, lowlevel: Any) -> None:
    patches.replace(lowlevel, "start_thread_soon", carrying(lowlevel.start_thread_soon, fn=0, deliver=1))
