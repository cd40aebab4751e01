"""Reads a call with no label, such as `search[x]`. Its name must be on offer or well known."""

from collections.abc import Collection

from turnspan._base.lazy_patterns import lazy
from turnspan._read.grammar.call_reader import CallReader, Found, UnlabelledText
from turnspan._read.grammar.literals import read_arguments
from turnspan._read.grammar.readers.text_calls import read_call
from turnspan._read.grammar.readers.xml_calls import read_xml_call
from turnspan._read.grammar.reading import ParsedAction, from_actions, is_finish

# The actions of the ReAct paper, WebShop and WebArena.
_CLASSIC = frozenset({"search", "lookup", "click", "think", "type", "hover", "scroll", "goto", "stop"})
_MAX_CALLS = 128

_HEAD = lazy(r"([^\W\d][\w.]{0,127}+)(?:\(| ?\[)")
_ANNOUNCEMENT = lazy(r"(?:tool|call|API-Request): (?=\[?[\w.]{1,128}+\()")
_SNAKE_CASE = lazy(r"[a-z]{1,32}+(?:_[a-z]{1,32}+){1,8}+")
_LISTED = lazy(r"[\[,]\s*+([\w.]{1,128}+)\(")


def _read_unlabelled(given: UnlabelledText) -> Found | None:
    """The call that ends the text, and where it starts."""
    text, offered = given.text.rstrip(), given.offered
    if text.endswith(">"):
        return _named_tag(text, offered)
    start = text.rfind("\n") + 1
    line = text[start:].strip()
    ticked = line.endswith("]```") and line.count("```") == 2
    if ticked:
        start = text.index("```", start)
        line = text[start:].strip("`")
    if not line.endswith(("]", ")")):
        return None
    if announced := _ANNOUNCEMENT().match(line):
        line = line[announced.end() :]
    if line[0] == "[":
        actions = _listed_calls(line, offered)
        return (from_actions(actions, offered), start) if actions else None
    head = _HEAD().match(line)
    if head is None:
        return None
    name = head[1]
    # "Search [1]" may be a sentence with a footnote.
    classic = line[-1] == "]" and name.lower() in _CLASSIC and (ticked or " " not in head[0])
    if not (announced or classic or name in offered or is_finish(name)):
        return None
    action = read_call(line, offered)
    return None if action is None else (from_actions([action], offered), start)


def _listed_calls(line: str, offered: Collection[str]) -> list[ParsedAction]:
    """Llama's `[first(a=1), second(b=2)]`."""
    actions: list[ParsedAction] = []
    position = 0
    while len(actions) < _MAX_CALLS and (head := _LISTED().match(line, position)):
        arguments = read_arguments(line, head.end())
        if arguments is None or not (head[1] in offered or arguments[1]):
            return []
        position = arguments[2]
        if action := read_call(line[head.start(1) : position], offered):
            actions.append(action)
    return actions if position == len(line) - 1 else []


def _named_tag(text: str, offered: Collection[str]) -> Found | None:
    """`<read_file><path>x</path></read_file>`, which may be an answer in XML unless the tool is on offer."""
    rest, _, name = text[:-1].rpartition("</")
    start = rest.rfind(f"<{name}>") if name in offered or _SNAKE_CASE().fullmatch(name) else -1
    if start < 0:
        return None
    action = read_xml_call(f' name="{name}"', rest[start + len(name) + 2 :].strip())
    if action is None or not (name in offered or isinstance(action.input, dict)):
        return None
    reading = from_actions([action], offered)
    if reading.actions and name not in offered:
        reading.tentative, reading.answer = True, text.strip()
    return reading, start


READER = CallReader(unlabelled=_read_unlabelled, marks=("[", "("))
