"""How much of turnspan one turn passes through: its calls, its files and its deepest stack.

The benchmarks' agent runs on a stock provider, and `sys.setprofile` watches its fifth request and tool call.
A call is an entry into a Python function of turnspan's, a generator's resumption included.
"""

import argparse
import random
import subprocess
import sys
from collections import Counter
from pathlib import Path

import contenders
import workload

import turnspan

PACKAGE = str(Path(turnspan.__file__).parent)


class Profile:
    def __init__(self):
        self.calls, self.depth, self.deepest = Counter(), 0, 0

    def __call__(self, frame, event, _):
        code = frame.f_code
        if event in ("call", "return") and code.co_filename.startswith(PACKAGE):
            self.depth += 1 if event == "call" else -1
            self.deepest = max(self.deepest, self.depth)
            self.calls[code.co_filename[len(PACKAGE) + 1 :], code.co_qualname] += event == "call"

    def files(self):
        files = Counter()
        for (file, _), count in self.calls.items():
            files[file] += count
        return files


def watch(agent, step, turn):
    """Profile the agent's method of this name, at this turn of the next run."""
    profile, method, turns = Profile(), getattr(agent, step), iter(range(1, sys.maxsize))

    def watched(*arguments):
        sys.setprofile(profile if next(turns) == turn else None)
        try:
            return method(*arguments)
        finally:
            sys.setprofile(None)

    setattr(agent, step, watched)
    return profile


def measure(kind, turn, details):
    contenders.forbid_network()
    workload.stub_openai()
    agent, rng = workload.Agent(), random.Random(1)
    flush = getattr(contenders, f"turnspan_{kind}")(agent)
    agent.play(workload.make_script(rng, 10))
    flush()
    profiles = {f"request, {kind}": watch(agent, "ask", turn)}
    if kind == "agent":
        profiles["wrapped tool"] = watch(agent, "act", turn)
    agent.play(workload.make_script(rng, turn + 5))
    assert not contenders.faults, contenders.faults
    for title, profile in profiles.items():
        files = profile.files()
        print(f"{title:18} {files.total():5} calls {len(files):3} files {profile.deepest:3} deep")
        for file, count in sorted(files.items()) if details else ():
            functions = [f"{name} {n}" for (home, name), n in profile.calls.most_common() if home == file]
            print(f"  {count:4} {file}: {', '.join(functions)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--details", action="store_true", help="list each file and function")
    parser.add_argument("--kind", choices=("agent", "inferred"), help="measure only this kind of run")
    parser.add_argument("--turn", type=int, default=5, help="watch this turn in place of the fifth")
    options = parser.parse_args()
    if options.kind:
        measure(options.kind, options.turn, options.details)
    else:
        for kind in ("agent", "inferred"):
            subprocess.run([sys.executable, *sys.argv, "--kind", kind], check=True)
