import errno
import json
import os
import shutil
import threading
from pathlib import Path

import pytest
from journal import independent
from journal.forgery import line_for, make_keys, segments
from journal.handmade import Story, open_writer, record

from turnspan._model import names
from turnspan._model.entries import Entry, SpanData
from turnspan._model.hashing import sha256
from turnspan._offline.journal import blanks
from turnspan._offline.journal.tree_lock import locked
from turnspan._offline.journal.verify import verify
from turnspan._text.sanitizer import Sanitizer


def story(user=None, says="ok", *, conversation=None, links=None):
    made = Story(conversation=conversation)
    if user:
        made.common[names.USER_ID] = made.root.attributes[names.USER_ID] = user
    made.root.attributes |= links or {}
    return made.turn(says).turn("shared").end(links)


def together(folder, *stories, **options):
    sink = open_writer(folder, **options)
    for each in stories:
        for entry in each.entries:
            sink.write(entry)
    sink.close(10)


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def holds(folder, *words):
    return [word for word in words if any(word.encode() in data for data in files(folder).values())]


def ids(*stories):
    return sorted(each.id for each in stories)


def test_a_user_goes_with_all_that_derives_from_their_runs(folder, command):
    ada, bob = story("ada@x.org", "ada's diagnosis"), story("bob", "bob's words")
    nested = story(None, "nested diagnosis", links={names.RUN_PARENT_ID: ada.id})
    deeper = story(None, "deeper diagnosis", links={names.RUN_PARENT_ID: nested.id})
    retest = story(None, "retest diagnosis", links={names.REPLAY_OF: ada.id})
    late = Story().turn("late diagnosis").end({names.USER_ID: "ada@x.org"})
    together(folder, deeper, retest, bob, nested, ada, late)
    shutil.copytree(folder, folder.parent / "copy")
    (folder.parent / "copy").rename(folder / "copy")
    assert command("score", ada.id, "liked=true").status == 0
    head = command("verify", "--checkpoint", "--json").json["head"]
    theirs = ids(ada, nested, deeper, retest, late)

    before = files(folder)
    *listed, total = command("erase", "--user", "ada@x.org", "--dry-run").out.splitlines()
    assert ([line.split()[0] for line in listed], total) == (theirs, "Would erase 5 runs.")
    assert files(folder) == before

    erased = command("erase", "--user", "ada@x.org")
    assert (erased.status, erased.out) == (0, "Erased 5 runs.\n")
    assert holds(folder, "diagnosis", "ada@x.org", "liked", sha256("ada's diagnosis"), *theirs) == []
    assert command("verify", "--head", head).status == 0
    assert independent.verify(folder)
    assert [erasure.runs for erasure in verify(folder).erasures] == [5]
    assert "shared" in command("show", bob.id).out
    assert all(path.stat().st_mode & 0o077 == 0 for path in folder.rglob("*.jsonl"))
    again = command("erase", "--user", "ada@x.org")
    assert (again.status, again.out) == (0, "No run matches, so nothing was erased.\n")


def test_calls_outside_any_run_go_by_their_user_or_by_the_run_that_they_resumed(folder, command):
    def call(run_id, attributes):
        span = SpanData("tool", "execute_tool pay", 1, int(run_id[:8], 16), None, 1, 2, attributes=attributes)
        span.content = {names.TOOL_ARGUMENTS: "diagnosis"}
        return Entry("action", run_id, [span], None)

    ada, resuming = story("ada"), call("b" * 32, {})
    ada.entries[1].spans.append(resuming.spans[0])
    ada.entries[:0] = [call("a" * 32, {names.USER_ID: "ada"}), resuming]
    record(folder, ada)
    assert command("erase", "--user", "ada").status == 0
    assert holds(folder, "diagnosis") == []


def test_selectors_narrow_each_other_and_a_tools_argument_selects_nothing(folder, command):
    first, second, bob = (story(u, conversation=c) for u, c in (("ada", "1"), ("ada", "2"), ("bob", "1")))
    admin = story()
    admin.entries[1].spans[2].evidence = {names.USER_ID: "ada", names.RUN_PARENT_ID: first.id}
    together(folder, first, second, bob, admin, story("adam"))

    def selected(*words):
        return command("erase", "--dry-run", "--json", *words).json["runs"]

    assert selected("--user", "ada") == ids(first, second)
    assert selected("--user", "ada", "--user", "bob") == ids(first, second, bob)
    assert selected("--user", "ada", "--conversation", "1") == ids(first)
    assert selected(first.id[:8], bob.id) == ids(first, bob)
    assert selected(bob.id, "--user", "ada") == []
    assert "give --user too" in command("erase", "--conversation", "1").err


