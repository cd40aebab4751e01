"""`turnspan retest`, on a program in another process whose prompt has changed."""

import json
import shutil
from pathlib import Path

import pytest
from support import programs
from support.model import Model
from support.wire import call

from turnspan._text.terminal import dollars

AGENT = """\
import asyncio, json, os, signal, sys, threading
import turnspan
from openai import OpenAI

client, histories = OpenAI(), {}
print("imported")

@turnspan.tool
def lookup(order):
    open("effects", "a").write("lookup")
    return "shipped"

@turnspan.tool(requires=["money"])
def refund(order):
    open("effects", "a").write("refund")

def solve(question, conversation_id, user_id):
    os.write(1, f"asked {question} by {user_id}\\n".encode())
    messages = histories.setdefault(conversation_id, [{"role": "system", "content": os.environ["PROMPT"]}])
    messages.append({"role": "user", "content": os.environ.get("TEMPLATE", "Customer: {}!").format(question)})
    while True:
        message = client.chat.completions.create(model="gpt-4o", messages=messages).choices[0].message
        messages.append(message)
        if not message.tool_calls:
            return message.content
        for call in message.tool_calls:
            result = globals()[call.function.name](**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})

if __name__ == "__main__":
    for question, conversation in ("order 1", "a"), ("order 2", "b"), ("order 3", "b"), ("order 4", "c"):
        with turnspan.context(conversation, "ann", ["money"], {"plan": "pro"}):
            solve(question, conversation, "ann")
"""


def decide(request):
    prompt, *_, last = (message["content"] for message in request["messages"])
    if request["messages"][-1]["role"] == "tool":
        return "It has \x1b[2Jleft." if prompt == "Be terse." else "It has shipped."
    order = last.partition("order ")[2][0]
    return call("refund" if prompt == "Be generous." and order == "2" else "lookup", order=order)


def record(folder, *targets):
    programs.write(folder / "agent.py", AGENT)
    with Model(decide=decide) as model:
        environment = {**model.environment, "PROMPT": "Help.", "TURNSPAN_JOURNAL": "journal"}
        done = programs.turnspan("run", *targets, "agent.py", cwd=folder, env=environment)
    assert done.returncode == 0, done.stderr
    listed = programs.turnspan("runs", "--json", "--journal", folder / "journal")
    return folder / "journal", [run["run_id"] for run in json.loads(listed.stdout)][::-1]


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    return record(tmp_path_factory.mktemp("recorded"))


@pytest.fixture
def retest(recorded):
    shutil.copytree(recorded[0], "journal")

    def retest(function, *words, more="", prompt="Help.", **env):
        programs.write("agent.py", AGENT + more)
        with Model(decide=decide) as model:
            env = {**model.environment, "PROMPT": prompt, "TURNSPAN_JOURNAL": "journal", **env}
            done = programs.turnspan("retest", function, *words, env=env)
        done.requests = model.requests
        print(done.stderr, done.stdout)
        return done

    yield retest
    assert not Path("effects").exists()


def verdicts(done):
    return [each["verdict"] for each in json.loads(done.stdout)]


def test_an_unchanged_program_asks_the_model_afresh_at_each_repeat(retest, recorded):
    done = retest("agent:solve", "--json", "--repeat", "2")

    assert (done.returncode, verdicts(done), len(done.requests)) == (0, ["same"] * 8, 16)
    first = json.loads(done.stdout)[0]
    assert first.pop("cost_usd") == first.pop("recorded_cost_usd") > 0
    assert first == {"run_id": recorded[1][0], "verdict": "same", "turn": None, "recorded": None, "now": None}
    assert done.stderr.startswith("Trying 4 runs, 2 times each. When recorded, that cost $0.")
    assert done.stderr.count("imported") == 1
    assert done.stderr.count("asked order 3 by ann") == done.stderr.count("acts the same in 2 of 2") / 2 == 2


def test_a_new_action_differs_and_the_rest_of_its_conversation_is_not_judged(retest, recorded):
    done = retest("agent:solve", prompt="Be generous.")

    _, second, third, _ = (run_id[:8] for run_id in recorded[1])
    assert done.returncode == 1
    refusal, _, rest = done.stdout.partition("\n\n")
    assert rest.startswith(
        f"1 of 3 act differently. 1 other run could not be judged.\n\nRun {second} differs\n  at turn 1\n"
        '    recorded: lookup {"order": "2"}\n    now:      refund {"order": "2"}\n    turns 2 -> 1, cost $'
    )
    assert f"Refused {third}: it follows run {second} in its conversation, which did not" in refusal
    unchanged = retest("agent:solve")
    assert (unchanged.stdout, unchanged.requests) == ("0 of 4 act differently.\n", [])


def test_an_answer_in_other_words_is_shown_as_text_and_the_try_is_the_users(retest, recorded):
    done = retest("agent:solve", "--journal", "journal", recorded[1][0], prompt="Be terse.")

    assert done.returncode == 0
    assert "recorded: It has shipped.\n    now:      It has \\x1b[2Jleft." in done.stdout
    assert done.stdout.endswith("`\n\n0 of 1 act differently.\n")
    new_id = done.stdout.split("`")[-2].split()[-1]
    shown = programs.turnspan("show", new_id, "--json", "--journal", "journal").stdout
    assert all(f'"{fact}"' in shown for fact in ("ann", "a", "pro", "money"))


