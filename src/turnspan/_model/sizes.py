"""The memory that JSON values hold, and standing in for long texts by their hashes."""

import sys
from typing import Any

_CONTAINER_BYTES = 200
_LONG = 4096


def size_of(value: Any) -> int:
    """Roughly the bytes that a value made of dicts, lists and strings keeps alive."""
    kind = type(value)
    if kind is str:
        return sys.getsizeof(value)
    if kind is not dict and kind is not list:
        return 0
    size = _CONTAINER_BYTES
    for item in value.values() if kind is dict else value:
        size += sys.getsizeof(item) if type(item) is str else size_of(item)
    return size


class TextHash:
    """Stands in for a long text: it is equal to that text, and does not keep it alive."""

    __slots__ = ("_hash", "_length")

    def __init__(self, text: str) -> None:
        self._length, self._hash = len(text), hash(text)

    def __eq__(self, other: object) -> bool:
        return type(other) is str and len(other) == self._length and hash(other) == self._hash

    def __hash__(self) -> int:
        return self._hash


def with_long_texts_hashed(value: Any) -> Any:
    """A copy that is equal to `value`, with a `TextHash` for each long text."""
    kind = type(value)
    if kind is str:
        return TextHash(value) if len(value) > _LONG else value
    if kind is dict:
        copy = value.copy()
        for key, item in value.items():
            if type(item) is not str or len(item) > _LONG:
                copy[key] = with_long_texts_hashed(item)
        return copy
    return list(map(with_long_texts_hashed, value)) if kind is list else value
