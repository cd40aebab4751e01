"""The tool calls of a run, in the order in which the agent asked for them."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from turnspan._model import names
from turnspan._model.entries import SpanData
from turnspan._model.recorded import Run, Turn

UNRECORDED: Any = object()


@dataclass(frozen=True, slots=True)
class Call:
    name: str
    turn: int | None
    written: str | None  # the arguments, unless they were not recorded
    trouble: str | None = None

    @property
    def input(self) -> Any:
        if self.written is None:
            return UNRECORDED
        try:
            return json.loads(self.written)
        except (ValueError, RecursionError):
            return self.written


def _call(span: SpanData, turn: int | None) -> Call:
    trouble = None
    if rule := span.attributes.get(names.GUARD_RULE):
        trouble = f"refused by {rule}"
    elif span.error is not None:
        trouble = f"failed: {span.error or span.attributes.get(names.ERROR_TYPE)}"
    return Call(str(span.attributes[names.TOOL_NAME]), turn, span.content.get(names.TOOL_ARGUMENTS), trouble)


def _tool_spans(spans: Sequence[SpanData], parent: SpanData) -> list[SpanData]:
    direct = (span for span in spans if span.role == "tool" and span.parent_id == parent.span_id)
    return sorted(direct, key=lambda span: span.start)


def _actions(turn: Turn) -> Iterator[Call]:
    """By the reply's order, since parallel calls start and end in any."""
    attributes, waiting = turn.span.attributes, _tool_spans(turn.children, turn.span)
    first = attributes.get(names.ACTION_NAME)
    asked: Any = attributes.get(names.ACTION_NAMES) or ([] if first is None else [first])
    for position, name in enumerate(asked):
        span = next((span for span in waiting if span.attributes[names.TOOL_NAME] == name), None)
        if span is None:
            written = None if position else turn.span.content.get(names.ACTION_INPUT)
            yield Call(name, turn.index, written, "no result was seen")
        else:
            waiting.remove(span)
            yield _call(span, turn.index)
    yield from (_call(span, turn.index) for span in waiting)


def calls_of(run: Run) -> list[Call]:
    """Without the calls that one tool makes of another."""
    timed = [(turn.span.start, call) for turn in run.turns for call in _actions(turn)]
    timed += [(span.start, _call(span, None)) for span in _tool_spans(run.loose, run.span)]
    return [call for _, call in sorted(timed, key=lambda pair: pair[0])]


def inner_calls_of(run: Run) -> list[Call]:
    """The calls that one tool makes of another."""
    owners = {run.span.span_id, *(turn.span.span_id for turn in run.turns)}
    placed: list[tuple[SpanData, int | None]] = [(span, None) for span in run.loose]
    placed += [(span, turn.index) for turn in run.turns for span in turn.children]
    return [
        _call(span, turn) for span, turn in placed if span.role == "tool" and span.parent_id not in owners
    ]
