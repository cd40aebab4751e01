"""Finds secrets and personal data in text and masks them."""

import json
import re
from collections.abc import Callable, Iterable

import pydantic_core

from .labels import NAME_CHARACTERS, is_secret_key
from .masking import MASK, MAX_PASSES, is_json, json_with_masks, with_masks
from .personal import PERSONAL, may_hold_card, personal_spans
from .secrets import may_hold_secret, without_secrets
from .work import REST_WITHHELD, Meter, OverLimitError, current

__all__ = ["DEFAULT_KINDS", "KINDS", "MASK", "REST_WITHHELD", "Redactor", "is_secret_key"]


KINDS = ("secrets", "email", "phone", "card", "national_id")
DEFAULT_KINDS = frozenset({"secrets", "card"})
# The end of a text that was cut may hold a secret whose label, or whose other half, came after the cut.
_MARGIN = 1024
_SHORTEST_START = _MARGIN + 512


class Redactor:
    """A function from text to masked text. It raises if `custom` does, so the caller can withhold it."""

    __slots__ = ("_custom", "_is_default", "_patterns", "_personal", "_secrets")

    def __init__(
        self,
        kinds: Iterable[str],
        patterns: Iterable[re.Pattern[str]] = (),
        custom: Callable[[str], str] | None = None,
    ) -> None:
        chosen = set(kinds)
        if unknown := chosen.difference(KINDS):
            raise ValueError(f"cannot redact {min(unknown)!r}: the kinds are {', '.join(KINDS)}")
        self._secrets = "secrets" in chosen
        self._personal = [kind for kind in PERSONAL if kind in chosen]
        self._patterns = tuple(patterns)
        self._custom = custom
        self._is_default = chosen <= DEFAULT_KINDS and not self._patterns and custom is None

    def __call__(self, text: str) -> str:
        if meter := current.get(None):
            return self._within_limit(text, meter)
        if self._is_default:  # most texts hold nothing, and need no meter
            raw = text.encode("latin-1", "replace")
            if not (may_hold_secret(text, raw) or may_hold_card(raw)):
                return text
        token = current.set(meter := Meter(len(text)))
        try:
            return self._within_limit(text, meter)
        finally:
            current.reset(token)

    def _within_limit(self, text: str, meter: Meter) -> str:
        """Mask the whole text. If that takes too many steps, mask its start and withhold the rest."""
        end = len(text)
        while True:
            meter.start_text()
            try:
                if end == len(text):
                    return self._masked(text)
                return self._masked(_start_of(text, end))[:-_MARGIN].rstrip(NAME_CHARACTERS) + REST_WITHHELD
            except OverLimitError:
                meter.use_reserve()
                if end <= _SHORTEST_START or meter.left < _SHORTEST_START:
                    return REST_WITHHELD
                end = max(min(meter.reached, end - 1 if end == len(text) else end // 8), _SHORTEST_START)

    def _masked(self, text: str) -> str:
        if self._secrets:
            text = without_secrets(text)
        if self._personal or self._patterns:
            for _ in range(MAX_PASSES):
                masked = self._without_matches(text)
                if masked == text:
                    break
                text = without_secrets(masked) if self._secrets else masked
        if self._custom is None:
            return text
        result = self._custom(text)
        if not isinstance(result, str):
            raise TypeError(f"the redaction callable returned {type(result).__name__}, not str")
        return result

    def _without_matches(self, text: str) -> str:
        spans = [found.span() for pattern in self._patterns for found in pattern.finditer(text) if found[0]]
        for kind in self._personal:
            spans += personal_spans(text, kind)
        return (json_with_masks if is_json(text) else with_masks)(text, spans) if spans else text


def _start_of(text: str, end: int) -> str:
    """Cut a text. JSON is closed again, so that its strings are still read decoded."""
    if not is_json(text):
        return text[:end]
    try:
        start = pydantic_core.from_json(text[:end], allow_partial="trailing-strings")
    except (ValueError, TypeError):  # nested too deeply, or half a surrogate pair
        return ""
    return json.dumps(start, ensure_ascii=False, separators=(",", ":"))
