"""Reads a block of code as the action of a loop that runs code."""

import re

from .lazy import lazy
from .literals import read_arguments
from .reading import Action, Reading, finish_answer
from .sections import Fence, has_labels

_NOT_RUN = frozenset(
    {"json", "jsonc", "json5", "yaml", "yml", "toml", "ini", "xml", "html", "css", "csv", "diff"}
    | {"text", "txt", "plaintext", "markdown", "md", "mermaid", "latex", "output", "log"}
)
# Strings and comments are matched so that they can be skipped; an unclosed string still matches.
_CODE_TOKEN = lazy(
    r"""\#[^\n]*+ | "{3}.*?(?:"{3}|\Z) | '{3}.*?(?:'{3}|\Z)
    | "(?:[^"\\\n]++|\\.)*+"? | '(?:[^'\\\n]++|\\.)*+'?
    | (?P<finish>(?<![\w.])(?<!def\ )final_answer[ ]?\() | (?P<open>\() | (?P<close>\))""",
    re.VERBOSE | re.DOTALL,
)
_ANSWER_KEYWORD = lazy(r"^answer\s*=(?!=)\s*")
_TOP_LEVEL_FINISH = lazy(r"^final_answer ?\(", re.MULTILINE)
_CALLED = lazy(r"(?<![\w.])([^\W\d]\w*+)\(")
# A literal reaches its reader unchanged only between its escapes and placeholders.
_LITERAL_BREAK = lazy(r"\\.|\{[^{}]*+\}")


def is_runnable(fence: Fence) -> bool:
    if not fence.language and (fence.body.lstrip().startswith(("{", "[")) or has_labels(fence.body[:40])):
        return False
    return bool(fence.body) and fence.language not in _NOT_RUN


def read_code(code: str, *, unless_run: str | None = None) -> Reading:
    """`unless_run` is the answer in case the loop does not run the code; None if it surely does."""
    answer = _final_answer(code) if "final_answer" in code else None
    if answer is None:
        answer = unless_run
    return Reading("action", actions=[Action("code", code)], answer=answer, tentative=answer is not None)


def always_answers(code: str) -> bool:
    """Whether the code gives its answer unless it raises."""
    return _TOP_LEVEL_FINISH().search(code) is not None


def called_names(code: str) -> set[str]:
    return set(_CALLED().findall(code))


def string_literals(code: str) -> list[str]:
    quoted = [token[0].strip("\"'") for token in _CODE_TOKEN().finditer(code) if token[0][0] in "\"'"]
    return [piece.strip() for literal in quoted for piece in _LITERAL_BREAK().split(literal)]


def _final_answer(code: str) -> str | None:
    """The argument of the first `final_answer` call: its value if a literal, else its source."""
    start = depth = 0
    for token in _CODE_TOKEN().finditer(code):
        kind = token.lastgroup
        if not depth:
            if kind != "finish":
                continue
            start, depth = token.end(), 1
            if arguments := read_arguments(code, start):
                positional, named, _ = arguments
                return finish_answer({"answer": positional[0]} if positional else named)
        elif kind == "close":
            depth -= 1
            if not depth:
                return _ANSWER_KEYWORD().sub("", code[start : token.start()].strip())
        elif kind:
            depth += 1
    return code[start:].strip() if depth else None
