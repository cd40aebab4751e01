"""Runs that no wrapper marks."""

import asyncio
import contextvars
import json
import random
import time

import pytest
from opentelemetry import trace
from support.loops import LOOKUP, ask, lookup, native_loop, offer, opening, text_loop
from support.model import Model, Raw
from support.wire import Say, call

import turnspan
from turnspan._runs import active
from turnspan._runs.matching import inferred_runs


def elsewhere(function, *arguments, **options):
    """As a framework that gives each step a context of its own, so that no hint survives."""
    return contextvars.Context().run(function, *arguments, **options)


def test_a_follow_up_is_a_new_run_in_the_same_conversation(traced):
    client, messages = Model(call("lookup", order="7"), "Shipped.", "Friday.", "Hello.").client(), opening()
    native_loop(client, messages=messages)
    native_loop(client, messages=[*messages, {"role": "user", "content": "When?"}])
    native_loop(client)

    runs = traced.spans().runs
    assert [(run["react.run.turns"], run["react.inferred"]) for run in runs] == [
        (2, True),
        (1, True),
        (1, True),
    ]
    first, second, third = (run["gen_ai.conversation.id"] for run in runs)
    assert first == second != third


def test_a_run_joins_the_surrounding_trace(traced):
    with trace.get_tracer("web", tracer_provider=traced.tracer_provider).start_as_current_span("POST /chat"):
        native_loop(Model("Hi.").client())

    assert traced.spans().runs[0].parent.name == "POST /chat"


def conversation_steps(style, number):
    """Yields after each call, so that many can be interleaved. The model's ids repeat across runs."""
    replies = [f"Thought: step {step}\nAction: search[{number}-{step}]" for step in range(3)]
    if style in ("native", "trimmed"):
        replies = [Say(calls=[(f"call_{step}", "search", {"q": f"{number}-{step}"})]) for step in range(3)]
    client, messages, scratchpad = (
        Model(*replies, f"Answer: {number}").client(),
        opening("The same question."),
        "",
    )
    for step in range(4):
        if style in ("growing", "template"):
            suffix = "\nWhat next?" if style == "template" else ""
            text = ask(client, f"The same question.\n{scratchpad}{suffix}").choices[0].message.content
            scratchpad += f"{text}\nObservation: found {number}-{step}\n"
        else:
            sent = [messages[0], *messages[-2:]] if style == "trimmed" and step else messages
            reply = client.chat.completions.create(model="gpt-4o", messages=sent).choices[0].message
            result = {"role": "user", "content": f"Observation: found {number}-{step}"}
            if reply.tool_calls:
                result = {
                    "role": "tool",
                    "tool_call_id": reply.tool_calls[0].id,
                    "content": f"found {number}-{step}",
                }
            messages += [reply, result]
        yield


@pytest.mark.parametrize("style", ["native", "text", "growing", "template", "trimmed"])
@pytest.mark.parametrize("with_hints", [True, False])
def test_many_at_once_with_one_prompt_never_mix(traced, style, with_hints):
    conversations = [conversation_steps(style, number) for number in range(30)] * 4
    random.Random(1).shuffle(conversations)
    for conversation in conversations:
        next(conversation) if with_hints else elsewhere(next, conversation)

    runs = traced.spans().runs
    assert len(runs) == 30
    for run in runs:
        observed = [turn.get("react.observation.text") for turn in run.children]
        assert observed == [f"found {run['react.answer']}-{step}" for step in range(3)] + [None]


def test_identical_conversations_are_told_apart_by_their_task(traced):
    async def converse(number):
        client, messages = Model(call("lookup", order="7"), "Done.").async_client(), opening()
        options = {"model": "gpt-4o", "messages": messages, "seed": number}
        reply = (await client.chat.completions.create(**options)).choices[0].message
        await asyncio.sleep(0.01 * (number % 3))
        messages += [reply, {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "sent"}]
        await client.chat.completions.create(**options)

    async def program():
        await asyncio.gather(*map(converse, range(9)))

    asyncio.run(program())
    seeds = [
        [turn.children[0]["gen_ai.request.seed"] for turn in run.children] for run in traced.spans().runs
    ]
    assert sorted(seeds) == [[number, number] for number in range(9)]


def test_a_wrapped_tool_joins_the_run_that_asked_for_it(traced):
    for order in "123":
        elsewhere(ask, Model(call("lookup", order=order)).client(), order, tools=[LOOKUP])
    for order in "231":
        elsewhere(turnspan.tool(lookup), order)

    spans = traced.final_spans()
    assert [turn["react.observation.text"] for turn in spans.turns] == [lookup(order) for order in "123"]
    assert {(run["react.run.outcome"], run["react.run.end_reason"]) for run in spans.runs} == {
        ("unfinished", "exit")
    }


def test_a_handoff_is_a_change_of_prompt_hash(traced):
    client, messages = Model(call("transfer"), "Refunded.").client(), opening(system="You triage.")

    def transfer():
        messages[0] = {"role": "system", "content": "You refund."}
        return "transferred"

    native_loop(client, {"transfer": transfer}, messages)
    (run,) = traced.spans().runs
    assert len({turn["react.prompt.hash"] for turn in run.children}) == 2
    assert "You refund." in run.children[1].children[0]["gen_ai.input.messages"]


def test_a_retry_continues_its_run(traced):
    client = Model(Raw({}, 500), "Hi.").client()
    with pytest.raises(Exception, match="500"):
        text_loop(client)
    text_loop(client)

    assert traced.spans().runs[0].children[0].shape() == ("turn", ["chat gpt-4o"] * 2)


def test_an_unrelated_call_is_not_taken_for_a_tools_doing(traced):
    client = Model(call("extract", city="Paris"), "Sunny.").client()
    ask(
        client,
        "I live in Paris.",
        tools=offer("extract"),
        tool_choice={"type": "function", "function": {"name": "extract"}},
    )
    ask(client, "What is the weather in Paris?")

    assert [run.parent for run in traced.final_spans().runs] == [None, None]


def test_an_abandoned_run_ends_on_the_idle_timeout_and_says_so(traced):
    turnspan.instrument(idle_timeout=0.05)
    ask(Model(call("lookup", order="7")).client(), "?")
    deadline = time.monotonic() + 20
    while active.runtime.runs.open_runs() and time.monotonic() < deadline:
        time.sleep(0.02)

    assert not active.runtime.runs.open_runs()
    spans = traced.spans()
    assert (spans.runs[0]["react.run.outcome"], spans.runs[0]["react.run.end_reason"]) == (
        "unfinished",
        "idle_timeout",
    )
    assert spans.runs[0].end == spans.chats[0].end


def test_a_flush_leaves_a_run_that_waits_for_its_tool_open(traced):
    native_loop(
        Model(call("lookup", order="7"), "Done.").client(), {"lookup": lambda order: turnspan.flush()}
    )

    assert [run["react.run.turns"] for run in traced.spans().runs] == [2]


def test_what_is_kept_of_runs_is_bounded(traced, monkeypatch):
    monkeypatch.setattr(inferred_runs, "MOST_OPEN", 5)
    monkeypatch.setattr(inferred_runs, "MOST_REMEMBERED", 5)
    client = Model(decide=lambda request: f"Action: search[{json.dumps(request)[:80]}]").client()
    for number in range(100):
        ask(client, f"question {number}")

    index = active.runtime.runs.inferred
    assert (len(index._open), len(index._ended), len(index._growing)) == (5, 5, 5)
    assert len(index._by_key) < 100
    assert [run["react.run.end_reason"] for run in traced.spans().runs] == ["evicted"] * 95
