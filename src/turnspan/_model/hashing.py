"""The hashes of texts, and the hash chain by which a backend's copy and the journal check each other."""

import hashlib
import json
from typing import Any

from turnspan._model import names
from turnspan._model.entries import SpanData


def sha256(text: str) -> str:
    """The SHA-256 of the text's UTF-8 bytes, in hexadecimal."""
    return hashlib.sha256(text.encode()).hexdigest()


def outline(text: str) -> str:
    """The length of each word, to be hashed in place of a text that may not be shown.

    A hash of the text itself would let someone check a guess, such as a PIN in a known template.
    """
    return ",".join([str(len(word)) for word in text.split()])


_canonical = json.JSONEncoder(
    sort_keys=True, separators=(",", ":"), ensure_ascii=False, check_circular=False
).encode


def chain_start(run_id: str) -> str:
    """The hash that a run's first turn links back to."""
    return sha256(run_id)


def chain_link(turn: SpanData) -> str:
    """A turn's hash. It covers every attribute, `react.chain.prev` included, and the whole of each text."""
    covered: dict[str, Any] = dict(turn.attributes)
    covered.pop(names.CHAIN_HASH, None)
    for name, text in turn.content.items():
        covered[name] = sha256(text)
    return sha256(_canonical(covered))
