"""How many labelled secrets are masked, how much source code is changed, and what redaction costs.

The sets in secrets/ are model-written, and their secrets are made up. The patterns were mended after
`first` was scored. `second` is the measure, so do not tune on it.
"""

import argparse
import base64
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

from turnspan._text.redact import DEFAULT_KINDS, REST_WITHHELD, Redactor
from turnspan._text.sanitizer import Sanitizer

STRETCH = 6
MOST_SECONDS_A_MEGABYTE = 0.5
# Each is repeated, with a new number for §, so that no result can be remembered.
ORDINARY = {
    "minified JavaScript": 'function r§(e,t){var n=e.size,o=[];for(;n--;)e[n]&&o.push({key:n,ref:t.current});'
    'return t.token?o.map(function(e){return e.ref}):Object.keys(t).join("-")}var s§=function(e){if(!e)'
    'throw Error("missing node");return e.firstChild&&3===e.nodeType?e.nodeValue:e.textContent.trim()};',
    "minified CSS": ".btn-§:hover{color:#fff;background:url(img/§.png);padding:0 -2px}"
    "@media(min-width:§px){a{top:0}}",
    "JSON lines": '{"id": §, "name": "Item §", "price": 4.5, "tags": ["new", "sale"], "at": 1715785200§}\n',
    "log": "2031-05-15T10:00:00Z INFO [worker-§] GET /v1/orders/§?page=2 200 12ms user=ada max_tokens=§\n",
    "source code": Path(argparse.__file__).read_text("utf-8") + "# §\n",
}  # fmt: skip
HOSTILE = [
    *('auth=("', "token=", "password: |\n ", 'password="', "name: password\n", "Cookie: a=", "pw=§ ", "pw "),
    *("password: a§B.c(", "name='token' ", "token=[a-z[a-z", "key=aB§_", "secret=f(", "login('a§',", "a(b)"),
    *("curl -u ", "-p -u a ", "://a:", "a/@", "@tcp(", ":5432:a:b:", "Basic YTpi ", "密码：a", '"\\\\n'),
    *("pw,a\n", '"token": "', "identified by ", "é" + "aB" * 100 + " password=", "key" * 30 + " %%%"),
    *("-----BEGIN PRIVATE KEY-----", "a-", "eyJaaaaaaa.", "=", "p", "4", "4111 ", "4111111111111111,"),
]  # fmt: skip
redact = Redactor(DEFAULT_KINDS)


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


def repeated(unit, size):
    return [unit.replace("§", str(number)) for number in range(size // len(unit) + 1)]


def in_each_form(text):
    """A tool may return the text, JSON that holds it, or a structure of many short strings."""
    parts = [f"{at}{text[at : at + 100]}" for at in range(0, len(text), 100)]
    return {
        "text": text,
        "in JSON": json.dumps({"page": text}),
        "list": parts,
        "rows": [{"n": part} for part in parts],
    }


def cost_of(value):
    """CPU seconds for a megabyte of the value, and whether all of it was kept."""
    seconds = []
    for _ in range(2):  # the first time also compiles patterns
        start = time.process_time()
        clean = Sanitizer(redact).rendered(value)
        seconds.append(time.process_time() - start)
    size = len((value if type(value) is str else json.dumps(value, ensure_ascii=False)).encode())
    return min(seconds) / size * 1e6, REST_WITHHELD not in clean


def report_costs(title, texts):
    """Returns each cost, with whether the text was kept whole."""
    costs = {name: list(map(cost_of, in_each_form(text).values())) for name, text in texts.items()}
    rows = [
        (name, *(f"{seconds:.2f}{'' if is_whole else ' (cut)'}" for seconds, is_whole in row))
        for name, row in costs.items()
    ]
    print_table((f"Seconds a megabyte, {title}", *in_each_form("")), *rows)
    return [cost for row in costs.values() for cost in row]


def report_speed(targets, size, files):
    ordinary = {name: "".join(repeated(unit, size)) for name, unit in ORDINARY.items()}
    ordinary["base64"] = base64.b64encode(random.Random(0).randbytes(size)).decode()
    ordinary |= {path.name: path.read_text("utf-8") for path in files}
    costs = report_costs("ordinary", ordinary)
    whole = sum(is_whole for _, is_whole in costs)
    targets.add("Ordinary texts kept whole", share(whole, len(costs)), "all", met=whole == len(costs))
    costs += report_costs("hostile", {repr(unit[-28:]): "".join(repeated(unit, size)) for unit in HOSTILE})
    worst, most = max(costs)[0], MOST_SECONDS_A_MEGABYTE
    targets.add("Seconds a megabyte, at worst", f"{worst:.2f}", f"{most} or less", met=worst <= most)
    pairs = [[str(number), f"a {number}"] for number in range(size // 20)]
    seconds, _ = cost_of(pairs)  # the walk through a structure is not counted as work
    targets.add(
        "The same, for pairs of tiny strings", f"{seconds:.2f}", f"{most} or less", met=seconds <= most
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    installed = [Path(sysconfig.get_path("purelib"))]
    parser.add_argument("--packages", nargs="+", type=Path, default=installed, help="folders of source")
    parser.add_argument("--megabytes", type=float, default=0.5, help="size of each timed text")
    parser.add_argument("--texts", nargs="+", type=Path, default=[], help="more ordinary files to time")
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
    report_speed(targets, int(options.megabytes * 1e6), options.texts)
    return targets.report()


if __name__ == "__main__":
    sys.exit(main())
