"""Sending a wrapped function to another process by value, with dill or cloudpickle.

Left to themselves, dill sends only its name, and cloudpickle only the bare function, without its guard.
"""

import functools
from typing import TYPE_CHECKING, Any

from turnspan._base.patching import Patches, when_imported
from turnspan._runs import active
from turnspan._wrap import shipping
from turnspan._wrap.decorators import BoundWrapper, Wrapper

if TYPE_CHECKING:  # a decorator loads this module, and must not load the rest
    from turnspan._runs.runtime import Runtime

_CLOUDPICKLES = ("cloudpickle", "joblib.externals.cloudpickle", "ray.cloudpickle", "pyspark.cloudpickle")


def install(runtime: "Runtime") -> None:
    """Patch cloudpickle for the guards in the settings, until `uninstrument`."""
    for name in _CLOUDPICKLES:
        when_imported(runtime.patches, name, _patch_cloudpickle)


@functools.cache
def on_decoration(is_restricted: bool) -> None:
    """Prepare for a decorated function. Its own guard holds without `instrument`, so this is never undone."""
    when_imported(Patches(), "dill", _register_with_dill)
    for name in _CLOUDPICKLES if is_restricted else ():
        when_imported(Patches(), name, _patch_cloudpickle)


def _reduce(wrapper: Any) -> Any:
    """How to send a wrapper by value, or None if the receiver can import it."""
    kind = type(wrapper)
    if kind is BoundWrapper:
        if (owner := getattr(wrapper.__wrapped__, "__self__", None)) is not None:
            return getattr, (owner, wrapper.__wrapped__.__name__)
        return shipping.Decoration.apply, (wrapper._self_parent._self_decoration, wrapper.__wrapped__)
    is_importable = wrapper.__module__ != "__main__" and shipping.is_found_by_name(wrapper)
    return None if is_importable else shipping.by_value(wrapper)


def _register_with_dill(_: Patches, dill: Any) -> None:
    def save(pickler: Any, wrapper: Any) -> None:
        if (reduced := _reduce(wrapper)) is None:
            pickler.save_global(wrapper, wrapper.__qualname__)
        else:
            pickler.save_reduce(*reduced, obj=wrapper)

    for kind in (Wrapper, BoundWrapper):
        dill.register(kind)(save)


def _is_needed(wrapper: Any) -> bool:
    """Whether a wrapper may have something to enforce. A guard sees only the tools that are wrapped."""
    has_guards = shipping.has_guards or (active.runtime is not None and bool(active.runtime.settings.guards))
    return has_guards or shipping.is_restricted(wrapper)


def _patch_cloudpickle(patches: Patches, cloudpickle: Any) -> None:
    """Where nothing is enforced the bare function goes, so that its receiver need not have turnspan."""
    pickler = getattr(cloudpickle, "CloudPickler", None)
    if (original := getattr(pickler, "reducer_override", None)) is None:
        return

    def reducer_override(self: Any, value: Any) -> Any:
        kind = type(value)
        if kind in (Wrapper, BoundWrapper) and _is_needed(
            value._self_parent if kind is BoundWrapper else value
        ):
            return _reduce(value) or value.__qualname__
        return original(self, value)

    patches.replace(pickler, "reducer_override", reducer_override)
