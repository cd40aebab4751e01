"""Where the running code stands: for whom, and in which run, turn and tool."""

import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from opentelemetry import context as otel_context
from opentelemetry.context import Context

from turnspan._loop.principal import Principal

if TYPE_CHECKING:  # decorators import this module, and must not load the rest
    from turnspan._loop.machine.turn import Turn
    from turnspan._loop.match_state import RunMatchState
    from turnspan._loop.run import Run
    from turnspan._loop.tool_call import ToolCall
    from turnspan._model.records import Request, Usage


class LlmFunction(Protocol):
    """A call of a function wrapped with `llm`, as the code inside it sees it."""

    def hand_over(self, request: "Request") -> Any:
        """Return the `ModelCall` that is waiting for the client's request, or None."""

    def set_usage(self, usage: "Usage", model: str | None) -> None:
        """Take the tokens and the model that the program states."""


class Scope(NamedTuple):
    """What the wrappers round the running code have put in force."""

    principal: Principal = Principal()
    run: "Run | None" = None
    turn: "Turn | None" = None  # only one that a `turn()` block marks
    tool: "ToolCall | None" = None
    llm: LlmFunction | None = None
    # The scope of another user or conversation, which a `context` block has stepped out of.
    left: "Scope | None" = None
    is_still_inside: bool = (
        False  # that run is the caller all the same, and not a leftover on a shared worker
    )


EMPTY = Scope()
current: ContextVar[Scope] = ContextVar("turnspan.scope", default=EMPTY)

# The inferred run that last called a model from here. It is only a hint, checked before each use,
# so it may be left behind or lost without harm.
last_inferred: "ContextVar[RunMatchState | None]" = ContextVar("turnspan.last_inferred", default=None)

# While turnspan is on, adds what OpenTelemetry's context says. See `ambient.py`.
with_ambient: Callable[[Principal], Principal] | None = None


def in_force() -> Scope:
    """The current scope. A bare greenlet starts with no context, so it has that of the one that made it."""
    scope = current.get(None)
    if scope is None and (getcurrent := getattr(sys.modules.get("greenlet"), "getcurrent", None)):
        greenlet = getcurrent()
        while scope is None and (greenlet := greenlet.parent) is not None:
            scope = None if greenlet.gr_context is None else greenlet.gr_context.get(current)
    return EMPTY if scope is None else scope


def live() -> Scope:
    """The current scope, less a run that work here cannot join. Its limits stay.

    That is one that has ended, as in a thread that outlived it, or one of another user or conversation.
    """
    scope = in_force()
    if with_ambient is not None and (principal := with_ambient(scope.principal)) is not scope.principal:
        scope = scope._replace(principal=principal)
    run = scope.run or (scope.tool and scope.tool.run)
    if run is None:
        return scope
    if run.ended:
        return Scope(scope.principal, llm=scope.llm, left=scope.left)
    if scope.principal is not run.principal and scope.principal.differs_from(run.principal):
        return Scope(scope.principal, llm=scope.llm, left=scope, is_still_inside=True)
    return scope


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
