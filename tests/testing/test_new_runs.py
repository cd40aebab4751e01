"""The runs of a live replay: in the journal with their originals' ids, and nowhere else."""

import json
import os
import shutil
from pathlib import Path

import pytest
from support import programs, signed
from support.model import Model
from support.wire import call

from turnspan import testing
from turnspan._offline.journal.reader import Journal
from turnspan._offline.replay.new_runs import NewRuns

SCRIPT = """\
import json, os, turnspan
from openai import OpenAI

client = OpenAI(base_url=os.environ["MODEL_URL"], api_key="unused")

@turnspan.tool
def lookup(order):
    return "shipped by pigeon"

@turnspan.agent
def clerk(question):
    messages = [{"role": "system", "content": os.environ.get("PROMPT", "Look it up.")}]
    messages.append({"role": "user", "content": question})
    while True:
        message = client.chat.completions.create(model="gpt-4o", messages=messages).choices[0].message
        if not message.tool_calls:
            return message.content
        messages.append(message)
        for call in message.tool_calls:
            result = lookup(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})

@turnspan.agent
def desk(question):
    client.chat.completions.create(model="gpt-4o", messages=[{"role": "user", "content": question}])
    return clerk(question)

if __name__ == "__main__":
    with turnspan.context(user_id="ann", conversation_id="chat"):
        desk("Where is my parcel?")
"""
OWN_PROVIDERS = """\
from opentelemetry import metrics, trace
from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

trace.set_tracer_provider(provider := TracerProvider())
provider.add_span_processor(SimpleSpanProcessor(OTLPSpanExporter()))
metrics.set_meter_provider(MeterProvider([PeriodicExportingMetricReader(OTLPMetricExporter())]))
"""
OWN_TELEMETRY = """\
from opentelemetry import metrics, trace
turnspan.instrument(journal="own")

def clerk(question, clerk=clerk):
    with trace.get_tracer("framework").start_as_current_span("step"):
        metrics.get_meter("framework").create_counter("steps").add(1)
        metrics.get_meter("framework").create_histogram("tokens").record(7)
        turnspan.score("good", True, run=turnspan.current_turn().run_id)
        return clerk(question)

if __name__"""


def decide(request):
    first, last = request["messages"][0], request["messages"][-1]
    if first["role"] == "user" or last["role"] == "tool":
        return "On its way."
    return call("lookup", order="8" if "wrong" in first["content"] else "7")


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recorded")
    programs.write(folder / "agent.py", SCRIPT)
    with Model(decide=decide) as model:
        variables = {"MODEL_URL": model.url, "TURNSPAN_JOURNAL": ".turnspan"}
        assert programs.turnspan("run", "agent.py", cwd=folder, env=variables).returncode == 0
        yield folder, model.url


@pytest.fixture
def original(recorded, monkeypatch):
    """The id of the outer run, whose journal and program are in the working directory."""
    shutil.copytree(recorded[0], ".", dirs_exist_ok=True)
    monkeypatch.setenv("MODEL_URL", recorded[1])
    with Journal(Path(".turnspan")) as journal:
        return journal.find("last")


def try_again(*options, prompt="Be brief.", **variables):
    return programs.turnspan(
        "replay", "last", "--live", *options, "agent.py", env={"PROMPT": prompt, **variables}
    )


def new_runs(original):
    """The new outer run and its nested one."""
    with Journal(Path(".turnspan")) as journal:
        (outer,) = map(journal.run, journal.retests_of(original))
        return outer, *journal.nested_in(outer)


def stored():
    return {path: path.read_text() for path in Path(".turnspan").glob("*.jsonl")}


def test_new_runs_are_recorded_and_seen_only_when_named(original):
    commands = ["runs", "stats", "profile", "audit", "search parcel", "show --conversation chat"]
    before = [programs.turnspan(*command.split()).stdout for command in commands]
    done = try_again(prompt="Look up the wrong one.")
    assert done.returncode == 1, done.stderr
    outer, inner = new_runs(original)
    assert done.stderr.endswith(f"turnspan diff {original[:8]} {outer.id[:8]}\n")
    with Journal(Path(".turnspan")) as journal:
        assert [outer.replay_of, inner.replay_of] == journal.with_nested([original])
        assert journal.find("last") == original
    assert (outer.outcome, inner.outcome) == ("cancelled", "cancelled")
    after = [programs.turnspan(*command.split()).stdout for command in commands]
    assert after[:-1] == before[:-1]
    assert [line for line in after[-1].splitlines() if "retested as" not in line] == before[-1].splitlines()
    assert programs.turnspan("verify").returncode == 0

    assert json.loads(programs.turnspan("show", original, "--json").stdout)["retests"] == [outer.id]
    assert original in programs.turnspan("show", outer.id).stdout
    assert f"a retest of {original[:8]}" in programs.turnspan("diff", original, outer.id).stdout
    programs.turnspan("report", "-o", "all.html")
    assert outer.id not in Path("all.html").read_text()
    both = programs.turnspan("report", original, outer.id, "-o", "both.html")
    assert "1 of the journal's 2 runs and 1 retest" in both.stdout + both.stderr
    assert f'A retest of run <a href="#run-{original}">' in Path("both.html").read_text()


