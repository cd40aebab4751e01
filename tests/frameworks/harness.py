"""Runs one of the programs in agents/ against a scripted model."""

import json
from collections import deque
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from support import programs
from support.model import Model
from support.otlp import Receiver, Spans

AGENTS = Path(__file__).with_name("agents")
DECORATED = Path(__file__).with_name("decorated.py")
# With these, a framework talks to the model and to nothing else.
OFFLINE = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "LANGCHAIN_TRACING_V2": "false",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "true",
    "LITELLM_LOCAL_MODEL_COST_MAP": "true",
    "LITELLM_MODE": "PRODUCTION",  # otherwise it loads any .env file above it
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "PYDANTIC_AI_NO_BANNER": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
}


@dataclass
class Outcome:
    output: str
    errors: str
    requests: list
    spans: Spans

    def runs(self, case):
        """The outermost runs of a case, which is known by its model's name."""
        runs = [run for run in self.spans.runs if run.parent is None]
        return [run for run in runs if run.under("turn")[0]["react.turn.model"] == case]


def run_program(program, scripts, folder, *, options=(), traced=True, decorated=False):
    """`scripts` holds each case's replies: a list, or a function of the request."""
    left = {case: script if callable(script) else deque(script) for case, script in scripts.items()}

    def decide(request):
        script = left[request["model"]]
        return script(request) if callable(script) else script.popleft()

    receiver = Receiver()
    with Model(decide=decide) as model:
        environment = {
            "no_proxy": "127.0.0.1",
            **OFFLINE,
            **model.environment,
            **(receiver.environment if traced else {}),
            "OPENAI_API_BASE": model.url,
            "ANTHROPIC_API_BASE": model.url.removesuffix("/v1"),
            "ANTHROPIC_BASE_URL": model.url.removesuffix("/v1"),
            "ANTHROPIC_API_KEY": "unused",
            "PYTHONHASHSEED": "0",  # some prompts list a set
        }
        command = (str(DECORATED), program, *scripts) if decorated else (str(AGENTS / program), *scripts)
        try:
            if traced:
                done = programs.turnspan("run", *options, *command, env=environment, cwd=folder)
            else:
                done = programs.python(*command, env=environment, cwd=folder)
        finally:
            receiver.close()
    assert done.returncode == 0, done.stderr
    assert not [case for case, script in left.items() if not callable(script) and script]
    # Cases that run several agents at once send their requests in any order.
    requests = sorted(json.dumps(request) for request in model.requests)
    return Outcome(done.stdout, done.stderr, requests, receiver.spans())


class Trial:
    """One program's cases, run once in each way that a test asks for."""

    def __init__(self, program, scripts, folder):
        self.run = partial(run_program, program, folder=folder)
        self.scripts = scripts

    @cached_property
    def plain(self):
        return self.run(self.scripts, traced=False)

    @cached_property
    def traced(self):
        return self.run(self.scripts)

    @cached_property
    def decorated(self):
        return self.run(self.scripts, decorated=True)


def outline(run):
    """Each turn as its answer, or as its (tool, result) pairs. A nested run follows its tool's result."""
    turns = []
    for turn in run.under("turn"):
        tools = [
            (tool["gen_ai.tool.name"], tool.get("gen_ai.tool.call.result"), *map(outline, tool.under("run")))
            for tool in turn.under("tool")
        ]
        turns.append(sorted(tools) or turn.get("react.answer"))
    return turns
