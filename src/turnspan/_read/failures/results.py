"""Telling whether a tool's result reports a failure: by its opening, an exit status or a traceback.

Whatever the loop has put round the result is opened. A record, a search hit or a log in the result is data,
whatever it says of errors.
"""

import re
from itertools import islice
from typing import Any

from turnspan._base.lazy_patterns import lazy
from turnspan._read.grammar.literals import read_value

_OPENING_LENGTH = 400
_EDGE_LINES = 3  # a loop states an exit status before or after the output
_TRACEBACK = "Traceback (most recent call last):"

_ERROR_LABEL = lazy(
    r"\s*+(?:(?:[\w.]{0,60}(?:Error|Exception)|error|ERROR|Tool error|错误) ?[:：]"
    r"|Error (?:executing|calling|invoking|running|when|while|in tool) |An error occurred"
    r"|Traceback \(most recent call last\))"
)
_FAILURE = lazy(
    r"""❌(?!.*✅) | (?:⚠️?\ ?|\*\*)?(?:
        [\[(<](?i:(?:tool[ _])?error|错误)[\]):>] | \[(?:Errno|WinError)\ -?\d
        | [\w.]{1,60}(?:Error|Exception)\(['"]
        | (?:Error|ERROR)(?:\*\*:|:|!|\ -\ |\ (?:code:?\ )?\d{3}(?::|\ -)|\ (?:occurred|during)\b|\.?$)
        | Error\ (?!handling|logging|reporting|correcting|tracking|checking\ in)[a-z]+ing\b.{0,200}:
        | (?i:(?:tool|execution|unexpected|internal|runtime|syntax|validation|api|http|network|connection)
            (?:\ call|\ execution|\ server)?\ error(?:\ \d{3})?:) | [45]\d\d\ (?:Client|Server)\ Error
        | (?:An\ (?:unexpected\ error|exception)|Exception)\ (?:has\ )?occurred
        | (?:fatal|FAILED|Failed|panic):
        | (?:Failed|Unable)\ to\ [a-z]{2}
        | (?i:(?:the\ )?(?:tool|command|action|function|execution|request|search|script|code)
            (?:\ call|\ execution)?(?:\ [`'"].{1,200}?[`'"]|\ \w+_\w+)?\ (?:has\ )?(?:failed|timed\ out)
            (?:$|[:.!]|\ (?:with|after|at\ line|due\ to|because)\b))
        | (?i:invalid\ (?:arguments?|input|parameters?)|permission\ denied|(?:file|command)\ not\ found
            |no\ such\ file\ or\ directory)(?:\.?$|:)
        | (?:[\w./-]{1,40}:\ )(?:cannot\ [a-z]|can't\ open|(?:.{1,200}:\ )?
            (?:(?:command\ )?not\ found|No\ such\ file\ or\ directory|Permission\ denied)$)
        | [^。，,:：]{0,40}(?:执行|调用|运行|请求|搜索|查询|读取|写入|计算|解析|连接|获取|操作|发生|出现|参数)
            [^。，,:：的]{0,8}(?:失败|出错|错误|异常|超时)了?(?:[:：](?!\ ?0)|[，,。!！]|$)
        | (?:失败|出错了?|异常|【错误】)[:：!！](?!\ ?0)
        | 无法(?:执行|读取|打开|连接|获取|解析|访问) | 文件不存在
    )""",
    re.VERBOSE,
)
_EXIT_LINE = lazy(
    r"""[\[(<*-]*+\ ?(?:
        (?:(?:the\ )?(?:command|process|script|program)\b.{0,200}?\b)?
        (?:(?:exit|return)[ _]?(?:code|status)
            |exited\ with(?:\ exit)?(?:\ code|\ status)?|exit(?=\ -?\d+[\])])
            |退出码|退出代码|退出状态|返回码)
        \**+(?:[:：]\**+\ ?|=|\ )(?P<status>-?\d{1,3})(?:\ \([\w ]{1,40}\))?
        (?:[\])>*. -]*+$|[:,|]?\ (?:std|output))
        | <(?:exit|return)_?(?:code|status)>(?P<tagged>-?\d{1,3})<
        | CompletedProcess\(args=.{0,300}?,\ returncode=(?P<field>-?\d{1,3})\b
    )""",
    re.IGNORECASE | re.VERBOSE,
)
_SMALL_NUMBER = lazy(r"-?[0-9]{1,3}")
_LOG_RECORD = lazy(
    r"\W?(?:\d{4}[-/]\d\d[-/]\d\d|\d\d:\d\d:\d\d|(?:DEBUG|INFO|WARN|WARNING|ERROR|CRITICAL)\b)"
)
_STACK_AND_ERROR = lazy(r"\r?\n(?:[ \t][^\n]*+\n)++[A-Za-z_][\w.]*+(?::[^\n]*+)?")


