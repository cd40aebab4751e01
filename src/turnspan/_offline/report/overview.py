"""The list of runs: each run's headline, the rows that they make, and their totals."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import urlencode

from turnspan._model import names
from turnspan._model.recorded import RecordedRun, flags_of, scores_of, tags_of
from turnspan._offline.conversation import opening_request
from turnspan._offline.journal.spending import Amount, spent_by_run
from turnspan._offline.report import outcomes
from turnspan._offline.report.damage import RunDamage
from turnspan._offline.report.turns import seconds
from turnspan._text.terminal import one_line

_CHOICE_GROUPS = ("Score", "Outcome", "Record", "User", "Tag", "Conversation")


class Choice(NamedTuple):
    """A fact that runs can be filtered by. `name` is that of a score or a tag."""

    group: str
    value: str
    name: str = ""

    @property
    def in_link(self) -> str:
        field = ".".join(filter(None, (self.group.lower(), self.name)))
        return urlencode({field: self.value}, errors="replace")


@dataclass(frozen=True, slots=True)
class RunHeadline:
    """The figures of one run that the list of runs and the run's own heading show."""

    id: str
    agent: str
    request: str
    parent_id: str | None
    start: int
    seconds: float | None
    outcome: str
    turns: int
    flagged_turns: int
    blocked_turns: int
    flags: Counter[str]  # how many turns have each
    tokens: Amount
    cost: Amount
    conversation: str | None
    user: str | None
    tags: dict[str, str]
    scores: dict[str, bool | int | float]
    turn_outcomes: frozenset[str]  # with "uncertain" if a turn is
    imported_from: str | None
    cut_texts: int
    damage: RunDamage
    is_whole: bool

    @classmethod
    def of(cls, run: RecordedRun, damage: RunDamage) -> "RunHeadline":
        attributes, turns = run.span.attributes, [turn.span.attributes for turn in run.turns]

        def text(name: str) -> str | None:
            return str(attributes[name]) if name in attributes else None

        spent = spent_by_run(run)
        turn_outcomes = {str(turn.get(names.TURN_OUTCOME)) for turn in turns}
        turn_outcomes.update("uncertain" for turn in turns if turn.get(names.UNCERTAIN))
        flags = Counter(dict.fromkeys(flags_of(attributes), 0))
        flags.update(flag for turn in turns for flag in flags_of(turn))
        return cls(
            id=run.id,
            agent=str(attributes.get(names.AGENT_NAME, "agent")),
            request=one_line(opening_request(run), 120),
            parent_id=text(names.RUN_PARENT_ID),
            start=run.span.start,
            seconds=seconds(run.span),
            outcome=run.outcome,
            turns=len(turns),
            flagged_turns=sum(bool(flags_of(turn)) for turn in turns),
            blocked_turns=sum(names.GUARD_RULE in turn for turn in turns),
            flags=flags,
            tokens=spent.tokens,
            cost=spent.cost,
            conversation=text(names.CONVERSATION_ID),
            user=text(names.USER_ID),
            tags=tags_of(attributes),
            scores=scores_of(attributes),
            turn_outcomes=frozenset(turn_outcomes),
            imported_from=run.imported_from,
            cut_texts=run.cut_texts,
            damage=damage,
            is_whole=run.whole,
        )

    def choices(self) -> Iterator[Choice]:
        """Yield each choice in the filter of runs that keeps this one."""
        if any(value is False for value in self.scores.values()):
            yield Choice("Score", "any failed")
        for name, value in self.scores.items():
            told = ("passed" if value else "failed") if isinstance(value, bool) else f"{value:g}"
            yield Choice("Score", told, name)
        yield Choice("Outcome", self.outcome)
        if self.damage.mark:
            yield Choice("Record", self.damage.mark)
        if self.imported_from is not None:
            yield Choice("Record", "imported")
        if self.user:
            yield Choice("User", self.user)
        yield from (Choice("Tag", value, key) for key, value in self.tags.items())
        if self.conversation:
            yield Choice("Conversation", self.conversation)


