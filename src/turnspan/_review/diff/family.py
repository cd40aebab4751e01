"""Which runs of a journal belong together."""

from contextlib import suppress

from turnspan._errors import UsageError
from turnspan._journal.layout import SEGMENT_NAME
from turnspan._journal.reader import Journal
from turnspan._model.recorded import Run


def nested_in(journal: Journal, run: Run) -> list[Run]:
    """The runs that `run` itself started, in that order."""
    select = "SELECT run_id FROM runs WHERE parent = ? AND start NOT NULL ORDER BY start"
    return [journal.run(run_id) for (run_id,) in journal.index.query(select, (run.id,))]


def beside(journal: Journal, run: Run, *, from_the_start: bool) -> list[Run]:
    """The outermost runs in the segments of `run`, and if asked, in its process's earlier segments."""
    segments = set(run.segments)
    if from_the_start and (own := SEGMENT_NAME.fullmatch(max(segments))):
        segments |= {name for name in journal.index.segments if own["writer"] in name and name < own[0]}
    select = """SELECT DISTINCT runs.start, run_id FROM runs JOIN records ON records.run = runs.id
        JOIN segments ON segments.id = records.segment
        WHERE name = ? AND parent IS NULL AND runs.start NOT NULL"""
    found = {tuple(row) for name in segments for row in journal.index.query(select, (name,))}
    runs = []
    for _, run_id in sorted(found):
        with suppress(UsageError):  # damage to another run is no reason to give up on this one
            runs += [] if run_id == run.id else [journal.run(run_id)]
    return runs
