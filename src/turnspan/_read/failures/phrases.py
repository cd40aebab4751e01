"""The words in which a text reports a failure: its opening, an exit status, or a closing traceback."""

import re
from typing import Any

from turnspan._base.lazy_patterns import lazy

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
