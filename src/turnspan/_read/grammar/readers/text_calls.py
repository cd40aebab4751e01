"""Reads a call written as text: `name[x]`, `name(key="x")`, `name: x`, or a name with its input apart."""

import re
from collections.abc import Collection
from typing import Any

from turnspan._base.lazy_patterns import lazy
from turnspan._read.grammar.call_reader import CallReader, LabelledText
from turnspan._read.grammar.literals import read_arguments, read_value
from turnspan._read.grammar.reading import ParsedAction, Reading, finishes, from_actions, is_finish

_NAME = r"[^\W\d][\w.\-/]{0,127}+"
_CALL = lazy(rf"[`*\"']{{0,2}}+({_NAME}(?: (?i:answer))?)[`*\"']{{0,2}}+[ \t]*+")
_SPACED_NAME = lazy(rf"{_NAME}(?: [\w.\-/']{{1,40}}+){{0,7}}")
_INLINE_INPUT = lazy(r"[ ,;]\**(?:action[ _]?input|行动输入)\**[:：]\**", re.IGNORECASE)
_NO_ACTION = lazy(
    r"[`*\"'(\[]*+(?:none|n/a|null|no (?:further )?(?:action|tool)s?|无|无需\w*+)(?![\w\[(:]|-\w)",
    re.IGNORECASE,
)
# A text game's command, such as "open drawer 1". Capitals or "it" would suggest a plan in prose.
_COMMAND = lazy(
    r"(go|take|put|move|open|close|toggle|clean|heat|cool|slice|use|examine|look(?= a)|pick up|drop|teleport"
    r"|focus|pour|mix|activate|deactivate|connect|read|wait|craft|get|turn|switch|eat|dunk"
    r"|flush|disconnect|insert|unlock|enter|walk|find)"
    r"((?: (?!(?:it|some|my)\b)[a-zA-Z0-9/,()-]++){1,16})\.?"
)
_SEARCH = lazy(r"(?:search|lookup|calculate) (?!(?:for|the|an?|it|on|online)\b)")
_BLANK_LINE = lazy(r"\n\r?\n")
_PAUSE = lazy(r"\s\**PAUSE\**\.?[ \t\r]*(?:\n|$)")
_CUT_OBSERVATION = ("\nObserv", "\nObservation")
_MAX_NAME = 128


def declines_to_act(body: str, offered: Collection[str]) -> bool:
    """Whether the text after `Action:` says that there is none."""
    return body[:1] in "nN无`*\"'([" and body not in offered and _NO_ACTION().match(body) is not None


def trim(body: str) -> str:
    """Drops what loops and stop sequences leave after a call."""
    if "PAUSE" in body and (pause := _PAUSE().search(body)):
        body = body[: pause.start()]
    body = body.strip().removeprefix("> ").removesuffix("<end_action>").rstrip()
    if body.endswith(_CUT_OBSERVATION) or (body.endswith("\n```") and body.count("```") == 1):
        body = body[: body.rindex("\n")].rstrip()
    return body


def unfence(body: str) -> str:
    if not body.startswith("```"):
        return body
    inside = body.lstrip("`")
    close = inside.rfind("```")
    inside = inside if close < 0 else inside[:close]
    language, line_break, rest = inside.partition("\n")
    return (rest if line_break and (language.strip() or "text").isalnum() else inside).strip()


def read_input(body: str) -> Any:
    """JSON or a Python literal decoded, a quoted text unquoted, any other text as it is."""
    body = unfence(body)
    if body[:1] == "`" and body[-1] == "`" and body.count("`") == 2:
        body = body[1:-1]
    if body.startswith(("{", "[", '"', "'")) and (found := read_value(body)):
        value, end = found
        if end == len(body) or isinstance(value, dict):
            return value
    return body or None


