"""Telling failure from cancellation, control flow and success."""

import re
import sys
from collections.abc import Collection
from typing import NamedTuple

from turnspan._base.errors import Blocked

TOOL_ERROR = "tool_error"
_PERSON = "(?:Approval|Confirmation|Human(?:Input|Review)?|UserInput)"
_PAUSE = re.compile(
    rf"(?:Graph|Node)Interrupt|CallDeferred|WaitingForEvent|(?:Run|Agent)?Paused"
    rf"|(?:Tool|Human)?{_PERSON}(?:Required|Needed|Pending)(?:Exception|Error)?"
    rf"|(?:Needs|Requires|Awaiting|Pending|PauseFor|WaitingFor){_PERSON}(?:Exception|Error)?"
)
_SUCCESS = re.compile(
    r"(?:Task|Agent|Run|Loop|Work|Answer|Goal)?"
    r"(?:Submitted|Finish(?:ed)?|Done|Completed?|Solved|Success|FinalAnswer|Reached)(?:Exception|Signal)?"
)
_FAILURE = re.compile(
    r"Error|Fail|Invalid|Denied|Refus|Reject|Declin|Time|Limit|Exceed|Missing|Bad|Abort|Cancel"
    r"|(?:^|(?<=[a-z]))(?:No|Not|Out|Too|Un[a-z]+)(?![a-z])"
)


class Signal(NamedTuple):
    """An exception of the program's own, which may be how its loop ends and no failure."""

    is_named_success: bool


def outcome_of(error: BaseException, control_flow: Collection[type[BaseException] | str]) -> str | None:
    """What an exception means: `error`, `cancelled`, `blocked` or `paused`. None if it is control flow."""
    kinds = [kind.__name__ for kind in type(error).__mro__]
    if any(map(_PAUSE.fullmatch, kinds)):
        return "paused"
    if "GraphBubbleUp" in kinds:  # how LangGraph hands over to a parent graph
        return None
    for wanted in control_flow:
        for kind in type(error).__mro__:
            if wanted is kind or wanted in (kind.__name__, f"{kind.__module__}.{kind.__qualname__}"):
                return None
    if isinstance(error, Blocked):
        return "blocked"
    return "error" if isinstance(error, Exception) else "cancelled"


def signal_of(error: BaseException) -> Signal | None:
    """The exception as a possible way to end a loop. None if it is built in or named as a failure."""
    kind = type(error)
    if kind.__module__.partition(".")[0] in sys.stdlib_module_names or isinstance(error, Blocked):
        return None
    is_success = _SUCCESS.fullmatch(kind.__name__) is not None
    return Signal(is_success) if is_success or not _FAILURE.search(kind.__name__) else None


def awaits_a_person(result: object) -> bool:
    """Whether an agent's result is a framework's way to say that an action needs approval."""
    if type(result) is dict:
        return "__interrupt__" in result  # LangGraph
    package = type(result).__module__.partition(".")[0]
    if package == "agents":  # OpenAI's
        return bool(getattr(result, "interruptions", None))
    output = getattr(result, "output", result) if package == "pydantic_ai" else None
    return type(output).__name__ == "DeferredToolRequests"
