"""Decodes JSON and Python literals out of the middle of a text.

`ast` is not used: it warns about bad escapes, and silencing that changes state shared by all threads.
"""

import json
import re
from typing import Any

from turnspan._base.lazy_patterns import lazy

_MAX_DEPTH = 40
# The reader below spends a microsecond on each token, a hundred times what the JSON decoder does.
_MAX_VALUES = 20_000
_CONSTANTS = {"True": True, "true": True, "False": False, "false": False, "None": None, "null": None}
_CLOSERS = {"[": "]", "(": ")", "{": "}"}
_ESCAPED = {"n": "\n", "t": "\t", "r": "\r", "\n": "", "\\": "\\", "'": "'", '"': '"'}

_TOKEN = lazy(
    r"""\s*+(?:
        (?P<string>[rR]?(?:
            "{3}(?:[^"\\]++|\\.|"(?!""))*+"{3} | '{3}(?:[^'\\]++|\\.|'(?!''))*+'{3}
            | "(?:[^"\\]++|\\.)*+" | '(?:[^'\\]++|\\.)*+'))
        | (?P<number>-?[0-9]++(?:\.[0-9]*+)?(?:[eE][-+]?[0-9]++)?)
        | (?P<word>\w++)
        | (?P<mark>\S))""",
    re.VERBOSE | re.DOTALL,
)
_KEYWORD = lazy(r"\s*+(\w++)\s*+[=:](?!=)")
_ESCAPE = lazy(r"\\(u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|.)", re.DOTALL)
# Not strict: models put raw line breaks in strings.
_decode_json = json.JSONDecoder(strict=False).raw_decode


def read_value(text: str, start: int = 0) -> tuple[Any, int] | None:
    """The JSON value or Python literal at `start`, and where it ends."""
    try:
        return _decode_json(text, start)
    except (ValueError, RecursionError):
        pass
    reader = _Reader(text, start)
    try:
        return reader.value(0), reader.position
    except ValueError:
        return None


def read_arguments(text: str, start: int) -> tuple[list[Any], dict[str, Any], int] | None:
    """The literal arguments of a call whose `(` ends at `start`, and where the call ends."""
    reader = _Reader(text, start)
    positional: list[Any] = []
    named: dict[str, Any] = {}
    try:
        more = not reader.takes(")")
        while more:
            if keyword := _KEYWORD().match(text, reader.position):
                reader.position = keyword.end()
                named[keyword[1]] = reader.value(0)
            else:
                positional.append(reader.value(0))
            more = reader.continues(")")
    except ValueError:
        return None
    return positional, named, reader.position


class _Reader:
    """Reads Python literals into JSON's types. Raises ValueError at anything else."""

    __slots__ = ("budget", "position", "text")

    def __init__(self, text: str, position: int) -> None:
        self.text = text
        self.position = position
        self.budget = _MAX_VALUES

    def takes(self, mark: str) -> bool:
        if self.text.startswith(mark, self.position):
            self.position += 1
            return True
        if not self.text[self.position : self.position + 1].isspace():
            return False
        token = _TOKEN().match(self.text, self.position)
        if token is None or token["mark"] != mark:
            return False
        self.position = token.end()
        return True

    def continues(self, closer: str) -> bool:
        if self.takes(closer):
            return False
        if not self.takes(","):
            raise ValueError("expected a comma")
        return not self.takes(closer)

    def value(self, depth: int) -> Any:
        token = _TOKEN().match(self.text, self.position)
        self.budget -= 1
        if token is None or depth > _MAX_DEPTH or self.budget < 0:
            raise ValueError("cut short, or too large")
        self.position = token.end()
        kind = token.lastgroup or ""
        source = token[kind]
        if kind == "string":
            return _unquote(source)
        if kind == "number":
            return int(source) if source.lstrip("-").isdigit() else float(source)
        if source in _CONSTANTS:
            return _CONSTANTS[source]
        if source not in _CLOSERS:
            raise ValueError("not a literal")
        return self.mapping(depth + 1) if source == "{" else self.sequence(_CLOSERS[source], depth + 1)

    def sequence(self, closer: str, depth: int) -> list[Any]:
        items = []
        more = not self.takes(closer)
        while more:
            items.append(self.value(depth))
            more = self.continues(closer)
        return items

    def mapping(self, depth: int) -> dict[str, Any]:
        items = {}
        more = not self.takes("}")
        while more:
            if bare_key := _KEYWORD().match(self.text, self.position):
                self.position = bare_key.end()
                key = bare_key[1]
            else:
                key = str(self.value(depth))
                if not self.takes(":"):
                    raise ValueError("expected a colon")
            items[key] = self.value(depth)
            more = self.continues("}")
        return items


def _unquote(source: str) -> str:
    raw = source[0] in "rR"
    source = source[raw:]
    width = 3 if len(source) >= 6 and source[0] == source[1] == source[2] else 1
    body = source[width:-width]
    return body if raw or "\\" not in body else _ESCAPE().sub(_unescape, body)


def _unescape(escape: re.Match[str]) -> str:
    code = escape[1]
    return chr(int(code[1:], 16)) if len(code) > 1 else _ESCAPED.get(code, escape[0])
