"""The ways in which agent frameworks rebuild a history, each without its framework."""

import contextvars
import json
import random

import anthropic
import pytest
from support.model import Model
from support.wire import Say, call

import turnspan
from turnspan._runs.matching import growing_prompts

QUESTION, TASK = "Where is order 7?", "Find out about order 7."
CODER = "Write Thought: and code. You get an Observation: back. Use clerk(), lookup() and final_answer(x)."


def offering(*names, required=()):
    parameters = {"type": "object", "required": list(required)}
    return [{"type": "function", "function": {"name": name, "parameters": parameters}} for name in names]


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def result(call_id, text):
    return {"role": "tool", "tool_call_id": call_id, "content": text}


def code(source):
    return f"Thought: Next.\n<code>\n{source}\n</code>"


def send(reply, *messages, system="You run a shop.", **options):
    """One request, answered with `reply`."""
    messages = [{"role": "system", "content": system}, *messages] if system else messages
    response = Model(reply).client().chat.completions.create(model="gpt-4o", messages=messages, **options)
    return response.choices[0].message


def elsewhere(function, *arguments, **options):
    """As a framework that gives each step a context of its own."""
    return contextvars.Context().run(function, *arguments, **options)


def observed(run):
    return [turn.get("react.observation.text") for turn in run.under("turn")]


def test_a_longer_question_is_another_run(traced):
    send(call("lookup"), user(QUESTION), tools=offering("lookup"))
    send("Soon.", user(f"{QUESTION} And when will it come?"), tools=offering("lookup"))

    assert len(traced.final_spans().runs) == 2


def test_a_plan_after_the_observation_is_not_the_observation(traced):
    reply = "Thought: Look.\nAction: lookup[7]"
    send(reply, user(QUESTION))
    history = [user(QUESTION), assistant(reply), user("Observation: shipped")]
    send("Done.", *history, assistant("My new plan is to answer."), user("Carry it out."))

    assert [observed(run) for run in traced.spans().runs] == [["shipped", None]]


def test_a_reply_printed_anew_in_a_history_that_lost_a_retry(traced):
    send("Thought: Hm.\nAction: lookup[cut", user(QUESTION))
    retry = [assistant("Thought: Hm.\nAction: lookup[cut"), user("Bad format.")]
    send('Thought: Look.\nAction: lookup\nAction Input: {"n":"7"}', user(QUESTION), *retry)
    echo = assistant("Thought: Look.\nAction: lookup\nAction Input: {'n': '7'}")
    send("Answer: Done.", user(QUESTION), echo, user("Observation: shipped"))

    (run,) = traced.spans().runs
    assert (observed(run), run.flags) == (["Bad format.", "shipped", None], {"unparsed_output"})


def test_an_observation_in_the_middle_of_a_prompt_of_fields(traced):
    prompt = "[[ ## question ## ]]\nWhere?\n\n[[ ## trajectory ## ]]\n{}\n\nRespond with the fields."
    reply = "[[ ## next_thought ## ]]\nLook.\n\n[[ ## next_tool_name ## ]]\nlookup\n\n"
    send(reply + '[[ ## next_tool_args ## ]]\n{"n": "7"}\n\n[[ ## completed ## ]]', user(prompt.format("")))
    step = "[[ ## thought_0 ## ]]\nLook.\n\n[[ ## tool_name_0 ## ]]\nlookup\n\n"
    step += '[[ ## tool_args_0 ## ]]\n{"n": "7"}'
    send("Done.", user(prompt.format(step + "\n\n[[ ## observation_0 ## ]]\nshipped")))

    assert [observed(run) for run in traced.spans().runs] == [["shipped", None]]


def test_a_complaint_in_a_growing_prompt_is_kept(traced):
    send("I am unsure.", user(f"{QUESTION}\nThought:"))
    send(
        "Known.\nFinal Answer: x", user(f"{QUESTION}\nThought:I am unsure.\nObservation: No action\nThought:")
    )

    assert [observed(run) for run in traced.spans().runs] == [["No action", None]]


@pytest.mark.parametrize("native", [True, False])
def test_submitting_an_answer_ends_the_run_unless_the_loop_replies(traced, native):
    def submit(answer):
        calls = json.dumps({"tool_calls": [{"name": "submit", "args": {"answer": answer}}]})
        text = f"<next_thought>\nSure.\n</next_thought>\n\n<tool_calls>\n{calls}\n</tool_calls>"
        return Say("Sure.", [("c1", "submit", {"answer": answer})]) if native else text

    first = send(submit("5"), user(QUESTION))
    send(submit("6"), user(QUESTION), first, result("c1", "Wrong."))

    (run,) = traced.final_spans().runs
    assert (observed(run), run["react.answer"]) == (["Wrong.", None], "6")
    assert run.children[0]["react.thought"] == "Sure."


def test_an_answer_that_lacks_a_field_stays_in_its_run(traced):
    tools = offering("final_result_Order", required=["status"])
    first = send(call("final_result_Order", state="x"), user(QUESTION), tools=tools)
    retry = result(first.tool_calls[0].id, "status is required")
    send(call("final_result_Order", status="shipped"), user(QUESTION), first, retry, tools=tools)

    (run,) = traced.spans().runs
    assert (run["react.run.turns"], run["react.answer"], run.flags) == (2, "shipped", {"invalid_arguments"})


