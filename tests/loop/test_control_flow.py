"""What the loop does with a reply decides what the reply was, and whose call it was."""

import json
import threading
import time

import pytest
from support.loops import ask, offer, opening, text_loop
from support.model import Model
from support.wire import call

import turnspan
from turnspan._runs.matching import inferred_runs

either_way = pytest.mark.parametrize("wrap", [turnspan.agent, lambda loop: loop], ids=["wrapped", "inferred"])
CODE = "```python\ndef double(number):\n    return number + number\n```"


@pytest.fixture
def provider():
    return "default"


def outcomes(spans):
    return [[turn["react.turn.outcome"] for turn in run.under("turn")] for run in spans.runs]


def send(client, messages, **options):
    return client.chat.completions.create(model="gpt-4o", messages=messages, **options).choices[0].message


def user(text):
    return {"role": "user", "content": text}


def answering(reply, text="done"):
    return [reply, {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": text}]


def tool_loop(client, steps, tools, after_prose=lambda reply: [reply]):
    messages = opening()
    for _ in range(steps):
        reply = send(client, messages, tools=tools)
        messages += answering(reply) if reply.tool_calls else after_prose(reply)


def described(name, description):
    return [{"type": "function", "function": {"name": name, "description": description}}]


@either_way
@pytest.mark.parametrize(
    ("last", "tools", "outcome"),
    [
        (call("terminate", status="success"), [], "final"),
        (call("markTaskComplete"), [], "final"),
        (call("wrap_up"), described("wrap_up", "Call this when the task is complete."), "final"),
        (call("terminate", status="failure"), [], "unfinished"),
        (call("submit_order"), [], "unfinished"),
        (call("stop_server"), [], "unfinished"),
        (call("water"), [], "unfinished"),
    ],
)
def test_a_loop_that_stops_at_a_closing_tool_has_finished(traced, wrap, last, tools, outcome):
    tools = [*offer("water"), *(tools or offer(last.calls[0][1]))]
    wrap(tool_loop)(Model(call("water"), last).client(), 2, tools)
    spans = traced.final_spans()
    assert (outcomes(spans), spans.runs[0]["react.run.outcome"]) == ([["action", "action"]], outcome)


@either_way
@pytest.mark.parametrize(("command", "outcome"), [("echo TASK_COMPLETE", "final"), ("ls -l", "unfinished")])
def test_a_sentinel_that_the_prompt_teaches_ends_a_loop(traced, wrap, command, outcome):
    client = Model("```bash\nls\n```", f"```bash\n{command}\n```").client()
    messages = opening(system="Write bash. To stop, echo TASK_COMPLETE.")
    wrap(lambda: text_loop(client, "a.txt", messages=messages) and None)()
    spans = traced.spans()
    assert spans.runs[0]["react.run.outcome"] == outcome
    assert [turn.get("react.uncertain") for turn in spans.turns] == [None, outcome != "final" or None]


@pytest.mark.parametrize(("name", "outcome"), [("hand_in", "final"), ("water", "unfinished")])
def test_an_agent_that_returns_a_new_tools_argument_has_finished(traced, name, outcome):
    @turnspan.agent
    def solve(client):
        tool_loop(client, 2, offer("water", "hand_in"))
        return "the essay"

    solve(Model(call("water"), call(name, work="the essay")).client())
    assert traced.spans().runs[0]["react.run.outcome"] == outcome


@pytest.mark.parametrize(
    ("name", "returned", "fails"),
    [
        ("HandedIn", "essay", False),
        ("Submitted", None, False),
        ("HandedIn", "Sorry, that went wrong.", True),
        ("OutOfPaper", "essay", True),
        ("PaperError", "essay", True),
    ],
)
def test_an_exception_that_ends_the_loop_in_success_is_no_failure(traced, name, returned, fails):
    kind = type(name, (Exception,), {})

    @turnspan.tool
    def hand_in(work):
        raise kind(work)

    @turnspan.agent
    def solve(client):
        send(client, opening(), tools=offer("hand_in"))
        try:
            hand_in("essay")
        except kind:
            return returned

    solve(Model(call("hand_in", work="essay")).client())
    spans = traced.spans()
    assert (spans.turns[0].flags, spans.tools[0].get("error.type"), spans.runs[0]["react.run.outcome"]) == (
        ({"tool_error"}, name, "unfinished") if fails else (set(), None, "final")
    )


@either_way
@pytest.mark.parametrize(
    ("after_prose", "tools", "outcome"),
    [
        (lambda reply: [reply], [], "thought"),
        (lambda reply: [user("That will not do.")], [], "unparsed"),
        (lambda reply: [], [], "unparsed"),
        (lambda reply: [reply, user("You must call a tool.")], [], "unparsed"),
        (lambda reply: [reply, user("The task is still open.")], offer("task_done"), "unparsed"),
        (lambda reply: [reply, user(f"Noted: {reply.content}")], [], "thought"),
    ],
    ids=["passed", "dropped", "asked again", "call demanded", "closing tool", "said back"],
)
def test_prose_in_mid_run_is_no_answer(traced, wrap, after_prose, tools, outcome):
    client = Model(call("water"), "One pot is left to water.", call("water", pot=2), "Done.").client()
    wrap(tool_loop)(client, 4, offer("water") + tools, after_prose)
    spans = traced.spans()
    assert outcomes(spans) == [["action", outcome, "action", "final"]]
    assert "react.answer" not in spans.turns[1]
    assert spans.turns[1].flags == ({"unparsed_output"} if outcome == "unparsed" else set())


@pytest.mark.parametrize("question", ["And order 8?", "Now cancel it.", "yes", "Order 8 as well"])
def test_a_persons_follow_up_is_another_run(traced, question):
    client = Model(call("water"), "It is watered.", "Fine.").client()
    tool_loop(client, 3, offer("water"), lambda reply: [reply, user(question)])
    spans = traced.spans()
    assert outcomes(spans) == [["action", "final"], ["final"]]
    assert len({run["gen_ai.conversation.id"] for run in spans.runs}) == 1


@either_way
@pytest.mark.parametrize(
    ("taught", "reply", "action"),
    [
        ("Run one with <command>ls</command>.", "Look.\n<command>\nls\n</command>", ("command", "ls")),
        ("To use the database, write SQL: and a query.", "Look.\nSQL: select 1", ("SQL", "select 1")),
        ("Call a tool, such as weather, with @call NAME.", "Look.\n@call weather Oslo", ("weather", "Oslo")),
        ('To run a line, reply {"cmd": LINE}.', '{"cmd": "ls"}', ("cmd", "ls")),
        ("You may use a shell.", "Look.\n<tool-use>\n<shell>ls</shell>\n</tool-use>", ("shell", "ls")),
    ],
)
def test_an_action_in_a_form_that_the_prompt_teaches(traced, wrap, taught, reply, action):
    wrap(text_loop)(Model(reply, "It is there.").client(), "a.txt", messages=opening(system=taught))
    spans = traced.spans()
    assert outcomes(spans) == [["action", "final"]]
    first = spans.turns[0]
    assert (first["react.action.name"], first["react.action.input"]) == action
    assert (first["react.observation.text"], first.get("react.uncertain")) == ("a.txt", None)


@pytest.mark.parametrize(
    ("taught", "reply"),
    [("Put each poem in <poem> tags.", "<poem>Rain.</poem>"), ("Run tools. End with NOTE: x.", "NOTE: x")],
)
def test_a_form_that_is_not_for_acting_is_an_answer(traced, taught, reply):
    text_loop(Model(reply, reply).client(), "Another one", messages=opening(system=taught))
    assert outcomes(traced.spans()) == [["final"], ["final"]]


def test_a_fence_named_after_a_tool_calls_it(traced):
    client, messages = Model("```patch a.py\n-1\n+2\n```", "```complete\n```").client(), opening()
    for _ in range(2):
        messages += [send(client, messages, tools=offer("patch", "complete")), user("Patched.")]
    spans = traced.spans()
    assert [turn["react.action.name"] for turn in spans.turns] == ["patch", "complete"]
    assert spans.runs[0]["react.run.outcome"] == "final"


def plan_and_solve(client, job):
    plan = ask(client, f"Make a plan for this job: {job}").choices[0].message.content
    done = []
    for step in json.loads(plan):
        reply = ask(client, f"You carry out plans.\nPlan: {json.loads(plan)}\nDone: {done}\nDo: {step}")
        done.append(reply.choices[0].message.content)


@either_way
def test_stages_are_one_run_and_each_job_another(traced, wrap):
    plans = [json.dumps([f"find the width of {name}", f"find the area of {name}"]) for name in "AB"]
    client = Model(plans[0], "5", "40", plans[1], "2", "6").client()
    for job in "AB":
        wrap(plan_and_solve)(client, job)
    spans = traced.spans()
    assert outcomes(spans) == [["thought", "thought", "final"]] * 2
    assert [(run["react.answer"], run.flags) for run in spans.runs] == [("40", set()), ("6", set())]


def test_max_turns_holds_over_stages(traced):
    turnspan.instrument(guard=turnspan.Guard(max_turns=2))
    with pytest.raises(turnspan.Blocked):
        plan_and_solve(Model(json.dumps(["find the width of A", "find the area of A"]), "5").client(), "A")


@either_way
@pytest.mark.parametrize(("after", "observation"), [("Review it.", None), ("Output: 4", "4")])
def test_quoted_code_is_an_action_only_if_its_result_follows(traced, wrap, after, observation):
    def solve(client):
        draft = ask(client, "Write code that doubles.").choices[0].message.content
        ask(client, f"Here is a draft:\n{draft}\n{after}")

    wrap(solve)(Model(CODE, "It is fine.").client())
    spans = traced.spans()
    assert outcomes(spans) == [["action" if observation else "thought", "final"]]
    assert spans.turns[0].get("react.observation.text") == observation


def test_a_batch_and_a_chat_in_one_text_are_a_run_for_each_answer(traced):
    client, said = Model(decide=lambda _: "The capital of France is Paris.").client(), ""
    for country in ("France", "Spain"):
        ask(client, f"Name the capital of {country}.")
    for question in ("Where is it?", "And again?", "Once more"):
        reply = ask(client, f"You are a guide.\n{said}User: {question}\nBe brief.").choices[0].message.content
        said += f"User: {question}\nAssistant: {reply}\n"
    assert outcomes(traced.spans()) == [["final"]] * 5


@pytest.mark.parametrize("other", ["user", "thread"])
def test_a_quotation_by_someone_else_joins_nothing(traced, other):
    client = Model(PLAN := "First find the width of the room.", "5").client()
    with turnspan.context(user_id="ana"):
        ask(client, "Make a plan.")
    quote = turnspan.context(user_id="ana" if other == "thread" else "bo")

    def second():
        with quote:
            ask(client, f"Carry this out: {PLAN}")

    if other == "thread":
        (thread := threading.Thread(target=second)).start()
        thread.join()
    else:
        second()
    assert outcomes(traced.spans()) == [["final"], ["final"]]


def test_a_loop_that_compacts_is_one_run_and_the_next_task_another(traced):
    client = Model(decide=lambda request: call("water", pot=len(request["messages"]))).client()
    for task in ("Water bed 1", "Water bed 12"):
        messages = opening(task)
        for step in range(5):
            messages += answering(send(client, messages, tools=offer("water")))
            if step == 2:
                messages = opening(f"{task}. So far: three pots.")
    assert [run["react.run.turns"] for run in traced.final_spans().runs] == [5, 5]


@either_way
def test_a_summariser_adds_only_its_cost(traced, wrap):
    def solve(client):
        messages = opening()
        messages += answering(send(client, messages, tools=offer("water")))
        send(client, messages, tools=offer("water"))
        summary = send(client, opening(str(messages[1:]), "Summarise the work so far.")).content
        send(client, opening(summary), tools=offer("water"))

    wrap(solve)(Model(call("water"), call("water", pot=2), "Two pots have been watered.", "Done.").client())
    spans = traced.spans()
    assert (outcomes(spans), spans.runs[0]["react.run.input_tokens"]) == (
        [["action", "action", "final"]],
        400,
    )


@either_way
def test_a_critic_adds_only_its_cost(traced, wrap):
    def solve(client):
        messages = opening("Write a poem.", "You write.")
        for _ in range(2):
            messages.append(draft := send(client, messages))
            messages.append(user(send(client, opening(draft.content, "You are a critic.")).content))

    wrap(solve)(Model("Rain falls all day.", "Make it rhyme, please.", "Rain again.", "OK").client())
    (run,) = traced.spans().runs
    assert [turn["react.turn.outcome"] for turn in run.under("turn")] == ["thought", "final"]
    assert (run["react.answer"], run["react.run.input_tokens"], run.flags) == ("Rain again.", 400, set())


@pytest.mark.parametrize(
    ("wrap", "expected"),
    [(turnspan.agent, [["final", "action", "final"]]), (lambda loop: loop, [["final"], ["action", "final"]])],
)
def test_a_simulated_user_adds_only_its_cost(traced, wrap, expected):
    def solve(client):
        ours, theirs = opening()[:1], opening("How can I help?", "You simulate a customer who wants a hat.")
        while (heard := send(client, theirs)).content != "Bye.":
            ours.append(user(heard.content))
            while (reply := send(client, ours, tools=offer("order"))).tool_calls:
                ours += answering(reply)
            ours.append(reply)
            theirs += [heard, user(reply.content)]

    wrap(solve)(Model("A hat.", "Which size?", "Large.", call("order"), "Ordered.", "Bye.").client())
    spans = traced.spans()
    assert outcomes(spans) == expected
    assert sum(run["react.run.input_tokens"] for run in spans.runs) == 600
    assert spans.runs[-1]["react.answer"] == "Ordered."


def test_a_loop_of_side_calls_cannot_outlast_max_turns(traced):
    @turnspan.agent(guard=turnspan.Guard(max_turns=2))
    def solve(client):
        draft = send(client, opening()).content
        for _ in range(20):
            send(client, opening(draft, "You are a critic."))

    with pytest.raises(turnspan.Blocked):
        solve(Model(decide=lambda _: "The order has shipped.").client())


def wait_for_runs(receiver):
    deadline = time.monotonic() + 30
    while not receiver.spans().runs and time.monotonic() < deadline:
        time.sleep(0.02)
    return receiver.spans().runs


def test_a_run_ends_as_its_loop_returns_or_after_a_moment(receiver, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.url)
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "10")
    monkeypatch.setattr(inferred_runs, "HOLD_SECONDS", 3600)
    turnspan.instrument()
    tool_loop(Model(call("water"), "Done.").client(), 2, offer("water"))
    assert len(wait_for_runs(receiver)) == 1

    receiver.bodies.clear()
    monkeypatch.setattr(inferred_runs, "HOLD_SECONDS", 0.01)
    ask(Model("Hello.").client(), "Hi")
    assert [run["react.run.end_reason"] for run in wait_for_runs(receiver)] == ["returned"]


def test_the_loops_variables_are_freed_as_it_returns(traced):
    freed = []

    def solve(client):
        held = type("Held", (), {"__del__": lambda _: freed.append(True)})()
        ask(client, "Hi")
        assert held

    solve(Model("Hello.").client())
    assert freed


def test_a_tool_after_the_answer_is_no_part_of_the_run(traced):
    answer = ask(Model("It has shipped.").client(), "Where is it?").choices[0].message.content
    turnspan.tool(lambda text: None, name="send_email")(answer)
    spans = traced.spans()
    assert (outcomes(spans), spans.tools[0].parent) == ([["final"]], None)


class World:
    def step(self, move, session):
        return "blue"


@pytest.mark.parametrize(
    ("reply", "move", "given"),
    [
        ("Thought: Look.\nAction: Inspect[door]", "door", "door"),
        ("Thought: Look.\nAction: Inspect[door]", "Inspect[door]", "door"),
        (call("Inspect", what="door"), {"name": "Inspect", "kwargs": {"what": "door"}}, '{"what": "door"}'),
        (call("Inspect", what="door"), {"what": "door", "call_id": "c"}, '{"what": "door"}'),
    ],
)
def test_a_target_that_runs_every_tool_keeps_the_models_action(traced, reply, move, given):
    turnspan.patch(tool=f"{__name__}:World.step")

    @turnspan.agent
    def solve(client):
        send(client, opening(), **({} if type(reply) is str else {"tools": offer("Inspect")}))
        World().step(move, session={"customer": "Ana"})

    solve(Model(reply).client())
    spans = traced.spans()
    (turn,), (tool,) = spans.turns, spans.tools
    assert (turn["react.action.name"], turn["react.action.input"], turn.flags) == ("Inspect", given, set())
    assert "react.action.names" not in turn
    assert tool.json("gen_ai.tool.call.arguments")["session"] == {"customer": "Ana"}


def refund(order):
    return "refunded"


KIT = [refund]


def test_a_registrys_entry_is_still_the_function_of_its_name(traced):
    turnspan.patch(tools=f"{__name__}:KIT")
    assert KIT[0] is refund
    refund("7")
    assert len(traced.spans().tools) == 1


@pytest.mark.parametrize(("wrap", "uncertain"), [(turnspan.agent, None), (lambda loop: loop, True)])
def test_code_is_an_uncertain_answer_unless_the_agent_returns_it(traced, wrap, uncertain):
    wrap(text_loop)(Model(CODE).client())
    (turn,) = traced.spans().turns
    assert (turn["react.turn.outcome"], turn.get("react.uncertain")) == ("final", uncertain)
