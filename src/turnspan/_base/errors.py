"""The errors that turnspan raises on purpose."""

from collections.abc import Iterable


class UsageError(ValueError):
    """A bad setting, argument or input file. The message names the cause."""


class Blocked(Exception):
    """A `Guard` refused a model call, a tool call or an answer.

    `rule` is the name of the Guard argument that refused, and `reason` says why.
    """

    __module__ = "turnspan"  # its public name, for tracebacks and pickles

    def __init__(self, reason: str, rule: str = "") -> None:
        super().__init__(reason)
        self.reason = reason
        self.rule = rule


class ProgramError(BaseException):
    """Wraps a traced program's exception, so that the CLI does not handle it as one of its own."""


def nearest(name: str, known: Iterable[str]) -> str:
    """A sentence that suggests the closest names, or nothing."""
    import difflib

    close = difflib.get_close_matches(name, list(known), n=3, cutoff=0.5)
    return f" Did you mean {' or '.join(close)}?" if close else ""
