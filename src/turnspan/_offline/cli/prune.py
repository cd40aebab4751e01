"""`turnspan prune`"""

import argparse
import sys
from contextlib import suppress
from pathlib import Path

from turnspan._base.errors import UsageError
from turnspan._deliver.journal import layout
from turnspan._deliver.otlp import undelivered
from turnspan._offline.cli import options
from turnspan._offline.journal.findings import Verification
from turnspan._offline.journal.prune import PrunePlan, plan_prune, prune
from turnspan._offline.journal.tree_lock import locked
from turnspan._offline.printing.progress import show_progress
from turnspan._offline.printing.tables import print_json
from turnspan._text.terminal import counted, one_line


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--before",
        required=True,
        type=options.moment,
        metavar="TIME",
        help=f"drop the segments and undelivered spans from before this time: {options.TIME_HELP}",
    )
    parser.add_argument("--dry-run", action="store_true", help="list what would be dropped, and drop nothing")
    parser.add_argument("--force", action="store_true", help="drop segments even if they do not verify")
    options.add_journal(parser, writes=True)
    options.add_json(parser)


def _size(path: Path) -> int:
    with suppress(OSError):  # an export may have just sent it
        return path.stat().st_size
    return 0


def _delete(paths: list[Path]) -> None:
    try:
        for path in paths:
            path.unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(f"cannot delete {error.filename}: {error.strerror}") from None


def main(arguments: argparse.Namespace) -> int:
    directory = options.journal_directory(arguments)
    with locked(directory):  # an erasure could put back a segment that was just dropped
        return _prune(directory, arguments)


def _prune(directory: Path, arguments: argparse.Namespace) -> int:
    if undelivered.has_folder(directory) and not layout.has_segments(directory):
        plan = PrunePlan(Verification())
    else:
        plan = plan_prune(directory, arguments.before, show_progress)
    unsent = undelivered.older_than(directory, arguments.before)
    files = sorted(segment.path.name for segment in plan.segments)
    files += [str(path.relative_to(directory)) for path in unsent]
    size = sum(segment.size() for segment in plan.segments) + sum(map(_size, unsent))
    refused = bool(plan.problems) and not arguments.force
    dropping = bool(files) and not refused and not arguments.dry_run
    failures = []
    if dropping and plan.segments:
        failures = prune(directory, plan, arguments.before, options.signing_key())
    if dropping:
        _delete(unsent)
    for failure in failures:
        options.warn(failure)
    others = f" and {counted(len(unsent), 'delivery file')}" if unsent else ""
    amount = f"{counted(len(plan.segments), 'segment')}{others}, {size / 1e6:,.1f} MB"
    if refused:
        print(one_line(str(plan.problems[0]), 500), file=sys.stderr)
        print("Nothing was dropped, since that would hide this problem. --force does.", file=sys.stderr)
    if arguments.json:
        print_json({"dropped": dropping, "files": files, "bytes": size})
    elif dropping:
        print(f"Dropped {amount}.")
    elif not files:
        print("No segment is that old.")
    elif not refused:
        print(*files, f"Would drop {amount}.", sep="\n")
    return int(refused or bool(failures))
