"""Masks the secrets in a text, and reads JSON's strings decoded."""

import json
import re

from .commands import option_spans
from .labelled import labelled_spans
from .labels import has_label, stem_positions
from .masking import JSON_TOKEN, MAX_PASSES, Span, compiled, is_json, json_with_masks, with_masks
from .shapes import key_block_spans, shaped_spans

_MAX_NESTING = 5
_OPENING_DASH = r"""-(?:(?<![^\s"']-)[A-Za-z-]|----B)"""  # of an option, or of a private key
_SHORTEST_STRING = len('"pw=x"')


def without_secrets(text: str, depth: int = 0) -> str:
    """Mask every secret in the text."""
    # Masking one secret can change how the text around it reads.
    for _ in range(MAX_PASSES):
        spans, positions = _scan(text)
        if not spans and not positions:
            break
        before = text
        # A string of JSON may read otherwise once it stands alone, so a label is reason enough to look.
        if depth < _MAX_NESTING and (spans or has_label(text, positions)) and is_json(text):
            text = _strings_without_secrets(_structure_without_secrets(text, positions), depth + 1)
        elif spans:
            text = with_masks(text, spans)
        if text == before:
            break
    return text


def _scan(text: str) -> tuple[list[Span], list[int]]:
    """The spans of the secrets, and the positions of what may be labels."""
    raw = text.encode("latin-1", "replace")  # one byte for each character, so that positions carry over
    spans = shaped_spans(text, raw)
    if positions := stem_positions(raw):
        spans += labelled_spans(text, positions)
    if "-" in text and compiled(_OPENING_DASH).search(text):
        spans += key_block_spans(text)
        spans += option_spans(text)
    return spans, positions


def _structure_without_secrets(text: str, positions: list[int]) -> str:
    """Mask the JSON values that another string marks: a key, an option, or a private key's first line."""
    spans = list(labelled_spans(text, positions, only_keys=True))
    if spans:
        masked = with_masks(text, spans)
        text = masked if is_json(masked) else json_with_masks(text, spans)
    spans = key_block_spans(text) + list(option_spans(text))
    return json_with_masks(text, spans) if spans else text


def _strings_without_secrets(text: str, depth: int) -> str:
    """Mask within each string of JSON, and keep the layout of the rest."""

    def masked(token: re.Match[str]) -> str:
        if not token[1] or len(token[1]) < _SHORTEST_STRING:
            return token[0]
        string = json.loads(token[1]) if "\\" in token[1] else token[1][1:-1]
        clean = without_secrets(string, depth)
        if clean == string:
            return token[0]
        return json.dumps(clean, ensure_ascii=token[1].isascii()) + (token[2] or "")

    return compiled(JSON_TOKEN).sub(masked, text)
