"""What a decorator costs before `instrument()`. A figure is the median over the rounds."""

import argparse
from statistics import median

from harness import Worker, positive, print_machine, print_table


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=positive, default=5, metavar="N", help="samples of each (5)")
    rounds = parser.parse_args().rounds
    print_machine()
    with Worker("untraced") as worker:
        samples = [worker.call("idle_decorators") for _ in range(rounds)]
    print_table(
        ("Before instrument()", "added µs a call"),
        *[(f"@{name}", f"{median(sample[name] for sample in samples) * 1e6:.2f}") for name in samples[0]],
    )


if __name__ == "__main__":
    main()
