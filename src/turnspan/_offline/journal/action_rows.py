"""A turn's row for each of its actions: its own time and error, and its share of what the turn spent."""

from collections.abc import Iterator
from typing import Any

from turnspan._deliver.journal.codec import decode_span
from turnspan._deliver.journal.layout import Record
from turnspan._model import names
from turnspan._model.actions import RecordedAction
from turnspan._model.entries import SpanData
from turnspan._model.recorded import RecordedTurn, cached_tokens_of


def action_rows(spans: list[Record]) -> Iterator[tuple[Any, ...]]:
    """Yield each action's name, seconds, failure, tokens and cost. A turn with none gives its outcome."""
    span, *children = (decode_span(each | {"content": {}, "evidence": {}}, lambda _: None) for each in spans)
    turn, attributes = RecordedTurn(span, children), span.attributes
    actions = turn.actions or [RecordedAction(f"({attributes.get(names.TURN_OUTCOME, 'unknown')})", span)]
    totals = {
        names.INPUT_TOKENS: attributes.get(names.TURN_INPUT_TOKENS),
        names.OUTPUT_TOKENS: attributes.get(names.TURN_OUTPUT_TOKENS),
        names.CALL_COST: attributes.get(names.TURN_COST),
        names.CACHE_READ_TOKENS: cached_tokens_of(children),
    }
    chats = [_chats_of(action, turn) for action in actions]
    columns = [_shares(total, name, chats) for name, total in totals.items()]
    # An error of the turn's that came from no tool falls on its only action, or on those that never ran.
    is_stopped = span.error is not None and (
        names.GUARD_RULE in attributes or all(a.span is None or a.span.error is None for a in actions)
    )
    for action, *spent in zip(actions, *columns, strict=True):
        if (tool := action.span) is None:
            yield action.name, None, is_stopped, *spent
        else:
            # Of unwrapped tools, only the time that they took together is known.
            is_timed = tool.end and not (tool.attributes.get(names.INFERRED) and len(actions) > 1)
            seconds = (tool.end - tool.start) / 1e9 if is_timed else None
            yield action.name, seconds, tool.error is not None or (is_stopped and len(actions) == 1), *spent


def _chats_of(action: RecordedAction, turn: RecordedTurn) -> list[SpanData]:
    callers = {call.span.span_id for call in (action, *action.inner_calls) if call.span}
    return [chat for chat in turn.chats if chat.parent_id in callers]


def _shares(total: object, name: str, chats: list[list[SpanData]]) -> list[float | None]:
    """Give each action what its own model calls spent, and an equal part of the rest."""
    if not isinstance(total, int | float):
        return [None] * len(chats)
    values = ([chat.attributes.get(name) for chat in its] for its in chats)
    own = [sum(value for value in its if isinstance(value, int | float)) for its in values]
    rest, count = total - sum(own), len(own)
    if name == names.CALL_COST:
        return [spent + rest / count for spent in own]
    return [spent + rest // count + (at < rest % count) for at, spent in enumerate(own)]
