"""Checking each run's own chain, `react.chain.*`, as its records go by."""

from collections.abc import Iterator
from dataclasses import dataclass

from turnspan._deliver.journal.layout import Record
from turnspan._deliver.journal.texts import TEXT
from turnspan._model import hashing, names
from turnspan._model.entries import SpanData


def link_of(turn: Record) -> str:
    """Compute `hashing.chain_link` from a turn's record alone: a reference is already its text's hash."""
    attributes, short = dict(turn["attributes"]), {}
    for name, value in turn.get("content", {}).items():
        if isinstance(value, str):
            short[name] = value
        else:
            attributes[name] = value[TEXT]
    return hashing.chain_link(SpanData("turn", "", 0, 0, None, 0, attributes=attributes, content=short))


@dataclass(slots=True)
class _OpenRun:
    """A run whose chain is not yet known to be whole."""

    # In a whole chain each hash appears twice, in any order: on its own turn, and on the next record.
    named_once: set[str]
    last_at: tuple[str, int]  # the file and line of its end, or else of its start
    has_ended: bool = False


class RunLinks:
    """Follows the runs that start in one writer's segments, and forgets each once it is whole."""

    def __init__(self) -> None:
        self._runs: dict[str, _OpenRun] = {}

    def start(self, run_id: str, file: str, line: int) -> None:
        self._runs[run_id] = _OpenRun({hashing.chain_start(run_id)}, (file, line))

    def turn(self, run_id: str, attributes: Record) -> None:
        if run := self._runs.get(run_id):
            run.named_once ^= {attributes[names.CHAIN_PREV], attributes[names.CHAIN_HASH]}
            self._forget_if_whole(run_id)

    def end(self, run_id: str, attributes: Record, file: str, line: int) -> None:
        if run := self._runs.get(run_id):
            run.named_once ^= {attributes.get(names.CHAIN_HASH) or hashing.chain_start(run_id)}
            run.last_at, run.has_ended = (file, line), True
            self._forget_if_whole(run_id)

    def _forget_if_whole(self, run_id: str) -> None:
        run = self._runs[run_id]
        if run.has_ended and not run.named_once:
            del self._runs[run_id]

    def excuse_open_runs(self) -> None:
        """Stop following the open runs: after a reported gap, a missing link says nothing new."""
        self._runs.clear()

    def broken(self, *, even_unended: bool) -> Iterator[tuple[str, str, int]]:
        """Yield the id, file and line of each run with a link missing."""
        for run_id, run in self._runs.items():
            if run.has_ended or (even_unended and len(run.named_once) > 1):
                yield run_id, *run.last_at


class RootedLinks:
    """Finds the turns that link back to their run's start. Only their hashes count for `--head`."""

    def __init__(self) -> None:
        self._tips: set[str] = set()
        self._waiting: dict[str, str] = {}  # prev -> hash, for a turn that came before its predecessor

    def add(self, run_id: str, attributes: Record) -> list[str]:
        """Take in a turn, and return the links that it joins to the start of their run."""
        link = attributes[names.CHAIN_PREV]
        self._waiting[link] = attributes[names.CHAIN_HASH]
        if link not in self._tips and link != hashing.chain_start(run_id):
            return []
        self._tips.discard(link)
        rooted = []
        while link in self._waiting:
            link = self._waiting.pop(link)
            rooted.append(link)
        self._tips.add(link)
        return rooted
