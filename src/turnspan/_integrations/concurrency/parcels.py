"""`Parcel`: the user, tags, grants and guards of a piece of work, packed for another process.

A callback that cannot be pickled is replaced by one that refuses. A budget goes with what has been spent
of it. From then on each process counts by itself.
"""

import dataclasses
import functools
import os
import pickle
import sys
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

from opentelemetry import context as otel_context
from opentelemetry.context import Context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from turnspan._base.faults import contained, warn_once
from turnspan._base.patching import Patches
from turnspan._checks import permissions
from turnspan._checks.guard import Guard
from turnspan._integrations.concurrency import queues
from turnspan._model.tags import Tags
from turnspan._runs import active, scope
from turnspan._runs.budgets import GuardInForce, Spending, note_unenforced
from turnspan._runs.carrying import is_anything_in_force, only
from turnspan._runs.principal import Principal
from turnspan._runs.scope import Activation, Scope

Pickler = Callable[[Any], bytes | None]
CALLBACKS = ("approve", "check_answer", "rules")
_COUNTED = ("max_tokens", "max_cost_usd", "rate_limit", "max_failures")
_POOL_MODULES = ("multiprocessing.pool", "concurrent.futures.process")
_PROPAGATOR = TraceContextTextMapPropagator()

# What came with the item that is being read from a queue.
_arrived: ContextVar["list[Parcel] | None"] = ContextVar("turnspan.arrived", default=None)

# Guards and spendings by a name that holds in every process, so that a forked worker finds its own copies.
_names: "weakref.WeakKeyDictionary[Any, bytes]" = weakref.WeakKeyDictionary()
_named: "weakref.WeakValueDictionary[bytes, Any]" = weakref.WeakValueDictionary()


def pickled(value: Any) -> bytes | None:
    """The value's pickle, if it has one."""
    try:
        return pickle.dumps(value)
    except Exception:  # an object's own way of pickling may raise anything
        return None


def _name(value: Any) -> bytes:
    _named[name := _names.setdefault(value, os.urandom(16))] = value
    return name


def _refuse(*_: Any) -> str:
    """Stands in for a callback. A reason withholds an approval, fails an answer and fires a rule alike."""
    warn_once(
        "refusing callback",
        "a Guard's approve, check_answer or rule did not reach this process, so what it covers is refused. "
        "Define it at the top of a module.",
    )
    return "its check did not reach this process"


class PackedGuard(NamedTuple):
    """A guard whose callbacks are pickled one by one, so that a failure spares the rest."""

    name: bytes
    bare: bytes  # with `_refuse` for each callback
    callbacks: tuple[tuple[str, bytes], ...]

    @classmethod
    def of(cls, guard: Guard, pickler: Pickler) -> "PackedGuard":
        """Pack a guard."""
        given = {name: value for name in CALLBACKS if (value := getattr(guard, name))}
        refusals: dict[str, Any] = {name: (_refuse,) if name == "rules" else _refuse for name in given}
        callbacks = tuple((name, data) for name, value in given.items() if (data := pickler(value)))
        return cls(_name(guard), pickle.dumps(dataclasses.replace(guard, **refusals)), callbacks)

    @functools.lru_cache(maxsize=256)  # noqa: B019 - a worker's jobs must share one rate limit
    def unpack(self) -> Guard:
        """The guard, in the process that receives it."""
        guard: Guard | None = _named.get(self.name)
        if guard is None:
            guard = pickle.loads(self.bare)
            for name, data in self.callbacks:
                try:
                    guard = dataclasses.replace(guard, **{name: pickle.loads(data)})
                except Exception:  # it imports the program's modules, which may raise anything
                    continue
        return guard


class _Spent(NamedTuple):
    name: bytes
    started: float  # the monotonic clock is the whole machine's
    tokens: int
    usd: float

    def unpack(self) -> Spending:
        spending = _spending_named(self.name)
        spending.started = self.started
        spending.tokens, spending.usd = max(spending.tokens, self.tokens), max(spending.usd, self.usd)
        return spending


@functools.lru_cache(maxsize=256)
def _spending_named(name: bytes) -> Spending:
    """One spending for all the jobs of a run that this worker does."""
    return _named.get(name) or Spending()


class Identity(NamedTuple):
    """Whose work it is, and in which trace."""

    user_id: str | None = None
    conversation_id: str | None = None
    tags: Tags = ()
    trace_headers: tuple[tuple[str, str], ...] = ()


