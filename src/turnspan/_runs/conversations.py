"""Telling that a framework's run follows up an earlier one, when neither was given a conversation."""

from collections.abc import Sequence

from turnspan._base.locks import Lock
from turnspan._model.records import Message, text_of

_MOST_KEPT = 4096
_REPLY_START = 100


def _key(owner: object, messages: Sequence[Message], length: int) -> int:
    question = next((text_of(message) for message in messages if message["role"] == "user"), None)
    return hash((owner, question, length, repr(messages[length - 1]["parts"])))


class Conversations:
    """Where the latest runs left off. Only hashes of their text are kept."""

    def __init__(self) -> None:
        self._left_at: dict[int, tuple[str | None, int, int]] = {}
        self._lock = Lock()

    def remember(self, owner: object, messages: Sequence[Message], reply: str, conversation: str) -> None:
        """Note a run's last request and its reply. If two runs are alike, a follow-up joins neither."""
        key, start = _key(owner, messages, len(messages)), reply.strip()[:_REPLY_START]
        with self._lock:
            self._left_at[key] = (None if key in self._left_at else conversation, len(start), hash(start))
            if len(self._left_at) > _MOST_KEPT:
                del self._left_at[next(iter(self._left_at))]

    def continued_by(self, owner: object, messages: Sequence[Message]) -> str | None:
        """The conversation whose last request and reply these messages repeat, if there is one."""
        for at in range(len(messages) - 1, 0, -1):
            if messages[at]["role"] == "assistant" and (left := self._left_at.get(_key(owner, messages, at))):
                conversation, length, start = left
                return conversation if hash(text_of(messages[at]).strip()[:length]) == start else None
        return None
