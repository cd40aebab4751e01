import json
import random
import shutil

import pytest
from journal import independent
from journal.forgery import (
    line_for,
    lines_of,
    make_keys,
    rechain,
    records_of,
    relink,
    segments,
    turn_record,
    unseal,
)
from journal.handmade import Story, open_writer, record

from turnspan._model import names
from turnspan._offline.journal.verify import verify

ODD = 'é 退款 "quoted" \\ \n \u2028 \x7f \x1b {"$text":"' + "0" * 64 + '"}'


def story(turns=4, **options):
    made = Story(**options)
    for index in range(turns):
        made.turn(f"result {index} {ODD} " * (1 + 9 * (index % 2)))
    return made.end()


def found(folder, **options):
    return [(problem.kind, problem.line) for problem in verify(folder, **options).problems]


def flip_a_bit(lines, at, rng):
    line = bytearray(lines[at])
    position = rng.randrange(len(line) - 1)
    line[position] = rng.choice([byte for bit in range(8) if (byte := line[position] ^ 1 << bit) != 10])
    lines[at] = bytes(line)
    return "edited", at + 1


def edit_and_rehash(lines, at, rng):
    at = min(at, len(lines) - 2)  # no later line vouches for a writer's last
    lines[at] = line_for(json.loads(lines[at]) | {"note": rng.random()})
    return "edited", at + 1


def remove(lines, at, rng):
    del lines[at : at + rng.choice([1, 1, 3])]
    return "removed", at + 1


def insert_a_copy(lines, at, rng):
    lines.insert(at + 1, rng.choice([line for line in lines if line not in lines[at + 1 : at + 2]]))
    return "inserted", at + 2


def insert_a_forgery(lines, at, rng):
    before = json.loads(lines[at])
    forged = {"prev": before["hash"], "seq": before["seq"] + 1, "type": "loss", "time": 1, "entries": 1}
    lines.insert(at + 1, line_for(forged))
    return "inserted", at + 2


def insert_junk(lines, at, rng):
    lines.insert(at, rng.choice([b"\n", b"{}\n", b"[1]\n", b"\xff\xfe\n"]))
    return "inserted", at + 1


def swap(lines, at, rng):
    other = rng.choice([position for position in range(len(lines)) if position != at])
    lines[at], lines[other] = lines[other], lines[at]
    return "reordered", min(at, other) + 1


def move(lines, at, rng):
    other = rng.choice([position for position in range(len(lines)) if position != at])
    lines.insert(other, lines.pop(at))
    return "reordered", min(at, other) + 1


TAMPERINGS = [flip_a_bit, edit_and_rehash, remove, insert_a_copy, insert_a_forgery, insert_junk, swap, move]


def test_400_seeded_tamperings_are_all_caught_and_located(folder):
    record(folder, story(), story(2), story(3))
    record(folder, story(5))
    paths = sorted(segments(folder), key=lambda path: (path.stat().st_size, path.name[-12:]))
    for seed in range(400):
        rng = random.Random(seed)
        path = rng.choice(paths)
        original = path.read_bytes()
        lines = lines_of(path)
        tamper = TAMPERINGS[seed % len(TAMPERINGS)]
        kind, line = tamper(lines, rng.randrange(len(lines)), rng)
        path.write_bytes(b"".join(lines))
        problems = verify(folder).problems
        assert problems, (seed, tamper.__name__)
        assert (problems[0].kind, problems[0].line) == (kind, line), (seed, tamper.__name__, problems)
        assert {problem.file for problem in problems} == {path.name}, (seed, problems)
        with pytest.raises(independent.Invalid):
            independent.verify(folder)
        path.write_bytes(original)
    assert verify(folder).intact


def test_no_clean_journal_is_accused(tmp_path):
    for seed in range(30):
        rng, folder = random.Random(seed), tmp_path / str(seed)
        writer = open_writer(folder)
        pending = [story(rng.randrange(4)).entries[: rng.choice([2, 99])] for _ in range(4)]
        while pending:
            writer.write(rng.choice(pending).pop(0))
            pending = [entries for entries in pending if entries]
            if rng.random() < 0.15:
                writer.close(10)
        writer.close(10)
        result = verify(folder)
        assert (result.problems, result.notes) == ([], [])
        assert independent.verify(folder) == result.records


