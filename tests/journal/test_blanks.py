"""What verifying and reading make of blank lines, in both formats."""

import json
import os
import shutil
import time
from contextlib import contextmanager

import pytest
from journal import independent
from journal.forgery import line_for, lines_of, make_keys, rechain, records_of, segments, unseal
from journal.handmade import Story, open_writer, record

from turnspan._deliver.journal import layout
from turnspan._deliver.journal.signing import SigningKey
from turnspan._offline.journal.blanks import Lines, rewrite, write_listing
from turnspan._offline.journal.reader import Journal
from turnspan._offline.journal.verify import verify

both_formats = pytest.mark.parametrize("version", [1, 2])


def to_format_1(path):
    header, *rest = records_of(path)
    plain = [{key: value for key, value in each.items() if key not in ("salt", "format")} for each in rest]
    rechain(path, [header | {"format": 1}, *plain])


class Pair:
    """One segment with two runs. The first is to go, and stored a text that the second shares."""

    def __init__(self, folder, version=2, **options):
        self.folder = folder
        self.going = Story().turn("shared " * 40, thought="private " * 40).turn("yes").end()
        self.staying = Story().turn("shared " * 40).turn("no").turn("maybe").end()
        writer = open_writer(folder, **options)
        for entry in self.going.entries + self.staying.entries:
            writer.write(entry)
        writer.close(10)
        (self.path,) = segments(folder)
        if version == 1:
            to_format_1(self.path)
        self.records = records_of(self.path)
        self.head = self.records[-1]["hash"]
        self.lines = self.lines_only_of(self.going)

    def lines_only_of(self, story):
        kept = json.dumps([each for each in self.records if each.get("run", story.id) != story.id])
        return Lines.of(
            each["seq"]
            for each in self.records
            if each.get("run") == story.id or (each["type"] == "text" and each["sha256"] not in kept)
        )

    def turn_line(self, story, index):
        turns = [each for each in self.records if each["type"] == "turn" and each["run"] == story.id]
        return turns[index - 1]["seq"]

    @property
    def segment(self):
        return layout.Segment(self.folder, layout.segment_name(self.path.name), ".open" not in self.path.name)

    def list_lines(self, kind="erase", key=None):
        before = set(segments(self.folder))
        write_listing(self.folder, kind, 1, 5, {self.segment: self.lines}, key and SigningKey(key))
        (self.listing,) = set(segments(self.folder)) - before
        return self

    def blank(self):
        rewrite(self.segment, self.lines)
        return self


def found(folder, **options):
    return [(problem.kind, problem.line) for problem in verify(folder, **options).problems]


def notes(folder):
    return [note.kind for note in verify(folder).notes]


def test_no_salt_repeats_even_in_a_forked_child(folder):
    writer = open_writer(folder)

    def write_a_run():
        for entry in Story().turn().end().entries:
            writer.write(entry)
        writer.close(10)

    write_a_run()
    if (child := os.fork()) == 0:
        try:
            write_a_run()
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    write_a_run()
    records = [each for path in segments(folder) for each in records_of(path)]
    salts = [each["salt"] for each in records if each["type"] not in ("header", "seal")]
    assert len(segments(folder)) == 3
    assert len(set(salts)) == len(salts) and {len(salt) for salt in salts} == {32}


@both_formats
def test_listed_blanks_verify_against_the_earlier_head_and_read_as_absent(folder, command, version):
    pair = Pair(folder, version)
    checkpoint = command("verify", "--checkpoint", "--json").json["head"]
    assert len(command("runs", "--json").json) == 2
    pair.list_lines().blank()
    said = command("verify", "--head", pair.head, "--head", checkpoint)
    assert said.status == 0 and "\nERASED: 1 run, 5 records, 20" in said.out
    assert ("Format 1 has blanks in 1 segment" in said.out) == (version == 1)
    result = command("verify", "--json").json
    assert [(each["runs"], each["file"]) for each in result["erasures"]] == [(1, pair.listing.name)]
    assert (result["turns"], result["records"]) == (3, independent.verify(folder))
    listed = command("runs", "--json")
    assert ([run["run_id"] for run in listed.json], listed.err) == ([pair.staying.id], "")
    copy = folder.with_name("copy")
    assert command("export", pair.staying.id, "--to", copy).status == 0
    with Journal([folder, copy]) as journal:
        run = journal.run(pair.staying.id)
        assert run.whole and len(run.turns) == 3
        assert journal.text(independent.sha256("shared " * 40)) == "shared " * 40


