"""`turnspan run`: trace a program in this very process, so that it has the same streams and signals."""

import argparse
import os
import signal
import sys
from collections.abc import Iterable
from typing import Any, NoReturn

from turnspan import _settings
from turnspan._base.errors import UsageError
from turnspan._integrations import children
from turnspan._integrations.inheritance import add_to_environment
from turnspan._offline.cli import commands
from turnspan._offline.cli.program import Program
from turnspan._process import child
from turnspan._process.lifecycle import given_settings, instrument, uninstrument
from turnspan._runs import active, silence
from turnspan._wrap import targets

_TARGET_HELP = {
    "agent": "a function whose every call is one run",
    "tool": "a tool, or one dispatcher of tools",
    "tools": "a dict or list of tools",
    "llm": "a function that takes a prompt and gives the model's reply",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "turnspan run [OPTIONS] (SCRIPT | COMMAND | -m MODULE) [ARGS ...]"
    parser.add_argument(
        "--subprocesses", action="store_true", help="also trace the Python programs that it starts"
    )
    add_program_arguments(parser)


def add_program_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "A TARGET is pkg.mod:Class.method, or a bare name in the script. Target options can be repeated, "
        "and each option is also a variable, such as TURNSPAN_AGENT."
    )
    add_wrapping(parser, targets.ROLES)
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    parser.add_argument(
        "program", nargs=argparse.REMAINDER, metavar="SCRIPT", help="the program and its arguments"
    )


def add_wrapping(parser: argparse.ArgumentParser, roles: Iterable[str]) -> None:
    for role in roles:
        parser.add_argument(f"--{role}", action="append", metavar="TARGET", help=_TARGET_HELP[role])
    parser.add_argument(
        "--guard", metavar="LIMITS", help="limits to enforce, such as max_turns=20,max_cost_usd=0.5"
    )
    parser.add_argument("--policy", metavar="FILE", help="permissions, rules and limits, in a TOML file")


def settings_from(arguments: argparse.Namespace) -> dict[str, Any]:
    chosen = {role: ",".join(targets) for role in _TARGET_HELP if (targets := getattr(arguments, role))}
    if arguments.guard is not None:
        chosen["guard"] = arguments.guard
    for name, value in chosen.items():
        _settings.read(name, value, f"--{name}")
    if arguments.policy is not None:  # a child may start in another folder
        chosen["policy"] = str(_settings.read("policy", arguments.policy, "--policy").path)
    return chosen  # as text, which any child process can be given


def main(arguments: argparse.Namespace) -> int:
    variable = _settings.variable("subprocesses")
    switch = os.environ.get(variable, "").strip(" '\"") or False
    is_followed = arguments.subprocesses or _settings.read("subprocesses", switch, variable)
    command = commands.resolve(
        arguments.program, is_module=arguments.is_module, follows_subprocesses=is_followed
    )
    if command.needs_own_process:
        _become(command.words, arguments)
    program = Program(command.words, is_module=command.is_module)
    _instrument(arguments)
    silence.warn_at_exit()
    try:
        program.run()
    except BaseException as error:
        if not isinstance(error, SystemExit) or error.code:
            silence.suppress_no_calls_warning()
        raise
    return 0


def _instrument(arguments: argparse.Namespace) -> None:
    settings = settings_from(arguments)
    if arguments.subprocesses:
        settings["subprocesses"] = True
    instrument(**{**child.inherited_settings(), **settings})


def _become(words: list[str], arguments: argparse.Namespace) -> NoReturn:
    """Replace this process with a command, whose Python programs find the settings in their environment."""
    sys.path.insert(0, os.getcwd())
    for word in words[1:]:
        if word.endswith(".py") and os.path.isfile(word):  # settings may name the modules beside it
            sys.path.insert(0, os.path.dirname(os.path.realpath(word)))
            targets.script_aliases.add(os.path.basename(word).removesuffix(".py"))
            targets.script_file = word
            break
    targets.script_aliases.add("__main__")
    _instrument(arguments)
    assert active.runtime is not None
    inheritance = children.Parent(active.runtime, given_settings()).for_program()
    targets.suppress_target_warnings()
    uninstrument()
    if inheritance is not None:
        add_to_environment(os.environ, inheritance._replace(program_name="agent", script=None))
    for name in ("SIGPIPE", "SIGXFSZ"):  # Python ignores them, which the command would inherit
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_DFL)
    try:
        os.execv(words[0], words)
    except OSError as error:
        raise UsageError(f"Cannot run {words[0]}: {error.strerror}.") from None
