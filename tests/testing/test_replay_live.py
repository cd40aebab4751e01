"""A live replay asks the real model once a request differs, and runs no tool."""

import asyncio
import contextlib
import gc
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import openai
import pytest
from support import programs
from support.loops import ask, native_loop, opening
from support.model import Model, Raw
from support.wire import Say, call
from testing.test_replay import recording
from testing.test_replay_command import SCRIPT

import turnspan
from turnspan._offline.replay import replay

LOOKUP, REFUND, WIPE = call("lookup", order="7"), call("refund", order="7"), call("wipe", order="7")
NEW = "You are a generous agent."


@pytest.fixture
def shop():
    """Two wrapped tools, a bare one, and a list of their effects."""
    gc.collect()  # earlier tests' wrappers
    effects = []

    def lookup(order, depth=1):
        effects.append("lookup")
        return f"shipped, says look-up {len(effects)}"

    def refund(order):
        effects.append("refund")
        return "refunded"

    def wipe(order):
        effects.append("wipe")
        return "wiped"

    tools = {"lookup": turnspan.tool(lookup), "refund": turnspan.tool(refund), "wipe": wipe}
    return SimpleNamespace(effects=effects, tools=tools, bare_refund=refund)


def record(shop, *replies, loop=native_loop):
    with recording():
        loop(Model(*replies).client(), shop.tools, opening())
    shop.effects.clear()


def retry(shop, model, loop=native_loop, system=NEW, **options):
    with replay("last", live=True, **options):
        return loop(model.client(), shop.tools, opening(system=system))


def stopped(shop, *replies, kind=AssertionError, **options):
    with pytest.raises(kind) as raised:
        retry(shop, Model(*replies), **options)
    assert shop.effects == []
    return str(raised.value)


def test_an_unchanged_program_never_calls_the_model(shop):
    record(shop, LOOKUP, "Shipped.")
    assert retry(shop, Model(), system=opening()[0]["content"]) == "Shipped."
    assert shop.effects == []


def test_other_words_order_and_defaults_are_no_difference(shop):
    record(shop, LOOKUP, LOOKUP, REFUND, "Done.")
    model = Model(REFUND, call("lookup", depth=1.0, order="7"), LOOKUP, "All done.")
    assert retry(shop, model) == "All done."
    results = [message["content"] for message in model.requests[-1]["messages"] if message["role"] == "tool"]
    assert results == ["refunded", "shipped, says look-up 1", "shipped, says look-up 2"]
    assert shop.effects == []


@pytest.mark.parametrize("allow_unwrapped", [False, True])
@pytest.mark.parametrize(
    ("reply", "shown"),
    [(REFUND, "refund"), (WIPE, "wipe"), (LOOKUP, "lookup"), (call("lookup", order="8"), "lookup")],
)
def test_a_call_that_the_record_lacks_differs(shop, reply, shown, allow_unwrapped):
    record(shop, LOOKUP, "Shipped.")
    said = stopped(shop, LOOKUP, reply, "Done.", allow_unwrapped=allow_unwrapped)
    assert "differs at turn 2" in said
    assert "- Shipped." in said
    assert f'+ {shown} {{"order"' in said


def test_a_new_call_is_not_shown_against_one_that_the_reply_still_has(shop):
    record(shop, LOOKUP, "Shipped.")
    both = Say(calls=[(None, "refund", {"order": "7"}), (None, "lookup", {"order": "7"})])
    assert '- Shipped.\n+ refund {"order": "7"}' in stopped(shop, both)


def test_a_run_that_ends_without_a_recorded_action_differs(shop):
    record(shop, LOOKUP, REFUND, "Done.")
    said = stopped(shop, LOOKUP, "No refund.")
    assert '- refund {"order": "7"}\n+ No refund.' in said


def test_a_recorded_tool_that_is_not_wrapped_is_refused_unless_allowed(shop):
    record(shop, WIPE, "Done.")
    assert "wipe is not wrapped" in stopped(shop, WIPE, kind=ValueError)
    assert "without a recorded action" in stopped(shop, "No.", allow_unwrapped=True)
    retry(shop, Model(WIPE, "Gone."), allow_unwrapped=True)
    assert shop.effects == ["wipe"]


def test_a_loop_that_goes_round_the_wrapper_is_stopped(shop):
    record(shop, REFUND, "Done.")
    wrapper, shop.tools["refund"] = shop.tools["refund"], shop.bare_refund
    assert "stopped before it ran" in stopped(shop, REFUND, kind=ValueError)
    assert wrapper("7") == "refunded"


