"""The longest stall of an event loop that holds 500 conversations. Exits 1 if the target is missed.

Each round is a fresh process, so turnspan's first call is included. The client is warmed up untraced, and
`instrument()` comes before the loop starts. The agent is that of overhead.py on the async openai client,
stubbed in the same way. The model takes 1 to 2 s. Conversations of 3 turns start over 1.5 s, so nearly
all are open at once.

A step is one callback of the loop, during which no other task runs. The columns are the worst of each:

- "step, CPU" is the time that the loop's thread spent in a step. Other programs hardly affect it.
- "first call" is the same for the steps of the first conversation's first request.
- "stall, wall" is a step by the clock, or the loop's waking late. It includes waiting for the GIL.
- "others' CPU" is what the process's other threads spent during any one stall. If it is near the stall's
  length, one of them held the GIL. If both CPU figures are far below it, the machine was too busy.
- "collection" is the CPU time of a garbage collection, on any thread. All threads wait for it. What was
  loaded before the loop started is not walked.
- "timer late" is the lateness of a 5 ms timer, which also waits for every step queued before it.

A figure is the median over the rounds. The exported spans are checked as in overhead.py.
"""

import argparse
import sys
from statistics import median

from harness import Targets, Worker, positive, print_machine, print_table
from overhead import LABELS, OURS

MOST_STALL_SECONDS = 0.025
CONTENDERS = ("untraced", *OURS, "turnspan_own_agent")
COLUMNS = {
    "cpu": "step, CPU",
    "first_call": "first call",
    "wall": "stall, wall",
    "others": "others' CPU",
    "collection": "collection",
    "late": "timer late",
}
MOMENTS = ("cpu", "wall", "collection")


def converse(name, conversations, seed):
    with Worker(name, script="stalls_worker.py") as worker:
        return worker.call("converse", conversations=conversations, seed=seed)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--conversations", type=positive, default=500, metavar="N", help="at once (500)")
    parser.add_argument("--rounds", type=positive, default=1, metavar="N", help="processes of each (1)")
    arguments = parser.parse_args()
    targets = Targets()
    print_machine()
    rounds = [
        {name: converse(name, arguments.conversations, seed) for name in CONTENDERS}
        for seed in range(arguments.rounds)
    ]
    worst = {
        name: {key: median(each[name][key][0] for each in rounds) for key in COLUMNS} for name in CONTENDERS
    }
    print_table(
        (f"Longest with {arguments.conversations:,} conversations, ms", *COLUMNS.values()),
        *[(LABELS.get(name, name), *(f"{worst[name][key] * 1e3:.1f}" for key in COLUMNS)) for name in worst],
    )
    print_table(
        ("When, in the last round", *(COLUMNS[key] for key in MOMENTS)),
        *[(LABELS.get(name, name), *(last[key][1] for key in MOMENTS)) for name, last in rounds[-1].items()],
    )
    for name in CONTENDERS[1:]:
        for key in ("cpu", "wall"):
            seconds, limit = worst[name][key], f"at most {MOST_STALL_SECONDS * 1e3:.0f} ms"
            measured = f"{seconds * 1e3:.1f} ms, untraced {worst['untraced'][key] * 1e3:.1f}"
            targets.add(f"{LABELS[name]}: {COLUMNS[key]}", measured, limit, met=seconds <= MOST_STALL_SECONDS)
    return targets.report()


if __name__ == "__main__":
    sys.exit(main())
