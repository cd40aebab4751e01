"""A journal in format 1 that every later version must open. Never record it again: add another.

It is signed, and has a prune, a verdict, a checkpoint and a process that died in mid-line.
"""

import shutil
from pathlib import Path

import pytest
from journal import independent

from turnspan._model import names
from turnspan._offline.journal.reader import Journal

FIXTURE = Path(__file__).with_name("fixture")
HEAD = "1e3672076ba26a07538781247938c5c7fcb7d2e459217bf8067583b2d4c0a097"
OBSERVATION = "订单 7 已发货. " + "It left the warehouse on Monday. " * 8


@pytest.fixture(autouse=True)
def copied(folder):
    shutil.copytree(FIXTURE, folder)  # reading it makes an index


def test_it_verifies_at_every_level(folder, command):
    words = ("--head", HEAD, "--public-key", folder / "journal.pub", "--allow-open", "--json")
    result = command("verify", *words).json
    assert (result["problems"], result["turns"], result["signed_segments"]) == ([], 5, 4)
    assert [note["kind"] for note in result["notes"]] == ["pruned", "open", "torn"]
    assert independent.verify(folder) == result["records"] == 26


def test_its_runs_open_whole(folder):
    with Journal(folder) as journal:
        support, research = journal.runs()
    first, second, third = support.turns
    assert (support.whole, support.finished, research.whole, research.finished) == (True, True, True, False)
    assert list(support.prompts.values()) == ["You handle refunds for {shop}."]
    assert first.span.content[names.OBSERVATION] == first.actions[0].result == OBSERVATION
    assert [tool["name"] for tool in first.chats[0].content[names.TOOL_DEFINITIONS]] == ["lookup", "refund"]
    assert second.span.content[names.STATE_AFTER] == '{"refunded": ["7"]}'
    assert third.chats[0].evidence["reply"]["choices"][0]["message"]["content"] == "Please try tomorrow."
    assert [(verdict.turn_index, verdict.span_id) for verdict in support.evaluations] == [
        (2, second.span.span_id)
    ]
    assert (support.process.python, support.process.dependencies["openai"]) == ("3.11.7", "3.76.1")
    heard = research.turns[1].chats[0].content[names.INPUT_MESSAGES][-1]["parts"][0]["content"]
    assert heard == f"Observation: {OBSERVATION}"


def test_a_turn_with_its_model_under_the_older_name_shows_it(folder, command):
    with Journal(folder) as journal:
        support, _ = journal.runs()
    turn = support.turns[0].span
    assert names.TURN_MODEL not in turn.attributes
    assert turn.attributes[names.REQUEST_MODEL] in command("show", "ac01740e").out


def test_the_commands_read_it(command, receiver, monkeypatch):
    assert [run["agent"] for run in command("runs", "--json").json] == ["research", "support"]
    assert [hit["turn"] for hit in command("search", "发货", "--json").json] == [1, 1]
    assert "missing: needs orders:write" in command("show", "ac01740e").out
    assert "refunded 0/1 passed" in command("stats", "--by", "prompt").out
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.url)
    assert command("export").status == 0 and len(receiver.spans().turns) == 5
