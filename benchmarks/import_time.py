"""The time to import turnspan, and each rival. Exits 1 if the target is missed.

It is the CPU time of a fresh process that has imported openai and made a client. Ours includes resolving
every public name. A figure is the median over the rounds.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from statistics import median

from harness import (
    RIVALS,
    Targets,
    add_rivals_option,
    clean_environment,
    positive,
    print_machine,
    print_table,
    rival_pythons,
)

MOST_IMPORT_SECONDS = 0.090
IMPORTS = {
    "turnspan": "from turnspan import *",
    "genai": "from opentelemetry.instrumentation.genai.openai import OpenAIInstrumentor",
    "openinference": "from openinference.instrumentation.openai import OpenAIInstrumentor",
    "langfuse": "import langfuse.openai",
    "logfire": "import logfire",
}
# It makes no span and leaves without exit handlers, so nothing is sent to the endpoint.
TIMED_STATEMENTS = """
import gc, json, os, socket, sys, time
os.environ["PYDANTIC_DISABLE_PLUGINS"] = "1"  # or importing openai would import logfire
import openai
openai.OpenAI(api_key="unused").chat.completions
os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] = "http://collector.invalid:4318"
socket.getaddrinfo = socket.socket.connect = None
seconds = []
for statement in sys.argv[1:]:
    gc.collect()
    start = time.process_time()
    exec(statement)
    seconds.append(time.process_time() - start)
print(json.dumps(seconds), flush=True)
os._exit(0)
"""


def time_statements(python, *statements):
    with tempfile.TemporaryDirectory() as directory:
        command = [python, "-c", TIMED_STATEMENTS, *statements]
        return json.loads(subprocess.check_output(command, cwd=directory, env=clean_environment()))


def compare_imports(pythons, rounds, targets):
    seconds = {}
    for _ in range(rounds):
        imported, started = time_statements(sys.executable, IMPORTS["turnspan"], "instrument()")
        taken = {"turnspan": imported, "turnspan, then instrument() with an endpoint": started}
        for name, python in pythons.items():
            (taken[RIVALS[name]],) = time_statements(python, IMPORTS[name])
        for label, value in taken.items():
            seconds.setdefault(label, []).append(value)
    print_table(
        ("Import, after openai", "ms"),
        *[(label, f"{median(all_) * 1e3:.0f}") for label, all_ in seconds.items()],
    )
    ours, limit = median(seconds["turnspan"]), f"at most {MOST_IMPORT_SECONDS * 1e3:.0f}"
    targets.add("turnspan: import", f"{ours * 1e3:.0f} ms", limit, met=ours <= MOST_IMPORT_SECONDS)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add_rivals_option(parser)
    parser.add_argument("--rounds", type=positive, default=5, metavar="N", help="samples of each (5)")
    arguments = parser.parse_args()
    pythons, targets = rival_pythons(arguments.rivals), Targets()
    print_machine()
    compare_imports(pythons, arguments.rounds, targets)
    return targets.report()


if __name__ == "__main__":
    sys.exit(main())
