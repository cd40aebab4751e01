"""Patterns compiled on first use, since most programs meet one grammar and all pay for the import."""

import re
from collections.abc import Callable
from functools import cache

_all: list[Callable[[], re.Pattern[str]]] = []


def lazy(pattern: str, flags: int = 0) -> Callable[[], re.Pattern[str]]:
    _all.append(compiled := cache(lambda: re.compile(pattern, flags)))
    return compiled


def compile_all() -> None:
    """Compile every pattern now, on a thread that has time to spare."""
    for compiled in list(_all):
        compiled()
