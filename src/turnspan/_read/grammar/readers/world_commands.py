"""Reads a reply such as `go to desk 1`, which is a command in a text game but may also be an answer."""

from turnspan._base.lazy_patterns import lazy
from turnspan._read.grammar.call_reader import CallReader
from turnspan._read.grammar.readers.text_calls import read_command
from turnspan._read.grammar.reading import Reading

_NUMBERED_THING = lazy(r"[a-z]{3} \d\d?$")


def _read_unmarked(text: str) -> Reading | None:
    line = text.strip().removeprefix("> ")
    if len(line) < 80 and line[-1:].isdigit() and _NUMBERED_THING().search(line):
        action = read_command(line)
        if action and not action.input.isdigit():
            return Reading("action", actions=[action], answer=text, tentative=True)
    return None


READER = CallReader(unmarked=_read_unmarked)
