"""What is known of a turn, as rules see it. docs/flags.md names the fields that a user's rule may read."""

from dataclasses import dataclass, field
from typing import Any, Protocol

EMPTY_OBSERVATIONS = frozenset({"", "null", "None"})  # how a result of nothing is written


@dataclass(slots=True, eq=False)
class ActionFacts:
    """One action of a turn, with its result and whatever was found amiss."""

    name: str
    input: Any = None
    observation: str | None = None
    error: str | None = None  # the `error.type` of its tool span
    seconds: float | None = None
    known: bool | None = None  # None when nothing says which tools exist
    bad_arguments: str | None = None
    bad_result: str | None = None
    missing: tuple[str, ...] = ()
    unneeded: tuple[str, ...] = ()  # granted, though no wrapped tool requires it


class History(Protocol):
    """What came before each turn of a run."""

    def earlier(self, index: int) -> "list[TurnFacts]": ...

    def user_messages(self, index: int) -> list[str]: ...


@dataclass(slots=True, eq=False)
class TurnFacts:
    """One turn, live or read back from a record."""

    index: int
    outcome: str | None = None
    thought: str | None = None
    answer: str | None = None
    actions: list[ActionFacts] = field(default_factory=list)
    provider_calls: list[ActionFacts] = field(default_factory=list)  # tools that the provider ran itself
    expects_thought: bool = False
    invented_observation: bool = False
    dropped_messages: int = 0
    history: History | None = field(default=None, repr=False)  # only if there are rules

    @property
    def earlier(self) -> "list[TurnFacts]":
        """The run's earlier turns, oldest first."""
        return self._kept_history().earlier(self.index)

    @property
    def user_messages(self) -> list[str]:
        """What the user has said so far, oldest first."""
        return self._kept_history().user_messages(self.index)

    def _kept_history(self) -> History:
        if self.history is None:
            raise LookupError("history is kept only for a run that has rules")
        return self.history


def signals(turn: TurnFacts) -> dict[str, Any]:
    """The facts that an audit needs and that no span attribute holds. They quote no content."""
    found = {
        "expects_thought": turn.expects_thought,
        "invented_observation": turn.invented_observation,
        "dropped_messages": turn.dropped_messages,
        "faults": [
            {
                "name": action.name,
                "known": action.known,
                "bad_arguments": action.bad_arguments,
                "bad_result": action.bad_result,
                "unneeded": list(action.unneeded),
            }
            for action in turn.actions
            if action.known is False or action.bad_arguments or action.bad_result or action.unneeded
        ],
    }
    return {name: value for name, value in found.items() if value}


def restore(turn: TurnFacts, stored: dict[str, Any]) -> None:
    """Put stored `signals` back on a turn whose actions were read from its spans."""
    turn.expects_thought = stored.get("expects_thought", False)
    turn.invented_observation = stored.get("invented_observation", False)
    turn.dropped_messages = stored.get("dropped_messages", 0)
    by_name = {action.name: action for action in reversed(turn.actions)}
    for fault in stored.get("faults", ()):
        if (action := by_name.get(fault["name"])) is None:
            turn.actions.append(action := ActionFacts(fault["name"]))
        action.known = fault["known"]
        action.bad_arguments = action.bad_arguments or fault["bad_arguments"]
        action.bad_result = action.bad_result or fault["bad_result"]
        action.unneeded = action.unneeded or tuple(fault["unneeded"])
