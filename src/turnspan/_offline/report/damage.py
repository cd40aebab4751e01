"""Which runs and turns the journal's problems are about."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from turnspan._deliver.journal.layout import SHA256
from turnspan._model.recorded import RecordedRun
from turnspan._offline.journal.findings import JournalFinding

# What the journal's reader puts in place of a text that it cannot vouch for.
_ABSENT_TEXT = re.compile(r"\[content ([0-9a-f]{64}) is missing from the journal\]")
_EDITS = ("edited", "content_changed")


def mark_of(problem: JournalFinding) -> str:
    """Return the word that a badge has for a problem."""
    return "edited" if problem.kind in _EDITS else "fails verification"


class RunDamage(NamedTuple):
    """The problems that touch one run."""

    own: Sequence[JournalFinding]  # in its records
    of_file: Sequence[JournalFinding]  # in a file that holds it, and perhaps about any run there
    shares_a_file: bool  # with a record that has a problem

    @property
    def mark(self) -> str | None:
        if self.own:
            return min(map(mark_of, self.own))  # "edited" says the most
        return "file fails verification" if self.of_file else None

    @property
    def turns(self) -> dict[int, str]:
        """The mark of each turn that a problem names."""
        return {problem.turn: mark_of(problem) for problem in reversed(self.own) if problem.turn}


class Damage:
    """The problems that verifying found, sorted by the run or the file that they are about."""

    def __init__(self, problems: Sequence[JournalFinding]) -> None:
        self._by_run: dict[str, list[JournalFinding]] = defaultdict(list)
        self._by_segment: dict[str | None, list[JournalFinding]] = defaultdict(list)
        self._edited_texts: dict[str, JournalFinding] = {}  # by the text's hash
        for problem in problems:
            self._by_segment[problem.segment].append(problem)
            if problem.run_id:
                self._by_run[problem.run_id].append(problem)
            if problem.kind == "content_changed" and (digest := SHA256.search(problem.message)):
                self._edited_texts[digest[0]] = problem

    def of(self, run: RecordedRun) -> RunDamage:
        own = list(self._by_run.get(run.id, ()))
        named = {problem.turn for problem in own}
        own += (problem for problem in self._uses_of_edited_texts(run) if problem.turn not in named)
        of_file = [problem for segment in run.segments for problem in self._unexplained(segment, run)]
        return RunDamage(own, of_file, any(segment in self._by_segment for segment in run.segments))

    def told(self, text: str) -> str:
        """Return a recorded text, saying so where a part of it is absent because it was edited."""
        edited = "[this text was edited after it was recorded, and is not shown]"
        return _ABSENT_TEXT.sub(lambda absent: edited if absent[1] in self._edited_texts else absent[0], text)

    def _unexplained(self, segment: str, run: RecordedRun) -> list[JournalFinding]:
        """Return the problems of a segment that name no run, and may be about this one."""
        problems = self._by_segment.get(segment, [])
        nameless = [problem for problem in problems if not problem.run_id]
        # An edited text names no run itself. Runs that use it have their own problem, or are not whole.
        is_anothers_edit = len(nameless) < len(problems) and run.whole and run.finished
        return [problem for problem in nameless if not (is_anothers_edit and problem.kind in _EDITS)]

    def _uses_of_edited_texts(self, run: RecordedRun) -> Iterator[JournalFinding]:
        """Yield a problem for each turn that uses an edited text. Verifying names only the first."""
        for turn in run.turns if self._edited_texts and not run.whole else ():
            recorded = repr([(span.content, span.evidence) for span in (turn.span, *turn.children)])
            if edited := self._edited_texts.keys() & _ABSENT_TEXT.findall(recorded):
                first = self._edited_texts[min(edited)]
                yield JournalFinding(first.kind, first.message, first.file, None, run.id, turn.index)
