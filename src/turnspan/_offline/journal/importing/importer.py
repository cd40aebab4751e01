"""Adding the runs of a trace to a journal: all of them, or none."""

import os
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from turnspan._base.errors import UsageError
from turnspan._deliver.journal import codec, late_scores, layout
from turnspan._deliver.journal.appender import Appender, prepare_directory
from turnspan._deliver.journal.layout import Record
from turnspan._deliver.journal.signing import SigningKey
from turnspan._model import names
from turnspan._model.recorded import RecordedRun
from turnspan._model.scores import LateScore
from turnspan._offline.journal.importing import content
from turnspan._offline.journal.importing.additions import Additions, additions_of
from turnspan._offline.journal.importing.runs import TracedRun, runs_in
from turnspan._offline.journal.importing.sources import TraceSource
from turnspan._offline.journal.importing.values import BadValue, typed_attributes
from turnspan._offline.journal.own_key import require_own_key, signers_of
from turnspan._offline.journal.reader import Journal, TextCache
from turnspan._offline.journal.tree_lock import locked
from turnspan._text.fit import to_json
from turnspan._text.sanitizer import fix_surrogates

_UNKNOWN = "unknown"


@dataclass(slots=True)
class RunImport:
    """What an import did with one run, and how the run now stands in the journal."""

    id: str
    # absent: the trace has only scores or verdicts for it, and the journal does not have the run.
    result: Literal["imported", "extended", "unchanged", "recorded_here", "absent"]
    agent: str | None = None
    turns: int = 0
    added_turns: int = 0
    added_scores: int = 0
    partial: bool = False  # the run's end or one of its turns is missing
    cut_texts: int = 0
    left_out_calls: int = 0


def import_traces(
    source: TraceSource, headers: Mapping[str, str], directory: Path, signing_key: Path | None
) -> list[RunImport]:
    """Add what the journal lacks of the source's runs. If this raises `UsageError`, nothing was added."""
    runs = runs_in(source.spans(headers), str(source))
    if not runs:
        raise UsageError(f"{source} holds no span that turnspan made: none has {names.RUN_ID}")
    key = SigningKey(signing_key) if signing_key else None
    try:
        prepare_directory(directory)
        with locked(directory):  # so that two imports do not add the same trace
            require_own_key(key, signers_of(layout.list_segments(directory)), "name another --journal")
            known, scored = _known(directory, runs)
            name = fix_surrogates(source.name)
            planned = [
                (run, additions_of(run, known.get(run.id), scored.get(run.id, []), name)) for run in runs
            ]
            _write(directory, planned, key)
            now, _ = _known(directory, runs)
    except OSError as error:
        raise UsageError(f"cannot write to the journal in {directory}: {error.strerror}") from None
    return [_result(run.id, added, run.id in known, now.get(run.id)) for run, added in planned]


def _known(
    directory: Path, runs: list[TracedRun]
) -> tuple[dict[str, RecordedRun], dict[str, list[LateScore]]]:
    """Return those of the runs that the journal has, and the late scores that it has for each, by id."""
    if not layout.list_segments(directory):
        return {}, {}
    layout.require_journal(directory)  # a folder that cannot be listed might hold these runs
    with Journal(directory) as journal:
        held = {summary.id for summary in journal.summaries()}
        known = {run.id: journal.run(run.id) for run in runs if run.id in held}
        return known, {run.id: _late_scores(journal, run.id) for run in runs if run.scores}


def _late_scores(journal: Journal, run_id: str) -> list[LateScore]:
    texts = TextCache(journal)
    items = (journal.read(segment, offset, texts) for segment, offset in journal.places(run_id))
    return [item for item in items if isinstance(item, LateScore)]


def _process_of(run: TracedRun) -> Record:
    try:
        resource = typed_attributes(run.origin.resource)
    except BadValue as error:
        raise UsageError(f"the resource of run {run.id} has a bad value for {error}") from None
    return {
        "turnspan": fix_surrogates(str(run.origin.version or _UNKNOWN)),
        "python": str(resource.get("process.runtime.version", _UNKNOWN)),
        "dependencies": {},
        "content": sorted(content.kinds_in(run.spans())),
        "resource": resource,
    }


def _write(directory: Path, planned: list[tuple[TracedRun, Additions]], key: SigningKey | None) -> None:
    """Write a sealed segment for each process in a temporary folder, then move them all in."""
    by_process: dict[str, tuple[Record, list[Additions]]] = {}
    for run, additions in planned:
        if additions:
            process = _process_of(run)
            by_process.setdefault(to_json(process), (process, []))[1].append(additions)
    with tempfile.TemporaryDirectory() as staging:
        for process, its_additions in by_process.values():
            appender = Appender(Path(staging), process, key)
            for additions in its_additions:
                for entry in additions.entries:
                    appender.add_entry(entry)
                for evaluation in additions.evaluations:
                    appender.add("evaluation", codec.encode_evaluation(evaluation))
                for score in additions.scores:
                    appender.add(late_scores.RECORD_TYPE, late_scores.encode(score))
            appender.seal()
        _move_in([segment.path for segment in layout.list_segments(Path(staging))], directory)


def _move_in(segments: list[Path], directory: Path) -> None:
    places = {directory / f".{path.name}.part": directory / path.name for path in segments}
    try:
        for path, draft in zip(segments, places, strict=True):
            shutil.copy(path, draft)
            with draft.open("ab") as file:
                os.fsync(file.fileno())
        for draft, place in places.items():
            draft.rename(place)
    except BaseException:
        for path in (*places, *places.values()):
            path.unlink(missing_ok=True)
        raise


def _result(run_id: str, added: Additions, was_known: bool, run: RecordedRun | None) -> RunImport:
    if run is None:
        return RunImport(run_id, "absent")
    agent = run.span.attributes.get(names.AGENT_NAME)
    result = RunImport(
        run_id,
        "imported",
        agent=None if agent is None else str(agent),
        turns=len(run.turns),
        added_turns=sum(entry.kind == "turn" for entry in added.entries),
        added_scores=len(added.scores),
        partial=not (run.whole and run.finished),
        cut_texts=run.cut_texts,
        left_out_calls=added.left_out,
    )
    if was_known and added:
        result.result = "extended"
    elif was_known:
        result.result = "unchanged" if run.imported_from is not None else "recorded_here"
    return result
