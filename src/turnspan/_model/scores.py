"""What counts as a score, and the value that is stored for one."""

import math
import re
from dataclasses import dataclass
from typing import Any

_NAME = re.compile(r"[\w.-]{1,64}")
_RUN_ID = re.compile(r"[0-9a-f]{32}")
_WORDS = {"true": True, "pass": True, "false": False, "fail": False}


@dataclass(frozen=True, slots=True)
class LateScore:
    """A score given by a run's id. It replaces the run's own of that name, and any given earlier."""

    run_id: str
    name: str
    value: bool | float
    time: int  # nanoseconds since the epoch


def full_run_id(given: object) -> str | None:
    """Return a whole run id as it is stored, or None if `given` is not one."""
    found = _RUN_ID.fullmatch(given.strip().lower()) if isinstance(given, str) else None
    return found[0] if found else None


def typed_score(text: str) -> bool | float | None:
    """Return the value that a person typed for a score, or None if it cannot be one."""
    word = text.strip().lower()
    try:
        value = _WORDS[word] if word in _WORDS else float(word)
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def checked_score(name: str, value: Any) -> bool | float:
    """Return the value to store: a bool as it is, and any other number as a float.

    Raises ValueError, saying why, if the name or the value cannot be a score's.
    """
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ValueError(f"{name!r} cannot name a score: use up to 64 letters, digits, _, . or -")
    try:
        is_finite = math.isfinite(value)  # also takes a Decimal, or one of numpy's numbers
    except (TypeError, ValueError, OverflowError):
        is_finite = False
    if not is_finite:
        raise ValueError(f"the score {name} must be True, False or a finite number, not {value!r:.100}")
    return value if type(value) is bool else float(value)
