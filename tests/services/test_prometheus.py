"""Every PromQL panel against known totals: a server, its restart and a short script."""

import hashlib
import math
from collections import Counter

import pytest
from services import workload
from services.delivered import BARS
from services.queries import filled, panels
from services.stack import row_name

PANELS = panels("prometheus")
OLD, NEW, RESEARCH = (
    hashlib.sha256(prompt.encode()).hexdigest()
    for prompt in (workload.OLD_PROMPT, workload.NEW_PROMPT, workload.RESEARCH_PROMPT)
)

# For each of a panel's queries, its rows by their label values. Worked out from workload.py.
TOTALS = {
    "overview: Runs": [{"": 5}],
    "overview: Runs with no answer": [{"": 1}],
    "overview: Mean turns in a run": [{"": 3}],
    "overview: Failed tool calls": [{"": 1}],
    "overview: Failed model calls": [{"": 1}],
    "overview: Lost spans": [{"": 0}],
    "overview: Runs by outcome": [{"final": 4, "error": 1}],
    "overview: Turns by outcome": [{"action": 10, "final": 4, "error": 1}],
    "overview: Turns in a run": [
        {"1": 0, "2": 3, "3": 4, "4": 4}
        | dict.fromkeys(["6", "8", "12", "16", "24", "32", "64", "128", "256", "1024", "+Inf"], 5)
    ],
    "overview: Tool errors": [{"ConnectionError search": 1}],
    "overview: Model errors": [{"InternalServerError local-1": 1}],
    "overview: Permission verdicts": [
        {"lookup ok": 7, "lookup excess": 1, "refund missing": 1, "search unknown": 1}
    ],
    "cost: Cost": [{"": 1.344}],
    "cost: Mean cost of a run": [{"": 1.344 / 5}],
    "cost: Input tokens": [{"": 14_000}],
    "cost: Output tokens": [{"": 1400}],
    "cost: Cache share": [{"": 4400 / 14_000}],
    "cost: Unpriced calls": [{"": 1}],
    "cost: Cost over time": [{"support": 1.32, "admin": 0.024}],
    "cost: Tokens over time": [{"input": 14_000, "output": 1400}],
    "cost: By agent": [
        {"support": 1.32, "admin": 0.024},
        {"support": 11_000, "admin": 2000, "research": 1000},
        {"support": 1100, "admin": 200, "research": 100},
        {"support": 0.4},
    ],
    "cost: By model": [
        {"large-1": 1.32, "small-1": 0.024},
        {"large-1": 11_000, "small-1": 2000, "local-1": 1000},
        {"large-1": 1100, "small-1": 200, "local-1": 100},
        {"large-1": 0.4},
    ],
    "cost: By prompt hash": [
        {OLD: 0.264, NEW: 1.08},
        {OLD: 4000, NEW: 9000, RESEARCH: 1000},
        {OLD: 400, NEW: 900, RESEARCH: 100},
        {OLD: 0.2, NEW: 0.4},
    ],
    "cost: Cache waste by cause": [{}, {}],
    "cost: Unpriced calls by model": [{"local-1": 1}],
}

# Times differ from run to run, so they are held against the spans: their operation, and a row's label.
PERCENTILES = {
    "latency: Run duration": ("invoke_agent", None),
    "latency: Turn duration": ("react", None),
    "latency: Model call duration": ("chat", None),
    "latency: Tool call duration": ("execute_tool", None),
    "latency: Time to first chunk": ("chat", None),
    "latency: Runs by agent": ("invoke_agent", "gen_ai.agent.name"),
    "latency: Calls by model": ("chat", "gen_ai.request.model"),
    "latency: Calls by tool": ("execute_tool", "gen_ai.tool.name"),
}
BY_TAG = ("cost: By tag", "latency: Runs by tag")
ODD_TENANT = workload.TENANTS["loop"]


