"""Scores given by a run's id: from the command line, and from programs with and without `instrument`."""

import json
from pathlib import Path

import pytest
from journal.forgery import make_keys
from support import programs

import turnspan
from turnspan._offline import cli

UNKNOWN = "ab" * 16


@turnspan.agent
def support():
    with turnspan.turn() as turn:
        turn.answer("It has shipped.")
    turnspan.score("resolved", True)
    return turnspan.current_turn().run_id


@pytest.fixture
def run_id():
    """A run in the default journal, whose process has stopped tracing."""
    turnspan.instrument(console=False)
    found = support()
    turnspan.uninstrument()
    return found


@pytest.fixture
def command(capsys):
    def run(*words):
        capsys.readouterr()
        try:
            status = cli.main(words)
        except SystemExit as refusal:
            status = refusal.code
        return status, "".join(capsys.readouterr())

    return run


@pytest.fixture
def backend(receiver, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.url)
    return receiver


def score_spans(spans):
    return [span for span in spans if span.get("gen_ai.operation.name") == "score"]


def test_the_command_scores_a_signed_journal_only_with_its_own_key(command, tmp_path, monkeypatch):
    private, public = make_keys(tmp_path)
    turnspan.instrument(console=False, signing_key=private)
    support()
    turnspan.uninstrument()
    status, said = command("score", "last", "stars=1")
    assert (status, "set TURNSPAN_SIGNING_KEY" in said) == (2, True)
    monkeypatch.setenv("TURNSPAN_SIGNING_KEY", str(make_keys(tmp_path, "other")[0]))
    assert "other.key did not" in command("score", "last", "stars=2")[1]
    assert "stars" not in command("show")[1]

    monkeypatch.setenv("TURNSPAN_SIGNING_KEY", str(private))
    assert command("score", "last", "stars=3")[0] == 0
    assert "stars=3" in command("show")[1]
    assert command("verify", "--public-key", str(public))[0] == 0


@pytest.mark.parametrize("key", [None, "other", "own"])
def test_a_programs_score_is_kept_whatever_its_key(command, tmp_path, monkeypatch, caplog, key):
    keys = {name: make_keys(tmp_path, name)[0] for name in ("own", "other")}
    turnspan.instrument(console=False, signing_key=keys["own"])
    run_id = support()
    turnspan.uninstrument()
    if key:
        monkeypatch.setenv("TURNSPAN_SIGNING_KEY", str(keys[key]))
    turnspan.score("stars", 2, run=run_id)

    assert ("will fail `verify --public-key`" in caplog.text) == (key != "own")
    assert "stars=2" in command("show")[1]


def test_the_command_scores_a_run_in_the_journal(run_id, command):
    assert command("score", "last", "resolved=FAIL", "stars=2")[0] == 0
    printed = json.loads(command("score", run_id[:6], "stars=4.5", "--json")[1])

    assert printed == {"run_id": run_id, "scores": {"stars": 4.5}, "stored": True, "sent": False}
    assert "resolved=false, stars=4.5" in command("show")[1]
    assert command("report", "--output", "page.html")[0] == command("verify")[0] == 0
    assert "stars" in Path("page.html").read_text()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["last", "good=1", "stars"], "is not NAME=VALUE"),
        (["last", "stars=many"], "is not NAME=VALUE"),
        (["last", "stars=nan"], "finite"),
        (["last", "two words=1"], "cannot name a score"),
        (["zz", "stars=1"], "no run in"),
        ([UNKNOWN, "stars=1"], "OTEL_EXPORTER_OTLP_ENDPOINT"),
    ],
)
def test_a_wrong_call_stores_nothing(run_id, command, words, cause):
    before = sorted(Path(".turnspan").glob("*.jsonl"))
    status, printed = command("score", *words)

    assert (status, cause in printed) == (2, True), printed
    assert sorted(Path(".turnspan").glob("*.jsonl")) == before