@pytest.mark.parametrize(
    "words", [[], [""], ["last"], ["abcdef"], ["--user", ""], ["--user", "ada", "--conversation", " "]]
)
def test_a_vague_selection_is_refused(folder, command, words):
    record(folder, story("ada"), *(Story(run_id="abcdef".ljust(32, n)).end() for n in "01"))
    before = files(folder)
    assert command("erase", *words).status == 2
    assert files(folder) == before


def test_an_id_matches_as_it_is_typed(folder, command, monkeypatch):
    odd, long = 'a"b\\é\n', "x" * 300
    monkeypatch.setenv("TURNSPAN_REDACTOR", "turnspan._model.hashing:sha256")
    stories = [story(odd), story(Sanitizer(None).identifier(long)), story(sha256("ada"))]
    together(folder, *stories, story(sha256("bob")))
    assert command("erase", "--json", *(f"--user={each}" for each in (odd, long, "ada"))).json["runs"] == ids(
        *stories
    )


@pytest.mark.parametrize(("stored", "redactor"), [("[REDACTED]", ""), ("ada@x.org", "os.path:dirname")])
def test_ids_that_redaction_made_alike_are_named_and_left(folder, command, monkeypatch, stored, redactor):
    monkeypatch.setenv("TURNSPAN_REDACTOR", redactor)
    masked = story(stored)
    record(folder, masked)
    result = command("erase", "--user", "ada@x.org/1" if redactor else "ada@x.org", "--json")
    assert (result.status, result.json["runs"], result.json["masked"]) == (1, [], [masked.id])
    assert command("erase", "--user", "[REDACTED]").status == 2


def test_it_names_the_runs_that_may_quote_the_erased_one(folder, command):
    earlier, caller = story("ada", conversation="c"), story()
    erased = story("ada", conversation="c", links={names.RUN_PARENT_ID: caller.id})
    later = story("ada", conversation="c")
    together(folder, earlier, caller, erased, later, story("bob", conversation="c"))
    assert command("erase", erased.id, "--json").json["quoted_in"] == ids(caller, later)


@pytest.mark.parametrize("torn", [b'"text":"diagnosis', b'"user.id"'])
def test_a_dead_writers_torn_line_goes(folder, command, torn):
    ada, sink = story("ada", "diagnosis"), open_writer(folder)
    for part in (ada.entries[:1], ada.entries[1:]):
        for entry in part:
            sink.write(entry)
        sink.close(10)
    last = segments(folder)[-1]
    data = last.read_bytes()
    last.unlink()
    last.with_suffix(".open.jsonl").write_bytes(data[: data.index(torn) + len(torn)])
    assert command("erase", "--user", "ada").status == 0
    assert holds(folder, "diagnosis", sha256("diagnosis"), ada.id) == []
    assert verify(folder).intact


def test_a_family_waits_while_one_of_its_runs_is_being_written(folder, command):
    ada = story("ada", "diagnosis")
    nested = story("ada", links={names.RUN_PARENT_ID: ada.id})
    record(folder, ada)
    sink = open_writer(folder)
    for entry in nested.entries:
        sink.write(entry)
    assert sink.flush(10)
    result = command("erase", ada.id, "--json")
    sink.close(10)
    assert (result.status, result.json["runs"], result.json["waiting"]) == (1, [], ids(ada, nested))
    assert command("erase", ada.id, "--json").json["runs"] == ids(ada, nested)


def test_damaged_and_newer_segments_are_named_and_left(folder, command):
    record(folder, story("ada", "first"), story("ada", "second"), story("ada", "third"))
    _, damaged, newer = segments(folder)
    damaged.write_bytes(damaged.read_bytes().replace(b"gpt-4o", b"gpt-5o", 1))
    header, rest = newer.read_bytes().split(b"\n", 1)
    newer.write_bytes(line_for(json.loads(header) | {"format": 99}) + rest)
    before = files(folder)
    result = command("erase", "--user", "ada")
    assert result.status == 1
    assert all(path.name in result.err and path.read_bytes() == before[path] for path in (damaged, newer))
    assert holds(folder, "first") == []


def test_a_copy_that_cannot_be_changed_is_named_and_the_other_is_erased(folder, command, monkeypatch):
    def open_unless_in_b(path, flags, *rest, real=os.open, **options):  # a mode would not stop root
        if flags & os.O_CREAT and os.path.dirname(path) == str(folder / "b"):
            raise PermissionError(errno.EROFS, "Read-only file system")
        return real(path, flags, *rest, **options)

    ada = story("ada", "diagnosis")
    record(folder / "a", ada)
    shutil.copytree(folder / "a", folder / "b")
    with monkeypatch.context() as patched:
        patched.setattr(os, "open", open_unless_in_b)
        result = command("erase", "--user", "ada")
    assert (result.status, holds(folder / "a", "diagnosis")) == (1, [])
    assert str(folder / "b") in result.err
    assert ada.id in result.err
    assert command("erase", "--user", "ada").status == 0
    assert holds(folder, "diagnosis") == []


