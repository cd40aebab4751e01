import errno
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from journal import independent
from journal.forgery import records_of, segments
from journal.handmade import KINDS, PROMPT, Story, open_writer, record

from turnspan._base.errors import UsageError
from turnspan._base.gevent import own_thread_ids
from turnspan._deliver.journal import appender, writer
from turnspan._model import names
from turnspan._model.hashing import sha256
from turnspan._model.recorded import assemble
from turnspan._offline.journal.reader import Journal
from turnspan._offline.journal.verify import verify

posix = pytest.mark.skipif(os.name != "posix", reason="needs fork, signals or file modes")


def python(code, *arguments, **options):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    prelude = "import os, sys, time\nfrom journal.handmade import *\n"
    words = [sys.executable, "-c", prelude + code, *map(str, arguments)]
    return subprocess.Popen(words, env=environment, text=True, stdout=subprocess.PIPE, **options)


def write_all(sink, story):
    for entry in story.entries:
        sink.write(entry)


def test_what_is_read_back_is_what_was_written(folder):
    long = "退款 \u2028 \r\n \0 " * 500
    result = {"$text": "0" * 64, "$$x": [long, {"$join": None}], "": 1.5, "quoted": f"<{long}|{long}>"}
    story = Story(conversation="c").turn(long, result=result).turn("", error="").turn(long).end()
    story.entries[1].spans[1].content[names.TOOL_DEFINITIONS] = [{"name": "lookup", "$ref": {"$text": "x"}}]
    with Journal(record(folder, story)) as journal:
        run = journal.run("last")
        assert list(run.spans()) == list(assemble(story.entries)[0].spans())
        assert (run.whole, run.finished, run.prompts) == (True, True, {sha256(PROMPT): PROMPT})
        assert journal.text(sha256(long)) == long
    assert (run.process.python, run.process.content) == (sys.version.split()[0], KINDS)
    assert run.process.dependencies["pytest"] == pytest.__version__
    assert independent.verify(folder)


@pytest.mark.parametrize("number", [1e-05, 2.5e-07, 1e16, 2.0, 0.00265])
@pytest.mark.parametrize("result", ['"attributes":null', {"attributes": None}, "half a pair: \ud83d"])
def test_a_turns_numbers_are_spelled_as_its_chain_hashed_them(folder, number, result):
    attributes = {"cost": number, "costs": [number], "note": '\x1f\x7f\u2028/"attributes":null'}
    story = Story().turn(attributes=attributes, result=result).end()
    with Journal(record(folder, story)) as journal:
        assert list(journal.run("last").spans()) == list(assemble(story.entries)[0].spans())
    assert independent.verify(folder)


def test_an_observation_is_stored_once_though_three_spans_carry_it(folder):
    observation = os.urandom(1000).hex()
    (path,) = segments(record(folder, Story().turn(observation).turn("ok").turn(observation).end()))
    assert path.read_text().count(observation) == 1


def test_a_text_that_repeats_another_many_times(folder):
    story = Story().turn("a" * 200, result="a" * 4_000_000).end()
    with Journal(record(folder, story)) as journal:
        assert journal.run("last").turns[0].actions[0].span.evidence["result"] == "a" * 4_000_000


def test_size_is_linear_in_turns(tmp_path):
    def size(turns):
        story = Story()
        for _ in range(turns):
            story.turn(os.urandom(1000).hex())
        return sum(path.stat().st_size for path in segments(record(tmp_path / str(turns), story.end())))

    assert size(400) == pytest.approx(size(100) * 4, rel=0.02)


@posix
def test_it_is_private_and_ignored_by_git(folder, command):
    record(folder, Story().turn().end())
    command("search", "ok")
    modes = {path.name: path.stat().st_mode & 0o777 for path in [folder, *folder.iterdir()]}
    del modes[".gitignore"]
    assert sorted(modes.values()) == [0o600, 0o600, 0o700]
    subprocess.run(["git", "init", "-q", folder.parent], check=True)
    assert subprocess.check_output(["git", "status", "--porcelain"], cwd=folder.parent) == b""


def test_the_agents_thread_touches_no_file(folder, monkeypatch):
    threads, store = set(), appender.Appender.store
    monkeypatch.setattr(
        appender.Appender, "store", lambda self: (threads.add(threading.get_ident()), store(self))
    )
    record(folder, Story().turn().end())
    assert threads and threading.get_ident() not in threads


def test_a_full_segment_closes_and_each_stands_alone(folder, monkeypatch):
    monkeypatch.setattr(appender, "SEGMENT_BYTES", 10_000)
    story = Story()
    for _ in range(12):
        story.turn("the same long observation " * 20)
    record(folder, story.end())
    assert len(segments(folder)) > 2
    assert independent.verify(folder) == verify(folder).records
    with Journal(folder) as journal:
        assert list(journal.run("last").spans()) == list(assemble(story.entries)[0].spans())


def test_an_idle_writer_closes_its_segment_in_time(folder, monkeypatch):
    monkeypatch.setattr(appender, "SEGMENT_SECONDS", 0.2)
    sink = open_writer(folder)
    write_all(sink, Story().turn().end())
    deadline = time.monotonic() + 10
    while not list(folder.glob("*0.jsonl")) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert records_of(next(folder.glob("*0.jsonl")))[-1]["type"] == "seal"


def test_a_cleared_folder_starts_a_new_journal(folder):
    sink = open_writer(folder)
    write_all(sink, Story().turn("long " * 100).end())
    assert sink.flush(10)
    shutil.rmtree(folder)
    write_all(sink, Story().turn("long " * 100).end())
    sink.close(10)
    assert (verify(folder).problems, verify(folder).turns) == ([], 1)


