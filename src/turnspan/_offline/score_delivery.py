"""Storing and sending scores at once, for a process that has no queues of its own."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from turnspan._base.errors import UsageError
from turnspan._deliver.journal import late_scores
from turnspan._deliver.journal.appender import append_segment
from turnspan._deliver.journal.signing import SigningKey
from turnspan._deliver.otlp import targets
from turnspan._deliver.otlp.client import OtlpClient, cause
from turnspan._deliver.otlp.undelivered import Receipts, UndeliveredSpans, span_id_of
from turnspan._deliver.resource import make_resource
from turnspan._model.scores import LateScore, full_run_id
from turnspan._offline.export.journal_sender import RunOrigin, find_origin, late_score_span
from turnspan._offline.journal.progress import TrackProgress, no_progress
from turnspan._offline.journal.reader import Journal


@dataclass(slots=True)
class ScoredRun:
    """The run that a score is for, and what a journal knows of it."""

    id: str
    not_found: str | None = None  # why the journal does not have it
    origin: RunOrigin | None = None
    is_signed: bool = False


def find_run(directory: Path, name: str, track: TrackProgress = no_progress) -> ScoredRun:
    """Look a run up in a journal. Raises `UsageError` if it is not there and `name` is no whole id."""
    try:
        with Journal(directory, track) as journal:
            run_id = journal.find(name)
            return ScoredRun(run_id, None, find_origin(journal, run_id), journal.is_signed())
    except UsageError as error:
        if (whole := full_run_id(name)) is None:
            raise
        return ScoredRun(whole, str(error))


def store(scores: Sequence[LateScore], directory: Path, signing_key: Path | None) -> None:
    """Append scores to a journal, in a segment of their own. Raises `UsageError` if it cannot."""
    key = SigningKey(signing_key) if signing_key else None
    append_segment(directory, late_scores.RECORD_TYPE, map(late_scores.encode, scores), key)


def send(scores: Sequence[LateScore], run: ScoredRun, program_name: str, journal: Path | None) -> str | None:
    """Send scores to the OTLP endpoint. Returns why they did not arrive, or None if they did.

    Those that may yet be taken are kept in the `journal` folder, for `turnspan export`.
    """
    resource, why = make_resource(program_name), None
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