class Parcel(NamedTuple):
    """A `Principal` as plain data. A function that gives permissions is asked once, when it is packed."""

    identity: Identity = Identity()
    granted: frozenset[str] | None = None
    ceiling: frozenset[str] | None = None
    guards: tuple[tuple[PackedGuard, _Spent], ...] = ()
    is_traced: bool = True

    @classmethod
    def of_work_here(cls, pickler: Pickler = pickled) -> "Parcel | None":
        """Pack what is in force, if anything is. The other process has the `guard` setting already."""
        here = scope.live()
        principal, headers = here.principal, dict[str, str]()
        general = () if active.runtime is None else active.runtime.settings.guards
        held = [held for held in principal.guards if held.guard not in general]
        parcel = cls(
            Identity(principal.user_id, principal.conversation_id, principal.tags),
            _agreed(principal.grants),
            _agreed(principal.ceilings),
            tuple(
                (PackedGuard.of(g, pickler), _Spent(_name(s), s.started, s.tokens, s.usd)) for g, s in held
            ),
            principal.is_traced,
        )
        if parcel == cls():
            return None
        _PROPAGATOR.inject(headers, here.trace_context())
        return parcel._replace(identity=parcel.identity._replace(trace_headers=tuple(headers.items())))

    def unpack(self) -> tuple[Scope, Context]:
        """The scope and the OpenTelemetry context of the work."""
        if self.guards:
            active.for_guards()
        user_id, conversation_id, tags, headers = self.identity
        principal = Principal(
            user_id,
            conversation_id,
            context_grants=() if self.granted is None else (self.granted,),
            ceilings=() if self.ceiling is None else (self.ceiling,),
            guards=tuple(GuardInForce(guard.unpack(), spent.unpack()) for guard, spent in self.guards),
            tags=tags,
            is_traced=self.is_traced,
        )
        return Scope(principal), _PROPAGATOR.extract(dict(headers), Context())

    def adopt(self) -> None:
        """Put this in force for good, in a process that was started for the work."""
        here, context = self.unpack()
        scope.current.set(here)
        otel_context.attach(context)

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Do one job of a pool."""
        here, context = self.unpack()
        with only(here), Activation(here, context):
            return function(*args, **kwargs)


def _agreed(grants: tuple[permissions.Grant, ...]) -> frozenset[str] | None:
    return (permissions.granted(grants) or frozenset()) if grants else None


def note_counted_apart() -> None:
    """Say that what the work uses in another process does not count against the guards here."""
    note_unenforced(
        scope.live().principal.guards, _COUNTED, "each process counts by itself, from what is spent"
    )


class _Envelope:
    """An item on its way through a queue. Unpickling gives the item itself, and sets the parcel aside."""

    def __init__(self, parcel: Parcel, item: Any) -> None:
        self._contents = parcel, item

    def __reduce__(self) -> tuple[Any, ...]:
        return _open_envelope, self._contents


def _open_envelope(parcel: Parcel, item: Any) -> Any:
    if (arrived := _arrived.get()) is not None:
        arrived.append(parcel)
    else:  # this worker's tracing began only now, as it unpickled the parcel
        frame = sys._getframe(1)
        if frame.f_code.co_name == "get":
            _receive(frame.f_locals.get("self"), item, parcel)
    return item


def _receive(pipe: Any, item: Any, parcel: Parcel) -> None:
    with contained("taking a job"):
        # What a child sends to its parent's main thread is a result.
        is_child = sys.modules["multiprocessing"].parent_process() is not None
        queues.receive(
            pipe, item, queues.Sender(*parcel.unpack()), is_maker=not is_child and queues.is_main()
        )


def patch_queues(patches: Patches, module: Any) -> None:
    """Send a parcel with each item of a queue of `multiprocessing`, other than a pool's own."""

    def putting(original: Any) -> Any:
        @functools.wraps(original)
        def put(self: Any, obj: Any, *args: Any, **kwargs: Any) -> Any:
            is_pools = sys._getframe(1).f_globals.get("__name__") in _POOL_MODULES
            is_plain = type(self).__module__ == module.__name__  # a subclass may look at what it sends
            parcel = Parcel.of_work_here() if is_plain and not is_pools else None
            return original(self, obj if parcel is None else _Envelope(parcel, obj), *args, **kwargs)

        return put

    def getting(original: Any) -> Any:
        @functools.wraps(original)
        def get(self: Any, *args: Any, **kwargs: Any) -> Any:
            arrived: list[Parcel] = []
            token = _arrived.set(arrived)
            try:
                item = original(self, *args, **kwargs)
            finally:
                _arrived.reset(token)
            if arrived or is_anything_in_force():
                _receive(self, item, arrived[-1] if arrived else Parcel())
            return item

        return get

    for kind in (module.Queue, module.JoinableQueue, module.SimpleQueue):
        patches.replace(kind, "put", putting(kind.put))
    for kind in (module.Queue, module.SimpleQueue):
        patches.replace(kind, "get", getting(kind.get))