def test_a_full_disk_warns_once_and_what_was_lost_is_counted(folder, monkeypatch, caplog):
    room, real_write = [3000], os.write

    def write(file, data):
        if threading.get_ident() not in own_thread_ids:
            return real_write(file, data)
        if not room[0]:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        written = real_write(file, data[: room[0]])
        room[0] -= written
        return written

    monkeypatch.setattr(os, "write", write)
    monkeypatch.setattr(writer, "QUEUE_BYTES", 100_000)
    sink, story = open_writer(folder), Story()
    write_all(sink, Story().turn().end())
    assert not sink.flush(10)
    for _ in range(100):
        story.turn()
    write_all(sink, story.end())
    assert not sink.flush(10)
    assert [note.kind for note in verify(folder).notes] == ["open", "loss", "torn"]

    room[0] = 10**9
    sink.close(10)
    (warning,) = caplog.messages
    assert "No space left" in warning
    result = verify(folder)
    (loss,) = [entry for entry in records_of(segments(folder)[0]) if entry["type"] == "loss"]
    assert not list(folder.glob("*.stalled"))
    assert not result.problems and not result.intact and 1 < result.turns < 30
    assert result.turns + loss["entries"] == 1 + 100 + 1  # the last is the run's end


@posix
def test_a_read_only_folder_warns_once_and_the_program_goes_on(tmp_path):
    tmp_path.chmod(0o555)
    child = python(
        """
sink, story = open_writer(sys.argv[1]), Story().turn().end()
if os.getuid() == 0:
    os.setuid(65534)  # file modes do not bind root
for entry in story.entries:
    sink.write(entry)
    print(sink.flush(5))
sink.close(5)
""",
        tmp_path / "journal",
        stderr=subprocess.PIPE,
    )
    out, err = child.communicate(timeout=60)
    assert (child.returncode, out.split()) == (0, ["False"] * 3)
    assert err.count("\n") == 1 and "Permission denied" in err


@posix
def test_a_forked_child_writes_its_own_chain_and_none_of_the_parents(folder):
    child = python(
        """
sink, parent = open_writer(sys.argv[1]), Story("parent").turn().turn().end()
sink.write(parent.entries[0])
sink.flush(5)
sink.write(parent.entries[1])
if os.fork() == 0:
    for entry in Story("child").turn().end().entries:
        sink.write(entry)
    os._exit(not sink.flush(5))
assert os.wait()[1] == 0
for entry in parent.entries[2:]:
    sink.write(entry)
sink.close(5)
""",
        folder,
    )
    child.communicate(timeout=60)
    assert child.returncode == 0
    result = verify(folder)
    assert (result.problems, result.turns, len(result.heads)) == ([], 3, 2)


@posix
def test_eight_writers_killed_at_random_keep_every_turn_older_than_a_second(folder):
    code = """
from turnspan._base.gevent import own_thread_ids
from turnspan._deliver.journal import appender
appender.SEGMENT_BYTES = 200_000
sink, story = open_writer(sys.argv[1]), Story()
sink.write(story.entries.pop())
while True:
    sink.write(story.turn(os.urandom(1000).hex()).entries.pop())
    print(story.id, story.turns, time.time(), flush=True)
    time.sleep(0.005)
"""
    rng, children, killed_at = random.Random(1), [python(code, folder) for _ in range(8)], []
    try:
        firsts = [child.stdout.readline() for child in children]
        time.sleep(1.2)
        for child in children:
            time.sleep(rng.random() / 8)
            killed_at.append(time.time())
            child.send_signal(signal.SIGKILL)
    finally:
        for child in children:
            child.kill()
    told = [[first, *child.stdout.read().splitlines()] for first, child in zip(firsts, children, strict=True)]
    for child in children:
        child.communicate()
    assert verify(folder).intact and independent.verify(folder)
    with Journal(folder) as journal:
        for lines, killed in zip(told, killed_at, strict=True):
            due = [words for words in map(str.split, lines[:-1]) if float(words[2]) < killed - 1]
            run = journal.run(due[-1][0])
            assert run.whole and not run.finished and len(run.turns) >= int(due[-1][1])


def test_a_bad_signing_key_is_refused_at_once(folder, tmp_path):
    with pytest.raises(UsageError, match="cannot read the signing key"):
        open_writer(folder, signing_key=tmp_path / "absent")
    (tmp_path / "key").write_text("hello")
    with pytest.raises(UsageError, match="not an Ed25519 private key"):
        open_writer(folder, signing_key=tmp_path / "key")


def test_the_writer_imports_nothing_heavy():
    code = "import sys, turnspan._deliver.journal.writer; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not loaded & {"sqlite3", "cryptography", "argparse", "turnspan._offline.journal.reader"}


@posix
@pytest.mark.parametrize("room", [0, 3000])
def test_verify_knows_of_a_disk_that_was_full_to_the_end(folder, command, tmp_path, room):
    child = python(
        """
import resource
sink = open_writer(sys.argv[1])
resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[2]),) * 2)
for entry in Story().turn().turn().end().entries:
    sink.write(entry)
sink.close(5)
""",
        folder,
        room,
        stderr=subprocess.PIPE,
    )
    assert "is incomplete" in child.communicate(timeout=60)[1]
    checked = command("verify")
    assert checked.status == 1 and "INCOMPLETE" in checked.out and "Intact" not in checked.out
    as_json = command("verify", "--checkpoint", "--json").json
    assert (as_json["intact"], as_json["problems"], len(as_json["head"])) == (False, [], 64)
    assert independent.verify(folder) and independent.has_losses(folder)

    record(folder, Story().turn().end())
    assert command("report", "--output", tmp_path / "report.html").status == 1
    assert "records were lost in 1 place" in (tmp_path / "report.html").read_text()
