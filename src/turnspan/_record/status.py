"""Writing a failure, a refusal or an approval on a span."""

import traceback
from typing import cast

from turnspan._model import names
from turnspan._model.entries import Event, SpanData
from turnspan._model.evidence import RaisedException
from turnspan._model.values import Snapshot, printed
from turnspan._record.writer import RunWriter
from turnspan._text.fit import cut
from turnspan._text.sanitizer import Sanitizer
from turnspan._turns.inputs import Refusal
from turnspan._turns.notes import Approval

STATUS_BYTES = 512
_STACK_FRAMES = 12
# The reasons of these rules may quote an answer, an argument's key or an invented name.
_QUOTING_RULES = ("check_answer", "validate_arguments", "allow", "rules", "")


def mark_failed(data: SpanData, error_type: str, message: str | None, sanitizer: Sanitizer) -> None:
    """Give a span the status of an error."""
    data.attributes[names.ERROR_TYPE] = sanitizer.name(error_type)
    data.error = cut(sanitizer.text(message), STATUS_BYTES) if message else ""


def mark_raised(
    data: SpanData, error: BaseException, time: int, sanitizer: Sanitizer, *, with_text: bool
) -> None:
    """Fail a span, and add the exception as an event. Its text may quote anything, so it is optional."""
    message = printed(error) if with_text else None
    mark_failed(data, type(error).__name__, message, sanitizer)
    event = Event(names.EXCEPTION_EVENT, time, {names.EXCEPTION_TYPE: data.attributes[names.ERROR_TYPE]})
    if message is not None:
        frames = sanitizer.text("".join(traceback.format_tb(error.__traceback__, -_STACK_FRAMES)))
        event.attributes[names.EXCEPTION_MESSAGE] = cut(sanitizer.text(message))
        event.attributes[names.EXCEPTION_STACKTRACE] = cut(frames[-2000:])
    data.events.append(event)


def unmark_raised(data: SpanData) -> None:
    """Undo `mark_raised`, for an exception that turned out to be how the loop ends."""
    data.error = None
    data.attributes.pop(names.ERROR_TYPE, None)
    data.events[:] = [event for event in data.events if event.name != names.EXCEPTION_EVENT]


def write_refusal(writer: RunWriter, data: SpanData, refusal: Refusal) -> None:
    """Say which of a guard's rules refused, and why."""
    is_withheld = refusal.rule in _QUOTING_RULES and not writer.capture.shows_all_text
    reason = "refused" if is_withheld else str(refusal.reason)
    data.attributes[names.GUARD_RULE] = writer.sanitizer.name(refusal.rule)
    data.attributes[names.GUARD_REASON] = cut(writer.sanitizer.text(reason), STATUS_BYTES)


def mark_refused(writer: RunWriter, data: SpanData, refusal: Refusal) -> None:
    """Fail a turn's or a run's span with a guard's refusal."""
    write_refusal(writer, data, refusal)
    mark_failed(data, refusal.type, str(data.attributes[names.GUARD_REASON]), writer.sanitizer)


def write_approval(data: SpanData, approval: Approval, sanitizer: Sanitizer) -> None:
    """Say whether an action was approved, and by whom."""
    data.attributes[names.APPROVAL_DECISION] = "approved" if approval.approved else "denied"
    if approval.by is not None:
        data.attributes[names.APPROVAL_BY] = sanitizer.identifier(approval.by)


def exception_evidence(error: BaseException, sanitizer: Sanitizer) -> RaisedException:
    """What a replay needs to raise an exception like this one."""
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
    return cast(
        RaisedException, {key: sanitizer.value(item) for key, item in found.items() if item is not None}
    )
