"""What servers and callers really send, and what each call costs."""

import asyncio
import base64
import hashlib
import json

import genai_prices
import jsonschema
import openai
import pytest
from support.corpora import completion, data_file
from support.loops import LOOKUP, ask, native_loop, offer, opening
from support.model import Model, Raw
from support.wire import Say, call

import turnspan
from turnspan._model.records import Usage
from turnspan._read.formats.cost import call_cost

IMAGE = b"\x89PNG" + bytes(range(256)) * 40
ENCODED = base64.b64encode(IMAGE).decode()
SCHEMAS = {
    "gen_ai.input.messages": "input-messages",
    "gen_ai.output.messages": "output-messages",
    "gen_ai.system_instructions": "system-instructions",
    "gen_ai.tool.definitions": "tool-definitions",
}


def with_usage(usage, model="gpt-4o"):
    return Raw({**completion({"role": "assistant", "content": "Hi."}).body, "usage": usage, "model": model})


@pytest.mark.parametrize(
    ("options", "provider"),
    [
        ({"base_url": "https://api.groq.com/openai/v1"}, "groq"),
        ({"base_url": "https://generativelanguage.googleapis.com/v1beta/openai/"}, "gcp.gemini"),
        ({"base_url": "https://user:hunter2@api.deepseek.com"}, "deepseek"),
        ({"base_url": "http://127.0.0.1:8080/v1"}, "openai"),
        (
            {"kind": openai.AzureOpenAI, "azure_endpoint": "https://proxy.example", "api_version": "1"},
            "azure.ai.openai",
        ),
    ],
)
def test_the_provider_name(traced, options, provider):
    ask(Model("Hi.").client(**options), "?")

    assert traced.spans().chats[0]["gen_ai.provider.name"] == provider
    assert b"hunter2" not in traced.exported_bytes()


def test_an_error_sent_with_status_200(traced):
    body = {"choices": None, "error": {"code": 502, "message": "upstream is down"}}
    assert ask(Model(Raw(body)).client(), "?").to_dict() == body

    spans = traced.spans()
    assert (spans.chats[0].status, spans.chats[0]["error.type"]) == ("upstream is down", "502")
    assert spans.turns[0]["react.turn.outcome"] == "error"


@pytest.mark.parametrize("call_id", ["", "same"])
def test_ids_that_are_empty_or_repeat(traced, call_id):
    def both(*orders):
        return Say(calls=[(call_id, "lookup", {"order": order}) for order in orders])

    native_loop(Model(both("1", "2"), both("3", "4"), "Done.").client())

    tools = traced.spans().tools
    assert [
        (t.json("gen_ai.tool.call.arguments")["order"], t["gen_ai.tool.call.result"][6]) for t in tools
    ] == [(order, order) for order in "1234"]
    assert {tool.get("gen_ai.tool.call.id", "") for tool in tools} == {call_id}


def test_the_legacy_function_call_that_finishes_with_stop(traced):
    message = {"role": "assistant", "content": None, "function_call": {"name": "lookup", "arguments": "{}"}}
    client = Model(completion(message), "Done.").client()
    for messages in (
        opening(),
        [*opening(), message, {"role": "function", "name": "lookup", "content": "sent"}],
    ):
        client.chat.completions.create(model="gpt-4o", messages=messages, functions=[LOOKUP["function"]])

    turn = traced.spans().turns[0]
    assert (turn.name, turn["react.observation.text"]) == ("turn lookup", "sent")


@pytest.mark.parametrize(
    "message",
    [
        {"content": "4", "reasoning_content": "Count."},
        {"content": "4", "reasoning": "Count."},
        {"content": "<think>Count.</think>\n4"},
    ],
)
def test_reasoning_is_the_thought(traced, message):
    ask(Model(completion({"role": "assistant", **message})).client(), "?")

    turn = traced.spans().turns[0]
    assert (turn["react.thought"], turn["react.answer"]) == ("Count.", "4")


@pytest.mark.parametrize("tools", [None, openai.NOT_GIVEN, openai.omit])
def test_a_generator_of_messages_goes_out_whole(traced, tools):
    model = Model("Hi.")
    model.client().chat.completions.create(model="gpt-4o", messages=iter(opening()), tools=tools)

    assert model.requests[0]["messages"] == opening()
    assert len(traced.spans().chats[0].json("gen_ai.input.messages")) == 2


def test_the_span_shows_what_was_sent(traced):
    messages = [{"role": "user", "content": [{"type": "text", "text": "as sent"}]}]
    stream = Model("Hi.").client().chat.completions.create(model="gpt-4o", messages=messages, stream=True)
    messages[0]["content"][0]["text"] = "changed"
    list(stream)

    assert "as sent" in traced.spans().chats[0]["gen_ai.input.messages"]


def test_an_image_leaves_only_its_type_size_and_hash(traced):
    content = [
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{ENCODED}"}},
        {"type": "input_audio", "input_audio": {"data": ENCODED, "format": "wav"}},
    ]
    screenshot = turnspan.tool("screenshot")(lambda: {"data": ENCODED, "raw": IMAGE})
    native_loop(Model("Hi.").client(), messages=opening(content))
    screenshot()

    parts = traced.spans().chats[0].json("gen_ai.input.messages")[1]["parts"]
    assert [(part["mime_type"], part["size"], part["sha256"]) for part in parts] == [
        (kind, len(IMAGE), hashlib.sha256(IMAGE).hexdigest()) for kind in ("image/png", "audio/wav")
    ]
    assert ENCODED[100:140].encode() not in traced.exported_bytes()


