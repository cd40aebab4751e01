import json
import random

import pytest
from journal.handmade import SECOND, Story, record

from turnspan._model import names
from turnspan._offline.journal.reader import Journal
from turnspan._offline.journal.search import search
from turnspan._offline.journal.selection import EVERYTHING

TEXTS = [
    "订单已退款，请查收",
    json.dumps({"status": "已发货 😀"}),
    'say "NEAR" AND (this*) OR -that: 100%_done\'; DROP TABLE turns',
    "Reservation  4WQ150\nwas CANCELLED in der Straße",
    "padding " * 5000 + "needle at the end",
    "退 and 款 apart",
]


@pytest.mark.parametrize(
    ("words", "turns"),
    [
        (["退款"], [1]),
        (["款"], [6, 1]),
        (["发货"], [2]),
        (["😀"], [2]),
        (['"NEAR" AND (this*)'], [3]),
        (['"'], [6, 5, 4, 3, 2, 1]),
        (["%_"], [3]),
        (["'; drop table"], [3]),
        (["--", "-that:"], [3]),
        (["res*"], []),
        (["退款 OR needle"], []),
        (["wq15"], [4]),
        (["reservation 4wq150 was cancelled"], [4]),
        (["cancelled", "STRASSE"], [4]),
        (["cancelled", "needle"], []),
        (["needle"], [5]),
        (['"order": 2'], [2]),
    ],
)
def test_search_text_is_text(folder, command, words, turns):
    story = Story()
    for text in TEXTS:
        story.turn(text)
    record(folder, story.end())
    assert [hit["turn"] for hit in command("search", "--json", *words).json] == turns


def test_it_finds_what_a_plain_substring_test_finds(folder):
    rng = random.Random(0)
    texts = ["".join(rng.choices("xy退款é\"*'", k=30)) for _ in range(60)]
    story = Story()
    for text in texts:
        story.turn(text)
    with Journal(record(folder, story.end())) as journal:
        for _ in range(200):
            start = rng.randrange(24)
            word = rng.choice(texts)[start : start + rng.randint(2, 6)]
            expected = {index for index, text in enumerate(texts, 1) if word in text}
            assert {hit.turn for hit in search(journal, [word], EVERYTHING)} == expected


def test_a_hit_shows_where_it_matched(folder, command):
    record(folder, Story().turn(TEXTS[4], thought="Try a Refund").end())
    assert "observation: …" in (shown := command("search", "NEEDLE").out) and "needle at the end" in shown
    (hit,) = command("search", "refund", "--json").json
    assert (hit["field"], hit["excerpt"]) == ("thought", "Try a Refund")


def test_filters(folder, command):
    old = Story("billing", conversation="c1", start=1_700_000_000 * SECOND).turn("x1", tool="refund").end()
    new = Story(conversation="c2").turn("x2").turn("x3", attributes={"react.flag.tool_error": True})
    record(folder, old, new.turn("x4", attributes={names.ACTION_NAMES: ["lookup", "mail"]}).end())
    for words, turns, runs in [
        (["--agent", "billing"], ["x1"], [old]),
        (["--conversation", "c2"], ["x4", "x3", "x2"], [new]),
        (["--tool", "refund"], ["x1"], [old]),
        (["--tool", "mail"], ["x4"], [new]),
        (["--flag", "tool_error"], ["x3"], [new]),
        (["--since", "1h"], ["x4", "x3", "x2"], [new]),
        (["--since", "2023-11-14T22:13:20Z", "--until", "2023-11-16"], ["x1"], [old]),
        (["--agent", "billing", "--tool", "lookup"], [], []),
    ]:
        assert [hit["excerpt"] for hit in command("search", "x", "--json", *words).json] == turns
        assert len(command("search", "--json", *words).json) == len(turns)
        assert [run["run_id"] for run in command("runs", "--json", *words).json] == [run.id for run in runs]


def test_the_limit_is_said(folder, command):
    record(folder, Story().turn().turn().turn().end(), Story().end())
    limited = command("search", "ok", "--limit", 2, "--json")
    assert len(limited.json) == 2 and "--limit 0" in limited.err
    assert command("search", "ok", "--limit", 3).err == ""
    assert "newest 1 of 2 runs" in command("runs", "--limit", 1).err


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "give some text"),
        ([" "], "is empty"),
        (["x"] * 33, "at most 32"),
        (["\udcff"], "encoding"),
        (["x", "--since", "01/02/2024"], "is not a time"),
        (["x", "--since", "1h", "--until", "2h"], "earlier than"),
        (["x", "--limit", "-1"], "whole number"),
    ],
)
def test_a_bad_call_names_its_cause(folder, command, words, cause):
    record(folder, Story().turn().end())
    printed = command("search", *words)
    assert (printed.status, printed.out) == (2, "")
    assert cause in printed.err
