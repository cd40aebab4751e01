"""The span that carries a score to a backend, after the run's own span has gone."""

import contextvars
from typing import NamedTuple

from opentelemetry.context import Context
from opentelemetry.trace import NonRecordingSpan, SpanContext, TraceFlags, Tracer, set_span_in_context

from turnspan._deliver.spans import OpenSpan, chosen_span_id, ending_span
from turnspan._model import names
from turnspan._model.entries import Attributes, Event, SpanData
from turnspan._model.hashing import sha256
from turnspan._model.scores import LateScore

_OPERATION = "score"


class RunSpan(NamedTuple):
    """The ids of a run's span."""

    trace_id: int
    span_id: int


def score_span(score: LateScore, run: RunSpan | None) -> SpanData:
    """Make an instant's span under `run`, or in a trace of its own. The same score gets the same ids."""
    digest = sha256(f"{score.run_id} {score.name} {score.time}")
    result: Attributes = {names.EVALUATION_NAME: score.name, names.EVALUATION_VALUE: float(score.value)}
    if isinstance(score.value, bool):
        result[names.EVALUATION_LABEL] = "pass" if score.value else "fail"
    return SpanData(
        role="turn",
        name=f"{_OPERATION} {score.name}",
        trace_id=run.trace_id if run else int(digest[:32], 16),
        span_id=int(digest[32:48], 16),
        parent_id=run.span_id if run else None,
        start=score.time,
        end=score.time,
        attributes={
            names.OPERATION: _OPERATION,
            names.RUN_ID: score.run_id,
            names.SCORE_PREFIX + score.name: score.value,
        },
        events=[Event(names.EVALUATION_EVENT, score.time, result)],
    )


def emit_score(tracer: Tracer, score: LateScore, run: RunSpan | None) -> bool:
    """Give a score's span to a provider, never under the current span. False if its sampler drops it."""
    data, parent = score_span(score, run), Context()
    if run is not None:
        # Marked as sampled, so that the score is kept even if the run was not.
        ids = SpanContext(
            run.trace_id, run.span_id, is_remote=False, trace_flags=TraceFlags(TraceFlags.SAMPLED)
        )
        parent = set_span_in_context(NonRecordingSpan(ids), parent)
    return contextvars.copy_context().run(_emit, tracer, data, parent)


def _emit(tracer: Tracer, data: SpanData, parent: Context) -> bool:
    chosen_span_id.set(data.span_id)
    span = tracer.start_span(data.name, parent, attributes=data.attributes, start_time=data.start)
    is_kept = span.is_recording()
    for event in data.events:
        span.add_event(event.name, event.attributes, event.time)
    ending_span.set(OpenSpan(span, span.get_span_context(), parent, data, data.attributes))
    span.end(data.end)
    return is_kept
