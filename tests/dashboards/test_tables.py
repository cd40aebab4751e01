"""What each table shows and links to, once @grafana/data has run its transformations and overrides."""

import json
import subprocess
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest
from dashboards.frames import prometheus_tables, tempo_instant, tempo_spans

HERE = Path(__file__).parent
PAGES = {
    path.stem: json.loads(path.read_text()) for path in (HERE / "../../grafana/dashboards").glob("*.json")
}
PANELS = {f"{name}: {panel['title']}": panel for name, page in PAGES.items() for panel in page["panels"]}

AGENT, MODEL, TOOL = "gen_ai_agent_name", "gen_ai_request_model", "gen_ai_tool_name"
PROMPT = "react_prompt_hash"
# By title, how each column of values shows 0.25.
CALLS = {"Calls": "0.250"}
PERCENTILES = dict.fromkeys(["p50", "p95", "p99"], "250 ms")
SPEND = {"Cost": "$0.250", "Input tokens": "0.250", "Output tokens": "0.250", "Cache share": "25%"}
PART = {"Cost": "$0.250", "Share of spend": "25%"}
BY_TAG = {"Cost": "$0.250", "Runs": "0.250", "Mean cost of a run": "$0.250", "p95 of a run": "250 ms"}
BREAKDOWNS = {
    "overview: Tool errors": ({TOOL: "Tool", "error_type": "Error"}, CALLS),
    "overview: Model errors": ({MODEL: "Model", "error_type": "Error"}, CALLS),
    "overview: Permission verdicts": ({TOOL: "Tool", "react_permissions_verdict": "Verdict"}, CALLS),
    "latency: Runs by agent": ({AGENT: "Agent"}, PERCENTILES),
    "latency: Runs by tag": ({"tag": "Tag value"}, PERCENTILES),
    "latency: Calls by model": ({MODEL: "Model"}, PERCENTILES),
    "latency: Calls by tool": ({TOOL: "Tool"}, PERCENTILES),
    "cost: By source": ({"react_source": "Source"}, PART),
    "cost: By tool": ({TOOL: "Tool"}, PART),
    "cost: Cache waste by cause": ({"react_cache_miss_cause": "Cause"}, PART),
    "cost: By agent": ({AGENT: "Agent"}, SPEND),
    "cost: By model": ({MODEL: "Model"}, SPEND),
    "cost: By prompt hash": ({PROMPT: "Prompt hash"}, SPEND),
    "cost: By tag": ({"tag": "Tag value"}, BY_TAG),
    "cost: Unpriced calls by model": ({MODEL: "Model"}, CALLS),
}
# An attribute, its column, a value, and how that is shown.
SPAN_COLUMNS = {
    "turns: Turns": [
        ("react.run.id", "Run", "00123e45", "00123e45"),
        ("user.id", "User", "007", "007"),
        ("react.turn.index", "Turn", 1200, "1200"),
        ("react.thought", "Thought", "<b>${run}</b>", "<b>${run}</b>"),
        ("react.action.name", "Action", "lookup", "lookup"),
        ("react.action.input", "Input", '{"order": 7}', '{"order": 7}'),
        ("react.observation.text", "Observation", "1.50", "1.50"),
        ("react.answer", "Answer", "42.0", "42.0"),
        ("react.turn.outcome", "Outcome", "final", "final"),
        ("react.permissions.verdict", "Permissions", "ok", "ok"),
        ("react.flagged", "Flagged", True, "true"),
    ],
    "turns: Tool calls": [
        ("react.run.id", "Run", "00123e45", "00123e45"),
        ("gen_ai.agent.name", "Agent", "support", "support"),
        ("gen_ai.tool.name", "Tool", "refund", "refund"),
        ("react.tool.version", "Version", "1.10", "1.10"),
        ("react.permissions.verdict", "Permissions", "missing", "missing"),
        ("react.approval.decision", "Approval", "denied", "denied"),
        ("react.approval.by", "By", "u-7", "u-7"),
        ("error.type", "Error", "500", "500"),
    ],
}
RANKING = "cost: Costliest runs"


