"""The Python form: which requests and runs match, and which do not."""

import contextlib
import itertools
import json
import multiprocessing
import os
import socket
from pathlib import Path

import openai
import pytest
from support.loops import LOOKUP, SYSTEM, ask, native_loop, offer, opening
from support.model import Model
from support.wire import call

import turnspan
from turnspan._offline.journal.reader import Journal
from turnspan._offline.replay import replay

SECRET = "sk-proj-" + "a1B2c3D4" * 6


@contextlib.contextmanager
def recording(**settings):
    turnspan.instrument(journal=".turnspan", console=False, **settings)
    try:
        yield
    finally:
        turnspan.uninstrument()


def run_ids():
    with Journal(Path(".turnspan")) as journal:
        return [run.id for run in journal.summaries()]


def failure(program, run="last", kind=AssertionError, **options):
    with pytest.raises(kind) as raised, replay(run, **options):
        program()
    return str(raised.value)


@pytest.fixture
def dead():
    """A model that must hear nothing."""
    model = Model()
    yield model
    assert model.requests == []


@pytest.fixture
def ran():
    return []


@pytest.fixture
def tools(ran):
    @turnspan.tool
    def lookup(order):
        ran.append(order)
        return {"order": order, "state": "shipped"}

    return {"lookup": lookup}


@pytest.fixture(params=["agent", "inferred"])
def solve(request, tools):
    def solve(model, /, **options):
        return native_loop(model.client(), tools, **options)

    return turnspan.agent(solve) if request.param == "agent" else solve


@pytest.fixture
def recorded(solve, ran):
    with recording():
        solve(Model(call("lookup", order="7"), call("lookup", order="8"), "Both shipped."), temperature=0.2)
    ran.clear()
    yield
    assert ran == []


def test_the_same_program_gets_the_same_answer_and_leaves_no_record(
    recorded, solve, dead, receiver, monkeypatch
):
    before = {path: path.read_bytes() for path in Path(".turnspan").glob("*.jsonl")}
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.url)
    monkeypatch.setenv("TURNSPAN_CONTENT", "none")
    with replay("last"):
        turnspan.instrument(journal="elsewhere", console=True)
        turnspan.uninstrument()
        assert solve(dead, temperature=0.2) == "Both shipped."
    assert {path: path.read_bytes() for path in Path(".turnspan").glob("*.jsonl")} == before
    assert not Path("elsewhere").exists()
    assert receiver.bodies + receiver.metric_bodies == []


def test_tracing_and_patched_tools_are_as_before_afterwards(tmp_path, monkeypatch, dead):
    (tmp_path / "shop_tools.py").write_text(
        "calls = []\ndef lookup(order):\n    calls.append(order)\n    return 'ok'"
    )
    monkeypatch.syspath_prepend(tmp_path)
    import shop_tools

    def solve(model):
        return native_loop(model.client(), {"lookup": shop_tools.lookup})

    with recording():
        turnspan.patch(tool="shop_tools:lookup")
        solve(Model(call("lookup", order="7"), "Done."))
        turnspan.flush()
        with replay("last"):
            solve(dead)
        solve(Model(call("lookup", order="9"), "Done."))
    assert shop_tools.calls == ["7", "9"]
    assert len(run_ids()) == 2
    assert "OPENAI_API_KEY" not in os.environ


def test_a_moved_comma_is_located(recorded, solve, dead):
    said = failure(
        lambda: solve(dead, temperature=0.2, messages=opening(system=SYSTEM.replace("are", "are,")))
    )
    assert "differs at turn 1" in said
    assert "message 1 (system), line 1, column 8 (',' was added):" in said
    assert "- You are a support agent.\n+ You are, a support agent.\n         ^\n" in said


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ({"temperature": 0.3}, "+ temperature=0.3"),
        ({"seed": 1}, "parameter seed:\n- (none)"),
        ({"model": "gpt-4.1"}, "+ gpt-4.1"),
        ({"tools": [LOOKUP, *offer("refund")]}, "+ lookup, refund"),
        ({"tools": [json.loads(json.dumps(LOOKUP).replace("an order", "orders"))]}, "definition of lookup"),
        ({"messages": opening("Where is\u00a0order 7?")}, "U+00A0"),
    ],
)
def test_every_part_of_a_request_counts(recorded, solve, dead, change, shown):
    assert shown in failure(lambda: solve(dead, **{"temperature": 0.2, **change}))


