"""Telling a history that was shortened on purpose from one that lost something."""

from collections.abc import Sequence

from turnspan._base.lazy_patterns import lazy
from turnspan._model.records import Message, parts_of, text_of
from turnspan._read import grammar
from turnspan._turns.guesses.quotations import share_quoted
from turnspan._turns.history import Delta, reply_group

_INSTRUCTS = ("system", "developer")
_SAYS_SUMMARY = lazy(r"(?i)\b(?:summar(?:y|i[sz]ed)|condensed|compacted|recap|so far)\b|总结|摘要")


def is_summarised(delta: Delta, after: Sequence[Message], side_reply: str) -> bool:
    """Whether something stands in for the replies that are gone. `side_reply` may be the summary."""
    latest, has_replies = reply_group(after)
    for at in () if delta.loss is None else delta.loss.unseen:
        message = after[at]
        text = text_of(message)
        is_providers = any(part.get("name") == "compaction" for part in parts_of(message, "other"))
        if is_providers or share_quoted(side_reply, text):
            return True
        if message["role"] == "assistant" or not _is_said(message):
            continue
        # The first message may be a prompt that changes, and the last a result without a label.
        is_slipped_in = at < (latest if has_replies else len(after) - 1) and (at or message["role"] == "user")
        if is_slipped_in or _SAYS_SUMMARY().search(text):
            return True
    return False


def is_trimmed(delta: Delta, after: Sequence[Message], *, by_framework: bool) -> bool:
    """Whether only the oldest exchanges are gone, and the instructions and the user's last words remain.

    A loop of one's own that keeps nothing but its latest exchange has probably overwritten its history.
    """
    if (loss := delta.loss) is None or loss.window is None or not (by_framework or loss.window):
        return False
    if any(m["role"] in _INSTRUCTS for m in loss.gone) and not any(m["role"] in _INSTRUCTS for m in after):
        return False
    lost_tasks = list(filter(_is_task, loss.gone))
    if not lost_tasks or _is_task(after[-1]):
        return True
    return next(filter(_is_task, reversed(loss.before))) is not lost_tasks[-1]


def _is_task(message: Message) -> bool:
    return message["role"] == "user" and _is_said(message)


def _is_said(message: Message) -> bool:
    """Whether it has text that is not a tool's result."""
    text = text_of(message)
    return message["role"] != "tool" and bool(text.strip()) and not grammar.read_observations(text)[1]