def test_a_crash_at_any_byte_is_not_tampering(folder):
    (path,) = segments(record(folder, story(1)))
    whole = path.read_bytes()
    opened = unseal(path, 0)
    ends = [position + 1 for position, byte in enumerate(whole) if byte == 10]
    for size in {*range(0, len(whole), 97), *ends, *(end - 1 for end in ends)}:
        opened.write_bytes(whole[:size])
        result = verify(folder)
        assert result.intact
        assert ("torn" in [note.kind for note in result.notes]) == (size not in [0, *ends])
        assert independent.verify(folder) == result.records == whole[:size].count(b"\n")


def test_a_torn_line_in_a_closed_segment_is_tampering(folder):
    (path,) = segments(record(folder, story()))
    count = len(lines_of(path))
    path.write_bytes(path.read_bytes()[:-20])
    assert found(folder) == [("edited", count)]


def test_only_a_writers_last_segment_may_lack_its_seal(folder):
    first, _ = segments(record(folder, story(), story()))
    unseal(first, 5)
    assert found(folder) == [("removed", 6)]


@pytest.mark.parametrize("number", [0, 1])
def test_a_removed_segment_is_missed_by_the_next(folder, number):
    paths = segments(record(folder, story(), story(), story()))
    paths[number].unlink()
    (problem,) = verify(folder).problems
    assert (problem.kind, problem.file) == ("removed", paths[number + 1].name)


def test_a_renamed_and_a_rewritten_segment(folder):
    first, second = segments(record(folder, story(), story()))
    moved = second.rename(second.with_name("2001" + second.name[4:]))
    assert "renamed" in verify(folder).problems[0].message
    moved.rename(second)
    rechain(first, [entry | {"note": 1} for entry in records_of(first)])
    assert found(folder) == [("edited", len(lines_of(first)))]


def test_changed_and_missing_content_names_the_turn(folder, command):
    made = story()
    (path,) = segments(record(folder, made))
    records = records_of(path)
    digest = made.entries[2].spans[0].attributes[names.OBSERVATION_SHA256]
    text = next(entry for entry in records if entry.get("sha256") == digest)
    path.write_bytes(path.read_bytes().replace(b"result 1", b"result X", 1))
    edited, changed = verify(folder).problems
    assert (edited.kind, edited.line) == ("edited", text["seq"])
    assert (changed.kind, changed.run_id, changed.turn) == ("content_changed", made.id, 2)
    printed = command("verify")
    assert printed.status == 1
    assert printed.out.startswith(f"{path.name}:{text['seq']}: this record was edited")
    assert f"(run {made.id[:8]}, turn 2)" in printed.out

    rechain(path, [entry for entry in records if entry is not text])
    assert [(p.kind, p.turn) for p in verify(folder).problems] == [("content_missing", 2)]
    text["text"] = "nothing happened"
    rechain(path, records)
    assert {problem.kind for problem in verify(folder).problems} == {"content_changed"}


def test_the_runs_own_chain_outlasts_a_rewritten_file_chain(folder):
    (path,) = segments(record(folder, story()))
    records = records_of(path)
    rechain(path, [entry for entry in records if entry is not turn_record(records, 2)])
    assert found(folder) == [("run_chain", len(records) - 2)]
    turn_record(records, 3)["spans"][0]["content"][names.THOUGHT] = "I was told to."
    rechain(path, records)
    assert [(problem.kind, problem.turn) for problem in verify(folder).problems] == [("run_chain", 3)]
    with pytest.raises(independent.Invalid, match="step 5"):
        independent.verify(folder)


def test_a_head_catches_a_cut_tail_and_a_rewritten_chain(folder, command):
    made = story()
    (path,) = segments(record(folder, made))
    head, records = command("verify", "--json").json["head"], records_of(path)
    assert command("verify", "--head", f" {head.upper()}\r\n", "--head", made.head).status == 0

    turn_record(records, 1)["spans"][0]["content"][names.THOUGHT] = "I was told to."
    rechain(path, relink(records))
    assert [command("verify", *more).status for more in ([], ["--head", head], ["--head", made.head])] == [
        0,
        1,
        1,
    ]

    shutil.rmtree(folder)
    (path,) = segments(record(folder, made))
    head = command("verify", "--json").json["head"]
    unseal(path, 5)
    assert [command("verify", *more).status for more in ([], ["--head", head], ["--head", made.head])] == [
        0,
        1,
        1,
    ]
    assert command("verify", "--head", "abc").status == 2


def test_a_runs_head_needs_every_link_even_after_a_forged_loss(folder):
    made = story()
    (path,) = segments(record(folder, made))
    records = records_of(path)
    records[records.index(turn_record(records, 2))] = {"type": "loss", "time": 1, "entries": 1}
    rechain(path, records)
    assert found(folder) == []
    assert found(folder, heads=[made.head]) == [("head", None)]


