"""One contender in a process of its own: `worker.py NAME` answers a line of JSON for each that it reads."""

import cProfile
import gc
import io
import json
import pstats
import random
import re
import sys
import time
import timeit
from collections import Counter
from importlib import metadata

import contenders
import workload
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace.export import SpanExportResult

# Past its content budget a run of turnspan's keeps only numbers, names and hashes.
CHECKED_TURNS = 100
PRICED = "react.call.cost_usd"


class Invalid(Exception):
    """The contender did not do the work that it is timed for."""


def exported_spans(payloads):
    for payload in payloads:
        for resource in ExportTraceServiceRequest.FromString(payload).resource_spans:
            for scope in resource.scope_spans:
                yield from scope.spans


def service_names(payloads):
    return {
        pair.value.string_value
        for payload in payloads
        for group in ExportTraceServiceRequest.FromString(payload).resource_spans
        for pair in group.resource.attributes
        if pair.key == "service.name"
    }


def is_tool_span(span):
    """Whether it holds one observation and no thought, as no span of a model call does."""
    marks = set(workload.MARK.findall(span.SerializeToString()))
    return len(marks) == 1 and marks.pop().startswith(b"ref-o")


def marks_in(scripts):
    return [mark for script in scripts for turn in script.turns[:CHECKED_TURNS] for mark in turn.marks]


class Contender:
    def __init__(self, name):
        contenders.forbid_network()
        workload.stub_openai()
        self.trace(name, workload.Agent())

    def trace(self, name, agent):
        self.name, self.agent = name, agent
        self._flush = getattr(contenders, name)(agent)

    def flush(self):
        if self._flush() is False:
            raise Invalid("its flush failed")
        if contenders.faults:
            raise Invalid(contenders.faults[0])

    def timed(self, job, units, *, flush=True):
        """CPU seconds a unit: of all threads until the spans are encoded, and of this one in the job."""
        for payloads in contenders.received.values():
            payloads.clear()
        gc.collect()
        start, thread_start = time.process_time(), time.thread_time()
        job()
        thread = time.thread_time() - thread_start
        if flush:
            self.flush()
        return {"cpu": (time.process_time() - start) / units, "thread": thread / units}

    def check(self, *, runs, turns, marks):
        payloads = contenders.received["spans"]
        spans = list(exported_spans(payloads))
        records = self.name not in ("untraced", "turnspan_sampled_out")
        is_ours = self.name.startswith("turnspan")
        # A turn has a span for the model and one for the tool. The run's makes up for the last turn's tool.
        wanted = records * runs * turns * (3 if is_ours else 2)
        # A rival may add a span of its own for a stream.
        if len(spans) < wanted or (len(spans) > wanted and (is_ours or not records)):
            raise Invalid(f"it exported {len(spans)} spans, not {wanted}: {Counter(s.name for s in spans)}")
        if (
            spans
            and self.name not in contenders.OWN_PROVIDER
            and service_names(payloads) != {contenders.STOCK}
        ):
            raise Invalid("its spans did not come from the stock provider")
        if len({span.span_id for span in spans}) != len(spans):
            raise Invalid("it exported a span twice")
        if is_ours and not contenders.received["metrics"]:
            raise Invalid("it exported no metrics")
        if not records:
            return
        found = {mark.decode() for payload in payloads for mark in workload.MARK.findall(payload)}
        if missing := set(marks) - found:
            raise Invalid(f"its spans lack {len(missing)} of {len(marks)} thoughts, observations and answers")
        if (traces := len({span.trace_id for span in spans})) != runs:
            raise Invalid(f"it made {traces} traces of {runs} runs")
        if is_ours:
            if sum(pair.key == PRICED for span in spans for pair in span.attributes) != runs * turns:
                raise Invalid("it did not price every call")
        elif (observed := sum(map(is_tool_span, spans))) != runs * (turns - 1):
            raise Invalid(f"{observed} of its spans hold a tool's result alone, not {runs * (turns - 1)}")

    def sample(self, turns, runs, seed, streamed=False, model_wait=0.0):
        rng, workload.Stage.model_wait = random.Random(seed), model_wait
        scripts = [workload.make_script(rng, turns, streamed=streamed) for _ in range(runs)]
        return self.measure(lambda: [self.agent.play(script) for script in scripts], scripts)

    def measure(self, job, scripts):
        runs, turns = len(scripts), len(scripts[0].turns)
        seconds = self.timed(job, runs * turns)
        self.check(runs=runs, turns=turns, marks=marks_in(scripts))
        return {**seconds, "bytes": sum(map(len, contenders.received["spans"])) / runs}

    def shrink_tools(self):
        """Leaves each definition only its first parameter."""
        for tool in workload.TOOLS:
            schema = tool["function"]["parameters"]
            schema["properties"] = {name: schema["properties"][name] for name in schema["required"]}
            del schema["additionalProperties"]

    def warm_up(self):
        """Lazy imports and caches are paid once, and the collector need not walk them again."""
        self.sample(turns=10, runs=3, seed="warm")
        self.sample(turns=3, runs=1, seed="warm stream", streamed=True)
        self.freeze()

    def freeze(self):
        gc.collect()
        gc.freeze()

    def idle_decorators(self):
        import turnspan

        def plain(order_id):
            return order_id

        def seconds(function, calls=20_000):
            return timeit.timeit(lambda: function("ORD-1"), timer=time.process_time, number=calls) / calls

        return {name: seconds(getattr(turnspan, name)(plain)) - seconds(plain) for name in ("agent", "tool")}

    def profile(self, turns, runs, lines, streamed=False):
        from turnspan._deliver.otlp.client import OtlpClient
        from turnspan._deliver.otlp.transport import Response

        rng = random.Random("profile")
        scripts = [workload.make_script(rng, turns, streamed=streamed) for _ in range(runs)]
        # Encoding, on its own thread, would be charged to whichever call it interrupts.
        workload.replace(contenders.MemoryExporter, "export", lambda *_: SpanExportResult.SUCCESS)
        workload.replace(OtlpClient, "send_spans", lambda _, spans: [(len(spans), Response("accepted"))])
        with cProfile.Profile() as profile:
            for script in scripts:
                self.agent.play(script)
        self.flush()
        stats = pstats.Stats(profile, stream=(text := io.StringIO()))
        for order in ("cumulative", "tottime"):
            stats.sort_stats(order).print_stats(lines)
        return re.sub(r"/\S*/(site-packages|src|benchmarks|lib/python[\d.]+)/", "", text.getvalue())

    def versions(self, packages):
        return {package: metadata.version(package) for package in packages}


def serve(kind):
    answers, sys.stdout = sys.stdout, sys.stderr
    contender = kind(*sys.argv[1:])
    for line in sys.stdin:
        method, arguments = json.loads(line)
        print(json.dumps(getattr(contender, method)(**arguments)), file=answers, flush=True)


if __name__ == "__main__":
    serve(Contender)