def opens_with_error_label(text: str) -> bool:
    """Whether the text begins as an exception or a plain `Error:` does."""
    return _ERROR_LABEL().match(text) is not None


def opens_with_failure(text: str) -> bool:
    """Whether the first line says that something failed, and is not the first of a log."""
    first, _, rest = text[:_OPENING_LENGTH].partition("\n")
    return _FAILURE().match(first.rstrip()) is not None and _LOG_RECORD().match(rest) is None


def as_exit_status(value: Any) -> int | None:
    """The value as a process's exit status, if it can be one. 200 is taken for HTTP's."""
    if type(value) is str and _SMALL_NUMBER().fullmatch(value):
        value = int(value)
    return value if type(value) is int and abs(value) <= 255 and value != 200 else None


def stated_exit_status(text: str) -> int | None:
    """The exit status that has a line of its own, near the end or the start of the text."""
    last, first = text.rsplit("\n", _EDGE_LINES)[-_EDGE_LINES:], text.split("\n", _EDGE_LINES)[:_EDGE_LINES]
    for line in dict.fromkeys([*reversed(last), *first]):
        if found := _EXIT_LINE().match(line[:_OPENING_LENGTH].rstrip()):
            return as_exit_status(found["status"] or found["tagged"] or found["field"])
    return None


def ends_in_traceback(text: str) -> bool:
    """Whether a Python traceback ends the text, and is not one that a log recorded."""
    before, found, after = text.rpartition(f"\n{_TRACEBACK}")
    if not found or _STACK_AND_ERROR().fullmatch(after) is None:
        return False
    return _LOG_RECORD().match(before.partition(f"\n{_TRACEBACK}")[0].rpartition("\n")[2]) is None


_MOST_LAYERS = 8
_MOST_PARTS = 64
_END_LENGTH = 32_768  # of a longer text, this much of each end is read

# Keys and tags are compared in lower case, with letters and digits only.
_EXIT_KEYS = frozenset({"exitcode", "exitstatus", "returncode", "retcode"})
_SHELL_EXIT_KEYS = _EXIT_KEYS | {"code", "exit", "rc", "status"}
_RESULT_KEYS = frozenset(
    f"{owner}{noun}{plural}"
    for owner in ("", "tool", "toolcall", "function", "action", "command", "execution")
    for noun in ("result", "output", "observation", "response")
    for plural in ("", "s")
) | {"stdout", "stderr", "returnvalue"}
# A tool's own data may use these keys, so they count only in a dict of nothing but `_ENVELOPE_KEYS`.
_CONTENT_KEYS = frozenset({"content", "text", "message", "data", "value", "information"})
_ERROR_KEYS = frozenset({"error", "errormessage", "exception", "toolerror", "tooluseerror"})
_CALL_KEYS = frozenset({"tool", "toolname", "toolcallid", "tooluseid", "callid", "function", "action"})
_ENVELOPE_KEYS = (
    _SHELL_EXIT_KEYS | _RESULT_KEYS | _CONTENT_KEYS | _ERROR_KEYS | _CALL_KEYS
    | {"name", "type", "role", "args", "arguments", "success", "ok", "iserror", "metadata", "msg", "details"}
)  # fmt: skip

