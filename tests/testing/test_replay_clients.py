"""A replayed reply reaches the program as the client's own types, in each way of asking for it."""

import asyncio
import inspect

import openai
import pydantic
import pytest
from support.loops import LOOKUP, opening
from support.model import Model, Raw, http
from support.wire import Say, chat_stream, sse

import turnspan
from turnspan._offline.replay import replay

anthropic = pytest.importorskip("anthropic")
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the older Completions API

RICH = Say("Let me look, 你好.", [(None, "lookup", {"order": "7"}), (None, "lookup", {"order": "8"})], "Hm.")
CHAT = {"model": "gpt-4o", "messages": opening(), "tools": [LOOKUP]}
STRICT = {**CHAT, "tools": [{**LOOKUP, "function": {**LOOKUP["function"], "strict": True}}]}
RESPONSES = {"model": "gpt-4o", "instructions": "Be brief.", "input": "Where is order 7?"}
MESSAGES = {"model": "claude", "max_tokens": 99, "system": "Be brief.", "messages": opening()[1:]}


class Verdict(pydantic.BaseModel):
    shipped: bool


async def done(value):
    return await value if inspect.isawaitable(value) else value


async def items(stream):
    stream = await done(stream)
    return [item async for item in stream] if hasattr(stream, "__aiter__") else list(stream)


async def within(manager, use):
    if hasattr(manager, "__aenter__"):
        async with manager as entered:
            return await done(use(entered))
    with manager as entered:
        return await done(use(entered))


async def parsed(raw):
    return await done((await done(raw)).parse())


async def gathered(stream):
    """As a loop reads chat chunks: the first choice of each."""
    chunks = await items(stream)
    deltas = [chunk.choices[0].delta for chunk in chunks if chunk.choices]
    calls = [call.function.arguments or "" for delta in deltas for call in delta.tool_calls or ()]
    return {
        "types": {type(chunk) for chunk in chunks},
        "text": "".join(delta.content or "" for delta in deltas),
        "reasoning": "".join(getattr(delta, "reasoning_content", "") for delta in deltas),
        "arguments": "".join(calls),
        "bare": [chunk.usage for chunk in chunks if not chunk.choices],
    }


async def text_deltas(stream):
    events = await items(stream)
    return "".join(e.delta for e in events if e.type == "response.output_text.delta"), events[-1].response


WAYS = {
    "chat": (RICH, lambda c: c.chat.completions.create(**CHAT)),
    "chat raw": (RICH, lambda c: parsed(c.chat.completions.with_raw_response.create(**CHAT))),
    "chat unread": (
        RICH,
        lambda c: within(c.chat.completions.with_streaming_response.create(**CHAT), parsed),
    ),
    "chat chunks": (RICH, lambda c: gathered(c.chat.completions.create(**CHAT, stream=True))),
    "chat chunks with usage": (
        RICH,
        lambda c: gathered(
            c.chat.completions.create(**CHAT, stream=True, stream_options={"include_usage": True})
        ),
    ),
    "chat raw chunks": (
        RICH,
        lambda c: gathered(parsed(c.chat.completions.with_raw_response.create(**CHAT, stream=True))),
    ),
    "chat helper": (
        RICH,
        lambda c: within(c.chat.completions.stream(**STRICT), lambda s: s.get_final_completion()),
    ),
    "chat parse": (
        '{"shipped": true}',
        lambda c: c.chat.completions.parse(model="m", messages=opening(), response_format=Verdict),
    ),
    "completions": ("Once.", lambda c: c.completions.create(model="m", prompt="Say")),
    "completions chunks": (
        Raw(
            sse([{"id": "c", "choices": [{"index": 0, "text": "Once.", "finish_reason": "stop"}]}, "[DONE]"])
        ),
        lambda c: items(c.completions.create(model="m", prompt="Say", stream=True)),
    ),
    "responses": (RICH, lambda c: c.responses.create(**RESPONSES)),
    "responses events": (RICH, lambda c: text_deltas(c.responses.create(**RESPONSES, stream=True))),
    "responses helper": (
        RICH,
        lambda c: within(c.responses.stream(**RESPONSES), lambda s: s.get_final_response()),
    ),
    "responses parse": ('{"shipped": true}', lambda c: c.responses.parse(**RESPONSES, text_format=Verdict)),
    "messages": (RICH, lambda c: c.messages.create(**MESSAGES)),
    "messages raw": (RICH, lambda c: parsed(c.messages.with_raw_response.create(**MESSAGES))),
    "messages helper": (
        RICH,
        lambda c: within(c.messages.stream(**MESSAGES), lambda s: s.get_final_message()),
    ),
    "messages parse": ('{"shipped": true}', lambda c: c.messages.parse(**MESSAGES, output_format=Verdict)),
}


