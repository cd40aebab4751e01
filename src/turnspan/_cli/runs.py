"""`turnspan runs`"""

import argparse
import itertools
import sys
from typing import Any

from turnspan._cli import options
from turnspan._journal.reader import RunSummary
from turnspan._render import printing
from turnspan._render.printing import SHORT_ID, UNKNOWN
from turnspan._text.terminal import counted, dollars, duration


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_journal(parser)
    options.add_limit(parser, "runs")
    options.add_json(parser)
    options.add_filters(parser)


def main(arguments: argparse.Namespace) -> int:
    selection = options.selection(arguments)
    with options.open_journal(arguments) as journal:
        runs = itertools.islice(journal.summaries(selection, newest_first=True), arguments.limit or None)
        total = journal.count(selection)
        if arguments.json:
            printing.print_json_array(map(_as_json, runs))
        elif total:
            headings = ("RUN", "STARTED", "AGENT", "OUTCOME", "TURNS", "TIME", "TOKENS", "COST", "FLAGS")
            printing.print_table(headings, map(_as_row, runs), numeric=range(4, 8))
        else:
            print("No run matches.")
    if 0 < arguments.limit < total:
        print(f"The newest {arguments.limit:,} of {total:,} runs; --limit 0 lists all.", file=sys.stderr)
    return 0


def _as_row(run: RunSummary) -> tuple[str, ...]:
    tokens = [count for count in (run.input_tokens, run.output_tokens) if count is not None]
    pending = f", {counted(run.pending_calls, 'call')} pending" if run.pending_calls else ""
    return (
        run.id[:SHORT_ID],
        printing.local_time(run.start),
        run.agent or UNKNOWN,
        ((run.outcome or UNKNOWN) if run.end else "unfinished") + pending,
        f"{run.turns:,}",
        duration((run.end - run.start) / 1e9) if run.end else UNKNOWN,
        f"{sum(tokens):,}" if tokens else UNKNOWN,
        UNKNOWN if run.cost is None else dollars(run.cost),
        ", ".join(run.flags),
    )


def _as_json(run: RunSummary) -> dict[str, Any]:
    return {
        "run_id": run.id,
        "trace_id": run.trace_id,
        "agent": run.agent,
        "conversation_id": run.conversation,
        "start": printing.iso_time(run.start),
        "end": printing.iso_time(run.end),
        "outcome": run.outcome,
        "turns": run.turns,
        "pending_calls": run.pending_calls,
        "input_tokens": run.input_tokens,
        "output_tokens": run.output_tokens,
        "cost_usd": run.cost,
        "flags": run.flags,
    }
