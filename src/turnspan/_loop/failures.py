"""Telling failure from cancellation, control flow and success."""

import json
import re
import traceback
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from turnspan._errors import Blocked
from turnspan._model import names
from turnspan._model.entries import Event, SpanData
from turnspan._model.values import Snapshot, printed
from turnspan._text.fit import cut
from turnspan._text.sanitizer import Sanitizer

if TYPE_CHECKING:
    from turnspan._loop.run import Run

TOOL_ERROR = "tool_error"
STATUS_BYTES = 512
_STACK_FRAMES = 12
_LONGEST_JSON_READ = 65_536
_ERROR_TEXT = re.compile(
    r"\s*(?:(?:[\w.]{0,60}(?:Error|Exception)|error|ERROR|Tool error|错误) ?[:：]"
    r"|Error (?:executing|calling|invoking|running|when|while|in tool) |An error occurred"
    r"|Traceback \(most recent call last\))"
)


def outcome_of(error: BaseException, control_flow: Collection[type[BaseException] | str]) -> str | None:
    """`error`, `cancelled` or `blocked`. None for an exception that is only control flow."""
    for wanted in control_flow:
        for kind in type(error).__mro__:
            if wanted is kind or wanted in (kind.__name__, f"{kind.__module__}.{kind.__qualname__}"):
                return None
    if isinstance(error, Blocked):
        return "blocked"
    return "error" if isinstance(error, Exception) else "cancelled"


def looks_failed(result: Any) -> bool:
    """Whether a tool's result, or the text of it, reports a failure."""
    if type(result) is str:
        if not result.startswith("{"):
            return _ERROR_TEXT.match(result) is not None
        if len(result) > _LONGEST_JSON_READ:
            return False
        if "rror" not in result and "success" not in result and '"ok"' not in result and "'ok'" not in result:
            return False
        result = _decoded(result)
    if type(result) is not dict:
        return False
    return (
        bool(result.get("error"))
        or result.get("success") is False
        or result.get("ok") is False
        or result.get("isError") is True
        or result.get("is_error") is True
        or result.get("status") == "error"
    )


def _decoded(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        pass
    import ast  # a loop may send `str(result)`

    try:
        return ast.literal_eval(text) if "\\" not in text else None
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None


def mark_failed(data: SpanData, error_type: str, message: str | None, sanitizer: Sanitizer) -> None:
    data.attributes[names.ERROR_TYPE] = sanitizer.name(error_type)
    data.error = cut(sanitizer.text(message), STATUS_BYTES) if message else ""


def mark_raised(
    data: SpanData, error: BaseException, time: int, sanitizer: Sanitizer, *, with_text: bool
) -> None:
    """An exception's text may quote anything, so the caller says whether it may be shown."""
    message = printed(error) if with_text else None
    mark_failed(data, type(error).__name__, message, sanitizer)
    event = Event(names.EXCEPTION_EVENT, time, {names.EXCEPTION_TYPE: data.attributes[names.ERROR_TYPE]})
    if message is not None:
        frames = sanitizer.text("".join(traceback.format_tb(error.__traceback__, -_STACK_FRAMES)))
        event.attributes[names.EXCEPTION_MESSAGE] = cut(sanitizer.text(message))
        event.attributes[names.EXCEPTION_STACKTRACE] = cut(frames[-2000:])
    data.events.append(event)


def write_refusal(run: "Run", data: SpanData, refusal: Blocked) -> None:
    # These reasons may quote an answer, an argument's key or an invented name.
    quotes = refusal.rule in ("check_answer", "validate_arguments", "allow", "") and not run.shows_all_text
    data.attributes[names.GUARD_RULE] = run.sanitizer.name(refusal.rule)
    reason = "refused" if quotes else str(refusal.reason)
    data.attributes[names.GUARD_REASON] = cut(run.sanitizer.text(reason), STATUS_BYTES)


def exception_evidence(run: "Run", error: BaseException) -> dict[str, Any]:
    kind, arguments = type(error), Snapshot(list(error.args))
    found = {
        "module": kind.__module__,
        "type": kind.__qualname__,
        "message": printed(error),
        "arguments": arguments.value if arguments.exact else None,
        "status": Snapshot(getattr(error, "status_code", None)).value,
        "body": Snapshot(getattr(error, "body", None)).value,
        "attributes": {k: copy.value for k, v in vars(error).items() if (copy := Snapshot(v)).exact},
    }
    return {name: run.sanitizer.value(value) for name, value in found.items() if value is not None}
