"""What all text passes on its way out: redact, then fix surrogates. Hashing and cutting come after."""

import json
import re
from collections.abc import Callable
from typing import Any

from turnspan._faults import report
from turnspan._model.values import MAX_DEPTH, describe_base64, is_base64
from turnspan._text.fit import cut
from turnspan._text.redact import MASK, is_secret_key

WITHHELD = "[withheld]"
MAX_CHARACTERS = 16_000_000
NAME_BYTES = 256

_DATA_URI = re.compile(r"data:([\w.+/-]{1,80});base64,([A-Za-z0-9+/]{64,}={0,2})")
_BLOB_KEYS = frozenset({"data", "b64_json", "base64", "image", "audio", "blob"})
_SCHEMA_PARAMETERS = frozenset({"response_format", "text", "output_format", "output_config"})
_REMEMBERED_TEXTS = 64
_REMEMBERED_NAMES = 2048

readable_json = json.JSONEncoder(ensure_ascii=False, check_circular=False).encode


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


class Sanitizer:
    """Redacts text and makes it encodable, and remembers recent results.

    Each run has its own, since a run meets the same text on its turn, tool and chat spans.
    """

    __slots__ = ("_names", "_redact", "_texts")

    def __init__(self, redact: Callable[[str], str] | None, names: dict[str, str] | None = None) -> None:
        self._redact = redact
        self._texts: dict[str, str] = {}
        self._names = {} if names is None else names

    def for_run(self) -> "Sanitizer":
        """Make a sanitizer with the same redaction and remembered names, and no remembered texts."""
        return Sanitizer(self._redact, self._names)

    def text(self, raw: str) -> str:
        """Sanitize free text. If redaction fails, the result is WITHHELD."""
        clean = self._texts.get(raw)
        if clean is None:
            if len(self._texts) >= _REMEMBERED_TEXTS:
                self._texts.clear()
            clean = self._texts[raw] = self._sanitize(raw)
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

    def value(self, raw: Any, depth: int = 0) -> Any:
        """A JSON value with every string sanitized and every value under a secret key masked."""
        kind = type(raw)
        if kind is str:
            return self.text(raw)
        if kind is dict and depth < MAX_DEPTH:
            return {self._key(key): self._entry(key, item, depth + 1) for key, item in raw.items()}
        if kind is list and depth < MAX_DEPTH:
            return [self.value(item, depth + 1) for item in raw]
        if kind is float:
            return raw if raw - raw == 0 else str(raw)
        if kind is int or kind is bool or raw is None:
            return raw
        return f"<{kind.__name__}>"

    def rendered(self, raw: Any) -> str:
        """Sanitize a value into text: a string as it is, and any other JSON value as JSON."""
        return self.text(raw) if type(raw) is str else readable_json(self.value(raw))

    def schema(self, raw: Any, depth: int = 0) -> Any:
        """Like `value`, for definitions, where a key such as `password` holds no secret."""
        if type(raw) is dict and depth < MAX_DEPTH:
            return {self._key(key): self.schema(item, depth + 1) for key, item in raw.items()}
        if type(raw) is list and depth < MAX_DEPTH:
            return [self.schema(item, depth + 1) for item in raw]
        return self.value(raw, depth)

    def parameters(self, raw: dict[str, Any]) -> dict[str, Any]:
        """Sanitize a request's parameters, some of which hold a schema."""
        return {
            self._key(key): self.schema(item) if key in _SCHEMA_PARAMETERS else self._entry(key, item, 1)
            for key, item in raw.items()
        }

    def _key(self, key: Any) -> str:
        key = str(key)
        return self._names.get(key) or (self.name(key) if len(key) <= NAME_BYTES // 4 else self.text(key))

    def _entry(self, key: Any, item: Any, depth: int) -> Any:
        if type(key) is str and item is not None and type(item) is not bool and item != "":
            if is_secret_key(key):
                return MASK
            if key in _BLOB_KEYS and type(item) is str and len(item) > 512 and is_base64(item):
                return describe_base64(item)
        return self.value(item, depth)

    def _sanitize(self, text: str) -> str:
        if len(text) > MAX_CHARACTERS:
            # The margin goes too, since it may hold the first half of a secret.
            return cut(self._sanitize(text[:MAX_CHARACTERS]), MAX_CHARACTERS - 8192)
        if ";base64," in text:
            text = _DATA_URI.sub(_summarise_blob, text)
        if self._redact is not None:
            try:
                text = self._redact(text)
            except Exception as error:
                report("redaction", error)
                return WITHHELD
        return fix_surrogates(text)
