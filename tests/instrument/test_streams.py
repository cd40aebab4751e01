"""Every way of calling the openai client and of leaving its streams."""

import asyncio
import json

import openai
import pydantic
import pytest
from support.loops import LOOKUP, ask, opening
from support.model import Model, Raw, http
from support.wire import Say, call, chat_stream, sse

import turnspan

TEXT = "The order has shipped and will arrive on Friday."
CHAT = {"model": "gpt-4o", "messages": opening()}
RESPONSES = {"model": "gpt-4o", "input": "Where is order 7?", "instructions": "Be brief."}
STREAM = {"stream": True}
USAGE = {"stream_options": {"include_usage": True}}


def said(chat):
    return "".join(part.get("content", "") for part in chat.json("gen_ai.output.messages")[0]["parts"])


def dump(value):
    return (
        [dump(item) for item in value]
        if isinstance(value, list)
        else (type(value), value.to_dict(warnings=False))
    )


def within(manager, read):
    with manager as opened:
        return read(opened)


async def within_async(manager, read):
    async with manager as opened:
        return await read(opened)


async def drain(stream):
    return (
        [item async for item in await stream]
        if asyncio.iscoroutine(stream)
        else [item async for item in stream]
    )


async def parsed_then_drained(response):
    return await drain(await response.parse())


WAYS = {
    "create": lambda c: c.chat.completions.create(**CHAT),
    "stream=True": lambda c: list(c.chat.completions.create(**CHAT, **STREAM, **USAGE)),
    "parse": lambda c: c.chat.completions.parse(**CHAT),
    ".stream()": lambda c: within(
        c.chat.completions.stream(**CHAT, **USAGE), lambda s: s.get_final_completion()
    ),
    "raw": lambda c: c.chat.completions.with_raw_response.create(**CHAT).parse(),
    "raw stream": lambda c: list(
        c.chat.completions.with_raw_response.create(**CHAT, **STREAM, **USAGE).parse()
    ),
    "streaming body": lambda c: within(
        c.chat.completions.with_streaming_response.create(**CHAT), lambda r: r.parse()
    ),
    "streaming events": lambda c: within(
        c.chat.completions.with_streaming_response.create(**CHAT, **STREAM, **USAGE),
        lambda r: list(r.parse()),
    ),
    "completions": lambda c: c.completions.create(model="gpt-4o", prompt="Where is order 7?"),
    "responses": lambda c: c.responses.create(**RESPONSES),
    "responses stream": lambda c: list(c.responses.create(**RESPONSES, **STREAM)),
    "responses.parse": lambda c: c.responses.parse(**RESPONSES),
    "responses.stream()": lambda c: within(c.responses.stream(**RESPONSES), lambda s: s.get_final_response()),
}
ASYNC_WAYS = {
    "create": lambda c: c.chat.completions.create(**CHAT),
    "stream=True": lambda c: drain(c.chat.completions.create(**CHAT, **STREAM, **USAGE)),
    "parse": lambda c: c.chat.completions.parse(**CHAT),
    ".stream()": lambda c: within_async(
        c.chat.completions.stream(**CHAT, **USAGE), lambda s: s.get_final_completion()
    ),
    "streaming body": lambda c: within_async(
        c.chat.completions.with_streaming_response.create(**CHAT), lambda r: r.parse()
    ),
    "streaming events": lambda c: within_async(
        c.chat.completions.with_streaming_response.create(**CHAT, **STREAM, **USAGE), parsed_then_drained
    ),
    "responses": lambda c: c.responses.create(**RESPONSES),
    "responses stream": lambda c: drain(c.responses.create(**RESPONSES, **STREAM)),
    "responses.stream()": lambda c: within_async(
        c.responses.stream(**RESPONSES), lambda s: s.get_final_response()
    ),
}


@pytest.mark.parametrize(
    ("way", "is_async"), [(way, False) for way in WAYS] + [(way, True) for way in ASYNC_WAYS]
)
def test_the_program_is_the_same_and_the_call_is_recorded(traced, way, is_async):
    def program():
        model = Model(TEXT)
        result = asyncio.run(ASYNC_WAYS[way](model.async_client())) if is_async else WAYS[way](model.client())
        return dump(result), model.requests

    with_us = program()
    spans = traced.spans()
    turnspan.uninstrument()

    assert with_us == program()
    (chat,) = spans.chats
    assert (said(chat), spans.runs[0]["react.answer"]) == (TEXT, TEXT)
    assert (chat["gen_ai.usage.input_tokens"], chat["gen_ai.usage.output_tokens"]) == (100, 10)
    assert "react.call.outcome" not in chat
    assert ("gen_ai.response.time_to_first_chunk" in chat) == ("gen_ai.request.stream" in chat)


