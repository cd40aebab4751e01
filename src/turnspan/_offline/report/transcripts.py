"""The runs of each conversation, read on as one transcript."""

from collections import defaultdict
from typing import NamedTuple

from turnspan._model.recorded import RecordedRun
from turnspan._offline.conversation import Conversation, Said
from turnspan._offline.journal.conversations import Conversations


class Place(NamedTuple):
    """Where a run stands in its conversation, from 1."""

    number: int
    total: int


class Passage(NamedTuple):
    """A run's part of its conversation."""

    messages: list[list[Said]]  # by turn
    place: Place = Place(1, 1)  # a nested run is not counted
    opens: bool = False  # no earlier run of the conversation is in the report


class Transcripts:
    """Takes each conversation's runs oldest first, and keeps none of them."""

    def __init__(self, conversations: Conversations) -> None:
        self._conversations = conversations
        self._readers: dict[str, Conversation] = defaultdict(Conversation)  # by first run
        self._latest: dict[str, int] = {}  # the number of the latest run that each has read

    def read(self, run: RecordedRun) -> Passage:
        runs = self._conversations.runs_with(run.id)
        reader, latest = self._readers[runs[0]], self._latest.get(runs[0], 0)
        if run.id not in runs:
            return Passage(reader.read_nested(run))
        self._latest[runs[0]] = number = runs.index(run.id) + 1
        return Passage(
            reader.read(run, follows_gap=number > latest + 1), Place(number, len(runs)), not latest
        )
