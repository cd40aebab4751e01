"""What is known of each wrapped function: what its decorator declares, and what its calls have shown."""

import weakref
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any

from turnspan._checks.guard import Guard
from turnspan._checks.permissions import Grant

IN_CODE = "code"  # the origin of a wrapper that the program made itself


@dataclass(slots=True, frozen=True)
class AgentSpec:
    """The arguments of `@agent`. An inferred run has only a name."""

    name: str
    prompt: str | None = None
    permissions: Grant | None = None
    state: Callable[[], Any] | None = None
    guard: Guard | None = None


@dataclass(eq=False)
class ToolSpec:
    """The arguments of `@tool`."""

    name: str
    requires: frozenset[str] | None = None
    version: str | None = None
    returns: Any = None
    failed: Callable[[Any], object] | None = None
    writes: bool = False
    dispatcher: bool = False  # its signature is like that of `execute(name, arguments)`
    function: Any = field(default=None, repr=False)  # the bare one, which a replay keeps from running
    origin: str = IN_CODE  # or the target that wrapped it
    on_mcp_server: bool = False  # made for one call, and never listed in `wrapped_tools`
    is_declared: bool = False  # by a framework, and likewise
    ordinary: "ToolSpec | None" = field(default=None, init=False)  # see `WrappedTools.make_ordinary`


@dataclass(slots=True)
class CallHistory:
    """What the earlier calls of one `llm` function have done."""

    calls_a_client: bool = False  # one that a transport traces
    answers_itself: bool = False


class WrappedTools:
    """Every wrapped tool that is still alive in the process. Names are compared without regard to case."""

    def __init__(self) -> None:
        self._by_name: dict[str, weakref.WeakSet[ToolSpec]] = {}
        self.dispatchers: weakref.WeakSet[ToolSpec] = weakref.WeakSet()
        self.packages: set[str] = set()  # that define them
        self._edition = object()  # replaced whenever a tool comes or goes
        self._names: tuple[object, Collection[str]] = (self._edition, ())

    def add(self, spec: ToolSpec) -> None:
        """List a tool, for as long as its wrapper lives."""
        self.packages.add(str(getattr(spec.function, "__module__", None)).partition(".")[0])
        if spec.dispatcher:
            self.dispatchers.add(spec)
        else:
            # Registered first, so that it is called after the set has dropped the tool.
            weakref.finalize(spec, self._on_change)
            self._by_name.setdefault(spec.name.casefold(), weakref.WeakSet()).add(spec)
            self._on_change()

    def _on_change(self) -> None:
        self._edition = object()

    def make_ordinary(self, spec: ToolSpec) -> ToolSpec:
        """List as an ordinary tool one that only looked like a dispatcher, such as `git(action, args)`."""
        if spec.ordinary is None:
            spec.ordinary = replace(spec, dispatcher=False)
            self.dispatchers.discard(spec)
            self.add(spec.ordinary)
        return spec.ordinary

    def __contains__(self, name: str) -> bool:
        return bool(self._by_name.get(name.casefold()))

    def named(self, name: str) -> list[ToolSpec]:
        """The tools of this name that are not dispatchers."""
        return list(self._by_name.get(name.casefold(), ()))

    def names(self) -> Collection[str]:
        """The names of the tools that are not dispatchers, casefolded. The result is a copy."""
        edition, names = self._names
        if edition is not (latest := self._edition):
            names = dict.fromkeys([name for name, specs in list(self._by_name.items()) if specs])
            self._names = latest, names
        return names

    def any_requires(self, permission: str) -> bool:
        """Whether some tool declares that it requires this permission."""
        groups = list(self._by_name.values())
        return any(permission in (spec.requires or ()) for specs in groups for spec in list(specs))


wrapped_tools = WrappedTools()
