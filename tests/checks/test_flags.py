"""Each live rule fires where it should and not on a near miss, as decoded from OTLP."""

import json
import time

import pytest
from support.loops import LOOKUP, lookup, native_loop, opening, text_loop
from support.model import Model
from support.wire import Say, call

import turnspan
from turnspan._checks.rules import live_rules
from turnspan._offline import cli

SEARCH = "Thought: I should search.\nAction: search[order 7]"
FINISH = "Thought: That settles it.\nAction: finish[shipped]"


def native(*replies, agent=None, **tools):
    """Without `tools`, the one on offer is `lookup`."""
    client = Model(*replies, "It has shipped.").client()
    turnspan.agent("solve", **agent or {})(native_loop)(client, tools or None)


def text(*replies, observations=("Observation: shipped",), system="Use search[text] or finish[answer]."):
    turnspan.agent("solve")(text_loop)(
        Model(*replies).client(), *observations, messages=opening(system=system)
    )


def orders(*numbers):
    return [call("lookup", order=str(number)) for number in numbers]


def returning(value, **declared):
    native(*orders(7), lookup=turnspan.tool("lookup", **declared)(lambda order: value))


def raising(error):
    def fail(order):
        raise error

    native(*orders(7), lookup=turnspan.tool("lookup")(fail))


def keeping(messages_kept):
    def solve(client):
        history = []
        for _ in range(3):
            messages = opening() + history[-messages_kept:]
            reply = client.chat.completions.create(model="gpt-4o", messages=messages, tools=[LOOKUP])
            for asked in (message := reply.choices[0].message).tool_calls or ():
                result = lookup(**json.loads(asked.function.arguments))
                history += [message, {"role": "tool", "tool_call_id": asked.id, "content": result}]

    turnspan.agent(solve)(Model(*orders(1, 2), "Both have shipped.").client())


def granting(*permissions):
    tool = turnspan.tool(requires=["orders:read"])(lookup)
    other = turnspan.tool("refund", requires=["orders:write"])(lambda order: "refunded")
    native(*orders(7), agent={"permissions": permissions}, lookup=tool, refund=other)


# For each rule: a run that breaks it, the turn at which it does, and a run that nearly does.
CASES = {
    "unknown_tool": (lambda: native(call("look_up", order="7")), 1, lambda: native(*orders(7))),
    "invalid_arguments": (
        lambda: native(call("lookup", order=7)),
        1,
        lambda: native(call("lookup", order="7", verbose=True), lookup=lambda order, verbose: "shipped"),
    ),
    "unparsed_output": (
        lambda: text("Thought: Let me see.\nAction:", FINISH, observations=["Observation: Invalid format."]),
        1,
        lambda: text(SEARCH, "Your order has shipped."),
    ),
    "empty_thought": (
        lambda: text("Thought:\nAction: search[order 7]", FINISH),
        1,
        lambda: text("I should search.\nAction: search[order 7]", FINISH),
    ),
    "repeated_action": (lambda: native(*orders(7, 7)), 2, lambda: native(*orders(7, 8))),
    "too_many_turns": (lambda: native(*orders(*range(26))), 26, lambda: native(*orders(*range(24)))),
    "tool_error": (
        lambda: returning({"error": "no such order"}),
        1,
        lambda: returning({"error": None, "note": "Error rates are low"}),
    ),
    "tool_timeout": (lambda: raising(TimeoutError()), 1, lambda: returning("The session timeout is 30 s.")),
    "empty_observation": (lambda: returning(" \n"), 1, lambda: returning(0)),
    "observation_schema": (
        lambda: returning({"state": 3}, returns={"properties": {"state": {"type": "string"}}}),
        1,
        lambda: returning(
            {"state": "sent", "more": 3}, returns={"properties": {"state": {"type": "string"}}}
        ),
    ),
    "invented_observation": (
        lambda: text(f"{SEARCH}\nObservation: it is lost", FINISH),
        1,
        lambda: text("Thought: My observation is that I need more.\nAction: search[order 7]", FINISH),
    ),
    "history_dropped": (lambda: keeping(2), 3, lambda: keeping(4)),
    "missing_permission": (lambda: granting("orders:write"), 1, lambda: granting("orders:read")),
    "excess_permission": (
        lambda: granting("orders:read", "users:delete"),
        1,
        lambda: granting("orders:read", "orders:write"),
    ),
}


def flagged(spans, rule):
    return [turn["react.turn.index"] for turn in spans.turns if rule in turn.flags]


def reasons(turn):
    events = (attributes for name, attributes in turn.events if name == "react.flag")
    return {event["react.flag_name"]: event["react.flag_reason"] for event in events}


