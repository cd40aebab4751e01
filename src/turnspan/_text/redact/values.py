"""Finding where a value ends: in quotes, in a shell command, a URL, a connection string or XML."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from .masking import Span, compiled
from .work import spend

# A value is judged by this many characters, and read to its end only once it is known to be a secret.
# That keeps the work for each label bounded.
HEAD = 256
MAX_STRINGS = 8

# A quote belongs to a bare value unless it could close a string round that value.
_INNER = r"""["'`](?=[\w!@#$%^&*=~?])|\\++(?!["'])|<(?!/)"""
WORD = rf"""(?:[^\s"'`\\&;,<]++|[&;,](?![\s"'\\]|$|[\w.-]{{1,40}}+=)|{_INNER})*+"""
SHELL_WORD = rf"""(?:[^\s"'`\\;,<]++|\\ |[;,](?![\s"'\\]|$|[\w.-]{{1,40}}+=)|{_INNER})*+"""
QUERY_FIELD = rf"""(?:[^\s"'`\\&<]++|&(?![\w.;\[\]-]{{1,40}}+=|\s|$)|{_INNER})*+"""
CONNECTION_FIELD = rf"""\{{(?:[^}}\r\n]|\}}\}}){{0,200}}+\}}|(?:[^\r\n"'`\\;<]++|{_INNER})*+"""
LINE = rf"""(?:[^\s"'`\\<]++|[ \t]++(?![#;]\s|#|[\r\n]|$)|(?<==)\\*+"[^"\s,]++"|{_INNER})*+"""
ELEMENT_TEXT = r"(?:[^<\s]++|\s++(?![<\s]|$)|<(?![/!]|[\w:]++[ />]))*+"
CHARACTER_DATA = r"(?:[^\]]++|\](?!\]>))*+"
CONTAINER = r"""[\[{(](?:[^\[\]{}()"'\\]++|\\.|"(?:[^"\\]++|\\.)*+"?|'[^'\n]*+'?|""" * 8 + r")*+[\]})]?" * 8
_OPENING_QUOTE = r"""(?:[bruBRLNE@$]|br|rb|u8|r#|f)?(\\{0,15}+)("{3}|'{3}|["'`])"""
# The quote closes a string that ends in the label, as in input("Password: ").
_AFTER_A_STRING = r"""[,:]\s*+\\*+["']|[)\]}]++(?:[\s,;:.]|$)|,?\s|;?$|\.(?:format|join|encode)\(|\+\w+[+)]"""


class Value(NamedTuple):
    """A value in a text: where it starts, its first characters, and the pattern that reads all of it."""

    start: int
    head: str
    text: str
    pattern: str

    @property
    def head_end(self) -> int:
        return self.start + len(self.head)

    def span(self) -> Span:
        if len(self.head) < HEAD // 2:
            return self.start, self.head_end
        return self.start, end_of(self.pattern, self.text, self.start)


def end_of(pattern: str, text: str, start: int) -> int:
    found = compiled(pattern, re.DOTALL).match(text, start)
    end = found.end() if found else start
    spend(5 + (end - start) / 2)
    return end


def read(pattern: str, text: str, start: int) -> Value:
    found = compiled(pattern, re.DOTALL).match(text, start, start + HEAD)
    head = found[0] if found else ""
    spend(16 + len(head) / 2)
    return Value(start, head, text, pattern)


def read_word(text: str, start: int, pattern: str = WORD) -> Value:
    """Read a bare word, less the brackets at its end that close something before it."""
    value = read(pattern, text, start)
    word = value.head
    while word.endswith((")", "]", "}")) and word.count(word[-1]) > word.count("([{"[")]}".index(word[-1])]):
        spend(8)
        word = word[:-1]
    return value if word is value.head else value._replace(head=word)


def read_quoted(text: str, start: int) -> Value | None:
    """Read what is between the quotes that open at `start`, however many times they were escaped."""
    quote = compiled(_OPENING_QUOTE).match(text, start)
    if not quote:
        return None
    spend(15)
    escapes, mark = quote.groups()
    # Each level of escaping doubles the backslashes in the value and adds one before its quotes.
    backslash = r"\\" * (len(escapes) + 1)
    stop = r"\\" * len(escapes) + mark + ("" if len(mark) == 3 else r"|\n")
    doubled = rf"{mark * 2}(?=[\w!@#$%^&*])|" if len(mark) == 1 and not escapes else ""
    pattern = rf"(?:[^\\\n{mark[0]}]++|{doubled}{backslash}(?:{backslash}|\\*+.)|(?!{stop}).)*+"
    return read(pattern, text, quote.end())


def closes_a_string(value: Value) -> bool:
    """Whether the quote before this value is the end of another string."""
    if value.text[value.start - 3 : value.start] in ('"""', "'''"):
        return compiled(r"\s*+(?:\w+ .*[=(:]|$)").match(value.head) is not None
    return compiled(_AFTER_A_STRING).match(value.text, value.start, value.start + HEAD) is not None


def quoted_values(text: str, start: int, end: int) -> Iterator[Value]:
    """The first few quoted strings that open between two positions."""
    for _ in range(MAX_STRINGS):
        quote = compiled(r"""\\{0,15}+["'`]""").search(text, start, end)
        if not quote or not (value := read_quoted(text, quote.start())):
            return
        yield value
        start = value.head_end + value.start - quote.start()


def with_line_breaks(text: str) -> str:
    """Read the escapes `\\n`, `\\r` and `\\t` as white space. Every character keeps its position."""
    if "\\" not in text or ('"' not in text and "'" not in text):
        return text

    def white_space(escape: re.Match[str]) -> str:
        spend(7, escape.start())
        size = len(escape[0])
        return {"n": "\r" * (size - 1) + "\n", "r": "\r" * size, "t": " " * size}.get(
            escape[0][-1], escape[0]
        )

    text = compiled(r"\\\\++[nrt]?").sub(white_space, text)
    return text.replace("\\n", "\r\n").replace("\\r", "\r\r").replace("\\t", "  ")
