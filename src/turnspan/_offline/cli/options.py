"""The options that the journal's commands share."""

import argparse
import os
import re
import sys
import time
from datetime import datetime
from pathlib import Path
from typing import Any

from turnspan import _settings
from turnspan._base.errors import UsageError
from turnspan._deliver.journal.folders import as_list
from turnspan._model import names
from turnspan._model.scores import typed_score
from turnspan._offline.journal.reader import Journal
from turnspan._offline.journal.selection import EVERYTHING, Selection
from turnspan._offline.printing.progress import show_progress
from turnspan._text.redact import DEFAULT_KINDS, Redactor
from turnspan._text.sanitizer import Sanitizer
from turnspan._text.terminal import harmless

RUN_HELP = "the start of a run's id, or `last`"
TIME_HELP = "an age such as 30m, 12h or 7d, or an ISO date or time, local unless it has a zone"

_LISTS_PROMPTS = "`turnspan stats --by prompt` lists them"
_AGE = re.compile(r"(\d+(?:\.\d+)?) ?([smhdw])")
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


def add_journal(parser: argparse.ArgumentParser, *, writes: bool = False) -> None:
    several = "" if writes else ", read with all below it; can be repeated to read several"
    parser.add_argument(
        "--journal",
        action="append",
        metavar="DIR",
        help=f"the journal's folder{several} (default: TURNSPAN_JOURNAL, else {_settings.DEFAULT_JOURNAL})",
    )


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def add_limit(parser: argparse.ArgumentParser, things: str) -> None:
    parser.add_argument(
        "--limit",
        type=whole_number,
        default=20,
        metavar="N",
        help=f"the newest N {things}; 0 for all (default: 20)",
    )


def add_filters(parser: argparse.ArgumentParser, action: str | type[argparse.Action] = "store") -> None:
    """`action` takes `--agent` and `--tool`, which a command may also use for targets."""
    group = parser.add_argument_group("filters")
    group.add_argument("--conversation", type=text, metavar="ID", help="only this conversation")
    group.add_argument("--agent", action=action, type=text, metavar="NAME", help="only this agent")
    group.add_argument("--user", type=text, metavar="ID", help="only this user's runs")
    for flag, kind, metavar in (("tag", _tag, "KEY=VALUE"), ("score", _score, "NAME=VALUE")):
        purpose = f"only runs with this {flag}; can be repeated"
        group.add_argument(f"--{flag}", action="append", type=kind, metavar=metavar, help=purpose)
    group.add_argument("--prompt", type=_hash_start, metavar="HASH", help="only where this prompt was used")
    group.add_argument(
        "--tool", action=action, type=text, metavar="NAME", help="only where this tool was called"
    )
    group.add_argument("--flag", type=text, metavar="NAME", help="only where this rule fired")
    group.add_argument("--since", type=moment, metavar="TIME", help=f"only from this time: {TIME_HELP}")
    group.add_argument("--until", type=moment, metavar="TIME", help="only before this time")


def selection(arguments: argparse.Namespace) -> Selection:
    """Return the filters that `add_filters` took."""
    since, until = arguments.since, arguments.until
    if since is not None and until is not None and since >= until:
        raise UsageError("--since must be earlier than --until")
    flag = arguments.flag and arguments.flag.removeprefix(names.FLAG_PREFIX)
    return Selection(
        conversation=arguments.conversation,
        agent=arguments.agent,
        tool=arguments.tool,
        flag=flag,
        since=since,
        until=until,
        user=arguments.user,
        prompt=arguments.prompt,
        tags=tuple(arguments.tag or ()),
        scores=tuple(arguments.score or ()),
    )


def selection_unless_named(arguments: argparse.Namespace) -> Selection:
    """Return the filters of a command that also takes runs by name, and refuse both at once."""
    filters = selection(arguments)
    if arguments.runs and filters != EVERYTHING:
        raise UsageError("name runs or give filters, not both")
    return filters


