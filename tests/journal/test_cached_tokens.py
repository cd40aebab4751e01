"""What `show`, `diff` and `stats` say of the prompt cache."""

import pytest
from browser import scenes
from journal.handmade import Story, record

from turnspan._model import names


def story(*cached):
    """A run of turns with 2,000 input tokens each, of which these were cached. None is not reported."""
    told = Story()
    for count in cached:
        told.turn(attributes={names.TURN_INPUT_TOKENS: 2000, names.TURN_OUTPUT_TOKENS: 10})
        if count is not None:
            told.entries[-1].spans[1].attributes[names.CACHE_READ_TOKENS] = count
    return told.end({names.RUN_INPUT_TOKENS: 2000 * len(cached), names.RUN_OUTPUT_TOKENS: 10 * len(cached)})


def test_show_gives_cached_tokens_where_there_are_any(folder, command):
    record(folder, story(0, 1024, 1920, None))
    said = command("show").out
    assert "8000 in (2944 cached), 40 out" in said and "2000 in (1024 cached), 10 out" in said
    assert said.count("2000 in, 10 out") == 2
    shown = command("show", "--json").json
    assert [each["cached_tokens"] for each in (shown, *shown["turns"])] == [2944, 0, 1024, 1920, None]


@pytest.mark.parametrize("by", ["action", "model", "prompt", "agent", "user", "tag:plan"])
def test_stats_sums_cached_tokens_in_every_grouping(folder, command, by):
    record(folder, story(0, 1024, 1920), story(None, 1000))
    (group,) = command("stats", "--by", by, "--json", "--since", "36500d").json
    assert group["cached_tokens"] == 3944
    headings, row = command("stats", "--by", by).out.splitlines()[:2]
    assert row[: headings.index("CACHED") + len("CACHED")].endswith(" 3,944")


def test_cached_tokens_that_no_call_reported_are_unknown(folder, command):
    record(folder, story(None))
    assert command("stats", "--json").json[0]["cached_tokens"] is None


def test_diff_shows_that_a_broken_cache_made_a_run_dearer(folder, command):
    scenes.research(folder, turns=4, clock_from=5)
    scenes.research(folder, turns=4, clock_from=1)
    healthy = command("runs", "--json").json[1]["run_id"]
    a, b = map(command("diff", healthy, "last", "--json").json.get, "ab")
    assert (a["cached_tokens"], b["cached_tokens"], a["cache_wasted_usd"]) == (12_250, 0, 0)
    assert b["cache_wasted_usd"] == pytest.approx(b["cost_usd"] - a["cost_usd"], rel=0.05)
    said = " ".join(command("diff", healthy, "last").out.split())
    assert "of which cached 12,250 0 -12,250" in said and "of which cache misses $0.0000 $0.01" in said
    assert "cache misses" not in command("diff", healthy, healthy).out


def test_show_explains_a_miss_on_its_turn(folder, command):
    scenes.research(folder, turns=3, clock_from=3)
    assert "cache miss" not in command("show", "--turn", 2).out
    said = command("show", "--turn", 3).out
    assert "more: the system prompt changes" in said and "'It is 09:00.' became 'It is 09:01.'" in said


def test_show_gives_the_windows_fill_once_it_matters(folder, command):
    told = Story().turn(attributes={names.CONTEXT_FILL: 0.02}).turn(attributes={names.CONTEXT_FILL: 0.614})
    record(folder, told.end())
    said = command("show").out
    assert "window 61% full" in said and said.count("window") == 1
