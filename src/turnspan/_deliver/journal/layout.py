"""Segment files and the framing of their lines, as docs/journal-format.md lays them down."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, TypeGuard

import pydantic_core

from turnspan._base.errors import UsageError
from turnspan._deliver.journal.folders import Folders, as_list, walk
from turnspan._text.fit import to_json

FORMAT = 2
NO_HASH = "0" * 64
CLOSED_SUFFIX = ".jsonl"
OPEN_SUFFIX = ".open.jsonl"
STALLED_SUFFIX = ".stalled"  # an empty file that exists while the disk is refusing writes
UNLOCKED_SUFFIX = ".unlocked"  # an empty file beside an open segment that its writer could not lock
DRAFT_SUFFIX = ".part"  # a segment that readers must not see until it is whole
INDEX_FILE = "index.sqlite"
EXPORT_FILE = "exported.json"
SHA256 = re.compile(r"[0-9a-f]{64}")
SEGMENT_NAME = re.compile(r"\d{8}T\d{6}Z-(?P<writer>[0-9a-f]{16})-(?P<number>\d{6,})")
CHAIN_MEMBERS = ("hash", "prev", "seq", "salt")  # they frame a record, and differ in a copy
ERASABLE = frozenset({"text", "start", "action", "turn", "end", "evaluation", "score"})

# What a record of the wrong shape raises in the code that reads it.
MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError)

_OPENING = b'{"hash":"'
_BODY_START = len(_OPENING) + 64 + len(b'",')
_SEQ_START = _BODY_START + len(b'"prev":"') + 64 + len(b'",')
_PLACE = rb'\{"hash":"[0-9a-f]{64}","prev":"[0-9a-f]{64}","seq":\d+,'
_SALTED = re.compile(_PLACE + rb'(?="salt":")')
_BLANK = re.compile(_PLACE + rb'"blank":"[0-9a-f]{64}"\}\n')
_UNSALTED_BLANK = re.compile(rb'\{(?:"hash":"[0-9a-f]{64}",)?"seq":\d+,"blank":null\}\n')
_NO_HASH_OPENING = b'{"seq":'
_BARE_TEXT = re.compile(rb'\{"seq":\d+,"type":"text",')
_SEAL_BYTES = 1024
_GIL_KEPT_BYTES = 2047
_GIL_WORTH_RELEASING_BYTES = 256 * 1024

Record = dict[str, Any]


def sha256_keeping_gil(data: bytes) -> str:
    """Hash the data in pieces too small for hashlib to release the GIL.

    It does so from 2 KiB up, and a busy agent then keeps the GIL for 5 ms each time.
    """
    if not _GIL_KEPT_BYTES < len(data) < _GIL_WORTH_RELEASING_BYTES:
        return hashlib.sha256(data).hexdigest()
    digest = hashlib.sha256()
    for start in range(0, len(data), _GIL_KEPT_BYTES):
        digest.update(data[start : start + _GIL_KEPT_BYTES])
    return digest.hexdigest()


def text_hash(text: str) -> str:
    return sha256_keeping_gil(text.encode())


def is_text_with_hash(text: object, digest: object) -> TypeGuard[str]:
    return isinstance(text, str) and hashlib.sha256(text.encode(errors="replace")).hexdigest() == digest


def json_bytes(value: Any) -> bytes:
    """Return a value as JSON with no white space. A float may be spelled otherwise than by `json`."""
    try:
        return pydantic_core.to_json(value)  # several times as quick as the standard library
    except (ValueError, pydantic_core.PydanticSerializationError):
        # A lone surrogate can only stand in a string, where this spells it as a JSON escape.
        return to_json(value).encode(errors="backslashreplace")


def _record_json(record: Record) -> bytes:
    if record["type"] != "turn":
        return json_bytes(record)
    # A run's chain hashes the numbers in a turn's attributes as the standard library spells them.
    turn, *others = record["spans"]
    spelled = to_json({"attributes": turn["attributes"]})[1:-1].encode(errors="backslashreplace")
    hollow = json_bytes({**record, "spans": [{**turn, "attributes": None}, *others]})
    return hollow.replace(b'"attributes":null', spelled, 1)


def frame(prev: str, seq: int, record: Record) -> tuple[str, bytes]:
    """Return the hash and the whole line of a record, which is salted if its first member is `salt`."""
    place = b'"prev":"%b","seq":%d,' % (prev.encode(), seq)
    body = _record_json(record)[1:]
    digest = sha256_keeping_gil(place + (_blank_body(body) if body.startswith(b'"salt":"') else body))
    return digest, b'%b%b",%b%b\n' % (_OPENING, digest.encode(), place, body)


def _blank_body(body: bytes) -> bytes:
    return b'"blank":"%b"}' % sha256_keeping_gil(body).encode()


def _as_hashed(line: bytes) -> bytes:
    """Return the line that the hash covers: the blank of a salted line, and any other itself."""
    salted = _SALTED.match(line)
    return b"%b%b\n" % (salted[0], _blank_body(line[salted.end() : -1])) if salted else line


def blank(line: bytes) -> bytes:
    """Return what erasing leaves of a line. One that is blank, or cannot be erased, stays as it is."""
    if _SALTED.match(line):
        return _as_hashed(line)
    record = parse(line) or {}
    if record.get("type") not in ERASABLE:
        return line
    # With no salt, a short text could be guessed from its hash. A run's record holds random ids.
    opening = b"{" if record["type"] == "text" else line[:_BODY_START]
    return b'%b"seq":%d,"blank":null}\n' % (opening, record["seq"])


def kept_after(before: bytes, line: bytes) -> bytes:
    """Return a line that stays. A text loses hashes that derive from an unsalted text erased before it."""
    if before.startswith(_NO_HASH_OPENING) and _BARE_TEXT.match(bare := b"{" + line[_SEQ_START:]):
        return bare if line.startswith(_OPENING) else line
    return line


def is_salted(line: bytes) -> bool:
    """True for a salted record and for its blank, which only format 2 has."""
    return bool(_SALTED.match(line) or _BLANK.fullmatch(line))


def is_blank(line: bytes) -> bool:
    return bool(_BLANK.fullmatch(line) or _UNSALTED_BLANK.fullmatch(line))


def is_unchained(line: bytes) -> bool:
    """True for what erasing leaves in format 1: a blank, or a text without its hashes."""
    return bool(_UNSALTED_BLANK.fullmatch(line) or _BARE_TEXT.match(line))


def matches_its_hash(line: bytes) -> bool:
    """True if the line is whole, and opens with the hash of the rest of it, or of its blank."""
    digest = hashlib.sha256(_as_hashed(line)[_BODY_START:-1]).hexdigest()
    return line.startswith(b'%b%b",' % (_OPENING, digest.encode())) and line.endswith(b"\n")


def parse(line: bytes) -> Record | None:
    """Return the JSON object on a line, whatever its hash, or None if there is none."""
    try:
        record = json.loads(line.decode())
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) else None


def is_intact(line: bytes) -> bool:
    """True if the line alone shows no damage."""
    return matches_its_hash(line) or is_unchained(line)


def parse_intact(line: bytes) -> Record | None:
    """Return the record on a line, or None if the line is damaged or blank."""
    record = parse(line) if is_intact(line) else None
    return record if record and "type" in record else None


def newer_format(header: Record | None) -> str | None:
    """Return why this version cannot read the segment that starts with `header`, or None if it can."""
    version = header.get("format") if header else None
    if not isinstance(version, int) or version <= FORMAT:
        return None
    return f"it is in journal format {version} and this turnspan reads up to {FORMAT}: upgrade turnspan"


@dataclass(frozen=True, slots=True)
class Segment:
    """One file of a journal, which holds a stretch of one writer's chain of records."""

    directory: Path
    name: str  # the file's name less its suffix, which stays the same when the segment is closed
    closed: bool
    rivals: tuple[Path, ...] = ()  # copies in other folders that disagree with this one
    variants: tuple["Segment", ...] = ()  # copies that differ from this one only in what is blank

    @property
    def writer(self) -> str:
        return self.name.split("-")[1]

    @property
    def number(self) -> int:
        return int(self.name.split("-")[2])

    @property
    def path(self) -> Path:
        return self.directory / (self.name + (CLOSED_SUFFIX if self.closed else OPEN_SUFFIX))

    def open(self) -> BinaryIO:
        try:
            return self.path.open("rb", buffering=1 << 16)
        except FileNotFoundError:
            if self.closed:
                raise
            return Segment(self.directory, self.name, closed=True).open()  # closed since it was listed

    def stat(self) -> os.stat_result:
        try:
            return self.path.stat()
        except FileNotFoundError:
            if self.closed:
                raise
            return Segment(self.directory, self.name, closed=True).stat()

    def seal(self) -> Record | None:
        """Return the seal that ends the segment, or None if it has no intact one."""
        with self.open() as file:
            file.seek(max(file.seek(0, os.SEEK_END) - _SEAL_BYTES, 0))
            lines = file.readlines()
        record = parse_intact(lines[-1]) if lines else None
        return record if record and record.get("type") == "seal" else None

    def is_stalled(self) -> bool:
        """True if its writer had records for it that the disk would not take."""
        return os.path.exists(self.directory / (self.name + STALLED_SUFFIX))

    def is_start_of(self, other: "Segment") -> bool:
        """True if the other file begins with all of this one, as a later copy of it does."""
        try:
            with self.open() as ours, other.open() as theirs:
                chunks = iter(lambda: ours.read(1 << 20), b"")
                return all(chunk == theirs.read(len(chunk)) for chunk in chunks)
        except OSError:
            return False

    def agrees_with(self, other: "Segment") -> bool:
        """True if the other file begins with all of this one, but for lines that either has blank."""
        try:
            with self.open() as ours, other.open() as theirs:
                return all(_lines_agree(line, theirs.readline()) for line in ours)
        except OSError:
            return False

    def fullness(self) -> tuple[int, int, bool, int]:
        """Rank a copy: by its intact lines, then by how few of them are blank."""
        intact = blanks = 0
        with suppress(OSError), self.open() as file:
            for line in file:
                intact += is_intact(line)
                blanks += is_blank(line)
        return intact, -blanks, self.closed, self.size()

    def size(self) -> int:
        """Return the size in bytes, or 0 if the file cannot be read, which its reader will report."""
        try:
            return self.stat().st_size
        except OSError:
            return 0


