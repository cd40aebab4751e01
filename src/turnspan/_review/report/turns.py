"""A turn, as the report tells it."""

import json
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from turnspan._journal.state import state_changes
from turnspan._model import names
from turnspan._model.entries import Attributes, SpanData
from turnspan._model.recorded import Turn, flags_of
from turnspan._review.report.figures import number

_SAMPLING = "gen_ai.request."
_PERMISSION_LISTS = {
    "required": names.PERMISSIONS_REQUIRED,
    "granted": names.PERMISSIONS_GRANTED,
    "missing": names.PERMISSIONS_MISSING,
}


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def seconds(span: SpanData) -> float | None:
    return max(span.end - span.start, 0) / 1e9 if span.end else None


def error_of(span: SpanData) -> str | None:
    """A guard's refusal is told as that, and not again as an error."""
    if span.error is None or names.GUARD_RULE in span.attributes:
        return None
    kind = str(span.attributes.get(names.ERROR_TYPE, ""))
    return ": ".join(filter(None, ("" if span.error.startswith(kind) else kind, span.error))) or "failed"


def _text(messages: Iterable[Any]) -> str | None:
    parts = (part for message in messages for part in message["parts"])
    said = (part["content"] if part["type"] == "text" else as_json(part) for part in parts)
    return "\n".join(map(str, said)) or None


def _own_chats(turn: Turn) -> list[SpanData]:
    """A call made inside a tool has a conversation of its own."""
    return [chat for chat in turn.chats if chat.parent_id == turn.span.span_id]


def request_of(turn: Turn) -> str | None:
    """The last message with the user's role in what the turn first sent."""
    sent = (
        message for chat in _own_chats(turn)[:1] for message in chat.content.get(names.INPUT_MESSAGES, ())
    )
    return _text([message for message in sent if message["role"] == "user"][-1:])


def _context_size(turn: Turn) -> float | None:
    if not turn.chats:
        return number(turn.span.attributes, names.TURN_INPUT_TOKENS)  # recorded by hand
    sizes = (number(chat.attributes, names.INPUT_TOKENS) for chat in _own_chats(turn))
    return max((size for size in sizes if size is not None), default=None)


class Authority(NamedTuple):
    """Whether something was allowed: its permissions, its approval and a guard's refusal."""

    verdict: Any = None
    permissions: tuple[tuple[str, Any], ...] = ()
    decision: Any = None
    by: Any = None
    rule: Any = None
    reason: Any = None

    @classmethod
    def of(cls, attributes: Attributes) -> "Authority":
        lists = tuple(
            (label, attributes[key]) for label, key in _PERMISSION_LISTS.items() if key in attributes
        )
        told = (names.APPROVAL_DECISION, names.APPROVAL_BY, names.GUARD_RULE, names.GUARD_REASON)
        return cls(attributes.get(names.PERMISSIONS_VERDICT), lists, *map(attributes.get, told))

    def beyond(self, calls: Sequence["Authority"]) -> "Authority":
        """What a turn holds that its calls have not said already."""
        rest = self
        if not calls or any(call.permissions for call in calls):
            rest = rest._replace(permissions=())
        if any((call.decision, call.by) == (self.decision, self.by) for call in calls):
            rest = rest._replace(decision=None)
        if any((call.rule, call.reason) == (self.rule, self.reason) for call in calls):
            rest = rest._replace(rule=None)
        return rest


class Action(NamedTuple):
    name: Any
    input: str | None
    observation: str | None
    notes: Sequence[str] = ()
    error: str | None = None
    authority: Authority = Authority()

    @classmethod
    def of(cls, span: SpanData, *, is_inner: bool = False) -> "Action":
        attributes, result = span.attributes, span.content.get(names.TOOL_RESULT)
        version = attributes.get(names.TOOL_VERSION)
        notes = (
            version and f"version {version}",
            attributes.get(names.INFERRED) and "read from the conversation",
            is_inner and "called by another tool",
        )
        error = error_of(span)
        if error and result and span.error and result.startswith(span.error):
            error = "The tool's result reports a failure."
        return cls(
            attributes.get(names.TOOL_NAME),
            span.content.get(names.TOOL_ARGUMENTS),
            result,
            [str(note) for note in notes if note],
            error,
            Authority.of(attributes),
        )


