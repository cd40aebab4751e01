"""An erasure that dies by `kill -9` after any change to the disk harms nothing, and can be finished."""

import itertools
import os
import shutil
import signal
import sys

import pytest
from journal.forgery import make_keys, rechain, records_of, segments
from journal.handmade import Story, open_writer
from opentelemetry.sdk.trace import TracerProvider

from turnspan._deliver.journal.signing import SigningKey
from turnspan._deliver.otlp.undelivered import UndeliveredSpans
from turnspan._model import names
from turnspan._model.hashing import sha256
from turnspan._offline import cli
from turnspan._offline.journal.prune import checkpoint
from turnspan._offline.journal.reader import Journal
from turnspan._offline.journal.verify import verify

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork"),
    pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning"),
]

ILLNESS = "narcolepsy"
SHARED = "Refunds take five working days. " * 10
FILE_CALLS = {"open", "write", "writelines", "flush", "close", "__exit__", "rename", "replace", "unlink"}


def story(user=None, parent=None):
    made = Story()
    if user:
        made.common[names.USER_ID] = user
    if parent:
        made.common[names.RUN_PARENT_ID] = parent.id
    made.root.attributes |= made.common
    return made


def write_segment(writer, *parts):
    for entry in itertools.chain(*parts):
        writer.write(entry)
    writer.close(10)


def turn_into_format_1(path, key):
    records = [
        {name: each[name] for name in each if name not in ("salt", "format")} for each in records_of(path)
    ]
    records[0]["format"] = 1
    rechain(path, records)
    *records, seal = records_of(path)
    rechain(path, [*records, seal | key.sign(seal["prev"], seal["time"])])


def keep_undelivered(folder, *words_by_story):
    tracer = TracerProvider(shutdown_on_exit=False).get_tracer(names.SCOPE)
    spans = [tracer.start_span(words, attributes=each.common) for each, words in words_by_story]
    for span in spans:
        span.end()
    UndeliveredSpans(folder).keep(spans)


def holders_of(words, top):
    files = (path for path in top.rglob("*") if path.is_file())
    return [path for path in files if any(word.encode() in path.read_bytes() for word in words)]


def files_in(top):
    with os.scandir(top) as entries:
        return {each.name: files_in(each) if each.is_dir() else each.stat().st_size for each in entries}


def erase_and_die(top, words, changes):
    """Erase in a child that is killed after that many changes to the files. False if it finished first."""
    if (pid := os.fork()) == 0:
        seen = files_in(top)

        def watch(frame, event, function):
            nonlocal seen, changes
            is_file_call = event == "c_return" and function.__name__ in FILE_CALLS
            if is_file_call and not isinstance(function.__self__, str) and (now := files_in(top)) != seen:
                seen, changes = now, changes - 1
                if changes == 0:
                    os.kill(os.getpid(), signal.SIGKILL)

        status = 70
        try:
            sys.setprofile(watch)
            status = cli.main(["erase", *words, "--journal", str(top)])
        finally:
            os._exit(status)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0


class Tree:
    """Ann's runs and Bob's, in two folders with a copied segment, both formats and undelivered spans."""

    def __init__(self, top, private):
        eu, us, key = top / "eu", top / "us", SigningKey(private)
        old, split = (story("ann@example.com").turn(ILLNESS).turn(SHARED).end() for _ in range(2))
        nested = story(parent=split).turn(f"{ILLNESS} since May. " * 20).end()
        self.anns = [old, split, nested]
        self.bobs = [story("bob").turn(SHARED).turn("a teapot").end() for _ in range(2)]
        write_segment(open_writer(eu, signing_key=private), old.entries, self.bobs[0].entries)
        turn_into_format_1(segments(eu)[0], key)
        writer = open_writer(us, signing_key=private)
        write_segment(writer, split.entries[:2])
        write_segment(writer, nested.entries, split.entries[2:], self.bobs[1].entries)
        shutil.copy(segments(us)[-1], eu)
        keep_undelivered(us, (nested, ILLNESS), (self.bobs[1], "Bob's undelivered span"))
        self.head = checkpoint(eu, verify(top), private)
        self.traces = ["ann@example.com", ILLNESS, sha256(ILLNESS), *(each.id for each in self.anns)]

    def bobs_runs(self, top):
        with Journal(top) as journal:
            return [journal.run(each.id) for each in self.bobs]


def test_an_erasure_killed_after_each_change_verifies_and_finishes_when_run_again(
    folder, tmp_path, command, monkeypatch
):
    private, public = make_keys(tmp_path)
    monkeypatch.setenv("TURNSPAN_SIGNING_KEY", str(private))
    monkeypatch.setattr(os, "fsync", lambda _: None)  # it is slow, and matters only to a power cut
    tree, words = Tree(folder, private), ["--user", "ann@example.com"]
    bobs = tree.bobs_runs(folder)
    assert command("search", ILLNESS, "--json").json
    assert {path.suffix for path in holders_of([ILLNESS], folder)} == {".jsonl", ".otlp", ".sqlite"}
    original = shutil.copytree(folder, tmp_path / "original")
    places = [path.relative_to(original) for path in original.rglob("*.jsonl")]

    def finish():
        assert command("erase", *words).status == 0
        assert holders_of(tree.traces, folder) == []
        assert holders_of(["Bob's undelivered span"], folder)
        checked = verify(folder, public_keys=[public], heads=[tree.head])
        assert checked.problems == []
        assert sum(each.runs for each in checked.erasures) == len(tree.anns)
        return sum(each.records for each in checked.erasures), [
            (folder / place).read_bytes() for place in places
        ]

    uninterrupted = finish()
    assert tree.bobs_runs(folder) == bobs
    for changes in itertools.count(1):
        shutil.rmtree(folder)
        shutil.copytree(original, folder)
        if not erase_and_die(folder, words, changes):
            break
        assert verify(folder, public_keys=[public], heads=[tree.head]).problems == [], changes
        assert tree.bobs_runs(folder) == bobs, changes
        assert finish() == uninterrupted, changes
    assert changes > 10
