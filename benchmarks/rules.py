"""How often each rule fires on public runs, how well the audit ranks them, and what the rules cost.

Each row goes through the real OpenAI client into a journal, as one run, and `turnspan audit` reads it.
The data has no tool definitions, permissions or timings, so the rules that need those cannot fire.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import turnspan
from turnspan._checks.rules import Checker, all_rules, live_rules, tuned
from turnspan._model.facts import ActionFacts, TurnFacts

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.corpora import DATA, send

RESAMPLES = 2000


def audited(rows, folder):
    """The audit's report on each row, with every rule on, and the seconds that the command took."""
    turnspan.instrument(journal=folder, console=False)
    for number, row in enumerate(rows):
        with turnspan.context(conversation_id=str(number)):
            turnspan.agent("agent")(send)(row["messages"])
    turnspan.uninstrument()
    command = [sys.executable, "-m", "turnspan", "audit", "--journal", folder, "--json", "--limit", "0"]
    start = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode not in (0, 1) or not done.stdout:
        sys.exit(done.stderr)
    reports = sorted(json.loads(done.stdout), key=lambda report: int(report["conversation_id"]))
    assert len(reports) == len(rows)
    return reports, time.perf_counter() - start


def fired(report):
    return [finding["rule"] for finding in report["findings"]]


def auc(failing, passing):
    """The chance that a failing run ranks above a passing one. A tie counts half."""
    wins = sum((bad > good) + (bad == good) / 2 for bad in failing for good in passing)
    return wins / (len(failing) * len(passing))


def interval(statistic, failing, passing):
    """95%, from resampling the runs of each group."""
    rng = random.Random(0)
    values = sorted(
        statistic(rng.choices(failing, k=len(failing)), rng.choices(passing, k=len(passing)))
        for _ in range(RESAMPLES)
    )
    return f"{values[RESAMPLES // 40]:.2f} to {values[-RESAMPLES // 40]:.2f}"


def print_rates(groups):
    print("| Rule |", " | ".join(f"{name} ({len(reports)})" for name, reports in groups.items()), "|")
    print("|---|" + "---:|" * len(groups))
    tests = {f"`{rule}`": lambda report, rule=rule: rule in fired(report) for rule in all_rules()}
    del tests["`judge`"]
    tests["Any live rule"] = lambda report: bool(live_rules().keys() & fired(report))
    tests["Any finding"] = lambda report: bool(fired(report))
    for label, test in tests.items():
        counts = [(sum(map(test, reports)), len(reports)) for reports in groups.values()]
        print(f"| {label} |", " | ".join(f"{n} ({n / of:.0%})" if n else "0" for n, of in counts), "|")


def print_rankings(failing, passing):
    rankings = {
        "The audit's priority": lambda report: report["priority"],
        "Number of turns": lambda report: report["turns"],
    }
    print("| Ranking | AUC | 95% interval |\n|---|---:|---|")
    for label, key in rankings.items():
        bad, good = list(map(key, failing)), list(map(key, passing))
        print(f"| {label} | {auc(bad, good):.2f} | {interval(auc, bad, good)} |")


def microseconds_a_turn():
    """A healthy turn with one action, two arguments and an observation of 2 KB."""
    turns = [
        TurnFacts(
            index,
            "action",
            "Look it up.",
            actions=[
                ActionFacts("lookup", {"order": f"A{index}", "page": 1}, f"{index:2048}".replace(" ", "x"))
            ],
        )
        for index in range(1, 21)
    ]
    rules = tuned({})

    def check_a_run():
        checker = Checker(rules)
        assert not any(map(checker.check, turns))

    return min(timeit.repeat(check_a_run, number=200, repeat=15)) / 200 / len(turns) * 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=DATA, help="the folder that holds the two .jsonl files")
    parser.add_argument("--keep", type=Path, help="a new folder in which to leave the journals")
    arguments = parser.parse_args()
    print(f"The live rules take {microseconds_a_turn():.1f} µs a turn.\n")
    rows, reports = {}, {}
    with tempfile.TemporaryDirectory() as temporary:
        for name in ("tau-bench-airline", "fireact-hotpotqa"):
            if not (path := arguments.data / f"{name}.jsonl").exists():
                print(f"{path} is absent, so the rules were not measured on public runs.")
                return
            rows[name] = [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]
            reports[name], seconds = audited(rows[name], Path(arguments.keep or temporary, name))
            turns = sum(report["turns"] for report in reports[name])
            print(f"{name}: {turns:,} turns indexed and audited in {seconds:.1f} s.\n")
    tau = list(zip(rows["tau-bench-airline"], reports["tau-bench-airline"], strict=True))
    passing = [report for row, report in tau if row["reward"] == 1]
    failing = [report for row, report in tau if row["reward"] != 1]
    print_rates(
        {"tau-bench passing": passing, "tau-bench failing": failing, "FireAct": reports["fireact-hotpotqa"]}
    )
    print()
    print_rankings(failing, passing)


if __name__ == "__main__":
    main()