class Row:
    """A request with its nested runs, or a whole conversation. Each run comes with its callers."""

    def __init__(self, lineages: Sequence[Sequence[RunHeadline]]) -> None:
        self.runs = runs = [lineage[0] for lineage in lineages]
        self.requests = [run for run, *callers in lineages if not callers] or runs
        self.first, self.outcome = self.requests[0], self.requests[-1].outcome
        self.other_outcomes = Counter(run.outcome for run in runs if run is not self.requests[-1])
        self.turns = sum(run.turns for run in runs)
        self.blocked_turns = sum(run.blocked_turns for run in runs)
        self.flags = Counter[str]()
        for run in runs:
            self.flags.update(run.flags)  # unlike a sum, this keeps a flag that no turn has
        self.seconds = sum((Amount(run.seconds) for run in self.requests), Amount()).value
        self.cost = sum((run.cost for run in runs), Amount())
        self.standings = {(run.damage.mark, run.is_whole, run.imported_from): run for run in runs}.values()
        self.tags = list(dict.fromkeys(tag for run in self.requests for tag in run.tags.items()))
        scores = [score for run in runs for score in run.scores.items()]
        self.scores = {name: min(value for its, value in scores if its == name) for name in dict(scores)}
        # A nested run is part of its caller's work, so a filter that keeps the caller keeps it too.
        self.choices = {
            lineage[0].id: sorted({choice.in_link for run in lineage for choice in run.choices()})
            for lineage in lineages
        }

    def order(self) -> dict[str, str | float | None]:
        """Return the row's value for each key that the list sorts by. None is unknown."""
        scores = {
            f"score.{name}": float(value) for name, value in self.scores.items() if math.isfinite(value)
        }
        return {
            "agent": self.first.agent,
            "start": self.first.start / 1e9,
            "outcome": self.outcome,
            "turns": self.turns,
            "seconds": self.seconds,
            "cost": self.cost.value,
            **scores,
        }


class Overview:
    """The totals over all the runs in the report."""

    def __init__(self, runs: Sequence[RunHeadline]) -> None:
        self.runs, self.rows = runs, _rows(runs)
        self.agents = list(dict.fromkeys(run.agent for run in runs))
        self.turns = sum(run.turns for run in runs)
        self.flagged_turns = sum(run.flagged_turns for run in runs)
        self.flags = sum((run.flags for run in runs), Counter[str]())
        self.tokens = sum((run.tokens for run in runs), Amount())
        self.cost = sum((run.cost for run in runs), Amount())
        self.ids = {run.id for run in runs}
        self.imported = sum(run.imported_from is not None for run in runs)
        self.score_names = sorted({name for run in runs for name in run.scores})
        seen = {outcome for run in runs for outcome in (run.outcome, *run.turn_outcomes)}
        self.outcomes = {name: meaning for name, meaning in outcomes.MEANINGS.items() if name in seen}
        counts = Counter(choice for run in runs for choice in run.choices())
        ordered = sorted(counts.items(), key=lambda counted: (counted[0].name, counted[0].value))
        self.choices = {
            group: [(choice, count) for choice, count in ordered if choice.group == group]
            for group in _CHOICE_GROUPS
        }


def _rows(runs: Sequence[RunHeadline]) -> list[Row]:
    by_id = {run.id: run for run in runs}
    groups: dict[object, list[list[RunHeadline]]] = {}
    for run in runs:
        lineage = [run]
        # An edited or imported record may make a circle.
        while (caller := by_id.get(lineage[-1].parent_id or "")) and caller not in lineage:
            lineage.append(caller)
        outermost = lineage[-1]
        key = (outermost.user, outermost.conversation) if outermost.conversation else outermost.id
        groups.setdefault(key, []).append(lineage)
    return [Row(lineages) for lineages in groups.values()]
