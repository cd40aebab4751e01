"""`turnspan run`, patching by name, and `opentelemetry-instrument`."""

import importlib
import os
import signal
import sys
import textwrap
from pathlib import Path

import pytest
from support import programs
from support.model import Model

import turnspan

INTROSPECTION = """
    '''The docstring.'''
    from __future__ import annotations
    import pickle, sys

    def solve(): ...

    print(sys.argv, sys.path, __name__, __file__, __doc__, __package__, __spec__ and __spec__.name)
    print(sorted(globals()), sys.stdin.read(), pickle.loads(pickle.dumps(solve)) is solve)
    print(vars(sys.modules["__main__"]) is globals(), "openai" in sys.modules, "anthropic" in sys.modules)
    solve()
"""
JSON_AGENT = """
    import json

    REPLIES = iter([
        '{"type": "action", "tool": "add", "input": {"a": 2, "b": 2}}',
        '{"type": "final", "answer": "4"}',
    ])

    def ask(prompt):
        return next(REPLIES)

    REGISTRY = {}
    REGISTRY["add"] = lambda a, b: a + b

    def solve(question):
        prompt = question
        while (step := json.loads(ask(prompt)))["type"] != "final":
            prompt += f"\\nObservation: {REGISTRY[step['tool']](**step['input'])}"
        return step["answer"]

    if __name__ == "__main__":
        print(solve("2 + 2?"))
"""
JSON_TREE = [("invoke_agent solve", [("turn add", ["chat", "execute_tool add"]), ("turn", ["chat"])])]
QUIET = {"TURNSPAN_CONSOLE": "off", "TURNSPAN_JOURNAL": "off"}


def same_as_python(*arguments, options=()):
    plain = programs.python(*arguments, input="typed")
    traced = programs.turnspan("run", *options, *arguments, input="typed", env=QUIET)
    said = traced.stderr.partition("turnspan: the program ended, and no model call was seen.")[0]
    assert (traced.stdout, said, traced.returncode) == (plain.stdout, plain.stderr, plain.returncode)
    return plain


@pytest.mark.parametrize("options", [(), ("--agent", "solve")])
@pytest.mark.parametrize("program", [("app/main.py",), ("-m", "app.main"), ("app",)])
def test_the_program_sees_what_python_would_give_it(program, options):
    programs.write("app/main.py", INTROSPECTION)
    programs.write("app/__main__.py", INTROSPECTION)

    assert "typed True" in same_as_python(*program, "--agent", "-m", "--", "a b", options=options).stdout


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ("raise SystemExit(7)", 7),
        ("raise SystemExit('a message')", 1),
        ("raise BrokenPipeError('mine') from KeyError(1)", 1),
        ("import signal as s; s.signal(2, s.default_int_handler); s.raise_signal(2)", -signal.SIGINT),
        ("import os; os.kill(os.getpid(), 15)", -signal.SIGTERM),
        ("syntax error", 1),
    ],
)
def test_exit_codes_signals_and_tracebacks(body, status):
    script = programs.write("app.py", f"def solve():\n    {body}\n\nsolve()\n")

    assert same_as_python(script, options=("--agent", "solve")).returncode == status


@pytest.mark.parametrize(
    "saved", [lambda s: s.encode("utf-8-sig"), lambda s: ("# coding: gbk\n" + s).encode("gbk")]
)
def test_a_script_as_editors_save_it(saved):
    Path("app.py").write_bytes(saved("def solve():\r\n\tprint(ascii('长'))\r\nsolve()"))

    assert same_as_python("app.py", options=("--agent", "solve")).stdout == "'\\u957f'\n"


@pytest.mark.parametrize("by_variable", [False, True])
def test_a_single_file_with_no_client(receiver, by_variable):
    script = programs.write("agent.py", JSON_AGENT)
    options = [] if by_variable else ["--agent", "solve", "--llm", "ask", "--tools", "REGISTRY"]
    variables = (
        {"TURNSPAN_AGENT": "agent:solve", "TURNSPAN_LLM": "ask", "TURNSPAN_TOOLS": "REGISTRY"}
        if by_variable
        else {}
    )
    done = programs.turnspan("run", *options, script, env=receiver.environment | variables)

    spans = receiver.spans()
    assert (done.stdout, done.stderr, spans.shape()) == ("4\n", "", JSON_TREE)
    assert (spans.turns[0]["react.observation.text"], spans.tools[0]["react.inferred"]) == ("4", False)
    assert spans[0].resource["service.name"] == "agent"


