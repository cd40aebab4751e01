"""Checking the journal against traces that were saved from a backend."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from turnspan._base.errors import UsageError
from turnspan._deliver.journal import layout
from turnspan._deliver.journal.layout import Record
from turnspan._deliver.journal.texts import TEXT
from turnspan._model import names
from turnspan._model.values import CUT_MARK, from_json
from turnspan._offline.journal.findings import JournalFinding
from turnspan._offline.journal.importing.sources import TraceSource
from turnspan._text.terminal import counted


def _read(source: TraceSource, headers: Mapping[str, str]) -> list[Record]:
    spans = [span.attributes for span in source.spans(headers)]
    chained = [span for span in spans if names.CHAIN_HASH in span and names.RUN_ID in span]
    if not chained:
        raise UsageError(f"{source} holds no span with {names.CHAIN_HASH}, so there is nothing to compare")
    return chained


def _same_value(ours: Any, theirs: Any) -> bool:
    """True if a backend's value equals ours, though it may have turned it into text."""
    if isinstance(ours, bool):
        return str(ours).lower() == str(theirs).lower()
    if isinstance(ours, (int, float)):
        try:
            return abs(float(theirs) - ours) <= abs(ours) * 1e-9
        except (TypeError, ValueError):
            return False
    if isinstance(ours, list) and isinstance(theirs, str):
        theirs = from_json(theirs)
    return bool(ours == theirs)


def _same_text(ours: str, theirs: str) -> bool:
    return ours == theirs or (theirs.endswith(CUT_MARK) and ours.startswith(theirs.removesuffix(CUT_MARK)))


@dataclass(slots=True)
class _Expected:
    """A turn or run span from a saved trace, which the journal must hold too."""

    source: TraceSource
    attributes: Record
    seen: bool = False


def _absence(expected: _Expected, index: int, is_imported: bool, fate: str | None) -> str:
    if is_imported:
        return f"the journal has only an imported copy of this run, so {expected.source} confirms nothing"
    lack = f"{expected.source} has {'a turn' if index else 'the end of a run'} that the journal lacks"
    return f"{lack}; the run may have been {fate}" if fate else lack


class SavedTraces:
    """What the traces say of each turn and run, ticked off as the journal's records go by."""

    def __init__(self, sources: Iterable[TraceSource], headers: Mapping[str, str]) -> None:
        self.confirmed = 0
        self._problems: list[JournalFinding] = []
        self._expected: dict[tuple[str, int], _Expected] = {}  # by run and turn; 0 is the run's own span
        self._texts: dict[str, str] = {}
        self._file = ""
        for source in sources:
            for span in _read(source, headers):
                try:
                    key = (str(span[names.RUN_ID]), int(span.get(names.TURN_INDEX, 0)))
                except layout.MALFORMED:
                    raise UsageError(f"{source} has a {names.TURN_INDEX} that is not a number") from None
                self._expected[key] = _Expected(source, span)
        self._untraced = dict.fromkeys((run_id for run_id, _ in self._expected), 0)

    def see(self, record: Record, file: str, line: int) -> None:
        """Compare one journal record with the trace's copy of it, if there is one."""
        if not self._expected:
            return
        if file != self._file:
            self._file, self._texts = file, {}
        if record["type"] == "text":
            self._texts[record["sha256"]] = record["text"]
        elif record["type"] in ("turn", "end"):
            span = record["spans"][0]
            index = span["attributes"].get(names.TURN_INDEX, 0)
            expected = self._expected.get((record["run"], index))
            if expected is None:
                if index and record["run"] in self._untraced:
                    self._untraced[record["run"]] += 1
                return
            expected.seen = True
            if differing := self._differences(span, expected.attributes):
                message = f"it differs from {expected.source} in {', '.join(differing)}"
                self._problems.append(
                    JournalFinding("trace", message, file, line, record["run"], index or None)
                )
            else:
                self.confirmed += bool(index)

    def _differences(self, span: Record, theirs: Record) -> list[str]:
        """Return the names of the attributes that differ.

        What a backend dropped is no difference: the turn's hash covers it on the journal's side.
        """
        attributes = {names.CHAIN_HASH: None} | span["attributes"]
        differing = [
            name
            for name, ours in attributes.items()
            if name in theirs and not _same_value(ours, theirs[name])
        ]
        for name, ours in span.get("content", {}).items():
            if name.startswith("react.") and name in theirs:
                text = ours if isinstance(ours, str) else self._texts.get(ours.get(TEXT))
                if text is not None and not _same_text(text, str(theirs[name])):
                    differing.append(name)
        ours = {*attributes, *span.get("content", ()), names.CONTENT_DROPPED}
        differing += [name for name in theirs if str(name).startswith("react.") and name not in ours]
        return sorted(differing)

    def notes(self) -> list[JournalFinding]:
        """Return a note for each run with turns that the saved traces lack."""
        return [
            JournalFinding("untraced", f"the saved trace lacks {counted(count, 'turn')}", run_id=run_id)
            for run_id, count in self._untraced.items()
            if count
        ]

    def problems(self, imported: Container[str], fate: str | None) -> list[JournalFinding]:
        """Return, for each run, the first turn that differs and the first that the journal lacks.

        `fate` is what may have become of a run of which nothing is left, such as "erased".
        """
        present = {run_id for (run_id, _), expected in self._expected.items() if expected.seen}
        absent = [
            JournalFinding(
                "trace",
                _absence(expected, index, run_id in imported, None if run_id in present else fate),
                run_id=run_id,
                turn=index or None,
            )
            for (run_id, index), expected in self._expected.items()
            if not expected.seen
        ]
        first: dict[tuple[str | None, bool], JournalFinding] = {}
        for problem in sorted(self._problems + absent, key=lambda found: (found.turn is None, found.turn)):
            first.setdefault((problem.run_id, problem.file is None), problem)
        return list(first.values())
