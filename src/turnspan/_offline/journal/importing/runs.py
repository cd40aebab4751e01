"""Sorting a trace's spans into runs and turns."""

from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, field

from turnspan._base.errors import UsageError
from turnspan._model import evidence, names
from turnspan._model.entries import Event, SpanData, SpanRole
from turnspan._model.recorded import Evaluation, RecordedTurn, scores_of
from turnspan._model.scores import LateScore
from turnspan._offline.journal.carried import guess_carried
from turnspan._offline.journal.importing import content
from turnspan._offline.journal.importing.forms import Origin, SavedSpan
from turnspan._offline.journal.importing.values import BadValue, typed_attributes
from turnspan._text.sanitizer import fix_surrogates

_ROLES: dict[str, SpanRole] = {"invoke_agent": "run", "react": "turn", "execute_tool": "tool"}
_SCORE = "score"
_SpanKey = tuple[int, int]  # the ids of the trace and of the span


@dataclass(slots=True)
class TracedRun:
    """As much of one run as a trace holds."""

    id: str
    origin: Origin
    span: SpanData | None = None
    turns: dict[int, RecordedTurn] = field(default_factory=dict)  # by index
    loose: list[SpanData] = field(default_factory=list)  # calls that belong to no turn
    strays: list[SpanData] = field(default_factory=list)  # calls whose turn is not in the trace
    verdicts: list[SpanData] = field(default_factory=list)
    scores: list[LateScore] = field(default_factory=list)  # those given after the run

    def spans(self) -> list[SpanData]:
        """Return the spans that the run itself made."""
        in_turns = [span for turn in self.turns.values() for span in (turn.span, *turn.children)]
        return [*([self.span] if self.span else []), *in_turns, *self.loose, *self.strays]

    def evaluations(self, turn_indexes: dict[int, int]) -> list[Evaluation]:
        """Return the judges' verdicts on these turns, which are given by span id."""
        return [
            Evaluation(self.id, turn_indexes[span.parent_id], span.trace_id, span.parent_id, event)
            for span in self.verdicts
            if span.parent_id is not None and span.parent_id in turn_indexes
            for event in span.events
            if event.name == names.EVALUATION_EVENT
        ]


def runs_in(spans: Iterable[SavedSpan], source: str) -> list[TracedRun]:
    """Return the runs that turnspan's spans belong to. Other spans only link children to parents."""
    unique = {(span.trace_id, span.span_id): span for span in spans}  # a retried export repeats spans
    runs: dict[str, TracedRun] = {}
    calls: dict[str, list[SpanData]] = {}
    for saved in sorted(unique.values(), key=lambda span: span.end):
        if names.RUN_ID not in saved.attributes:
            continue
        span = _restored(saved, source)
        run_id = str(span.attributes[names.RUN_ID])
        run = runs.get(run_id) or runs.setdefault(run_id, TracedRun(run_id, saved.origin))
        operation = span.attributes.get(names.OPERATION)
        if operation is None:
            run.verdicts.append(span)
        elif operation == _SCORE:
            run.scores += (
                LateScore(run_id, *score, span.start) for score in scores_of(span.attributes).items()
            )
        elif span.role == "run":
            run.span, run.origin = span, saved.origin
        elif span.role == "turn":
            turn = RecordedTurn(span, [])
            if turn.index < 1 or run.turns.setdefault(turn.index, turn) is not turn:
                raise UsageError(f"{source} has a turn whose {names.TURN_INDEX} is missing or repeated")
        else:
            calls.setdefault(run_id, []).append(span)
    parents = {key: span.parent_id for key, span in unique.items()}
    for run in runs.values():
        _place_calls(run, calls.get(run.id, []), parents)
    return list(runs.values())


def _restored(saved: SavedSpan, source: str) -> SpanData:
    if not (saved.trace_id and saved.span_id and 0 < saved.start <= saved.end):
        raise UsageError(f"{source} has a span without its ids or times; save the whole trace, not a search")
    try:
        attributes = typed_attributes(saved.attributes)
        events = [
            Event(fix_surrogates(each.name), each.time, typed_attributes(each.attributes))
            for each in saved.events
        ]
        run_id = attributes[names.RUN_ID]
        if not (isinstance(run_id, str) and run_id.isascii() and run_id.isalnum()):
            raise BadValue(names.RUN_ID)
    except BadValue as error:
        raise UsageError(f"span {saved.span_id:016x} in {source} has a bad value for {error}") from None
    role = _ROLES.get(str(attributes.get(names.OPERATION)), "chat")
    ids = (saved.trace_id, saved.span_id, saved.parent_id or None)
    error_text = saved.error and fix_surrogates(saved.error)
    span = SpanData(
        role, fix_surrogates(saved.name), *ids, saved.start, saved.end, error_text, attributes, events=events
    )
    content.separate_content(span)
    if role == "chat" and (carried := guess_carried(span)) is not None:
        evidence.CARRIED.write(span, carried)  # so that `diff` can put the request together again
    return span


def _place_calls(run: TracedRun, calls: list[SpanData], parents: dict[_SpanKey, int]) -> None:
    """Put each call with its nearest turn or run. Other libraries' spans may lie between, or be absent."""
    turns = sorted(run.turns.values(), key=lambda turn: turn.span.start)
    homes = {(turn.span.trace_id, turn.span.span_id): turn.children for turn in turns}
    if run.span:
        homes[run.span.trace_id, run.span.span_id] = run.loose
    for call in calls:
        key, passed = (call.trace_id, call.parent_id or 0), set[_SpanKey]()
        while key not in homes and key in parents and key not in passed:
            passed.add(key)
            key = (call.trace_id, parents[key])
        home = homes.get(key, run.strays)
        homes |= dict.fromkeys(passed, home)
        if home is run.strays:
            latest = bisect_right(turns, call.start, key=lambda turn: turn.span.start) - 1
            if latest >= 0 and call.end <= turns[latest].span.end:
                home = turns[latest].children
        home.append(call)
    for turn in turns:
        content.restore_observation(turn.span, turn.children)
