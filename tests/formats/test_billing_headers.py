"""What a response's headers say of a call's price, through each client."""

import asyncio

import httpx2
import pytest
from support.model import Model
from support.wire import Say

import turnspan

QUESTION = [{"role": "user", "content": "How cold is Oslo?"}]
GATEWAY, COST = "http://localhost:4000", "x-litellm-response-cost"
ASKED, ASKED_USD, MINI_USD = "gpt-4o", 0.0035, 0.00021
FALLBACK = {"x-litellm-attempted-fallbacks": "1", "x-litellm-model-group": "backup"}
MINI = {"x-litellm-model-name": "openai/gpt-4o-mini"}


class Gateway(Model):
    """It answers once, under the name that was asked for, with these headers."""

    def __init__(self, headers):
        super().__init__(Say("Cold.", usage=(1000, 100)))
        self._headers = headers

    def handle(self, request):
        response = super().handle(request)
        response.headers.update(self._headers)
        return response


def asking(stream):
    usage = {"stream_options": {"include_usage": True}} if stream else {}
    return {"model": ASKED, "messages": QUESTION, "stream": stream, **usage}


def by_openai(gateway, stream):
    reply = gateway.client(base_url=GATEWAY).chat.completions.create(**asking(stream))
    return list(reply) if stream else reply


def by_raw_response(gateway, stream):
    reply = (
        gateway.client(base_url=GATEWAY).chat.completions.with_raw_response.create(**asking(stream)).parse()
    )
    return list(reply) if stream else reply


def by_async_responses(gateway, stream):
    async def ask():
        client = gateway.async_client(base_url=GATEWAY)
        reply = await client.responses.create(model=ASKED, input="Hi", stream=stream)
        return [event async for event in reply] if stream else reply

    return asyncio.run(ask())


def by_anthropic(gateway, stream):
    client = gateway.client(pytest.importorskip("anthropic").Anthropic, base_url=GATEWAY)
    reply = client.messages.create(model=ASKED, max_tokens=200, messages=QUESTION, stream=stream)
    return list(reply) if stream else reply


def by_httpx(gateway, stream):
    client = httpx2.Client(transport=httpx2.MockTransport(gateway.handle))
    return client.post(f"{GATEWAY}/chat/completions", json=asking(stream))


def invoke(headers, usage):
    reply = {"type": "message", "content": [{"type": "text", "text": "Cold."}], "usage": usage}
    transport = httpx2.MockTransport(lambda _: httpx2.Response(200, json=reply, headers=headers))
    model = "us.anthropic.claude-sonnet-4-5-20250929-v1:0"
    httpx2.Client(transport=transport).post(
        f"https://bedrock-runtime.us-east-1.amazonaws.com/model/{model}/invoke",
        json={"anthropic_version": "bedrock-2023-05-31", "messages": QUESTION},
    )


def the_call(traced):
    (chat,) = traced.spans().chats
    return chat


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("ask", [by_openai, by_raw_response, by_async_responses, by_anthropic, by_httpx])
def test_a_gateways_figure_is_the_cost(traced, ask, stream):
    ask(Gateway({COST: "1.23e-2"}), stream)

    assert the_call(traced)["react.call.cost_usd"] == 0.0123


@pytest.mark.parametrize(
    ("headers", "whole", "streamed"),
    [
        ({"X-Relay-Cost-USD": "0.5"}, 0.5, 0.5),
        ({"x-cost-usd": "0"}, 0, ASKED_USD),
        ({COST: "0.0", "x-litellm-cache-key": "abc"}, 0, ASKED_USD),
        *[({COST: bad}, ASKED_USD, ASKED_USD) for bad in ("0.0", "None", "", "nan", "inf", "-1")],
        ({f"{COST}-original": "9", "x-litellm-attempted-fallbacks": "0"}, ASKED_USD, ASKED_USD),
        (MINI, MINI_USD, MINI_USD),
        (FALLBACK | MINI, MINI_USD, MINI_USD),
        (FALLBACK | {"x-litellm-model-group": "gpt-4o-mini"}, MINI_USD, MINI_USD),
        (FALLBACK, None, None),
        ({"x-litellm-model-name": "ollama/llama3.1"}, None, None),
        ({"x-litellm-model-name": "azure/blue"}, ASKED_USD, ASKED_USD),
    ],
    ids=str,
)
@pytest.mark.parametrize("stream", [False, True])
def test_what_the_headers_make_of_the_cost(traced, stream, headers, whole, streamed):
    by_openai(Gateway(headers), stream)

    assert the_call(traced).get("react.call.cost_usd") == pytest.approx(streamed if stream else whole)


@pytest.mark.parametrize(("headers", "expected"), [(MINI, 0.0011), (FALLBACK | MINI, MINI_USD)])
def test_the_users_price_for_an_alias_does_not_hold_for_its_fallback(traced, headers, expected):
    turnspan.instrument(prices={ASKED: {"input": 1, "output": 1}})
    by_openai(Gateway(headers), stream=True)

    chat = the_call(traced)
    assert chat["react.call.cost_usd"] == pytest.approx(expected)
    assert chat["gen_ai.response.model"] == "gpt-4o-mini"


@pytest.mark.parametrize(
    ("headers", "is_priced"),
    [
        ({"X-Amzn-Bedrock-Service-Tier": "default"}, True),
        ({"X-Amzn-Bedrock-Service-Tier": "priority"}, False),
        ({"X-Amzn-Bedrock-PerformanceConfig-Latency": "optimized"}, False),
    ],
)
def test_bedrocks_terms(traced, headers, is_priced):
    invoke(headers, {"input_tokens": 1000, "output_tokens": 100})

    assert ("react.call.cost_usd" in the_call(traced)) is is_priced


@pytest.mark.parametrize(
    ("usage", "expected"), [({}, (7, 3)), ({"input_tokens": 9, "output_tokens": 1}, (9, 1))]
)
def test_bedrocks_counts_stand_in_for_a_replys(traced, usage, expected):
    headers = {"X-Amzn-Bedrock-Input-Token-Count": "7", "X-Amzn-Bedrock-Output-Token-Count": "3"}
    invoke(headers, usage)

    chat = the_call(traced)
    assert (chat["gen_ai.usage.input_tokens"], chat["gen_ai.usage.output_tokens"]) == expected
