"""`turnspan import`, on the spans that a real client's run exported."""

import gzip
import json
import shutil
import time
from pathlib import Path

import pytest
from journal import independent
from journal.forgery import make_keys
from journal.saved_traces import (
    QueryServer,
    as_jaeger,
    cut_as_tempo_does,
    groups_of,
    in_hex,
    only,
    spans_of,
    value_of,
)
from support.loops import SYSTEM, native_loop
from support.model import Model
from support.wire import call

import turnspan
from turnspan._model import names
from turnspan._model.values import CUT_MARK
from turnspan._offline import cli
from turnspan._offline.journal.importing import documents
from turnspan._offline.journal.reader import Journal

SECRET = "Bearer opensesame"
LONG = "订单已发货。" * 300 + "The parcel is PX-99812345."
FORMS = {
    "tempo": lambda groups: json.dumps({"batches": groups}),
    "tempo v2": lambda groups: json.dumps({"trace": {"resourceSpans": groups}, "metrics": {}}),
    "otlp": lambda groups: json.dumps({"resourceSpans": in_hex(groups)}, indent=2),
    "jaeger": lambda groups: json.dumps(as_jaeger(groups)),
    "jaeger, all text": lambda groups: json.dumps(as_jaeger(groups, typed=False)),
    "jaeger v3": lambda groups: json.dumps({"result": {"resourceSpans": in_hex(groups)}}),
    "collector, sent twice": lambda groups: "".join(
        json.dumps({"resourceSpans": in_hex(only(groups, span.__eq__))}) + "\r\n"
        for span in spans_of(groups) * 2
    ),
}


@pytest.fixture
def native(tmp_path):
    return tmp_path / "native"


@pytest.fixture
def verify_native(native, capsys):
    def run(*words):
        assert cli.main(["verify", "--journal", str(native), *map(str, words)]) == 0
        return capsys.readouterr().out

    return run


@pytest.fixture
def export(receiver, native, monkeypatch):
    """Runs an agent with both a journal and an endpoint, and returns what the endpoint got."""
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.url)

    def run(result="已发货, parcel PX-99812345", **settings):
        turnspan.instrument(journal=native, **settings)

        @turnspan.tool(requires=["orders:read"])
        def lookup(order):
            return result

        @turnspan.tool(requires=["orders:write"])
        def refund(parcel):
            raise ValueError("the bank is closed")

        @turnspan.agent(permissions=["orders:read"])
        def support():
            replies = call("lookup", "Check.", order="7"), call("refund", parcel="PX-99812345"), "Tomorrow."
            answer = native_loop(
                Model(*replies).client(), {"lookup": lookup, "refund": refund}, temperature=1.0
            )
            turnspan.score("refunded", False)
            return answer

        with turnspan.context(conversation_id="007"):
            support()
        turnspan.uninstrument()
        return groups_of(receiver.bodies)

    return run


@pytest.fixture
def save(tmp_path):
    def write(groups, form="tempo"):
        (tmp_path / "trace.json").write_text(FORMS[form](groups))
        return tmp_path / "trace.json"

    return write


def test_stats_gives_an_imported_runs_actions_and_prompt(export, save, command):
    assert command("import", save(export())).status == 0
    errors = {group["name"]: group["errors"] for group in command("stats", "--json").json}
    assert errors == {"(final)": 0, "lookup": 0, "refund": 1}
    assert [group["begins"] for group in command("stats", "--by", "prompt", "--json").json] == [SYSTEM]


def last_run(folder):
    with Journal(folder) as journal:
        return journal.run("last")


