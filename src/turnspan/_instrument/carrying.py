"""Taking the scope in force along with work that runs somewhere else, or later."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import Any

import wrapt
from opentelemetry import context as otel_context

from turnspan._faults import contained
from turnspan._loop import scope
from turnspan._loop.scope import Activation
from turnspan._patching import Patches


def is_anything_in_force() -> bool:
    """Whether the running code has a run, a user, a grant or a guard that its work must take along."""
    hint = scope.last_inferred.get()
    return scope.in_force() != scope.EMPTY or (hint is not None and hint.run is not None)


class Origin:
    """What was in force where it was made: the scope, the inferred run's hint and the trace context.

    None of the program's own context variables go along, so it sees no other change.
    """

    __slots__ = ("_context", "_hint", "_is_empty", "_scope")

    def __init__(self) -> None:
        self._scope, self._hint = scope.in_force(), scope.last_inferred.get()
        self._context = otel_context.get_current()
        self._is_empty = not is_anything_in_force()

    @contextmanager
    def in_force(self) -> Iterator[None]:
        """Put exactly this in force for a block, and leave nothing of the block behind."""
        # Where no run is involved on either side, the program's own traces keep their shape.
        is_unrelated = self._is_empty and not is_anything_in_force()
        token = scope.last_inferred.set(self._hint)
        try:
            with Activation(self._scope, otel_context.get_current() if is_unrelated else self._context):
                yield
        finally:
            with suppress(ValueError):  # a pending coroutine, closed from elsewhere
                scope.last_inferred.reset(token)

    def adopt(self) -> None:
        """Put this in force for good, in a context that ends with the work."""
        scope.current.set(self._scope)
        scope.last_inferred.set(self._hint)
        otel_context.attach(self._context)


class Carried:
    """A function that runs in its `Origin`, whoever calls it. It compares equal to the function."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.__wrapped__, self._origin = function, Origin()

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
    """The same, for a function that will start with nothing in force unless it is carried."""
    return carry(function) if is_anything_in_force() else function


def carry_async(function: Any) -> Any:
    """The same, for a function whose result is awaited."""
    origin = Origin()

    async def carried(*args: Any, **kwargs: Any) -> Any:
        with origin.in_force():
            return await function(*args, **kwargs)

    return carried


@contextmanager
def outside_any_run() -> Iterator[None]:
    """Put nothing in force, so that a worker started in the block inherits nothing."""
    here, hint = scope.current.set(scope.EMPTY), scope.last_inferred.set(None)
    try:
        yield
    finally:
        scope.last_inferred.reset(hint)
        scope.current.reset(here)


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


def when_imported(patches: Patches, name: str, patch: Callable[[Patches, Any], None]) -> None:
    """Call `patch` with a module once the program has imported it, unless the patches are undone by then."""
    pending = [patches]
    patches.on_undo(pending.clear)

    def hook(module: ModuleType) -> None:
        if pending:
            with contained(f"patching {name}"):
                patch(pending[0], module)

    wrapt.register_post_import_hook(hook, name)
