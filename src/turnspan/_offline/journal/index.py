"""The SQLite file that says where each record is. It is only a cache of the segments."""

import contextlib
import os
import sqlite3
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from turnspan._base.errors import UsageError
from turnspan._deliver.journal import layout
from turnspan._deliver.journal.folders import Folders, as_list
from turnspan._deliver.journal.layout import Segment
from turnspan._offline.journal import rows
from turnspan._offline.journal.progress import Advance, TrackProgress
from turnspan._offline.journal.rows import Stale

_WAIT_SECONDS = 900  # another command may be indexing a large journal
_PAGE_BYTES = 16384  # several turns' text to a page
_SCHEMA_MARK = b"CREATE TABLE segments (id INTEGER PRIMARY KEY, name TEXT UNIQUE, fingerprint TEXT"


def delete_index(directory: Path) -> None:
    """Delete the index's files. The next reader builds them again."""
    for suffix in ("-journal", "-wal", "-shm", ""):  # the index last, since it is how the others are found
        (directory / f"{layout.INDEX_FILE}{suffix}").unlink(missing_ok=True)


def folders_over(directory: Path) -> list[Path]:
    """Return the folder and those above it, by both paths if a link leads to it."""
    return [directory, *directory.resolve().parents, *Path(os.path.abspath(directory)).parents]


def delete_indexes_over(directory: Path) -> list[str]:
    """Delete every index that can quote this folder: its own, and those of the folders above it."""
    return delete_indexes(as_list(folders_over(directory)))


def delete_indexes(folders: Iterable[Path]) -> list[str]:
    """Delete these folders' indexes. Returns a sentence for each that could not be deleted."""
    failures = []
    for folder in folders:
        path = folder / layout.INDEX_FILE
        try:
            # Beside segments it is ours, however damaged.
            if any(layout.segment_name(each.name) for each in folder.glob("*.jsonl")) or _is_an_index(path):
                delete_index(folder)
        except OSError as error:
            failures.append(f"cannot delete {path}, which may quote the dropped text: {error.strerror}")
    return failures


def _is_an_index(path: Path) -> bool:
    """Tell an index from another program's database of the same name, by the schema on its first page."""
    if not os.path.isfile(path):
        return False
    with path.open("rb") as file:
        return _SCHEMA_MARK in file.read(_PAGE_BYTES)


