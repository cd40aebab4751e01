"""The panels, alert and recipes that explain a bill, on runs with a long page and planted cache misses."""

import pytest
from services.queries import filled, panels, recipes
from services.recording import Recording, run_long_reads
from services.servers import eventually
from services.stack import Stack
from services.workload import GROWING_INPUT, ORDER_TOKENS, PAGE_TOKENS

PANELS = panels("prometheus")
SPANS = 3 * 9  # a run, its three turns and their model calls, and two tool calls

# Dollars a token. A cached one costs half, and so saves as much as it costs.
FULL, CACHED, OUTPUT = 2.5e-6, 1.25e-6, 10e-6
COST_WITH_NO_CACHE = sum(GROWING_INPUT) * FULL + 300 * OUTPUT
MISSED = GROWING_INPUT[:2]
WASTE = sum(MISSED) * (FULL - CACHED)
COST = 3 * COST_WITH_NO_CACHE - WASTE


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("stack")) as stack:
        stack.start_tempo_stand_in()
        stack.start_jaeger()
        stack.start_prometheus()
        stack.start_collector()
        run_long_reads("shop", **stack.variables("http/protobuf"))
        eventually(lambda: stack.rows("sum(react_runs_total)") == {"": 3}, "Prometheus to store the metrics")
        eventually(lambda: len(stack.spans_in_tempo()) == SPANS, "every span to go to Tempo")
        eventually(lambda: stack.spans_in_jaeger("shop") == stack.spans_in_tempo(), "Jaeger to store them")
        yield stack


@pytest.fixture(scope="module")
def sent_to_tempo(stack):
    recording = Recording("shop")
    recording.add(stack.tempo_requests)
    return recording


@pytest.fixture
def dollars(stack):
    """A table's costs by row, once its shares have been held against the Cost panel."""

    def columns(title, chosen):
        targets = PANELS[f"cost: {title}"]["targets"]
        return [stack.rows(filled(target["expr"], __range="1h", **chosen)) for target in targets]

    def costs(title, **chosen):
        [whole], (parts, shares) = columns("Cost", chosen), columns(title, chosen)
        assert shares == pytest.approx({row: part / whole[""] for row, part in parts.items()})
        return parts

    return costs


def test_the_sources_add_up_to_the_cost(stack, dollars):
    sources = dollars("By source")
    assert set(sources) == {"system", "tools", "user", "assistant", "observation", "output"}
    assert stack.rows("sum(react_cost_usd_total)") == {"": pytest.approx(COST)}
    assert sum(sources.values()) == pytest.approx(COST)
    assert sources["output"] == pytest.approx(9 * 100 * OUTPUT)
    assert sources["observation"] == pytest.approx(sum(dollars("By tool").values()))


@pytest.mark.parametrize(
    ("agent", "page", "order"),
    [
        ("reader", PAGE_TOKENS * (FULL + CACHED), ORDER_TOKENS * FULL),
        ("clerk", 2 * PAGE_TOKENS * (FULL + FULL), 2 * ORDER_TOKENS * FULL),
    ],
)
def test_a_result_is_charged_for_each_call_that_carried_it(dollars, agent, page, order):
    assert dollars("By tool", agent=agent) == pytest.approx({"fetch_page": page, "lookup": order}, rel=0.05)


def test_waste_is_shown_by_cause_and_a_healthy_agent_has_none(dollars):
    assert dollars("Cache waste by cause") == pytest.approx({"system": WASTE, "tools": WASTE})
    assert dollars("Cache waste by cause", agent="reader") == {}


def test_the_tag_menus_filter(dollars):
    chosen = {"metric_tag": "tenant", "metric_tag_value": "acme"}
    assert sum(dollars("By source", **chosen).values()) == pytest.approx(COST_WITH_NO_CACHE)
    assert dollars("Cache waste by cause", **chosen) == pytest.approx({"system": WASTE})


def test_a_large_share_of_a_few_cents_sets_off_no_alert(stack):
    [group] = stack.prometheus("rules")["groups"]
    [query] = [rule["query"] for rule in group["rules"] if rule["name"] == "AgentCacheWasteHigh"]
    assert WASTE / COST_WITH_NO_CACHE > 0.2
    assert stack.rows(query) == {}


def test_the_promql_recipe(stack):
    [query] = recipes("promql").values()
    assert stack.rows(query) == pytest.approx({"clerk system": WASTE, "clerk tools": WASTE})


def found_in_jaeger(stack, title, shortest_ms=0):
    """The ids of the spans that match a recipe of one tag."""
    key, value = recipes("jaeger")[title].split("=")
    return [
        span["spanID"]
        for trace in stack.traces("shop", f"{shortest_ms}ms", **{key: value})
        for span in trace
        if span["duration"] >= shortest_ms * 1000
        and any((tag["key"], tag["value"]) == (key, value) for tag in span["tags"])
    ]


def test_jaeger_finds_the_turns_that_missed_for_one_cause(stack, sent_to_tempo):
    found = found_in_jaeger(stack, "Turns that missed the cache")
    assert sent_to_tempo.labels(found) == ["clock/2", "clock/3"]
    assert len(stack.traces("shop", **{"react.cache.miss_cause": "system"})) == 1


def test_jaeger_finds_slow_tool_calls(stack, sent_to_tempo):
    slow = sent_to_tempo.labels(found_in_jaeger(stack, "Runs that mostly waited for tools", 300))
    assert {f"{story}/1/fetch_page" for story in ("reading", "clock", "shuffle")} <= set(slow)
    assert stack.traces("shop", "1h", **{"gen_ai.operation.name": "execute_tool"}) == []


def test_tempo_is_sent_the_values_that_its_recipes_compare(sent_to_tempo):
    spans = {span.label: span for span in sent_to_tempo.spans.values()}

    def on_later_turns(story, key):
        return [spans[f"{story}/{turn}"].attributes.get(key) for turn in (2, 3)]

    assert on_later_turns("reading", "react.context.fill") == pytest.approx([0.88, 0.882], abs=0.002)
    assert on_later_turns("reading", "react.context.added_tokens") == [100 + PAGE_TOKENS, 100 + ORDER_TOKENS]
    assert on_later_turns("reading", "react.cache.missed_tokens") == [None, None]
    assert on_later_turns("clock", "react.cache.missed_tokens") == MISSED
    assert sum(on_later_turns("clock", "react.cache.wasted_usd")) == pytest.approx(WASTE)
    in_tools = spans["reading/1/fetch_page"].seconds + spans["reading/2/lookup"].seconds
    assert spans["reading"].attributes["react.run.tool_seconds"] == pytest.approx(in_tools, rel=0.05)