_NOT_ALPHANUMERIC = lazy(r"[\W_]+")
_CALL_LABEL = lazy(
    r"#?E?\d{1,2}|(?:call|toolu|tool|step|action)[_ -]?\w*\d\w*|call_\w{8,}|[\w.]+[(\[].*[)\]]"
)
_OPENING_TAG = lazy(r"\s*+<([\w:-]{1,40}+)([^<>]{0,300}+)>")
_ATTRIBUTE = lazy(r"""\b([\w-]++)=["']([^"']*+)""")
_FENCE = lazy(r"(`{3,}+)(?:text|txt|plaintext|json|output|console|shell|bash|sh)?[ \r]*+\n")
_RESULT_WORD = (
    r"(?:(?<![a-z])(?:result|output|observation|response|returned|stdout|stderr)s?(?![a-z])"
    r"|结果|输出|观察|返回)"
)
_HEADING = lazy(
    rf"""^(?=[^\n]{{0,200}}?{_RESULT_WORD})(?:
        (?P<colon>(?:`[^`\n]{{0,200}}+`|\([^()\n]{{0,200}}+\)|[^\n:：`{{<]){{1,120}}+)[:：]\**+
        | (?P<marked>\[[^\]\n]{{1,120}}+\]|(?:\#++|[-=*]{{2,}}+)[^\n]{{1,120}}+$))""",
    re.IGNORECASE | re.MULTILINE | re.VERBOSE,
)
_NAMES_A_RESULT = lazy(_RESULT_WORD, re.IGNORECASE)
_NAMES_HITS = lazy(r"search results|results for|(?:result|found|top) \d|\d results|搜索结果", re.IGNORECASE)
_TOOL_LABEL = lazy(r"\[[a-z_][\w.-]{0,63}+\]:?\s")
_LOG_LEVELS = ("[info]", "[debug]", "[warn", "[error]")
_NO_SUCH_TOOL = lazy(
    r"(?:unknown|invalid|no such|unrecognized|unsupported) (?:tool|action|function)|not a valid tool"
    r"|(?:tool|action|function) \S{1,80} (?:is )?(?:not found|does not exist)|未知(?:的)?工具|工具不存在",
    re.IGNORECASE,
)


def looks_failed(result: Any) -> bool:
    """Whether a tool's result, or the text of it, reports a failure."""
    return _failed(result, 0)


def says_no_such_tool(observation: str) -> bool:
    """Whether the loop answered an action by saying that it has no such tool."""
    return _NO_SUCH_TOOL().search(observation, 0, 200) is not None


def _failed(value: Any, layers: int) -> bool:
    if layers > _MOST_LAYERS:
        return False
    if type(value) is str:
        return _text_failed(value, layers + 1)
    if type(value) is dict:
        return _dict_failed(value, layers + 1)
    if type(value) is list:
        return any(_failed(item, layers + 1) for item in _results_in(value))
    return False


def _text_failed(text: str, layers: int) -> bool:
    if len(text) > 2 * _END_LENGTH:
        text = text[:_END_LENGTH] + text[-_END_LENGTH:]
    text = text.strip()
    if opens_with_error_label(text):
        return True
    if text.startswith(("{", "[", '"', "'")) and (read := read_value(text)) and read[1] == len(text):
        return _failed(read[0], layers)
    tags, rest = _tags(text)
    if tags:
        return _dict_failed(tags, layers) or _failed(rest, layers)
    parts = _unwrapped(text)
    for stated_in in (text, *parts[:1]):
        if (status := stated_exit_status(stated_in.strip())) is not None:
            return status != 0
    if opens_with_failure(text):
        return True
    return any(_failed(part, layers) for part in parts) if parts else ends_in_traceback(text)


def _dict_failed(given: dict[Any, Any], layers: int) -> bool:
    if _declares_failure(given):
        return True
    if len(given) > _MOST_PARTS:
        return False
    fields = {_plain(key): value for key, value in given.items()}
    if (status := _exit_status(fields)) is not None:
        return status != 0
    if all(_CALL_LABEL().fullmatch(str(key)[:300]) for key in given):
        return any(_failed(value, layers) for value in given.values())
    keys = _RESULT_KEYS
    if fields.keys() <= _ENVELOPE_KEYS:
        if fields.get("status") in ("failed", "failure"):
            return True
        if any(fields.get(key) for key in _ERROR_KEYS):
            return True
        keys |= _CONTENT_KEYS
    return any(
        _failed(value, layers) for key, value in fields.items() if key in keys and not _is_record(value)
    )


def _declares_failure(fields: dict[Any, Any]) -> bool:
    error = fields.get("error")
    is_count = type(error) in (int, float) and "message" not in fields
    return (
        (bool(error) and not is_count)
        or fields.get("success") is False
        or fields.get("ok") is False
        or fields.get("isError") is True
        or fields.get("is_error") is True
        or fields.get("status") == "error"
    )


