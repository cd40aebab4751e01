"""`Capture`: the runs that are made while it is open."""

from pathlib import Path
from typing import Self, cast

from turnspan import _settings
from turnspan._deliver.journal.writer import JournalWriter
from turnspan._deliver.resource import make_resource
from turnspan._model import names
from turnspan._model.entries import Attributes, Entry, Sink
from turnspan._model.recorded import assemble
from turnspan._offline.testing.captured_run import CapturedRun
from turnspan._offline.testing.sink_override import SinkOverride, end_open_runs
from turnspan._runs import active
from turnspan._runs.runtime import Runtime

_CLOSE_SECONDS = 30.0

# A capture inside another leaves a journal to the outer one, or each run would be in it twice.
_claimed: set[Path] = set()


class CaptureSink:
    """Keeps a capture's entries, and writes them to the journal if there is one.

    Each run's last entry is held back until it closes, so that a test can add scores.
    """

    def __init__(self, directory: Path | None) -> None:
        self.entries: list[Entry] = []
        self.closed = False
        self._directory = None if directory in _claimed else directory
        self._journal: Sink | None = None
        self._replayed: set[str] = set()

    def claim(self) -> None:
        if self._directory is not None:
            _claimed.add(self._directory)

    def sinks_for(self, runtime: Runtime) -> list[Sink]:
        if self._directory is not None and self._journal is None:
            self._journal = JournalWriter(
                self._directory,
                resource=cast("Attributes", dict(make_resource(runtime.program_name).attributes)),
                content=runtime.settings.content,
                signing_key=runtime.settings.signing_key,
            )
        return [self]

    def write(self, entry: Entry) -> None:
        if entry.kind != "action":
            self.entries.append(entry)
        if entry.kind == "start" and active.replayer is not None:
            self._replayed.add(entry.run_id)
        if entry.kind != "end":
            self._store(entry)

    def _store(self, entry: Entry) -> None:
        if self._journal is not None and entry.run_id not in self._replayed:
            self._journal.write(entry)

    def flush(self, timeout: float) -> bool:
        return self._journal is None or self._journal.flush(timeout)

    def close(self, timeout: float) -> None:
        self.closed = True
        _claimed.discard(self._directory)
        for entry in self.entries:
            if entry.kind == "end":
                self._store(entry)
        if self._journal is not None:
            self._journal.close(timeout)


class Capture:
    """A context manager that keeps the runs that start inside it, which are not exported or printed.

    They are also written to the journal if `TURNSPAN_JOURNAL` names one.
    """

    def __init__(self) -> None:
        self._sink = CaptureSink(None)
        self._override: SinkOverride | None = None

    def __enter__(self) -> Self:
        if self._override is not None:
            raise RuntimeError("this Capture is already open")
        # Read only the variable: a journal set in code is for production, and must not get test runs.
        journal = _settings.load({}).journal
        self._sink = CaptureSink(journal if isinstance(journal, Path) else None)
        self._override = SinkOverride(self._sink.sinks_for)
        self._sink.claim()
        return self

    def __exit__(self, *_: object) -> None:
        self._end_open_runs(wrapped_too=True)
        override, self._override = self._override, None
        try:
            if override is not None:
                override.end()
        finally:
            self._sink.close(_CLOSE_SECONDS)

    def _end_open_runs(self, *, wrapped_too: bool) -> None:
        if self._override is not None:
            ours = {entry.run_id for entry in self._sink.entries}
            end_open_runs(ours.__contains__, wrapped_too=wrapped_too)

    @property
    def runs(self) -> list[CapturedRun]:
        """Every run so far, nested ones included, in the order they started."""
        __tracebackhide__ = True
        self._end_open_runs(wrapped_too=False)
        sink, found = self._sink, {}
        for run in assemble(list(sink.entries)):
            if not run.finished:
                raise AssertionError(
                    f"the run of {run.span.attributes.get(names.AGENT_NAME)} has not ended. "
                    "Await it, join its thread, or read its stream to the end first."
                )
            found[run.id] = CapturedRun(run, lambda: not sink.closed)
        for captured in found.values():
            if (parent := found.get(captured._parent_id)) is not None:
                parent._nested.append(captured)
        return list(found.values())

    @property
    def run(self) -> CapturedRun:
        """The only run, not counting those nested in it. Fails if there is none, or several."""
        __tracebackhide__ = True
        runs = self.runs
        ids = {run.id for run in runs}
        outermost = [run for run in runs if run._parent_id not in ids]
        if not outermost:
            raise AssertionError(
                "no run was captured. A run is a call of an @agent, of an @llm function, "
                "or of a real client: a mock in the client's place is not seen."
            )
        if len(outermost) > 1:
            agents = ", ".join(run.agent for run in outermost[:10])
            raise AssertionError(f"{len(outermost)} runs were captured ({agents}). Pick one from `.runs`.")
        return outermost[0]