def test_targets_in_a_module_that_the_program_imports(receiver):
    programs.write("lib/core.py", JSON_AGENT)
    script = programs.write("app.py", "from lib.core import solve\nsolve('?')")
    targets = ["--agent", "lib.core:solve", "--llm", "lib.core:ask", "--tools", "lib.core:REGISTRY"]
    done = programs.turnspan(
        "run",
        *targets,
        "--tool",
        "lib.unused:f",
        "--tool",
        "lib.core:slove",
        script,
        env=receiver.environment,
    )

    assert receiver.spans().shape() == JSON_TREE
    assert "lib.unused:f was never reached" in done.stderr
    assert "Did you mean solve?" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--agent", "slove", "agent.py"], "Did you mean solve?"),
        (["--agent", "agnet:solve", "agent.py"], "Did you mean agent"),
        (["--guard", "max_turns=none", "agent.py"], "--guard cannot be"),
        (["missing.py"], "There is no file missing.py"),
        (["-m", "missing"], "No module named missing"),
        ([], "Name the script"),
    ],
)
def test_a_wrong_call_runs_nothing(arguments, message):
    programs.write("agent.py", JSON_AGENT)
    done = programs.turnspan("run", *arguments)

    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)
    assert message in done.stderr


def test_a_guard_from_the_command_line():
    done = programs.turnspan(
        "run", "--llm", "ask", "--guard", "max_turns=1", programs.write("agent.py", JSON_AGENT)
    )

    assert (done.returncode, done.stdout) == (1, "")
    assert "Blocked: the run has reached turn 1, its limit" in done.stderr


def test_patch_and_its_undoing(traced, monkeypatch):
    programs.write(
        "shop.py",
        "class Shop:\n    @staticmethod\n    def serve():\n        return find()\ndef find():\n    return 7",
    )
    programs.write("front.py", "from shop import find")
    monkeypatch.syspath_prepend(".")
    front, shop = importlib.import_module("front"), sys.modules["shop"]
    original = shop.find
    turnspan.patch(agent="shop:Shop.serve", tool=["shop:find", "shop:find"])

    assert (shop.Shop().serve(), front.find()) == (7, 7)
    assert traced.spans().shape() == [("invoke_agent serve", ["execute_tool find"]), "execute_tool find"]
    with pytest.raises(ValueError, match="Did you mean serve"):
        turnspan.patch(agent="shop:Shop.srve")
    turnspan.uninstrument()
    assert shop.find is front.find is original


def test_opentelemetry_instrument(receiver):
    pytest.importorskip("opentelemetry.distro")
    script = programs.write(
        "app.py", "import openai\nopenai.chat.completions.create(model='gpt-4o', messages=[])"
    )
    launcher = Path(sys.executable).with_name("opentelemetry-instrument")
    variables = {"OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf", "OTEL_LOGS_EXPORTER": "none"}
    with Model("Hi.") as model:
        done = programs.run(
            launcher, sys.executable, script, env=receiver.environment | model.environment | variables
        )

    assert (done.returncode, done.stderr) == (0, "")
    assert receiver.spans().shape() == [("invoke_agent app", [("turn", ["chat gpt-4o"])])]


def test_targets_outlast_the_programs_own_instrument(receiver):
    source = JSON_AGENT.replace("import json", "import json, turnspan; turnspan.instrument(idle_timeout=9)")
    source = source.replace("    if __name__", "    turnspan.instrument(idle_timeout=8)\n    if __name__")
    options = ["--agent", "solve", "--llm", "ask", "--tools", "REGISTRY"]
    done = programs.turnspan("run", *options, programs.write("agent.py", source), env=receiver.environment)

    assert (done.stderr, receiver.spans().shape()) == ("", JSON_TREE)


def command(name, source, first_line=f"#!{sys.executable}"):
    path = Path(programs.write(f"bin/{name}", f"{first_line}\n{textwrap.dedent(source)}"))
    path.chmod(0o755)
    return {"PATH": f"{path.parent.absolute()}{os.pathsep}{os.environ['PATH']}", **QUIET}


