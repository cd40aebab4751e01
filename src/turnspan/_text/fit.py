"""Cutting content to the size that a backend keeps."""

import json
from typing import Any

import pydantic_core

from turnspan._model.values import CUT_MARK

TEXT_BYTES = 2048  # what stock Tempo keeps of a string
CONTENT_BYTES = 16 * 1024
_MARK_BYTES = len(CUT_MARK.encode())
_SHORTEST_STRING = 64

to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), check_circular=False).encode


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
