"""What the state machine is told once, as its run starts."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from turnspan._base.errors import Blocked
from turnspan._text.messages import KINDS
from turnspan._turns.prompts import ToolLists
from turnspan._turns.states import RunKind


@dataclass(slots=True, frozen=True)
class RunOptions:
    """The settings and surroundings of one run."""

    kind: RunKind = RunKind.WRAPPED
    template: str | None = None  # the prompt that `@agent` declares
    flags: Mapping[str, float] = field(default_factory=dict)  # the rules in force, with their thresholds
    content: frozenset[str] = KINDS  # the kinds of text that may be recorded
    full_history: bool = False
    # An answer's check cannot wait to see whether the loop accepts the answer.
    checks_answers: bool = False
    # The process may stop without warning, and a run left open would be lost with it.
    must_end_promptly: bool = False
    keeps_history: bool = False  # a user's rule reads earlier turns
    # (the turn's index, or 0 for a side call; rounds of the same action) -> a guard's refusal, if any
    over_budget: Callable[[int, int], Blocked | None] | None = None
    tool_lists: ToolLists = field(default_factory=ToolLists)
