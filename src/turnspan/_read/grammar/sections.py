"""Cuts a reply into sections at its labels and tags. Fenced text is passed over."""

import re
from dataclasses import dataclass
from typing import Literal

from turnspan._base.lazy_patterns import lazy
from turnspan._read.grammar.dialects import with_plain_labels

Kind = Literal["prose", "thought", "action", "input", "observation", "answer", "code"]

_LABELS: dict[Kind, str] = {
    "thought": "thought|thoughts|think|thinking|reasoning|思考|想法|思考过程",
    "action": "action|act|next action|tool|tool call|行动|动作",
    "input": "action input|tool input|input|args|arguments|argument|parameters"
    "|行动输入|动作输入|行动参数|参数",
    "observation": "observation|api output|tool result|tool output|tool response|观察|观察结果|工具返回结果",
    "answer": "final answer|answer|final response|final|response|ai|最终答案|最终回答|答案|回答",
}
_TAGS: dict[Kind, str] = {
    "thought": "thought|next_thought|think|thinking|reasoning|scratchpad|scratch_pad",
    "action": "action|tool_call|tool_use|use_mcp_tool|function_call|functioncall|tool|function|invoke|search",
    "input": "action_input|tool_input",
    "observation": "observation|tool_response|tool_result|tool_output|function_results|information",
    "answer": "answer|final_answer|response|solution",
    "code": "code|python|execute|execute_ipython|execute_bash",
}
_LABEL_KINDS = {name: kind for kind, names in _LABELS.items() for name in names.split("|")}
_TAG_KINDS = {name: kind for kind, names in _TAGS.items() for name in names.split("|")}
# Ordinary answers use these words as headings, so each counts only after a section of the kind given.
_NEEDS_BEFORE: dict[str, Kind] = {
    **dict.fromkeys(("input", "args", "arguments", "argument", "parameters", "参数"), "action"),
    **dict.fromkeys(("tool", "next action", "final", "response", "ai"), "thought"),
}
_HEADING_LIKE = frozenset({"reasoning", "thoughts", "thinking"})
_LOOP_MARKS = (("Thought:", "Observation:"), ("Action:", "Observation:"), ("<action>", "<observation>"))
# Far above any real reply. Text past this many labels and tags stays in the last section.
_MAX_MARKS = 400

THOUGHT_LABELS, OBSERVATION_LABELS = _LABELS["thought"], _LABELS["observation"]
OBSERVATION_TAGS = _TAGS["observation"]
LABEL_END = r" ?\d{0,4}+[*_ ]{0,3}+[:：](?:\*\*|__(?!\w)|\*(?=\s))?"

_LABEL = (
    r"\n[ \t]*+(?P<bullet>[-*>] |\d{1,2}\. )?(?:#{1,6}+ ?)?[*_]{0,3}+"
    rf"(?P<label>{'|'.join(_LABEL_KINDS).replace(' ', '[ _]?')}){LABEL_END}"
)
_LABEL_MARK = lazy(_LABEL, re.IGNORECASE)
_ANY_MARK = lazy(
    rf"{_LABEL}|<(?P<tag>{'|'.join(_TAG_KINDS)})(?P<attributes>[ =][^<>\n]{{0,200}}+)?>|```++", re.IGNORECASE
)
_LABEL_ANYWHERE = lazy(
    r"(?:(?:(?<![a-z])|(?<=\\n))(?:thought|action(?:[ _]input)?|observation|answer)"
    rf"|思考|行动(?:输入)?|观察|答案){LABEL_END}|</think",
    re.IGNORECASE,
)
_TAUGHT_ACTION = lazy(r"""Action ?\d?\**:|<action>|["'](?:tool|action)["']|行动[:：]""")
_TAUGHT_ANSWER = lazy(
    r"""Answer\**:|[Ff]inish[\[(]|<(?:final_)?answer>|["'](?:final|final_answer|answer|Final Answer)["']"""
    "|最终答案"
)
_SQUEEZED = {name.replace(" ", ""): name for name in _LABEL_KINDS}
_JSON_BODY = lazy(r'\s*+\{(?:[^"<]++|"(?:[^"\\]++|\\.)*+")*+')
_OPEN_ARGUMENT = lazy(r"""(?:["']: ?|\w=)(?:"(?:[^"\\]++|\\.)*+|'(?:[^'\\]++|\\.)*+)$""")
_QUOTE_ON_THE_LINE = lazy(r"""[^\n"']*+["']""")
_REASONING_OPENER = lazy(r"\s*+<(think|thinking)>")


@dataclass(slots=True)
class Section:
    """The stretch of a reply that one label or tag introduces, or that none does."""

    kind: Kind
    name: str  # the label or tag in lower case; empty for unmarked text
    mark: int  # where the label or tag starts
    start: int
    end: int
    attributes: str | None = None  # None unless it is a tag

    @property
    def is_heading_like(self) -> bool:
        return self.attributes is None and self.name in _HEADING_LIKE


@dataclass(slots=True)
class Fence:
    """A block between triple backticks."""

    language: str
    body: str
    start: int
    end: int


def split_reasoning(text: str) -> tuple[str | None, str]:
    """The content of a leading `<think>` block, and the rest."""
    if "<" not in text or "think" not in text:
        return None, text
    if opener := _REASONING_OPENER().match(text):
        reasoning, _, rest = text[opener.end() :].partition(f"</{opener[1]}>")
        return reasoning.strip() or None, rest.strip()
    # Some chat templates put the opening tag in the prompt.
    reasoning, closer, rest = text.partition("</think>")
    if not closer or "<think>" in reasoning or reasoning.endswith("`") or reasoning.count("```") % 2:
        return None, text
    if _is_in_an_argument(text, 0, len(reasoning)):
        return None, text
    return reasoning.strip() or None, rest.strip()


