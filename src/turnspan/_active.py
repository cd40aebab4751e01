"""The runtime in force. Decorators read it at each call, so it must cost nothing to import."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from turnspan._runtime import Replayer, Runtime

runtime: "Runtime | None" = None
replayer: "Replayer | None" = None  # set for the length of a replay, whichever runtime is in force
