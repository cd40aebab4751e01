"""No hash confirms a guess at text that was withheld or masked."""

import base64
import hashlib
import re

import pytest
from support.loops import native_loop, offer, opening
from support.model import Model
from support.wire import call

import turnspan
from turnspan._model import names
from turnspan._model.values import Snapshot
from turnspan._turns.resuming import conversation_key
from turnspan._wrap.signatures import code_version

PINS = ("4821", "9035")


def hashes_in(span):
    """Those of a span's hashes that do not depend on its run's id."""
    found = {name: value for name, value in span.attributes.items() if re.search("hash|sha256", name)}
    return {name: value for name, value in found.items() if name != names.CHAIN_HASH}


@pytest.mark.parametrize("system", ["The customer's PIN is {}.", None])
def test_runs_that_differ_only_in_a_withheld_pin_have_the_same_hashes(traced, system):
    turnspan.instrument(content="none")
    for pin in PINS:
        messages = opening(f"Mine is {pin}", system.format(pin)) if system else opening(pin)[1:]
        (tool,) = offer("lookup")
        tool["function"]["description"] = f"Unlocks with {pin}."
        client = Model(call("lookup", order="7"), "Done.").client()
        native_loop(client, {"lookup": lambda order, pin=pin: pin}, messages, [tool])

    first, second = (hashes_in(run.children[0]) for run in traced.spans().runs)
    assert first == second
    assert set(first) == {names.PROMPT_HASH, names.TOOLS_HASH}


def test_withheld_prompts_are_still_told_apart_and_a_template_exactly(traced):
    turnspan.instrument(content="none")
    for system in ("Be brief.", "Be very brief.", "Be brief."):
        native_loop(Model("Done.").client(), messages=opening(system=system))
    turnspan.agent(prompt="Serve {name}.")(native_loop)(Model("Done.").client())

    brief, very_brief, again, template = (run[names.PROMPT_HASH] for run in traced.spans().runs)
    assert brief == again != very_brief
    assert template == hashlib.sha256(b"Serve {name}.").hexdigest()


def test_a_later_system_text_may_quote_an_observation_that_is_left_out(traced, tmp_path):
    turnspan.instrument(content=["messages"], journal=tmp_path / "journal")
    client = Model(call("lookup", order="7"), "Done.").client()

    @turnspan.agent
    def solve():
        for system in ("Be brief.", "The lookup said narcolepsy."):
            client.chat.completions.create(
                model="gpt-4o", messages=opening(system=system), tools=offer("lookup")
            )

    solve()
    first, second = (turn[names.PROMPT_HASH] for turn in traced.spans().turns)
    assert first == hashlib.sha256(b"Be brief.").hexdigest()
    assert second != hashlib.sha256(b"The lookup said narcolepsy.").hexdigest()
    (segment,) = (tmp_path / "journal").glob("*.jsonl")
    assert b"narcolepsy" not in segment.read_bytes()


@pytest.mark.parametrize("data", [b"4821", b"\xff4821", b"# settings\n" * 100 + b"password=4821"])
def test_bytes_that_are_short_or_text_leave_only_their_size(traced, data):
    encoded = base64.b64encode(data).decode()
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded}"}}
    lookup = turnspan.tool(name="lookup")(lambda order: [data, {"data": encoded}, image["image_url"]["url"]])
    messages = [{"role": "user", "content": [image]}]
    native_loop(
        Model(call("lookup", order="7"), "Done.").client(),
        {"lookup": lambda order: str(len(lookup(order)))},
        messages,
    )

    exported = traced.exported_bytes()
    assert f'{{"size": {len(data)}, "sha256": "[withheld]"}}'.encode() in exported
    assert hashlib.sha256(data).hexdigest().encode() not in exported
    assert Snapshot(data).value["sha256"].encode() not in exported
    assert Snapshot(data).value == Snapshot(data).value != Snapshot(data[:-1] + b"0").value


def test_a_conversations_id_does_not_confirm_its_question():
    def key(question, call_id):
        said = {"role": "user", "parts": [{"type": "text", "content": question}]}
        reply = {"role": "assistant", "parts": [{"type": "tool_call", "id": call_id}]}
        return conversation_key([said, reply], "ann")

    assert key(PINS[0], "a" * 24) == key(PINS[1], "a" * 24) != key(PINS[0], "b" * 24)


def test_a_tools_version_does_not_confirm_a_default_text():
    first, second = (code_version(lambda order, password=pin: order) for pin in PINS)
    assert first == second
