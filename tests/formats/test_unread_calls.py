"""Billed calls that no wire format reads."""

import asyncio

import aiohttp
import httpx
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from support.model import Model, Raw

import turnspan
from turnspan import Blocked, Guard

CHAT = {"model": "gpt-4o", "messages": [{"role": "user", "content": "Hi"}]}


def post(url, reply=None, **options):
    transport = httpx.MockTransport(lambda _: httpx.Response(200, json=reply or {}))
    with httpx.Client(transport=transport) as client:
        client.post(url, **options)


@pytest.mark.parametrize(
    ("url", "options", "counted"),
    [
        ("https://api.openai.com/v1/next_year", {"json": {}}, 1),
        ("https://api.openai.com/v1/audio/transcriptions", {"files": {"file": b"sound"}}, 1),
        ("https://api.openai.com/v1/threads/thread_1/runs", {"json": {}}, 1),
        ("https://api.anthropic.com/v1/messages/batches", {"json": {"requests": []}}, 1),
        ("https://api.mistral.ai/v1/conversations#stream", {"json": {"inputs": "Hi"}}, 1),
        ("http://proxy.test/v1/ocr", {"json": {}, "headers": {"User-Agent": "mistral-client-python/3"}}, 1),
        ("http://proxy.test/agents/A1/agentAliases/B2/sessions/s/text", {"json": {"inputText": "Hi"}}, 1),
        ("https://api.openai.com/v1/conversations", {"json": {"items": []}}, 0),
        ("https://api.openai.com/v1/traces/ingest", {"json": {}}, 0),
        ("https://api.openai.com/v1/files", {"files": {"file": b"text"}}, 0),
        ("https://api.openai.com/v1/batches/batch_1/cancel", {}, 0),
        ("https://api.anthropic.com/v1/messages/count_tokens", {"json": CHAT}, 0),
        ("https://shop.test/v1/conversations", {"json": {"inputs": "Hi"}}, 0),
    ],
)
def test_a_post_to_a_provider_counts_unless_it_is_free(traced, url, options, counted):
    turnspan.agent(lambda: post(url, **options))()

    assert traced.spans().runs[0]["react.run.calls_without_usage"] == counted


def test_it_is_warned_of_once_and_max_turns_holds(traced, caplog):
    model = Model(Raw({}), Raw({}), Raw({}))

    @turnspan.agent(guard=Guard(max_turns=2, max_tokens=100, max_seconds=600))
    def solve():
        for number in range(3):
            model.client().post(f"/minds/mind_{number}/think", cast_to=object, body={"model": "m"})

    with pytest.raises(Blocked, match="turn 2"):
        solve()
    (run,) = traced.spans().runs
    assert (len(model.requests), run["react.run.calls_without_usage"]) == (2, 2)
    assert list(run["react.guard.unmeasured"]) == ["max_tokens"]
    assert caplog.text.count("calls to /minds/*/think are not read") == 1


def test_usage_of_a_usual_shape_is_counted_and_not_priced_as_chat(traced):
    reply = {"model": "gpt-4o", "usage": {"input_tokens": 70, "output_tokens": 2}}
    turnspan.agent(lambda: post("https://api.openai.com/v1/decisions", reply, json={"model": "gpt-4o"}))()

    (run,) = traced.spans().runs
    assert (run["react.run.input_tokens"], run["react.run.calls_without_usage"]) == (70, 0)
    assert run["react.run.calls_without_price"] == 1


def test_outside_any_run_it_has_a_span_and_a_warning(traced, caplog):
    post("https://api.openai.com/v1/batches", json={})

    assert [(span.name, span["url.template"]) for span in traced.final_spans()] == [
        ("unread_job", "/v1/batches")
    ]
    assert "calls to /v1/batches are not read" in caplog.text


def test_an_llm_function_stands_for_the_call_inside_it(traced):
    think = turnspan.llm(lambda prompt: post("https://api.openai.com/v1/next_year", json={}) or "Four.")
    turnspan.agent(lambda: think("2 + 2?"), guard=Guard(max_turns=1))()

    assert traced.spans().runs[0]["react.run.calls_without_usage"] == 1


def test_a_realtime_session_lists_the_budgets_that_it_escapes(traced):
    client = Model().client()
    turnspan.agent(
        lambda: client.realtime.connect(model="gpt-realtime"), guard=Guard(max_turns=3, max_tokens=9)
    )()

    (run,) = traced.spans().runs
    assert [child.name for child in run.children] == ["unread_call gpt-realtime"]
    assert run["react.run.calls_without_usage"] == 1
    assert list(run["react.guard.unmeasured"]) == ["max_tokens", "max_turns"]


def test_aiohttps_request_function_and_a_sessions_base_url(traced):
    async def answer(request):
        message = {"role": "assistant", "content": "Hello."}
        return web.json_response({"choices": [{"index": 0, "finish_reason": "stop", "message": message}]})

    async def ask_twice():
        async with RawTestServer(answer, host="127.0.0.1") as server:
            base_url = server.make_url("/v1/")
            async with aiohttp.request("POST", f"{base_url}chat/completions", json=CHAT) as reply:
                await reply.json()
            async with aiohttp.ClientSession(base_url) as session:
                await (await session.post("chat/completions", json=CHAT)).json()
            return server.port

    port = asyncio.run(ask_twice())
    spans = traced.spans()
    assert [chat["server.port"] for chat in spans.chats] == [port, port]
    assert [run["react.answer"] for run in spans.runs] == ["Hello.", "Hello."]
