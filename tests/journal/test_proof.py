"""`export --proof`: a copy that shows some runs, and that the original's heads and key vouch for."""

import json
import shutil
from pathlib import Path

import pytest
from journal import forgery
from journal.handmade import KINDS, Story, open_writer, record
from review.reporting import words
from support import programs
from support.model import Model

from turnspan._deliver.journal import layout
from turnspan._deliver.journal.writer import JournalWriter
from turnspan._model import names
from turnspan._model.hashing import sha256
from turnspan._offline.journal import blanks, proof
from turnspan._offline.journal.reader import Journal
from turnspan._offline.journal.verify import verify

AGENT = """\
import sys
from openai import OpenAI

def solve(question):
    messages = [{"role": "user", "content": question}]
    return OpenAI().chat.completions.create(model="m", messages=messages).choices[0].message.content

for question in sys.argv[1:]:
    print(solve(question))
"""


def copy_format_1(folder):
    """Copy a stored, unsigned segment of one run, and seal it. Returns its records."""
    (source,) = (Path(__file__).parent / "fixture").glob("*.open.jsonl")
    records = [json.loads(line) for line in forgery.lines_of(source)[:-1]]
    folder.mkdir()
    path = folder / source.name.replace(".open", "")
    forgery.rechain(path, [*records, {"prev": None, "seq": None, "type": "seal", "time": 1}])
    return forgery.records_of(path)


def story(user, *observations, parent=None):
    made = Story(conversation=f"talk-of-{user}")
    labels = {names.USER_ID: user} | ({names.RUN_PARENT_ID: parent.id} if parent else {})
    made.common |= labels
    made.root.attributes |= labels
    for observation in observations:
        made.turn(observation)
    return made.end()


def interleave(folder, *stories, **options):
    writer = open_writer(folder, **options)
    for entries in zip(*(each.entries for each in stories), strict=True):
        for entry in entries:
            writer.write(entry)
    writer.close(10)
    return forgery.segments(folder)[-1]


def stored(folder):
    return "".join(path.read_text() for path in folder.iterdir())


@pytest.fixture
def ann():
    return story("ann", "parcel 1", "shared by both", "parcel 3")


@pytest.fixture
def bob():
    return story("bob-jones", "shared by both", "PIN 4711", "owes rent")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "proof"


@pytest.fixture
def prove(command, out):
    return lambda run, *more: command("export", run, "--to", out, "--proof", *more)


def test_it_shows_those_runs_alone_and_holds_every_head_and_signature(
    folder, out, prove, command, ann, bob, tmp_path, monkeypatch
):
    private, public = forgery.make_keys(tmp_path)
    monkeypatch.setenv("TURNSPAN_SIGNING_KEY", str(private))
    nested, other = story("ann", "asked the depot", parent=ann), story("bob-jones", "moved house")
    interleave(folder, bob, ann, signing_key=private)
    record(folder / "second-host", other, nested, signing_key=private)
    assert command("score", ann.id, "helpful=1").status == command("score", bob.id, "rude=1").status == 0
    checkpoint = command("verify", "--checkpoint", "--json").json
    heads = [checkpoint["head"], ann.head, *(head["hash"] for head in checkpoint["heads"])]

    assert prove(ann.id, "--json").json["runs"] == [ann.id, nested.id]

    result = verify(out, public_keys=[public], heads=heads)
    assert (result.problems, result.turns, [each.runs for each in result.proofs]) == ([], 4, [2])
    secrets = [bob.id, other.id, bob.head, "bob-jones", "PIN 4711", "owes rent", "moved house", "rude"]
    assert [each for each in secrets if each in stored(out) or sha256(each) in stored(out)] == []
    with Journal(out) as copy, Journal(folder) as original:
        assert list(copy.runs()) == [original.run(ann.id), original.run(nested.id)]
        assert copy.summary(ann.id).scores == {"helpful": 1}


def test_it_verifies_after_a_prune_and_an_erasure(folder, out, prove, command, ann, bob):
    record(folder, story("old", "long ago"))
    assert command("prune", "--before", "2999-01-01").status == 0
    interleave(folder, bob, ann, story("eve", "a", "b", "c"))
    heads = [head["hash"] for head in verify(folder).heads]
    assert command("erase", bob.id).status == 0
    assert prove(ann.id).status == 0
    result = verify(out, heads=heads)
    assert (result.problems, result.turns, len(result.erasures)) == ([], 3, 1)


