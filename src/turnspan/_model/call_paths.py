"""Which running calls of the program's functions a request was made from."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

# Returns an object while one call of a function is running, and None once that call has ended.
LiveCall = Callable[[], object]


class CallPath(NamedTuple):
    """The calls that led to a request, innermost first. It is empty where they cannot be seen."""

    calls: tuple[LiveCall, ...] = ()
    places: tuple[Hashable, ...] = ()  # the line that each of them had reached

    def within(self, other: "CallPath") -> "CallPath":
        """The outer calls that this path shares with `other`."""
        for depth, call in enumerate(self.calls):
            if call in other.calls:
                return CallPath(self.calls[depth:], self.places[depth:]) if depth else self
        return CallPath()

    def has_site_of(self, other: "CallPath") -> bool:
        """Whether both requests came from one running call, by the same lines of code from there on."""
        shared = len(self.within(other).calls)
        depth = len(self.calls) - shared + 1
        return shared > 0 and self.places[:depth] == other.places[:depth]
