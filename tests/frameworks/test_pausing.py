"""Agents that pause for a person, and are resumed in another process."""

import pytest
from harness import run_program
from support.wire import Say, call

WAYS = [(), ("--tool", "refund"), ("--agent", "solve"), ("--agent", "solve", "--tool", "refund")]


@pytest.mark.parametrize("options", WAYS, ids=" ".join)
def test_a_graph_pauses_and_is_resumed(tmp_path, options):
    paused, resumed = (
        run_program("pausing_graph.py", script, tmp_path, options=options).spans
        for script in ({"ask": [call("refund", order="7")]}, {"approve": ["The bank declined."]})
    )

    assert [turn["react.turn.outcome"] for turn in paused.turns] == ["paused"]
    assert not any("error.type" in span or span.flags for span in paused)
    assert [(turn.get("react.action.name"), turn.flags) for turn in resumed.turns] == [
        ("refund", {"tool_error"}),
        (None, set()),
    ]
    assert [tool.parent for tool in resumed.tools] == resumed.turns[:1]
    runs = [*paused.runs, *resumed.runs]
    assert [(run["react.run.outcome"], run["gen_ai.conversation.id"]) for run in runs] == [
        ("paused", "ticket-9"),
        ("final", "ticket-9"),
    ]


def test_an_agent_of_openais_sdk_pauses_and_is_resumed(tmp_path):
    options = ("--agent", "solve", "--tool", "shop:refund")
    asked = Say(None, [("call_Zk3vQ9xT7mW2pL8rN4sB6dYc", "refund", {"order": "7"})])
    paused, resumed = (
        run_program("pausing_agents_sdk.py", script, tmp_path, options=options).spans
        for script in ({"ask": [asked]}, {"approve": ["It is refunded."]})
    )

    assert ([turn["react.turn.outcome"] for turn in paused.turns], paused.tools) == (["paused"], [])
    assert [turn.get("react.action.name") for turn in resumed.turns] == ["refund", None]
    runs = [*paused.runs, *resumed.runs]
    assert [run["react.run.outcome"] for run in runs] == ["paused", "final"]
    assert runs[0]["gen_ai.conversation.id"] == runs[1]["gen_ai.conversation.id"]