@pytest.mark.parametrize("providers", ["", OWN_PROVIDERS], ids=["ours", "the application's"])
def test_no_backend_gets_anything_of_them(original, receiver, providers):
    programs.write("agent.py", providers + SCRIPT.replace("if __name__", OWN_TELEMETRY))
    done = try_again(**receiver.environment)
    assert done.returncode == 0, done.stderr
    assert receiver.bodies + receiver.metric_bodies == []
    assert not Path("own").exists()

    outer, inner = new_runs(original)
    assert programs.turnspan("score", outer.id, "good=true", env=receiver.environment).returncode == 0
    programs.python(
        "-c", f"import turnspan; turnspan.score('x', 1, run='{inner.id}')", env=receiver.environment
    )
    assert "Left out" in programs.turnspan("export", outer.id, env=receiver.environment).stderr
    assert receiver.bodies == []
    assert programs.turnspan("export", env=receiver.environment).returncode == 0
    assert {span["react.run.id"] for span in receiver.spans()} == {outer.replay_of, inner.replay_of}


@pytest.mark.parametrize("providers", ["", OWN_PROVIDERS], ids=["ours", "the application's"])
def test_a_retest_records_each_try_for_no_backend_and_no_later_retest(original, receiver, providers):
    programs.write("agent.py", providers + SCRIPT.replace("if __name__", OWN_TELEMETRY))
    for _ in range(2):
        variables = {"PROMPT": "Be brief.", **receiver.environment}
        done = programs.turnspan("retest", "agent:desk", "--repeat", "2", env=variables)
        assert done.returncode == 0, done.stdout + done.stderr
        assert "Trying 1 run," in done.stderr
    with Journal(Path(".turnspan")) as journal:
        assert [len(journal.retests_of(each)) for each in journal.with_nested([original])] == [4, 4]
    assert receiver.bodies + receiver.metric_bodies == []
    assert not Path("own").exists()
    assert programs.turnspan("verify").returncode == 0


def test_a_stopped_run_with_no_wrapped_agent_is_recorded(original):
    script = SCRIPT.replace("@turnspan.agent\n", "").replace('    desk("', '    clerk("')
    programs.write("agent.py", script)
    programs.turnspan("run", "agent.py")
    assert try_again(prompt="Look up the wrong one.").returncode == 1
    with Journal(Path(".turnspan")) as journal:
        (new,) = new_runs(journal.find("last"))
    assert (new.outcome, len(new.turns)) == ("unfinished", 1)
    assert programs.turnspan("verify").returncode == 0


def test_replies_from_the_record_keep_their_price(original):
    assert try_again(prompt="Look it up.").returncode == 0
    found = json.loads(programs.turnspan("diff", original, new_runs(original)[0].id, "--json").stdout)
    assert found["same"]
    assert found["a"]["cost_usd"] == found["b"]["cost_usd"] > 0


@pytest.mark.parametrize(
    ("variables", "hidden"),
    [
        ({"TURNSPAN_CONTENT": "none"}, ["parcel", "pigeon", "hunter2", "On its way"]),
        ({"TURNSPAN_REDACT_PATTERNS": "hunter2"}, ["hunter2"]),
    ],
)
def test_the_content_and_redaction_settings_hold(original, variables, hidden):
    before = stored()
    done = try_again(prompt="Say hunter2.", **variables)
    assert done.returncode == 0, done.stderr
    (added,) = (text for path, text in stored().items() if path not in before)
    assert [word for word in hidden if word in added] == []
    outer, inner = new_runs(original)
    assert (outer.whole, inner.whole, len(inner.turns)) == (True, True, 2)
    assert programs.turnspan("verify").returncode == 0
    assert programs.turnspan("show", inner.id).returncode == 0


def test_a_signed_journal_needs_its_own_key_and_still_verifies(original):
    shutil.rmtree(".turnspan")
    signed.environment()
    Path("key.pem").rename("other.pem")
    variables = signed.environment()
    programs.turnspan("run", "agent.py", env=variables)
    before = stored()
    for key in ("", "other.pem"):
        refused = try_again(TURNSPAN_SIGNING_KEY=key)
        assert refused.returncode == 2
        assert "this journal is signed" in refused.stderr
    assert stored() == before
    assert try_again(**variables).returncode == 0
    assert len(stored()) == len(before) + 1
    signed.assert_verifies()


def test_a_read_only_journal_gets_a_warning(original, monkeypatch):
    warnings = []
    with Journal(Path(".turnspan")) as journal:
        monkeypatch.setattr(os, "access", lambda *_: False)  # root may write anywhere
        NewRuns(journal, None, warnings.append).close()
    assert warnings == ["the journal in .turnspan is read-only, so the new runs will not be recorded."]


def test_of_several_folders_the_first_gets_them(original):
    Path(".turnspan").rename("second")
    programs.turnspan("run", "agent.py")
    words = ("replay", original, "--live", "--journal", ".turnspan", "--journal", "second", "agent.py")
    assert programs.turnspan(*words).returncode == 0
    assert new_runs(original)[0].replay_of == original
    assert len(list(Path("second").glob("*.jsonl"))) == 1


def test_a_live_replay_in_a_test_leaves_its_journal_as_it_was(original, monkeypatch):
    before, program = stored(), {"__name__": "agent"}
    monkeypatch.setenv("PROMPT", "Be brief.")
    with testing.replay(original, live=True):
        exec(SCRIPT, program)
        assert program["desk"]("Where is my parcel?") == "On its way."
    assert stored() == before
