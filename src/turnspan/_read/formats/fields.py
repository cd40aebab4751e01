"""Recognising chat requests, and reading the usual fields of formats that name them differently."""

from collections.abc import Mapping
from typing import Any

from turnspan._model.entries import Attributes
from turnspan._model.records import Message, Part, text_part
from turnspan._read.formats import wire
from turnspan._read.formats.wire import Body, count, mapping, string


def sampling(
    settings: Body, usual_names: Mapping[str, str], *, is_streamed: bool, wants_json: bool = False
) -> Attributes:
    """The sampling attributes. `usual_names` maps a setting's name to its name in Chat Completions."""
    renamed = {usual_names.get(key, key): value for key, value in settings.items()}
    if wants_json:
        renamed["response_format"] = {"type": "json_object"}
    return wire.sampling({**renamed, "stream": is_streamed})


def total(*values: Any) -> int | None:
    """The sum of the counts that were reported, or None if none was."""
    counts = [found for value in values if (found := count(value)) is not None]
    return count(sum(counts)) if counts else None


def has_messages(body: Body) -> bool:
    """Whether a body's `messages` have roles, unlike those of an API that sends SMS or mail.

    A client's message objects count as having roles. If the list is empty, the body must name a model.
    """
    given = body.get("messages")
    if given is None or type(given) in (str, dict, int, float, bool):
        return False
    if not (messages := wire.sequence(given)):
        return names_model(body)
    return any(map(_could_be_message, (messages[0], messages[-1])))


def _could_be_message(item: Any) -> bool:
    if type(item) is dict:
        return bool(string(item.get("role")))
    return item is not None and type(item) not in (str, list, int, float, bool)


def names_model(body: Body) -> bool:
    return bool(string(body.get("model")))


def is_chat(body: Body) -> bool:
    """Whether a body names a model and has messages with roles. Web apps use these formats' paths too."""
    messages = wire.sequence(body.get("messages"))
    # A browser's chat library sends `parts` where a model's server expects `content`.
    return (
        bool(messages) and names_model(body) and has_messages(body) and "parts" not in mapping(messages[-1])
    )


def texts(text: Any, kind: str = "text") -> list[Part]:
    """A part for a text or for reasoning, or none if it is empty."""
    return [{"type": kind, "content": wire.as_text(text)}] if text else []


def result(call_id: Any, name: Any, value: Any) -> Part:
    """A tool's result. Where calls have no ids, the tool's name says which one it answers."""
    part = wire.tool_result(call_id, [text_part(wire.as_text(value))])
    return {**part, "name": name} if name and type(name) is str else part


def message(role: str, parts: list[Part]) -> Message:
    """A message of a history. One that holds only tool results gets the role `tool`."""
    only_results = parts and all(part["type"] == "tool_call_response" for part in parts)
    return {"role": "tool" if only_results else role, "parts": parts}


def output(parts: list[Part], reason: str | None, usual_reasons: Mapping[str, str]) -> Message:
    """A reply's message. Several APIs say only that the model stopped, even if it did so to call a tool."""
    finish = usual_reasons.get(reason or "") or wire.finish_reason(reason and reason.lower())
    if finish == "stop" and any(part["type"] == "tool_call" for part in parts):
        finish = "tool_call"
    return {"role": "assistant", "parts": parts, "finish_reason": finish}