def test_a_text_that_was_listed_from_a_short_copy_stays_for_the_run_that_shares_it(folder, command):
    bob, whole = story("bob", "the same words"), folder.parent / "whole"
    together(whole, story("ada", "the same words"), bob)
    (original,) = segments(whole)
    start = original.read_bytes().partition(bob.id.encode())[0].rpartition(b"\n")[0]
    folder.mkdir()
    (folder / original.name).with_suffix(".open.jsonl").write_bytes(start + b"\n")
    assert command("erase", "--user", "ada").status == 0
    whole.rename(folder / "whole")
    assert command("erase", "--user", "ada").status == 0
    assert holds(folder, '"ada"', "the same words") == ["the same words"]
    assert verify(folder).intact


def test_an_old_short_copy_of_a_format_1_segment_is_erased_and_verifies(folder, command):
    shutil.copytree(Path(__file__).parent / "fixture_killed", folder, ignore=shutil.ignore_patterns("index*"))
    (only,) = segments(folder)
    lines = only.read_bytes().splitlines(keepends=True)
    run_id = command("runs", "--json").json[0]["run_id"]
    for kept in (lines, lines[:-1]):
        only.write_bytes(b"".join(kept))
        os.utime(only, (0, 0))
        assert command("erase", run_id).status == 0
        assert holds(folder, run_id) == []
        assert verify(folder).intact


def interrupt_an_erasure(command, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patched:
        patched.setattr(blanks, "rewrite", stop)
        assert command("erase", "--user", "ada").status == 130


def test_any_erasure_finishes_an_interrupted_one(folder, command, monkeypatch):
    record(folder, story("ada", "diagnosis"))
    (only,) = segments(folder)
    interrupt_an_erasure(command, monkeypatch)
    shutil.copy(only, only.with_suffix(".part"))
    assert "Finished an earlier erasure" in command("erase", "--user", "nobody").out
    assert holds(folder, "diagnosis") == []
    assert (verify(folder).intact, len(verify(folder).erasures)) == (True, 1)


def test_an_erasure_that_stopped_between_two_folders_counts_once(folder, command, monkeypatch):
    def list_only_in_a(directory, *rest, real=blanks.write_listing):
        if directory.name != "a":
            raise KeyboardInterrupt
        real(directory, *rest)

    record(folder / "a", story("ada"))
    record(folder / "b", story("ada"))
    with monkeypatch.context() as patched:
        patched.setattr(blanks, "write_listing", list_only_in_a)
        assert command("erase", "--user", "ada").status == 130
    assert command("erase", "--user", "ada").status == 0
    assert [erasure.runs for erasure in verify(folder).erasures] == [2]


def test_a_signed_journal_needs_its_key_and_ignores_an_unsigned_erasure(folder, command, monkeypatch):
    private, public = make_keys(folder.parent)
    record(folder, story("ada", "diagnosis"))
    interrupt_an_erasure(command, monkeypatch)
    record(folder, story("bob", "bob's words"), signing_key=private)
    assert "TURNSPAN_SIGNING_KEY" in command("erase", "--user", "bob").err
    monkeypatch.setenv("TURNSPAN_SIGNING_KEY", str(private))
    assert command("erase", "--user", "bob").status == 0
    assert holds(folder, "diagnosis", "bob's words") == ["diagnosis"]
    assert {problem.kind for problem in verify(folder, public_keys=[public]).problems} == {"signature"}


def test_another_key_cannot_erase_and_changes_nothing(folder, command, monkeypatch):
    private, public = make_keys(folder.parent)
    record(folder, story("ada", "diagnosis"), signing_key=private)
    before = files(folder)
    monkeypatch.setenv("TURNSPAN_SIGNING_KEY", str(make_keys(folder.parent, "other")[0]))
    refused = command("erase", "--user", "ada")
    assert refused.status == 2
    assert "other.key did not" in refused.err
    assert files(folder) == before
    assert verify(folder, public_keys=[public]).intact


def test_the_lock_on_a_tree_keeps_out_whoever_wants_a_folder_in_it(folder):
    (folder / "below").mkdir(parents=True)
    order = []

    def enter():
        with locked(folder / "below"):
            order.append("below")

    other = threading.Thread(target=enter)
    with locked(folder):
        other.start()
        other.join(0.05)
        order.append("tree")
    other.join()
    assert order == ["tree", "below"]
