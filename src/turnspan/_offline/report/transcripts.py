"""The runs of each conversation, read on as one transcript."""

from typing import NamedTuple

from turnspan._model.recorded import RecordedRun
from turnspan._offline.conversation import Conversation, Said
from turnspan._offline.journal.conversations import Conversations, Place


class Passage(NamedTuple):
    """A run's part of its conversation."""

    place: Place
    opens: bool  # no earlier run of the conversation is in the report
    messages: list[list[Said]]  # by turn


class Transcripts:
    """Takes each conversation's runs oldest first, and keeps none of them."""

    def __init__(self, conversations: Conversations) -> None:
        self._conversations = conversations
        self._open: dict[str, tuple[Conversation, int]] = {}  # by first run: with the latest run's number

    def read(self, run: RecordedRun) -> Passage:
        place = self._conversations.place(run.id)
        conversation, latest = self._open.pop(place.first_id, (Conversation(), 0))
        if place.number < place.total:
            self._open[place.first_id] = conversation, place.number
        return Passage(place, not latest, conversation.read(run, follows_gap=place.number > latest + 1))
