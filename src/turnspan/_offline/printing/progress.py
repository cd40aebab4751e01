"""A line on stderr that shows how far long work has come."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from turnspan._offline.journal.progress import Advance

_QUIET_SECONDS = 1.0
_TERMINAL_SECONDS = 0.2
_LOG_SECONDS = 10.0


@contextmanager
def show_progress(doing: str, total: int) -> Iterator[Advance]:
    """Show the share of `total` that is done, as the function that this yields is told of it.

    Short work shows nothing. A terminal gets one line, redrawn, and a log gets a line now and then.
    """
    done, due, is_drawn = 0, time.monotonic() + _QUIET_SECONDS, False

    def advance(amount: int) -> None:
        nonlocal done, due, is_drawn
        done += amount
        if time.monotonic() < due:
            return
        line = f"{doing}: {min(done * 100 // max(total, 1), 100)}%"
        is_drawn = sys.stderr.isatty()
        print(f"\r{line}" if is_drawn else f"{line}\n", end="", file=sys.stderr, flush=True)
        due = time.monotonic() + (_TERMINAL_SECONDS if is_drawn else _LOG_SECONDS)

    try:
        yield advance
    finally:
        if is_drawn:
            print("\r" + " " * (len(doing) + 6) + "\r", end="", file=sys.stderr, flush=True)
