"""Spans that the backend did not take, kept in the journal's folder, and a note of those that it did.

Each `undelivered/*.otlp` is one OTLP `ExportTraceServiceRequest` in protobuf, and is never seen in part.
Each `delivered/*.ids` lists span ids, of 8 bytes each, that one endpoint took. Names start with a UTC time.
"""

import contextlib
import os
import re
import struct
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from opentelemetry.sdk.trace import ReadableSpan

from turnspan._base.locks import RLock
from turnspan._deliver.journal import layout
from turnspan._deliver.journal.folders import Folders, walk
from turnspan._deliver.otlp import batches
from turnspan._deliver.otlp.masking import without_credentials

MOST_BYTES = 256 * 1024 * 1024
_LEAST_FILE_BYTES = 16 * 1024  # what a smaller file counts as, which bounds their number too
_RECOUNT_SECONDS = 5.0
_SPANS, _RECEIPTS = "undelivered", "delivered"
_FILE_NAME = re.compile(r"\d{8}T\d{6}Z-[0-9a-f-]+\.(otlp|otlp\.part|ids)")
# A day's receipts must outlive the last segment that holds that day's spans.
_RECEIPTS_EXTRA_SECONDS = 3 * 86_400


def endpoint_key(endpoint: str) -> str:
    """A name for an endpoint that does not depend on its password, and so cannot give it away."""
    return layout.text_hash(without_credentials(endpoint))


def _stamp(seconds: float) -> str:
    return time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(max(seconds, 0)))


def _files(journals: Folders, folder_name: str) -> list[Path]:
    found = (
        folder / name
        for folder, names in walk(journals, [])
        if folder.name == folder_name
        for name in names
        if _FILE_NAME.fullmatch(name)
    )
    return sorted(found, key=lambda path: path.name)


def files_with_spans(journals: Folders) -> list[Path]:
    """The files of undelivered spans in these folders and below, and their drafts."""
    return _files(journals, _SPANS)


def waiting_files(journals: Folders) -> list[Path]:
    """The files of undelivered spans in these folders and below, oldest first."""
    return [path for path in _files(journals, _SPANS) if path.suffix == ".otlp"]


def has_folder(journals: Folders) -> bool:
    """Whether undelivered spans were ever kept in these folders or below."""
    return any(folder.name == _SPANS for folder, _ in walk(journals, []))


def older_than(journal: Path, before: int) -> list[Path]:
    """The files in this folder and below that a prune drops. `before` is in nanoseconds."""
    limits = {_SPANS: before / 1e9, _RECEIPTS: before / 1e9 - _RECEIPTS_EXTRA_SECONDS}
    return [
        path
        for folder_name, limit in limits.items()
        for path in _files(journal, folder_name)
        if path.name < _stamp(limit + 1)
    ]


def _prepare(folder: Path) -> None:
    """Make the folder and the journal's, for their owner alone, and keep git out of it."""
    for each in (folder.parent, folder):
        each.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not (ignore := folder / ".gitignore").exists():
        _append(ignore, b"*\n")


