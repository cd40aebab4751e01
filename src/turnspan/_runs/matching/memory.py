"""Keeping the text that open inferred runs hold within a number of bytes.

A wrapped run lives only as long as its call, and shares its text with the program. An inferred run may have
been abandoned, and is then all that keeps its history alive.
"""

from turnspan._base.locks import Lock
from turnspan._runs.matching.inferred_runs import InferredRunIndex
from turnspan._runs.run import Run

WHOLE_BYTES = 8 * 2**20  # past this, the runs that have been idle longest keep hashes in place of their text
SHRUNK_BYTES = 40 * 2**20  # for what cannot be hashed; past this, those that have been idle longest are ended


class _Weights:
    """Runs and their sizes in bytes, the least lately used first."""

    def __init__(self) -> None:
        self._sizes: dict[Run, int] = {}
        self._total = 0

    def put(self, run: Run, size: int) -> None:
        """Add a run that is not listed."""
        self._sizes[run] = size
        self._total += size

    def discard(self, run: Run) -> None:
        self._total -= self._sizes.pop(run, 0)

    def take_excess(self, limit: int) -> list[Run]:
        """Remove the oldest runs until the rest fit. The newest always stays."""
        taken = []
        while self._total > limit and len(self._sizes) > 1:
            taken.append(run := next(iter(self._sizes)))
            self.discard(run)
        return taken


class MemoryLimit:
    """Shrinks, and at last ends, the inferred runs that have been idle longest."""

    def __init__(self, index: InferredRunIndex) -> None:
        self._index = index
        self._lock = Lock()
        self._whole, self._shrunk = _Weights(), _Weights()

    def weigh(self, run: Run) -> None:
        """Count a run that has just had a reply, and make room for it."""
        for idle in self._put(run, self._whole, WHOLE_BYTES):
            if not idle.shrink(is_growing=self._index.is_growing(idle)):
                continue  # it is at work, and will be weighed again
            for oldest in self._put(idle, self._shrunk, SHRUNK_BYTES):
                if not oldest.state.work_under_way:
                    oldest.end("evicted")

    def forget(self, run: Run) -> None:
        """Stop counting a run that has ended."""
        with self._lock:
            self._whole.discard(run)
            self._shrunk.discard(run)

    def _put(self, run: Run, weights: _Weights, limit: int) -> list[Run]:
        size = run.held_bytes(is_shrunk=weights is self._shrunk) + self._index.held_bytes(run)
        with self._lock:
            self._whole.discard(run)
            self._shrunk.discard(run)
            if not run.ended:
                weights.put(run, size)
            return weights.take_excess(limit)
