"""Text from users, models and tools, made safe and short for a terminal."""

import re
import unicodedata

# C0 and C1 controls, line separators, bidirectional overrides and lone surrogates.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def harmless(text: str) -> str:
    """Spell out every character that could drive a terminal. Newlines and tabs stay."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str, columns: int) -> str:
    """Harmless text on one line, at most `columns` wide."""
    head = text[: columns * 8]
    line = harmless(" ".join(head.split()))
    used = 0
    for position, character in enumerate(line):
        used += 2 if unicodedata.east_asian_width(character) in "WF" else 1
        if used >= columns and position < len(line) - 1:
            return line[:position] + "…"
    return line if len(head) == len(text) else line + "…"


def counted(count: int, noun: str) -> str:
    """Return the number with its noun, as in "1 turn" and "1,200 turns"."""
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def duration(seconds: float) -> str:
    """Write a duration in the unit that suits its size."""
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    return f"{seconds:.1f} s" if seconds < 120 else f"{seconds / 60:.1f} min"


def dollars(amount: float) -> str:
    """Write an amount with enough decimals to show a cheap call."""
    if amount >= 1:
        return f"${amount:,.2f}"
    return f"${amount:.6f}" if 0 < amount < 0.001 else f"${amount:.4f}"
