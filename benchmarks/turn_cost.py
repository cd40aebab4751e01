"""What turnspan adds to a turn of overhead.py's agent, in one process and a few seconds. For tuning.

A figure is the least of a few samples, less the least of the same loop untraced. It holds no target.
"""

import argparse
import random

import workload
from harness import positive, print_table
from overhead import CASES
from parts import Sampler
from worker import Contender


def least(contender, case, model_wait, samples):
    taken = [
        contender.sample(seed=f"{case} {n}", model_wait=model_wait, **CASES[case]) for n in range(samples)
    ]
    return {clock: min(sample[clock] for sample in taken) for clock in ("cpu", "thread")}


def print_parts(contender, case, model_wait):
    rng, workload.Stage.model_wait = random.Random("parts"), model_wait
    turns, runs, streamed = (CASES[case].get(key) for key in ("turns", "runs", "streamed"))
    scripts = [workload.make_script(rng, turns, streamed=streamed) for _ in range(runs * 5)]
    with Sampler() as sampler:
        for script in scripts:
            contender.agent.play(script)
        contender.flush()
    sampler.report(case)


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
    parser.add_argument("--parts", action="store_true", help="print each part's share of the CPU instead")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    return arguments


def main():
    arguments = parse_arguments()
    cases, wait = arguments.cases or list(CASES), arguments.wait / 1e3
    contender = Contender("untraced")
    contender.warm_up()
    is_timed = not (arguments.profile or arguments.parts)
    bare = {case: least(contender, case, wait, 2) for case in cases if is_timed}
    contender.trace(f"turnspan_{arguments.kind}", contender.agent)
    contender.warm_up()
    if not is_timed:
        for case in cases:
            if arguments.parts:
                print_parts(contender, case, wait)
            else:
                print(f"{case}: {CASES[case]}", contender.profile(lines=arguments.profile, **CASES[case]))
        return
    rows = []
    for case in cases:
        traced = least(contender, case, wait, arguments.samples)
        rows.append((case, *(f"{(traced[clock] - bare[case][clock]) * 1e3:.2f}" for clock in traced)))
    print_table(("Added to a turn", "CPU ms", "agent's thread, ms"), *rows)


if __name__ == "__main__":
    main()
