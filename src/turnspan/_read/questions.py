"""Finding what the user asked among the messages of a run's first request."""

import itertools
import re
from collections.abc import Sequence
from typing import Any

from turnspan._model.values import WITHHELD

# A loop that sends one prompt teaches its format and gives examples first, and ends with the real question.
_TEACHES = re.compile(r"^[ \t]*(?:Thought|Action)(?: ?\d+)?:", re.MULTILINE)
_ASKS = re.compile(r"^[ \t]*(?:Question|(?:Current |New )?Task|New input|User|Human):", re.MULTILINE | re.I)
_AFTER_THE_QUESTION = re.compile(r"^[ \t]*(?:(?:Thought|Action|Assistant)(?: ?\d+)?:|Begin!)", re.MULTILINE)


def opening_messages(messages: Sequence[Any]) -> list[str]:
    """Return what the user said last in a run's first request: one message, or several in a row."""
    from_the_last = itertools.dropwhile(lambda message: not _is_from_user(message), reversed(messages))
    in_a_row = itertools.takewhile(lambda message: message["role"] == "user", from_the_last)
    return [_without_template(text) for text in map(said_by_user, in_a_row) if text][::-1]


def said_by_user(message: Any) -> str:
    """Return the text of a message from the user, or "" for any other."""
    parts = message["parts"] if message["role"] == "user" else ()
    texts = (str(part["content"]) for part in parts if part["type"] == "text")
    return "\n".join(text for text in texts if text != WITHHELD).strip()


def _is_from_user(message: Any) -> bool:
    """Some APIs send a tool's result in the user's role. A picture with no words is still the user's."""
    return message["role"] == "user" and any(
        part["type"] != "tool_call_response" for part in message["parts"]
    )


def _without_template(text: str) -> str:
    labels = list(_ASKS.finditer(text)) if _TEACHES.search(text) else []
    if not labels:
        return text
    return _AFTER_THE_QUESTION.split(text[labels[-1].end() :], maxsplit=1)[0].strip() or text
