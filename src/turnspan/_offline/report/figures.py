"""The geometry of the waterfall and of the plots by turn. Positions are percentages."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from turnspan._model import names
from turnspan._model.entries import SpanData
from turnspan._text.terminal import duration

_TICKS = 6
_WIDEST_COLUMN = 7.0


def is_untimed(span: SpanData) -> bool:
    """Whether this is a tool that nothing watched, so that its span only bounds its time."""
    return span.role == "tool" and bool(span.attributes.get(names.INFERRED))


def time_taken(span: SpanData) -> str:
    """Say how long a span took, or why that is unknown."""
    if is_untimed(span):
        return "not timed"
    return duration(max(span.end - span.start, 0) / 1e9) if span.end else "no end"


def _round_step(least: float) -> float:
    """Return the first of 1, 2, 5, 10, 20… times a power of ten that reaches `least`."""
    power = 10.0 ** math.floor(math.log10(least))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least * (1 - 1e-9))


class Tick(NamedTuple):
    """A labelled mark on an axis."""

    at: float
    label: str


class Bar(NamedTuple):
    """One span's bar in the waterfall."""

    at: float
    length: float
    kind: str
    title: str


class Timeline:
    """A scale that just fits `spans`. Its labels count from `origin`."""

    def __init__(self, spans: Sequence[SpanData], origin: int) -> None:
        self._origin = origin
        self._start = min(span.start for span in spans)
        self._length = max(max(max(span.end, span.start) for span in spans) - self._start, 1)

    def bar(self, span: SpanData) -> Bar:
        took = max(span.end - span.start, 0)
        at, length = (100 * part / self._length for part in (span.start - self._start, took))
        length = max(length, 0.3)  # or an instant call could not be seen
        kind, title = str(span.role), f"{span.name}: {time_taken(span)}"
        if is_untimed(span):
            kind, title = "untimed", f"{title}, at most {duration(took / 1e9)}"
        elif span.error is not None and span.role != "turn":
            kind = "failed"
        return Bar(round(min(at, 100 - length), 3), round(length, 3), kind, title)

    def failures(self, spans: Iterable[SpanData]) -> list[Bar]:
        """Return the bars of the calls and runs that failed or were refused."""
        return [self.bar(span) for span in spans if span.error is not None and span.role != "turn"]

    def ticks(self) -> list[Tick]:
        units = ((1e9 * 3600, "h"), (1e9 * 60, "min"), (1e9, "s"), (1e6, "ms"))
        size, unit = next((pair for pair in units if self._length >= 2 * pair[0]), units[-1])
        offset, total = (self._start - self._origin) / size, self._length / size
        step = _round_step(total / _TICKS)
        marks = (step * (math.ceil(offset / step) + count) for count in range(_TICKS + 1))
        ticks = (Tick(round(100 * (mark - offset) / total, 3), f"{mark:,.12g} {unit}") for mark in marks)
        return [tick for tick in ticks if tick.at < 95]  # a later label would run off the edge


class Column(NamedTuple):
    """One turn's column in a plot."""

    turn: int
    at: float
    height: float
    flagged: bool
    title: str


class Point(NamedTuple):
    """One turn's figure to plot, which is None if it is unknown."""

    turn: int
    value: float | None
    flagged: bool


@dataclass(slots=True)
class Plot:
    """A column chart by turn, ready to draw."""

    title: str
    columns: list[Column]
    width: float
    levels: list[str]  # the labels of the scale, from the top
    ticks: list[Tick]
    caption: str


def plot(
    title: str, points: Sequence[Point], exact: Callable[[float], str], level: Callable[[float], str]
) -> Plot:
    """Lay out a column for each point. A turn whose figure is unknown has none, and the caption counts it."""
    known = [
        (position, point, point.value) for position, point in enumerate(points) if point.value is not None
    ]
    if not known:
        return Plot(title, [], 0, [], [], "Unknown for every turn.")
    _, highest, most = max(known, key=lambda item: item[2])
    top, slot = 2 * _round_step(most / 2 if most > 0 else 1), 100 / len(points)
    width = min(slot * (0.72 if len(points) <= 100 else 1), _WIDEST_COLUMN)
    columns = [
        Column(
            point.turn,
            round((position + 0.5) * slot - width / 2, 3),
            round(100 * max(value, 0) / top, 2),
            point.flagged,
            f"Turn {point.turn}: {exact(value)}",
        )
        for position, point, value in known
    ]
    caption = f"Highest at turn {highest.turn:,}: {exact(most)}."
    if unknown := len(points) - len(known):
        caption += f" Unknown for {unknown:,} of {len(points):,} turns."
    levels = [level(top), level(top / 2), "0"]
    return Plot(title, columns, round(width, 4), levels, list(_turn_ticks(points, slot)), caption)


def _turn_ticks(points: Sequence[Point], slot: float) -> Iterable[Tick]:
    every = 1 if len(points) <= 12 else round(_round_step(len(points) / 7))
    for position, point in enumerate(points):
        if position == 0 or point.turn % every == 0:
            yield Tick(round((position + 0.5) * slot, 3), f"{point.turn:,}")
