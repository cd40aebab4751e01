"""Whatever a loop does, in whatever order, the spans make a sound tree and the totals add up."""

import contextlib
import sys

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.loops import lookup, opening
from support.model import Model, Raw
from support.wire import Say, call

import turnspan
from turnspan._model.facts import TurnFacts
from turnspan._turns.actions import Action
from turnspan._turns.history import History, Trail
from turnspan._turns.prompts import PromptState
from turnspan._turns.run_state import RunState
from turnspan._turns.turn import LoopStyle, Turn

STATE = (RunState, Turn, TurnFacts, Action, History, PromptState, LoopStyle, Trail)

REPLIES = st.sampled_from(
    [
        call("lookup", order="7"),
        Say(calls=[("", "lookup", "{broken"), ("", "other", {})]),
        "Thought: hm\nAction: lookup[7]",
        "Thought: only this",
        "```python\nprint(1)\n```",
        "Final Answer: 4",
        "",
        Raw({}, 500),
        Raw({"choices": []}),
    ]
)
MOVES = st.recursive(
    st.tuples(st.sampled_from(["call", "stream", "abandon"]), REPLIES)
    | st.tuples(st.sampled_from(["tool", "observe", "trim", "by hand", "flush"]), st.none()),
    lambda inner: st.tuples(
        st.sampled_from(["agent", "turn", "in tool", "raise"]), st.lists(inner, max_size=4)
    ),
    max_leaves=12,
)


class Loop:
    def __init__(self):
        self.model, self.messages, self.kept = Model(decide=lambda request: self.reply), opening(), []
        self.client = self.model.client()

    def play(self, moves):
        for move, detail in moves:
            with contextlib.suppress(ZeroDivisionError):
                self.make(move, detail)

    def make(self, move, detail):
        if move in ("call", "stream", "abandon"):
            self.ask(move, detail)
        elif move in ("agent", "in tool"):
            (turnspan.agent if move == "agent" else turnspan.tool)(self.play)(detail)
        elif move == "turn":
            with turnspan.turn():
                self.play(detail)
        elif move == "raise":
            turnspan.agent(lambda: self.play(detail) or 1 / 0)()
        elif move == "tool":
            turnspan.tool(lookup)("7")
        elif move == "observe":
            self.messages.append({"role": "user", "content": "Observation: sent"})
        elif move == "trim":
            del self.messages[1:3]
        elif move == "by hand":
            turnspan.current_turn().action("note")
        else:
            turnspan.flush()

    def ask(self, move, reply):
        self.reply = reply
        if isinstance(reply, Raw) and reply.status == 500:
            with pytest.raises(Exception, match="500"):
                self.client.chat.completions.create(model="gpt-4o", messages=self.messages)
            return
        result = self.client.chat.completions.create(
            model="gpt-4o", messages=self.messages, stream=move != "call"
        )
        if move == "call":
            self.messages += [choice.message for choice in result.choices]
        else:
            self.kept.append(list(result) if move == "stream" else (result, next(result, None)))


@pytest.fixture
def outside_writes(monkeypatch):
    """Each assignment to the state machine's objects by code outside its package."""
    found = []

    def assign(state, name, value):
        caller = sys._getframe(1)
        is_inside = caller.f_globals["__name__"].startswith("turnspan._turns.")
        if not (is_inside or (caller.f_code.co_name == "__init__" and caller.f_locals["self"] is state)):
            found.append(f"{caller.f_globals['__name__']} sets {type(state).__name__}.{name}")
        object.__setattr__(state, name, value)

    for kind in STATE:
        monkeypatch.setattr(kind, "__setattr__", assign)
    return found


@settings(
    derandomize=True, max_examples=120, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
@given(moves=st.lists(MOVES, max_size=6))
def test_any_loop(traced, swallowed, outside_writes, moves):
    traced.receiver.bodies.clear()
    turnspan.instrument()
    loop = Loop()
    loop.play(moves)

    spans = traced.final_spans()
    assert not swallowed
    assert outside_writes == []
    assert len(spans.chats) == len(loop.model.requests)
    assert all(span.start <= span.end and (span.parent is not None or not span.parent_id) for span in spans)
    for run in spans.runs:
        turns = sorted(run.under("turn"), key=lambda turn: turn["react.turn.index"])
        assert [turn["react.turn.index"] for turn in turns] == list(range(1, run["react.run.turns"] + 1))
        chats = [chat for chat in spans.chats if chat["react.run.id"] == run["react.run.id"]]
        assert run.get("react.run.input_tokens", 0) == sum(
            chat.get("gen_ai.usage.input_tokens", 0) for chat in chats
        )
        links = {turn["react.chain.hash"]: turn["react.chain.prev"] for turn in turns}
        head = run.get("react.chain.hash")
        for _ in turns:
            head = links.pop(head)
        assert not any(
            "react.action.name" in turn for turn in turns if turn.get("react.turn.outcome") == "final"
        )
