"""The name of the running application, for runs and services that are given none."""

import os
import re
import sys
from pathlib import Path

# Commands that run an application which their first plain argument names.
SERVERS = ("uvicorn", "gunicorn", "hypercorn", "daphne", "granian", "waitress", "fastapi")
# Commands that take the application from `-A` or `--app`.
_WITH_APP_OPTION = ("celery", "flask")
_APPLICATION = re.compile(r"(?!(?:unix|fd|python|file|egg):)[\w./-]+(:[^\W\d][\w.]*(?:\(.*\))?)?")

inherited: str | None = None  # set in a child process that goes by its parent's name


def command_name() -> str:
    """The name of the running script or package, or nothing if the program is no file."""
    first = sys.argv[0] if sys.argv else ""
    if first == "-m" and len(sys.orig_argv) > len(sys.argv):  # Python is still looking for the module
        return sys.orig_argv[-len(sys.argv)].removeprefix("-m").rpartition(".")[2]
    path = Path(first)
    name = path.absolute().parent.name if path.stem == "__main__" else path.name.removesuffix(".py")
    return "" if name.startswith("-") else name


def program_name() -> str:
    """The name of the script or package, or under a launcher that of the application which it runs."""
    if inherited is not None:
        return inherited
    name = command_name()
    launcher = name.removesuffix(".exe").removesuffix("-serve")
    if launcher not in SERVERS + _WITH_APP_OPTION or Path(sys.argv[0]).name == f"{name}.py":
        return name or "agent"
    find = _served if launcher in SERVERS else _app_option
    application = find(sys.argv[1:]) or os.environ.get(f"{launcher.upper()}_APP", "")
    return _package(application) or Path.cwd().name or "agent"


def _served(words: list[str]) -> str:
    """The word most like an application. One that follows an option may be that option's value."""
    ranked = []
    for before, word in zip(["", *words], words, strict=False):
        if (
            not word.startswith("-")
            and word not in ("run", "dev")
            and (found := _APPLICATION.fullmatch(word))
        ):
            stands_alone = not before.startswith("-") or "=" in before
            is_usual = word.endswith(("app", "application", ".wsgi", ".asgi", ")"))
            if stands_alone or found[1] or word.endswith((".wsgi", ".asgi")):
                ranked.append(((stands_alone, is_usual), word))
    return max(ranked, key=lambda each: each[0])[1] if ranked else ""


def _app_option(words: list[str]) -> str:
    for word, following in zip(words, [*words[1:], ""], strict=False):
        if word in ("-A", "--app"):
            return following
        if word.startswith(("-A", "--app=")):
            return word.removeprefix("-A").removeprefix("--app=")
    return ""


def _package(application: str) -> str:
    """`shop` for `shop:app`, `shop.wsgi`, `src.shop.api:app` and `services/shop.py`."""
    module = Path(application.partition(":")[0]).name.removesuffix(".py")
    return module.removeprefix("src.").partition(".")[0]
