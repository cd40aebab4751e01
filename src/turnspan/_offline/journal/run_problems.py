"""What verifying says of one run, for the commands that show it."""

from collections.abc import Iterable
from contextlib import suppress

from turnspan._deliver.journal.layout import Segment
from turnspan._model.recorded import RecordedRun
from turnspan._offline.journal.findings import JournalFinding
from turnspan._offline.journal.reader import Journal
from turnspan._offline.journal.verify import problems_in


def problems_of(journal: Journal, run: RecordedRun) -> list[JournalFinding]:
    """Return the problems that name a run. Its segments are verified only if something seems amiss."""
    known = journal.index.segments
    own = [known[name] for name in run.segments if name in known]
    if run.whole and run.finished and not any(_seems_damaged(journal, segment) for segment in own):
        return []
    near = {(segment.writer, segment.number + step) for segment in own for step in (-1, 0, 1)}
    nearby = [segment for segment in known.values() if (segment.writer, segment.number) in near]
    found = problems_in(nearby, known.values())
    problems = [problem for problem in found if problem.run_id == run.id]
    explain_pending(run, problems)
    return problems


def _seems_damaged(journal: Journal, segment: Segment) -> bool:
    select = "SELECT lines, problem FROM segments WHERE name = ?"
    with suppress(OSError):
        for lines, problem in journal.index.query(select, (segment.name,)):
            return bool(problem) or (segment.seal() or {}).get("seq", lines) != lines
    return False


def explain_pending(run: RecordedRun, problems: Iterable[JournalFinding]) -> None:
    """Correct this copy of a run where a turn seems never to have ended because its record is damaged."""
    damaged = {problem.turn for problem in problems if problem.turn}
    for group in run.pending:
        if group.turn in damaged and not group.turn_ended:
            group.place = f"turn {group.turn}, whose record fails verification"
