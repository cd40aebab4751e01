"""The profile against a model with real tokens and a cache. benchmarks/profiler.py has more seeds."""

import os

import pytest

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
pytest.importorskip("tokenizers", "1", reason="the scripted model counts with the tokenizers package")

from support import billing_model
from support.billed_runs import (
    COMPACTED,
    COMPACTED_TURN,
    HEALTHY,
    PARALLEL,
    PLANTED,
    PLANTED_TURN,
    RESULTS,
    TINY,
    errors,
    play,
)

TOOLS = [tool for tool in RESULTS if tool != TINY]


@pytest.fixture(scope="module", autouse=True)
def vocabulary():
    try:
        billing_model.tokenizer()
    except OSError as error:
        pytest.skip(f"GPT-2's vocabulary could not be downloaded: {error}")


@pytest.fixture
def played(receiver, monkeypatch, tmp_path):
    """Plays a case and checks that its parts add up. Gives its profile, errors and spans."""
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.url)

    def played(case):
        profile, billed = play(case, 0, tmp_path / "journal")
        spans, (_, points) = receiver.spans(), receiver.metrics()["react.source.cost_usd"]
        cost = pytest.approx(sum(chat["react.call.cost_usd"] for chat in spans.chats), abs=1e-5)
        assert sum(row["tokens"] for row in profile["sources"]) == billed.total()
        assert sum(row["cost_usd"] for row in profile["sources"]) == cost
        assert sum(point.as_double for _, point in points) == cost
        assert profile["cost_usd"] == cost
        return profile, errors(profile, billed), spans

    return played


def misses_in(profile, spans):
    """Each miss's turn and cause, on which the command and the exported turns must agree."""
    exported = [
        (number, turn["react.cache.miss_cause"], turn["react.cache.missed_tokens"])
        for number, turn in enumerate(spans.turns, 1)
        if "react.cache.miss_cause" in turn
    ]
    assert sorted((miss["turn"], miss["cause"], miss["tokens"]) for miss in profile["misses"]) == exported
    return [(turn, cause) for turn, cause, _ in exported]


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_run_has_each_tool_within_five_percent_and_no_miss(played, name):
    profile, error, spans = played(HEALTHY[name])

    assert {tool: error[tool] for tool in TOOLS if error[tool] > 0.05} == {}
    assert misses_in(profile, spans) == []


@pytest.mark.parametrize("name", COMPACTED)
def test_a_result_is_charged_until_it_leaves_the_history(played, name):
    profile, error, spans = played(COMPACTED[name])

    off = {tool for tool in TOOLS if error[tool] > 0.05}
    if COMPACTED[name].compaction == "summary":
        # The usage gives only the sum of a summary and the result that arrives with it.
        [beside] = spans.turns[COMPACTED_TURN - 2].under("tool")
        tool = beside["gen_ai.tool.name"]
        assert [row["is_estimate"] for row in profile["sources"] if row["tool"] == tool] == [True]
        off.discard(tool)
    assert off == set()
    # After the summary, this seed sends too little again for a miss.
    expected = set() if COMPACTED[name].compaction == "summary" else {"history"}
    assert {cause for _, cause in misses_in(profile, spans)} == expected


@pytest.mark.parametrize("name", PARALLEL)
def test_the_results_of_parallel_calls_are_marked_as_estimates(played, name):
    profile, _, spans = played(PARALLEL[name])

    assert {row["tool"] for row in profile["sources"] if row["tool"] and row["is_estimate"]} == set(RESULTS)
    assert misses_in(profile, spans) == []


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_miss_has_its_cause(played, name):
    cause = PLANTED[name].cause
    profile, _, spans = played(PLANTED[name])

    turns = range(2, len(spans.turns) + 1) if cause == "not_requested" else [PLANTED_TURN]
    assert misses_in(profile, spans) == [(turn, cause) for turn in turns]