def story_of(run):
    """All that a trace can carry of a run."""
    return [
        (
            (span.role, span.name, span.trace_id, span.span_id, span.parent_id, span.error, span.content),
            (span.start // 1000, span.end // 1000, [(event.name, event.attributes) for event in span.events]),
            {
                k: repr(v)
                for k, v in span.attributes.items()
                if not k.startswith(("react.chain.", "react.import."))
            },
        )
        for span in run.spans()
    ]


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.jsonl*")}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_run_that_was_recorded(
    export, save, command, verify_native, folder, native, form
):
    path = save(export(), form)
    assert command("import", path).status == 0
    run = last_run(folder)
    assert story_of(run) == story_of(last_run(native))
    assert (run.imported_from, run.cut_texts, run.whole) == ("trace.json", 0, True)
    before = files_in(folder)
    assert "Nothing new" in command("import", path).out and files_in(folder) == before
    assert "in 3 turns" in verify_native("--trace", path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_encodings_and_gzip_change_nothing(export, tmp_path, command, folder, native, encoding, pack):
    (tmp_path / "saved").write_bytes(pack(json.dumps(export(), ensure_ascii=False).encode(encoding)))
    assert command("import", tmp_path / "saved").status == 0
    assert story_of(last_run(folder)) == story_of(last_run(native))


def test_a_run_recorded_here_is_not_doubled(export, save, command, folder, native):
    path = save(export())
    shutil.copytree(native, folder)
    assert command("import", path, "--json").json["runs"][0]["result"] == "recorded_here"
    assert files_in(folder) == files_in(native)


def test_the_original_outranks_a_copy_that_came_first(export, save, command, folder, native):
    saved = save(export())
    time.sleep(1)  # the older segment is the original, and a segment's name gives its second
    command("import", saved)
    for path in native.glob("*.jsonl"):
        shutil.copy(path, folder)
    assert last_run(folder).imported_from is None and len(last_run(folder).turns) == 3


@pytest.mark.parametrize("absent", [("run", 3), ("run", 1), (2,), ("run", 1, 2, 3)])
def test_a_partial_trace_is_completed_by_a_later_import(export, save, command, folder, native, absent):
    groups = export()

    def has_arrived(span):
        is_run = value_of(span, names.OPERATION) == "invoke_agent"
        return ("run" if is_run else value_of(span, names.TURN_INDEX)) not in absent

    assert "partial" in command("import", save(only(groups, has_arrived))).out
    assert [turn.index for turn in last_run(folder).turns] == [n for n in (1, 2, 3) if n not in absent]
    assert command("show", "last").status == command("verify").status == 0
    assert "Nothing new" in command("import", save(only(groups, has_arrived))).out

    (result,) = command("import", save(groups), "--json").json["runs"]
    assert (result["result"], result["turns"], result["partial"]) == ("extended", 3, False)
    assert story_of(last_run(folder)) == story_of(last_run(native)) and not last_run(folder).pending
    assert command("verify").status == 0


@pytest.mark.parametrize("cut", [list, cut_as_tempo_does])
def test_cut_text_is_marked_and_accuses_nobody(export, save, command, folder, tmp_path, cut):
    printed = command("import", save(cut(export(LONG))))
    run = last_run(folder)
    observation, result = run.turns[0].span.content[names.OBSERVATION], run.turns[0].actions[0].result
    if cut is list:  # the tool's span had room for all of it
        assert (run.cut_texts, observation, result) == (0, LONG, LONG)
    else:
        assert run.cut_texts == 3 and "3 texts cut" in printed.out
        for text in (observation, result):
            assert text.endswith(CUT_MARK) and LONG.startswith(text.removesuffix(CUT_MARK))
        assert "ungrounded" not in json.dumps(command("audit", "--json").json[0]["findings"])
    assert (
        command("show", "last", "--full").status == command("report", "-o", tmp_path / "r.html").status == 0
    )


def test_half_a_surrogate_pair_is_marked_as_in_a_recorded_run(export, save, command, folder):
    path = save(export())
    path.write_text(path.read_text().replace("Tomorrow.", r"Tomorrow \ud83d"))
    command("import", path)

    assert last_run(folder).turns[-1].span.content[names.ANSWER] == "Tomorrow \ufffd"


def test_content_that_was_withheld_is_not_taken_for_absent(export, save, command, folder):
    command("import", save(export(content="none")))
    assert last_run(folder).process.content == frozenset()


def test_an_answer_that_alone_was_withheld_is_not_taken_for_absent(export, save, command, folder):
    command("import", save(export(content="thought,action,observation,messages")))
    assert last_run(folder).process.content >= {"action", "observation"}
    assert "answer" not in last_run(folder).process.content


def test_an_imported_run_can_be_reviewed_but_is_no_evidence(export, save, command, folder, native, tmp_path):
    path = save(export())
    command("import", path)
    assert "the bank is closed" in command("show", "last").out
    assert "missing_permission" in command("audit").out
    assert command("diff", "last", "last").status == 0

    verified = command("verify")
    assert verified.status == 0 and "0 turns" in verified.out and "1 imported run" in verified.out
    independent.verify(folder)
    against_itself = command("verify", "--trace", path)
    assert against_itself.status == 1 and "only an imported copy" in against_itself.out
    for journal in (native, folder):
        assert command("verify", "--head", last_run(journal).span.attributes[names.CHAIN_HASH]).status == 1

    (tmp_path / "agent.py").write_text("")
    refused = command("replay", "last", tmp_path / "agent.py")
    assert refused.status == 2 and "imported from trace.json" in refused.err


def test_a_late_score_in_its_own_trace_joins_its_run_once(export, save, command, folder, native):
    groups = export()
    run, said = last_run(native), {"react.score.refunded": {"boolValue": True}}
    said |= {names.OPERATION: {"stringValue": "score"}, names.RUN_ID: {"stringValue": run.id}}
    span = {"traceId": "ASNFZ4mrze8BI0VniavN7w==", "spanId": "ASNFZ4mrze8=", "name": "score refunded"}
    span |= dict.fromkeys(["startTimeUnixNano", "endTimeUnixNano"], str(run.span.end + 10**12))
    span["attributes"] = [{"key": key, "value": value} for key, value in said.items()]
    late = [{"scopeSpans": [{"spans": [span]}]}]
    assert "import the run first" in command("import", save(late)).out and not files_in(folder)
    command("import", save(groups))
    assert last_run(folder).span.attributes["react.score.refunded"] is False
    assert "1 new score" in command("import", save(late)).out
    assert last_run(folder).span.attributes["react.score.refunded"] is True
    assert "Nothing new" in command("import", save(late, "jaeger, all text")).out


def test_a_signed_journal_takes_only_signed_imports(
    export, save, command, folder, native, tmp_path, monkeypatch
):
    private, public = make_keys(tmp_path)
    groups = export()
    monkeypatch.setenv("TURNSPAN_SIGNING_KEY", str(private))
    command("import", save(only(groups, lambda span: value_of(span, names.TURN_INDEX) == 1)))
    assert command("verify", "--public-key", public).status == 0
    monkeypatch.delenv("TURNSPAN_SIGNING_KEY")
    assert "TURNSPAN_SIGNING_KEY" in command("import", save(groups)).err
    monkeypatch.setenv("TURNSPAN_SIGNING_KEY", str(make_keys(tmp_path, "other")[0]))
    assert "other.key did not" in command("import", save(groups)).err
    assert command("verify", "--public-key", public).status == 0


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda text: b"", "is empty"),
        (lambda text: b"<html>", "not JSON"),
        (lambda text: text + b"\n" + text[:-2], "cut short at line 2"),
        (lambda text: gzip.compress(text)[:-9], "damaged gzip"),
        (lambda text: b"[" * 99_000, "too deep"),
        (lambda text: text.replace(b"react.run.id", b"other.id"), "no span that turnspan made"),
        (lambda text: text.replace(b'"spanId": "', b'"spanId": "?', 1), "bad id"),
        (lambda text: text.replace(b'{"intValue": "3"}', b'{"stringValue": "x"}'), "bad value for react."),
        (lambda text: text + b" " * 100_000, "limit"),
        (lambda text: gzip.compress(text + b" " * 100_000), "limit"),
    ],
)
def test_a_bad_file_is_refused_and_changes_nothing(export, save, command, folder, monkeypatch, spoil, cause):
    monkeypatch.setattr(documents, "MOST_BYTES", 100_000)
    path = save(export())
    path.write_bytes(spoil(path.read_bytes()))
    printed = command("import", path)
    assert printed.status == 2 and cause in printed.err and not folder.exists()


