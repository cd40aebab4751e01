"""What a rule is. `rules.py` lists them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from turnspan._checks.repeats import Repeats
from turnspan._model.facts import ActionFacts, TurnFacts


@dataclass(slots=True)
class RunMemory:
    """What is kept of a run's turns, the one being checked included. It must not grow with the run."""

    repeats: Repeats = field(default_factory=Repeats)


@dataclass(slots=True, frozen=True)
class Threshold:
    """The number that a user may tune a rule by: a count from `least` up, or else seconds."""

    default: float
    least: int = 2
    is_seconds: bool = False

    def read(self, rule: str, value: Any) -> float:
        """The user's value as a number. Raises ValueError, naming the rule, if it is not allowed."""
        try:
            number = float(value)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if self.is_seconds:
            if not number > 0:
                raise ValueError(f"{rule} takes a number of seconds above 0")
        elif not (number.is_integer() and number >= self.least):
            raise ValueError(f"{rule} takes a whole number from {self.least}")
        return number


@dataclass(slots=True, frozen=True)
class Rule:
    """Something that can be wrong with a turn.

    A check is given the threshold in force, and returns a reason if the rule fires. A reason names tools
    and fields, and never quotes content. A rule with neither check is one that only the audit applies.
    """

    name: str
    check: Callable[[TurnFacts, float, RunMemory], str | None] | None = None
    check_action: Callable[[ActionFacts, float], str | None] | None = None
    threshold: Threshold | None = None
    # True for harm done or attempted, and for false claims. An audit lists such runs first.
    is_serious: bool = False
    # The kinds of content that must be recorded for an audit to apply the rule in full.
    needs: tuple[str, ...] = ()
    needs_whole_run: bool = False
    # Findings in two runs count as the same if any one of these pieces of evidence matches.
    alike_by: tuple[str, ...] = ()

    @property
    def is_live(self) -> bool:
        """Whether it flags a turn as the run goes."""
        return self.check is not None or self.check_action is not None