def test_format_1_keeps_no_hash_that_derives_from_an_erased_text(folder):
    pair = Pair(folder, 1).list_lines().blank()
    first_turn = pair.turn_line(pair.going, 1)
    first_gone = next(each for each in pair.records if each["type"] == "text" and each["seq"] in pair.lines)
    derived = pair.records[first_gone["seq"] - 1 : first_turn - 1]
    assert any(each["seq"] not in pair.lines for each in derived)
    left = pair.path.read_text()
    assert not any(each["hash"] in left for each in derived) and first_gone["sha256"] not in left
    assert pair.blank().path.read_text() == left


@both_formats
def test_a_blank_without_its_erasure_is_tampering(folder, version):
    pair = Pair(folder, version).list_lines().blank()
    pair.listing.unlink()
    assert found(folder) == [("blanked", first) for first, _ in pair.lines.ranges]


@both_formats
def test_one_more_blank_is_named_with_its_run_and_turn(folder, version):
    pair = Pair(folder, version).list_lines().blank()
    line = pair.turn_line(pair.staying, 2)
    rewrite(pair.segment, Lines.of([line]))
    (problem,) = verify(folder).problems
    assert (problem.kind, problem.line, problem.run_id, problem.turn) == ("blanked", line, pair.staying.id, 2)


@both_formats
def test_damage_among_blanks_is_named_at_its_place(folder, version):
    pair = Pair(folder, version).list_lines().blank()
    lines = lines_of(pair.path)
    for at in (number - 1 for number in range(len(lines)) if number in pair.lines):
        pair.path.write_bytes(b"".join(lines[:at] + lines[at + 1 :]))
        assert found(folder) == [("removed", at + 1)]
        pair.path.write_bytes(b"".join(lines[: at + 1] + lines[at:]))
        assert found(folder) == [("inserted", at + 2)]
    line = pair.turn_line(pair.staying, 3)
    lines[line - 1] = lines[line - 1].replace(b"lookup", b"refund")
    pair.path.write_bytes(b"".join(lines))
    assert found(folder) == [("edited", line)]


def test_format_1_must_be_as_the_erasure_left_it(folder):
    pair = Pair(folder, 1).list_lines().blank()
    header, *rest = lines_of(pair.path)
    pair.path.write_bytes(b"".join([line_for(json.loads(header) | {"time": 1}), *rest]))
    assert found(folder) == [("blanked", pair.lines.ranges[-1][1])]


def test_format_2_cannot_pass_for_format_1(folder, command):
    pair = Pair(folder)
    checkpoint = command("verify", "--checkpoint", "--json").json["head"]
    header, seal = line_for(pair.records[0] | {"format": 1}), pair.records[-1]

    def null_blank(seq, digest):
        return b'{"hash":"%s","seq":%d,"blank":null}\n' % (digest.encode(), seq)

    blanks = [null_blank(seq, seal["prev"]) for seq in range(2, seal["seq"])]
    pair.path.write_bytes(b"".join([header, *blanks, line_for(seal)]))
    pair.lines = Lines([(2, seal["seq"] - 1)])
    assert found(pair.list_lines().folder, heads=[pair.head]) == [("edited", seal["seq"])]
    new_seal = line_for({"prev": pair.head, "seq": 3, "type": "seal", "time": 1})
    pair.path.write_bytes(b"".join([header, null_blank(2, pair.head), new_seal]))
    pair.lines = Lines.of([2])
    messages = [
        each.message for each in verify(pair.list_lines().folder, heads=[pair.head, checkpoint]).problems
    ]
    assert len(messages) == 2
    assert "rewritten after the checkpoint" in messages[0] and "leaves no proof" in messages[1]


