"""`turnspan export`"""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from opentelemetry.sdk.trace import ReadableSpan

from turnspan._cli import options
from turnspan._errors import UsageError
from turnspan._export import batches, otlp
from turnspan._export.client import OtlpClient, cause
from turnspan._export.journal_sender import JournalSender
from turnspan._journal.extract import extract
from turnspan._render.printing import print_json
from turnspan._text import budget
from turnspan._text.terminal import counted, harmless


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs", nargs="*", metavar="RUN", help=f"{options.RUN_HELP} (default: all that was not sent before)"
    )
    parser.add_argument("--again", action="store_true", help="also send what an earlier export sent")
    parser.add_argument(
        "--to",
        metavar="DIR",
        help="send nothing, and copy the named runs into a small journal in this folder",
    )
    options.add_journal(parser)
    options.add_json(parser)


def main(arguments: argparse.Namespace) -> int:
    return _send(arguments) if arguments.to is None else _copy(arguments)


def _copy(arguments: argparse.Namespace) -> int:
    if not arguments.runs or not arguments.to:
        raise UsageError("name the runs and the folder, as in `turnspan export last --to tests/bad_run`")
    if arguments.again:
        raise UsageError("--again is for sending to an endpoint, so it does not go with --to")
    target = Path(os.path.expanduser(arguments.to))
    with options.open_journal(arguments) as journal:
        run_ids = journal.with_nested(map(journal.find, arguments.runs))
        copied = extract(journal, run_ids, target)
    there = [run_id for run_id in run_ids if run_id not in copied]
    if arguments.json:
        print_json({"to": str(target), "copied": copied, "already_there": there})
    else:
        already = f" It already had {counted(len(there), 'run')} of those asked for." if there else ""
        print(harmless(f"Copied {counted(len(copied), 'run')} to {target}.{already}"))
    return 0


def _send(arguments: argparse.Namespace) -> int:
    endpoint = otlp.endpoint()
    if endpoint is None:
        raise UsageError("there is nowhere to send to; set OTEL_EXPORTER_OTLP_ENDPOINT, or give --to DIR")
    content_budget = int(options.setting("content_budget") or budget.DEFAULT_BYTES)
    with options.open_journal(arguments) as journal:
        run_ids = dict.fromkeys(map(journal.find, arguments.runs))
        backend = OtlpClient("traces", gives_up=True)
        rejected, why = 0, ""

        def send(spans: Sequence[ReadableSpan]) -> bool:
            """Send the spans. Those that the backend will never take are counted, and passed over."""
            nonlocal rejected, why
            passed_over = 0
            for batch in batches.split(spans):
                for count, response in backend.send_spans(batch):
                    if response.kind != "accepted":
                        why = cause(response)
                        if response.kind not in ("rejected", "too_large"):
                            return False
                        passed_over += response.lost(count)
            rejected += passed_over
            return True

        exporter = JournalSender(journal, send, content_budget, options.warn)
        try:
            if run_ids:
                outcome = exporter.send_runs(run_ids)
            else:
                outcome = exporter.send_new(endpoint, again=arguments.again)
        finally:
            backend.close()
        # A file that could not be read was not sent either.
        complete = outcome.delivered and not outcome.damaged and (bool(run_ids) or not journal.warnings)
    outcome.spans -= rejected
    complete = complete and not rejected
    if arguments.json:
        print_json({"spans": outcome.spans, "damaged_records": outcome.damaged, "complete": complete})
    elif outcome.spans or not complete:
        print(f"Sent {counted(outcome.spans, 'span')}.")
    else:
        print("Nothing new to send.")
    if outcome.has_imported_runs:
        print("Left out the imported runs, which came from a backend.", file=sys.stderr)
    if outcome.damaged:
        print(
            f"Left out {counted(outcome.damaged, 'damaged record')}; see `turnspan verify`.", file=sys.stderr
        )
    if rejected:
        print(
            f"The endpoint refused {counted(rejected, 'span')} ({why}). --again resends all.", file=sys.stderr
        )
    if not outcome.delivered:
        advice = "`turnspan doctor` tests it" + ("" if run_ids else ", and the next export goes on from here")
        print(f"The endpoint did not take the rest ({why}). {advice}.", file=sys.stderr)
    return 0 if complete else 1