def _hash_start(word: str) -> str:
    if not re.fullmatch("[0-9a-f]{1,64}", start := word.strip().lower()):
        raise argparse.ArgumentTypeError(f"{word!r} is not the start of a prompt's hash; {_LISTS_PROMPTS}")
    return start


def _pair(word: str, form: str) -> tuple[str, str]:
    key, equals, value = text(word).partition("=")
    if not key or not equals:
        raise argparse.ArgumentTypeError(f"{word!r} is not {form}")
    return key, value


def _tag(word: str) -> tuple[str, str]:
    key, value = _pair(word, "KEY=VALUE")
    return key.removeprefix(names.TAG_PREFIX), value


def _score(word: str) -> tuple[str, bool | float]:
    name, text = _pair(word, "NAME=VALUE")
    if (value := typed_score(text)) is None:
        raise argparse.ArgumentTypeError(f"the value in {word!r} is not true, false, pass, fail or a number")
    return name.removeprefix(names.SCORE_PREFIX), value


def setting(name: str) -> Any:
    """Read one `TURNSPAN_*` variable as a traced program would. A bad value in another stops nothing."""
    variable = _settings.variable(name)
    value = os.environ.get(variable, "").strip().strip("'\"")
    return _settings.read(name, value, variable) if value else None


def sanitizer() -> Sanitizer:
    """Return what redacts a command's own text, as the `TURNSPAN_*` variables say."""
    kinds, patterns = setting("redact"), setting("redact_patterns") or ()
    return Sanitizer(Redactor(DEFAULT_KINDS if kinds is None else kinds, patterns, setting("redactor")))


def journal_folders(arguments: argparse.Namespace) -> list[Path]:
    """Return the folders that a command reads."""
    # `off` stops recording. What was recorded before is still in the default place.
    given = [
        folder or setting("journal") or _settings.DEFAULT_JOURNAL for folder in arguments.journal or [""]
    ]
    return as_list([Path(os.path.expanduser(folder)) for folder in given])


def journal_directory(arguments: argparse.Namespace) -> Path:
    """Return the folder of a command that works on only one."""
    first, *others = journal_folders(arguments)
    if others:
        raise UsageError("this works on one folder, so give --journal once")
    return first


def warn(warning: str) -> None:
    """Print a warning on stderr."""
    print(f"turnspan: {harmless(warning)}", file=sys.stderr)


def open_journal(arguments: argparse.Namespace) -> Journal:
    """Open the command's journal, and warn on stderr of each file that is damaged or too new."""
    journal = Journal(journal_folders(arguments), show_progress)
    for warning in journal.warnings:
        warn(warning)
    if start := getattr(arguments, "prompt", None):
        found = journal.prompts_like(start)
        # A prompt that is followed may be yet to come.
        if len(found) > 1 or not (found or getattr(arguments, "follow", False)):
            journal.close()
            raise UsageError(f"--prompt {start} fits {len(found) or 'no'} prompts; {_LISTS_PROMPTS}")
    return journal


def signing_key() -> Path | None:
    """Return the key with which a command signs what it adds to the journal."""
    path: Path | None = setting("signing_key")
    return path


def text(word: str) -> str:
    try:
        word.encode()
    except UnicodeEncodeError:
        raise argparse.ArgumentTypeError(f"{word!a} is not valid in this terminal's encoding") from None
    return word


def moment(word: str) -> int:
    """Parse an age or an ISO time into nanoseconds since the epoch."""
    try:
        if age := _AGE.fullmatch(word.strip()):
            seconds = time.time() - float(age[1]) * _UNIT_SECONDS[age[2]]
        else:
            seconds = datetime.fromisoformat(word.strip()).timestamp()
    except (ValueError, OverflowError, OSError):
        raise argparse.ArgumentTypeError(f"{word!r} is not a time; give {TIME_HELP}") from None
    # SQLite's integers end in the year 2262.
    return round(min(max(seconds, 0), 9e9) * 1e6) * 1000


def whole_number(word: str) -> int:
    if not word.isdecimal():
        raise argparse.ArgumentTypeError(f"{word!r} is not a whole number of 0 or more")
    return min(int(word), sys.maxsize)
