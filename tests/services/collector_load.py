"""Prints what turns cost one Collector in CPU time and memory. docs/size-a-backend.md has the command.

Each line of the file is one conversation, as {"messages": [...]} in the Chat Completions form. They
are traced once, and copies of their spans go over gRPC to a Collector whose backends discard them.
"""

import json
import os
import re
import sys
import tempfile
import threading
from pathlib import Path

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from services.copies import batches, copy_of
from services.servers import eventually
from services.stack import Stack
from support.corpora import send
from support.otlp import Receiver

import turnspan

TURNS = 30_000
# The sampler then holds every turn at once, which is its worst case.
HOLD_ALL = "--set=processors.tail_sampling.decision_wait_after_root_received=90s"


class Load:
    def __init__(self, conversations):
        receiver = Receiver()
        os.environ.update(receiver.environment)
        turnspan.instrument(journal="off")
        for messages in conversations:
            send(messages)
        assert turnspan.flush(60)
        turnspan.uninstrument()
        receiver.close()
        spans = [
            span
            for body in receiver.bodies
            for resource in ExportTraceServiceRequest.FromString(body).resource_spans
            for scope in resource.scope_spans
            for span in scope.spans
        ]
        turns = len(receiver.spans().turns)
        rounds = -(-TURNS // turns)
        copies = (copy_of(span, f"{span.trace_id.hex()} {n}") for n in range(rounds) for span in spans)
        self.requests = list(batches(copies, receiver.bodies[0]))
        self.turns = rounds * turns
        self.spans = rounds * len(spans)
        self.traces = rounds * len({span.trace_id for span in spans})


class Usage:
    """A process's CPU time from now on, and its peak memory without the queue's mapped files."""

    def __init__(self, process):
        self._proc = Path(f"/proc/{process.pid}")
        self._start = self._cpu_seconds()
        self.idle_mb = self.peak_mb = self._memory_mb()
        self._done = threading.Event()
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    def stop(self):
        """Returns the CPU seconds."""
        self._done.set()
        self._watcher.join()
        return self._cpu_seconds() - self._start

    def _watch(self):
        while not self._done.wait(0.05):
            self.peak_mb = max(self.peak_mb, self._memory_mb())

    def _memory_mb(self):
        return int(re.search(r"RssAnon:\s*(\d+)", (self._proc / "status").read_text())[1]) * 1024 / 1e6

    def _cpu_seconds(self):
        user, system = (self._proc / "stat").read_text().split()[13:15]
        return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def measure(load, file, *options):
    with tempfile.TemporaryDirectory() as folder, Stack(Path(folder)) as stack:
        for backend in ("tempo", "jaeger"):
            stack.start_receiver(backend, lambda _: None)
        usage = Usage(stack.start_collector(file, *options))
        stack.send(load.requests)
        if HOLD_ALL in options:
            decided = "processor_tail_sampling_global_count_traces_sampled"
            assert stack.counted(decided) == 0, "sending took longer than the sampler's wait"
            eventually(lambda: stack.counted(decided) == load.traces, "every decision", 400, pause=5)
        eventually(lambda: stack.counted("exporter_queue_size") == 0, "the queues to drain", 400, pause=2)
        seconds = usage.stop()
        passed = stack.counted("exporter_sent_spans") / 2 / load.spans
    print(
        f"{file}: {load.turns / seconds:.0f} turns for each CPU-second; {usage.idle_mb:.0f} MB idle, "
        f"{usage.peak_mb:.0f} MB at the peak; {passed:.0%} of the spans passed on."
    )


if __name__ == "__main__":
    lines = Path(sys.argv[1]).read_text(encoding="utf-8-sig").split("\n")
    load = Load(json.loads(line)["messages"] for line in lines if line.strip())
    print(
        f"{load.turns} turns of {sum(map(len, load.requests)) / load.turns:.0f} bytes in {load.traces} traces"
    )
    measure(load, "collector.yaml")
    measure(load, "production/sampler.yaml", HOLD_ALL)
