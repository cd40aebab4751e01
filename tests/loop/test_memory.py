"""Open inferred runs are bounded in bytes, and one that was shrunk goes on as if it had not been."""

import base64
import contextvars
import gc
import os
import tracemalloc

import pytest
from support.loops import LOOKUP, ask, native_loop, opening, text_loop
from support.model import Model
from support.wire import call

import turnspan
from turnspan._profile.sources import Ledger
from turnspan._runs.matching import memory

RUNS = 30


def held_by(make_run, traced):
    """The bytes that stay allocated for each abandoned run."""
    model = Model(decide=lambda _: model.requests.clear() or call("lookup", order="7"))
    client = model.client()
    contextvars.Context().run(make_run, client)
    traced.spans()
    tracemalloc.start()
    try:
        for _ in range(RUNS):
            contextvars.Context().run(make_run, client)
        traced.spans()
        traced.receiver.bodies.clear()
        gc.collect()
        return tracemalloc.get_traced_memory()[0] / RUNS
    finally:
        tracemalloc.stop()


def noise(size):
    return os.urandom(size // 2).hex()


@pytest.mark.parametrize("where", ["question", "system", "history"])
def test_an_idle_run_gives_up_its_text(traced, monkeypatch, where):
    monkeypatch.setattr(memory, "WHOLE_BYTES", 1)

    def make_run(client):
        messages = {
            "question": [{"role": "user", "content": noise(400_000)}],
            "system": opening(system=noise(400_000)),
            "history": [{"role": role, "content": noise(20_000)} for role in ["assistant", "user"] * 10],
        }
        client.post(
            "/chat/completions", cast_to=object, body={"model": "gpt-4o", "messages": messages[where]}
        )

    assert held_by(make_run, traced) < 70_000
    assert traced.spans().runs == []


def test_an_idle_run_packs_its_ledger(traced, monkeypatch):
    def ledgers():
        traced.spans()
        gc.collect()
        return sum(type(each) is Ledger for each in gc.get_objects())

    monkeypatch.setattr(memory, "WHOLE_BYTES", 1)
    client, before = Model(decide=lambda _: call("lookup", order="7")).client(), ledgers()
    for _ in range(5):
        contextvars.Context().run(ask, client, noise(20), tools=[LOOKUP])

    assert ledgers() - before <= 1  # the newest run stays whole
    assert traced.spans().runs == []


def test_an_image_is_never_kept(traced):
    def make_run(client):
        url = f"data:image/png;base64,{base64.b64encode(os.urandom(300_000)).decode()}"
        ask(client, [{"type": "image_url", "image_url": {"url": url}}], tools=[LOOKUP])

    assert held_by(make_run, traced) < 100_000


def native(interrupt):
    client = Model(call("lookup", order="7"), call("lookup", order="8"), "Shipped.").client()
    messages = opening("Where is it? " * 500, "You help. " * 500)
    native_loop(client, {"lookup": lambda order: interrupt() or order * 5000}, messages)


def trimmed(interrupt):
    client, messages = (
        Model(*[call("lookup", order=order) for order in "789"], "Shipped.").client(),
        opening(),
    )

    def lookup(order):
        del messages[2:-3]
        return interrupt() or order * 5000

    native_loop(client, {"lookup": lookup}, messages)


def text(interrupt):
    model = Model("Action: search[7]", "Action: search[8]", "Final Answer: 9")
    messages = [{"role": "user", "content": "Where is it? " * 500}]
    for observation in "78":
        reply = text_loop(model.client(), messages=messages)
        interrupt()
        messages += [
            {"role": "assistant", "content": reply},
            {"role": "user", "content": f"Observation: {observation}"},
        ]
    text_loop(model.client(), messages=messages)


def growing(interrupt):
    client, prompt = (
        Model("Action: search[7]", "Action: search[8]", "Final Answer: 9").client(),
        "Where? " * 900,
    )
    for observation in "789":
        prompt += f"\n{ask(client, prompt).choices[0].message.content}\nObservation: {observation}\n"
        interrupt()


@pytest.mark.parametrize("journal", ["off", "on"])
@pytest.mark.parametrize("loop", [native, trimmed, text, growing])
def test_a_run_that_was_shrunk_is_recorded_just_the_same(traced, monkeypatch, loop, journal):
    turnspan.instrument(journal=journal)
    other = Model(decide=lambda _: call("lookup", order="1")).client()
    shrunk, shrink = [], memory.Run.shrink
    monkeypatch.setattr(memory.Run, "shrink", lambda run, **how: shrunk.append(run.id) or shrink(run, **how))

    def interrupt():
        with turnspan.context(user_id="someone else"):
            contextvars.copy_context().run(ask, other, noise(20), tools=[LOOKUP])

    for user, limit in (("roomy", 2**30), ("tight", 1)):
        monkeypatch.setattr(memory, "WHOLE_BYTES", limit)
        with turnspan.context(user_id=user):
            loop(interrupt)

    spans = traced.spans()
    differing = ("id", "chain.hash", "chain.prev", "model_seconds", "tool_seconds")

    def recorded(run):
        inside = [span for span in spans if span.get("react.run.id") == run["react.run.id"]]
        return [
            {key: value for key, value in span.attributes.items() if not key.endswith(differing)}
            for span in inside
        ]

    roomy, tight = [run for run in spans.runs if run["user.id"] != "someone else"]
    assert tight["react.run.id"] in shrunk
    assert recorded(tight) == recorded(roomy)


def test_what_cannot_be_hashed_ends_the_oldest_runs(traced, monkeypatch):
    monkeypatch.setattr(memory, "WHOLE_BYTES", 1)
    monkeypatch.setattr(memory, "SHRUNK_BYTES", 1_000_000)
    client = Model(decide=lambda _: "Action: search[7]").client()
    for _ in range(10):
        ask(client, noise(100_000))

    reasons = [run["react.run.end_reason"] for run in traced.final_spans().runs]
    assert reasons == ["evicted"] * 5 + ["exit"] * 5


def test_the_tasks_of_idle_runs_count_against_the_limit(traced, monkeypatch):
    monkeypatch.setattr(memory, "WHOLE_BYTES", 1)
    monkeypatch.setattr(memory, "SHRUNK_BYTES", 50_000)
    client = Model(decide=lambda _: call("lookup", order="7")).client()
    tasks = [noise(12_000) for _ in range(10)]
    for task in tasks:
        contextvars.Context().run(ask, client, task, tools=[LOOKUP])

    runs = traced.final_spans().runs
    assert runs[0]["react.run.end_reason"] == "evicted"
    assert runs[-1]["react.run.end_reason"] == "exit"
    assert all(task in run["gen_ai.input.messages"] for task, run in zip(tasks, runs, strict=True))
