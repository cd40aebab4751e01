"""What tracing adds to an agent's turn, against three rivals. Exits 1 if a target is missed.

The agent is a tool-calling loop on the real openai client, with a 4 KB system prompt, 20 tool definitions
and a priced model. Each reply has 100 words, one tool call and usage, and a streamed one comes a word to a
chunk. Each observation is 2 KB, JSON and prose in turn, and no two are alike. The client's own request
building grows with the history and would hide the figures, so it is stubbed for all alike, with the transport
and the parsing of replies. The stubs lie beneath `create` and `request`, where the contenders patch.

Each definition has one parameter. The rivals write them at every call and turnspan once for each run, so
larger ones favour turnspan. `--large-tools` gives each up to three parameters, and 10 KB in all.

Each contender records the agent, the model call and the tool, with content, in the way that it offers:
langfuse with its openai client and `@observe`, OpenTelemetry with its openai instrumentation and util-genai's
agent and tool invocations, and OpenInference with its instrumentor, `@tracer.agent` and `@tracer.tool`. All
have a stock `TracerProvider`, `BatchSpanProcessor` and encoder. The rivals have no metrics, and langfuse's
exporter, which searches spans for media, is left out.

turnspan has content, redaction, flags, cost and metrics on, the last on a stock `MeterProvider`. `@agent` has
the agent and its tools wrapped; `inferred` has only `instrument()`. Each sample also pays for one export of
metrics, which a real program does once a minute. The row "own provider" holds no target: it shows turnspan
with only an endpoint set, and the HTTP call stubbed.

Everything is measured twice. A waiting model sleeps for 10 ms before each reply, and the targets are held on
it, since every real model makes its caller wait. That favours a tracer that works on another thread in the
meantime, as turnspan does. An instant model leaves no time for that, and gets half as many rounds.

Added CPU is the process time of all threads until every span is encoded as OTLP, less that of the same loop
untraced. Nothing is compressed or sent. "Thread" is the CPU that the agent's own thread spends, which leaves
out any wait for a lock. Each contender is a long-lived process, warmed up first. They work one at a time on
the same runs, and the order is reversed each round. The cheapest rival is chosen for each case and clock. A
ratio to it is taken within a round, so a busy moment weighs on both of its sides. Figures are medians over
the rounds; a range is the middle half. The garbage collector stays on, but does not walk what was loaded
before the first round.

After every sample the exported bytes are decoded. The benchmark stops unless they came from the right
provider, and hold one trace for each run, every span, and every thought, observation and answer.

For a missed target, `turn_cost.py CASE --wait 10 --parts` says where the time goes.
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
)

# What one sample plays.
CASES = {
    "3": {"turns": 3, "runs": 20},
    "10": {"turns": 10, "runs": 6},
    "streamed": {"turns": 10, "runs": 3, "streamed": True},
    "100": {"turns": 100, "runs": 1},
}
MOST_TIMES_CHEAPEST = {
    "3": {"cpu": 1.5, "thread": 1.25},
    "10": {"cpu": 1.2, "thread": 1.0},
    "streamed": {"cpu": 1.0, "thread": 1.0},
    "100": {"cpu": 0.5, "thread": 0.5},
}
MODEL_WAITS = {"waiting": 0.010, "instant": 0.0}
CLOCKS = {"cpu": "CPU", "thread": "agent's thread"}
ROUNDS, QUICK_ROUNDS = 15, 4

OURS = {"turnspan_agent": "turnspan, @agent", "turnspan_inferred": "turnspan, inferred"}
THEIRS = {"langfuse": "langfuse", "genai": "OpenTelemetry's own", "openinference": "OpenInference"}
EXTRAS = {
    "turnspan_own_agent": "turnspan, @agent, own provider",
    "turnspan_sampled_out": "turnspan, @agent, sampled out",
}
LABELS = {**OURS, **THEIRS, **EXTRAS}
# What the untraced loop runs on. Environments that agree on these share one untraced agent.
LOOP_PACKAGES = ["openai", "httpx2", "pydantic"]


def title_of(case):
    return f"{CASES[case]['turns']} turns{', streamed' if CASES[case].get('streamed') else ''}"


class Field:
    """The contenders' processes, and the untraced agent that each is compared with."""

    def __init__(self, stack, pythons, *, small_tools):
        self.workers, self.baseline_of = {}, {}
        for name, python in pythons.items():
            worker = self.workers[name] = stack.enter_context(Worker(name, python))
            packages = [RIVALS.get(name, "turnspan"), "opentelemetry-sdk", "protobuf", *LOOP_PACKAGES]
            found = worker.call("versions", packages=packages)
            print(f"{LABELS[name]}:", ", ".join(map(" ".join, found.items())))
            baseline = self.baseline_of[name] = tuple(found[package] for package in LOOP_PACKAGES)
            if baseline not in self.workers:
                self.workers[baseline] = stack.enter_context(Worker("untraced", python))
        for worker in self.workers.values():
            if small_tools:
                worker.call("shrink_tools")
            worker.call("warm_up")

    def measure(self, case, model, rounds):
        """The seconds that each added to a turn, by clock and round, and the bytes of its runs."""
        options = {**CASES[case], "model_wait": MODEL_WAITS[model]}
        jobs = {name: worker.job("sample", **options) for name, worker in self.workers.items()}
        samples = interleave(jobs, rounds, f"{case} {model}")
        seconds = {
            clock: {
                name: added(samples[name], samples[bare], clock) for name, bare in self.baseline_of.items()
            }
            for clock in CLOCKS
        }
        return seconds, {
            name: median(sample["bytes"] for sample in samples[name]) for name in self.baseline_of
        }


