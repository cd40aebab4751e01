"""The hashes that name a text."""

import hashlib


def sha256(text: str) -> str:
    """The SHA-256 of the text's UTF-8 bytes, in hexadecimal."""
    return hashlib.sha256(text.encode()).hexdigest()


def outline(text: str) -> str:
    """The length of each word, to be hashed in place of a text that may not be shown.

    A text's own hash would confirm a guess at it, or at the PIN in a template that is known.
    """
    return ",".join([str(len(word)) for word in text.split()])
