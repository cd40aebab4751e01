"""Finding what the first word after `turnspan run` stands for: a script, a console script or Python."""

import os
import pkgutil
import re
import shutil
import sys
import sysconfig
from typing import NamedTuple

from turnspan._base.errors import UsageError

_PYTHON = re.compile(r"(?:python|pypy)[\d.]*t?(?:\.exe)?")
# Installers name the interpreter in the first line, or in the second if its path is long or has a space.
_INTERPRETER = re.compile(
    rb"""#!\s*(?:/bin/sh\s+'''exec' ["']?|\S*/env\s+(?:-S\s+)?)?"""
    rb"""([^\n"']*?(?:python|pypy)[\d.]*t?)(?:["'\s]|$)"""
)
_SHELL = re.compile(rb"#![^\n]*\b(?:ba|da|z|k)?sh\b[^\n]*\n(?!''')")
_OURS = "Install turnspan there and use that environment's `turnspan`."


class Command(NamedTuple):
    """What to run. `words` begins with a file or a module, unless the command needs its own process."""

    words: list[str]
    is_module: bool = False
    needs_own_process: bool = False


def resolve(words: list[str], *, is_module: bool, follows_subprocesses: bool = False) -> Command:
    """Find the program that `words` names. Raises `UsageError` if it is missing or cannot be traced."""
    words = words[1:] if words[:1] == ["--"] else words
    if not words:
        raise UsageError("Name the script or command to run, or a module after -m.")
    name, arguments = words[0], words[1:]
    if is_module:
        return Command(words, is_module=True)
    if _PYTHON.fullmatch(os.path.basename(name)) and (os.path.dirname(name) or not os.path.isfile(name)):
        return _after_python(name, arguments)
    if os.path.isdir(name) or not os.path.exists(name):
        folders = (None, os.path.dirname(sys.executable), sysconfig.get_path("scripts"))
        found = [path for folder in folders if (path := shutil.which(name, path=folder))]
    else:
        found = [name] if not name.endswith(".py") and _SHELL.match(_head(name)) else []
    if not found or _has_main(name):
        if not (os.path.exists(name) or pkgutil.get_importer(name)):
            raise UsageError(f"There is no file {name}, and no command of that name.")
        return Command(words)
    interpreters = {path: _interpreter(path) for path in found}
    for path, interpreter in interpreters.items():
        if interpreter is not None and _is_ours(interpreter):
            return Command([path, *arguments])
    if (interpreter := interpreters[found[0]]) is not None:
        raise UsageError(f"{found[0]} belongs to another Python, {interpreter}. {_OURS}")
    if not follows_subprocesses:
        raise UsageError(
            f"{found[0]} is not a Python program. To trace those that it starts, use `run --subprocesses`."
        )
    return Command([found[0], *arguments], needs_own_process=True)


def _after_python(name: str, arguments: list[str]) -> Command:
    if not _is_ours(name):
        if shutil.which(name) is None:
            raise UsageError(f"There is no file {name}, and no command of that name.")
        raise UsageError(f"{name} is not the Python that turnspan runs on, {sys.executable}. {_OURS}")
    if not arguments:
        raise UsageError(f"Name the script to run after {name}, or a module after -m.")
    first, rest = arguments[0], arguments[1:]
    if first.startswith("-m"):
        return resolve([first[2:], *rest] if first[2:] else rest, is_module=True)
    if not first.startswith("-"):
        if not os.path.exists(first):
            raise UsageError(f"There is no file {first}.")
        return Command(arguments)
    for before, word in zip(["", *arguments], arguments, strict=False):
        if re.match(r"-[bBdiOPqsuvx]*[EIS]", word):
            raise UsageError(f"Python's {word} keeps turnspan out. Use `{name} {word} -m turnspan run ...`.")
        if re.match(r"-[bBdiOPqsuvx]*[cm]", word) or not (word.startswith("-") or before in ("-W", "-X")):
            break
    # An interpreter's options cannot be changed once it runs.
    return Command([sys.executable, *arguments], needs_own_process=True)


def _has_main(folder: str) -> bool:
    return os.path.isfile(os.path.join(folder, "__main__.py"))


def _head(path: str) -> bytes:
    """The start of a file. A pipe is left unread, since the program is in it."""
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return b""
    with open(path, "rb") as file:
        return file.read(4096)


def _interpreter(path: str) -> str | None:
    """The Python that a command asks for, if it is a Python script."""
    found = _INTERPRETER.match(_head(path))
    return found and os.fsdecode(found[1])


def _is_ours(interpreter: str) -> bool:
    """Whether this names the running Python. Environments share a binary, so the folder must match too."""
    if not os.path.dirname(interpreter):
        major, minor = sys.version_info[:2]
        return interpreter in ("python", f"python{major}", f"python{major}.{minor}")
    return os.path.exists(interpreter) and all(
        os.path.samefile(part(interpreter), part(sys.executable)) for part in (str, os.path.dirname)
    )
