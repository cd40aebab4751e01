"""A run that takes up a conversation which another run left waiting, perhaps in another process."""

from collections.abc import Iterable

from turnspan._model.hashing import outline, sha256
from turnspan._model.records import Message, Request, parts_of, text_of
from turnspan._turns.actions import Action, native_action
from turnspan._turns.history import last_reply

_SHORTEST_RANDOM_ID = 20  # a server that counts its calls gives every user the same ids


def calls_in(messages: Iterable[Message]) -> list[Action]:
    """The native tool calls of these messages, as actions."""
    return [native_action(call) for message in messages for call in parts_of(message, "tool_call")]


def calls_answered_by(request: Request) -> list[Action]:
    """The calls whose results the request ends with."""
    length = len(request.items)
    if not (length and parts_of(request.message(length - 1), "tool_call_response")):
        return []
    return calls_in(map(request.message, range(*last_reply(request))))


def conversation_key(messages: Iterable[Message], user_id: str | None) -> str | None:
    """An id that every process works out alike from a conversation's first tool call, if that is unique."""
    question = None
    for message in messages:
        if question is None and message["role"] == "user":
            question = outline(text_of(message))  # it is not redacted, and the id is exported
        if calls := parts_of(message, "tool_call"):
            call_id = str(calls[0].get("id") or "")
            is_unique = len(call_id) >= _SHORTEST_RANDOM_ID
            return sha256(ascii((user_id, question, call_id)))[-32:] if is_unique else None
    return None
