"""A temporary database for an audit's results, so that memory does not grow with the number of runs."""

import json
import sqlite3
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

Report = dict[str, Any]  # what `audit --json` prints for a run

_SCHEMA = """
    CREATE TABLE reports (id INTEGER PRIMARY KEY, priority, findings, start, report);
    CREATE TABLE tries (task, run, summary);
    CREATE TABLE oddities (agent, tool, rule, mark, run, turn, time, UNIQUE (agent, tool, rule, mark, run));
    CREATE TABLE agents (agent PRIMARY KEY, runs);
    CREATE TABLE debuts (agent, tool, runs_before, time, PRIMARY KEY (agent, tool));
    CREATE TABLE bursts (run, turn, reason, UNIQUE (run, turn));
"""


class Oddity(NamedTuple):
    """Something unusual that a turn did. Two with the same first four fields are alike."""

    agent: str
    tool: str
    rule: str
    mark: str
    run: int  # the number that `add_run` gave
    turn: int
    time: int


class Burst(NamedTuple):
    """A turn whose oddity many runs showed at about the same time."""

    run: int
    turn: int
    reason: str


class AuditStore:
    """The reports and oddities of one audit, on disk until it is closed."""

    def __init__(self) -> None:
        self._db = sqlite3.connect("")
        self._db.executescript(_SCHEMA)

    def close(self) -> None:
        self._db.close()

    def add_run(self, start: int) -> int:
        """Make a place for a run's report, and return its number."""
        return self._db.execute("INSERT INTO reports (start) VALUES (?)", (start,)).lastrowid or 0

    def save_report(self, run: int, report: Report) -> None:
        update = "UPDATE reports SET priority = ?, findings = ?, report = ? WHERE id = ?"
        self._db.execute(update, (report.get("priority"), len(report["findings"]), json.dumps(report), run))

    def report(self, run: int) -> Report:
        (stored,) = self._db.execute("SELECT report FROM reports WHERE id = ?", (run,)).fetchone()
        report: Report = json.loads(stored)
        return report

    def ranked_reports(self) -> Iterator[Report]:
        """Yield the highest priority first. Of equals, the one with most findings, and then the newest."""
        self._db.execute("CREATE INDEX IF NOT EXISTS by_priority ON reports (priority, findings, start)")
        query = "SELECT report FROM reports ORDER BY priority DESC, findings DESC, start DESC"
        for (stored,) in self._db.execute(query):
            yield json.loads(stored)

    def add_try(self, task: str, run: int | None, summary: str) -> None:
        """Store the summary of one try at a task. `run` is None if it has no report."""
        self._db.execute("INSERT INTO tries VALUES (?, ?, ?)", (task, run, summary))

    def tries(self) -> Iterator[tuple[str, int | None, str]]:
        """Yield what `add_try` was given, each task's together."""
        self._db.execute("CREATE INDEX IF NOT EXISTS by_task ON tries (task)")
        return self._db.execute("SELECT * FROM tries ORDER BY task")

    def count_run_of(self, agent: str) -> int:
        """Count one more run of the agent, and return how many came before it."""
        (earlier,) = self._db.execute("SELECT runs FROM agents WHERE agent = ?", (agent,)).fetchone() or (0,)
        self._db.execute("REPLACE INTO agents VALUES (?, ?)", (agent, earlier + 1))
        return int(earlier)

    def first_use(self, agent: str, tool: str, runs_before: int, time: int) -> tuple[int, int]:
        """Note a use of a tool, and return the `runs_before` and `time` of the agent's first use of it."""
        self._db.execute("INSERT OR IGNORE INTO debuts VALUES (?, ?, ?, ?)", (agent, tool, runs_before, time))
        select = "SELECT runs_before, time FROM debuts WHERE agent = ? AND tool = ?"
        runs_before, time = self._db.execute(select, (agent, tool)).fetchone()
        return runs_before, time

    def add_oddities(self, oddities: Iterable[Oddity]) -> None:
        """Store them. Of a run's that are alike, only the first is kept."""
        self._db.executemany("INSERT OR IGNORE INTO oddities VALUES (?, ?, ?, ?, ?, ?, ?)", oddities)

    def oddities(self) -> Iterator[Oddity]:
        """Yield those that are alike together, oldest first."""
        return map(
            Oddity._make, self._db.execute("SELECT * FROM oddities ORDER BY agent, tool, rule, mark, time")
        )

    def add_bursts(self, bursts: Iterable[Burst]) -> None:
        """Store them. Only a turn's first is kept."""
        self._db.executemany("INSERT OR IGNORE INTO bursts VALUES (?, ?, ?)", bursts)

    def bursts(self) -> Iterator[Burst]:
        """Yield them by run and turn."""
        return map(Burst._make, self._db.execute("SELECT * FROM bursts ORDER BY run, turn"))
