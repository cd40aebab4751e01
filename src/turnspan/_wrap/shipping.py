"""What it takes to pickle a wrapped function so that it arrives with its guard and permissions."""

import pkgutil
from collections.abc import Callable
from typing import Any, NamedTuple

from turnspan._base import upcalls

has_guards = False  # whether any agent of this process has been decorated with one


class Decoration(NamedTuple):
    """The decorator that made a wrapper, and its keywords."""

    decorator: Callable[..., Any]
    options: dict[str, Any]

    @property
    def restricts(self) -> bool:
        """Whether the function could do more without it."""
        return any(self.options.get(name) is not None for name in ("guard", "requires", "permissions"))

    def apply(self, function: Any) -> Any:
        """Wrap a function in the same way."""
        return self.decorator(**self.options)(function)


def is_found_by_name(wrapper: Any) -> bool:
    """Whether the function's module and name lead to this wrapper."""
    try:
        return pkgutil.resolve_name(f"{wrapper.__module__}:{wrapper.__qualname__}") is wrapper
    except (AttributeError, ImportError, ValueError):
        return False


def by_value(wrapper: Any) -> tuple[Any, ...]:
    """Tell a pickler to send the bare function, which the receiver decorates again."""
    return Decoration.apply, (wrapper._self_decoration, wrapper.__wrapped__)


def is_restricted(function: Any) -> bool:
    """Whether any of our wrappers round a function has a guard or permissions."""
    while (decoration := getattr(function, "_self_decoration", None)) is not None:
        if decoration.restricts:
            return True
        function = function.__wrapped__
    return False


def prepare(decoration: Decoration) -> None:
    """Get ready to send a function that has just been decorated."""
    global has_guards
    has_guards |= decoration.options.get("guard") is not None
    upcalls.teach_picklers(decoration.restricts)
