"""Reads what a loop sends back to the model: observations, and the label it wants continued."""

import re

from turnspan._base.lazy_patterns import lazy
from turnspan._read.grammar.literals import read_value
from turnspan._read.grammar.readers.json_calls import typed_step
from turnspan._read.grammar.reading import as_text
from turnspan._read.grammar.sections import (
    LABEL_END,
    OBSERVATION_LABELS,
    OBSERVATION_TAGS,
    THOUGHT_LABELS,
    split_reasoning,
)

_CUE_WINDOW = 64
_LABEL_WINDOW = 200
_DECORATION = r"[ \t]*+(?:#{1,6}+ ?)?[*_\[]{0,3}+"
_SOURCE = r"(?: (?:of|from) (?:the )?[^\s:]{1,64}+| ?[(\[][^\n:)\]]{1,64}+[)\]])?\]?"
_CLEAR_LABEL = (
    rf"(?:{_DECORATION}(?:{OBSERVATION_LABELS}|observations|obs){_SOURCE}{LABEL_END}"
    r"|\[\[ ## observation_?\d{0,4}+ ## \]\]|#{1,6}+ observation ?\d{0,4}+\r?\n)"
)
_CALL_ID = r"Call id: \S{1,128}+\n|\[\w{1,64}+(?: for [^\n\]]{1,256}+)?\] Result:"
# Tools print these words too, so they count only at the very start, and never numbered.
_LOOSE_LABEL = (
    rf"{_DECORATION}(?:(?:the |tool[ _]|function |api |action[ _]|code |command |execution |call ){{0,3}}"
    rf"(?:result|output|(?<=[ _])response){_SOURCE}|✿RESULT✿"
    rf"|(?:tool|function|command) (?:[^\s:]{{1,64}}+ )?returned"
    r"|(?:工具|函数)?(?:执行|返回|调用|运行)?(?:结果|输出)|工具返回)[*_]{0,3}+[:：](?:\*\*|__(?!\w))?"
)
_PREAMBLE = r"(?:[^\n]{1,100}+\n\s*+)??"

_OPENING_LABEL = lazy(rf"\s*+(?:{_PREAMBLE}{_CLEAR_LABEL}|{_LOOSE_LABEL}|{_CALL_ID})", re.IGNORECASE)
_LABEL_ON_A_LINE = lazy(rf"\n(?:{_CLEAR_LABEL}|[ \t]*+(?=<(?:{OBSERVATION_TAGS})[ >]))", re.IGNORECASE)
_LOOSE_LABEL_ON_A_LINE = lazy(rf"\n{_LOOSE_LABEL}", re.IGNORECASE)
_NAMED_OUTPUT = lazy(r"\n\w{1,16}+ (?:output|result):", re.IGNORECASE)
_TAG = rf"<({OBSERVATION_TAGS})(?: [^<>\n]{{0,200}}+)?>"
_OPENING_TAG = lazy(rf"\s*+{_PREAMBLE}{_TAG}", re.IGNORECASE)
_ENVELOPE = lazy(r"\s*+(?:```tool_outputs?\n(.*)```|tool_result\((.*)\))\s*+", re.DOTALL)
_OBSERVATION_STEP = lazy(r"""\{\s{0,40}+["'](?:type|step)["']: ?["']observ(?:e|ation)["']""", re.IGNORECASE)
_NEXT_TAG = lazy(_TAG, re.IGNORECASE)
# A loop that stops the model at a closing tag puts that tag back.
_STOP_TAG = lazy(r"</\w{1,32}+>")
_CUE = lazy(
    rf"(?:(?<![^\W_])(?<![\w,] )(?:#{{1,6}} )?[*_]{{0,2}}"
    rf"(?:({THOUGHT_LABELS})|action|act|行动|动作){LABEL_END}|\n>)\Z",
    re.IGNORECASE,
)
# LangChain's conversational chat agent.
_RULED_OFF = lazy(r"-++\n(.*)\nUSER'S INPUT\n-", re.DOTALL)
_TURN_LABEL = lazy(rf"\s*+{_DECORATION}(?:{THOUGHT_LABELS}|action|act|assistant|ai|行动){LABEL_END}", re.I)


def read_cue(prompt: str) -> str | None:
    """The label that the prompt ends in, for the model to continue: "thought", "action" or None."""
    cue = _find_cue(prompt[-_CUE_WINDOW:].rstrip())
    return cue and ("thought" if cue[1] else "action")