def read_named_call(head: str, argument: str, offered: Collection[str]) -> ParsedAction | None:
    """The call made by `Action: head` with `Action Input: argument`."""
    name = head.partition("\n")[0].strip("`*\"'[] \t\r.").removesuffix("()")
    if not (name.isidentifier() or name in offered or _SPACED_NAME().fullmatch(name)):
        action = read_call(head, offered)
        if action is None:
            return None
        name = action.name
        if not argument:
            return action
    if name.count(" ") > 1 and name not in offered:
        # "Use the search tool" names a tool in a sentence.
        name = next((word for word in name.split() if word in offered), name)
    return ParsedAction(name, read_input(argument)) if len(name) <= _MAX_NAME else None


def read_call(body: str, offered: Collection[str]) -> ParsedAction | None:
    """The call at the start of `body`, or None if it is not one."""
    head = _CALL().match(body)
    if head is None:
        return None
    name, rest = head[1], body[head.end() :]
    opener = rest[:1]
    if opener == "[":
        inside = _enclosed(rest, "[", "]")
        if inside is None:
            return None
        if "] [" in inside and inside.index("]") < inside.index("["):
            return ParsedAction(name, f"[{inside}]")  # several arguments, as in WebArena
        decode = inside.startswith("{") and not is_finish(name)
        return ParsedAction(name, read_input(inside) if decode else inside or None)
    if opener == "(":
        return _function_call(name, rest)
    if opener in (":", "："):
        return ParsedAction(name, read_input(rest[1:].strip()))
    if opener == "{":
        return ParsedAction(name, read_input(rest))
    if opener in "\r\n":
        name, rest = name.rstrip("."), rest.strip()
        takes_rest = rest.startswith(("```", "{")) or finishes(name, offered)
        takes_rest = takes_rest or (name in offered and "\n" not in rest and not _BLANK_LINE().search(body))
        return ParsedAction(name, read_input(rest) if takes_rest else None)
    return _worded_call(name, rest, body, offered)


def _worded_call(name: str, rest: str, body: str, offered: Collection[str]) -> ParsedAction | None:
    line = body.partition("\n")[0].rstrip()
    if label := _INLINE_INPUT().search(line):
        return read_named_call(line[: label.start()].rstrip(",;"), body[label.end() :].strip(), offered)
    for tool in offered:
        if " " in tool and line.startswith(tool):
            action = read_call("tool" + body[len(tool) :], ("tool",))
            return action and ParsedAction(tool, action.input)
    if name in offered or is_finish(name) or (rest[0] in "\"'" and line.endswith(rest[0])):
        return ParsedAction(name, read_input(rest))
    if "_" in name or _SEARCH().match(line):
        return ParsedAction(name, read_input(rest.partition("\n")[0].strip()))
    command = _COMMAND().fullmatch(line)
    return None if command is None else ParsedAction(command[1], command[2].strip())


def _function_call(name: str, rest: str) -> ParsedAction | None:
    if arguments := read_arguments(rest, 1):
        positional, named, end = arguments
        if not positional:
            return ParsedAction(name, named or None)
        if not named and len(positional) > 1:
            return ParsedAction(name, positional)
        if not named and isinstance(positional[0], str | dict | list):
            return ParsedAction(name, positional[0])
        return ParsedAction(name, rest[1 : end - 1].strip())
    inside = _enclosed(rest, "(", ")")
    return None if inside is None else ParsedAction(name, inside)


def _enclosed(text: str, opener: str, closer: str) -> str | None:
    """What stands between the opener that starts `text` and its closer, which may be lines later."""
    line = text.partition("\n")[0]
    close = line.rfind(closer)
    if close < 0 or (line.count(opener) > line.count(closer) and text.endswith(closer)):
        close = text.rfind(closer)
    return None if close < 0 else text[1:close].strip()


def _read_labelled(call: LabelledText) -> Reading | None:
    action = read_call(call.unfenced, call.offered)
    if action is None or (action.input is None and call.is_heading(call.unfenced)):
        return None
    return from_actions([action], call.offered)


READER = CallReader(labelled=_read_labelled)
