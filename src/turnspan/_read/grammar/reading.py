"""What a reply was read as, and the calls that stand for an answer."""

import json
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, Literal

_FINISH_NAMES = frozenset(
    {"finish", "finalanswer", "finalresponse", "finalresult", "giveanswer", "attemptcompletion"}
    | {"最终答案", "最终回答"}
)
# These end a text loop too, but each is also a plausible name for a real tool.
_LIKELY_FINISH_NAMES = frozenset(
    {"answer", "final", "respond", "stop", "done", "finished", "task_complete", "完成", "结束", "回答"}
)
ANSWER_KEYS = ("final_answer", "answer", "response", "result", "output", "content", "text", "message")


@dataclass(slots=True)
class ParsedAction:
    """A call of a tool, as a reply's text asks for it."""

    name: str
    input: Any = None


@dataclass(slots=True)
class Reading:
    """What a reply's text was read as: its thought, and its actions or its answer."""

    outcome: Literal["action", "final", "unparsed"]
    thought: str | None = None
    actions: list[ParsedAction] = field(default_factory=list)
    answer: str | None = None
    # It may be an action or an answer. If the loop stops here, `answer` was its answer.
    tentative: bool = False
    # The grammar has a place for a thought, so a missing one is notable.
    expects_thought: bool = False
    invented_observation: bool = False


def is_finish(name: str) -> bool:
    """Whether a call of this name gives the answer instead of running a tool."""
    name = name.lower()
    # A loop with several types of answer offers one call for each.
    return name.replace("_", "").replace(" ", "").replace("-", "") in _FINISH_NAMES or name.startswith(
        "final_result_"
    )


def submitted_answer(name: str, input: Any) -> str | None:
    """The answer in `submit(answer=...)`. Some loops end on that call, and others carry on."""
    is_submitted = name == "submit" and isinstance(input, dict) and "answer" in input
    return finish_answer(input) if is_submitted else None


def finishes(name: str, offered: Collection[str]) -> bool:
    return is_finish(name) or (name.lower() in _LIKELY_FINISH_NAMES and name not in offered)


def finish_answer(input: Any) -> str:
    """The answer in a finishing call's input."""
    if isinstance(input, dict):
        key = next((key for key in ANSWER_KEYS if key in input), None)
        if key is not None:
            input = input[key]
        elif len(input) <= 1:
            input = next(iter(input.values()), None)
    return as_text(input)


def as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    try:
        return json.dumps(value, ensure_ascii=False, default=lambda item: f"<{type(item).__name__}>")
    except (TypeError, ValueError, RecursionError):
        return f"<{type(value).__name__}>"


def from_actions(actions: list[ParsedAction], offered: Collection[str]) -> Reading:
    """An answer if the first call finishes, else the calls before any that does."""
    for index, action in enumerate(actions):
        if finishes(action.name, offered):
            if index == 0:
                return Reading("final", answer=finish_answer(action.input))
            return Reading("action", actions=actions[:index])
    answer = submitted_answer(actions[0].name, actions[0].input) if len(actions) == 1 else None
    outcome: Literal["action", "unparsed"] = "action" if actions else "unparsed"
    return Reading(outcome, actions=actions, answer=answer, tentative=answer is not None)
