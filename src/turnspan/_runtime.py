"""`Runtime`: everything that exists between `instrument` and `uninstrument`."""

import time
from collections.abc import Callable
from typing import Any, NoReturn, Protocol

from turnspan._export.destinations import Destinations
from turnspan._loop.model_call import ModelCall
from turnspan._loop.tool_call import ToolCall
from turnspan._loop.tracker import RunTracker
from turnspan._model.records import RecordedReply, Request
from turnspan._naming import program_name
from turnspan._patching import Patches
from turnspan._settings import Settings


class Replayer(Protocol):
    """Gives results in place of clients and wrapped functions, which then do not run."""

    def reply(self, call: ModelCall, request: Request) -> RecordedReply:
        """The recorded reply to a request that a transport has intercepted."""

    def refuse(self, reason: str) -> NoReturn:
        """End the replay, because the program does something that it cannot stand in for."""

    def tool(self, call: ToolCall) -> Any:
        """The recorded result of a wrapped tool."""

    async def tool_async(self, call: ToolCall) -> Any:
        """The same, for an async tool."""

    def answers_function(self, request: Request) -> bool:
        """Whether it has the reply for this call of a function wrapped with `llm`."""

    def function(self, call: ModelCall, request: Request) -> Any:
        """The recorded result of a function wrapped with `llm`."""

    async def function_async(self, call: ModelCall, request: Request) -> Any:
        """The same, for an async function."""


class Runtime:
    """The settings in force, the patches, the open runs and where they go."""

    def __init__(
        self, settings: Settings, find_replayer: Callable[[], Replayer | None] = lambda: None
    ) -> None:
        self.settings = settings
        self.stopped = False
        self.program_name = program_name()
        self.patches = Patches()
        self.called_clients: set[str] = set()
        self.destinations = Destinations(settings, self.program_name)
        self.runs = RunTracker(
            settings, self.destinations, self.program_name, lambda: self.replayer is not None
        )
        self._find_replayer = find_replayer

    @property
    def replayer(self) -> Replayer | None:
        """What stands in for models and tools, during a replay."""
        return self._find_replayer()

    def after_fork(self) -> None:
        """In a forked child, drop the parent's runs and queues."""
        self.runs.after_fork()
        self.destinations.after_fork()

    def flush(self, timeout: float) -> bool:
        """End what the program has left, and deliver what is queued. True if all of it arrived in time."""
        deadline = time.monotonic() + timeout
        is_written = self.runs.settle(timeout)
        return self.destinations.flush(max(deadline - time.monotonic(), 0)) and is_written

    def stop(self, timeout: float) -> None:
        """Remove the patches, end the open runs, and deliver what is queued."""
        self.stopped = True
        self.patches.undo()
        self.runs.stop(timeout / 8)
        self.destinations.close(timeout)
