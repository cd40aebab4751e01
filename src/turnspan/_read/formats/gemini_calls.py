"""Joining a function call whose arguments Gemini streams, each value under its JSON path."""

import re
from typing import Any

from turnspan._read.formats.wire import Body, string

_STEP = re.compile(r"""\.([^.\[]+)|\['([^']*)'\]|\["([^"]*)"\]|\[(\d{1,9})\]""")
_DEEPEST_PATH = 32


def arguments(pieces: list[Body]) -> Body:
    """The arguments that these `partialArgs` add up to. A text may come in several pieces."""
    by_path: dict[str, list[Body]] = {}
    for piece in pieces:
        by_path.setdefault(string(piece.get("jsonPath")) or "", []).append(piece)
    found: Body = {}
    for path, given in by_path.items():
        texts = [piece["stringValue"] for piece in given if type(piece.get("stringValue")) is str]
        value = "".join(texts) if texts else given[-1].get("numberValue", given[-1].get("boolValue"))
        steps = [int(index) if index else "".join(names) for *names, index in _STEP.findall(path)]
        if len(steps) <= _DEEPEST_PATH:
            _put(found, steps, value)
    return found


def _put(holder: Any, steps: list[str | int], value: Any) -> None:
    """Set the value at a path, unless the path does not fit what is there."""
    for at, step in enumerate(steps, 1):
        new = value if at == len(steps) else [] if type(steps[at]) is int else {}
        if type(holder) is dict and type(step) is str:
            holder = holder.setdefault(step, new)
        elif type(holder) is list and type(step) is int and step <= len(holder):
            if step == len(holder):
                holder.append(new)
            holder = holder[step]
        else:
            return