@pytest.mark.parametrize("shows_it", [False, True])
def test_a_run_in_format_1_is_shown_whole_or_leaves_no_hash_of_a_text(folder, out, prove, bob, shows_it):
    records = copy_format_1(folder)
    run_id = next(each["run"] for each in records if "run" in each)
    record(folder, bob)
    assert prove(run_id if shows_it else bob.id).status == 0
    hashes = [each[name] for each in records if "text" in each for name in ("hash", "sha256")]
    assert {each in stored(out) for each in (run_id, *hashes)} == {shows_it}
    assert verify(out, heads=[records[-1]["hash"]]).intact


def test_an_open_segment_is_copied_without_its_torn_line_or_what_is_added_meanwhile(
    folder, out, prove, ann, bob, monkeypatch
):
    path = interleave(folder, ann, bob)
    *_, last, _seal = lines = forgery.lines_of(path)
    opened = forgery.unseal(path, len(lines) - 2)
    head = json.loads(lines[-3])["hash"]
    opened.write_bytes(opened.read_bytes() + last[:-20])

    def blanked_after_more_is_written(*arguments):
        opened.write_bytes(b"".join(lines[:-1]))
        return blanks.blanked(*arguments)

    monkeypatch.setattr(proof, "blanked", blanked_after_more_is_written)
    assert prove(ann.id).status == 0
    assert bob.id not in stored(out)
    assert verify(out, heads=[head, ann.head]).intact


def test_a_header_holds_no_command_line(folder, out, prove, ann):
    resource = {"service.name": "shop", "process.command_args": ("ask.py", "Is bob-jones ill?")}
    writer = JournalWriter(folder, resource=resource, content=KINDS)
    for entry in ann.entries:
        writer.write(entry)
    writer.close(10)
    assert "packages and resource: service.name." in prove(ann.id).out
    assert "bob-jones" not in stored(out)


def test_an_edit_to_a_shown_run_fails(folder, out, prove, ann, bob):
    path = out / interleave(folder, ann, bob).name
    prove(ann.id)
    path.write_bytes(path.read_bytes().replace(b"Look it up.", b"Look it UP.", 1))
    assert [(each.kind, each.run_id, each.turn) for each in verify(out).problems] == [("edited", ann.id, 1)]


@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize("turn", [1, 2, 3])
def test_a_blanked_turn_fails_even_if_the_list_is_rewritten(folder, out, prove, ann, bob, turn, is_open):
    path = interleave(folder, ann, bob)
    path = out / (forgery.unseal(path, -1) if is_open else path).name
    prove(ann.id)
    (listing,) = blanks.read_listings(layout.list_segments(out))
    (segment,) = (each for each in layout.list_segments(out) if each.path == path)
    number = [each["seq"] for each in forgery.records_of(path) if each.get("type") == "turn"][turn - 1]
    lines = blanks.Lines([*listing.lines[segment.name].ranges, (number, number)])
    blanks.rewrite(segment, lines)
    assert [each.kind for each in verify(out).problems] == ["blanked"]
    listing.segment.path.unlink()
    start = next(each["seq"] for each in forgery.records_of(path) if each.get("type") == "start")
    lines = blanks.Lines([*lines.ranges, (start, start)])  # listing it must not excuse the run
    blanks.write_listing(out, "proof", 1, 1, {segment: lines}, None)
    assert [(each.kind, each.run_id) for each in verify(out).problems] == [("run_chain", ann.id)]


def test_a_signed_journal_needs_its_own_key(folder, out, prove, ann, tmp_path, monkeypatch):
    record(folder, ann, signing_key=forgery.make_keys(tmp_path)[0])
    assert "set TURNSPAN_SIGNING_KEY to the file of the key that signed it" in prove(ann.id).err
    monkeypatch.setenv("TURNSPAN_SIGNING_KEY", str(forgery.make_keys(tmp_path, "other")[0]))
    assert "other.key did not" in prove(ann.id).err
    assert not out.exists()


