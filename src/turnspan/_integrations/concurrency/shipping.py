"""Sending a wrapped function to another process by value, with dill or cloudpickle.

Left to themselves, dill sends only its name, and cloudpickle only the bare function, without its guard.
"""

import functools
import pkgutil
from collections.abc import Callable
from typing import Any, NamedTuple

import wrapt

from turnspan._runs import active

_has_guards = False  # whether any agent of this process has one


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


def _is_needed(wrapper: Any) -> bool:
    """Whether a wrapper may have something to enforce. A guard sees only the tools that are wrapped."""
    runtime = active.runtime
    return _has_guards or (runtime is not None and bool(runtime.settings.guards)) or is_restricted(wrapper)


def prepare(decoration: Decoration, plain: type, bound: type) -> None:
    """Get ready to send a function that has just been decorated. The classes are those of its wrappers."""
    global _has_guards
    _has_guards |= decoration.options.get("guard") is not None
    _teach_picklers(plain, bound)


@functools.cache
def _teach_picklers(plain: type, bound: Any) -> None:
    """Have dill and cloudpickle know the two classes of wrapper, whenever the program imports them."""
    wrapt.register_post_import_hook(functools.partial(_teach_dill, plain, bound), "dill")
    for name in ("cloudpickle", "joblib.externals.cloudpickle", "ray.cloudpickle", "pyspark.cloudpickle"):
        wrapt.register_post_import_hook(functools.partial(_teach_cloudpickle, plain, bound), name)


def _reduce(wrapper: Any, bound: Any) -> Any:
    """How to send a wrapper by value, or None if the receiver can import it."""
    kind = type(wrapper)
    if kind is bound:
        if (owner := getattr(wrapper.__wrapped__, "__self__", None)) is not None:
            return getattr, (owner, wrapper.__wrapped__.__name__)
        return Decoration.apply, (wrapper._self_parent._self_decoration, wrapper.__wrapped__)
    return None if wrapper.__module__ != "__main__" and is_found_by_name(wrapper) else by_value(wrapper)


def _teach_dill(plain: type, bound: Any, dill: Any) -> None:
    def save(pickler: Any, wrapper: Any) -> None:
        if (reduced := _reduce(wrapper, bound)) is None:
            pickler.save_global(wrapper, wrapper.__qualname__)
        else:
            pickler.save_reduce(*reduced, obj=wrapper)

    for kind in (plain, bound):
        dill.register(kind)(save)


def _teach_cloudpickle(plain: type, bound: Any, cloudpickle: Any) -> None:
    """Where nothing is enforced the bare function goes, so that its receiver need not have turnspan."""
    pickler = getattr(cloudpickle, "CloudPickler", None)
    if pickler is None or (original := getattr(pickler, "reducer_override", None)) is None:
        return

    def reducer_override(self: Any, value: Any) -> Any:
        kind = type(value)
        if kind in (plain, bound) and _is_needed(value._self_parent if kind is bound else value):
            return _reduce(value, bound) or value.__qualname__
        return original(self, value)

    pickler.reducer_override = reducer_override
