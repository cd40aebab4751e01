"""Whether one text quotes another, however the loop has laid out its copy."""

import re
from itertools import islice

from turnspan._turns.history import LONGEST_QUOTED

# A loop that parses a reply and prints it again chooses its own quotes, brackets and numbering.
_PHRASE = re.compile(r"""[^\W\d_][^\n"'`\\<>{}\[\]*|]*""")
_SHORTEST_PHRASE = 12  # in bytes, since a Chinese character says more than a letter
_MOST_PHRASES = 24


def phrases(text: str) -> list[str]:
    """The stretches of a text that would survive its being printed again, and are too long for chance."""
    found = (match[0].strip(" \t\r,.:;") for match in _PHRASE.finditer(text, 0, LONGEST_QUOTED))
    long = (phrase for phrase in found if len(phrase.encode(errors="replace")) >= _SHORTEST_PHRASE)
    return list(islice(long, _MOST_PHRASES))


def share_quoted(source: str, text: str, before: str = "") -> float:
    """The share of the source's phrases that `text` has, and has more often than `before` did."""
    if source.strip() and source.strip() == text.strip()[:LONGEST_QUOTED]:
        return 1.0
    found = phrases(source)
    quoted = [phrase for phrase in found if phrase in text and text.count(phrase) > before.count(phrase)]
    return sum(map(len, quoted)) / sum(map(len, found)) if found else 0.0


def after_quotation(source: str, text: str) -> str:
    """What follows the line of `text` in which its last quotation of the source ends."""
    whole = source.strip()
    pieces = [whole] if whole and whole in text else phrases(source)
    ends = [at + len(piece) for piece in pieces if (at := text.rfind(piece)) >= 0]
    return text[max(ends) :].partition("\n")[2] if ends else ""


def has_whole(text: str, part: str) -> bool:
    """Whether the text has the part, and not just a longer one: `order 12` does not have `order 1`."""
    at = text.find(part)
    return at >= 0 and not (part[-1:].isalnum() and text[at + len(part) : at + len(part) + 1].isalnum())
