"""`score(..., run=ID)`: giving a score to a run by its id, with or without `instrument`."""

import time
from collections import OrderedDict
from typing import TYPE_CHECKING

from opentelemetry import trace

from turnspan._base import upcalls
from turnspan._base.faults import logger
from turnspan._deliver import sdk_compat
from turnspan._deliver.otlp import targets
from turnspan._deliver.score_spans import RunSpan, emit_score
from turnspan._model.entries import SpanData
from turnspan._model.scores import LateScore
from turnspan._record.writer import score_name
from turnspan._runs import active, scope

if TYPE_CHECKING:
    from turnspan._runs.runtime import Runtime

_REMEMBERED_RUNS = 4096
NOT_SAMPLED = "the tracer provider's sampler dropped it"

# The runs whose ids the program has read, so that a score given here can join the run's trace.
_run_spans: OrderedDict[str, RunSpan] = OrderedDict()


def remember_run(run_id: str, span: SpanData) -> None:
    _run_spans[run_id] = RunSpan(span.trace_id, span.span_id)
    if len(_run_spans) > _REMEMBERED_RUNS:
        _run_spans.popitem(last=False)


def give_score(run_id: str, name: str, value: bool | float) -> None:
    """Put a score where this process's runs would go, and log a warning for each place that it misses."""
    if active.replayer is not None:  # a replay changes nothing
        return
    if not scope.in_force().principal.is_traced or sdk_compat.is_instrumentation_suppressed():
        return
    if (runtime := active.runtime) is not None:
        _queue(runtime, LateScore(run_id, score_name(name, runtime.settings), value, time.time_ns()))
    else:
        upcalls.deliver_score(run_id, name, value)


def warn(run_id: str, what: str) -> None:
    """Say what became of a score. Unlike other warnings this repeats, since each score is different."""
    logger.warning("turnspan: a score for run %s %s.", run_id, what.rstrip("."))


def _queue(runtime: "Runtime", score: LateScore) -> None:
    from turnspan._deliver.journal.writer import JournalWriter

    route = runtime.destinations.current()
    journals = [sink for sink in route.sinks if isinstance(sink, JournalWriter)]
    for journal in journals:
        journal.write(score)
    if not isinstance(route.tracer, trace.NoOpTracer):
        if not emit_score(route.tracer, score, _run_spans.get(score.run_id)):
            warn(score.run_id, f"was not sent: {NOT_SAMPLED}")
    elif not journals and not targets.is_switched_off():
        advice = "in a test, use captured.run.score()" if route.has_journal else "the journal is off"
        warn(score.run_id, f"was not recorded: no backend is set, and {advice}")
    runtime.destinations.after_run()