@pytest.mark.parametrize(
    "first_line", [f"#!{sys.executable}", f"#!/bin/sh\n'''exec' '{sys.executable}' \"$0\" \"$@\"\n' '''"]
)
def test_a_console_script_runs_as_it_would_alone(first_line):
    env = command("serve", "import sys; print(sys.argv, sys.path); sys.exit(3)", first_line)
    Path("serve").mkdir()
    plain, traced = programs.run("serve", "-m", env=env), programs.turnspan("run", "serve", "-m", env=env)
    assert (traced.stdout, traced.stderr, traced.returncode) == (plain.stdout, "", 3)

    Path("serve").rmdir()
    assert programs.turnspan("run", programs.write("serve", "print('here')"), env=env).stdout == "here\n"


def test_a_console_script_beside_the_interpreter():
    assert "pytest" in programs.turnspan("run", "pytest", "--version", env={"PATH": os.defpath}).stdout


@pytest.mark.parametrize(
    "words", [["python", "agent.py"], [sys.executable, "-m", "agent"], ["python3", "-u", "agent.py"]]
)
def test_python_before_the_program(receiver, words):
    programs.write("agent.py", JSON_AGENT)
    options = ["--agent", "solve", "--llm", "ask", "--tools", "REGISTRY"]
    done = programs.turnspan("run", *options, *words, env=receiver.environment)

    assert (done.stdout, done.stderr, receiver.spans().shape()) == ("4\n", "", JSON_TREE)


def test_a_command_that_is_not_ours(receiver):
    programs.write("agent.py", JSON_AGENT)
    command("foreign", "", "#!/other/bin/python3")
    env = command("start", f"exec {sys.executable} agent.py", "#!/bin/sh") | receiver.environment
    assert "belongs to another Python" in programs.turnspan("run", "foreign", env=env).stderr
    assert "--subprocesses" in programs.turnspan("run", "start", env=env).stderr

    options = ["--subprocesses", "--agent", "solve", "--llm", "ask", "--tools", "REGISTRY"]
    done = programs.turnspan("run", *options, "start", env=env)
    assert (done.stdout, done.stderr, receiver.spans().shape()) == ("4\n", "", JSON_TREE)


@pytest.mark.parametrize(
    ("name", "restart"),
    [
        ("manage", "subprocess.run([sys.executable, *sys.argv], env={**os.environ, 'RUN_MAIN': 'true'})"),
        ("gunicorn", "os.execvpe(sys.executable, [sys.executable, *sys.argv], {'GUNICORN_PID': '1'})"),
    ],
)
def test_a_server_that_restarts_itself_stays_guarded(name, restart):
    programs.write("bin/agent.py", JSON_AGENT)
    source = f"""
        import agent, os, subprocess, sys
        if os.environ.keys() & {{"RUN_MAIN", "GUNICORN_PID"}}:
            print([name for name in os.environ if name == "_TURNSPAN_PARENT"])
            agent.solve("2 + 2?")
        else:
            {restart}
    """
    options = ["--llm", "agent:ask", "--guard", "max_turns=1"]
    done = programs.turnspan("run", *options, name, "runserver", env=command(name, source))

    assert done.stdout == "[]\n"
    assert "Blocked: the run has reached turn 1" in done.stderr


def write_program_that_extends_its_path():
    Path("vendor/lib").mkdir(parents=True)
    programs.write("vendor/lib/greeter.py", "def greet(): print('hello')")
    programs.write("vendor/lib/front.py", "from greeter import greet")
    programs.write(
        "app.py",
        """
        import pathlib, sys
        sys.path.insert(0, str(pathlib.Path(__file__).parent / "vendor" / "lib"))
        import front
        front.greet()
        """,
    )


@pytest.mark.parametrize(
    "arguments", [["front:greet", "app.py"], ["greeter:greet", "app.py"], ["greeter:greet", "-m", "app"]]
)
def test_a_target_in_a_folder_that_the_script_puts_on_the_path(receiver, arguments):
    write_program_that_extends_its_path()
    done = programs.turnspan("run", "--agent", *arguments, env=receiver.environment)

    assert (done.returncode, done.stdout) == (0, "hello\n")
    assert receiver.spans().shape() == ["invoke_agent greet"]


def test_a_mistyped_package_is_reported_when_a_script_that_extends_its_path_ends():
    write_program_that_extends_its_path()
    done = programs.turnspan("run", "--agent", "greter:greet", "app.py")

    assert (done.returncode, done.stdout) == (0, "hello\n")
    assert "never reached: greter was not imported" in done.stderr
