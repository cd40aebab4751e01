"""Memory under a long load, and finding a request's run among many. Exits 1 if a target is missed.

The agent and the stubs are those of overhead.py, with turnspan on its own provider. One process takes
100,000 turns under `@agent`, in runs of 100. Another takes 100,000 inferred runs, half as message lists
and half as growing prompts: a third answer at once, a third after a tool call, and a third are abandoned
at a tool call. Resident memory is read from /proc after each fifth, following a flush and a garbage
collection. The first fifth fills the bounded tables and caches, so growth is counted from its end. The
exported spans must account for every run and turn.

Then 3,000 inferred runs are left open at a tool call, each after a request of 200 KB of its own text: as
the task, as one result, or as 100 results. The figure is the resident memory that they add to a warmed-up
process, and no run may end. An `@agent` run shares its text with the program, which keeps it alive, so a
tenth as many are held open, and the figure includes that text.

A request's run is found with 1 and with 1,000 runs open, all with the same system prompt or template.
Each request comes from an empty context, so nothing but its text identifies the run. The two processes
take turns on the same runs of 6 turns. "Finding its run" is the median time of the look-up for a
request that continues a run, and "finding it new" for one that starts a run. "Whole turn" is process
time, with the loop's own work. A ratio is the median of the rounds' ratios.
"""

import argparse
import sys
from contextlib import ExitStack
from statistics import median

from harness import Targets, Worker, interleave, positive, print_machine, print_table, ratios

TURNS_IN_A_RUN = 100
READINGS = 5
MANY_OPEN = 1000
MOST_GROWTH_BYTES = 5_000_000
MOST_SLOWDOWN = 1.5
LARGE_RUNS = 3000
MOST_OPEN_BYTES = 150_000_000
SHAPES = ("a task", "one result", "100 results")
PARTS = {"found": "finding its run", "new": "finding it new", "turn": "whole turn"}


def start(stack, name):
    return stack.enter_context(Worker(name, script="soak_worker.py"))


def measure_finding(rounds, targets):
    rows = []
    for style in ("message list", "growing prompt"):
        with ExitStack() as stack:
            jobs = {}
            for open_runs in (1, MANY_OPEN):
                worker = start(stack, "turnspan_own_inferred")
                worker.call("leave_open", style=style, runs=open_runs - 1)
                jobs[open_runs] = worker.job("find_runs", style=style, runs=20, turns=6)
                jobs[open_runs](seed="warm")
            samples = interleave(jobs, rounds, style)
        for key, label in PARTS.items():
            alone, crowded = ([sample[key] for sample in samples[count]] for count in (1, MANY_OPEN))
            ratio = median(ratios(crowded, alone))
            micros = [f"{median(seconds) * 1e6:,.0f}" for seconds in (alone, crowded)]
            rows.append((f"{style}, {label}", *micros, f"{ratio:.2f}"))
            what, target = f"{style}: {label} with {MANY_OPEN:,} open", f"at most {MOST_SLOWDOWN}"
            targets.add(what, f"{ratio:.2f}x one open", target, met=ratio <= MOST_SLOWDOWN)
    print_table(("A request's run", "µs, 1 open", f"µs, {MANY_OPEN:,} open", "ratio"), *rows)


def measure_memory(size, targets):
    runs = max(size // TURNS_IN_A_RUN, 1)
    with ExitStack() as stack:
        # Nothing here is timed, so the two can work at once.
        wrapped, inferred = start(stack, "turnspan_own_agent"), start(stack, "turnspan_own_inferred")
        wrapped.send("soak_turns", runs=runs, turns=TURNS_IN_A_RUN, readings=READINGS)
        inferred.send("soak_inferred", runs=size, readings=READINGS)
        results = {
            f"{runs * TURNS_IN_A_RUN:,} turns under @agent": wrapped.answer(),
            f"{size:,} inferred runs": inferred.answer(),
        }
    rows = []
    for label, result in results.items():
        resident = result["resident"]
        outcomes = ", ".join(f"{count:,} {outcome}" for outcome, count in result["outcomes"].items())
        rows.append((label, *[f"{value / 1e6:.1f}" for value in resident], outcomes))
        growth, target = resident[-1] - resident[1], f"at most +{MOST_GROWTH_BYTES / 1e6:.0f}"
        targets.add(
            f"memory over {label}", f"{growth / 1e6:+.1f} MB", target, met=growth <= MOST_GROWTH_BYTES
        )
    shares = [f"{reading / READINGS:.0%}" for reading in range(READINGS + 1)]
    print_table(("Resident MB", *shares, "runs by outcome"), *rows)


def measure_open_runs(targets):
    rows = []
    for kind, runs in (("inferred", LARGE_RUNS), ("agent", LARGE_RUNS // 10)):
        for shape in SHAPES:
            with Worker(f"turnspan_own_{kind}", script="soak_worker.py") as worker:
                added = worker.call("hold_large", shape=shape, runs=runs, is_wrapped=kind == "agent")
            label = f"{runs:,} {kind} runs with {shape}"
            rows.append((label, f"{added / 1e6:.0f}", f"{added / runs / 1e3:.0f}"))
            if kind == "inferred":
                target = f"under {MOST_OPEN_BYTES / 1e6:.0f}"
                targets.add(label, f"{added / 1e6:.0f} MB", target, met=added < MOST_OPEN_BYTES)
    print_table(("Open runs of 200 KB", "MB added", "KB a run"), *rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--only", choices=["finding", "memory", "open"], help="measure one of the three")
    parser.add_argument("--rounds", type=positive, default=15, metavar="N", help="samples of finding (15)")
    parser.add_argument(
        "--size",
        type=positive,
        default=100_000,
        metavar="N",
        help="turns, and inferred runs; under 65000 the tables are still filling (100000)",
    )
    arguments = parser.parse_args()
    targets = Targets()
    print_machine()
    if arguments.only in (None, "finding"):
        measure_finding(arguments.rounds, targets)
    if arguments.only in (None, "memory"):
        measure_memory(arguments.size, targets)
    if arguments.only in (None, "open"):
        measure_open_runs(targets)
    return targets.report()


if __name__ == "__main__":
    sys.exit(main())