@pytest.mark.parametrize("rule", live_rules())
def test_a_rule_flags_its_turn_and_the_run_and_says_why(traced, rule):
    breaks, index, _ = CASES[rule]
    breaks()

    spans = traced.spans()
    assert flagged(spans, rule) == [index]
    (run,), turn = spans.runs, spans.turns[index - 1]
    assert turn[f"react.flag.{rule}"] is turn["react.flagged"] is True
    assert run[f"react.flag.{rule}"] is run["react.flagged"] is True
    assert reasons(turn)[rule]
    # A call that cannot be made, or that times out, has also failed.
    assert run.flags == {rule} | ({"tool_error"} if rule in ("unknown_tool", "tool_timeout") else set())


@pytest.mark.parametrize("rule", live_rules())
def test_a_near_miss_has_no_flag_at_all(traced, rule):
    CASES[rule][2]()

    spans = traced.spans()
    assert len(spans.turns) >= 2
    assert [span.flags for span in spans if span.flags or "react.flagged" in span] == []


@pytest.mark.parametrize("rule", live_rules())
def test_a_rule_that_is_off_is_silent_and_an_audit_still_applies_it(traced, rule, capsys):
    turnspan.instrument(flags={rule: False}, journal="journal")
    breaks, index, nearly = CASES[rule]
    breaks()
    nearly()

    assert flagged(traced.spans(), rule) == []
    turnspan.uninstrument()
    assert cli.main(["audit", "--journal", "journal", "--json"]) == 1
    broken, sound = json.loads(capsys.readouterr().out)
    assert [finding["turn"] for finding in broken["findings"] if finding["rule"] == rule] == [index]
    assert (sound["findings"], sound["not_checked"]) == ([], {})


@pytest.mark.parametrize(
    ("replies", "turns"),
    [
        (orders(1, 2, 1, 2), [3, 4]),
        (orders(1, 2, 3, 4, 5, 6, 1), [7]),
        ([Say(None, [(None, "lookup", {"order": "7"})] * 2)], [1]),
        ([call("lookup", order="7", page=1), call("lookup", page=1, order="7")], [2]),
        ([call("lookup", order="7", page=-1), call("lookup", order="7", page=-2)], []),
        ([call("lookup", order="7", page=1), call("lookup", order="7", page=True)], []),
    ],
    ids=["cycle", "much later", "in one turn", "keys in another order", "-1 and -2", "1 and true"],
)
def test_what_counts_as_a_repeat(traced, replies, turns):
    native(*replies, lookup=lambda order, page=0: f"order {order} has shipped")
    assert flagged(traced.spans(), "repeated_action") == turns


def test_reading_again_after_a_change_is_no_repeat_but_a_cycle_is(traced):
    states = iter(["open", "refunded", "closed"])
    tools = {"lookup": lambda order: next(states), "refund": lambda order: f"refund at {time.time_ns()}"}
    read, write = call("lookup", order="7"), call("refund", order="7")
    native(read, write, read, write, **tools)

    spans = traced.spans()
    assert flagged(spans, "repeated_action") == [4]
    assert reasons(spans.turns[3]) == {"repeated_action": "a cycle of 2 turns, 2 times in a row"}


def test_the_same_lookup_for_a_new_question_is_no_repeat(traced):
    client = Model(*orders(7), "Shipped.", *orders(7), "Still shipped.").client()

    @turnspan.agent
    def chat():
        messages = opening()
        native_loop(client, messages=messages)
        native_loop(client, messages=[*messages, {"role": "user", "content": "And now?"}])

    chat()
    spans = traced.spans()
    assert (len(spans.turns), spans.runs[0].flags) == (4, set())


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        (call("lookup"), "lookup: 'order' is a required property"),
        (Say(None, [(None, "lookup", '{"order": "7')]), "lookup: the arguments are not valid JSON"),
    ],
)
def test_arguments_that_are_missing_or_broken(traced, reply, reason):
    native(reply)
    assert reasons(traced.spans().turns[0])["invalid_arguments"] == reason


def test_arguments_that_do_not_fit_the_signature(traced):
    native(call("find", number="7"), find=turnspan.tool("find")(lookup))
    assert flagged(traced.spans(), "invalid_arguments") == [1]


@pytest.mark.parametrize(
    ("result", "flags"),
    [
        ("Error: the request timed out", {"tool_error", "tool_timeout"}),
        ("Error: no such order", {"tool_error"}),
        ("", {"empty_observation"}),
        ("[]", set()),
    ],
)
def test_what_an_unwrapped_tool_sent_back(traced, result, flags):
    native(*orders(7), lookup=lambda order: result)
    assert traced.spans().turns[0].flags == flags


