"""A reply with several choices: guards see them all, and the turn follows the one that the loop took."""

import json

import pytest
from support import wire
from support.loops import offer, opening
from support.model import Model, Raw
from support.wire import Say, call

import turnspan
from turnspan import Blocked, Guard


def choices(*says):
    bodies = [wire.chat(say, {"messages": [], "model": "gpt-4o"}, at) for at, say in enumerate(says)]
    listed = [{**body["choices"][0], "index": at} for at, body in enumerate(bodies)]
    return Raw({**bodies[0], "choices": listed})


def refund(order):
    return f"refunded {order}"


def take_second(model, tool=refund):
    create, messages = model.client().chat.completions.create, opening()
    while True:
        reply = create(model="gpt-4o", n=2, messages=messages, tools=offer("lookup", "refund"))
        if not (message := reply.choices[-1].message).tool_calls:
            return message.content
        asked = message.tool_calls[0]
        result = tool(**json.loads(asked.function.arguments))
        messages += [message, {"role": "tool", "tool_call_id": asked.id, "content": result}]


@pytest.mark.parametrize("first", [call("lookup", order=7), call("refund", order=8), Say("No need.")])
@pytest.mark.parametrize("wraps_agent", [False, True])
@pytest.mark.parametrize("wraps_tool", [False, True])
def test_the_action_is_that_of_the_choice_taken(traced, first, wraps_agent, wraps_tool):
    solve = turnspan.agent(take_second) if wraps_agent else take_second
    solve(
        Model(choices(first, call("refund", order=7)), "Done."),
        turnspan.tool(refund) if wraps_tool else refund,
    )

    spans = traced.final_spans()
    assert [(tool["gen_ai.tool.name"], tool["gen_ai.tool.call.result"]) for tool in spans.tools] == [
        ("refund", "refunded 7")
    ]
    assert [turn["react.turn.outcome"] for turn in spans.turns] == ["action", "final"]
    assert len(spans.runs) == 1


def test_a_text_loop_shows_its_choice_by_sending_it_back(traced):
    first, second = (f"Thought: {why}.\nAction: search[{why}]" for why in ("tea", "coffee"))
    create = Model(choices(Say(first), Say(second)), "Final Answer: done").client().chat.completions.create
    create(model="gpt-4o", n=2, messages=opening())
    sent_back = [{"role": "assistant", "content": second}, {"role": "user", "content": "Observation: hot"}]
    create(model="gpt-4o", messages=[*opening(), *sent_back])

    turn = traced.final_spans().turns[0]
    assert (turn["react.thought"], turn["react.observation.text"]) == ("coffee.", "hot")


@pytest.mark.parametrize("first", [call("lookup", order=7), Say("No.")])
def test_the_answer_is_the_choice_that_the_agent_returned(traced, first):
    turnspan.agent(take_second)(Model(choices(first, Say("Yes."))))
    spans = traced.spans()
    assert (spans.turns[0]["react.answer"], spans.tools) == ("Yes.", [])


@pytest.mark.parametrize("first", [call("lookup", order=7), Say("No need.")])
def test_a_guard_sees_the_action_of_every_choice(traced, first):
    turnspan.instrument(guard=Guard(allow=["lookup"]))
    with pytest.raises(Blocked, match="refund"):
        take_second(Model(choices(first, call("refund", order=7))))


@pytest.mark.parametrize("first", [call("lookup", order=7), Say("Fine.")])
def test_a_guard_sees_the_answer_of_every_choice(traced, first):
    turnspan.instrument(guard=Guard(check_answer=lambda answer: answer == "Fine."))
    with pytest.raises(Blocked, match="answer"):
        take_second(Model(choices(first, Say("Rude."))))
