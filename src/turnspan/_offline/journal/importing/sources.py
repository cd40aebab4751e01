"""Where traces are read from: a file, or the address of a Tempo or Jaeger."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import SplitResult, urlsplit

from turnspan._base.errors import UsageError
from turnspan._deliver.journal import layout
from turnspan._offline.journal.importing import documents
from turnspan._offline.journal.importing.forms import SavedSpan, spans_in

_ADDRESS = re.compile(r"https?://", re.IGNORECASE)
_HEADER = re.compile(r"\s*([\w!#$%&'*+.^`|~-]+)\s*[:=]\s*([!-~][ -~]*?)\s*", re.ASCII)
_TRACE_ID = re.compile(r"(?:0x)?[0-9a-f]{1,32}", re.IGNORECASE)
# The end of a trace's own address, in an API or on Jaeger's page.
_TRACE_IN_PATH = re.compile(r"(?:/api(?:/v[23])?/traces|/trace)/([0-9a-f]{1,32})$", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class TraceFile:
    """A saved file. With `trace_ids`, only those traces are read from it."""

    path: Path
    trace_ids: Sequence[int] = ()

    @property
    def name(self) -> str:
        return self.path.name

    def __str__(self) -> str:
        return str(self.path)

    def spans(self, headers: Mapping[str, str]) -> list[SavedSpan]:
        try:
            with self.path.open("rb") as file:
                documents.refuse_if_too_large(os.fstat(file.fileno()).st_size, str(self))
                data = file.read(documents.MOST_BYTES + 1)
        except OSError as error:
            raise UsageError(f"cannot read the trace {self}: {error.strerror}") from None
        documents.refuse_if_too_large(len(data), str(self))
        return _read(data, str(self), self.trace_ids)


@dataclass(frozen=True, slots=True)
class Backend:
    """A Tempo or a Jaeger, and the traces to ask it for."""

    base: SplitResult = field(repr=False)
    trace_ids: Sequence[int]

    @property
    def name(self) -> str:
        """The address without its login and query, which may be secret."""
        return f"{self.base.scheme}://{self.base.netloc.rpartition('@')[2]}{self.base.path}"

    def __str__(self) -> str:
        return self.name

    def spans(self, headers: Mapping[str, str]) -> list[SavedSpan]:
        from turnspan._offline.journal.importing.fetching import fetch_trace  # `requests` is slow to import

        spans = []
        for trace_id in self.trace_ids:
            spans += _read(fetch_trace(self.base, self.name, trace_id, headers), self.name, [trace_id])
        return spans


TraceSource = TraceFile | Backend


def source_of(word: str, trace_ids: Sequence[str] = ()) -> TraceSource:
    """Return the source that a path or an address names."""
    for position, written in enumerate(trace_ids, 1):
        if not _TRACE_ID.fullmatch(written.strip()):
            # Not quoted: it may be the rest of a header whose quotes were forgotten.
            raise UsageError(f"trace id number {position} is not up to 32 hex digits; name one source only")
    ids = [int(written, 16) for written in trace_ids]
    if not _ADDRESS.match(word):
        return TraceFile(Path(os.path.expanduser(word)), ids)
    try:
        url = urlsplit(word.strip())
        is_valid = bool(url.hostname) and url.port != 0 and "@" not in url.path + url.query + url.fragment
    except ValueError:
        is_valid = False
    if not is_valid:
        raise UsageError("the backend's address is not valid; give any login with --header")
    path = url.path.rstrip("/")
    if found := _TRACE_IN_PATH.search(path):
        path, ids = path[: found.start()], [int(found[1], 16), *ids]
    backend = Backend(url._replace(path=path, fragment=""), list(dict.fromkeys(ids)))
    if not ids:
        raise UsageError(f"name a trace to fetch from {backend}, as in {backend}/api/traces/TRACE_ID")
    return backend


def parse_headers(lines: Iterable[str]) -> dict[str, str]:
    """Read headers that are written as `Name: value`."""
    headers = {}
    for line in lines:
        found = _HEADER.fullmatch(line)
        if found is None:
            raise UsageError("write each --header in quotes, as 'Name: value', in one line of ASCII")
        headers[found[1]] = found[2]
    return headers


def _read(data: bytes, name: str, trace_ids: Sequence[int]) -> list[SavedSpan]:
    wanted = set(trace_ids)
    spans: list[SavedSpan] = []
    for document in documents.documents_in(data, name):
        try:
            spans += (span for span in spans_in(document) if not wanted or span.trace_id in wanted)
        except layout.MALFORMED:
            raise UsageError(
                f"{name} is not a trace, or a span in it has a bad id, time or attribute; {documents.FORMS}"
            ) from None
    if absent := wanted - {span.trace_id for span in spans}:
        raise UsageError(f"{name} has no trace {min(absent):032x}")
    return spans
