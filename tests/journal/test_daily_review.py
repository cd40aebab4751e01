"""Finding a run by its question, user, tag or score, summing runs up, and watching them end."""

import json
import shutil
import time
from pathlib import Path

import pytest
from journal.handmade import SECOND, Story, open_writer, record
from support.loops import native_loop
from support.model import Model
from support.wire import call

import turnspan
from turnspan._model import names
from turnspan._model.scores import LateScore
from turnspan._offline.cli import runs as runs_command


def said(role, text):
    return {"role": role, "parts": [{"type": "text", "content": text}]}


RESULT = {"role": "tool", "parts": [{"type": "tool_call_response", "id": "1", "response": "shipped"}]}


def sending(story, *messages):
    story.turn().entries[-1].spans[1].content[names.INPUT_MESSAGES] = list(messages)
    return story


def run_of(user, plan, cost, *, agent="support", outcome="final", **more):
    story = Story(agent, **more)
    story.common |= {names.USER_ID: user} | ({names.TAG_PREFIX + "plan": plan} if plan else {})
    story.turn(attributes={names.TURN_COST: cost})
    if outcome:
        story.end({names.RUN_COST: cost, names.RUN_OUTCOME: outcome, "react.score.ok": outcome == "final"})
    return story


def ids(printed):
    return {each["run_id"] for each in printed.json}


def test_the_question_that_a_client_sent_is_listed_shown_and_found(folder, command):
    turnspan.instrument(journal=folder)
    model = Model(call("lookup", order="7"), "It has shipped.")
    with turnspan.context(user_id="u-1", tags={"plan": "pro"}):
        native_loop(model.client(), {"lookup": turnspan.tool(lambda order: "shipped", name="lookup")})
    turnspan.uninstrument()
    question = model.requests[0]["messages"][-1]["content"]
    (run,) = command("runs", "--json", "--user", "u-1", "--tag", "plan=pro").json
    assert (run["question"], run["user_id"], run["tags"]) == (question, "u-1", {"plan": "pro"})
    assert question in command("runs").out
    assert f"question     {question}\n" in command("show").out
    assert "tags         plan=pro\n" in command("show").out
    assert [(hit["turn"], hit["field"]) for hit in command("search", question, "--json").json] == [
        (1, "question")
    ]


def test_the_first_release_s_journal_has_its_questions(folder, command):
    shutil.copytree(Path(__file__).parent / "fixture", folder)
    questions = {run["run_id"]: run["question"] for run in command("runs", "--json").json}
    assert questions
    for run_id, question in questions.items():
        assert question
        assert command("show", run_id, "--json").json["question"] == question
        assert run_id in ids(command("search", question, "--json"))


EXAMPLES = "Use this format:\nQuestion: an example\nThought: think\nAction: act\n\nBegin!\n\n"


@pytest.mark.parametrize(
    ("messages", "question"),
    [
        ([said("user", "Old?"), said("assistant", "Yes."), said("user", "New?")], "New?"),
        ([said("user", "Hello."), said("user", "Where is 7?")], "Hello.\nWhere is 7?"),
        ([said("user", "Where is 7?"), said("assistant", "Thought:")], "Where is 7?"),
        (
            [said("user", EXAMPLES + "Question: Where is 7?\nIt is late.\nThought:")],
            "Where is 7?\nIt is late.",
        ),
        ([said("user", "Hi.\nQuestion: why?")], "Hi.\nQuestion: why?"),
        ([said("user", "退款 " * 300)], ("退款 " * 300).strip()),
        ([said("user", "[withheld]")], None),
        ([said("system", "Begin.")], None),
    ],
    ids=range(8),
)
def test_what_counts_as_the_question(folder, command, messages, question):
    record(folder, sending(Story(), *messages).end())
    assert command("runs", "--json").json[0]["question"] == question
    assert command("show", "--json").json["question"] == question


def test_what_the_user_says_after_a_result_is_shown_and_found(folder, command):
    story = sending(Story(), said("user", "Cancel \x1b[2J7"))
    record(folder, sending(story, RESULT, said("user", "STOP do not cancel")).end())
    assert "user message STOP do not cancel" in command("show").out
    assert [(hit["turn"], hit["field"]) for hit in command("search", "stop do", "--json").json] == [
        (2, "user")
    ]
    assert "\x1b" not in command("runs").out + command("show").out + command("search", "cancel").out


@pytest.fixture
def shop(folder):
    stories = [
        run_of("u-1", "pro", 0.5),
        run_of("u-1", "a=b", 0.25, outcome="error"),
        run_of("u-2", "pro", 1.5, agent="billing", outcome="paused", prompt="Another prompt."),
        run_of("u-2", None, 0.125, outcome=None),
    ]
    record(folder, *stories)
    return [story.id for story in stories]