def test_other_arguments_are_found_at_their_turn(recorded, solve, tools, dead):
    lookup = tools["lookup"]
    tools["lookup"] = lambda order: lookup(order.replace("8", "9"))
    said = failure(lambda: solve(dead, temperature=0.2))
    assert "at turn 2: lookup is called with other arguments" in said
    assert '+ {"order": "9"}' in said


def test_a_call_too_few_or_too_many(recorded, solve, tools, dead):
    lookup = tools["lookup"]
    tools["lookup"] = lambda order: {"order": order, "state": "shipped"}
    said = failure(lambda: solve(dead, temperature=0.2))
    assert "at turn 1: the recording has a call of lookup here, but the program calls the model" in said
    tools["lookup"] = lambda order: lookup(order) and lookup(order)
    said = failure(lambda: solve(dead, temperature=0.2))
    assert "at turn 1: the recording has a model call here, but the program calls lookup" in said


def test_a_program_that_stops_early_or_goes_on(recorded, solve, dead):
    def first_call_only():
        dead.client().chat.completions.create(
            model="gpt-4o", messages=opening(), tools=[LOOKUP], temperature=0.2
        )

    assert "at turn 1: the recording has a call of lookup here, but the program ends" in failure(
        first_call_only
    )
    assert "never starts the run" in failure(lambda: None)
    said = failure(lambda: (solve(dead, temperature=0.2), ask(dead.client(), "One more thing")))
    assert "one more run than is recorded" in said
    assert "+ One more thing" in said


def test_nothing_is_sent_or_run_after_a_mismatch_that_the_program_catches(recorded, tools, dead):
    def stubborn():
        for attempt in (lambda: ask(dead.client(), "Hi"), lambda: tools["lookup"]("7")) * 2:
            with contextlib.suppress(BaseException):
                attempt()

    assert "differs at turn 1" in failure(stubborn)


def test_a_new_failure_in_the_agent_is_a_difference(dead):
    @turnspan.agent
    def solve(model, divisor):
        return len(ask(model.client(), "Hi").choices) / divisor

    with recording():
        solve(Model("Hello."), 1)
    assert "fails with ZeroDivisionError" in failure(lambda: solve(dead, 0))


@pytest.mark.parametrize("ticks", [(0, 0, 0), (1, 2, 30)])
@pytest.mark.parametrize("ticked", [(5, 5, 5), (6, 7, 80)])
@pytest.mark.parametrize("shape", ["messages", "growing"])
def test_a_clock_in_the_prompt_can_be_ignored(dead, shape, ticked, ticks):
    @turnspan.agent
    def solve(model, clock, word="Answer"):
        history = []
        for minute in clock:
            system = f"It is minute {minute}. {word if len(history) > 2 else 'Answer'} briefly."
            if shape == "messages":
                messages = [*opening(system=system), *history]
            else:
                messages = [{"role": "user", "content": system + "".join(m["content"] for m in history)}]
            reply = model.client().chat.completions.create(model="m", messages=messages)
            history += [{"role": "assistant", "content": reply.choices[0].message.content}]
            history += [{"role": "user", "content": "Go on."}]

    with recording():
        solve(Model("One.", "Two.", "Three."), ticked)
    assert "at turn 1" in failure(lambda: solve(dead, ticks))
    with replay("last", ignore=r"minute \d+"):
        solve(dead, ticks)
    said = failure(lambda: solve(dead, ticks, "Answers"), ignore=[r"minute \d+"])
    assert "at turn 3" in said
    assert "('s' was added)" in said


