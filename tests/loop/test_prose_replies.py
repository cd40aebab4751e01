"""A reply in plain prose, which only the loop's next step shows to be an answer, a slip or a thought."""

import pytest
from support.loops import LOOKUP, ask, opening, text_loop
from support.model import Model
from support.wire import Say, call

import turnspan

LABELS = "Write Thought: and Action: tool[input], and wait for an Observation:. End with Final Answer:."
JSON = 'Reply {"type": "tool", "tool": NAME, "input": X} or {"type": "final", "answer": X}.'
ACT, PROSE, FINISH = "Thought: Look.\nAction: lookup[7]", "It has shipped.", "Final Answer: Shipped."

either_way = pytest.mark.parametrize("wrap", [turnspan.agent, lambda loop: loop], ids=["wrapped", "inferred"])


def outcomes(spans):
    return [[turn["react.turn.outcome"] for turn in run.under("turn")] for run in spans.runs]


@either_way
@pytest.mark.parametrize(
    ("system", "sent_back"),
    [
        (LABELS, "Invalid format. Try again."),
        (LABELS, "Please go on with an Action or a Final Answer."),
        (JSON, "That was not valid JSON."),
    ],
)
def test_prose_that_is_sent_back_is_an_unparsed_turn_of_its_run(traced, wrap, system, sent_back):
    client = Model(ACT, PROSE, FINISH).client()
    wrap(text_loop)(client, "Observation: shipped", sent_back, messages=opening(system=system))
    spans = traced.spans()
    assert outcomes(spans) == [["action", "unparsed", "final"]]
    slip = spans.turns[1]
    assert (slip.flags, slip["react.observation.text"]) == ({"unparsed_output"}, sent_back)
    assert "react.answer" not in slip


@either_way
def test_so_is_prose_that_the_loop_passes_over(traced, wrap):
    def loop(client, messages):
        for _ in range(2):
            messages.append(client.chat.completions.create(model="m", messages=messages).choices[0].message)

    wrap(loop)(Model(PROSE, FINISH).client(), opening(system=LABELS))
    assert outcomes(traced.spans()) == [["unparsed", "final"]]


@pytest.mark.parametrize(
    ("added", "expected"),
    [
        ("Observation: No action.", [["unparsed", "final"]]),
        ("Question: And order 8?", [["final"], ["final"]]),
    ],
)
def test_prose_in_a_growing_prompt(traced, added, expected):
    client, prompt = Model(PROSE, FINISH).client(), f"{LABELS}\nQuestion: Where is order 7?\n"
    ask(client, prompt)
    ask(client, f"{prompt}{PROSE}\n{added}\n")
    assert outcomes(traced.spans()) == expected


@either_way
def test_prose_at_which_the_loop_stops_is_its_answer_and_keeps_its_reasoning(traced, wrap):
    client = Model(ACT, Say(PROSE, reasoning="I saw it.")).client()
    wrap(text_loop)(client, "Observation: shipped", messages=opening(system=LABELS))
    spans = traced.spans()
    assert outcomes(spans) == [["action", "final"]]
    assert (spans.turns[1]["react.thought"], spans.turns[1].flags) == ("I saw it.", set())
    assert (spans.runs[0]["react.answer"], spans.runs[0]["react.run.end_reason"]) == (PROSE, "returned")


@pytest.mark.parametrize(("returns_it", "outcome"), [(False, "unparsed"), (True, "final")])
def test_a_loop_that_has_rejected_prose_may_only_have_run_out_of_turns(traced, returns_it, outcome):
    @turnspan.agent
    def solve(client):
        last = text_loop(client, "Invalid format.", messages=opening(system=LABELS))
        return last if returns_it else None

    solve(Model(PROSE, PROSE).client())
    spans = traced.spans()
    assert outcomes(spans) == [["unparsed", outcome]]
    assert spans.runs[0]["react.run.outcome"] == ("final" if returns_it else "unfinished")


