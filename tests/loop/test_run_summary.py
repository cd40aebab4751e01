"""A run's own span has its task, its answer and the cost of all that it started."""

import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest
from support.corpora import data_file
from support.loops import ask, native_loop, opening, text_loop
from support.model import Model
from support.wire import call

import turnspan

TASK, ANSWER, TOTAL = "gen_ai.input.messages", "gen_ai.output.messages", "react.run.total_cost_usd"


def texts(run, name):
    return (
        [part["content"] for message in run.json(name) for part in message["parts"]] if name in run else None
    )


def solve(question="Where is order 7?", answer="It has shipped.", earlier=()):
    messages = opening(question)
    messages[1:1] = earlier
    return native_loop(Model(call("lookup", order="7"), answer).client(), messages=messages)


@pytest.mark.parametrize("wrap", [turnspan.agent("shop"), lambda loop: loop], ids=["wrapped", "inferred"])
def test_a_run_has_its_task_and_its_answer(traced, wrap):
    wrap(solve)()
    spans = traced.final_spans()
    [run] = spans.runs
    assert (texts(run, TASK), texts(run, ANSWER)) == (["Where is order 7?"], ["It has shipped."])
    assert run["react.answer"] == "It has shipped."
    assert [turn["react.turn.model"] for turn in spans.turns] == ["gpt-4o"] * 2
    assert [span for span in spans if "gen_ai.request.model" in span] == spans.chats


EARLIER = [{"role": "user", "content": "Hello?"}, {"role": "assistant", "content": "How can I help?"}]
PICTURE = [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]


@pytest.mark.parametrize(("question", "task"), [("And order 8?", ["And order 8?"]), (PICTURE, None)])
def test_a_later_runs_task_is_never_an_earlier_message(traced, question, task):
    turnspan.agent("shop")(solve)(question, earlier=EARLIER)
    assert texts(traced.spans().runs[0], TASK) == task


def test_neither_a_template_nor_an_observation_is_the_task(traced):
    prompt = "Reply like this.\nThought: why\nAction: tool[input]\n\nQuestion: Where is order 7?\nThought:"
    client = Model("I look.\nAction: lookup[7]", "Final Answer: Shipped.").client()
    turnspan.agent("shop")(lambda: text_loop(client, "Observation: shipped", messages=opening(prompt)))()
    assert texts(traced.spans().runs[0], TASK) == ["Where is order 7?"]


@pytest.mark.parametrize(
    ("content", "present"),
    [("none", []), ("answer", []), ("messages", [TASK]), ("messages,answer", [TASK, ANSWER])],
)
def test_they_obey_the_content_setting(traced, content, present):
    turnspan.instrument(content=content)
    turnspan.agent("shop")(solve)()
    assert [name for name in (TASK, ANSWER) if name in traced.spans().runs[0]] == present


def test_they_are_redacted_and_cut_and_still_follow_the_schemas(traced):
    text = "Charge 4111 1111 1111 1111. " + "Thank you. " * 5000
    turnspan.agent("shop")(solve)(text, text)
    [run] = traced.spans().runs
    for name, file in ((TASK, "input"), (ANSWER, "output")):
        assert "Charge" in run[name]
        assert "4111 1111" not in run[name]
        assert len(run[name].encode()) <= 16 * 1024
        schema = json.loads(data_file(f"genai-schemas/gen-ai-{file}-messages.json").read_text())
        jsonschema.validate(run.json(name), schema)


@turnspan.agent("clerk")
def clerk(question):
    return ask(Model("Found.").client(), question).choices[0].message.content


@turnspan.agent("planner")
def planner(work):
    return native_loop(Model(call("work"), "Done.").client(), {"work": turnspan.tool("work")(work)})


def test_the_total_cost_has_every_run_under_it_once(traced):
    @turnspan.agent("team")
    def team():
        with ThreadPoolExecutor(3) as pool:
            return " ".join(pool.map(clerk, "abc"))

    planner(lambda: team())
    runs = traced.spans().runs
    by_name = {run["gen_ai.agent.name"]: run for run in runs}
    one_call = by_name["clerk"]["react.run.cost_usd"]
    calls = {name: run[TOTAL] / one_call for name, run in by_name.items()}
    assert calls == pytest.approx({"clerk": 1, "team": 3, "planner": 5})
    assert "react.run.cost_usd" not in by_name["team"]
    assert sorted(texts(run, TASK)[0] for run in runs if TASK in run) == ["Where is order 7?", "a", "b", "c"]


def test_a_run_with_no_price_has_no_total(traced):
    turnspan.agent("shop")(lambda: native_loop(Model("Hi.").client(), model="home-made"))()
    assert TOTAL not in traced.spans().runs[0]


def test_past_the_budget_only_the_outermost_run_keeps_its_messages(traced):
    turnspan.instrument(content_budget=10)
    planner(lambda: clerk("a"))
    runs = {run["gen_ai.agent.name"]: run for run in traced.spans().runs}
    assert (texts(runs["planner"], TASK), texts(runs["planner"], ANSWER)) == (
        ["Where is order 7?"],
        ["Done."],
    )
    assert (texts(runs["clerk"], TASK), texts(runs["clerk"], ANSWER)) == (None, None)
    assert (runs["clerk"]["react.answer"], runs["clerk"]["react.content.dropped"]) == ("Found.", True)
