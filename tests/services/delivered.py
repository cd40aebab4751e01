"""The workload, sent through the Collector and stored by every backend."""

import time
from dataclasses import dataclass

from services.recording import Recording, run_stories
from services.servers import eventually, run_workload
from services.stack import Stack

BARS = 10
SPANS = 52  # 6 runs, 17 turns and their model calls, 11 tool calls and a score


@dataclass
class Delivered:
    stack: Stack
    recording: Recording  # what reached Tempo's place
    flushed_ms: int  # after the server's first run was exported, and before any other
    end_ms: int  # after the last export; the range divides into BARS steps of whole milliseconds

    @property
    def end(self):
        return self.end_ms / 1000


def deliver(stack, protocol):
    stack.start_tempo_stand_in()
    stack.start_jaeger()
    stack.start_prometheus()
    stack.start_collector()
    recording = Recording()
    flushed_ms = run_stories(recording.service, **stack.variables(protocol)) // 10**6 + 1
    run_workload(
        "status",
        OTEL_SERVICE_NAME="lossy",
        OTEL_RESOURCE_ATTRIBUTES="service.namespace=staging",
        OTEL_EXPORTER_OTLP_TRACES_PROTOCOL="http/protobuf",
        OTEL_EXPORTER_OTLP_TRACES_ENDPOINT=f"http://{stack.hosts['collector']}:4318/refused",
        **stack.variables(protocol),
    )
    bar_ms = (time.time_ns() // 10**6 - flushed_ms) // BARS + 1

    eventually(lambda: stack.rows("sum(react_lost_spans_total) > 0"), "Prometheus to store the last export")
    eventually(lambda: len(stack.spans_in_tempo()) == SPANS, "every span to go to Tempo")
    recording.add(stack.tempo_requests)
    eventually(
        lambda: stack.spans_in_jaeger(recording.service) == sorted(recording.spans), "Jaeger to store them"
    )
    return Delivered(stack, recording, flushed_ms, flushed_ms + BARS * bar_ms)
