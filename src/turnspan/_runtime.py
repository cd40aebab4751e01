"""Everything that exists between `instrument` and `uninstrument`."""

import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

from turnspan import _active
from turnspan._export.destinations import Destinations
from turnspan._faults import contained
from turnspan._loop.inferred_runs import InferredRunIndex, RunMatchState
from turnspan._loop.prompts import Prompts
from turnspan._loop.reaper import Reaper
from turnspan._patching import Patches
from turnspan._settings import Settings
from turnspan._text.redact import Redactor
from turnspan._text.sanitizer import Sanitizer

if TYPE_CHECKING:
    from turnspan._loop.model_call import Call
    from turnspan._loop.run import Run
    from turnspan._loop.tool_call import Execution
    from turnspan._model.records import RecordedReply, Request

# A program that peeks at a stream comes back to it at once. One that broke out does not.
_PAUSE_SECONDS = 2.0


class Replayer(Protocol):
    """Gives results in place of clients and wrapped functions, which then do not run."""

    def reply(self, call: "Call", request: "Request") -> "RecordedReply":
        """The recorded reply to a request that a transport has intercepted."""

    def refuse(self, reason: str) -> NoReturn:
        """End the replay, because the program does something that it cannot stand in for."""

    def tool(self, execution: "Execution") -> Any: ...

    async def tool_async(self, execution: "Execution") -> Any: ...

    def answers_function(self, request: "Request") -> bool:
        """Whether it has the reply for this call of a function wrapped with `llm`."""

    def function(self, call: "Call", request: "Request") -> Any: ...

    async def function_async(self, call: "Call", request: "Request") -> Any: ...


def program_name() -> str:
    path = Path(sys.argv[0] if sys.argv else "")
    name = path.absolute().parent.name if path.stem == "__main__" else path.name.removesuffix(".py")
    return name if name and not name.startswith("-") else "agent"


class Runtime:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.stopped = False
        self.program_name = program_name()
        redacts = settings.redact or settings.redact_patterns or settings.redactor
        self.sanitizer = Sanitizer(
            Redactor(settings.redact, settings.redact_patterns, settings.redactor) if redacts else None
        )
        self.prompts = Prompts()
        self.patches = Patches()
        self.clients: set[str] = set()  # the libraries that are patched
        self.called_clients: set[str] = set()
        self.before_run: list[Callable[[], None]] = []
        self.destinations = Destinations(settings, self.program_name)
        self.route = self.destinations.current
        self._begin_process()

    @property
    def replayer(self) -> Replayer | None:
        return _active.replayer

    def _begin_process(self) -> None:
        self.trails = InferredRunIndex()
        self.reaper = Reaper(self._sweep, min(self.settings.idle_timeout / 2, 1.0))
        self._runs: dict[Run, None] = {}

    def after_fork(self) -> None:
        """The runs that were open belong to the parent, which will end them."""
        for run in self._runs:
            run.lock, run.ended, run.streams = threading.RLock(), True, []
        self._begin_process()
        self.destinations.after_fork()

    def opened(self, run: "Run") -> None:
        self._runs[run] = None
        self.reaper.start()
        for hook in self.before_run:
            with contained("wrapping tools"):
                hook()

    def closed(self, run: "Run", trail: RunMatchState | None) -> None:
        self._runs.pop(run, None)
        if trail is not None:
            self.trails.retire(trail)
        if run.parent is None:
            self.destinations.after_run()

    def _sweep(self, *, impatient: bool = False) -> None:
        now, idle_timeout = time.monotonic(), self.settings.idle_timeout
        for run in list(self._runs):
            for call in list(run.streams):
                if (tap := call.stream) is None:
                    continue
                left = tap.paused_at is not None and (impatient or now - tap.paused_at >= _PAUSE_SECONDS)
                if left or (now - tap.read_at >= idle_timeout and not tap.is_waiting):
                    tap.end()
        for run in self.trails.overdue(idle_timeout, impatient=impatient):
            run.end("idle_timeout")

    def open_runs(self) -> "list[Run]":
        """The runs that have not ended, newest first."""
        return list(self._runs)[::-1]

    def settle(self) -> None:
        """End the streams and inferred runs that the program has left, without waiting for their grace."""
        self.reaper.catch_up()
        self._sweep(impatient=True)

    def flush(self, timeout: float) -> bool:
        self.settle()
        return self.destinations.flush(timeout)

    def stop(self, timeout: float) -> None:
        self.stopped = True
        self.reaper.stop()
        self.reaper.catch_up()
        self.patches.undo()
        for run in self.open_runs():
            with contained("ending a run"):
                run.end("exit")
        self.destinations.close(timeout)
