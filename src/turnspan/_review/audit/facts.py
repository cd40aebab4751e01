"""A recorded turn, read back into the facts that the rules are given."""

import json
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any

from turnspan._checks.flags import EMPTY
from turnspan._model import names
from turnspan._model.entries import SpanData
from turnspan._model.facts import ActionFacts, TurnFacts, restore
from turnspan._model.hashing import sha256
from turnspan._model.recorded import Run, Turn
from turnspan._text.messages import KINDS
from turnspan._text.redact import MASK
from turnspan._text.sanitizer import fix_surrogates, readable_json

_EMPTY_BY_HASH = {sha256(text + end): text for text in EMPTY for end in ("", " ", "\n", "\r\n")}


class Unseen:
    """Arguments that the record does not show in full, and which so equal no others."""

    def __init__(self, span: SpanData, position: int, shown: Any) -> None:
        self.shown = shown
        self._place = f"{span.span_id}:{position}"

    def __repr__(self) -> str:
        return self._place


def kinds_of(run: Run) -> frozenset[str]:
    """The kinds of content that were recorded."""
    return KINDS if run.process is None else run.process.content


def input_of(action: ActionFacts) -> Any:
    return action.input.shown if isinstance(action.input, Unseen) else action.input


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else fix_surrogates(readable_json(value))


def decoded(text: str) -> Any:
    """The value, if `text` is a JSON object or array."""
    try:
        return json.loads(text) if text.lstrip().startswith(("{", "[")) else text
    except (ValueError, RecursionError):
        return text


def own_chats(turn: Turn) -> list[SpanData]:
    """The loop's model calls, without those that a tool made."""
    return [chat for chat in turn.chats if chat.parent_id == turn.span.span_id]


def parts_in(chat: SpanData, attribute: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each part of the messages under `attribute`, with its message's role."""
    for message in chat.content.get(attribute, ()):
        for part in message["parts"]:
            yield message["role"], part


def facts_of(turn: Turn, kinds: frozenset[str]) -> TurnFacts:
    span = turn.span
    attributes: dict[str, Any] = span.attributes
    facts = TurnFacts(turn.index, attributes.get(names.TURN_OUTCOME))
    facts.thought, facts.answer = span.content.get(names.THOUGHT), span.content.get(names.ANSWER)
    calls: dict[Any, deque[SpanData]] = defaultdict(deque)
    for tool in sorted(turn.tools, key=lambda tool: tool.start):
        if tool.parent_id == span.span_id:
            calls[tool.attributes.get(names.TOOL_NAME)].append(tool)
    first = [attributes[names.ACTION_NAME]] if names.ACTION_NAME in attributes else []
    listed: list[str] = attributes.get(names.ACTION_NAMES, first)
    ran = [(name, calls[name].popleft() if calls[name] else None) for name in listed]
    if len(listed) > 1:  # the list of names is cut short when there are very many
        ran += [(name, tool) for name, rest in calls.items() for tool in rest]
    facts.actions = [_action(span, at, name, tool, kinds) for at, (name, tool) in enumerate(ran)]
    restore(facts, span.evidence.get("signals", {}))
    facts.expects_thought &= "thought" in kinds
    return facts


def _action(
    turn: SpanData, position: int, name: str, tool: SpanData | None, kinds: frozenset[str]
) -> ActionFacts:
    action = ActionFacts(name)
    # The turn's own attributes tell of its first action, even one that never ran.
    arguments = turn.content.get(names.ACTION_INPUT) if position == 0 else None
    if tool is not None:
        attributes: dict[str, Any] = tool.attributes
        arguments = tool.content.get(names.TOOL_ARGUMENTS, arguments)
        action.observation = tool.content.get(names.TOOL_RESULT)
        action.error = attributes.get(names.ERROR_TYPE)
        action.seconds = (tool.end - tool.start) / 1e9
        action.missing = tuple(attributes.get(names.PERMISSIONS_MISSING, ()))
    if position == 0 and action.observation is None:
        digest = turn.attributes.get(names.OBSERVATION_SHA256)
        action.observation = turn.content.get(names.OBSERVATION, _EMPTY_BY_HASH.get(str(digest)))
    action.input = None if arguments is None else decoded(arguments)
    if "action" not in kinds or (position and tool is None) or MASK in (arguments or ""):
        action.input = Unseen(turn, position, action.input)
    return action
