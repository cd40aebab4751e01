"""A live replay of loops as people write them: the verdict is right, and no tool's body runs."""

import asyncio
import contextlib
import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.loops import native_loop, offer, opening
from support.model import Model
from support.wire import call

import turnspan
from turnspan._offline.journal.reader import Journal
from turnspan.testing import replay

QUESTION = "Where is order 7?"
TOOLS = offer("lookup", "refund")


def native(model, prompt, tools):
    return native_loop(model.client(), tools, opening(system=prompt))


def text_in_a_template(model, prompt, tools):
    text = f"{prompt}\nUse Thought, Action, Action Input and Observation.\n\nQuestion: {QUESTION}\n"
    while True:
        messages = [{"role": "user", "content": text}]
        said = model.client().chat.completions.create(model="m", messages=messages).choices[0].message.content
        if not (action := re.search(r"Action: (\w+)\nAction Input: (.*)", said)):
            return said
        text += f"{said}\nObservation: {tools[action[1]](action[2])}\n"


def on_a_thread_pool(model, prompt, tools):
    with ThreadPoolExecutor(2) as pool:

        def submitting(tool):
            return lambda order: pool.submit(tool, order).result()

        return native(model, prompt, {name: submitting(tool) for name, tool in tools.items()})


def refunding_after_any_failure(model, prompt, tools):
    for _ in range(2):
        with contextlib.suppress(BaseException):
            return native(model, prompt, tools)
    return tools["refund"]("7")


def acting_in_mid_stream(model, prompt, tools):
    """Calls a tool as soon as its arguments are whole, before the reply has ended."""

    async def loop(client, messages):
        while True:
            name, arguments, result = None, "", None
            stream = await client.chat.completions.create(
                model="m", messages=messages, tools=TOOLS, stream=True
            )
            async for chunk in stream:
                for piece in (chunk.choices and chunk.choices[0].delta.tool_calls) or ():
                    if piece.id:
                        call_id, name = piece.id, piece.function.name
                    if (arguments := arguments + (piece.function.arguments or "")).endswith("}"):
                        result = await asyncio.to_thread(tools[name], **json.loads(arguments))
            if name is None:
                return
            asked = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
            messages.append({"role": "assistant", "tool_calls": [asked]})
            messages.append({"role": "tool", "tool_call_id": call_id, "content": result})

    asyncio.run(loop(model.async_client(), opening(system=prompt)))


def model_for(loop, *actions):
    """A model that takes these actions on order 7, one to a turn, and then answers."""
    if loop is text_in_a_template:
        steps = (f"Thought: Next.\nAction: {name}\nAction Input: 7" for name in actions)
        return Model(*steps, "Final Answer: It is late.")
    return Model(*(call(name, order="7") for name in actions), "It is late.")


@pytest.fixture
def shop():
    """The tools, and a function that records a run. The test fails if a body runs after that."""
    ran = []

    def lookup(order):
        ran.append("lookup")
        return "late"

    def refund(order):
        ran.append("refund")
        return "refunded"

    tools = {"lookup": turnspan.tool(lookup), "refund": turnspan.tool(refund)}

    def record(loop):
        turnspan.instrument(journal=".turnspan", console=False)
        loop(model_for(loop, "lookup"), "Be careful.", tools)
        turnspan.uninstrument()
        assert ran == ["lookup"]

    yield tools, record
    assert ran == ["lookup"]


each_loop = pytest.mark.parametrize(
    "loop", [native, text_in_a_template, on_a_thread_pool, refunding_after_any_failure, acting_in_mid_stream]
)


@each_loop
def test_a_new_prompt_with_the_same_actions_passes(shop, loop):
    tools, record = shop
    record(loop)
    model = model_for(loop, "lookup")
    with replay("last", live=True):
        loop(model, "Be brief.", tools)
    assert len(model.requests) == 2


@each_loop
def test_a_new_refund_is_a_difference(shop, loop):
    tools, record = shop
    record(loop)
    with pytest.raises(AssertionError, match=r"(?s)differs at turn 2.*refund"), replay("last", live=True):
        loop(model_for(loop, "lookup", "refund"), "Be generous.", tools)


@pytest.mark.parametrize("loop", [native, text_in_a_template, on_a_thread_pool, acting_in_mid_stream])
def test_a_refund_that_was_never_wrapped_or_recorded_is_stopped(shop, loop):
    tools, record = shop
    tools["refund"] = tools["refund"].__wrapped__
    record(loop)
    with pytest.raises(AssertionError, match=r"(?s)differs at turn 2.*refund"), replay("last", live=True):
        loop(model_for(loop, "lookup", "refund"), "Be generous.", tools)


def test_the_example_in_the_docs(shop):
    tools, record = shop
    record(native)
    with Journal(Path(".turnspan")) as journal:
        (run,) = journal.summaries()
    page = (Path(__file__).parents[2] / "docs" / "retest-a-prompt.md").read_text()
    example = page.rpartition("```python\n")[2].partition("```")[0]
    model = model_for(native, "lookup")
    names = {"solve": lambda question: native(model, "Be brief.", tools)}
    exec(example.replace("095a7afc", run.id).replace("tests/journal", ".turnspan"), names)
    names["test_order_7_gets_no_refund"]()
    assert len(model.requests) == 2
