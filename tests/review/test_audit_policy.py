"""`audit --policy` and `report --policy`, over runs that were recorded before the policy."""

import contextlib
import shutil
import sys
from pathlib import Path

import pytest
from review.auditing import audit, command, findings, recording, reports, solve
from support.example_rules import BROKEN, EXAMPLES, FIND, GET, RULES, refund
from support.loops import native_loop, opening, text_loop
from support.model import Model
from support.wire import Say

import turnspan
from turnspan._checks import history
from turnspan._checks.policy_file import read_policy
from turnspan._model import names
from turnspan._offline.audit.policy import breaches_of
from turnspan._offline.journal.reader import Journal

TOOLS = {
    "find_customer": lambda: "Ana pays with visa-1",
    "get_order": lambda order, detail="all": {"state": {"7": "delivered", "8": "lost"}[order]},
    "refund": lambda **given: "refunded",
}
POLICY = ("--policy", "policy.toml")
ONLY_THE_POLICY = (*POLICY, "--tune", "ungrounded=off")


def shop(*replies, question="Yes, refund it."):
    solve(*replies, "Done.", question=question, **TOOLS)


@pytest.fixture(autouse=True)
def fresh_modules():
    yield
    for name in ("own_rules", "policy_rules"):
        sys.modules.pop(name, None)


def write_policy(text, rules=""):
    shutil.copy(EXAMPLES, ".")
    Path("own_rules.py").write_text(rules)
    Path("policy.toml").write_text(text)


@pytest.mark.parametrize("table", ["", "[guard]\n"], ids=["flag", "guard"])
@pytest.mark.parametrize("name", [name for name in RULES if callable(RULES[name]) and name != "calls"])
def test_each_example_rule_finds_afterwards_what_it_flags_live(capsys, name, table):
    def record(**settings):
        shutil.rmtree("journal", ignore_errors=True)
        with recording(**settings):
            shop(FIND, GET, refund())
            shop(*BROKEN[name], question="No." if "confirms" in name else "Yes.")

    def found(*words):
        return [
            (f["turn"], f["rule"], f["reason"])
            for report in reports(capsys, "--tune", "ungrounded=off", *words)
            for f in report["findings"]
        ]

    record(rules=[RULES[name]])
    live = found()
    record()
    write_policy(f'{table}rules = ["policy_rules:{name}"]')
    assert [each[:2] for each in live] == [(len(BROKEN[name]), name)]
    assert (found(), found(*POLICY)) == ([], live)
    assert [report["not_checked"] for report in reports(capsys, *POLICY)] == [{}, {}]


WATCH = """
seen = []
def told(turn):
    actions = [(a.name, a.input, a.observation, a.error) for a in turn.actions]
    return turn.index, turn.outcome, turn.thought, turn.answer, actions
def watch(turn):
    seen.append(repr((told(turn), [told(each) for each in turn.earlier], turn.user_messages)))
"""


def chat(tools=TOOLS):
    both = Say("Both.", [(None, "get_order", {"order": order}) for order in "98"])
    messages = opening("Refund 7.")
    native_loop(Model(GET, both, "Shall I?").client(), tools, messages)
    native_loop(Model(refund(), "Done.").client(), tools, [*messages, {"role": "user", "content": "Yes."}])


def chat_with_wrapped_tools():
    chat({name: turnspan.tool(tool, name=name) for name, tool in TOOLS.items()})


def text():
    model = Model("Thought: Look.\nAction: get[7]", "Hm", "Thought: So.\nAnswer: Lost.")
    text_loop(model.client(), "Observation: lost", "Invalid format. Use Action: or Answer:")


@pytest.mark.parametrize("full_history", [False, True])
@pytest.mark.parametrize("wrap", [turnspan.agent, lambda loop: loop], ids=["wrapped", "inferred"])
@pytest.mark.parametrize("loop", [chat, chat_with_wrapped_tools, text])
def test_a_rule_sees_afterwards_what_it_saw_live(capsys, loop, wrap, full_history):
    write_policy('rules = ["own_rules:watch"]', WATCH)
    with recording(policy="policy.toml", full_history=full_history):
        wrap(loop)()
    seen = sys.modules["own_rules"].seen
    live = sorted(seen)
    seen.clear()
    audit(capsys, *POLICY)
    assert len(live) >= 3
    assert sorted(seen) == live


def test_a_guards_rule_sees_afterwards_each_call_as_it_was_about_to_run(capsys):
    write_policy('[guard]\nrules = ["own_rules:watch"]', WATCH)
    with recording(policy="policy.toml"):
        turnspan.agent(chat_with_wrapped_tools)()
    seen = sys.modules["own_rules"].seen
    live = list(seen)
    seen.clear()
    audit(capsys, *POLICY)
    assert (len(seen), seen) == (4, live)


def test_a_refused_call_stays_refused(capsys):
    write_policy('rules = ["own_rules:watch"]\n[guard]\nallow = ["get_order"]', WATCH)
    with recording(policy="policy.toml"), contextlib.suppress(turnspan.Blocked):
        shop(GET, refund())
    audit(capsys, *POLICY)
    seen = sys.modules["own_rules"].seen
    assert "None, 'Blocked')" in seen[1]
    assert seen[2:] == seen[:2]


