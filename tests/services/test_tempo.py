"""Every TraceQL panel and recipe against the Tempo at TEMPO_URL.

The workload's spans go to TEMPO_OTLP_URL, which by default is port 4318 of the same host.
"""

import os
import re
import time
import uuid
from urllib.parse import urlsplit

import pytest
import requests
from services.importing import check_import
from services.queries import filled, panels, recipes
from services.servers import HERE, eventually, get, python

URL = os.environ.get("TEMPO_URL", "").rstrip("/")
pytestmark = pytest.mark.skipif(not URL, reason="TEMPO_URL names no Tempo")
OTLP_URL = os.environ.get("TEMPO_OTLP_URL", f"http://{urlsplit(URL).hostname}:4318").rstrip("/")

RECIPES = recipes("traceql")
PANELS = {title: panel["targets"][0] for title, panel in panels("tempo").items()}
OLD, NEW = "49dfcc13", "2fbf6a02"  # how the two prompts' hashes start

LOOKUPS = [f"loop/{turn}/lookup" for turn in range(1, 6)]
FINDS = {
    "One conversation's turns in order": ["follow-up/1", "follow-up/2", "status/1", "status/2"],
    "One user's or one tenant's turns": ["refund/1", "refund/2", "refund/3"],
    "One user's or one tenant's turns 2": ["admin/1", "admin/2", "refund/1", "refund/2", "refund/3"],
    "Runs with a bad score": ["loop/score"],
    "The first bad turn": ["refund/2"],
    "Turns that mention something": ["outage/1", "refund/2"],
    "Which actions spiked in a window 2": LOOKUPS,
    "Calls with missing or excess permissions": ["refund/2"],
    "Calls with missing or excess permissions 2": ["refund/2/refund"],
    "Calls with missing or excess permissions 3": ["admin/1/lookup"],
    "Before and after a prompt change 3": ["loop", "refund"],
    "Runs that looped or cost too much": ["loop"],
}
COUNTS = {
    "One user's or one tenant's turns 3": {"acme": 0.384, 'b "&" q ': 0.72},
    "Which actions spiked in a window": {"lookup": 9, "refund": 1, "search": 1},
    "Before and after a prompt change": {OLD: 2, NEW: 4.5},
    "Before and after a prompt change 2": {OLD: 0.24, NEW: 0.54},
}
LONG_READS = ["clock", "reading", "shuffle"]
FINDS_IN_LONG_READS = {
    "Turns that missed the cache": ["clock/2", "clock/3"],
    "Turns near a full window": [f"{story}/{turn}" for story in LONG_READS for turn in (2, 3)],
    "The turn at which the context jumped": [f"{story}/2" for story in LONG_READS],
}
WASTE, TOOL_TIME = "Turns that missed the cache 2", "Runs that mostly waited for tools"
TURN_FILTERS = [
    ({"conversation": "c-42"}, ["refund/1", "refund/2", "refund/3"]),
    ({"conversation": "c-4"}, []),
    ({"user": "u-42"}, ["refund/1", "refund/2", "refund/3"]),
    ({"tag": "tenant", "tag_value": "acme", "tool": "lookup"}, ["admin/1", "refund/1"]),
    ({"tag": "tenant", "agent": "admin"}, ["admin/1", "admin/2"]),
    ({"tag": "tenant", "conversation": "c-41"}, []),
    ({"agent": "admin"}, ["admin/1", "admin/2"]),
    ({"tool": "refund"}, ["refund/2"]),
    ({"text": "LATE (3 days)"}, ["refund/2"]),
    ({"text": '"tides"'}, ["outage/1"]),
    ({"text": "refunded"}, ["refund/2", "refund/3"]),
    ({"flag": "tool_error"}, ["outage/1"]),
    ({"flag": "flagged", "conversation": "c-42"}, ["refund/2"]),
    ({"verdict": "excess"}, ["admin/1"]),
    ({"prompt": OLD, "tool": "lookup"}, ["admin/1", "follow-up/1", "status/1"]),
]

MINUTE, HOUR, DAY = 60, 3600, 86400
# Tempo looks for the last 15 minutes in its live store, and for anything older in its stored blocks.
LATE = [(seconds, route) for seconds in (5 * MINUTE, HOUR, 8 * DAY) for route in ("live", "export")]
# The refund story, in a process whose clock is behind.
LATE_PROGRAM = """
import runpy, sys, time

workload, seconds, journal = sys.argv[1:]
clock = time.time_ns
time.time_ns = lambda: clock() - int(seconds) * 10**9

import turnspan

workload = runpy.run_path(workload)
turnspan.instrument(prices=workload["PRICES"], journal=journal)
workload["tell"]("refund")
"""


