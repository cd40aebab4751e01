import json

import pytest
from journal.handmade import PROMPT, Story, record

from turnspan._model import names
from turnspan._model.hashing import sha256

HOSTILE = "\x1b[2J\x9b31m\u202e\x7f\r\nturn 9  final"


def test_show_cuts_text_unless_asked_and_finds_it_by_hash(folder, command):
    observation = "word " * 2000 + "the very end"
    record(folder, Story().turn(observation).end())
    assert max(map(len, command("show").out.splitlines())) <= 120
    assert observation in command("show", "last", "--full").out
    assert command("show", "--json").json["turns"][0]["attributes"][names.OBSERVATION] == observation
    assert command("show", "--hash", sha256(observation)).out == observation + "\n"
    assert command("show", "--hash", sha256(PROMPT)[:12], "--json").json["text"] == PROMPT
    for words, cause in [
        (["--hash", "0" * 64], "no intact text"),
        (["--hash", "xyz"], "hex"),
        (["--turn", 2], "1 turn"),
    ]:
        assert cause in command("show", *words).err


def test_show_gives_what_changed_in_the_state(folder, command):
    before = {"cart": ["a"], "user": {"name": "Li", "paid": 0}, "draft": None}
    after = {"cart": ["a", "b"], "user": {"name": "Li", "paid": False}}
    content = {names.STATE_BEFORE: json.dumps(before), names.STATE_AFTER: json.dumps(after)}
    record(folder, Story().turn(content=content).end())
    assert [line.split(None, 1)[1] for line in command("show").out.splitlines() if "  state " in line] == [
        'cart[1]: (absent) → "b"',
        "user.paid: 0 → false",
        "draft: null → (absent)",
    ]
    assert command("show", "--json").json["turns"][0]["state_changes"][0] == {"path": "cart[1]", "after": "b"}


@pytest.mark.parametrize("words", ["runs", "show", "show --full", "search final", "stats", "show --json"])
def test_recorded_text_cannot_drive_the_terminal(folder, command, words):
    story = Story(HOSTILE, prompt=HOSTILE).turn(HOSTILE, thought=HOSTILE, tool=HOSTILE, error=HOSTILE)
    record(folder, story.end({f"react.flag.{HOSTILE}": True}))
    printed = command(*words.split()).out
    assert "[2J" in printed
    assert not set(printed) & set("\x1b\x9b\u202e\x7f\r") and "\nturn 9" not in printed


def test_an_unfinished_run_has_the_totals_of_its_turns(folder, command):
    usage = {names.TURN_INPUT_TOKENS: 10, names.TURN_COST: 0.25}
    record(folder, Story().turn(attributes=usage).turn(attributes=usage))
    (run,) = command("runs", "--json").json
    assert [run[key] for key in ("end", "input_tokens", "output_tokens", "cost_usd")] == [None, 20, None, 0.5]
    assert "unfinished" in command("runs").out and "unfinished" in command("show").out


def test_stats_by_action_and_by_model(folder, command):
    story = Story()
    for seconds in range(1, 21):
        story.turn(seconds=seconds, attributes={names.TURN_COST: 0.5} if seconds > 2 else {})
    story.turn(tool="refund", error="boom").turn(tool="refund")
    story.entries[-1].spans[2].error = ""
    story.entries[1].spans[1].attributes |= {names.REQUEST_MODEL: "small", names.CALL_COST: 0.125}
    record(folder, story.end())
    keys = ("name", "count", "errors", "p50_seconds", "p95_seconds", "cost_usd", "unpriced")

    def table(*words):
        return [[group[key] for key in keys] for group in command("stats", "--json", *words).json]

    assert table() == [["lookup", 20, 0, 10, 19, 9, 2], ["refund", 2, 2, 0.001, 0.001, None, 2]]
    assert table("--by", "model") == [
        ["gpt-4o", 21, 0, 5, 9.5, None, 21],
        ["small", 1, 0, 0.5, 0.5, 0.125, 0],
    ]
    assert [row[:2] for row in table("--by", "model", "--tool", "refund")] == [["gpt-4o", 2]]
    assert table("--until", "1d") == []
    assert "leaves out 4 actions" in command("stats").out


def test_stats_by_prompt_gives_each_scores_pass_rate_or_mean(folder, command):
    cases = [("a", True, 1), ("a", False, 4), ("a", True, 4), ("a", True, 3), ("b", False, 0.5)]
    scored = [
        Story(prompt=prompt).turn().turn().end({"react.score.booked": booked, "react.score.stars": stars})
        for prompt, booked, stars in cases
    ]
    record(folder, *scored, Story(prompt="a").turn().end())
    first, second = command("stats", "--by", "prompt", "--json").json
    assert (first["name"], first["count"]) == (sha256("a"), 9)
    assert first["scores"] == {
        "booked": {"runs": 4, "kind": "pass_rate", "value": 0.75},
        "stars": {"runs": 4, "kind": "mean", "value": 3},
    }
    assert second["scores"]["booked"]["value"] == 0
    assert "booked 3/4 passed (75%); stars mean 3 of 4 runs" in command("stats", "--by", "prompt").out
