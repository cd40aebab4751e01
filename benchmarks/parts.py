"""A sampling profiler that says which part of turnspan, or of OpenTelemetry, each thread's CPU goes to."""

import functools
import re
import signal
import sys
import threading
import time
from collections import Counter

from harness import HERE, print_table

INTERVAL = 0.0003
LONGEST_LIST = 15
OPENTELEMETRY_PARTS = {
    "/opentelemetry/exporter/": "OpenTelemetry, encoding",
    "/benchmarks/contenders.py": "OpenTelemetry, encoding",
    "/opentelemetry/sdk/metrics/": "OpenTelemetry, metrics",
    "/opentelemetry/sdk/trace/": "OpenTelemetry, spans",
}
UNTRACED = ("", "")


@functools.cache
def owner_of(path):
    """A file's part and name. None for a file, such as `json`, whose time goes to its caller."""
    for fragment, part in OPENTELEMETRY_PARTS.items():
        if fragment in path:
            return part, ""
    if path.startswith(str(HERE)) or "/site-packages/openai/" in path:
        return UNTRACED
    if found := re.search(r".*/turnspan/(_\w+)(/.*|\.py)", path):
        return f"turnspan, {found[1]}", found[1] + found[2]
    return None


def owner_of_stack(frame):
    while frame and not owner_of(frame.f_code.co_filename):
        frame = frame.f_back
    return owner_of(frame.f_code.co_filename) if frame else UNTRACED


class Sampler:
    """At each tick, the CPU that a thread has used since the last goes to the code that it is in."""

    def __enter__(self):
        self._seconds, self._read_at, self._is_on = Counter(), {}, True
        self._switch_interval = sys.getswitchinterval()
        sys.setswitchinterval(INTERVAL / 10)  # or a busy thread would hold off the ticks
        signal.signal(signal.SIGALRM, self._tick)
        self._tick(None, None)
        return self

    def __exit__(self, *_):
        self._is_on = False
        signal.setitimer(signal.ITIMER_REAL, 0)
        sys.setswitchinterval(self._switch_interval)

    def _tick(self, _, interrupted):
        agent = threading.get_ident()
        for thread, frame in {**sys._current_frames(), agent: interrupted}.items():
            now = time.clock_gettime(time.pthread_getcpuclockid(thread))
            self._seconds[*owner_of_stack(frame), thread == agent] += now - self._read_at.get(thread, now)
            self._read_at[thread] = now
        if self._is_on:
            self._read_at[agent] = time.thread_time()  # the tick's own time is nobody's
            signal.setitimer(signal.ITIMER_REAL, INTERVAL)

    def report(self, title):
        """Shares of all the CPU that tracing took. The agent and its client are left out."""
        total = sum(seconds for (part, _, _), seconds in self._seconds.items() if part)
        for column, heading in enumerate(("part", "file")):
            everywhere, on_agent = Counter(), Counter()
            for key, seconds in self._seconds.items():
                if key[column]:
                    everywhere[key[column]] += seconds / total
                    on_agent[key[column]] += seconds / total * key[2]
            rows = [
                (name, f"{share:.1%}", f"{on_agent[name]:.1%}")
                for name, share in everywhere.most_common(LONGEST_LIST)
            ]
            print_table((f"Case {title}, by {heading}", "all threads", "agent's thread"), *rows)