def test_a_raw_body_read_as_lines_is_unchanged(traced):
    def program():
        manager = Model(TEXT).client().chat.completions.with_streaming_response.create(**CHAT, **STREAM)
        return within(manager, lambda response: list(response.iter_lines()))

    lines = program()
    assert said(traced.spans().chats[0]) == TEXT
    turnspan.uninstrument()
    assert lines == program()


def read_some(stream):
    return [next(stream) for _ in range(3)]


def by_break(stream):
    for position, _ in enumerate(stream):
        if position == 2:
            break


@pytest.mark.parametrize(
    "leave",
    [by_break, lambda s: (read_some(s), s.close()), lambda s: within(s, read_some)],
    ids=["break", "close", "with"],
)
def test_a_stream_that_is_left_ends_once_with_its_partial_text(traced, leave):
    stream = ask(Model(TEXT).client(), "?", stream=True)
    assert type(stream) is openai.Stream
    leave(stream)

    spans = traced.spans()
    (chat,) = spans.chats
    assert (said(chat), chat["react.call.outcome"], chat.failed) == (TEXT[:16], "cancelled", False)
    assert spans.turns[0]["react.turn.outcome"] == "cancelled"


@pytest.mark.parametrize("chunks", [0, 3])
def test_a_dropped_stream_ends_without_the_garbage_collector(traced, chunks):
    stream = ask(Model(TEXT).client(), "?", stream=True)
    for _ in range(chunks):
        next(stream)
    del stream

    assert [chat["react.call.outcome"] for chat in traced.spans().chats] == ["cancelled"]


def test_a_stream_that_is_peeked_at_is_recorded_whole(traced):
    stream = ask(Model(TEXT).client(), "?", stream=True)
    by_break(stream)
    list(stream)

    assert said(traced.spans().chats[0]) == TEXT


def test_leaving_the_helper_or_an_async_loop_early(traced):
    async def program():
        stream = await ask(Model(TEXT).async_client(), "?", stream=True)
        async for _ in stream:
            break
        return traced.spans()

    within(Model(TEXT).client().chat.completions.stream(**CHAT), next)
    assert [chat["react.call.outcome"] for chat in asyncio.run(program()).chats] == ["cancelled"] * 2


def test_a_loop_that_cuts_the_stream_at_its_action_goes_on(traced):
    client = Model("Action: search[cats]\nObservation: made up, and much more of it", "Answer: 4").client()

    def program():
        text = ""
        for chunk in (stream := client.chat.completions.create(**CHAT, **STREAM)):
            text += chunk.choices[0].delta.content
            if "]" in text:
                break
        told = [{"role": "assistant", "content": text}, {"role": "user", "content": "Observation: four"}]
        client.chat.completions.create(model="gpt-4o", messages=opening() + told)
        return stream

    program()
    (run,) = traced.spans().runs
    assert [turn.get("react.observation.text") for turn in run.children] == ["four", None]


@pytest.mark.parametrize("failure", [http.ReadError("reset"), *sse([{"error": {"message": "overloaded"}}])])
def test_a_stream_that_fails_midway(traced, failure):
    def program():
        chunks = [*chat_stream(Say(TEXT), CHAT, 1)[:3], failure]
        with pytest.raises((openai.APIError, http.ReadError)) as raised:
            list(ask(Model(Raw(chunks)).client(), "?", stream=True))
        return type(raised.value), str(raised.value)

    raised = program()
    spans = traced.spans()
    turnspan.uninstrument()

    assert raised == program()
    assert (said(spans.chats[0]), spans.chats[0].failed) == (TEXT[:16], True)
    assert (spans.turns[0].failed, spans.runs[0]["react.run.outcome"]) == (True, "error")


def test_a_returned_stream_keeps_its_run_open(traced):
    stream = turnspan.agent(lambda: ask(Model(TEXT).client(), "?", stream=True))()
    assert traced.spans() == []

    list(stream)
    (run,) = traced.spans().runs
    assert (run["react.run.outcome"], run["react.answer"]) == ("final", TEXT)


