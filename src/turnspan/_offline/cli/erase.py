"""`turnspan erase`"""

import argparse
from collections.abc import Iterable

from turnspan._base.errors import UsageError
from turnspan._deliver.journal import layout
from turnspan._deliver.otlp import undelivered
from turnspan._model import names
from turnspan._model.values import WITHHELD
from turnspan._offline.cli import options
from turnspan._offline.journal.erase import Erasure
from turnspan._offline.journal.erased_runs import Wanted
from turnspan._offline.journal.tree_lock import locked
from turnspan._offline.printing.progress import show_progress
from turnspan._offline.printing.tables import local_time, print_json
from turnspan._text.redact import KINDS, MASK, Redactor
from turnspan._text.sanitizer import Sanitizer
from turnspan._text.terminal import counted, harmless

_SHORTEST_RUN_ID = 6


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="*", type=_run_id, metavar="RUN", help="a run's id, or its start")
    for flag in ("user", "conversation"):
        purpose = f"only this {flag}'s runs; can be repeated"
        parser.add_argument(f"--{flag}", action="append", default=[], type=_id, metavar="ID", help=purpose)
    parser.add_argument("--dry-run", action="store_true", help="list the runs, and erase nothing")
    options.add_journal(parser)
    options.add_json(parser)


def _id(word: str) -> str:
    if not word.strip():
        raise argparse.ArgumentTypeError("the id is empty")
    return options.text(word)


def _run_id(word: str) -> str:
    # Not `last`: after an interruption, the same command would erase another run.
    if len(start := _id(word).strip().lower()) < _SHORTEST_RUN_ID:
        raise argparse.ArgumentTypeError(
            f"give {_SHORTEST_RUN_ID} or more characters of the id, not {word!r}"
        )
    return start


def _tells_apart(sanitizer: Sanitizer, typed: str) -> bool:
    """False if redaction gives another id the same form as this one."""
    stored = sanitizer.text(typed)
    near = (typed[:at] + _another(each) + typed[at + 1 :] for at, each in enumerate(typed) if each.isalnum())
    return MASK not in stored and WITHHELD not in stored and stored not in map(sanitizer.text, near)


def _another(character: str) -> str:
    pair = "01" if character.isdigit() else "AB" if character.isupper() else "ab"
    return pair[character == pair[0]]


def _wanted(arguments: argparse.Namespace) -> Wanted:
    if not (arguments.runs or arguments.user or arguments.conversation):
        raise UsageError("say what to erase: a RUN, --user ID or --conversation ID")
    typed_ids = {names.USER_ID: arguments.user, names.CONVERSATION_ID: arguments.conversation}
    exact: dict[str, set[str]] = {name: set() for name in typed_ids}
    masked: dict[str, set[str]] = {name: set() for name in typed_ids}
    # The program may have been given other settings than this command.
    for sanitizer in (options.sanitizer(), Sanitizer(None), Sanitizer(Redactor(KINDS, (), None))):
        for name, ids in typed_ids.items():
            for typed in ids:
                (exact if _tells_apart(sanitizer, typed) else masked)[name].add(sanitizer.identifier(typed))
    for name, ids in typed_ids.items():
        if ids and not exact[name]:
            raise UsageError(f"{ids[0]!r} stands for anybody's id; give the id as it was before redaction")
    return Wanted(arguments.runs, exact[names.USER_ID], exact[names.CONVERSATION_ID], masked)


def _some(run_ids: Iterable[str]) -> str:
    first = sorted(run_ids)
    return ", ".join(first[:10]) + (f" and {len(first) - 10} more, which --json lists" if first[10:] else "")


def main(arguments: argparse.Namespace) -> int:
    wanted, folders = _wanted(arguments), options.journal_folders(arguments)
    layout.check_folders([folder for folder in folders if not undelivered.has_folder(folder)])
    with locked(folders):
        erasure = Erasure(folders, wanted, options.signing_key(), show_progress)
        if arguments.dry_run:
            erasure.problems += erasure.undelivered.problems
        else:
            erasure.carry_out()
    left = list(dict.fromkeys(erasure.problems))
    if erasure.unfinished:  # what showed whose they are may be gone
        left.append(f"records of these runs remain, so erase them by their ids: {_some(erasure.unfinished)}")
    if erasure.waiting:
        left.append(
            f"a program may still be writing these runs, so erase again later: {_some(erasure.waiting)}"
        )
    if erasure.masked:
        left.append(
            "redaction made this id the same as other people's, so these runs were left. "
            f"Erase the right ones by their ids: {_some(erasure.masked)}"
        )
    for sentence in left:
        options.warn(sentence)
    if arguments.json:
        print_json(
            {
                "erased": not arguments.dry_run and bool(erasure.records or erasure.undelivered.spans),
                "runs": sorted(erasure.run_ids),
                "records": erasure.records,
                "undelivered_spans": erasure.undelivered.spans,
                "unfinished": sorted(erasure.unfinished),
                "waiting": sorted(erasure.waiting),
                "masked": sorted(erasure.masked),
                "quoted_in": sorted(erasure.quoting),
                "problems": left,
            }
        )
    else:
        print(*map(harmless, _summary(erasure, is_dry=arguments.dry_run, is_whole=not left)), sep="\n")
    return int(bool(left))


def _summary(erasure: Erasure, *, is_dry: bool, is_whole: bool) -> Iterable[str]:
    runs, spans = erasure.run_ids, erasure.undelivered.spans
    amount = counted(len(runs), "run") + (f" and {counted(spans, 'undelivered span')}" if spans else "")
    if is_dry and (runs or spans):
        for run_id in sorted(runs):
            run = erasure.runs.get(run_id)
            yield (
                f"{run_id}  {local_time(run.start)}  {run.user or ''}".rstrip()
                if run and run.start
                else run_id
            )
        yield f"Would erase {amount}."
    elif spans or (runs and (erasure.records or is_whole)):
        yield f"Erased what could be reached of {amount}." if erasure.problems else f"Erased {amount}."
    elif erasure.due and (is_dry or erasure.records):
        yield f"{'Would finish' if is_dry else 'Finished'} an earlier erasure. No other run matches."
    else:
        yield "No run matches, so nothing was erased." if is_whole else "Nothing was erased."
    if erasure.quoting:
        yield f"Their text may remain in runs that called them or came later: {_some(erasure.quoting)}"
