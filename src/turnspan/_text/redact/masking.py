"""Putting the mask in place of what was found. JSON stays JSON."""

import json
import re
from collections.abc import Callable
from functools import cache

from .work import spend

MASK = "[REDACTED]"

Span = tuple[int, int]
compiled: Callable[..., re.Pattern[str]] = cache(re.compile)
AFTER_ESCAPE = r"(?<=\\[nrt])|(?<=\\u[0-9a-fA-F]{4})"
JSON_TOKEN = r'("(?:[^"\\]++|\\.)*+")(\s*+:\s*+)?|-?\d[\d.eE+-]*+'
MAX_PASSES = 5
decoder = json.JSONDecoder(parse_int=str, parse_float=str)


def word_set(words: str) -> frozenset[str]:
    return frozenset(words.split())


def with_masks(text: str, spans: list[Span]) -> str:
    """Replace each range of the text with a mask."""
    if MASK in text:  # so that a pattern that matches part of a mask changes nothing
        spans = spans + [mask.span() for mask in compiled(re.escape(MASK)).finditer(text)]
    spend(12 * len(spans))
    parts: list[str] = []
    done = 0
    for start, end in sorted(spans):
        if start >= done:
            # A number or object in JSON that stands inside other text becomes a string.
            key = compiled(r"""[^\\](\\*+["']): ?$""").search(text, max(start - 12, done), start)
            parts += (
                text[done:start],
                key[1] + MASK + key[1] if key and text[start] in "[{0123456789" else MASK,
            )
        done = max(done, end)
    return "".join(parts) + text[done:]


def json_with_masks(text: str, spans: list[Span]) -> str:
    """Masks what the spans cover of each string and number, and none of the punctuation between them."""
    spend(40 * len(spans) + 8 * (text.count(",") + text.count(":")))
    pending = sorted(spans, reverse=True)

    def masked_token(token: re.Match[str]) -> str:
        start, end = (token.start() + 1, token.end(1) - 1) if token[1] else token.span()
        inside = []
        while pending and pending[-1][0] < end:
            first, last = pending.pop()
            if min(last, end) > max(first, start):
                inside.append((max(first, start) - start, last - start))
        if not inside:
            return token[0]
        pending.append((end, start + max(last for _, last in inside)))
        clean = f'"{with_masks(text[start:end], inside)}"' if token[1] else ""
        return (clean if is_json(clean) else f'"{MASK}"') + (token[2] or "")

    return compiled(JSON_TOKEN).sub(masked_token, text)


def is_json(text: str) -> bool:
    if not text.lstrip().startswith(("{", "[", '"')):
        return False
    spend(len(text) / 64 + text.count(",") / 2)
    try:
        decoder.decode(text)
    except (ValueError, RecursionError):
        return False
    return True
