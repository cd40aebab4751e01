"""An erasure reaches every file beside the segments, and the commands that use them carry on."""

import hashlib
import json
import shutil
import sqlite3
from pathlib import Path

import pytest
from journal.handmade import Story, open_writer, record
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from support import programs

from turnspan._base.errors import UsageError
from turnspan._deliver.journal import codec, late_scores, layout
from turnspan._deliver.otlp import undelivered
from turnspan._deliver.otlp.client import OtlpClient
from turnspan._model import names
from turnspan._model.entries import Event
from turnspan._model.recorded import Evaluation
from turnspan._offline import cli
from turnspan._offline.export import journal_sender
from turnspan._offline.journal import undelivered_erasure
from turnspan._offline.journal.reader import Journal

WORD = "quetzal"
USER, CONVERSATION = ("--user", "ann-17"), ("--conversation", "chat-17")


def holders(folder, *words):
    """The files that hold any of these words, or the hash of one."""
    forms = [word.encode() for word in words]
    forms += [hashlib.sha256(form).hexdigest()[:16].encode() for form in forms]
    files = filter(lambda path: path.is_file(), folder.rglob("*"))
    return [path.name for path in files if any(form in path.read_bytes() for form in forms)]


@pytest.fixture
def backend(receiver, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.url)
    return receiver


@pytest.fixture
def waiting(folder):
    """Two people's spans under one request, a file for each span and one for them all, and no journal."""
    exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    span = provider.get_tracer("shop").start_as_current_span
    hers = {names.RUN_ID: "a" * 32, names.USER_ID: "ann-17", names.CONVERSATION_ID: "chat-17"}
    with span(f"POST /{WORD}", attributes={names.USER_ID: "ann-17"}):
        with span("her run", attributes=hers), span(WORD, attributes={names.RUN_ID: "a" * 32}), span(WORD):
            pass
        with span("his run", attributes={names.RUN_ID: "b" * 32, names.USER_ID: "bob"}), span("his query"):
            pass
    with span("nested", attributes={names.RUN_ID: "c" * 32, names.RUN_PARENT_ID: "a" * 32}), span(WORD):
        pass
    with span("health check"):
        pass
    spans = exporter.get_finished_spans()
    for batch in (spans, *([each] for each in spans)):
        undelivered.UndeliveredSpans(folder).keep(batch)
    whole = max(undelivered.waiting_files(folder), key=lambda path: path.stat().st_size)
    whole.with_name(f"{whole.stem}-01.otlp.part").write_bytes(whole.read_bytes())
    whole.with_name(f"{whole.stem}-02.otlp.part").write_bytes(whole.read_bytes()[:-3])


def check_only_hers_went(folder, command, backend):
    assert holders(folder, WORD, "ann-17", "chat-17", "a" * 32, "c" * 32) == []
    assert command("export").status == 0
    assert sorted(span.name for span in backend.spans()) == ["health check", "his query", "his run"]


@pytest.mark.parametrize("words", [USER, CONVERSATION, USER + CONVERSATION, ("a" * 32,)])
def test_waiting_spans_go_though_no_journal_knows_the_run(waiting, folder, command, backend, words):
    assert command("erase", *words, "--dry-run").status == 0 and holders(folder, WORD)
    assert command("erase", *words).status == 0
    check_only_hers_went(folder, command, backend)


@pytest.mark.parametrize("writes", range(3))
def test_removing_them_finishes_when_run_again(waiting, folder, command, backend, monkeypatch, writes):
    turns = iter(range(writes))

    def write(*arguments):
        next(turns)
        undelivered.write_whole(*arguments)

    with monkeypatch.context() as patch, pytest.raises(StopIteration):
        patch.setattr(undelivered_erasure, "write_whole", write)
        undelivered_erasure.UndeliveredErasure(folder, users=["ann-17"]).carry_out()
    assert command("erase", "--user", "ann-17").status == 0
    check_only_hers_went(folder, command, backend)


def test_spans_that_are_kept_meanwhile_are_named(waiting, folder):
    whole = max(undelivered.waiting_files(folder), key=lambda path: path.stat().st_size)
    erasure = undelivered_erasure.UndeliveredErasure(folder, users=["ann-17"])
    copy = shutil.copy(whole, whole.with_stem(f"{whole.stem}0"))
    (sentence,) = erasure.carry_out()
    assert copy.name in sentence


def test_a_program_keeps_its_spans_though_an_erasure_takes_its_draft(tmp_path, monkeypatch):
    replace = Path.replace

    def erase_first(draft, target):
        monkeypatch.setattr(Path, "replace", replace)
        draft.unlink()
        return replace(draft, target)

    monkeypatch.setattr(Path, "replace", erase_first)
    undelivered.write_whole(tmp_path / "kept.otlp", b"spans")
    assert (tmp_path / "kept.otlp").read_bytes() == b"spans"


def test_a_damaged_file_of_spans_is_named(waiting, folder, command):
    path = undelivered.waiting_files(folder)[0]
    path.write_bytes(path.read_bytes()[:-3])
    printed = command("erase", "--user", "ann-17")
    assert printed.status == 1 and path.name in printed.out + printed.err