def test_a_failed_write_leaves_nothing(export, save, command, folder, monkeypatch):
    def fill_the_disk(source, target):
        Path(target).write_bytes(b"half")
        raise OSError(28, "No space left on device")

    path = save(export())
    monkeypatch.setattr(shutil, "copy", fill_the_disk)
    assert "No space left" in command("import", path).err
    assert [path.name for path in folder.iterdir()] == [".gitignore"]


@pytest.mark.parametrize(("route", "form"), [("/api/traces/", "tempo"), ("/api/v3/traces/", "jaeger v3")])
def test_a_backend_is_asked_with_the_login(export, command, folder, verify_native, route, form):
    groups = export()
    trace = spans_of(in_hex(groups))[0]["traceId"]
    login = ("--header", f"Authorization: {SECRET}")
    with QueryServer() as server:
        server.routes[f"/t{route}{trace}"] = (302, {"Location": "/moved"}, "")
        server.routes["/moved"] = (200, {}, FORMS[form](groups))
        missing = command("import", f"{server.url}/t", trace, "abc", *login)
        assert "has no trace 00000000000000000000000000000abc" in missing.err and not folder.exists()
        assert command("import", f"{server.url}/t/?token=opensesame", trace.upper(), *login).status == 0
        checked = verify_native("--trace", f"{server.url}/t/trace/{trace}", *login)
    assert "in 3 turns" in checked and last_run(folder).imported_from == f"{server.url}/t"
    assert {headers["Authorization"] for _, headers in server.asked} == {SECRET}
    assert not any(b"opensesame" in data for data in files_in(folder).values())


