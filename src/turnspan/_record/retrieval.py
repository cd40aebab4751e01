"""Keeping a small embedding or reranking in the journal, so that a replay retrieves the same documents."""

import json
from typing import Any

from turnspan._model import evidence, vectors
from turnspan._model.entries import SpanData
from turnspan._model.hashing import sha256
from turnspan._model.records import Reply, frozen
from turnspan._text.sanitizer import Sanitizer

# In characters and numbers. There is room for a few questions, and none for indexing documents.
_LARGEST_QUERY, _LARGEST_REPLY = 16_000, 40_000


def write_query(data: SpanData, body: dict[str, Any], sanitizer: Sanitizer) -> None:
    """Keep the request, unless redaction changes it: a vector can give away the text that it was made of."""
    if _size(body) <= _LARGEST_QUERY:
        query = _without_tokens(frozen(body))
        if sanitizer.value(query) == query:
            evidence.QUERY.write(data, json.dumps(query, ensure_ascii=False, sort_keys=True))


def write_vectors(data: SpanData, reply: Reply, sanitizer: Sanitizer) -> None:
    """Keep the reply to a request that was kept. Only an error can hold text that the request did not."""
    if evidence.QUERY.read(data) is not None and reply.wire and _size(reply.wire) <= _LARGEST_REPLY:
        evidence.REPLY.write(data, sanitizer.reply(reply.wire) if reply.error else vectors.packed(reply.wire))


def _size(value: Any) -> int:
    if type(value) is dict:
        return sum(map(_size, value.values()))
    if type(value) in (list, tuple):
        return len(value) if value and type(value[0]) in (int, float) else sum(map(_size, value))
    return len(value) if type(value) is str else 1


def _without_tokens(value: Any) -> Any:
    """Put a short hash for each list of token ids, which is text that redaction cannot read."""
    if type(value) is dict:
        return {key: _without_tokens(item) for key, item in value.items()}
    if type(value) is not list or not value:
        return value
    return f"[ids {sha256(str(value))[:8]}]" if type(value[0]) is int else list(map(_without_tokens, value))
