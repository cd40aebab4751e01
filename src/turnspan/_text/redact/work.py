"""A limit on the work of redacting one text or structure, so that none can hold the agent for long.

Work is counted and not timed, so the same text always gives the same result. A step takes 0.1 to 0.2 µs.
benchmarks/redaction.py shows whether the counts still fit the code.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from turnspan._model.values import CUT_MARK

REST_WITHHELD = f"{CUT_MARK} [the rest is withheld: too costly to redact]"

_Item = TypeVar("_Item")
_STEPS_A_CHARACTER = 2
_BULK = 1000
_SMALLEST_SIZE = 100_000  # a short text may be nothing but secrets


class OverLimitError(Exception):
    """The steps ran out before the text was read to its end."""


class Meter:
    """The steps that are left. A few are held back, to redact the start of a text that was too costly."""

    __slots__ = ("clean", "left", "mark", "offset", "overruns", "reached", "reserve")

    def __init__(self, size: int) -> None:
        self.left: float = _STEPS_A_CHARACTER * max(size, _SMALLEST_SIZE)
        self.reserve = self.left / 6
        self.overruns = 0
        self.clean: dict[str, str] = {}  # what has been read, and its masked form
        self.start_text()

    def start_text(self) -> None:
        """Start a new text. `reached` tracks how much of it could be redacted again with the reserve."""
        self.mark: float = self.left - self.reserve * 0.4
        self.offset = self.reached = 0

    def use_reserve(self) -> None:
        """Go on after the steps ran out. Each reserve is half the last, so their sum is bounded."""
        self.left, self.reserve, self.overruns = self.reserve, self.reserve / 2, self.overruns + 1


current: ContextVar[Meter] = ContextVar("turnspan_redaction_meter")


@contextmanager
def shared_limit(size: int) -> Iterator[None]:
    """Make everything redacted inside the block share the limit of one text of this size."""
    token = current.set(Meter(size))
    try:
        yield
    finally:
        current.reset(token)


def is_shared() -> bool:
    """Whether this is inside a `shared_limit`."""
    return current.get(None) is not None


def until_overrun(items: Iterable[_Item], notice: _Item) -> Iterable[_Item]:
    """Yield the items until one exceeds the shared limit, then `notice` in place of the rest."""

    def limited(meter: Meter) -> Iterator[_Item]:
        overruns = meter.overruns
        for item in items:
            if meter.overruns > overruns:
                yield notice
                return
            yield item

    meter = current.get(None)
    return limited(meter) if meter else items


def spend(steps: float, position: int = 0) -> None:
    """Count work that is about to be done, at a position in the text if it has one."""
    meter = current.get()
    meter.left -= steps
    if steps > _BULK:  # a pass over the whole text, which would cost less on a shortened one
        meter.mark -= steps
    elif position and meter.left > meter.mark:
        meter.reached = meter.offset + position
    if meter.left < 0:
        raise OverLimitError
