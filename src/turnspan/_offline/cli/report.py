"""`turnspan report`"""

import argparse
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from turnspan._base.errors import UsageError
from turnspan._checks.policy_file import read_policy
from turnspan._deliver.journal import layout
from turnspan._deliver.journal.signing import PublicKey
from turnspan._model.recorded import RecordedRun, RunSource
from turnspan._offline.cli import options
from turnspan._offline.cli import verify as verify_command
from turnspan._offline.journal.conversations import Conversations
from turnspan._offline.journal.family import with_families
from turnspan._offline.journal.reader import Journal
from turnspan._offline.journal.selection import Selection
from turnspan._offline.printing.progress import show_progress
from turnspan._offline.printing.tables import iso_time
from turnspan._offline.report.checks import JournalChecks
from turnspan._offline.report.page import render
from turnspan._offline.report.transcripts import Transcripts
from turnspan._text.terminal import counted, harmless


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs",
        nargs="*",
        metavar="RUN",
        help=f"{options.RUN_HELP} (default: the newest that pass the filters)",
    )
    parser.add_argument("-o", "--output", required=True, metavar="FILE", help="the HTML file to write")
    parser.add_argument("--policy", metavar="FILE", help="also flag the turns that break this policy")
    options.add_limit(parser, "conversations, each whole, if no run is named")
    options.add_journal(parser)
    verify_command.add_checks(parser)
    options.add_filters(parser)


def main(arguments: argparse.Namespace) -> int:
    selection, output = options.selection_unless_named(arguments), Path(os.path.expanduser(arguments.output))
    _check_output(output)
    policy = None if arguments.policy is None else read_policy(arguments.policy)
    with options.open_journal(arguments) as journal:
        conversations = Conversations(journal)
        if arguments.runs:
            run_ids, scope = _named(journal, arguments.runs)
        else:
            run_ids, scope = _newest(journal, conversations, selection, arguments.limit)
        if policy is not None:
            scope += f" The policy {policy.path.name} was applied to the record."
        # After the journal is opened, so that the checks cover every record that the report shows.
        checked = JournalChecks(
            verify_command.checked(arguments),
            keys=[PublicKey(path).hex for path in arguments.public_key],
            heads=arguments.head,
            traces=[path.name for path in arguments.trace],
        )
        if checked.verification.proofs:
            scope += " The journal is a proof, which withholds the original's other runs."
        runs = with_families(journal, _load(journal, conversations.in_order(run_ids)))
        _write(output, render(runs, set(run_ids), Transcripts(conversations), checked, scope, policy))
    print(harmless(f"Wrote {output}. {scope}"))
    if not checked.verification.intact:
        print(f"{checked.headline}. The report says so; see `turnspan verify`.", file=sys.stderr)
        return 1
    return 0


def _named(journal: Journal, given: list[str]) -> tuple[list[str], str]:
    """Return the ids of the named runs and those nested in them, oldest first, and a sentence on that."""
    named = set(map(journal.find, given))
    run_ids = journal.with_nested(named)
    added = f", with {counted(len(run_ids) - len(named), 'nested run')}" if len(run_ids) > len(named) else ""
    retests = sum(map(journal.is_retest, named))
    total = counted(journal.count(), "run") + (f" and {counted(retests, 'retest')}" if retests else "")
    return run_ids, f"It holds {len(named) - retests:,} of the journal's {total}, chosen by name{added}."


def _newest(
    journal: Journal, conversations: Conversations, selection: Selection, limit: int
) -> tuple[list[str], str]:
    """Return the runs of the newest selected conversations, oldest first, and a sentence on that."""
    matching = conversations.selected(selection)
    if not matching:
        raise UsageError("no run passes these filters" if journal.count() else "the journal holds no run")
    chosen = matching[: limit or None]
    run_ids, total = journal.with_nested(run_id for runs in chosen for run_id in runs), journal.count()
    times = {"a start from": iso_time(selection.since), "a start before": iso_time(selection.until)}
    told = " and ".join([*selection.in_words(), *(f"{name} {time}" for name, time in times.items() if time)])
    noun = "conversation" if any(len(runs) > 1 for runs in matching) else "run"
    which = (
        f"every {noun}" if chosen == matching else f"the newest {len(chosen):,} of {len(matching):,} {noun}s"
    )
    where = f"with {told}, out of {total:,} in the journal" if told else "in the journal"
    if len(run_ids) == len(chosen) and noun == "run":
        return run_ids, f"It holds {which} {where}."
    where = f" with {told}" if told else ""
    return run_ids, f"It holds {which}{where}, each whole: {len(run_ids):,} of the journal's {total:,} runs."


def _load(source: RunSource, run_ids: list[str]) -> Iterator[RecordedRun]:
    with show_progress("Writing the report", len(run_ids)) as advance:
        for run_id in run_ids:
            try:
                run = source.run(run_id)
            except UsageError:
                continue  # its records are damaged, and the report names it as left out
            yield run
            advance(1)


def _check_output(output: Path) -> None:
    if output.is_dir():
        raise UsageError(f"{output} is a folder; give a file's name, such as {output / 'report.html'}")
    if not output.parent.is_dir():
        raise UsageError(f"cannot write {output}: there is no folder {output.parent}")
    if layout.segment_name(output.resolve().name):
        raise UsageError(f"{output} is named like a journal segment, and a report must not replace one")


def _write(output: Path, pieces: Iterable[str]) -> None:
    """Write the page. An earlier file stays until it is ready, and a new file is private like the journal."""
    try:
        with tempfile.TemporaryFile("w+", encoding="utf-8", newline="") as page:
            page.writelines(pieces)
            page.seek(0)
            descriptor = os.open(output, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
            with open(descriptor, "w", encoding="utf-8", newline="") as file:
                shutil.copyfileobj(page, file)
    except OSError as error:
        raise UsageError(f"cannot write {output}: {error.strerror}") from None
