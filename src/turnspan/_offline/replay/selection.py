"""Which recorded run each of the program's runs is."""

from collections.abc import Iterator
from functools import cached_property

from turnspan._base.errors import UsageError
from turnspan._offline.journal.reader import Journal
from turnspan._offline.replay.matching import Mismatch, ModelCallMatcher, ToolCallMatcher
from turnspan._offline.replay.recording import Recording


class Recordings:
    """The run that was asked for, and the others that its process made, which a program may make again."""

    def __init__(self, journal: Journal, name: str, program_name: str | None, *, alone: bool = False) -> None:
        self._is_alone = alone  # the program is asked for this run and no other
        self._folders = [folder.absolute() for folder in journal.folders]  # the program may change its own
        run = journal.run(name)
        if run.imported_from is not None:
            raise UsageError(
                f"cannot replay {run.id[:8]}: it was imported from {run.imported_from}, and a trace lacks "
                "the model's replies as they were sent. Record the run with the journal on."
            )
        self.wanted = Recording(run).load_nested(journal)
        resource = {} if run.process is None else run.process.resource
        # The same script makes the same runs in the same order. Another probably makes just this one.
        self._in_order = program_name is not None and program_name == resource.get("service.name")
        for recording in self.wanted.family():
            if (obstacle := recording.obstacle()) is not None:
                raise UsageError(f"cannot replay {recording.name}: {obstacle}.")
        if not any(step.is_chat for each in self.wanted.family() for step in each.steps):
            raise UsageError(
                f"cannot replay {self.wanted.name}: it has no recorded model call. Wrap the function that "
                "calls the model with @turnspan.llm or --llm, and record it again."
            )

    @cached_property
    def _others(self) -> list[Recording]:
        """The process's other runs. The journal is opened again, as an index belongs to one thread."""
        ours = {recording.run.id for recording in self.wanted.family()}
        with Journal(self._folders) as journal:
            runs = journal.recorded_with(self.wanted.run, from_the_start=self._in_order)
            outermost = [Recording(run).load_nested(journal) for run in runs]
        return [each for outer in outermost for each in outer.family() if each.run.id not in ours]

    def is_wanted(self, recording: Recording) -> bool:
        return recording in self.wanted.family()

    def waiting(self, parent: Recording | None = None) -> Iterator[Recording]:
        """Yield the runs that the program has yet to start, the likeliest first."""
        return (each for each in self._ranked(parent) if not each.is_begun and each.due_step())

    def _ranked(self, parent: Recording | None) -> Iterator[Recording]:
        if parent is not None:
            yield from (nested for nested in parent.nested if not nested.is_skipped)
        if self._in_order:
            yield from (other for other in self._others if other.run.span.start < self.wanted.run.span.start)
        yield from self.wanted.family()
        yield from () if self._is_alone else self._others

    def find(self, asked: ModelCallMatcher | ToolCallMatcher, parent: Recording | None) -> Recording | None:
        """Return the waiting run that begins with this call, or else the one most like it."""
        for recording in self.waiting(parent):
            if not isinstance(asked.match(recording), Mismatch):
                return recording
        return max(self.waiting(parent), key=asked.likeness, default=None)
