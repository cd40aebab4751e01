"""How many labelled secrets are masked, how much source code is changed, and what redaction costs.

The sets in secrets/ are model-written, and their secrets are made up. The patterns were mended after
`first` was scored. `second` is the measure, so do not tune on it.
"""

import argparse
import json
import random
import sys
import sysconfig
import time
import timeit
from collections import Counter
from pathlib import Path

from harness import HERE, Targets, print_machine, print_table
from workload import help_passage, order_json

from turnspan._text.redact import Redactor

STRETCH = 6
# Each is repeated. Most put a label at every step, with a value that never closes.
HOSTILE = ["token=", "password: |\n ", 'password="', "name: password\n", "curl -u ", "://a:", "Cookie: a="]
redact = Redactor(["secrets"])


def labelled_secrets(name):
    """Each row's kind, text and secret. They are stored in pieces, which no scanner takes for a leak."""
    rows = map(json.loads, (HERE / "secrets" / f"{name}.jsonl").read_text("utf-8").splitlines())
    return [(row["kind"], "".join(row["text"]), "".join(row["secret"])) for row in rows]


def is_masked(text, secret):
    clean = redact(text)
    stretches = (secret[start : start + STRETCH] for start in range(max(len(secret) - STRETCH, 0) + 1))
    return not any(stretch in clean for stretch in stretches)


def share(part, whole):
    return f"{part:,} of {whole:,} ({part / whole:.1%})"


def report_masking(name):
    rows = labelled_secrets(name)
    total = Counter(kind for kind, _, _ in rows)
    masked = Counter(kind for kind, text, secret in rows if is_masked(text, secret))
    kinds = [(kind, share(masked[kind], count)) for kind, count in sorted(total.items())]
    print_table((f"The {name} set", "masked"), *kinds, ("all", share(masked.total(), len(rows))))
    return masked.total() / len(rows)


def source_files(packages):
    library = Path(sysconfig.get_path("stdlib"))
    own = [path for path in library.rglob("*.py") if "site-packages" not in path.relative_to(library).parts]
    tests = {path for path in own if {"test", "tests", "idle_test"} & set(path.relative_to(library).parts)}
    return {
        "standard library": [path for path in own if path not in tests],
        "standard library's tests": sorted(tests),
        "installed packages": [path for folder in packages for path in folder.rglob("*.py")],
    }


def count_changed(paths):
    texts = (path.read_text("utf-8", "replace") for path in paths)
    return sum(redact(text) != text for text in texts)


def report_ordinary_speed():
    rng = random.Random(0)
    rows = []
    for name, texts in {
        "JSON": [order_json(rng, "A1", "mark") for _ in range(100)],
        "prose": [help_passage(rng, "mark") for _ in range(100)],
    }.items():
        best = min(timeit.repeat(lambda texts=texts: list(map(redact, texts)), number=1, repeat=30))
        rows.append((name, f"{best / len(texts) * 1e6:.0f}"))
    print_table(("About 2 KB of", "µs"), *rows)


def report_hostile_speed(megabytes):
    """Returns how much longer a byte takes in the largest text than in one a tenth of its size, at worst."""
    sizes, rows, growth = (megabytes / 100, megabytes / 10, megabytes), [], []
    for unit in HOSTILE:
        seconds = []
        for size in sizes:
            text = unit * int(size * 1e6 / len(unit))
            start = time.process_time()
            redact(text)
            seconds.append(time.process_time() - start)
        rows.append((repr(unit), *(f"{taken:.2f}" for taken in seconds)))
        growth.append(seconds[2] / seconds[1] / 10)
    print_table(("Seconds for repeats of", *(f"{size:g} MB" for size in sizes)), *rows)
    return max(growth)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    installed = [Path(sysconfig.get_path("purelib"))]
    parser.add_argument("--packages", nargs="+", type=Path, default=installed, help="folders of source")
    parser.add_argument("--megabytes", type=float, default=10, help="size of the largest hostile text")
    options = parser.parse_args()
    print_machine()
    targets = Targets()
    report_masking("first")
    rate = report_masking("second")
    targets.add("Secrets masked in the second set", f"{rate:.1%}", "95% or more", met=rate >= 0.95)
    for name, paths in source_files(options.packages).items():
        if paths:
            changed = count_changed(paths)
            met = changed < len(paths) / 100
            if name.endswith("tests"):  # they are full of literal passwords, which should be masked
                print_table(("Files changed", ""), (name, share(changed, len(paths))))
            else:
                targets.add(f"Files changed, {name}", share(changed, len(paths)), "under 1%", met=met)
    report_ordinary_speed()
    growth = report_hostile_speed(options.megabytes)
    targets.add("Time for a byte, in 10 times the text", f"{growth:.1f}×", "under 2×", met=growth < 2)
    return targets.report()


if __name__ == "__main__":
    sys.exit(main())
