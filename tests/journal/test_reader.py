import os
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import pytest
from journal.forgery import lines_of, rechain, records_of, segments
from journal.handmade import Story, open_writer, record

from turnspan._base.errors import UsageError
from turnspan._model import names
from turnspan._model.entries import Event
from turnspan._model.recorded import Evaluation, assemble
from turnspan._offline.journal import reader
from turnspan._offline.journal.reader import Journal
from turnspan._offline.journal.verify import verify


def found(command, word):
    return [hit["run_id"] for hit in command("search", word, "--json").json]


def test_a_run_is_named_by_a_prefix_or_last(folder):
    first, outer = Story(run_id="ab" + "1" * 30, start=1).end(), Story(run_id="ab" + "2" * 30, start=2).end()
    nested = Story(run_id="c" * 32, start=3).end({names.RUN_PARENT_ID: outer.id})
    with Journal(record(folder, first, nested, outer)) as journal:
        assert [journal.find(name) for name in ("AB1", "last", "c")] == [first.id, outer.id, nested.id]
        assert journal.find(f"{first.root.trace_id:032x}") == first.id
        with pytest.raises(UsageError, match="several runs"):
            journal.find("ab")
        for name in ("", "%", "ab_", "\ud800"):
            with pytest.raises(UsageError, match="no run"):
                journal.find(name)


def test_runs_come_in_order_across_pages(folder, monkeypatch):
    monkeypatch.setattr(reader, "_PAGE", 2)
    stories = [Story(run_id=f"{number:032x}", start=1 + number // 3).end() for number in range(7)]
    with Journal(record(folder, *stories[::-1])) as journal:
        assert [run.id for run in journal.runs()] == [story.id for story in stories]
        assert [run.id for run in journal.runs(newest_first=True)] == [story.id for story in stories[::-1]]


def test_the_assembler_knows_what_is_unfinished_and_what_is_missing():
    entries = Story().turn().turn().end().entries
    for kept, finished, whole in [
        ("0123", True, True),
        ("012", False, True),
        ("023", True, False),
        ("2", False, False),
    ]:
        (run,) = assemble(entries[int(position)] for position in kept)
        assert (run.finished, run.whole, run.span.attributes[names.AGENT_NAME]) == (
            finished,
            whole,
            "support",
        )


def test_evaluations_are_chained_and_survive_a_judge_that_fails(folder, command):
    story = Story().turn().turn().end()
    turn = story.entries[2].spans[0]
    attributes = {names.EVALUATION_NAME: "follows", names.EVALUATION_LABEL: "fail"}
    verdict = Evaluation(
        story.id, 2, turn.trace_id, turn.span_id, Event(names.EVALUATION_EVENT, 5, attributes)
    )

    def judge():
        yield verdict
        raise KeyboardInterrupt

    with Journal(record(folder, story)) as journal, pytest.raises(KeyboardInterrupt):
        journal.add_evaluations(judge())
    with Journal(folder) as journal:
        assert journal.run("last").evaluations == [verdict]
    assert (verify(folder).problems, verify(folder).notes) == ([], [])
    assert "(model-labelled) follows: fail" in command("show", "--turn", 2).out


def test_the_index_follows_a_segment_as_it_grows_and_closes(folder, command):
    sink, story = open_writer(folder), Story().turn("apple").turn("apple").end()
    for entry, hits in zip(story.entries, [0, 1, 2, 2], strict=True):
        sink.write(entry)
        assert sink.flush(10)
        assert len(found(command, "apple")) == hits
    sink.close(10)
    assert [run["turns"] for run in command("runs", "--json").json] == [2]


@pytest.mark.parametrize("harm", ["deleted", "junk", "zeroed pages", "other version", "a folder"])
def test_the_index_is_only_a_cache(folder, command, harm):
    story = Story().turn("apple").end()
    record(folder, story)
    assert found(command, "apple") == [story.id]
    index = folder / "index.sqlite"
    content = index.read_bytes()
    if harm == "junk":
        index.write_bytes(os.urandom(5000))
    elif harm == "zeroed pages":
        index.write_bytes(content[: len(content) // 4].ljust(len(content), b"\0"))
    elif harm == "other version":
        db = sqlite3.connect(index)
        db.executescript("DROP TABLE turns; PRAGMA user_version = 99")
        db.close()
    else:
        index.unlink()
        if harm == "a folder":  # it cannot be written, even by root
            index.mkdir()
    assert found(command, "apple") == [story.id]


def test_an_index_that_came_with_a_copy_is_not_believed(folder, tmp_path, command):
    theirs = record(tmp_path / "theirs", Story().turn().end())
    with Journal(theirs) as journal:
        journal.index.query("DELETE FROM runs")
    shutil.copytree(theirs, folder)
    assert len(command("runs", "--json").json) == 1


def test_the_index_notices_a_removed_or_rewritten_segment(folder, command):
    one, two = Story().turn(thought="apple").end(), Story().turn(thought="apple").end()
    first, second = segments(record(folder, one, two))
    assert len(found(command, "apple")) == 2
    first.unlink()
    assert found(command, "apple") == [two.id]
    second.write_bytes(second.read_bytes().replace(b"apple", b"lemon"))
    rechain(second, records_of(second))
    assert (found(command, "apple"), found(command, "lemon")) == ([], [two.id])


def test_several_readers_build_one_index_at_once(folder):
    record(folder, *(Story().turn().end() for _ in range(20)))

    def turns(_):
        with Journal(folder) as journal:
            return sum(run.turns for run in journal.summaries())

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(turns, range(4))) == [20] * 4


def test_damaged_and_newer_files_are_named_and_the_others_open(folder, command):
    stories = [Story(start=1 + number).turn("one").turn("two").end() for number in range(4)]
    _, damaged, newer, junk = segments(record(folder, *stories))
    damaged.write_bytes(damaged.read_bytes().replace(b'"two"', b'"2"'))
    header, *rest = records_of(newer)
    rechain(newer, [header | {"format": 3}, *rest])
    junk.write_bytes(b"\x89PNG\n\0\0")
    listed = command("runs", "--json")
    assert [run["run_id"] for run in listed.json] == [stories[1].id, stories[0].id]
    assert f"{damaged.name} is damaged, first at line 6" in listed.err
    assert f"{newer.name} was skipped: it is in journal format 3" in listed.err
    assert junk.name in listed.err
    assert command("show", stories[0].id, "--json").json["whole"]
    assert "incomplete" in command("show", stories[1].id).out
    assert "upgrade turnspan" in command("verify").out


def test_an_edited_last_turn_is_not_shown_as_if_it_were_true(folder, command):
    (path,) = segments(record(folder, Story().turn().turn(thought="honest")))
    path.write_bytes(b"".join(line.replace(b"honest", b"forged") for line in lines_of(path)))
    run = command("show", "--json")
    assert not run.json["whole"] and "forged" not in run.out


@pytest.mark.parametrize("words", ["runs", "show", "search x", "stats", "verify", "prune --before 1d"])
def test_no_journal_is_a_clear_error(folder, command, words):
    printed = command(*words.split())
    assert (printed.status, folder.exists()) == (2, False)
    assert f"there is no journal in {folder}" in printed.err
