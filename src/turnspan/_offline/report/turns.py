"""A turn, prepared for the report's templates."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from turnspan._model import names
from turnspan._model.actions import RecordedAction, action_names, is_run_by_provider
from turnspan._model.entries import Attributes, SpanData
from turnspan._model.recorded import RecordedTurn, model_of, sampling_of
from turnspan._model.values import readable_json
from turnspan._offline.conversation import Said, text_of
from turnspan._offline.journal.family import Node
from turnspan._offline.journal.spending import number

NodeOf = Callable[[SpanData], Node]  # finds one of a run's spans in its family

_PERMISSION_LISTS = {
    "required": names.PERMISSIONS_REQUIRED,
    "granted": names.PERMISSIONS_GRANTED,
    "missing": names.PERMISSIONS_MISSING,
}


def seconds(span: SpanData) -> float | None:
    return max(span.end - span.start, 0) / 1e9 if span.end else None


def error_of(span: SpanData) -> str | None:
    """Return a span's failure as text. A guard's refusal gives None, since it is shown as that."""
    if span.error is None or names.GUARD_RULE in span.attributes:
        return None
    kind = str(span.attributes.get(names.ERROR_TYPE, ""))
    return ": ".join(filter(None, ("" if span.error.startswith(kind) else kind, span.error))) or "failed"


def _largest_request(turn: RecordedTurn) -> tuple[float | None, int]:
    """Return the input tokens of the loop's largest request, and its span's id or else 0."""
    if not turn.chats:
        return number(turn.span.attributes, names.TURN_INPUT_TOKENS), 0  # recorded by hand
    sizes = ((number(chat.attributes, names.INPUT_TOKENS), chat.span_id) for chat in turn.own_chats)
    return max((pair for pair in sizes if pair[0] is not None), default=(None, 0))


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
        """Return the turn's permissions, approval and refusal, less what its calls already show."""
        rest = self
        if not calls or any(call.permissions for call in calls):
            rest = rest._replace(permissions=())
        if any((call.decision, call.by) == (self.decision, self.by) for call in calls):
            rest = rest._replace(decision=None)
        if any((call.rule, call.reason) == (self.rule, self.reason) for call in calls):
            rest = rest._replace(rule=None)
        return rest


class ActionView(NamedTuple):
    """An action, or another tool call, as the report shows it."""

    name: str
    input: str | None
    observation: str | None
    notes: Sequence[str] = ()
    error: str | None = None
    authority: Authority = Authority()
    inner_calls: Sequence["ActionView"] = ()
    node: Node | None = None  # None if it never ran

    @classmethod
    def of(cls, call: RecordedAction, node_of: NodeOf, *, is_inner: bool = False) -> "ActionView":
        if (span := call.span) is None:
            return cls(call.name, call.input, None, ["asked for; no result was seen"])
        attributes, result = span.attributes, call.result
        version = attributes.get(names.TOOL_VERSION)
        notes = (
            version and f"version {version}",
            "run by the provider"
            if is_run_by_provider(span)
            else attributes.get(names.INFERRED) and "read from the conversation",
            is_inner and "called by another tool",
            call.only_began and "began; no result was recorded, and it may have had its effect",
        )
        error = error_of(span)
        if error and result and span.error and result.startswith(span.error):
            error = "The tool's result reports a failure."
        return cls(
            call.name,
            call.input,
            result,
            [str(note) for note in notes if note],
            error,
            Authority.of(attributes),
            [cls.of(inner, node_of, is_inner=True) for inner in call.inner_calls],
            node_of(span),
        )


class ModelCallView(NamedTuple):
    """A model call as the report shows it."""

    model: str
    parameters: str
    seconds: float | None
    input_tokens: float | None
    output_tokens: float | None
    cached_tokens: float | None
    cost: float | None
    error: str | None

    @classmethod
    def of(cls, span: SpanData) -> "ModelCallView":
        attributes = span.attributes
        parameters = (f"{name}={readable_json(value)}" for name, value in sampling_of(span).items())
        sent, received = number(attributes, names.INPUT_TOKENS), number(attributes, names.OUTPUT_TOKENS)
        tokens = sent, received, number(attributes, names.CACHE_READ_TOKENS)
        model, cost = model_of(span) or "unnamed model", number(attributes, names.CALL_COST)
        return cls(model, " ".join(parameters), seconds(span), *tokens, cost, error_of(span))


class TurnView:
    """Everything that the report's section on one turn shows."""

    def __init__(
        self, turn: RecordedTurn, node_of: NodeOf, verdicts: Sequence[Attributes], messages: Sequence[Said]
    ) -> None:
        span, attributes, content = turn.span, turn.span.attributes, turn.span.content
        self.span, self.index, self.verdicts = span, turn.index, verdicts
        self.node = node_of(span)
        self.outcome = attributes.get(names.TURN_OUTCOME, "unfinished")
        self.seconds = seconds(span)
        self.cost = self.node.total.cost.value
        self.thought, self.answer = content.get(names.THOUGHT), content.get(names.ANSWER)
        self.shown = content.get(names.OBSERVATION_SHOWN)
        self.context, self.largest_chat_id = _largest_request(turn)
        self.messages = messages
        self.is_uncertain = bool(attributes.get(names.UNCERTAIN))
        unread = turn.own_chats[-1:] if self.outcome in ("unparsed", "incomplete") else []
        replies = (message for chat in unread for message in chat.content.get(names.OUTPUT_MESSAGES, ()))
        self.reply = text_of(replies) or None
        self.actions = [ActionView.of(action, node_of) for action in turn.actions]
        self.other_calls = [
            ActionView.of(
                call, node_of, is_inner=call.span is not None and call.span.parent_id != span.span_id
            )
            for call in turn.other_calls
        ]
        self.title = ", ".join(action_names(attributes))
        tools = [each for outer in self.actions + self.other_calls for each in (outer, *outer.inner_calls)]
        # Show the turn's observation only if no tool has it: the tool raised, or it was recorded by hand.
        observation = content.get(names.OBSERVATION)
        self.observation = None if any(tool.observation == observation for tool in tools) else observation
        told = [tool.error for tool in tools] + [error_of(chat) for chat in turn.chats]
        self.error = None if error_of(span) in told else error_of(span)
        self.authority = Authority.of(attributes).beyond([tool.authority for tool in tools])
        self.flags = turn.flags
        self.state_before, self.state_after = content.get(names.STATE_BEFORE), content.get(names.STATE_AFTER)
        changes = turn.state_changes
        self.changes = [
            (
                change["path"],
                *(readable_json(change[side]) if side in change else None for side in ("before", "after")),
            )
            for change in changes or ()
        ]
        if changes is not None:
            self.state_before = self.state_after = None
