"""What `show`, `diff` and `stats` say of the prompt cache."""

import pytest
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
    headings, row = command("stats", "--by", by).out.splitlines()
    assert row[: headings.index("CACHED") + len("CACHED")].endswith(" 3,944")


def test_cached_tokens_that_no_call_reported_are_unknown(folder, command):
    record(folder, story(None))
    assert command("stats", "--json").json[0]["cached_tokens"] is None
