"""Ranking any number of audited runs, and finding what many of them did at once.

The results wait in a temporary database on disk, so memory does not grow with the number of runs.
"""

import dataclasses
import itertools
from collections import Counter, deque
from collections.abc import Iterator
from typing import Any

from turnspan._checks.rules import all_rules
from turnspan._model import names
from turnspan._model.recorded import RecordedRun
from turnspan._offline.audit.findings import ACROSS_RUNS, Audit, Finding, Rules
from turnspan._offline.audit.priority import Siblings, lead_of, lengths_of
from turnspan._offline.audit.tries import Try, task_of, try_of
from turnspan._offline.journal.audit_store import AuditStore, Burst, Oddity, Report
from turnspan._offline.printing.tables import iso_time

WINDOW_MINUTES = 10
_BASELINE_RUNS = 20  # a tool is new to an agent only after this many audited runs without it
_NEW = ""  # in place of a rule's name, for a tool that its agent had never called


class Ranking:
    """Puts audited runs in order. Add the runs in the order they started, then read `reports`."""

    def __init__(self, rules: Rules, siblings: str | None = None) -> None:
        self._rules, self._siblings = rules, siblings
        self.runs_without_siblings = 0  # known once `reports` has begun
        self.has_seen_writes = False
        self._runs_by_turns: Counter[int] = Counter()
        self._alike_by = {name: rule.alike_by for name, rule in all_rules().items() if rule.alike_by}
        self._database = AuditStore()

    def close(self) -> None:
        self._database.close()

    def add(self, run: RecordedRun, audit: Audit) -> None:
        attributes = run.span.attributes
        report = {
            "run_id": run.id,
            "trace_id": f"{run.span.trace_id:032x}",
            "agent": attributes.get(names.AGENT_NAME),
            "conversation_id": attributes.get(names.CONVERSATION_ID),
            "start": iso_time(run.span.start),
            "outcome": run.outcome if run.is_lone_call else attributes.get(names.RUN_OUTCOME),
            "turns": len(run.turns),
            "pending_calls": [
                {"turn": group.turn, "place": group.place, "name": call.name, "ended": not call.only_began}
                for group in run.pending
                for call in group.with_inner_calls()
            ],
            "not_checked": audit.not_checked,
        }
        findings = [dataclasses.asdict(finding) for finding in audit.findings]
        row = self._database.add_run(run.span.start)
        self._store(row, report, findings)
        self._add_try(row, run)
        if ACROSS_RUNS in self._rules.in_force:
            self._note_oddities(row, run, audit.findings)

    def add_for_comparison(self, run: RecordedRun) -> None:
        """Add a run that gets no report, and may be a sibling of one that does."""
        self._add_try(None, run)

    def _add_try(self, row: int | None, run: RecordedRun) -> None:
        summary = try_of(run, self._rules.policy)
        self._runs_by_turns[summary.turns] += 1
        self.has_seen_writes |= bool(summary.writes)
        self._database.add_try(task_of(run, self._siblings) or run.id, row, summary.encoded())

    def _add_leads(self) -> None:
        """Give each report its priority. The summaries of one task's tries are in memory at a time."""
        lengths = lengths_of(self._runs_by_turns)
        for _, group in itertools.groupby(self._database.tries(), lambda each: each[0]):
            tries = [(row, Try.decoded(summary)) for _, row, summary in group]
            siblings = Siblings([summary for _, summary in tries], are_writes_known=self.has_seen_writes)
            for row, summary in tries:
                if row is not None:
                    report = self._database.report(row)
                    lead = lead_of(summary, report["findings"], siblings, lengths[summary.turns])
                    self._database.save_report(row, report | lead._asdict())
                    self.runs_without_siblings += len(tries) == 1

    def _store(self, row: int, report: Report, findings: list[dict[str, Any]]) -> None:
        findings.sort(key=lambda finding: (finding["turn"] is None, finding["turn"]))
        report["findings"] = findings
        self._database.save_report(row, report)

    def _note_oddities(self, row: int, run: RecordedRun, findings: list[Finding]) -> None:
        """Store the run's findings about actions, and its uses of tools that are new to the agent."""
        agent = str(run.span.attributes.get(names.AGENT_NAME))
        runs_so_far = self._database.count_run_of(agent)
        odd: dict[int | None, list[Finding]] = {}
        for finding in findings:
            if finding.rule in self._alike_by and "action" in finding.evidence:
                odd.setdefault(finding.turn, []).append(finding)
        for turn in run.turns:
            if not (tools := list(dict.fromkeys(action.name for action in turn.actions))):
                continue
            start = turn.span.start
            oddities = [(tool, _NEW, "") for tool in tools if self._is_new(agent, tool, runs_so_far, start)]
            for finding in odd.get(turn.index, ()):
                action = f"{finding.evidence['action']} "
                tool = next((tool for tool in tools if action.startswith(f"{tool} ")), tools[0])
                marks = {"tool": tool, "reason": finding.reason, **finding.evidence}
                oddities += [
                    (tool, finding.rule, marks[by]) for by in self._alike_by[finding.rule] if by in marks
                ]
            self._database.add_oddities(Oddity(agent, *each, row, turn.index, start) for each in oddities)

    def _is_new(self, agent: str, tool: str, runs_so_far: int, time: int) -> bool:
        runs_before, debut = self._database.first_use(agent, tool, runs_so_far, time)
        return bool(runs_before >= _BASELINE_RUNS and time - debut <= WINDOW_MINUTES * 60e9)

    def _find_bursts(self) -> None:
        """Mark the turns whose oddity many runs shared within one window of time."""
        many = int(self._rules.in_force[ACROSS_RUNS])
        for (_, tool, rule, _), group in itertools.groupby(self._database.oddities(), lambda each: each[:4]):
            what = (
                f"{tool}, which this agent had never called,"
                if rule == _NEW
                else f"the same {rule} on {tool}"
            )
            reason = f"{what} in {many} or more runs within {WINDOW_MINUTES} minutes"
            latest: deque[int] = deque()
            unmarked: deque[Burst] = deque()
            for *_, run, turn, time in group:
                latest.append(time)
                unmarked.append(Burst(run, turn, reason))
                for queue in (latest, unmarked):
                    if len(queue) > many:
                        queue.popleft()
                if len(latest) == many and time - latest[0] <= WINDOW_MINUTES * 60e9:
                    self._database.add_bursts(unmarked)
                    unmarked.clear()

    def reports(self) -> Iterator[Report]:
        """Yield the reports, once: the highest priority first."""
        if ACROSS_RUNS in self._rules.in_force:
            self._find_bursts()
        for row, group in itertools.groupby(self._database.bursts(), lambda burst: burst.run):
            report = self._database.report(row)
            added = [dataclasses.asdict(Finding(ACROSS_RUNS, turn, reason)) for _, turn, reason in group]
            self._store(row, report, report["findings"] + added)
        self._add_leads()
        yield from self._database.ranked_reports()
