"""What the report says. tests/browser/ checks how it behaves and looks."""

import json
import os
import re
import stat

import pytest
from browser import scenes
from journal import forgery
from journal.handmade import SECOND, Story, record
from review.reporting import JOURNAL, REPORT, command, report
from support.loops import native_loop
from support.model import Model
from support.wire import Say, call

import turnspan
from turnspan._model import names
from turnspan._offline.journal.verify import verify


def run_ids():
    return re.findall(r'<article class="run" id="run-(\w+)"', REPORT.read_text(encoding="utf-8"))


def test_it_tells_each_turn_and_whether_it_was_allowed():
    scenes.support_desk(JOURNAL)
    said = re.sub(r"(?<=version 2) [\d.]+ m?s", " TIME", report())
    for expected in (
        "Runs 3 Turns 9 Flagged turns 3 Tokens 6,265 Cost $0.0173",
        "Conversation ticket-8815 User customer-274",
        "Score: resolved failed",
        scenes.PROMPT,
        "User message My grinder (order A-1042) arrived broken.",
        "Flag tool_timeout track_parcel timed out",
        "Error TimeoutError: the carrier did not answer in 1.5 s",
        "Thought The driver's note supports the claim, so a full refund is due. "
        'Action refund version 2 TIME {"order": "A-1042", "amount": 189.0} '
        "Permissions held required payments:refund granted orders:read , payments:refund "
        'Approval approved by duty-manager Observation {"refund": "rf_5521", "amount": 189.0} '
        'State changes Field Before After A-1042.status "delivered" "refunded" A-1042.refunded 0.0 189.0',
        "missing accounts:delete Guard blocked enforce_permissions",
        "1 turn blocked",
        "Context by source Highest at turn 5: 1,296 input tokens.",
        "Answer I am sorry about the grinder.",
    ):
        assert expected in said
    assert said.count("Approval") == said.count("Guard") == 1


def test_bars_and_columns_are_to_scale():
    sizes = [{names.TURN_COST: 0.01}, {}, {names.TURN_COST: 0.04}]
    story = Story()
    for seconds, attributes in zip((1, 3, 4), sizes, strict=True):
        story.turn(seconds=seconds, attributes=attributes)
    record(JOURNAL, story.end())
    assert "Highest at turn 3: $0.0400. Unknown for 1 of 3 turns." in report()
    page = REPORT.read_text(encoding="utf-8")
    bars = re.findall(r'class="is-turn" x="([\d.]+)%" width="([\d.]+)%"', page)
    assert bars == [("0.0", "12.5"), ("12.5", "37.5"), ("50.0", "50.0")]
    assert re.findall(r'<text x="([\d.]+)%" dx="4" y="15">([^<]+)', page)[1] == ("25.0", "2 s")
    assert re.findall(r'height="([\d.]+)"><title>Turn (\d)', page) == [("25.0", "1"), ("100.0", "3")]
    assert "<span>$0.04</span><span>$0.02</span><span>0</span>" in page


def test_an_unknown_cost_is_never_shown_as_a_whole_sum():
    with scenes.recording(JOURNAL):
        native_loop(Model(call("lookup", order="7"), Say("Done.", usage=None)).client())
        native_loop(Model("Done.").client(), model="my-own-model")
    said = report()
    assert "Tokens at least 220 Cost at least $0.000350" in said
    assert "Tokens 110 Cost unknown" in said
    assert "Inferred from the conversation" in said
    assert "Action lookup read from the conversation" in said


def test_parallel_and_unanswered_actions_are_all_shown():
    client = Model(Say(calls=[(None, "first", {"n": 1}), (None, "second", {"n": 2})])).client()
    with scenes.recording(JOURNAL):
        client.chat.completions.create(model="gpt-4o", messages=[{"role": "user", "content": "Go."}])
        turnspan.tool(name="second")(lambda n: "two")(2)
    said = report()
    assert re.search(r'Action second version \w+ [\d.]+ m?s {"n": 2} Observation two', said)
    assert 'Action first asked for; no result was seen {"n": 1}' in said


