"""`turnspan retest`"""

import argparse
import os
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import closing, redirect_stdout
from typing import TextIO

from turnspan._base.errors import UsageError
from turnspan._base.patching import Patches
from turnspan._offline.cli import options
from turnspan._offline.cli.diff import add_ignore
from turnspan._offline.cli.run import add_wrapping, settings_from
from turnspan._offline.journal.conversations import Conversations
from turnspan._offline.journal.family import cost_with_nested
from turnspan._offline.journal.reader import Journal
from turnspan._offline.printing import tables
from turnspan._offline.replay.new_runs import NewRuns, silence_providers
from turnspan._offline.replay.verdict import Halt
from turnspan._offline.retest import summary
from turnspan._offline.retest.function import AgentFunction, pose_as
from turnspan._offline.retest.players import BetweenTries
from turnspan._offline.retest.tries import GRACE_SECONDS, IgnoringSuffix, Retest, Try
from turnspan._offline.testing.sink_override import SinkOverride
from turnspan._process import lifecycle
from turnspan._runs import active
from turnspan._text.terminal import counted, dollars

_exit = os._exit  # the real one, which the program is kept from


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "With a colon, as in pkg.mod:lookup, --tool and --agent name a target to wrap."
    parser.add_argument("function", metavar="FUNCTION", help="pkg.mod:name, which is given each question")
    purpose = f"{options.RUN_HELP} (default: every run that passes the filters)"
    parser.add_argument("runs", nargs="*", metavar="RUN", help=purpose)
    purpose = "try each run N times; above 1, the model answers every request (default: 1)"
    parser.add_argument("--repeat", type=options.whole_number, default=1, metavar="N", help=purpose)
    purpose = "let tools that are not wrapped really run"
    parser.add_argument("--allow-unwrapped", action="store_true", help=purpose)
    options.add_journal(parser)
    options.add_json(parser)
    add_ignore(parser)
    add_wrapping(parser, ("tools", "llm"))
    options.add_filters(parser, action=_FilterOrTarget)
    parser.set_defaults(agent_targets=[], tool_targets=[])


class _FilterOrTarget(argparse.Action):
    def __call__(self, parser: object, given: argparse.Namespace, value: object, *_: object) -> None:
        if re.fullmatch(r"[\w.]+:[\w.]+(,.+)?", str(value)):
            getattr(given, f"{self.dest}_targets").append(value)
        else:
            setattr(given, self.dest, value)


def main(arguments: argparse.Namespace) -> int:
    module, _, name = arguments.function.partition(":")
    if not all(word.isidentifier() for word in f"{module}.{name}".split(".")) or module.endswith(".py"):
        raise UsageError(f"{arguments.function!r} is not pkg.mod:name, such as agent:solve for agent.py")
    if not arguments.repeat:
        raise UsageError("--repeat must be 1 or more")
    ignoring = IgnoringSuffix(arguments.ignore or ())
    pose_as(module)
    wrapping = {"agent": arguments.agent_targets, "tool": arguments.tool_targets}
    for role in ("tools", "llm"):
        wrapping[role] = [each if ":" in each else f"{module}:{each}" for each in vars(arguments)[role] or ()]
    settings = settings_from(argparse.Namespace(**vars(arguments) | wrapping))
    tries: list[Try] = []
    status = 2
    with options.open_journal(arguments) as journal, _take_stdout() as stdout:
        selected = _select(journal, arguments)
        with closing(NewRuns(journal, options.signing_key(), options.warn)) as kept:
            _announce(selected, arguments.repeat)
            lifecycle._given.update(settings)
            _take_over_process()
            function = AgentFunction(arguments.function)
            for role in ("agent", "tool"):
                if (word := vars(arguments)[role]) and hasattr(sys.modules[module], word):
                    options.warn(f"--{role} {word} only selects runs. To wrap it, say {module}:{word}.")
            retest = Retest(
                journal, function, kept, ignoring, arguments.allow_unwrapped, arguments.repeat > 1
            )
            total = len(selected) * arguments.repeat
            try:
                for tried in _try_all(retest, selected, arguments.repeat):
                    tries.append(tried)
                    run = tried.old.id[: tables.SHORT_ID]
                    print(f"{len(tries)}/{total} {run} {tried.verdict}", file=sys.__stderr__, flush=True)
            except KeyboardInterrupt:
                print(f"\nInterrupted after {len(tries)} of {total} tries.", file=sys.__stderr__)
                status = 130
        print(file=sys.__stderr__, flush=True)
        print(*summary.lines(tries), sep="\n", file=sys.__stderr__ if arguments.json else stdout, flush=True)
        if arguments.json:
            with redirect_stdout(stdout):
                tables.print_json_array(map(summary.as_json, tries))
    if status != 130:
        verdicts = {tried.verdict for tried in tries}
        status = 1 if "differs" in verdicts else 0 if verdicts == {"same"} else 2
    leaving = threading.Timer(GRACE_SECONDS, _exit, [status])  # the program's threads may never end
    leaving.daemon = True
    leaving.start()
    return status


def _select(journal: Journal, arguments: argparse.Namespace) -> dict[str, float | None]:
    """Return the outermost run of each one that is selected, with what it cost."""
    selection = options.selection_unless_named(arguments)
    passing = (run.id for run in journal.summaries(selection) if not run.is_lone_call)
    found = map(journal.outermost, map(journal.find, arguments.runs) if arguments.runs else passing)
    if not (selected := {run_id: cost_with_nested(journal, run_id) for run_id in dict.fromkeys(found)}):
        filters = ", ".join(selection.in_words())
        raise UsageError("there is no run to try" + (filters and f" with {filters}"))
    return selected


def _announce(selected: dict[str, float | None], repeat: int) -> None:
    costs = [cost for cost in selected.values() if cost is not None]
    times = f", {repeat} times each" if repeat > 1 else ""
    least = "at least " if len(costs) < len(selected) else ""
    cost = f"that cost {least}{dollars(sum(costs))}" if costs else "the cost was unknown"
    print(f"Trying {counted(len(selected), 'run')}{times}. When recorded, {cost}.", file=sys.stderr)


def _try_all(retest: Retest, selected: dict[str, float | None], repeat: int) -> Iterator[Try]:
    conversations = map(Conversations(retest.journal).runs_with, selected)
    for run_ids in {run_ids[0]: run_ids for run_ids in conversations}.values():
        outermost = list(dict.fromkeys(map(retest.journal.outermost, run_ids)))
        for _ in range(repeat):
            yield from retest.conversation(outermost, selected)


def _take_stdout() -> TextIO:
    """Return the real stdout, and send to stderr whatever else is written there, even by a subprocess."""
    real = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors="backslashreplace")
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    return real


def _take_over_process() -> None:
    """Never undone: the program's threads and exit handlers must not reach a tool or a backend either."""
    active.replayer = BetweenTries()
    SinkOverride(lambda _: [])
    silence_providers(Patches())
    process, usual = os.getpid(), threading.excepthook
    threading.excepthook = lambda raised: None if raised.exc_type is Halt else usual(raised)
    os._exit = lambda status: sys.exit(status) if os.getpid() == process else _exit(status)
