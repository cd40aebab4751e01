"""Workers of `multiprocessing` and subprocesses are traced and guarded as their parent is."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import programs

import turnspan

AGENT = """
import json, multiprocessing, subprocess, sys
from concurrent.futures import ProcessPoolExecutor

def ask(prompt):
    if "Observation" in prompt:
        return '{"type": "final", "answer": "four"}'
    return '{"type": "action", "tool": "add", "input": {"a": 2, "b": 2}}'

def add(a, b):
    return a + b

TOOLS = {"add": add}

def solve(prompt="2 + 2?"):
    while (step := json.loads(ask(prompt)))["type"] != "final":
        prompt += f"\\nObservation: {TOOLS[step['tool']](**step['input'])}"
    return step["answer"]

def attempt():
    try:
        print(solve(), flush=True)
    except Exception as error:
        print(type(error).__name__, flush=True)

def in_child(method, job, *args):
    process = multiprocessing.get_context(method).Process(target=job, args=args)
    process.start()
    process.join()

def mask(text):
    return text.replace("four", "masked")
"""
TARGETS = ["--agent", "solve", "--llm", "ask", "--tool", "add"]
KEYWORDS = "agent='solve', llm='ask', tools='TOOLS'"
TREE = ("invoke_agent solve", [("turn add", ["chat", "execute_tool add"]), ("turn", ["chat"])])
METHODS = ["fork", "spawn", "forkserver"]


def script(*main, top=""):
    body = "".join(f"    {line}\n" for line in main)
    return programs.write("shop.py", f"{AGENT}\n{top}\nif __name__ == '__main__':\n{body}")


@pytest.mark.parametrize("method", METHODS)
def test_every_kind_of_worker_is_traced(receiver, method):
    program = script(
        f"in_child({method!r}, in_child, {method!r}, attempt)",
        f"context = multiprocessing.get_context({method!r})",
        "with context.Pool(1) as pool: pool.apply(attempt)",
        "with ProcessPoolExecutor(1, context) as pool: pool.submit(solve).result()",
        "solve()",
    )
    done = programs.turnspan("run", *TARGETS, program, env=receiver.environment)

    spans = receiver.spans()
    assert (done.stdout, done.stderr, spans.shape()) == ("four\n" * 2, "", [TREE] * 4)
    assert {span.resource["service.name"] for span in spans} == {"shop"}
    assert not any(tool["react.inferred"] for tool in spans.tools)


@pytest.mark.parametrize("is_repeated", [False, True])
def test_keywords_reach_a_worker(receiver, is_repeated):
    start = f"import turnspan; turnspan.instrument({KEYWORDS}, redactor=mask, guard='max_turns=5')"
    program = script(start, "in_child('forkserver', attempt)", top=start if is_repeated else "")
    programs.python(program, env=receiver.environment)

    spans = receiver.spans()
    assert spans.shape() == [TREE]
    assert "masked" in spans.turns[1]["react.answer"]


def test_what_cannot_cross_is_named_once_and_fails_safe(receiver):
    guard = "turnspan.Guard(max_turns=1, check_answer=lambda _: True)"
    program = script(
        f"import turnspan; turnspan.instrument({KEYWORDS}, redactor=lambda text: text, guard={guard})",
        "in_child('spawn', attempt); in_child('spawn', attempt)",
    )
    done = programs.python(program, env=receiver.environment)

    assert done.stdout == "Blocked\n" * 2
    assert done.stderr.count("setting redactor") == done.stderr.count("needs the Guard's check_answer") == 1
    assert [tool["gen_ai.tool.call.result"] for tool in receiver.spans().tools] == ["[withheld]"] * 2


@pytest.mark.parametrize("method", METHODS)
def test_work_handed_over_with_tracing_off_is_guarded_and_not_recorded(receiver, method):
    program = script(
        f"context = multiprocessing.get_context({method!r})",
        "(older := ProcessPoolExecutor(1, context)).submit(int).result()",
        "with older, turnspan.context(trace=False):",
        f"    in_child({method!r}, in_child, {method!r}, attempt)",
        "    newer = context.Pool(1)",
        "    newer.apply(attempt), older.submit(attempt).result()",
        "newer.apply(solve, ['Observation: on record']), newer.close(), newer.join()",
        top="import turnspan",
    )
    done = programs.turnspan("run", *TARGETS, "--guard", "max_turns=1", program, env=receiver.environment)

    assert done.stdout == "Blocked\n" * 3
    assert receiver.spans().shape() == [("invoke_agent solve", [("turn", ["chat"])])]


def test_nor_is_a_subprocess_that_was_started_with_tracing_off(receiver):
    program = script(
        "if sys.argv[1:]: sys.exit(attempt())",
        "with turnspan.context(trace=False): subprocess.run([sys.executable, __file__, 'child'])",
        "subprocess.run([sys.executable, __file__, 'child'])",
        top="import turnspan",
    )
    done = programs.turnspan("run", "--subprocesses", *TARGETS, program, env=receiver.environment)

    assert (done.stdout, receiver.spans().shape()) == ("four\n" * 2, [TREE])


@pytest.mark.parametrize(
    "start", ["in_child('spawn', attempt)", "subprocess.run([sys.executable, __file__, 'child'], cwd='..')"]
)
def test_a_policy_and_its_rules_hold_in_a_child(receiver, start):
    programs.write("rules/shop_rules.py", "def no_sums(turn): return any(turn.actions) and 'it may not add'")
    policy = programs.write("rules/policy.toml", 'rules = ["shop_rules:no_sums"]\n[guard]\nrules = true')
    program = script(f"attempt() if sys.argv[1:] else {start}")
    options = ["--subprocesses", "--policy", policy, *TARGETS[:4]]
    done = programs.turnspan("run", *options, program, env=receiver.environment)

    (turn,) = receiver.spans().turns
    assert (done.stdout, turn["react.guard.rule"]) == ("Blocked\n", "rules")


DESK = """
import multiprocessing, os, subprocess, sys, turnspan
from concurrent.futures import ProcessPoolExecutor
from turnspan import Guard, context

