"""The index's tables, and the rows that a record adds to them."""

import hashlib
import sqlite3
from typing import Any

from turnspan._deliver.journal import late_scores, layout
from turnspan._deliver.journal.codec import ENTRY_TYPES
from turnspan._deliver.journal.layout import Record
from turnspan._model import names
from turnspan._model.actions import action_names
from turnspan._model.recorded import cut_count_of, flags_of, is_outside_runs, scores_of, tags_of
from turnspan._offline.journal.action_rows import action_rows

VERSION = layout.FORMAT * 1000 + 10  # a change to the tables or to what they hold adds one
_TABLES = {
    "segments": """id INTEGER PRIMARY KEY, name TEXT UNIQUE, fingerprint TEXT, problem TEXT,
        bytes INT DEFAULT 0, lines INT DEFAULT 0, checksum INT DEFAULT 0""",
    "texts": "key INT, segment INT, offset INT",
    # `is_entry` is false for what was added afterwards: a verdict or a score. Copies share a `key`.
    "records": "run INT, segment INT, offset INT, is_entry INT, key INT",
    "runs": """id INTEGER PRIMARY KEY, run_id TEXT UNIQUE, trace_id TEXT, parent TEXT, agent TEXT,
        conversation TEXT, start INT, end INT, outcome TEXT,
        input_tokens INT, output_tokens INT, cost REAL,
        user TEXT, imported_from TEXT, cut_texts INT DEFAULT 0, uncertain INT DEFAULT 0,
        is_lone_call INT DEFAULT 0, program TEXT, replay_of TEXT""",
    "tags": "run INT, key TEXT, value TEXT, PRIMARY KEY (run, key)",
    "turns": """id INTEGER PRIMARY KEY, run INT, number INT, segment INT, offset INT, start INT,
        seconds REAL, action TEXT, prompt TEXT, failed INT,
        input_tokens INT, output_tokens INT, cost REAL""",
    "actions": """turn INT, name TEXT, seconds REAL, failed INT,
        input_tokens INT, output_tokens INT, cost REAL, cached_tokens INT""",
    "calls": """run INT, turn INT, start INT, seconds REAL, model TEXT, failed INT,
        input_tokens INT, output_tokens INT, cost REAL, cached_tokens INT""",
    # The last `action` record of each tool call that no turn or end record holds. `number` is its turn's.
    "pending": """run INT, span TEXT, number INT, segment INT, offset INT, start INT, tool TEXT,
        PRIMARY KEY (run, span)""",
    # Tools and flags. Here and in `calls`, `turn` is 0 for what belongs to no turn.
    "labels": "run INT, turn INT, kind TEXT, value TEXT",
    # The latest value of each. `time` is 0 for one that the run gave itself.
    "scores": "run INT, name TEXT, value REAL, is_bool INT, time INT, PRIMARY KEY (run, name)",
    # What `search` looks through. It fills this, and `trigrams`, when it is first used.
    "bodies": "id INTEGER PRIMARY KEY, body TEXT",
}
_INDEXES = (
    "texts (key, segment)",
    "records (run, key)",
    "records (segment, offset)",
    "runs (start)",
    "runs (parent)",
    "runs (replay_of) WHERE replay_of NOT NULL",
    "turns (run)",
    "turns (start)",
    "actions (turn)",
    "labels (kind, value)",
    "labels (run)",
    "pending (span)",
)
_CALL_USAGE = (names.INPUT_TOKENS, names.OUTPUT_TOKENS, names.CALL_COST, names.CACHE_READ_TOKENS)


class Stale(Exception):
    """What was indexed no longer holds, so the index must be built again."""


def has_tables(db: sqlite3.Connection, stamp: int) -> bool:
    """True if the database's tables were made with this stamp."""
    return bool(db.execute("PRAGMA user_version").fetchone()[0] == stamp)


def create_tables(db: sqlite3.Connection, stamp: int) -> None:
    """Make the tables afresh, dropping any that exist."""
    db.execute("DROP TABLE IF EXISTS trigrams")
    for table, columns in _TABLES.items():
        db.execute(f"DROP TABLE IF EXISTS {table}")
        db.execute(f"CREATE TABLE {table} ({columns})")
    for number, index in enumerate(_INDEXES):
        db.execute(f"CREATE INDEX index_{number} ON {index}")
    db.execute(f"PRAGMA user_version = {stamp}")


def text_key(digest: str) -> int:
    """Return the start of a hash as an integer, enough to find a text. The reader compares the whole."""
    return int(digest[:15], 16)


