"""Journals gathered from many machines, and runs copied out into one of their own."""

import errno
import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest
from journal import independent
from journal.handmade import Story, open_writer, record
from support.loops import native_loop
from support.model import Model
from support.wire import call

import turnspan
from turnspan import testing
from turnspan._model import names
from turnspan._model.scores import LateScore
from turnspan._offline.journal.reader import Journal


def a_run(observation="ok"):
    return Story().turn(observation).turn().end()


def turns_by_run(printed):
    return sorted((run["run_id"], run["turns"]) for run in printed.json)


def whole(*stories):
    return sorted((story.id, story.turns) for story in stories)


def test_a_tree_is_one_journal_and_copies_count_once(folder, command):
    first, second = a_run("needle"), a_run()
    record(folder / "b" / "deep" / ".turnspan", first)
    (segment,) = record(folder / "c", second).glob("*.jsonl")
    shutil.copytree(folder / "b", folder / "b again")
    (folder / "a").mkdir()  # copied while it was being written
    (folder / "a" / segment.name.replace(".jsonl", ".open.jsonl")).write_bytes(segment.read_bytes()[:-700])
    (folder / "c" / "loop").symlink_to(folder)
    printed = command("runs", "--json")
    assert (turns_by_run(printed), printed.err) == (whole(first, second), "")
    assert len(command("search", "needle", "--json").json) == 1
    assert command("verify").out.startswith("Intact: 4 turns")


def test_journal_can_be_repeated_and_leaves_no_index(folder, tmp_path, command):
    first, second = a_run(), a_run()
    record(folder, first)
    other = record(tmp_path / "other", second)
    assert turns_by_run(command("runs", "--json", "--journal", other, "--journal", other)) == whole(
        first, second
    )
    assert command("diff", first.id, second.id, "--journal", other).status == 0
    assert not list(tmp_path.rglob("index.sqlite"))
    mistyped = command("runs", "--journal", tmp_path / "typo")
    assert (mistyped.status, f"no journal in {tmp_path / 'typo'}" in mistyped.err) == (2, True)
    assert "give --journal once" in command("prune", "--before", "1d", "--journal", other).err


@pytest.mark.parametrize("spoiled", ["a", "b"])
@pytest.mark.parametrize(("old", "new"), [(b"needle", b"noodle"), (b"\n", b"\r\n")])
def test_of_copies_that_disagree_the_intact_one_is_read(folder, command, spoiled, old, new):
    shutil.copytree(record(folder / "a", a_run("needle")), folder / "b")
    (path,) = (folder / spoiled).glob("*.jsonl")
    path.write_bytes(path.read_bytes().replace(old, new))
    shown = command("show", "--json")
    assert shown.json["whole"]
    assert f"{path} differs" in shown.err
    verified = command("verify")
    assert (verified.status, f"the copy in {path.parent} differs" in verified.out) == (1, True)


def test_a_folder_that_cannot_be_listed_is_named(folder, command, monkeypatch):
    story = a_run()
    record(folder / "a", story)
    record(folder / "locked", a_run())
    scandir = os.scandir

    def refusing(path):
        if Path(path).name == "locked":
            raise PermissionError(errno.EACCES, "Permission denied")
        return scandir(path)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", refusing)
        printed, verified = command("runs", "--json"), command("verify")
    assert (turns_by_run(printed), verified.status) == (whole(story), 2)
    assert "locked: Permission denied" in printed.err
    assert "locked: Permission denied" in verified.err


def test_prune_leaves_the_folders_below_alone(folder, command):
    below = a_run()
    record(folder / "below", below)
    assert "prune each" in command("prune", "--before", "2200-01-01").err
    record(folder, a_run())
    assert command("prune", "--before", "2200-01-01").out.startswith("Dropped 1 segment")
    assert turns_by_run(command("runs", "--json")) == whole(below)
    assert command("verify").status == 0


