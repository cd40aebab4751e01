"""Recognising a tool call that ends the loop, and whether it reports success."""

import re
from typing import Any

from turnspan._base.lazy_patterns import lazy
from turnspan._read.grammar.reading import ANSWER_KEYS, as_text

_ENDS = "terminate|finish|finished|submit|done|stop|exit|quit|end|complete|completed|completion|conclude"
_OF_THE_WORK = (
    "task|work|job|run|loop|agent|session|episode|conversation|turn|answer|solution|result|results|response"
    "|output|mark|as|is|final|finalize|return|give|provide|signal|report|tool|all|the"
)
_WORDS = lazy(r"[A-Z]?[a-z]++|[A-Z]++(?![a-z])")
_ENDING = lazy(rf"{_ENDS}|final|finalize|answer")
_ENDING_OR_WORK = lazy(rf"{_ENDS}|{_OF_THE_WORK}")
_THE_WORK = r"(?:the |this |your |all )?(?:current )?(?:task|work|job|run|loop|interaction|episode|session)s?"
_DESCRIBED_ENDING = lazy(
    rf"\b(?:end|terminate|finish|stop|exit|complete|conclude)(?:e?s)? {_THE_WORK}\b"
    rf"|\b(?:when|once|after|that|signals?|indicates?) "
    rf"(?:{_THE_WORK} (?:is|are|has been)|you(?:'re| are| have))"
    r" (?:fully )?(?:done|finished|completed?)\b|\bfinal (?:answer|result|response)\b|结束任务|任务完成",
    re.IGNORECASE,
)
_SENTINEL = lazy(r"\b[A-Z][A-Z_]{3,63}+\b")
_SENTINEL_WORD = lazy(r"(?:^|_)(?:COMPLETED?|FINAL|FINISH(?:ED)?|DONE|SUBMIT|TERMINATE)(?:_|$)")
_GAVE_UP = lazy(r"fail|error|abort|unable|incomplete|gave.up|give.up|cancel", re.IGNORECASE)
_SHELLS = frozenset({"code", "command", "cmd", "bash", "shell", "terminal"})
_COMMAND_BREAK = lazy(r"\n|&&|;")
_SUBMIT = lazy(r"submit(?: [^=].*)?")
_STATUS_KEYS = ("status", "outcome", "state", "success", "succeeded", "completed")
_LONGEST_READ = 2000


def words_of(name: str) -> list[str]:
    """The words of a name in snake case or camel case, in lower case."""
    return [word.lower() for word in _WORDS().findall(name[:128])]


def is_closing_tool(name: str, description: str | None = None) -> bool:
    """Whether a tool's name or description says that it ends the work, as `end_task` does.

    `submit_order` and `stop_server` are about something else.
    """
    words = words_of(name)
    if any(map(_ENDING().fullmatch, words)) and all(map(_ENDING_OR_WORK().fullmatch, words)):
        return True
    return description is not None and _DESCRIBED_ENDING().search(description, 0, 300) is not None


def is_closing_command(name: str, input: Any) -> bool:
    """Whether a shell is given a command such as `submit`, by which its loop is told to stop."""
    code = input.get("command") if type(input) is dict else input
    if type(code) is not str or _SHELLS.isdisjoint(words_of(name)):
        return False
    *earlier, last = _COMMAND_BREAK().split(code.strip()[-_LONGEST_READ:])
    if _SUBMIT().fullmatch(last := last.strip()):
        return True
    return not earlier and last.isidentifier() and is_closing_tool(last)  # `done` also ends a shell's `for`


def holds_sentinel(input: Any, prompt: str) -> bool:
    """Whether a call's input has a word such as `TASK_DONE`, which the prompt gives as the sign to stop."""
    words = _SENTINEL().findall(as_text(input)[:_LONGEST_READ])
    return any(_SENTINEL_WORD().search(word) and word in prompt for word in dict.fromkeys(words))


def admits_failure(input: Any) -> bool:
    """Whether a closing call's arguments say that the work was not done."""
    stated = [input[key] for key in _STATUS_KEYS if key in input] if type(input) is dict else []
    return any(value is False or (type(value) is str and _GAVE_UP().match(value)) for value in stated)


def closing_answer(input: Any) -> str | None:
    """The answer in a closing call's arguments, under a key such as `answer` or `summary`."""
    keys = [key for key in (*ANSWER_KEYS, "summary") if key in input] if type(input) is dict else []
    return as_text(input[keys[0]]) if keys else None