def cheapest_rival(seconds):
    return min(
        (name for name in seconds if name in THEIRS), key=lambda name: median(seconds[name]), default=None
    )


def times_cheapest(seconds, name):
    return ratios(seconds[name], seconds[cheapest_rival(seconds)])


def print_case(heading, seconds, sizes):
    def cells(seconds, name):
        milliseconds = f"{median(seconds[name]) * 1e3:.2f}"
        if not cheapest_rival(seconds):
            return milliseconds, "", ""
        low, middle, high = quartiles(times_cheapest(seconds, name))
        return milliseconds, f"{middle:.2f}", f"{low:.2f}-{high:.2f}"

    columns = ("CPU ms", "x cheapest", "range", "thread ms", "x cheapest", "range", "OTLP MB a run")
    rows = [
        (label, *cells(seconds["cpu"], name), *cells(seconds["thread"], name), f"{sizes[name] / 1e6:.2f}")
        for name, label in LABELS.items()
        if name in sizes
    ]
    print_table((heading, *columns), *rows)


def print_summary(model, results, names):
    """As a Markdown table, for docs/measurements.md. A cell has the CPU, then the agent's thread."""

    def pair(seconds, values, scale, digits):
        return "{1:.{0}f} ({2:.{0}f})".format(digits, *(median(values(seconds[c])) * scale for c in CLOCKS))

    names = [name for name in (*OURS, *THEIRS) if name in names]
    heading = [f"{model.capitalize()} model", *map(LABELS.get, names), "`@agent` to the cheapest", "Target"]
    print(f"\n| {' | '.join(heading)} |\n{'|---' * len(heading)}|")
    for case, seconds in results.items():
        cells = [pair(seconds, lambda taken, name=name: taken[name], 1e3, 1) for name in names]
        cells.append(pair(seconds, lambda taken: times_cheapest(taken, "turnspan_agent"), 1, 2))
        cells.append("{cpu} ({thread})".format(**MOST_TIMES_CHEAPEST[case]))
        print(f"| {title_of(case)} | {' | '.join(cells)} |")


def hold_to_targets(results, targets):
    for name, label in OURS.items():
        for case, seconds in results.items():
            for clock, most in MOST_TIMES_CHEAPEST[case].items():
                ratio = median(times_cheapest(seconds[clock], name))
                measured = f"{ratio:.2f}x {THEIRS[cheapest_rival(seconds[clock])]}"
                what = f"{label}: {CLOCKS[clock]} at {title_of(case)}"
                targets.add(what, measured, f"at most {most}x", met=ratio <= most)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--quick", action="store_true", help=f"{QUICK_ROUNDS} rounds, and no extra rows")
    add_rivals_option(parser, THEIRS)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES, help="measure only these")
    parser.add_argument("--rounds", type=positive, metavar="N", help=f"samples of each ({ROUNDS})")
    parser.add_argument("--large-tools", action="store_true", help="give each tool up to three parameters")
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    rivals = rival_pythons(arguments.rivals, THEIRS)
    extras = {} if arguments.quick else dict.fromkeys(EXTRAS, sys.executable)
    rounds = arguments.rounds or (QUICK_ROUNDS if arguments.quick else ROUNDS)
    results, targets = {model: {} for model in MODEL_WAITS}, Targets()
    print_machine()
    with ExitStack() as stack:
        field = Field(
            stack,
            {**extras, **dict.fromkeys(OURS, sys.executable), **rivals},
            small_tools=not arguments.large_tools,
        )
        for model, measured in results.items():
            for case in arguments.cases:
                measured[case], sizes = field.measure(
                    case, model, rounds if model == "waiting" else math.ceil(rounds / 2)
                )
                print_case(f"{title_of(case)}, {model} model", measured[case], sizes)
    if rivals:
        for model, measured in results.items():
            print_summary(model, measured, field.baseline_of)
        hold_to_targets(results["waiting"], targets)
    return targets.report()


if __name__ == "__main__":
    sys.exit(main())
