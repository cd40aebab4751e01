"""A run's hash chain, which lets the backend's copy and the journal check each other."""

import json
from typing import Any

from turnspan._model import names
from turnspan._model.entries import SpanData
from turnspan._model.hashing import sha256

_canonical = json.JSONEncoder(
    sort_keys=True, separators=(",", ":"), ensure_ascii=False, check_circular=False
).encode


def genesis(run_id: str) -> str:
    """The hash that a run's first turn links back to."""
    return sha256(run_id)


def link(turn: SpanData) -> str:
    """A turn's hash. It covers every attribute, `react.chain.prev` included, and the whole of each text."""
    covered: dict[str, Any] = dict(turn.attributes)
    covered.pop(names.CHAIN_HASH, None)
    for name, text in turn.content.items():
        covered[name] = sha256(text)
    return sha256(_canonical(covered))
