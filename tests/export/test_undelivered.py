"""Spans that the backend did not take are kept on disk, and `turnspan export` sends each of them once."""

import os
import time
from pathlib import Path

import pytest
from opentelemetry import trace
from support import programs

import turnspan
from turnspan._deliver.otlp import delivery, undelivered
from turnspan._offline.cli import main

FOLDER = Path(".turnspan/undelivered")
echo = turnspan.tool("echo")(lambda text: text)
solve = turnspan.agent("solve")(turnspan.llm(lambda prompt: "Answer: 4"))


@pytest.fixture
def backend(receiver, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", f"{receiver.url}/v1/traces")
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "600000")
    monkeypatch.setattr("turnspan._deliver.otlp.client.FIRST_PAUSE", 0.001)
    return receiver


def kept():
    return sorted(FOLDER.glob("*.otlp*"))


def refuse(backend, *texts, status=401):
    backend.status = status
    for text in texts:
        echo(text)
        assert not turnspan.flush()
    backend.status = 200


@pytest.mark.parametrize("journal", [None, True])
def test_export_sends_what_was_refused_and_not_what_arrived(backend, caplog, capsys, journal):
    turnspan.instrument(journal=journal)
    solve("first")
    assert turnspan.flush()
    backend.status = 401
    solve("second")
    trace.get_tracer("web").start_span("GET", attributes={"note": "DB_PASSWORD=Zx81kqP0swordfish"}).end()
    turnspan.uninstrument()

    [path] = kept()
    assert b"swordfish" not in path.read_bytes()
    assert [each.stat().st_mode & 0o777 for each in (path, FOLDER, FOLDER.parent)] == [0o600, 0o700, 0o700]
    command = f"`turnspan export --journal {FOLDER.parent.absolute()}`"
    assert f"4 are kept in {FOLDER.absolute()}, and {command}" in caplog.messages[-1]
    assert (main(["export"]), kept()) == (1, [path])
    backend.status = 200
    capsys.readouterr()
    assert (main(["export"]), main(["export"]), kept()) == (0, 0, [])
    assert capsys.readouterr().out == "Sent 4 spans.\nNothing new to send.\n"
    assert len(backend.spans()) == 7  # decoding refuses a span that came twice


def test_a_run_that_was_sent_by_name_is_not_sent_again(backend):
    turnspan.instrument(journal=True)
    backend.status = 401
    solve("first"), solve("second")
    turnspan.uninstrument()
    backend.status = 200

    assert (main(["export", "last"]), len(backend.spans())) == (0, 3)
    assert (main(["export"]), len(backend.spans()), kept()) == (0, 6, [])


def test_the_journal_supplies_what_could_not_be_kept(backend, monkeypatch, caplog):
    monkeypatch.setattr(undelivered, "MOST_BYTES", 40_000)
    turnspan.instrument(journal=True)
    backend.status = 401
    for _ in range(4):
        solve("?")
        assert not turnspan.flush()
    turnspan.uninstrument()
    backend.status = 200

    assert len(kept()) == 2
    assert "12 spans could not" in caplog.messages[-1] and "it is full" in caplog.messages[-1]
    assert (main(["export"]), len(backend.spans())) == (0, 12)


@pytest.mark.parametrize("is_instrumented", [True, False])
def test_each_late_score_arrives_once_and_whole(backend, is_instrumented):
    turnspan.instrument(journal=True, content="none")
    run_id = turnspan.agent(lambda: turnspan.current_turn().run_id)()
    if not is_instrumented:
        turnspan.uninstrument()
    for backend.status in (200, 401):
        turnspan.score("status", backend.status, run=run_id)
        turnspan.flush()
    turnspan.uninstrument()
    backend.status = 200

    assert main(["export"]) == 0
    assert [span["react.score.status"] for span in backend.spans() if span.role is None] == [200, 401]


def test_nothing_is_written_with_the_journal_off(backend, caplog):
    turnspan.instrument(journal="off")
    refuse(backend, "hi")
    turnspan.uninstrument()

    assert (os.listdir(), "turnspan export" in caplog.text) == ([], False)


def test_a_folder_that_cannot_be_written_is_named(backend, caplog):
    Path(".turnspan").touch()
    turnspan.instrument()
    refuse(backend, "hi")

    assert f"could not be kept in {FOLDER.absolute()}" in caplog.text


def test_what_overflows_the_queue_in_an_outage_is_kept(backend, monkeypatch):
    monkeypatch.setattr(delivery, "QUEUE_BYTES", 50_000)
    turnspan.instrument()
    backend.status = 503
    for _ in range(100):
        echo("word " * 100)
    backend.status = 200
    turnspan.uninstrument()

    assert 0 < len(backend.spans()) < 100
    assert (main(["export"]), len(backend.spans())) == (0, 100)


def test_a_copy_made_before_a_freeze_goes_once_its_spans_arrive(backend, monkeypatch):
    monkeypatch.setenv("AWS_LAMBDA_FUNCTION_NAME", "handler")
    monkeypatch.setattr("turnspan._deliver.destinations._RUN_END_SECONDS", 0.01)
    turnspan.instrument()
    backend.status = 503
    solve("first"), solve("second")
    assert kept()
    backend.status = 200

    assert (turnspan.flush(), kept(), len(backend.spans())) == (True, [], 6)


def test_a_damaged_file_stays_and_does_not_hold_up_the_rest(backend, capsys):
    turnspan.instrument()
    refuse(backend, "a", "b")
    turnspan.uninstrument()
    (damaged := kept()[0]).write_bytes(b"\xff")

    assert (main(["export"]), kept(), len(backend.spans())) == (1, [damaged], 1)
    assert f"{damaged.name} (it is damaged)" in capsys.readouterr().err


def test_only_our_old_files_are_pruned(backend):
    turnspan.instrument()
    refuse(backend, "a")
    (FOLDER / "notes.otlp").touch()
    ours, now = kept()[:1], time.time_ns()

    assert undelivered.older_than(FOLDER.parent, now - 3600 * 10**9) == []
    assert undelivered.older_than(FOLDER.parent, now) == ours


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_processes_that_end_in_an_outage_share_the_folder(backend):
    source = """
        import os, turnspan
        turnspan.instrument()
        echo = turnspan.tool("echo")(lambda text: text)
        echo("before the fork")
        echo(str(os.fork()))
    """
    backend.status = 503
    done = programs.python("-W", "ignore", programs.write("app.py", source))
    backend.status = 200

    assert done.stderr.count("turnspan export --journal") == 2
    assert (main(["export"]), len(backend.spans()), kept()) == (0, 3, [])
