"""The plain records that the state machine gives back."""

from dataclasses import dataclass
from typing import NamedTuple

from turnspan._turns.history import Delta
from turnspan._turns.prompts import ToolDefinitions
from turnspan._turns.states import CallRole
from turnspan._turns.turn import Turn


@dataclass(slots=True, frozen=True)
class Placement:
    """Where a model call was put, and what its request has that the run had not seen."""

    role: CallRole
    turn: Turn | None
    delta: Delta | None = None  # for a main call; any other is recorded whole
    instructions: str | None = None
    tools: ToolDefinitions | None = None
    cue: str | None = None
    follows_action: bool = False  # its new messages may hold observations
    is_first_turn: bool = True


class Ending(NamedTuple):
    """How a run ended."""

    at: int
    outcome: str
    reason: str
    last_turn: Turn | None


def run_outcome(last: Turn | None, *, returned: bool) -> str:
    """A run's outcome by its last turn. `returned` says that a wrapped agent returned normally."""
    if last is None or last.facts.outcome is None:
        return "final" if returned else "unfinished"
    if last.facts.outcome in ("error", "cancelled", "incomplete", "paused"):
        return last.facts.outcome
    if last.facts.outcome == "blocked" and (not last.actions or not returned):
        return "blocked"
    return "final" if last.answered else "unfinished"
