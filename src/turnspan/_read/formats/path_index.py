"""Finding the formats served at a path. Nearly every path has none, and its ending alone shows that."""

import re

from turnspan._read.formats.wire_format import WireFormat

# Plain text at the end of a pattern, and then perhaps a group of plain choices, which may be optional.
_PLAIN_END = re.compile(r"(?<![\w/:\\-])([\w/:-]*)(?:\((?:\?:)?([\w/:|-]+)\)(\?)?)?\$$")
_INNERMOST_GROUP = re.compile(r"\\.|\[[^\]]*\]|\([^()\[\\]*\)")


def endings_of(pattern: re.Pattern[str]) -> tuple[str, ...]:
    """Texts of which a matching path ends in one. The empty text, if the pattern does not plainly say."""
    outline, removed = pattern.pattern, 1
    while removed:
        outline, removed = _INNERMOST_GROUP.subn("", outline)
    found = _PLAIN_END.search(pattern.pattern)
    if found is None or "|" in outline or pattern.flags != re.UNICODE:
        return ("",)
    stem, choices, is_optional = found.groups("")
    return tuple(stem + choice for choice in choices.split("|") + [""] * bool(is_optional))


class PathIndex:
    """Some formats, with the endings of their paths."""

    def __init__(self, formats: list[WireFormat]) -> None:
        self.formats = list(formats)
        self._entries = [(endings_of(each.path), each) for each in formats]
        self._endings = tuple({ending for endings, _ in self._entries for ending in endings})

    def at(self, path: str) -> list[WireFormat]:
        if not path.endswith(self._endings):
            return []
        return [each for endings, each in self._entries if path.endswith(endings) and each.path.search(path)]