@pytest.mark.parametrize("question", ["And order 8", "Is that your Final Answer?"])
def test_a_follow_up_to_prose_is_a_new_run(traced, question):
    text_loop(Model(PROSE, FINISH).client(), question, messages=opening(system=LABELS))
    spans = traced.spans()
    assert outcomes(spans) == [["final"], ["final"]]
    assert len({run["gen_ai.conversation.id"] for run in spans.runs}) == 1


def test_two_people_who_open_alike_and_get_prose_have_a_run_each(traced):
    for _ in range(2):
        text_loop(Model("Hello!").client(), messages=opening("Hi", LABELS))
    spans = traced.spans()
    assert outcomes(spans) == [["final"], ["final"]]
    assert len({run["gen_ai.conversation.id"] for run in spans.runs}) == 2


@pytest.mark.parametrize("system", [LABELS, "You run a shop."])
def test_a_critic_that_quotes_prose_is_not_sending_it_back(traced, system):
    @turnspan.agent
    def solve(client):
        answer = text_loop(client, messages=opening(system=system))
        text_loop(client, messages=opening(f"{answer}\nSay whether that is polite.", "You judge answers."))
        return answer

    solve(Model(PROSE, "Yes.").client())
    spans = traced.spans()
    assert outcomes(spans) == [["final"]]
    assert (spans.runs[0]["react.answer"], spans.runs[0].flags) == (PROSE, set())


def test_a_tool_that_stores_returned_prose_is_no_action(traced):
    store = turnspan.tool(lambda answer: None, name="store")

    @turnspan.agent
    def solve(client):
        store(answer := text_loop(client, messages=opening(system=LABELS)))
        return answer

    solve(Model(PROSE).client())
    (turn,) = traced.spans().turns
    assert (turn["react.turn.outcome"], turn["react.answer"]) == ("final", PROSE)


@pytest.mark.parametrize(("check", "runs"), [(None, 1), (lambda answer: True, 3)])
def test_a_budget_stops_a_loop_that_gets_only_prose(traced, check, runs):
    turnspan.instrument(guard=turnspan.Guard(max_turns=2, check_answer=check))
    model = Model(*[f"{PROSE} ({attempt})" for attempt in range(5)])
    with pytest.raises(turnspan.Blocked):
        text_loop(model.client(), *["Give an Action."] * 4, messages=opening(system=LABELS))
    assert (len(model.requests), len(traced.spans().runs)) == (2, runs)


def test_a_serverless_run_does_not_wait_to_see(traced, monkeypatch):
    monkeypatch.setenv("AWS_LAMBDA_FUNCTION_NAME", "support")
    text_loop(Model(PROSE).client(), messages=opening(system=LABELS))
    assert outcomes(traced.receiver.spans()) == [["final"]]


@either_way
@pytest.mark.parametrize("nudge", [[], [{"role": "user", "content": "Think first."}]])
def test_a_call_that_may_use_no_tool_gives_the_next_its_thought(traced, wrap, nudge):
    def loop(client, messages):
        def reply(*extra, **options):
            sent = {"model": "m", "messages": [*messages, *extra], "tools": [LOOKUP], **options}
            messages.append(client.chat.completions.create(**sent).choices[0].message)
            return messages[-1]

        while reply(*nudge, tool_choice="none") and (calls := reply().tool_calls):
            messages.append({"role": "tool", "tool_call_id": calls[0].id, "content": "shipped"})

    wrap(loop)(Model("I must look.", call("lookup", order="7"), "Now I know.", PROSE).client(), opening())
    spans = traced.spans()
    assert outcomes(spans) == [["action", "final"]]
    assert [turn["react.thought"] for turn in spans.turns] == ["I must look.", "Now I know."]
    assert [turn["react.turn.input_tokens"] for turn in spans.turns] == [200, 200]
    assert (spans.turns[0]["react.observation.text"], spans.turns[1]["react.answer"]) == ("shipped", PROSE)
