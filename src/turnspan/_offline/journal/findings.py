"""What verifying a journal found."""

from dataclasses import dataclass, field
from typing import Any, Literal

from turnspan._deliver.journal import layout

# The `kind` of each problem and note in `turnspan verify --json`.
ProblemKind = Literal[
    "edited",  # this and the next three happened to the record at `file` and `line`
    "removed",
    "inserted",
    "reordered",
    "content_changed",  # a stored text does not match its hash
    "content_missing",  # a stored text is gone
    "unreadable",  # not checked: the file cannot be opened, or is from a newer turnspan
    "blanked",  # a line is blank, and no erasure or proof accounts for it
    "run_chain",  # a run's own chain does not match its turns
    "signature",  # the check of --public-key failed
    "head",  # the check of --head failed, or that of a checkpoint in the journal
    "trace",  # the check of --trace failed
]
NoteKind = Literal[
    "open",  # a segment has no seal
    "torn",  # its last line is unfinished, as after a crash
    "loss",  # the writer had to drop records, or the disk refused them; the journal is then not intact
    "pruned",  # old segments were dropped
    "unerased",  # lines that an erasure lists are not blank: it did not finish, or this is an old copy
    "unchained",  # a format 1 segment has blanks, so that an erasure vouches for it in place of its chain
    "untraced",  # a saved trace lacks turns that the journal has
    "ignored",  # a .jsonl file is not named like a segment, or a run was imported
]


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


@dataclass(frozen=True, slots=True)
class Blanking:
    """The record of an erasure, which counts the runs that went, or of a proof, which counts those shown."""

    time: int
    runs: int
    records: int
    file: str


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
    # Each writer's last record: {"segment": name, "hash": hash, "format": its segment's}.
    heads: list[dict[str, Any]] = field(default_factory=list)
    last_hashes: dict[str, str | None] = field(default_factory=dict)  # by segment
    erasures: list[Blanking] = field(default_factory=list)  # oldest first
    proofs: list[Blanking] = field(default_factory=list)
    blanks: int = 0  # lines

    @property
    def losses(self) -> list[JournalFinding]:
        """The places where records are known never to have been stored."""
        return [note for note in self.notes if note.kind == "loss"]

    @property
    def intact(self) -> bool:
        return not (self.problems or self.losses)