def test_a_think_tool_is_meant_to_return_nothing(traced):
    native(call("think", thought="Hm."), think=lambda thought: "")
    assert traced.spans().runs[0].flags == set()


def test_a_refused_tool_has_not_failed(traced):
    guard = turnspan.Guard(allow=["search"])
    with pytest.raises(turnspan.Blocked):
        native(*orders(7), agent={"guard": guard}, lookup=turnspan.tool(lookup))
    (turn,) = traced.spans().turns
    assert (turn["react.turn.outcome"], turn.flags) == ("blocked", set())


def test_no_reason_quotes_content(traced):
    turnspan.instrument(content="none")
    fails = turnspan.tool("lookup")(lambda order: "Error: walrus timed out")
    native(call("lookup", order=["walrus"]), *orders("walrus", "walrus"), lookup=fails)

    assert traced.spans().runs[0].flags == {
        "invalid_arguments",
        "tool_error",
        "tool_timeout",
        "repeated_action",
    }
    assert b"walrus" not in traced.exported_bytes()


@pytest.mark.parametrize("by_variable", [False, True])
def test_thresholds(receiver, monkeypatch, by_variable):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.url)
    if by_variable:
        monkeypatch.setenv(
            "TURNSPAN_FLAGS", '"repeated_action=3, too_many_turns=2,tool_timeout=.02,tool_error=0"'
        )
        turnspan.instrument()
    else:
        tuning = {"repeated_action": 3, "too_many_turns": 2, "tool_timeout": 0.02, "tool_error": False}
        turnspan.instrument(flags=tuning)
    slow = turnspan.tool("lookup")(lambda order: time.sleep(0.03) or "Error: no")
    native(*orders(7, 7, 7), lookup=slow)

    assert turnspan.flush()
    expected = [
        {"tool_timeout"},
        {"tool_timeout"},
        {"tool_timeout", "repeated_action", "too_many_turns"},
        set(),
    ]
    assert [turn.flags for turn in receiver.spans().turns] == expected


@pytest.mark.parametrize("off", [False, "off"])
def test_every_rule_off(traced, off):
    turnspan.instrument(flags=off)
    native(call("look_up"), call("look_up"))
    spans = traced.spans()
    assert (len(spans.turns), spans.runs[0].flags) == (3, set())


@pytest.mark.parametrize(
    ("tuning", "cause"),
    [
        ("tool_eror=off", "there is no rule 'tool_eror'"),
        ("tool_error=3", "tool_error can only be on or off"),
        ("too_many_turns=2.5", "too_many_turns takes a whole number from 1"),
        ("too_many_turns=many", "too_many_turns takes a whole number from 1"),
        ("repeated_action=1", "repeated_action takes a whole number from 2"),
        ("tool_timeout=NaN", "tool_timeout takes a number of seconds above 0"),
    ],
)
def test_bad_tuning_names_its_cause(tuning, cause):
    with pytest.raises(ValueError, match=cause):
        turnspan.instrument(flags=tuning)


def test_a_rule_of_ones_own_gets_the_documented_fields(traced):
    seen = []

    def large_order(turn):
        actions = [(a.name, a.input, a.observation, a.error) for a in turn.actions]
        seen.append((turn.index, turn.outcome, turn.thought, turn.answer, actions))
        return "over 100" if any(int(action.input["order"]) > 100 for action in turn.actions) else None

    turnspan.instrument(rules=[large_order])
    native(call("lookup", "First.", order="7"), call("lookup", order="700"))

    assert seen == [
        (1, "action", "First.", None, [("lookup", {"order": "7"}, "order 7 has shipped", None)]),
        (2, "action", None, None, [("lookup", {"order": "700"}, "order 700 has shipped", None)]),
        (3, "final", None, "It has shipped.", []),
    ]
    spans = traced.spans()
    assert [reasons(turn) for turn in spans.turns] == [{}, {"large_order": "over 100"}, {}]
    assert spans.runs[0].flags == {"large_order"}


def test_a_rule_that_raises_harms_neither_the_program_nor_the_other_rules(traced, swallowed):
    turnspan.instrument(rules={"broken": lambda turn: 1 / 0, "second": lambda turn: turn.index == 2})
    native(*orders(7))

    assert [turn.flags for turn in traced.spans().turns] == [set(), {"second"}]
    assert [stage for stage, _ in swallowed] == ["the rule broken"] * 2
    swallowed.clear()
