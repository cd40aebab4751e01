"""A wrapped agent's loop becomes run > turn > chat and tool spans."""

import hashlib
import json
import threading

import pytest
from support.loops import LOOKUP, SYSTEM, ask, lookup, native_loop, offer, opening, text_loop
from support.model import Model, Raw
from support.wire import Say, call

import turnspan


def sha256(text):
    return hashlib.sha256(text.encode()).hexdigest()


def run_agent(body, *arguments, **options):
    return turnspan.agent("solve", **options)(body)(*arguments)


def test_the_tree_and_what_each_span_carries(traced):
    model = Model(
        call("lookup", "I should look.", order="7"), Say("It has shipped.", usage=(1000, 100), cached=400)
    )
    with turnspan.context(conversation_id="c1", user_id=42):
        assert run_agent(lambda: native_loop(model.client(), temperature=0, seed=3)) == "It has shipped."

    spans = traced.spans()
    assert spans.shape() == [
        (
            "invoke_agent solve",
            [("turn lookup", ["chat gpt-4o", "execute_tool lookup"]), ("turn", ["chat gpt-4o"])],
        )
    ]
    (run,), (first, last), (tool,) = spans.runs, spans.turns, spans.tools
    assert {(s["gen_ai.agent.name"], s["gen_ai.conversation.id"], s["react.run.id"]) for s in spans} == {
        ("solve", "c1", run["react.run.id"])
    }
    assert (
        first.attributes
        | {
            "react.turn.index": 1,
            "react.turn.outcome": "action",
            "react.thought": "I should look.",
            "react.action.name": "lookup",
            "react.action.input": '{"order": "7"}',
            "react.observation.text": "order 7 has shipped",
            "react.observation.sha256": sha256("order 7 has shipped"),
            "react.observation.bytes": 19,
            "react.turn.input_tokens": 100,
            "react.turn.output_tokens": 10,
            "react.prompt.hash": sha256(SYSTEM),
            "react.prompt.source": "system",
            "react.permissions.verdict": "unknown",
            "react.turn.model": "gpt-4o",
        }
        == first.attributes
    )
    assert "gen_ai.tool.name" not in first
    assert first["react.tools.hash"] == last["react.tools.hash"]
    assert (last["react.turn.outcome"], last["react.answer"]) == ("final", "It has shipped.")
    assert "react.action.name" not in last
    assert last["react.turn.cost_usd"] == pytest.approx(0.0030)
    assert (tool["react.inferred"], tool["gen_ai.tool.call.id"]) == (True, "call_1_0")
    chat = spans.chats[1]
    assert (chat["gen_ai.request.temperature"], chat["gen_ai.request.seed"]) == (0.0, 3)
    assert (chat["gen_ai.provider.name"], chat["server.address"]) == ("openai", "api.openai.com")
    assert chat["gen_ai.usage.cache_read.input_tokens"] == 400
    assert (run["react.run.turns"], run["react.run.outcome"], run["user.id"]) == (2, "final", "42")
    assert (run["react.run.input_tokens"], run["react.run.output_tokens"]) == (1100, 110)
    assert run["react.run.cost_usd"] == pytest.approx(0.00335)
    assert (run["react.answer"], run["react.inferred"]) == ("It has shipped.", False)
    assert first["react.chain.hash"] == last["react.chain.prev"]
    assert run["react.chain.hash"] == last["react.chain.hash"]
    assert not any(span.flags or span.failed for span in spans)
    assert all(span.parent.start <= span.start <= span.end <= span.parent.end for span in spans[1:])


def test_each_call_exports_only_what_is_new(traced):
    model = Model(*[call("lookup", order=str(n)) for n in range(3)], "Done.")
    run_agent(lambda: native_loop(model.client()))

    chats = traced.spans().chats
    assert [chat["react.input.offset"] for chat in chats] == [0, 2, 4, 6]
    assert [message["role"] for message in chats[3].json("gen_ai.input.messages")] == ["assistant", "tool"]
    assert ["gen_ai.tool.definitions" in chat for chat in chats] == [True, False, False, False]


