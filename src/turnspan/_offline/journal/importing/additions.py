"""What a traced run adds to the journal, given what the journal already holds of it."""

from bisect import bisect_right
from dataclasses import dataclass, field, replace

from turnspan._model import hashing, names
from turnspan._model.entries import Attributes, Entry, SpanData
from turnspan._model.recorded import Evaluation, RecordedRun, RecordedTurn
from turnspan._model.scores import LateScore
from turnspan._offline.journal.importing.runs import TracedRun

_FINEST_TIME = 1000  # nanoseconds: Jaeger keeps microseconds
_REPEATED_ON_TURNS = (names.AGENT_NAME, names.CONVERSATION_ID, names.RUN_ID, names.USER_ID, names.TAG_PREFIX)


@dataclass(slots=True)
class Additions:
    """The records to write for one run."""

    entries: list[Entry] = field(default_factory=list)
    evaluations: list[Evaluation] = field(default_factory=list)
    scores: list[LateScore] = field(default_factory=list)
    left_out: int = 0  # calls that no record can hold

    def __bool__(self) -> bool:
        return bool(self.entries or self.evaluations or self.scores)


def additions_of(
    run: TracedRun, known: RecordedRun | None, scored: list[LateScore], source: str
) -> Additions:
    """Return what the journal lacks. A run that was recorded here gets no span from a trace."""
    additions = Additions()
    turns = list(known.turns) if known else []
    if run.spans() and (known is None or known.imported_from is not None):
        additions.entries = _entries(run, known, source)
        turns += run.turns.values()
        held = _held(known) | {span.span_id for entry in additions.entries for span in entry.spans}
        additions.left_out = sum(span.span_id not in held for span in run.spans())
    judged = set(map(_identity, known.evaluations if known else ()))
    verdicts = run.evaluations({turn.span.span_id: turn.index for turn in turns})
    additions.evaluations = [verdict for verdict in verdicts if _identity(verdict) not in judged]
    if known or run.spans():
        given = set(map(_score_identity, scored))
        additions.scores = [score for score in run.scores if _score_identity(score) not in given]
    return additions


def _entries(run: TracedRun, known: RecordedRun | None, source: str) -> list[Entry]:
    entries = [] if known else [Entry("start", run.id, [_opening_span(run, source)])]
    turns = {turn.index: turn for turn in known.turns} if known else {}
    # The original hashes cover text that a trace may lack, so the copy gets a chain of its own.
    link = _last_link(run.id, list(turns.values()))
    for index in sorted(run.turns.keys() - turns.keys()):
        turn = turns[index] = run.turns[index]
        turn.span.attributes |= {names.IMPORT_SOURCE: source, names.CHAIN_PREV: link}
        turn.span.attributes[names.CHAIN_HASH] = link = hashing.chain_link(turn.span)
        entries.append(Entry("turn", run.id, [turn.span, *turn.children]))
    held = _held(known)
    starts = sorted((turn.span.start, index) for index, turn in turns.items())
    for call in run.strays:
        if call.role == "tool" and call.span_id not in held:
            position = bisect_right(starts, call.start, key=lambda start: start[0])
            before = turns[starts[position - 1][1]] if position else None
            number = 1 if before is None else before.index + (call.parent_id != before.span.span_id)
            call.attributes[names.IMPORT_SOURCE] = source
            entries.append(Entry("action", run.id, [call], number))
    if run.span and not (known and known.finished):
        run.span.attributes |= {names.IMPORT_SOURCE: source, names.CHAIN_HASH: link}
        entries.append(Entry("end", run.id, [run.span, *run.loose]))
    return entries


def _opening_span(run: TracedRun, source: str) -> SpanData:
    """Make the run's span as it was at the start. If the trace lacks it, its turns say whose it was."""
    attributes: Attributes
    if run.span:
        left_to_the_end = (names.CHAIN_HASH, names.IMPORT_CUT_TEXTS, names.SCORE_PREFIX, names.FLAG_PREFIX)
        attributes = {k: v for k, v in run.span.attributes.items() if not k.startswith(left_to_the_end)}
        attributes[names.IMPORT_SOURCE] = source
        return replace(run.span, end=0, error=None, attributes=attributes, content={}, events=[])
    first = min(run.spans(), key=lambda span: (span.role != "turn", span.start))
    attributes = {k: v for k, v in first.attributes.items() if k.startswith(_REPEATED_ON_TURNS)}
    attributes |= {names.OPERATION: "invoke_agent", names.IMPORT_SOURCE: source}
    name = f"invoke_agent {attributes.get(names.AGENT_NAME, '')}".strip()
    return SpanData(
        "run", name, first.trace_id, first.parent_id or 0, None, first.start, attributes=attributes
    )


def _last_link(run_id: str, turns: list[RecordedTurn]) -> str:
    links = {str(turn.span.attributes.get(names.CHAIN_HASH)) for turn in turns}
    followed = {str(turn.span.attributes.get(names.CHAIN_PREV)) for turn in turns}
    return min(links - followed, default=hashing.chain_start(run_id))


def _held(known: RecordedRun | None) -> set[int]:
    if known is None:
        return set()
    pending = (call.span for group in known.pending for call in group.with_inner_calls())
    return {span.span_id for span in (*known.spans(), *pending) if span}


def _identity(verdict: Evaluation) -> tuple[int, int, str]:
    name = str(verdict.event.attributes.get(names.EVALUATION_NAME))
    return verdict.turn_index, verdict.event.time // _FINEST_TIME, name


def _score_identity(score: LateScore) -> tuple[str, float, int]:
    return score.name, score.value, score.time // _FINEST_TIME
