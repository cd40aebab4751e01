"""Finds secrets and personal data in text and masks them."""

import re
from collections.abc import Callable, Iterable

from .labels import is_secret_key
from .masking import MASK, MAX_PASSES, is_json, json_with_masks, with_masks
from .personal import PERSONAL, personal_spans
from .secrets import without_secrets

__all__ = ["KINDS", "MASK", "Redactor", "is_secret_key"]


KINDS = ("secrets", "email", "phone", "card", "national_id")


class Redactor:
    """A function from text to masked text. It raises if `custom` does, so the caller can withhold it."""

    __slots__ = ("_custom", "_patterns", "_personal", "_secrets")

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

    def __call__(self, text: str) -> str:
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
