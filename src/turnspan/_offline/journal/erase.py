"""Erasing runs from a tree of journal folders, in an order that a second try can finish."""

import hashlib
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from turnspan._deliver.journal import layout
from turnspan._deliver.journal.folders import walk
from turnspan._deliver.journal.layout import Segment
from turnspan._deliver.journal.signing import SigningKey
from turnspan._deliver.journal.texts import REFERENCE
from turnspan._offline.journal import blanks
from turnspan._offline.journal.blanks import Lines, Listing
from turnspan._offline.journal.erased_runs import RunFinder, Wanted, run_of
from turnspan._offline.journal.own_key import require_own_key, signers_of
from turnspan._offline.journal.progress import TrackProgress
from turnspan._offline.journal.side_files import clear_side_files, delete_caches
from turnspan._offline.journal.undelivered_erasure import UndeliveredErasure
from turnspan._offline.journal.verify import problems_in
from turnspan._offline.journal.writers import is_being_written, may_write_again


class Erasure:
    """The plan of one erasure. Making it changes nothing. Hold the folders `locked` until it is done."""

    def __init__(self, folders: list[Path], wanted: Wanted, key: Path | None, track: TrackProgress) -> None:
        self.problems: list[str] = []  # what cannot be reached
        self.records = 0  # that it has blanked
        self.unfinished: set[str] = set()  # runs with a record in a file that it could not change
        self._folders, self._track = folders, track
        self._key = SigningKey(key) if key else None
        self._copies = _every_file(folders, self.problems)
        # Asked before they are read, since a segment may grow and then close.
        self._live: set[str] = set()
        for copy in self._copies:
            with suppress(OSError):  # the search will name it
                if is_being_written(copy):
                    self._live.add(copy.name)
        self._sizes = {copy: copy.size() for copy in self._copies}
        self._finder = finder = RunFinder(self._copies, track)
        finder.find(wanted)
        self.problems += [f"{copy.path} was not searched: {why}" for copy, why in finder.unreadable.items()]
        self.waiting = self._still_running()
        self.runs = {run_id: run for run_id, run in finder.runs.items() if run_id not in self.waiting}
        self.masked = finder.masked
        callers = {run.caller for run in self.runs.values() if run.caller} - finder.runs.keys()
        self.quoting = callers | finder.later if self.runs else set()
        traces = {trace_id for run in self.runs.values() for trace_id in run.trace_ids}
        self.undelivered = _undelivered(folders, wanted, set(self.runs), traces)
        self.run_ids = self.runs.keys() | (self.undelivered.runs - self.waiting)
        self._signers = signers_of(self._copies)
        self._listings = blanks.read_listings(self._copies)
        self._erasures = [listing for listing in self._listings if self._is_genuine(listing)]
        self.due = self._without_damaged(self._due_lines())

    def _still_running(self) -> set[str]:
        """Return the runs that a living writer holds or may add to, with their families."""
        runs, waiting = self._finder.runs, set()
        readable = (copy for copy in self._copies if copy not in self._finder.unreadable)
        last = {copy.writer: copy for copy in sorted(readable, key=lambda copy: (copy.number, copy.closed))}
        alive = {writer for writer, copy in last.items() if may_write_again(copy)}
        relatives: dict[str, set[str]] = {run_id: set() for run_id in runs}
        for run_id, run in runs.items():
            is_open = run.has_begun and not run.has_ended
            if any(copy.name in self._live or (is_open and copy.writer in alive) for copy in run.lines):
                waiting.add(run_id)
            for origin in run.origins & runs.keys():
                relatives[run_id].add(origin)
                relatives[origin].add(run_id)
        due = list(waiting)
        for run_id in due:
            due += relatives[run_id] - waiting
            waiting |= relatives[run_id]
        return waiting

    def _is_genuine(self, listing: Listing) -> bool:
        """True for an erasure that may be finished. Finishing a forged one would destroy evidence."""
        seal = listing.seal
        if listing.record["type"] != "erase" or problems_in([listing.segment], []):
            return False
        if self._key and self._signers:
            return self._key.sign(seal["prev"], seal["time"]).items() <= seal.items()
        return "signature" in seal or not self._signers

    def _due_lines(self) -> dict[Segment, Lines]:
        """Return the copies to rewrite, each with the lines that it has yet to lose."""
        listed = blanks.listed(self._erasures)
        holders = {copy for run in self.runs.values() for copy in run.lines}
        writers = {copy.writer for copy in holders}
        # A writer that died may have left their text at its end, with no record that refers to it.
        touched = {c.name for c in self._copies if c in holders or (c.writer in writers and not c.closed)}
        by_name: dict[str, list[Segment]] = {}
        for copy in self._copies:
            is_open_to_us = copy.name not in self._live and copy not in self._finder.unreadable
            if is_open_to_us and (copy.name in touched or copy.name in listed):
                by_name.setdefault(copy.name, []).append(copy)
        due = {}
        for name, copies in by_name.items():
            kept: set[bytes] = set()  # the texts that a record which stays refers to, in any copy
            its_lines = listed.get(name, Lines())
            read = {copy: self._read(copy, its_lines, kept) for copy in copies}
            for copy, (numbers, texts, is_torn) in read.items():
                # Even a listed text stays if needed: it may have been listed from a shorter copy.
                unused = (number for number, digest in texts.items() if digest not in kept)
                numbers += [number for number in unused if name in touched or number in its_lines]
                if numbers or (is_torn and name in touched):
                    due[copy] = Lines.of(numbers)
        return due

    def _read(
        self, copy: Segment, listed: Lines, kept: set[bytes]
    ) -> tuple[list[int], dict[int, bytes], bool]:
        """Return the records that go, the texts' hashes by line, and whether the last line is torn."""
        numbers, texts, is_torn = [], {}, False
        with self._reaching(copy.path), copy.open() as file:
            for number, line in enumerate(file, 1):
                is_torn = not line.endswith(b"\n")
                if is_torn or layout.is_blank(line):
                    continue
                if digest := line[:400].partition(b'"type":"text","sha256":"')[2][:64]:
                    texts[number] = digest
                elif number in listed or run_of(line) in self.runs:
                    numbers.append(number)
                else:
                    kept.update(REFERENCE.findall(line))
        return numbers, texts, is_torn

    def _without_damaged(self, due: dict[Segment, Lines]) -> dict[Segment, Lines]:
        """Leave out what does not verify, since rewriting it would hide that."""
        rivals = {path for each in layout.list_segments(self._folders) for path in each.rivals} if due else ()
        sound = {}
        with self._track("Verifying their segments", sum(copy.size() for copy in due)) as advance:
            for copy, lines in due.items():
                found = problems_in(
                    [copy], [each.segment for each in self._listings if copy.name in each.lines]
                )
                # Read alone, a segment seems to have lost the one before it.
                reasons = [each.message for each in found if "the segment before it" not in each.message]
                if copy.path in rivals:
                    reasons.append("it differs from another copy")
                if reasons:
                    self.problems.append(f"{copy.path} is damaged, so it was left as it is: {reasons[0]}")
                else:
                    sound[copy] = lines
                advance(copy.size())
        return sound

    def carry_out(self) -> None:
        """Change the other files, list the lines in every folder, and only then blank any."""
        unlisted = self._unlisted()
        if unlisted:
            require_own_key(self._key, self._signers)  # refuses before anything has changed
        self._delete_drafts()
        self.problems += self.undelivered.carry_out()
        self.problems += clear_side_files(self._folders)
        self._list(unlisted)
        done = set()
        with self._track("Erasing", sum(copy.size() for copy in self.due)) as advance:
            # A copy that only loses a torn line is listed nowhere, so a second try could not find it last.
            for copy in sorted(self.due, key=lambda copy: (bool(self.due[copy]), copy.name)):
                with self._reaching(copy.path):
                    blanks.rewrite(copy, self.due[copy])
                    self.records += _count(self.due[copy])
                    done.add(copy)
                    advance(copy.size())
        self.unfinished = {run_id for run_id, run in self.runs.items() if run.lines.keys() - done}
        self._name_latecomers()
        self.problems += delete_caches(self._folders)

    def _unlisted(self) -> dict[Path, dict[Segment, Lines]]:
        """Return what is due in each folder whose own erasures do not list all of that yet."""
        by_folder: dict[Path, dict[Segment, Lines]] = {}
        for copy, lines in self.due.items():
            if lines:
                by_folder.setdefault(copy.directory, {})[copy] = lines
        return {folder: due for folder, due in by_folder.items() if not all(map(self._is_listed, due))}

    def _is_listed(self, copy: Segment) -> bool:
        own = [each for each in self._erasures if each.segment.directory == copy.directory]
        known = blanks.listed(own).get(copy.name, Lines()).ranges
        if Lines(known + self.due[copy].ranges).ranges != known:
            return False
        if not blanks.is_format_1(copy):
            return True
        digest = hashlib.sha256(b"".join(blanks.blanked(copy, self.due[copy]))).hexdigest()
        return any((copy.name, digest) in each.file_hashes for each in own)

    def _list(self, unlisted: dict[Path, dict[Segment, Lines]]) -> None:
        """Give each folder the same time and totals, by which `verify` knows them for one erasure."""
        runs = sum(not self.due.keys().isdisjoint(run.lines) for run in self.runs.values())
        records = sum(
            {copy.name: _count(self.due[copy]) for copy in sorted(self.due, key=Segment.size)}.values()
        )
        begun = {copy.directory for copy in self.due} - unlisted.keys()  # by a try that was cut short
        times = [
            each.record["time"]
            for each in self._erasures
            if each.segment.directory in begun
            and (each.record["runs"], each.record["records"]) == (runs, records)
        ]
        at = max(times, default=time.time_ns())
        for folder, lines in unlisted.items():
            self.due = {copy: each for copy, each in self.due.items() if copy not in lines}
            with self._reaching(folder):
                blanks.write_listing(folder, "erase", runs, records, lines, self._key, at)
                self.due |= lines  # a blank that is not listed would be tampering

    def _delete_drafts(self) -> None:
        for folder, file_names in walk(self._folders, []):
            for name in file_names:
                stem = name.removesuffix(layout.DRAFT_SUFFIX)
                if stem != name and layout.SEGMENT_NAME.fullmatch(stem):
                    with self._reaching(folder / name):
                        (folder / name).unlink(missing_ok=True)

    def _name_latecomers(self) -> None:
        """Name the erased runs that were given a score or a verdict meanwhile."""
        grown = [
            copy
            for copy in _every_file(self._folders, [])
            if copy not in self.due and copy.size() != self._sizes.get(copy)
        ]
        finder = RunFinder(grown, self._track)
        finder.find(Wanted(self.runs.keys()))
        self.problems += [f"more was recorded meanwhile: run `turnspan erase {each}`" for each in finder.runs]

    @contextmanager
    def _reaching(self, path: Path) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.problems.append(f"cannot erase from {path}: {error.strerror}")


def _undelivered(folders: list[Path], wanted: Wanted, runs: set[str], traces: set[str]) -> UndeliveredErasure:
    """Select the spans of these runs, and of any wanted run that the journal lacks."""
    if wanted.runs:
        unchecked = () if wanted.users or wanted.conversations else wanted.runs
        return UndeliveredErasure(folders, runs=runs.union(unchecked), traces=traces)
    return UndeliveredErasure(
        folders, runs=runs, traces=traces, users=wanted.users, conversations=wanted.conversations
    )


def _every_file(folders: list[Path], unreadable: list[str]) -> list[Segment]:
    """Return every copy, oldest first, with any open file that lies beside its closed one."""
    copies = list(layout.every_copy(folders, unreadable))
    twins = [Segment(copy.directory, copy.name, closed=False) for copy in copies if copy.closed]
    return sorted(copies + [twin for twin in twins if twin.path.exists()], key=lambda copy: copy.name)


def _count(lines: Lines) -> int:
    return sum(last - first + 1 for first, last in lines.ranges)
