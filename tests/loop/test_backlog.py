"""Spans are written on a thread of ours only where none of the program's code could tell."""

import threading

import pytest
from support import programs
from support.loops import native_loop
from support.model import Model
from support.wire import call

import turnspan
from turnspan._record import recorder, turn_span


@pytest.fixture
def written(monkeypatch):
    """The turns that this thread has written."""
    turns, write, here = [], turn_span.write_turn, threading.get_ident()

    def watched(writer, closed):
        turns.extend([closed.turn.facts.index] if threading.get_ident() == here else [])
        write(writer, closed)

    monkeypatch.setattr(turn_span, "write_turn", watched)
    return turns


def solve(**options):
    turnspan.agent(**options)(native_loop)(Model(call("lookup", order="7"), "Shipped.").client())


def test_only_our_own_provider_waits_and_a_flush_delivers_all(traced, provider, written):
    solve()
    assert written == ([] if provider == "default" else [1, 2])
    assert len(traced.spans()) == 6


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({"journal": ".turnspan"}, {}),
        ({"redactor": str.lower}, {}),
        ({"rules": {"none": lambda turn: None}}, {}),
        ({"guard": "max_turns=9"}, {}),
        ({}, {"permissions": lambda: ["orders:read"]}),
    ],
)
def test_nothing_waits_that_the_program_could_see(traced, written, settings, options):
    turnspan.instrument(**settings)
    solve(**options)
    assert written == [1, 2]


def test_nothing_waits_once_the_backlog_is_full(traced, written, monkeypatch):
    monkeypatch.setattr(recorder, "MOST_WAITING", 0)
    solve()
    assert written == [1, 2]


def test_a_span_that_ends_before_the_prices_have_loaded_is_not_lost_at_exit(receiver):
    source = """
        import openai, turnspan
        client = openai.OpenAI()
        client.chat.completions  # loaded now, so that the run is over before the reaper first wakes
        turnspan.instrument()

        @turnspan.agent
        def solve():
            turnspan.tool(lambda: "Ana", name="load_profile")()
            client.chat.completions.create(model="gpt-4o", messages=[{"role": "user", "content": "Hi"}])

        solve()
    """
    with Model("Hello.") as model:
        programs.python(programs.write("app.py", source), env=model.environment | receiver.environment)
    assert sorted(span.role for span in receiver.spans()) == ["chat", "run", "tool", "turn"]
