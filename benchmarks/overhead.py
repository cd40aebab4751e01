"""What tracing adds to an agent's turn, against a floor and four rivals. Exits 1 if a target is missed.

The agent is a tool-calling loop on the real openai client, with a system prompt, three tool
definitions and a priced model. Each reply has a short thought, one tool call and usage. Each
observation is 2 KB, JSON and prose in turn, and no two are alike. The client's own request building
grows with the history and would hide the figures, so it is stubbed for all alike, with the transport
and the parsing of replies. The stubs lie beneath `create` and `request`, where the contenders patch.

Added CPU is the process time of all threads until every span is encoded as OTLP, less that of the same
loop untraced in the same environment. Nothing is compressed or sent. Each contender is a long-lived
process, warmed up first. They work one at a time on the same runs, 300 turns to a sample (a single
run at 1,000 turns, and for a rival at 100), and the order is reversed each round. A ratio is taken
within a round, so a busy moment weighs on both of its sides. Figures are medians over the rounds; a
range is the middle half. "Quietest" is the same ratio from each process's fastest round: if it is far
from the median, the machine was too busy. "Its thread" is the part that the agent's own thread
spends. The garbage collector stays on, but does not walk what was loaded before the first round.

The floor is the bare OpenTelemetry SDK: `start_as_current_span` around the turn, the model call and
the tool call, with a `BatchSpanProcessor`. Each span starts with the same 15 constant attributes:
nine strings of 7 characters, four integers, a float and a boolean, under keys of 10 to 13 characters.
It has no content and no metrics.

Everyone is given the floor's kind of provider: a stock `TracerProvider`, `BatchSpanProcessor` and encoder.
Rows marked "own provider" are the exceptions, and hold no target: logfire cannot be given one, and
turnspan's extra row shows what it does with only an endpoint set, with the HTTP call stubbed.

turnspan has content, redaction, flags, cost and metrics on, the last on a stock `MeterProvider`. It makes
three spans a turn. `@agent` has the agent and its tools wrapped; `inferred` has only `instrument()`. Each
sample also pays for one export of metrics, which a real program does once a minute. A 1,000-turn run
passes its content budget, so its later turns export numbers, names and hashes only. The rivals make one
span a turn, for the model call, with content on and no metrics. They are not run at 1,000 turns, where
one run would be over a gigabyte.

"SDK alone" is the least that turnspan's telemetry can cost on that provider: see replay_worker.py.

After every sample the exported bytes are decoded. The benchmark stops unless they came from the right
provider, and hold every span, and every thought, observation and answer of each run's first 100 turns.
"""

import argparse
import math
import sys
from contextlib import ExitStack
from statistics import median

from harness import (
    RIVALS,
    Targets,
    Worker,
    add_rivals_option,
    added,
    interleave,
    positive,
    print_machine,
    print_table,
    quartiles,
    ratios,
    rival_pythons,
    start_workers,
    untraced_of,
)

TURNS_IN_A_SAMPLE = 300
MOST_RIVAL_TURNS = 100
SHORT_RUN = 10
MOST_TIMES_FLOOR = {"cpu": 2.0, "thread": 3.0}
CLOCKS = {"cpu": "CPU", "thread": "agent's thread"}
MOST_BYTES_AT_100_TURNS = 1_000_000
ROUNDS, QUICK_ROUNDS = 15, 6
QUICK_RIVALS = ("langfuse", "genai")

OURS = {"turnspan_agent": "turnspan, @agent", "turnspan_inferred": "turnspan, inferred"}
LABELS = {
    "floor": "floor",
    "sdk_alone": "SDK alone",
    **OURS,
    **RIVALS,
    "logfire": "logfire, own provider",
    "turnspan_own_agent": "turnspan, @agent, own provider",
    "turnspan_sampled_out": "turnspan, @agent, sampled out",
}


def contenders(*, quick):
    """Each one's script, in the order of a round, with the floor between the two that are held to it."""
    names = ["untraced", "turnspan_own_agent", "sdk_alone", "turnspan_agent", "floor", "turnspan_inferred"]
    names += [] if quick else ["turnspan_sampled_out"]
    return {name: "replay_worker.py" if name == "sdk_alone" else "worker.py" for name in names}


