"""Telling a living writer from a dead one, by the lock that it holds on its open segment."""

import time

from turnspan._base.file_locks import try_lock
from turnspan._deliver.journal import layout
from turnspan._deliver.journal.layout import Segment

# A living writer seals within the hour, so one that has not touched its file for a day is dead.
ABANDONED_NANOSECONDS = 24 * 3600 * 10**9


def is_being_written(segment: Segment) -> bool:
    """True if a writer may hold this very file, or has sealed it since it was listed. A copy has no lock."""
    if segment.closed:
        return False
    try:
        with segment.path.open("rb") as file:
            # A writer locks before its first line, so an empty file is left for it to lock.
            header = layout.parse(file.readline()) or {}
            is_free = header.get("format", 1) != 1 and try_lock(file.fileno(), shared=True)
            changed = segment.path.stat().st_mtime_ns
    except (BlockingIOError, FileNotFoundError):
        return True
    if is_free and not (segment.directory / (segment.name + layout.UNLOCKED_SUFFIX)).exists():
        return False
    return time.time_ns() - changed < ABANDONED_NANOSECONDS


def may_write_again(last: Segment) -> bool:
    """True if the writer whose latest segment this is may be alive. Between segments it holds no lock."""
    sealed_at = (last.seal() or {}).get("time")
    if isinstance(sealed_at, int):
        return time.time_ns() - sealed_at < ABANDONED_NANOSECONDS
    return is_being_written(last)