def test_a_setting_restores_full_histories(traced):
    turnspan.instrument(full_history=True)
    run_agent(lambda: native_loop(Model(call("lookup", order="7"), "Done.").client()))

    chat = traced.spans().chats[1]
    assert (chat["react.input.offset"], len(chat.json("gen_ai.input.messages"))) == (0, 4)


def test_a_growing_prompt_is_exported_once(traced):
    client = Model(" Look.\nAction: search[cats]", " Enough.\nAction: finish[four]").client()

    def loop():
        prompt = "Use search or finish.\nQuestion: legs?\nThought:"
        prompt += ask(client, prompt).choices[0].message.content + "\nObservation: four legs\nThought:"
        ask(client, prompt)

    run_agent(loop)
    spans = traced.spans()
    first, last = spans.turns
    assert (first.name, first["react.thought"], first["react.observation.text"]) == (
        "turn search",
        "Look.",
        "four legs",
    )
    assert (last["react.thought"], last["react.answer"]) == ("Enough.", "four")
    assert first["react.prompt.hash"] == last["react.prompt.hash"]
    assert first["react.prompt.source"] == "first_message"
    assert "Question" not in spans.chats[1]["gen_ai.input.messages"]


def test_a_wrapped_tool_keeps_its_result_apart_from_what_was_shown(traced):
    search = turnspan.tool("search", version=2)(lambda query: "a long page about cats")
    client = Model("Thought: look\nAction: search[cats]", "Action: finish[four]").client()

    def loop():
        messages = opening()
        text = text_loop(client, messages=messages)
        messages += [{"role": "assistant", "content": text}]
        messages += [{"role": "user", "content": f"Observation: {search('cats')[:6]}"}]
        text_loop(client, messages=messages)

    run_agent(loop)
    spans = traced.spans()
    turn, (tool,) = spans.turns[0], spans.tools
    assert (turn["react.observation.text"], turn["react.observation.shown"]) == (
        "a long page about cats",
        "a long",
    )
    assert turn["react.action.input"] == "cats"
    assert (tool.parent, tool["react.inferred"], tool["react.tool.version"]) == (turn, False, "2")
    assert tool.json("gen_ai.tool.call.arguments") == {"query": "cats"}


def test_a_result_sent_as_json_is_not_shown_twice(traced):
    registry = turnspan.tools({"lookup": lambda order: {"order": order, "城市": "北京"}})
    run_agent(lambda: native_loop(Model(call("lookup", order="7"), "Done.").client(), registry))

    turn = traced.spans().turns[0]
    assert turn["react.observation.text"] == '{"order": "7", "城市": "北京"}'
    assert "react.observation.shown" not in turn


def test_parallel_calls_are_linked_by_their_arguments(traced):
    wrapped = turnspan.tool(lookup)
    client = Model(Say(calls=[("a", "lookup", {"order": "1"}), ("b", "lookup", {"order": "2"})])).client()

    def loop():
        ask(client, "both", tools=[LOOKUP])
        wrapped("2"), wrapped(order="1")

    run_agent(loop)
    spans = traced.spans()
    assert [tool["gen_ai.tool.call.id"] for tool in spans.tools] == ["b", "a"]
    assert spans.turns[0]["react.action.names"] == ["lookup", "lookup"]
    assert spans.turns[0]["react.observation.text"] == "order 1 has shipped"
    assert spans.runs[0]["react.run.outcome"] == "unfinished"


def test_what_really_ran_overrides_what_was_parsed(traced):
    wrapped = turnspan.tool(lookup)
    client = Model("Action: search[7]", "I will just check it.", "Done.").client()

    def loop():
        for order in "78":
            ask(client, f"step {order}")
            wrapped(order)
        ask(client, "last")

    run_agent(loop)
    turns = traced.spans().turns
    assert [turn.get("react.action.name") for turn in turns] == ["lookup", "lookup", None]
    assert (turns[1]["react.turn.outcome"], turns[1]["react.thought"]) == ("action", "I will just check it.")


def test_a_tool_run_after_a_stated_answer_leaves_the_turn_final(traced):
    save = turnspan.tool("save")(lambda text: "saved")
    run_agent(lambda: save(text_loop(Model("Final Answer: 4").client())))

    spans = traced.spans()
    assert (spans.turns[0]["react.turn.outcome"], spans.runs[0]["react.answer"]) == ("final", "4")
    assert spans.tools[0].parent is spans.turns[0]