def test_messages_follow_the_conventions_schemas_whole_or_cut(traced):
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{ENCODED}"}}
    link = {"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}
    history = opening([image, link, {"type": "new_kind"}]) + [{"role": "user", "content": "长" * 500}] * 200
    thinking = Say("Looking.", call("lookup", order="7" * 40_000).calls, reasoning="Hm.")
    native_loop(
        Model(thinking, "Done.").client(),
        messages=history,
        tools=offer(*[f"tool_{n}" * 40 for n in range(100)]),
    )
    native_loop(Model(call("lookup", order="7"), "Done.").client(), messages=opening([image, link]))
    Model("Hi.").client().responses.create(model="gpt-4o", input="?", instructions="Be brief.")

    chats = traced.spans().chats
    assert all(len(chat.attributes) < 40 for chat in chats)
    for attribute, name in SCHEMAS.items():
        schema = json.loads(data_file(f"genai-schemas/gen-ai-{name}.json").read_text())
        values = [chat[attribute] for chat in chats if attribute in chat]
        assert values
        for value in values:
            assert len(value.encode()) <= 16 * 1024
            jsonschema.validate(json.loads(value), schema)


def test_thinking_left_out_of_the_output_is_added_once(traced):
    usage = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 115}
    included = {**usage, "completion_tokens": 105, "completion_tokens_details": {"reasoning_tokens": 100}}
    client = Model(with_usage(usage, "gemini-2.5-pro"), with_usage(included, "gemini-2.5-pro")).client()
    ask(client, "1"), ask(client, "2")

    first, second = traced.spans().chats
    assert (first["gen_ai.usage.output_tokens"], first["gen_ai.usage.reasoning.output_tokens"]) == (105, 100)
    assert first["react.call.cost_usd"] == second["react.call.cost_usd"]


def test_where_a_price_comes_from(traced):
    turnspan.instrument(prices={"local-*": {"input": 1, "output": 2}, "gpt-4o": {"input": 0, "output": 0}})
    usage = {"prompt_tokens": 1000, "completion_tokens": 1000}
    replies = [with_usage({**usage, "cost": 0.5}), with_usage(usage, "local-7b"), with_usage(usage)]
    replies += [with_usage(usage, "gpt-4o-mini"), with_usage(usage, "unlisted")]
    client = Model(*replies).client()
    for reply in replies:
        client.chat.completions.create(model=reply.body["model"], messages=opening())

    spans = traced.spans()
    assert [chat.get("react.call.cost_usd") for chat in spans.chats] == [0.5, 0.003, 0.0, 0.00075, None]
    assert [run["react.run.calls_without_price"] for run in spans.runs] == [0, 0, 0, 0, 1]


@pytest.mark.parametrize("model", ["gpt-4o", "o3", "claude-sonnet-4-5", "gemini-2.5-pro", "deepseek-chat"])
@pytest.mark.parametrize("tokens", [1000, 300_000])
def test_our_arithmetic_agrees_with_genai_prices(model, tokens):
    theirs = genai_prices.Usage(
        input_tokens=tokens,
        output_tokens=500,
        cache_read_tokens=300,
        cache_write_tokens=200,
        output_reasoning_tokens=100,
    )
    ours = call_cost(Usage(tokens, 500, 300, 200, 100), (model,), {})
    assert ours == pytest.approx(float(genai_prices.calc_price(theirs, model).total_price))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("is_async", [False, True])
def test_anthropic(traced, stream, is_async):
    anthropic = pytest.importorskip("anthropic")
    acting = Say("Looking.", call("lookup", order="7").calls, reasoning="I need the order.", cached=60)
    tools = [{"name": "lookup", "input_schema": LOOKUP["function"]["parameters"]}]

    async def program():
        model, messages = Model(acting, "Shipped."), [{"role": "user", "content": "Where?"}]
        make = model.async_client if is_async else model.client
        client = make(
            anthropic.AsyncAnthropic if is_async else anthropic.Anthropic,
            base_url="https://api.anthropic.com",
        )

        async def create():
            options = {"model": "claude-opus-4-6", "max_tokens": 9, "system": "Be brief.", "tools": tools}
            if stream and is_async:
                async with client.messages.stream(messages=messages, **options) as events:
                    return await events.get_final_message()
            if stream:
                with client.messages.stream(messages=messages, **options) as events:
                    return events.get_final_message()
            reply = client.messages.create(messages=messages, **options)
            return await reply if is_async else reply

        content = (await create()).content
        result = {
            "type": "tool_result",
            "tool_use_id": content[-1].id,
            "content": "no such order",
            "is_error": True,
        }
        messages += [{"role": "assistant", "content": content}, {"role": "user", "content": [result]}]
        return (await create()).to_dict(), model.requests

    with_us = asyncio.run(program())
    spans = traced.spans()
    turnspan.uninstrument()

    assert with_us == asyncio.run(program())
    (run,), turn, chat = spans.runs, spans.turns[0], spans.chats[0]
    assert (turn.name, turn["react.thought"]) == ("turn lookup", "I need the order.")
    assert (json.loads(turn["react.action.input"]), turn["react.observation.text"]) == (
        {"order": "7"},
        "no such order",
    )
    assert (chat["gen_ai.usage.input_tokens"], chat["gen_ai.usage.cache_read.input_tokens"]) == (100, 60)
    assert (chat["gen_ai.provider.name"], chat["gen_ai.usage.output_tokens"]) == ("anthropic", 10)
    assert chat["react.call.cost_usd"] == pytest.approx((40 * 5 + 60 * 0.5 + 10 * 25) / 1e6)
    assert (spans.tools[0].failed, run["react.answer"]) == (True, "Shipped.")


def test_free_endpoints_are_left_alone(traced):
    Model(Raw({"results": []})).client().moderations.create(input="x")

    assert traced.spans() == []