@pytest.mark.parametrize(
    ("words", "kept"),
    [
        ("--user u-2", {2, 3}),
        ("--tag plan=pro", {0, 2}),
        ("--tag plan=a=b", {1}),
        ("--tag plan=pro --tag plan=a=b", set()),
        ("--score ok=False", {1, 2}),
        ("--score ok=fail", {1, 2}),
        ("--score ok=false --user u-1", {1}),
    ],
)
@pytest.mark.parametrize("name", ["runs", "search", "audit"])
def test_filters(shop, command, name, words, kept):
    assert ids(command(name, "--json", *words.split())) == {shop[number] for number in kept}


@pytest.mark.parametrize(
    "words", ["--tag plan", "--tag =x", "--score ok=good", "--score ok=nan", "--by tag:"]
)
def test_a_bad_filter_or_grouping_is_named(shop, command, words):
    printed = command("stats", *words.split())
    assert printed.status == 2
    assert repr(words.split()[1]) in printed.err


def test_a_late_score_counts_in_filters_and_stats(shop, folder, command):
    writer = open_writer(folder)
    writer.write(LateScore(shop[0], "ok", False, time.time_ns()))
    writer.close(10)
    assert ids(command("runs", "--json", "--score", "ok=true")) == set()
    assert command("runs", "--json").json[-1]["scores"] == {"ok": False}
    assert command("stats", "--by", "user", "--json").json[0]["scores"]["ok"]["value"] == 0


def test_stats_count_runs(shop, command):
    def rows(by, *filters):
        groups = command("stats", "--by", by, "--json", *filters).json
        return [(g["name"], g["runs"], g["errors"], g["cost_usd"], g["cost_per_run_usd"]) for g in groups]

    # The unfinished run's spending counts, but it would drag down the cost of a run.
    assert rows("user") == [("u-1", 2, 1, 0.75, 0.375), ("u-2", 2, 0, 1.625, 1.5)]
    assert rows("agent") == [("support", 3, 1, 0.875, 0.375), ("billing", 1, 0, 1.5, 1.5)]
    assert rows("tag:plan") == [("pro", 2, 0, 2, 1), (None, 1, 0, 0.125, None), ("a=b", 1, 1, 0.25, 0.25)]
    assert rows("tag:plan", "--user", "u-1", "--score", "ok=true") == [("pro", 1, 0, 0.5, 0.5)]
    assert [row[1:] for row in rows("prompt")] == [(3, 0, 0.875, 0.375), (1, 0, 1.5, 1.5)]
    table = command("stats", "--by", "prompt").out.splitlines()
    assert table[0].split()[-3:] == ["RUNS", "COST/RUN", "SCORES"]
    assert table[1].endswith("ok 1/2 passed (50%)")


def test_imported_paused_and_uncertain_runs_say_so(folder, command):
    story = Story()
    story.root.attributes[names.IMPORT_SOURCE] = story.common[names.IMPORT_SOURCE] = "trace.json"
    story.turn(attributes={names.TURN_OUTCOME: "thought", names.UNCERTAIN: True, names.IMPORT_CUT_TEXTS: 2})
    record(folder, story.turn(attributes={names.TURN_OUTCOME: "paused"}).end({names.RUN_OUTCOME: "paused"}))
    assert "paused, uncertain, imported, 2 texts cut" in command("runs").out
    shown = command("show").out
    for words in (
        "from trace.json",
        "not verified",
        "2 texts of this turn",
        "wait for a person",
        "uncertain",
    ):
        assert words in shown
    for run in (command("runs", "--json").json[0], command("show", "--json").json):
        assert (run["imported_from"], run["cut_texts"]) == ("trace.json", 2)


def test_follow_waits_for_a_journal_and_prints_each_run_once_as_it_ends(folder, command, monkeypatch):
    now = time.time_ns()
    early, slow, quick, last = (Story(start=now + n * SECOND).turn().end() for n in range(4))
    writer = open_writer(folder)

    def write(*entries):
        for entry in entries:
            writer.write(entry)
        assert writer.flush(10)

    steps = [
        lambda: write(*early.entries, *slow.entries[:-1]),
        lambda: write(*quick.entries, *Story("other").turn().end().entries),
        lambda: (write(slow.entries[-1]), writer.close(10)),
        lambda: ((folder / "index.sqlite").unlink(), record(folder / "host", last)),
        lambda: None,
    ]

    class Clock:
        def sleep(self, _):
            if not steps:
                raise KeyboardInterrupt
            steps.pop(0)()

    monkeypatch.setattr(runs_command, "time", Clock())
    printed = command("runs", "--follow", "--json", "--agent", "support")
    assert [json.loads(line)["run_id"] for line in printed.out.splitlines()] == [
        story.id for story in (early, quick, slow, last)
    ]
    assert (printed.status, printed.err) == (130, f"turnspan: waiting for a journal in {folder}\n")