@pytest.mark.parametrize(
    ("reply", "then", "outcomes", "flags"),
    [
        ("Just prose.", "Error:\nNo code was found.", [["unparsed", "final"]], {"unparsed_output"}),
        ("Just prose.", "Look up order 8.", [["final"], ["final"]], set()),
        (code("final_answer(x)"), "Call id: 1\nError:\nx is unknown", [["action", "final"]], {"tool_error"}),
        (code("final_answer(1)"), "Observation:\n1\nNew task:\nFind errors.", [["final"], ["final"]], set()),
        (code("if x:\n    final_answer(1)"), "Observation:\nNone found", [["action", "final"]], set()),
    ],
)
def test_what_follows_a_possible_answer_in_a_loop_that_runs_code(traced, reply, then, outcomes, flags):
    send(reply, user(QUESTION), system=CODER)
    send(code("final_answer('Done.')"), user(QUESTION), assistant(reply), user(then), system=CODER)

    runs = traced.final_spans().runs
    assert [[turn["react.turn.outcome"] for turn in run.children] for run in runs] == outcomes
    assert runs[0].flags == flags


def test_code_that_runs_a_wrapped_tool_and_answers_keeps_both(traced):
    @turnspan.tool
    def lookup(order):
        return "shipped"

    send(code("lookup('7')\nfinal_answer('Shipped.')"), user(QUESTION), system=CODER)
    lookup("7")

    (run,) = traced.final_spans().runs
    assert (run["react.run.outcome"], run["react.answer"]) == ("final", "Shipped.")
    assert run.children[0]["react.action.name"] == "lookup"


def parents(spans):
    return [run.parent and run.parent.name for run in spans.runs]


@pytest.mark.parametrize(
    ("argument", "options"),
    [(QUESTION, {}), (TASK, {"tools": offering("search")})],
    ids=["title", "other user"],
)
def test_a_request_that_only_looks_like_a_tools_does_not_nest(traced, argument, options):
    elsewhere(send, call("search", query=argument), user(QUESTION), tools=offering("search"))
    elsewhere(send, "Hello.", user(argument), **options)

    assert parents(traced.final_spans()) == [None, None]


def test_a_wrapped_tool_joins_the_agent_inside_another_with_no_hint(traced):
    @turnspan.tool
    def lookup(order):
        return "shipped"

    @turnspan.tool
    def clerk():
        contextvars.copy_context().run(send, call("lookup", order="7"), user(TASK), tools=offering("lookup"))
        return lookup("7")

    elsewhere(send, call("clerk"), user(QUESTION), tools=offering("clerk"))
    clerk()

    _, nested = traced.final_spans().runs
    assert nested.shape()[1] == [("turn lookup", ["chat gpt-4o", "execute_tool lookup"])]


def test_a_thread_that_the_server_holds_is_one_run_with_its_tools(traced):
    model = Model(call("lookup"), call("refund"), "Done.")
    create = model.client(anthropic.Anthropic, base_url="https://api.anthropic.com").messages.create
    tools = [{"name": name, "input_schema": {"type": "object"}} for name in ("lookup", "refund")]
    reply = create(model="claude", max_tokens=9, messages=[user(QUESTION)], tools=tools)
    for text in ("shipped", "refunded"):
        block = {"type": "tool_result", "tool_use_id": reply.content[0].id, "content": text}
        thread = {"type": "continue", "previous_message_id": reply.id}
        reply = create(model="claude", max_tokens=9, messages=[user([block])], extra_body={"thread": thread})

    (run,) = traced.spans().runs
    assert observed(run) == ["shipped", "refunded", None]
    assert [turn.name for turn in run.children] == ["turn lookup", "turn refund", "turn"]


@pytest.mark.parametrize("suffix", ["", "\nWhat next?"])
def test_more_growing_prompts_with_one_opening_than_are_compared(traced, monkeypatch, suffix):
    monkeypatch.setattr(growing_prompts, "_MOST_COMPARED", 2)
    client = Model(decide=lambda _: reply).client()
    pads = dict.fromkeys(range(40), "")
    for number in random.Random(1).sample([*pads] * 3, 120):
        step = pads[number].count("Observation")
        reply = f"Thought: Look.\nAction: search[{number}-{step}]" if step < 2 else f"Answer: {number}"
        messages = [user(f"{QUESTION}\n{pads[number]}{suffix}")]
        elsewhere(client.chat.completions.create, model="gpt-4o", messages=messages)
        pads[number] += f"{reply}\nObservation: found {number}-{step}\n"

    found = {int(run["react.answer"]): observed(run) for run in traced.spans().runs}
    assert found == {number: [f"found {number}-0", f"found {number}-1", None] for number in pads}


@pytest.mark.parametrize("role", ["system", "developer"])
def test_an_unlabelled_observation_in_the_loops_own_voice(traced, role):
    act = "Thought: Look.\nAction: lookup[7]"
    send(act, user(QUESTION))
    send("Final Answer: Shipped.", user(QUESTION), assistant(act), {"role": role, "content": "shipped"})
    assert [turn.get("react.observation.text") for turn in traced.spans().turns] == ["shipped", None]
