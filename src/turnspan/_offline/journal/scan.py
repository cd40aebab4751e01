"""One pass over one segment: its chain, its texts and its seal."""

import hashlib
from collections.abc import Callable
from typing import BinaryIO

from turnspan._deliver.journal import layout
from turnspan._deliver.journal.codec import ENTRY_TYPES
from turnspan._deliver.journal.layout import Record, Segment
from turnspan._deliver.journal.texts import REFERENCE
from turnspan._model import names
from turnspan._offline.journal.blanks import Lines, Listing, listed
from turnspan._offline.journal.diagnosis import explain_break, subject
from turnspan._offline.journal.findings import JournalFinding, NoteKind, ProblemKind
from turnspan._offline.journal.links import RunLinks, link_of
from turnspan._offline.journal.progress import Advance
from turnspan._text.terminal import counted

_MOST_PROBLEMS = 20


class SegmentScan:
    """The check of one segment, and what it found. `visit` gets each record that matches its hash.

    `listings` are the erasures and proofs that name the segment and are to be believed.
    """

    def __init__(
        self,
        segment: Segment,
        links: RunLinks,
        visit: Callable[["SegmentScan", Record], None],
        listings: list[Listing],
    ) -> None:
        self.segment = segment
        self.file = segment.path.name
        self.problems: list[JournalFinding] = []
        self.notes: list[JournalFinding] = []
        self.header: Record | None = None
        self.format: int | None = None
        self.seal: Record | None = None
        self.head: str | None = None
        self.line = 0
        self.turns = 0
        self.unbroken = True
        self.blanks = 0
        self._listings = listings
        self._listed = listed(listings).get(segment.name, Lines())
        erasures = (each for each in listings if each.record["type"] == "erase")
        self._erased = listed(erasures).get(segment.name, Lines())
        self._unlisted: list[int] = []
        self._unerased: list[int] = []
        self._last_unchained = 0
        self._links = links
        self._visit = visit
        self._texts: set[bytes] = set()
        self._changed_texts: set[bytes] = set()

    def problem(self, kind: ProblemKind, message: str, record: Record | None = None, line: int = 0) -> None:
        """Note a problem at `line`, or else at the current line."""
        self._links.excuse_open_runs()
        if len(self.problems) < _MOST_PROBLEMS:
            self.problems.append(
                JournalFinding(kind, message, self.file, line or self.line or None, *subject(record))
            )

    def _note(self, kind: NoteKind, message: str, line: int | None = None) -> None:
        self.notes.append(JournalFinding(kind, message, self.file, line))

    def run(self, advance: Advance) -> None:
        """Read and check the whole segment."""
        try:
            self._read_lines(advance)
        except OSError as error:
            self.unbroken = False
            self.problem("unreadable", f"it cannot be read: {error.strerror}")
        for rival in self.segment.rivals:
            message = f"the copy in {rival.parent} differs from the one in {self.segment.directory}"
            self.problems.append(JournalFinding("edited", message, self.file))

    def _read_lines(self, advance: Advance) -> None:
        torn = False
        with self.segment.open() as file:
            for line in file:
                advance(len(line))
                if not line.endswith(b"\n") and not self.segment.closed and self.seal is None:
                    torn = True
                    break
                record = layout.parse(line)
                if self.line == 0 and self._is_newer(line, record):
                    return
                self.line += 1
                self._check_line(line, record)
            self._check_blanks(file)
        if torn:
            self._note(
                "torn", "the last line is unfinished, as a crash leaves it, and is left out", self.line + 1
            )
        if self.seal is None and not self.segment.closed:
            self._note("open", "it has no seal: its process is still running, or did not close it")
            if self.segment.is_stalled():
                self._note("loss", "its writer had more records, which the disk would not take")
        elif self.seal is None and self.unbroken:
            self.unbroken = False
            self.problem(
                "removed", "the end was cut off: a closed segment ends in a seal", line=self.line + 1
            )

    def _is_newer(self, line: bytes, header: Record | None) -> bool:
        # Every format keeps the first line's framing, so an edited version number is still an edit.
        reason = layout.newer_format(header) if layout.matches_its_hash(line) else None
        if reason:
            self.unbroken = False
            self.problem("unreadable", f"it was not checked: {reason}")
        return reason is not None

    def _check_line(self, line: bytes, record: Record | None) -> None:
        unchained = self.format != 2 and layout.is_unchained(line)
        if record is None or not (unchained or layout.matches_its_hash(line)):
            self._damaged(line, record)
            return
        if unchained:
            self._last_unchained = self.line
        elif self.format == 1 and (layout.is_salted(line) or (self.line > 1 and "format" in record)):
            # Format 1's blanks break the chain, so a forger would like a segment to pass for one.
            self.problem("edited", "this line is in format 2, and the header claims format 1", record)
        is_linked = unchained or self.head is None or record.get("prev") == self.head
        follows = record.get("seq") == self.line and is_linked
        if self.unbroken and self.seal is not None:
            self.unbroken = False
            self.problem("inserted", "this line was added after the seal", record)
        elif self.unbroken and not follows:
            self._break()
        self.head = record.get("hash")
        try:
            if self.line > 1 and layout.is_blank(line):
                self._count_blank(record["seq"])
            else:
                self._check_record(line, record)
            self._visit(self, record)
        except layout.MALFORMED:
            self.problem("edited", "this record lacks what its type must hold", record)

    def _count_blank(self, number: int) -> None:
        self.blanks += 1
        if number not in self._listed:
            self._unlisted.append(self.line)
            self._links.excuse_open_runs()

    def _check_blanks(self, file: BinaryIO) -> None:
        for first, last in Lines.of(self._unlisted).ranges:
            which = "this line was" if first == last else f"lines {first} to {last} were"
            self.problem("blanked", f"{which} blanked, and no valid record of an erasure says so", line=first)
        if self._unerased:
            message = f"{counted(len(self._unerased), 'erased record')} can still be read"
            self._note(
                "unerased",
                f"{message} in {self.segment.directory}; run `turnspan erase` again",
                self._unerased[0],
            )
        if not self._last_unchained or self._unlisted or not self.unbroken:
            return
        file.seek(0)
        digest = hashlib.sha256()
        for line in file:
            digest.update(line)
        if any((self.segment.name, digest.hexdigest()) in listing.file_hashes for listing in self._listings):
            message = "format 1: up to this line the erasure vouches for it, and no earlier head or signature"
            self._note("unchained", message, self._last_unchained)
        else:
            message = "the file is not as any erasure left it: up to this line, its chain proves nothing"
            self.problem("blanked", message, line=self._last_unchained)

    def _break(self) -> None:
        self.unbroken = False
        self._links.excuse_open_runs()
        self.problems.append(explain_break(self.segment, self.line))

    def _damaged(self, line: bytes, record: Record | None) -> None:
        if line.endswith(b"\r\n") and not self.unbroken:
            return  # said once
        if self.unbroken:
            self._break()
        else:
            self.problem("edited", "this line does not match its hash", record)
        if record and record.get("type") == "text":
            self._changed_texts.add(str(record.get("sha256")).encode(errors="replace"))
        self._check_references(line, record)

    def _check_text(self, record: Record) -> bool:
        digest = record.get("sha256")
        matches = layout.is_text_with_hash(record.get("text"), digest)
        (self._texts if matches else self._changed_texts).add(str(digest).encode(errors="replace"))
        return matches

    def _check_record(self, line: bytes, record: Record) -> None:
        kind = record["type"]
        if self._erased and record["seq"] in self._erased:
            self._unerased.append(self.line)
        if kind == "text":
            if not self._check_text(record):
                self.problem("content_changed", "this text does not match its SHA-256")
        elif kind in ENTRY_TYPES:
            self._check_entry(line, record)
        elif kind == "seal":
            self.seal = record
        elif kind == "loss":
            self._links.excuse_open_runs()
            self._note(
                "loss", f"the writer had to drop {counted(int(record['entries']), 'record')}", self.line
            )
        if self.line == 1 and self.unbroken:
            if kind != "header" or record["format"] not in (1, layout.FORMAT):
                raise ValueError(kind)
            self.header, self.format = record, record["format"]
            if record["segment"] != self.segment.name:
                self.problem("edited", f"the file was renamed from {record['segment']}")

    def _check_references(self, line: bytes, record: Record | None) -> None:
        for digest in REFERENCE.findall(line):
            if digest not in self._texts:
                self._texts.add(digest)  # said once
                if digest in self._changed_texts:
                    self.problem("content_changed", f"its content {digest.decode()} was changed", record)
                else:
                    self.problem("content_missing", f"its content {digest.decode()} is missing", record)

    def _check_entry(self, line: bytes, record: Record) -> None:
        self._check_references(line, record)
        kind, run_id, span = record["type"], record["run"], record["spans"][0]
        attributes = span["attributes"]
        if kind == "start" and self.line not in self._erased:  # else its turns may be blank already
            self._links.start(run_id, self.file, self.line)
        elif kind == "end":
            self._links.end(run_id, attributes, self.file, self.line)
        elif kind == "turn":
            self.turns += 1
            if link_of(span) != attributes[names.CHAIN_HASH]:
                self.problem("run_chain", f"this turn does not match its {names.CHAIN_HASH}", record)
            self._links.turn(run_id, attributes)
