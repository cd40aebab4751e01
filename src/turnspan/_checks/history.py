"""The history that a user's rule may read: a run's earlier turns, and what its user has said."""

from collections import deque
from collections.abc import Sequence
from typing import Any

from turnspan._model.facts import ActionFacts, TurnFacts
from turnspan._model.records import Message, parts_of, text_of
from turnspan._model.values import readable_json, size_of
from turnspan._read import grammar

MOST_TURNS = 1000
MOST_BYTES = 8 * 2**20


class RunHistory:
    """A run's earlier turns and user messages, live or in an audit. When full, it drops the oldest."""

    def __init__(self) -> None:
        self._entries: deque[tuple[int, TurnFacts | str, int]] = deque()  # with its turn, and its size
        self._turns = 0
        self._last: TurnFacts | None = None
        self.held_bytes = 0
        self.is_whole = True

    def on_request(self, index: int, new: Sequence[Message], *, is_first: bool) -> None:
        """Take the messages that are new in the request of turn `index`."""
        if is_first:
            self._take_opening(index, new)
            return
        latest = new[max((at + 1 for at, m in enumerate(new) if m["role"] == "assistant"), default=0) :]
        has_results = any(parts_of(message, "tool_call_response") for message in latest)
        # After a text action or an unparsed reply, a "user" message comes from the loop, not a person.
        if has_results or self._last is None or self._last.outcome in ("final", "incomplete"):
            for message in latest:
                self._take_user_message(index, message)

    def on_turn(self, turn: TurnFacts) -> None:
        """Take a turn that has closed."""
        self._last, turn.history = turn, self
        said = [turn.thought, turn.answer, *[[action.input, action.observation] for action in turn.actions]]
        self._add(turn.index, turn, size_of(said))

    def earlier(self, index: int) -> list[TurnFacts]:
        """The turns before this one, oldest first."""
        return [kept for at, kept, _ in list(self._entries) if at < index and not isinstance(kept, str)]

    def user_messages(self, index: int) -> list[str]:
        """What the user had said by this turn."""
        return [kept for at, kept, _ in list(self._entries) if at <= index and isinstance(kept, str)]

    def _take_opening(self, index: int, messages: Sequence[Message]) -> None:
        """Take the first request's messages. Replies from earlier runs among them become turns numbered 0."""
        turns: list[TurnFacts] = []
        waiting: dict[Any, ActionFacts] = {}
        for message in messages:
            if message["role"] == "assistant":
                turns.append(turn := _turn_of(message))
                waiting = dict(
                    zip([c.get("id") for c in parts_of(message, "tool_call")], turn.actions, strict=True)
                )
            for result in parts_of(message, "tool_call_response"):
                if (action := waiting.get(result.get("id"))) is not None:
                    given = result["response"]
                    action.observation = given if type(given) is str else readable_json(given)
            self._take_user_message(index, message)
        resumed, self._last = self._last, None
        kept = [entry for entry in self._entries if entry[1] is resumed]
        for entry in kept:
            self._entries.remove(entry)
        for turn in turns[:-1] if index > 1 else turns:  # in a resumed run, the last is already turn 1
            self.on_turn(turn)
        self._entries += kept
        self._last = resumed

    def _take_user_message(self, index: int, message: Message) -> None:
        text = text_of(message) if message["role"] == "user" else ""
        if text.strip() and not grammar.read_observations(text)[1]:
            self._add(index, text, size_of(text))

    def _add(self, index: int, kept: TurnFacts | str, size: int) -> None:
        self._entries.append((index, kept, size))
        self._turns += not isinstance(kept, str)
        self.held_bytes += size
        while self._entries and (self._turns > MOST_TURNS or self.held_bytes > MOST_BYTES):
            _, dropped, size = self._entries.popleft()
            self._turns -= not isinstance(dropped, str)
            self.held_bytes, self.is_whole = self.held_bytes - size, False


def _turn_of(reply: Message) -> TurnFacts:
    text = text_of(reply) or None
    actions = [ActionFacts(call["name"], call.get("arguments")) for call in parts_of(reply, "tool_call")]
    return TurnFacts(0, "action", text, actions=actions) if actions else TurnFacts(0, "final", answer=text)