def take_samples(workers, turns, rounds):
    if turns > MOST_RIVAL_TURNS:
        workers = {name: worker for name, worker in workers.items() if name.split()[-1] not in RIVALS}
    runs = max(TURNS_IN_A_SAMPLE // turns, 1)
    # One long run of a rival's takes longer than a whole sample of the others.
    fewer = dict.fromkeys(RIVALS, 1) if turns == MOST_RIVAL_TURNS else {}
    jobs = {
        name: worker.job("sample", turns=turns, runs=fewer.get(name.split()[-1], runs))
        for name, worker in workers.items()
    }
    return interleave(jobs, rounds, turns)


def least_added(samples, name):
    own, bare = (min(sample["cpu"] for sample in samples[key]) for key in (name, untraced_of(name)))
    return own - bare


def hold_to_targets(seconds, clock, turns, targets):
    """`seconds` is what each contender added by this clock, round by round."""
    for name, label in OURS.items():
        what, most = f"{label}: {CLOCKS[clock]} at {turns:,} turns", MOST_TIMES_FLOOR[clock]
        taken, ratio = (
            f"{median(seconds[name]) * 1e3:.2f} ms",
            median(ratios(seconds[name], seconds["floor"])),
        )
        targets.add(what, f"{taken}, {ratio:.2f}x floor", f"at most {most}x", met=ratio <= most)
        shares = {
            rival: median(ratios(seconds[name], seconds[rival])) for rival in RIVALS if rival in seconds
        }
        if shares and turns == SHORT_RUN:
            best = max(shares, key=shares.get)
            targets.add(what, f"{shares[best]:.2f}x {best}", "below every rival", met=shares[best] < 1)


def compare_turns(workers, turns, rounds, targets):
    samples = take_samples(workers, turns, rounds)
    names = [name for name in LABELS if name in samples]
    cpu, thread = (
        {name: added(samples[name], samples[untraced_of(name)], clock) for name in names} for clock in CLOCKS
    )
    size = {name: median(sample["bytes"] for sample in samples[name]) for name in names}

    def row(name):
        low, middle, high = quartiles(ratios(cpu[name], cpu["floor"]))
        return (
            LABELS[name],
            f"{median(cpu[name]) * 1e3:.2f}",
            f"{middle:.2f}",
            f"{low:.2f}-{high:.2f}",
            f"{least_added(samples, name) / least_added(samples, 'floor'):.2f}",
            f"{median(thread[name]) * 1e3:.2f}",
            f"{median(ratios(thread[name], thread['floor'])):.2f}",
            f"{size[name] / 1e6:.3f}",
        )

    columns = ("CPU ms", "x floor", "range", "quietest", "its thread, ms", "x floor", "OTLP MB a run")
    print_table((f"Added to a turn, in runs of {turns:,}", *columns), *map(row, names))
    hold_to_targets(cpu, "cpu", turns, targets)
    if turns == SHORT_RUN:
        hold_to_targets(thread, "thread", turns, targets)
    if turns == 100:
        for name, label in OURS.items():
            limit, met = f"at most {MOST_BYTES_AT_100_TURNS / 1e6} MB", size[name] <= MOST_BYTES_AT_100_TURNS
            targets.add(f"{label}: OTLP at 100 turns", f"{size[name] / 1e6:.3f} MB", limit, met=met)


def print_versions(workers):
    for name, package in {"untraced": "turnspan", **RIVALS}.items():
        if name in workers:
            found = workers[name].call(
                "versions", packages=[package, "openai", "opentelemetry-sdk", "protobuf"]
            )
            print(", ".join(f"{package} {version}" for package, version in found.items()))


def print_profile(name, turns):
    runs = max(1000 // turns, 1)
    print(f"{LABELS[name]}: {runs * turns:,} turns in runs of {turns:,}. Encoding is left out.")
    with Worker(name) as worker:
        worker.call("warm_up")
        print(worker.call("profile", turns=turns, runs=runs, lines=60))


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument(
        "--quick",
        action="store_true",
        help=f"only langfuse and OpenTelemetry's own as rivals, and {QUICK_ROUNDS} rounds",
    )
    add_rivals_option(parser)
    parser.add_argument(
        "--turns",
        type=positive,
        action="append",
        metavar="N",
        help="measure only runs of this length; repeatable",
    )
    parser.add_argument(
        "--rounds",
        type=positive,
        metavar="N",
        help=f"samples of each ({ROUNDS}), and a third as many of runs over {TURNS_IN_A_SAMPLE} turns",
    )
    parser.add_argument(
        "--profile",
        nargs="?",
        const="agent",
        choices=["agent", "inferred", "own_agent", "sampled_out"],
        help="print a profile of turnspan's turns instead",
    )
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    if arguments.profile:
        for turns in arguments.turns or [100]:
            print_profile(f"turnspan_{arguments.profile}", turns)
        return 0
    pythons = rival_pythons(arguments.rivals, QUICK_RIVALS if arguments.quick else RIVALS)
    rounds = arguments.rounds or (QUICK_ROUNDS if arguments.quick else ROUNDS)
    targets = Targets()
    print_machine()
    with ExitStack() as stack:
        workers = start_workers(stack, contenders(quick=arguments.quick), pythons)
        print_versions(workers)
        for turns in arguments.turns or [10, 100, 1000]:
            compare_turns(
                workers, turns, math.ceil(rounds / 3) if turns > TURNS_IN_A_SAMPLE else rounds, targets
            )
    return targets.report()


if __name__ == "__main__":
    sys.exit(main())
