"""One writer's chain of records, and the segment files that it goes into. Not thread-safe."""

import contextlib
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from turnspan._base.errors import UsageError
from turnspan._base.file_locks import try_lock
from turnspan._deliver.journal import layout
from turnspan._deliver.journal.codec import encode_entry
from turnspan._deliver.journal.layout import Record
from turnspan._deliver.journal.process import describe_process
from turnspan._deliver.journal.signing import SigningKey
from turnspan._deliver.journal.texts import Packer
from turnspan._model.entries import Entry

SEGMENT_BYTES = 32 * 1024 * 1024
SEGMENT_SECONDS = 3600

# Not `*`, since the user may name a folder that holds other things.
_GITIGNORE = (
    "/.gitignore\n/*Z-*-*.jsonl\n/*Z-*-*.stalled\n/*Z-*-*.unlocked\n/*Z-*-*.part\n"
    f"/{layout.INDEX_FILE}*\n/{layout.EXPORT_FILE}*\n"
)
_CREATE = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND | getattr(os, "O_BINARY", 0)


def prepare_directory(directory: Path) -> None:
    """Make the journal's folder, private and with a `.gitignore`, if it is not there."""
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    ignore = directory / ".gitignore"
    # It is empty if the disk was full the last time.
    if not ignore.exists() or ignore.stat().st_size == 0:
        ignore.write_text(_GITIGNORE, encoding="ascii")


def _salts() -> Iterator[str]:
    """Yield random salts, with one system call for many."""
    while True:
        yield from os.urandom(16 * 512).hex(" ", 16).split()


class Appender:
    """Writes one chain of records into segment files.

    `add` only encodes. A `store` or `seal` that raises OSError can be tried again, and loses nothing.
    With `is_draft`, readers see a segment only once it is sealed.
    """

    def __init__(
        self, directory: Path, process: Record, key: SigningKey | None, *, is_draft: bool = False
    ) -> None:
        self._directory = directory
        self._process = process
        self._key = key
        self._open_suffix = layout.DRAFT_SUFFIX if is_draft else layout.OPEN_SUFFIX
        self._file: int | None = None
        self._begin_chain()

    def _begin_chain(self) -> None:
        self._writer = os.urandom(8).hex()
        self._salts = _salts()
        self._number = 0
        self.head = layout.NO_HASH
        self._name: str | None = None
        self._unwritten = bytearray()
        self._sealed = self._is_stalled = False

    @property
    def unwritten_bytes(self) -> int:
        return len(self._unwritten)

    @property
    def seconds_left(self) -> float | None:
        """The time until the open segment is due to be sealed, or None if none is open."""
        if self._name is None:
            return None
        if self._sealed or self._size >= SEGMENT_BYTES:
            return 0
        return max(self._opened + SEGMENT_SECONDS - time.time(), 0)

    def add(self, kind: str, fields: Record) -> None:
        self._ensure_segment()
        self._chain(kind, fields)

    def add_entry(self, entry: Entry) -> None:
        self._ensure_segment()
        self._chain(entry.kind, encode_entry(entry, self._packer))

    def _ensure_segment(self) -> None:
        if self._name is not None:
            return
        self._opened = time.time()
        stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(self._opened))
        name = f"{stamp}-{self._writer}-{self._number:06d}"
        self._seq = self._size = 0
        self._packer = Packer(lambda digest, text: self._chain("text", {"sha256": digest, "text": text}))
        header = {"format": layout.FORMAT, "segment": name, "time": time.time_ns(), "process": self._process}
        self._chain("header", header)
        self._name = name

    def _chain(self, kind: str, fields: Record) -> None:
        salt = {"salt": next(self._salts)} if kind in layout.ERASABLE else {}
        self.head, line = layout.frame(self.head, self._seq + 1, {**salt, "type": kind, **fields})
        self._seq += 1
        self._size += len(line)
        self._unwritten += line

    def store(self) -> None:
        """Write the records added so far to the segment's file."""
        if not self._unwritten:
            return
        if self._file is None:
            self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._file = os.open(self._path(self._open_suffix), _CREATE, 0o600)
        try:
            if len(self._unwritten) == self._size:
                prepare_directory(self._directory)
                if not try_lock(self._file):  # the lock tells `erase` that this writer is alive
                    self._path(layout.UNLOCKED_SUFFIX).touch(0o600)
            while self._unwritten:
                del self._unwritten[: os.write(self._file, self._unwritten)]
        except OSError:
            # A full disk still takes an empty file, which tells `verify` of the loss if the process ends now.
            self._is_stalled = True
            with contextlib.suppress(OSError):
                self._path(layout.STALLED_SUFFIX).touch(0o600)
            raise
        if self._is_stalled:
            self._path(layout.STALLED_SUFFIX).unlink(missing_ok=True)
            self._is_stalled = False

    def seal(self) -> None:
        """End the open segment with a seal, sync it, and give it its closed name."""
        if self._name is None:
            return
        if not self._sealed:
            now = time.time_ns()
            signature = self._key.sign(self.head, now) if self._key else {}
            self._chain("seal", {"format": layout.FORMAT, "time": now, **signature})
            self._sealed = True
        self.store()
        if self._file is not None:
            # Sync before renaming, so that a closed segment is whole even after a power cut.
            os.fsync(self._file)
        if os.name == "nt":  # it renames no open file. Elsewhere the lock must outlast the rename.
            self.release_file()
        try:
            self._path(self._open_suffix).rename(self._path(layout.CLOSED_SUFFIX))
        except OSError:
            # Windows refuses while a reader has it open. A sealed segment is valid under its open name too.
            if self._open_suffix != layout.OPEN_SUFFIX:
                raise
        self.release_file()
        with contextlib.suppress(OSError):
            self._path(layout.UNLOCKED_SUFFIX).unlink()
        self._name, self._sealed = None, False
        self._number += 1

    def restart_if_deleted(self) -> None:
        """Begin a new chain if someone has removed or replaced its files under a running agent."""
        if self._file is not None and not _is_at(self._file, self._path(self._open_suffix)):
            self.release_file()
            self._begin_chain()
        elif self._name is None and self._number and not self._directory.exists():
            self._begin_chain()

    def release_file(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            os.close(file)

    def _path(self, suffix: str) -> Path:
        return self._directory / f"{self._name}{suffix}"


def _is_at(file: int, path: Path) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(file))
    except (FileNotFoundError, NotADirectoryError):
        return False


def append_segment(directory: Path, kind: str, records: Iterable[Record], key: SigningKey | None) -> str:
    """Write records to a segment of their own and seal it, even if `records` raises midway.

    Returns the hash of the seal.
    """
    appender = Appender(directory, describe_process({}, ()), key)
    try:
        for fields in records:
            with _writing_to(directory):
                appender.add(kind, fields)
                appender.store()
    finally:
        with _writing_to(directory):
            appender.seal()
    return appender.head


@contextlib.contextmanager
def _writing_to(directory: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot write to the journal in {directory}: {error.strerror}") from None