class Index:
    """The SQLite index of a journal, brought up to date when it is opened and rebuilt if it is damaged."""

    def __init__(self, folders: Folders, track: TrackProgress) -> None:
        self._folders = as_list(folders)
        self.directory = self._folders[0]
        self._track = track
        self.segments: dict[str, Segment] = {}
        self._inodes: dict[str, int | None] = {}
        self.unreadable: list[str] = []
        self._attempts = self._ways_to_connect()
        self._db: sqlite3.Connection | None = None
        self._stamp = rows.VERSION
        self._is_stored = False
        self._reopen(None)

    def _ways_to_connect(self) -> Iterator[Callable[[], sqlite3.Connection]]:
        # An index holds journal text, so it is stored only where a prune would find and delete it.
        if len(self._folders) == 1:
            yield from (self._on_disk, self._on_disk_afresh)
        yield self._temporary

    def update(self) -> None:
        """Take in what has been written since the index was opened."""
        self._attempts = self._ways_to_connect()
        self.attempt(self._refresh)

    def is_replaced(self, name: str) -> bool:
        """True if the segment was rewritten or removed since the last update, so its offsets are wrong."""
        return name in self.segments and _inode(self.segments[name]) != self._inodes[name]

    def close(self) -> None:
        if self._db is not None:
            self._db.close()

    def query(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        """Run one statement and return all of its rows."""
        return self.attempt(lambda db: db.execute(sql, parameters).fetchall())  # type: ignore[no-any-return]

    def attempt(self, work: Callable[[sqlite3.Connection], Any]) -> Any:
        """Call `work` with the database, and again on a rebuilt one if that fails.

        Damage can lie in any page, so any statement may be the one that calls for a rebuild.
        """
        while True:
            assert self._db is not None
            try:
                return work(self._db)
            except sqlite3.DatabaseError as error:
                self._reopen(error)

    def _reopen(self, error: Exception | None) -> None:
        """Connect in the next way that works: the file, a new file, then a temporary database."""
        for connect in self._attempts:
            self.close()
            try:
                self._db = db = connect()
                self._is_stored = connect != self._temporary
                db.row_factory = sqlite3.Row
                db.execute(f"PRAGMA page_size = {_PAGE_BYTES}")
                db.execute("PRAGMA secure_delete = ON")  # or free pages would keep a deleted segment's text
                db.execute("PRAGMA synchronous = OFF")
                db.execute("PRAGMA cache_size = -32768")
                self._refresh(db)
                return
            except (sqlite3.DatabaseError, OSError) as failure:
                error = failure
        raise UsageError(f"cannot index the journal in {self.directory}: {error}")

    def _on_disk(self) -> sqlite3.Connection:
        path = self.directory / layout.INDEX_FILE
        # SQLite would make it readable to everyone, and it quotes the journal.
        with contextlib.suppress(FileExistsError):
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
        # An index that came with a copy of the journal could hide runs, so each is tied to its own file.
        self._stamp = zlib.crc32(f"{rows.VERSION} {path.stat().st_ino}".encode()) >> 1 | 1
        return sqlite3.connect(path, timeout=_WAIT_SECONDS, isolation_level=None)

    def _on_disk_afresh(self) -> sqlite3.Connection:
        delete_index(self.directory)
        return self._on_disk()

    def _temporary(self) -> sqlite3.Connection:
        """Open a database that SQLite deletes on close, for a folder that is read-only or full."""
        return sqlite3.connect("", isolation_level=None)

    def _refresh(self, db: sqlite3.Connection) -> None:
        try:
            self._catch_up(db)
        except Stale:
            with writing(db):
                rows.create_tables(db, self._stamp)
            try:
                self._catch_up(db)
            except Stale:
                raise UsageError(f"the journal in {self.directory} is being rewritten; try again") from None

    def _catch_up(self, db: sqlite3.Connection) -> None:
        """Index what was added since last time. Raises `Stale` if anything indexed has changed."""
        if not rows.has_tables(db, self._stamp):
            with writing(db):
                if not rows.has_tables(db, self._stamp):
                    rows.create_tables(db, self._stamp)
        # Read before the folder is listed, so that what another command indexes meanwhile is not missed.
        known = {row["name"]: row for row in db.execute("SELECT * FROM segments")}
        self.unreadable = []
        listed = layout.list_segments(self._folders, self.unreadable)
        self.segments = {segment.name: segment for segment in listed}
        self._inodes = {segment.name: _inode(segment) for segment in listed}
        if self._is_stored and not _are_inside(listed, self.directory):
            raise sqlite3.DatabaseError("a link leads out of the folder")
        if not known.keys() <= self.segments.keys():
            raise Stale
        due = [segment for name, segment in self.segments.items() if _is_due(segment, known.get(name))]
        with self._track("Indexing the journal", sum(segment.size() for segment in due)) as advance:
            for segment in due:
                try:
                    with segment.open() as file, writing(db):
                        _index_segment(db, segment, file, advance)
                except OSError as error:
                    self.unreadable.append(f"{segment.path.name} cannot be read: {error.strerror}")


@contextlib.contextmanager
def writing(db: sqlite3.Connection) -> Iterator[None]:
    """Hold a write transaction for the block."""
    with db:
        db.execute("BEGIN IMMEDIATE")
        yield


def _are_inside(segments: list[Segment], directory: Path) -> bool:
    """True if no link takes any of the segments out of the directory's own tree."""
    places = {segment.directory for segment in segments}
    places.update(segment.path for segment in segments if os.path.islink(segment.path))
    top = os.path.realpath(directory)
    return all(Path(os.path.realpath(place)).is_relative_to(top) for place in places)


def _inode(segment: Segment) -> int | None:
    try:
        return segment.stat().st_ino
    except OSError:
        return None


def _fingerprint(stat: os.stat_result) -> str:
    return f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"


def _is_due(segment: Segment, known: sqlite3.Row | None) -> bool:
    try:
        return known is None or known["fingerprint"] != _fingerprint(segment.stat())
    except OSError:
        return True


def _checksum(file: BinaryIO, length: int) -> int:
    checksum = 0
    while chunk := file.read(min(length, 1 << 20)):
        checksum = zlib.crc32(chunk, checksum)
        length -= len(chunk)
    return checksum


def _index_segment(db: sqlite3.Connection, segment: Segment, file: BinaryIO, advance: Advance) -> None:
    fingerprint = _fingerprint(os.fstat(file.fileno()))
    db.execute("INSERT OR IGNORE INTO segments (name) VALUES (?)", (segment.name,))
    known = db.execute("SELECT * FROM segments WHERE name = ?", (segment.name,)).fetchone()
    offset, number, checksum, problem = known["bytes"], known["lines"], known["checksum"], known["problem"]
    if _checksum(file, offset) != checksum:
        raise Stale
    advance(offset)
    for line in file:
        if not line.endswith(b"\n"):
            break  # being written, or torn by a crash
        number += 1
        if number == 1 and (problem := layout.newer_format(layout.parse(line))):
            problem, number = f"was skipped: {problem}", 0
            break
        if not rows.add_line(db, known["id"], offset, line):
            problem = problem or f"is damaged, first at line {number}; `turnspan verify` says how"
        offset += len(line)
        checksum = zlib.crc32(line, checksum)
        advance(len(line))
    db.execute(
        "UPDATE segments SET fingerprint = ?, bytes = ?, lines = ?, checksum = ?, problem = ? WHERE id = ?",
        (fingerprint, offset, number, checksum, problem, known["id"]),
    )
