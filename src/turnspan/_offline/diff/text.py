"""Two texts that differ, shown so that even one invisible character can be found."""

import difflib
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from turnspan._base.errors import UsageError
from turnspan._text.terminal import harmless
from turnspan._turns.history import common_prefix

IGNORED = "[ignored]"

_COMPARED_LINES = 400  # difflib's time grows with the square of this
_SHOWN_LINES = 24
_LINE_CHARACTERS = 96
_LEAD_CHARACTERS = 40
_QUOTED_CHARACTERS = 24
_SHORT_WORD = re.compile(r"[!-~]{1,24}")  # such as a model's name, in which a change is plain to see

Patterns = str | re.Pattern[str] | Iterable[str | re.Pattern[str]]


class Difference(NamedTuple):
    """One thing that differs, and its text on each side. A side that lacks the thing is None."""

    what: str
    before: str | None
    after: str | None


class Ignoring:
    """Blanks out the parts of a text that are expected to change."""

    def __init__(self, patterns: Patterns = ()) -> None:
        try:
            listed = [patterns] if isinstance(patterns, str | re.Pattern) else patterns
            self.patterns = [re.compile(pattern) for pattern in listed]
        except re.error as error:
            raise UsageError(
                f"cannot ignore {error.pattern!r}: it is not a regular expression ({error})"
            ) from None

    def __call__(self, text: str) -> str:
        for pattern in self.patterns:
            text = pattern.sub(lambda found: found[0] and IGNORED, text)
        return text

    def difference(self, what: str, before: str | None, after: str | None) -> Difference | None:
        """Return a `Difference`, unless the texts are the same once the ignored parts are blanked out."""
        if before == after:
            return None
        before, after = before and self(before), after and self(after)
        return None if before == after else Difference(what, before, after)


def canonical(value: Any, indent: int | None = None) -> str:
    return json.dumps(value, ensure_ascii=False, sort_keys=True, indent=indent)


def canonical_arguments(text: str | None) -> str | None:
    """Sort the keys and even out the spaces of JSON arguments, since neither reaches a tool."""
    if text is None or not text.lstrip().startswith("{"):
        return text
    try:
        return canonical(json.loads(text))
    except (ValueError, RecursionError):
        return text


def show(difference: Difference) -> list[str]:
    """Return lines that are safe to print: a heading, `-` lines for before and `+` lines for after."""
    what, before, after = difference
    if before is None or after is None:
        sides = [_block(sign, text) for sign, text in (("-", before), ("+", after))]
        return [f"{_visible(what)}:", *sides[0], *sides[1]]
    start = common_prefix(before, after)
    line, column = before.count("\n", 0, start) + 1, start - before.rfind("\n", 0, start)
    if _SHORT_WORD.fullmatch(before) and _SHORT_WORD.fullmatch(after):
        heading = f"{what}:"
    else:
        heading = f"{what}, line {line}, column {column}{_edit(before, after)}:"
    return [_visible(heading), *_limited(list(_hunks(before.split("\n"), after.split("\n"), line - 1)))]


def _parts(before: str, after: str) -> tuple[int, int, int]:
    """Return where the texts first differ, and where the difference ends in each."""
    start = common_prefix(before, after)
    tail = common_prefix(before[start:][::-1], after[start:][::-1])
    return start, len(before) - tail, len(after) - tail


def _edit(before: str, after: str) -> str:
    start, before_end, after_end = _parts(before, after)
    old, new = before[start:before_end], after[start:after_end]
    if max(len(old), len(new)) > _QUOTED_CHARACTERS:
        return ""
    if old and new:
        return f" ({_quoted(old)} became {_quoted(new)})"
    return f" ({_quoted(old or new)} was {'removed' if old else 'added'})"


def _quoted(text: str) -> str:
    # A letter of another script may look just like the one that it replaced.
    return f"{text!r} U+{ord(text):04X}" if len(text) == 1 and not text.isascii() else repr(text)


def _hunks(before: list[str], after: list[str], first: int) -> Iterator[str]:
    skipped = max(first - 1, 0)
    before, after = (lines[skipped : skipped + _COMPARED_LINES] for lines in (before, after))
    for number, group in enumerate(difflib.SequenceMatcher(None, before, after).get_grouped_opcodes(1)):
        if number:
            yield "  …"
        for kind, old_start, old_end, new_start, new_end in group:
            old, new = before[old_start:old_end], after[new_start:new_end]
            if kind == "equal":
                yield from (f"  {_window(line)}" for line in old)
                continue
            for pair in zip(old, new, strict=False):
                yield from _marked(*pair)
            yield from (f"- {_window(line)}" for line in old[len(new) :])
            yield from (f"+ {_window(line)}" for line in new[len(old) :])


def _marked(old: str, new: str) -> Iterator[str]:
    start, old_end, new_end = _parts(old, new)
    left = start - _LEAD_CHARACTERS if start > _LINE_CHARACTERS - _LEAD_CHARACTERS else 0
    for sign, line, end in (("-", old, old_end), ("+", new, new_end)):
        yield f"{sign} {_window(line, left)}"
        if start < end and end - start < len(line) * 0.6 + 1 and len(line) > 1:
            lead = _width(_window(line[:start], left))
            marked = _visible(line[start : min(end, left + _LINE_CHARACTERS)])
            yield "  " + " " * lead + "^" * max(_width(marked), 1)


def _block(sign: str, text: str | None) -> list[str]:
    if text is None:
        return [f"{sign} (none)"]
    return _limited([f"{sign} {_window(line)}" for line in text.split("\n", _COMPARED_LINES)])


def _limited(lines: list[str]) -> list[str]:
    return lines if len(lines) <= _SHOWN_LINES else [*lines[:_SHOWN_LINES], "  … and more"]


def _window(line: str, left: int = 0) -> str:
    right = left + _LINE_CHARACTERS
    return ("…" if left else "") + _visible(line[left:right]) + ("…" if len(line) > right else "")


def _visible(text: str) -> str:
    """Spell out tabs, odd spaces, zero-width characters and those that drive a terminal."""
    return harmless("".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text))


def _width(text: str) -> int:
    return sum(
        0 if unicodedata.combining(letter) else 2 if unicodedata.east_asian_width(letter) in "WF" else 1
        for letter in text
    )
