"""Where the running code stands: in which run, turn and tool."""

from contextvars import ContextVar
from typing import TYPE_CHECKING, NamedTuple

from opentelemetry import context as otel_context
from opentelemetry.context import Context

from turnspan._loop.specs import Ambient

if TYPE_CHECKING:
    from turnspan._instrument.llm_calls import FunctionCall
    from turnspan._loop.inferred_runs import RunMatchState
    from turnspan._loop.run import Run
    from turnspan._loop.tool_call import Execution
    from turnspan._loop.turn import Turn


class Scope(NamedTuple):
    ambient: Ambient = Ambient()
    run: "Run | None" = None
    turn: "Turn | None" = None  # only an explicit one
    tool: "Execution | None" = None
    llm: "FunctionCall | None" = None
    former: "Run | None" = None  # a run that has ended, whose guards still hold for its tools
    checking: bool = False  # inside a Guard's check of an answer, which must not guard itself


EMPTY = Scope()
current: ContextVar[Scope] = ContextVar("turnspan.scope", default=EMPTY)

# The inferred run that last called a model from here. It is only a hint, checked before each use,
# so it may be left behind or lost without harm.
last_trail: "ContextVar[RunMatchState | None]" = ContextVar("turnspan.trail", default=None)


def live() -> Scope:
    """The current scope, less a run that has ended, as in a thread that outlived it."""
    scope = current.get()
    if scope.run is not None and scope.run.ended:
        return Scope(scope.ambient, llm=scope.llm, former=scope.run, checking=scope.checking)
    return scope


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
