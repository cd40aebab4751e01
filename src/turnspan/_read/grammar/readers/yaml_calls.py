"""Reads a call in a fence of YAML. It may as well be an answer, so the loop's next move decides."""

from textwrap import dedent
from typing import Any

from turnspan._base.lazy_patterns import lazy
from turnspan._read.grammar.call_reader import CallReader, Found, LabelledText, UnlabelledText
from turnspan._read.grammar.literals import read_value
from turnspan._read.grammar.readers.json_calls import read_decoded
from turnspan._read.grammar.reading import Reading

_KEY = lazy(r"(?m)^([^\W\d][\w -]{0,63}+):(?=\s|\Z)")
_BLOCK_MARK = lazy(r"[|>][+-]?(?:\s++#.*)?")
_COMMENT = lazy(r"(?:^|\s)#.*")
_ITEM = lazy(r"(?m)^-(?=\s)")
_CONSTANTS = {"true": True, "false": False, "null": None, "~": None, "": None}
_NAME_KEYS = frozenset({"action", "action_name", "tool", "tool_name", "tool_call", "tool_calls", "actions"})
_THOUGHT_KEYS = ("thought", "thinking", "reasoning", "plan", "reason", "why")
_DEEPEST = 4
_LONGEST_READ = 65_536


def _value(text: str, depth: int) -> Any:
    """What follows a key or a dash. Models write only a little of YAML, and any other is kept as text."""
    line, _, rest = text.partition("\n")
    line, rest = line.strip(), dedent(rest).strip("\n")
    if _BLOCK_MARK().fullmatch(line):
        return rest.rstrip() if line[0] == "|" else " ".join(rest.split())
    if line.startswith(('"', "'", "[", "{")) and (literal := read_value(text.strip())):
        return literal[0]
    if (line := _COMMENT().sub("", line).rstrip()) or not rest:
        if rest and not rest.startswith("#"):
            return " ".join([line, *rest.split()])
        number = read_value(line) if line.lstrip("-")[:1].isdigit() else None
        return number[0] if number and number[1] == len(line) else _CONSTANTS.get(line, line)
    return _collection(rest, depth + 1)


def _collection(text: str, depth: int) -> Any:
    """A block of keys or of dashes, with no indent."""
    if depth > _DEEPEST:
        return text
    if _ITEM().match(text):
        items = [dedent(f" {item}") for item in _ITEM().split(text)[1:]]
        return [_collection(item, depth + 1) if _KEY().match(item) else _value(item, depth) for item in items]
    _, *pieces = _KEY().split(text)
    return {key: _value(body, depth) for key, body in zip(pieces[::2], pieces[1::2], strict=True)} or text


def _read_labelled(call: LabelledText) -> Reading | None:
    if not call.body.startswith(("```yaml", "```yml")):
        return None
    return read_decoded(_collection(call.unfenced[:_LONGEST_READ], 0), call.offered, announced=True)


def _read_unlabelled(given: UnlabelledText) -> Found | None:
    fence = next((fence for fence in reversed(given.fences) if fence.language in ("yaml", "yml")), None)
    fields = fence and _collection(dedent(fence.body[:_LONGEST_READ]), 0)
    if fence is None or type(fields) is not dict or _NAME_KEYS.isdisjoint(fields):
        return None
    thoughts = [fields.pop(key) for key in _THOUGHT_KEYS if type(fields.get(key)) is str]
    reading = read_decoded(fields, given.offered, announced=True)
    if reading is None or not (reading.actions or reading.answer):
        return None
    reading.thought = "\n".join(thoughts) or None
    if reading.actions:
        reading.tentative, reading.answer = True, given.reply
    return reading, fence.start


READER = CallReader(labelled=_read_labelled, unlabelled=_read_unlabelled)
