"""`turnspan export`"""

import argparse
import contextlib
import os
import shlex
import sys
from pathlib import Path

from turnspan._base.errors import UsageError
from turnspan._deliver.journal import layout
from turnspan._deliver.otlp import targets, undelivered
from turnspan._deliver.otlp.client import OtlpClient
from turnspan._offline.cli import options
from turnspan._offline.export.journal_sender import JournalSender, SendResult
from turnspan._offline.export.undelivered_sender import UndeliveredSender
from turnspan._offline.journal.extract import extract
from turnspan._offline.journal.proof import write_proof
from turnspan._offline.journal.reader import Journal
from turnspan._offline.printing.tables import print_json
from turnspan._text.fit import DEFAULT_BYTES
from turnspan._text.terminal import counted, harmless


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs", nargs="*", metavar="RUN", help=f"{options.RUN_HELP} (default: all that has not arrived)"
    )
    parser.add_argument("--again", action="store_true", help="also send what has arrived, live or by export")
    parser.add_argument(
        "--to",
        metavar="DIR",
        help="send nothing, and copy the named runs into a small journal in this folder",
    )
    parser.add_argument(
        "--proof",
        action="store_true",
        help="with --to, show an auditor only these runs, in a copy that the journal's heads and key verify",
    )
    options.add_journal(parser)
    options.add_json(parser)


def main(arguments: argparse.Namespace) -> int:
    return _send(arguments) if arguments.to is None and not arguments.proof else _copy(arguments)


def _copy(arguments: argparse.Namespace) -> int:
    if not arguments.runs or not arguments.to:
        raise UsageError("name the runs and the folder, as in `turnspan export last --to tests/bad_run`")
    if arguments.again:
        raise UsageError("--again is for sending to an endpoint, so it does not go with --to")
    target = Path(os.path.expanduser(arguments.to))
    with options.open_journal(arguments) as journal:
        run_ids = journal.with_nested(map(journal.find, arguments.runs))
        if arguments.proof:
            return _prove(arguments, journal, run_ids, target)
        copied = extract(journal, run_ids, target)
    there = [run_id for run_id in run_ids if run_id not in copied]
    if arguments.json:
        print_json({"to": str(target), "copied": copied, "already_there": there})
    else:
        already = f" It already had {counted(len(there), 'run')} of those asked for." if there else ""
        print(harmless(f"Copied {counted(len(copied), 'run')} to {target}.{already}"))
    return 0


def _prove(arguments: argparse.Namespace, journal: Journal, run_ids: list[str], target: Path) -> int:
    result = write_proof(journal, run_ids, target, options.signing_key())
    processes = filter(None, map(journal.process, journal.index.segments))
    resource = sorted({name for process in processes for name in process.resource})
    if arguments.json:
        print_json({"to": str(target), "runs": run_ids, "blank_records": result.blanks, "resource": resource})
        return 0
    check = f"turnspan verify --journal {shlex.quote(str(target))} --head HASH"
    if journal.signers():
        is_open = any(note.kind == "open" for note in result.notes)
        check += " --public-key FILE" + (" --allow-open" if is_open else "")
    blank = counted(result.blanks, "other record")
    print(harmless(f"Wrote a proof of {counted(len(run_ids), 'run')} to {target}, with {blank} blank."))
    print(
        harmless(f"Its headers show each process's packages and resource: {', '.join(resource) or 'none'}.")
    )
    print(harmless(f"The auditor checks it against what they hold already: {check}"))
    return 0


def _send_everything_due(arguments: argparse.Namespace, endpoint: str, backend: OtlpClient) -> SendResult:
    """Send the spans that programs kept on disk, and then what only the journal has."""
    outcome, folders = SendResult(), options.journal_folders(arguments)
    # A folder that holds no journal is an error, unless programs have kept undelivered spans there.
    has_journal = bool(arguments.runs) or any(map(layout.has_segments, folders))
    if not (has_journal or undelivered.has_folder(folders)):
        layout.check_folders(folders)
    receipts = undelivered.Receipts(folders[0], endpoint)
    arrived = set() if arguments.runs or arguments.again else receipts.read(folders)
    sender = UndeliveredSender(backend, outcome, arrived, options.warn)
    for path in [] if arguments.runs else undelivered.waiting_files(folders):
        if outcome.delivered and (sent := sender.send(path)) and has_journal:
            receipts.add(sent)
    if has_journal and outcome.delivered:
        content_budget = int(options.setting("content_budget") or DEFAULT_BYTES)
        with options.open_journal(arguments) as journal:
            exporter = JournalSender(journal, backend, outcome, arrived, content_budget, options.warn)
            if arguments.runs:
                exporter.send_runs(dict.fromkeys(map(journal.find, arguments.runs)), receipts)
            else:
                exporter.send_new(endpoint, again=arguments.again)
                outcome.has_unreadable_files |= bool(journal.warnings)
    return outcome


def _send(arguments: argparse.Namespace) -> int:
    endpoint = targets.endpoint()
    if endpoint is None:
        raise UsageError("there is nowhere to send to; set OTEL_EXPORTER_OTLP_ENDPOINT, or give --to DIR")
    with contextlib.closing(OtlpClient("traces", gives_up=True)) as backend:
        outcome = _send_everything_due(arguments, endpoint, backend)
    rejected, why = outcome.refused, outcome.why
    complete = outcome.delivered and not (outcome.damaged or rejected or outcome.has_unreadable_files)
    if arguments.json:
        print_json({"spans": outcome.spans, "damaged_records": outcome.damaged, "complete": complete})
    elif outcome.spans or not complete:
        print(f"Sent {counted(outcome.spans, 'span')}.")
    else:
        print("Nothing new to send.")
    if outcome.has_imported_runs:
        print("Left out the imported runs, which came from a backend.", file=sys.stderr)
    if outcome.has_retests:
        print("Left out the runs that retests made, which no backend gets.", file=sys.stderr)
    if outcome.damaged:
        print(
            f"Left out {counted(outcome.damaged, 'damaged record')}; see `turnspan verify`.", file=sys.stderr
        )
    if rejected:
        print(
            f"The endpoint refused {counted(rejected, 'span')} ({why}). --again resends the journal.",
            file=sys.stderr,
        )
    if not outcome.delivered:
        advice = "`turnspan doctor` tests it" + (
            "" if arguments.runs else ", and the next export goes on from here"
        )
        print(f"The endpoint did not take the rest ({why}). {advice}.", file=sys.stderr)
    return 0 if complete else 1
