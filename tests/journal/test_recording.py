"""From a real client to the journal, and from there to a backend."""

import json

import pytest
from google.protobuf.json_format import MessageToDict
from journal import independent
from journal.forgery import make_keys, rechain, records_of, relink, segments, turn_record, unseal
from journal.handmade import Story, record
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from support import programs
from support.loops import native_loop
from support.model import Model
from support.otlp import Receiver
from support.wire import call

import turnspan
from turnspan._deliver.otlp import batches
from turnspan._model import names
from turnspan._model.entries import Event
from turnspan._model.recorded import Evaluation
from turnspan._offline.export import journal_sender
from turnspan._offline.journal.reader import Journal

TEMPLATE = "You handle refunds for {shop}."
KEY = "sk-proj-" + "a1B2" * 12
RESULT = f"订单 7 已发货, signed with {KEY}. " + "A long history. " * 2000 + "The very end."


def run_an_agent():
    ledger = {"refunded": []}

    @turnspan.tool(version="2", requires=["orders:read"])
    def lookup(order):
        return RESULT

    @turnspan.tool(requires=["orders:write"])
    def refund(order):
        ledger["refunded"].append(order)
        raise ValueError("the bank is closed")

    @turnspan.agent(prompt=TEMPLATE, permissions=["orders:read"], state=lambda: ledger)
    def support():
        model = Model(call("lookup", "Check first.", order="7"), call("refund", order="7"), "Try tomorrow.")
        answer = native_loop(model.client(), {"lookup": lookup, "refund": refund}, seed=11, temperature=0.5)
        turnspan.score("refunded", False)
        return answer

    with turnspan.context(conversation_id="c-1"):
        support()


@pytest.fixture
def backend(receiver, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.url)
    return receiver


def record_a_run(folder, **settings):
    turnspan.instrument(journal=folder, **settings)
    run_an_agent()
    turnspan.uninstrument()


def test_an_unsampled_run_is_kept_whole_with_what_reproducing_it_needs(folder, backend, monkeypatch, command):
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "always_off")
    record_a_run(folder)
    assert backend.spans() == [] and command("verify").status == 0 and independent.verify(folder)
    run = command("show", "--json").json
    first, second, _ = run["turns"]
    digest = first["attributes"][names.OBSERVATION_SHA256]
    stored = command("show", "--hash", digest, "--json").json["text"]
    assert stored.startswith("订单 7") and stored.endswith("A long history. " * 2000 + "The very end.")
    written = segments(folder)[0].read_text()
    assert written.count("The very end.") == 1 and KEY not in written
    assert run["prompts"] == {first["attributes"][names.PROMPT_HASH]: TEMPLATE}
    chat, tool = (span["attributes"] for span in first["calls"])
    assert (chat[names.SEED], chat[names.TEMPERATURE], chat[names.RESPONSE_MODEL]) == (11, 0.5, "gpt-4o")
    assert tool[names.TOOL_VERSION] == "2" and "openai" in run["process"]["dependencies"]
    assert second["state_changes"] == [{"path": "refunded[0]", "after": "7"}]
    assert [hit["turn"] for hit in command("search", "--flag", "missing_permission", "--json").json] == [2]
    assert "refunded 0/1 passed" in command("stats", "--by", "prompt").out


def test_content_that_is_switched_off_is_not_in_the_folder(folder, command):
    record_a_run(folder, content="none")
    assert command("search", "--json", "发货").json == [] and command("verify").status == 0
    assert "none was recorded" in command("show", "--full").out
    stored = b"".join(path.read_bytes() for path in folder.iterdir()).lower()
    assert not [text for text in (b"very end", b"check first", b"tomorrow", b"shop}") if text in stored]


def test_a_program_leaves_a_signed_and_closed_journal(tmp_path):
    private, public = make_keys(tmp_path)
    source = """
        import turnspan
        turnspan.instrument()
        turnspan.agent(lambda: turnspan.llm(lambda prompt: "Final Answer: 4")("2+2?"))()
    """
    programs.python(programs.write("agent.py", source), env={"TURNSPAN_SIGNING_KEY": str(private)})
    checked = programs.turnspan("verify", "--public-key", str(public))
    assert (checked.returncode, checked.stdout[:15]) == (0, "Intact: 1 turn,")


def comparable(spans):
    keys = ("name", "trace_id", "parent_id", "start", "end", "failed", "status", "attributes", "events")
    return {span.span_id: [getattr(span, key) for key in (*keys, "resource")] for span in spans}


def test_export_sends_exactly_what_was_sent_live(folder, backend, command):
    record_a_run(folder)
    live = comparable(backend.spans())
    backend.bodies.clear()
    assert (command("export").out, backend.bodies) == ("Nothing new to send.\n", [])
    for words in (["last"], ["--again"]):
        backend.bodies.clear()
        assert command("export", *words).status == 0
        assert comparable(backend.spans()) == live


def test_export_delivers_a_run_that_the_backend_was_down_for(folder, backend, command):
    backend.status = 500
    record_a_run(folder)
    refused = command("export")
    assert (refused.status, backend.spans()) == (1, []) and "did not take" in refused.err
    backend.status = 200
    assert command("export", "--json").json == {"spans": 9, "damaged_records": 0, "complete": True}
    (run,) = backend.spans().runs
    assert [len(turn.children) for turn in run.under("turn")] == [2, 2, 1]


