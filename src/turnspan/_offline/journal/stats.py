"""Counts, errors, latency and cost over a journal."""

from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from turnspan._model import evidence, names
from turnspan._model.entries import Entry
from turnspan._model.hashing import sha256
from turnspan._model.records import text_of
from turnspan._offline.journal.reader import Journal, TextCache
from turnspan._offline.journal.selection import Condition, Selection

BY_TAG = "tag:"  # followed by the tag's key
# What a group counts, for each grouping but a tag's.
_UNITS = {"action": "action", "model": "call", "prompt": "turn", "agent": "run", "user": "run"}
GROUPINGS = tuple(_UNITS)

# A run that has not ended has spent what its turns have.
_SPENT = "CASE WHEN runs.end THEN runs.{0} ELSE (SELECT sum({0}) FROM turns WHERE run = runs.id) END AS {0}"
# Only a model call records what it read from the cache, so a turn's or a run's is the sum over its calls.
_JOIN_CACHED = """LEFT JOIN (SELECT {0} AS owner, sum(cached_tokens) AS cached_tokens FROM calls GROUP BY {0})
    ON owner = {0}s.id"""
_FAILED_OUTCOMES = "'error', 'blocked', 'incomplete'"


@dataclass(slots=True)
class Score:
    """Of the runs that have this score: the share that passed if it is a bool, else its mean."""

    runs: int
    kind: Literal["pass_rate", "mean"]
    value: float


@dataclass(slots=True)
class Group:
    """Sums over actions, turns, model calls or runs, as `unit_of` says. An unknown sum is None."""

    name: str | None
    count: int = 0
    errors: int = 0
    p50_seconds: float | None = None
    p95_seconds: float | None = None
    input_tokens: int | None = None
    cached_tokens: int | None = None  # the part of `input_tokens` that was read from the cache
    output_tokens: int | None = None
    cost_usd: float | None = None
    unpriced: int = 0  # how many of `count` are not in `cost_usd`
    scores: dict[str, Score] = field(default_factory=dict)
    # These two are None by action and by model, since a run has several of those.
    runs: int | None = None
    cost_per_run_usd: float | None = None  # over the runs that ended and have a cost


def unit_of(by: str) -> str:
    """Return what a group of this kind counts: `action`, `turn`, `call` or `run`."""
    return "run" if by.startswith(BY_TAG) else _UNITS[by]


def stats(journal: Journal, by: str, selection: Selection) -> list[Group]:
    """Return the sums for each value of `by`, one of `GROUPINGS` or a tag, the largest group first."""
    members, parameters = _runs(by, selection) if unit_of(by) == "run" else _parts(by, selection)
    # A percentile is the smallest value that at least that share of the known values do not exceed.
    found = journal.index.query(
        f"""SELECT name, count(*), sum(failed), min(CASE WHEN share >= 0.5 THEN seconds END),
            min(CASE WHEN share >= 0.95 THEN seconds END),
            sum(input_tokens), sum(cached_tokens), sum(output_tokens), sum(cost), sum(cost IS NULL)
        FROM (
            SELECT *, cume_dist() OVER (PARTITION BY name, seconds IS NULL ORDER BY seconds) AS share
            FROM ({members})
        ) GROUP BY name ORDER BY count(*) DESC, name""",
        parameters,
    )
    groups = {row[0]: Group(*row) for row in found}
    if by not in ("action", "model"):
        _add_run_figures(journal, groups, *_runs(by, selection))
    return list(groups.values())


def first_uses(journal: Journal, prompts: Container[str | None]) -> Iterator[tuple[str, int, str | None]]:
    """Yield each of these hashes, its first use in the whole journal and its text, the oldest first."""
    for digest, start, segment, offset in journal.index.query(
        """SELECT prompt, min(start), name, offset FROM turns JOIN segments ON segments.id = segment
        WHERE prompt NOT NULL GROUP BY prompt ORDER BY 2"""
    ):
        if digest in prompts:
            turn = journal.read(segment, offset, TextCache(journal))
            yield digest, start, _prompt_in(turn, digest) if isinstance(turn, Entry) else None


def _prompt_in(turn: Entry, digest: str) -> str | None:
    if isinstance(stored := evidence.PROMPT.read(turn.spans[0]), str):
        return stored
    # An imported turn has its prompt only in what was sent.
    for content in (span.content for span in turn.spans):
        instructions = {"role": "system", "parts": content.get(names.SYSTEM_INSTRUCTIONS, [])}
        for text in map(text_of, (instructions, *content.get(names.INPUT_MESSAGES, ()))):
            if sha256(text) == digest:
                return text
    return None


def _parts(by: str, selection: Selection) -> Condition:
    """Select the actions, turns or model calls to sum."""
    table, name, source = {
        "action": ("actions", "name", "actions JOIN turns ON turns.id = actions.turn"),
        "prompt": ("turns", "prompt", f"turns {_JOIN_CACHED.format('turn')}"),
        "model": ("calls", "model", "calls"),
    }[by]
    where, parameters = selection.of_calls() if by == "model" else selection.of_turns()
    if by == "action" and selection.tool is not None:
        # If another tool called it, it is no action, and the actions of its turn stand for it.
        where += " AND (name = ? OR ? NOT IN (SELECT name FROM actions WHERE turn = turns.id))"
        parameters += [selection.tool] * 2
    own = (f"{table}.{column}" for column in ("failed", "seconds", "input_tokens", "output_tokens", "cost"))
    select = f"""SELECT {name} AS name, {", ".join(own)}, cached_tokens
        FROM {source} JOIN runs ON runs.id = run WHERE {where}"""
    return select, parameters


def _runs(by: str, selection: Selection) -> Condition:
    where, parameters = selection.of_runs()
    name, source = f"runs.{by}", "runs"
    if by == "prompt":  # a run counts under each prompt that it used
        where, parameters = selection.of_turns()
        used = f"SELECT DISTINCT run, prompt FROM turns JOIN runs ON runs.id = run WHERE {where}"
        name, source, where = "prompt", f"({used}) AS used JOIN runs ON runs.id = used.run", "1"
    elif by.startswith(BY_TAG):
        name = "(SELECT value FROM tags WHERE run = runs.id AND key = ?)"
        parameters = [by.removeprefix(BY_TAG), *parameters]
    spent = ", ".join(map(_SPENT.format, ("input_tokens", "output_tokens", "cost")))
    select = f"""SELECT runs.id, {name} AS name, coalesce(outcome IN ({_FAILED_OUTCOMES}), 0) AS failed,
        (runs.end - runs.start) / 1e9 AS seconds, {spent}, cached_tokens
        FROM {source} {_JOIN_CACHED.format("run")} WHERE {where} AND NOT is_lone_call"""
    return select, parameters


def _add_run_figures(
    journal: Journal, groups: dict[str | None, Group], runs: str, parameters: list[Any]
) -> None:
    for name, count, mean_cost in journal.index.query(
        f"SELECT name, count(*), avg(CASE WHEN seconds NOT NULL THEN cost END) FROM ({runs}) GROUP BY name",
        parameters,
    ):
        groups[name].runs, groups[name].cost_per_run_usd = count, mean_cost
    for name, score, count, all_bool, mean in journal.index.query(
        f"""SELECT chosen.name, scores.name, count(*), min(is_bool), avg(value) FROM scores
        JOIN ({runs}) AS chosen ON chosen.id = scores.run WHERE value NOT NULL GROUP BY 1, 2""",
        parameters,
    ):
        groups[name].scores[score] = Score(count, "pass_rate" if all_bool else "mean", mean)
