"""The committed dashboards are current and fit together. `make test-services` runs their queries."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from turnspan._checks.rules import live_rules
from turnspan._model import names

GRAFANA = Path(__file__).parents[2] / "grafana"
FILES = sorted((GRAFANA / "dashboards").glob("*.json"))


@pytest.fixture(params=FILES, ids=lambda path: path.stem)
def dashboard(request):
    return json.loads(request.param.read_text())


def test_the_committed_json_is_current(tmp_path):
    subprocess.run([sys.executable, GRAFANA / "generate.py", tmp_path], check=True)
    generated = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert generated == {path.name: path.read_text() for path in FILES}, "run `make dashboards`"


def test_data_sources_are_provisioned(dashboard):
    sources = yaml.safe_load((GRAFANA / "provisioning/datasources/turnspan.yaml").read_text())["datasources"]
    provisioned = [{"type": source["type"], "uid": source["uid"]} for source in sources]
    targets = [target for panel in dashboard["panels"] for target in panel["targets"]]
    assert all(user["datasource"] in provisioned for user in [*dashboard["panels"], *targets])


def test_variables_are_declared_and_used(dashboard):
    used = set(re.findall(r"\$\{?([a-z]\w*)", json.dumps(dashboard["panels"])))
    assert used == {variable["name"] for variable in dashboard["templating"]["list"]}


def test_panels_fill_the_grid_without_overlapping(dashboard):
    boxes = [panel["gridPos"] for panel in dashboard["panels"]]
    cells = [(box["x"] + x, box["y"] + y) for box in boxes for x in range(box["w"]) for y in range(box["h"])]
    height = max(y for _, y in cells) + 1
    assert sorted(cells) == [(x, y) for x in range(24) for y in range(height)]


def test_the_flag_menu_offers_every_rule():
    variables = json.loads((GRAFANA / "dashboards/turns.json").read_text())["templating"]["list"]
    [menu] = [variable for variable in variables if variable["name"] == "flag"]
    assert menu["query"].split(",") == ["all", "flagged", *sorted(live_rules())]


def test_every_metric_is_in_the_reference():
    reference = (GRAFANA.parent / "docs/metrics.md").read_text()
    metrics = {name for constant, name in vars(names).items() if constant.startswith("METRIC_")}
    assert set(re.findall(r"^\| `((?:gen_ai|react)\.[\w.]+)` \|", reference, re.MULTILINE)) == metrics


def test_a_paused_run_is_not_one_without_an_answer():
    panels = json.loads((GRAFANA / "dashboards/overview.json").read_text())["panels"]
    [query] = [panel["targets"][0]["expr"] for panel in panels if panel["title"] == "Runs with no answer"]
    [left_out] = set(re.findall(r'react_run_outcome!~"(.*?)"', query))
    assert set(left_out.split("|")) == {"final", "paused"}


def test_tempo_searches_late_spans_over_any_range():
    """Wherever TEMPO_URL is set, tests/services/test_tempo.py shows what these settings do."""
    tempo = yaml.safe_load((GRAFANA.parent / "collector-config/tempo.yaml").read_text())
    assert int(tempo["live_store"]["wal"]["ingestion_time_range_slack"].removesuffix("h")) >= 14 * 24
    assert int(tempo["storage"]["trace"]["blocklist_poll"].removesuffix("s")) <= 30
    assert {tempo["query_frontend"][kind]["max_duration"] for kind in ("search", "metrics")} == {"0s"}
