"""Whole requests, put together again from chat spans that each hold only what was new."""

from collections.abc import Callable, Iterable, Iterator
from itertools import groupby, zip_longest
from typing import Any, NamedTuple

from turnspan._model import evidence, names
from turnspan._model.entries import SpanData
from turnspan._model.recorded import sampling_of
from turnspan._model.records import Message, Part, parts_of, text_message, text_of
from turnspan._offline.diff.text import Difference, Ignoring, canonical


class SentRequest(NamedTuple):
    """The messages, instructions and tools of a request, sanitized."""

    messages: list[Message]
    instructions: str | None
    tools: list[dict[str, Any]]


_NOTHING = SentRequest([], None, [])


class RequestRebuilder:
    """Rebuilds a run's whole requests. Asking for them in order takes one pass over the run."""

    def __init__(self, chats: Iterable[SpanData]) -> None:
        self._chats = sorted((c for c in chats if not evidence.ASIDE.read(c)), key=lambda c: c.start)
        self._positions = {chat.span_id: position for position, chat in enumerate(self._chats)}
        self._position, self._sent = -1, _NOTHING

    def whole(self, chat: SpanData) -> SentRequest:
        """Return all that a model call sent, including what its span leaves out as repeated."""
        if (sent := evidence.SENT.read(chat)) is not None:
            return SentRequest(**sent)
        wanted = self._positions.get(chat.span_id)
        if wanted is None:
            return new_in(chat)
        if wanted < self._position:
            self._position, self._sent = -1, _NOTHING
        while self._position < wanted:
            self._position += 1
            self._sent = _following(self._sent, self._chats[self._position])
        return self._sent


def new_in(chat: SpanData) -> SentRequest:
    """Return what the span itself holds, which is what was new in its request."""
    instructions = chat.content.get(names.SYSTEM_INSTRUCTIONS)
    return SentRequest(
        chat.content.get(names.INPUT_MESSAGES, []),
        instructions[0]["content"] if instructions else None,
        chat.content.get(names.TOOL_DEFINITIONS, []),
    )


def extend_alike(first: SpanData, second: SpanData) -> bool:
    """True if each span's own messages go in at the same place among the earlier ones."""
    return (
        evidence.SENT.read(first) is None
        and evidence.SENT.read(second) is None
        and evidence.CARRIED.read(first) == evidence.CARRIED.read(second)
        and first.attributes.get(names.INPUT_TEXT_OFFSET) == second.attributes.get(names.INPUT_TEXT_OFFSET)
    )


def _following(previous: SentRequest, chat: SpanData) -> SentRequest:
    """Rebuild a request from the one before it and from what its own span holds."""
    new, carried = new_in(chat), evidence.CARRIED.read(chat) or {}
    messages: list[Message] = []
    taken = 0
    for position, earlier, length in carried.get("messages", ()):
        gap = new.messages[taken : taken + position - len(messages)]
        messages += [*gap, *previous.messages[earlier : earlier + length]]
        taken += len(gap)
    messages += new.messages[taken:]
    if type(offset := chat.attributes.get(names.INPUT_TEXT_OFFSET)) is int:
        for position, (before, grown) in enumerate(zip(previous.messages, messages, strict=False)):
            if grown is not before:
                text = text_of(before)
                whole = text_message(before["role"], text[:offset] + text_of(grown) + text[offset:])
                others = [part for part in before["parts"] if part["type"] != "text"]
                messages[position] = {**before, "parts": whole["parts"] + others}
    return SentRequest(
        messages,
        previous.instructions if carried.get("instructions") else new.instructions,
        previous.tools if carried.get("tools") else new.tools,
    )


def with_call_ids_of(recorded: SentRequest, request: SentRequest) -> SentRequest:
    """Return the request with the recorded one's ids for its tool calls, which some clients make up."""
    theirs, ours = (
        [call.get("id") for message in sent.messages for call in parts_of(message, "tool_call")]
        for sent in (recorded, request)
    )
    ids = {own: other for own, other in zip(ours, theirs, strict=False) if own and other and own != other}
    if not ids:
        return request

    def renamed(part: Part) -> Part:
        return {**part, "id": ids[part["id"]]} if part.get("id") in ids else part

    messages = [{**message, "parts": [*map(renamed, message["parts"])]} for message in request.messages]
    return request._replace(messages=messages)