def before_and_after(replies, use, *, is_async, is_anthropic=False, **settings):
    """What `use` gives with the model there, and then in a replay."""
    kinds = (
        (anthropic.Anthropic, anthropic.AsyncAnthropic)
        if is_anthropic
        else (openai.OpenAI, openai.AsyncOpenAI)
    )

    @turnspan.agent
    async def solve(model):
        client = (model.async_client if is_async else model.client)(
            kinds[is_async], base_url="https://m.test/v1"
        )
        try:
            return await done(use(client))
        except Exception as error:
            return error

    turnspan.instrument(journal=".turnspan", console=False, **settings)
    before = asyncio.run(solve(Model(*replies)))
    turnspan.uninstrument()
    dead = Model()
    with replay("last", allow_unwrapped=True):
        after = asyncio.run(solve(dead))
    assert dead.requests == []
    return before, after


def plain(value):
    return value.model_dump(warnings=False) if isinstance(value, pydantic.BaseModel) else value


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("way", WAYS)
def test_the_program_gets_what_it_got(way, is_async):
    reply, use = WAYS[way]
    before, after = before_and_after([reply], use, is_async=is_async, is_anthropic=way.startswith("messages"))
    assert not isinstance(before, Exception)
    assert type(after) is type(before)
    assert plain(after) == plain(before)


def test_usage_that_only_the_recording_asked_for_makes_no_bare_chunk():
    before, after = before_and_after([RICH], WAYS["chat chunks"][1], is_async=False, stream_usage=True)
    assert after == before
    assert after["bare"] == []


LIMITED = {"error": {"message": "Slow down", "type": "rate_limit_error", "code": "busy"}}
BEGUN = chat_stream(RICH, CHAT, 1)[:4]
FAILURES = {
    "status": ("chat", Raw(LIMITED, 429)),
    "status for a stream": ("chat chunks", Raw(LIMITED, 400)),
    "status from anthropic": ("messages", Raw({"type": "error", **LIMITED}, 429)),
    "no connection": ("chat", http.ConnectError("refused")),
    "timeout": ("messages", http.ReadTimeout("slow")),
    "broken stream": ("chat chunks", Raw([*BEGUN, http.ReadError("reset")])),
    "error event": ("chat chunks", Raw([*BEGUN, *sse([LIMITED])])),
    "error event from anthropic": ("messages helper", Raw(sse([{"type": "error", **LIMITED}], named=True))),
    "rejected by parse": ("chat parse", "not JSON"),
}


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("failure", FAILURES)
def test_errors_are_raised_again(failure, is_async):
    way, reply = FAILURES[failure]
    before, after = before_and_after(
        [reply], WAYS[way][1], is_async=is_async, is_anthropic=way.startswith("messages")
    )
    assert isinstance(before, Exception)
    assert (type(after), str(after)) == (type(before), str(before))
    for name in ("status_code", "body", "code", "message"):
        assert getattr(after, name, None) == getattr(before, name, None)


def test_a_failed_attempt_its_retry_and_a_stream_that_is_left():
    def use(client):
        try:
            client.chat.completions.create(**CHAT, stream=True)
        except openai.RateLimitError:
            text = ""
            for chunk in client.chat.completions.create(**CHAT, stream=True):
                if "PAUSE" in (text := text + (chunk.choices[0].delta.content or "")):
                    break
            messages = [*opening(), {"role": "assistant", "content": text}, {"role": "user", "content": "Go"}]
            return text, client.chat.completions.create(model="gpt-4o", messages=messages).choices[0].message

    replies = [Raw(LIMITED, 429), "Action: lookup: 7\nPAUSE\nObservation: an invented one", "Answer: yes"]
    before, after = before_and_after(replies, use, is_async=False)
    assert after == before
    assert "invented" not in after[0]


def test_responses_that_the_server_chains():
    def use(client):
        first = client.responses.create(**RESPONSES)
        results = [
            {"type": "function_call_output", "call_id": item.call_id, "output": "shipped"}
            for item in first.output
            if item.type == "function_call"
        ]
        return client.responses.create(
            model="gpt-4o", previous_response_id=first.id, input=results
        ).output_text

    assert before_and_after([RICH, "Done."], use, is_async=False) == ("Done.", "Done.")
