"""Replies that the provider refused, filtered or cut off."""

import time

import pytest
from support.loops import LOOKUP, ask, native_loop, text_loop
from support.model import Model, Raw

import turnspan
from turnspan._read.formats import anthropic_messages, openai_responses


def stopped(reason, content=None, arguments=None, **more):
    message = {"role": "assistant", "content": content, **more}
    if arguments is not None:
        function = {"name": "lookup", "arguments": arguments}
        message["tool_calls"] = [{"id": "c1", "type": "function", "function": function}]
    return Raw({"id": "c", "choices": [{"index": 0, "finish_reason": reason, "message": message}]})


def outcomes(spans):
    return [turn["react.turn.outcome"] for turn in spans.turns], [r["react.run.outcome"] for r in spans.runs]


INCOMPLETE = {
    "prose": stopped("length", "The order has"),
    "nothing": stopped("length", ""),
    "a thought": stopped("length", "Thought: I should"),
    "an open answer": stopped("length", "Thought: I know.\nFinal Answer: It has"),
    "prose with code": stopped("length", "Try this:\n```python\nprint(1)\n```\nand then"),
    "a broken call": stopped("length", arguments='{"order": "'),
    "a call with no arguments yet": stopped("length", arguments=""),
    "filtered": stopped("content_filter", "Sure, first"),
    "a filtered call": stopped("content_filter", arguments='{"order": "7"}'),
    "failed": stopped("error", "The order"),
    "refused": stopped("stop", refusal="I cannot help with that."),
}


@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.parametrize("name", INCOMPLETE)
def test_it_is_no_answer_and_no_fault_of_the_models(traced, name, is_wrapped):
    def solve():
        return ask(Model(INCOMPLETE[name]).client(), "Well?", tools=[LOOKUP]).choices[0].message.content

    (turnspan.agent(solve) if is_wrapped else solve)()

    spans = traced.spans()  # a flush ends an inferred run that has probably stopped
    assert outcomes(spans) == (["incomplete"], ["incomplete"])
    assert not any("react.answer" in span or "react.flagged" in span or span.role == "tool" for span in spans)


@pytest.mark.parametrize(
    ("reply", "outcome"),
    [
        (stopped("length", "Thought: I know.\nAction: Finish[shipped]\nThought: Bu"), "final"),
        (stopped("length", "Thought: Look.\nAction: lookup[7]\nObservation: it ha"), "action"),
        (stopped("length", arguments='{"order": "7"}'), "action"),
    ],
)
def test_what_was_whole_before_the_cut_stands(traced, reply, outcome):
    ask(Model(reply).client(), "Well?")

    assert outcomes(traced.final_spans())[0] == [outcome]


@pytest.mark.parametrize(
    ("reply", "outcome"),
    [(INCOMPLETE["a broken call"], "incomplete"), (INCOMPLETE["a filtered call"], "action")],
)
def test_a_loop_that_takes_up_the_call(traced, reply, outcome):
    native_loop(Model(reply, "Shipped.").client())

    spans = traced.spans()
    assert outcomes(spans) == ([outcome, "final"], ["final"])
    assert "react.observation.text" in spans.turns[0]


@pytest.mark.parametrize(
    "then", ["Continue.", "Your reply was cut off. Can you finish it?", "Invalid format."]
)
def test_the_loop_asks_for_the_rest(traced, then):
    text_loop(Model(INCOMPLETE["prose"], "shipped.").client(), then)

    assert outcomes(traced.spans()) == (["incomplete", "final"], ["final"])


def test_the_loop_tries_again_with_more_room(traced):
    client = Model(INCOMPLETE["prose"], "The order has shipped.").client()
    for room in (3, 300):
        ask(client, "Well?", max_tokens=room)

    assert outcomes(traced.spans()) == (["incomplete", "final"], ["final"])


@pytest.mark.parametrize("is_late", [False, True])
def test_a_follow_up_is_another_run_of_the_conversation(traced, is_late):
    client = Model(INCOMPLETE["filtered"], "It has shipped.").client()
    ask(client, "Well?")
    if is_late:
        turnspan.flush()
    said = [("user", "Well?"), ("assistant", "Sure, first"), ("user", "Then where is my order?")]
    client.chat.completions.create(model="gpt-4o", messages=[{"role": r, "content": c} for r, c in said])

    spans = traced.spans()
    assert outcomes(spans)[1] == ["incomplete", "final"]
    assert len({run["gen_ai.conversation.id"] for run in spans.runs}) == 1


def test_the_wait_is_no_part_of_an_inferred_run(traced):
    ask(Model(INCOMPLETE["prose"]).client(), "Well?")
    replied = time.time_ns()

    (run,) = traced.spans().runs
    assert (run.end <= replied, run["react.run.end_reason"]) == (True, "returned")


def test_a_guard_still_checks_the_text(traced):
    turnspan.instrument(guard=turnspan.Guard(check_answer=lambda answer: "order" not in answer))
    with pytest.raises(turnspan.Blocked):
        ask(Model(INCOMPLETE["prose"]).client(), "Well?")


REFUSAL = {"type": "message", "role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]}


@pytest.mark.parametrize(
    ("module", "body", "reason"),
    [
        (anthropic_messages, {"stop_reason": "refusal"}, "content_filter"),
        (anthropic_messages, {"stop_reason": "model_context_window_exceeded"}, "length"),
        (anthropic_messages, {"stop_reason": "schema_enforcement_failed"}, "error"),
        (anthropic_messages, {"stop_reason": "server_timeout"}, "error"),
        (openai_responses, {"status": "completed", "output": [REFUSAL]}, "content_filter"),
        (openai_responses, {"status": "incomplete"}, "length"),
        (openai_responses, {"status": "incomplete", "incomplete_details": {"reason": "steered"}}, "length"),
        (openai_responses, {"status": "failed"}, "error"),
    ],
)
def test_every_format_gives_the_same_reasons(module, body, reason):
    assert module.read_reply(body).message["finish_reason"] == reason
