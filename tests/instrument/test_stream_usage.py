"""Asking a Chat Completions stream for its usage, and estimating it for a budget where it does not come."""

import asyncio
import json

import httpx
import pytest
from support import wire
from support.loops import ask, opening
from support.model import Model, Raw
from support.provider import EVENTS, JSON, Provider
from support.readers import WAYS, post
from support.wire import Say

import turnspan

BODY = {"model": "gpt-4o", "messages": opening(), "stream": True}
ASKED = {**BODY, "stream_options": {"include_usage": True}}
ELSEWHERE = "https://model.test/v1"
# urllib3 keeps a body that it has preloaded, so no chunk could be kept from the program.
ASKING = {name: way for name, way in WAYS.items() if name != "urllib3"}
every_way = pytest.mark.parametrize("way", ASKING.values(), ids=ASKING)


def frames(request):
    return wire.chat_stream(Say("It has shipped."), request, 1)


@pytest.fixture
def server():
    with Provider(lambda path, request: (EVENTS, frames(request))) as server:
        server.bodies = lambda: [json.loads(content) for _, content, _ in server.requests]
        server.url += "/v1/chat/completions"
        yield server


def within(function, **limits):
    return turnspan.agent(guard=turnspan.Guard(**limits))(function)


@pytest.mark.parametrize(
    ("base_url", "setting", "limits", "asks"),
    [
        ("https://api.openai.com/v1", None, {"max_turns": 5}, True),
        ("https://eu.api.openai.com/v1", None, {"max_turns": 5}, True),
        ("https://api.openai.com/v1", False, {"max_tokens": 500}, False),
        ("https://api.openai.com.model.test/v1", None, {"max_turns": 5}, False),
        (ELSEWHERE, None, {"max_tokens": 500}, True),
        (ELSEWHERE, None, {"max_cost_usd": 5}, True),
        (ELSEWHERE, True, {"max_turns": 5}, True),
    ],
)
def test_where_a_stream_is_asked(traced, base_url, setting, limits, asks):
    turnspan.instrument(stream_usage=setting)
    model = Model("Hello.")
    chunks = within(lambda: list(ask(model.client(base_url=base_url), "?", stream=True)), **limits)()

    assert all(chunk.choices for chunk in chunks)
    assert ("stream_options" in model.requests[0]) is asks
    assert traced.spans().chats[0].get("gen_ai.usage.output_tokens") == (10 if asks else None)


@every_way
@pytest.mark.parametrize("compresses", [False, True])
def test_plain_http_gets_the_bytes_that_it_would_have(traced, server, way, compresses):
    server.compresses = compresses
    assert within(post, max_tokens=500)(way, server.url, BODY) == b"".join(frames(BODY))
    assert server.bodies() == [ASKED]
    assert traced.spans().runs[0]["react.run.input_tokens"] == 100


def test_a_response_that_a_mock_has_read_already(traced):
    def answer(request):
        return httpx.Response(200, content=b"".join(frames(json.loads(request.content))))

    client = httpx.Client(transport=httpx.MockTransport(answer))
    response = client.post("https://api.openai.com/v1/chat/completions", json=BODY)
    assert response.content == b"".join(frames(BODY))
    assert traced.spans().runs[0]["react.run.input_tokens"] == 100


@every_way
def test_a_server_that_rejects_the_question_is_asked_once(traced, server, way):
    turnspan.instrument(stream_usage=True)
    server.replies.append((422, JSON, {"error": "Extra inputs are not permitted"}))

    assert [post(way, server.url, BODY) for _ in range(2)] == [b"".join(frames(BODY))] * 2
    assert server.bodies() == [ASKED, BODY, BODY]
    assert [chat.failed for chat in traced.spans().chats] == [False, False]


@pytest.mark.parametrize("is_async", [False, True])
def test_a_client_does_not_hear_of_the_rejection(traced, is_async):
    turnspan.instrument(stream_usage=True)
    model = Model(decide=lambda sent: Raw({"error": "no"}, 400) if "stream_options" in sent else "Hello.")

    async def read():
        return [chunk async for chunk in await ask(model.async_client(base_url=ELSEWHERE), "?", stream=True)]

    chunks = asyncio.run(read()) if is_async else ask(model.client(base_url=ELSEWHERE), "?", stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "Hello."
    assert len(model.requests) == 2


def test_an_error_of_the_programs_own_is_sent_once_to_a_server_that_takes_the_question(traced, server):
    turnspan.instrument(stream_usage=True)
    post(WAYS["requests"], server.url, BODY)
    server.replies.append((400, JSON, {"error": "Too long."}))

    assert b"Too long." in post(WAYS["requests"], server.url, BODY)
    assert server.bodies() == [ASKED, ASKED]


@pytest.mark.parametrize("limits", [{"max_tokens": 300}, {"max_cost_usd": 0.003}])
@pytest.mark.parametrize("leaves_early", [False, True])
def test_a_budget_estimates_the_usage_that_does_not_come(traced, limits, leaves_early):
    model = Model(decide=lambda _: Say("word " * 100, usage=(1, 1) if leaves_early else None))

    def write():
        for _ in range(12):
            with ask(model.client(), "Write.", stream=True) as stream:
                any(leaves_early and chunk.choices[0].finish_reason for chunk in stream)

    with pytest.raises(turnspan.Blocked) as refusal:
        within(write, **limits)()

    assert ([refusal.value.rule], len(model.requests)) == (list(limits), 3)
    assert not any("tokens" in key or "cost" in key for span in traced.spans() for key in span.attributes)
