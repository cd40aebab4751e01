"""collector.yaml when its backends are away, and with programs that are set up in other ways."""

import signal

import pytest
from services.servers import eventually, python, run_workload
from services.stack import OTLP_PORTS, shipped

COST = "sum(react_cost_usd_total)"


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGTERM], ids=lambda stop: stop.name)
def test_the_queue_outlives_the_collector_while_every_backend_is_down(stack, stop):
    collector = stack.start_collector()
    for protocol in OTLP_PORTS:
        result = run_workload(
            "status", "flush", "refund", OTEL_SERVICE_NAME="shop", **stack.variables(protocol)
        )
        assert result.stderr == ""
    collector.send_signal(stop)
    collector.wait(60)

    stack.start_tempo_stand_in()
    stack.start_jaeger()
    stack.start_prometheus()
    stack.start_collector()
    eventually(lambda: len(stack.spans_in_tempo()) == 2 * (6 + 9), "every span to go to Tempo")
    eventually(lambda: stack.spans_in_jaeger("shop") == stack.spans_in_tempo(), "Jaeger to store them")
    eventually(lambda: stack.rows(COST) == {"": pytest.approx(2 * (0.24 + 0.36))}, "the whole cost")


def test_deltas_are_added_up(stack):
    stack.start_prometheus()
    stack.start_collector()
    delta = {"OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE": "delta"}
    run_workload("status", "flush", "follow-up", **delta, **stack.variables("http/protobuf"))
    eventually(lambda: stack.rows(COST) == {"": pytest.approx(0.48)}, "both runs' cost", seconds=30)
    assert stack.rows("sum(react_turn_duration_seconds_count)") == {"": 4}


@pytest.mark.parametrize("protocol", OTLP_PORTS)
@pytest.mark.parametrize("port_of", OTLP_PORTS)
def test_doctor_tells_the_two_ports_apart(stack, protocol, port_of):
    stack.start_collector()
    variables = stack.variables(port_of) | {"OTEL_EXPORTER_OTLP_PROTOCOL": protocol}
    result = python("-m", "turnspan", "doctor", **variables)
    right = protocol == port_of
    assert result.returncode == (0 if right else 1), result.stdout + result.stderr
    assert ("OTEL_EXPORTER_OTLP_PROTOCOL=" in result.stdout.partition("Test span")[0]) is not right


def test_the_balancer_differs_from_this_collector_only_in_where_spans_go():
    """The load-balancing exporter is not built, so balancer.yaml itself is not run."""

    def without_trace_exporters(config):
        for name in config["service"]["pipelines"]["traces"].pop("exporters"):
            del config["exporters"][name]
        return config

    balancer, collector = map(shipped, ["production/balancer.yaml", "collector.yaml"])
    assert without_trace_exporters(balancer) == without_trace_exporters(collector)
