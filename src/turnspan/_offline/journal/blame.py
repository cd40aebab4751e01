"""Which run and turn an edited or removed line belonged to, told from what the intact records lack."""

import itertools
import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from turnspan._deliver.journal import layout
from turnspan._deliver.journal.layout import Record, Segment
from turnspan._model import names
from turnspan._offline.journal.diagnosis import removal, subject
from turnspan._offline.journal.findings import JournalFinding

_LONGEST_GAP = 1000  # turns
_TEXT_PROBLEMS = ("content_changed", "content_missing")
_Line = tuple[str | None, int | None]  # a file, and a line's number in it


class _Gap(NamedTuple):
    """A record that a run lacks, and the places that it stood between."""

    run_id: str | None
    turn: int | None
    what: str
    after: float = -math.inf
    before: float = math.inf
    doubt: int = 0  # 1 if the writer may have skipped it, 2 if a prune or a crash may explain it


class _Outline:
    """The intact records of one writer. A place is a line's position, counted across its segments."""

    def __init__(self, segments: Sequence[Segment], edited: set[_Line]) -> None:
        self.places: dict[_Line, int] = {}
        self.types: list[object] = []
        self.subjects: list[tuple[str | None, int | None]] = []  # the run and turn that each line claims
        self.removed: dict[_Line, range] = {}  # the numbers of the records gone before a line
        # Each step's place. A run's start is step 0, a turn is its number, and the end follows the last.
        self.steps: dict[str, dict[int, int]] = defaultdict(dict)
        self._ended: set[str] = set()
        self._times: list[tuple[int, int]] = [(0, -1)]  # when each entry was made, and its place
        # Each start or end of a call with no record of its own: how long before its turn's, when, and whose.
        self._calls: list[tuple[int, int, int]] = []
        self._actions: set[tuple[str, int]] = set()
        self._is_pruned, self._is_open = segments[0].number > 0, not segments[-1].closed
        for segment in segments:
            with suppress(OSError), segment.open() as lines:
                self._read(segment.path.name, lines, edited)

    def _read(self, file: str, lines: Iterable[bytes], edited: set[_Line]) -> None:
        numbers: dict[int, int] = {}  # each intact line's own `seq`
        for number, line in enumerate(lines, 1):
            record = layout.parse(line) or {}
            self.places[file, number] = place = len(self.types)
            self.types.append(record.get("type"))
            self.subjects.append(subject(record))
            if layout.is_intact(line) and (file, number) not in edited:
                with suppress(*layout.MALFORMED):
                    numbers[number] = int(record["seq"])
                    self._add(record, place)
        present = set(numbers.values())
        for number, seq in numbers.items():
            gone = range(numbers.get(number - 1, seq) + 1, seq)
            if gone and not present & {gone[0], gone[-1]}:
                self.removed[file, number] = gone

    def _add(self, record: Record, place: int) -> None:
        run_id, (span, *children) = record["run"], record["spans"]
        made = int(span["end"] or span["start"])
        if record["type"] != "start":  # which may be written long after
            self._times.append((max(made, self._times[-1][0]), place))
        if record["type"] == "action":
            self._actions.add((span["span_id"], made))
        elif record["type"] == "end":
            self._ended.add(run_id)
            self.steps[run_id][int(span["attributes"].get(names.RUN_TURNS, 0)) + 1] = place
        else:
            self.steps[run_id][self.subjects[place][1] or 0] = place
        for call in children:
            if call["role"] == "tool" and not call["attributes"].get(names.INFERRED):
                times = (
                    time
                    for time in (call["start"], call["end"])
                    if (call["span_id"], time) not in self._actions
                )
                self._calls += [(made - time, time, place) for time in times]

    def gaps(self) -> Iterator[_Gap]:
        # The writer skips a call's record if its turn's comes soon after, so the longest wait goes first.
        for _, time, place in sorted(self._calls, reverse=True):
            at = bisect_left(self._times, (time,), 1, len(self._times) - 1)
            yield _Gap(
                *self.subjects[place], "a tool call", self._times[at - 1][1], self._times[at][1], doubt=1
            )
        for run_id, steps in self.steps.items():
            for (low, after), (high, before) in itertools.pairwise([(-1, -math.inf), *sorted(steps.items())]):
                doubt = 2 if low < 0 and self._is_pruned else 0
                for step in range(high - 1, low, -1)[:_LONGEST_GAP]:
                    yield _Gap(
                        run_id, step or None, "a turn" if step else "a run's start", after, before, doubt
                    )
            if run_id not in self._ended:
                yield _Gap(run_id, None, "a run's end", max(steps.values()), doubt=2 if self._is_open else 0)


