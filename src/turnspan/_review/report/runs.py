"""A run, and all the runs together, as the report tells them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from turnspan._model import names
from turnspan._model.entries import Attributes
from turnspan._model.recorded import RecordedRun, flags_of, scores_of
from turnspan._review.report.checks import JournalChecks
from turnspan._review.report.figures import Point, Timeline, number, plot
from turnspan._review.report.turns import (
    ActionView,
    Authority,
    ModelCallView,
    TurnView,
    error_of,
    request_of,
    seconds,
)
from turnspan._text.messages import KINDS
from turnspan._text.terminal import dollars, one_line

_TURNS_ON_A_SCALE = 50


@dataclass(frozen=True, slots=True)
class Amount:
    """A sum that may lack some of its terms. `value` is None if it lacks them all."""

    value: float | None
    is_partial: bool

    @classmethod
    def of(cls, terms: Iterable[float | None], *, is_partial: bool) -> "Amount":
        known = [term for term in terms if term is not None]
        return cls(sum(known) if known else None, is_partial)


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
    is_suspect: bool
    is_whole: bool

    @classmethod
    def of(cls, run: RecordedRun, checked: JournalChecks) -> "RunHeadline":
        attributes, turns = run.span.attributes, [turn.span.attributes for turn in run.turns]

        def amount(gaps: str, of_run: Sequence[str], of_turn: Sequence[str]) -> Amount:
            if run.finished:
                terms = (number(attributes, key) for key in of_run)
                return Amount.of(terms, is_partial=bool(attributes.get(gaps)))
            return Amount.of((number(turn, key) for turn in turns for key in of_turn), is_partial=True)

        request = request_of(run.turns[0]) if run.turns and run.turns[0].index == 1 else None
        flags = Counter(dict.fromkeys(flags_of(attributes), 0))
        flags.update(flag for turn in turns for flag in flags_of(turn))
        return cls(
            id=run.id,
            agent=str(attributes.get(names.AGENT_NAME, "agent")),
            request=one_line(request or "", 70),
            parent_id=str(attributes[names.RUN_PARENT_ID]) if names.RUN_PARENT_ID in attributes else None,
            start=run.span.start,
            seconds=seconds(run.span),
            outcome=str(attributes.get(names.RUN_OUTCOME, "ended")) if run.finished else "unfinished",
            turns=len(turns),
            flagged_turns=sum(bool(flags_of(turn)) for turn in turns),
            blocked_turns=sum(names.GUARD_RULE in turn for turn in turns),
            flags=flags,
            tokens=amount(
                names.RUN_CALLS_WITHOUT_USAGE,
                (names.RUN_INPUT_TOKENS, names.RUN_OUTPUT_TOKENS),
                (names.TURN_INPUT_TOKENS, names.TURN_OUTPUT_TOKENS),
            ),
            cost=amount(names.RUN_CALLS_WITHOUT_PRICE, (names.RUN_COST,), (names.TURN_COST,)),
            is_suspect=bool(checked.verification.problems_of(run)),
            is_whole=run.whole,
        )


class Overview:
    """The totals over all the runs in the report."""

    def __init__(self, runs: Sequence[RunHeadline]) -> None:
        self.runs = runs
        self.agents = list(dict.fromkeys(run.agent for run in runs))
        self.turns = sum(run.turns for run in runs)
        self.flagged_turns = sum(run.flagged_turns for run in runs)
        self.flags = sum((run.flags for run in runs), Counter[str]())
        self.tokens = _total([run.tokens for run in runs])
        self.cost = _total([run.cost for run in runs])


def _total(amounts: Sequence[Amount]) -> Amount:
    is_partial = any(amount.is_partial or amount.value is None for amount in amounts)
    return Amount.of((amount.value for amount in amounts), is_partial=is_partial)


class RunView:
    """Everything that the report's section on one run shows."""

    def __init__(self, run: RecordedRun, summary: RunHeadline, checked: JournalChecks) -> None:
        self.summary, self.span, self.process = summary, run.span, run.process
        self.finished = run.finished
        self.problems = checked.verification.problems_of(run)
        self.scores = scores_of(run.span.attributes)
        self.withheld = sorted(KINDS - run.process.content) if run.process else []
        self.turns = _turn_views(run)
        self.loose = sorted(run.loose, key=lambda span: span.start)
        self.loose_timeline = Timeline([run.span, *run.loose], run.span.start)
        self.loose_tools = [ActionView.of(call) for call in run.loose_calls]
        self.loose_calls = [ModelCallView.of(span) for span in self.loose if span.role == "chat"]
        self.pending = [(group.place, [ActionView.of(call) for call in group.calls]) for group in run.pending]
        calls = [call for turn in self.turns for call in turn.calls] + self.loose_calls
        self.models = list(dict.fromkeys(call.model for call in calls))
        self.error = error_of(run.span)
        self.authority = Authority.of(run.span.attributes)
        answer = run.span.content.get(names.ANSWER)
        self.answer = None if any(turn.answer == answer for turn in self.turns) else answer
        texts = run.prompts
        self.prompts: dict[str, tuple[TurnView, str | None]] = {}  # by hash: the first turn, and the text
        for turn in self.turns:
            if digest := str(turn.span.attributes.get(names.PROMPT_HASH, "")):
                self.prompts.setdefault(digest, (turn, texts.get(digest)))
        self.stretches = list(self._stretches())
        context = [Point(turn.index, turn.context, bool(turn.flags)) for turn in self.turns]
        cost = [Point(turn.index, turn.cost, bool(turn.flags)) for turn in self.turns]
        self.plots = [
            plot("Context size by turn", context, "{:,.0f} input tokens".format, "{:,.0f}".format),
            plot("Cost by turn", cost, dollars, lambda level: f"${level:,.9f}".rstrip("0").rstrip(".")),
        ]

    def _stretches(self) -> Iterator[tuple[Timeline, list[TurnView]]]:
        """Split the turns into groups with a time scale each, so a long run's calls stay visible."""
        for first in range(0, len(self.turns), _TURNS_ON_A_SCALE):
            turns = self.turns[first : first + _TURNS_ON_A_SCALE]
            spans = [span for turn in turns for span in (turn.span, *turn.children)]
            if len(turns) == len(self.turns):
                spans.append(self.span)
            yield Timeline(spans, self.span.start), turns


def _turn_views(run: RecordedRun) -> list[TurnView]:
    verdicts: dict[int, list[Attributes]] = defaultdict(list)
    for evaluation in run.evaluations:
        verdicts[evaluation.turn_index].append(evaluation.event.attributes)
    views: list[TurnView] = []
    for turn in run.turns:
        # Elsewhere, a message with the user's role is the loop's report of a tool.
        answered = bool(views) and views[-1].outcome == "final" and views[-1].index == turn.index - 1
        views.append(TurnView(turn, verdicts[turn.index], follows_a_person=turn.index == 1 or answered))
    return views
