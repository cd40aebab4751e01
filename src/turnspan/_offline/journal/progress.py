"""The callbacks through which slow work on a journal reports its progress."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

# Takes the amount of work done since it was last called.
Advance = Callable[[int], None]
# Takes the name of the work and its total amount. The work is done inside the context that it returns.
TrackProgress = Callable[[str, int], AbstractContextManager[Advance]]


def no_progress(doing: str, total: int) -> AbstractContextManager[Advance]:
    """Track nothing."""
    return nullcontext(lambda amount: None)
