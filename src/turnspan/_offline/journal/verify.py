"""Verifying a whole journal. It reads the segments alone, never the index."""

import itertools
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from turnspan._deliver.journal import layout
from turnspan._deliver.journal.codec import ENTRY_TYPES
from turnspan._deliver.journal.folders import Folders
from turnspan._deliver.journal.layout import Record, Segment
from turnspan._deliver.journal.signing import PublicKey
from turnspan._model import names
from turnspan._offline.journal.blame import with_subjects
from turnspan._offline.journal.blanks import Listing, read_listings
from turnspan._offline.journal.findings import Blanking, JournalFinding, Verification
from turnspan._offline.journal.importing.sources import TraceSource
from turnspan._offline.journal.links import RootedLinks, RunLinks
from turnspan._offline.journal.progress import Advance, TrackProgress, no_progress
from turnspan._offline.journal.scan import SegmentScan
from turnspan._offline.journal.traces import SavedTraces
from turnspan._text.terminal import counted


def verify(
    folders: Folders,
    *,
    public_keys: Iterable[Path] = (),
    allow_open: bool = False,
    heads: Collection[str] = (),
    traces: Iterable[TraceSource] = (),
    headers: Mapping[str, str] | None = None,
    track: TrackProgress = no_progress,
) -> Verification:
    """Check every segment's hash chain, and compare with any keys, heads and saved traces given.

    With `public_keys`, every segment must be signed by one, or else be open and `allow_open`.
    """
    segments = layout.require_journal(folders)
    keys = [PublicKey(path) for path in public_keys]
    sources = list(traces)
    while True:
        listings = read_listings(segments)
        saved = SavedTraces(sources, headers or {})
        result = _Verifier(keys, allow_open, heads, saved, track).run(segments, listings)
        if not any(problem.kind == "blanked" for problem in result.problems):
            break
        # An erasure that began meanwhile is no tampering.
        segments = layout.require_journal(folders)
        if len(read_listings(segments)) <= len(listings):
            break
    for path in sorted(
        path for folder in {each.directory for each in segments} for path in folder.glob("*.jsonl")
    ):
        if layout.segment_name(path.name) is None:
            result.notes.append(
                JournalFinding("ignored", "it is not named like a segment, so it was not read", path.name)
            )
    return result


def problems_in(segments: list[Segment], journal: Iterable[Segment]) -> list[JournalFinding]:
    """Return what `verify` finds in these segments alone, given the erasures in the whole `journal`."""
    return (
        _Verifier([], False, (), SavedTraces((), {}), no_progress)
        .run(segments, read_listings(journal))
        .problems
    )


def _writer_and_number(name: str) -> tuple[str, int]:
    parts = layout.SEGMENT_NAME.fullmatch(name)
    if parts is None:
        raise ValueError(name)
    return parts["writer"], int(parts["number"])


