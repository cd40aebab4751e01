"""`turnspan runs`"""

import argparse
import itertools
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from turnspan._deliver.journal import layout
from turnspan._model.recorded import OUTSIDE_ANY_RUN
from turnspan._offline.cli import options
from turnspan._offline.journal.family import Family
from turnspan._offline.journal.reader import Journal, RunSummary
from turnspan._offline.journal.selection import Selection
from turnspan._offline.journal.spending import Amount, Spending
from turnspan._offline.printing import tables
from turnspan._offline.printing.tables import SHORT_ID, UNKNOWN
from turnspan._text.terminal import counted, dollars, duration, one_line

_HEADINGS = ("RUN", "STARTED", "AGENT", "OUTCOME", "TURNS", "TIME", "TOKENS", "COST", "FLAGS", "QUESTION")
_NUMERIC = range(4, 8)
_FOLLOWING_WIDTHS = (SHORT_ID, 19, 12, 10, 5, 7, 7, 9, 12, 0)
_QUESTION_COLUMNS = 60
_POLL_SECONDS = 0.5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_journal(parser)
    options.add_limit(parser, "runs")
    parser.add_argument(
        "--follow",
        action="store_true",
        help="go on to print runs as they end, until Ctrl-C; with --json, one object on each line",
    )
    options.add_json(parser)
    options.add_filters(parser)


def main(arguments: argparse.Namespace) -> int:
    selection = options.selection(arguments)
    if arguments.follow:
        _follow(arguments, selection)
        return 0
    with options.open_journal(arguments) as journal:
        runs = itertools.islice(journal.summaries(selection, newest_first=True), arguments.limit or None)
        total = journal.count(selection)
        if arguments.json:
            tables.print_json_array(_as_json(journal, run) for run in runs)
        elif total:
            rows = [_as_row(journal, run) for run in runs]
            tables.print_table(_HEADINGS, rows, numeric=_NUMERIC)
        else:
            print("No run matches.")
    if 0 < arguments.limit < total:
        print(f"The newest {arguments.limit:,} of {total:,} runs; --limit 0 lists all.", file=sys.stderr)
    return 0


def _follow(arguments: argparse.Namespace, selection: Selection) -> None:
    for folder in options.journal_folders(arguments):
        if not layout.has_segments(folder) and not folder.is_file():
            options.warn(f"waiting for a journal in {folder}")
            while not layout.has_segments(folder):
                time.sleep(_POLL_SECONDS)
    with options.open_journal(arguments) as journal:
        if not arguments.json:
            tables.print_row(_HEADINGS, _FOLLOWING_WIDTHS, numeric=_NUMERIC)
        for run in _as_they_end(journal, selection, arguments.limit):
            if arguments.json:
                tables.print_json(_as_json(journal, run))
                sys.stdout.flush()
            else:
                tables.print_row(_as_row(journal, run), _FOLLOWING_WIDTHS, numeric=_NUMERIC)


def _as_they_end(journal: Journal, selection: Selection, limit: int) -> Iterator[RunSummary]:
    """Yield the last `limit` runs that have ended, then each as it ends or comes to pass the filters."""
    ended, warned = journal.ended(selection), set(journal.warnings)
    due, seen = ended[-limit:], set(ended)
    while True:
        yield from filter(None, map(journal.summary, due))
        time.sleep(_POLL_SECONDS)
        has_changed = journal.update()
        due = [run_id for run_id in journal.ended(selection) if run_id not in seen] if has_changed else []
        seen.update(due)
        for warning in journal.warnings:
            if warning not in warned:
                warned.add(warning)
                options.warn(warning)


def _with_nested(journal: Journal, run: RunSummary) -> tuple[Spending, int]:
    """Return what a run spent with its nested runs, and how many those are."""
    if not journal.nested_ids(run.id):
        return Spending(Amount(run.input_tokens) + Amount(run.output_tokens), Amount(run.cost)), 0
    family = Family(journal, run.id)
    return family.root.total, len(family.runs) - 1


def _outer_run(journal: Journal, run: RunSummary) -> str | None:
    """Return the id of the outermost run that this one is nested in, if any."""
    return None if (outermost := journal.outermost(run.id)) == run.id else outermost


def _cell(amount: Amount, write: Callable[[float], str]) -> str:
    return UNKNOWN if amount.value is None else "≥" * amount.is_partial + write(amount.value)


def _as_row(journal: Journal, run: RunSummary) -> tuple[str, ...]:
    spent, nested = _with_nested(journal, run)
    outer = _outer_run(journal, run)
    remarks = (
        (run.outcome or UNKNOWN) if run.end else OUTSIDE_ANY_RUN if run.is_lone_call else "unfinished",
        outer and f"in {outer[:SHORT_ID]}",
        nested and f"{nested:,} nested",
        run.uncertain and "uncertain",
        run.imported_from is not None and "imported",
        run.cut_texts and f"{counted(run.cut_texts, 'text')} cut",
        not run.is_lone_call and run.pending_calls and f"{counted(run.pending_calls, 'call')} pending",
    )
    return (
        run.id[:SHORT_ID],
        tables.local_time(run.start),
        ("↳ " if outer else "") + (run.agent or UNKNOWN),
        ", ".join(remark for remark in remarks if isinstance(remark, str)),
        f"{run.turns:,}",
        duration((run.end - run.start) / 1e9) if run.end else UNKNOWN,
        _cell(spent.tokens, "{:,.0f}".format),
        _cell(spent.cost, dollars),
        ", ".join(run.flags),
        one_line(journal.question(run.id) or "", _QUESTION_COLUMNS),
    )


def _as_json(journal: Journal, run: RunSummary) -> dict[str, Any]:
    spent, nested = _with_nested(journal, run)
    return {
        "run_id": run.id,
        "trace_id": run.trace_id,
        "agent": run.agent,
        "conversation_id": run.conversation,
        "start": tables.iso_time(run.start),
        "end": tables.iso_time(run.end),
        "outcome": OUTSIDE_ANY_RUN if run.is_lone_call else run.outcome,
        "turns": run.turns,
        "pending_calls": run.pending_calls,
        "input_tokens": run.input_tokens,
        "output_tokens": run.output_tokens,
        "cost_usd": run.cost,
        "outermost_run_id": _outer_run(journal, run),
        "nested_runs": nested,
        "total_tokens": spent.tokens.value,
        "total_cost_usd": spent.cost.value,
        "flags": run.flags,
        "question": journal.question(run.id),
        "user_id": run.user,
        "tags": run.tags,
        "scores": run.scores,
        "uncertain": run.uncertain,
        "imported_from": run.imported_from,
        "cut_texts": run.cut_texts,
    }
