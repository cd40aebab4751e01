"""`turnspan prune`"""

import argparse
import sys

from turnspan._cli import options
from turnspan._journal.prune import plan_prune, prune
from turnspan._render.printing import print_json
from turnspan._render.progress import show_progress
from turnspan._text.terminal import counted, one_line


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--before",
        required=True,
        type=options.moment,
        metavar="TIME",
        help=f"drop the segments that ended before this time: {options.TIME_HELP}",
    )
    parser.add_argument("--dry-run", action="store_true", help="list what would be dropped, and drop nothing")
    parser.add_argument("--force", action="store_true", help="drop segments even if they do not verify")
    options.add_journal(parser, writes=True)
    options.add_json(parser)


def main(arguments: argparse.Namespace) -> int:
    directory = options.journal_directory(arguments)
    plan = plan_prune(directory, arguments.before, show_progress)
    files = sorted(segment.path.name for segment in plan.segments)
    size = sum(segment.size() for segment in plan.segments)
    refused = bool(plan.problems) and not arguments.force
    dropping = bool(files) and not refused and not arguments.dry_run
    failures = prune(directory, plan, arguments.before, options.signing_key()) if dropping else []
    for failure in failures:
        options.warn(failure)
    amount = f"{counted(len(files), 'segment')}, {size / 1e6:,.1f} MB"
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
