"""Running each job from a queue under the user, run and guards of the code that put it there.

The items are never touched: their senders are noted beside the queue. Not every item is a job. Taking a
result from a queue that one made oneself, or a connection from its pool, changes nothing for the taker.
"""

import itertools
import queue
import sys
import threading
import weakref
from collections import deque
from contextlib import suppress
from types import CoroutineType, FrameType
from typing import Any, NamedTuple

import wrapt
from opentelemetry import context as otel_context
from opentelemetry.context import Context

from turnspan._base.faults import contained
from turnspan._base.patching import Patches, when_imported
from turnspan._base.workers import Worker, current_worker
from turnspan._runs import scope
from turnspan._runs.budgets import note_unenforced
from turnspan._runs.carrying import Origin, is_anything_in_force
from turnspan._runs.scope import Receipt, Scope

_NOTES = "_turnspan_notes"
_IMMUTABLE_TYPE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
_MOST_RECEIPTS = 8
_MOST_UNCLAIMED = 1024  # senders of items that left the queue in a way that was not seen
_TAKING_METHODS = ("get", "get_nowait", "__next__", "__anext__")
_WRAPPER_MODULES = ("turnspan._wrap.call_hooks", "turnspan._wrap.decorators")


class Sender(NamedTuple):
    """What was in force where an item was put."""

    scope: Scope
    context: Context


class _Notes:
    """What is known of one queue. It has no lock, since a finalizer may call `put`."""

    def __init__(self, maker: Worker | None) -> None:
        self.maker = maker  # None for a queue that is older than the patches
        self.is_followed = False  # True once it has been used under a user, run or guard
        self.senders: dict[int, deque[tuple[Any, Sender]]] = {}  # by the item's id
        self.lent: dict[int, tuple[weakref.ref[Any], Worker]] = {}  # the latest items taken, and their takers

    def __reduce__(self) -> tuple[Any, ...]:
        return _Notes, (None,)

    def add(self, pipe: Any, item: Any) -> None:
        """Note that the running code is putting an item."""
        origin = Origin()
        sender, lent = Sender(origin.scope, origin.context), self.lent.get(id(item))
        if lent is not None and lent[0]() is item and lent[1] == current_worker() and not _holds_code(item):
            taken = _last_filled(id(pipe))
            if taken is None or taken.job is taken.base or not taken.is_current():
                return  # it goes back to its pool
            sender = Sender(origin.scope.for_nobody(), Context())  # a job put back for a retry has no user
        self.senders.setdefault(id(item), deque()).append((item, sender))
        if len(self.senders) > pipe.qsize() + _MOST_UNCLAIMED:
            _drop_oldest(self.senders)

    def remove(self, item: Any, *, newest: bool = False) -> Sender | None:
        """Forget one sender of an item, and return it."""
        with suppress(KeyError, IndexError):
            waiting = self.senders[id(item)]
            _, sender = waiting.pop() if newest else waiting.popleft()
            if not waiting:
                self.senders.pop(id(item), None)
            return sender
        return None


def _drop_oldest(entries: dict[int, Any]) -> None:
    with suppress(KeyError, RuntimeError, StopIteration):  # another thread has changed them
        del entries[next(iter(entries))]


def install(patches: Patches) -> None:
    """Patch the queues of the standard library and of gevent."""
    _patch_classes(patches, queue)
    when_imported(patches, "gevent.queue", _patch_classes)
    when_imported(patches, "asyncio.queues", _patch_asyncio)


class _StandIn(type):
    """The metaclass of a subclass that takes the name of a compiled class, which cannot be patched."""

    def __instancecheck__(cls, instance: Any) -> bool:
        return cls.__subclasscheck__(type(instance))

    def __subclasscheck__(cls, kind: type) -> bool:
        return type.__subclasscheck__(vars(cls).get("_stands_for", cls), kind)


