"""Telling a history that was shortened on purpose from one that lost something."""

from collections.abc import Sequence

from turnspan._base.lazy_patterns import lazy
from turnspan._model.records import Message, parts_of, text_of
from turnspan._read import grammar
from turnspan._turns.guesses.quotations import share_quoted
from turnspan._turns.history import fingerprint, reply_group

_INSTRUCTS = ("system", "developer")
_SAYS_SUMMARY = lazy(r"(?i)\b(?:summar(?:y|i[sz]ed)|condensed|compacted|recap|so far)\b|总结|摘要")


def is_summarised(before: Sequence[Message], after: Sequence[Message], side_reply: str) -> bool:
    """Whether something stands in for the replies that are gone. `side_reply` may be the summary."""
    seen, (latest, has_replies) = set(map(fingerprint, before)), reply_group(after)
    for at, message in enumerate(after):
        if fingerprint(message) in seen:
            continue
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


def is_trimmed(before: Sequence[Message], after: Sequence[Message], *, by_framework: bool) -> bool:
    """Whether only the oldest exchanges are gone, and the instructions and the user's last words remain.

    A loop of one's own that keeps nothing but its latest exchange has probably overwritten its history.
    """
    sent = set(map(fingerprint, after))
    earlier, now = ([fingerprint(m) for m in each if m["role"] == "assistant"] for each in (before, after))
    kept = [reply for reply in earlier if reply in sent]
    is_window = kept == earlier[len(earlier) - len(kept) :] == now[: len(kept)] and len(now) > len(kept)
    asked = [message for message in (*before, *after[-1:]) if message["role"] == "user" and _is_said(message)]
    keeps_task = all(fingerprint(message) in sent for message in asked[-1:])
    had_prompt, has_prompt = (any(m["role"] in _INSTRUCTS for m in each) for each in (before, after))
    keeps_prompt = has_prompt or not had_prompt
    return is_window and keeps_task and keeps_prompt and (by_framework or bool(kept))


def _is_said(message: Message) -> bool:
    """Whether it has text that is not a tool's result."""
    text = text_of(message)
    return message["role"] != "tool" and bool(text.strip()) and not grammar.read_observations(text)[1]
