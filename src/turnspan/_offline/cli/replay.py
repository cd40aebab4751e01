"""`turnspan replay`"""

import argparse
import atexit
import os
import sys
import threading
import traceback
from typing import Any

from turnspan._base.errors import ProgramError, UsageError
from turnspan._base.naming import program_name
from turnspan._offline.cli import commands, options
from turnspan._offline.cli.diff import add_ignore
from turnspan._offline.cli.program import Program, without_our_frames
from turnspan._offline.cli.run import add_program_arguments, settings_from
from turnspan._offline.diff.text import Ignoring
from turnspan._offline.replay import session
from turnspan._offline.replay.new_runs import NewRuns
from turnspan._offline.replay.player import Player
from turnspan._offline.replay.selection import Recordings
from turnspan._offline.replay.verdict import Halt, Refusal, describe, summarise, summarise_live
from turnspan._process import lifecycle

# How long a program gets to unwind. It may catch everything, or wait for a thread that was halted.
_GRACE_SECONDS = 3.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help=options.RUN_HELP)
    _add_options(parser)
    parser.set_defaults(print_help=parser.print_help)


def _add_options(parser: argparse.ArgumentParser) -> None:
    parser.usage = "turnspan replay RUN [OPTIONS] (SCRIPT | -m MODULE) [ARGS ...]"
    options.add_journal(parser)
    add_ignore(parser)
    parser.add_argument(
        "--allow-unwrapped", action="store_true", help="let tools that are not wrapped really run"
    )
    parser.add_argument(
        "--live", action="store_true", help="ask the real model from the first request that differs"
    )
    add_program_arguments(parser)


def _read_options_after_run(arguments: argparse.Namespace) -> None:
    """Parse the options that follow RUN, which argparse has taken for the program's."""
    parser = argparse.ArgumentParser("turnspan replay", allow_abbrev=False)
    _add_options(parser)
    parser.print_help = arguments.print_help  # type: ignore[method-assign]
    parser.parse_args(arguments.program, arguments)


def main(arguments: argparse.Namespace) -> int:
    _read_options_after_run(arguments)
    ignoring = Ignoring(arguments.ignore or ())
    command = commands.resolve(arguments.program, is_module=arguments.is_module)
    if command.needs_own_process:
        raise UsageError("Python's options go first: `python OPTIONS -m turnspan replay ...`.")
    program = Program(command.words, is_module=command.is_module)
    with options.open_journal(arguments) as journal:
        recordings = Recordings(journal, arguments.run, program_name())
        kept = NewRuns(journal, options.signing_key(), options.warn) if arguments.live else None
    player = Player(recordings, ignoring, allow_unwrapped=arguments.allow_unwrapped, live=arguments.live)
    lifecycle._given.update(settings_from(arguments))
    # Never undone: the program's exit handlers must not reach a model or a tool either.
    session.begin(player, kept)
    ending = _Ending(player, kept)
    status: Any = None
    try:
        program.run()
    except SystemExit as leaving:
        status = leaving.code
    except ProgramError as carrier:
        if isinstance(error := carrier.args[0], KeyboardInterrupt):
            raise error from None
        if not _is_halt(error):
            traceback.print_exception(without_our_frames(error))
            status = 1
    threading._shutdown()  # type: ignore[attr-defined]  # waits for its threads, as Python does at exit
    session.conclude(player)
    return ending.tell(status)


def _is_halt(error: BaseException | None) -> bool:
    return isinstance(error, Halt) or (isinstance(error, BaseExceptionGroup) and bool(error.subgroup(Halt)))


class _Ending:
    """Tells how the replay went, once, even if the program will not stop."""

    def __init__(self, player: Player, kept: NewRuns | None) -> None:
        self._player, self._kept = player, kept
        if kept is not None:
            atexit.register(kept.close)  # after Ctrl-C, nothing is told
        self._halted, self._told = threading.Event(), threading.Lock()
        player.on_halt = self._halted.set
        threading.Thread(target=self._watch, name="turnspan-replay", daemon=True).start()
        usual = threading.excepthook
        threading.excepthook = lambda raised: None if _is_halt(raised.exc_value) else usual(raised)
        self._process, self._leave = os.getpid(), os._exit
        os._exit = self._exit  # type: ignore[assignment]

    def _exit(self, status: int) -> None:
        """Stand in for `os._exit`, so that a program that leaves that way is still checked."""
        if os.getpid() == self._process and not self._told.locked():
            session.conclude(self._player)
            status = self.tell(status)
        self._leave(status)

    def _watch(self) -> None:
        self._halted.wait()
        threading.Event().wait(_GRACE_SECONDS)
        if not self._told.locked():
            self._leave(self.tell(None))

    def tell(self, status: Any) -> int:
        """Print how the replay went, and return the exit status."""
        self._told.acquire()
        player, wanted = self._player, self._player.recordings.wanted
        if player.trouble is None or player.came_after:
            tries = (run for run in player.new_runs if player.original_of(run.id) == wanted.run.id)
            code, lines = 0, [summarise_live(wanted, next(tries, None)) if player.live else summarise(wanted)]
            if player.trouble is not None:
                lines += ["The program was stopped later on:", describe(player.trouble, wanted)]
            elif status not in (None, 0):
                lines.append(f"The program itself exited with {status!r}.")
        elif isinstance(player.trouble, Refusal):
            code, lines = 2, [f"turnspan replay: {describe(player.trouble, wanted)}"]
        else:
            code, lines = 1, [describe(player.trouble, wanted)]
        if self._kept is not None:
            self._kept.close()
            for new in filter(lambda new: player.original_of(new) == wanted.run.id, self._kept.ids):
                lines += ["", f"The new run is recorded: turnspan diff {wanted.run.id[:8]} {new[:8]}"]
        if not sys.stdout.closed:
            sys.stdout.flush()
        print(*lines, sep="\n", file=sys.__stderr__, flush=True)
        return code
