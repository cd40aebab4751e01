"""The tools that a provider runs inside a model call. They are no actions: the loop has no part in them."""

from typing import Any

from turnspan._model.records import APPROVED, Message, Part
from turnspan._model.values import readable_json
from turnspan._read.failures.exceptions import TOOL_ERROR
from turnspan._turns.actions import Action

_MOST_AWAITED = 256
_FAILED = ("failed", "incomplete", "OUTCOME_FAILED", "OUTCOME_DEADLINE_EXCEEDED")


def calls_in(message: Message, at: int) -> list[Action]:
    """The calls in a reply that came `at` a time. A result whose call was in an earlier reply has no name."""
    calls: list[Action] = []
    for part in message["parts"]:
        if part["type"] == "server_tool_call":
            given = _content(part)
            calls.append(Action(part["name"], given, call_id=part.get("id"), approved=part.get(APPROVED)))
        elif part["type"] == "server_tool_call_response":
            same = (call for call in calls if call.call_id == part.get("id") and call.observation is None)
            if (call := next(same, None)) is None:
                calls.append(call := Action("", call_id=part.get("id")))
            result = _content(part)
            call.observation = result if type(result) is str else readable_json(result)
            call.result = result
            call.error = TOOL_ERROR if _has_failed(part[part["type"]]) else None
    for call in calls:
        call.inferred_end = at
    return calls


def _content(part: Part) -> Any:
    """A call's input or its result, without the wrapping that the format puts round it."""
    fields = {key: value for key, value in part[part["type"]].items() if key != "type"}
    return next(iter(fields.values())) if len(fields) == 1 else fields or None


def _has_failed(result: dict[str, Any]) -> bool:
    inner = result.get("content") or result.get("output")
    if any(_is_failure(each) for each in (inner if type(inner) is list else [inner]) if type(each) is dict):
        return True
    return bool(result.get("is_error") or result.get("error")) or any(
        result.get(key) in _FAILED for key in ("status", "outcome")
    )


def _is_failure(block: dict[str, Any]) -> bool:
    """Whether a block of a result is an error, or tells of a command that failed."""
    ending = outcome if type(outcome := block.get("outcome")) is dict else {}
    is_error = str(block.get("type")).endswith("_error") or ending.get("type") == "timeout"
    return is_error or bool(block.get("return_code") or ending.get("exit_code"))


class AwaitedCalls:
    """The calls of a run whose results may come in a later reply, as after a pause."""

    def __init__(self) -> None:
        self._by_id: dict[str | None, Action] = {}

    def join(self, calls: list[Action], unwritten: list[Action]) -> list[Action]:
        """The calls that need a span. A late result goes to its own call, if that is still `unwritten`."""
        new = []
        for call in calls:
            if call.name and call.call_id and call.observation is None:
                self._by_id[call.call_id] = call
                if len(self._by_id) > _MOST_AWAITED:
                    del self._by_id[next(iter(self._by_id))]
            elif not call.name and (asked := self._by_id.pop(call.call_id, None)) is not None:
                call.name, call.input = asked.name, asked.input
                if asked in unwritten:
                    unwritten.remove(asked)
            if call.name:
                new.append(call)
        return new