def test_export_goes_on_where_each_endpoint_stopped(folder, backend, command, monkeypatch):
    record(folder, *(Story().turn().turn().turn().end() for _ in range(3)))
    monkeypatch.setattr(journal_sender, "_RECORDS_AT_ONCE", 3)
    split = batches.split

    def fail_the_fourth(spans):
        backend.status = 500 if len(backend.bodies) == 3 else 200
        return split(spans)

    with monkeypatch.context() as patch:
        patch.setattr(batches, "split", fail_the_fourth)
        assert command("export").status == 1
    assert len(backend.spans()) == 16
    backend.status = 200
    assert command("export", "--json").json["spans"] == 14
    assert len(backend.spans()) == 30  # decoding refuses a span that came twice

    other = Receiver()
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", other.url)
    assert command("export", "--json").json["spans"] == 30
    other.close()
    (folder / "exported.json").write_text("{")
    assert "--again" in command("export").err


def test_export_leaves_out_what_was_edited_and_says_so(folder, backend, command):
    (path,) = segments(record(folder, Story().turn("honest").turn(thought="fine").turn().end()))
    path.write_bytes(path.read_bytes().replace(b'"fine"', b'"forged"'))
    printed = command("export")
    assert printed.status == 1 and "1 damaged record" in printed.err
    assert [turn[names.TURN_INDEX] for turn in backend.spans().turns] == [1, 3]


def test_export_needs_an_endpoint(folder, command):
    printed = command("export")
    assert printed.status == 2 and "OTEL_EXPORTER_OTLP_ENDPOINT" in printed.err


def test_a_later_verdict_is_exported_under_the_judged_turn(folder, backend, command):
    story = Story().turn().turn().end()
    record(folder, story)
    command("export")
    turn = story.entries[2].spans[0]
    verdict = {names.EVALUATION_NAME: "follows", names.EVALUATION_LABEL: "fail"}
    event = Event(names.EVALUATION_EVENT, turn.end + 10**15, verdict)
    with Journal(folder) as journal:
        journal.add_evaluations([Evaluation(story.id, 2, turn.trace_id, turn.span_id, event)])
    assert command("export").out == "Sent 1 span.\n"
    (span,) = [span for span in backend.spans() if span.events]
    assert (span.events, span.parent[names.TURN_INDEX]) == ([("gen_ai.evaluation.result", verdict)], 2)
    assert abs(span.end - turn.end) < 1000 and span.resource == span.parent.resource


def as_tempo(backend):
    requests = map(ExportTraceServiceRequest.FromString, backend.bodies)
    return {"batches": [group for request in requests for group in MessageToDict(request)["resourceSpans"]]}


def as_jaeger(backend):
    def tag(key, value):
        return {"key": key, "value": json.dumps(value) if isinstance(value, list) else value}

    spans = [
        {"spanID": span.span_id, "tags": [tag(*pair) for pair in span.attributes.items()]}
        for span in backend.spans()
    ]
    return {"data": [{"spans": spans}]}


@pytest.mark.parametrize(("form", "encoding"), [(as_tempo, "utf-8-sig"), (as_jaeger, "utf-16")])
def test_the_backends_copy_and_the_journal_check_each_other(
    folder, backend, command, tmp_path, form, encoding
):
    record_a_run(folder)
    saved, text = tmp_path / "trace.json", json.dumps(form(backend), ensure_ascii=False, indent=1)

    def problems(trace=text):
        saved.write_text(trace + "\n\n", encoding=encoding, newline="\r\n")
        found = command("verify", "--trace", saved, "--json").json["problems"]
        return [(problem["turn"], problem["message"].replace(str(saved), "")) for problem in found]

    assert problems() == []
    assert "matches the saved trace in 3 turns" in command("verify", "--trace", saved).out
    assert problems(text.replace("已发货", "已退款")) == [(1, "it differs from  in react.observation.text")]
    assert [turn for turn, _ in problems(text.replace("orders:write", "orders:read"))] == [2]

    (path,) = segments(folder)
    original, records = path.read_bytes(), records_of(path)
    del turn_record(records, 2)["spans"][0]["attributes"]["react.flag.missing_permission"]
    rechain(path, relink(records))
    assert command("verify").status == 0
    assert problems() == [(2, "it differs from  in react.chain.hash, react.flag.missing_permission")]

    path.write_bytes(original)
    unseal(path, turn_record(records, 2)["seq"])
    assert command("verify").status == 0
    assert problems() == [(3, " has a turn that the journal lacks")]


def test_a_trace_that_lacks_turns_confirms_only_the_rest(folder, command, tmp_path):
    story = Story().turn().turn().end()
    record(folder, story)
    tags = [{"key": key, "value": str(value)} for key, value in story.entries[1].spans[0].attributes.items()]
    (tmp_path / "trace.json").write_text(json.dumps([{"spanID": "1", "tags": tags}]))
    printed = command("verify", "--trace", tmp_path / "trace.json")
    assert printed.status == 0 and "lacks 1 turn" in printed.out and "in 1 turn." in printed.out


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not JSON"),
        (b"\xff\x00\xfe", "not a trace"),
        (b'{"data": []}', "nothing to compare"),
        (None, "cannot read"),
    ],
)
def test_a_file_that_is_no_trace_proves_nothing(folder, command, tmp_path, content, cause):
    record(folder, Story().turn().end())
    if content is not None:
        (tmp_path / "trace.json").write_bytes(content)
    printed = command("verify", "--trace", tmp_path / "trace.json")
    assert printed.status == 2 and cause in printed.err
