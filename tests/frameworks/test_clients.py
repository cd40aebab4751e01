"""Unedited tool loops on the providers' own clients, with no option."""

import functools
import re
from typing import NamedTuple

import pytest
from harness import AGENTS, OFFLINE, outline
from support import programs
from support.otlp import Receiver
from support.provider import ANSWER, RESULT, Provider

PROGRAM = str(AGENTS / "on_clients.py")
RANDOM_ID = re.compile(
    r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|call_[0-9a-f]{20,}"
)  # LiteLLM makes them up
NO_LOOKUPS = {
    "AWS_ACCESS_KEY_ID": "unused",
    "AWS_SECRET_ACCESS_KEY": "unused",
    "AWS_REGION_NAME": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
    "MISTRAL_SDK_TELEMETRY": "false",
    "no_proxy": "127.0.0.1",
}
# Each client, and its provider's name at an address that names none.
CLIENTS = {
    "gemini": "gcp.gemini",
    "gemini_async": "gcp.gemini",
    "bedrock": "aws.bedrock",
    "claude_on_bedrock": "aws.bedrock",
    "claude_on_vertex": "gcp.vertex_ai",
    "groq": "groq",
    "mistral": "openai",
    "ollama": "ollama",
    "cohere": "cohere",
    "litellm_anthropic": "anthropic",
    "litellm_gemini": "gcp.gemini",
    "litellm_gemini_async": "gcp.gemini",
    "litellm_bedrock": "aws.bedrock",
    "litellm_groq": "openai",
    "litellm_ollama": "ollama",
    "dspy": "openai",
    "dspy_async": "openai",
}
CASES = [f"{client}:{way}" for client in CLIENTS for way in ("whole", "streamed")]
ANSWERS = "".join(f"{case} {ANSWER}\n" for case in CASES)
LLM_TARGETS = (
    "google.genai.models:Models.generate_content,google.genai.models:Models.generate_content_stream,"
    "litellm:completion,litellm:acompletion,ollama:Client.chat,cohere.v2.client:V2Client.chat"
)
WAYS = {
    "no option": (),
    "wrapped": ("--tool", "lookup"),
    "llm targets": ("--llm", LLM_TARGETS),
    "llm targets and a guard": ("--llm", LLM_TARGETS, "--guard", "max_turns=5"),
}


class Outcome(NamedTuple):
    done: object
    requests: list
    spans: object


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clients")

    @functools.cache
    def run_once(*command):
        receiver, before = Receiver(), len(provider.requests)
        env = {
            **OFFLINE,
            **NO_LOOKUPS,
            "MODEL_URL": provider.url,
            "OLLAMA_API_BASE": provider.url,
            "DSPY_CACHEDIR": str(folder / "cache"),
        }
        if command:
            env |= receiver.environment | ({"TURNSPAN_JOURNAL": "journal"} if "--tool" in command else {})
        launch = programs.turnspan if command else programs.python
        done = launch(*command, PROGRAM, *CASES, env=env, cwd=folder)
        receiver.close()
        sent = [RANDOM_ID.sub("", str(request)) for request in provider.requests[before:]]
        return Outcome(done, sent, receiver.spans())

    def run(*command):
        outcome = run_once(*command)
        assert outcome.done.returncode == 0, outcome.done.stderr
        return outcome

    with Provider() as provider:
        yield run


@pytest.mark.parametrize("options", WAYS.values(), ids=WAYS)
def test_the_program_is_the_same(run, options):
    plain, traced = run(), run("run", *options)

    assert plain.done.stdout == traced.done.stdout == ANSWERS
    assert traced.requests == plain.requests
    assert "turnspan" not in traced.done.stderr
    assert (len(traced.spans.runs), len(traced.spans.chats)) == (len(CASES), len(plain.requests))


@pytest.mark.parametrize("options", WAYS.values(), ids=WAYS)
@pytest.mark.parametrize("case", CASES)
def test_one_right_run(run, options, case):
    span = sorted(run("run", *options).spans.runs, key=lambda each: each.start)[CASES.index(case)]
    chats = [chat for turn in span.under("turn") for chat in turn.under("chat")]

    assert outline(span)[1] == ANSWER
    ((name, observation),) = outline(span)[0]
    assert name == "lookup" and RESULT in observation
    assert (span["react.run.input_tokens"], span["react.run.output_tokens"]) == (200, 20)
    assert [chat["gen_ai.provider.name"] for chat in chats] == [CLIENTS[case.partition(":")[0]]] * 2
    assert not any(turn.flags for turn in span.under("turn"))
    # Open weights have no price at an address that names no provider.
    assert ("react.run.cost_usd" in span) == ("ollama" not in case and "litellm_groq" not in case)


def test_a_guard_stops_each(run):
    stopped = run("run", "--guard", "max_turns=1")

    assert stopped.done.stdout == "".join(f"{case} Blocked\n" for case in CASES)
    assert len(stopped.requests) == len(CASES)


def test_each_is_replayed(run):
    run("run", *WAYS["wrapped"])
    replayed = run("replay", "last", "--tool", "lookup")

    assert (replayed.done.stdout, replayed.requests) == (ANSWERS, [])
    assert "replayed the same" in replayed.done.stderr
