"""The turn tree on stderr. Each turn is printed as it ends, so a run that hangs shows how far it got."""

import contextlib
import shutil
import sys

from turnspan._base.locks import RLock
from turnspan._model import names
from turnspan._model.actions import tool_use_of
from turnspan._model.entries import Entry, SpanData
from turnspan._text.terminal import dollars, duration, one_line

_LABEL_COLUMNS = 13
_NARROWEST = 60


def _facts(span: SpanData, input_name: str, output_name: str, cost_name: str) -> list[str]:
    attributes = span.attributes
    facts = [duration((span.end - span.start) / 1e9)]
    if input_name in attributes or output_name in attributes:
        facts.append(f"{attributes.get(input_name, '?')} in, {attributes.get(output_name, '?')} out")
    if isinstance(cost := attributes.get(cost_name), float):
        facts.append(dollars(cost))
    return facts


def _failure(span: SpanData) -> str:
    return ": ".join(filter(None, [str(span.attributes.get(names.ERROR_TYPE, "")), span.error]))


def _turn_fields(turn: SpanData, children: list[SpanData]) -> list[tuple[str, str | None]]:
    content = turn.content
    fields: list[tuple[str, str | None]] = [("thought", content.get(names.THOUGHT))]
    actions = tool_use_of(turn, children).actions
    if actions:
        fields.append(("action", f"{actions[0].name} {content.get(names.ACTION_INPUT, '')}"))
    fields += [
        ("observation", content.get(names.OBSERVATION)),
        ("shown", content.get(names.OBSERVATION_SHOWN)),
    ]
    for action in actions[1:]:
        fields += [("action", f"{action.name} {action.input or ''}"), ("observation", action.result)]
    fields.append(("answer", content.get(names.ANSWER)))
    raised = [span for span in children if span.error is not None and span.events and turn.error is None]
    fields += [("error", _failure(span)) for span in [turn, *raised] if span.error is not None]
    for event in turn.events:
        if event.name == names.FLAG_EVENT:
            fields.append(
                ("flag", f"{event.attributes[names.FLAG_NAME]}: {event.attributes[names.FLAG_REASON]}")
            )
    return fields


class TerminalTree:
    """The sink that prints each turn, and each run's end, on stderr."""

    def __init__(self) -> None:
        self._lock = RLock()
        self._showing: str | None = None

    def write(self, entry: Entry) -> None:
        if entry.kind in ("start", "action"):
            return
        columns = max(shutil.get_terminal_size((120, 0)).columns, _NARROWEST)
        span = entry.spans[0]
        lines = (
            self._turn(span, entry.spans[1:], columns) if entry.kind == "turn" else self._end(span, columns)
        )
        with self._lock:
            # Concurrent and nested runs interleave, so each stretch says whose it is.
            if self._showing != entry.run_id:
                lines.insert(
                    0, f"{one_line(str(span.attributes[names.AGENT_NAME]), 60)} · run {entry.run_id[:8]}"
                )
            self._showing = entry.run_id if entry.kind == "turn" else None
            with contextlib.suppress(OSError, ValueError, AttributeError):  # stderr is closed or gone
                sys.stderr.write("\n".join(lines) + "\n")

    def _turn(self, turn: SpanData, children: list[SpanData], columns: int) -> list[str]:
        attributes = turn.attributes
        facts = [f"turn {attributes[names.TURN_INDEX]}"]
        if (outcome := attributes.get(names.TURN_OUTCOME)) not in (None, "action", "final"):
            facts.append(str(outcome))
        if names.REQUEST_MODEL in attributes:
            facts.append(one_line(str(attributes[names.REQUEST_MODEL]), 40))
        facts += _facts(turn, names.TURN_INPUT_TOKENS, names.TURN_OUTPUT_TOKENS, names.TURN_COST)
        room = columns - _LABEL_COLUMNS - 4
        return [f"├─ {' · '.join(facts)}"] + [
            f"│  {label:<{_LABEL_COLUMNS}}{one_line(text, room) or '(empty)'}"
            for label, text in _turn_fields(turn, children)
            if text is not None
        ]

    def _end(self, run: SpanData, columns: int) -> list[str]:
        attributes = run.attributes
        outcome, reason = attributes.get(names.RUN_OUTCOME), attributes.get(names.RUN_END_REASON, "returned")
        turns = attributes.get(names.RUN_TURNS)
        facts = [
            str(outcome) if reason == "returned" else f"{outcome} ({str(reason).replace('_', ' ')})",
            f"{turns} turn{'' if turns == 1 else 's'}",
            *_facts(run, names.RUN_INPUT_TOKENS, names.RUN_OUTPUT_TOKENS, names.RUN_COST),
        ]
        if run.error is not None:
            facts.append(_failure(run))
        return [f"└─ {one_line(' · '.join(facts), columns - 4)}"]

    def flush(self, timeout: float) -> bool:
        return True

    def close(self, timeout: float) -> None:
        """Nothing is buffered."""
