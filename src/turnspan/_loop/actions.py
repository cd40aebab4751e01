"""The actions of a turn: what a reply asked for, and which call of a wrapped tool answers which."""

import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import FrameType
from typing import TYPE_CHECKING, Any

from turnspan import _grammar as grammar
from turnspan._export.spans import OpenSpan
from turnspan._faults import contained
from turnspan._grammar import ParsedAction, Reading
from turnspan._loop.specs import wrapped_tools
from turnspan._model.facts import ActionFacts
from turnspan._model.records import RAW_ARGUMENTS, Message, Part, parts_of, text_of
from turnspan._model.values import Snapshot
from turnspan._text.sanitizer import WITHHELD

if TYPE_CHECKING:
    from turnspan._loop.tool_call import Execution

_NAME = re.compile(r"[\w.-]{1,64}", re.ASCII)
_PARSER_KEYS = frozenset({"thought", "action", "input", "answer"})


@dataclass(slots=True, eq=False)
class Step(ActionFacts):
    call_id: str | None = None
    native: bool = False
    written: str | None = None  # the arguments as the model wrote them
    asked_name: str | None = None  # None for a tool that ran unasked
    execution: "Execution | None" = None
    early: OpenSpan | None = None  # its inferred span, if something had to nest under it
    shown: str | None = None
    answered: bool = False  # the loop ran it, though its result may not be told from the others'

    def label(self, allowed: frozenset[str]) -> str:
        """Its name, unless that is only the model's words and actions are left out."""
        return self.name if self.known or "action" in allowed or _NAME.fullmatch(self.name) else WITHHELD

    def show(self, text: str) -> None:
        """Takes what the model was sent."""
        if self.observation is None and self.execution is None:
            self.observation = text
        else:
            self.shown = text


def read_message(
    message: Message, cue: str | None, offered: Mapping[str, Any], parser: Callable[[str], Any] | None
) -> tuple[Reading, list[Step]]:
    text, reasoning = text_of(message), text_of(message, "reasoning")
    calls = parts_of(message, "tool_call")
    if calls:
        thought = reasoning or (grammar.bare_thought(text) if text else None)
        acting = [c for c in calls if not grammar.is_finish(c["name"]) or _is_incomplete(c, offered)]
        if not acting:
            return Reading("final", thought, answer=grammar.finish_answer(calls[0].get("arguments"))), []
        steps = [
            Step(
                call["name"],
                call.get("arguments"),
                call_id=call.get("id"),
                native=True,
                written=call.get(RAW_ARGUMENTS),
                asked_name=call["name"],
            )
            for call in acting
        ]
        answer = grammar.submitted_answer(steps[0].name, steps[0].input) if len(steps) == 1 else None
        return Reading("action", thought, answer=answer, tentative=answer is not None), steps
    reading = None
    if parser is not None:
        with contained("the parser"):
            reading = _from_parser(parser(text))
    if reading is None:
        reading = Reading("unparsed", tentative=True)
        with contained("reading a reply"):
            if text.strip():
                reading = grammar.read_reply(text, cue, offered)
    if offered and reading.actions and not reading.tentative and reading.actions[0].name not in offered:
        # A model with tools calls them natively, so this is more likely an answer that looks like a call.
        reading.tentative, reading.answer = True, text.strip()
    if reasoning:
        reading.thought = reasoning
    return reading, [Step(action.name, action.input, asked_name=action.name) for action in reading.actions]


def _is_incomplete(call: Part, offered: Mapping[str, Any]) -> bool:
    """A loop sends back an answer that lacks a required field, as it does any bad call."""
    schema, arguments = offered.get(call["name"]), call.get("arguments")
    required = schema.get("required") if type(schema) is dict else None
    if type(required) is not list or type(arguments) is not dict:
        return False
    return any(type(name) is str and name not in arguments for name in required)


def _from_parser(parsed: Mapping[str, Any] | None) -> Reading | None:
    if parsed is None:
        return None
    if not _PARSER_KEYS.issuperset(parsed.keys()):
        raise KeyError(f"a parser returns only {sorted(_PARSER_KEYS)}")
    thought = None if parsed.get("thought") is None else str(parsed["thought"])
    if parsed.get("action"):
        return Reading(
            "action", thought, [ParsedAction(str(parsed["action"]), Snapshot(parsed.get("input")).value)]
        )
    if parsed.get("answer") is not None:
        return Reading("final", thought, answer=str(parsed["answer"]))
    return Reading("unparsed", thought)


def input_key(value: Any) -> frozenset[str]:
    """Equal for `search[x]`, `{"query": "x"}` and `search("x")`."""
    values = value.values() if type(value) is dict else value if type(value) is list else [value]
    return frozenset([item if type(item) is str else repr(item) for item in values if item is not None])


def running_functions() -> set[str]:
    """An unwrapped tool shows only as a function of its name on the stack."""
    found = set()
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if not frame.f_globals.get("__name__", "").startswith(
            ("turnspan.", "openai.", "anthropic.", "asyncio.")
        ):
            found.add(frame.f_code.co_name.casefold())
        frame = frame.f_back
    return found


def step_for(steps: list[Step], name: str, arguments: Any) -> Step | None:
    """The action that a call of a wrapped tool answers: by name and arguments, then by name."""
    waiting = [step for step in steps if step.execution is None]
    folded = name.casefold()
    named = [step for step in waiting if step.name.casefold() == folded]
    if len(named) == 1:
        return named[0]
    key = input_key(arguments)
    if named:
        same = (step for step in named if step.input == arguments)
        alike = (step for step in named if input_key(step.input) == key)
        return next(same, None) or next(alike, named[0])
    # The loop may know the function by another name.
    others = [step for step in waiting if step.name not in wrapped_tools and step.early is None]
    if others:
        running = running_functions()
        others = [step for step in others if step.name.casefold() not in running]
    alike = (step for step in others if input_key(step.input) == key)
    return next(alike, None) or next((step for step in others if not step.native), None)
