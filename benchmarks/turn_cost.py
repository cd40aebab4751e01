"""What turnspan adds to a turn of overhead.py's agent, in one process and a few seconds. For tuning.

A figure is the least of a few samples, less the least of the same loop untraced. It holds no target.
"""

import argparse

from harness import positive, print_table
from worker import Contender

CASES = {
    "3": {"turns": 3, "runs": 20},
    "10": {"turns": 10, "runs": 6},
    "streamed": {"turns": 10, "runs": 2, "streamed": True},
    "100": {"turns": 100, "runs": 1},
}


def least(contender, case, model_wait, samples):
    taken = [
        contender.sample(seed=f"{case} {n}", model_wait=model_wait, **CASES[case]) for n in range(samples)
    ]
    return {clock: min(sample[clock] for sample in taken) for clock in ("cpu", "thread")}


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)} (all)")
    kinds = ("agent", "inferred", "own_agent", "sampled_out")
    parser.add_argument("--kind", choices=kinds, default="agent", help="how turnspan is set up (agent)")
    parser.add_argument("--wait", type=float, default=0, metavar="MS", help="the model's time to reply (0)")
    parser.add_argument("--samples", type=positive, default=3, metavar="N", help="samples of each case (3)")
    parser.add_argument(
        "--profile", type=positive, nargs="?", const=45, metavar="LINES", help="print cProfile's view instead"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    return arguments


def main():
    arguments = parse_arguments()
    cases, wait = arguments.cases or list(CASES), arguments.wait / 1e3
    contender = Contender("untraced")
    contender.warm_up()
    bare = {} if arguments.profile else {case: least(contender, case, wait, 2) for case in cases}
    contender.trace(f"turnspan_{arguments.kind}", contender.agent)
    contender.warm_up()
    if arguments.profile:
        for case in cases:
            print(f"{case}: {CASES[case]}", contender.profile(lines=arguments.profile, **CASES[case]))
        return
    rows = []
    for case in cases:
        traced = least(contender, case, wait, arguments.samples)
        rows.append((case, *(f"{(traced[clock] - bare[case][clock]) * 1e3:.2f}" for clock in traced)))
    print_table(("Added to a turn", "CPU ms", "agent's thread, ms"), *rows)


if __name__ == "__main__":
    main()
