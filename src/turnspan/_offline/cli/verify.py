"""`turnspan verify`"""

import argparse
import dataclasses
from pathlib import Path
from typing import Any

from turnspan._base.errors import UsageError
from turnspan._deliver.journal import layout
from turnspan._offline.cli import options
from turnspan._offline.journal.findings import Blanking, JournalFinding, Verification
from turnspan._offline.journal.importing.sources import TraceSource, parse_headers, source_of
from turnspan._offline.journal.prune import checkpoint
from turnspan._offline.journal.verify import verify
from turnspan._offline.printing.progress import show_progress
from turnspan._offline.printing.tables import iso_time, local_time, print_json
from turnspan._text.terminal import counted, one_line

_MOST_PROBLEMS = 20
_MOST_NOTES = 5


def add_checks(parser: argparse.ArgumentParser) -> None:
    """Add the options that `checked` reads, which `report` has too."""

    def repeatable(flag: str, metavar: str, kind: Any, purpose: str) -> None:
        parser.add_argument(
            flag, action="append", default=[], type=kind, metavar=metavar, help=f"{purpose}; can be repeated"
        )

    repeatable("--head", "HASH", _hash, "a head hash kept elsewhere, which the journal must still hold")
    repeatable("--trace", "SOURCE", _source, "a trace's file, or its URL in Tempo or Jaeger, to match")
    repeatable("--header", "'NAME: VALUE'", str, "a header for the backend of --trace, such as a login")
    repeatable("--public-key", "FILE", Path, "an Ed25519 key in PEM form that must have signed every segment")
    parser.add_argument(
        "--allow-open", action="store_true", help="with --public-key, accept segments that have no seal yet"
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_checks(parser)
    parser.add_argument(
        "--checkpoint",
        action="store_true",
        help="unless a check fails, add a record of every writer's head and print one hash for --head",
    )
    options.add_journal(parser)
    options.add_json(parser)


def _source(word: str) -> TraceSource:
    try:
        return source_of(word)
    except UsageError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _hash(word: str) -> str:
    digest = word.strip().lower()
    if not layout.SHA256.fullmatch(digest):
        raise argparse.ArgumentTypeError(f"{word!r} is not a SHA-256 of 64 hex digits")
    return digest


def checked(arguments: argparse.Namespace) -> Verification:
    """Verify the journal against the keys, heads and traces that the options name."""
    if arguments.allow_open and not arguments.public_key:
        raise UsageError("--allow-open goes with --public-key; without a key, open segments are accepted")
    return verify(
        options.journal_folders(arguments),
        public_keys=arguments.public_key,
        allow_open=arguments.allow_open,
        heads=arguments.head,
        traces=arguments.trace,
        headers=parse_headers(arguments.header),
        track=show_progress,
    )


def main(arguments: argparse.Namespace) -> int:
    result = checked(arguments)
    head = None
    if not result.problems and arguments.checkpoint:
        head = checkpoint(options.journal_directory(arguments), result, options.signing_key())
    elif not result.problems and len(result.heads) == 1:
        head = result.heads[0]["hash"]
    if arguments.json:
        print_json(_as_json(result, head))
    else:
        _print(result, head, arguments)
    return 0 if result.intact else 1


def _print_findings(label: str, findings: list[JournalFinding], most: int) -> None:
    for finding in findings[:most]:
        print(f"{label}{one_line(str(finding), 500)}")
    if len(findings) > most:
        print(f"{label}and {len(findings) - most:,} more; --json lists them")


def _print(result: Verification, head: str | None, arguments: argparse.Namespace) -> None:
    _print_findings("", result.problems, _MOST_PROBLEMS)
    # An open segment is the commonest note and the least telling.
    _print_findings(
        "note: ",
        sorted(result.notes, key=lambda note: (note.kind == "open", note.kind not in ("loss", "unerased"))),
        _MOST_NOTES,
    )
    size = f"{counted(result.turns, 'turn')}, {counted(result.records, 'record')}"
    size += f" in {counted(result.segments, 'segment')}"
    if result.problems:
        print(f"FAILED: {counted(len(result.problems), 'problem')}; {size}.")
        _print_blankings(result)
        return
    if result.losses:
        places = counted(len(result.losses), "place")
        print(f"INCOMPLETE: records were lost in {places}. The rest holds: {size}.")
    elif any(note.kind == "torn" for note in result.notes):
        print(f"Unbroken, up to a record that was never finished: {size}.")
    else:
        print(f"Intact: {size}.")
    _print_blankings(result)
    if imported := sum(note.kind == "ignored" and note.run_id is not None for note in result.notes):
        print(f"That leaves out {counted(imported, 'imported run')}: a copy from a trace is not evidence.")
    if result.key_checked:
        print(f"The key signed {result.signed:,} of {counted(result.segments, 'segment')}.")
    elif result.signed:
        print("The seals are signed; --public-key checks them.")
    if arguments.head:
        print(f"It holds the {'head' if len(arguments.head) == 1 else 'heads'} that you gave.")
    if arguments.trace:
        print(f"It matches the saved trace in {counted(result.traced_turns, 'turn')}.")
    if not (arguments.head or arguments.trace or arguments.checkpoint):
        unseen = "A cut tail" if result.key_checked else "A cut tail or a rewritten chain"
        print(f"{unseen} shows only against --head or --trace.")
    if head:
        print(f"Head, to keep elsewhere: {head}")
    elif result.heads and not arguments.head:
        print(f"It has {len(result.heads):,} writers; --checkpoint gives one head to keep for all.")


def _print_blankings(result: Verification) -> None:
    for proof in result.proofs:
        what = f"a proof of {counted(proof.runs, 'run')}, made {local_time(proof.time)}"
        print(f"PROOF: this is {what}. The rest of the journal is withheld.")
    if erasures := result.erasures:
        runs, records = sum(each.runs for each in erasures), sum(each.records for each in erasures)
        when = local_time(erasures[-1].time)
        if len(erasures) > 1:
            when = f"in {len(erasures):,} erasures from {local_time(erasures[0].time)} to {when}"
        print(f"ERASED: {counted(runs, 'run')}, {counted(records, 'record')}, {when}.")
    kinds = [note.kind for note in result.notes]
    if "unerased" in kinds:
        print("An erasure is unfinished, or an old copy is here: `turnspan erase` finishes it.")
    if weaker := kinds.count("unchained"):
        print(
            f"Format 1 has blanks in {counted(weaker, 'segment')}. Up to the last in each, only the record "
            "of the blanking vouches, not an earlier head or signature."
        )


def _blankings(blankings: list[Blanking]) -> list[dict[str, Any]]:
    return [dataclasses.asdict(each) | {"time": iso_time(each.time)} for each in blankings]


def _as_json(result: Verification, head: str | None) -> dict[str, Any]:
    return {
        "intact": result.intact,
        "problems": [dataclasses.asdict(problem) for problem in result.problems],
        "notes": [dataclasses.asdict(note) for note in result.notes],
        "erasures": _blankings(result.erasures),
        "proofs": _blankings(result.proofs),
        "blank_records": result.blanks,
        "segments": result.segments,
        "records": result.records,
        "turns": result.turns,
        "signed_segments": result.signed,
        "signatures_checked": result.key_checked,
        "head": head,
        "heads": result.heads,
    }