class Tempo:
    def __init__(self, recording):
        self.recording = recording
        self.start = min(span.otlp.start_time_unix_nano for span in recording.spans.values()) // 10**9 - 600

    def _ask(self, path, query, **options):
        # Earlier runs of this suite may have left their spans in the same Tempo.
        query = re.sub(
            r"^\{(.*?) \}",
            rf'{{ resource.service.name = "{self.recording.service}" && (\1) }}',
            query,
            flags=re.S,
        )
        return get(f"{URL}/api/{path}", q=query, start=self.start, end=int(time.time()) + 1, **options)

    def spans(self, query, limit=100, spss=100):
        traces = self._ask("search", query, limit=limit, spss=spss).get("traces", [])
        return [span for trace in traces for found in trace["spanSets"] for span in found["spans"]]

    def labels(self, query):
        return self.recording.labels(span["spanID"] for span in self.spans(query))

    def values(self, query):
        """By each series' label: a run id is given as its story, and a hash as its start."""
        stories = {span.attributes["react.run.id"]: span.story for span in self.recording.spans.values()}
        series = self._ask("metrics/query", query).get("series", [])
        by_label = {one["labels"][0]["value"]["stringValue"]: one.get("value", 0) for one in series}
        return {stories.get(label, label[:8]): value for label, value in by_label.items()}


def holding(recording):
    for body in recording.trace_requests:
        sent = requests.post(
            f"{OTLP_URL}/v1/traces", body, headers={"Content-Type": "application/x-protobuf"}, timeout=60
        )
        assert sent.ok, sent.text
    tempo = Tempo(recording)
    eventually(lambda: len(tempo.spans("{ true }")) == len(recording.spans), "Tempo to find every span")
    counted = "{ true } | count_over_time() by (resource.service.name)"
    eventually(
        lambda: sum(tempo.values(counted).values()) == len(recording.spans), "Tempo to count every span"
    )
    return tempo


@pytest.fixture(scope="module")
def tempo(recording):
    return holding(recording)


@pytest.fixture(scope="module")
def tempo_of_long_reads(long_reads):
    return holding(long_reads)


def labels_of(recording, operation):
    return sorted(span.label for span in recording.spans.values() if span.operation == operation)


def test_every_query_has_expected_values():
    assert {*FINDS, *COUNTS, *FINDS_IN_LONG_READS, WASTE, TOOL_TIME, "The first bad turn 2"} == set(RECIPES)
    assert set(PANELS) == {"cost: Costliest runs", "turns: Turns", "turns: Tool calls"}


@pytest.mark.parametrize("title", FINDS)
def test_search_recipe(tempo, title):
    assert tempo.labels(RECIPES[title]) == FINDS[title]


@pytest.mark.parametrize("title", COUNTS)
def test_metrics_recipe(tempo, title):
    assert tempo.values(RECIPES[title]) == pytest.approx(COUNTS[title])


@pytest.mark.parametrize("title", FINDS_IN_LONG_READS)
def test_context_recipe(tempo_of_long_reads, title):
    assert tempo_of_long_reads.labels(RECIPES[title]) == FINDS_IN_LONG_READS[title]


def test_waste_by_cause(tempo_of_long_reads):
    assert tempo_of_long_reads.values(RECIPES[WASTE]) == pytest.approx({"system": 0.14336, "tools": 0.14336})


def test_runs_that_mostly_waited_for_tools(tempo, recording):
    def seconds(story, operation):
        spans = recording.spans.values()
        return sum(span.seconds for span in spans if (span.story, span.operation) == (story, operation))

    runs = labels_of(recording, "invoke_agent")
    waited = [story for story in runs if seconds(story, "execute_tool") > 2 * seconds(story, "chat")]
    assert waited and "outage" not in waited
    assert tempo.labels(RECIPES[TOOL_TIME]) == waited


def test_first_bad_turn_of_every_run(tempo, recording):
    first = {}
    for span in sorted(recording.spans.values(), key=lambda span: span.label):
        if span.operation == "react" and "react.flagged" in span.attributes:
            first.setdefault(span.story, span.attributes["react.turn.index"])
    assert (first["refund"], first["outage"]) == (2, 1)
    assert tempo.values(RECIPES["The first bad turn 2"]) == first


def test_costliest_runs(tempo):
    query = filled(PANELS["cost: Costliest runs"]["query"])
    costs = {"loop": 0.72, "refund": 0.36, "status": 0.24, "follow-up": 0.24, "admin": 0.024}
    assert tempo.values(query) == pytest.approx(costs)
    assert set(tempo.values(query.replace("topk(10)", "topk(2)"))) == {"loop", "refund"}


