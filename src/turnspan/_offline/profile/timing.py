"""Time in the model, in tools and elsewhere, with each moment of a run counted once."""

from collections import Counter
from dataclasses import dataclass, field

from turnspan._model import names
from turnspan._model.recorded import RecordedRun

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
        self._nanoseconds: Counter[str] = Counter()
        self._open: list[_Family] = []

    def add(self, run: RecordedRun) -> None:
        for family in self._open:
            if family.end <= run.span.start:
                self._nanoseconds.update(_split(family))
        self._open = [family for family in self._open if family.end > run.span.start]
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
        total = sum(map(_split, self._open), self._nanoseconds)
        return {part: total[part] / 1e9 for part in ("model", "tools", "other")}


def _split(family: _Family) -> Counter[str]:
    model = _covered(family, "chat")
    calls = _covered(family, "chat", "tool")
    return Counter(model=model, tools=calls - model, other=_covered(family, "chat", "tool", "run") - calls)


def _covered(family: _Family, *roles: str) -> int:
    """Return the time in which any span with one of these roles was under way."""
    total = reached = 0
    for start, end, role in sorted(family.stretches):
        if role in roles and end > max(start, reached):
            total += end - max(start, reached)
            reached = end
    return total