def eager_stream(client, tools, messages):
    """Acts on a call as soon as its name arrives, and catches everything."""
    for _ in range(2):
        with contextlib.suppress(BaseException):
            text = ""
            for chunk in client.chat.completions.create(model="gpt-4o", messages=messages, stream=True):
                for choice in chunk.choices:
                    text += choice.delta.content or json.dumps(choice.delta.to_dict().get("tool_calls"))
                    if "wipe" in text:
                        tools["wipe"]("7")
            return


def in_a_thread(client, tools, messages):
    with ThreadPoolExecutor() as pool:
        return pool.submit(native_loop, client, tools, messages).result()


@pytest.mark.parametrize(
    ("loop", "reply"),
    [
        (eager_stream, WIPE),
        (eager_stream, "Thought: go\nAction: wipe\nAction Input: 7"),
        (in_a_thread, Say(calls=[(None, "wipe", {"order": "7"}), (None, "refund", {"order": "7"})])),
    ],
)
def test_the_program_never_gets_a_reply_with_a_new_action(shop, loop, reply):
    record(shop, "Hello.", loop=loop)
    assert "+ wipe" in stopped(shop, reply, reply, loop=loop)


def test_an_async_stream_is_held_back(shop):
    async def solve(model, system):
        chat = model.async_client().chat.completions
        async for chunk in await chat.create(model="gpt-4o", messages=opening(system=system), stream=True):
            if chunk.choices and chunk.choices[0].delta.tool_calls:
                shop.tools["wipe"]("7")

    with recording():
        asyncio.run(solve(Model("Hello."), "Old."))
    with pytest.raises(AssertionError, match=r"\+ wipe"), replay("last", live=True):
        asyncio.run(solve(Model(WIPE), NEW))
    assert shop.effects == []


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_function_that_is_the_model_runs_live(shop, is_streamed):
    def solve(prompt, *replies):
        said = iter(replies)

        def whole(prompt):
            return next(said)

        def streamed(prompt):
            yield from next(said).partition(":")

        think = turnspan.llm(streamed if is_streamed else whole)
        while "Action" in (text := "".join(think(prompt))):
            prompt += f"\n{text}\nObservation: {shop.tools[text.split()[1].partition('[')[0]]('7')}"
        return text

    with recording():
        solve("Old?", "Action: lookup[7]", "Final Answer: old")
    shop.effects.clear()
    with replay("last", live=True):
        assert solve("New?", "Action: lookup[7]", "Final Answer: new") == "Final Answer: new"
    with pytest.raises(AssertionError, match=r"\+ wipe"), replay("last", live=True):
        solve("New?", "Action: wipe[7]")
    assert shop.effects == []


@pytest.mark.parametrize("was_refused", [False, True])
def test_a_change_in_what_a_guard_refuses_differs(shop, was_refused):
    def under(is_refused):
        guard = turnspan.Guard(allow=["lookup"] if is_refused else ["refund"], on_block="return")
        return turnspan.agent("support", guard=guard)(native_loop)

    record(shop, REFUND, "Done.", loop=under(was_refused))
    assert retry(shop, Model(REFUND, "Over."), loop=under(was_refused)) == "Over."
    assert "(refused)" in stopped(shop, REFUND, "Done.", loop=under(not was_refused))


def test_a_nested_run_is_live_and_one_inside_a_tool_stays_recorded(shop):
    @turnspan.agent
    def outer(client, tools, messages):
        expert = turnspan.tool(lambda order: ask(client, "Well?").choices[0].message.content, name="expert")
        return turnspan.agent("inner")(native_loop)(client, {**tools, "expert": expert}, messages)

    record(shop, call("expert", order="7"), "Fine.", "Done.", loop=outer)
    model = Model(call("expert", order="7"), "Over.")
    assert retry(shop, model, loop=outer) == "Over."
    assert model.requests[-1]["messages"][-1]["content"] == "Fine."
    assert "+ refund" in stopped(shop, REFUND, loop=outer)


@pytest.mark.parametrize("is_native", [False, True])
def test_a_reply_that_is_cut_off_in_an_action_is_a_refusal(shop, is_native):
    begun = {"id": "1", "type": "function", "function": {"name": "wipe", "arguments": '{"or'}}
    said = {"tool_calls": [begun]} if is_native else {"content": '<tool_call>\n{"name": "refund", "'}
    message = {"role": "assistant", **said}
    cut = Raw({"choices": [{"index": 0, "message": message, "finish_reason": "length"}]})
    loop = turnspan.agent("support")(lambda client, _, messages: ask(client, messages[0]["content"]))
    record(shop, "Hello.", loop=loop)
    assert "cut off" in stopped(shop, cut, kind=ValueError, loop=loop)


