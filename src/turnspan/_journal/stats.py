"""Counts, errors, latency and cost over a journal."""

from dataclasses import dataclass, field
from typing import Literal

from turnspan._journal.reader import Journal
from turnspan._journal.selection import Selection

Grouping = Literal["action", "model", "prompt"]


@dataclass(slots=True)
class Score:
    """Of the runs that have this score: the share that passed if it is a bool, else its mean."""

    runs: int
    kind: Literal["pass_rate", "mean"]
    value: float


@dataclass(slots=True)
class Group:
    """Sums over model calls when grouped by model, and otherwise over turns. An unknown sum is None."""

    name: str | None
    count: int = 0
    errors: int = 0
    p50_seconds: float | None = None
    p95_seconds: float | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    cost_usd: float | None = None
    unpriced: int = 0  # how many of `count` are not in `cost_usd`
    scores: dict[str, Score] = field(default_factory=dict)


def stats(journal: Journal, by: Grouping, selection: Selection) -> list[Group]:
    """Return the sums for each action, model or prompt, the largest group first."""
    table, name, (where, parameters) = {
        "action": ("turns", "coalesce(action, '(' || turns.outcome || ')')", selection.of_turns()),
        "prompt": ("turns", "turns.prompt", selection.of_turns()),
        "model": ("calls", "model", selection.of_calls()),
    }[by]
    # A percentile is the smallest value that at least that share of the values do not exceed.
    found = journal.index.query(
        f"""SELECT name, count(*), sum(failed), min(CASE WHEN share >= 0.5 THEN seconds END),
            min(CASE WHEN share >= 0.95 THEN seconds END),
            sum(input_tokens), sum(output_tokens), sum(cost), sum(cost IS NULL)
        FROM (
            SELECT {name} AS name, failed, seconds, {table}.input_tokens, {table}.output_tokens, {table}.cost,
                cume_dist() OVER (PARTITION BY {name} ORDER BY seconds) AS share
            FROM {table} JOIN runs ON runs.id = {table}.run WHERE {where}
        ) GROUP BY name ORDER BY count(*) DESC, name""",
        parameters,
    )
    groups = {row[0]: Group(*row) for row in found}
    if by == "prompt":
        _add_scores(journal, groups, selection)
    return list(groups.values())


def _add_scores(journal: Journal, groups: dict[str | None, Group], selection: Selection) -> None:
    where, parameters = selection.of_runs()
    for prompt, name, runs, all_bool, mean in journal.index.query(
        f"""SELECT prompt, name, count(*), min(is_bool), avg(value) FROM scores
        JOIN runs ON runs.id = scores.run WHERE {where} AND value NOT NULL GROUP BY prompt, name""",
        parameters,
    ):
        score = Score(runs, "pass_rate" if all_bool else "mean", mean)
        groups.setdefault(prompt, Group(prompt)).scores[name] = score
