"""A run that stops for a person's approval, and the run that takes it up again."""

import json

import pytest
from support import programs
from support.loops import offer, opening
from support.model import Model
from support.wire import Say

import turnspan

CALL_ID = "call_Zk3vQ9xT7mW2pL8rN4sB6dYc"
ASKED = {
    "role": "assistant",
    "tool_calls": [
        {"id": CALL_ID, "type": "function", "function": {"name": "refund", "arguments": '{"order": "7"}'}}
    ],
}


class ApprovalRequired(Exception):
    pass


def send(reply, messages):
    return Model(reply).client().chat.completions.create(model="m", messages=messages, tools=offer("refund"))


def ask_for_refund(call_id=CALL_ID):
    return send(Say(None, [(call_id, "refund", {"order": "7"})]), opening())


def finish(result):
    send("It is refunded.", [*opening(), ASKED, {"role": "tool", "tool_call_id": CALL_ID, "content": result}])


@pytest.mark.parametrize("is_caught", [False, True])
def test_a_pause_is_no_failure(traced, is_caught):
    @turnspan.tool
    def refund(order):
        raise ApprovalRequired

    @turnspan.agent
    def solve():
        ask_for_refund()
        try:
            refund("7")
        except ApprovalRequired:
            if not is_caught:
                raise

    if is_caught:
        solve()
    else:
        with pytest.raises(ApprovalRequired):
            solve()
    spans = traced.spans()
    (run,), (turn,), (tool,) = spans.runs, spans.turns, spans.tools
    said = (run["react.run.outcome"], turn["react.turn.outcome"], tool["react.call.outcome"])
    assert said == ("paused",) * 3
    assert not run.flags and not any("error.type" in span for span in spans)


def test_a_tool_that_is_called_again_after_its_pause_is_the_same_action(traced):
    @turnspan.tool
    def refund(order, is_approved=False):
        if not is_approved:
            raise ApprovalRequired
        return "refunded"

    @turnspan.agent
    def solve():
        ask_for_refund()
        with pytest.raises(ApprovalRequired):
            refund("7")
        finish(refund("7", True))

    solve()
    first, _ = traced.spans().turns
    assert (first["react.turn.outcome"], first["react.observation.text"]) == ("action", "refunded")
    assert "react.action.names" not in first


@pytest.mark.parametrize("wrap", [turnspan.agent, lambda loop: loop], ids=["wrapped", "inferred"])
def test_a_process_that_resumes_works_out_the_same_conversation(traced, wrap):
    for step in (ask_for_refund, lambda: finish("refunded"), lambda: ask_for_refund(CALL_ID[::-1])):
        wrap(step)()
        turnspan.uninstrument()  # as good as another process
        turnspan.instrument()
    first, resumed, other = (run["gen_ai.conversation.id"] for run in traced.final_spans().runs)
    assert first == resumed != other


@pytest.mark.parametrize("way", ["history given", "history loaded", "no agent"])
def test_the_tool_that_a_resumed_run_opens_with_has_its_turn(traced, way):
    turnspan.instrument(journal=".turnspan")

    @turnspan.tool(requires=["orders:write"])
    def refund(order):
        return {"error": "bank declined"}

    def resume(messages=None):
        with turnspan.context(permissions=["orders:read"]):
            finish(json.dumps(refund("7")))

    (resume if way == "no agent" else turnspan.agent(resume))([ASKED] if way == "history given" else None)

    spans = traced.final_spans()
    first, last = spans.turns
    assert (first["react.action.name"], first["react.permissions.verdict"]) == ("refund", "missing")
    assert {"missing_permission", "tool_error"} <= first.flags
    assert (last["react.turn.outcome"], len(spans.tools)) == ("final", 1)
    [audited] = json.loads(programs.turnspan("audit", "--json").stdout)
    assert {("missing_permission", 1), ("tool_error", 1)} <= {
        (f["rule"], f["turn"]) for f in audited["findings"]
    }
    assert programs.turnspan("verify").returncode == 0


@pytest.mark.parametrize(
    "arguments", [{"order": "7", "amount": 5}, {"order": 7}, {"request": {"order": "7"}}], ids=str
)
def test_it_has_its_turn_though_the_framework_reshaped_its_arguments(traced, arguments):
    refund = turnspan.tool(lambda **_: "refunded", name="refund")
    turnspan.agent(lambda: finish(refund(**arguments)))()

    spans = traced.spans()
    assert [turn.get("react.action.name") for turn in spans.turns] == ["refund", None]
    assert (spans.turns[0]["react.observation.text"], len(spans.tools)) == ("refunded", 1)


def test_but_not_if_it_was_called_for_something_else(traced):
    refund = turnspan.tool(lambda order: "refunded", name="refund")
    turnspan.agent(lambda: finish(refund("8")))()

    assert len(traced.spans().turns) == 1


def test_a_tool_that_only_prepares_the_run_has_no_turn(traced):
    @turnspan.agent
    def solve():
        turnspan.tool(lambda: "Ana", name="load_profile")()
        send("Hello.", opening())

    solve()
    assert len(traced.spans().turns) == 1
