"""The tool calls of a run, as a test's assertions look at them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from turnspan._model import names
from turnspan._model.actions import RecordedAction
from turnspan._model.entries import SpanData
from turnspan._model.recorded import RecordedRun
from turnspan._model.values import from_json

UNRECORDED: Any = object()


class PlacedCall(NamedTuple):
    """A tool call, and the index of its turn, which is None outside any turn."""

    action: RecordedAction
    turn: int | None

    @property
    def place(self) -> str:
        return "outside any turn" if self.turn is None else f"turn {self.turn}"

    @property
    def value(self) -> Any:
        """The input, decoded if it is JSON, or `UNRECORDED`."""
        if (text := self.action.input) is None:
            return UNRECORDED
        return from_json(text, text)

    @property
    def trouble(self) -> str | None:
        """What went wrong with the call, if anything did."""
        if (span := self.action.span) is None:
            return "no result was seen"
        if rule := span.attributes.get(names.GUARD_RULE):
            return f"refused by {rule}"
        return (
            None if span.error is None else f"failed: {span.error or span.attributes.get(names.ERROR_TYPE)}"
        )


def _outermost(run: RecordedRun) -> Iterator[tuple[SpanData, PlacedCall]]:
    """Yield each call that is nested under no other, with the span of its turn, or else of the run."""
    for turn in run.turns:
        yield from ((turn.span, PlacedCall(call, turn.index)) for call in (*turn.actions, *turn.other_calls))
    yield from ((run.span, PlacedCall(call, None)) for call in run.loose_calls)


def own_calls(run: RecordedRun) -> list[PlacedCall]:
    """Return the actions, and the other calls that the loop itself made, in order."""
    timed = []
    for owner, call in _outermost(run):
        span = call.action.span
        if span is None or span.parent_id == owner.span_id:
            timed.append((span.start if span and call.turn is None else owner.start, call))
    return [call for _, call in sorted(timed, key=lambda pair: pair[0])]


def every_call(run: RecordedRun) -> Iterator[PlacedCall]:
    """Yield every call that was made or asked for, including those that one tool made of another."""
    for _, call in _outermost(run):
        yield call
        yield from (PlacedCall(inner, call.turn) for inner in call.action.inner_calls)
