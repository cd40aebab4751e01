"""Rewrites the labels that some frameworks spell their own way as plain `Label:` lines."""

import re

from turnspan._base.lazy_patterns import lazy

_PLAIN = {
    **dict.fromkeys(("thought", "next_thought", "reasoning"), "Thought:"),
    **dict.fromkeys(("action", "function", "next_tool_name"), "Action:"),
    **dict.fromkeys(("action input", "args", "next_tool_args"), "Action Input:"),
    **dict.fromkeys(("observation", "result"), "Observation:"),
    **dict.fromkeys(("final answer", "answer", "return"), "Final Answer:"),
    "completed": "",
}
_QWEN_AGENT = lazy(r"^✿(FUNCTION|ARGS|RESULT|RETURN)✿:?", re.MULTILINE)
_DSPY = lazy(r"^\[\[ ## (\w{1,32}+) ## \]\]", re.MULTILINE)
_MISTRAL = lazy(r"\[TOOL_CALLS\]([\w.-]{1,128}+)\[ARGS\]")
_HEADING = lazy(
    r"^(?:#{1,6}+ |\*\*)(thought|action input|action|observation|final answer|answer)(?: \d{1,4}+)?"
    r"(?:\*\*)?[ \r]*+$",
    re.IGNORECASE | re.MULTILINE | re.ASCII,
)
_BOLD_LINE = lazy(
    r"^\*\*((?:Thought|Action|Action Input|Final Answer) ?\d{0,4}+: [^*\n]++)\*\*", re.MULTILINE
)


def with_plain_labels(text: str) -> str:
    if "✿" in text:
        return _QWEN_AGENT().sub(_plain_label, text)
    if "[" in text:
        if "[[ ## next_t" in text or "[[ ## answer" in text:
            return _DSPY().sub(_plain_label, text)
        if text.startswith("[TOOL_CALLS]"):
            return _MISTRAL().sub(r"<function=\1>", text).replace("}<function=", "}</function><function=")
    if text.startswith(("#", "**")):
        # An answer may have a heading "Action" too, so the reply must open with a thought.
        if (first := _HEADING().match(text)) and first[1].lower() == "thought":
            return _HEADING().sub(_plain_label, text)
        if _BOLD_LINE().match(text):
            return _BOLD_LINE().sub(r"\1", text)
    return text


def _plain_label(mark: re.Match[str]) -> str:
    return _PLAIN.get(mark[1].lower(), mark[0])
