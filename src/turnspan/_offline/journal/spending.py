"""Tokens and cost as sums that say when they lack a term."""

import math
from dataclasses import dataclass

from turnspan._model import names
from turnspan._model.entries import Attributes, SpanData
from turnspan._model.recorded import RecordedRun

_FIGURES = {
    "run": (names.RUN_INPUT_TOKENS, names.RUN_OUTPUT_TOKENS, names.RUN_COST),
    "turn": (names.TURN_INPUT_TOKENS, names.TURN_OUTPUT_TOKENS, names.TURN_COST),
    "chat": (names.INPUT_TOKENS, names.OUTPUT_TOKENS, names.CALL_COST),
}


@dataclass(frozen=True, slots=True)
class Amount:
    """A sum. `value` is None if it has no known term, and `is_partial` says that a term is unknown."""

    value: float | None = None
    is_partial: bool = False

    def __add__(self, other: "Amount") -> "Amount":
        known = [value for value in (self.value, other.value) if value is not None]
        return Amount(sum(known) if known else None, self.is_partial or other.is_partial)


@dataclass(frozen=True, slots=True)
class Spending:
    """Input and output tokens together, and their cost in dollars."""

    tokens: Amount = Amount()
    cost: Amount = Amount()

    def __add__(self, other: "Spending") -> "Spending":
        return Spending(self.tokens + other.tokens, self.cost + other.cost)

    def gaps(self) -> "Spending":
        """Return no figures, but only which of them lack a term."""
        return Spending(Amount(None, self.tokens.is_partial), Amount(None, self.cost.is_partial))


NOTHING = Spending()  # no model was called
UNKNOWN = Spending(Amount(is_partial=True), Amount(is_partial=True))


def number(attributes: Attributes, name: str) -> float | None:
    """Return an attribute's value if it is a finite number, and otherwise None."""
    value = attributes.get(name)
    return value if isinstance(value, int | float) and math.isfinite(value) else None


def spent_in(span: SpanData, *, lacks_tokens: bool = False, lacks_cost: bool = False) -> Spending:
    """Return the figures on a span. One that is absent is unknown, unless nothing was billed."""
    was_refused = span.role == "chat" and span.error is not None and names.INPUT_TOKENS not in span.attributes
    if span.role == "tool" or was_refused:
        return NOTHING
    sent, received, cost = (number(span.attributes, name) for name in _FIGURES[span.role])
    tokens = (Amount(sent) + Amount(received)).value
    return Spending(Amount(tokens, lacks_tokens or tokens is None), Amount(cost, lacks_cost or cost is None))


def spent_by_run(run: RecordedRun) -> Spending:
    """Return what a run spent, without its nested runs."""
    if not run.finished:
        return sum((spent_in(turn.span) for turn in run.turns), UNKNOWN)
    attributes = run.span.attributes
    spent = spent_in(
        run.span,
        lacks_tokens=bool(attributes.get(names.RUN_CALLS_WITHOUT_USAGE)),
        lacks_cost=bool(attributes.get(names.RUN_CALLS_WITHOUT_PRICE)),
    )
    only_delegates = run.whole and not run.turns and all(span.role != "chat" for span in run.loose)
    return NOTHING if only_delegates and spent == UNKNOWN else spent
