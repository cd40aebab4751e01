"""A recorded turn, read back into the facts that the rules are given."""

from collections.abc import Iterator
from typing import Any

from turnspan._base.errors import Blocked
from turnspan._model import evidence, names
from turnspan._model.actions import RecordedAction, is_run_by_provider
from turnspan._model.entries import SpanData
from turnspan._model.facts import EMPTY_OBSERVATIONS, ActionFacts, TurnFacts, restore
from turnspan._model.hashing import sha256
from turnspan._model.recorded import RecordedRun, RecordedTurn
from turnspan._model.values import from_json_container, readable_json
from turnspan._read.grammar import called_names
from turnspan._text.messages import KINDS
from turnspan._text.redact import MASK
from turnspan._text.sanitizer import fix_surrogates

_EMPTY_BY_HASH = {sha256(text + end): text for text in EMPTY_OBSERVATIONS for end in ("", " ", "\n", "\r\n")}


class UnseenInput:
    """Arguments that were not recorded in full. They never count as a repeat of others."""

    def __init__(self, span: SpanData, position: int, shown: Any) -> None:
        self.shown = shown
        self._place = f"{span.span_id}:{position}"

    def __repr__(self) -> str:
        return self._place


def kinds_of(run: RecordedRun) -> frozenset[str]:
    """Return the kinds of content that were recorded."""
    return KINDS if run.process is None else run.process.content


def input_of(action: ActionFacts) -> Any:
    """Return an action's input, as much of it as the record shows."""
    return action.input.shown if isinstance(action.input, UnseenInput) else action.input


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else fix_surrogates(readable_json(value))


def decoded(text: str) -> Any:
    """Return the value if `text` is a JSON object or array, and otherwise `text` itself."""
    return from_json_container(text, text)


def parts_in(chat: SpanData, attribute: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each part of the messages under `attribute`, with its message's role."""
    for message in chat.content.get(attribute, ()):
        for part in message["parts"]:
            yield message["role"], part


def calls_in(turn: RecordedTurn) -> list[RecordedAction]:
    """Return the turn's actions and other tool calls, each followed by the calls that it made."""
    return [call for outer in (*turn.actions, *turn.other_calls) for call in (outer, *outer.inner_calls)]


def tools_of(call: RecordedAction) -> set[str]:
    """Return the call's name. A block of code may also call tools, by the names that show in it."""
    is_code = call.name == "code" and not call.inner_calls
    return {call.name, *(called_names(call.input or "") if is_code else ())}


def error_of(call: RecordedAction, turn: RecordedTurn) -> str | None:
    """Return the type of a call's error. One that a policy stopped has no span to say so."""
    if call.span is None:
        return Blocked.__name__ if names.GUARD_RULE in turn.span.attributes else None
    error = call.span.attributes.get(names.ERROR_TYPE)
    return None if error is None else str(error)


def facts_of(turn: RecordedTurn, kinds: frozenset[str]) -> TurnFacts:
    """Rebuild what the rules saw of a turn, given the kinds of content that were recorded."""
    span = turn.span
    attributes: dict[str, Any] = span.attributes
    facts = TurnFacts(turn.index, attributes.get(names.TURN_OUTCOME))
    facts.thought, facts.answer = span.content.get(names.THOUGHT), span.content.get(names.ANSWER)
    facts.actions = [_action_facts(span, at, action, kinds) for at, action in enumerate(turn.actions)]
    by_provider = (call for call in turn.other_calls if is_run_by_provider(call.span))
    facts.provider_calls = [
        _action_facts(span, at, call, kinds) for at, call in enumerate(by_provider, len(facts.actions) + 1)
    ]
    restore(facts, evidence.SIGNALS.read(span) or {})
    facts.expects_thought &= "thought" in kinds
    return facts


def facts_of_pending(call: RecordedAction, turn: int | None, kinds: frozenset[str]) -> TurnFacts:
    """Make the facts of a turn that holds only this pending call."""
    assert call.span is not None
    action = _action_facts(call.span, 0, call, kinds)
    if call.only_began:
        action.seconds = None
    return TurnFacts(turn or 0, "action", actions=[action])


def _action_facts(
    turn: SpanData, position: int, recorded: RecordedAction, kinds: frozenset[str]
) -> ActionFacts:
    action = ActionFacts(recorded.name, observation=recorded.result)
    tool, arguments = recorded.span, recorded.input
    if tool is not None:
        attributes: dict[str, Any] = tool.attributes
        action.error = attributes.get(names.ERROR_TYPE)
        action.seconds = None if attributes.get(names.INFERRED) else (tool.end - tool.start) / 1e9
        action.missing = tuple(attributes.get(names.PERMISSIONS_MISSING, ()))
    if position == 0 and action.observation is None:
        # The turn's own attributes tell of its first action, even one that never ran.
        digest = turn.attributes.get(names.OBSERVATION_SHA256)
        action.observation = turn.content.get(names.OBSERVATION, _EMPTY_BY_HASH.get(str(digest)))
    action.input = None if arguments is None else decoded(arguments)
    is_unknown = position > 0 and tool is None and arguments is None
    if "action" not in kinds or is_unknown or MASK in (arguments or ""):
        action.input = UnseenInput(turn, position, action.input)
    return action
