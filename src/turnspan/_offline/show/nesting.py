"""Where each nested run goes in the transcript of the run that began it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from turnspan._model.actions import RecordedAction
from turnspan._model.entries import SpanData
from turnspan._model.recorded import RecordedRun
from turnspan._offline.journal.family import Family, Node
from turnspan._offline.journal.findings import JournalFinding
from turnspan._offline.journal.reader import Journal
from turnspan._offline.journal.run_problems import problems_of
from turnspan._offline.journal.spending import Amount
from turnspan._text.terminal import dollars


@dataclass(slots=True)
class Nesting:
    """Hands out the runs that one run began, each once, to the first part of it that asks."""

    journal: Journal
    family: Family
    run: RecordedRun
    problems: list[JournalFinding] = field(init=False)  # what verifying says of the run
    _left: list[Node] = field(init=False)

    def __post_init__(self) -> None:
        self.problems = problems_of(self.journal, self.run)
        runs = self.family.runs.values()
        self._left = [node for node in runs if node.parent and node.parent.run_id == self.run.id]

    @classmethod
    def load(cls, journal: Journal, name: str, family: Family | None = None) -> "Nesting":
        """Load the run with this name, and its family unless that is given."""
        run = journal.run(name)
        return cls(journal, family or Family(journal, run.id), run)

    @property
    def node(self) -> Node:
        return self.family.runs[self.run.id]

    def begun_by(self, spans: Iterable[SpanData | None], before: float = math.inf) -> list[Node]:
        """Take the runs that these spans began before a time."""
        ids = {span.span_id for span in spans if span}
        left = self._left
        taken = [n for n in left if n.parent and n.parent.span.span_id in ids and n.span.start < before]
        self._left = [node for node in left if node not in taken]
        return taken

    def begun_by_call(self, call: RecordedAction) -> list[Node]:
        """Take the runs that a tool began, itself or through the tools that it called."""
        return self.begun_by(each.span for each in (call, *call.inner_calls))

    def rest(self) -> list[Node]:
        """Take the runs that are left."""
        taken, self._left = self._left, []
        return taken


def cost_text(cost: Amount) -> str:
    """Write a summed cost, saying so if part of it is unknown."""
    if cost.value is None:
        return "cost unknown" if cost.is_partial else dollars(0)
    return "at least " * cost.is_partial + dollars(cost.value)
