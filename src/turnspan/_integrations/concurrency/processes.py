"""The pools of `multiprocessing`, and work that is handed to another process.

A child gets the scope of the code that starts it. A pool's worker gets none, and each job its submitter's.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

from turnspan._base.patching import Patches, when_imported
from turnspan._integrations.concurrency import parcels
from turnspan._integrations.concurrency.parcels import Parcel, note_counted_apart
from turnspan._runs import scope
from turnspan._runs.budgets import note_unenforced
from turnspan._runs.carrying import Carried, Origin, carry, carry_if_needed, carrying, detached
from turnspan._runs.runtime import Runtime

# Each method that takes a job, and the positions of the callbacks that it runs in this process.
_POOL_METHODS: dict[str, dict[str, int]] = {
    "apply_async": {"callback": 4, "error_callback": 5},
    "map_async": {"callback": 4, "error_callback": 5},
    "starmap_async": {"callback": 4, "error_callback": 5},
    "map": {},
    "starmap": {},
    "imap": {},
    "imap_unordered": {},
}

_PROCESS_KINDS = ("Process", "ForkProcess", "SpawnProcess", "ForkServerProcess")


def install(runtime: Runtime) -> None:
    """Patch each module when the program imports it."""
    patches = runtime.patches
    when_imported(patches, "multiprocessing.context", _patch_process)
    when_imported(patches, "multiprocessing.pool", _patch_pool)
    when_imported(patches, "multiprocessing.queues", parcels.patch_queues)
    when_imported(patches, "concurrent.futures.process", _patch_executor)


def note_handover() -> None:
    """Say that the guards in force do not hold for work that leaves in a way that cannot be followed."""
    note_unenforced(scope.live().principal.guards, None, "the run handed work to an unknown kind of process")


def _patch_process(patches: Patches, module: Any) -> None:
    """A forked child has a copy of the scope, and `children` sends it to the others."""
    import multiprocessing.process

    base = multiprocessing.process.BaseProcess
    original = base.start
    known = tuple(getattr(module, name) for name in _PROCESS_KINDS if hasattr(module, name))

    @patches.replacing(base, "start")
    def start(self: Any) -> None:
        with Origin().in_force():  # or a forked child would take its starter's `context` for its own
            original(self)
        note_counted_apart() if isinstance(self, known) else note_handover()


def _hand_over(function: Any) -> Any:
    """The job to send to a pool of processes."""
    if not callable(function) or (parcel := Parcel.of_work_here()) is None:
        return function
    note_counted_apart()
    return functools.partial(parcel.run, function)


def _patch_executor(patches: Patches, module: Any) -> None:
    kind = module.ProcessPoolExecutor
    patches.replace(kind, "submit", carrying(detached(kind.submit), using=_hand_over, _job=1))
    patches.replace(kind, "__init__", carrying(kind.__init__, using=_hand_over, initializer=3))


def _patch_pool(patches: Patches, module: Any) -> None:
    pool, thread_pool = module.Pool, module.ThreadPool
    original_init = detached(pool.__init__)
    carrying_init = carrying(original_init, using=_hand_over, initializer=2)

    @patches.replacing(pool, "__init__")
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(self, thread_pool):
            original_init(self, *args, **kwargs)
        else:
            Parcel.of_work_here()  # names the guards, so that forked workers can use their own copies
            carrying_init(self, *args, **kwargs)

    def taking_job(original: Any) -> Any:
        @functools.wraps(original)
        def method(self: Any, func: Any, *args: Any, **kwargs: Any) -> Any:
            job = carry(func) if isinstance(self, thread_pool) else _hand_over(func)
            return original(self, job, *args, **kwargs)

        return method

    thread_pool_init = carrying(thread_pool.__init__, using=carry_if_needed, initializer=2)
    patches.replace(thread_pool, "__init__", thread_pool_init)
    for name, callbacks in _POOL_METHODS.items():
        method = carrying(taking_job(getattr(pool, name)), using=carry, **callbacks)
        if name.startswith("imap"):  # a thread of the pool's reads the inputs
            method = carrying(method, using=_carry_items, iterable=2)
        patches.replace(pool, name, method)


def _carry_items(iterable: Any) -> Iterator[Any]:
    items, advance, end = itertools.chain(iterable), Carried(next), object()

    def carried() -> Iterator[Any]:
        while (item := advance(items, end)) is not end:
            yield item

    return carried()
