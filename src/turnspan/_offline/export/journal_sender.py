"""Sending a journal's spans to a backend, with their original ids and times."""

import bisect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event, ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, SpanKind, Status, StatusCode, TraceFlags

from turnspan._base.errors import UsageError
from turnspan._deliver.journal import layout
from turnspan._deliver.otlp import batches
from turnspan._deliver.otlp.client import OtlpClient, cause
from turnspan._deliver.otlp.transport import Response
from turnspan._deliver.otlp.undelivered import Receipts, endpoint_key, span_id_of
from turnspan._deliver.score_spans import RunSpan, score_span
from turnspan._model import names
from turnspan._model.entries import Attributes, Entry, SpanData
from turnspan._model.entries import Event as EventData
from turnspan._model.recorded import Evaluation, Process, place_of_pending
from turnspan._model.scores import LateScore
from turnspan._offline.journal.bookmarks import Bookmarks, line_starts
from turnspan._offline.journal.reader import Journal, TextCache
from turnspan._text.fit import Budget, cut, to_json

_RECORDS_AT_ONCE = 128
_BYTES_AT_ONCE = 1024 * 1024  # of journal records; small, so that little is resent after a failure


@dataclass(slots=True)
class SendResult:
    """How much was sent, and whether the backend took it all."""

    spans: int = 0
    damaged: int = 0  # records that were left out
    refused: int = 0  # spans that the backend will not take, which were passed over
    why: str = ""  # the cause of the latest failure
    delivered: bool = True  # False once the backend has stopped taking spans
    has_unreadable_files: bool = False
    has_imported_runs: bool = False  # which are left out, since they came from a backend
    has_retests: bool = False  # which are left out, since they are not production's

    def count(self, spans: int, response: Response) -> bool:
        """Count the answer to a request. False if its spans, and all after them, must wait."""
        if response.kind != "accepted":
            self.why = cause(response)
        self.delivered = response.is_final
        if self.delivered:
            self.refused += response.lost(spans)
            self.spans += spans - response.lost(spans)
        return self.delivered


def _context(trace_id: int, span_id: int) -> SpanContext:
    return SpanContext(trace_id, span_id, is_remote=False, trace_flags=TraceFlags(TraceFlags.SAMPLED))


def _span_id_for(identity: str) -> int:
    """The id of a span that is made at export, which is the same at each export."""
    return int(layout.text_hash(identity)[:16], 16) or 1


class _Origin:
    """The resource and scope of the process that recorded some spans."""

    def __init__(self, process: Process | None, otherwise: Resource | None = None) -> None:
        self.resource = Resource(process.resource) if process else otherwise or Resource({})
        self._scope = InstrumentationScope(names.SCOPE, process.turnspan if process else None)

    def span(self, data: SpanData, budget: Budget) -> ReadableSpan:
        failed = data.error is not None
        return ReadableSpan(
            name=data.name,
            context=_context(data.trace_id, data.span_id),
            parent=_context(data.trace_id, data.parent_id) if data.parent_id else None,
            resource=self.resource,
            attributes=data.attributes | budget.spend(data),
            events=[Event(event.name, event.attributes, event.time) for event in data.events],
            kind=SpanKind.CLIENT if data.role == "chat" else SpanKind.INTERNAL,
            status=Status(StatusCode.ERROR, data.error or None) if failed else Status(),
            start_time=data.start,
            end_time=data.end,
            instrumentation_scope=self._scope,
        )

    def entry(self, entry: Entry, budget: Budget) -> list[ReadableSpan]:
        # In the order they ended, as the budget was spent at the time.
        return [self.span(data, budget) for data in (*entry.spans[1:], entry.spans[0]) if data.end]


def _evaluation_span(evaluation: Evaluation, turn_end: int | None) -> SpanData:
    """Make a child span of the judged turn to carry a verdict, as the turn may be sent already."""
    event = evaluation.event
    attributes: Attributes = {
        name: cut(value) if isinstance(value, str) else value for name, value in event.attributes.items()
    }
    identity = to_json([evaluation.span_id, event.time, attributes.get(names.EVALUATION_NAME)])
    # The event has the time of judging. On the span, that would stretch the trace by days.
    at = turn_end or event.time
    ids = (evaluation.trace_id, _span_id_for(identity), evaluation.span_id)
    span = SpanData("turn", event.name, *ids, at, at, events=[EventData(event.name, event.time, attributes)])
    verdict = {name: value for name, value in attributes.items() if name.startswith("gen_ai.evaluation.")}
    span.attributes = {names.RUN_ID: evaluation.run_id, **verdict}
    return span


