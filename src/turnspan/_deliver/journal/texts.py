"""Long strings are stored once in a segment, and records refer to them by hash."""

import json
import re
from collections.abc import Callable
from typing import Any

from turnspan._deliver.journal.layout import json_bytes, text_hash

TEXT = "$text"
JSON = "$json"
JOIN = "$join"
LONG = 200  # characters: below this, a record of its own costs more than repeating the string
# A reference in a line. Inside a JSON string every quote is escaped, so only a real one matches.
REFERENCE = re.compile(rb'\{"\$(?:text|json)":"([0-9a-f]{64})"\}')

_REMEMBERED_RUNS = 256
_MOST_CANDIDATES = 16
_SCALARS = frozenset({int, float, bool, type(None)})

Reference = dict[str, Any]


class Packer:
    """Replaces long strings by references. One for each segment."""

    def __init__(self, store: Callable[[str, str], None]) -> None:
        self._store = store
        self._stored: set[str] = set()
        # What each open run's last entry held, because the next model call quotes it.
        self._by_run: dict[str, dict[str, Reference]] = {}
        self._previous: dict[str, Reference] = {}
        self._current: dict[str, Reference] = {}

    def begin_entry(self, run_id: str, *, is_last: bool) -> None:
        """Start on a run's next entry, which may quote the texts of the one before it."""
        self._previous = self._by_run.pop(run_id, {})
        self._current = {}
        if not is_last:
            self._by_run[run_id] = self._current
            if len(self._by_run) > _REMEMBERED_RUNS:
                del self._by_run[next(iter(self._by_run))]

    def begin_aside(self, run_id: str) -> None:
        """Start on an `action` entry. The run's next entry may still quote the one before this."""
        self._previous, self._current = self._by_run.get(run_id, {}), {}

    def whole(self, text: str) -> Reference:
        """Store `text` in one piece, so that its hash finds it."""
        reference = self._current.get(text) or self._previous.get(text)
        if reference is None or TEXT not in reference:
            reference = {TEXT: self._keep(text)}
        if len(text) >= LONG:
            self._current[text] = reference
        return reference

    def as_json(self, value: Any) -> Reference:
        """Store a value as one JSON text. This suits a structure of short strings that often repeats."""
        return {JSON: self._keep(json_bytes(value).decode())}

    def pack(self, value: Any) -> Any:
        """Return a copy of a JSON value with each long string replaced by a reference."""
        if isinstance(value, dict):
            # Most of the writer's time goes here, so a plain member costs no call.
            packed = {}
            for key, item in value.items():
                kind = type(item)
                if kind is str:
                    if len(item) >= LONG:
                        item = self._long(item)
                elif kind not in _SCALARS:
                    item = self.pack(item)
                packed["$" + key if type(key) is str and "$" in key and key[0] == "$" else key] = item
            return packed
        if isinstance(value, (list, tuple)):
            return [item if type(item) in _SCALARS else self.pack(item) for item in value]
        return self._long(value) if isinstance(value, str) and len(value) >= LONG else value

    def _keep(self, text: str) -> str:
        try:
            digest = text_hash(text)
        except UnicodeEncodeError:  # a lone surrogate has no UTF-8 form to hash
            return self._keep(text.encode(errors="replace").decode())
        if digest not in self._stored:
            self._store(digest, text)
            self._stored.add(digest)
        return digest

    def _long(self, text: str) -> Reference:
        known = self._current.get(text) or self._previous.get(text)
        if known is not None:
            return known
        # The turn's own texts come first in an entry, and they are the ones that get quoted.
        for recent in (self._previous, self._current):
            for _, (quoted, reference) in zip(range(_MOST_CANDIDATES), recent.items(), strict=False):
                if TEXT in reference and quoted in text:
                    parts: list[Any] = []
                    for piece in text.split(quoted):
                        parts += [reference, self.pack(piece)] if piece else [reference]
                    joined = self._current[text] = {JOIN: parts[1:]}
                    return joined
        return self.whole(text)


def unpack(value: Any, find: Callable[[str], str | None]) -> Any:
    """Undo `Packer.pack`. `find` gives the text with a hash, or None if it is gone."""
    if isinstance(value, list):
        return [unpack(item, find) for item in value]
    if not isinstance(value, dict):
        return value
    if TEXT in value:
        text = find(value[TEXT])
        return f"[content {value[TEXT]} is missing from the journal]" if text is None else text
    if JSON in value:
        return json.loads(find(value[JSON]) or "[]")
    if JOIN in value:
        return "".join(unpack(part, find) for part in value[JOIN])
    return {
        key.removeprefix("$"): item if type(item) is str else unpack(item, find)
        for key, item in value.items()
    }
