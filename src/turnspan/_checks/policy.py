"""`Policy`: what decorators declare, for code that cannot be edited."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from turnspan._checks.guard import Guard
from turnspan._checks.tool_names import snake_case, tool_key


class ToolPolicy(NamedTuple):
    """What a policy says of one tool."""

    requires: frozenset[str] | None = None
    writes: bool = False


@dataclass(frozen=True)
class Policy:
    """A policy file, read and checked. Its tables are keyed by name or `*` pattern."""

    path: Path
    text: str
    rules: Mapping[str, Callable[..., Any]] = field(compare=False)  # these flag a turn, and do not block it
    tools: Mapping[str, ToolPolicy] = field(compare=False)
    agents: Mapping[str, frozenset[str]] = field(compare=False)
    guard: Guard | None = field(compare=False)

    def of_tool(self, *names: str) -> ToolPolicy:
        """All that is said of a tool under any of its names, in any spelling."""
        found = [said for pattern, said in self.tools.items() if _names_tool(pattern, names)]
        required = [said.requires for said in found if said.requires is not None]
        return ToolPolicy(frozenset().union(*required) if required else None, any(s.writes for s in found))

    def grant(self, agent: str, program: str | None = None) -> frozenset[str] | None:
        """An agent's permissions: those under its exact name, or else those common to its patterns.

        An agent that a framework has named also goes by the name of its `program`, and is limited by both.
        """
        known_as = {agent, program or agent}
        exact = known_as.intersection(self.agents)
        found = [
            granted
            for pattern, granted in self.agents.items()
            if pattern in exact or (_matches(pattern, known_as) and not _matches(pattern, exact))
        ]
        return frozenset.intersection(*found) if found else None


def _names_tool(pattern: str, names: Collection[str]) -> bool:
    is_respelt = _matches(snake_case(pattern), map(snake_case, names))
    return is_respelt or _matches(pattern, names) or tool_key(pattern) in map(tool_key, names)


def _matches(pattern: str, names: Iterable[str]) -> bool:
    only_stars = pattern.casefold().replace("[", "[[]").replace("?", "[?]")
    return any(fnmatchcase(name.casefold(), only_stars) for name in names)
