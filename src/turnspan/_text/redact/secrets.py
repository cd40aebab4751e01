"""Masks the secrets in a text. Strings inside JSON are decoded first."""

import json
from collections.abc import Iterator

from .commands import option_spans
from .labelled import labelled_spans
from .labels import stem_patterns, stem_positions
from .masking import MASK, MAX_PASSES, Span, compiled, is_json, json_with_masks, with_masks
from .shapes import key_block_spans, may_hold_shape, shaped_spans
from .values import HEAD
from .work import current, spend

_MAX_NESTING = 5
_OPENING_DASH = r"""-(?:(?<![^\s"']-)[A-Za-z-]|----B)"""  # of an option, or of a private key
# An escape can hide a secret from a scan of JSON, and a dash can open one.
_SUSPECT = r"""[\\-](?:(?<=\\)|(?<![^\s"']-)|----B)[^"]*+"""
_SHORTEST_KEY = 20
_LONG_STRING = 96
_SHORT_TEXT = 1024  # longer texts skip the quick test, which would often mean scanning twice
_LONG_TEXT = 8192
_MASKED_VALUE = r"""[\w.-]{0,40}+[\\"']{0,8}+ ?[:=] ?(?:\[REDACTED\](?![^\s,;&])|(\\*+["'])\[REDACTED\]\1)"""


def may_hold_secret(text: str, raw: bytes) -> bool:
    """False if the text is short and has nothing that `_scan` looks for. `raw` is the text in Latin-1."""
    if len(text) > _SHORT_TEXT or may_hold_shape(text, raw):
        return True
    lower = raw.lower()
    for first, pattern in stem_patterns():
        if first in lower and pattern.search(lower):
            return True
    return "-" in text and compiled(_OPENING_DASH).search(text) is not None


def without_secrets(text: str, depth: int = 0) -> str:
    """Mask every secret in the text."""
    known = current.get().clean
    if text in known or (len(text) < _SHORTEST_KEY and text.isascii() and text.replace("_", "").isalnum()):
        return known.get(text, text)
    clean = text
    # Masking one secret can change how the text around it reads.
    for done in range(MAX_PASSES):
        before, clean = clean, _masked_once(clean, depth, is_again=done > 0)
        if clean == before:
            known[clean] = clean
            break
    known[text] = clean
    return clean


def _masked_once(text: str, depth: int, *, is_again: bool) -> str:
    # Most short texts hold nothing, which a scan shows soonest. A long one of JSON is not scanned twice.
    scan = _scan(text, is_again=is_again) if len(text) < _LONG_TEXT else None
    if scan and not any(scan):
        return text
    if depth < _MAX_NESTING and is_json(text):
        return _json_masked_once(text, depth)
    spans, positions, has_option = scan or _scan(text, is_again=is_again)
    if is_again:
        positions = [position for position in positions if _needs_second_reading(text, position)]
    if has_option:
        spans += _option_and_block_spans(text)
    if positions:
        spans += labelled_spans(text, positions)
    return with_masks(text, spans) if spans else text


def _scan(text: str, *, is_again: bool = False) -> tuple[list[Span], list[int], bool]:
    """The secrets that need no label, the positions of what may be labels, and whether it has an option."""
    raw = text.encode("latin-1", "replace")  # one byte for each character, so that positions carry over
    has_option = "-" in text and compiled(_OPENING_DASH).search(text) is not None
    return shaped_spans(text, raw, is_again=is_again), stem_positions(raw), has_option


def _option_and_block_spans(text: str) -> list[Span]:
    return key_block_spans(text) + list(option_spans(text))


def _needs_second_reading(text: str, position: int) -> bool:
    """Whether a label needs reading again: a mask is near it, and is not its own value."""
    spend(5)
    is_near = text.find(MASK, max(position - HEAD, 0), position + 2 * HEAD) >= 0
    return is_near and not compiled(_MASKED_VALUE).match(text, position)


def _json_masked_once(text: str, depth: int) -> str:
    """Mask the values that follow a secret key or option, and then the secrets inside each string."""
    outline = _outline(text)
    spans, positions, has_option = _scan(outline)
    masked, unmasked = text, [at for at in positions if not compiled(_MASKED_VALUE).match(text, at)]
    if keyed := list(labelled_spans(text, unmasked, only_keys=True)):
        masked = with_masks(text, keyed)
        masked = masked if is_json(masked) else json_with_masks(text, keyed)
    if (has_option or "PRIVATE KEY" in text) and (options := _option_and_block_spans(masked)):
        masked = json_with_masks(masked, options)
    if masked != text:
        outline = _outline(masked)
        spans, positions, has_option = _scan(outline)
    positions += [start for start, _ in spans]
    positions += [found.start() for found in compiled(_SUSPECT).finditer(outline)]
    return _with_strings_masked(masked, _strings_at(outline, sorted(positions)), depth + 1)


def _outline(text: str) -> str:
    """Hide JSON's escaped quotes, and blank its long strings, which are scanned once they are decoded."""
    spend(text.count('"') / 2)
    pieces = text.replace("\\\\", "\\_").replace('\\"', "\\_").split('"')
    return '"'.join([piece if len(piece) < _LONG_STRING else "\\".ljust(len(piece)) for piece in pieces])


def _strings_at(outline: str, positions: list[int]) -> Iterator[Span]:
    """Find the strings of JSON that hold these positions."""
    end = 0
    for position in positions:
        if position >= end and outline.count('"', end, position) % 2:
            start, end = outline.rindex('"', end, position), outline.index('"', position) + 1
            yield start, end
        end = max(end, position)


def _with_strings_masked(text: str, strings: Iterator[Span], depth: int) -> str:
    parts: list[str] = []
    meter, done = current.get(), 0
    offset = meter.offset
    for start, end in strings:
        spend(10 + (end - start) / 64, start)
        written = text[start:end]
        string = json.loads(written) if "\\" in written else written[1:-1]
        meter.offset = offset + start
        clean = without_secrets(string, depth)
        meter.offset = offset
        if clean != string:
            parts += text[done:start], json.dumps(clean, ensure_ascii=written.isascii())
            done = end
    return "".join(parts) + text[done:]
