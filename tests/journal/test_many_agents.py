"""`show`, `runs` and the live terminal, on turns of several actions and runs of several agents."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from journal.handmade import Story, record
from support.loops import ask, native_loop, opening
from support.model import Model
from support.wire import Say, call

import turnspan
from turnspan._model import names


def plain(text):
    """The lines of a text, with their indentation, and without ids, times and runs of spaces."""
    text = re.sub(r"\b[0-9a-f]{32}\b|(?<=run )[0-9a-f]{8}\b", "ID", text)
    text = re.sub(r"[\d.]+ (ms|s)\b", "TIME", text)
    return [re.sub(r"(?<=[^\s│]) {2,}", " ", line) for line in text.splitlines()]


def agent(name, *replies, **tools):
    """A tool or a program that runs an agent, whose model gives these replies."""
    client = Model(*replies).client()
    return turnspan.agent(name)(lambda: native_loop(client, tools, opening(f"Ask {name}.")))


@pytest.mark.parametrize("is_wrapped", [True, False])
def test_each_call_of_one_tool_has_its_own_result_time_and_error(folder, command, is_wrapped):
    def fetch(page):
        if page == "wiki":
            raise OSError("wiki is down")
        return f"text of {page}"

    turnspan.instrument(journal=folder, console=False)
    three = Say(None, [(None, "fetch", {"page": page}) for page in ("faq", "wiki", "blog")])
    agent("reader", three, "Done.", fetch=turnspan.tool(fetch) if is_wrapped else fetch)()
    turnspan.uninstrument()

    lines = plain(command("show", "--turn", 1).out)
    lines = [line.strip() for line in lines[lines.index("") + 2 :] if not line.startswith("  flag")]
    took = "· took TIME" if is_wrapped else "· took at most TIME"
    assert [line for line in lines if not line.startswith(("shown", "observation Error"))] == [
        *('action fetch {"page": "faq"}', "observation text of faq", took),
        *('action fetch {"page": "wiki"}', took),
        "· error OSError: wiki is down" if is_wrapped else "· error tool_error: Error: wiki is down",
        *('action fetch {"page": "blog"}', "observation text of blog", took),
    ]
    actions = command("show", "--json").json["turns"][0]["actions"]
    assert [each["result"] for each in actions[::2]] == ["text of faq", "text of blog"]
    assert [each["error_type"] for each in actions] == [None, "OSError" if is_wrapped else "tool_error", None]
    assert [each["seconds"] is not None for each in actions] == [is_wrapped] * 3


def test_a_question_is_not_called_a_prompt_and_packages_are_left_to_json(folder, command):
    turnspan.instrument(journal=folder, console=False)
    turnspan.agent("chat")(lambda: ask(Model("Paris.").client(), "Capital of France?"))()
    turnspan.uninstrument()

    assert [line for line in plain(command("show").out) if "France" in line] == [
        "  question Capital of France?"
    ]
    assert "pytest" not in command("show", "--full").out
    assert "pytest" in command("show", "--json").json["process"]["dependencies"]


def test_the_live_terminal_indents_nested_runs_below_what_began_them(capsys):
    turnspan.instrument(journal=False, console=True)
    clerk = turnspan.tool("clerk")(agent("clerk", "Found."))
    planner = agent("planner", call("clerk", "Delegate."), "Done.", clerk=clerk)
    turnspan.agent("crew")(lambda: planner())()

    assert [re.sub(r" · (gpt|TIME).*", "", line) for line in plain(capsys.readouterr().err)] == [
        "crew · run ID",
        "│  planner · run ID",
        "│  ├─ turn 1 begins",
        "│  │  reply Delegate.",
        "│  │  action clerk {}",
        "│  │  clerk · run ID",
        "│  │  ├─ turn 1",
        "│  │  │  answer Found.",
        "│  │  └─ final · 1 turn",
        "│  planner · run ID",
        "│  ├─ turn 1 ends",
        "│  │  thought Delegate.",
        "│  │  action clerk {}",
        "│  │  observation Found.",
        "│  ├─ turn 2",
        "│  │  answer Done.",
        "│  └─ final · 2 turns",
        "crew · run ID",
        "└─ final · 0 turns",
    ]


def outline(command, *words):
    """The headings, actions and totals that `show` prints."""
    kept = re.compile(r"[ │]*(run ID \w+|turn \d|action \w+|total .*|\d nested runs?|called by .*)")
    return [found[0] for line in plain(command("show", *words).out) if (found := kept.match(line))]


@pytest.mark.parametrize("wrap", [turnspan.tool, lambda name: lambda function: function])
def test_nested_runs_are_under_the_calls_that_began_them_with_their_cost(folder, command, wrap):
    turnspan.instrument(journal=folder, console=False)
    clerk = agent("clerk", "Found.")
    buyer = agent("buyer", call("find"), "Bought.", find=wrap("find")(lambda: clerk()))
    agent("planner", call("buy"), "Done.", buy=wrap("buy")(lambda: buyer()))()
    turnspan.uninstrument()

    assert outline(command) == [
        "run ID planner",
        "  total 550 tokens, $0.0018, with 2 nested runs",
        *("turn 1", "  action buy"),
        "  │ run ID buyer",
        "  │   total 330 tokens, $0.0010, with 1 nested run",
        *("  │ turn 1", "  │   action find"),
        *("  │   │ run ID clerk", "  │   │ turn 1"),
        *("  │ turn 2", "turn 2"),
    ]
    assert "buyer" not in command("show", "--turn", 2).out
    planner = command("show", "--json").json
    (nested,) = planner["turns"][0]["actions"][0]["nested_runs"]
    assert (nested["parent_run_id"], planner["nested_runs"]) == (planner["run_id"], [])
    assert planner["total_cost_usd"] == pytest.approx(5 * 0.00035)
    assert outline(command, nested["run_id"])[:2] == ["run ID buyer", "  called by ID planner"]

    rows = command("runs").out.splitlines()[1:]
    assert all("↳" in row and f"in {planner['run_id'][:8]}" in row for row in rows[:2])
    assert "2 nested" in rows[2] and "$0.0018" in rows[2] and "↳" not in rows[2]
    listed = command("runs", "--agent", "planner", "--json").json[0]
    assert [listed["cost_usd"], listed["total_cost_usd"]] == pytest.approx([2 * 0.00035, 5 * 0.00035])


def test_two_agents_at_once_are_each_under_their_own_call(folder, command):
    turnspan.instrument(journal=folder, console=False)
    both_running = threading.Barrier(2, timeout=60)

    @turnspan.tool
    def consult(name):
        client = Model(decide=lambda _: (both_running.wait(), "Yes.")[1]).client()
        return turnspan.agent(name)(lambda: native_loop(client))()

    @turnspan.agent
    def planner():
        client = Model(Say(None, [(None, "consult", {"name": name}) for name in ("law", "tax")])).client()
        ask(client, "May we?")
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(consult, ["tax", "law"]))

    planner()
    turnspan.uninstrument()
    assert outline(command)[3:] == [
        *("  action consult", "  │ run ID law", "  │ turn 1"),
        *("  action consult", "  │ run ID tax", "  │ turn 1"),
    ]


def test_runs_outside_any_turn_are_in_the_order_they_began(folder, command):
    turnspan.instrument(journal=folder, console=False)

    @turnspan.agent
    def crew():
        agent("finder", "Found.")()
        agent("writer", "Written.")()
        return ask(Model("Done.").client(), "Sum up.")

    crew()
    turnspan.uninstrument()
    assert outline(command)[2:] == [
        "2 nested runs",
        *("  │ run ID finder", "  │ turn 1", "  │ run ID writer", "  │ turn 1"),
        "turn 1",
    ]


def talk(user, *exchanges):
    """Hold the conversation `c1`. Each exchange is the messages to add, then the model's replies."""
    history = opening()[:1]
    for added, *replies in exchanges:
        history += [{"role": role, "content": text} for role, text in added]
        client = Model(*replies).client()
        with turnspan.context(user_id=user, conversation_id="c1"):
            turnspan.agent("desk")(native_loop)(client, {"count": lambda: "2"}, history)


