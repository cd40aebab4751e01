"""JSON values: decoding them, bounded snapshots of a program's own, and the memory that they hold."""

import base64
import dataclasses
import enum
import hashlib
import json
import math
import os
import re
import sys
from itertools import islice
from typing import Any

CUT_MARK = "…[cut]"
WITHHELD = "[withheld]"
# Starts a hash that tells values apart in this process alone. The sanitizer withholds it.
LOCAL_HASH = "local-hash-"

MAX_DEPTH = 32
MAX_ITEMS = 100_000

readable_json = json.JSONEncoder(ensure_ascii=False, check_circular=False).encode

# `str` of these has no side effect. Of anything else it might run a query or drain an iterator.
_PRINTABLE_MODULES = frozenset({"datetime", "decimal", "fractions", "ipaddress", "pathlib", "uuid"})
_MAX_INTEGER_BITS = 4096  # Python refuses to print integers not far above this
_BASE64 = re.compile(r"[A-Za-z0-9+/_-]+={0,2}")
_LONGEST_GUESSABLE_BYTES = 128
_LOCAL_KEY = os.urandom(16)


def from_json(text: str | bytes | bytearray, otherwise: Any = None) -> Any:
    """The value that the text spells in JSON, or `otherwise` if it is not JSON."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return otherwise


def from_json_container(text: Any, otherwise: Any = None) -> Any:
    """The dict or list that the text spells in JSON, or `otherwise` if it spells neither."""
    return (
        from_json(text, otherwise)
        if type(text) is str and text.lstrip().startswith(("{", "["))
        else otherwise
    )


def _is_guessable(data: bytes | bytearray | memoryview) -> bool:
    """Whether the data is short, or is text, which may be a secret among known words."""
    try:
        return len(data) <= _LONGEST_GUESSABLE_BYTES or bool(str(data, "utf-8"))
    except UnicodeDecodeError:
        return False


def describe_bytes(data: bytes | bytearray | memoryview, mime_type: str | None = None) -> dict[str, Any]:
    """What is kept of bytes: their size and hash."""
    if _is_guessable(data):
        digest = LOCAL_HASH + hashlib.blake2b(data, key=_LOCAL_KEY, digest_size=16).hexdigest()
    else:
        digest = hashlib.sha256(data).hexdigest()
    found = {"size": len(data), "sha256": digest}
    return {"mime_type": mime_type, **found} if mime_type else found


def describe_base64(encoded: str, mime_type: str | None = None) -> dict[str, Any]:
    try:
        data = base64.b64decode(encoded.replace("-", "+").replace("_", "/") + "==")
    except ValueError:
        data = encoded.encode(errors="replace")
    return describe_bytes(data, mime_type)


def is_base64(text: str) -> bool:
    return _BASE64.fullmatch(text) is not None


def model_fields(value: Any) -> dict[str, Any] | None:
    """The fields of a pydantic model, read without running any of its code."""
    kind = type(value)
    if not (hasattr(kind, "__pydantic_fields_set__") or hasattr(kind, "__fields_set__")):
        return None
    extra = getattr(value, "__pydantic_extra__", None)
    fields: dict[str, Any] = value.__dict__
    return {**fields, **extra} if extra else fields


class Snapshot:
    """A copy of `value` in JSON types. `exact` is False if it would not decode to an equal value."""

    __slots__ = ("_open", "_room", "exact", "value")

    def __init__(self, value: Any) -> None:
        self.exact = True
        self._room = MAX_ITEMS
        self._open: set[int] = set()
        self.value: Any = value if type(value) is str else self._copy(value)

    def _copy(self, value: Any) -> Any:
        kind = type(value)
        if kind is str or kind is bool or value is None:
            return value
        if (kind is int and value.bit_length() < _MAX_INTEGER_BITS) or (
            kind is float and math.isfinite(value)
        ):
            return value
        if kind is not dict and kind is not list:
            self.exact = False
        if id(value) in self._open or len(self._open) >= MAX_DEPTH:
            self.exact = False
            return "<cycle>" if id(value) in self._open else CUT_MARK
        self._open.add(id(value))
        try:
            return self._container(value)
        except Exception:  # the object's own code, or another thread changing it
            self.exact = False
            return f"<{kind.__name__}>"
        finally:
            self._open.discard(id(value))

    def _container(self, value: Any) -> Any:
        # `issubclass`, because `isinstance` would wake a lazy proxy through its `__class__`.
        kind = type(value)
        if issubclass(kind, dict):
            room = self._take(len(value))
            copied = {self._key(key): self._copy(item) for key, item in islice(dict.items(value), room)}
            return copied if room == len(value) else {**copied, CUT_MARK: len(value) - room}
        if issubclass(kind, (list, tuple, set, frozenset)):
            room = self._take(len(value))
            items = [self._copy(item) for item in islice(value, room)]
            if issubclass(kind, (set, frozenset)):
                items.sort(key=repr)
            return items if room == len(value) else [*items, CUT_MARK]
        if issubclass(kind, enum.Enum):
            return self._copy(value.value)
        if issubclass(kind, str):
            return "".join(value.splitlines(keepends=True))
        if issubclass(kind, (bytes, bytearray, memoryview)):
            return describe_bytes(value)
        if issubclass(kind, float):
            return float(value) if math.isfinite(value) else str(value)
        if dataclasses.is_dataclass(kind):
            shown = (field.name for field in dataclasses.fields(kind) if field.repr)
            return self._container({name: getattr(value, name) for name in shown})
        if (fields := model_fields(value)) is not None:
            return self._container(fields)
        if kind.__module__.partition(".")[0] in _PRINTABLE_MODULES:
            return str(value)
        return f"<{kind.__name__}>"

    def _take(self, wanted: int) -> int:
        room = min(wanted, self._room)
        self._room -= room
        self.exact &= room == wanted
        return room

    def _key(self, key: Any) -> str:
        if type(key) is str:
            return key
        self.exact = False
        return str(self._copy(key))


def result_snapshot(value: Any) -> Snapshot:
    """Like `Snapshot`, but an object with its own `__str__` is printed, as the loop will do."""
    snapshot = Snapshot(value)
    kind: Any = type(value)
    if not snapshot.exact and snapshot.value == f"<{kind.__name__}>" and kind.__str__ is not object.__str__:
        snapshot.value = printed(value)
    return snapshot


def printed(value: object) -> str:
    try:
        return str(value)
    except Exception:  # the object's own code
        return f"<{type(value).__name__}>"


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


class ModelCopy:
    """Stands in for a pydantic model. On the left of `==`, it is equal to one with the same fields."""

    __slots__ = ("_extra", "_fields")
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, model: Any) -> None:
        self._fields = {k: v if k[0] == "_" else comparable_copy(v) for k, v in model.__dict__.items()}
        self._extra = comparable_copy(getattr(model, "__pydantic_extra__", None))

    def __eq__(self, other: object) -> bool:
        is_alike = self._fields == getattr(other, "__dict__", None)
        return is_alike and self._extra == getattr(other, "__pydantic_extra__", None)


def comparable_copy(value: Any) -> Any:
    """A copy that is equal to `value` until that changes, with a `TextHash` for each long text."""
    kind = type(value)
    if kind is str:
        return TextHash(value) if len(value) > _LONG else value
    if isinstance(value, dict):
        copy = dict(value)
        for key, item in copy.items():
            if item is not None and (type(item) is not str or len(item) > _LONG):
                copy[key] = comparable_copy(item)
        return copy
    if kind is list or kind is tuple:
        return kind(map(comparable_copy, value))
    return value if value is None or model_fields(value) is None else ModelCopy(value)