class Dashboards:
    """The panels over a range that starts just after the server's first run, "status"."""

    def __init__(self, delivered):
        self.stack = delivered.stack
        self.end = delivered.end
        self.range_ms = delivered.end_ms - delivered.flushed_ms

    def __call__(self, title, **chosen):
        """The panel's rows, with one step as long as the range."""
        chosen = dict.fromkeys(["__range", "__interval"], f"{self.range_ms}ms") | chosen
        queries = [filled(target["expr"], **chosen) for target in PANELS[title]["targets"]]
        return [self.stack.rows(query, self.end) for query in queries]


@pytest.fixture
def shown(delivered):
    return Dashboards(delivered)


@pytest.fixture
def recording(delivered):
    return delivered.recording


def spans_in_window(recording, operation):
    spans = recording.spans.values()
    return [span for span in spans if span.story != "status" and span.operation == operation]


def test_every_panel_has_expected_values():
    assert {
        *TOTALS,
        *PERCENTILES,
        "overview: Flags",
        "latency: Model time against tool time",
        "cost: By source",
        "cost: By tool",
        *BY_TAG,
    } == set(PANELS)


@pytest.mark.parametrize("title", TOTALS)
def test_totals(recording, shown, title):
    assert shown(title, service=recording.service) == [pytest.approx(table) for table in TOTALS[title]]


def test_the_sources_add_up_to_the_cost(recording, shown):
    """test_cost_causes.py has the value of each source and tool."""
    dollars, shares = shown("cost: By source", service=recording.service)
    assert (sum(dollars.values()), sum(shares.values())) == pytest.approx((1.344, 1))
    assert dollars["output"] == pytest.approx(11 * 0.02 + 2 * 0.002)
    by_tool, _ = shown("cost: By tool", service=recording.service)
    assert sum(by_tool.values()) == pytest.approx(dollars.get("observation", 0))


def test_flags_are_those_on_the_turns(recording, shown):
    turns = spans_in_window(recording, "react")
    keys = (key for turn in turns for key in turn.attributes if key.startswith("react.flag."))
    flags = Counter(key.removeprefix("react.flag.") for key in keys)
    assert flags["repeated_action"] and flags["missing_permission"] == flags["tool_error"] == 1
    assert shown("overview: Flags", service=recording.service) == [flags]


@pytest.mark.parametrize("title", PERCENTILES)
def test_percentiles_are_within_a_bucket_of_the_spans(recording, shown, title):
    operation, label = PERCENTILES[title]
    times = {}
    for span in spans_in_window(recording, operation):
        first_chunk = span.attributes.get("gen_ai.response.time_to_first_chunk")
        if seconds := first_chunk if "first chunk" in title else span.seconds:
            times.setdefault(span.attributes[label] if label else "", []).append(seconds)
    assert times
    for share, table in zip((0.5, 0.95, 0.99), shown(title, service=recording.service), strict=True):
        assert set(table) == set(times)
        for row, estimate in table.items():
            exact = sorted(times[row])[math.ceil(share * len(times[row])) - 1]
            # Buckets double, and the first one starts at zero and ends at 0.1 s or sooner.
            assert exact / 2.01 <= estimate <= exact * 2.01 or max(exact, estimate) <= _first_bound(operation)


def _first_bound(operation):
    return {"invoke_agent": 0.1, "react": 0.05}.get(operation, 0.01)


def test_model_and_tool_time_are_the_spans(recording, shown):
    seconds = [
        sum(span.seconds for span in spans_in_window(recording, kind)) for kind in ("chat", "execute_tool")
    ]
    panel = shown("latency: Model time against tool time", service=recording.service)
    assert panel == [pytest.approx({"": total}, rel=0.01) for total in seconds]


@pytest.mark.parametrize("title", [title for title in TOTALS if PANELS[title]["type"] == "timeseries"])
def test_bars_add_up_to_the_total(recording, shown, title):
    step_ms = shown.range_ms // BARS
    query = filled(PANELS[title]["targets"][0]["expr"], service=recording.service, __interval=f"{step_ms}ms")
    start = shown.end - (BARS - 1) * step_ms / 1000
    steps = {"start": f"{start:.3f}", "end": shown.end, "step": f"{step_ms}ms"}
    result = shown.stack.prometheus("query_range", query=query, **steps)["result"]
    sums = {row_name(series): sum(float(value) for _, value in series["values"]) for series in result}
    assert sums == pytest.approx(TOTALS[title][0])


