"""Copying some runs into a small journal of their own."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from turnspan._base.errors import UsageError
from turnspan._deliver.journal import layout
from turnspan._deliver.journal.appender import Appender
from turnspan._deliver.journal.layout import Record
from turnspan._deliver.journal.texts import REFERENCE
from turnspan._offline.journal.reader import Journal
from turnspan._text.fit import to_json

# The copy is made to be committed: git must take its segments, and leave their line ends alone.
_GIT_FILES = {
    ".gitignore": f"/{layout.INDEX_FILE}*\n/{layout.EXPORT_FILE}*\n",
    ".gitattributes": "*Z-*-*.jsonl -text\n",
}

Place = tuple[str, int]  # a segment and an offset


def extract(journal: Journal, run_ids: list[str], target: Path) -> list[str]:
    """Copy the runs' records and texts under new chains, and return the ids that `target` lacked.

    Raises `UsageError`, before anything is written, if a run is damaged: a new chain would hide that.
    """
    require_whole(journal, run_ids)
    due = _lacking(journal, run_ids, target)
    by_writer: dict[str, list[Place]] = {}
    for place in sorted((name, at) for run_id in due for name, at in journal.places(run_id)):
        by_writer.setdefault(journal.index.segments[place[0]].writer, []).append(place)
    copies = [
        (_process(journal, places[0][0]), list(_records(journal, places))) for places in by_writer.values()
    ]
    try:
        target.mkdir(mode=0o700, parents=True, exist_ok=True)
        for name, text in _GIT_FILES.items():
            with contextlib.suppress(FileExistsError), open(target / name, "x", encoding="ascii") as file:
                file.write(text)
        # A segment for each writer, since replay reads a run's process and its neighbours from its segment.
        for process, records in copies:
            appender = Appender(target, process, None)
            for kind, fields in records:
                appender.add(kind, fields)
            appender.seal()
    except FileExistsError:
        raise UsageError(f"{target} is a file; --to takes a folder") from None
    except OSError as error:
        raise UsageError(f"cannot write to {target}: {error.strerror}") from None
    return due


def require_whole(journal: Journal, run_ids: list[str]) -> None:
    for run in map(journal.run, run_ids):
        if not run.whole and run.imported_from is None:
            raise UsageError(f"part of run {run.id} was lost, pruned or damaged; see `turnspan verify`")


def _lacking(journal: Journal, run_ids: list[str], target: Path) -> list[str]:
    if not layout.has_segments(target):
        return run_ids
    with Journal(target) as earlier:
        return [
            run_id for run_id in run_ids if not journal.record_keys(run_id) <= earlier.record_keys(run_id)
        ]


def _damaged(segment: str) -> UsageError:
    return UsageError(f"the segment {segment} is damaged; `turnspan verify` says how")


def _process(journal: Journal, segment: str) -> Record:
    process = (journal.record_at(segment, 0) or {}).get("process")
    if not isinstance(process, dict):
        raise _damaged(segment)
    return process


def _records(journal: Journal, places: list[Place]) -> Iterator[tuple[str, Record]]:
    """Yield the type and members of each record, after those of the texts that it is the first to need."""
    stored: set[str] = set()
    for segment, offset in places:
        if (record := journal.record_at(segment, offset)) is None:
            raise _damaged(segment)
        for digest in map(bytes.decode, REFERENCE.findall(to_json(record).encode(errors="replace"))):
            if digest not in stored:
                if (text := journal.text(digest, segment)) is None:
                    raise _damaged(segment)
                stored.add(digest)
                yield "text", {"sha256": digest, "text": text}
        yield record.pop("type"), {name: record[name] for name in record if name not in layout.CHAIN_MEMBERS}
