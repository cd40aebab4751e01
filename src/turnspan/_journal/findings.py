"""What verifying a journal found."""

from dataclasses import dataclass, field
from typing import Literal

from turnspan._journal import layout
from turnspan._model.recorded import RecordedRun

# docs/review-runs.md explains each.
ProblemKind = Literal[
    "edited",
    "removed",
    "inserted",
    "reordered",
    "content_changed",
    "content_missing",
    "unreadable",
    "run_chain",
    "signature",
    "head",
    "trace",
]
NoteKind = Literal["open", "torn", "loss", "pruned", "untraced", "ignored"]


@dataclass(frozen=True, slots=True)
class JournalFinding:
    """A problem or a note from verifying, and the place in the journal that it is about."""

    kind: ProblemKind | NoteKind
    message: str
    file: str | None = None
    line: int | None = None
    run_id: str | None = None
    turn: int | None = None

    @property
    def segment(self) -> str | None:
        return layout.segment_name(self.file) if self.file else None

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.line else self.file
        turn = f", turn {self.turn}" if self.turn else ""
        run = f" (run {self.run_id[:8]}{turn})" if self.run_id else ""
        return f"{place}: {self.message}{run}" if place else f"{self.message}{run}"


@dataclass(slots=True)
class Verification:
    """The result of verifying a journal."""

    problems: list[JournalFinding] = field(default_factory=list)
    notes: list[JournalFinding] = field(default_factory=list)  # worth knowing, and no sign of tampering
    segments: int = 0
    records: int = 0
    turns: int = 0
    signed: int = 0  # segments whose seal has a signature; they were checked only if `key_checked`
    key_checked: bool = False
    traced_turns: int = 0  # turns that a saved trace confirmed
    # Each writer's last record: {"segment": name, "hash": hash}.
    heads: list[dict[str, str]] = field(default_factory=list)
    last_hashes: dict[str, str | None] = field(default_factory=dict)  # by segment

    @property
    def intact(self) -> bool:
        return not self.problems

    def problems_of(self, run: RecordedRun) -> list[JournalFinding]:
        """Return the problems that name the run, or lie in a segment that holds part of it."""
        return [
            problem
            for problem in self.problems
            if problem.run_id == run.id or problem.segment in run.segments
        ]
