"""The turn tree on stderr. Each turn is printed as it ends, so a run that hangs shows how far it got."""

import contextlib
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from turnspan._base.locks import RLock
from turnspan._model import names
from turnspan._model.actions import tool_use_of
from turnspan._model.entries import Entry, SpanData
from turnspan._model.values import readable_json
from turnspan._text.terminal import dollars, duration, one_line

_LABEL_COLUMNS = 13
_NARROWEST = 60

Fields = list[tuple[str, str | None]]  # labels and their texts; None is not printed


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


def _turn_fields(turn: SpanData, children: list[SpanData]) -> Fields:
    content = turn.content
    fields: Fields = [("thought", content.get(names.THOUGHT))]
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


def _reply_fields(turn: SpanData, children: Sequence[SpanData]) -> Fields:
    """What the model said in a turn that is still open, and so has no thought or action of its own yet."""
    own = (span for span in children if span.role == "chat" and span.parent_id == turn.span_id)
    replies = [message for chat in own for message in chat.content.get(names.OUTPUT_MESSAGES, ())[:1]]
    return [
        ("action", f"{part.get('name')} {readable_json(part.get('arguments', {}))}")
        if part["type"] == "tool_call"
        else ("reply", str(part["content"]) if part["type"] == "text" else None)
        for reply in replies
        for part in reply["parts"]
    ]


def _block(facts: list[str], fields: Fields, columns: int) -> list[str]:
    room = columns - _LABEL_COLUMNS - 4
    return [f"├─ {' · '.join(facts)}"] + [
        f"│  {label:<{_LABEL_COLUMNS}}{one_line(text, room) or '(empty)'}"
        for label, text in fields
        if text is not None
    ]


@dataclass(slots=True)
class _Branch:
    """A run's place in the tree."""

    heading: str
    indent: str
    is_named: bool = False  # its heading has been printed
    begun_turn: int | None = None  # the span id of a turn whose start was printed above a nested run


class TerminalTree:
    """The sink that prints each turn, and each run's end, on stderr. Nested runs are indented."""

    def __init__(self) -> None:
        self._lock = RLock()
        self._branches: dict[str, _Branch] = {}  # by run id, until the run ends
        self._showing: _Branch | None = None

    def write(self, entry: Entry) -> None:
        if entry.kind == "action":
            return
        span = entry.spans[0]
        with self._lock:
            parent = self._branches.get(str(span.attributes.get(names.RUN_PARENT_ID)))
            heading = f"{one_line(str(span.attributes[names.AGENT_NAME]), 60)} · run {entry.run_id[:8]}"
            indent = "" if parent is None else parent.indent + "│  "
            branch = self._branches.setdefault(entry.run_id, _Branch(heading, indent))
            columns = max(shutil.get_terminal_size((120, 0)).columns - len(branch.indent), _NARROWEST)
            if entry.kind == "turn":
                self._print(branch, self._turn(span, entry.spans[1:], branch, columns))
            elif entry.kind == "end":
                self._print(self._branches.pop(entry.run_id), self._end(span, columns))
            elif parent is not None:
                self._introduce(parent, entry.caller, columns)

    def _introduce(self, parent: _Branch, caller: Sequence[SpanData], columns: int) -> None:
        """Print what led to a nested run, since the turn that began it ends only after it."""
        if caller and parent.begun_turn != (turn := caller[0]).span_id:
            parent.begun_turn = turn.span_id
            facts = [f"turn {turn.attributes[names.TURN_INDEX]} begins"]
            self._print(parent, _block(facts, _reply_fields(turn, caller[1:]), columns))
        elif not parent.is_named:
            self._print(parent, [])

    def _print(self, branch: _Branch, lines: list[str]) -> None:
        # Concurrent and nested runs interleave, so each stretch says whose it is.
        lines = lines if self._showing is branch else [branch.heading, *lines]
        self._showing, branch.is_named = branch, True
        with contextlib.suppress(OSError, ValueError, AttributeError):  # stderr is closed or gone
            sys.stderr.write("".join(f"{branch.indent}{line}\n" for line in lines))

    def _turn(self, turn: SpanData, children: list[SpanData], branch: _Branch, columns: int) -> list[str]:
        attributes = turn.attributes
        facts = [f"turn {attributes[names.TURN_INDEX]}" + " ends" * (branch.begun_turn == turn.span_id)]
        if (outcome := attributes.get(names.TURN_OUTCOME)) not in (None, "action", "final"):
            facts.append(str(outcome))
        if names.TURN_MODEL in attributes:
            facts.append(one_line(str(attributes[names.TURN_MODEL]), 40))
        facts += _facts(turn, names.TURN_INPUT_TOKENS, names.TURN_OUTPUT_TOKENS, names.TURN_COST)
        return _block(facts, _turn_fields(turn, children), columns)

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
