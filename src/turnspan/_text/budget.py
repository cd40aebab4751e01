"""How much content one run may put in its trace."""

from typing import Any

from turnspan._model import names
from turnspan._model.entries import Attributes
from turnspan._text.fit import CONTENT_BYTES, byte_length, fit

# With the numbers, names and hashes of 1,000 turns, this stays under Tempo's 5 MB for a trace.
DEFAULT_BYTES = 1_200_000
_EVENT_TEXTS = (names.EXCEPTION_MESSAGE, names.EXCEPTION_STACKTRACE, names.FLAG_REASON)


class Budget:
    """The bytes of content that one trace may still carry.

    `gen_ai.*` content stops at two thirds, which leaves the rest to the searchable turn text.
    """

    __slots__ = ("_ceiling", "_limit", "_used")

    def __init__(self, limit: int = DEFAULT_BYTES, ceiling: int = CONTENT_BYTES) -> None:
        self._limit = limit
        self._ceiling = ceiling
        self._used = 0

    def spend(self, content: dict[str, Any], *, exempt: bool = False) -> Attributes:
        """Cut one span's content into attributes, and count it. `exempt` content is kept past the limit."""
        exported: Attributes = {}
        for name, whole in content.items():
            limit = self._limit if name.startswith("react.") else self._limit * 2 // 3
            if self._used < limit or exempt:
                exported[name] = text = fit(name, whole, self._ceiling)
                self._used += len(text) if text.isascii() else byte_length(text)
            else:
                exported[names.CONTENT_DROPPED] = True
        return exported

    def spend_on_text(self, text: str) -> str:
        """Count the text and give it back, or give "" if the budget is spent."""
        if self._used >= self._limit:
            return ""
        self._used += byte_length(text)
        return text

    def spend_on_event(self, attributes: Attributes) -> Attributes:
        """Count an event's free text, and leave it out if the budget is spent."""
        return {
            name: value
            for name, value in attributes.items()
            if name not in _EVENT_TEXTS or self.spend_on_text(str(value))
        }
