"""The hashes that name a text."""

import hashlib


def sha256(text: str) -> str:
    """The SHA-256 of the text's UTF-8 bytes, in hexadecimal."""
    return hashlib.sha256(text.encode()).hexdigest()


def outline(text: str) -> str:
    """The length of each word, to be hashed in place of a text that may not be shown.

    A hash of the text itself would let someone check a guess, such as a PIN in a known template.
    """
    return ",".join([str(len(word)) for word in text.split()])
