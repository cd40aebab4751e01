"""Decides what a reply is: an action, an answer, or a failed attempt to act."""

import functools
from collections.abc import Collection

from turnspan._base.lazy_patterns import lazy
from turnspan._read.grammar.call_reader import LabelledText, UnlabelledText
from turnspan._read.grammar.dialects import with_plain_labels
from turnspan._read.grammar.readers import READERS
from turnspan._read.grammar.readers.code_calls import REMARK_AFTER_CODE, is_runnable, read_code
from turnspan._read.grammar.readers.text_calls import declines_to_act, trim, unfence
from turnspan._read.grammar.reading import Reading, finish_answer
from turnspan._read.grammar.sections import Kind, Section, split_reasoning, split_sections

_LEADS: dict[str | None, Kind] = {"thought": "thought", "action": "action"}
# Chat templates write native calls with these tags, and native calls have no place for a thought.
_NATIVE_TAGS = frozenset(
    {"tool_call", "tool_use", "use_mcp_tool", "function_call", "functioncall", "function", "invoke"}
)

_INLINE_LABEL = lazy(
    r"[ .!?。！？,，;；](?=\*{0,2}+(?:Action|Final Answer|行动|最终答案) ?\d{0,4}+\*{0,2}+[:：])"
)
_FENCED_TURN = lazy(r"\s*+```\w*+\s*\n\**Thought ?\d*\**:")
_LEAD_IN = lazy(
    r"(?:(?:^|\n)\**Code\**:\**|```\w*|\[TOOL_CALLS\]|<\|python_tag\|>|<\w+_calls>|<response>)\s*$"
)


def read_reply(text: str, cue: str | None = None, offered: Collection[str] = ()) -> Reading:
    """Reads a reply in any known grammar. `cue` is the label that the prompt ended in."""
    reasoning, rest = split_reasoning(text.removeprefix("\ufeff"))
    if reasoning and not rest:
        return Reading("unparsed", reasoning)
    rest = with_plain_labels(rest)
    if cue is None and not _has_markup(rest):
        reading = Reading("final", answer=rest)
    else:
        reading = _read(rest, _LEADS.get(cue, "prose"), offered)
    if len(reading.actions) == 1 and reading.actions[0].name == "think" and not reading.thought:
        # WebShop makes thinking an action, which the shop answers with "OK."
        reading.thought = finish_answer(reading.actions[0].input) or None
    if reasoning:
        reading.thought = reasoning
    if cue == "thought":
        reading.expects_thought = True
    return reading


def bare_thought(text: str) -> str | None:
    """The thought in the text beside a native tool call."""
    reasoning, rest = split_reasoning(text)
    if reasoning:
        return reasoning
    if _has_markup(rest):
        reply = _Reply(rest, "prose", ())
        if thought := reply.labelled_thought(len(reply.text)):
            return thought
    return rest.strip() or None


def _has_markup(text: str) -> bool:
    """Whether the text could hold a label, a tag, a fence, or a call in some reader's syntax."""
    if ":" in text or "<" in text or "`" in text or "：" in text:
        return True
    return any(mark in text for reader in READERS for mark in reader.marks)


def _read(text: str, lead: Kind, offered: Collection[str]) -> Reading:
    if "```" in text and _FENCED_TURN().match(text):
        # Prompts show the format in a fence, and models copy the fence too.
        reading = _Reply(unfence(text.strip()), "prose", offered).read()
        if reading.outcome == "action" and not reading.tentative:
            reading.tentative, reading.answer = True, text
        return reading
    reading = _Reply(text, lead, offered).read()
    if reading.outcome == "unparsed" and (label := _INLINE_LABEL().search(reading.thought or "")):
        # The thought ran into the next label with no line break.
        cut = text.find(label.string) + label.end()
        retry = _Reply(f"{text[:cut]}\n{text[cut:]}", lead, offered).read()
        if retry.outcome != "unparsed":
            return retry
    return reading


