"""A limit on the work of redacting one text or structure, so that none can hold the agent for long.

Work is counted and not timed, so the same text always gives the same result. A step takes 0.1 to 0.2 µs.
benchmarks/redaction.py shows whether the counts still fit the code.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

REST_WITHHELD = "[the rest is withheld: too costly to redact]"

_STEPS_A_CHARACTER = 2
_SMALLEST_SIZE = 100_000  # a short text may be nothing but secrets


class OverLimitError(Exception):
    """The steps ran out before the text was read to its end."""


class Meter:
    """The steps that are left. A few are held back, to redact the start of a text that was too costly."""

    __slots__ = ("clean", "left", "mark", "offset", "overruns", "reached", "reserve")

    def __init__(self, size: int) -> None:
        self.left = _STEPS_A_CHARACTER * max(size, _SMALLEST_SIZE)
        self.reserve = self.left / 5
        self.overruns = 0
        self.clean: dict[str, str] = {}  # what has been read, and its masked form
        self.start_text()

    def start_text(self) -> None:
        """Begin to note how far into a text the reserve would safely reach."""
        self.mark = self.left - self.reserve * 0.7
        self.offset = self.reached = 0

    def use_reserve(self) -> None:
        """Go on after the steps ran out. Each reserve is half the last, so their sum is bounded."""
        self.left, self.reserve, self.overruns = self.reserve, self.reserve / 2, self.overruns + 1


current: ContextVar[Meter] = ContextVar("turnspan_redaction_meter")


@contextmanager
def shared_limit(size: int) -> Iterator[None]:
    """Give all that is redacted inside the block the steps of one text of this size."""
    token = current.set(current.get(None) or Meter(size))
    try:
        yield
    finally:
        current.reset(token)


def overruns() -> int:
    """How often the steps of the shared limit have run out."""
    meter = current.get(None)
    return meter.overruns if meter else 0


def spend(steps: float, position: int = 0) -> None:
    """Count work that is about to be done, at a position in the text if it has one."""
    meter = current.get()
    meter.left -= steps
    if position and meter.left > meter.mark:
        meter.reached = meter.offset + position
    if meter.left < 0:
        raise OverLimitError