def add_line(db: sqlite3.Connection, segment: int, offset: int, line: bytes) -> bool:
    """Index one line of a segment. Returns False if it is damaged.

    A damaged line adds no figures, but is still listed under its run.
    """
    record, intact = layout.parse(line), layout.is_intact(line)
    if record is None or layout.is_blank(line):
        return intact and record is not None
    try:
        kind = record["type"]
        if kind == "text":
            db.execute("INSERT INTO texts VALUES (?, ?, ?)", (text_key(record["sha256"]), segment, offset))
        elif kind in ENTRY_TYPES or kind in ("evaluation", late_scores.RECORD_TYPE):
            run = _run_number(db, record["run"])
            key = _record_key(record) if intact else None
            if _is_copy(db, run, key, segment):
                return True
            row = (run, segment, offset, kind in ENTRY_TYPES, key)
            db.execute("INSERT INTO records VALUES (?, ?, ?, ?, ?)", row)
            if intact and kind == "turn":
                _add_turn(db, run, segment, offset, record["spans"])
            elif intact and kind == "action":
                _add_pending(db, run, segment, offset, record)
            elif intact and kind == late_scores.RECORD_TYPE:
                score = late_scores.decode(record)
                _add_score(db, run, score.name, score.value, score.time)
            elif intact and kind != "evaluation":
                _add_run_span(db, run, record["spans"])
            if intact and kind in ("turn", "end"):
                _add_doubts(db, run, record["spans"])
                _settle_pending(db, run, record["spans"])
    except (*layout.MALFORMED, sqlite3.ProgrammingError):
        return False
    return intact


def _record_key(record: Record) -> int | None:
    """Return a number that a record shares with its copies, as `export --to` and `import` make them."""
    try:
        if record["type"] in ENTRY_TYPES:
            span = record["spans"][0]
            said: Any = (record["type"], span["span_id"], bool(span["end"]))
        else:
            said = {name: value for name, value in record.items() if name not in layout.CHAIN_MEMBERS}
    except layout.MALFORMED:
        return None
    return text_key(hashlib.sha256(ascii(said).encode()).hexdigest())


def _is_copy(db: sqlite3.Connection, run: int, key: int | None, segment: int) -> bool:
    """True if an older segment has the same record. The oldest is the original, whenever it arrives."""
    other = db.execute(
        """SELECT name < (SELECT name FROM segments WHERE id = ?3) FROM records
        JOIN segments ON segments.id = segment WHERE run = ?1 AND key = ?2 AND segment != ?3""",
        (run, key, segment),
    ).fetchone()
    if other and not other[0]:
        raise Stale
    return other is not None


def _run_number(db: sqlite3.Connection, run_id: str) -> Any:
    if not isinstance(run_id, str):
        raise TypeError(run_id)
    known = db.execute("SELECT id FROM runs WHERE run_id = ?", (run_id,)).fetchone()
    return known[0] if known else db.execute("INSERT INTO runs (run_id) VALUES (?)", (run_id,)).lastrowid


def _text(attributes: Record, name: str) -> str | None:
    value = attributes.get(name)
    return None if value is None else str(value)


def _numbers(attributes: Record, *wanted: str) -> list[float | None]:
    return [value if isinstance(value := attributes.get(name), (int, float)) else None for name in wanted]


def _name_run(db: sqlite3.Connection, run: int, span: Record) -> None:
    """Fill in a run's row from any of its spans, so that a run whose start is gone can be found."""
    attributes = span["attributes"]
    wanted = (names.AGENT_NAME, names.CONVERSATION_ID, names.USER_ID, names.IMPORT_SOURCE, names.RUN_PROGRAM)
    db.execute(
        """UPDATE runs SET start = min(coalesce(start, ?1), ?1), trace_id = ?2, agent = coalesce(?3, agent),
        conversation = coalesce(?4, conversation), user = coalesce(?5, user),
        imported_from = coalesce(?6, imported_from), program = coalesce(?7, program) WHERE id = ?8""",
        (int(span["start"]), str(span["trace_id"]), *(_text(attributes, name) for name in wanted), run),
    )
    db.executemany("REPLACE INTO tags VALUES (?, ?, ?)", [(run, *tag) for tag in tags_of(attributes).items()])


def _add_doubts(db: sqlite3.Connection, run: int, spans: list[Record]) -> None:
    """Note texts that an import found cut, and a turn whose reading nothing confirmed."""
    cut = sum(cut_count_of(span["attributes"]) for span in spans)
    uncertain = bool(spans[0]["attributes"].get(names.UNCERTAIN))
    if cut or uncertain:
        update = "UPDATE runs SET cut_texts = cut_texts + ?, uncertain = uncertain OR ? WHERE id = ?"
        db.execute(update, (cut, uncertain, run))


def _add_labels(db: sqlite3.Connection, run: int, turn: int, spans: list[Record]) -> None:
    attributes = spans[0]["attributes"]
    tools = set(action_names(attributes))
    tools.update(span["attributes"].get(names.TOOL_NAME) for span in spans)
    labels = [("tool", str(tool)) for tool in tools if tool] + [("flag", f) for f in flags_of(attributes)]
    db.executemany("INSERT INTO labels VALUES (?, ?, ?, ?)", [(run, turn, *label) for label in labels])