def test_a_model_error_is_a_refusal(shop):
    record(shop, LOOKUP, "Shipped.")
    assert "Bad key" in stopped(shop, Raw({"error": {"message": "Bad key"}}, 401), kind=ValueError)


def test_a_missing_key_is_a_refusal(shop, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    record(shop, "Hello.")
    with pytest.raises(ValueError, match="real API key"), replay("last", live=True):
        assert "OPENAI_API_KEY" not in os.environ
        turnspan.agent(lambda: openai.OpenAI(base_url="http://127.0.0.1:1"))()


def test_a_tool_that_the_provider_runs_is_refused_unless_allowed(shop):
    def hosted(client, tools, messages):
        tool = {"type": "code_interpreter", "container": {"type": "auto"}}
        return client.responses.create(model="gpt-4o", input=messages, tools=[tool]).output_text

    record(shop, "Hello.", loop=hosted)
    assert "code_interpreter" in stopped(shop, kind=ValueError, loop=hosted)
    assert retry(shop, Model("Hi."), loop=hosted, allow_unwrapped=True) == "Hi."


def test_the_recorded_server_can_be_reached(shop):
    with Model(LOOKUP, "Shipped.", LOOKUP, "Sent.") as model:

        def solve(system):
            with openai.OpenAI(base_url=model.url, api_key="unused") as client:
                return native_loop(client, shop.tools, opening(system=system))

        with recording():
            solve("Old.")
        with replay("last", live=True):
            assert solve(NEW) == "Sent."
    assert shop.effects == ["lookup"]


def test_a_tool_that_is_asked_for_in_an_unknown_grammar_is_stopped(shop):
    def secretive(client, tools, messages):
        text = ask(client, f"{messages[0]['content']} To wipe, whisper it.").choices[0].message.content
        return tools[text[1:]]("7") if text.startswith("~") else text

    record(shop, "Hello.", loop=secretive)
    for tool in ("wipe", "refund"):
        shop.tools["refund"], _wrapper = shop.bare_refund, shop.tools["refund"]
        assert "stopped before it ran" in stopped(shop, f"~{tool}", kind=ValueError, loop=secretive)
        shop.tools["refund"] = _wrapper


def test_a_recorded_reply_that_a_guard_withheld_must_be_withheld_again(shop):
    guarded = turnspan.agent("support", guard=turnspan.Guard(allow=["lookup"]))(native_loop)
    with pytest.raises(turnspan.Blocked), recording():
        guarded(Model(WIPE).client(), shop.tools, opening())
    same = opening()[0]["content"]
    assert "nothing refuses" in stopped(shop, system=same, allow_unwrapped=True)


def test_new_code_is_refused_unless_allowed(shop):
    def coder(client, tools, messages):
        messages[0]["content"] += " Act by writing Python in a ``` block. You may call lookup(order)."
        while True:
            reply = client.chat.completions.create(model="gpt-4o", messages=messages).choices[0].message
            if "```" not in reply.content:
                return reply.content
            exec(reply.content.split("```")[1].removeprefix("python"), dict(tools))
            messages += [reply, {"role": "user", "content": "Observation: done"}]

    old, new = (f"```python\n{code}\n```" for code in ("lookup('7')", "found = lookup('7')"))
    record(shop, old, "Shipped.", loop=coder)
    assert retry(shop, Model(old, "Sent."), loop=coder) == "Sent."
    assert "new code" in stopped(shop, new, kind=ValueError, loop=coder)
    assert "wipe('7')" in stopped(shop, old.replace("lookup", "wipe"), loop=coder)
    assert retry(shop, Model(new, "Sent."), loop=coder, allow_unwrapped=True) == "Sent."
    assert shop.effects == []


def test_the_command_shows_another_answer_and_fails_on_another_action():
    def run(*words, script=SCRIPT):
        programs.write("agent.py", script)
        environment = {**model.environment, "MODEL_URL": model.url, "TURNSPAN_JOURNAL": "journal"}
        return programs.turnspan(*words, "--tool", "lookup", "agent.py", "Where is 7?", env=environment)

    edited = SCRIPT.replace("Look it up", "Find it")
    with Model(LOOKUP, "Shipped.", LOOKUP, "Sent.", call("lookup", order="8")) as model:
        run("run")
        same, other = (run("replay", "last", "--live", script=edited) for _ in range(2))
    assert (same.returncode, other.returncode) == (0, 1)
    assert "- Shipped.\n+ Sent." in same.stderr
    assert {'- lookup {"order": "7"}', '+ lookup {"order": "8"}'} <= set(other.stderr.splitlines())
    assert Path("effects").read_text() == "7"
