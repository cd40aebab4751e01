"""Metrics add up, lead to traces, and cannot grow without limit."""

import pytest
from support.loops import ask, native_loop, offer, opening
from support.model import Model
from support.wire import Say, call

import turnspan


def totals(traced, name, label=None):
    assert turnspan.flush()
    found = {}
    for labels, point in traced.receiver.metrics()[name][1]:
        value = point.sum if hasattr(point, "sum") else getattr(point, point.WhichOneof("value"))
        found[labels.get(label)] = found.get(labels.get(label), 0) + value
    return found if label else found[None]


def test_totals_of_a_known_workload(traced):
    registry = {"lookup": turnspan.tool("lookup", requires=["read"])(lambda order: {"error": "down"})}
    for _ in range(3):
        model = Model(call("lookup", order="7"), Say("Sorry.", usage=(1000, 100), cached=400))
        turnspan.agent(permissions=[])(native_loop)(model.client(), registry)
    list(ask(Model("Hi.").client(base_url="https://model.test/v1"), "?", stream=True))  # it has no usage

    spans, metrics = traced.spans(), traced.receiver.metrics()  # an exemplar is exported only once
    assert totals(traced, "react.runs", "react.run.outcome") == {"final": 4}
    assert totals(traced, "react.turns", "react.turn.outcome") == {"action": 3, "final": 4}
    assert totals(traced, "react.run.turns") == 7
    for name in ("react.tokens", "gen_ai.client.token.usage"):
        assert totals(traced, name, "gen_ai.token.type") == {"input": 3300, "output": 330}
    assert totals(traced, "react.cached_tokens") == 1200
    assert totals(traced, "react.cost_usd") == pytest.approx(3 * 0.00335)
    assert totals(traced, "react.unpriced_calls") == 1
    assert totals(traced, "react.tool.errors", "gen_ai.tool.name") == {"lookup": 3}
    assert totals(traced, "react.permission_verdicts", "react.permissions.verdict") == {"missing": 3}
    assert totals(traced, "react.flags", "react.flag_name") == {"tool_error": 3, "missing_permission": 3}

    durations = {
        "gen_ai.invoke_agent.duration": spans.runs,
        "react.turn.duration": spans.turns,
        "gen_ai.client.operation.duration": spans.chats,
        "gen_ai.execute_tool.duration": spans.tools,
    }
    for name, timed in durations.items():
        metric, points = metrics[name]
        assert (metric.unit, points[0][1].explicit_bounds[0] <= 0.1) == ("s", True)
        assert totals(traced, name) == pytest.approx(sum(span.end - span.start for span in timed) / 1e9)
        assert points[0][1].exemplars[0].span_id.hex() in {span.span_id for span in timed}
    assert totals(traced, "gen_ai.client.operation.time_to_first_chunk") == pytest.approx(
        spans.chats[-1]["gen_ai.response.time_to_first_chunk"]
    )


def test_exemplars_are_in_order_of_value(traced):
    for tokens in (5000, 5, 500):
        ask(Model(Say("Hi.", usage=(tokens, 1))).client(), "?")

    assert turnspan.flush()
    points = traced.receiver.metrics()["gen_ai.client.token.usage"][1]
    (point,) = [point for labels, point in points if labels["gen_ai.token.type"] == "input"]
    assert [exemplar.as_int for exemplar in point.exemplars] == [5, 500, 5000]


@pytest.mark.parametrize(
    ("preference", "counted", "recorded"), [("cumulative", 2, 2), ("Delta", 1, 1), ("lowmemory", 2, 1)]
)
def test_the_preferred_temporality(receiver, monkeypatch, preference, counted, recorded):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.url)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE", preference)
    turnspan.instrument()
    for _ in range(2):
        ask(Model("Hi.").client(), "?")
        assert turnspan.flush()

    assert receiver.metrics()["react.runs"][1][0][1].as_int == counted
    assert receiver.metrics()["react.run.turns"][1][0][1].count == recorded


def test_exponential_histograms_on_request(receiver, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.url)
    monkeypatch.setenv(
        "OTEL_EXPORTER_OTLP_METRICS_DEFAULT_HISTOGRAM_AGGREGATION", "base2_exponential_bucket_histogram"
    )
    turnspan.instrument()
    ask(Model("Hi.").client(), "?")

    assert turnspan.flush()
    metric, [(_, point)] = receiver.metrics()["react.turn.duration"]
    assert metric.WhichOneof("data") == "exponential_histogram"
    assert [exemplar.span_id.hex() for exemplar in point.exemplars] == [receiver.spans().turns[0].span_id]


def test_invented_tools_and_changing_prompts_do_not_grow_the_series(traced):
    for number in range(120):
        model = Model(call(f"invented_{number}"), "Sorry.")
        native_loop(model.client(), messages=opening(system=f"Today is day {number}."), tools=offer("lookup"))

    assert totals(traced, "react.tool.errors", "gen_ai.tool.name") == {"_other": 120}
    by_prompt = totals(traced, "react.tokens", "react.prompt.hash")
    assert (len(by_prompt), sum(by_prompt.values())) == (51, 120 * 220)
