"""How well the audit's `priority` ranks failed runs, and how often `read_from_turn` is the labelled turn.

Each row goes through the real OpenAI client into a journal, tagged with its task. The policy says only
which tools write. The figures without scores come from `turnspan audit --json` itself.
"""

import argparse
import json
import math
import random
import statistics
import subprocess
import sys
import tempfile
from contextlib import closing
from fnmatch import fnmatchcase
from pathlib import Path

from rules import DATA, RESAMPLES, auc, send

import turnspan
from turnspan._checks.policy_file import read_policy
from turnspan._model import names
from turnspan._offline.audit.findings import Rules, audit_run
from turnspan._offline.audit.ranking import Ranking
from turnspan._offline.journal.reader import Journal
from turnspan._offline.journal.selection import EVERYTHING

WRITES = ("book_*", "cancel_*", "exchange_*", "modify_*", "return_*", "send_*", "update_*")


def record(rows, journal):
    turnspan.instrument(journal=journal, console=False)
    for row in rows:
        with turnspan.context(conversation_id=row["id"], tags={"task": row["task"]}):
            turnspan.agent("agent")(send)(row["messages"])
    turnspan.uninstrument()


def audited(journal, *words):
    """Each run's report, by its row's id."""
    command = [sys.executable, "-m", "turnspan", "audit", "--journal", journal, "--json", "--limit", "0"]
    done = subprocess.run([*command, *words], capture_output=True, text=True, check=False)
    if done.returncode not in (0, 1) or not done.stdout:
        sys.exit(done.stderr)
    return {report["conversation_id"]: report for report in json.loads(done.stdout)}


def audited_with_scores(rows, journal, policy):
    """The same, with a score on every run outside the trial being graded: its own would be the answer."""
    rules, by_id, reports = Rules.tuned({}, read_policy(policy)), {row["id"]: row for row in rows}, {}
    with Journal([journal]) as opened:
        runs = [(run, audit_run(run, rules)) for run in opened.runs(EVERYTHING)]
    for trial in {row["trial"] for row in rows}:
        with closing(Ranking(rules, "tag:task")) as ranking:
            for run, audit in runs:
                row = by_id[run.span.attributes[names.CONVERSATION_ID]]
                run.span.attributes.pop(names.SCORE_PREFIX + "passed", None)
                if row["trial"] != trial:
                    run.span.attributes[names.SCORE_PREFIX + "passed"] = not row["failed"]
                ranking.add(run, audit)
            for report in ranking.reports():
                if by_id[report["conversation_id"]]["trial"] == trial:
                    reports[report["conversation_id"]] = report
    return reports


def baseline(row):
    """Length alone, and the first write or else the last turn."""
    replies = [message for message in row["messages"] if message["role"] == "assistant"]
    writing = (
        turn
        for turn, reply in enumerate(replies, 1)
        for call in reply.get("tool_calls") or ()
        if any(fnmatchcase(call["function"]["name"], pattern) for pattern in WRITES)
    )
    return len(replies), next(writing, len(replies))


def guesses(rows, journal, policy):
    """For each method, each row's rank and turn."""
    methods = {
        "No options": audited(journal),
        "`--policy`": audited(journal, "--policy", policy),
        "`--policy --siblings`": audited(journal, "--policy", policy, "--siblings", "tag:task"),
        "The same, with siblings' scores": audited_with_scores(rows, journal, policy),
    }
    return {"Length; first write, else last turn": {row["id"]: baseline(row) for row in rows}} | {
        label: {key: (report["priority"], report["read_from_turn"]) for key, report in reports.items()}
        for label, reports in methods.items()
    }


def ranking_auc(rows, guessed):
    bad, good = ([guessed[row["id"]][0] for row in rows if row["failed"] is side] for side in (True, False))
    return auc(bad, good) if bad and good else None


def exact_turn(rows, guessed):
    """With Wilson's 95% interval, counting each task once. Resampling would give none at 0% or 100%."""
    labelled = [row for row in rows if row["bad_turn"] is not None]
    share = statistics.mean(guessed[row["id"]][1] == row["bad_turn"] for row in labelled)
    pull = 1.96**2 / len({row["task"] for row in labelled})
    middle, reach = share + pull / 2, math.sqrt(pull * share * (1 - share) + pull**2 / 4)
    return f"{share:.0%} ({max(middle - reach, 0) / (1 + pull):.0%} to {(middle + reach) / (1 + pull):.0%})"


def auc_with_interval(rows, guessed):
    """95%, from resampling whole tasks, since the tries at one task are not independent."""
    rng, tasks = random.Random(0), {}
    for row in rows:
        tasks.setdefault(row["task"], []).append(row)
    samples = (rng.choices(list(tasks.values()), k=len(tasks)) for _ in range(RESAMPLES))
    values = [ranking_auc([row for task in sample for row in task], guessed) for sample in samples]
    low, *_, high = statistics.quantiles([value for value in values if value is not None], n=40)
    return f"{ranking_auc(rows, guessed):.2f} ({low:.2f} to {high:.2f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=DATA / "labelled", help="a folder of .jsonl files")
    parser.add_argument("--keep", type=Path, help="a folder in which to leave the journals, or find them")
    arguments, table, headings = parser.parse_args(), {}, []
    if not (paths := sorted(arguments.data.glob("*.jsonl"))):
        sys.exit(f"{arguments.data} holds no .jsonl file.")
    with tempfile.TemporaryDirectory() as temporary:
        policy = Path(temporary, "policy.toml")
        policy.write_text("".join(f'[tools."{pattern}"]\nwrites = true\n' for pattern in WRITES))
        for path in paths:
            rows = [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]
            if not (journal := Path(arguments.keep or temporary, path.stem)).exists():
                record(rows, journal)
            graded = [row for row in rows if not row.get("sibling_only")]
            failed, labelled = (sum(bool(row[key]) for row in graded) for key in ("failed", "bad_turn"))
            print(f"{path.stem}: {len(graded)} runs graded, {failed} failed, {labelled} with a turn.")
            headings += [f"{path.stem} AUC", f"{path.stem} exact turn"]
            for label, guessed in guesses(rows, journal, policy).items():
                table.setdefault(label, []).append(auc_with_interval(graded, guessed))
                table[label].append(exact_turn(graded, guessed))
    print(f"\n| Method | {' | '.join(headings)} |\n|---|{'---|' * len(headings)}")
    for label, cells in table.items():
        print(f"| {label} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