def test_a_longer_range_takes_in_the_servers_first_run(recording, shown):
    assert shown("cost: Cost", service=recording.service, __range="1h") == [{"": pytest.approx(1.584)}]


def test_increase_would_miss_a_short_script(shown):
    cost = 'react_cost_usd_total{gen_ai_agent_name="admin"}'
    assert shown.stack.rows(f"increase({cost}[1h])", shown.end) == {}
    assert shown.stack.rows(f"sum({cost})", shown.end) == {"": pytest.approx(0.024)}


def test_the_service_and_agent_menus_filter(recording, shown):
    assert shown("overview: Runs") == [{"": 6}]
    assert shown("overview: Runs", service="lossy") == [{"": 1}]
    assert shown("overview: Runs", agent="(admin|research)") == [{"": 2}]


def test_cost_and_latency_by_tag(recording, shown):
    chosen = {"service": recording.service, "metric_tag": "tenant"}
    cost, runs, mean, p95 = shown("cost: By tag", **chosen)
    assert cost == pytest.approx({"acme": 0.384, ODD_TENANT: 0.72, "(none)": 0.24})
    assert runs == {"acme": 2, ODD_TENANT: 1, "(none)": 2}
    assert mean == pytest.approx({"acme": 0.192, ODD_TENANT: 0.72, "(none)": 0.12})
    [loop] = [span for span in spans_in_window(recording, "invoke_agent") if span.story == "loop"]
    assert loop.seconds / 2.01 <= p95[ODD_TENANT] <= loop.seconds * 2.01
    assert shown("latency: Runs by tag", **chosen)[1] == p95


def test_with_no_tag_the_table_has_one_row(recording, shown):
    cost, runs, _, _ = shown("cost: By tag", service=recording.service)
    assert (cost, runs) == ({"(none)": pytest.approx(1.344)}, {"(none)": 5})


@pytest.mark.parametrize(("tenant", "cost", "tokens"), [("acme", 0.384, 5000), (ODD_TENANT, 0.72, 6000)])
def test_the_tag_menus_filter(shown, tenant, cost, tokens):
    chosen = {"metric_tag": "tenant", "metric_tag_value": tenant}
    assert shown("cost: Cost", **chosen) == [{"": pytest.approx(cost)}]
    assert shown("cost: Input tokens", **chosen) == [{"": tokens}]
    assert set(shown("latency: Runs by tag", **chosen)[0]) == {tenant}


def test_spans_that_the_backend_refused_are_counted(shown):
    assert shown("overview: Lost spans", service="lossy") == [{"": 6}]


@pytest.mark.parametrize("title", [title for title, (_, label) in PERCENTILES.items() if label is None])
def test_exemplars_lead_to_traces(recording, shown, title):
    [target] = [target for target in PANELS[title]["targets"] if target["exemplar"]]
    query = filled(target["expr"], service=recording.service, __interval="1m")
    result = shown.stack.prometheus("query_exemplars", query=query, end=shown.end)
    traces = {exemplar["labels"]["trace_id"] for series in result for exemplar in series["exemplars"]}
    assert traces and traces <= {span.otlp.trace_id.hex() for span in recording.spans.values()}


def test_an_exemplar_is_on_the_bucket_that_holds_its_value(shown):
    result = shown.stack.prometheus("query_exemplars", query='{__name__=~".+_bucket"}', end=shown.end)
    assert result
    for series in result:
        name = series["seriesLabels"]["__name__"]
        bounds = map(float, shown.stack.prometheus("label/le/values", **{"match[]": name}))
        bound = float(series["seriesLabels"]["le"])
        below = max((other for other in bounds if other < bound), default=-math.inf)
        assert all(below < float(exemplar["value"]) <= bound for exemplar in series["exemplars"]), series
