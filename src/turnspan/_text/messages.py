"""Messages as they are exported: sanitized, and without the kinds of content that are switched off."""

from collections.abc import Callable, Collection

from turnspan._model.records import Message, Part, parts_of, text_of
from turnspan._model.values import WITHHELD
from turnspan._read.grammar import has_labels, read_observations, read_reply
from turnspan._text.sanitizer import Sanitizer

KINDS = frozenset({"thought", "action", "observation", "answer", "messages", "state"})
# What a message may carry besides the prompt and the user's own words.
TURN_KINDS = frozenset({"thought", "action", "observation", "answer"})

_PART_KINDS = {
    "reasoning": ("thought", "content"),
    "tool_call": ("action", "arguments"),
    "server_tool_call": ("action", "server_tool_call"),
    "tool_call_response": ("observation", "response"),
    "server_tool_call_response": ("observation", "server_tool_call_response"),
}
_OUR_KEYS = frozenset({"type", "modality", "size"})


def sanitized(messages: list[Message], sanitizer: Sanitizer) -> list[Message]:
    """Copy messages with all their text passed through the sanitizer."""
    exported = []
    for message in messages:
        copy = {"role": sanitizer.name(message["role"]), "parts": _parts(message["parts"], sanitizer)}
        for key in ("name", "finish_reason"):
            if key in message:
                copy[key] = sanitizer.name(message[key])
        exported.append(copy)
    return exported


def _parts(parts: list[Part], sanitizer: Sanitizer) -> list[Part]:
    texts = [part["content"] for part in parts if part["type"] == "text"]
    clean_texts = iter(sanitizer.lines(texts)) if len(texts) > 1 else map(sanitizer.text, texts)
    copies: list[Part] = []
    for part in parts:
        if part["type"] == "text":
            copies.append({"type": "text", "content": next(clean_texts)})
            continue
        copies.append(copy := {})
        for key, value in part.items():
            if key in _OUR_KEYS:
                copy[key] = value
            elif not key.startswith("_"):  # keys that start with "_" are internal
                copy[key] = sanitizer.text(value) if type(value) is str else sanitizer.value(value)
    return copies


def without_kinds(
    messages: list[Message],
    allowed: Collection[str],
    *,
    mixed: bool = False,
    after_action: bool = False,
    acted: Callable[[str], bool] | None = None,
) -> list[Message]:
    """Withhold each part that carries, or may carry, a kind that is not allowed.

    `mixed` says that the loop rebuilt or grew its prompt, which may then hold anything.
    `after_action` says that the first messages answer an action.
    """
    kept = []
    for message in messages:
        text = text_of(message)
        if message["role"] == "assistant" and not mixed:
            native = bool(parts_of(message, "tool_call"))
            carried = {"thought"} if native and not has_labels(text) else _carried_by_reply(text, acted)
            after_action = after_action or native or "action" in carried
        elif mixed or (has_labels(text) and not _is_bare_observation(text)):
            carried = set(TURN_KINDS)
        else:
            carried = {"observation"} if after_action or _is_bare_observation(text) else set()
        shown = carried.issubset(allowed)
        kept.append({**message, "parts": [_allowed(part, allowed, shown) for part in message["parts"]]})
    return kept


def _is_bare_observation(text: str) -> bool:
    observations, labelled = read_observations(text)
    whole = labelled and len(text) - sum(map(len, observations)) < 32 * len(observations)
    return whole and not any(map(has_labels, observations))


def _carried_by_reply(text: str, acted: Callable[[str], bool] | None) -> set[str]:
    """The kinds of content that an assistant's text may hold."""
    reading = read_reply(text)
    # Plain prose may still be a thought, or an action in a grammar that only the loop knows.
    if reading.outcome == "final" and reading.answer == text.strip() and not (acted and acted(text)):
        return {"answer"}
    if reading.outcome == "action" and not (reading.tentative or reading.invented_observation):
        return {"thought", "action"} if reading.thought else {"action"}
    return set(TURN_KINDS)


def _allowed(part: Part, allowed: Collection[str], text_is_shown: bool) -> Part:
    if part["type"] == "text":
        return part if text_is_shown else {**part, "content": WITHHELD}
    kind, key = _PART_KINDS.get(part["type"], (None, ""))
    if kind is None or kind in allowed:
        return part
    return {**part, key: {"type": WITHHELD} if key.startswith("server") else WITHHELD}