def _lines_agree(ours: bytes, theirs: bytes) -> bool:
    if theirs.startswith(ours) or not ours.endswith(b"\n"):  # erasing drops a torn line
        return True
    if any(line.startswith(_NO_HASH_OPENING) for line in (ours, theirs)):
        return bool(theirs)
    return ours[:_BODY_START] == theirs[:_BODY_START] and (is_blank(ours) or is_blank(theirs))


def segment_name(file_name: str) -> str | None:
    """Return the name of the segment in a file of this name, or None if it is no segment's."""
    name = file_name.removesuffix(OPEN_SUFFIX).removesuffix(CLOSED_SUFFIX)
    return name if name != file_name and SEGMENT_NAME.fullmatch(name) else None


def every_copy(folders: Folders, unreadable: list[str]) -> Iterator[Segment]:
    for folder, file_names in walk(folders, unreadable):
        found: dict[str, Segment] = {}
        for file_name in file_names:
            name = segment_name(file_name)
            closed = not file_name.endswith(OPEN_SUFFIX)
            if name and (closed or name not in found):  # if a folder has both files, prefer the closed one
                found[name] = Segment(folder, name, closed)
        yield from found.values()


def _fullest(copies: list[Segment]) -> Segment:
    """Choose which copy of a segment to read. Honest copies differ only in length and in what is blank."""
    if len(copies) == 1:
        return copies[0]
    chosen = max(copies, key=lambda copy: (copy.size(), copy.closed))
    if all(copy is chosen or copy.is_start_of(chosen) for copy in copies):
        return chosen
    chosen = max(copies, key=Segment.fullness)
    others = [copy for copy in copies if copy is not chosen and not copy.is_start_of(chosen)]
    variants = tuple(copy for copy in others if copy.agrees_with(chosen))
    return replace(
        chosen, variants=variants, rivals=tuple(copy.path for copy in others if copy not in variants)
    )


