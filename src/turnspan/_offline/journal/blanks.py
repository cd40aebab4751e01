"""Blanking lines of segments, and the sealed lists of those lines that tell it from tampering."""

import hashlib
import os
import shutil
import time
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from turnspan._deliver.journal import layout
from turnspan._deliver.journal.appender import Appender
from turnspan._deliver.journal.layout import Record, Segment
from turnspan._deliver.journal.process import describe_process
from turnspan._deliver.journal.signing import SigningKey


class Lines:
    """A set of line numbers, kept as ranges that include both ends."""

    def __init__(self, ranges: Iterable[tuple[int, int]] = ()) -> None:
        self.ranges: list[tuple[int, int]] = []
        for first, last in sorted(ranges):
            if self.ranges and first <= self.ranges[-1][1] + 1:
                self.ranges[-1] = (self.ranges[-1][0], max(last, self.ranges[-1][1]))
            else:
                self.ranges.append((first, last))

    @classmethod
    def of(cls, numbers: Iterable[int]) -> "Lines":
        return cls((number, number) for number in numbers)

    def __contains__(self, number: int) -> bool:
        after = bisect_right(self.ranges, number, key=lambda each: each[0])
        return after > 0 and number <= self.ranges[after - 1][1]

    def __bool__(self) -> bool:
        return bool(self.ranges)


@dataclass(slots=True)
class Listing:
    """What the sealed segment of an erasure or of a proof says."""

    segment: Segment
    record: Record  # of type `erase` or `proof`
    seal: Record
    lines: dict[str, Lines] = field(default_factory=dict)  # by segment
    file_hashes: set[tuple[str, str]] = field(default_factory=set)  # (segment, SHA-256), for format 1


def read_listings(segments: Iterable[Segment]) -> list[Listing]:
    """Return the erasures and proofs among these segments. It is `verify` that checks their chains."""
    listings = []
    for segment in segments:
        with suppress(OSError, *layout.MALFORMED), segment.open() as file:
            file.readline()
            first = layout.parse_intact(file.readline()) or {}
            if first["type"] not in ("erase", "proof") or not (seal := segment.seal()):
                continue
            listing = Listing(segment, first, seal)
            for record in map(layout.parse_intact, file):
                if record and record["type"] == "blanks":
                    name = record["segment"]
                    ranges = [(int(low), int(high)) for low, high in record["lines"]]
                    listing.lines[name] = Lines(listing.lines.get(name, Lines()).ranges + ranges)
                    if "sha256" in record:
                        listing.file_hashes.add((name, record["sha256"]))
            listings.append(listing)
    return listings


def listed(listings: Iterable[Listing]) -> dict[str, Lines]:
    """Return, by segment, the lines that any of these lists."""
    ranges: dict[str, list[tuple[int, int]]] = {}
    for listing in listings:
        for name, lines in listing.lines.items():
            ranges.setdefault(name, []).extend(lines.ranges)
    return {name: Lines(each) for name, each in ranges.items()}


def is_format_1(segment: Segment) -> bool:
    with segment.open() as file:
        return (layout.parse(file.readline()) or {}).get("format") == 1


def blanked(segment: Segment, lines: Lines) -> Iterator[bytes]:
    """Yield the segment's lines with these blank. A torn last line is dropped: it may be anyone's."""
    with segment.open() as file:
        before = b""
        for number, line in enumerate(file, 1):
            if line.endswith(b"\n"):
                before = layout.blank(line) if number in lines else layout.kept_after(before, line)
                yield before


def write_listing(
    directory: Path,
    kind: Literal["erase", "proof"],
    runs: int,
    records: int,
    lines: Mapping[Segment, Lines],
    key: SigningKey | None,
    at: int | None = None,
) -> None:
    """Write the segment that lists these lines. It appears whole or not at all. Raises OSError.

    `lines` must be exactly what `rewrite` will be given, since format 1's result is hashed here.
    """
    appender = Appender(directory, describe_process({}, ()), key, is_draft=True)
    appender.add(kind, {"time": at or time.time_ns(), "runs": runs, "records": records})
    for segment, its_lines in lines.items():
        record: Record = {"segment": segment.name, "lines": its_lines.ranges}
        if is_format_1(segment):
            digest = hashlib.sha256()
            for line in blanked(segment, its_lines):
                digest.update(line)
            record["sha256"] = digest.hexdigest()
        appender.add("blanks", record)
    try:
        appender.seal()
    finally:
        appender.release_file()
    _sync_folder(directory)


def rewrite(segment: Segment, lines: Lines, folder: Path | None = None) -> None:
    """Replace the segment's file by one with these lines blank, or put that in `folder`. Raises OSError."""
    target = folder / segment.path.name if folder else segment.path.resolve()
    draft = target.with_name(segment.name + layout.DRAFT_SUFFIX)
    draft.unlink(missing_ok=True)
    try:
        with open(draft, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            file.writelines(blanked(segment, lines))
            file.flush()
            os.fsync(file.fileno())
        # Its owner must still be able to read it, and `prune` goes by the age of a file with no seal.
        shutil.copystat(segment.path, draft)
        if folder is None and hasattr(os, "chown"):
            with suppress(PermissionError):
                os.chown(draft, segment.stat().st_uid, segment.stat().st_gid)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
    _sync_folder(target.parent)


def _sync_folder(folder: Path) -> None:
    """Make a rename survive a power cut, where the system can."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
