"""Telling the user of `turnspan run` that the program has ended with no model call seen."""

import atexit
import os

from turnspan._base.faults import warn_once

_is_suppressed = False


def suppress_no_calls_warning() -> None:
    """Note that a model call was seen, or may have been in a child process, or that the program failed."""
    global _is_suppressed
    _is_suppressed = True


def warn_at_exit() -> None:
    """Say so at exit, unless the warning is suppressed. By then the program's threads have ended too."""
    atexit.register(_warn)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=suppress_no_calls_warning)


def _warn() -> None:
    if not _is_suppressed:
        warn_once(
            "silence",
            "the program ended, and no model call was seen. If it calls its model through gRPC, urllib or "
            "a library in the same process, name the function that does so with --llm. If it starts "
            "other Python programs, add --subprocesses.",
        )