@pytest.mark.parametrize("fault", [None, "unsigned", "another key", "unsealed"])
def test_only_a_sealed_erasure_that_the_key_signed_excuses_blanks(folder, tmp_path, fault):
    private, public = make_keys(tmp_path)
    pair = Pair(folder, signing_key=private)
    key = {"unsigned": None, "another key": make_keys(tmp_path, "other")[0]}.get(fault, private)
    pair.list_lines(key=key).blank()
    if fault == "unsealed":
        unseal(pair.listing, 3)
    result = verify(folder, public_keys=[public], allow_open=True)
    assert any(problem.kind == "blanked" for problem in result.problems) == bool(fault)
    assert result.intact == bool(result.erasures) == (fault is None)


@both_formats
def test_an_unfinished_erasure_and_an_old_copy_are_notes(folder, command, version):
    pair = Pair(folder, version).list_lines()
    said = command("verify")
    assert said.status == 0 and "An erasure is unfinished" in said.out
    (folder / "old").mkdir()
    old = shutil.copy(pair.path, folder / "old")
    pair.blank()
    assert found(folder) == [] and "unerased" in notes(folder)
    rewrite(pair.segment, Lines.of([pair.turn_line(pair.staying, 2)]))
    (problem,) = verify(folder).problems
    assert problem.kind == "blanked" and f"in the copy in {folder}," in problem.message
    shutil.copy(old, pair.path)
    rewrite(layout.Segment(folder / "old", pair.segment.name, True), pair.blank().lines)
    assert found(folder) == [] and "unerased" not in notes(folder)


def test_an_erasure_that_begins_while_verifying_is_no_tampering(folder):
    pair = Pair(folder)

    @contextmanager
    def erase_first(doing, total):
        if len(segments(folder)) == 1:
            pair.list_lines().blank()
        yield lambda amount: None

    result = verify(folder, track=erase_first)
    assert result.intact and len(result.erasures) == 1


def test_a_head_or_a_trace_of_an_erased_run_fails_and_says_why(folder, tmp_path, command):
    pair = Pair(folder).list_lines().blank()
    assert found(folder, heads=[pair.staying.head]) == []
    (problem,) = verify(folder, heads=[pair.going.head]).problems
    assert problem.message.endswith("its run was erased")
    turn = pair.going.entries[1].spans[0]
    attributes = [
        {"key": key, "value": {"stringValue": str(value)}} for key, value in turn.attributes.items()
    ]
    span = {"traceId": "a" * 32, "spanId": "b" * 16, "name": turn.name, "attributes": attributes}
    span |= {"startTimeUnixNano": "1", "endTimeUnixNano": "2"}
    (tmp_path / "trace.json").write_text(json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}]}))
    said = command("verify", "--trace", tmp_path / "trace.json")
    assert said.status == 1 and "the run may have been erased" in said.out and "ERASED: 1 run" in said.out


def test_a_proof_says_what_it_is_and_cannot_withhold_one_turn(folder, command):
    pair = Pair(folder)
    pair.path = unseal(pair.path, pair.turn_line(pair.staying, 3))
    pair.list_lines("proof").blank()
    said = command("verify")
    assert said.status == 0 and "PROOF: this is a proof of 1 run" in said.out and "withheld" in said.out
    pair.lines = Lines.of([pair.turn_line(pair.staying, 2)])
    pair.list_lines("proof").blank()
    assert [(each.kind, each.run_id) for each in verify(folder).problems] == [("run_chain", pair.staying.id)]


def test_prune_keeps_an_erasure_while_a_segment_that_it_names_is_there(folder, command, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(time, "time_ns", lambda: 4 * 10**18)
        pair = Pair(folder)
    pair.list_lines().blank()
    record(folder, Story().turn().end())
    assert command("prune", "--before", "2080-01-01").status == 0
    assert pair.listing.exists() and pair.path.exists() and found(folder) == []
    for _ in range(2):
        assert command("prune", "--before", "2100-01-01").status == 0 and found(folder) == []
    assert not pair.listing.exists()
