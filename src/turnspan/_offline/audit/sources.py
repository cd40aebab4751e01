"""What a run has been told so far, indexed so that a look-up does not grow with the run."""

import re
from collections.abc import Iterator

CJK = "\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
TOKEN = re.compile(r"[A-Za-z0-9]++(?:[-_][A-Za-z0-9]++)*+")
EMAIL = re.compile(r"(?<![\w.+-])[\w.+-]{1,64}+@[\w-]{1,63}+(?:\.[\w-]{1,63}+){1,8}+", re.ASCII)
NUMBER = r"\d++(?:[.,]\d++)*+"

_NUMBER = re.compile(NUMBER, re.ASCII)
_PIECE = re.compile(r"[a-z]++|[0-9]++")
_WORD = re.compile(rf"[{CJK}]|[^\W_{CJK}]++")
_ESCAPE = re.compile(r"\\++(?:u([0-9a-fA-F]{4})|[nrt])?")
_LONGEST_NUMBER = 24
_RECENT_NUMBERS = 16


def unescaped(text: str) -> str:
    """Decode the escapes in a tool's JSON, which the model reads through."""
    return _ESCAPE.sub(lambda match: chr(int(match[1], 16)) if match[1] else " ", text)


def readings(written: str) -> set[float]:
    """Return the values that digits may stand for: `1,250` is 1250 in English and 1.25 in German."""
    if len(written) > _LONGEST_NUMBER:
        return set()
    if written.isdigit():
        return {float(written)}
    found = set()
    for grouping, point in (",.", ".,"):
        whole, _, fraction = written.partition(point)
        groups = whole.split(grouping)
        if (len(groups) == 1 or len(groups[-1]) == 3) and (fraction or "0").isdigit():
            found.add(round(float(f"{''.join(groups)}.{fraction}"), 2))
    return found


def phrases(text: str) -> Iterator[int]:
    """Yield a hash of each three words in a row."""
    words = _WORD.findall(text.casefold())
    return map(hash, zip(words, words[1:], words[2:], strict=False))


class Sources:
    """The ids, numbers and phrases in everything that a run has been told so far."""

    def __init__(self) -> None:
        self._tokens: set[str] = set()
        self._numbers: set[float] = set()
        self._recent: dict[float, None] = {}
        self._phrases: set[int] = set()
        self._unphrased: list[str] = []  # most runs quote nothing, so this index waits until one does

    def add(self, text: str) -> None:
        text = unescaped(text)
        self._unphrased.append(text)
        lowered = text.lower()
        for token in set(TOKEN.findall(lowered)) - self._tokens:
            self._tokens.add(token)
            if not token.isalpha():
                self._tokens.update(re.split("[-_]", token), _PIECE.findall(token))
        if "@" in text:
            self._tokens.update(EMAIL.findall(lowered))
        for written in _NUMBER.findall(text):
            # Commas may also part the items of a list, or the cells of a row.
            for item in {written, *written.split(",")}:
                for value in readings(item):
                    self.add_number(value)

    def add_number(self, value: float) -> None:
        self._numbers.add(value)
        self._recent.pop(value, None)
        self._recent[value] = None
        if len(self._recent) > _RECENT_NUMBERS:
            del self._recent[next(iter(self._recent))]

    def has_id(self, identifier: str) -> bool:
        """True if the id was seen. `ORD-1234` counts where only `order 1234` was said."""
        lowered = identifier.lower()
        if lowered in self._tokens:
            return True
        if EMAIL.fullmatch(lowered):
            return False
        pieces = [piece for token in TOKEN.findall(lowered) for piece in re.split("[-_]", token)]
        numbered = [piece for piece in pieces if not piece.isalpha()]
        return all(piece in self._tokens or self._has_parts(piece) for piece in numbered or pieces)

    def _has_parts(self, piece: str) -> bool:
        """True if a piece's letters and digits were seen apart, as `HAT 136` for `HAT136`."""
        parts = _PIECE.findall(piece)
        return len(parts) == 2 and self._tokens.issuperset(parts)

    def has_number(self, value: float) -> bool:
        return value in self._numbers

    def has_amount(self, value: float) -> bool:
        """True if it was seen as it is, in cents or rounded, or is one step from the latest numbers."""
        if value == 0 or not self._numbers.isdisjoint((value, round(value * 100), value / 100)):
            return True
        recent = self._recent
        for known in recent:
            if round(known) == value or (
                value >= 1000 and abs(known - value) <= value / 20 and _is_round(value)
            ):
                return True
            others = [value - known, value + known]
            if known:
                others += [value / known, value * known, value / known * 100]
            if any(round(other, 2) in recent for other in others):
                return True
        return False

    def has_quotation(self, quotation: str) -> bool:
        """True if half of the quotation's phrases were seen, since it may be trimmed or reworded."""
        while self._unphrased:
            self._phrases.update(phrases(self._unphrased.pop()))
        wanted = set(phrases(quotation))
        return 2 * len(wanted & self._phrases) >= len(wanted)


def _is_round(value: float) -> bool:
    return float(f"{value:.2g}") == value