@pytest.mark.parametrize("signature", ["pair", "keywords", "call"])
def test_one_dispatcher_stands_for_every_tool(traced, signature):
    inner = turnspan.tool(requires=["orders:read"])(lookup)

    def execute(name, arguments):
        return inner(**json.loads(arguments))

    def run_tool(name, **arguments):
        return inner(**arguments)

    def handle(tool_call):
        return inner(**json.loads(tool_call.function.arguments))

    def loop():
        asked = (
            ask(Model(call("lookup", order="7")).client(), "?", tools=[LOOKUP])
            .choices[0]
            .message.tool_calls[0]
        )
        if signature == "pair":
            turnspan.tool(execute)("lookup", asked.function.arguments)
        elif signature == "keywords":
            turnspan.tool(run_tool)("lookup", order="7")
        else:
            turnspan.tool(handle)(asked)

    run_agent(loop, permissions=["orders:read"])
    (tool,) = traced.spans().tools
    assert (tool.name, tool.json("gen_ai.tool.call.arguments")) == ("execute_tool lookup", {"order": "7"})
    assert (tool["gen_ai.tool.call.id"], tool["react.permissions.verdict"]) == ("call_1_0", "ok")


def test_an_unreadable_action_is_unparsed_and_no_error(traced):
    client = Model('Action: {"tool": "search", "input": ', "Answer: sorry").client()
    run_agent(lambda: text_loop(client, "Observation: invalid format"))

    turn = traced.spans().turns[0]
    assert (turn["react.turn.outcome"], turn["react.observation.text"]) == ("unparsed", "invalid format")
    assert not turn.failed


def test_a_parser_of_ones_own_comes_first(traced):
    def parser(text):
        name, bang, given = text.partition("!")
        return {"action": name, "input": given} if bang else None

    turnspan.instrument(parser=parser)
    run_agent(lambda: text_loop(Model("search!cats", "Answer: four").client(), "four legs"))

    first, last = traced.spans().turns
    assert (first["react.action.name"], first["react.action.input"]) == ("search", "cats")
    assert (first["react.observation.text"], last["react.answer"]) == ("four legs", "four")


@pytest.mark.parametrize(
    ("follow_up", "outcome"),
    [("Observation: 4", "action"), ("4", "action"), ("Thanks, and in Rust?", "final"), (None, "final")],
)
def test_a_code_fence_is_an_action_only_if_the_loop_runs_it(traced, follow_up, outcome):
    client = Model("Try this.\n```python\nprint(2 + 2)\n```", "Done.").client()
    run_agent(lambda: text_loop(client, *filter(None, [follow_up])))

    turn = traced.spans().turns[0]
    assert turn["react.turn.outcome"] == outcome
    assert turn.get("react.observation.text") == ("4" if outcome == "action" else None)


def test_a_thought_and_its_action_in_two_calls_are_one_turn(traced):
    client = Model(" I need to look.", " search[cats]").client()

    def loop():
        prompt = "Question: legs?\nThought 1:"
        ask(client, prompt + ask(client, prompt).choices[0].message.content + "\nAction 1:")

    run_agent(loop)
    (turn,) = traced.spans().turns
    assert (turn["react.thought"], turn["react.action.name"]) == ("I need to look.", "search")
    assert turn["react.turn.input_tokens"] == 200


def test_a_failed_attempt_stays_with_its_retry(traced):
    client = Model(call("lookup", order="7"), Raw({"error": {"message": "busy"}}, 503), "Done.").client()

    def loop():
        messages = opening()
        try:
            native_loop(client, messages=messages)
        except Exception:
            native_loop(client, messages=messages)

    run_agent(loop)
    first, last = traced.spans().turns
    assert first["react.observation.text"] == "order 7 has shipped"
    assert [chat.get("error.type") for chat in last.children] == ["InternalServerError", None]
    assert (last["react.turn.outcome"], last.failed) == ("final", False)