class _Verifier:
    """One pass over a journal, writer by writer, with the checks that reach across segments."""

    def __init__(
        self,
        keys: list[PublicKey],
        allow_open: bool,
        heads: Collection[str],
        traces: SavedTraces,
        track: TrackProgress,
    ) -> None:
        self._track = track
        self._keys = keys
        self._allow_open = allow_open
        self._traces = traces
        self._unseen_heads = set(heads)
        self._blanked_heads: set[str] = set()
        self._formats: dict[str, int | None] = {}  # by segment
        self._vouched_formats: dict[str, int] = {}  # the same, as checkpoints have it
        self._rooted = RootedLinks()
        self._result = Verification(key_checked=bool(keys))
        # Segments whose writer's previous one is absent: (segment, its header's `prev`).
        self._after_gaps: list[tuple[Segment, str]] = []
        self._pruned: dict[tuple[str, int], str] = {}  # the hash of a writer's last dropped segment
        self._claimed: dict[tuple[str, int], str] = {}  # the same, from the segment being read
        self._pruned_up_to: dict[str, int] = {}
        self._first_numbers: dict[str, int] = {}
        self._vouched: dict[tuple[str, str], str] = {}  # (segment, hash) -> the checkpoint's file
        self._imported: dict[str, str] = {}  # run id -> where it came from
        self._believed: dict[str, str] = {}  # "erase" or "proof", by the segment that says so
        self._listings: dict[str, list[Listing]] = {}  # by the segment that they name

    def run(self, segments: list[Segment], listings: list[Listing]) -> Verification:
        result = self._result
        for listing in listings:
            if not self._keys or any(key.signed(listing.seal) for key in self._keys):
                self._believed[listing.segment.name] = listing.record["type"]
                for name in listing.lines:
                    self._listings.setdefault(name, []).append(listing)
        ordered = sorted(segments, key=lambda segment: (segment.writer, segment.number, segment.name))
        with self._track("Verifying the journal", sum(segment.size() for segment in segments)) as advance:
            for _, chain in itertools.groupby(ordered, lambda segment: segment.writer):
                own, known = list(chain), len(result.problems)
                self._check_writer(own, advance)
                result.problems[known:] = with_subjects(result.problems[known:], own)
        for blankings in (result.erasures, result.proofs):
            blankings.sort(key=lambda blanking: blanking.time)
        # One erasure leaves the same record in each folder that it changes.
        result.erasures = list(
            {(each.time, each.runs, each.records): each for each in result.erasures}.values()
        )
        self._check_gaps()
        self._check_checkpoints({segment.name: segment for segment in segments})
        for findings in (result.problems, result.notes):
            findings.sort(key=lambda finding: (finding.file is None, finding.file, finding.line or 0))
        self._check_heads()
        result.problems += self._traces.problems(self._imported, self._blanked_as())
        result.notes += [
            JournalFinding("ignored", f"imported from {source}, so it is not verified", run_id=run_id)
            for run_id, source in self._imported.items()
        ]
        result.notes += self._traces.notes()
        result.traced_turns = self._traces.confirmed
        return result

    def _check_writer(self, chain: Iterable[Segment], advance: Advance) -> None:
        result, links = self._result, RunLinks()
        previous: SegmentScan | None = None
        head = None
        for segment in chain:
            adjoins = previous is not None and previous.segment.number == segment.number - 1
            if not adjoins or not (previous and previous.seal):
                links.excuse_open_runs()
            scan = SegmentScan(segment, links, self._visit, self._listings.get(segment.name, []))
            scan.run(advance)
            self._check_variants(segment)
            self._check_start(scan, previous, adjoins)
            self._check_seal(scan)
            self._accept_prunes(scan)
            self._first_numbers.setdefault(segment.writer, segment.number)
            result.segments += 1
            result.records += scan.line
            result.turns += scan.turns
            result.blanks += scan.blanks
            result.problems += scan.problems
            result.notes += scan.notes
            result.last_hashes[segment.name] = scan.head
            self._formats[segment.name] = scan.format
            if scan.head:
                head = {"segment": segment.name, "hash": scan.head, "format": scan.format}
            previous = scan
        if head:
            result.heads.append(head)
        # In an open segment, a turn that another thread ended may be still to come.
        # A proof gets no such benefit of the doubt, or it could withhold one turn of a run that it shows.
        is_proof = "proof" in self._believed.values()
        is_settled = is_proof or (previous and previous.seal)
        for run_id, file, line in links.broken(even_unended=is_proof) if is_settled else ():
            message = "the run's own chain lacks a turn, or has one too many"
            result.problems.append(JournalFinding("run_chain", message, file, line, run_id))

    def _check_variants(self, segment: Segment) -> None:
        for copy in segment.variants:
            scan = SegmentScan(copy, RunLinks(), lambda *_: None, self._listings.get(copy.name, []))
            scan.run(lambda _: None)
            self._result.notes += [note for note in scan.notes if note.kind == "unerased"]
            self._result.problems += [
                replace(problem, message=f"in the copy in {copy.directory}, {problem.message}")
                for problem in scan.problems
            ]

    def _check_start(self, scan: SegmentScan, previous: SegmentScan | None, adjoins: bool) -> None:
        if scan.header is None:
            return
        prev = scan.header.get("prev")
        if previous is not None and previous.segment.number == scan.segment.number:
            scan.problem("inserted", f"it claims the same place in its chain as {previous.file}", line=1)
        elif scan.segment.number == 0:
            if prev != layout.NO_HASH:
                scan.problem("edited", "a writer's first record follows no other, and this one does", line=1)
        elif previous is None or not adjoins:
            self._after_gaps.append((scan.segment, str(prev)))
        elif previous.unbroken and previous.seal is None:
            message = f"the end was cut off: {scan.file} follows a seal that is not here"
            self._result.problems.append(JournalFinding("removed", message, previous.file, previous.line + 1))
        elif previous.unbroken and previous.head != prev:
            message = f"this seal is not the one that {scan.file} follows: one of the two was rewritten"
            self._result.problems.append(JournalFinding("edited", message, previous.file, previous.line))

    def _check_seal(self, scan: SegmentScan) -> None:
        seal = scan.seal
        self._result.signed += seal is not None and "signature" in seal
        if not self._keys or not scan.unbroken:
            return
        if seal is None:
            if not self._allow_open:
                scan.problem("signature", "it is open, so no signature covers it; --allow-open accepts that")
        elif "signature" not in seal:
            scan.problem("signature", "its seal is not signed")
        elif not any(key.signed(seal) for key in self._keys):
            known = any(key.hex == seal.get("key") for key in self._keys)
            why = "does not match: the segment was rewritten" if known else "was made with another key"
            scan.problem("signature", f"its seal's signature {why}")

    def _accept_prunes(self, scan: SegmentScan) -> None:
        """Believe the segment's prune records only if it is sealed, so that a signature can cover them."""
        claimed, self._claimed = self._claimed, {}
        for (writer, number), digest in claimed.items() if scan.seal else ():
            self._pruned[writer, number] = digest
            self._pruned_up_to[writer] = max(number, self._pruned_up_to.get(writer, -1))

    def _was_pruned(self, writer: str, number: int) -> bool:
        """True if a prune explains the segment's absence. A prune always drops the oldest first."""
        is_before_the_rest = number < self._first_numbers.get(writer, number + 1)
        return is_before_the_rest and number <= self._pruned_up_to.get(writer, -1)

    def _visit(self, scan: SegmentScan, record: Record) -> None:
        if record.get("blank", "") is not None:
            self._unseen_heads.discard(record.get("hash"))
        elif record.get("hash") in self._unseen_heads:
            self._blanked_heads.add(record["hash"])  # anyone could write this line for any head
        if (kind := record.get("type")) is None:
            return  # a blank
        if kind in ENTRY_TYPES and names.IMPORT_SOURCE in (attributes := record["spans"][0]["attributes"]):
            # Its hashes show only that it is as it was imported, not that it is what the agent did.
            self._imported.setdefault(record["run"], str(attributes[names.IMPORT_SOURCE]))
            self._result.turns -= kind == "turn"
            return
        if self._unseen_heads and kind == "turn":
            self._unseen_heads.difference_update(self._rooted.add(record["run"], attributes))
        if kind == "prune":
            for head in record["heads"]:
                self._claimed[_writer_and_number(head["segment"])] = str(head["hash"])
            message = f"{counted(int(record['segments']), 'segment')} pruned"
            if record["problems"]:
                message += f", by force, with {counted(int(record['problems']), 'problem')}"
            self._result.notes.append(JournalFinding("pruned", message, scan.file, scan.line))
        elif kind == self._believed.get(scan.segment.name):
            blanking = Blanking(int(record["time"]), int(record["runs"]), int(record["records"]), scan.file)
            if not 0 <= blanking.time < 2**63:
                raise ValueError(blanking.time)
            (self._result.erasures if kind == "erase" else self._result.proofs).append(blanking)
        elif kind == "checkpoint":
            for head in record["heads"]:
                _writer_and_number(head["segment"])
                self._vouched.setdefault((head["segment"], str(head["hash"])), scan.file)
                if head.get("format") == 2:
                    self._vouched_formats[head["segment"]] = 2
        else:
            self._traces.see(record, scan.file, scan.line)

    def _check_gaps(self) -> None:
        for segment, prev in self._after_gaps:
            number = segment.number - 1
            if not self._was_pruned(segment.writer, number):
                message = f"the segment before it, number {number} of writer {segment.writer}, was removed"
            elif self._pruned.get((segment.writer, number), prev) not in (prev, layout.NO_HASH):
                message = "it does not follow the segment that was pruned before it"
            else:
                continue
            self._result.problems.append(JournalFinding("removed", message, segment.path.name, 1))

    def _check_checkpoints(self, segments: dict[str, Segment]) -> None:
        accused = {problem.segment for problem in self._result.problems}
        for (name, digest), checkpoint in self._vouched.items():
            writer, number = _writer_and_number(name)
            same_format = self._vouched_formats.get(name) in (None, self._formats.get(name))
            if name in accused or (same_format and self._result.last_hashes.get(name) == digest):
                continue
            if name not in segments:
                if self._was_pruned(writer, number):
                    continue
                file, message = name + layout.CLOSED_SUFFIX, "it was removed"
            elif same_format and _holds(segments[name], digest):
                continue
            else:
                file, message = segments[name].path.name, "it was cut short or rewritten"
            accused.add(name)
            self._result.problems.append(
                JournalFinding("head", f"{message} after the checkpoint {checkpoint}", file)
            )

    def _blanked_as(self) -> str | None:
        """Return the word for what may have become of a run that is absent: a blank names no run."""
        return (
            "withheld from this proof" if self._result.proofs else "erased" if self._result.erasures else None
        )

    def _check_heads(self) -> None:
        causes = "was cut short, rewritten or pruned" if self._pruned else "was cut short or rewritten"
        for head in sorted(self._unseen_heads):
            message = f"no record has the hash {head}: the journal {causes}, or the hash is another's"
            if fate := self._blanked_as():
                message += f", or it is a turn's and its run was {fate}"
            if head in self._blanked_heads:
                message = f"the record with the hash {head} was erased, and in format 1 that leaves no proof"
            self._result.problems.append(JournalFinding("head", message))


def _holds(segment: Segment, digest: str) -> bool:
    opening = f'{{"hash":"{digest}"'.encode(errors="replace")
    with segment.open() as file:
        return any(line.startswith(opening) and line.endswith(b"\n") for line in file)
