"""Storing and sending scores at once, for a process that has no queues of its own."""

import contextlib
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from opentelemetry import trace

from turnspan import _settings
from turnspan._base.errors import UsageError
from turnspan._base.naming import program_name
from turnspan._base.version import VERSION
from turnspan._deliver import sdk_compat
from turnspan._deliver.journal import late_scores
from turnspan._deliver.journal.appender import append_segment
from turnspan._deliver.journal.signing import SigningKey
from turnspan._deliver.otlp import targets
from turnspan._deliver.otlp.client import OtlpClient, cause
from turnspan._deliver.otlp.undelivered import Receipts, UndeliveredSpans, span_id_of
from turnspan._deliver.resource import make_resource
from turnspan._deliver.score_spans import emit_score
from turnspan._model import names
from turnspan._model.scores import LateScore, full_run_id
from turnspan._offline.export.journal_sender import RunOrigin, find_origin, late_score_span
from turnspan._offline.journal.own_key import lacks_own_key
from turnspan._offline.journal.progress import TrackProgress, no_progress
from turnspan._offline.journal.reader import Journal
from turnspan._record.writer import score_name
from turnspan._wrap.late_scores import NOT_SAMPLED, warn


@dataclass(slots=True)
class ScoredRun:
    """The run that a score is for, and what a journal knows of it."""

    id: str
    not_found: str | None = None  # why the journal does not have it
    origin: RunOrigin | None = None
    signers: Collection[str] = ()  # the public keys that signed the journal
    is_retest: bool = False  # so its scores stay in the journal


def find_run(directory: Path, name: str, track: TrackProgress = no_progress) -> ScoredRun:
    """Look a run up in a journal. Raises `UsageError` if it is not there and `name` is no whole id."""
    try:
        with Journal(directory, track) as journal:
            run_id = journal.find(name)
            origin = find_origin(journal, run_id)
            return ScoredRun(run_id, None, origin, journal.signers(), journal.is_retest(run_id))
    except UsageError as error:
        if (whole := full_run_id(name)) is None:
            raise
        return ScoredRun(whole, str(error))


def store(scores: Sequence[LateScore], run: ScoredRun, directory: Path, key: SigningKey | None) -> None:
    """Append scores to a journal, in a segment of their own. Raises `UsageError` if it cannot."""
    append_segment(directory, late_scores.RECORD_TYPE, map(late_scores.encode, scores), key)
    if not run.not_found:
        with Journal(directory) as journal:
            journal.check_not_erased(run.id)


def send(scores: Sequence[LateScore], run: ScoredRun, service: str, journal: Path | None) -> str | None:
    """Send scores to the OTLP endpoint. Returns why they did not arrive, or None if they did.

    Those that may yet be taken are kept in the `journal` folder, for `turnspan export`.
    """
    resource, why = make_resource(service), None
    spans = [late_score_span(score, run.origin, resource) for score in scores]
    with contextlib.closing(OtlpClient("traces", gives_up=True)) as backend:
        for count, response in backend.send_spans(spans):
            part, spans = spans[:count], spans[count:]
            if response.kind != "accepted":
                why = cause(response) or "no reason given"
            elif journal is not None and journal.is_dir():
                Receipts(journal, targets.endpoint() or "").add(map(span_id_of, part))
            if journal is not None and not response.is_final:
                UndeliveredSpans(journal).keep(part)
    return why


def deliver_now(run_id: str, name: str, value: bool | float) -> None:
    """Carry out `turnspan.score(..., run=ID)` in a process that is not traced."""
    try:
        settings = _settings.load({})
        _deliver(settings, run_id, score_name(name, settings), value)
    except UsageError as error:
        warn(run_id, f"was not recorded: {error}")


def _deliver(settings: _settings.Settings, run_id: str, name: str, value: bool | float) -> None:
    provider = settings.tracer_provider or trace.get_tracer_provider()
    has_provider = not sdk_compat.is_placeholder(provider)
    has_backend = has_provider or targets.endpoint() is not None
    if targets.is_switched_off() and not settings.journal:
        return
    directory = settings.journal if isinstance(settings.journal, Path) else Path(_settings.DEFAULT_JOURNAL)
    if settings.journal is False:
        run = ScoredRun(run_id, "the journal is off")
    else:
        run = find_run(directory, run_id)
    score = LateScore(run.id, name, value, time.time_ns())
    kept_in = None if settings.journal is False else directory
    if has_provider and not run.is_retest:
        tracer = provider.get_tracer(names.SCOPE, VERSION)
        if not emit_score(tracer, score, run.origin.span if run.origin else None):
            warn(run.id, f"was not sent: {NOT_SAMPLED}")
    elif has_backend and not run.is_retest and (why := send([score], run, program_name(), kept_in)):
        warn(run.id, f"was not sent: {why}")
    if settings.journal is False:
        if not has_backend:
            warn(run.id, "was not recorded: no backend is set, and the journal is off")
    elif settings.journal or not run.not_found or not has_backend:
        key = SigningKey(settings.signing_key) if settings.signing_key else None
        store([score], run, directory, key)  # whatever the key, since a program cannot give the score again
        if run.not_found and not has_backend:
            warn(run.id, f"is stored in {directory.absolute()}, which lacks that run; see TURNSPAN_JOURNAL")
        elif lacks_own_key(key, run.signers):
            warn(run.id, "will fail `verify --public-key`; set TURNSPAN_SIGNING_KEY to the journal's own key")