def test_a_backend_alone_needs_the_whole_id(backend, command):
    assert "32 digits" in command("score", "last", "helpful=false")[1]
    assert command("score", UNKNOWN.upper(), "helpful=false")[0] == 0

    [span] = backend.spans()
    assert span.attributes == {
        "gen_ai.operation.name": "score",
        "react.run.id": UNKNOWN,
        "react.score.helpful": False,
    }
    assert "gen_ai.evaluation.result" in str(span.events) and "fail" in str(span.events)
    assert not Path(".turnspan").exists()


def test_export_sends_the_same_span_under_the_run(run_id, backend, command):
    command("score", "last", "stars=2")
    [first] = backend.spans()
    backend.bodies.clear()
    assert command("export", "--again")[0] == 0

    spans = backend.spans()
    [again], [run] = score_spans(spans), spans.runs
    assert (first.trace_id, first.span_id, again.parent) == (run.trace_id, again.span_id, run)


def test_a_refusal_is_reported_and_the_journal_keeps_the_score(run_id, backend, command):
    backend.status = 401
    status, printed = command("score", "last", "stars=2")

    assert (status, "did not take the score" in printed) == (1, True)
    assert "stars=2.0" in command("show")[1]


@pytest.mark.parametrize("start", ["", "turnspan.instrument(); "])
def test_another_process_scores_the_run(run_id, command, start):
    done = programs.python("-c", f"import turnspan; {start}turnspan.score('resolved', False, run='{run_id}')")

    assert (done.returncode, "turnspan: " in done.stderr) == (0, False), done.stderr
    assert "resolved=false" in command("show")[1]
    assert command("verify")[0] == 0


@pytest.mark.parametrize("start", ["", "turnspan.instrument(); "])
def test_another_process_reaches_the_backend(backend, start):
    programs.python("-c", f"import turnspan; {start}turnspan.score('stars', 3, run='{UNKNOWN}')")

    assert [(span["react.run.id"], span["react.score.stars"]) for span in backend.spans()] == [(UNKNOWN, 3)]


def test_a_score_joins_its_own_runs_trace_and_is_no_run(traced):
    scored = support()
    turnspan.agent(lambda: turnspan.score("stars", 1, run=scored), name="feedback")()

    spans = traced.spans()
    [span] = score_spans(spans)
    assert (span.parent["react.run.id"], span.trace_id) == (scored, span.parent.trace_id)
    assert [run.get("react.score.stars") for run in spans.runs] == [None, None]


def test_within_the_run_the_last_call_wins(traced):
    @turnspan.agent
    def changes_its_mind():
        turnspan.score("stars", 1, run=turnspan.current_turn().run_id)
        turnspan.score("stars", 2)

    changes_its_mind()
    assert [span["react.score.stars"] for span in traced.spans()] == [2]
    assert turnspan.current_turn().run_id is None


@pytest.mark.parametrize(
    ("variables", "is_instrumented", "run", "cause"),
    [
        ({}, False, UNKNOWN, "lacks that run"),
        ({}, False, "last", "32 hex digits"),
        ({}, True, 7, "32 hex digits"),
        ({"TURNSPAN_JOURNAL": "off"}, False, UNKNOWN, "the journal is off"),
        ({"TURNSPAN_JOURNAL": "off"}, True, UNKNOWN, "the journal is off"),
        ({"TURNSPAN_CONTENT": "nonsense"}, False, UNKNOWN, "TURNSPAN_CONTENT"),
    ],
)
def test_a_score_is_never_lost_in_silence(monkeypatch, caplog, variables, is_instrumented, run, cause):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    if is_instrumented:
        turnspan.instrument()
    turnspan.score("stars", 1, run=run)

    assert cause in caplog.text


def test_a_score_that_the_sampler_drops_is_warned_of(backend, monkeypatch, caplog):
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "always_off")
    turnspan.instrument()
    turnspan.score("stars", 1, run=UNKNOWN)

    assert "sampler dropped it" in caplog.text


def test_an_untraced_block_has_no_run_id_and_records_no_score(traced):
    with turnspan.context(trace=False):
        assert support() is None
        turnspan.score("stars", 1, run=UNKNOWN)

    assert traced.spans() == []