@pytest.mark.parametrize("full_history", [False, True])
def test_which_messages_a_loop_trims_counts(dead, full_history):
    @turnspan.agent
    def solve(model, dropped):
        messages = opening()
        for number in range(4):
            if number == 3:
                del messages[dropped]
            reply = model.client().chat.completions.create(model="m", messages=messages)
            messages += [reply.choices[0].message, {"role": "user", "content": f"Step {number}"}]

    with recording(full_history=full_history):
        solve(Model("A", "B", "C", "D"), slice(2, 4))
    with replay("last"):
        solve(dead, slice(2, 4))
    assert "at turn 4" in failure(lambda: solve(dead, slice(4, 6)))


def test_text_is_compared_after_redaction(dead):
    @turnspan.tool
    def lookup(order):
        return {"password": "hunter2", "note": f"use {SECRET}", "owner": "ann@example.com"}

    def solve(model):
        return native_loop(model.client(), {"lookup": lookup}, opening(f"{SECRET} is bob@example.com's key"))

    with recording(redact="all"):
        solve(Model(call("lookup", order="7"), "Done."))
    said = failure(lambda: solve(dead))
    assert "redaction settings" in said
    assert SECRET not in said
    with replay("last"):
        turnspan.instrument(redact="all")
        assert solve(dead) == "Done."


def test_a_tool_that_the_model_made_up_stops_nothing(solve, dead):
    with recording():
        solve(Model(call("teleport"), "Sorry."))
    with replay("last"):
        assert solve(dead) == "Sorry."


def test_a_run_without_content_an_end_or_a_model_call_is_refused():
    with recording(content="thought,action,answer,messages"):
        ask(Model("Hello.").client(), "Hi")
    assert "content was not recorded (observation)" in failure(pytest.fail, kind=ValueError)
    with recording():
        turnspan.agent(lambda: "by some other client")()
    assert "no recorded model call" in failure(pytest.fail, kind=ValueError)
    with recording():
        ask(Model(call("lookup")).client(), "Hi")
        turnspan.flush()
        assert "has not ended" in failure(pytest.fail, kind=ValueError)
    with pytest.raises(ValueError, match="not a regular expression"):
        replay("last", ignore="(")


def test_nested_agents_are_replayed_unless_inside_a_wrapped_tool(dead, ran):
    @turnspan.agent
    def expert(model, question):
        ran.append(question)
        return ask(model.client(), question).choices[0].message.content

    @turnspan.agent
    def boss(model, question="Plan it"):
        plan = expert(model, question)
        consult = turnspan.tool("consult")(lambda topic: expert(model, topic))
        return native_loop(model.client(), {"consult": consult}, opening(plan))

    with recording():
        boss(Model("A plan.", call("consult", topic="tax"), "Pay it.", "Done."))
    outer, planner, consulted = run_ids()
    ran.clear()
    with replay(outer):
        assert boss(dead) == "Done."
    assert ran == ["Plan it"]
    said = failure(lambda: boss(dead, "Plan it!"), outer)
    assert f"Run {planner[:8]} (expert), nested in run {outer[:8]}, differs at turn 1" in said
    with replay(planner):
        boss(dead)
    with replay(consulted):
        assert expert(dead, "tax") == "Pay it."


def test_one_run_of_several_alone_or_among_the_others(solve, dead):
    numbers = itertools.count()
    model = Model(decide=lambda request: f"Answer {next(numbers)}")
    questions = ["Where is order 7?", "Can I get a refund for tea?", "Who are you?"]

    def everything(model, questions):
        return [solve(model, messages=opening(question)) for question in questions]

    with recording():
        answers = everything(model, questions)
    second = run_ids()[1]
    with replay(second):
        assert everything(dead, questions) == answers
    with replay(second):
        assert everything(dead, questions[1:2]) == ["Answer 1"]
    said = failure(lambda: everything(dead, [questions[0], "Can I get a refund for tee?"]), second)
    assert said.startswith(f"Run {second[:8]} differs at turn 1")


