"""Taking the scope in force along with work that runs somewhere else, or later."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import Token
from typing import Any

from opentelemetry import context as otel_context

from turnspan._runs import scope
from turnspan._runs.matching.inferred_runs import RunMatchState
from turnspan._runs.scope import Activation, Scope


def is_anything_in_force() -> bool:
    """Whether the running code has a run, a user, a grant or a guard that its work must take along."""
    hint = scope.last_inferred.get()
    return scope.in_force() != scope.EMPTY or (hint is not None and hint.run is not None)


class Origin:
    """What was in force where it was made: the scope, the inferred run's hint and the trace context.

    The program's own context variables are not copied. A job keeps its sender's user however late it runs.
    A new thread keeps its starter's only until it has outlived their `context`: see `scope.in_force`.
    """

    __slots__ = ("_hint", "_is_empty", "context", "scope")

    def __init__(self, *, is_job: bool = True) -> None:
        here, self._hint = scope.in_force(), scope.last_inferred.get()
        if is_job and here.principal.block is not None:
            here = here._replace(principal=here.principal._replace(block=None))
        self.scope, self.context = here, here.trace_context()
        self._is_empty = not is_anything_in_force()

    @contextmanager
    def in_force(self) -> Iterator[None]:
        """Put exactly this in force for a block, and leave nothing of the block behind."""
        # If no run is involved on either side, the trace context is left alone.
        is_unrelated = self._is_empty and not is_anything_in_force()
        with (
            only(self.scope, self._hint),
            Activation(self.scope, otel_context.get_current() if is_unrelated else self.context),
        ):
            yield

    def adopt(self) -> None:
        """Put this in force for good, in a context that ends with the work."""
        scope.current.set(self.scope)
        scope.last_inferred.set(self._hint)
        otel_context.attach(self.context)


class Carried:
    """A function that runs in its `Origin`, whoever calls it. It compares equal to the function."""

    def __init__(self, function: Callable[..., Any], *, is_job: bool = True) -> None:
        self.__wrapped__, self._origin = function, Origin(is_job=is_job)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with self._origin.in_force():
            return self.__wrapped__(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return bool(self.__wrapped__ == (other.__wrapped__ if isinstance(other, Carried) else other))

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)


def carry(function: Any) -> Any:
    """`function` as a `Carried`. What cannot be called is left for its receiver to accept or refuse."""
    return Carried(function) if callable(function) else function


def carry_if_needed(function: Any) -> Any:
    """As `carry`, but only if something is in force. For a function that starts in an empty context."""
    return carry(function) if is_anything_in_force() else function


def carry_async(function: Any) -> Any:
    """As `carry`, for a function whose result is awaited."""
    origin = Origin()

    async def carried(*args: Any, **kwargs: Any) -> Any:
        with origin.in_force():
            return await function(*args, **kwargs)

    return carried


@contextmanager
def only(here: Scope, hint: RunMatchState | None = None) -> Iterator[None]:
    """Put a scope in force for a block, with nothing that earlier work on this thread has left."""
    tokens: list[Token[Any]] = [
        scope.current.set(here),
        scope.last_inferred.set(hint),
        scope.receipts.set(()),
    ]
    try:
        yield
    finally:
        with suppress(ValueError):  # a pending coroutine, closed from elsewhere
            for token in tokens:
                token.var.reset(token)


def outside_any_run() -> AbstractContextManager[None]:
    """Put nothing in force, so that a worker started in the block inherits nothing."""
    return only(scope.EMPTY)


def detached(original: Callable[..., Any]) -> Any:
    """A stand-in for a function that starts a pool's workers, which serve later runs too."""

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        with outside_any_run():
            return original(*args, **kwargs)

    return call


def carrying(original: Callable[..., Any], *, using: Callable[[Any], Any] = carry, **places: int) -> Any:
    """A stand-in that passes some arguments through `using`. `places` gives each one's name and position."""

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        given = list(args)
        for name, position in places.items():
            if position < len(given):
                given[position] = using(given[position])
            elif name in kwargs:
                kwargs[name] = using(kwargs[name])
        return original(*given, **kwargs)

    return call
