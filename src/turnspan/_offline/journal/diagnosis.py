"""Why a segment's chain breaks where it does. This runs only once a break is known."""

from dataclasses import dataclass
from typing import Any

from turnspan._deliver.journal import layout
from turnspan._deliver.journal.layout import Record, Segment
from turnspan._model import names
from turnspan._offline.journal.blanks import is_format_1
from turnspan._offline.journal.findings import JournalFinding, ProblemKind


@dataclass(slots=True)
class _Line:
    """What one line of a broken segment says of its place in the chain."""

    intact: bool
    hash: Any
    prev: Any
    seq: Any
    run_id: str | None
    turn: int | None
    type: Any
    only_line_end_changed: bool
    unchained: bool


def subject(record: Record | None) -> tuple[str | None, int | None]:
    """Return the run and the turn that a record is about, as far as it says."""
    if record is None or not isinstance(run_id := record.get("run"), str):
        return None, None
    try:
        turn = record["turn"] if "turn" in record else record["spans"][0]["attributes"][names.TURN_INDEX]
    except layout.MALFORMED:
        turn = None
    return run_id, turn if isinstance(turn, int) else None


def removal(gone: range) -> str:
    """Say that the records with these numbers were removed."""
    which = f"record {gone[0]} was" if gone[0] == gone[-1] else f"records {gone[0]} to {gone[-1]} were"
    return f"{which} removed before this line"


def _read(line: bytes) -> _Line:
    record = layout.parse(line)
    links = [record.get(key) if record else None for key in ("hash", "prev", "seq", "type")]
    crlf = line.endswith(b"\r\n") and layout.matches_its_hash(line[:-2] + b"\n")
    intact = record is not None and layout.matches_its_hash(line)
    return _Line(
        intact, links[0], links[1], links[2], *subject(record), links[3], crlf, layout.is_unchained(line)
    )


def _bridge_blanks(lines: list[_Line]) -> None:
    """Make up the links that erasing takes from format 1, going by each line's number."""
    numbered = {line.seq: line for line in lines if isinstance(line.seq, int)}
    for line in lines:
        if line.unchained:
            line.intact, line.hash = True, line.hash or line.seq
    for seq, line in numbered.items():
        if (before := numbered.get(seq - 1)) and (line.unchained or before.hash == before.seq):
            line.prev = before.hash


def explain_break(segment: Segment, number: int) -> JournalFinding:
    """Say what was done to a segment whose chain first breaks at line `number`."""
    with segment.open() as file:
        lines = [_read(line) for line in file]
    if is_format_1(segment):
        _bridge_blanks(lines)
    kind, at, message = _classify(lines, number)
    about = (None, None) if kind == "removed" else (lines[at - 1].run_id, lines[at - 1].turn)
    return JournalFinding(kind, message, segment.path.name, at, *about)


def _classify(lines: list[_Line], number: int) -> tuple[ProblemKind, int, str]:
    line, later = lines[number - 1], lines[number:]
    before = lines[number - 2] if number > 1 else None
    inserted = "this line was inserted"

    def fits_here(other: _Line) -> bool:
        return other.intact and other.seq == number and (before is None or other.prev == before.hash)

    if line.only_line_end_changed:
        return "edited", number, "its line ends were changed to CRLF; copy journals byte for byte"
    if any(map(fits_here, later)):
        # Other records link to one that was moved, but not to one that was inserted.
        own = line.intact and any(o.hash == line.prev or o.prev == line.hash for o in later)
        repeated = any(other.hash == line.hash for other in lines if other is not line)
        if own and not repeated:
            return "reordered", number, f"record {line.seq} stands where record {number} belongs"
        return "inserted", number, inserted
    if before and line.intact and line.seq == before.seq and line.prev == before.prev:
        # Two records claim one place. The real one is the one that the chain goes on from.
        goes_on = any(other.prev == line.hash for other in later) or line.type == "seal" != before.type
        return "inserted", number - 1 if goes_on and line.hash != before.hash else number, inserted
    if not line.intact:
        return "edited", number, "this record was edited: it does not match its hash"
    is_followed = not later or later[0].prev == line.hash
    if line.seq == number and is_followed and before:
        return "edited", number - 1, "this record was edited and given a new hash, which the next one lacks"
    if isinstance(line.seq, int) and line.seq > number and is_followed:
        return "removed", number, removal(range(number, line.seq))
    if not later and line.seq != number:
        return "inserted", number, inserted
    return "edited", number, "this record was edited and given a new hash"
