"""Whichever line is edited or removed, `verify`, `show` and the report name its run and turn."""

import dataclasses
import itertools
import json
import re

import pytest
from journal import forgery
from journal.handmade import Story, open_writer
from review.reporting import JOURNAL, REPORT, report

from turnspan._model.entries import Entry
from turnspan._offline import cli
from turnspan._offline.journal.diagnosis import subject
from turnspan._offline.journal.verify import verify


def entries_with_calls(story):
    for entry in story.entries:
        if entry.kind == "turn":
            began = dataclasses.replace(entry.spans[-1], end=0)
            yield Entry("action", story.id, [began], entry.spans[0].attributes["react.turn.index"])
        yield entry


@pytest.fixture
def path():
    """One file of two interleaved runs, whose turns each quote the result before."""
    stories = [Story(start=10**18 + offset) for offset in (0, 500_000)]
    for story, index in itertools.product(stories, range(3)):
        story.turn(f"result {index} of {story.id} " * 10)
        story.entries[-1].spans[-1].start += 1000
    entries = [entry for story in stories for entry in entries_with_calls(story.end())]
    writer = open_writer(JOURNAL)
    for entry in sorted(entries, key=lambda entry: entry.spans[0].end or entry.spans[0].start):
        writer.write(entry)
        assert writer.flush(10)
    writer.close(10)
    return forgery.segments(JOURNAL)[0]


def owner(lines, at):
    return subject(next(record for record in map(json.loads, lines[at:]) if record["type"] != "text"))


def named():
    return {(problem.run_id, problem.turn) for problem in verify(JOURNAL).problems}


def turn_two(lines):
    return next(at for at, line in enumerate(lines) if b'"type":"turn"' in line and owner(lines, at)[1] == 2)


CHANGES = {
    "removed": lambda line: b"",
    "edited": lambda line: line.replace(b'"type"', b'"note":1,"type"', 1),
    "rehashed": lambda line: forgery.line_for(json.loads(line) | {"note": 1}),
    "broken": lambda line: line[:-9] + b"\n",
    "disguised": lambda line: line.replace(b'"run":"', b'"run":"f').replace(b'"sha256":"', b'"sha256":"f'),
}


@pytest.mark.parametrize("change", CHANGES)
def test_every_line_is_traced_to_its_run_and_turn(path, change):
    lines = forgery.lines_of(path)
    for at in range(1, len(lines) - 1):
        path.write_bytes(b"".join([*lines[:at], CHANGES[change](lines[at]), *lines[at + 1 :]]))
        assert named() == {owner(lines, at)}, lines[at][140:200]


def test_a_turn_removed_with_its_text_does_not_accuse_the_turn_that_quotes_it(path):
    lines = forgery.lines_of(path)
    at = next(at for at, line in enumerate(lines) if b'"type":"turn"' in line)
    first = next(at for at, line in enumerate(lines) if b'"type":"text"' in line)
    path.write_bytes(b"".join(lines[:first] + lines[at + 1 :]))
    assert named() == {owner(lines, gone) for gone in range(first, at + 1)}


def test_a_second_removal_in_a_file_is_named_too(path):
    lines = forgery.lines_of(path)
    gone = (turn_two(lines), len(lines) - 2)
    path.write_bytes(b"".join(line for at, line in enumerate(lines) if at not in gone))
    assert named() == {owner(lines, at) for at in gone}


@pytest.mark.parametrize("change", ["removed", "edited"])
@pytest.mark.parametrize("is_text", [False, True], ids=["a turn", "its text"])
def test_the_report_marks_that_turn_alone(path, change, is_text):
    lines = forgery.lines_of(path)
    run_id, _ = owner(lines, at := turn_two(lines))
    if is_text:
        at = next(at for at, line in enumerate(lines) if f'"text":"result 1 of {run_id}'.encode() in line)
    path.write_bytes(b"".join([*lines[:at], CHANGES[change](lines[at]), *lines[at + 1 :]]))
    said = report(status=1)
    marked = re.findall(r'class="turn[^"]*damaged" id="([^"]*)"', REPORT.read_text(encoding="utf-8"))
    assert marked == [f"run-{run_id}-turn-2"]
    assert f"Turn 2 {'lookup ' if is_text else ''}of run {run_id[:8]} {change}" in said
    assert "never ended" not in said


@pytest.mark.parametrize("change", ["removed", "edited"])
def test_show_names_what_verify_does(path, change, capsys):
    lines = forgery.lines_of(path)
    for at in range(1, len(lines) - 1, 3):
        path.write_bytes(b"".join([*lines[:at], CHANGES[change](lines[at]), *lines[at + 1 :]]))
        run_id, turn = owner(lines, at)
        assert cli.main(["show", run_id, "--journal", str(JOURNAL)]) == 0
        printed = capsys.readouterr().out
        assert set(re.findall(r"damaged  +(?:turn (\d+))?", printed)) == {str(turn or "")}
        assert "never ended" not in printed
