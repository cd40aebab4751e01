"""Redacts outgoing text and fixes its surrogates. Hashing and cutting come afterwards."""

import json
import re
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

from turnspan._base.faults import report
from turnspan._model.hashing import sha256
from turnspan._model.values import (
    LOCAL_HASH,
    MAX_DEPTH,
    WITHHELD,
    describe_base64,
    from_json,
    is_base64,
    readable_json,
)
from turnspan._text import structures
from turnspan._text.fit import cut
from turnspan._text.pieces import as_one_text, hidden_length, joined_by, with_fields_joined
from turnspan._text.redact import MASK, REST_WITHHELD, is_secret_key, work

MAX_CHARACTERS = 16_000_000
NAME_BYTES = 256

_DATA_URI = re.compile(r"data:([\w.+/-]{1,80});base64,([A-Za-z0-9+/]{64,}={0,2})")
_LOCAL_HASH = re.compile(LOCAL_HASH + "[0-9a-f]{32}")
_BLOB_KEYS = frozenset({"data", "b64_json", "base64", "image", "audio", "blob"})
_SCHEMA_PARAMETERS = frozenset({"response_format", "text", "output_format", "output_config"})
_LINE_KEYS = ("text", "line")
_SHORTEST_SECRET_IN_A_PIECE = 8
_LARGE_STRUCTURE = 4096
_REMEMBERED_TEXTS = 64
_REMEMBERED_NAMES = 2048

_Clean = TypeVar("_Clean")
_any_as_json = json.JSONEncoder(ensure_ascii=False, skipkeys=True, default=lambda _: None).encode


def fix_surrogates(text: str) -> str:
    """Join surrogate pairs and replace lone halves, which would lose a whole OTLP batch."""
    if text.isascii():
        return text
    try:
        text.encode()
    except UnicodeEncodeError:
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text


def _summarise_blob(match: re.Match[str]) -> str:
    blob = describe_base64(match[2])
    return f"[{match[1]}, {blob['size']} bytes, sha256 {blob['sha256']}]"


def _with_shared_work_limit(
    method: Callable[["Sanitizer", Any], _Clean],
) -> Callable[["Sanitizer", Any], _Clean]:
    """Make the strings of a large structure share one limit on work, as if they were one text."""

    @wraps(method)
    def limited(self: "Sanitizer", raw: Any) -> _Clean:
        if type(raw) not in (dict, list) or self._redact is None or work.is_shared():
            return method(self, raw)
        try:
            size = len(_any_as_json(raw))
        except (ValueError, RecursionError):
            size = _LARGE_STRUCTURE
        if size < _LARGE_STRUCTURE:
            return method(self, raw)
        # Start with an empty cache: hits cost no steps, so the cut-off would depend on earlier calls.
        fresh = Sanitizer(self._redact)
        fresh._rendered = self._rendered
        with work.shared_limit(size):
            return method(fresh, raw)

    return limited


