"""Cutting content to the size that a backend keeps, for one attribute and for a whole trace."""

import json
from typing import Any

import pydantic_core

from turnspan._model import names
from turnspan._model.entries import Attributes, SpanData
from turnspan._model.values import CUT_MARK

TEXT_BYTES = 2048  # what stock Tempo keeps of a string
CONTENT_BYTES = 16 * 1024
_MARK_BYTES = len(CUT_MARK.encode())
_SHORTEST_STRING = 64

to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), check_circular=False).encode
# Its first call imports modules, and panics if it cannot, as may happen once a program drops privileges.
pydantic_core.to_json(None)


def byte_length(text: str) -> int:
    """The length in UTF-8."""
    return len(text) if text.isascii() else len(text.encode())


def cut(text: str, limit: int = TEXT_BYTES) -> str:
    """Cut to at most `limit` UTF-8 bytes, in whole characters, with a mark if anything was lost."""
    if len(text) * 4 <= limit or (len(text) <= limit and text.isascii()):
        return text
    head = text[: limit + 1].encode()
    if len(head) <= limit:
        return text
    return head[: max(limit - _MARK_BYTES, 0)].decode(errors="ignore") + CUT_MARK


def fit(name: str, content: Any, ceiling: int = CONTENT_BYTES) -> str:
    """The exported value of a content attribute. What was JSON in `gen_ai.*` stays JSON."""
    if name.startswith("react."):
        return cut(content, min(TEXT_BYTES, ceiling))
    if not isinstance(content, str):
        encoded = pydantic_core.to_json(content)  # several times as quick as the standard library
        return encoded.decode() if len(encoded) <= ceiling else _shrink(content, ceiling, keep_last=True)
    if content.startswith(("{", "[")) and len(content) * 4 > ceiling and byte_length(content) > ceiling:
        try:
            return _shrink(json.loads(content), ceiling, keep_last=False)
        except (ValueError, RecursionError):
            pass  # it only looked like JSON
    return cut(content, ceiling)


def _shrink(value: Any, limit: int, *, keep_last: bool) -> str:
    """Write a value as JSON within `limit` bytes: shorten the longest strings, and only then drop items."""
    string_bytes, items = limit - limit // 8, max(limit // 32, 1)
    while True:
        text = to_json(_trimmed(value, string_bytes, items, keep_last))
        # A JSON escape in a tool's result can spell half a surrogate pair.
        encoded = text.encode(errors="replace")
        if len(encoded) <= limit:
            return encoded.decode()
        if string_bytes > _SHORTEST_STRING:
            string_bytes = max(string_bytes // 2, _SHORTEST_STRING)
        elif items > 1:
            items //= 2
        else:
            return "[]" if keep_last else to_json(CUT_MARK)


def _trimmed(value: Any, string_bytes: int, items: int, keep_last: bool) -> Any:
    if isinstance(value, str):
        return cut(value[: string_bytes + 1].encode(errors="replace").decode(), string_bytes)
    if isinstance(value, dict):
        # Messages and their parts have few keys, all of which the schemas may require.
        room = max(items, 8)
        pairs = zip(range(room), value.items(), strict=False)
        kept = {key: _trimmed(item, string_bytes, items, keep_last) for _, (key, item) in pairs}
        return kept if len(value) <= room else {**kept, CUT_MARK: len(value) - room}
    if isinstance(value, list):
        chosen = value[-items:] if keep_last else value[:items]
        rest = [_trimmed(item, string_bytes, items, keep_last) for item in chosen]
        if len(value) <= items:
            return rest
        mark = _mark_like(value[0], f"{CUT_MARK} {len(value) - items} more")
        return [mark, *rest] if keep_last else [*rest, mark]
    return value


def _mark_like(sibling: Any, note: str) -> Any:
    """A note in the shape of the items around it, so that the GenAI schemas still hold."""
    if isinstance(sibling, dict) and "parts" in sibling:
        mark = {"role": "system", "parts": [{"type": "text", "content": note}]}
        return {**mark, "finish_reason": "length"} if "finish_reason" in sibling else mark
    if isinstance(sibling, dict) and "type" in sibling:
        return {"type": "cut", "name": note}
    return note


# With the numbers, names and hashes of 1,000 turns, this stays under Tempo's 5 MB for a trace.
DEFAULT_BYTES = 1_200_000
_EVENT_TEXTS = (names.EXCEPTION_MESSAGE, names.EXCEPTION_STACKTRACE, names.FLAG_REASON)


class Budget:
    """The bytes of content that one trace may still carry.

    `gen_ai.*` content stops at two thirds, which leaves the rest to the searchable turn text.
    """

    __slots__ = ("_ceiling", "_limit", "_used")

    def __init__(self, limit: int = DEFAULT_BYTES, ceiling: int = CONTENT_BYTES) -> None:
        self._limit = limit
        self._ceiling = ceiling
        self._used = 0

    def spend(self, span: SpanData) -> Attributes:
        """Cut one span's content into attributes, and count it.

        Past the limit, a run still keeps its `react.answer`, and the outermost run its messages too.
        """
        exported: Attributes = {}
        is_outermost = names.RUN_PARENT_ID not in span.attributes
        for name, whole in span.content.items():
            limit = self._limit if name.startswith("react.") else self._limit * 2 // 3
            if self._used < limit or (span.role == "run" and (is_outermost or name == names.ANSWER)):
                exported[name] = text = self._fit(span, name, whole)
                self._used += byte_length(text)
            else:
                exported[names.CONTENT_DROPPED] = True
        return exported

    def _fit(self, span: SpanData, name: str, whole: Any) -> str:
        if name != names.TOOL_DEFINITIONS or span.fitted_tools is None:
            return fit(name, whole, self._ceiling)
        if self._ceiling not in span.fitted_tools:
            span.fitted_tools[self._ceiling] = fit(name, whole, self._ceiling)
        return span.fitted_tools[self._ceiling]

    def spend_on_text(self, text: str) -> str:
        """Count the text and give it back, or give "" if the budget is spent."""
        if self._used >= self._limit:
            return ""
        self._used += byte_length(text)
        return text

    def spend_on_event(self, attributes: Attributes) -> Attributes:
        """Count an event's free text, and leave it out if the budget is spent."""
        return {
            name: value
            for name, value in attributes.items()
            if name not in _EVENT_TEXTS or self.spend_on_text(str(value))
        }
