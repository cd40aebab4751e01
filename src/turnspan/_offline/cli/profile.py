"""`turnspan profile`"""

import argparse
import dataclasses
from collections.abc import Iterator
from typing import Any

from turnspan._model.recorded import RecordedRun
from turnspan._offline.cli import options
from turnspan._offline.journal.reader import Journal
from turnspan._offline.journal.selection import Selection
from turnspan._offline.printing import tables
from turnspan._offline.printing.progress import show_progress
from turnspan._offline.profile.terminal import print_profile
from turnspan._offline.profile.timing import Timing
from turnspan._offline.profile.totals import Profile
from turnspan._text.terminal import counted


def add_arguments(parser: argparse.ArgumentParser) -> None:
    purpose = f"{options.RUN_HELP}, with the runs nested in it (default: every run that passes the filters)"
    parser.add_argument("runs", nargs="*", metavar="RUN", help=purpose)
    options.add_journal(parser)
    options.add_json(parser)
    options.add_filters(parser)


def main(arguments: argparse.Namespace) -> int:
    selection = options.selection_unless_named(arguments)
    profile, timing = Profile(), Timing()
    with options.open_journal(arguments) as journal:
        named = journal.with_nested(map(journal.find, arguments.runs)) if arguments.runs else None
        misses = _count(_load(journal, named, selection), profile, timing)
        if arguments.json:
            # The misses are printed as they are found, since there may be more than memory holds.
            print('{"misses": ', end="")
            tables.print_json_array(misses)
            sources = [dataclasses.asdict(spend) for spend in profile.ranked_spend()]
            sums = {"cost_usd": profile.cost_usd, "seconds": timing.seconds(), "sources": sources}
            print(",", tables.as_json(sums).removeprefix("{"))
            return 0
        for _ in misses:
            pass
        if profile.runs or profile.calls:
            print_profile(profile, timing.seconds())
        else:
            print("No run matches." if journal.count() else "The journal holds no run.")
    return 0


def _load(journal: Journal, named: list[str] | None, selection: Selection) -> Iterator[RecordedRun]:
    """Yield the runs one at a time, oldest first, and warn of any that are not whole."""
    total, whole = journal.count(selection) if named is None else len(named), 0
    with show_progress("Profiling", total) as advance:
        for run in journal.runs(selection) if named is None else map(journal.run, named):
            whole += run.whole
            yield run
            advance(1)
    if whole < total:
        options.warn(f"records of {counted(total - whole, 'run')} are missing, so the figures may be short")


def _count(runs: Iterator[RecordedRun], profile: Profile, timing: Timing) -> Iterator[dict[str, Any]]:
    """Add each run to the sums, and yield its misses."""
    for run in runs:
        timing.add(run)
        for call, miss in profile.add(run):
            yield {"run_id": run.id, "turn": call.turn, **miss._asdict(), "detail": call.detail}