def test_a_conversation_has_every_message_once_and_its_total(folder, command):
    turnspan.instrument(journal=folder, console=False)
    talk(
        "ann",
        ([("user", "How many?")], call("count"), "Which one?"),
        ([("user", "2")], "I will ask a colleague."),
        ([("assistant", "Bob here."), ("user", "Thanks."), ("assistant", "You are")], " welcome."),
    )
    turnspan.uninstrument()

    told = ("user message", "added reply", "prefill", "answer", "observation", "question", "total")
    for words in ([], ["--full"]):
        lines = map(str.strip, plain(command("show", "--conversation", "c1", *words).out))
        assert [line for line in lines if line.startswith(told)] == [
            *("user message How many?", "observation 2", "answer Which one?"),
            *("user message 2", "answer I will ask a colleague."),
            *("added reply Bob here.", "user message Thanks.", "prefill You are", "answer welcome."),
            "total 3 runs 4 turns 440 tokens $0.0014",
        ]
    whole = command("show", "--conversation", "c1", "--json").json
    assert whole["total_cost_usd"] == pytest.approx(4 * 0.00035)
    assert whole["runs"][1]["turns"][0]["messages"] == [{"role": "user", "text": "2", "kind": "new"}]


def test_a_conversation_is_one_users_and_is_named_alone(folder, command):
    turnspan.instrument(journal=folder, console=False)
    for user in ("ann", "bob"):
        talk(user, ([("user", f"I am {user}.")], "Hello."))
    turnspan.uninstrument()

    printed = command("show", "--conversation", "c1", "--user", "bob").out
    assert "I am bob." in printed and "I am ann." not in printed
    for words, cause in [
        ("--conversation c1", "--user: 'ann', 'bob'"),
        ("--conversation c2", "no run is in the conversation 'c2'"),
        ("--conversation c1 --user cat", "no run of user 'cat'"),
        ("last --conversation c1", "takes no run"),
        ("--user ann", "needs --conversation"),
    ]:
        refused = command("show", *words.split())
        assert (refused.status, refused.out) == (2, "") and cause in refused.err