class Sanitizer:
    """Redacts text and makes it encodable, and remembers recent results.

    Each run has its own, since a run meets the same text on its turn, tool and chat spans.
    """

    __slots__ = ("_names", "_redact", "_rendered", "_texts")

    def __init__(self, redact: Callable[[str], str] | None, names: dict[str, str] | None = None) -> None:
        self._redact = redact
        self._texts: dict[str, str] = {}
        # Hashes of JSON that was sanitized as a value, and would lose more if it were read again as text.
        self._rendered: set[str] = set()
        self._names = {} if names is None else names

    def for_run(self) -> "Sanitizer":
        """Make a sanitizer with the same redaction and remembered names, and no remembered texts."""
        return Sanitizer(self._redact, self._names)

    def forget_texts(self) -> None:
        """Drop the texts that it remembers."""
        self._texts.clear()

    def text(self, raw: str) -> str:
        """Sanitize free text. If redaction fails, the result is WITHHELD."""
        clean = self._texts.get(raw)
        if clean is None:
            if len(self._texts) >= _REMEMBERED_TEXTS:
                self._texts.clear()
            clean = self._sanitize(raw)
            if self._rendered and clean != raw and sha256(fix_surrogates(raw)) in self._rendered:
                clean = raw
            self._texts[raw] = clean
        return clean

    def name(self, raw: str) -> str:
        """Sanitize and cut short text that recurs across runs: names of agents, models, tools and keys."""
        clean = self._names.get(raw)
        if clean is None:
            clean = self.identifier(raw)
            if len(raw) <= NAME_BYTES:
                if len(self._names) >= _REMEMBERED_NAMES:
                    self._names.clear()
                self._names[raw] = clean
        return clean

    def identifier(self, raw: str) -> str:
        """Sanitize and cut short text that does not recur across runs, such as an id."""
        return cut(self.text(raw), NAME_BYTES)

    @_with_shared_work_limit
    def value(self, raw: Any) -> Any:
        """Sanitize a JSON value and keep its shape. Whatever would be masked in its JSON text is masked."""
        clean = self._walk(raw, 0)
        return self._checked_as_json(clean) if type(clean) in (dict, list, int) else clean

    @_with_shared_work_limit
    def rendered(self, raw: Any) -> str:
        """Sanitize a value into text: a string as it is, and any other JSON value as JSON."""
        if type(raw) is str:
            return self.text(raw)
        clean = self._walk(raw, 0)
        text = readable_json(clean)
        if (masked := self.text(text)) == text or from_json(masked) is None:
            return masked
        text = readable_json(self._checked_as_json(clean))
        if text != masked and len(self._rendered) < _REMEMBERED_NAMES:
            self._rendered.add(sha256(text))
            self._texts.pop(text, None)
        return text

    @_with_shared_work_limit
    def lines(self, raw: list[str]) -> list[str]:
        """Sanitize consecutive texts, such as a message's parts, including secrets that span them."""
        return list(map(self.text, self._joined_by("\n", raw)))

    @_with_shared_work_limit
    def pieces(self, raw: list[Any]) -> list[Any]:
        """Sanitize a stream's items. A secret that is split over them is masked where it starts."""
        if not all(type(piece) is str for piece in raw):
            joined: list[Any] = self.value(with_fields_joined(raw, self._sanitize, structures.is_label))
            return joined
        return list(map(self._piece, as_one_text(raw, self.text)))

    def reply(self, wire: Any) -> Any:
        """Sanitize a model's whole reply, which for a streamed `llm` function holds its pieces."""
        if type(wire) is not dict or type(wire.get("pieces")) is not list:
            return self.value(wire)
        return {**self.value({**wire, "pieces": None}), "pieces": self.pieces(wire["pieces"])}

    def schema(self, raw: Any, depth: int = 0) -> Any:
        """Like `value`, for definitions, where a key such as `password` holds no secret."""
        if type(raw) is dict and depth < MAX_DEPTH:
            return {self._key(key): self.schema(item, depth + 1) for key, item in raw.items()}
        if type(raw) is list and depth < MAX_DEPTH:
            return [self.schema(item, depth + 1) for item in raw]
        return self._walk(raw, depth)

    def parameters(self, raw: dict[str, Any]) -> dict[str, Any]:
        """Sanitize a request's parameters, some of which hold a schema."""
        if not raw:
            return {}
        schemas = {key: self.schema(raw[key]) for key in raw if key in _SCHEMA_PARAMETERS}
        clean: dict[str, Any] = self.value(raw | dict.fromkeys(schemas))
        return clean | schemas

    def _walk(self, raw: Any, depth: int, *, is_row: bool = False) -> Any:
        kind = type(raw)
        if kind is str:
            return self.text(raw)
        if kind is dict and depth < MAX_DEPTH:
            entries = work.until_overrun(structures.dict_without_secrets(raw).items(), (REST_WITHHELD, None))
            return {self._key(key): self._entry(key, item, depth + 1) for key, item in entries}
        if kind is list and depth < MAX_DEPTH:
            items = self._read_together(structures.list_without_secrets(raw, is_row=is_row))
            return [
                self._walk(item, depth + 1, is_row=True) for item in work.until_overrun(items, REST_WITHHELD)
            ]
        if kind is float:
            return raw if raw - raw == 0 else str(raw)
        if kind is int or kind is bool or raw is None:
            return raw
        return f"<{kind.__name__}>"

    def _read_together(self, items: list[Any]) -> list[Any]:
        """Mask what shows only when a list is read as a file's lines, or as a command."""
        if len(items) < 2:
            return items
        for key in _LINE_KEYS if type(items[0]) is dict else ():
            if all(type(item) is dict and type(item.get(key)) is str for item in items):
                lines = self._joined_by("\n", [item[key] for item in items])
                return [{**item, key: line} for item, line in zip(items, lines, strict=True)]
        texts = self._joined_by("\n", [item for item in items if type(item) is str])
        if is_command := any(text.startswith("-") for text in texts):
            texts = self._joined_by(" ", texts)
        remaining = iter(texts)
        items = [next(remaining) if type(item) is str else item for item in items]
        return structures.arguments_without_secrets(items) if is_command else items

    def _joined_by(self, separator: str, texts: list[str]) -> list[str]:
        return texts if len(texts) < 2 else joined_by(separator, texts, self._sanitize, self.text)

    def _piece(self, piece: str) -> str:
        """Mask a long secret that shows only in one piece. A short match may be half of an ordinary name."""
        if len(piece) >= _SHORTEST_SECRET_IN_A_PIECE:
            clean = self._sanitize(piece)
            if hidden_length(piece, clean) >= _SHORTEST_SECRET_IN_A_PIECE:
                return clean
        return fix_surrogates(piece)

    def _checked_as_json(self, clean: Any) -> Any:
        """Mask what shows only in the value's JSON text, such as a user's pattern for a key and its value."""
        text = readable_json(clean)
        masked = self.text(text)
        if masked.endswith(REST_WITHHELD):
            return {WITHHELD: masked} if type(clean) is dict else [masked]
        return clean if masked == text else self._merged(clean, from_json(masked))

    def _merged(self, clean: Any, masked: Any) -> Any:
        """Copy the masked strings and numbers into `clean`, and keep its dicts and lists in shape."""
        if type(clean) not in (dict, list):
            return MASK if masked is None and clean is not None else masked
        is_dict = type(clean) is dict
        if type(masked) is not type(clean) or len(masked) != len(clean):
            if is_dict:
                return {key: self._checked_entry(key, item) for key, item in clean.items()}
            return list(map(self._checked_as_json, clean))
        if not is_dict:
            return list(map(self._merged, clean, masked))
        return {
            key: self._checked_entry(key, item) if is_secret_key(key) else self._merged(item, other)
            for (key, item), other in zip(clean.items(), masked.values(), strict=True)
        }

    def _checked_entry(self, key: str, item: Any) -> Any:
        if type(item) in (dict, list):
            return self._checked_as_json(item)
        masked = from_json(self.text(readable_json({key: item})))
        return next(iter(masked.values())) if type(masked) is dict and masked else MASK

    def _key(self, key: Any) -> str:
        key = str(key)
        return self._names.get(key) or (self.name(key) if len(key) <= NAME_BYTES // 4 else self.text(key))

    def _entry(self, key: Any, item: Any, depth: int) -> Any:
        if key in _BLOB_KEYS and type(item) is str and len(item) > 512 and is_base64(item):
            item = describe_base64(item)
        return self._walk(item, depth)

    def _sanitize(self, text: str) -> str:
        if len(text) > MAX_CHARACTERS:
            # Drop the last 8 KiB as well, since the cut may have left half of a secret there.
            return cut(self._sanitize(text[:MAX_CHARACTERS]), MAX_CHARACTERS - 8192)
        if ";base64," in text:
            text = _DATA_URI.sub(_summarise_blob, text)
        if LOCAL_HASH in text:
            text = _LOCAL_HASH.sub(WITHHELD, text)
        if self._redact is not None:
            try:
                text = self._redact(text)
            except Exception as error:
                report("redaction", error)
                return WITHHELD
        return text if text.isascii() else fix_surrogates(text)