refund = turnspan.tool(lambda: "ran", name="refund", requires=["write"])

@turnspan.llm
def think(prompt):
    turnspan.current_turn().usage(input_tokens=10, output_tokens=0)
    return "Answer: yes"

@turnspan.agent
def job(action=lambda: refund()):
    try:
        print(action(), flush=True)
    except turnspan.Blocked as refusal:
        print(refusal.rule, flush=True)

def think_twice():
    job(lambda: print(think("one"), flush=True) or think("two"))

def serve(jobs, done):
    while jobs.get():
        job()
        done.release()

def agree(name, arguments):
    return True

def under(guard, work):
    turnspan.agent(lambda: work(), name="desk", guard=guard)()

def alone(function):
    process = processes.Process(target=function)
    process.start()
    process.join()
"""


def desk(method, *main):
    start = f"processes = multiprocessing.get_context({method!r})"
    body = "".join(f"    {line}\n" for line in (start, *main))
    return programs.write("desk.py", f"{DESK}\nif __name__ == '__main__':\n{body}")


def jobs_done(receiver):
    runs = [run for run in receiver.spans().runs if run["gen_ai.agent.name"] == "job"]
    return [(run.get("user.id"), run.get("react.tag.tenant")) for run in runs]


@pytest.mark.parametrize("method", METHODS)
def test_each_job_has_its_senders_user_tags_and_permissions(receiver, method):
    program = desk(
        method,
        "jobs, done = processes.Queue(), processes.Semaphore(0)",
        "ways = [lambda: executor.submit(job).result(), lambda: pool.apply(job)]",
        "ways.append(lambda: (jobs.put(1), done.acquire()))",
        "with context(user_id='alice', tags={'tenant': 'acme'}, permissions=['write']):",
        "    executor, pool = ProcessPoolExecutor(1, processes), processes.Pool(1)",
        "    processes.Process(target=serve, args=[jobs, done]).start()",
        "    alone(job), [send() for send in ways]",
        "with context(user_id='bob', permissions=['read']): [send() for send in ways]",
        "[send() for send in ways]",
        "jobs.put(0), executor.shutdown(), pool.close(), pool.join()",
    )
    done = programs.turnspan("run", "--guard", "enforce_permissions=true", program, env=receiver.environment)

    assert (done.stdout.split(), done.stderr) == (["ran"] * 4 + ["enforce_permissions"] * 6, "")
    assert jobs_done(receiver) == [("alice", "acme")] * 4 + [("bob", None)] * 3 + [(None, None)] * 3


def test_a_runs_guard_reaches_a_spawned_worker_or_refuses(receiver):
    program = desk(
        "spawn",
        "def unseen(name, arguments): return True",
        "jobs, done = processes.Queue(), processes.Semaphore(0)",
        "processes.Process(target=serve, args=[jobs, done]).start()",
        "under(Guard(allow=[]), lambda: (jobs.put(1), done.acquire(), jobs.put(0), alone(job)))",
        "with ProcessPoolExecutor(1, processes) as pool:",
        "    for approve in (agree, unseen, lambda *_: True):",
        "        under(Guard(risky=['refund'], approve=approve), lambda: pool.submit(job).result())",
        "    under(Guard(rules=[lambda turn: None]), lambda: pool.submit(job).result())",
        "    under(Guard(max_tokens=15), lambda: (think('zero'), pool.submit(think_twice).result()))",
    )
    done = programs.turnspan("run", program, env=receiver.environment)

    refusals = ["allow", "allow", "ran", "approve", "approve", "rules", "Answer: yes", "max_tokens"]
    assert done.stdout.splitlines() == refusals
    assert "did not reach this process" in done.stderr
    assert "max_tokens cannot be enforced: each process counts by itself" in done.stderr


def test_a_guard_reaches_workers_where_nothing_is_traced():
    program = desk(
        "spawn",
        "(pool := ProcessPoolExecutor(1, processes)).submit(int).result()",
        "from turnspan._process.lifecycle import hold_guards",
        "hold_guards(), under(Guard(allow=[]), lambda: (alone(job), pool.submit(job).result()))",
        "pool.submit(job).result()",
    )
    done = programs.python(program)

    assert (done.stdout.split(), done.stderr) == (["allow", "allow", "ran"], "")


def test_any_subprocess_passes_on_the_limits_and_only_python_learns_the_user(receiver):
    program = desk(
        "spawn",
        "if sys.argv[1:]:",
        "    from turnspan._integrations.inheritance import VARIABLE, Inheritance",
        "    assert Inheritance.unpack(os.environ[VARIABLE]).work.identity.user_id is None",
        "    sys.exit(job())",
        "with context(user_id='alice'):",
        "    under(Guard(allow=[]), lambda: subprocess.run([sys.executable, __file__, 'child']))",
        "    line = f'{sys.executable} {__file__} child'",
        "    under(Guard(allow=[]), lambda: subprocess.run(line, shell=True))",
    )
    done = programs.turnspan("run", "--subprocesses", program, env=receiver.environment)

    assert (done.stdout, done.stderr) == ("allow\n" * 2, "")
    assert jobs_done(receiver) == [("alice", None), (None, None)]


def test_a_child_that_cannot_read_the_policy_runs_no_tool():
    policy = programs.write("policy.toml", "[guard]\nmax_turns = 5")
    done = programs.turnspan("run", "--policy", policy, desk("spawn", "os.remove('policy.toml'), alone(job)"))

    assert done.stdout == "allow\n"


def test_the_guard_setting_is_not_said_to_be_lost(receiver):
    program = script("outer()", top="def outer(): in_child('spawn', attempt)")
    options = [*TARGETS[2:], "--agent", "outer", "--guard", "max_turns=1"]
    done = programs.turnspan("run", *options, program, env=receiver.environment)

    assert done.stdout == "Blocked\n"
    assert "cannot be enforced" not in done.stderr


def test_an_idle_worker_loads_little_and_still_passes_the_settings_on():
    programs.write("core.py", AGENT)
    source = """
        import multiprocessing, sys

        def in_child(job):
            process = multiprocessing.get_context("spawn").Process(target=job)
            process.start()
            process.join()

        def idle():
            print("opentelemetry" in sys.modules, flush=True)
            in_child(busy)

        def busy():
            import core
            core.attempt()

        if __name__ == "__main__":
            in_child(idle)
    """
    options = ["--llm", "core:ask", "--guard", "max_turns=1", "--subprocesses"]

    assert programs.turnspan("run", *options, programs.write("app.py", source)).stdout == "False\nBlocked\n"


@pytest.mark.parametrize(
    "start",
    [
        "subprocess.run([sys.executable, __file__, 'child'])",
        "subprocess.run(f'cd / && {sys.executable} {__file__} child', shell=True)",
        "subprocess.run([sys.executable, __file__, 'child'], env={**os.environ, 'PYTHONPATH': '.'})",
    ],
)
def test_a_subprocess_is_traced_only_when_asked(receiver, start):
    program = script(f"attempt() if sys.argv[1:] else {start}", top="import os")
    programs.turnspan("run", *TARGETS, program, env=receiver.environment)
    assert receiver.spans().shape() == []

    programs.turnspan("run", "--subprocesses", *TARGETS, program, env=receiver.environment)
    assert receiver.spans().shape() == [TREE]


@pytest.mark.parametrize("has_turnspan", [True, False])
def test_an_existing_sitecustomize_still_runs(monkeypatch, has_turnspan):
    programs.write("site/sitecustomize.py", "print('customized')")
    monkeypatch.setenv("PYTHONPATH", str(Path("site").absolute()))
    if not has_turnspan:
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", "bare"], check=True)
    python = sys.executable if has_turnspan else "bare/bin/python"
    command = [python, "-c", "import sys, sitecustomize; print(sys.path, sitecustomize.__file__)"]
    plain = programs.run(*command)
    turnspan.instrument(subprocesses=True)
    traced = programs.run(*command)

    assert (traced.stdout, traced.stderr) == (plain.stdout, "")
    assert traced.stdout.startswith("customized")


def test_the_environment_changes_only_while_it_is_asked_for():
    before = dict(os.environ)
    turnspan.instrument()
    assert os.environ == before
    turnspan.instrument(subprocesses=True)
    assert os.environ != before
    turnspan.uninstrument()
    assert os.environ == before