def test_a_checkpoint_pins_every_writer_while_the_journal_grows(folder, command):
    (closed,) = segments(record(folder, story()))
    writer, going = open_writer(folder), story()
    for entry in going.entries[:3]:
        writer.write(entry)
    assert writer.flush(10)
    assert command("verify", "--json").json["head"] is None
    head = command("verify", "--checkpoint", "--json").json["head"]
    for entry in going.entries[3:]:
        writer.write(entry)
    writer.close(10)
    assert command("verify", "--head", head).status == 0
    assert independent.verify(folder)

    grown = next(path for path in segments(folder) if going.id in path.read_text())
    cut = unseal(grown, 2)
    closed.unlink()
    assert {(p.kind, p.file) for p in verify(folder, heads=[head]).problems} == {
        ("head", cut.name),
        ("head", closed.name),
    }
    assert command("verify", "--checkpoint", "--json").json["head"] is None


def test_signed_seals(folder, tmp_path, command):
    (private, public), (_, stranger) = make_keys(tmp_path), make_keys(tmp_path, "other")
    (path,) = segments(record(folder, story(), signing_key=private))
    assert independent.verify(folder, public)
    assert "The key signed 1 of 1 segment" in command("verify", "--public-key", public).out
    assert "another key" in command("verify", "--public-key", stranger).out
    assert command("verify", "--public-key", stranger, "--public-key", public).status == 0
    assert "not an Ed25519 public key" in command("verify", "--public-key", private).err
    assert "TURNSPAN_SIGNING_KEY" in command("verify", "--checkpoint").err

    records = records_of(path)
    turn_record(records, 1)["spans"][0]["content"][names.THOUGHT] = "I was told to."
    rechain(path, relink(records))
    assert command("verify").status == 0
    assert "the segment was rewritten" in command("verify", "--public-key", public).out
    with pytest.raises(independent.Invalid, match="step 11"):
        independent.verify(folder, public)
    rechain(path, [*records[:-1], {"type": "seal", "time": 1}])
    assert "not signed" in command("verify", "--public-key", public).out
    unseal(path, -1)
    assert command("verify", "--public-key", public).status == 1
    assert "signed 0 of 1" in command("verify", "--public-key", public, "--allow-open").out


def test_keys_as_windows_saves_them(folder, tmp_path):
    keys = make_keys(tmp_path)
    for path in keys:
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    record(folder, story(1), signing_key=keys[0])
    assert verify(folder, public_keys=[keys[1]]).intact


def test_changed_line_ends_are_named_once(folder):
    (path,) = segments(record(folder, story()))
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    (problem,) = verify(folder).problems
    assert "CRLF" in problem.message


def test_a_synced_copy_may_hold_a_segment_under_both_names(folder):
    (path,) = segments(record(folder, story()))
    whole = path.read_bytes()
    unseal(path, 3)
    path.write_bytes(whole)
    result = verify(folder)
    assert (result.intact, result.segments, result.notes) == (True, 1, [])


def test_a_file_that_is_not_read_is_mentioned(folder, command):
    (record(folder, story()) / "copy.jsonl").write_text("{}")
    printed = command("verify")
    assert printed.status == 0 and "note: copy.jsonl: it is not named like a segment" in printed.out


def test_problems_are_told_apart_by_run(folder):
    good, bad = story(), story()
    _, second = segments(record(folder, good, bad))
    second.write_bytes(second.read_bytes().replace(b"Look it up", b"Look it UP", 1))
    result = verify(folder)
    assert result.problems
    assert all(problem.run_id == bad.id or problem.segment == second.name for problem in result.problems)


def test_well_hashed_nonsense_crashes_no_command(folder, command):
    (path,) = segments(record(folder, story(1)))
    original = path.read_bytes()
    for seed in range(40):
        rng = random.Random(seed)
        records = [json.loads(line) for line in original.splitlines()]
        holder = rng.choice(records)
        while True:
            key = rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
            if not holder[key] or not isinstance(holder[key], (dict, list)) or rng.random() < 0.2:
                break
            holder = holder[key]
        holder[key] = rng.choice([None, [], {}, "x", 1e300, 10**30, [[1]], {"$text": 1}])
        rechain(path, records)
        for words in (
            ["verify"],
            ["runs"],
            ["show", "--full"],
            ["show", "--json"],
            ["search", "res"],
            ["stats"],
        ):
            assert command(*words).status in (0, 1, 2), (seed, words)
