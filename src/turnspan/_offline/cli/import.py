"""`turnspan import`"""

import argparse
import dataclasses

from turnspan._offline.cli import options
from turnspan._offline.journal.importing.importer import RunImport, import_traces
from turnspan._offline.journal.importing.sources import parse_headers, source_of
from turnspan._offline.printing.tables import print_json
from turnspan._text.terminal import counted, one_line

_MOST_LISTED = 20
_RESULTS = {
    "imported": "imported",
    "extended": "added to",
    "unchanged": "imported before",
    "recorded_here": "already recorded in this journal",
    "absent": "left out: only its scores or verdicts are in the trace, so import the run first",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a trace file, or the base URL of a Tempo or Jaeger")
    parser.add_argument(
        "trace_ids", nargs="*", metavar="TRACE_ID", help="the traces to take (default: all in the file)"
    )
    parser.add_argument(
        "--header",
        action="append",
        default=[],
        metavar="'NAME: VALUE'",
        help="a header for the backend, such as a login; can be repeated",
    )
    options.add_journal(parser, writes=True)
    options.add_json(parser)


def main(arguments: argparse.Namespace) -> int:
    headers = parse_headers(arguments.header)
    source = source_of(arguments.source, arguments.trace_ids)
    runs = import_traces(source, headers, options.journal_directory(arguments), options.signing_key())
    if arguments.json:
        print_json({"source": source.name, "runs": [dataclasses.asdict(run) for run in runs]})
        return 0
    changed = [run for run in runs if run.result in ("imported", "extended")]
    listed = changed or runs
    for run in listed[:_MOST_LISTED]:
        print(one_line(_described(run), 300))
    if len(listed) > _MOST_LISTED:
        print(f"and {len(listed) - _MOST_LISTED:,} more; --json lists them")
    if not changed:
        print("Nothing new to import.")
        return 0
    total = f"Imported {counted(len(changed), 'run')}"
    if len(runs) > len(changed):
        total += f"; {counted(len(runs) - len(changed), 'other run')} added nothing"
    print(f"{total}. Next: turnspan show {changed[-1].id[:8]}")
    return 0


def _described(run: RunImport) -> str:
    facts = [_RESULTS[run.result]]
    if run.result != "absent":
        facts.append(counted(run.turns, "turn"))
    if run.added_scores:
        facts.append(counted(run.added_scores, "new score"))
    if run.cut_texts:
        facts.append(f"{counted(run.cut_texts, 'text')} cut on the way")
    if run.left_out_calls:
        facts.append(f"{counted(run.left_out_calls, 'call')} left out for coming apart from their turn")
    if run.partial and run.result != "recorded_here":
        facts.append("partial: import it again when the backend has the rest")
    return f"{run.id[:8]} {run.agent or ''}".rstrip() + f": {', '.join(facts)}"
