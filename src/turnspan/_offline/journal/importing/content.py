"""Taking a span's content out of its attributes, and finding what was cut on the way."""

from collections.abc import Iterable
from typing import Any

import pydantic_core

from turnspan._model import names
from turnspan._model.entries import SpanData
from turnspan._model.hashing import sha256
from turnspan._model.recorded import cut_count_of
from turnspan._model.records import text_message, text_part
from turnspan._model.values import CUT_MARK, from_json
from turnspan._text.fit import TEXT_BYTES, byte_length, to_json
from turnspan._text.messages import KINDS

_KIND_OF = {
    names.THOUGHT: "thought",
    names.ACTION_INPUT: "action",
    names.TOOL_ARGUMENTS: "action",
    names.OBSERVATION: "observation",
    names.OBSERVATION_SHOWN: "observation",
    names.TOOL_RESULT: "observation",
    names.ANSWER: "answer",
    names.STATE_BEFORE: "state",
    names.STATE_AFTER: "state",
    names.INPUT_MESSAGES: "messages",
    names.OUTPUT_MESSAGES: "messages",
    names.SYSTEM_INSTRUCTIONS: "messages",
    names.TOOL_DEFINITIONS: "messages",
}
_BROKEN_CHARACTER = "\ufffd"  # what is left of one that a backend cut in two


def separate_content(span: SpanData) -> None:
    """Move the content attributes to `content`. Each text that was cut gets a mark, and is counted."""
    cut_count = int(span.attributes.get(names.CONTENT_DROPPED) is True)
    for name in [name for name in span.attributes if name in _KIND_OF]:
        text = str(span.attributes.pop(name))
        if _KIND_OF[name] == "messages" and span.role in ("chat", "run"):
            span.content[name], is_cut = _items_in(name, text)
        else:
            is_cut = _is_cut(span, name, text)
            is_unmarked = is_cut and CUT_MARK not in text
            span.content[name] = text.rstrip(_BROKEN_CHARACTER) + CUT_MARK if is_unmarked else text
        cut_count += is_cut
    _set_cut_count(span, cut_count)


def restore_observation(turn: SpanData, children: Iterable[SpanData]) -> None:
    """Restore a cut observation from its tool's span, which has a higher size limit."""
    digest, shown = turn.attributes.get(names.OBSERVATION_SHA256), turn.content.get(names.OBSERVATION)
    if shown is None or not _is_cut(turn, names.OBSERVATION, shown):
        return
    for child in children:
        if (result := child.content.get(names.TOOL_RESULT)) is not None and sha256(result) == digest:
            turn.content[names.OBSERVATION] = result
            _set_cut_count(turn, cut_count_of(turn.attributes) - 1)
            return


def _set_cut_count(span: SpanData, count: int) -> None:
    span.attributes.pop(names.IMPORT_CUT_TEXTS, None)
    if count > 0:
        span.attributes[names.IMPORT_CUT_TEXTS] = count


def kinds_in(spans: list[SpanData]) -> frozenset[str]:
    """Return the kinds of content that an audit may rely on. A trace does not say which were recorded."""
    chats = [span for span in spans if span.role == "chat"]
    turns = [span for span in spans if span.role == "turn"]
    seen = frozenset(_KIND_OF[name] for span in spans for name in span.content)
    due = {
        "messages": bool(chats),
        "action": any(names.ACTION_NAME in turn.attributes for turn in turns),
        "observation": any(turn.attributes.get(names.OBSERVATION_BYTES) for turn in turns),
        # A loop that ends by a closing tool may have no answer.
        "answer": any(
            turn.attributes.get(names.TURN_OUTCOME) == "final" and names.ACTION_NAME not in turn.attributes
            for turn in turns
        ),
    }
    kinds = seen if any(is_due and kind not in seen for kind, is_due in due.items()) else KINDS
    # What the model was shown is then not known, and a value that it had read would look invented.
    lacks_sources = any(
        cut_count_of(span.attributes)
        for span in spans
        if span.role == "chat" or names.TOOL_RESULT in span.content
    )
    return kinds - {"messages"} if lacks_sources else kinds


def _is_cut(span: SpanData, name: str, text: str) -> bool:
    if name == names.OBSERVATION and (digest := span.attributes.get(names.OBSERVATION_SHA256)):
        size = span.attributes.get(names.OBSERVATION_BYTES)
        if sha256(text) == digest:
            return False
        if isinstance(size, int) and byte_length(text) < size:
            return True
    if CUT_MARK in text:
        return True
    # Tempo cuts at this length and leaves no mark. turnspan keeps its own `react.*` texts within it.
    whole_characters = text.rstrip(_BROKEN_CHARACTER)
    shortfall = TEXT_BYTES - byte_length(whole_characters)
    is_at_limit = shortfall == 0 if whole_characters == text else 0 < shortfall < 4
    return is_at_limit and name.startswith("gen_ai.") and not _is_json(text)


def _is_json(text: str) -> bool:
    return from_json(text, otherwise=text) is not text


def _items_in(name: str, text: str) -> tuple[list[Any], bool]:
    """Read messages, instructions or tool definitions as far as they go, and say if any were lost."""
    try:
        parsed = pydantic_core.from_json(text.rstrip(_BROKEN_CHARACTER), allow_partial="trailing-strings")
    except ValueError:
        parsed = None
    items = [item for item in parsed if isinstance(item, dict)] if isinstance(parsed, list) else []
    if name == names.TOOL_DEFINITIONS:
        items, mark = [item for item in items if _is_part(item)], {"type": "cut", "name": CUT_MARK}
    elif name == names.SYSTEM_INSTRUCTIONS:
        items, mark = [item for item in items if _is_part(item)], text_part(CUT_MARK)
    else:
        items = [
            item | {"parts": [part for part in item["parts"] if _is_part(part)]}
            for item in items
            if isinstance(item.get("role"), str) and isinstance(item.get("parts"), list)
        ]
        mark = text_message("system", CUT_MARK)
    if items == parsed and _is_json(text):
        return items, CUT_MARK in to_json(items)
    if items and "parts" in items[-1] and "parts" in mark:
        items[-1]["parts"].append(text_part(CUT_MARK))
        return items, True
    return [*items, mark], True


def _is_part(part: Any) -> bool:
    """True if a part has the members that readers count on."""
    if not isinstance(part, dict) or not isinstance(part.get("type"), str):
        return False
    if part["type"] in ("text", "reasoning"):
        return isinstance(part.get("content"), str)
    if part["type"] in ("tool_call", "function"):
        return isinstance(part.get("name"), str)
    return part["type"] != "tool_call_response" or "response" in part
