"""Reading `OTEL_*` variables as the specification says: empty is unset, and a bad value is ignored."""

import math
import os
from collections.abc import Collection

from turnspan._base.faults import warn_once

FOREVER_SECONDS = 86_400.0  # a socket or a lock refuses to wait without limit


def text(name: str) -> str:
    """The variable's value, or "" if it is unset."""
    return os.environ.get(name, "").strip()


def ignore(name: str, accepted: str) -> None:
    """Warn once that the variable's value is not one that it accepts."""
    warn_once(name, f"{name} accepts {accepted}, so {text(name)!r} is ignored.")


def choice(name: str, known: Collection[str]) -> str | None:
    """One of the `known` lower-case words, written in any case."""
    if (value := text(name).lower()) in known:
        return value
    if value:
        ignore(name, " or ".join(known))
    return None


def number(name: str, accepted: str, least: float = 0, most: float = math.inf) -> float | None:
    """A number from `least` to `most`. `accepted` describes it in the warning."""
    try:
        if least <= (value := float(text(name))) <= most:
            return value
    except ValueError:
        pass
    if text(name):
        ignore(name, accepted)
    return None


def count(name: str, least: int = 0) -> int | None:
    """A whole number of at least `least`."""
    if (value := text(name)).isdecimal() and len(value) < 20 and int(value) >= least:
        return int(value)
    if value:
        ignore(name, f"a whole number from {least} up")
    return None


def interval(name: str, default_seconds: float) -> float:
    """The seconds between two exports, from a variable in milliseconds."""
    value = number(name, "a number of milliseconds")
    return default_seconds if value is None else min(max(value, 1) / 1000, FOREVER_SECONDS)


def timeout(name: str) -> float:
    """A time limit in seconds, from a variable in milliseconds. Zero and unset mean no limit."""
    return min((number(name, "a number of milliseconds") or math.inf) / 1000, FOREVER_SECONDS)


def disabled_instrumentations() -> list[str]:
    """The tracers and frameworks that the user has switched off."""
    return os.environ.get("OTEL_PYTHON_DISABLED_INSTRUMENTATIONS", "").replace(",", " ").split()