class RunOrigin(NamedTuple):
    """A run's span, and the process that recorded it."""

    span: RunSpan
    process: Process | None


def find_origin(journal: Journal, run_id: str) -> RunOrigin | None:
    """Return None if the journal does not hold the run's own span."""
    for segment, offset in journal.places(run_id, only_entries=True):
        entry = journal.read(segment, offset, TextCache(journal))
        if isinstance(entry, Entry) and (run := entry.spans[0]).role == "run":
            return RunOrigin(RunSpan(run.trace_id, run.span_id), journal.process(segment))
    return None


def late_score_span(score: LateScore, run: RunOrigin | None, scorer: Resource) -> ReadableSpan:
    """Make a score's span: under the run's span and in its service if those are known, else the scorer's."""
    origin = _Origin(run.process if run else None, scorer)
    return origin.span(score_span(score, run.span if run else None), Budget())


def _start_marker(call: SpanData) -> SpanData:
    """Make a span of no length for a call with no result. It has its own id, as the call may yet end."""
    span_id = _span_id_for(f"began {call.span_id}")
    attributes = {name: value for name, value in call.attributes.items() if name != names.OPERATION}
    name = f"{call.name} (began, no result)"
    return replace(call, name=name, span_id=span_id, end=call.start, attributes=attributes)


class _Rewritten(Exception):
    """An erasure has moved the records that were being read."""


