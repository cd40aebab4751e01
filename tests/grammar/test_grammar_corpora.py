"""The reply grammars against two public sets of real runs."""

import json
from pathlib import Path

import pytest

from turnspan._read.grammar import ParsedAction, Reading, read_growth, read_observations, read_reply

DATA = Path(__file__).resolve().parents[3] / "shared" / "data"


def messages(name):
    path = DATA / name
    if not path.exists():
        pytest.skip(f"the public runs in ../shared/data/{name} are not here")
    return [m for line in path.read_text("utf-8").splitlines() for m in json.loads(line)["messages"]]


def fireact_turns():
    history = messages("fireact-hotpotqa.jsonl")
    return [
        (m["content"], history[i + 1]["content"]) for i, m in enumerate(history) if m["role"] == "assistant"
    ]


def test_every_fireact_reply_reads_right():
    turns = fireact_turns()
    assert len(turns) == 659
    for reply, _ in turns:
        thought, call = reply.removeprefix("Thought: ").split("\nAction: ")
        name, argument = call[:-1].split("[", 1)
        if name == "finish":
            expected = Reading("final", thought.strip(), answer=argument.strip(), expects_thought=True)
        else:
            expected = Reading(
                "action", thought.strip(), [ParsedAction(name, argument.strip())], expects_thought=True
            )
        assert read_reply(reply) == expected
        assert read_reply(reply.removeprefix("Thought:"), cue="thought") == expected


def test_every_fireact_observation_is_found_in_a_message_and_in_a_growing_prompt():
    for reply, message in fireact_turns():
        observation = message.removeprefix("Observation:").strip()
        assert read_observations(message) == ([observation], True)
        assert read_growth(f"{reply}\n{message}\nThought:", reply) == observation
        renumbered = reply.replace("\nAction:", "\nAction 2:").removeprefix("Thought:")
        assert read_growth(f"{renumbered}\nObservation 2: {observation}\nThought 3:", reply) == observation


def test_every_tau_bench_text_reply_is_an_answer():
    history = messages("tau-bench-airline.jsonl")
    tools = {call["function"]["name"] for m in history for call in m.get("tool_calls") or ()}
    replies = [m["content"] for m in history if m["role"] == "assistant" and m["content"]]
    assert len(replies) > 700
    for reply in replies:
        assert read_reply(reply) == read_reply(reply, offered=tools) == Reading("final", answer=reply)


def test_no_tau_bench_tool_result_or_user_message_is_changed():
    for message in messages("tau-bench-airline.jsonl"):
        if message["role"] in ("tool", "user"):
            assert read_observations(message["content"]) == ([message["content"]], False)
