"""The `turnspan` command. Each subcommand is a module with `add_arguments` and `main`."""

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence

from turnspan._base.errors import ProgramError, UsageError
from turnspan._base.version import VERSION
from turnspan._text.terminal import harmless

COMMANDS = {
    "run": "trace a Python program without changing it",
    "doctor": "show the settings in force and test the OTLP endpoint",
    "runs": "list the runs in the journal",
    "show": "print one run, turn by turn",
    "search": "find turns by their text",
    "stats": "sum up errors, latency and cost",
    "profile": "show where the money and the time went, and why the cache missed",
    "score": "give a run a score, such as a user's feedback",
    "verify": "check that the journal is intact",
    "import": "bring runs from Tempo, Jaeger or a trace file into the journal",
    "export": "send the journal to the OTLP endpoint",
    "prune": "drop old journal segments, leaving the rest verifiable",
    "erase": "erase the runs of a user or a conversation, leaving the rest verifiable",
    "audit": "rank runs for review and name the most suspect turn of each",
    "diff": "find where two runs part",
    "replay": "run a program again on a run's recorded replies",
    "retest": "try a changed agent on recorded runs, with a live model and recorded tools",
    "report": "write runs as one self-contained HTML file",
}
_RUNS_A_PROGRAM = ("run", "replay")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the subcommand that `argv` names, and return the exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="turnspan",
        description="Trace ReAct agents turn by turn, and review what they did.",
        epilog="Exit 0: fine. 1: the thing checked is wrong. 2: the call is wrong.",
    )
    parser.add_argument("--version", action="version", version=f"turnspan {VERSION}")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        subparser = subparsers.add_parser(
            name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.", allow_abbrev=False
        )
        # Only the chosen command is imported, so `run` brings nothing else into the program.
        if words[:1] == [name]:
            command = importlib.import_module(f"{__name__}.{name}")
            command.add_arguments(subparser)
    if words and words[0] in COMMANDS and words[0] not in _RUNS_A_PROGRAM and "--" not in words:
        # Runs may stand on either side of an option. A program's own arguments must keep their order.
        named = argparse.Namespace(command=words[0])
        arguments = subparsers.choices[words[0]].parse_intermixed_args(words[1:], named)
    else:
        arguments = parser.parse_args(words)
    if arguments.command not in _RUNS_A_PROGRAM and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return command.main(arguments)  # type: ignore[no-any-return]
    except ProgramError as carrier:
        from turnspan._offline.cli.program import as_uncaught

        uncaught = as_uncaught(carrier)
    except UsageError as error:
        print(f"turnspan {arguments.command}: {harmless(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader, such as `head`, has left. This keeps the flush at exit quiet too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    raise uncaught
