"""Which user the running code works for, and which run, turn and tool it is inside."""

import sys
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from opentelemetry import baggage, trace
from opentelemetry import context as otel_context
from opentelemetry.context import Context

from turnspan._base.faults import warn_once
from turnspan._base.workers import Worker, current_worker
from turnspan._deliver import sdk_compat
from turnspan._model import names
from turnspan._model.tags import joined
from turnspan._runs.budgets import note_unenforced
from turnspan._runs.principal import Block, Principal

if TYPE_CHECKING:  # decorators import this module, and must not load the rest
    from turnspan._model.records import Request, Usage
    from turnspan._runs.matching.inferred_runs import RunMatchState
    from turnspan._runs.run import Run
    from turnspan._runs.tool_call import ToolCall
    from turnspan._turns.turn import Turn


class LlmFunction(Protocol):
    """A call of a function wrapped with `llm`, as the code inside it sees it."""

    def hand_over(self, request: "Request") -> Any:
        """Return the `ModelCall` that is waiting for the client's request, or None."""

    def set_usage(self, usage: "Usage", model: str | None) -> None:
        """Take the tokens and the model that the program states."""


class Declared(Protocol):
    """A `DeclaredRun`, as the code inside it sees it."""

    name: str | None
    ended: bool
    is_side_job: bool

    def resolve(self, scope: "Scope", *, start: bool) -> "Scope":
        """`scope`, with the run that work done in it belongs to."""

    def refuse_if_stopped(self) -> None:
        """Raise the `Blocked` that has stopped the request, if one has."""


class Scope(NamedTuple):
    """What the wrappers round the running code have put in force."""

    principal: Principal = Principal()
    run: "Run | None" = None
    turn: "Turn | None" = None  # only one that a `turn()` block marks
    tool: "ToolCall | None" = None
    llm: LlmFunction | None = None
    # The scope of another user or conversation, which a `context` block has stepped out of.
    left: "Scope | None" = None
    is_still_inside: bool = False  # the run in `left` called this code, and is not a leftover on a worker
    # A worker's leftover OpenTelemetry context, and the one that stands in for it during this job.
    swapped_context: tuple[Context, Context] | None = None
    before_block: "Scope | None" = None  # what the innermost `context` block puts back
    declared: Declared | None = None  # a framework's agent, from which `live` takes the run

    def trace_context(self) -> Context:
        """The OpenTelemetry context of the work here."""
        context, swap = otel_context.get_current(), self.swapped_context
        return swap[1] if swap is not None and swap[0] is context else context

    def for_nobody(self) -> "Scope":
        """This scope without its user and run, for a worker whose next job may be anyone's."""
        context = otel_context.get_current()
        # A span that the worker has opened is still recording, unlike that of the request that started it.
        swap = None if trace.get_current_span(context).is_recording() else (context, Context())
        nobody = self.principal.for_nobody()._replace(is_traced=self.principal.is_traced)
        return Scope(nobody, left=self, swapped_context=swap)


class Receipt:
    """An item taken from a queue. It holds until the function that took it, and its caller, have returned."""

    def __init__(self, queue: object, taker: FrameType) -> None:
        self.queue_id, self.worker, self.base = id(queue), current_worker(), inherited()
        self.site = taker.f_lasti
        self._callers = [(id(frame), frame.f_code) for frame in (taker, taker.f_back) if frame is not None]
        self._kept: FrameType | None = None
        self.job: Scope | None = None  # once the item has come. It is `base` if the item is no job.
        self.is_used = False

    def fill(self, job: Scope, taker: FrameType) -> None:
        """Put the job in force. On a thread the taker's frame is kept, so that no new frame gets its id."""
        self.job, self._kept = job, None if job is self.base or self.worker.is_coroutine else taker

    def is_current(self) -> bool:
        """Whether the running code is inside one of those functions, or in a task that they started."""
        if self.worker != current_worker():
            return True
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and (id(frame), frame.f_code) not in self._callers:
            frame = frame.f_back
        if frame is None:
            self._callers, self._kept = [], None
        return frame is not None


EMPTY = Scope()
current: ContextVar[Scope] = ContextVar("turnspan.scope", default=EMPTY)

# The inferred run that last called a model from here. It is only a hint, checked before each use,
# so it may be left behind or lost without harm.
last_inferred: "ContextVar[RunMatchState | None]" = ContextVar("turnspan.last_inferred", default=None)

receipts: ContextVar[tuple[Receipt, ...]] = ContextVar("turnspan.receipts", default=())  # the newest first
_last_served: ContextVar[tuple[Block, Worker] | None] = ContextVar("turnspan.last_served", default=None)


class Ambient(NamedTuple):
    """What every scope takes from outside turnspan's own blocks and decorators."""

    baggage_keys: Sequence[str]
    is_recorded: bool  # False in a process that was started inside `context(trace=False)`


ambient: Ambient | None = None  # set by `instrument`
# Gives a scope the agent or tool that a framework's current span declares.
from_span: Callable[[Scope], Scope] | None = None


