"""The lock that lets one command at a time change a tree of journal folders."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from turnspan._deliver.journal.folders import Folders, walk


@contextmanager
def locked(folders: Folders) -> Iterator[None]:
    """Wait until nobody else holds these folders, or one above or below them, and hold them.

    It is not re-entrant. On Windows, and on a file system without locks, it does nothing.
    """
    with ExitStack() as held:
        if sys.platform != "win32":
            import fcntl

            places = {folder.resolve() for folder, _ in walk(folders, [])}
            tops = {place for place in places if places.isdisjoint(place.parents)}
            # Everybody locks in the same order, so that no two wait for each other.
            for place in sorted(tops.union(*(top.parents for top in tops))):
                with suppress(OSError):
                    descriptor = os.open(place, os.O_RDONLY)
                    held.callback(os.close, descriptor)
                    fcntl.flock(descriptor, fcntl.LOCK_EX if place in tops else fcntl.LOCK_SH)
        yield