@pytest.mark.parametrize("wrapped", [True, False])
def test_a_call_inside_a_tool_belongs_to_that_tool(traced, wrapped):
    client = Model(call("summarise", page="text"), "A summary.", "Done.").client()

    def summarise(page):
        return ask(client, f"Summarise: {page}").choices[0].message.content

    registry = {"summarise": turnspan.tool(summarise) if wrapped else summarise}
    run_agent(lambda: native_loop(client, registry))

    first, last = traced.spans().turns
    assert first.shape() == ("turn summarise", ["chat gpt-4o", ("execute_tool summarise", ["chat gpt-4o"])])
    assert (first["react.turn.input_tokens"], first["react.observation.text"]) == (200, "A summary.")
    assert last.children[0]["react.input.offset"] == 2


@pytest.mark.parametrize("wrap_tool", [True, False])
@pytest.mark.parametrize("wrap_inner", [True, False])
@pytest.mark.parametrize("wrap_outer", [True, False])
def test_an_agent_called_as_a_tool_nests_under_it(traced, wrap_outer, wrap_inner, wrap_tool):
    client = Model(
        call("delegate", task="find order 7"), call("lookup", order="7"), "Shipped.", "Done."
    ).client()

    def inner(task):
        return native_loop(client, messages=opening(task, "You find orders."))

    def delegate(task):
        return (turnspan.agent(inner) if wrap_inner else inner)(task)

    def outer():
        return native_loop(client, {"delegate": turnspan.tool(delegate) if wrap_tool else delegate})

    (turnspan.agent(outer) if wrap_outer else outer)()
    parent, child = traced.spans().runs
    assert (child.parent.name, child.parent.parent.parent) == ("execute_tool delegate", parent)
    assert child["react.run.parent_id"] == parent["react.run.id"]
    assert (parent["react.run.turns"], child["react.run.turns"]) == (2, 2)
    assert parent["react.run.input_tokens"] == 200


def test_the_template_is_hashed_if_declared(traced):
    run_agent(lambda: native_loop(Model("Hi.").client()), prompt="You serve {customer}.")

    spans = traced.spans()
    for span in spans.turns + spans.runs:
        assert (span["react.prompt.hash"], span["react.prompt.source"]) == (
            sha256("You serve {customer}."),
            "template",
        )


def test_an_invented_tool_never_names_a_span(traced):
    client = Model(call("made_up_1"), "Sorry.").client()
    run_agent(lambda: native_loop(client, tools=offer("lookup")))

    turn = traced.spans().turns[0]
    assert turn.shape() == ("turn", ["chat gpt-4o", "execute_tool"])
    assert turn["react.action.name"] == "made_up_1"


@pytest.mark.parametrize(
    ("granted", "verdict", "missing", "excess"),
    [
        (["read", "write"], "ok", None, None),
        (["read"], "missing", ["write"], None),
        (["admin", "read", "write"], "excess", None, ["admin"]),
        (None, "unknown", None, None),
    ],
)
def test_permissions(traced, granted, verdict, missing, excess):
    registry = {"lookup": turnspan.tool(requires=["write", "read"])(lookup)}
    run_agent(
        lambda: native_loop(Model(call("lookup", order="7"), "Done.").client(), registry), permissions=granted
    )

    spans = traced.spans()
    for span in (spans.turns[0], spans.tools[0]):
        found = [
            span.get(f"react.permissions.{key}")
            for key in ("required", "granted", "missing", "excess", "verdict")
        ]
        assert found == [["read", "write"], granted, missing, excess, verdict]


def test_a_grant_is_asked_at_each_call_and_a_context_narrows_it(traced):
    held = {"read", "write"}
    revoke = turnspan.tool("revoke", requires="read")(lambda: held.discard("read"))
    client = Model(call("revoke"), call("revoke"), "Done.").client()
    with turnspan.context(permissions=["read"]):
        run_agent(lambda: native_loop(client, {"revoke": revoke}), permissions=lambda: held)

    assert [tool["react.permissions.verdict"] for tool in traced.spans().tools] == ["ok", "missing"]


