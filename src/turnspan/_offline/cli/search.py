"""`turnspan search`"""

import argparse
import itertools
import sys
from typing import Any

from turnspan._base.errors import UsageError
from turnspan._offline.cli import options
from turnspan._offline.journal.search import SearchHit, search
from turnspan._offline.journal.selection import EVERYTHING
from turnspan._offline.printing import tables
from turnspan._text.terminal import one_line


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "words",
        nargs="*",
        type=options.text,
        metavar="TEXT",
        help="plain text, in any case, from a question, thought, action, observation or answer",
    )
    options.add_journal(parser)
    options.add_limit(parser, "turns")
    options.add_json(parser)
    options.add_filters(parser)


def main(arguments: argparse.Namespace) -> int:
    selection, limit = options.selection(arguments), arguments.limit
    if not arguments.words and selection == EVERYTHING:
        raise UsageError("give some text to search for, or a filter")
    with options.open_journal(arguments) as journal:
        # One more than the limit tells whether there are more.
        hits = search(journal, arguments.words, selection, limit and limit + 1)
        first = next(hits, None)
        shown = itertools.islice(itertools.chain([first], hits), limit or None) if first else iter(())
        if arguments.json:
            tables.print_json_array(map(_as_json, shown))
        elif first is None:
            print("No turn matches.")
        else:
            for hit in shown:
                _print(hit)
        if next(hits, None):
            print("Older turns match too; --limit 0 lists all.", file=sys.stderr)
    return 0


def _print(hit: SearchHit) -> None:
    place = (
        hit.run_id[: tables.SHORT_ID],
        hit.pending or f"turn {hit.turn}",
        tables.local_time(hit.start),
    )
    print("  ".join(one_line(part, 40) for part in (*place, hit.agent, hit.action) if part))
    if hit.field:
        print(f"  {one_line(f'{hit.field}: {hit.excerpt}', tables.terminal_columns() - 3)}")


def _as_json(hit: SearchHit) -> dict[str, Any]:
    return {
        "run_id": hit.run_id,
        "turn": hit.turn,
        "start": tables.iso_time(hit.start),
        "agent": hit.agent,
        "conversation_id": hit.conversation,
        "action": hit.action,
        "field": hit.field,
        "excerpt": hit.excerpt,
        "pending": hit.pending,
    }
