"""What the user said, read back from the messages that a run sent to its model."""

from collections.abc import Callable, Sequence
from typing import Any

from turnspan._deliver.journal.layout import Record
from turnspan._deliver.journal.texts import unpack
from turnspan._model import names
from turnspan._model.recorded import RecordedRun, RecordedTurn
from turnspan._read.questions import opening_messages, said_by_user

Messages = Sequence[Any]  # a chat span's `gen_ai.input.messages`, which holds what was new in the request


def _later_messages(messages: Messages) -> list[str]:
    """Return what the user added after a tool's result.

    A loop with no tool messages sends its observations in the user's role, so nothing is taken from it.
    """
    results = [
        position
        for position, message in enumerate(messages)
        if any(part["type"] == "tool_call_response" for part in message["parts"])
    ]
    return list(filter(None, map(said_by_user, messages[results[-1] :]))) if results else []


def _question_in(messages: Messages) -> str | None:
    """Return the question in a run's first request."""
    return "\n".join(opening_messages(messages)) or None


def question_of(run: RecordedRun) -> str | None:
    """Return what the user asked, or None if the run's first request was not recorded."""
    if not run.turns or run.turns[0].index != 1:
        return None
    return _question_in(_first_request(run.turns[0]))


def user_text(spans: list[Record], find: Callable[[str], str | None]) -> dict[str, str]:
    """Return the `question` or the later `user` words in a turn's record, without decoding the rest."""
    turn = spans[0]
    own = [span for span in spans if span["role"] == "chat" and span["parent_id"] == turn["span_id"]]
    if not own:
        return {}
    messages = min(own, key=lambda chat: chat["start"]).get("content", {}).get(names.INPUT_MESSAGES, [])
    if turn["attributes"].get(names.TURN_INDEX) == 1:
        field, text = "question", _question_in(unpack(messages, find))
    else:
        # Most later requests hold only observations, which are long and need not be fetched.
        is_said = _later_messages(unpack(messages, lambda _: "[]"))
        field, text = "user", "\n".join(_later_messages(unpack(messages, find))) if is_said else None
    return {field: text} if text else {}


def _first_request(turn: RecordedTurn) -> Messages:
    return turn.own_chats[0].content.get(names.INPUT_MESSAGES, ()) if turn.own_chats else ()