def inherited() -> Scope:
    """The scope as it was set. A bare greenlet starts with no context, so it has its maker's."""
    scope = current.get(None)
    if scope is None and (getcurrent := getattr(sys.modules.get("greenlet"), "getcurrent", None)):
        greenlet = getcurrent()
        while scope is None and (greenlet := greenlet.parent) is not None:
            scope = None if greenlet.gr_context is None else greenlet.gr_context.get(current)
    scope = EMPTY if scope is None else scope
    return scope if from_span is None else from_span(scope)


def in_force() -> Scope:
    """The current scope. A queue's worker gets that of whoever sent its job, and between jobs has no user."""
    scope = inherited()
    if (taken := receipts.get()) and (job := _job_in(scope, taken)) is not None:
        return job
    if (block := scope.principal.block) is not None and not block.is_open and _has_served(scope, block):
        return scope.for_nobody()
    return scope


def _job_in(scope: Scope, taken: tuple[Receipt, ...]) -> Scope | None:
    lost, seen = None, set()
    for receipt in taken:
        if receipt.job is None or receipt.queue_id in seen:
            continue
        seen.add(receipt.queue_id)
        receipt.is_used = True
        if receipt.base is scope and receipt.job is not scope:
            if receipt.is_current():
                return receipt.job
            lost = lost or receipt.job
    if lost is None:
        return None
    unheld = [held for held in lost.principal.guards if held not in scope.principal.guards]
    note_unenforced(unheld, None, "a job was taken from a queue by a function that returned before it ran")
    return scope if lost.principal.owner == scope.principal.owner else scope.for_nobody()


def note_run() -> None:
    """Note that this thread or task is starting a run."""
    scope = inherited()
    if (block := scope.principal.block) is None:
        return
    if not block.is_open and _has_served(scope, block) and _job_in(scope, receipts.get()) is None:
        warn_once(
            "outlived context",
            "a thread or task has outlived the context that it was started in, and may be serving others. "
            "Its later runs get no user, tags or permissions from there. Open a context inside it.",
        )
    _last_served.set((block, current_worker()))


def _has_served(scope: Scope, block: Block) -> bool:
    """Whether this thread or task, started inside the block, has finished a run and is between runs."""
    run = scope.run or (scope.tool and scope.tool.run)
    is_working = (run is not None and not run.ended) or not (scope.declared is None or scope.declared.ended)
    if is_working or scope.llm is not None or scope.principal.is_checking:
        return False
    if _last_served.get() != (block, worker := current_worker()) or worker == block.worker:
        return False
    hint = last_inferred.get()
    run = None if hint is None or hint.position.owner != scope.principal.owner else hint.run
    return run is None or run.ended or run.state.has_answered


def live(*, start: bool = False) -> Scope:
    """The current scope, without its run if that has ended or is another user's or conversation's.

    The run's guards and grants stay in force either way. Work that needs a run says `start`, since a
    framework's agent has none until then.
    """
    return resolved(in_force(), start=start)


def resolved(scope: Scope, *, start: bool = False) -> Scope:
    """What `live` gives where `scope` is in force."""
    if ambient is not None and (principal := _with_ambient(scope, ambient)) is not scope.principal:
        scope = scope._replace(principal=principal)
    if scope.declared is not None:
        scope = scope.declared.resolve(scope, start=start)
    run = scope.run or (scope.tool and scope.tool.run)
    if run is None:
        return scope
    if run.ended:
        return scope._replace(run=None, turn=None, tool=None, is_still_inside=False, declared=None)
    if scope.principal is not run.principal and scope.principal.differs_from(run.principal):
        return scope._replace(run=None, turn=None, tool=None, left=scope, is_still_inside=True, declared=None)
    return scope


def _with_ambient(scope: Scope, outside: Ambient) -> Principal:
    """Add OpenTelemetry's suppression key and baggage. What `context` declares comes first."""
    principal, keys = scope.principal, outside.baggage_keys
    if principal.is_traced and (not outside.is_recorded or sdk_compat.is_instrumentation_suppressed()):
        principal = principal._replace(is_traced=False)
    if not keys or not (carried := baggage.get_all(scope.trace_context())):
        return principal
    found = {key: str(carried[key]) for key in keys if carried.get(key) not in (None, "")}
    user_id, conversation_id = found.pop(names.USER_ID, None), found.pop(names.CONVERSATION_ID, None)
    return principal._replace(
        user_id=principal.user_id or user_id,
        conversation_id=principal.conversation_id or conversation_id,
        tags=joined(found.items(), principal.tags),
    )


def for_answer_check() -> Scope:
    """The scope in which a guard checks an answer: the same user's, outside the run and its guards."""
    return Scope(in_force().principal.for_answer_check())


class Activation:
    """Puts a scope and an OpenTelemetry context in force for one stretch of code.

    It may be entered again, as at each resume of a generator, and then restores whatever the
    code had in force when it was suspended.
    """

    __slots__ = ("_context_token", "_scope_token", "context", "scope")

    def __init__(self, scope: Scope, context: Context) -> None:
        self.scope = scope
        self.context = context

    def __enter__(self) -> None:
        self._scope_token = current.set(self.scope)
        self._context_token = otel_context.attach(self.context)

    def __exit__(self, *_: object) -> None:
        self.scope, self.context = current.get(), otel_context.get_current()
        try:
            current.reset(self._scope_token)
        except ValueError:
            return  # a pending coroutine, closed from elsewhere: its context is already gone
        otel_context.detach(self._context_token)
