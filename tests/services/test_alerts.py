"""Every alert's rule, on a program's own metrics and on promtool's made-up ones."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from services.servers import CONFIG, HERE, INSTALLED, eventually, run_workload


def alerting(stack, when=None):
    [group] = stack.prometheus("rules")["groups"]
    return {rule["name"]: stack.rows(rule["query"], when) for rule in group["rules"]}


def test_the_stories_set_off_only_the_alerts_that_they_should(delivered):
    service = delivered.recording.service
    assert alerting(delivered.stack, delivered.end) == {
        "AgentSpendHigh": {},
        "AgentCacheWasteHigh": {},
        "AgentLooping": {f"support {service}": 4},
        "AgentToolFailing": {},
        "AgentMissingPermission": {f"support refund {service}": 1},
    }


def test_a_bad_hour_sets_off_every_alert(stack):
    stack.start_prometheus()
    stack.start_collector()

    def process(stories):
        run_workload(*stories, OTEL_SERVICE_NAME="shop", **stack.variables("grpc"))

    reads = ["reading"] + ["clock"] * 8
    with ThreadPoolExecutor() as pool:
        list(pool.map(process, [["loop"] * 7, ["loop"] * 7, ["outage"] * 5 + ["refund"], reads]))
    eventually(lambda: stack.rows("sum(react_runs_total)") == {"": 29}, "every process's metrics")
    assert alerting(stack) == {
        "AgentSpendHigh": {"support shop": pytest.approx(14 * 0.72 + 0.36)},
        "AgentCacheWasteHigh": {"clerk shop": pytest.approx(0.14336 / 0.57196)},
        "AgentLooping": {"support shop": 14 * 4},
        "AgentToolFailing": {"research search shop": 1},
        "AgentMissingPermission": {"support refund shop": 1},
    }


@pytest.mark.parametrize(
    "command", [("check", "config", CONFIG / "prometheus.yaml"), ("test", "rules", HERE / "alerts_test.yaml")]
)
def test_promtool_passes(command):
    result = subprocess.run([INSTALLED / "prometheus/promtool", *command], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