def test_a_rejected_parse_was_still_billed(traced):
    class Order(pydantic.BaseModel):
        number: int

    with pytest.raises(pydantic.ValidationError):
        Model("not JSON").client().chat.completions.parse(**CHAT, response_format=Order)

    spans = traced.spans()
    assert (spans.chats[0].failed, spans.runs[0]["react.run.input_tokens"]) == (True, 100)


def test_usage_is_unknown_unless_asked_for(traced):
    turnspan.instrument(stream_usage=False)
    model = Model(TEXT)
    list(ask(model.client(), "?", stream=True))

    spans = traced.spans()
    assert "stream_options" not in model.requests[0]
    assert not any("tokens" in name or "cost" in name for span in spans for name in span.attributes)
    assert spans.runs[0]["react.run.calls_without_usage"] == 1


def test_the_usage_chunk_that_we_ask_for_is_hidden(traced):
    turnspan.instrument(stream_usage=True)
    client = Model(TEXT, TEXT).client()

    assert all(chunk.choices for chunk in ask(client, "?", stream=True))
    assert not list(ask(client, "?", stream=True, **USAGE))[-1].choices
    assert [chat["gen_ai.usage.output_tokens"] for chat in traced.spans().chats] == [10, 10]


def chunk(delta=None, **rest):
    return {"id": "c", "choices": [{"index": 0, "delta": delta}], **rest}


def test_odd_chunks_pass_untouched_and_the_last_total_holds(traced):
    events = [
        {"id": "", "choices": []},
        chunk({"content": "Hi"}, usage={"prompt_tokens": 5, "completion_tokens": 1}),
        chunk(None, usage={"prompt_tokens": 5, "completion_tokens": 2}),
        {"id": "c", "choices": [], "usage": {"prompt_tokens": 5, "completion_tokens": 3}},
    ]
    # One byte at a time, with CRLF, a comment, and no final [DONE].
    body = (b": ping\n\n" + b"".join(sse(events))).replace(b"\n", b"\r\n")
    stream = ask(Model(Raw([bytes([byte]) for byte in body])).client(), "?", stream=True, **USAGE)

    assert [item.to_dict() for item in stream] == events
    chat = traced.spans().chats[0]
    assert (said(chat), chat["gen_ai.usage.output_tokens"]) == ("Hi", 3)


@pytest.mark.parametrize("ids", [("a", "b"), ("", "")])
def test_tool_call_fragments_with_no_index(traced, ids):
    fragments = [
        {"id": ids[0], "function": {"name": "lookup", "arguments": '{"order"'}},
        {"function": {"arguments": ': "1"}'}},
        {"id": ids[1], "function": {"name": "lookup", "arguments": '{"order": "2"}'}},
    ]
    events = [chunk({"tool_calls": [fragment]}) for fragment in fragments]
    turnspan.agent(lambda: list(ask(Model(Raw(sse(events))).client(), "?", stream=True)))()

    parts = traced.spans().chats[0].json("gen_ai.output.messages")[0]["parts"]
    assert [(part.get("id", ""), part["arguments"]["order"]) for part in parts] == list(
        zip(ids, "12", strict=True)
    )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("chained", [False, True])
def test_a_responses_loop(traced, stream, chained):
    client = Model(Say(calls=call("lookup", order="7").calls, reasoning="Look it up."), "Shipped.").client()
    tools = [{"type": "function", **LOOKUP["function"]}]

    def create(**options):
        reply = client.responses.create(
            model="gpt-4o", instructions="Be brief.", tools=tools, stream=stream, **options
        )
        return list(reply)[-1].response if stream else reply

    first = create(input="Where?")
    result = {
        "type": "function_call_output",
        "call_id": first.output[1].call_id,
        "output": json.dumps("sent"),
    }
    if chained:
        create(input=[result], previous_response_id=first.id)
    else:
        create(input=[{"role": "user", "content": "Where?"}, *first.output, result])

    spans = traced.spans()
    (run,), turn = spans.runs, spans.turns[0]
    assert (turn.name, turn["react.thought"], turn["react.observation.text"]) == (
        "turn lookup",
        "Look it up.",
        '"sent"',
    )
    assert (run["react.answer"], run["react.prompt.source"]) == ("Shipped.", "system")
    assert ["gen_ai.system_instructions" in chat for chat in spans.chats] == [True, False]