def read_observations(text: str) -> tuple[list[str], bool]:
    """The observations in a message, and whether a label or tag marked them."""
    if "<" in text and (tag := _OPENING_TAG().match(text)):
        return _tagged(text, tag), True
    if label := _OPENING_LABEL().match(text):
        return [_without_prompting(text[label.end() :].strip())], True
    if envelope := _ENVELOPE().fullmatch(text):
        return [(envelope[1] or envelope[2] or "").strip()], True
    if _OBSERVATION_STEP().match(text) and (decoded := read_value(text)) and decoded[1] == len(text.rstrip()):
        step = typed_step(decoded[0])
        return [text if step is None else as_text(step[1])], True
    return [text], False


def labelled_result(text: str) -> str | None:
    """What follows a label such as `Output:`, if one stands near the start of the text."""
    lines = "\n" + text
    patterns = (_LABEL_ON_A_LINE, _LOOSE_LABEL_ON_A_LINE, _NAMED_OUTPUT)
    labels = [label for pattern in patterns if (label := pattern().search(lines, 0, _LABEL_WINDOW))]
    return lines[min(labels, key=re.Match.start).end() :].strip() if labels else None


def read_growth(added: str, reply: str) -> str | None:
    """The observation in what a loop appended to its prompt after `reply`."""
    added = added.rstrip()
    if cue := _find_cue(added):
        added = added[: cue.start()]
    added, reply = added.strip(), reply.strip()
    rest = _after_echo(added, reply)
    if rest is None:
        rest = _after_rewritten_echo(added, reply)
    if rest.startswith("</") and (closer := _STOP_TAG().match(rest)):
        rest = rest[closer.end() :]
    observations, marked = read_observations(rest.strip())
    observation = "\n".join(observations)
    return observation if marked else observation or None


def _find_cue(text: str) -> re.Match[str] | None:
    if not text.endswith((":", "：", "*", "_", ">")):
        return None
    return _CUE().search(text, max(len(text) - 24, 0))


def _without_prompting(observation: str) -> str:
    """Drops what a loop adds after an observation to ask for the next step."""
    if observation.startswith("-" * 20) and (ruled := _RULED_OFF().match(observation)):
        return ruled[1].strip()
    cue = _find_cue(observation)
    on_its_own_line = cue and cue[1] and observation[cue.start() - 1] == "\n"
    return observation[: cue.start()].rstrip() if cue and on_its_own_line else observation


def _tagged(text: str, tag: re.Match[str] | None) -> list[str]:
    observations = []
    while tag:
        close = text.find(f"</{tag[1]}>", tag.end())
        if close < 0:
            close = len(text)
        observations.append(text[tag.end() : close].strip())
        tag = _NEXT_TAG().search(text, close)
    return observations


def _unlabelled(text: str) -> str:
    label = _TURN_LABEL().match(text)
    return text[label.end() :].lstrip() if label else text


def _after_echo(added: str, reply: str) -> str | None:
    """The text after the loop's exact copy of the reply, or of its start. None if there is no copy."""
    if reply and added.startswith(reply):
        return added[len(reply) :]
    added, reply = _unlabelled(added), _unlabelled(split_reasoning(reply)[1])
    if reply.startswith(added):
        return ""
    if reply and added.startswith(reply):
        return added[len(reply) :]
    invented = _LABEL_ON_A_LINE().search(reply)
    if invented and added.startswith(kept := reply[: invented.start()].rstrip()):
        return added[len(kept) :]
    return None


def _after_rewritten_echo(added: str, reply: str) -> str:
    """The text after the reply, when the loop reworded the reply or left it out."""
    lines = "\n" + added
    if label := _LABEL_ON_A_LINE().search(lines):
        invented = _LABEL_ON_A_LINE().search(reply)
        invented_text = reply[invented.end() :].strip() if invented else ""
        if invented_text and lines[label.end() :].lstrip().startswith(invented_text):
            label = _LABEL_ON_A_LINE().search(lines, label.end()) or label
        return lines[label.start() :]
    last_line = _unlabelled(reply.rpartition("\n")[2])
    if last_line and (echo := (lines + "\n").find(last_line + "\n", 0, len(reply) + _CUE_WINDOW)) >= 0:
        return lines[echo + len(last_line) :]
    if label := _LOOSE_LABEL_ON_A_LINE().search(lines):
        return lines[label.start() :]
    return "" if _TURN_LABEL().match(added) else added
