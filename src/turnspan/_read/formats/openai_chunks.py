"""Joining the chunks of a streamed Chat Completions or Completions reply."""

import re
from itertools import groupby
from typing import Any

from turnspan._read.formats import wire
from turnspan._read.formats.wire import Body, count, dicts, mapping, string

# Fields whose text arrives in pieces to be joined. Any other field keeps its last value.
_GROWING = frozenset({"text", "thinking", "summary", "refusal", "transcript", "data"})
_PROSE = ("text", "thinking", "refusal", "reasoning.text", "reasoning.summary")
_PADDING = re.compile(rb',"obfuscation":"\w*"(?=\}\n\n)')  # OpenAI's, which hides a chunk's length
_INSIDE_STRING = rb'[^"\\\0-\37]*(?:\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4})[^"\\\0-\37]*)*'
# Frames in a row that each hold one piece of a text, or of a call's arguments, and differ in nothing else.
_ALIKE = re.compile(
    rb'(?<=\n\n)(?P<before>data: \{[^{\n]*"choices": ?\[\{"index": ?\d+, ?"delta": ?\{"(?:content|'
    rb'reasoning_content|(?P<call>tool_calls)": ?\[\{"index": ?\d+, ?"function": ?\{"arguments)": ?")%b'
    rb'(?P<after>"(?(call)\}\}\])\}[^{\n]*\n\n)(?:(?P=before)%b(?P=after))+' % ((_INSIDE_STRING,) * 2)
)


def join_alike(frames: bytes) -> bytes:
    """Make one frame of each row of like frames, in a fraction of the time that parsing them all takes."""
    frames = _PADDING.sub(b"", frames).decode(errors="replace").encode()  # or a bad byte would spoil its row
    return _ALIKE.sub(lambda row: row[0].replace(row["after"] + row["before"], b""), b"\n\n" + frames)


def _joined(pieces: list[Any]) -> Any:
    """One field's value from its pieces, which are texts, objects, or lists of parts among texts."""
    if all(type(piece) is str for piece in pieces):
        return "".join(pieces)
    if all(type(piece) is dict for piece in pieces):
        return _merged(pieces)
    if not any(type(piece) is list for piece in pieces):
        return pieces[-1]
    parts: list[Any] = []
    for piece in pieces:
        parts += piece if type(piece) is list else [{"type": "text", "text": wire.as_text(piece)}]
    joined: list[Any] = []
    for key, group in groupby(parts, _prose_key):
        alike = list(group)
        joined += alike if key is None else [_merged(alike)]
    return joined


def _prose_key(part: Any) -> tuple[Any, Any] | None:
    """What the pieces of one text have in common. None for a part that comes whole, such as a citation."""
    kind = mapping(part).get("type")
    return (kind, part.get("index")) if kind in _PROSE else None


def _merged(objects: list[Body]) -> Body:
    merged: Body = {}
    for key in dict.fromkeys(key for each in objects for key in each):
        values = [each[key] for each in objects if key in each]
        filled = list(filter(None, values)) or values[-1:]
        merged[key] = _joined(filled) if key in _GROWING else filled[-1]
    return merged


class _Call:
    """One tool call, as far as it has come."""

    def __init__(self) -> None:
        self.id: Any = None
        self.name = ""
        self._kind = "function"
        self._input: list[str] = []
        self._rest: Body = {}  # such as a signature, which the loop must send back

    def add(self, fragment: Body) -> None:
        self.id = fragment.get("id") or self.id
        if not wire.is_blank(fragment.get("custom")):
            self._kind = "custom"
        named = mapping(fragment.get(self._kind))
        if (name := string(named.get("name"))) and name != self.name:
            self.name += name
        if given := named.get(self._input_key):
            self._input.append(wire.as_text(given))
        rest = wire.without(fragment, "index", "id", "type", "function", "custom")
        self._rest.update({key: value for key, value in rest.items() if value})

    @property
    def _input_key(self) -> str:
        return "input" if self._kind == "custom" else "arguments"

    def named_input(self) -> Body:
        return {"name": self.name, self._input_key: "".join(self._input)}

    def body(self) -> Body:
        return {"id": self.id, "type": self._kind, self._kind: self.named_input(), **self._rest}


class _Choice:
    """One choice of a streamed reply, as far as it has come."""

    def __init__(self) -> None:
        self.finish_reason: Any = None
        self._fields: dict[str, list[Any]] = {}
        self._texts: list[str] = []  # of the older Completions
        self._calls: list[_Call] = []
        self._by_index: dict[int | None, _Call] = {}
        self._function: _Call | None = None

    def add(self, choice: Body) -> None:
        self.finish_reason = choice.get("finish_reason") or self.finish_reason
        has_delta = False
        for key, value in mapping(choice.get("delta")).items():
            if not value or key == "role" or (type(value) is not str and wire.is_blank(value)):
                continue
            has_delta = True
            if key == "tool_calls":
                for fragment in dicts(value):
                    self._call_for(fragment).add(fragment)
            elif key == "function_call":
                self._function = self._function or _Call()
                self._function.add({"function": value})
            else:
                self._fields.setdefault(key, []).append(value)
        if not has_delta and type(choice.get("text")) is str:  # some servers send each token both ways
            self._texts.append(choice["text"])

    def _call_for(self, fragment: Body) -> _Call:
        index, call_id = count(fragment.get("index")), fragment.get("id")
        call = self._by_index.get(index)
        if index is None and call_id:
            call = next((known for known in self._calls if known.id == call_id), call)
        named_again = index is None and not call_id and mapping(fragment.get("function")).get("name")
        if call is None or (call_id and call.id and call_id != call.id) or (named_again and call.name):
            self._calls.append(call := _Call())
        self._by_index[index] = call
        return call

    def body(self, index: int) -> Body:
        message: Body = {key: _joined(pieces) for key, pieces in self._fields.items()}
        if self._calls:
            message["tool_calls"] = [call.body() for call in self._calls]
        if self._function is not None:
            message["function_call"] = self._function.named_input()
        head, text = {"index": index, "finish_reason": self.finish_reason}, "".join(self._texts)
        if self._texts and not message:
            return {**head, "text": text}
        return {**head, "message": {"role": "assistant", **({"content": text} if text else {}), **message}}


class ChunkAccumulator:
    """Joins a stream's chunks into a completion."""

    def __init__(self) -> None:
        self._head: Body = {}
        self._choices: dict[int, _Choice] = {}
        self._inner_usage: Body = {}

    @property
    def complete(self) -> bool:
        return bool(self._choices) and all(choice.finish_reason for choice in self._choices.values())

    def add(self, event: Body) -> bool:
        for key, value in event.items():
            if key == "choices":
                for choice in dicts(value):
                    index = count(choice.get("index")) or 0
                    (self._choices.get(index) or self._choices.setdefault(index, _Choice())).add(choice)
                    self._inner_usage = mapping(choice.get("usage")) or self._inner_usage
            elif value and not (type(value) is dict and key in self._head and wire.is_blank(value)):
                self._head[key] = value  # some servers repeat running totals, so keep the last
        return wire.error_of(self._head) is not None

    def body(self) -> Body:
        body = {**self._head, "choices": [self._choices[at].body(at) for at in sorted(self._choices)]}
        inner = self._inner_usage or mapping(self._head.get("x_groq")).get("usage")
        return {**body, "usage": inner} if inner and wire.is_blank(body.get("usage")) else body
