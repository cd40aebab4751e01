"""Telling whether a tool's result reports a failure."""

import json
import re
from typing import Any

_LONGEST_JSON_READ = 65_536
_ERROR_TEXT = re.compile(
    r"\s*(?:(?:[\w.]{0,60}(?:Error|Exception)|error|ERROR|Tool error|错误) ?[:：]"
    r"|Error (?:executing|calling|invoking|running|when|while|in tool) |An error occurred"
    r"|Traceback \(most recent call last\))"
)
_NO_SUCH_TOOL = re.compile(
    r"(?:unknown|invalid|no such|unrecognized|unsupported) (?:tool|action|function)|not a valid tool"
    r"|(?:tool|action|function) \S{1,80} (?:is )?(?:not found|does not exist)|未知(?:的)?工具|工具不存在",
    re.IGNORECASE,
)


def looks_failed(result: Any) -> bool:
    """Whether a tool's result, or the text of it, reports a failure."""
    if type(result) is str:
        if not result.startswith("{"):
            return _ERROR_TEXT.match(result) is not None
        if len(result) > _LONGEST_JSON_READ:
            return False
        if "rror" not in result and "success" not in result and '"ok"' not in result and "'ok'" not in result:
            return False
        result = _decoded(result)
    if type(result) is not dict:
        return False
    return (
        bool(result.get("error"))
        or result.get("success") is False
        or result.get("ok") is False
        or result.get("isError") is True
        or result.get("is_error") is True
        or result.get("status") == "error"
    )


def says_no_such_tool(observation: str) -> bool:
    """Whether the loop answered an action by saying that it has no such tool."""
    return _NO_SUCH_TOOL.search(observation, 0, 200) is not None


def _decoded(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        pass
    import ast  # a loop may send `str(result)`

    try:
        return ast.literal_eval(text) if "\\" not in text else None
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None
