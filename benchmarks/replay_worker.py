"""The "SDK alone" contender of overhead.py: turnspan's telemetry, made with none of turnspan's code.

Before any clock starts, turnspan traces the runs once, and is then removed. A sample plays the same runs
untraced, and after each gives the stock SDK that run's spans and histogram values. It takes the fewest
calls: a span starts with all of its attributes, and counters are observed at export.
"""

import functools
import gc
import random
from collections import defaultdict

import contenders
import workload
from opentelemetry import metrics, trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from worker import Contender, Invalid, serve

import turnspan


class RecordedHistogram(metrics.NoOpHistogram):
    def __init__(self, name, values):
        super().__init__(name)
        self._name, self._values = name, values

    def record(self, amount, attributes=None, context=None):
        self._values[trace.get_current_span(context).get_span_context().span_id].append(
            (self._name, amount, attributes)
        )


class RecordingMeter(metrics.NoOpMeter):
    """A meter, and its own provider, that keeps what it is told."""

    def __init__(self):
        super().__init__("recording")
        self.histograms, self.counters = {}, {}
        self.values = defaultdict(list)  # by the span that each one's exemplar leads to

    def get_meter(self, *_, **__):
        return self

    def create_histogram(self, name, *arguments, **options):
        self.histograms[name] = (arguments, options)
        return RecordedHistogram(name, self.values)

    def create_observable_counter(self, name, callbacks, *arguments):
        options = metrics.CallbackOptions()
        self.counters[name] = (arguments, lambda: [seen for call in callbacks for seen in call(options)])


def record(scripts):
    """The spans and metrics that turnspan makes of these runs."""
    agent, exporter, meter = workload.Agent(), InMemorySpanExporter(), RecordingMeter()
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    contenders.decorate(agent)
    flush = contenders.start_turnspan(tracer_provider=provider, meter_provider=meter)
    for script in scripts:
        agent.play(script)
    if not flush():
        raise Invalid("the recording's flush failed")
    turnspan.uninstrument()
    return exporter.get_finished_spans(), meter


def as_trees(spans, values):
    """Each run as nested plain values, so that reading them costs the replay next to nothing."""
    children = defaultdict(list)
    for span in sorted(spans, key=lambda span: span.start_time):
        children[span.parent and span.parent.span_id].append(span)

    def tree(span):
        own = span.context.span_id
        start = (span.name, span.kind, dict(span.attributes), span.start_time)
        events = [(event.name, dict(event.attributes), event.timestamp) for event in span.events]
        error = None if span.status.is_unset else span.status
        return start, events, error, values.pop(own, ()), list(map(tree, children[own])), span.end_time

    trees = list(map(tree, children[None]))
    if values:
        raise Invalid("some histogram values belong to no span, and would be left out")
    return trees


class Replay:
    """One recording, and the stock providers that it is played to."""

    def __init__(self, scripts):
        spans, recorded = record(scripts)
        if not recorded.values:
            raise Invalid("no histogram values were recorded")
        self.scripts, self.trees = scripts, as_trees(spans, recorded.values)
        self._providers = tracers, meters = contenders.sdk_provider(), contenders.sdk_meter_provider()
        self._tracer, meter = tracers.get_tracer("replay"), meters.get_meter("replay")
        self._histograms = {
            name: meter.create_histogram(name, *arguments, **options)
            for name, (arguments, options) in recorded.histograms.items()
        }
        for name, (arguments, observe) in recorded.counters.items():
            totals = observe()
            meter.create_observable_counter(name, [lambda _, totals=totals: totals], *arguments)

    def write(self, tree, parent):
        (name, kind, attributes, start), events, error, values, children, end = tree
        span = self._tracer.start_span(name, parent, kind, attributes, start_time=start)
        context = trace.set_span_in_context(span, parent)
        for child in children:
            self.write(child, context)
        for event in events:
            span.add_event(*event)
        if error is not None:
            span.set_status(error)
        for histogram, amount, labels in values:
            self._histograms[histogram].record(amount, labels, context)
        span.end(end)

    def flush(self):
        return all(provider.force_flush() for provider in self._providers)


@functools.cache
def replay_of(turns, runs):
    rng = random.Random(turns)
    replay = Replay([workload.make_script(rng, turns) for _ in range(runs)])
    # No tracer holds its past spans, so the collector must not be charged for walking these.
    gc.collect()
    gc.freeze()
    return replay


class Replaying(Contender):
    def trace(self, name, agent):
        self.name, self.agent = name, agent

    def sample(self, turns, runs, seed):
        """Every round has the same runs, since recording takes longer than a sample."""
        replay = replay_of(turns, runs)
        self._flush = replay.flush

        def play():
            for script, tree in zip(replay.scripts, replay.trees, strict=True):
                self.agent.play(script)
                replay.write(tree, Context())

        return self.measure(play, replay.scripts)


if __name__ == "__main__":
    serve(Replaying)