def test_a_login_is_never_printed_or_passed_on(command):
    with QueryServer() as server, QueryServer() as other:
        server.routes[f"/api/traces/{1:032x}"] = (302, {"Location": f"{other.url}/?key=opensesame"}, "")
        server.routes[f"/api/traces/{2:032x}"] = (401, {}, SECRET)
        server.routes[f"/api/v3/traces/{3:032x}"] = (200, {"Content-Type": "text/html"}, SECRET)
        server.routes[f"/api/v3/traces/{4:032x}"] = (500, {}, SECRET)
        server.routes[f"/api/traces/{5:032x}"] = (422, {}, SECRET)
        url = server.url.replace("//", "//me:opensesame@")
        for words, cause in [
            ((1, "--header", f"X-Key: {SECRET}"), "redirects to"),
            ((2,), "refused the login"),
            ((3,), "web page"),
            ((4,), "has no trace"),
            ((5,), "max_bytes_per_trace"),
            ((), "name a trace"),
            ((1, "--header", SECRET), "in quotes"),
            ((1, "--header", f"X-Key: {SECRET}\nX-Other: 1"), "one line"),
            (("opensesame",), "hex digits"),
        ]:
            printed = command("import", url, *words)
            assert printed.status == 2 and cause in printed.err and "opensesame" not in printed.err
    assert other.asked == []


def test_it_is_not_sent_back_and_differs_in_nothing_from_its_original(
    export, save, command, folder, native, receiver
):
    command("import", save(export()))
    receiver.bodies.clear()
    assert "Left out the imported runs" in command("export").err
    assert receiver.spans() == []

    imported = last_run(folder).id
    export()
    compared = command("diff", imported, "last", "--journal", native)
    assert "package" not in compared.out and "API" not in compared.out
    assert imported[:8] in compared.out
