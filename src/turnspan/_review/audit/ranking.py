"""Ranking any number of audited runs, and finding what many of them did at once.

The results wait in a temporary database on disk, so memory does not grow with the number of runs.
"""

import dataclasses
import itertools
import json
import sqlite3
from collections import deque
from collections.abc import Iterator
from typing import Any

from turnspan._model import names
from turnspan._model.recorded import Run
from turnspan._render.printing import iso_time
from turnspan._review.audit.findings import ACROSS_RUNS, Audit, Finding, Rules, score

Report = dict[str, Any]  # what `audit --json` prints for a run

WINDOW_MINUTES = 10
_RUNS_THAT_SET_A_HABIT = 20
_NEW = ""  # the oddity of a tool that its agent had never called
# The rules that are about an action, each with the evidence of which one must match for two findings
# to be the same. Any tool fails now and then, so that alone is no likeness.
_ALIKE_BY = {
    **dict.fromkeys(("unknown_tool", "missing_permission", "blocked", "tool_timeout"), ("tool",)),
    **dict.fromkeys(("invalid_arguments", "observation_schema", "ungrounded"), ("reason",)),
    **dict.fromkeys(("repeated_action", "empty_observation"), ("action",)),
    "tool_error": ("action", "observation"),
}
_SCHEMA = """
    CREATE TABLE reports (id INTEGER PRIMARY KEY, score, start, report);
    CREATE TABLE oddities (agent, tool, rule, mark, run, turn, time, UNIQUE (agent, tool, rule, mark, run));
    CREATE TABLE agents (agent PRIMARY KEY, runs);
    CREATE TABLE debuts (agent, tool, runs_before, time, PRIMARY KEY (agent, tool));
    CREATE TABLE bursts (run, turn, reason, UNIQUE (run, turn));
"""


class Ranking:
    """Give it the runs in the order they started, then read `reports` once."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._database = sqlite3.connect("")
        self._database.executescript(_SCHEMA)

    def close(self) -> None:
        self._database.close()

    def add(self, run: Run, audit: Audit) -> None:
        attributes = run.span.attributes
        report = {
            "run_id": run.id,
            "trace_id": f"{run.span.trace_id:032x}",
            "agent": attributes.get(names.AGENT_NAME),
            "conversation_id": attributes.get(names.CONVERSATION_ID),
            "start": iso_time(run.span.start),
            "outcome": attributes.get(names.RUN_OUTCOME),
            "turns": len(run.turns),
            "not_checked": audit.not_checked,
        }
        findings = [dataclasses.asdict(finding) for finding in audit.findings]
        row = self._database.execute("INSERT INTO reports (start) VALUES (?)", (run.span.start,)).lastrowid
        self._store(row, report, findings)
        if ACROSS_RUNS in self._rules.in_force:
            self._note_oddities(row, run, audit.findings)

    def _store(self, row: int | None, report: Report, findings: list[dict[str, Any]]) -> None:
        findings.sort(key=lambda finding: (finding["turn"] is None, finding["turn"]))
        report["score"] = score(finding["rule"] for finding in findings)
        report["first_suspect_turn"] = findings[0]["turn"] if findings else None
        report["findings"] = findings
        update = "UPDATE reports SET score = ?, report = ? WHERE id = ?"
        self._database.execute(update, (report["score"], json.dumps(report), row))

    def _note_oddities(self, row: int | None, run: Run, findings: list[Finding]) -> None:
        execute, agent = self._database.execute, str(run.span.attributes.get(names.AGENT_NAME))
        (runs_so_far,) = execute("SELECT runs FROM agents WHERE agent = ?", (agent,)).fetchone() or (0,)
        execute("REPLACE INTO agents VALUES (?, ?)", (agent, runs_so_far + 1))
        odd: dict[int | None, list[Finding]] = {}
        for finding in findings:
            if finding.rule in _ALIKE_BY and "action" in finding.evidence:
                odd.setdefault(finding.turn, []).append(finding)
        for turn in run.turns:
            attributes: dict[str, Any] = turn.span.attributes
            if names.ACTION_NAME not in attributes:
                continue
            tools = list(dict.fromkeys(attributes.get(names.ACTION_NAMES, [attributes[names.ACTION_NAME]])))
            start = turn.span.start
            oddities = [(tool, _NEW, "") for tool in tools if self._is_new(agent, tool, runs_so_far, start)]
            for finding in odd.get(turn.index, ()):
                action = f"{finding.evidence['action']} "
                tool = next((tool for tool in tools if action.startswith(f"{tool} ")), tools[0])
                marks = {"tool": tool, "reason": finding.reason, **finding.evidence}
                oddities += [(tool, finding.rule, marks[by]) for by in _ALIKE_BY[finding.rule] if by in marks]
            rows = [(agent, *oddity, row, turn.index, start) for oddity in oddities]
            self._database.executemany("INSERT OR IGNORE INTO oddities VALUES (?, ?, ?, ?, ?, ?, ?)", rows)

    def _is_new(self, agent: str, tool: str, runs_so_far: int, time: int) -> bool:
        execute = self._database.execute
        execute("INSERT OR IGNORE INTO debuts VALUES (?, ?, ?, ?)", (agent, tool, runs_so_far, time))
        select = "SELECT runs_before, time FROM debuts WHERE agent = ? AND tool = ?"
        runs_before, debut = execute(select, (agent, tool)).fetchone()
        return bool(runs_before >= _RUNS_THAT_SET_A_HABIT and time - debut <= WINDOW_MINUTES * 60e9)

    def _find_bursts(self) -> None:
        many = int(self._rules.in_force[ACROSS_RUNS])
        rows = self._database.execute("SELECT * FROM oddities ORDER BY agent, tool, rule, mark, time")
        for (_, tool, rule, _), group in itertools.groupby(rows, lambda row: row[:4]):
            what = (
                f"{tool}, which this agent had never called,"
                if rule == _NEW
                else f"the same {rule} on {tool}"
            )
            reason = f"{what} in {many} or more runs within {WINDOW_MINUTES} minutes"
            latest: deque[int] = deque()
            unmarked: deque[tuple[int, int, str]] = deque()
            for *_, run, turn, time in group:
                latest.append(time)
                unmarked.append((run, turn, reason))
                for queue in (latest, unmarked):
                    if len(queue) > many:
                        queue.popleft()
                if len(latest) == many and time - latest[0] <= WINDOW_MINUTES * 60e9:
                    self._database.executemany("INSERT OR IGNORE INTO bursts VALUES (?, ?, ?)", unmarked)
                    unmarked.clear()

    def reports(self) -> Iterator[Report]:
        """The highest score first, and of equal scores the newest."""
        execute = self._database.execute
        if ACROSS_RUNS in self._rules.in_force:
            self._find_bursts()
        bursts = execute("SELECT * FROM bursts ORDER BY run, turn")
        for row, group in itertools.groupby(bursts, lambda burst: burst[0]):
            report = json.loads(execute("SELECT report FROM reports WHERE id = ?", (row,)).fetchone()[0])
            added = [dataclasses.asdict(Finding(ACROSS_RUNS, turn, reason)) for _, turn, reason in group]
            self._store(row, report, report["findings"] + added)
        execute("CREATE INDEX by_rank ON reports (score, start)")
        for (stored,) in execute("SELECT report FROM reports ORDER BY score DESC, start DESC"):
            yield json.loads(stored)