def test_indexes_go_in_above_and_below_and_an_open_reader_carries_on(folder, command, tmp_path):
    hers, his = Story().turn(WORD).end(), Story().turn().end()
    segment = layout.list_segments(record(folder / "host", hers, his))[0]
    shutil.copy(segment.path, folder / f".{segment.path.name}.part")  # as a killed import leaves it
    for each in (tmp_path, folder / "host"):
        Journal(each).close()
    with Journal(folder) as follower:
        builder = sqlite3.connect(tmp_path / layout.INDEX_FILE)
        builder.execute("DELETE FROM runs")
        assert "index.sqlite-journal" in holders(tmp_path, hers.id)
        assert command("erase", hers.id).status == 0
        assert holders(tmp_path, WORD, hers.id) == []
        builder.close()
        record(folder, later := Story().turn().end())
        assert follower.update() and follower.ended() == [his.id, later.id]
    assert holders(tmp_path, WORD, hers.id) == []


def in_one_segment(folder, *stories):
    writer = open_writer(folder)
    for entry in (entry for story in stories for entry in story.entries):
        writer.write(entry)
    writer.close(30)
    return layout.list_segments(folder)[0]


def runs_sent(backend):
    return [span[names.RUN_ID] for span in backend.spans()]


def test_offsets_of_an_earlier_export_stay_right(folder, command, backend):
    hers, sent, due = (Story().turn(text).end() for text in (WORD * 900, "sent", "due"))
    segment, key = (
        in_one_segment(folder, hers, sent, due),
        undelivered.endpoint_key(f"{backend.url}/v1/traces"),
    )
    content = segment.path.read_bytes()
    offset = content.rindex(b"\n", 0, content.index(due.id.encode())) + 1
    stored = {key: {segment.name: offset}, f"{key} ahead": {f"{hers.id} {7:016x}": 1}}
    (folder / layout.EXPORT_FILE).write_text(json.dumps(stored))
    assert command("erase", hers.id).status == 0 and holders(folder, WORD, hers.id) == []
    assert command("export").status == 0 and runs_sent(backend) == [due.id] * 4


def test_an_export_that_an_erasure_overtakes_skips_and_repeats_nothing(folder, command, backend, monkeypatch):
    first, hers, last = (Story().turn(text).end() for text in ("first", WORD * 900, "last"))
    in_one_segment(folder, first, hers, last)
    send_spans, erasures = OtlpClient.send_spans, []

    def send_and_erase(*arguments):
        erasures[:] = erasures or [command("erase", hers.id).status]
        return send_spans(*arguments)

    monkeypatch.setattr(journal_sender, "_RECORDS_AT_ONCE", 2)
    monkeypatch.setattr(OtlpClient, "send_spans", send_and_erase)
    assert command("export").status == 0 and erasures == [0]
    assert command("export").out == "Nothing new to send.\n"
    assert runs_sent(backend) == [first.id] * 4 + [last.id] * 4
    assert holders(folder, WORD, hers.id) == []


def verdict_on(story):
    return Evaluation(story.id, 1, 1, 1, Event("verdict", 1, {names.EVALUATION_EXPLANATION: story.heard}))


def test_a_verdict_that_comes_after_the_erasure_is_not_stored(folder, command):
    record(folder, hers := Story().turn(WORD).end(), his := Story().turn().end())
    with Journal(folder) as journal:
        assert command("erase", hers.id).status == 0
        journal.add_evaluations(map(verdict_on, (hers, his)))
    assert holders(folder, WORD, hers.id) == []
    with Journal(folder) as journal:
        assert len(journal.run(his.id).evaluations) == 1


@pytest.mark.parametrize("kind", ["verdict", "score"])
def test_one_stored_just_as_the_run_goes_says_how_to_remove_it(folder, command, monkeypatch, kind):
    record(folder, hers := Story().turn(WORD).end())
    module, name = (late_scores, "encode") if kind == "score" else (codec, "encode_evaluation")
    encode = getattr(module, name)
    monkeypatch.setattr(module, name, lambda item: (command("erase", hers.id), encode(item))[1])
    if kind == "score":
        assert f"`turnspan erase {hers.id}`" in command("score", hers.id, "good=1").err
    else:
        with Journal(folder) as journal, pytest.raises(UsageError, match=f"`turnspan erase {hers.id}`"):
            journal.add_evaluations([verdict_on(hers)])
    assert command("erase", hers.id).status == 0 and holders(folder, WORD, hers.id) == []


TWO_USERS = """
import turnspan
from opentelemetry import trace
from support.loops import native_loop
from support.model import Model
from support.wire import call

turnspan.instrument()
for user, word in (("ann-17", "quetzal"), ("bob", "heron")):
    with trace.get_tracer("shop").start_as_current_span(f"POST /{word}"), turnspan.context(user_id=user):
        client = Model(call("lookup", order=word), word).client()
        turnspan.agent("support")(lambda: native_loop(client))()
"""


@pytest.mark.parametrize("has_journal", [True, False])
def test_what_a_program_could_not_deliver(tmp_path, backend, has_journal):
    backend.status, folder = 401, tmp_path / ".turnspan"
    env = {"PYTHONPATH": str(Path(__file__).parents[1]), **backend.environment}
    env |= {"TURNSPAN_JOURNAL": str(folder)} if has_journal else {}
    done = programs.python("-c", TWO_USERS, cwd=tmp_path, env=env)
    assert done.returncode == 0 and holders(folder / "undelivered", WORD), done.stderr
    assert cli.main(["erase", *USER, "--journal", str(folder)]) == 0
    assert holders(folder, WORD, "ann-17") == []
    backend.status = 200
    assert cli.main(["export", "--journal", str(folder)]) == 0
    assert len(backend.spans()) == 7 and "POST /heron" in [span.name for span in backend.spans()]
