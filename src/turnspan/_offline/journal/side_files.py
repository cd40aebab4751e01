"""Clearing the files beside the segments of what an erasure must not leave in them."""

import contextlib
from pathlib import Path

from turnspan._deliver.journal import layout
from turnspan._deliver.journal.folders import Folders, as_list, walk
from turnspan._offline.journal.bookmarks import Bookmarks
from turnspan._offline.journal.index import delete_indexes, folders_over


def _around(folders: Folders) -> list[Path]:
    """These folders, and all those below and above them."""
    return as_list([over for folder, _ in walk(folders, []) for over in folders_over(folder)])


def delete_caches(folders: Folders) -> list[str]:
    """Delete every index that can quote these folders. Returns a sentence for each that stays."""
    return delete_indexes(_around(folders))


def clear_side_files(folders: Folders) -> list[str]:
    """Make these `locked` folders ready for a rewrite of segments. Returns a sentence for each failure."""
    failures = []
    for folder in _around(folders):
        try:
            with contextlib.suppress(*layout.MALFORMED):  # it is another program's, or of no use to `export`
                _count_lines_sent(folder, folders)
            for draft in folder.glob(".*Z-*-*.jsonl.part"):  # a killed import's
                draft.unlink(missing_ok=True)
        except OSError as error:
            failures.append(f"cannot clear {error.filename}, which may name the runs: {error.strerror}")
    return failures


def _count_lines_sent(folder: Path, erased: Folders) -> None:
    bookmarks = Bookmarks(folder)
    if bookmarks.path.is_file() and bookmarks.read(
        {each.name: each for each in layout.list_segments(erased)}
    ):
        bookmarks.save()