class JournalSender:
    """Turns a journal's records back into spans, and sends those whose ids are not in `arrived`."""

    def __init__(
        self,
        journal: Journal,
        backend: OtlpClient,
        result: SendResult,
        arrived: set[int],
        content_budget: int,
        warn: Callable[[str], None],
    ) -> None:
        self._warn = warn
        self._content_budget = content_budget
        self._journal = journal
        self._backend, self._result, self._arrived = backend, result, arrived
        self._receipts: Receipts | None = None
        self._budgets: dict[str, Budget] = {}
        self._pending = journal.pending_places()
        self._can_save = True
        self._ahead: dict[str, int] = {}  # the end of each call that was sent before its turn ended

    def send_new(self, endpoint: str, *, again: bool = False) -> None:
        """Send everything that `endpoint` has not been sent, stopping at the first refusal."""
        bookmarks, key = Bookmarks(self._journal.directory), endpoint_key(endpoint)
        try:
            bookmarks.read(self._journal.index.segments)
        except (OSError, *layout.MALFORMED):
            if not again:
                raise UsageError(
                    f"{bookmarks.path}, which says what was sent before, cannot be read; "
                    "--again sends everything"
                ) from None
        sent, self._ahead = bookmarks.lines(key), bookmarks.ahead(key)
        if again:
            self._ahead.clear()
        for name in [name for name in sent if again or name not in self._journal.index.segments]:
            del sent[name]
        self._through_rewrites(lambda: self._send_due(bookmarks, sent))

    def _send_due(self, bookmarks: Bookmarks, sent: dict[str, int]) -> None:
        indexed = self._journal.segment_sizes()
        due = [(name, lines, size) for name, lines, size in indexed if lines > sent.get(name, 0)]
        total = sum(lines - sent.get(name, 0) for name, lines, _ in due)
        with self._journal.track("Sending the journal", total) as advance:
            for segment, lines, size in due:
                try:
                    starts = line_starts(self._journal.index.segments[segment])
                except OSError:  # pruned meanwhile, or unreadable
                    self._result.has_unreadable_files = True
                    continue
                start = starts[sent.get(segment, 0)]
                for offsets, following in _chunks(self._journal.offsets(segment, start, size)):
                    if not self._send_records(segment, offsets):
                        return
                    end = bisect.bisect_left(starts, following) if following else lines
                    advance(end - sent.get(segment, 0))
                    sent[segment] = end
                    self._save(bookmarks)

    def _save(self, bookmarks: Bookmarks) -> None:
        try:
            if self._can_save:
                bookmarks.save()
        except OSError as error:
            self._can_save = False
            self._warn(
                f"cannot write {bookmarks.path} ({error.strerror}), so the next export will start over"
            )

    def _through_rewrites(self, send: Callable[[], None]) -> None:
        while True:
            try:
                return send()
            except _Rewritten:
                self._journal.update()
                self._pending = self._journal.pending_places()

    def send_runs(self, run_ids: Iterable[str], receipts: Receipts) -> None:
        """Send these runs, whether or not they were sent before, and note that they have arrived."""
        self._receipts = receipts
        for run_id in run_ids:
            if self._result.delivered:
                self._through_rewrites(partial(self._send_run, run_id))

    def _send_run(self, run_id: str) -> None:
        by_segment: dict[str, list[int]] = {}
        for segment, offset in self._journal.places(run_id):
            by_segment.setdefault(segment, []).append(offset)
        for segment, all_offsets in by_segment.items():
            if not all(self._send_records(segment, offsets) for offsets, _ in _chunks(all_offsets)):
                return

    def _send_records(self, segment: str, offsets: list[int]) -> bool:
        origin, texts = _Origin(self._journal.process(segment)), TextCache(self._journal)
        spans: list[ReadableSpan] = []
        items = []
        for offset in offsets:
            texts.missing = False
            item = self._journal.read(segment, offset, texts)
            items.append(None if texts.missing else item)
        if self._journal.index.is_replaced(segment):
            raise _Rewritten
        for offset, item in zip(offsets, items, strict=True):
            if item is None:
                self._result.damaged += 1
            elif self._journal.is_retest(item.run_id):
                self._result.has_retests = True
            elif isinstance(item, Evaluation):
                spans.append(self._verdict(item))
            elif isinstance(item, LateScore):
                spans.append(late_score_span(item, find_origin(self._journal, item.run_id), origin.resource))
            elif names.IMPORT_SOURCE in item.spans[0].attributes:
                self._result.has_imported_runs = True
            elif item.kind != "action" or (segment, offset) in self._pending:
                budget = self._budgets.setdefault(item.run_id, Budget(self._content_budget))
                if item.kind == "action":
                    spans.append(origin.span(self._pending_call(item), budget))
                else:
                    spans += origin.entry(self._without_calls_sent_ahead(item), budget)
                if item.kind == "end":
                    del self._budgets[item.run_id]
        spans = [span for span in spans if span_id_of(span) not in self._arrived]
        answers = (answer for batch in batches.split(spans) for answer in self._backend.send_spans(batch))
        if (is_sent := all(self._result.count(*answer) for answer in answers)) and self._receipts:
            self._receipts.add(map(span_id_of, spans))
            self._arrived.update(map(span_id_of, spans))
        return is_sent

    def _pending_call(self, entry: Entry) -> SpanData:
        call, turn = entry.spans[0], entry.turn
        turn_ended = turn is not None and self._journal.find_turn(entry.run_id, turn) is not None
        call.attributes[names.PENDING] = place_of_pending(turn, turn_ended=turn_ended, call=call)
        if not call.end:
            return _start_marker(call)
        self._ahead[f"{call.span_id:016x}"] = call.end
        return call

    def _without_calls_sent_ahead(self, entry: Entry) -> Entry:
        due = [span for span in entry.spans if not self._ahead.pop(f"{span.span_id:016x}", 0)]
        return replace(entry, spans=due)

    def _verdict(self, evaluation: Evaluation) -> ReadableSpan:
        """Make a verdict's span, with the judged turn's resource so it shows under the same service."""
        found = self._journal.find_turn(evaluation.run_id, evaluation.turn_index)
        segment, turn_end = found or (None, None)
        origin = _Origin(self._journal.process(segment) if segment else None)
        return origin.span(_evaluation_span(evaluation, turn_end), Budget())


def _chunks(offsets: Iterable[int]) -> Iterator[tuple[list[int], int | None]]:
    """Yield each group of records to send together, and the offset of the record after it."""
    chunk: list[int] = []
    for offset in offsets:
        if chunk and (len(chunk) >= _RECORDS_AT_ONCE or offset - chunk[0] >= _BYTES_AT_ONCE):
            yield chunk, offset
            chunk = []
        chunk.append(offset)
    if chunk:
        yield chunk, None
