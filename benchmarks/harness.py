"""What the benchmarks share: worker processes, the rivals' environments and the table of results."""

import functools
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

HERE = Path(__file__).resolve().parent
VENVS = HERE.parent / ".services" / "bench"
RIVALS = {
    "genai": "opentelemetry-instrumentation-genai-openai",
    "openinference": "openinference-instrumentation-openai",
    "langfuse": "langfuse",
    "logfire": "logfire",
}
_SETTINGS = ("OTEL_", "TURNSPAN_", "OPENAI_", "OPENINFERENCE_", "LANGFUSE_", "LOGFIRE_", "PYTHON")


def clean_environment():
    """Defaults for everyone, whatever the shell has set."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(_SETTINGS)}
    return {**kept, "PYTHONHASHSEED": "0"}


def rival_python(name):
    """Installs the rival beside our openai, SDK and protobuf, or the nearest that it allows.

    Delete its directory to get a newer release.
    """
    venv, uv = VENVS / name, Path(sys.executable).with_name("uv")
    shared = ("openai", "opentelemetry-sdk", "opentelemetry-exporter-otlp-proto-http", "protobuf")
    # A rival may not allow our versions yet. Exact pins would then choose a far older release of the rival.
    packages = [RIVALS[name], *(f"{package}<={metadata.version(package)}" for package in shared)]
    if not venv.exists():
        subprocess.run([uv, "venv", "--quiet", "--python", sys.executable, venv], check=True)
    install = [uv, "pip", "install", "--quiet", "--compile-bytecode", "--python", venv]
    subprocess.run([*install, *packages], check=True)
    return venv / "bin" / "python"


class Worker:
    def __init__(self, name, python=sys.executable, script="worker.py", arguments=()):
        self.name = name
        self._directory = tempfile.TemporaryDirectory()
        self._process = subprocess.Popen(
            [python, HERE / script, name, *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=self._directory.name,
            env=clean_environment(),
        )

    def send(self, method, **arguments):
        print(json.dumps([method, arguments]), file=self._process.stdin, flush=True)

    def answer(self):
        if not (line := self._process.stdout.readline()):
            sys.exit(f"{self.name} could not be measured: see its error above.")
        return json.loads(line)

    def call(self, method, **arguments):
        self.send(method, **arguments)
        return self.answer()

    def job(self, method, **arguments):
        return functools.partial(self.call, method, **arguments)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
        self._directory.cleanup()


def interleave(jobs, rounds, label):
    """Each job's answers, round by round. One works at a time, and every other round runs backwards."""
    answers = {key: [] for key in jobs}
    for number in range(rounds):
        for key in list(jobs)[:: -1 if number % 2 else 1]:
            answers[key].append(jobs[key](seed=f"{label} {number}"))
    return answers


def added(traced, untraced, key="cpu"):
    """What tracing added, round by round."""
    return [own[key] - bare[key] for own, bare in zip(traced, untraced, strict=True)]


def ratios(tops, bottoms):
    return [top / bottom for top, bottom in zip(tops, bottoms, strict=True)]


def quartiles(values):
    return statistics.quantiles(values, method="inclusive") if len(values) > 1 else values * 3


def positive(text):
    if (number := int(text)) < 1:
        raise ValueError(text)
    return number


def add_rivals_option(parser, choices=RIVALS):
    parser.add_argument(
        "--rivals", nargs="*", choices=choices, help="compare only with these; with no name, with none"
    )


def rival_pythons(chosen, default=RIVALS):
    return {name: rival_python(name) for name in (default if chosen is None else chosen)}


def print_machine():
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    print(
        f"{next(models, platform.processor())}, {os.cpu_count()} cores, {memory:.0f} GiB, "
        f"load {os.getloadavg()[0]:.1f}; {platform.system()} {platform.machine()}; "
        f"{platform.python_implementation()} {platform.python_version()}"
    )


def print_table(*rows):
    """The first row is the heading."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print()
    for first, *rest in rows:
        cells = [cell.rjust(width) for cell, width in zip(rest, widths[1:], strict=True)]
        print("  ".join([first.ljust(widths[0]), *cells]).rstrip(), flush=True)


class Targets:
    def __init__(self):
        self._rows = []

    def add(self, what, measured, target, *, met):
        self._rows.append((what, measured, target, "met" if met else "MISSED"))

    def report(self):
        """Prints them and returns the exit status."""
        if self._rows:
            print_table(("Targets", "measured", "target", ""), *self._rows)
        if (load := os.getloadavg()[0]) > os.cpu_count():
            print(
                f"\nThe load is {load:.1f}. That inflates times and blurs ratios: repeat on a quiet machine."
            )
        return int(any(row[-1] != "met" for row in self._rows))