def _append(path: Path, content: bytes) -> None:
    with open(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(content)


def write_whole(path: Path, content: bytes) -> None:
    """Make or replace a file that only its owner may read. No reader sees a part of it."""
    draft = path.with_name(f"{path.stem}-{os.urandom(4).hex()}{path.suffix}.part")
    try:
        _append(draft, content)
        try:
            draft.replace(path)
        except FileNotFoundError:  # an erasure took the draft for a dead process's
            _append(draft, content)
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


class UndeliveredSpans:
    """Writes one process's undelivered spans. Any thread may use it, and other processes share the folder."""

    def __init__(self, journal: Path) -> None:
        self.folder = journal / _SPANS
        self.kept = 0  # spans, not counting copies
        self.problem: str | None = None  # why some could not be kept
        self._lock = RLock()
        self._copies: dict[Path, set[int]] = {}
        self._used = self._added = 0
        self._counted_at = -_RECOUNT_SECONDS

    @property
    def has_copies(self) -> bool:
        return bool(self._copies)

    def keep(self, spans: Sequence[ReadableSpan]) -> None:
        """Store spans that this process will not send again."""
        with self._lock:
            self.kept += sum(len(ids) for _, ids in self._write(spans))

    def copy(self, waiting: Sequence[ReadableSpan]) -> None:
        """Keep copies of exactly these spans on disk, in case the process dies before sending them."""
        with self._lock:
            ids = set(map(span_id_of, waiting))
            outdated = [path for path, held in self._copies.items() if not held <= ids]
            ids = ids.difference(*(held for held in self._copies.values() if held <= ids))
            self._copies.update(self._write([span for span in waiting if span_id_of(span) in ids]))
            self._remove(outdated)

    def drop_copies(self, waiting: Sequence[ReadableSpan]) -> None:
        """Remove the copies that hold none of these spans."""
        with self._lock:
            ids = set(map(span_id_of, waiting))
            self._remove([path for path, held in self._copies.items() if held.isdisjoint(ids)])

    def keep_copies(self) -> None:
        """Leave the copies on disk for good."""
        with self._lock:
            self.kept += sum(map(len, self._copies.values()))
            self._copies.clear()

    def _remove(self, copies: list[Path]) -> None:
        for path in copies:
            del self._copies[path]
            with contextlib.suppress(OSError):
                path.unlink()

    def _write(self, spans: Sequence[ReadableSpan]) -> Iterator[tuple[Path, set[int]]]:
        try:
            for batch in batches.split(spans):
                _prepare(self.folder)
                content = batches.encode(batch).SerializeToString()
                if not self._take_room(max(len(content), _LEAST_FILE_BYTES)):
                    self.problem = f"it is full, at {MOST_BYTES // 2**20} MiB"
                    return
                path = self.folder / f"{_stamp(time.time())}-{os.urandom(8).hex()}.otlp"
                write_whole(path, content)
                yield path, set(map(span_id_of, batch))
        except OSError as error:
            self.problem = error.strerror or type(error).__name__

    def _take_room(self, size: int) -> bool:
        """Reserve `size` bytes, if they fit. Now and then the folder is measured, since others change it."""
        if self._added > MOST_BYTES // 64 or time.monotonic() - self._counted_at >= _RECOUNT_SECONDS:
            self._used, self._added, self._counted_at = 0, 0, time.monotonic()
            for path in self.folder.glob("*.otlp*"):
                with contextlib.suppress(FileNotFoundError):
                    self._used += max(path.stat().st_size, _LEAST_FILE_BYTES)
        if has_room := self._used + self._added + size <= MOST_BYTES:
            self._added += size
        return has_room


def span_id_of(span: ReadableSpan) -> int:
    return span.context.span_id if span.context else 0


def spans_in(request: Any) -> list[Any]:
    return [span for group in request.resource_spans for scope in group.scope_spans for span in scope.spans]


def span_ids_in(request: Any) -> list[int]:
    return [int.from_bytes(span.span_id) for span in spans_in(request)]


def only_spans(request: Any, span_ids: Collection[int]) -> Any:
    """A copy of the request with just these spans."""
    copy, wanted = type(request)(), set(span_ids)
    copy.CopyFrom(request)
    for scope in (scope for group in copy.resource_spans for scope in group.scope_spans):
        for at in reversed(range(len(scope.spans))):
            if int.from_bytes(scope.spans[at].span_id) not in wanted:
                del scope.spans[at]
    return copy


class Receipts:
    """The ids of the spans that an endpoint has taken, so that they are not sent again from the journal."""

    def __init__(self, journal: Path, endpoint: str) -> None:
        self._folder = journal / _RECEIPTS
        self._key = endpoint_key(endpoint)[:16]
        self._writer = os.urandom(8).hex()

    def add(self, span_ids: Iterable[int]) -> None:
        """Note that these arrived. If the disk refuses, an export sends them again, which loses nothing."""
        day = _stamp(time.time() // 86_400 * 86_400)
        content = b"".join(each.to_bytes(8) for each in span_ids)
        try:
            _prepare(self._folder)
            _append(self._folder / f"{day}-{self._key}-{self._writer}.ids", content)
        except OSError:
            self._writer = os.urandom(8).hex()  # the file may end in half an id

    def read(self, journals: Folders) -> set[int]:
        """Every id that was noted for the endpoint, in these folders and below."""
        span_ids: set[int] = set()
        for path in _files(journals, _RECEIPTS):
            if f"-{self._key}-" in path.name:
                with contextlib.suppress(OSError):
                    content = path.read_bytes()
                    span_ids.update(struct.unpack_from(f">{len(content) // 8}Q", content))
        return span_ids
