"""The runtime in force. Decorators read it at each call, so it must cost nothing to import."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from turnspan._runs.runtime import Replayer, Runtime

runtime: "Runtime | None" = None
replayer: "Replayer | None" = None  # set for the length of a replay, whichever runtime is in force


def for_guards() -> "Runtime":
    """The runtime in force, or else a new one that only enforces guards.

    This is the one call up to the top layer, which is loaded by name because it imports every other.
    """
    held: Runtime = runtime or importlib.import_module("turnspan._process.lifecycle").hold_guards()
    return held