def settings_of(chat: SpanData, *, by_attributes: bool = False) -> dict[str, str]:
    """Return the model, the API and each parameter, by the name that a difference gives it."""
    found = {"model": chat.attributes.get(names.REQUEST_MODEL), "API": evidence.API.read(chat)}
    settings = {what: str(value) for what, value in found.items() if value is not None}
    # A function wrapped with `llm` has no body to keep, only the parameters that became attributes.
    parameters = (not by_attributes and evidence.PARAMETERS.read(chat)) or sampling_of(chat)
    # The OpenAI Agents SDK makes up a cache key for each run, and no reply depends on one.
    parameters = {name: value for name, value in parameters.items() if name != "prompt_cache_key"}
    return settings | {f"parameter {name}": f"{name}={canonical(v)}" for name, v in parameters.items()}


def named_differences(before: dict[str, str], after: dict[str, str], ignoring: Ignoring) -> list[Difference]:
    found = (ignoring.difference(what, before.get(what), after.get(what)) for what in before | after)
    return [difference for difference in found if difference is not None]


def sent_differences(before: SentRequest, after: SentRequest, ignoring: Ignoring) -> Iterator[Difference]:
    if found := ignoring.difference("system text", before.instructions, after.instructions):
        yield found
    if found := message_difference(before.messages, after.messages, ignoring):
        yield found
    yield from tool_differences(before.tools, after.tools, ignoring)


def tool_differences(before: list[Any], after: list[Any], ignoring: Ignoring) -> list[Difference]:
    listed = [", ".join(str(tool.get("name")) for tool in tools) or None for tools in (before, after)]
    if found := ignoring.difference("tools on offer", *listed):
        return [found]
    definitions = (
        ignoring.difference(f"definition of {old.get('name')}", canonical(old, 2), canonical(new, 2))
        for old, new in zip(before, after, strict=False)
    )
    return [difference for difference in definitions if difference is not None]


def message_difference(
    before: list[Message],
    after: list[Message],
    ignoring: Ignoring,
    *,
    with_ids: bool = True,
    skipped: int = 0,
) -> Difference | None:
    """Return the first message that differs. One that comes or goes would move all the rest."""
    key = _call_id if with_ids else _response
    before, after = _results_sorted(before, key), _results_sorted(after, key)
    for number, (old, new) in enumerate(zip_longest(before, after), 1 + skipped):
        if old == new:
            continue
        speakers = {_speaker(message) for message in (old, new) if message is not None}
        is_clear = len(speakers) == 1
        texts = (
            None if m is None else ("" if is_clear else f"{_speaker(m)}: ") + written(m, with_ids=with_ids)
            for m in (old, new)
        )
        what = f"message {number} ({speakers.pop()})" if is_clear else f"message {number}"
        if found := ignoring.difference(what, *texts):
            return found
    return None


def _results_sorted(messages: list[Message], key: Callable[[Part], str]) -> list[Message]:
    """Sort each stretch of tool results, since parallel calls may finish in any order."""
    ordered: list[Message] = []
    for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            results = [{**message, "parts": sorted(message["parts"], key=key)} for message in group]
            ordered += sorted(results, key=lambda message: [key(part) for part in message["parts"]])
        else:
            ordered += group
    return ordered


def _call_id(part: Part) -> str:
    return str(part.get("id", ""))


def _response(part: Part) -> str:
    return str(part.get("response", ""))


def _speaker(message: Message) -> str:
    return f"{message['role']} {message['name']}" if "name" in message else str(message["role"])


def written(message: Message, *, with_ids: bool = True) -> str:
    """Return a message as text, to compare and to show."""
    lines: list[str] = []
    for part in message["parts"]:
        rest = {key: value for key, value in part.items() if with_ids or key != "id"}
        kind = rest.pop("type")
        key = next((key for key in ("content", "response") if type(rest.get(key)) is str), None)
        text = None if key is None else rest.pop(key)
        if kind != "text" or lines:
            lines.append(f"[{kind} {canonical(rest)}]" if rest else f"[{kind}]")
        if text is not None:
            lines.append(text)
    return "\n".join(lines)
