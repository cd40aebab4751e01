"""Everything that typical loops export and store, compared with the files in `snapshots/`.

After a change that is meant to alter them, run `make snapshots` and read the diff.
"""

import contextlib
import os
from pathlib import Path

import openai
import pytest
from journal import independent
from support import loops
from support.loops import LOOKUP, ask, native_loop, offer, opening, text_loop
from support.model import Model, Raw
from support.snapshots import Clock, Snapshot
from support.wire import Say, call

import turnspan

SNAPSHOTS = Path(__file__).with_name("snapshots")
PRICES = {"gpt-4o": {"input": 2, "output": 10, "cache_read": 1}}
LABELS = "Write Thought: and Action: tool[input], and wait for an Observation:. End with Final Answer:."
LOOPS = {}


class Scene:
    """A model that takes 100 ms over each reply, and a tool that takes 10."""

    def __init__(self, clock):
        self._clock = clock

    def client(self, *replies):
        remaining = iter(replies)

        def decide(request):
            self._clock.wait(100)
            return next(remaining)

        return Model(decide=decide).client()

    def lookup(self, order):
        self._clock.wait(10)
        if order == "0":
            raise LookupError("no such order")
        return loops.lookup(order)

    def tool(self, name="lookup", **options):
        return turnspan.tool(name, version=1, **options)(self.lookup)


def loop(function):
    """Adds a loop that is run as it is written."""
    LOOPS[function.__name__] = function
    return function


def agent(function):
    """Adds a loop that is run as the body of an agent."""
    LOOPS[function.__name__] = turnspan.agent("support")(function)
    return function


@loop
def native_tool_call(scene):
    client = scene.client(call("lookup", "I should look.", order="7"), Say("Shipped.", cached=40))
    with turnspan.context(conversation_id="c1", user_id="u1"):
        support = turnspan.agent("support", permissions=["orders:read"])(native_loop)
        support(client, {"lookup": scene.tool(requires=["orders:read"])}, temperature=0)


@loop
def native_tool_call_with_nothing_wrapped(scene):
    native_loop(scene.client(call("lookup", order="7"), "Shipped."), {"lookup": scene.lookup})


@agent
def parallel_tools_out_of_order_and_one_never_run(scene):
    names = ["first", "second", "third"]
    client = scene.client(Say(calls=[(f"call_{name}", name, {"order": "7"}) for name in names]))
    ask(client, "Check all three.", tools=offer(*names))
    scene.tool("second")("7")
    scene.tool("first")("7")


@agent
def tool_inside_a_tool(scene):
    track = turnspan.tool("track", version=1)(lambda order: scene.tool()(order).upper())
    native_loop(scene.client(call("track", order="7"), "Shipped."), {"track": track})


@agent
def text_react(scene):
    client = scene.client("Thought: Look.\nAction: lookup[7]", "Thought: Found.\nFinal Answer: Shipped.")
    text_loop(client, "Observation: shipped", messages=opening(system=LABELS))


@loop
def growing_prompt(scene):
    client = scene.client(" Look.\nAction: lookup[7]", " Found.\nAction: finish[shipped]")
    prompt = f"{LABELS}\nQuestion: Where is order 7?\nThought:"
    prompt += ask(client, prompt).choices[0].message.content
    ask(client, f"{prompt}\nObservation: {scene.lookup('7')}\nThought:")


@agent
def code_as_action(scene):
    text_loop(scene.client("Add them.\n```python\nprint(2 + 2)\n```", "It is 4."), "Observation: 4")


@agent
def prose_rejected(scene):
    client = scene.client("It has shipped.", "Final Answer: Shipped.")
    text_loop(client, "Invalid format. Try again.", messages=opening(system=LABELS))


@agent
def stream_left_early(scene):
    with ask(scene.client("Order 7 left the warehouse on Monday."), "Where is it?", stream=True) as stream:
        for _ in range(3):
            next(stream)


@agent
def explicit_turns(scene):
    with turnspan.turn() as turn:
        turn.thought("The parcel was lost.")
        turn.action("refund", {"order": "7"})
        turn.approval(True, by="supervisor")
        turn.observation({"refunded": True})
        turn.state(before={"paid": True}, after={"paid": False})
        turn.usage(input_tokens=900, output_tokens=40, model="gpt-4o")
    with turnspan.turn() as turn:
        turn.answer(ask(scene.client("Refunded."), "Tell the customer.").choices[0].message.content)
    turnspan.score("resolved", True)


@agent
def agent_inside_a_tool(scene):
    client = scene.client(call("delegate", task="Find order 7."), "Shipped.", "It has shipped.")

    @turnspan.tool(version=1)
    def delegate(task):
        return turnspan.agent("clerk")(text_loop)(client, messages=opening(task, "You find orders."))

    native_loop(client, {"delegate": delegate})


@loop
def guard_refuses_a_tool_and_then_a_turn(scene):
    guard = turnspan.Guard(enforce_permissions=True, max_turns=1)
    support = turnspan.agent("support", permissions=["orders:read"], guard=guard)(native_loop)
    with pytest.raises(turnspan.Blocked):
        refund = scene.tool("refund", requires=["orders:write"])
        support(scene.client(call("refund", order="7")), {"refund": refund})


@agent
def failed_tool_and_retried_call(scene):
    # No body, since versions of openai quote one differently in the error's message.
    client = scene.client(call("lookup", order="0"), Raw([], 503), "Not found.")
    messages, registry = opening(), {"lookup": scene.tool()}
    with contextlib.suppress(openai.InternalServerError):
        native_loop(client, registry, messages)
    native_loop(client, registry, messages)


@loop
def content_off(scene):
    turnspan.instrument(content="none")
    client = scene.client(call("lookup", "I should look.", order="7"), "Shipped.")
    turnspan.agent("support")(native_loop)(client, {"lookup": scene.tool()}, tools=[LOOKUP])


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_matches_its_snapshot(traced, monkeypatch, tmp_path, name):
    monkeypatch.setattr("sys.argv", ["shop.py"])  # an inferred run is named after the program
    journal = tmp_path / "journal"
    turnspan.instrument(journal=journal, prices=PRICES)
    LOOPS[name](Scene(Clock(monkeypatch)))
    assert turnspan.flush()
    snapshot = Snapshot(traced.final_spans())

    # The snapshot names each chain hash after its turn, so the hashes themselves are checked here.
    assert independent.verify(journal) > 0
    metrics = traced.receiver.metrics()
    metrics.pop("react.lost_spans", None)  # only our own provider counts them
    sections = [snapshot.spans(), snapshot.metrics(metrics), snapshot.journal(journal)]
    found = "\n\n".join("\n".join(lines) for lines in sections) + "\n"
    path = SNAPSHOTS / f"{name}.txt"
    if os.environ.get("UPDATE_SNAPSHOTS") and traced.tracer_provider is None:
        path.write_text(found, encoding="utf-8")
    assert found == path.read_text(encoding="utf-8")


def test_every_snapshot_has_a_loop():
    assert {path.stem for path in SNAPSHOTS.iterdir()} == set(LOOPS)