def _exit_status(fields: dict[str, Any]) -> int | None:
    keys = _SHELL_EXIT_KEYS if "stdout" in fields or "stderr" in fields else _EXIT_KEYS
    if type(metadata := fields.get("metadata")) is dict and "exit_code" in metadata:
        fields = {"exitcode": metadata["exit_code"], **fields}
    statuses = (as_exit_status(value) for key, value in fields.items() if key in keys)
    return next((status for status in statuses if status is not None), None)


def _plain(key: Any) -> str:
    return _NOT_ALPHANUMERIC().sub("", str(key)[:40]).lower()


def _is_record(value: Any) -> bool:
    """Whether this is a dict of the tool's own data, and not a wrapper such as `{"result": ...}`."""
    if type(value) is not dict:
        return False
    if len(value) > _MOST_PARTS:
        return True
    keys = set(map(_plain, value))
    is_envelope = keys <= _ENVELOPE_KEYS or "stdout" in keys or "stderr" in keys
    return not (is_envelope or all(_CALL_LABEL().fullmatch(str(key)[:300]) for key in value))


def _results_in(items: list[Any]) -> list[Any]:
    """The items that are results of calls. Any other list holds rows or hits."""
    if len(items) == 1 and not _is_record(items[0]):
        return items
    return [item for item in items[:_MOST_PARTS] if type(item) is dict and _is_result_of_a_call(item)]


def _is_result_of_a_call(item: dict[Any, Any]) -> bool:
    if len(item) > _MOST_PARTS:
        return False
    keys = set(map(_plain, item))
    return bool(keys & (_RESULT_KEYS | _CALL_KEYS)) and keys <= _ENVELOPE_KEYS | {"id", "input"}


def _tags(text: str) -> tuple[dict[str, Any], str]:
    """The elements of a text that opens with a loop's tags, by their names, and the text after them."""
    elements: list[tuple[str, str]] = []
    attributes: dict[str, str] = {}
    at = 0
    while len(elements) < _MOST_PARTS and (tag := _OPENING_TAG().match(text, at)):
        if (end := _closing_tag(text, tag[1], tag.end())) is None:
            break
        elements.append((_plain(tag[1]), text[tag.end() : end].strip()))
        attributes.update(_ATTRIBUTE().findall(tag[2]))
        at = end + len(tag[1]) + len("</>")
    if not any(name in _ENVELOPE_KEYS for name, _ in elements):
        return {}, text
    if len(elements) > 1 and len({name for name, _ in elements}) == 1:
        return {str(number): {name: body} for number, (name, body) in enumerate(elements)}, text[at:]
    fields = {_plain(name): value for name, value in [*attributes.items(), *elements]}
    return {
        "is_error" if name == "iserror" else name: _as_constant(value)
        for name, value in fields.items()
        if name in _ENVELOPE_KEYS
    }, text[at:]


def _closing_tag(text: str, name: str, start: int) -> int | None:
    """Where an element ends, past any of the same name inside it."""
    while (end := text.find(f"</{name}>", start)) >= 0:
        if text.find(f"<{name}>", start, end) < 0:
            return end
        start = end + 1
    return None


def _as_constant(text: str) -> Any:
    constants = {"true": True, "false": False, "none": None, "null": None, "0": 0}
    return constants.get(text[:6].lower(), text)


def _unwrapped(text: str) -> list[str]:
    """What is inside a fence, after a tool's name, or under each heading that announces a result."""
    if fence := _FENCE().match(text):
        return [text[fence.end() :].partition(f"\n{fence[1]}")[0]]
    if not _announces_result(_HEADING().match(text)):
        label = None if text.startswith(_LOG_LEVELS) else _TOOL_LABEL().match(text)
        return [text[label.end() :]] if label else []
    headings = list(filter(_announces_result, islice(_HEADING().finditer(text), _MOST_PARTS)))
    ends = [heading.start() for heading in headings[1:]] + [len(text)]
    return [text[heading.end() : end] for heading, end in zip(headings, ends, strict=True)]


def _announces_result(heading: re.Match[str] | None) -> bool:
    if heading is None or heading[0][0].isspace():
        return False
    return _NAMES_A_RESULT().search(heading[0]) is not None and _NAMES_HITS().search(heading[0]) is None
