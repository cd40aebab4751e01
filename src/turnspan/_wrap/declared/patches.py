"""The patches of one framework, which stand or fall together."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self
from weakref import WeakSet

import wrapt

from turnspan._base.errors import Blocked
from turnspan._base.faults import report
from turnspan._base.patching import Patches
from turnspan._runs import scope
from turnspan._runs.declared import DeclaredRun
from turnspan._runs.runtime import Runtime
from turnspan._runs.scope import Scope
from turnspan._wrap import call_hooks
from turnspan._wrap.decorators import BoundWrapper, failing_closed, is_deferred

# (instance, args, kwargs)
Begin = Callable[[Any, tuple[Any, ...], dict[str, Any]], call_hooks.CallHooks | None]


class _Method(wrapt.FunctionWrapper):  # type: ignore[type-arg]
    __bound_function_wrapper__ = BoundWrapper

    def __init__(self, function: Any, around: Any, patches: "FrameworkPatches") -> None:
        super().__init__(function, around)
        self._self_patches, self._self_role = patches, "framework"

    def __deepcopy__(self, memo: Any) -> Any:
        return self


class FrameworkPatches(Patches):
    """All that one integration has changed. If the framework's version does not fit, all of it is undone."""

    def __init__(self, runtime: Runtime, name: str) -> None:
        super().__init__()
        self.runtime, self.name, self.fits = runtime, name, True
        self.agents: WeakSet[DeclaredRun] = WeakSet()
        runtime.patches.on_undo(self.undo)

    @contextmanager
    def fitting(self, library: str = "") -> Iterator[None]:
        """A block that relies on the framework's shape. An error in it switches the integration off."""
        try:
            yield
        except Blocked:
            raise
        except Exception as error:
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        self.fits = False
        self.runtime.tool_frameworks.discard(self.name)
        self.undo()
        for agent in list(self.agents):  # the hooks that would end them are gone
            agent.end()
        said = f"This version of {self.name} does not fit, so its runs are inferred from their requests."
        report(f"reading {self.name}", error, said)

    def wrap(self, owner: Any, name: str, begin: Begin) -> None:
        """Call a method inside the hooks that `begin` opens, unless it is wrapped so already.

        The wrapper stays until `uninstrument`, even if the rest is undone, since a guard may rely on it.
        """
        original = inspect.getattr_static(owner, name)
        if isinstance(original, _Method) and original._self_patches is self:
            return
        call = call_hooks.call_deferred if is_deferred(original) else call_hooks.call_plain
        opener = failing_closed(lambda _, __, *given: begin(*given), None)

        def around(wrapped: Any, instance: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if self.runtime.stopped:
                return wrapped(*args, **kwargs)
            opened = functools.partial(opener, self.runtime, wrapped, instance, args, kwargs)
            return call(opened, wrapped, args, kwargs)

        self.runtime.patches.replace(owner, name, _Method(original, around, self))

    def ask(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """What one of the integration's functions gives. None if it raises, or the integration is off."""
        if self.fits:
            with self.fitting():
                return function(*arguments)
        return None


class Declaration:
    """An agent or a tool call that a hook puts in scope. Once it has ended, being left there does no harm."""

    scope: Scope

    def __init__(self) -> None:
        self._before = self._entered = scope.EMPTY

    def enter(self) -> None:
        """Make this the parent of the work that follows in this thread or task."""
        self._before = scope.current.get()
        # A `context` block round it must be able to close, even if `leave` never comes.
        self._entered = self.scope._replace(before_block=self._before.before_block)
        scope.current.set(self._entered)

    def leave(self) -> None:
        """Put back what `enter` found, if this is still in scope here."""
        if scope.current.get() is self._entered:
            scope.current.set(self._before)

    def __enter__(self) -> Self:
        self.enter()
        return self

    def __exit__(self, *_: object) -> None:
        self.leave()


def scope_under(parent: Declaration | Scope | None) -> Scope:
    """The scope in which to declare something. A `context` block that is open here still applies."""
    here = scope.in_force()
    if parent is None:
        return here
    there = parent if isinstance(parent, Scope) else parent.scope
    is_narrower = here.before_block is not None and not here.principal.differs_from(there.principal)
    return there._replace(principal=here.principal.limited_by(there.principal)) if is_narrower else there
