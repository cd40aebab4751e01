"""A line on stderr that shows how far long work has come."""

import sys
import time
from types import TracebackType

_QUIET_SECONDS = 1.0
_TERMINAL_SECONDS = 0.2
_LOG_SECONDS = 10.0


class Progress:
    """Silent for short work. It redraws one line on a terminal, and adds one now and then to a log."""

    def __init__(self, doing: str, total: int) -> None:
        self._doing = doing
        self._total = max(total, 1)
        self._done = 0
        self._due = time.monotonic() + _QUIET_SECONDS
        self._drawn = False

    def advance(self, amount: int = 1) -> None:
        self._done += amount
        if time.monotonic() < self._due:
            return
        line = f"{self._doing}: {min(self._done * 100 // self._total, 100)}%"
        self._drawn = sys.stderr.isatty()
        print(f"\r{line}" if self._drawn else f"{line}\n", end="", file=sys.stderr, flush=True)
        self._due = time.monotonic() + (_TERMINAL_SECONDS if self._drawn else _LOG_SECONDS)

    def __enter__(self) -> "Progress":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if self._drawn:
            print("\r" + " " * (len(self._doing) + 6) + "\r", end="", file=sys.stderr, flush=True)
