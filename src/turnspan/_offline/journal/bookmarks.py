"""`exported.json`, which says what each endpoint was sent. It names no run.

It counts the lines of each segment, because an erasure changes their lengths but not their number.
"""

import contextlib
import itertools
import json
from collections.abc import Mapping
from pathlib import Path

from turnspan._deliver.journal import layout
from turnspan._deliver.journal.layout import Segment
from turnspan._deliver.otlp.undelivered import write_whole


def line_starts(segment: Segment) -> list[int]:
    """Return the offset of each line of the segment, and of its end."""
    with segment.open() as file:
        return list(itertools.accumulate(map(len, file), initial=0))


class Bookmarks:
    """The file in one folder. Reading it raises `OSError`, or one of `layout.MALFORMED`."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / layout.EXPORT_FILE
        self._all: dict[str, dict[str, int]] = {}

    def read(self, segments: Mapping[str, Segment]) -> bool:
        """Load the file. True if it had offsets or run ids, as those beside a journal of format 1 do."""
        try:
            stored = json.loads(self.path.read_bytes())
        except FileNotFoundError:
            return False
        self._all = {key: {name: int(at) for name, at in sent.items()} for key, sent in stored.items()}
        for key in filter(layout.SHA256.fullmatch, stored):
            for name in self._all[key].keys() & segments.keys():
                with contextlib.suppress(ValueError):  # no line starts there, so all of it is sent again
                    self.lines(key)[name] = line_starts(segments[name]).index(self._all[key].pop(name))
            self._all[f"{key} ahead"] = {call.split()[-1]: end for call, end in self.ahead(key).items()}
        return bool(self._all != stored)

    def lines(self, endpoint_key: str) -> dict[str, int]:
        """How many lines of each segment the endpoint was sent."""
        return self._all.setdefault(f"{endpoint_key} lines", {})

    def ahead(self, endpoint_key: str) -> dict[str, int]:
        """The end of each tool call that was sent before its turn ended, by its span's id."""
        return self._all.setdefault(f"{endpoint_key} ahead", {})

    def save(self) -> None:
        write_whole(self.path, json.dumps(self._all).encode())