def has_labels(text: str) -> bool:
    """Whether the text holds a thought, action, observation or answer label or tag, fenced or not."""
    text = with_plain_labels(text)
    if ":" not in text and "<" not in text and "：" not in text:
        return False
    if _LABEL_ANYWHERE().search(text):
        return True
    return any(
        mark["tag"] or (mark["label"] and _label_name(mark) not in _NEEDS_BEFORE)
        for mark in _ANY_MARK().finditer("\n" + text)
    )


def teaches_a_loop(prompt: str) -> bool:
    """Whether a prompt shows the model how to act and what it will be sent back."""
    return any(all(mark in prompt for mark in marks) for marks in _LOOP_MARKS)


def teaches_an_ending(prompt: str) -> bool:
    """Whether a prompt gives a format for both actions and answers, so that plain prose is neither."""
    return bool(_TAUGHT_ACTION().search(prompt) and _TAUGHT_ANSWER().search(prompt))


def split_sections(text: str, lead: Kind) -> tuple[list[Section], list[Fence]]:
    """The sections and fences of a text that starts with a line break. `lead` is the first one's kind."""
    search = (_ANY_MARK if "<" in text or "```" in text else _LABEL_MARK)().search
    size = len(text)
    current = Section(lead, "", 0, 0, size)
    sections = [current]
    fences: list[Fence] = []
    seen = {lead}
    unclosed: set[str] = set()
    position = 0
    for _ in range(_MAX_MARKS):
        mark = search(text, position)
        if mark is None:
            break
        start, position = mark.span()
        if mark["label"]:
            name = _label_name(mark)
            kind = _LABEL_KINDS.get(name)
            if kind is None or _NEEDS_BEFORE.get(name, lead) not in seen:
                continue
            if mark["bullet"] and kind != "thought" and "thought" not in seen:
                continue
            current.end = start
            current = Section(kind, name, start, position, size)
            sections.append(current)
            seen.add(kind)
        elif not mark["tag"]:
            if fence := _fence(text, start, position):
                fences.append(fence)
                position = fence.end
        elif tagged := _tagged(text, mark, current, unclosed):
            current.end = start
            current = tagged
            sections.append(current)
            seen.add(current.kind)
            if tagged.end < size:
                position = tagged.end + len(mark["tag"]) + 3
                current = Section("prose", "", position, position, size)
                sections.append(current)
    return sections, fences


def _label_name(mark: re.Match[str]) -> str:
    name = mark["label"].lower()
    return name if name in _LABEL_KINDS else _SQUEEZED.get(name.replace("_", "").replace(" ", ""), "")


def _is_in_an_argument(text: str, start: int, position: int) -> bool:
    """Whether a quoted value opens before `position`, on its line, and a quote follows."""
    line = text[max(position - 4096, start) : position].rpartition("\n")[2]
    return bool(_OPEN_ARGUMENT().search(line) and _QUOTE_ON_THE_LINE().match(text, position, position + 4096))


def _starts_line(text: str, position: int) -> bool:
    return text[max(position - 16, 0) : position].rstrip(" \t").endswith("\n")


def _fence(text: str, start: int, after_ticks: int) -> Fence | None:
    ticks = text[start:after_ticks]
    close = text.find(ticks, after_ticks)
    line_end = text.find("\n", after_ticks, None if close < 0 else close)
    if line_end < 0:
        return None if close < 0 else Fence("text", text[after_ticks:close], start, close + len(ticks))
    language = text[after_ticks:line_end].strip()
    opens_block = _starts_line(text, start)
    if not opens_block and (close < 0 or " " in language):
        return None
    if close >= 0 and not _starts_line(text, close):
        # Ticks inside a line of the block, as in a string, close it only if nothing else does.
        close = max(close, text.find("\n" + ticks, close, close + 65_536) + 1)
    if language.startswith(("{", "[")):
        language, line_end = "", after_ticks
    end = len(text) if close < 0 else close + len(ticks)
    body = text[line_end : end if close < 0 else close]
    return Fence(language.lower(), body.lstrip("\r\n").rstrip(), start, end)


def _tagged(text: str, mark: re.Match[str], current: Section, unclosed: set[str]) -> Section | None:
    """The section that a tag opens, or None where the text only mentions the tag."""
    name = mark["tag"].lower()
    kind = _TAG_KINDS.get(name)
    if kind is None:
        return None
    start, body = mark.span()
    closer = f"</{mark['tag']}>"
    close = -1 if closer in unclosed else text.find(closer, body)
    if close < 0:
        unclosed.add(closer)
    elif (whole := _JSON_BODY().match(text, body, body + 65_536)) and text.startswith(closer, whole.end()):
        close = whole.end()  # an argument may hold the closing tag
    opens_section = start - current.start < 16 and not text[current.start : start].strip()
    if not opens_section and not _starts_line(text, start):
        if current.kind in ("action", "input") or text[start - 1] == "`" or name == "code":
            return None
        if _is_in_an_argument(text, current.start, start):
            return None
        if close < 0:
            if not text[body : body + 16].lstrip().startswith(("{", "<")) and name != "execute":
                return None
        elif kind != "answer" and kind != "thought":
            after = close + len(closer)
            if text[after : after + 16].lstrip(" \t")[:1] not in "\r\n<":
                return None
    if name == "response" and (inner := _ANY_MARK().search(text, body, body + 40)) and inner["tag"]:
        return None  # an envelope around the other tags
    return Section(kind, name, start, body, len(text) if close < 0 else close, mark["attributes"] or "")