def _patch_classes(patches: Patches, module: Any) -> None:
    for name in ("Queue", "SimpleQueue", "JoinableQueue"):
        if (kind := getattr(module, name, None)) is None:
            continue
        if kind.__flags__ & _IMMUTABLE_TYPE:
            members = {"__module__": module.__name__, "__doc__": kind.__doc__, "_stands_for": kind}
            patches.replace(module, name, kind := _StandIn(kind.__name__, (kind,), members))
            patches.replace(kind, "put_nowait", lambda self, item: self.put(item, False))
            patches.replace(kind, "get_nowait", lambda self: self.get(False))
        _follow(patches, kind, "put", "get")


def _follow(patches: Patches, kind: Any, put_name: str, get_name: str) -> None:
    original_init, original_put, original_get = (getattr(kind, n) for n in ("__init__", put_name, get_name))

    @patches.replacing(kind, "__init__")
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original_init(self, *args, **kwargs)
        vars(self)[_NOTES] = _Notes(current_worker())

    @patches.replacing(kind, put_name)
    def put(self: Any, item: Any, *args: Any, **kwargs: Any) -> Any:
        if (notes := _notes_if_followed(self)) is None:
            return original_put(self, item, *args, **kwargs)
        with contained("noting a job's sender"):
            notes.add(self, item)
        try:
            return original_put(self, item, *args, **kwargs)
        except BaseException:
            notes.remove(item, newest=True)
            raise

    @patches.replacing(kind, get_name)
    def get(self: Any, *args: Any, **kwargs: Any) -> Any:
        _notes_if_followed(self)  # before it waits, so that the next sender is noted
        item = original_get(self, *args, **kwargs)
        if (notes := vars(self).get(_NOTES)) is not None and notes.is_followed:
            with contained("taking a job"):
                is_awaited = sys._getframe(1).f_code.co_name == "get"
                waits = is_awaited if get_name == "get_nowait" else kwargs.get("block", (*args, True)[0])
                _take(self, notes, item, waits=bool(waits))
        return item


def _notes_if_followed(pipe: Any) -> _Notes | None:
    notes: _Notes | None = vars(pipe).get(_NOTES)
    if notes is None or not notes.is_followed:
        # Connection pools, such as urllib3's, are stacks.
        if isinstance(pipe, queue.LifoQueue) or not is_anything_in_force():
            return None
        notes = vars(pipe).setdefault(_NOTES, _Notes(None))
        notes.is_followed = True
    return notes


def _patch_asyncio(patches: Patches, module: Any) -> None:
    """asyncio's `put` and `get` call `put_nowait` and `get_nowait`, so those two are patched."""
    _follow(patches, module.Queue, "put_nowait", "get_nowait")

    def get(original: Any, pipe: Any, args: Any, kwargs: Any) -> Any:
        # `wait_for` may await it in another task, so the receipt is made here and filled in there.
        if pipe is not None and (_notes_if_followed(pipe) is not None or pipe.empty()):
            _keep(Receipt(pipe, taker_of(pipe)))
        return original(*args, **kwargs)

    patches.replace(module.Queue, "get", wrapt.FunctionWrapper(module.Queue.get, get))


def taker_of(pipe: Any) -> FrameType:
    """The frame of the function that is taking an item, past the queue's own methods and ours."""
    frame = sys._getframe(1)
    while frame.f_back is not None and (
        frame.f_globals.get("__name__", "").startswith(("turnspan.", "wrapt."))
        or (frame.f_code.co_name in _TAKING_METHODS and frame.f_locals.get("self") is pipe)
    ):
        frame = frame.f_back
    return frame


def _keep(receipt: Receipt) -> None:
    """Add a receipt. Of the same queue's earlier ones, keep only the latest job, while this one waits."""
    earlier = scope.receipts.get()
    last = _last_filled(receipt.queue_id)
    kept = [r for r in earlier if r.queue_id != receipt.queue_id or (r is last and receipt.job is None)]
    while len(kept) >= _MOST_RECEIPTS:
        kept.remove(next((r for r in reversed(kept) if r.job is None or not r.is_current()), kept[0]))
    scope.receipts.set((receipt, *kept))


