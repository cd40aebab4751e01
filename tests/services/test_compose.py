"""The compose files validate, and agree with the files that they mount."""

import json
import re
import subprocess
from pathlib import Path

import pytest
from services.servers import CONDA, CONFIG, HERE

NOT_BUILT = {"queue-owner", "tempo", "grafana"}


@pytest.fixture(params=[["compose.yaml"], ["compose.yaml", "compose.production.yaml"]], ids=" ".join)
def services(request):
    command = [
        CONDA / "docker-compose",
        *(f"--file={name}" for name in request.param),
        "config",
        "--format=json",
    ]
    result = subprocess.run(command, cwd=CONFIG, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)["services"]


def mounted(services):
    volumes = (volume for service in services.values() for volume in service["volumes"])
    return [Path(volume["source"]) for volume in volumes if volume["type"] == "bind"]


def test_images_are_pinned(services):
    assert all(re.search(r":v?\d+\.\d+\.\d+$", service["image"]) for service in services.values())


def test_images_are_the_versions_that_are_built(services):
    def built(name):
        text = "".join(path.read_text() for path in (HERE / "builds").glob(f"{name}.*"))
        [minor] = set(re.findall(r"\bv\d\.(\d+)\.0", text))
        return int(minor)

    # As Go modules, Jaeger 2.12 is v1.75 and Prometheus 3.16 is v0.316.
    jaeger = built("jaeger") - 63
    prometheus = built("prometheus") - 300
    assert {service["image"] for name, service in services.items() if name not in NOT_BUILT} == {
        f"otel/opentelemetry-collector-contrib:0.{built('collector')}.0",
        f"jaegertracing/jaeger:2.{jaeger}.0",
        f"prom/prometheus:v3.{prometheus}.0",
    }


def test_ports_are_on_loopback(services):
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", [])} == {
        "127.0.0.1"
    }


def test_mounted_files_exist(services):
    assert [path for path in mounted(services) if not path.exists()] == []


def test_mounted_files_send_only_to_services_that_exist(services):
    files = [
        file for path in mounted(services) for file in (path.glob("*.yaml") if path.is_dir() else [path])
    ]
    hosts = {host for file in files for host in re.findall(r"([a-z][a-z0-9-]+):\d{4}\b", file.read_text())}
    assert {"tempo", "jaeger", "prometheus"} <= hosts <= set(services)
