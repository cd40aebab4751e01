"""Telling failure from cancellation, control flow and success."""

from collections.abc import Collection

from turnspan._errors import Blocked

TOOL_ERROR = "tool_error"


def outcome_of(error: BaseException, control_flow: Collection[type[BaseException] | str]) -> str | None:
    """What an exception means: `error`, `cancelled` or `blocked`, or None if it is only control flow."""
    for wanted in control_flow:
        for kind in type(error).__mro__:
            if wanted is kind or wanted in (kind.__name__, f"{kind.__module__}.{kind.__qualname__}"):
                return None
    if isinstance(error, Blocked):
        return "blocked"
    return "error" if isinstance(error, Exception) else "cancelled"
