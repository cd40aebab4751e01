"""Reading runs back from a journal."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO

from turnspan._base.errors import UsageError
from turnspan._deliver.journal import codec, late_scores, layout
from turnspan._deliver.journal.appender import append_segment
from turnspan._deliver.journal.folders import Folders, as_list
from turnspan._deliver.journal.layout import Record
from turnspan._deliver.journal.signing import SigningKey
from turnspan._model import names
from turnspan._model.entries import Entry
from turnspan._model.recorded import Evaluation, Process, RecordedRun, assemble
from turnspan._model.scores import LateScore
from turnspan._offline.journal.index import Index
from turnspan._offline.journal.own_key import WORK_ON_A_COPY, require_own_key, signers_of
from turnspan._offline.journal.progress import TrackProgress, no_progress
from turnspan._offline.journal.questions import user_text
from turnspan._offline.journal.rows import text_key
from turnspan._offline.journal.selection import EVERYTHING, Selection

_PAGE = 500
_OPEN_FILES = 16
_SHORTEST_HASH = 8


@dataclass(slots=True)
class RunSummary:
    """What the index knows of a run. A figure that is unknown is None."""

    id: str
    trace_id: str
    agent: str | None
    conversation: str | None
    start: int
    end: int | None
    outcome: str | None
    turns: int
    input_tokens: int | None
    output_tokens: int | None
    cost: float | None
    flags: list[str]
    pending_calls: int  # the tool calls that no record of a turn or of the run's end holds
    user: str | None
    tags: dict[str, str]
    scores: dict[str, bool | float]  # the latest of each, late ones included
    uncertain: bool  # nothing confirmed how one of its turns was read
    imported_from: str | None
    cut_texts: int
    is_lone_call: bool  # not a real run, but a writing tool's call outside any run


class Journal:
    """A reader of the journal in some folders and below, as it stood when opened. Close it, or use `with`.

    It is a `RunSource`. `track` is told of the progress of indexing.
    """

    def __init__(self, folders: Folders, track: TrackProgress = no_progress) -> None:
        layout.check_folders(folders)
        self.folders = as_list(folders)
        self.directory = self.folders[0]  # where anything that is added goes
        self.track = track
        self.index = Index(self.folders, track)
        self._place = " and ".join(map(str, self.folders))
        self._files: dict[str, BinaryIO] = {}

    def close(self) -> None:
        self._close_files()
        self.index.close()

    def update(self) -> bool:
        """Take in what has been written since the journal was opened. True if there was anything."""
        before = self.segment_sizes()
        self._close_files()
        self.index.update()
        return self.segment_sizes() != before

    def __enter__(self) -> "Journal":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def warnings(self) -> list[str]:
        """A sentence for each file that could not be read whole."""
        damaged = self.index.query("SELECT name, problem FROM segments WHERE problem NOT NULL ORDER BY name")
        segments = self.index.segments
        return [
            *self.index.unreadable,
            *(f"{segments[name].path.name} {problem}" for name, problem in damaged if name in segments),
            *(
                f"{rival} differs from the copy in {segment.directory}, which was read"
                for segment in segments.values()
                for rival in segment.rivals
            ),
        ]

    def find(self, name: str) -> str:
        """Return the id of the run that `name` stands for: `last`, or the start of a run's or trace's id."""
        prefix = name.strip().lower()
        # A nested agent starts after its caller, and the caller is the run that people mean.
        select = "SELECT run_id FROM runs WHERE start NOT NULL"
        if prefix == "last":
            order = "replay_of NOT NULL, is_lone_call, parent NOT NULL, start DESC, id DESC"
            found = self.index.query(f"{select} ORDER BY {order} LIMIT 1")
            if not found:
                raise UsageError(f"the journal in {self._place} holds no run")
            return str(found[0][0])
        found = []
        if prefix and prefix.isascii():
            bounds = (prefix, prefix + "\x7f")
            found = self.index.query(f"{select} AND run_id BETWEEN ? AND ? LIMIT 4", bounds)
            found = found or self.index.query(
                f"{select} AND trace_id BETWEEN ? AND ? AND parent IS NULL AND NOT is_lone_call LIMIT 4",
                bounds,
            )
        if not found:
            raise UsageError(f"no run in {self._place} starts with {name!r}; `turnspan runs` lists them")
        if len(found) > 1:
            some = ", ".join(row[0] for row in found[:3]) + (" and more" if len(found) > 3 else "")
            raise UsageError(f"{name!r} fits several runs: {some}")
        return str(found[0][0])

    def run(self, name: str) -> RecordedRun:
        """Load the run that `name` stands for, as in `find`."""
        run_id = self.find(name)
        run = self._load(run_id)
        if run is None:
            raise UsageError(f"the records of run {run_id} are damaged; `turnspan verify` says how")
        return run

    def runs(self, selection: Selection = EVERYTHING, *, newest_first: bool = False) -> Iterator[RecordedRun]:
        """Load the selected runs by start time, one at a time. Any that cannot be read is skipped."""
        for summary in self.summaries(selection, newest_first=newest_first):
            if (run := self._load(summary.id)) is not None:
                yield run

    def nested_in(self, run: RecordedRun) -> list[RecordedRun]:
        """Return the runs that `run` itself started, in that order."""
        return [self.run(run_id) for run_id in self.nested_ids(run.id)]

    def nested_ids(self, run_id: str) -> list[str]:
        """Return the ids of the runs that this one itself started, in that order."""
        select = "SELECT run_id FROM runs WHERE parent = ? AND start NOT NULL ORDER BY start"
        return [nested for (nested,) in self.index.query(select, (run_id,))]

    def retests_of(self, run_id: str) -> list[str]:
        """Return the ids of the runs that tried this one again, oldest first."""
        select = """SELECT run_id FROM runs WHERE replay_of = ?1
            AND coalesce(parent, '') NOT IN (SELECT run_id FROM runs WHERE replay_of = ?1) ORDER BY start"""
        return [new for (new,) in self.index.query(select, (run_id,))]

    def is_retest(self, run_id: str) -> bool:
        """True if a retest or a live replay made this run."""
        return bool(self.index.query("SELECT 1 FROM runs WHERE run_id = ? AND replay_of NOT NULL", (run_id,)))

    def outermost(self, run_id: str) -> str:
        """Return the id of the outermost run in the journal that this one is nested in, or else its own."""
        select = """SELECT caller.run_id FROM runs JOIN runs AS caller ON caller.run_id = runs.parent
            WHERE runs.run_id = ? AND caller.start NOT NULL"""
        path = [run_id]
        while found := self.index.query(select, (path[-1],)):
            if (caller := found[0][0]) in path:  # an edited or imported record may make a circle
                return min(path[path.index(caller) :])
            path.append(caller)
        return path[-1]

    def with_nested(self, run_ids: Iterable[str]) -> list[str]:
        """Return these ids and those of the runs nested in them at any depth, oldest first."""
        chosen = set(run_ids)
        found = self.index.query(
            "SELECT run_id, parent FROM runs WHERE start NOT NULL ORDER BY start, run_id"
        )
        while nested := {run_id for run_id, parent in found if parent in chosen} - chosen:
            chosen |= nested
        return [run_id for run_id, _ in found if run_id in chosen]

    def recorded_with(self, run: RecordedRun, *, from_the_start: bool) -> list[RecordedRun]:
        """Return the other outermost runs in the segments of `run`, oldest first.

        With `from_the_start`, those in its process's earlier segments are included.
        """
        segments = {segment for segment, _ in self.places(run.id, only_entries=True)}
        if from_the_start and (own := layout.SEGMENT_NAME.fullmatch(max(segments))):
            segments |= {name for name in self.index.segments if own["writer"] in name and name < own[0]}
        select = """SELECT DISTINCT runs.start, run_id FROM runs JOIN records ON records.run = runs.id
            JOIN segments ON segments.id = records.segment
            WHERE name = ? AND is_entry AND parent IS NULL AND NOT is_lone_call AND runs.start NOT NULL"""
        found = {tuple(row) for name in segments for row in self.index.query(select, (name,))}
        runs = []
        for _, run_id in sorted(found):
            with suppress(UsageError):  # damage to another run is no reason to give up on this one
                runs += [] if run_id == run.id else [self.run(run_id)]
        return runs

    def count(self, selection: Selection = EVERYTHING) -> int:
        """Return the number of selected runs."""
        where, parameters = selection.of_runs()
        return int(self.index.query(f"SELECT count(*) FROM runs WHERE {where}", parameters)[0][0])

    def summaries(
        self, selection: Selection = EVERYTHING, *, newest_first: bool = False
    ) -> Iterator[RunSummary]:
        """Yield what the index knows of each selected run, by start time, without loading it."""
        where, parameters = selection.of_runs()
        beyond, order = ("<", "DESC") if newest_first else (">", "ASC")
        position = (sys.maxsize if newest_first else -sys.maxsize, "")
        # A page at a time, since an open cursor would keep other commands from updating the index.
        while page := self.index.query(
            f"""SELECT * FROM runs WHERE {where} AND (start, run_id) {beyond} (?, ?)
            ORDER BY start {order}, run_id {order} LIMIT {_PAGE}""",
            [*parameters, *position],
        ):
            yield from map(self._summarise, page)
            position = (page[-1]["start"], page[-1]["run_id"])

    def summary(self, run_id: str) -> RunSummary | None:
        """Return what the index knows of one run, or None if it is gone."""
        found = self.index.query("SELECT * FROM runs WHERE run_id = ? AND start NOT NULL", (run_id,))
        return self._summarise(found[0]) if found else None

    def ended(self, selection: Selection = EVERYTHING) -> list[str]:
        """Return the ids of the selected runs that have ended, in the order they did."""
        where, parameters = selection.of_runs()
        select = f"SELECT run_id FROM runs WHERE {where} AND end NOT NULL ORDER BY end"
        return [run_id for (run_id,) in self.index.query(select, parameters)]

    def question(self, run_id: str) -> str | None:
        """Return what the user asked, reading only the run's first turn."""
        select = """SELECT name, offset FROM runs JOIN turns ON turns.run = runs.id
            JOIN segments ON segments.id = turns.segment WHERE run_id = ? AND number = 1 LIMIT 1"""
        for segment, offset in self.index.query(select, (run_id,)):
            with suppress(*layout.MALFORMED):
                spans = (self.record_at(segment, offset) or {})["spans"]
                return user_text(spans, partial(self.text, segment=segment)).get("question")
        return None

    def _summarise(self, run: Record) -> RunSummary:
        (so_far,) = self.index.query(
            """SELECT count(*) AS turns, sum(input_tokens) AS input_tokens,
            sum(output_tokens) AS output_tokens, sum(cost) AS cost FROM turns WHERE run = ?""",
            (run["id"],),
        )
        totals = run if run["end"] else so_far
        flags = self.index.query(
            "SELECT DISTINCT value FROM labels WHERE run = ? AND +kind = 'flag' ORDER BY value", (run["id"],)
        )
        tags = self.index.query("SELECT key, value FROM tags WHERE run = ? ORDER BY key", (run["id"],))
        scores = self.index.query("SELECT name, value, is_bool FROM scores WHERE run = ?", (run["id"],))
        return RunSummary(
            tags=dict(tags),
            scores={name: bool(value) if is_bool else value for name, value, is_bool in scores},
            uncertain=bool(run["uncertain"]),
            is_lone_call=bool(run["is_lone_call"]),
            **{key: run[key] for key in ("user", "imported_from", "cut_texts")},
            id=run["run_id"],
            turns=so_far["turns"],
            flags=[flag for (flag,) in flags],
            pending_calls=self.index.query("SELECT count(*) FROM pending WHERE run = ?", (run["id"],))[0][0],
            **{key: run[key] for key in ("trace_id", "agent", "conversation", "start", "end", "outcome")},
            **{key: totals[key] for key in ("input_tokens", "output_tokens", "cost")},
        )

    def places(self, run_id: str, *, only_entries: bool = False) -> list[tuple[str, int]]:
        """Return the segment and offset of each of a run's records, or of those that it wrote itself."""
        return self.index.query(
            """SELECT name, offset FROM runs JOIN records ON records.run = runs.id
            JOIN segments ON segments.id = records.segment
            WHERE run_id = ? AND is_entry >= ? ORDER BY name, offset""",
            (run_id, only_entries),
        )

    def record_keys(self, run_id: str) -> set[int]:
        """Return a number for each of a run's records, which is the same in any journal that has it."""
        select = "SELECT key FROM runs JOIN records ON records.run = runs.id WHERE run_id = ?"
        return {key for (key,) in self.index.query(select, (run_id,))}

    def segment_sizes(self) -> list[tuple[str, int, int]]:
        """Return each segment's name, and how many of its lines and bytes are indexed, oldest first."""
        found = self.index.query("SELECT name, lines, bytes FROM segments ORDER BY name")
        return [tuple(row) for row in found if row["name"] in self.index.segments]

    def offsets(self, segment: str, start: int, end: int) -> list[int]:
        """Return where each record of a run begins, between two offsets of a segment."""
        select = """SELECT offset FROM records JOIN segments ON segments.id = records.segment
            WHERE name = ? AND offset >= ? AND offset < ? ORDER BY offset"""
        return [offset for (offset,) in self.index.query(select, (segment, start, end))]

    def pending_places(self) -> set[tuple[str, int]]:
        """Return the segment and offset of the last record of each call that no turn or end holds."""
        select = "SELECT name, offset FROM pending JOIN segments ON segments.id = pending.segment"
        return set(map(tuple, self.index.query(select)))

    def find_turn(self, run_id: str, index: int) -> tuple[str, int] | None:
        """Return the segment that holds a turn and the time that it ended, or None if it is gone."""
        select = """SELECT name, turns.start + CAST(seconds * 1e9 AS INT) FROM runs
            JOIN turns ON turns.run = runs.id JOIN segments ON segments.id = turns.segment
            WHERE run_id = ? AND number = ?"""
        return next(map(tuple, self.index.query(select, (run_id, index))), None)

    def _load(self, run_id: str) -> RecordedRun | None:
        places = self.places(run_id)
        texts = TextCache(self)
        entries: list[Entry] = []
        evaluations: list[Evaluation] = []
        scores: list[LateScore] = []
        process, whole = None, True
        for segment, offset in places:
            item = self.read(segment, offset, texts)
            if item is None or item.run_id != run_id:
                whole = False
            elif isinstance(item, Evaluation):
                evaluations.append(item)
            elif isinstance(item, LateScore):
                scores.append(item)
            else:
                entries.append(item)
                process = process or self.process(segment)
        if not entries:
            return None
        (run,) = assemble(entries)
        run.whole &= whole and not texts.missing
        run.process = process
        run.evaluations = sorted(evaluations, key=lambda evaluation: evaluation.event.time)
        for score in sorted(scores, key=lambda score: score.time):
            run.span.attributes[names.SCORE_PREFIX + score.name] = score.value
        run.segments = sorted({segment for segment, _ in places})
        return run

    def process(self, segment: str) -> Process | None:
        """Return what a segment's header says of its writer, or None if the header is damaged."""
        try:
            return codec.decode_process(self.record_at(segment, 0) or {})
        except layout.MALFORMED:
            return None

    def read(self, segment: str, offset: int, texts: "TextCache") -> Entry | Evaluation | LateScore | None:
        """Decode the record at an offset, or return None if it is damaged."""
        record = self.record_at(segment, offset) or {}
        try:
            if record["type"] == "evaluation":
                return codec.decode_evaluation(record)
            if record["type"] == late_scores.RECORD_TYPE:
                return late_scores.decode(record)
            return codec.decode_entry(record, lambda digest: texts.find(digest, segment))
        except layout.MALFORMED:
            return None

    def record_at(self, segment: str, offset: int) -> Record | None:
        """Return the raw record at an offset, or None unless the line matches its hash.

        So an edited index cannot add text to a run.
        """
        try:
            if segment not in self._files:
                if len(self._files) >= _OPEN_FILES:
                    self._close_files()
                known = self.index.segments.get(segment) or layout.Segment(self.directory, segment, False)
                self._files[segment] = known.open()
            file = self._files[segment]
            file.seek(offset)
            return layout.parse_intact(file.readline())
        except OSError:
            return None

    def _close_files(self) -> None:
        while self._files:
            self._files.popitem()[1].close()

    def text(self, digest: str, segment: str | None = None) -> str | None:
        """Return the text with this SHA-256: an observation, a prompt, or any other long string."""
        if not layout.SHA256.fullmatch(digest):
            return None
        select = "SELECT name, offset FROM texts JOIN segments ON segments.id = texts.segment WHERE key = ?"
        if segment is None:
            places = self.index.query(select, (text_key(digest),))
        else:
            places = self.index.query(f"{select} AND name = ?", (text_key(digest), segment))
        for place in places:
            text = (self.record_at(*place) or {}).get("text")
            if layout.is_text_with_hash(text, digest):
                return text
        return None

    def prompts_like(self, start: str) -> list[str]:
        """Return the hashes of the prompts in use that begin with these hex digits."""
        select = "SELECT DISTINCT prompt FROM turns WHERE prompt GLOB ? || '*'"
        return [digest for (digest,) in self.index.query(select, (start,))]

    def full_hash(self, prefix: str) -> str:
        """Return the SHA-256 of the one stored text whose hash starts with `prefix`."""
        prefix = prefix.strip().lower()
        if len(prefix) < _SHORTEST_HASH or not layout.SHA256.fullmatch(prefix.ljust(64, "0")):
            raise UsageError(f"{prefix!r} is not {_SHORTEST_HASH} to 64 hex digits of a SHA-256")
        places = self.index.query(
            """SELECT name, offset FROM texts JOIN segments ON segments.id = texts.segment
            WHERE key BETWEEN ? AND ?""",
            (text_key(prefix.ljust(64, "0")), text_key(prefix.ljust(64, "f"))),
        )
        stored = {str((self.record_at(*place) or {}).get("sha256")) for place in places}
        found = [digest for digest in stored if digest.startswith(prefix)]
        if len(found) != 1:
            how_many = "several texts" if found else "no intact text"
            raise UsageError(f"the journal holds {how_many} whose hash starts with {prefix}")
        return found[0]

    def still_holds(self, run_id: str) -> bool:
        """False if the run is gone, as when it was erased since the journal was opened."""
        segments = {segment for segment, _ in self.places(run_id, only_entries=True)}
        if not segments or any(map(self.index.is_replaced, segments)):
            self.update()
        return bool(self.places(run_id, only_entries=True))

    def add_evaluations(self, evaluations: Iterable[Evaluation], signing_key: Path | None = None) -> None:
        """Append verdicts in a segment of their own, but none for a run that was erased meanwhile.

        Each is stored as it comes, so those before a failure stay. Open a `Journal` afresh to see them.
        """

        def records() -> Iterator[Record]:
            for evaluation in evaluations:
                if self.still_holds(evaluation.run_id):
                    yield codec.encode_evaluation(evaluation)
                    self.check_not_erased(evaluation.run_id)

        key = SigningKey(signing_key) if signing_key else None
        require_own_key(key, self.signers(), WORK_ON_A_COPY)
        append_segment(self.directory, "evaluation", records(), key)

    def check_not_erased(self, run_id: str) -> None:
        """Call this after storing something for a run. An erasure that ends later finds it for itself."""
        if not self.still_holds(run_id):
            raise UsageError(
                f"run {run_id} was erased or pruned while a score or verdict was stored for it; "
                f"`turnspan erase {run_id}` removes that too"
            )

    def signers(self) -> set[str]:
        """Return the public keys that signed its segments, in hex."""
        return signers_of(self.index.segments.values())


class TextCache:
    """The texts that some records refer to, each read once and shared."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._found: dict[str, str] = {}
        self.missing = False

    def find(self, digest: str, segment: str) -> str | None:
        """Return the text with this hash. If it is gone, set `missing` and return None."""
        if digest not in self._found:
            text = self._journal.text(digest, segment)
            if text is None:
                self.missing = True
                return None
            self._found[digest] = text
        return self._found[digest]
