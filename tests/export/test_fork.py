"""A forked worker is one new instance, in its spans, its metrics and its journal alike."""

import os
from collections import Counter
from pathlib import Path

import pytest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from support import programs

from turnspan._offline.journal.reader import Journal

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")

INSTANCE = "service.instance.id"
FAMILY = """
    import os, turnspan
    from opentelemetry import trace

    {set_up}
    turnspan.instrument(journal="journal")
    web = trace.get_tracer("web")
    think = turnspan.llm(lambda prompt: "Action: lookup[7]")

    @turnspan.tool
    def lookup(order):
        trace.get_current_span().set_attribute("order", order)
        web.start_span("GET").end()

    def work(*generations):
        turnspan.agent(generations[0])(lambda: (think("?"), lookup(7)))()
        if generations[1:] and os.fork() == 0:
            work(*generations[1:])
            os._exit(0)
        if generations[1:]:
            os.wait()

    work("parent", "child", "grandchild")
"""
OWN_PROVIDER = """
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.trace import TracerProvider, export

    trace.set_tracer_provider(TracerProvider())
    trace.get_tracer_provider().add_span_processor(export.SimpleSpanProcessor(OTLPSpanExporter()))
"""


def run_family(environment, set_up=""):
    done = programs.python(
        "-W", "ignore", programs.write("app.py", FAMILY.format(set_up=set_up)), env=environment
    )
    assert done.returncode == 0, done.stderr


def resources_in_journal():
    with Journal(Path("journal")) as journal:
        runs = list(journal.runs())
    return {run.span.attributes["gen_ai.agent.name"]: dict(run.process.resource) for run in runs}


def resources_of_runs(receiver):
    return {run["gen_ai.agent.name"]: run.resource for run in receiver.spans().runs}


def test_each_process_has_one_resource(receiver):
    run_family(receiver.environment | {"OTEL_EXPERIMENTAL_RESOURCE_DETECTORS": "process"})

    resources = resources_of_runs(receiver)
    assert set(resources) == {"parent", "child", "grandchild"}
    assert len({resource["process.pid"] for resource in resources.values()}) == 3
    spans_by_instance = Counter(span.resource[INSTANCE] for span in receiver.spans())
    assert spans_by_instance == {resource[INSTANCE]: 5 for resource in resources.values()}
    assert {name: found[INSTANCE] for name, found in resources_in_journal().items()} == {
        name: found[INSTANCE] for name, found in resources.items()
    }

    counted = set()
    for body in receiver.metric_bodies:
        (group,) = ExportMetricsServiceRequest.FromString(body).resource_metrics
        (instance,) = [pair.value.string_value for pair in group.resource.attributes if pair.key == INSTANCE]
        (runs,) = [metric for metric in group.scope_metrics[0].metrics if metric.name == "react.runs"]
        for point in runs.sum.data_points:
            labels = {pair.key: pair.value.string_value for pair in point.attributes}
            counted.add((labels["gen_ai.agent.name"], instance))
    assert counted == {(name, resource[INSTANCE]) for name, resource in resources.items()}


def test_spans_keep_their_kind(receiver):
    run_family(receiver.environment)

    groups = [
        group
        for body in receiver.bodies
        for group in ExportTraceServiceRequest.FromString(body).resource_spans
    ]
    spans = [span for group in groups for scope in group.scope_spans for span in scope.spans]
    assert [span.name for span in spans if span.kind != span.SPAN_KIND_INTERNAL] == ["chat"] * 3


def test_the_journal_follows_an_applications_provider(receiver):
    run_family(receiver.environment, OWN_PROVIDER)

    assert len(receiver.spans()) == 15
    assert resources_in_journal() == resources_of_runs(receiver)


def test_with_a_journal_alone_each_process_is_its_own_instance():
    run_family({})

    assert len({resource[INSTANCE] for resource in resources_in_journal().values()}) == 3


def test_an_instance_id_that_was_set_is_kept(receiver):
    run_family(receiver.environment | {"OTEL_RESOURCE_ATTRIBUTES": f"{INSTANCE}=pod-7"})

    assert {span.resource[INSTANCE] for span in receiver.spans()} == {"pod-7"}


@pytest.mark.parametrize("temporality", ["CUMULATIVE", "DELTA"])
def test_a_child_does_not_repeat_its_parents_counts_on_an_applications_provider(temporality):
    source = f"""
        import os, turnspan
        from opentelemetry.sdk.metrics import MeterProvider, ObservableCounter, export

        preferred = {{ObservableCounter: export.AggregationTemporality.{temporality}}}
        reader = export.InMemoryMetricReader(preferred)
        turnspan.instrument(meter_provider=MeterProvider([reader]), journal=False, console=False)

        def run(times):
            for _ in range(times):
                turnspan.agent("solve")(turnspan.llm(lambda prompt: "Answer: 4"))("?")
            data = reader.get_metrics_data()
            scopes = data.resource_metrics[0].scope_metrics if data else []
            runs = [metric for scope in scopes for metric in scope.metrics if metric.name == "react.runs"]
            print(sum(point.value for metric in runs for point in metric.data.data_points), flush=True)

        run(5)
        if os.fork() == 0:
            run(0), run(2)
            os._exit(0)
        os.wait()
    """
    done = programs.python("-W", "ignore", programs.write("app.py", source))

    assert (done.stdout.split(), done.stderr) == (["5", "0", "2"], "")