def _add_turn(db: sqlite3.Connection, run: int, segment: int, offset: int, spans: list[Record]) -> None:
    turn = spans[0]
    attributes = turn["attributes"]
    row = (
        run,
        int(attributes.get(names.TURN_INDEX, 0)),
        segment,
        offset,
        int(turn["start"]),
        (turn["end"] - turn["start"]) / 1e9,
        *(_text(attributes, name) for name in (names.ACTION_NAME, names.PROMPT_HASH)),
        "error" in turn or any("error" in span and span["role"] == "tool" for span in spans),
        *_numbers(attributes, names.TURN_INPUT_TOKENS, names.TURN_OUTPUT_TOKENS, names.TURN_COST),
    )
    _name_run(db, run, turn)
    turn_id = db.execute(f"INSERT INTO turns VALUES (NULL{', ?' * len(row)})", row).lastrowid
    actions = [(turn_id, *action) for action in action_rows(spans)]
    db.executemany("INSERT INTO actions VALUES (?, ?, ?, ?, ?, ?, ?, ?)", actions)
    _add_labels(db, run, turn_id or 0, spans)
    _add_calls(db, run, turn_id or 0, spans)


def _add_pending(db: sqlite3.Connection, run: int, segment: int, offset: int, record: Record) -> None:
    span, number = record["spans"][0], None if record["turn"] is None else int(record["turn"])
    tool = _text(span["attributes"], names.TOOL_NAME)
    row = (run, str(span["span_id"]), number, segment, offset, int(span["start"]), tool)
    db.execute("REPLACE INTO pending VALUES (?, ?, ?, ?, ?, ?, ?)", row)
    _name_run(db, run, span)
    _add_labels(db, run, 0, [span])
    if number is None and is_outside_runs(span["attributes"]):
        db.execute("UPDATE runs SET is_lone_call = 1 WHERE id = ?", (run,))


def _settle_pending(db: sqlite3.Connection, run: int, spans: list[Record]) -> None:
    """Remove from `pending` the calls that this turn or end record holds."""
    for span in (span for span in spans if span["role"] == "tool"):
        db.execute("DELETE FROM pending WHERE run = ? AND span = ?", (run, span["span_id"]))
        if is_outside_runs(span["attributes"]):
            # The call turned out to start this run, so hide its lone-call row, unless that has other calls.
            db.execute(
                """UPDATE runs SET start = NULL WHERE id IN (SELECT run FROM pending WHERE span = ?1)
                AND is_lone_call AND NOT EXISTS (SELECT * FROM pending WHERE run = runs.id AND span != ?1)""",
                (span["span_id"],),
            )
            db.execute("DELETE FROM pending WHERE span = ?", (span["span_id"],))


def _add_calls(db: sqlite3.Connection, run: int, turn: int, spans: list[Record]) -> None:
    for span in spans:
        if span["role"] == "chat":
            attributes = span["attributes"]
            timing = (int(span["start"]), (span["end"] - span["start"]) / 1e9)
            usage = _numbers(attributes, *_CALL_USAGE)
            row = (run, turn, *timing, _text(attributes, names.REQUEST_MODEL), "error" in span, *usage)
            db.execute("INSERT INTO calls VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", row)


def _add_run_span(db: sqlite3.Connection, run: int, spans: list[Record]) -> None:
    span = spans[0]
    attributes = span["attributes"]
    _name_run(db, run, span)
    for column, name in (("parent", names.RUN_PARENT_ID), ("replay_of", names.REPLAY_OF)):
        if other := _text(attributes, name):
            db.execute(f"UPDATE runs SET {column} = ? WHERE id = ?", (other, run))
    if not span["end"]:
        return
    totals = _numbers(attributes, names.RUN_INPUT_TOKENS, names.RUN_OUTPUT_TOKENS, names.RUN_COST)
    db.execute(
        "UPDATE runs SET end = ?, outcome = ?, input_tokens = ?, output_tokens = ?, cost = ? WHERE id = ?",
        (int(span["end"]), _text(attributes, names.RUN_OUTCOME), *totals, run),
    )
    _add_labels(db, run, 0, spans)
    _add_calls(db, run, 0, spans)
    for name, value in scores_of(attributes).items():
        _add_score(db, run, name, value, 0)


def _add_score(db: sqlite3.Connection, run: int, name: str, value: float, time: int) -> None:
    db.execute(
        """INSERT INTO scores VALUES (?1, ?2, ?3, ?4, ?5) ON CONFLICT (run, name)
        DO UPDATE SET value = ?3, is_bool = ?4, time = ?5 WHERE time <= ?5""",
        (run, name, value, isinstance(value, bool), time),
    )
