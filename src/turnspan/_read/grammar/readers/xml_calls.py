"""Reads a call whose name or arguments are themselves tags."""

import re
from typing import Any

from turnspan._base.lazy_patterns import lazy
from turnspan._read.grammar.call_reader import CallReader, LabelledText
from turnspan._read.grammar.readers.text_calls import read_input
from turnspan._read.grammar.reading import ParsedAction, Reading, from_actions

_MAX_ARGUMENTS = 128
_NAME_ATTRIBUTE = lazy(r"""^=["']?([\w.\-/]++)|\b(?:name|tool)=["']([^"']++)""")
_CALL_OPENER = lazy(r"<(?:function|invoke)([ =][^<>\n]{1,200}+)>")
_ELEMENT = lazy(r"<([A-Za-z_][\w-]{0,63}+)([ =][^<>\n]{0,200}+)?>", re.ASCII)
_NAME_ELEMENTS = ("tool_name", "name", "tool")
_INPUT_ELEMENTS = ("arguments", "parameters", "args", "input", "tool_input", "action_input")


def read_xml_call(attributes: str, body: str) -> ParsedAction | None:
    """The call in a tag with these attributes and this body, or None if neither names a tool in markup."""
    if opener := _CALL_OPENER().match(body):
        attributes = opener[1]
        body = body[opener.end() :].removesuffix("</function>").removesuffix("</invoke>").strip()
    if name := _named(attributes):
        return ParsedAction(name, _arguments(body))
    name, key_tag, pairs = body.partition("<arg_key>")
    if key_tag and name.strip().isidentifier():
        texts = [text for _, text in _elements(key_tag + pairs)]
        return ParsedAction(name.strip(), dict(zip(texts[::2], map(read_input, texts[1::2]), strict=False)))
    if not body.startswith("<"):
        return None
    elements = dict(_elements(body))
    name = next((elements.pop(key) for key in _NAME_ELEMENTS if key in elements), "")
    if not name:
        return None
    argument = next((elements[key] for key in _INPUT_ELEMENTS if key in elements), None)
    return ParsedAction(name, elements or None if argument is None else _arguments(argument))


def _named(attributes: str | None) -> str:
    found = _NAME_ATTRIBUTE().search(attributes) if attributes else None
    return (found[1] or found[2]) if found else ""


def _arguments(body: str) -> Any:
    if body.startswith("<") and (elements := _elements(body)):
        return {key: read_input(text) if text.startswith(("{", "[")) else text for key, text in elements}
    return read_input(body)


def _elements(body: str) -> list[tuple[str, str]]:
    elements: list[tuple[str, str]] = []
    position = 0
    while len(elements) < _MAX_ARGUMENTS and (opener := _ELEMENT().search(body, position)):
        position = body.find(f"</{opener[1]}>", opener.end())
        if position < 0:
            position = len(body)
        elements.append((_named(opener[2]) or opener[1], body[opener.end() : position].strip()))
    return elements


def _read_labelled(call: LabelledText) -> Reading | None:
    tag = call.section
    if tag.attributes is None:
        return None
    is_search = tag.name == "search"  # the tag is the tool
    action = (
        ParsedAction("search", read_input(call.body))
        if is_search
        else read_xml_call(tag.attributes, call.body)
    )
    return None if action is None else from_actions([action], call.offered)


READER = CallReader(labelled=_read_labelled)
