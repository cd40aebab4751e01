"""The one place where an internal error is kept from the traced program."""

import logging
from collections.abc import Callable
from types import NoneType, TracebackType

logger = logging.getLogger("turnspan")

# Tests listen here, so that no swallowed error goes unseen.
listeners: list[Callable[[str, BaseException], None]] = []

_USUAL_EFFECT = (
    "The program is not affected, unless a Guard needed that step, but its trace may be incomplete."
)
_warned: dict[str, object] = {}


def warn_once(key: str, message: str) -> None:
    """Log a warning, unless one was logged under this key since `forget_warnings`."""
    # A lock could deadlock after a fork or in a finalizer, so `setdefault` settles any race.
    if _warned.setdefault(key, claim := object()) is claim:
        logger.warning("turnspan: %s", message)


def forget_warnings() -> None:
    """Let every warning be given again."""
    _warned.clear()


def report(stage: str, error: BaseException, effect: str = _USUAL_EFFECT) -> None:
    """Warn once that a stage of ours failed, and log the traceback at DEBUG."""
    for listener in listeners:
        listener(stage, error)
    # The error's own text may quote what the stage was given, which has not been redacted.
    warn_once(
        stage,
        f"{stage} failed with {type(error).__name__}. {effect} "
        "Set the 'turnspan' logger to DEBUG for the traceback.",
    )
    logger.debug("turnspan: %s failed", stage, exc_info=error)


class contained:
    """A context manager that reports an Exception from its block, under the stage's name, and goes on.

    `on_fault` is then given the error, for a stage that a guard cannot do without. It may raise.
    """

    __slots__ = ("on_fault", "stage")

    def __init__(self, stage: str, on_fault: Callable[[Exception], None] | None = None) -> None:
        self.stage, self.on_fault = stage, on_fault

    # This does nothing, in less time than an empty method takes.
    __enter__: "staticmethod[[], None]" = staticmethod(NoneType)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        if not isinstance(error, Exception):
            return False
        report(self.stage, error)
        if self.on_fault is not None:
            self.on_fault(error)
        return True
