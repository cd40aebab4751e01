"""Dropping old segments, and making checkpoints. Both are recorded in the journal's chain."""

import itertools
import os
import time
from dataclasses import dataclass, field
from pathlib import Path

from turnspan._base.errors import UsageError
from turnspan._deliver.journal import layout
from turnspan._deliver.journal.appender import append_segment
from turnspan._deliver.journal.layout import Segment
from turnspan._deliver.journal.signing import SigningKey
from turnspan._offline.journal.blanks import read_listings
from turnspan._offline.journal.findings import JournalFinding, Verification
from turnspan._offline.journal.index import delete_indexes_over
from turnspan._offline.journal.own_key import require_own_key, signers_of
from turnspan._offline.journal.progress import TrackProgress, no_progress
from turnspan._offline.journal.verify import verify
from turnspan._offline.journal.writers import ABANDONED_NANOSECONDS


@dataclass(slots=True)
class PrunePlan:
    """The segments that a prune would drop, and the problems that dropping them would hide."""

    verification: Verification
    segments: list[Segment] = field(default_factory=list)  # each writer's oldest, in order
    problems: list[JournalFinding] = field(default_factory=list)  # in those segments


def checkpoint(directory: Path, verification: Verification, signing_key: Path | None) -> str:
    """Record every writer's head, and return the one hash that now stands for them all.

    Any key may sign it, since this is how a journal that no program writes to gets a new key.
    """
    if signing_key is None and verification.signed:
        raise UsageError("this journal is signed, so set TURNSPAN_SIGNING_KEY to sign the checkpoint")
    record = {"time": time.time_ns(), "heads": verification.heads}
    return append_segment(directory, "checkpoint", [record], SigningKey(signing_key) if signing_key else None)


def _is_older(segment: Segment, before: int) -> bool:
    try:
        sealed_at = (segment.seal() or {}).get("time")
        if isinstance(sealed_at, int):
            return sealed_at < before
        abandoned = before if segment.closed else min(before, time.time_ns() - ABANDONED_NANOSECONDS)
        return segment.stat().st_mtime_ns < abandoned
    except OSError as error:
        raise UsageError(f"cannot read {segment.path}: {error.strerror}") from None


def plan_prune(directory: Path, before: int, track: TrackProgress = no_progress) -> PrunePlan:
    """Find the segments that ended before `before` and can be dropped. Nothing is changed."""
    segments = sorted(layout.require_journal(directory), key=lambda found: (found.writer, found.number))
    # A folder below may be another journal's only copy, and its record of a prune belongs in it.
    here = set(map(layout.segment_name, os.listdir(directory)))
    own = [segment for segment in segments if segment.name in here]
    if not own:
        raise UsageError(f"the segments are in folders below {directory}; prune each of those on its own")
    old = {segment.name for segment in own if _is_older(segment, before)}
    # Only now, so that a segment which closes meanwhile is not dropped with an outdated head.
    plan = PrunePlan(verify(directory, track=track) if old else Verification())
    # Earlier prunes explain gaps that are still there, and what is too new to read may as well.
    kept = [note for note in plan.verification.notes if note.kind == "pruned"]
    kept += [problem for problem in plan.verification.problems if problem.kind == "unreadable"]
    old -= {finding.segment for finding in kept}
    # Without their erasure's record, blanks would look like tampering.
    present = {segment.name for segment in segments}
    old -= {each.segment.name for each in read_listings(segments) if present & each.lines.keys()}
    for _, chain in itertools.groupby(segments, lambda segment: segment.writer):
        plan.segments += itertools.takewhile(lambda segment: segment.name in old, chain)
    dropped = {segment.name for segment in plan.segments}
    plan.problems = [problem for problem in plan.verification.problems if problem.segment in dropped]
    return plan


def prune(directory: Path, plan: PrunePlan, before: int, signing_key: Path | None) -> list[str]:
    """Record the prune, then delete the segments. In that order, the journal verifies wherever this stops.

    Returns a sentence for each index that may still quote them.
    """
    last = {segment.writer: segment.name for segment in plan.segments}
    damaged = {problem.segment for problem in plan.problems}
    hashes = {name: head for name, head in plan.verification.last_hashes.items() if name not in damaged}
    record = {
        "time": time.time_ns(),
        "before": before,
        "segments": len(plan.segments),
        "problems": len(plan.problems),
        "heads": [{"segment": name, "hash": hashes.get(name) or layout.NO_HASH} for name in last.values()],
    }
    key = SigningKey(signing_key) if signing_key else None
    require_own_key(key, signers_of(layout.require_journal(directory)))
    append_segment(directory, "prune", [record], key)
    delete_indexes_over(directory)
    try:
        for segment in plan.segments:
            for suffix in (
                layout.DRAFT_SUFFIX,
                layout.OPEN_SUFFIX,
                layout.CLOSED_SUFFIX,
                layout.STALLED_SUFFIX,
                layout.UNLOCKED_SUFFIX,
            ):
                (directory / (segment.name + suffix)).unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(f"cannot delete {error.filename}: {error.strerror}") from None
    return delete_indexes_over(directory)  # again, since a reader may have built one meanwhile
