"""How near `turnspan profile` comes to the truth, on a scripted model with real tokens and a cache.

The model is tests/support/billing_model.py, and the runs are in billed_runs.py beside it. An error is the
gap between a tool's billed tokens in one run's profile and the true count, as a share of the true count.
The tool whose results are a word long is given apart. The first use downloads GPT-2's vocabulary from
Hugging Face.
"""

import argparse
import os
import statistics
import sys
import tempfile
from collections import Counter
from pathlib import Path

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import billed_runs, coding_session, corpora
from support.billed_runs import COMPACTED, HEALTHY, PARALLEL, PLANTED, PLANTED_TURN, RESULTS, TINY

TARGET = 0.05
OTHER_SOURCES = ("system", "tools", "user", "assistant")


def played(case, seeds):
    for seed in range(seeds):
        with tempfile.TemporaryDirectory() as journal:
            yield billed_runs.play(case, seed, journal)


def spread(errors, names):
    found = [run[name] for run in errors for name in names if name in run]
    return f"{statistics.median(found):7.1%} {max(found):7.1%}" if found else " " * 15


def check_sources(cases, seeds, details):
    """Prints a row for each case, and returns the names of those that miss the target."""
    print(f"{'median and worst error':36} {'tools':>15} {'one-word tool':>15} {'other sources':>15}  misses")
    failed, tools = [], [tool for tool in RESULTS if tool != TINY]
    for name, case in cases.items():
        runs = list(played(case, seeds))
        errors = [billed_runs.errors(*run) for run in runs]
        misses = Counter(miss["cause"] for profile, _ in runs for miss in profile["misses"])
        columns = [spread(errors, names) for names in (tools, [TINY], OTHER_SOURCES)]
        print(f"{name:36}", *columns, "", dict(misses) or "none")
        for source in (*RESULTS, *OTHER_SOURCES) if details else ():
            print(f"  {source:34}", spread(errors, [source]))
        is_off = name not in PARALLEL and any(run[tool] > TARGET for run in errors for tool in tools)
        if is_off or set(misses) - ({"history"} if case.compaction else set()):
            failed.append(name)
    return failed


def check_causes(cases, seeds):
    failed = []
    for name, case in cases.items():
        found = [[(miss["turn"], miss["cause"]) for miss in run["misses"]] for run, _ in played(case, seeds)]
        if case.cause == "not_requested":
            wrong = [misses for misses in found if {cause for _, cause in misses} != {case.cause}]
        else:
            wrong = [misses for misses in found if misses != [(PLANTED_TURN, case.cause)]]
        print(f"{name:36} found in {seeds - len(wrong)} of {seeds} runs", *wrong)
        failed += [name] if wrong else []
    return failed


def report_session():
    if not (corpora.DATA / coding_session.FILE).exists():
        print(f"{coding_session.FILE} is not in {corpora.DATA}")
        return
    rows = corpora.load(coding_session.FILE)
    with tempfile.TemporaryDirectory() as journal:
        profile = coding_session.play_back(rows, journal)
    misses, counted = profile["misses"], coding_session.missed_tokens(rows)
    placed = sum(row["cost_usd"] for row in profile["sources"])
    print(f"The session cost ${coding_session.cost_usd(rows):.4f}, and its sources come to ${placed:.4f}")
    for row in profile["sources"]:
        print(f"  {row['tool'] or row['source']:12} {row['tokens']:12,} ${row['cost_usd']:.2f}")
    print(f"Counted from the usage: {len(counted)} misses of {sum(counted.values()):,} tokens")
    tokens, wasted = (sum(miss[key] for miss in misses) for key in ("tokens", "wasted_usd"))
    print(f"In the profile: {len(misses)} misses of {tokens:,} tokens, ${wasted:.2f}")
    print(" ", dict(Counter(miss["cause"] for miss in misses)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5, help="runs of each case")
    parser.add_argument("--only", default="", help="only the cases with this in their name")
    parser.add_argument("--details", action="store_true", help="give each tool and source")
    options = parser.parse_args()

    def chosen(cases):
        return {name: case for name, case in cases.items() if options.only in name}

    failed = check_sources(chosen(HEALTHY | COMPACTED | PARALLEL), options.seeds, options.details)
    failed += check_causes(chosen(PLANTED), options.seeds)
    if options.only in "session":
        report_session()
    sys.exit(f"Missed the target: {'; '.join(failed)}" if failed else 0)
