"""Time in the model, in tools and elsewhere, with each moment of a run counted once."""

import math
from dataclasses import dataclass, field

from turnspan._model import names
from turnspan._model.recorded import RecordedRun
from turnspan._profile.busy_time import busy_seconds

_Stretch = tuple[int, int, str]  # a span's start, end and role


@dataclass(slots=True)
class _Family:
    """A run and those nested in it, whose times overlap."""

    run_ids: set[str] = field(default_factory=set)
    stretches: list[_Stretch] = field(default_factory=list)
    end: int = 0


class Timing:
    """Sums the time of runs, which must come in order of their start. It keeps only those under way."""

    def __init__(self) -> None:
        self._seconds = {"model": 0.0, "tools": 0.0, "other": 0.0}
        self._open: list[_Family] = []

    def add(self, run: RecordedRun) -> None:
        self._close_until(run.span.start)
        parent = run.span.attributes.get(names.RUN_PARENT_ID)
        own = next((family for family in self._open if parent in family.run_ids), None)
        if own is None:
            self._open.append(own := _Family())
        end = max(run.span.start, *(span.end for span in run.spans()))  # an unfinished run has none
        own.run_ids.add(run.id)
        own.stretches += [(run.span.start, end, "run"), *((s.start, s.end, s.role) for s in run.spans())]
        own.end = max(own.end, end)

    def seconds(self) -> dict[str, float]:
        """Return the three parts. A model call that a tool makes is the model's time."""
        self._close_until(math.inf)
        return self._seconds

    def _close_until(self, time: float) -> None:
        for family in self._open:
            if family.end <= time:
                self._seconds = {part: self._seconds[part] + more for part, more in _split(family).items()}
        self._open = [family for family in self._open if family.end > time]


def _split(family: _Family) -> dict[str, float]:
    model, calls, whole = (
        busy_seconds((start, end) for start, end, role in family.stretches if role in roles)
        for roles in (["chat"], ["chat", "tool"], ["chat", "tool", "run"])
    )
    return {"model": model, "tools": calls - model, "other": whole - calls}