def _last_filled(queue_id: int) -> Receipt | None:
    return next((r for r in scope.receipts.get() if r.queue_id == queue_id and r.job is not None), None)


def _take(pipe: Any, notes: _Notes, item: Any, *, waits: bool) -> None:
    with suppress(TypeError):  # plain data, which nobody borrows
        notes.lent[id(item)] = weakref.ref(item), current_worker()
    if len(notes.lent) > _MOST_UNCLAIMED:
        _drop_oldest(notes.lent)
    sender = notes.remove(item)
    awaited = _awaited(pipe) if waits else None
    is_maker = (
        is_main() if notes.maker is None else notes.maker == (awaited.worker if awaited else current_worker())
    )
    receive(pipe, item, sender, is_maker=is_maker, waits=waits)


def _awaited(pipe: Any) -> Receipt | None:
    """The receipt that is waiting for this queue's item."""
    newest = next((r for r in scope.receipts.get() if r.queue_id == id(pipe)), None)
    return newest if newest is not None and newest.job is None else None


def receive(pipe: Any, item: Any, sender: Sender | None, *, is_maker: bool, waits: bool = True) -> None:
    """If an item is a job, put its sender's scope in force for the function that took it."""
    last, taker = _last_filled(id(pipe)), taker_of(pipe)
    if (receipt := _awaited(pipe) if waits else None) is None:
        if sender is None and last is None:
            return
        _keep(receipt := Receipt(pipe, taker))
    own = receipt.base
    if sender is None or (is_maker and not _holds_code(item)):
        receipt.fill(own, taker)
    elif own.principal.is_declared_by(receipt.worker) or _is_in_wrapper(taker):
        receipt.fill(own, taker)
        if _holds_code(item):
            unheld = [held for held in sender.scope.principal.guards if held not in own.principal.guards]
            note_unenforced(unheld, None, "a job went to a worker that has a user or a run of its own")
    else:
        # Items taken one after another, with no traced work between them, may be handled as one batch.
        is_gathered = last is not None and not last.is_used and (last.site != receipt.site or not waits)
        receipt.fill(_job(own, sender, last.job if last is not None and is_gathered else None), taker)


def _job(own: Scope, sender: Sender, earlier: Scope | None) -> Scope:
    """The sender's scope, restricted by the worker's own limits and by the `earlier` job of its batch."""
    theirs, starter = sender.scope, own.principal.for_nobody()
    principal, context = theirs.principal, sender.context
    is_traced = all(p.is_traced for p in (principal, starter, (earlier or theirs).principal))
    if earlier is not None:
        if earlier.principal.owner != principal.owner:
            theirs, principal, context = scope.EMPTY, principal.for_nobody(), Context()
        principal = principal.limited_by(earlier.principal)
    principal = principal.limited_by(own.principal)._replace(is_traced=is_traced)
    if own == scope.EMPTY and principal == own.principal:
        return own  # no run is involved, so the trace context is left alone
    return theirs._replace(principal=principal, swapped_context=(otel_context.get_current(), context))


def _holds_code(item: Any) -> bool:
    """Whether an item is something to run, such as a function or `(function, arguments)`."""
    parts = item.values() if type(item) is dict else item if type(item) in (tuple, list) else [item]
    return any(callable(part) or type(part) is CoroutineType for part in itertools.islice(parts, 8))


def is_main() -> bool:
    """Whether this is the main thread, outside any task."""
    return current_worker().task is None and threading.current_thread() is threading.main_thread()


def _is_in_wrapper(frame: FrameType | None) -> bool:
    """Whether a wrapped function is on the stack. In a forked child, the parent's frames do not count."""
    while frame is not None and (module := frame.f_globals.get("__name__")) != "multiprocessing.process":
        if module in _WRAPPER_MODULES:
            return True
        frame = frame.f_back
    return False
