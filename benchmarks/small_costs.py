"""What tracing adds to a streamed chunk, and what a decorator costs before `instrument()`.

The contenders and the stubs are those of overhead.py. A chunk's cost is the difference in added CPU between
answers of 500 and of 20 chunks, for each chunk more. A figure is the median over the rounds.
"""

import argparse
from contextlib import ExitStack
from statistics import median

from harness import (
    add_rivals_option,
    added,
    interleave,
    positive,
    print_machine,
    print_table,
    rival_pythons,
    start_workers,
    untraced_of,
)
from overhead import LABELS, OURS

FEW_CHUNKS, MANY_CHUNKS = 20, 500


def compare_chunks(workers, rounds):
    def added_for(chunks):
        jobs = {name: worker.job("stream", chunks=chunks, runs=4) for name, worker in workers.items()}
        samples = interleave(jobs, rounds, chunks)
        return {
            name: median(added(samples[name], samples[untraced_of(name)])) for name in LABELS if name in jobs
        }

    few, many = added_for(FEW_CHUNKS), added_for(MANY_CHUNKS)
    each = {name: (many[name] - few[name]) / (MANY_CHUNKS - FEW_CHUNKS) for name in few}
    print_table(
        ("Streaming", "added µs a chunk"),
        *[(LABELS[name], f"{cost * 1e6:.1f}") for name, cost in each.items()],
    )


def measure_idle_decorators(worker, rounds):
    samples = [worker.call("idle_decorators") for _ in range(rounds)]
    print_table(
        ("Before instrument()", "added µs a call"),
        *[(f"@{name}", f"{median(sample[name] for sample in samples) * 1e6:.2f}") for name in samples[0]],
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add_rivals_option(parser)
    parser.add_argument("--rounds", type=positive, default=5, metavar="N", help="samples of each (5)")
    arguments = parser.parse_args()
    pythons = rival_pythons(arguments.rivals)
    print_machine()
    with ExitStack() as stack:
        workers = start_workers(
            stack, dict.fromkeys(["untraced", *OURS, "turnspan_own_agent"], "worker.py"), pythons
        )
        compare_chunks(workers, arguments.rounds)
        measure_idle_decorators(workers["untraced"], arguments.rounds)


if __name__ == "__main__":
    main()
