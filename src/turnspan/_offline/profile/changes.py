"""The first place in which a request that missed the cache differs from the one before it."""

from itertools import zip_longest

from turnspan._model import evidence, names
from turnspan._model.charges import MissCause
from turnspan._model.entries import SpanData
from turnspan._model.recorded import model_of
from turnspan._model.records import Request
from turnspan._offline.diff.requests import (
    RequestRebuilder,
    SentRequest,
    message_difference,
    named_differences,
    tool_differences,
)
from turnspan._offline.diff.text import Difference, Ignoring, canonical
from turnspan._profile.cache_terms import SETTINGS
from turnspan._text.terminal import duration
from turnspan._turns.history import common_prefix
from turnspan._turns.prompts import system_text

_LEAD_CHARACTERS = 24
_EXCERPT_CHARACTERS = 40
_NOTHING = Ignoring()


def detail_of(cause: MissCause, before: SpanData, after: SpanData, requests: RequestRebuilder) -> str | None:
    """Say what changed between two calls, as `PLACE: CHANGE`. None if the journal cannot tell."""
    if cause == "expired":
        return f"idle time: {duration((after.start - before.end) / 1e9)}"
    if cause == "model":
        old, new = model_of(before), model_of(after)
        return None if old == new else f"the model: {old} became {new}"
    if cause == "settings":
        found = named_differences(_cache_settings(before), _cache_settings(after), _NOTHING)
        return f"{found[0].what}: {_edit(found[0])}" if found else None
    compare = {"system": _system_change, "tools": _tool_change, "history": _history_change}.get(cause)
    if compare is None or any(names.INPUT_MESSAGES not in chat.content for chat in (before, after)):
        return None
    return compare(requests.whole(before), requests.whole(after))


def _cache_settings(chat: SpanData) -> dict[str, str]:
    given = evidence.PARAMETERS.read(chat) or {}
    return {
        f"the parameter {name}": value if isinstance(value, str) else canonical(value)
        for name, value in given.items()
        if name in SETTINGS
    }


def _system_change(before: SentRequest, after: SentRequest) -> str | None:
    old, new = _system_text(before), _system_text(after)
    if old == new:
        return None
    line = old.count("\n", 0, common_prefix(old, new)) + 1
    return f"line {line} of the system prompt: {_edit(Difference('', old, new))}"


def _system_text(request: SentRequest) -> str:
    return system_text(Request("", None, (), dict, instructions=request.instructions), request.messages)


def _tool_change(before: SentRequest, after: SentRequest) -> str | None:
    old, new = ([tool.get("name") for tool in request.tools] for request in (before, after))
    for position, (was, name) in enumerate(zip_longest(old, new), 1):
        if name is not None and name not in old:
            return f"the list of tools: {name} was added"
        if was is not None and was not in new:
            return f"the list of tools: {was} was removed"
        if was != name and name is not None:
            return f"the order of the tools: {name} moved from place {old.index(name) + 1} to {position}"
    found = tool_differences(before.tools, after.tools, _NOTHING)
    return f"the {found[0].what}: {_edit(found[0])}" if found else None


def _history_change(before: SentRequest, after: SentRequest) -> str | None:
    found = message_difference(before.messages, after.messages[: len(before.messages)], _NOTHING)
    return found and f"{found.what}: {_edit(found)}"


def _edit(difference: Difference) -> str:
    """Quote both sides of the line in which two texts part."""
    _, old, new = difference
    if old is None or new is None:
        return f"{_excerpt(old or new or '', 0, 0)} was {'added' if old is None else 'removed'}"
    change = common_prefix(old, new)
    start = max(old.rfind("\n", 0, change) + 1, change - _LEAD_CHARACTERS)
    return f"{_excerpt(old, start, change)} became {_excerpt(new, start, change)}"


def _excerpt(text: str, start: int, change: int) -> str:
    line_end = text.find("\n", change + 1)
    rest = text[start : None if line_end < 0 else line_end]
    lead = "…" if start and text[start - 1] != "\n" else ""
    return repr(lead + rest[:_EXCERPT_CHARACTERS].lstrip(" ") + "…" * (len(rest) > _EXCERPT_CHARACTERS))
