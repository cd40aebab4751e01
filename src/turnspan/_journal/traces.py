"""Checking the journal against traces that were saved from a backend."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from turnspan._errors import UsageError
from turnspan._journal import layout
from turnspan._journal.findings import JournalFinding
from turnspan._journal.layout import Record
from turnspan._journal.texts import TEXT
from turnspan._model import names
from turnspan._model.values import CUT_MARK
from turnspan._text.terminal import counted

_FORMS = "save it as JSON from Jaeger (Download JSON) or from Tempo (/api/traces/ID)"


def _spans(document: Any) -> Iterator[Record]:
    """Yield each span's attributes, from Jaeger's own JSON or from OTLP's under any of its wrappers."""
    if isinstance(document, list):
        for item in document:
            yield from _spans(item)
    elif isinstance(document, dict):
        if "spanID" in document:
            yield {tag["key"]: tag["value"] for tag in document.get("tags") or ()}
        elif "spanId" in document:
            yield {pair["key"]: _otlp_value(pair["value"]) for pair in document.get("attributes") or ()}
        else:
            yield from _spans(list(document.values()))


def _otlp_value(value: Record) -> Any:
    if "arrayValue" in value:
        return [_otlp_value(item) for item in value["arrayValue"].get("values", ())]
    return next(iter(value.values()), "")


def _read(path: Path) -> list[Record]:
    try:
        spans = list(_spans(json.loads(path.read_bytes())))
    except OSError as error:
        raise UsageError(f"cannot read the trace {path}: {error.strerror}") from None
    except json.JSONDecodeError as error:
        raise UsageError(f"{path} is not JSON ({error.msg}, line {error.lineno}); {_FORMS}") from None
    except layout.MALFORMED:
        raise UsageError(f"{path} is not a trace; {_FORMS}") from None
    chained = [span for span in spans if names.CHAIN_HASH in span and names.RUN_ID in span]
    if not chained:
        raise UsageError(f"{path} holds no span with {names.CHAIN_HASH}, so there is nothing to compare")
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
        try:
            return bool(ours == json.loads(theirs))
        except layout.MALFORMED:
            return False
    return bool(ours == theirs)


def _same_text(ours: str, theirs: str) -> bool:
    return ours == theirs or (theirs.endswith(CUT_MARK) and ours.startswith(theirs.removesuffix(CUT_MARK)))


@dataclass(slots=True)
class _Expected:
    """A turn or run span from a saved trace, which the journal must hold too."""

    path: Path
    attributes: Record
    seen: bool = False


class SavedTraces:
    """What the traces say of each turn and run, ticked off as the journal's records go by."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.confirmed = 0
        self._problems: list[JournalFinding] = []
        self._expected: dict[tuple[str, int], _Expected] = {}  # by run and turn; 0 is the run's own span
        self._texts: dict[str, str] = {}
        self._file = ""
        for path in paths:
            for span in _read(path):
                try:
                    key = (str(span[names.RUN_ID]), int(span.get(names.TURN_INDEX, 0)))
                except layout.MALFORMED:
                    raise UsageError(f"{path} has a {names.TURN_INDEX} that is not a number") from None
                self._expected[key] = _Expected(path, span)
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
                message = f"it differs from {expected.path} in {', '.join(differing)}"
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

    def problems(self) -> list[JournalFinding]:
        """Return, for each run, the first turn that differs and the first that the journal lacks."""
        absent = [
            JournalFinding(
                "trace",
                f"{expected.path} has {'a turn' if index else 'the end of a run'} that the journal lacks",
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
