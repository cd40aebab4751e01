"""A run, prepared for the report's templates."""

from bisect import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from turnspan._model import names
from turnspan._model.entries import Attributes, SpanData
from turnspan._model.recorded import RecordedRun
from turnspan._offline.journal.family import Family, Node
from turnspan._offline.profile.charges import charges_of
from turnspan._offline.report.figures import Point, Timeline, plot
from turnspan._offline.report.overview import RunHeadline
from turnspan._offline.report.sources import SourceChart
from turnspan._offline.report.transcripts import Passage
from turnspan._offline.report.turns import ActionView, Authority, ModelCallView, NodeOf, TurnView, error_of
from turnspan._text.messages import KINDS
from turnspan._text.terminal import dollars

_TURNS_ON_A_SCALE = 50


class RunView:
    """Everything that the report's section on one run shows."""

    def __init__(self, run: RecordedRun, family: Family, summary: RunHeadline, passage: Passage) -> None:
        self.summary, self.span, self.process = summary, run.span, run.process
        self.finished, self.replay_of = run.finished, run.replay_of
        self.withheld = sorted(KINDS - run.process.content) if run.process else []
        self.place, self.opens_conversation = passage.place, passage.opens
        self.node, node_of = family.runs[run.id], partial(family.node, run.id)
        self.nested_count = sum(node.span.role == "run" for _, node in self.node.walk()) - 1
        self.turns = _turn_views(run, node_of, passage)
        self.marks = summary.damage.turns
        self.left_out = _left_out(self.marks, [turn.index for turn in self.turns])
        self.outside = [node for node in self.node.children if node.span.role != "turn"]
        self.outside_timeline = Timeline([run.span, *_spans_under(self.outside)], run.span.start)
        self.loose_tools = [ActionView.of(call, node_of) for call in run.loose_calls]
        self.has_loose = bool(run.loose) or any(node.span.role == "run" for node in self.outside)
        self.pending = [
            (group.place, [ActionView.of(call, node_of) for call in group.calls]) for group in run.pending
        ]
        chats = (span for span in run.spans() if span.role == "chat")
        self.models = list(dict.fromkeys(ModelCallView.of(chat).model for chat in chats))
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
            spans = _spans_under(turn.node for turn in turns)
            if len(turns) == len(self.turns):
                spans.append(self.span)
            yield Timeline(spans, self.span.start), turns


def _spans_under(nodes: Iterable[Node]) -> list[SpanData]:
    return [each.span for node in nodes for _, each in node.walk()]


def _turn_views(run: RecordedRun, node_of: NodeOf, passage: Passage) -> list[TurnView]:
    verdicts: dict[int, list[Attributes]] = defaultdict(list)
    for evaluation in run.evaluations:
        verdicts[evaluation.turn_index].append(evaluation.event.attributes)
    return [
        TurnView(turn, node_of, verdicts[turn.index], messages)
        for turn, messages in zip(run.turns, passage.messages, strict=True)
    ]


def _left_out(damaged: Iterable[int], shown: Sequence[int]) -> dict[int | None, list[int]]:
    """Group the turns whose records cannot be shown by the turn that follows them, or else by None."""
    groups: dict[int | None, list[int]] = {}
    for index in sorted(set(damaged).difference(shown)):
        position = bisect(shown, index)
        groups.setdefault(shown[position] if position < len(shown) else None, []).append(index)
    return groups