def test_a_tool_called_before_any_turn_is_shown():
    with scenes.recording(JOURNAL):
        turnspan.agent(lambda: turnspan.tool(name="wipe")(lambda: "wiped")())()
    assert re.search(r"Outside any turn Action wipe .* Observation wiped", report())


def test_content_that_was_not_recorded_is_said_to_be_absent():
    scenes.support_desk(JOURNAL, content="none")
    said = report()
    assert "Not recorded action, answer, messages, observation, state, thought" in said
    assert "Approval approved by duty-manager" in said
    assert "grinder" not in said.lower()


def test_a_run_whose_process_died_is_unfinished():
    record(JOURNAL, Story().turn(attributes={names.TURN_COST: 0.5}))
    said = report()
    assert "No end was recorded." in said
    assert "Cost at least $0.5000" in said


def test_a_huge_text_is_cut_and_says_by_how_much():
    record(JOURNAL, Story().turn("é" * 50_000 + "never shown").end())
    said = report()
    assert "é" * 50_000 + " Cut here. The journal holds 11 more characters." in said
    assert "never shown" not in said


def test_a_named_run_brings_its_nested_runs_and_no_other():
    def ask():
        return native_loop(Model("Done.").client())

    inner = turnspan.agent("inner")(ask)
    middle = turnspan.agent("middle")(lambda: inner())
    with scenes.recording(JOURNAL):
        turnspan.agent("private")(ask)()
        turnspan.agent("outer")(lambda: middle())()
    said = report("last", "last")
    assert "It holds 1 of the journal's 4 runs, chosen by name, with 2 nested runs." in said
    assert "private" not in said
    outer, _, innermost = run_ids()
    assert f"Called by run {outer[:8]} " in said
    assert ", not in this report" in report(innermost)


def test_filters_and_the_limit_are_stated():
    stories = [Story(f"agent{n % 2}", start=(n + 1) * SECOND).turn().end() for n in range(22)]
    record(JOURNAL, *stories)
    assert "It holds the newest 20 of 22 runs in the journal." in report()
    assert run_ids() == [story.id for story in stories[2:]]
    assert "It holds every run in the journal." in report("--limit", 0)
    said = report("--agent", "agent1", "--limit", 2)
    assert "the newest 2 of 11 runs with agent agent1, out of 22 in the journal." in said
    assert run_ids() == [stories[19].id, stories[21].id]


def test_filters_by_user_tag_and_score_are_stated():
    scenes.busy_day(JOURNAL)
    said = report("--user", "customer-3", "--tag", "plan=pro", "--score", "resolved=false")
    assert "with user customer-3 and tag plan=pro and score resolved=false, out of 25" in said
    assert run_ids() == ["03" * 16]


def results(said):
    return re.findall(
        r"(?:chain|Signatures|elsewhere|trace) (passed|partly|failed|inconclusive|not checked)", said
    )


def test_with_nothing_to_check_against_it_claims_only_consistency(tmp_path):
    record(JOURNAL, Story().turn().end(), signing_key=forgery.make_keys(tmp_path)[0])
    said = report()
    assert results(said) == ["passed", "not checked", "not checked", "not checked"]
    assert "nothing else was checked" in said
    assert "but no key was given" in said
    assert "Checks passed Hash chain only" in said