@pytest.mark.parametrize("guard", [None, turnspan.Guard(max_turns=9)])
def test_an_llm_function_runs_only_if_it_called_a_client(dead, ran, guard):
    setup = {"system": SYSTEM}

    @turnspan.llm
    def local(prompt):
        ran.append(prompt)
        turnspan.current_turn().usage(3, 1, model="tiny")
        yield from ("A ", "draft.")

    @turnspan.llm
    def remote(prompt, model):
        reply = model.client().chat.completions.create(model="m", messages=opening(prompt, setup["system"]))
        return reply.choices[0].message.content

    @turnspan.agent(guard=guard)
    def solve(model, question="Draft it"):
        return remote("".join(local(question)), model), list(local("Again"))

    with recording():
        before = solve(Model("Fine."))
    with replay("last"):
        assert solve(dead) == before == ("Fine.", ["A ", "draft."])
    assert "+ Draft it." in failure(lambda: solve(dead, "Draft it."))
    setup["system"] += "!"
    assert "('!' was added)" in failure(lambda: solve(dead))
    assert len(ran) == 2


def test_no_other_way_leads_to_the_model():
    with Model("Hello.") as model, socket.create_server(("127.0.0.1", 0)) as other:
        client = openai.OpenAI(base_url=model.url, api_key="unused")
        with recording():
            ask(client, "Hi")

        def refused(program):
            return failure(program, kind=ValueError)

        assert "POST /images" in refused(lambda: client.images.generate(model="m", prompt="x"))
        assert "outside any run" in refused(lambda: client.embeddings.create(model="m", input="x"))
        assert "the model's server" in refused(
            lambda: socket.create_connection(("127.0.0.1", client.base_url.port))
        )
        by_itself = turnspan.llm(lambda prompt: socket.create_connection(other.getsockname()))
        assert "connects to 127.0.0.1" in refused(lambda: by_itself("Hi"))
        assert "worker process" in refused(lambda: multiprocessing.Process(target=print).start())
        assert "outside any run" in refused(turnspan.tool("send")(pytest.fail))
        socket.create_connection(other.getsockname()).close()
        client.close()
    assert len(model.requests) == 1


def test_the_example_in_the_manual(dead):
    def solve(question, model=dead, day="Friday"):
        return native_loop(model.client(), messages=opening(question, f"Today is {day}."))

    with recording():
        solve("Where is order 7?", Model("It left on Monday."), "Tuesday")
    page = (Path(__file__).parents[2] / "docs" / "replay-a-run.md").read_text()
    example = page.partition("```python\n")[2].partition("```")[0]
    names = {"solve": solve}
    exec(example.replace("095a7afc", run_ids()[0]).replace("tests/journal", ".turnspan"), names)
    names["test_order_7_still_goes_the_same_way"]()


def test_call_ids_that_the_client_makes_up_may_differ(tools, dead):
    def solve(model, made_up, answered):
        messages, client = opening(), model.client()
        reply = client.chat.completions.create(model="m", messages=messages, tools=[LOOKUP])
        asked = reply.choices[0].message.model_dump(exclude_none=True)
        asked["tool_calls"][0]["id"] = made_up
        messages += [asked, {"role": "tool", "tool_call_id": answered, "content": str(tools["lookup"]("7"))}]
        return client.chat.completions.create(model="m", messages=messages, tools=[LOOKUP])

    solve = turnspan.agent(solve)
    with recording():
        solve(Model(call("lookup", order="7"), "Shipped."), "first", "first")
    with replay("last"):
        assert solve(dead, "second", "second").choices[0].message.content == "Shipped."
    assert "at turn 2" in failure(lambda: solve(dead, "second", "another"))
