"""A key such as `password`, with the text around it."""

import re
from typing import NamedTuple

from .labels import Strength, strength_of
from .looks import is_secret_literal
from .masking import Span, compiled
from .values import HEAD, Value
from .work import spend

_LEAD = 120


class Site(NamedTuple):
    """One place in a text where a label stands, with what leads up to it on its line."""

    text: str
    lines: str  # the same text, with escaped line breaks read as real ones
    start: int
    end: int
    name: str
    strength: Strength
    lead: str
    is_quoted: bool

    @classmethod
    def at(cls, text: str, lines: str, start: int, end: int) -> "Site":
        if text[start - 1 : start] == "\\" and compiled("u[0-9a-f]{4}").match(text, start):
            start += 5
        name = lines[start:end]
        spend(24 + end - start)
        lead = lines[max(start - _LEAD, 0) : start].rpartition("\n")[2]
        strength = strength_of(name)
        if name.lower() in ("key", "token") and lead.endswith(" "):  # as in "API key"
            before = lead[:-1].rpartition(" ")[2].lstrip("*\"'(")
            strength = strength_of(f"{before}_{name}") if before.isalpha() else strength
        is_quoted = text[end : end + 16].lstrip("\\").startswith(('"', "'"))
        if lead.endswith('"') and not is_quoted and text[end : end + HEAD] != lines[end : end + HEAD]:
            lead = ""  # the first line of a file that is quoted whole
        return cls(text, lines, start, end, name, strength, lead, is_quoted)

    @property
    def opens_line(self) -> bool:
        return not self.lead.strip(" \t\r*-#>")

    @property
    def is_whole_string(self) -> bool:
        """Whether the label ends a JSON string, and is at most a few words."""
        before, quote, words = self.lead.rpartition('"')
        is_short = len(words) <= 60 and "\\" not in words and "=" not in words
        return self.text.startswith('"', self.end) and bool(quote) and is_short and not before.endswith("\\")

    def follows(self, pattern: str) -> re.Match[str] | None:
        """Match a pattern just after the label."""
        spend(6)
        return compiled(pattern).match(self.lines, self.end, self.end + HEAD)

    def precedes(self, pattern: str, reach: int = _LEAD) -> re.Match[str] | None:
        """Look for a pattern in what leads up to the label."""
        start = max(len(self.lead) - reach, 0)
        spend(3 + (len(self.lead) - start) / 3)
        return compiled(pattern).search(self.lead, start)

    def literal(self, value: Value | None) -> list[Span]:
        """The value's span, if it is a secret when it stands as a literal under this label."""
        return [value.span()] if value and is_secret_literal(value.head, self.name, self.strength) else []
