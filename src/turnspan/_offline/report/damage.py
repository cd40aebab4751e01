"""Which runs and turns the journal's problems are about."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from turnspan._deliver.journal.layout import SHA256
from turnspan._model.recorded import RecordedRun
from turnspan._offline.journal.findings import JournalFinding
from turnspan._offline.journal.run_problems import explain_pending

# What the journal's reader puts in place of a text that it cannot vouch for.
_ABSENT_TEXT = re.compile(r"\[content ([0-9a-f]{64}) is missing from the journal\]")
_MARKS = {"edited": "edited", "content_changed": "edited", "removed": "removed", "content_missing": "removed"}


def mark_of(problem: JournalFinding) -> str:
    """Return the word that a badge has for a problem."""
    return _MARKS.get(problem.kind, "fails verification")


class RunDamage(NamedTuple):
    """The problems that touch one run."""

    own: Sequence[JournalFinding]  # in its records
    of_file: Sequence[JournalFinding]  # in a file that holds it, and perhaps about any run there
    shares_a_file: bool  # with a record that has a problem

    @property
    def mark(self) -> str | None:
        if self.own:
            return min(map(mark_of, self.own))  # "edited" says the most
        if any(problem.kind == "content_changed" for problem in self.of_file):
            return "uses an edited text"
        return "file fails verification" if self.of_file else None

    @property
    def turns(self) -> dict[int, str]:
        """The mark of each turn that a problem names."""
        worst_last = sorted(self.own, key=mark_of, reverse=True)
        return {problem.turn: mark_of(problem) for problem in worst_last if problem.turn}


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
        """Return the problems of a run, and reword where its pending calls belong in their light."""
        in_files = [problem for segment in run.segments for problem in self._by_segment.get(segment, ())]
        of_file = [problem for problem in in_files if not problem.run_id]
        own = self._by_run.get(run.id, [])
        explain_pending(run, own)
        return RunDamage(own, of_file if own else of_file + self._edits_used_by(run), bool(in_files))

    def told(self, text: str) -> str:
        """Return a recorded text, saying so where a part of it is absent because it was edited."""
        edited = "[this text was edited after it was recorded, and is not shown]"
        return _ABSENT_TEXT.sub(lambda absent: edited if absent[1] in self._edited_texts else absent[0], text)

    def _edits_used_by(self, run: RecordedRun) -> list[JournalFinding]:
        """Return a problem for each edited text that the run uses. It is stored once, with its first run."""
        spans = run.spans() if self._edited_texts and not run.whole else ()
        used = _ABSENT_TEXT.findall(repr([(span.content, span.evidence) for span in spans]))
        return [
            replace(edit, run_id=None, turn=None) for key, edit in self._edited_texts.items() if key in used
        ]
