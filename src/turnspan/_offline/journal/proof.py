"""Copying a whole journal with only some runs readable, so that the original's heads and key vouch for it."""

import itertools
import os
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from turnspan._base.errors import UsageError
from turnspan._deliver.journal import layout
from turnspan._deliver.journal.folders import walk
from turnspan._deliver.journal.layout import Segment
from turnspan._deliver.journal.signing import SigningKey
from turnspan._deliver.journal.texts import REFERENCE
from turnspan._offline.journal.blanks import Lines, blanked, write_listing
from turnspan._offline.journal.extract import require_whole
from turnspan._offline.journal.findings import Verification
from turnspan._offline.journal.own_key import require_own_key
from turnspan._offline.journal.reader import Journal
from turnspan._offline.journal.verify import verify


def write_proof(journal: Journal, run_ids: list[str], target: Path, signing_key: Path | None) -> Verification:
    """Write the proof and return what verifying it finds. If this raises, `target` is left empty.

    No other run's text is ever written there, not even for a moment.
    """
    _check_target(journal, target)
    key = SigningKey(signing_key) if signing_key else None
    require_own_key(key, journal.signers(), "ask its holder to make the proof")
    require_whole(journal, run_ids)
    # A damaged line cannot be blanked, and blanking would hide an edit in format 1.
    if problems := verify(journal.folders, track=journal.track).problems:
        raise UsageError(f"a proof needs a journal that passes `turnspan verify`: {problems[0]}")
    try:
        target.mkdir(mode=0o700, parents=True, exist_ok=True)
        _copy_all(journal, set(run_ids), target, key)
        result = verify(target, track=journal.track)
        if result.problems:
            raise UsageError(f"the journal changed while it was copied, so try again: {result.problems[0]}")
    except BaseException as error:
        with suppress(OSError):
            for path in target.glob("*Z-*-*.*"):
                path.unlink()
        if isinstance(error, OSError):
            raise UsageError(f"cannot make the proof: {error.filename or target}: {error.strerror}") from None
        raise
    return result


def _check_target(journal: Journal, target: Path) -> None:
    place = Path(os.path.realpath(target))
    if any(place.is_relative_to(folder.resolve()) for folder, _ in walk(journal.folders, [])):
        raise UsageError(f"{target} is inside the journal; name a folder outside it")
    try:
        if target.exists() and os.listdir(target):
            raise UsageError(f"{target} is not empty; a proof needs a folder of its own")
    except OSError as error:
        raise UsageError(f"cannot write to {target}: {error.strerror}") from None


def _copy_all(journal: Journal, shown: Collection[str], target: Path, key: SigningKey | None) -> None:
    segments = layout.require_journal(journal.folders)
    listing: dict[Segment, Lines] = {}
    records = 0
    with journal.track("Writing the proof", sum(segment.size() for segment in segments)) as advance:
        for segment in segments:
            hidden, length = _lines_to_hide(segment, shown)
            copy, lines = replace(segment, directory=target), Lines.of(hidden)
            with open(copy.path, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                # An open segment may have grown since, by lines that nobody has looked at.
                file.writelines(itertools.islice(blanked(segment, lines), length))
            if segment.is_stalled():
                (target / (segment.name + layout.STALLED_SUFFIX)).touch()
            if hidden:
                listing[copy] = lines
            records += len(hidden)
            advance(segment.size())
    write_listing(target, "proof", len(shown), records, listing, key)


def _lines_to_hide(segment: Segment, shown: Collection[str]) -> tuple[list[int], int]:
    """Return the numbers of the lines that no shown run needs, and how many whole lines were read."""
    hidden, texts, needed, number = [], {}, set(), 0
    with segment.open() as file:
        for number, line in enumerate(itertools.takewhile(lambda line: line.endswith(b"\n"), file), 1):
            record = layout.parse(line) or {}
            if record.get("type") == "text":
                texts[number] = record["sha256"].encode()
            elif record.get("run") in shown:
                needed.update(REFERENCE.findall(line))
            elif record.get("type") in layout.ERASABLE:
                hidden.append(number)
    return hidden + [at for at, digest in texts.items() if digest not in needed], number
