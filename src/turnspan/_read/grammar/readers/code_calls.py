"""Reads a block of code as the action of a loop that runs code."""

import re

from turnspan._base.lazy_patterns import lazy
from turnspan._read.grammar.call_reader import CallReader, Found, LabelledText, UnlabelledText
from turnspan._read.grammar.literals import read_arguments
from turnspan._read.grammar.reading import ParsedAction, Reading, finish_answer
from turnspan._read.grammar.sections import Fence, has_labels

# With more characters than this after it, a code block may be part of an answer.
REMARK_AFTER_CODE = 24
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


def is_runnable(fence: Fence) -> bool:
    if not fence.language and (fence.body.lstrip().startswith(("{", "[")) or has_labels(fence.body[:40])):
        return False
    return bool(fence.body) and fence.language not in _NOT_RUN


def read_code(code: str, *, unless_run: str | None = None) -> Reading:
    """Read code as an action. `unless_run` is the answer if the loop does not run it; None if it must."""
    answer = _final_answer(code) if "final_answer" in code else None
    if answer is None:
        answer = unless_run
    return Reading(
        "action", actions=[ParsedAction("code", code)], answer=answer, tentative=answer is not None
    )


def always_answers(code: str) -> bool:
    """Whether the code gives its answer unless it raises."""
    return _TOP_LEVEL_FINISH().search(code) is not None


def called_names(code: str) -> set[str]:
    return set(_CALLED().findall(code))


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


def _read_labelled(call: LabelledText) -> Reading | None:
    return None if call.code is None else read_code(call.code)


def _read_unlabelled(given: UnlabelledText) -> Found | None:
    """The runnable blocks as one action. They may be an answer, unless they end a labelled thought."""
    blocks = [fence for fence in given.fences if is_runnable(fence)]
    if not blocks:
        return None
    explained = len(given.text[blocks[-1].end :].strip()) > REMARK_AFTER_CODE
    code = "\n\n".join(block.body for block in blocks)
    answer = None if given.has_thought_label and not explained else given.reply
    return read_code(code, unless_run=answer), blocks[0].start


READER = CallReader(labelled=_read_labelled, unlabelled=_read_unlabelled)
