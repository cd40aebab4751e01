"""The pools of `multiprocessing`, and work that is handed to another process.

A forked child has a copy of the scope, and so stays guarded. Any other has only the `guard` setting.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from turnspan import _active
from turnspan._instrument import children
from turnspan._instrument.carrying import (
    Carried,
    Origin,
    carry,
    carry_if_needed,
    carrying,
    outside_any_run,
    when_imported,
)
from turnspan._instrument.context import context
from turnspan._loop import scope
from turnspan._loop.budgets import note_unenforced
from turnspan._loop.principal import Principal
from turnspan._patching import Patches

_HANDED_OVER = "the run handed work to another process"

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

# A forked worker keeps the scope of whoever started it aside, for the jobs of that same principal only.
_starter: ContextVar[Origin | None] = ContextVar("turnspan.starter", default=None)
_started_by: "weakref.WeakKeyDictionary[Any, Principal]" = weakref.WeakKeyDictionary()


def install(patches: Patches) -> None:
    """Patch each module when the program imports it."""
    when_imported(patches, "multiprocessing.context", _patch_process)
    when_imported(patches, "multiprocessing.pool", _patch_pool)
    when_imported(patches, "concurrent.futures.process", _patch_executor)


def note_handover() -> None:
    """Say that the guards in force do not hold for work that is leaving this process."""
    note_unenforced(scope.live().principal.guards, None, _HANDED_OVER)


def _note_handover_to_child() -> None:
    """The same, for a child of `multiprocessing`, in which the `guard` setting does hold."""
    general = () if _active.runtime is None else _active.runtime.settings.guards
    for held in scope.live().principal.guards:
        if held.guard in general:
            held.spending.unmeasured.update(children.lost_rules)
        else:
            note_unenforced([held], None, _HANDED_OVER)


def _patch_process(patches: Patches, module: Any) -> None:
    import multiprocessing.process

    base = multiprocessing.process.BaseProcess
    original = base.start

    @functools.wraps(original)
    def start(self: Any) -> None:
        original(self)
        if isinstance(self, module.Process):
            is_forked = multiprocessing.get_start_method() == "fork"
        else:
            is_forked = isinstance(self, getattr(module, "ForkProcess", ()))  # Windows has none
        if not is_forked:
            _note_handover_to_child()

    patches.replace(base, "start", start)


@contextmanager
def _starting_workers(pool: Any) -> Iterator[None]:
    _started_by.setdefault(pool, scope.in_force().principal)
    token = _starter.set(Origin() if _started_by[pool] is scope.in_force().principal else None)
    try:
        with outside_any_run():
            yield
    finally:
        _starter.reset(token)


def _run_for_starter(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if (origin := _starter.get()) is None:  # the worker was not forked
        return function(*args, **kwargs)
    with origin.in_force():
        return function(*args, **kwargs)


def _run_unrecorded(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with context(trace=False):
        return function(*args, **kwargs)


def _hand_over(pool: Any, function: Any) -> Any:
    """The job to send to a pool of processes."""
    _note_handover_to_child()
    principal = scope.in_force().principal
    if not principal.is_traced and callable(function):
        function = functools.partial(_run_unrecorded, function)
    is_starter = principal != scope.EMPTY.principal and _started_by.get(pool, principal) is principal
    return functools.partial(_run_for_starter, function) if is_starter and callable(function) else function


def _patch_executor(patches: Patches, module: Any) -> None:
    original = module.ProcessPoolExecutor.submit

    @functools.wraps(original)
    def submit(self: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        job = _hand_over(self, function)
        with _starting_workers(self):
            future = original(self, job, *args, **kwargs)
        _note_handover_to_child()  # again, since the first worker has only now been given its settings
        return future

    patches.replace(module.ProcessPoolExecutor, "submit", submit)


def _patch_pool(patches: Patches, module: Any) -> None:
    pool, thread_pool = module.Pool, module.ThreadPool
    original_init = pool.__init__

    @functools.wraps(original_init)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        with outside_any_run() if isinstance(self, thread_pool) else _starting_workers(self):
            original_init(self, *args, **kwargs)

    def taking_job(original: Any) -> Any:
        @functools.wraps(original)
        def method(self: Any, func: Any, *args: Any, **kwargs: Any) -> Any:
            job = carry(func) if isinstance(self, thread_pool) else _hand_over(self, func)
            return original(self, job, *args, **kwargs)

        return method

    patches.replace(pool, "__init__", __init__)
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
