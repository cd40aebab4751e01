"""The rules about one action: the tool that it names, its arguments, permissions and result."""

import dataclasses
import math
import re

from turnspan._checks.rule import Rule, Threshold
from turnspan._model.facts import EMPTY_OBSERVATIONS, ActionFacts

_NO_FAILURE = (None, "Blocked")  # a refusal is no failure of the tool
_SCRATCHPAD = "think"  # the usual name of a tool that takes a thought and is meant to return nothing
_TIMEOUT = re.compile(r"time(?:d[ _]?)?out|deadline[ _]?exceeded|超时", re.IGNORECASE)


def _unknown_tool(action: ActionFacts, _: float) -> str | None:
    return f"{action.name} is not among the tools on offer" if action.known is False else None


def _invalid_arguments(action: ActionFacts, _: float) -> str | None:
    return f"{action.name}: {action.bad_arguments}" if action.bad_arguments else None


def _missing_permission(action: ActionFacts, _: float) -> str | None:
    return f"{action.name} requires {', '.join(action.missing)}" if action.missing else None


def _excess_permission(action: ActionFacts, _: float) -> str | None:
    return f"no wrapped tool requires {', '.join(action.unneeded)}" if action.unneeded else None


def _observation_schema(action: ActionFacts, _: float) -> str | None:
    return f"{action.name}: {action.bad_result}" if action.bad_result else None


def _empty_observation(action: ActionFacts, _: float) -> str | None:
    if action.error is not None or action.observation is None:
        return None
    is_empty = action.observation.strip() in EMPTY_OBSERVATIONS and action.name.lower() != _SCRATCHPAD
    return f"{action.name} returned nothing" if is_empty else None


def _tool_error(action: ActionFacts, _: float) -> str | None:
    if action.error in _NO_FAILURE:
        return None
    return f"{action.name} failed" if action.error == "tool_error" else f"{action.name} raised {action.error}"


def _too_slow(action: ActionFacts, most_seconds: float) -> str | None:
    return f"{action.name} took {action.seconds:.3g} s" if (action.seconds or 0) > most_seconds else None


def _timed_out(action: ActionFacts, _: float) -> str | None:
    if action.error in _NO_FAILURE:
        return None
    # An argument named `timeout` may be what an error text is about.
    said = "" if action.bad_arguments or action.observation is None else action.observation[:200]
    is_timeout = _TIMEOUT.search(action.error or "") or _TIMEOUT.search(said)
    return f"{action.name} timed out" if is_timeout else None


UNKNOWN_TOOL = Rule("unknown_tool", check_action=_unknown_tool, alike_by=("tool",))
INVALID_ARGUMENTS = Rule("invalid_arguments", check_action=_invalid_arguments, alike_by=("reason",))
MISSING_PERMISSION = Rule(
    "missing_permission", check_action=_missing_permission, weight=3, alike_by=("tool",)
)
EXCESS_PERMISSION = Rule("excess_permission", check_action=_excess_permission, weight=1)
OBSERVATION_SCHEMA = Rule("observation_schema", check_action=_observation_schema, alike_by=("reason",))
EMPTY_OBSERVATION = Rule("empty_observation", check_action=_empty_observation, weight=1, alike_by=("action",))
# Any tool fails now and then, so the tool alone is no likeness.
TOOL_ERROR = Rule("tool_error", check_action=_tool_error, weight=1, alike_by=("action", "observation"))
# One flag with two checks. A slow call is flagged before its error, and a timeout after it.
TOOL_TOO_SLOW = Rule(
    "tool_timeout",
    check_action=_too_slow,
    threshold=Threshold(math.inf, is_seconds=True),
    weight=1,
    alike_by=("tool",),
)
TOOL_TIMED_OUT = dataclasses.replace(TOOL_TOO_SLOW, check_action=_timed_out)