def test_state_is_read_before_and_after_each_turn(traced):
    class Shop:
        def __init__(self):
            self.cart = []

        @turnspan.agent(state=lambda self: {"cart": self.cart})
        def serve(self):
            return native_loop(Model(call("add", item="tea"), "Done.").client(), {"add": self.add})

        def add(self, item):
            self.cart.append(item)
            return "added"

    Shop().serve()
    first, last = traced.spans().turns
    assert (first.json("react.state.before"), first.json("react.state.after")) == (
        {"cart": []},
        {"cart": ["tea"]},
    )
    assert last["react.state.before"] == last["react.state.after"] == first["react.state.after"]


def test_a_summary_of_the_result_stays_in_its_turn(traced):
    client = Model(call("lookup", order="7"), "Shipped.", "It has shipped.").client()
    wrapped = turnspan.tool(lookup)

    def summarised(order):
        return text_loop(client, messages=opening(f"Shorten: {wrapped(order)}", "Write summaries."))

    run_agent(lambda: native_loop(client, {"lookup": summarised}))
    first, last = traced.spans().turns
    assert (first["react.observation.text"], first["react.observation.shown"]) == (lookup("7"), "Shipped.")
    assert (len(first.under("chat")), first.flags, last.flags) == (2, set(), set())


def test_a_critics_verdict_is_not_the_runs_answer(traced):
    client = Model(call("lookup", order="7"), "It has shipped.", "PASS").client()

    def loop():
        answer = native_loop(client)
        text_loop(client, messages=opening(f"Judge: {answer}", "Be a critic."))
        return answer

    run_agent(loop)
    (run,) = traced.spans().runs
    assert (run["react.answer"], run.flags) == ("It has shipped.", set())


def test_a_call_in_the_background_does_not_hold_the_turn_open(traced):
    asked, release = threading.Event(), threading.Event()
    slow = Model(decide=lambda request: (asked.set(), release.wait(30), "A title")[2]).client()

    def loop():
        (title := threading.Thread(target=ask, args=(slow, "Name this chat."))).start()
        asked.wait(30)
        answer = native_loop(Model(call("lookup", order="7"), call("lookup", order="8"), "Both.").client())
        release.set()
        title.join()
        return answer

    run_agent(loop)
    (run,) = traced.spans().runs
    assert [turn.get("react.observation.text") for turn in run.children] == [lookup("7"), lookup("8"), None]
    assert (run["react.answer"], run["react.run.input_tokens"], run.flags) == ("Both.", 400, set())


def test_prose_that_the_loop_rejects_is_unparsed(traced):
    run_agent(lambda: text_loop(Model("Sure!", "Answer: 4").client(), "Your reply was not valid JSON."))

    assert [turn["react.turn.outcome"] for turn in traced.spans().turns] == ["unparsed", "final"]


def test_a_helper_called_on_a_returned_answer_leaves_it_an_answer(traced):
    remember = turnspan.tool("remember")(lambda text: None)

    def loop():
        remember(answer := text_loop(Model("It has shipped.").client()))
        return answer

    run_agent(loop)
    (run,) = traced.spans().runs
    assert (run["react.run.outcome"], run["react.answer"], run.flags) == ("final", "It has shipped.", set())


def test_an_answer_that_looks_like_a_call_of_no_tool_on_offer(traced):
    run_agent(lambda: native_loop(Model("Thought: it is stuck.\nAction: Restart[router]").client()))

    (run,) = traced.spans().runs
    assert (run["react.run.outcome"], run.flags) == ("final", set())


def test_an_observation_sent_as_the_assistant(traced):
    client, messages = Model('{"name":"search","args":"cats"}', "Answer: 4").client(), opening()

    def loop():
        reply = json.dumps(json.loads(text_loop(client, messages=messages)))
        text_loop(client, messages=messages + [{"role": "assistant", "content": c} for c in (reply, "four")])

    run_agent(loop)
    assert traced.spans().turns[0]["react.observation.text"] == "four"


def test_state_is_read_under_no_lock_of_ours(traced):
    def state():
        # As if the program's own lock were held by a thread that is calling a tool.
        (other := threading.Thread(target=turnspan.tool(lookup), args=("7",))).start()
        other.join(20)
        return other.is_alive()

    run_agent(lambda: text_loop(Model("Action: a[b]", "Answer: 4").client(), "c"), state=state)
    assert {turn["react.state.after"] for turn in traced.spans().turns} == {"false"}