@pytest.mark.parametrize(("word", "why"), [(b"parcel 3", "part of run"), (b"owes rent", "passes `turnspan")])
def test_damage_is_refused(folder, out, prove, ann, bob, word, why):
    path = interleave(folder, ann, bob)
    path.write_bytes(path.read_bytes().replace(word, word.upper()))
    printed = prove(ann.id)
    assert (printed.status, why in printed.err, out.exists()) == (2, True, False)


def test_the_folder_must_be_empty_and_outside_the_journal(folder, out, command, ann, tmp_path):
    record(folder, ann)
    out.mkdir()
    (out / "notes.txt").write_text("mine")
    (tmp_path / "link").symlink_to(folder)
    reasons = {
        out: "is not empty",
        out / "notes.txt": "cannot write to",
        folder / "proof": "is inside the journal",
        tmp_path / "link" / "proof": "is inside the journal",
    }
    for target, why in reasons.items():
        assert why in command("export", ann.id, "--to", target, "--proof").err
    assert "name the runs and the folder" in command("export", ann.id, "--proof").err
    assert stored(out) == "mine"


def test_a_full_disk_leaves_the_folder_empty(folder, out, prove, ann, bob, monkeypatch):
    def refuse(*_):
        assert ann.id in stored(out)
        assert bob.id not in stored(out)
        raise OSError(28, "No space left on device")

    record(folder, ann, bob)
    monkeypatch.setattr(proof, "write_listing", refuse)
    assert "No space left on device" in prove(ann.id).err
    assert list(out.iterdir()) == []


def test_the_auditor_can_replay(folder, out, prove, tmp_path):
    programs.write(tmp_path / "agent.py", AGENT)
    with Model("Soon.", "Never.") as model:
        env = {
            "OPENAI_BASE_URL": model.url,
            "OPENAI_API_KEY": "unused",
            "TURNSPAN_JOURNAL": str(folder),
        }
        programs.turnspan("run", "--agent", "solve", "agent.py", "Bob's?", "Ann's?", cwd=tmp_path, env=env)
    assert prove("last").status == 0
    assert "Bob's?" not in stored(out)
    given = ("last", "--journal", out, "--agent", "solve", "agent.py", "Ann's?")
    done = programs.turnspan("replay", *given, cwd=tmp_path, env=env)
    assert (done.returncode, done.stdout) == (0, "Never.\n"), done.stderr


def report_of(command, journal, *more):
    page = journal.parent / "report.html"
    status = command("report", "-o", page, *more).status
    return status, words(page.read_text(encoding="utf-8"))


def test_the_auditor_can_show_audit_and_report(folder, out, prove, command, ann, bob):
    interleave(folder, ann, bob)
    before = [command(name, ann.id) for name in ("show", "audit")]
    prove(ann.id)
    shutil.rmtree(folder)
    out.rename(folder)
    assert [command(name, ann.id) for name in ("show", "audit")] == before
    status, text = report_of(command, folder)
    assert (status, "This journal is a proof of 1 run, made 20" in text) == (0, True)
    assert "every run in the journal. The journal is a proof, which withholds" in text
    assert "Erased from" not in text


def test_the_report_tells_of_an_erasure_and_marks_no_other_run(folder, command, ann, bob):
    interleave(folder, ann, bob)
    command("erase", bob.id)
    status, text = report_of(command, folder)
    assert (status, "Erased from this journal: 1 run, on 20" in text) == (0, True)
    marks = (
        "Verification failed",
        "failed verification",
        "fails verification",
        "is a proof",
        "format 1",
        "Incomplete",
    )
    assert [each for each in marks if each in text] == []


def test_the_report_reads_an_unlisted_blank_as_tampering(folder, command, ann, bob):
    interleave(folder, ann, bob)
    command("erase", bob.id)
    blanks.read_listings(layout.list_segments(folder))[0].segment.path.unlink()
    status, text = report_of(command, folder)
    assert (status, "Verification failed" in text, "Erased from" in text) == (1, True, False)
    assert "blanked, and no valid record of an erasure says so" in text


def test_the_report_states_the_weaker_guarantee_of_format_1(folder, out, prove, command, bob):
    head = copy_format_1(folder)[-1]["hash"]
    record(folder, bob)
    prove(bob.id)
    shutil.rmtree(folder)
    out.rename(folder)
    status, text = report_of(command, folder, "--head", head)
    assert (status, "The guarantee is weaker for" in text) == (0, True)
    assert "Head kept elsewhere partly" in text
