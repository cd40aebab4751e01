"""A run, prepared for the report's templates."""

from bisect import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from turnspan._model import names
from turnspan._model.entries import Attributes
from turnspan._model.recorded import RecordedRun
from turnspan._offline.profile.charges import charges_of
from turnspan._offline.report.figures import Point, Timeline, plot
from turnspan._offline.report.overview import RunHeadline
from turnspan._offline.report.sources import SourceChart
from turnspan._offline.report.transcripts import Passage
from turnspan._offline.report.turns import ActionView, Authority, ModelCallView, TurnView, error_of
from turnspan._text.messages import KINDS
from turnspan._text.terminal import dollars

_TURNS_ON_A_SCALE = 50


class RunView:
    """Everything that the report's section on one run shows."""

    def __init__(self, run: RecordedRun, summary: RunHeadline, passage: Passage) -> None:
        self.summary, self.span, self.process = summary, run.span, run.process
        self.finished = run.finished
        self.withheld = sorted(KINDS - run.process.content) if run.process else []
        self.place, self.opens_conversation = passage.place, passage.opens
        self.turns = _turn_views(run, passage)
        self.marks = summary.damage.turns
        self.left_out = _left_out(self.marks, [turn.index for turn in self.turns])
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
        self.sources = SourceChart(self.turns, charges_of(run))
        cost = [Point(turn.index, turn.cost, bool(turn.flags)) for turn in self.turns]
        self.costs = plot("Cost by turn", cost, dollars, lambda usd: f"${usd:,.9f}".rstrip("0").rstrip("."))

    def _stretches(self) -> Iterator[tuple[Timeline, list[TurnView]]]:
        """Split the turns into groups with a time scale each, so a long run's calls stay visible."""
        for first in range(0, len(self.turns), _TURNS_ON_A_SCALE):
            turns = self.turns[first : first + _TURNS_ON_A_SCALE]
            spans = [span for turn in turns for span in (turn.span, *turn.children)]
            if len(turns) == len(self.turns):
                spans.append(self.span)
            yield Timeline(spans, self.span.start), turns


def _turn_views(run: RecordedRun, passage: Passage) -> list[TurnView]:
    verdicts: dict[int, list[Attributes]] = defaultdict(list)
    for evaluation in run.evaluations:
        verdicts[evaluation.turn_index].append(evaluation.event.attributes)
    return [
        TurnView(turn, verdicts[turn.index], messages)
        for turn, messages in zip(run.turns, passage.messages, strict=True)
    ]


def _left_out(damaged: Iterable[int], shown: Sequence[int]) -> dict[int | None, list[int]]:
    """Group the turns whose records cannot be shown by the turn that follows them, or else by None."""
    groups: dict[int | None, list[int]] = {}
    for index in sorted(set(damaged).difference(shown)):
        position = bisect(shown, index)
        groups.setdefault(shown[position] if position < len(shown) else None, []).append(index)
    return groups