def test_a_copy_holds_the_run_with_what_belongs_to_it_and_nothing_else(folder, tmp_path, command):
    wanted, nested = a_run("long " * 100), Story("inner")
    nested.root.attributes[names.RUN_PARENT_ID] = wanted.id
    record(folder, a_run("another customer"), wanted, nested.turn())
    writer = open_writer(folder)
    writer.write(LateScore(wanted.id, "ok", False, time.time_ns()))
    writer.close(10)
    target = tmp_path / "tests" / "bad run"
    assert command("export", wanted.id[:8], "--to", target, "--json").json["copied"] == [wanted.id, nested.id]
    stored = {path: path.read_bytes() for path in target.glob("*.jsonl")}
    assert b"another customer" not in b"".join(stored.values())
    independent.verify(target)
    with Journal(folder) as source, Journal(target) as copy:
        for story in (wanted, nested):
            ours, theirs = source.run(story.id), copy.run(story.id)
            assert (list(theirs.spans()), theirs.process) == (list(ours.spans()), ours.process)
        assert copy.run(wanted.id).span.attributes["react.score.ok"] is False
    assert command("export", wanted.id, "--to", target).out.startswith("Copied 0 runs")
    assert {path: path.read_bytes() for path in target.glob("*.jsonl")} == stored
    subprocess.run(["git", "init", "-q", target], check=True)
    taken = subprocess.check_output(["git", "-C", target, "ls-files", "-o", "--exclude-standard"], text=True)
    assert set(taken.split()) == {".gitattributes", ".gitignore", *(path.name for path in stored)}


@pytest.mark.parametrize("copy_first", [False, True])
def test_a_copy_beside_its_original_adds_no_turns(folder, tmp_path, command, monkeypatch, copy_first):
    story = a_run()
    with monkeypatch.context() as patch:
        patch.setattr(time, "gmtime", lambda _: time.struct_time((2020, 1, 1, 0, 0, 0, 0, 1, 0)))
        (original,) = record(folder, story).glob("*.jsonl")
    command("export", "last", "--to", folder / "copy")
    if copy_first:
        original.rename(tmp_path / original.name)
        assert turns_by_run(command("runs", "--json")) == whole(story)
        (tmp_path / original.name).rename(original)
    assert turns_by_run(command("runs", "--json")) == whole(story)
    with Journal(folder) as journal:
        assert journal.run("last").segments == [original.stem]
    assert command("verify").status == 0


def test_a_copy_replays(folder, tmp_path, command):
    calls = []

    @turnspan.tool
    def lookup(order):
        calls.append(order)
        return "shipped " * 50

    turnspan.instrument(journal=folder)
    model = Model(call("lookup", order="7"), "It has shipped.")
    native_loop(model.client(), {"lookup": lookup})
    turnspan.uninstrument()
    assert command("export", "last", "--to", tmp_path / "copy").status == 0
    shutil.rmtree(folder)
    with testing.replay("last", journal=tmp_path / "copy"):
        assert native_loop(Model().client(), {"lookup": lookup}) == "It has shipped."
    assert calls == ["7"]


def test_a_damaged_run_is_not_given_a_new_chain(folder, tmp_path, command):
    (path,) = record(folder, a_run("needle")).glob("*.jsonl")
    path.write_bytes(path.read_bytes().replace(b"Look it up.", b"Look it over", 1))
    printed = command("export", "last", "--to", tmp_path / "copy")
    assert (printed.status, "lost, pruned or damaged" in printed.err) == (2, True)
    assert not (tmp_path / "copy").exists()


def test_a_wrong_call_to_copy_says_why(folder, tmp_path, command):
    record(folder, a_run())
    (tmp_path / "file").touch()
    assert "name the runs" in command("export", "--to", tmp_path / "copy").err
    assert "is a file" in command("export", "last", "--to", tmp_path / "file").err


def test_verify_and_report_read_several_folders_and_name_their_filters(folder, tmp_path, command):
    record(folder, a_run())
    other = record(tmp_path / "other", Story().turn().end({names.USER_ID: "u-1", "react.score.ok": False}))
    assert command("verify", "--journal", other).out.startswith("Intact: 3 turns")
    filters = ("--user", "u-1", "--score", "ok=false")
    printed = command("report", "--journal", other, *filters, "-o", tmp_path / "report.html")
    assert "every run with user u-1 and score ok=false, out of 2" in printed.out