class ModelCall(NamedTuple):
    model: str
    parameters: str
    seconds: float | None
    input_tokens: float | None
    output_tokens: float | None
    error: str | None

    @classmethod
    def of(cls, span: SpanData) -> "ModelCall":
        attributes = span.attributes
        asked, served = (attributes.get(key) for key in (names.REQUEST_MODEL, names.RESPONSE_MODEL))
        model = f"{asked} (served as {served})" if asked and served and asked != served else asked or served
        parameters = (
            f"{key.removeprefix(_SAMPLING)}={as_json(value)}"
            for key, value in attributes.items()
            if key.startswith(_SAMPLING) and key != names.REQUEST_MODEL
        )
        tokens = number(attributes, names.INPUT_TOKENS), number(attributes, names.OUTPUT_TOKENS)
        return cls(
            str(model or "unnamed model"), " ".join(parameters), seconds(span), *tokens, error_of(span)
        )


class TurnView:
    def __init__(self, turn: Turn, verdicts: Sequence[Attributes], *, follows_a_person: bool) -> None:
        span, attributes, content = turn.span, turn.span.attributes, turn.span.content
        self.span, self.index, self.verdicts = span, turn.index, verdicts
        self.children = sorted(turn.children, key=lambda child: child.start)
        self.outcome = attributes.get(names.TURN_OUTCOME, "unfinished")
        self.seconds = seconds(span)
        self.cost = number(attributes, names.TURN_COST)
        self.thought, self.answer = content.get(names.THOUGHT), content.get(names.ANSWER)
        self.shown = content.get(names.OBSERVATION_SHOWN)
        self.calls = [ModelCall.of(child) for child in self.children if child.role == "chat"]
        self.context = _context_size(turn)
        self.request = request_of(turn) if follows_a_person else None
        unread = _own_chats(turn)[-1:] if self.outcome == "unparsed" else []
        self.reply = _text(
            message for chat in unread for message in chat.content.get(names.OUTPUT_MESSAGES, ())
        )
        self._read_actions()
        told = [action.error for action in self.actions] + [call.error for call in self.calls]
        self.error = None if error_of(span) in told else error_of(span)
        self.authority = Authority.of(attributes).beyond([action.authority for action in self.actions])
        reasons = {event.attributes.get(names.FLAG_NAME): event.attributes for event in span.events}
        self.flags = {flag: reasons.get(flag, {}).get(names.FLAG_REASON) for flag in flags_of(attributes)}
        self.state_before, self.state_after = content.get(names.STATE_BEFORE), content.get(names.STATE_AFTER)
        both = self.state_before is not None and self.state_after is not None
        self.changes = [
            (
                change["path"],
                *(as_json(change[side]) if side in change else None for side in ("before", "after")),
            )
            for change in (state_changes(self.state_before, self.state_after) if both else ())
        ]
        if both:
            self.state_before = self.state_after = None

    def _read_actions(self) -> None:
        attributes, content = self.span.attributes, self.span.content
        tools = [child for child in self.children if child.role == "tool"]
        self.actions = [Action.of(tool, is_inner=tool.parent_id != self.span.span_id) for tool in tools]
        first = attributes.get(names.ACTION_NAME)
        asked: Any = attributes.get(names.ACTION_NAMES) or ([] if first is None else [first])
        self.title = ", ".join(map(str, asked))
        unmatched = [action.name for action in self.actions]
        for position, name in enumerate(asked):
            if name in unmatched:
                unmatched.remove(name)
            else:
                written = None if position else content.get(names.ACTION_INPUT)
                self.actions.append(Action(name, written, None, ["asked for; no result was seen"]))
        # The turn's own is the loop's report of a tool that raised, or was recorded by hand.
        observation = content.get(names.OBSERVATION)
        repeated = any(action.observation == observation for action in self.actions)
        self.observation = None if repeated else observation