@pytest.mark.parametrize(
    ("title", "operation"), [("turns: Turns", "react"), ("turns: Tool calls", "execute_tool")]
)
def test_an_unfiltered_table_shows_every_span_with_its_columns(tempo, recording, title, operation):
    target = PANELS[title]
    columns = re.findall(r"span\.([\w.]+)", target["query"].partition("select")[2])
    rows = tempo.spans(filled(target["query"]), target["limit"], target["spss"])
    assert recording.labels(row["spanID"] for row in rows) == labels_of(recording, operation)
    for row in rows:
        sent = recording.spans[row["spanID"].zfill(16)].attributes
        shown = {pair["key"]: str(*pair["value"].values()) for pair in row["attributes"]}
        assert {key: shown.get(key, "None") for key in columns} == {
            key: str(sent.get(key)) for key in columns
        }


@pytest.mark.parametrize(("chosen", "found"), TURN_FILTERS, ids=str)
def test_turn_filters(tempo, chosen, found):
    assert tempo.labels(filled(PANELS["turns: Turns"]["query"], **chosen)) == found


@pytest.mark.parametrize("box", ["conversation", "tag", "text"])
@pytest.mark.parametrize("title", ["turns: Turns", "turns: Tool calls"])
def test_a_filter_of_any_length_up_to_the_limit_is_read(tempo, title, box):
    query = PANELS[title]["query"]
    found = [len(tempo.spans(filled(query, **{box: "z" * length}))) for length in range(1, 101)]
    applies = f"${{{box}:" in query
    assert found == [0 if applies else len(tempo.spans(filled(query)))] * 100


def test_run_and_tool_call_filters(tempo, recording):
    run = next(span.attributes["react.run.id"] for span in recording.spans.values() if span.story == "outage")
    turns, calls = PANELS["turns: Turns"]["query"], PANELS["turns: Tool calls"]["query"]
    assert tempo.labels(filled(turns, run=run[:12])) == ["outage/1", "outage/2"]
    assert tempo.labels(filled(calls, verdict="missing")) == ["refund/2/refund"]
    assert tempo.labels(filled(calls, conversation="c-42", tool="lookup")) == ["refund/1/lookup"]


def test_a_run_is_imported_as_it_was_sent(tempo, recording, tmp_path):
    check_import(URL, recording, tmp_path)


def send_late(seconds, route, journal):
    """Sends a run that happened `seconds` ago. Returns its service, and a minute on each side of it."""
    service = f"late-{uuid.uuid4().hex[:8]}"
    offline = {"OTEL_SERVICE_NAME": service, "OTEL_METRICS_EXPORTER": "none"}
    online = offline | {"OTEL_EXPORTER_OTLP_ENDPOINT": OTLP_URL}
    began = int(time.time())
    program = ["-c", LATE_PROGRAM, HERE / "workload.py", str(seconds), journal]
    ran = python(*program, **(online if route == "live" else offline))
    assert ran.returncode == 0, ran.stderr
    window = {"start": began - seconds - MINUTE, "end": int(time.time()) - seconds + MINUTE}
    if route == "export":
        exported = python("-m", "turnspan", "export", "--journal", journal, **online)
        assert exported.returncode == 0, exported.stderr
    return service, window


@pytest.fixture(scope="module")
def late_runs(tmp_path_factory):
    """All are sent first, so that Tempo is waited for once."""
    return {case: send_late(*case, tmp_path_factory.mktemp("journal")) for case in LATE}


@pytest.mark.parametrize("asked", ["around the run", "the last 30 days"])
@pytest.mark.parametrize(("seconds", "route"), LATE)
def test_the_panels_find_a_run_that_arrived_late(late_runs, seconds, route, asked):
    service, window = late_runs[seconds, route]
    if asked == "the last 30 days":
        window = {"start": int(time.time()) - 30 * DAY, "end": int(time.time())}

    def ask(path, panel, **options):
        return get(
            f"{URL}/api/{path}", q=filled(PANELS[panel]["query"], service=service), **window, **options
        )

    def turns():
        traces = ask("search", "turns: Turns", spss=100).get("traces", [])
        spans = [span for trace in traces for found in trace["spanSets"] for span in found["spans"]]
        pairs = [pair for span in spans for pair in span["attributes"]]
        return sorted(int(pair["value"]["intValue"]) for pair in pairs if pair["key"] == "react.turn.index")

    def costs():
        return [one.get("value") for one in ask("metrics/query", "cost: Costliest runs").get("series", [])]

    eventually(lambda: turns() == [1, 2, 3], "Tempo to find the late turns", seconds=180)
    eventually(lambda: costs() == pytest.approx([0.36]), "Tempo to find the late run's cost")
