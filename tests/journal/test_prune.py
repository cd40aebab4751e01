import os
import time

import pytest
from journal import independent
from journal.forgery import make_keys, segments, unseal
from journal.handmade import Story, open_writer, record
from opentelemetry.sdk.trace import TracerProvider

from turnspan._deliver.otlp.undelivered import UndeliveredSpans
from turnspan._offline import cli
from turnspan._offline.journal.verify import verify


def now():
    time.sleep(0.002)
    moment = time.time()
    time.sleep(0.002)
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(moment)) + f".{int(moment % 1 * 1e6):06d}Z"


def write(sink, entries):
    for entry in entries:
        sink.write(entry)
    sink.close(10)


def test_the_rest_verifies_after_each_prune_and_the_text_is_gone(folder, command):
    sink, story = open_writer(folder), Story().turn("old secret").turn("x").turn("kept").end()
    record(folder, Story().turn("old secret").end())
    write(sink, story.entries[:2])
    first = now()
    write(sink, story.entries[2:3])
    second = now()
    write(sink, story.entries[3:])
    head = command("verify", "--checkpoint", "--json").json["head"]
    assert len(command("search", "secret", "--json").json) == 2

    assert "Would drop 2 segments" in command("prune", "--before", first, "--dry-run").out
    assert len(segments(folder)) == 5
    for before in (first, second):
        assert command("prune", "--before", before, "--json").json["dropped"]
        assert command("verify", "--head", head).status == 0
        assert independent.verify(folder)
    assert not any(b"old secret" in path.read_bytes() for path in folder.iterdir())
    run = command("show", "--json").json
    assert (run["whole"], [turn["turn"] for turn in run["turns"]]) == (False, [3])


def test_a_writer_goes_on_after_all_its_segments_were_pruned_twice(folder, command):
    sink = open_writer(folder)
    write(sink, Story().turn().end().entries)
    assert "Dropped 1 segment" in command("prune", "--before", now()).out
    assert "No segment is that old" in command("prune", "--before", now()).out
    write(sink, Story().turn().end().entries)
    assert verify(folder).intact


def test_a_prune_excuses_no_other_gap(folder, command):
    sink = open_writer(folder)
    write(sink, Story().end().entries)
    before = now()
    for _ in range(2):
        write(sink, Story().end().entries)
    _, second, third = segments(folder)
    command("prune", "--before", before)
    second.unlink()
    assert [(problem.kind, problem.file) for problem in verify(folder).problems] == [("removed", third.name)]


def test_a_prune_that_was_stopped_midway_verifies(folder, command):
    paths = segments(record(folder, *(Story().turn().end() for _ in range(3))))
    saved = [path.read_bytes() for path in paths]
    command("prune", "--before", now())
    paths[2].write_bytes(saved[2])
    assert verify(folder).intact and independent.verify(folder)
    paths[0].write_bytes(saved[0])
    assert not verify(folder).intact


def test_tampering_is_not_dropped_unseen(folder, command):
    sink = open_writer(folder)
    write(sink, Story().turn().end().entries)
    before = now()
    write(sink, Story().turn().end().entries)
    path = segments(folder)[0]
    path.write_bytes(path.read_bytes()[:-30])
    os.utime(path, (1, 1))
    refused = command("prune", "--before", before)
    assert (refused.status, path.exists()) == (1, True)
    assert path.name in refused.err
    assert command("prune", "--before", before, "--force").status == 0
    checked = command("verify")
    assert checked.status == 0 and "by force, with 1 problem" in checked.out


def test_an_open_segment_goes_only_once_it_is_abandoned(folder, command):
    path = unseal(segments(record(folder, Story().turn().end()))[0], 4)
    assert not command("prune", "--before", now(), "--json").json["dropped"]
    os.utime(path, (time.time() - 2 * 86400,) * 2)
    assert command("prune", "--before", "1d", "--json").json["files"] == [path.name]
    assert verify(folder).intact


def test_a_signed_journal_needs_a_signed_and_sealed_prune(folder, tmp_path, command, monkeypatch):
    private, public = make_keys(tmp_path)
    sink = open_writer(folder, signing_key=private)
    write(sink, Story().end().entries)
    before = now()
    write(sink, Story().end().entries)
    assert command("prune", "--before", before).status == 2
    monkeypatch.setenv("TURNSPAN_SIGNING_KEY", str(private))
    assert command("prune", "--before", before).status == 0
    assert verify(folder, public_keys=[public]).intact
    unseal(next(path for path in segments(folder) if '"prune"' in path.read_text()), -1)
    assert [p.kind for p in verify(folder, public_keys=[public], allow_open=True).problems] == ["removed"]


def test_a_new_key_prunes_only_once_it_has_signed_a_checkpoint(folder, tmp_path, command, monkeypatch):
    (old, old_public), (new, new_public) = make_keys(tmp_path), make_keys(tmp_path, "new")
    record(folder, Story().end(), signing_key=old)
    before, kept = now(), segments(folder)
    monkeypatch.setenv("TURNSPAN_SIGNING_KEY", str(new))
    assert "new.key did not" in command("prune", "--before", before).err
    assert segments(folder) == kept
    assert command("verify", "--checkpoint").status == 0
    assert command("prune", "--before", before).status == 0
    assert not kept[0].exists()
    assert verify(folder, public_keys=[old_public, new_public]).intact


def holders_of(text, top):
    return [path for path in top.rglob("*") if path.is_file() and text in path.read_bytes()]


def test_no_index_above_the_folder_or_a_link_to_it_keeps_the_text(tmp_path, capsys):
    host, view = tmp_path / "journal" / "eu" / "host1", tmp_path / "view"
    record(host, Story().turn("narcolepsy").end())
    view.mkdir()
    (view / "host1").symlink_to(host)
    (tmp_path / "index.sqlite").write_text("another program's")
    for top in (host, host.parent, host.parent.parent, view):
        assert cli.main(["search", "narcolepsy", "--journal", str(top)]) == 0
        assert "narcolepsy" in capsys.readouterr().out

    assert cli.main(["prune", "--before", now(), "--journal", str(view / "host1")]) == 0
    assert holders_of(b"narcolepsy", tmp_path) == []
    assert (tmp_path / "index.sqlite").exists()


def test_an_index_forgets_a_segment_that_was_deleted_by_hand(folder, command):
    (path,) = segments(record(folder, Story().turn("narcolepsy " * 10_000).end()))
    record(folder, Story().turn().end())
    assert command("search", "narcolepsy", "--json").json
    path.unlink()
    assert len(command("runs", "--json").json) == 1
    assert holders_of(b"narcolepsy", folder) == []


@pytest.mark.parametrize("has_segments", [False, True])
def test_undelivered_spans_are_dropped_too(folder, command, has_segments):
    if has_segments:
        record(folder, Story().turn("narcolepsy").end())
    tracer = TracerProvider(shutdown_on_exit=False).get_tracer("shop")
    with tracer.start_as_current_span("narcolepsy") as span:
        pass
    UndeliveredSpans(folder).keep([span])

    assert not command("prune", "--before", "1d", "--json").json["dropped"]
    assert "and 1 delivery file" in command("prune", "--before", now(), "--dry-run").out
    assert len(holders_of(b"narcolepsy", folder)) == 1 + has_segments
    assert command("prune", "--before", now()).status == 0
    assert holders_of(b"narcolepsy", folder) == []