class _Reply:
    """A reply cut into sections, which it reads in order until one is an action or an answer."""

    __slots__ = ("fences", "offered", "sections", "source", "text")

    def __init__(self, source: str, lead: Kind, offered: Collection[str]) -> None:
        self.source = source
        self.text = "\n" + source
        self.offered = offered
        self.sections, self.fences = split_sections(self.text, lead)

    def read(self) -> Reading:
        sections = self.sections
        declined: Section | None = None
        for index, section in enumerate(sections):
            kind = section.kind
            if kind == "action":
                body = trim(self.text[section.start : section.end])
                if not body and not section.attributes and self._next_section_has_content(index):
                    continue
                if body and declines_to_act(body, self.offered):
                    declined = section
                    continue
                reading = self._calls(index, body)
            elif kind == "answer":
                reading = self._answer(index)
            elif kind == "code":
                reading = self._tagged_code(index)
            elif kind == "observation" and declined is None and index:
                # A call with no label, followed by its invented result.
                reading = self._unlabelled_call(section.mark)
                if reading:
                    reading.invented_observation = self._invents_observation(index)
                    return reading
            else:
                continue
            if reading is None:
                continue
            reading.thought = (
                self.labelled_thought(section.mark) or reading.thought or self._prose_before(section.mark)
            )
            if not reading.expects_thought:
                is_tool_tag = section.name == "tool" and section.attributes is not None
                native = section.name in _NATIVE_TAGS or is_tool_tag or not section.name
                reading.expects_thought = not native or self._has_thought_label()
            return reading
        if declined:
            return self._after_declining(declined)
        return self._unlabelled_call(len(self.text)) or self._thought_or_prose()

    def _next_section_has_content(self, index: int) -> bool:
        following = self.sections[index + 1 : index + 2]
        return bool(following) and following[0].kind not in ("input", "prose", "observation")

    def _body(self, section: Section) -> str:
        return self.text[section.start : section.end].strip()

    def labelled_thought(self, before: int) -> str | None:
        thought = None
        for section in self.sections:
            if section.kind == "thought" and section.start <= before:
                body = self.text[section.start : min(section.end, before)].strip()
                if body:
                    body = _without_lead_in(body) if before < section.end or body[-1] in ":*" else body
                    thought = f"{thought}\n{body}" if thought else body
        return thought or None

    def _prose_before(self, before: int) -> str | None:
        first = self.sections[0]
        prose = self.text[: min(first.end, before)].strip() if first.kind == "prose" else ""
        return _without_lead_in(prose) or None if prose else None

    def _has_thought_label(self) -> bool:
        return any(section.kind == "thought" and not section.is_heading_like for section in self.sections)

    def _invents_observation(self, start: int, stop: int | None = None) -> bool:
        for section in self.sections[start:stop]:
            if section.kind == "observation" and self._body(section):
                return True
        return False

    def _calls(self, first: int, body: str) -> Reading | None:
        """The calls from this section up to the next thought, observation or answer."""
        sections = self.sections
        reading = self._call(first, body)
        if reading is None:
            return None if self._is_heading(first, body) else Reading("unparsed")
        if first + 1 == len(sections):
            return reading
        if reading.outcome == "final":
            # `Action: Answer` may leave the answer to a label of its own.
            labelled = any(section.kind == "answer" for section in sections[first:])
            return None if labelled and not reading.answer else reading
        for index in range(first + 1, len(sections)):
            section = sections[index]
            if section.kind == "action":
                more = self._call(index, trim(self._body(section)))
                if more is None or not more.actions:
                    break
                reading.actions += more.actions
            elif section.kind != "input" and section.kind != "prose":
                break
        reading.invented_observation = self._invents_observation(first)
        return reading

    def _call(self, index: int, body: str) -> Reading | None:
        """Read an action's section with the first reader that understands it."""
        section, unfenced, code = self.sections[index], body, None
        if body.startswith("```"):
            fence = next((fence for fence in self.fences if fence.start >= section.start), None)
            if fence and fence.language and is_runnable(fence):
                unfenced, code = "", fence.body
            else:
                unfenced = fence.body.strip() if fence else unfence(body)
        is_heading = functools.partial(self._is_heading, index)
        call = LabelledText(section, body, unfenced, code, self._input_after(index), self.offered, is_heading)
        for reader in READERS:
            if reader.labelled and (reading := reader.labelled(call)):
                return reading
        return None

    def _input_after(self, index: int) -> str | None:
        for section in self.sections[index + 1 : index + 3]:
            if section.kind == "input":
                return trim(self.text[section.start : section.end])
            if section.kind != "prose":
                break
        return None

    def _is_heading(self, index: int, body: str) -> bool:
        """Whether an action label that gives no clear call is just a line of an ordinary answer."""
        section = self.sections[index]
        if not section.name or section.name in _NATIVE_TAGS or self._has_thought_label():
            return False
        if section.attributes is not None:
            return section.name != "action"
        line, _, more = body.partition("\n")
        if line in self.offered or not line[:1].isalpha() or "[" in line or "(" in line or "_" in line:
            return False
        if section.name == "act" or (more and line[0].isupper()):
            return " " in line or not line.islower()
        return line[0].isupper() and " " in line and self._prose_before(section.mark) is not None

    def _answer(self, index: int) -> Reading | None:
        section = self.sections[index]
        if section.attributes is not None:
            answer = self._body(section)
        elif section.name == "final" and not self._has_thought_label():
            return None  # "Final:" is only a heading unless the reply labels a thought
        elif section.name.startswith(("final", "最终")) or self._has_thought_label():
            answer = self.text[section.start :].strip()
        elif sum(other.kind == "answer" for other in self.sections) > 1:
            return None  # a list of questions and answers
        else:
            answer = self.text[section.start :].strip()
        if answer.endswith("\n```") and answer.count("```") == 1:
            answer = answer[:-4].rstrip()
        # An observation that opens the reply only repeats the last real one.
        return Reading("final", answer=answer, invented_observation=self._invents_observation(2, index))

    def _tagged_code(self, index: int) -> Reading | None:
        section = self.sections[index]
        code = self.text[section.start : section.end].lstrip("\r\n").rstrip()
        code = unfence(code.strip()) if "\n" not in code or code.startswith("```") else code
        if not code:
            return None
        if section.name == "code" and not self._has_thought_label():
            after = self.sections[index + 1 : index + 2]
            if after and after[0].kind == "prose" and len(self._body(after[0])) > REMARK_AFTER_CODE:
                return None
        reading = read_code(code)
        reading.invented_observation = self._invents_observation(index)
        return reading

    def _after_declining(self, section: Section) -> Reading:
        """`Action: None` and no answer label: the answer is whatever follows, if anything does."""
        thought = self.labelled_thought(section.mark) or self._prose_before(section.mark)
        if answer := trim(self._body(section)).partition("\n")[2].strip():
            return Reading("final", thought, answer=answer, expects_thought=True)
        return Reading("unparsed", thought, answer=thought, tentative=bool(thought), expects_thought=True)

    def _unlabelled_call(self, end: int) -> Reading | None:
        """Read the text before `end` with the first reader that finds a call in it."""
        fences = [fence for fence in self.fences if fence.start < end] if self.fences else self.fences
        given = UnlabelledText(self.text[:end], fences, self.source, self._has_thought_label(), self.offered)
        for reader in READERS:
            if reader.unlabelled and (found := reader.unlabelled(given)):
                reading, start = found
                reading.thought = self.labelled_thought(start) or reading.thought or self._prose_before(start)
                reading.expects_thought = reading.expects_thought or given.has_thought_label
                return reading
        return None

    def _thought_or_prose(self) -> Reading:
        sections = self.sections
        if len(sections) == 1 and sections[0].kind == "prose":
            return Reading("final", answer=self.source)
        last = sections[-1]
        if not self._has_thought_label() or (sections[0].kind == "prose" and self._is_aside()):
            return Reading("final", answer=self.source)
        thought = self.labelled_thought(len(self.text))
        if last.kind == "prose" and (answer := self._body(last)):
            return Reading("final", thought, answer=answer, expects_thought=True)
        if last.kind == "input":
            return Reading("unparsed", thought, expects_thought=True)
        return Reading(
            "unparsed",
            thought,
            answer=thought,
            tentative=thought is not None,
            expects_thought=True,
            invented_observation=self._invents_observation(2),
        )

    def _is_aside(self) -> bool:
        """Whether the thought label comes after the answer has begun."""
        return bool(self._body(self.sections[0])) and self.sections[1].attributes is None


def _without_lead_in(prose: str) -> str:
    """Drops the `Code:` label, opening fence or marker that stands between a thought and its call."""
    lead_in = _LEAD_IN().search(prose, max(len(prose) - 24, 0))
    return prose[: lead_in.start()].rstrip() if lead_in else prose
