"""Reads an action that is written in no known grammar, but in a form that the prompt teaches."""

import re
from collections.abc import Collection, Iterator
from itertools import islice
from typing import Any, NamedTuple

from turnspan._base.lazy_patterns import lazy
from turnspan._read.grammar.literals import read_value
from turnspan._read.grammar.reading import ParsedAction

_NEARBY = 200  # how near to a form, in characters, the prompt must mention tools or commands
_MOST_TRIED = 16
_LAST_LINES = 12
_ACTING = lazy(
    r"(?<![a-z])(?:run|exec|shell|bash|tool|command|cmd|search|call|invoke|query|sql|look ?up|function"
    r"|action|terminal|interpreter|calculat|repl(?![a-z]))|工具|命令|执行|调用|搜索",
    re.IGNORECASE,
)
_NOT_AN_ACTION = lazy(
    r"final|answer|done|finish|complete|result|respon|reply|message|summar|output|observ|think|thought"
    r"|reason|plan|note|step|analy|expla|question|user|assistant|example|source|cit[ea]|score|json|ya?ml"
    r"|text|markdown|csv|http",
    re.IGNORECASE,
)
_ANY_TOOL = lazy(r"(?:use|call|run|invoke)?[_-]?(?:tool|function|action)?[_-]?(?:call|use|name)?", re.I)
_TAG = lazy(r"(?m)^[ \t]*+(<([A-Za-z][\w-]{1,31}+))(?: [^<>\n]{0,200}+)?>|(<([A-Za-z][\w-]{1,31}+))>")
_FENCE = lazy(r"(?m)^[ \t]*+(```([A-Za-z][\w-]{1,31}+))(?=\s)")
_OPENER = lazy(r"[ \t*#`]*+(([\[<{@/!$>]{0,3}+)([A-Za-z][\w-]{1,31}+)(?:\*\*)?([:：(\[{|]| ))")
_NAME = lazy(r"""\s*+["'`]?([A-Za-z_][\w.-]{0,63}+)["'`]?[\s:|,]*+""")


class _Form(NamedTuple):
    shown_as: str  # the text to look for in the prompt, such as "<bash"
    word: str
    input: Any
    start: int


def read_taught(reply: str, prompt: str) -> tuple[ParsedAction, str] | None:
    """The action in a reply, and the text before it, if the prompt shows its form as a way to act."""
    for form in islice(_forms(reply), _MOST_TRIED):
        is_plain = form.shown_as[0] == "<" and "tool" in form.word and _ANY_TOOL().fullmatch(form.word)
        if not _NOT_AN_ACTION().search(form.word) and (is_plain or _teaches(prompt, form.shown_as)):
            return _action(form, prompt), reply[: form.start].strip()
    return None


def teaches_acting(prompt: str) -> bool:
    """Whether a prompt speaks of tools or commands at all."""
    return _ACTING().search(prompt) is not None


def read_named_fence(reply: str, tools: Collection[str]) -> ParsedAction | None:
    """The call in a fence whose language is the name of a tool on offer, such as `patch`."""
    fence = _FENCE().search(reply)
    return None if fence is None or fence[2] not in tools else ParsedAction(fence[2], _fenced(reply, fence))


def _fenced(reply: str, fence: re.Match[str]) -> str | None:
    """A fence's body, after any arguments on its first line."""
    return reply[fence.end() :].partition("```")[0].strip() or None


def _forms(reply: str) -> Iterator[_Form]:
    """Whatever in the reply could be a call: a tag, a fence, a key of a JSON object or a line's opening."""
    for tag in islice(_TAG().finditer(reply), _MOST_TRIED // 2):
        word = tag[2] or tag[4]
        body, _, after = reply[tag.end() :].partition(f"</{word}>")
        if tag[2] or not after.strip():  # in mid-sentence it is only being talked about
            yield _Form(f"<{word}", word, body.strip(), tag.start())
    if fence := _FENCE().search(reply):
        yield _Form(fence[1], fence[2], _fenced(reply, fence), fence.start())
    start = reply.find("{", 0, 16)
    if start >= 0 and (found := read_value(reply[start:])) and type(value := found[0]) is dict:
        keys = [key for key in value if type(key) is str and value[key] and _ACTING().match(key)]
        yield from (_Form(f'"{key}"', key, value[key], 0) for key in keys)
    lines = reply.rstrip().rsplit("\n", _LAST_LINES)[-_LAST_LINES:]
    for number, line in enumerate(lines):
        if (opener := _OPENER().match(line)) is None:
            continue
        _, symbols, word, delimiter = opener.groups()
        is_call = delimiter in "([{" and number == len(lines) - 1
        if symbols or word.isupper() or is_call or (delimiter != " " and _ACTING().match(word)):
            rest = "\n".join(lines[number:])
            body = rest[opener.end() - (delimiter == "{") :].strip()
            body = body.rstrip(")]>") if symbols[:1] in ("[", "<") or delimiter in "([" else body
            yield _Form(opener[1].replace("**", ""), word, body, len(reply.rstrip()) - len(rest))


def _teaches(prompt: str, shown_as: str) -> bool:
    at = -1
    for _ in range(_MOST_TRIED):
        if (at := prompt.find(shown_as, at + 1)) < 0:
            return False
        is_whole = not (shown_as[0].isalnum() and prompt[at - 1 : at].isalnum())
        if is_whole and _ACTING().search(prompt, max(at - _NEARBY, 0), at + _NEARBY):
            return True
    return False


def _action(form: _Form, prompt: str) -> ParsedAction:
    """The action in a form: `<bash>ls</bash>` calls `bash`, and `TOOL: search x` calls `search`."""
    if form.shown_as.startswith("```"):
        return ParsedAction("code", form.input)
    if type(form.input) is str and _ANY_TOOL().fullmatch(form.word):
        if inner := _TAG().match(form.input):
            body = form.input[inner.end() :].partition(f"</{inner[2]}>")[0]
            return ParsedAction(inner[2], body.strip() or None)
        name = _NAME().match(form.input)
        if name is not None and name[1] in prompt:
            return ParsedAction(name[1], form.input[name.end() :].strip() or None)
    return ParsedAction(form.word, form.input)
