"""The time in which at least one of several calls was under way."""

from bisect import bisect_left
from collections.abc import Iterable
from operator import itemgetter

_MOST_STRETCHES = 64


class BusyTime:
    """The length of a union of intervals, in constant memory. Times are in nanoseconds.

    The oldest stretches are joined into one that remembers only how busy it was. So the sum is exact, unless
    an interval begins within that one: its busy time is then taken to be evenly spread.
    """

    __slots__ = ("_stretches",)

    def __init__(self) -> None:
        self._stretches: list[tuple[int, int, int]] = []  # start, end and busy time, in order and apart

    def add(self, start: int, end: int) -> None:
        """Take one more interval, in any order."""
        if end <= start:
            return
        stretches, low, high, busy = self._stretches, start, end, end - start
        first = last = bisect_left(stretches, start, key=itemgetter(1))
        for since, until, its_busy in stretches[first:]:
            if since > end:
                break
            busy += its_busy - its_busy * (min(until, end) - max(since, start)) // (until - since)
            low, high, last = min(low, since), max(high, until), last + 1
        stretches[first:last] = [(low, high, busy)]
        if len(stretches) > _MOST_STRETCHES:
            oldest, following = stretches[:2]
            stretches[:2] = [(oldest[0], following[1], oldest[2] + following[2])]

    @property
    def seconds(self) -> float:
        """The time that the intervals cover."""
        return sum(busy for _, _, busy in self._stretches) / 1e9


def busy_seconds(intervals: Iterable[tuple[int, int]]) -> float:
    """Exactly the time that these intervals cover."""
    busy = BusyTime()
    for start, end in sorted(intervals):
        busy.add(start, end)
    return busy.seconds