def with_subjects(problems: list[JournalFinding], segments: Sequence[Segment]) -> list[JournalFinding]:
    """Return the problems of one writer's segments, each with its run and turn where those can be told."""
    if not problems:
        return []
    outline = _Outline(segments, {(each.file, each.line) for each in problems if each.kind == "edited"})
    # A scan explains only a segment's first break.
    told = {(each.file, each.line) for each in problems if each.kind == "removed"}
    problems = problems + [
        JournalFinding("removed", removal(gone), *place)
        for place, gone in outline.removed.items()
        if place not in told
    ]
    gaps, named = list(outline.gaps()), []
    turns_gone: dict[str | None, int | None] = {}  # by run, a turn that was removed with other lines
    for problem in problems:
        if problem.kind == "content_missing" and problem.run_id in turns_gone:
            # The text went with its turn, and this record only quotes it.
            named.append(replace(problem, turn=turns_gone[problem.run_id]))
            continue
        found = _causes(problem, problems, outline, gaps)
        gaps = [gap for gap in gaps if gap not in found]
        if len(outline.removed.get((problem.file, problem.line), ())) > 1:
            turns_gone |= {gap.run_id: gap.turn for gap in found if gap.what == "a turn"}
        named += [
            replace(
                problem, message=f"{problem.message}; it held {gap.what}", run_id=gap.run_id, turn=gap.turn
            )
            for gap in found
        ] or [problem]
    return named


def _causes(
    problem: JournalFinding, problems: list[JournalFinding], outline: _Outline, gaps: list[_Gap]
) -> list[_Gap]:
    """Return what the line or lines that a problem is about most likely held."""
    place = outline.places.get((problem.file, problem.line))
    if place is None or problem.line == 1 or (problem.run_id and problem.kind in _TEXT_PROBLEMS):
        return []
    if problem.kind == "run_chain" and problem.turn is None:
        return [gap for gap in gaps if gap.run_id == problem.run_id and not gap.doubt]
    if problem.kind == "blanked":
        return [gap for gap in gaps if gap.after < place <= gap.before and not gap.doubt and gap.turn][:1]
    is_removal = problem.kind == "removed"
    if not is_removal and (
        problem.kind not in ("edited", "content_changed") or outline.types[place] == "seal"
    ):
        return []
    # A text is stored just before the record that it belongs to.
    lines = range(place if is_removal else place + 1, len(outline.types))
    owner = next((at for at in lines if outline.types[at] != "text"), place)
    text = _Gap(*outline.subjects[owner], "a text")
    if not is_removal and outline.types[place] == "text":
        return [text]
    lacking = (outline.places.get((each.file, each.line)) for each in problems if each.kind in _TEXT_PROBLEMS)
    texts = [text for at in lacking if at == owner and not problem.run_id]

    def rank(gap: _Gap) -> tuple[bool, int, bool, float]:
        is_anothers = (gap.run_id, gap.turn) != (problem.run_id, problem.turn)
        distance = min(place - gap.after, gap.before - place)
        return is_anothers, gap.doubt, math.isinf(gap.before - gap.after), distance

    near = sorted((gap for gap in gaps if gap.after < place <= gap.before), key=rank)
    if problem.run_id in outline.steps:
        # An edited line says whose it is. Only a turn that is surely missing shows that this was changed too.
        near = [gap for gap in near if not gap.doubt and (gap.turn or gap.run_id == problem.run_id)]
        near = [] if outline.types[place] == "action" else near
    gone = outline.removed.get((problem.file, problem.line), ()) if is_removal else ()
    if len(gone) > 1 and any(gap.what == "a turn" and gap.run_id == text.run_id for gap in near):
        texts = []
    likely = [gap for gap in texts + near if not gap.doubt] or near[:1]
    return list(dict.fromkeys(likely[: len(gone) or 1]))