@pytest.fixture(scope="module")
def show():
    """Gives a panel's columns, by title."""

    def columns(title, frames):
        print(json.dumps({"panel": PANELS[title], "frames": frames}), file=node.stdin, flush=True)
        answer = json.loads(node.stdout.readline())
        assert "error" not in answer, answer["error"]
        assert len(answer["tables"]) <= 1, "Grafana draws one frame, and puts the others behind a menu"
        return {column["title"]: column for table in answer["tables"] for column in table}

    command = ["node", HERE / "show_panels.mjs"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as node:
        yield columns


@pytest.fixture
def breakdown(show):
    return lambda title, results: show(title, prometheus_tables(PANELS[title], results))


def rows(columns):
    return list(zip(*(column["cells"] for column in columns.values()), strict=True))


def test_every_panel_with_a_table_a_transformation_or_a_link_is_tested():
    found = {
        title
        for title, panel in PANELS.items()
        if panel["type"] == "table" or panel.get("transformations") or '"links"' in json.dumps(panel)
    }
    assert found == {*BREAKDOWNS, *SPAN_COLUMNS, RANKING}


@pytest.mark.parametrize("title", BREAKDOWNS)
def test_a_breakdown_has_a_row_for_each_label_with_the_largest_first(breakdown, title):
    labels, values = BREAKDOWNS[title]
    assert all(label in target["expr"] for label in labels for target in PANELS[title]["targets"])
    series = [(dict.fromkeys(labels, "small"), 0.125), (dict.fromkeys(labels, "007"), 0.25)]
    # Prometheus lists each query's series in any order.
    columns = breakdown(title, [series[:: (-1) ** place] for place in range(len(values))])
    assert list(columns) == [*labels.values(), *values]
    largest, smallest = rows(columns)
    assert largest == (*["007"] * len(labels), *values.values())
    assert smallest[0] == "small" and all("12" in cell for cell in smallest[len(labels) :])


@pytest.mark.parametrize("title", ["overview: Tool errors", "cost: By agent"])
def test_a_breakdown_of_nothing_has_no_rows(breakdown, title):
    assert rows(breakdown(title, [[] for _ in PANELS[title]["targets"]])) == []


def test_an_unpriced_model_comes_last_and_an_unused_cache_is_blank(breakdown):
    local, hosted = {MODEL: "local"}, {MODEL: "hosted"}
    columns = breakdown("cost: By model", [[(hosted, 2)], [(local, 30), (hosted, 40)], [(local, 5)], []])
    assert rows(columns) == [("hosted", "$2", "40", "", ""), ("local", "", "30", "5", "")]


def test_the_labels_come_first_when_nothing_has_a_price(breakdown):
    local = {MODEL: "local"}
    columns = breakdown("cost: By model", [[], [(local, 30)], [(local, 5)], []])
    assert (list(columns), rows(columns)) == (["Model", *SPEND], [("local", "", "30", "5", "")])


@pytest.mark.parametrize("title", ["cost: By model", "cost: By prompt hash"])
def test_calls_without_the_label_do_not_lend_their_figures_to_other_rows(breakdown, title):
    [label] = BREAKDOWNS[title][0]
    both = [({label: "known"}, 2), ({}, 1)]
    columns = breakdown(title, [both, both, both, [({}, 0.5)]])
    assert rows(columns) == [("known", "$2", "2", "2", ""), ("(none)", "$1", "1", "1", "50%")]


@pytest.mark.parametrize("title", SPAN_COLUMNS)
def test_spans_are_listed_oldest_first_with_their_text_unchanged(show, title):
    keys, titles, values, shown = zip(*SPAN_COLUMNS[title], strict=True)
    searched_only = {"gen_ai.operation.name": "react", "service.name": "shop"}
    spans = [("a1", "b2", 5, searched_only), ("a2", "b1", 0, dict(zip(keys, values, strict=True)))]
    columns = show(title, tempo_spans(spans))
    assert list(columns) == ["Start time", "Open", *titles]
    assert rows(columns) == [
        ("2027-01-15 08:00:00.000", "b1", *shown),
        ("2027-01-15 08:00:05.000", "b2", *[""] * len(keys)),
    ]


@pytest.mark.parametrize("title", SPAN_COLUMNS)
def test_open_leads_to_the_rows_own_span(show, title):
    # The second trace's id also reads as a number.
    spans = [("a1", "b2", 5, {}), ("12345678901234567890123456789e12", "0012", 0, {})]
    opened = []
    for [link] in show(title, tempo_spans(spans))["Open"]["links"]:
        assert urlsplit(link).path == "/explore"
        pane = json.loads(parse_qs(urlsplit(link).query)["left"][0])
        opened.append(
            (pane["datasource"], pane["queries"][0]["query"], pane["panelsState"]["trace"]["spanId"])
        )
    assert opened == [("tempo", trace_id, span_id) for trace_id, span_id, _, _ in reversed(spans)]


def test_tempo_tables_of_nothing_have_no_rows(show):
    assert rows(show("turns: Turns", tempo_spans([]))) == []
    assert rows(show(RANKING, tempo_instant("span.react.run.id", {}))) == []


@pytest.mark.parametrize(
    ("costs", "expected"),
    [
        ({"a1": 0.25}, [("a1", "$0.250")]),
        ({"0012": 2, "a1": 0.25, "12e4": 10}, [("12e4", "$10"), ("0012", "$2"), ("a1", "$0.250")]),
    ],
)
def test_the_costliest_run_comes_first_and_each_leads_to_its_turns(show, costs, expected):
    columns = show(RANKING, tempo_instant("span.react.run.id", costs))
    assert (list(columns), rows(columns)) == (["Run", "Cost"], expected)
    turns = PAGES["turns"]
    assert "run" in [variable["name"] for variable in turns["templating"]["list"]]
    for [link], (run, _) in zip(columns["Run"]["links"], expected, strict=True):
        assert urlsplit(link).path == f"/d/{turns['uid']}"
        assert parse_qs(urlsplit(link).query) == {"var-run": [run], "from": ["now-6h"], "to": ["now"]}