def list_segments(folders: Folders, unreadable: list[str] | None = None) -> list[Segment]:
    """Return each segment in these folders and below once, oldest first. `unreadable` is as in `walk`."""
    copies: dict[str, list[Segment]] = {}
    for segment in every_copy(folders, [] if unreadable is None else unreadable):
        copies.setdefault(segment.name, []).append(segment)
    return [_fullest(copies[name]) for name in sorted(copies)]


def has_segments(folder: Path) -> bool:
    return any(every_copy(folder, []))


def check_folders(folders: Folders) -> None:
    """Raise `UsageError` unless each folder has a segment in it or below it."""
    for folder in as_list(folders):
        unreadable: list[str] = []
        if any(every_copy(folder, unreadable)):
            continue
        if os.path.isfile(folder):
            raise UsageError(f"{folder} is a file; a journal is the folder that holds the segments")
        if unreadable:
            raise UsageError(unreadable[0])
        raise UsageError(
            f"there is no journal in {folder}. Record a run with `turnspan run`, "
            "or name the folder with --journal or TURNSPAN_JOURNAL"
        )


def require_journal(folders: Folders) -> list[Segment]:
    """Return every segment. Raises `UsageError` if a folder has none, or one below it cannot be listed."""
    check_folders(folders)
    unreadable: list[str] = []
    segments = list_segments(folders, unreadable)
    if unreadable:
        raise UsageError(unreadable[0])
    return segments
