"""What counts as a tag, and how the tags of nested blocks add up."""

import re
from collections.abc import Iterable

MOST_TAGS = 32
Tags = tuple[tuple[str, str], ...]
_KEY = re.compile(r"[\w.-]{1,64}", re.ASCII)


def is_tag_key(key: object) -> bool:
    """Whether this can name a tag: up to 64 ASCII letters, digits, `_`, `.` or `-`."""
    return isinstance(key, str) and _KEY.fullmatch(key) is not None


def joined(outer: Iterable[tuple[str, str]], inner: Iterable[tuple[str, str]]) -> Tags:
    """The tags of both, with the inner value for a key that both have."""
    return tuple({**dict(outer), **dict(inner)}.items())
