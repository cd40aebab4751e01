"""What the report says of a run's messages, damage, outcome and origin."""

import re

import pytest
from browser import scenes
from journal import forgery
from journal.handmade import Story, open_writer, record
from review.reporting import JOURNAL, REPORT, report
from support.loops import opening, text_loop
from support.model import Model

import turnspan
from turnspan._model import names


def user(text):
    return {"role": "user", "content": text}


def in_one_file(*stories):
    writer = open_writer(JOURNAL)
    for story in stories:
        for entry in story.entries:
            writer.write(entry)
    writer.close(10)
    return forgery.segments(JOURNAL)[0]


def marks():
    """The badges on verification in each row of the list."""
    rows = re.findall(r'<tr id="list-.*?</tr>', REPORT.read_text(encoding="utf-8"), flags=re.DOTALL)
    return [
        "".join(re.findall(r">(edited|uses an edited text|[a-z ]*fails verification)<", row)) for row in rows
    ]


def test_messages_in_a_row_and_after_a_result_are_each_shown():
    scenes.interrupted(JOURNAL)
    said = report()
    assert "User message Cancel order 7. User message It is the blue kettle." in said
    assert "User message STOP do not cancel" in said
    assert said.count("Not shipped yet.") == 1


def test_a_text_loops_observation_is_not_taken_for_the_user():
    @turnspan.agent
    def agent():
        client = Model("Action: lookup[7]", "Action: lookup[8]", "Final Answer: done").client()
        messages = opening()
        text_loop(client, "Observation: shipped", messages=messages)
        messages += [{"role": "assistant", "content": "Action: lookup[8]"}]
        text_loop(client, messages=[*messages, user("Observation: lost"), user("STOP")])

    for full_history in (False, True):
        with scenes.recording(JOURNAL, full_history=full_history):
            agent()
        said = report("last")
        assert re.findall(r"(?:User|Earlier \w+) message (\w+)", said) == ["Where", "STOP"]


def test_history_from_before_the_run_is_told_apart():
    messages = [*opening("Hello."), {"role": "assistant", "content": "Hi."}, user("Where is it?")]
    with scenes.recording(JOURNAL):
        text_loop(Model("Here.").client(), messages=messages)
    assert "Earlier user message Hello. Earlier assistant message Hi. User message Where is it?" in report()


def test_an_edited_turn_keeps_its_place_and_its_link():
    first = Story().turn().end()
    edited = Story().turn().turn(thought="Refuse.").turn().end()
    path = in_one_file(first, edited, Story().turn().end())
    path.write_bytes(path.read_bytes().replace(b"Refuse.", b"Permit."))
    said = report(status=1)
    assert marks() == ["", "edited", ""]
    assert re.search(r"Turn 1 .* Turn 2 of run \w+ edited This turn's record failed .* Turn 3", said)
    assert f'id="run-{edited.id}-turn-2"' in REPORT.read_text(encoding="utf-8")
    assert said.count("so the file cannot vouch for them") == 2
    assert f"Run {edited.id[:8]}, turn 2, which is not in this report" in report("last", status=1)


@pytest.mark.parametrize("copies", [1, -1], ids=["the stored text", "every copy"])
def test_an_edited_text_marks_every_run_that_used_it(copies):
    path = in_one_file(*(Story().turn(text).end() for text in ("Paid $5.", "Other.", "Paid $5.")))
    path.write_bytes(path.read_bytes().replace(b"Paid $5.", b"Paid $9.", copies))
    said = report(status=1)
    assert marks() == ["edited", "", "uses an edited text" if copies == 1 else "edited"]
    assert "is missing" not in said
    assert "Paid $9." not in said


def test_a_problem_that_names_no_run_marks_every_run_in_its_file():
    path = in_one_file(Story().turn().end(), Story().turn().end())
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:-1]))
    report(status=1)
    assert marks() == ["file fails verification"] * 2


def test_a_pause_a_remark_and_a_guess_are_explained():
    story = Story().turn(attributes={names.TURN_OUTCOME: "thought", names.UNCERTAIN: True})
    record(JOURNAL, story.end({names.RUN_OUTCOME: "paused"}))
    said = report()
    assert re.search(r"paused The agent waits .* thought A remark.* uncertain Nothing that", said)
    assert re.search(r"Turn 1 lookup of run \w+ thought uncertain", said)
    assert "An exception ended it" not in said


def test_an_imported_run_is_never_shown_as_verified():
    story = Story()
    story.root.attributes[names.IMPORT_SOURCE] = story.common[names.IMPORT_SOURCE] = "trace.json"
    record(JOURNAL, story.turn(attributes={names.IMPORT_CUT_TEXTS: 2}).end())
    said = report()
    assert "Imported from trace.json . This is a copy of a trace, and not verified evidence." in said
    assert "The trace had 2 texts cut short or left out." in said
    assert "This report holds 1 imported run." in said
    assert "Checks passed" not in said
