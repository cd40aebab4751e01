"""`score(..., run=ID)`: giving a score to a run by its id, with or without `instrument`."""

import time
from collections import OrderedDict
from pathlib import Path
from typing import TYPE_CHECKING

from opentelemetry import trace

from turnspan import _settings
from turnspan._base.errors import UsageError
from turnspan._base.faults import logger
from turnspan._base.naming import program_name
from turnspan._base.version import VERSION
from turnspan._deliver import sdk_compat
from turnspan._deliver.otlp import targets
from turnspan._deliver.score_spans import RunSpan, emit_score
from turnspan._model import names
from turnspan._model.entries import SpanData
from turnspan._model.scores import LateScore
from turnspan._runs import active, scope
from turnspan._text.redact import Redactor
from turnspan._text.sanitizer import Sanitizer

if TYPE_CHECKING:
    from turnspan._runs.runtime import Runtime

_REMEMBERED_RUNS = 4096
_NOT_SAMPLED = "the tracer provider's sampler dropped it"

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
        _queue(runtime, LateScore(run_id, runtime.runs.sanitizer.name(name), value, time.time_ns()))
        return
    try:
        settings = _settings.load({})
        sanitizer = Sanitizer(Redactor(settings.redact, settings.redact_patterns, settings.redactor))
        _deliver_now(settings, run_id, sanitizer.name(name), value)
    except UsageError as error:
        _warn(run_id, f"was not recorded: {error}")


def _warn(run_id: str, what: str) -> None:
    # Every time, since each is a different score.
    logger.warning("turnspan: a score for run %s %s.", run_id, what.rstrip("."))


def _queue(runtime: "Runtime", score: LateScore) -> None:
    from turnspan._deliver.journal.writer import JournalWriter

    route = runtime.destinations.current()
    journals = [sink for sink in route.sinks if isinstance(sink, JournalWriter)]
    for journal in journals:
        journal.write(score)
    if not isinstance(route.tracer, trace.NoOpTracer):
        if not emit_score(route.tracer, score, _run_spans.get(score.run_id)):
            _warn(score.run_id, f"was not sent: {_NOT_SAMPLED}")
    elif not journals and not targets.is_switched_off():
        advice = "in a test, use captured.run.score()" if route.has_journal else "the journal is off"
        _warn(score.run_id, f"was not recorded: no backend is set, and {advice}")
    runtime.destinations.after_run()


def _deliver_now(settings: _settings.Settings, run_id: str, name: str, value: bool | float) -> None:
    from turnspan._offline import score_delivery

    provider = settings.tracer_provider or trace.get_tracer_provider()
    has_provider = not sdk_compat.is_placeholder(provider)
    has_backend = has_provider or targets.endpoint() is not None
    if targets.is_switched_off() and not settings.journal:
        return
    directory = settings.journal if isinstance(settings.journal, Path) else Path(_settings.DEFAULT_JOURNAL)
    if settings.journal is False:
        run = score_delivery.ScoredRun(run_id, "the journal is off")
    else:
        run = score_delivery.find_run(directory, run_id)
    score = LateScore(run.id, name, value, time.time_ns())
    kept_in = None if settings.journal is False else directory
    if has_provider:
        tracer = provider.get_tracer(names.SCOPE, VERSION)
        if not emit_score(tracer, score, run.origin.span if run.origin else None):
            _warn(run.id, f"was not sent: {_NOT_SAMPLED}")
    elif has_backend and (why := score_delivery.send([score], run, program_name(), kept_in)):
        _warn(run.id, f"was not sent: {why}")
    if settings.journal is False:
        if not has_backend:
            _warn(run.id, "was not recorded: no backend is set, and the journal is off")
    elif settings.journal or not run.not_found or not has_backend:
        score_delivery.store([score], directory, settings.signing_key)
        if run.not_found and not has_backend:
            _warn(run.id, f"is stored in {directory.absolute()}, which lacks that run; see TURNSPAN_JOURNAL")
        elif run.is_signed and not settings.signing_key:
            _warn(run.id, "is not signed, so `verify --public-key` will fail; set TURNSPAN_SIGNING_KEY")