def test_a_key_a_head_and_a_trace_are_each_checked(tmp_path):
    private, public = forgery.make_keys(tmp_path)
    story = Story().turn().end()
    record(JOURNAL, story, signing_key=private)
    turn, trace = story.entries[1].spans[0], tmp_path / "trace.json"
    tags = [{"key": key, "value": value} for key, value in (turn.attributes | turn.content).items()]
    trace.write_text(json.dumps([{"spanID": f"{turn.span_id:016x}", "tags": tags}]))
    head = verify(JOURNAL).heads[0]["hash"]
    said = report("--public-key", public, "--head", head, "--trace", trace)
    assert results(said) == ["passed"] * 4
    assert "trace.json" in said
    assert str(tmp_path) not in said

    other = forgery.make_keys(tmp_path, "other")[1]
    assert results(report("--public-key", other, status=1))[:2] == ["passed", "failed"]
    said = report("--head", "a" * 64, "--public-key", public, status=1)
    assert results(said) == ["passed", "inconclusive", "failed", "not checked"]
    assert "The journal failed a check" in said


def test_an_open_segment_is_not_passed_off_as_signed(tmp_path):
    private, public = forgery.make_keys(tmp_path)
    record(JOURNAL, Story().turn().end(), Story().turn().end(), signing_key=private)
    forgery.unseal(forgery.segments(JOURNAL)[-1], -1)
    said = report("--public-key", public, "--allow-open")
    assert results(said)[1] == "partly"
    assert "anyone could have written it" in said


def test_an_edited_record_fails_its_run_and_is_not_shown(tmp_path, capsys):
    private, public = forgery.make_keys(tmp_path)
    edited, other = Story().turn(thought="Refuse.").turn().end(), Story().turn().end()
    record(JOURNAL, edited, other, signing_key=private)
    report()  # so that the index predates the edit
    path = forgery.segments(JOURNAL)[0]
    path.write_bytes(path.read_bytes().replace(b"Refuse.", b"Permit."))
    said = report("--public-key", public, status=1)
    assert "Verification failed" in capsys.readouterr().err
    assert results(said)[:2] == ["failed", "inconclusive"]
    assert "this record was edited" in said
    assert said.count("Do not rely on what follows") == said.count("Incomplete.") == 1
    assert "Permit." not in said


def test_a_run_with_no_sound_record_does_not_stop_the_report():
    ruined, sound = Story("ruined").turn().end(), Story().turn().end()
    record(JOURNAL, ruined, sound)
    path = forgery.segments(JOURNAL)[0]
    path.write_bytes(path.read_bytes().replace(b"ruined", b"mended"))
    assert "mended" not in report(status=1)
    assert run_ids() == [sound.id]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["ffff"], "no run in journal starts with 'ffff'"),
        (["last", "--agent", "support"], "not both"),
        (["--agent", "nobody"], "no run passes"),
        (["--allow-open"], "goes with --public-key"),
        (["--public-key", "absent.pub"], "absent.pub"),
        (["-o", "."], "is a folder"),
        (["-o", "absent/report.html"], "there is no folder absent"),
        (["-o", "journal/20260101T000000Z-0123456789abcdef-000000.jsonl"], "journal segment"),
    ],
)
def test_a_wrong_call_names_its_cause_and_keeps_the_earlier_report(arguments, cause, capsys):
    record(JOURNAL, Story(run_id="0" * 32).turn().end())
    REPORT.write_text("earlier")
    assert command(*arguments) == 2
    assert cause in capsys.readouterr().err
    assert REPORT.read_text() == "earlier"


@pytest.mark.skipif(os.name != "posix", reason="modes are POSIX's")
def test_the_file_is_as_private_as_the_journal():
    record(JOURNAL, Story().turn().end())
    report()
    assert stat.S_IMODE(REPORT.stat().st_mode) == 0o600


def test_markup_in_any_field_is_escaped(monkeypatch):
    scenes.full_of_markup(JOURNAL, monkeypatch)
    said, page = report().replace('\\"', '"'), REPORT.read_text(encoding="utf-8")
    assert [field for field in scenes.MARKED_FIELDS if scenes.markup(field) not in said] == []
    assert "<img" not in page
    assert page.count("</script>") == page.count("</style>") == 1
    assert r"gnp.\u202eexe \x1b[2J \x00" in said