def test_the_cost_that_is_announced_includes_nested_runs():
    desk = """
if __name__ == "__main__":
    turnspan.agent(name="desk")(lambda: turnspan.agent(solve)("order 5", "d", "ann"))()
"""
    programs.write("agent.py", AGENT.partition('if __name__ == "__main__":')[0] + desk)
    with Model(decide=decide) as model:
        env = {**model.environment, "PROMPT": "Help.", "TURNSPAN_JOURNAL": "journal"}
        assert programs.turnspan("run", "agent.py", env=env).returncode == 0
        inner, outer = json.loads(programs.turnspan("runs", "--json", env=env).stdout)
        done = programs.turnspan("retest", "agent:solve", env=env)

    assert (outer["cost_usd"], outer["nested_runs"]) == (None, 1)
    assert f"Trying 1 run. When recorded, that cost {dollars(inner['cost_usd'])}." in done.stderr


def test_a_run_whose_forerunner_is_not_selected_is_refused(retest, recorded):
    done = retest("agent:solve", recorded[1][2])

    assert (done.returncode, done.requests) == (2, [])
    assert "which is not selected" in done.stdout


def test_history_that_outlasts_a_conversation_is_refused(retest):
    done = retest("agent:shared", "--json", more="def shared(q): return solve(q, 'one', None)")

    assert done.returncode == 2
    assert "differs" not in verdicts(done)


def test_a_changed_template_needs_the_question_that_an_agent_records(retest):
    done = retest("agent:solve", "--json", TEMPLATE="Asked: {}")
    assert (verdicts(done), done.requests) == (["refused"] * 4, [])

    shutil.rmtree("journal")
    shutil.copytree(record(Path("other").absolute(), "--agent", "solve")[0], "journal")
    done = retest("agent:solve", "--json", "--agent", "agent:solve", TEMPLATE="Asked: {}")
    assert verdicts(done) == ["same"] * 4
    assert done.requests[0]["messages"][1]["content"] == "Asked: order 1"


@pytest.mark.parametrize(
    "more",
    [
        "async def f(q, conversation_id): return await asyncio.to_thread(solve, q, conversation_id, None)",
        "def f(q, conversation_id): yield solve(q, conversation_id, None)",
        "async def f(q, conversation_id): yield solve(q, conversation_id, None)",
    ],
)
def test_any_kind_of_function_is_read_to_its_end(retest, more):
    done = retest("agent:f", "--json", more=more, prompt="Be generous.")

    assert verdicts(done) == ["same", "differs", "refused", "same"]


@pytest.mark.parametrize("mishap", ["1 / 0", "sys.exit(0)", "os._exit(0)"])
def test_one_crash_fails_the_retest_and_spares_the_rest(retest, mishap):
    more = f"def f(q, conversation_id): return {mishap} if '3' in q else solve(q, conversation_id, None)"
    done = retest("agent:f", "--json", more=more)

    assert (done.returncode, verdicts(done)) == (2, ["same", "same", "refused", "same"])
    assert "it crashed with " in done.stderr


def test_a_leftover_thread_reaches_no_tool_and_no_later_try(retest):
    more = """
go = threading.Event()
late = threading.Thread(target=lambda: go.wait() and refund("9"))

def f(question, conversation_id):
    if question == "order 2":
        late.start()
    if question == "order 4":
        go.set()
        late.join()
    return solve(question, conversation_id, None)
"""
    assert verdicts(retest("agent:f", "--json", more=more)) == ["same"] * 4


def test_an_interrupt_prints_what_is_known(retest):
    more = """
signal.signal(signal.SIGINT, signal.default_int_handler)

def f(question, conversation_id):
    return signal.raise_signal(signal.SIGINT) if "2" in question else solve(question, conversation_id, None)
"""
    done = retest("agent:f", "--json", more=more)

    assert (done.returncode, verdicts(done)) == (130, ["same"])


def test_a_guards_budget_holds_for_each_run(retest):
    done = retest("agent:solve", "--json", "--guard", "max_cost_usd=0.0000001", prompt="Be terse.")

    assert verdicts(done) == ["differs", "differs", "refused", "differs"]
    assert len(done.requests) == 3
    first = json.loads(done.stdout)[0]
    assert (first["turn"], first["recorded"]) == (2, "It has shipped.")
    assert first["now"].startswith("Blocked: the run has cost $")


@pytest.mark.parametrize(
    ("words", "more", "message"),
    [
        (["agent.py:solve"], "", "is not pkg.mod:name"),
        (["agent:solv"], "", "has no attribute 'solv'"),
        (["agent:solve"], "import absent", "cannot import agent:solve: ModuleNotFoundError"),
        (["agent:solve"], "refund('1')", "it calls the tool refund before it is asked anything"),
        (["agent:f"], "def f(): pass", "cannot call agent:f with a question"),
        (["agent:solve", "--user", "bob"], "", "there is no run to try with user bob"),
    ],
)
def test_a_wrong_call_is_named(retest, words, more, message):
    done = retest(*words, more=more)

    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
