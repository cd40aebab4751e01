"""Which runs make up each conversation in a journal."""

from collections.abc import Collection

from turnspan._offline.journal.reader import Journal
from turnspan._offline.journal.selection import Selection


class Conversations:
    """Every run's conversation. Two users never share one. A retest, or a run with no id, has its own."""

    def __init__(self, journal: Journal) -> None:
        select = """SELECT run_id, parent, user, CASE WHEN replay_of IS NULL THEN conversation END
            FROM runs WHERE start NOT NULL ORDER BY start, run_id"""
        self._journal = journal
        self._callers: dict[str, str | None] = {}
        self._runs: dict[str, list[str]] = {}
        owners: dict[str, tuple[str | None, str | None]] = {}
        by_key: dict[object, list[str]] = {}
        for run_id, caller, user, conversation in journal.index.query(select):
            if owners.get(caller) == (user, conversation):
                self._runs[run_id] = self._runs[caller]
            else:
                self._runs[run_id] = by_key.setdefault((user, conversation) if conversation else run_id, [])
                self._runs[run_id].append(run_id)
            self._callers[run_id], owners[run_id] = caller, (user, conversation)

    def runs_with(self, run_id: str) -> list[str]:
        """Return the runs of this one's conversation, oldest first, without those nested in them."""
        return self._runs.get(run_id, [run_id])

    def selected(self, selection: Selection) -> list[list[str]]:
        """Return the runs of each conversation that has a selected run, the latest to have one first."""
        where, parameters = selection.of_runs()
        select = f"SELECT run_id FROM runs WHERE {where} ORDER BY start DESC, run_id DESC"
        found = (self.runs_with(run_id) for (run_id,) in self._journal.index.query(select, parameters))
        return list({runs[0]: runs for runs in found}.values())

    def in_order(self, run_ids: Collection[str]) -> list[str]:
        """Order runs that come oldest first by conversation, each followed by those nested in it."""
        firsts: dict[str, int] = {}
        ranks: dict[str | None, tuple[int, int]] = {}
        for age, run_id in enumerate(run_ids):
            own = firsts.setdefault(self.runs_with(run_id)[0], age), age
            ranks[run_id] = ranks.get(self._callers.get(run_id), own)
        return sorted(run_ids, key=ranks.__getitem__)