def test_permissions_are_held_against_calls_that_had_none(capsys):
    with recording():
        shop(GET, refund())
    write_policy('[tools."ref*"]\nrequires = ["write"]\n[agents.solve]\npermissions = ["read"]')
    (report,) = reports(capsys, *ONLY_THE_POLICY)
    (found,) = report["findings"]
    assert (found["turn"], found["rule"], found["reason"]) == (
        2,
        "missing_permission",
        "refund requires write",
    )
    assert (report["read_from_turn"], audit(capsys, *ONLY_THE_POLICY)[0]) == (2, 1)
    assert findings(capsys, *POLICY, "--tune", "ungrounded=off,missing_permission=off") == []


def test_the_stricter_of_record_and_policy_holds_and_no_grant_is_no_pass(capsys):
    with recording():
        solve(refund(), "Done.", name="narrow", agent={"permissions": ["read"]}, **TOOLS)
        solve(refund(), "Done.", name="unknown", **TOOLS)
    write_policy('[tools.refund]\nrequires = ["write"]\n[agents.narrow]\npermissions = ["write"]')
    narrow, unknown = reports(capsys, *ONLY_THE_POLICY)
    assert [found["rule"] for found in narrow["findings"]] == ["missing_permission"]
    assert (unknown["findings"], list(unknown["not_checked"])) == ([], ["missing_permission"])


def test_a_rule_that_raises_is_not_checked_and_the_others_go_on(capsys):
    with recording():
        shop(refund(amount=501))
    rules = (
        "def faulty(turn):\n    print('here')\n    return {}['x']\nasync def later(turn):\n    return True"
    )
    write_policy(
        'rules = ["own_rules:faulty", "policy_rules:no_refund_over_500"]\nguard.rules = ["own_rules:later"]',
        rules,
    )
    (report,) = reports(capsys, *ONLY_THE_POLICY)
    assert [found["rule"] for found in report["findings"]] == ["no_refund_over_500", "later"]
    assert report["not_checked"] == {"faulty": "the rule raised KeyError at own_rules.py, line 3"}
    assert "Not fully checked for faulty in 1 run: the rule raised KeyError" in audit(capsys, *POLICY)[1]


@pytest.mark.parametrize(
    ("content", "fired", "not_checked"),
    [
        ("action,messages", ["no_refund_over_500"], {"refund_only_what_was_delivered": "observation"}),
        ("action,observation", ["no_refund_over_500"], {"refund_only_what_was_delivered": "messages"}),
        (
            "observation,messages",
            [],
            dict.fromkeys(["refund_only_what_was_delivered", "no_refund_over_500"], "action"),
        ),
    ],
)
def test_a_rule_that_reads_what_was_not_recorded_neither_passes_nor_fires(
    capsys, content, fired, not_checked
):
    with recording(content=content.split(",")):
        shop(GET, refund(amount=501))
    write_policy('rules = ["policy_rules:refund_only_what_was_delivered", "policy_rules:no_refund_over_500"]')
    (report,) = reports(capsys, *ONLY_THE_POLICY)
    assert [found["rule"] for found in report["findings"]] == fired
    assert {rule: why for rule, why in report["not_checked"].items() if rule in RULES} == {
        rule: f"content was not recorded ({kind})" for rule, kind in not_checked.items()
    }


def test_redacted_text_is_no_pass(capsys):
    with recording(redact=["email"]):
        shop(refund(card="ana@example.com"), question="Use bo@example.com")
    write_policy('rules = ["policy_rules:the_card_is_not_made_up"]')
    (report,) = reports(capsys, *ONLY_THE_POLICY)
    assert report["not_checked"] == {"the_card_is_not_made_up": "it read text that was redacted or cut"}


def test_a_record_with_a_part_missing_is_no_pass():
    with recording():
        shop(refund())
    write_policy('rules = ["policy_rules:no_refund_over_500"]')
    with Journal([Path("journal")]) as journal:
        run, policy = journal.run("last"), read_policy("policy.toml")
    run.span.attributes[names.IMPORT_CUT_TEXTS] = 1
    assert "cut or dropped" in breaches_of(run, policy).not_checked["no_refund_over_500"]
    run.whole = False
    assert "lost" in breaches_of(run, policy).not_checked["no_refund_over_500"]


def test_history_past_its_bound_is_no_pass(capsys, monkeypatch):
    with recording():
        shop(refund(), FIND, GET, refund())
    monkeypatch.setattr(history, "MOST_TURNS", 2)
    write_policy('rules = ["policy_rules:at_most_800_in_all"]')
    assert "longer than the history" in reports(capsys, *POLICY)[0]["not_checked"]["at_most_800_in_all"]


@pytest.mark.parametrize("words", [["audit"], ["report", "-o", "page.html"]])
def test_a_wrong_policy_stops_the_command(capsys, words):
    write_policy("[tools.refund]\nwrite = true")
    status, _, error = command(capsys, *words, *POLICY)
    assert (status, "line 2" in error, "Did you mean writes?" in error) == (2, True, True)


def test_the_report_marks_what_the_policy_found_and_could_not_check(capsys):
    with recording():
        shop(refund())
    rules = "def marked(turn):\n    return turn.index == 1 and '<b>no</b>'\ndef faulty(turn):\n    1 / 0"
    write_policy('rules = ["own_rules:marked", "own_rules:faulty"]', rules)
    assert command(capsys, "report", "-o", "page.html", *POLICY)[0] == 0
    page = Path("page.html").read_text()
    assert page.count('data-flags="marked"') == 1
    assert "&lt;b&gt;no&lt;/b&gt; (found afterwards, by policy.toml)" in page
    assert "the rule raised ZeroDivisionError" in page