def test_a_nested_run_that_another_process_stored_is_joined_by_its_parents_id(folder, command):
    planner, clerk = Story("planner").turn(), Story("clerk").turn()
    record(folder / "far", clerk.end({names.RUN_PARENT_ID: planner.id, names.RUN_COST: 0.5}))
    assert f"called by    {planner.id} (not in this journal)" in command("show").out

    record(folder / "near", planner.end({names.RUN_COST: 0.25}))
    assert "  │ run ID clerk" in outline(command)
    assert "$0.7500, with 1 nested run" in command("show").out


def test_a_reply_that_a_nested_run_gave_is_in_the_conversation_once(folder, command):
    turnspan.instrument(journal=folder, console=False)
    history = opening()[:1]
    for question, reply in [("Book it.", "Booked."), ("When?", "In May.")]:
        history.append({"role": "user", "content": question})
        booker = turnspan.agent("booker")(native_loop)

        @turnspan.agent
        def triage(reply=reply, booker=booker):
            Model(call("transfer")).client().chat.completions.create(model="gpt-4o", messages=history)
            return booker(Model(reply).client(), messages=history)

        with turnspan.context(conversation_id="c1"):
            triage()
    turnspan.uninstrument()

    printed = command("show", "--conversation", "c1").out
    assert re.findall(r"Book it\.|Booked\.|When\?|In May\.", printed) == [
        "Book it.",
        "Booked.",
        "When?",
        "In May.",
    ]
