"""A call's cost is right, or is said not to be known."""

import genai_prices
import httpx
import pytest
from support import wire
from support.model import Model, Raw
from support.wire import Say, sse

import turnspan

COST = "react.call.cost_usd"
QUESTION = [{"role": "user", "content": "How cold is Oslo?"}]
SONNET, OPUS = "claude-sonnet-4-5", "claude-opus-5"
OPENAI, ROUTER, LOCAL = (
    "https://api.openai.com/v1",
    "https://openrouter.ai/api/v1",
    "http://localhost:8000/v1",
)
GOOGLE, BEDROCK = (
    "https://generativelanguage.googleapis.com",
    "https://bedrock-runtime.us-east-1.amazonaws.com",
)


def listed(model, provider, terms=None, **counts):
    """What genai-prices itself makes of these counts."""
    usage = genai_prices.Usage(**{"input_tokens": 1000, "output_tokens": 100, **counts})
    return float(genai_prices.calc_price(usage, model, provider_id=provider, price_context=terms).total_price)


def cost_of(traced):
    """The cost of the one call that was made, which its run must agree with."""
    spans = traced.spans()
    (chat,), (run,) = spans.chats, spans.runs
    assert run.get("react.run.cost_usd") == chat.get(COST)
    assert run["react.run.calls_without_price"] == (chat.get(COST) is None)
    return chat.get(COST)


def post(url, request, reply):
    transport = httpx.MockTransport(lambda _: httpx.Response(200, json=reply))
    turnspan.agent(lambda: httpx.Client(transport=transport).post(url, json=request).json())()


# Anthropic


def message(model, **usage):
    body = wire.messages(Say("Cold."), {"model": model}, 1)
    return {**body, "usage": {"input_tokens": 1000, "output_tokens": 100, **usage}}


def claude(model=SONNET, *, stream=False, **usage):
    anthropic = pytest.importorskip("anthropic")
    body = message(model, **usage)
    frames = wire.messages_stream(Say("Cold.", usage=(1000, 100)), {"model": model}, 1)
    ending = {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": body["usage"]}
    frames[-2:-1] = sse([ending], named=True)
    client = Model(Raw(frames if stream else body)).client(
        anthropic.Anthropic, base_url="https://api.anthropic.com"
    )
    reply = client.beta.messages.create(model=model, max_tokens=200, messages=QUESTION, stream=stream)
    return list(reply) if stream else reply


def iteration(kind, given=1000, taken=100, **more):
    return {"type": kind, "input_tokens": given, "output_tokens": taken, **more}


@pytest.mark.parametrize("stream", [False, True])
def test_a_compaction_is_paid_for(traced, stream):
    claude(stream=stream, iterations=[iteration("compaction", 150_000, 3000), iteration("message")])

    assert cost_of(traced) == pytest.approx(0.4995)
    (chat,) = traced.spans().chats
    assert (chat["gen_ai.usage.input_tokens"], chat["gen_ai.usage.output_tokens"]) == (151_000, 3100)


def test_an_advisor_has_its_own_models_price_at_ordinary_speed(traced):
    advisor = iteration("advisor_message", 5000, model="claude-opus-4-8")
    claude(OPUS, speed="fast", iterations=[iteration("message"), advisor])

    advice = listed("claude-opus-4-8", "anthropic", input_tokens=5000)
    assert cost_of(traced) == pytest.approx(listed(OPUS, "anthropic", {"speed": "fast"}) + advice)


def test_an_advisor_is_not_priced_as_the_model_that_asked_it(traced):
    turnspan.instrument(prices={SONNET: {"input": 1, "output": 1}})
    claude(iterations=[iteration("message"), iteration("advisor_message", model=OPUS)])

    assert cost_of(traced) == pytest.approx(0.0011 + listed(OPUS, "anthropic"))


def test_short_passes_do_not_add_up_to_a_long_prompt(traced):
    claude(input_tokens=300_000, output_tokens=200, iterations=[iteration("message", 150_000)] * 2)

    assert cost_of(traced) == pytest.approx(2 * listed(SONNET, "anthropic", input_tokens=150_000))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("usage", "expected"),
    [
        ({"speed": "standard", "service_tier": "standard", "inference_geo": "global"}, 0.0075),
        ({"speed": "fast"}, 0.015),
        ({"inference_geo": "us"}, 0.00825),
        ({"server_tool_use": {"web_search_requests": 3, "web_fetch_requests": 2}}, 0.0375),
        (
            {"cache_creation_input_tokens": 1000, "cache_creation": {"ephemeral_1h_input_tokens": 1000}},
            0.0175,
        ),
        ({"speed": "unlisted"}, None),
        ({"service_tier": "priority"}, None),
        ({"inference_geo": "unlisted"}, None),
        ({"server_tool_use": {"unlisted_requests": 1}}, None),
        ({"iterations": [iteration("message"), iteration("advisor_message", model="unlisted")]}, None),
    ],
    ids=str,
)
def test_anthropics_terms_and_fees(traced, stream, usage, expected):
    claude(OPUS, stream=stream, **usage)

    assert cost_of(traced) == pytest.approx(expected)


@pytest.mark.parametrize(("profile", "expected"), [("global", 0.0045), ("us", 0.00495)])
def test_a_bedrock_profile_has_its_own_price(traced, profile, expected):
    url = f"{BEDROCK}/model/{profile}.anthropic.{SONNET}-20250929-v1%3A0/invoke"
    request = {"anthropic_version": "bedrock-2023-05-31", "max_tokens": 200, "messages": QUESTION}
    post(url, request, message(f"{SONNET}-20250929"))

    assert cost_of(traced) == pytest.approx(expected)


# OpenAI, and the servers that speak its formats


def complete(url, model, *, asked=None, stream=False, usage=(), **fields):
    body = wire.chat(Say("Cold.", usage=(1000, 100)), {"model": model, "messages": []}, 1)
    body = {**body, "usage": {**body["usage"], **dict(usage)}, **fields}
    if stream:
        body = sse(
            [{**body, "choices": [{"index": 0, "delta": {"content": "Cold."}, "finish_reason": "stop"}]}]
        )
    client = Model(Raw(body)).client(base_url=url)
    reply = client.chat.completions.create(model=asked or model, messages=QUESTION, stream=stream)
    return list(reply) if stream else reply


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("tier", "expected"), [("default", 0.00225), ("flex", 0.001125), ("priority", 0.0045), ("unlisted", None)]
)
def test_a_service_tier_has_its_own_price(traced, stream, tier, expected):
    complete(OPENAI, "gpt-5", stream=stream, service_tier=tier)

    assert cost_of(traced) == pytest.approx(expected)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("tier", ["standard", "priority"])
def test_mistrals_tier(traced, stream, tier):
    complete("https://api.mistral.ai/v1", "mistral-large-latest", stream=stream, usage={"service_tier": tier})

    expected = listed("mistral-large-latest", "mistral") if tier == "standard" else None
    assert cost_of(traced) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("host", "model", "seller", "premium"),
    [
        ("eu.api.openai.com", "gpt-5.4", "openai", 1.1),
        ("eu.api.openai.com", "gpt-5-mini", "openai", 1),
        ("eu.api.openai.com", "gpt-chat-latest", "openai", None),
        ("unlisted.api.openai.com", "gpt-5.4", "openai", None),
        ("api.eu.mistral.ai", "mistral-large-latest", "mistral", 1.1),
    ],
)
def test_a_regional_host(traced, host, model, seller, premium):
    complete(f"https://{host}/v1", model)

    assert cost_of(traced) == pytest.approx(premium and listed(model, seller) * premium)


@pytest.mark.parametrize("lifetime", ["ttl_30m_tokens", "ttl_12h_tokens", "ttl_7d_tokens"])
def test_only_a_listed_cache_lifetime_has_a_price(traced, lifetime):
    written = {"cache_write_tokens": 500, "cache_write_tokens_details": {"ttl_12h_tokens": 0, lifetime: 500}}
    complete(OPENAI, "gpt-5", usage={"prompt_tokens_details": written})

    assert cost_of(traced) == pytest.approx(0.00225 if lifetime == "ttl_30m_tokens" else None)


@pytest.mark.parametrize(("lifetime", "expected"), [("30m", 0.00225), ("12h", None)])
def test_a_cache_lifetime_that_only_the_request_gives(traced, lifetime, expected):
    part = {"type": "text", "text": "Hi", "prompt_cache_breakpoint": {"mode": "explicit", "ttl": lifetime}}
    request = {"model": "gpt-5", "messages": [{"role": "user", "content": [part]}]}
    reply = wire.chat(Say("Cold.", usage=(1000, 100)), request, 1)
    reply["usage"]["prompt_tokens_details"] = {"cache_write_tokens": 500}
    post(f"{OPENAI}/chat/completions", request, reply)

    assert cost_of(traced) == pytest.approx(expected)


def test_an_hours_cache_write_through_a_gateway(traced):
    written = {"cache_write_tokens": 500, "cache_creation_token_details": {"ephemeral_1h_input_tokens": 500}}
    complete(LOCAL, SONNET, usage={"prompt_tokens_details": written})

    assert cost_of(traced) == pytest.approx(0.006)


@pytest.mark.parametrize(
    ("item", "expected"),
    [
        ({"type": "shell_call", "environment": {"type": "local"}}, 0.00225),
        ({"type": "shell_call", "environment": {"type": "container_reference"}}, None),
        ({"type": "unheard_of_call"}, None),
    ],
)
def test_a_tool_that_is_not_known_to_be_free_leaves_no_cost(traced, item, expected):
    body = wire.responses(Say("Cold.", usage=(1000, 100)), {"model": "gpt-5"}, 1)
    post(
        f"{OPENAI}/responses", {"model": "gpt-5", "input": "Hi"}, {**body, "output": [item, *body["output"]]}
    )

    assert cost_of(traced) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("items", "expected"),
    [
        (
            [{"type": "web_search_call", "action": {"type": kind}} for kind in ("search", "open_page")],
            0.01225,
        ),
        ([{"type": "file_search_call"}] * 2, 0.00725),
        ([{"type": "code_interpreter_call"}], None),
    ],
)
def test_a_hosted_tool_has_its_fee(traced, items, expected):
    body = wire.responses(Say("Cold.", usage=(1000, 100)), {"model": "gpt-5"}, 1)
    Model(Raw({**body, "output": items + body["output"]})).client().responses.create(
        model="gpt-5", input="Hi"
    )

    assert cost_of(traced) == pytest.approx(expected)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("url", "usage", "expected"),
    [
        (ROUTER, {"cost": 0.25, "server_tool_use_details": {"web_search_requests": 1}}, 0.25),
        (ROUTER, {"cost": 0}, 0),
        (ROUTER, {"cost": 0.01, "is_byok": True, "cost_details": {"upstream_inference_cost": 0.2}}, 0.21),
        (ROUTER, {"cost": 0, "is_byok": True}, None),
        ("https://api.x.ai/v1", {"cost_in_usd_ticks": 250_000_000}, 0.025),
        ("https://api.perplexity.ai", {"cost": {"request_cost": 0.005, "total_cost": 0.007}}, 0.007),
        ("https://api.deepinfra.com/v1/openai", {"estimated_cost": 0.003}, 0.003),
        (LOCAL, {"pydantic_ai_gateway": {"cost_estimate": 0.004}}, 0.004),
        *[(ROUTER, {"cost": bad}, None) for bad in (-1, True, "free", 1e300)],
    ],
    ids=str,
)
def test_a_cost_that_the_provider_reports(traced, stream, url, usage, expected):
    complete(url, "unlisted", stream=stream, usage=usage)

    assert cost_of(traced) == pytest.approx(expected)


@pytest.mark.parametrize("model", ["gpt-oss-120b", "gemma-3", "llama-3.3-70b-versatile", "deepseek-v4-flash"])
def test_open_weights_on_an_unknown_server_have_no_price(traced, model):
    complete(LOCAL, model)

    assert cost_of(traced) is None


@pytest.mark.parametrize(
    ("url", "asked", "answered", "expected"),
    [
        (LOCAL, "gpt-5", "gpt-5", 0.00225),
        (LOCAL, "gpt-5", "acme/gpt-5@eu", 0.00225),
        (LOCAL, "gpt-5", "qwen3.gguf", None),
        (ROUTER, "google/gemini-2.0-flash-exp:free", "acme/unlisted", None),
    ],
)
def test_the_model_that_answered_is_the_one_priced(traced, url, asked, answered, expected):
    complete(url, answered, asked=asked)

    assert cost_of(traced) == pytest.approx(expected)


@pytest.mark.parametrize(("model", "expected"), [("gpt-audio", 0.0153), ("gpt-4o", None)])
def test_audio_is_never_priced_as_text(traced, model, expected):
    complete(OPENAI, model, usage={"prompt_tokens_details": {"audio_tokens": 400}})

    assert cost_of(traced) == pytest.approx(expected)


def test_groqs_usage_in_a_stream(traced):
    choice = {"index": 0, "delta": {"content": "Cold."}, "finish_reason": "stop"}
    model, usage = "openai/gpt-oss-120b", {"prompt_tokens": 1000, "completion_tokens": 100}
    reply = Raw(sse([{"id": "c", "model": model, "choices": [choice], "x_groq": {"usage": usage}}, "[DONE]"]))
    client = Model(reply).client(base_url="https://api.groq.com/openai/v1")
    list(client.chat.completions.create(model=model, messages=QUESTION, stream=True))

    assert cost_of(traced) == pytest.approx(listed(model, "groq"))


# The other formats


def generate(model, *, host=GOOGLE, queries=(), **usage):
    candidate = {"content": {"role": "model", "parts": [{"text": "Cold."}]}, "finishReason": "STOP"}
    reply = {
        "candidates": [{**candidate, "groundingMetadata": {"webSearchQueries": queries}}],
        "modelVersion": model,
        "usageMetadata": {"promptTokenCount": 1000, "candidatesTokenCount": 100, **usage},
    }
    post(f"{host}/v1beta/models/{model}:generateContent", {"contents": [{"parts": [{"text": "Hi"}]}]}, reply)
    return reply


def shares(**tokens):
    return [{"modality": kind, "tokenCount": number} for kind, number in tokens.items()]


def extracted(reply, provider):
    """What genai-prices itself reads in a reply."""
    return float(genai_prices.extract_usage(reply, provider_id=provider).calc_price().total_price)


@pytest.mark.parametrize(
    ("model", "usage"),
    [
        ("gemini-3-flash-preview", {"thoughtsTokenCount": 900, "toolUsePromptTokenCount": 50}),
        ("gemini-3-flash-preview", {"promptTokensDetails": shares(TEXT=300, AUDIO=600, VIDEO=100)}),
        (
            "gemini-3-flash-preview",
            {
                "promptTokensDetails": shares(TEXT=300, AUDIO=600, DOCUMENT=100),
                "cachedContentTokenCount": 500,
                "cacheTokensDetails": shares(TEXT=100, AUDIO=400),
            },
        ),
        ("gemini-2.5-flash-image", {"candidatesTokensDetails": shares(IMAGE=90)}),
        ("gemini-2.5-pro", {"promptTokensDetails": shares(IMAGE=600), "cachedContentTokenCount": 500}),
    ],
)
def test_geminis_kinds_of_token(traced, model, usage):
    reply = generate(model, **usage)

    assert cost_of(traced) == pytest.approx(extracted(reply, "google"))


@pytest.mark.parametrize(("model", "fee"), [("gemini-2.5-pro", 0.035), ("gemini-3-flash-preview", 0.028)])
def test_geminis_searches(traced, model, fee):
    generate(model, queries=["Oslo", "Oslo weather", "", {}], trafficType="ON_DEMAND")

    assert cost_of(traced) == pytest.approx(listed(model, "google") + fee)


@pytest.mark.parametrize("terms", [{"trafficType": "ON_DEMAND_FLEX"}, {"serviceTier": "flex"}])
def test_geminis_tier(traced, terms):
    generate("gemini-4-argon", **terms)

    assert cost_of(traced) == pytest.approx(listed("gemini-4-argon", "google") / 2)


@pytest.mark.parametrize(
    ("model", "more"),
    [
        ("gemma-3", {"host": "http://localhost"}),
        ("gemini-2.5-pro", {"trafficType": "PROVISIONED_THROUGHPUT"}),
    ],
)
def test_what_google_does_not_list(traced, model, more):
    generate(model, **more)

    assert cost_of(traced) is None


@pytest.mark.parametrize(
    ("grounding", "fee"),
    [
        ({"webSearchQueries": ["Oslo"], "imageSearchQueries": ["Oslo", "snow"]}, 0.042),
        ({"groundingChunks": [{"maps": {"title": "Oslo"}}]}, None),
        ({"retrievalQueries": ["Oslo"]}, None),
    ],
)
def test_geminis_other_kinds_of_search(traced, grounding, fee):
    model = "gemini-3-flash-preview"
    reply = {
        "candidates": [{"content": {"parts": [{"text": "Cold."}]}, "groundingMetadata": grounding}],
        "usageMetadata": {"promptTokenCount": 1000, "candidatesTokenCount": 100},
    }
    post(
        f"{GOOGLE}/v1beta/models/{model}:generateContent", {"contents": [{"parts": [{"text": "Hi"}]}]}, reply
    )

    assert cost_of(traced) == pytest.approx(fee and listed(model, "google") + fee)


@pytest.mark.parametrize(
    ("host", "model", "premium"),
    [
        ("aiplatform", "claude-opus-4-5", 1),
        ("us-east5-aiplatform", "claude-opus-4-5", 1.1),
        ("aiplatform.eu.rep", "claude-opus-4-5", 1.1),
        ("us-east5-aiplatform", "claude-opus-4-1", 1),
        ("us-central1-aiplatform", "gemini-2.5-flash", 1),
        ("aiplatform.us.rep", "gemini-4-neon", 1.1),
        ("us-central1-aiplatform", "gemini-3.5-flash", None),
    ],
)
def test_a_region_of_vertex(traced, host, model, premium):
    if "gemini" in model:
        generate(model, host=f"https://{host}.googleapis.com")
    else:
        url = f"https://{host}.googleapis.com/v1/publishers/anthropic/models/{model}:rawPredict"
        post(url, {"anthropic_version": "vertex-2023-10-16", "messages": QUESTION}, message(model))

    assert cost_of(traced) == pytest.approx(premium and listed(model, "google") * premium)


def test_converses_cache_tokens(traced):
    model = f"global.anthropic.{SONNET}-20250929-v1:0"
    usage = {
        "inputTokens": 1000,
        "outputTokens": 100,
        "cacheReadInputTokens": 4000,
        "cacheWriteInputTokens": 3000,
    }
    usage["cacheDetails"] = [{"ttl": "1h", "inputTokens": 2000}, {"ttl": "5m", "inputTokens": 1000}]
    said = {"role": "assistant", "content": [{"text": "Cold."}]}
    reply = {"output": {"message": said}, "stopReason": "end_turn", "usage": usage}
    post(f"{BEDROCK}/model/{model}/converse", {"messages": [{**said, "role": "user"}]}, reply)

    assert cost_of(traced) == pytest.approx(0.0045 + 0.0012 + 0.012 + 0.00375)


def test_coheres_billed_units(traced):
    billed, used = ({"input_tokens": given, "output_tokens": 100} for given in (1000, 3000))
    said = {"role": "assistant", "content": [{"type": "text", "text": "Cold."}]}
    reply = {"message": said, "finish_reason": "COMPLETE", "usage": {"billed_units": billed, "tokens": used}}
    post("https://api.cohere.com/v2/chat", {"model": "command-r7b-12-2024", "messages": QUESTION}, reply)

    assert cost_of(traced) == pytest.approx(listed("command-r7b-12-2024", "cohere"))


@pytest.mark.parametrize(
    ("prices", "expected"), [({}, None), ({"gemma*": {"input": 1, "output": 2}}, 0.0012)]
)
def test_ollama_has_only_the_users_price(traced, prices, expected):
    turnspan.instrument(prices=prices)
    reply = {"model": "gemma-3", "message": {"role": "assistant", "content": "Cold."}, "done": True}
    request = {"model": "gemma-3", "messages": QUESTION, "stream": False}
    post("http://localhost:11434/api/chat", request, {**reply, "prompt_eval_count": 1000, "eval_count": 100})

    assert cost_of(traced) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("url", "body", "reply", "expected"),
    [
        (
            "https://api.cohere.com/v2/embed",
            {"model": "embed-v4.0", "images": []},
            {"meta": {"billed_units": {"input_tokens": 0, "image_tokens": 900}}},
            None,
        ),
        (
            f"{GOOGLE}/v1beta/models/gemini-embedding-2:embedContent",
            {"content": {}},
            {"usageMetadata": {"promptTokenCount": 1000, "promptTokenDetails": shares(AUDIO=1000)}},
            0.0065,
        ),
    ],
)
def test_an_embedding_of_media_is_not_priced_as_text(traced, url, body, reply, expected):
    post(url, body, reply)

    (span,) = traced.spans().runs[0].children
    assert span.get(COST) == pytest.approx(expected)


# Budgets


@pytest.mark.parametrize(
    ("usage", "spent"),
    [
        ({"iterations": [iteration("compaction", 150_000, 3000), iteration("message")]}, "0.4995"),
        ({"server_tool_use": {"web_search_requests": 2, "unlisted_requests": 1}}, "0.0245"),
        ({"iterations": [iteration("message"), iteration("advisor_message", model="unlisted")]}, "0.0045"),
        ({"service_tier": "priority"}, "0.0045"),
    ],
    ids=str,
)
def test_a_budget_counts_all_that_has_a_price(traced, caplog, usage, spent):
    @turnspan.agent(guard=turnspan.Guard(max_cost_usd=0.004))
    def ask_twice():
        claude(**usage)
        claude()

    with pytest.raises(turnspan.Blocked, match=rf"has cost \${spent} of"):
        ask_twice()
    is_partial = traced.spans().chats[0].get(COST) is None
    assert ("only the part that has a price is counted" in caplog.text) == is_partial == (spent != "0.4995")
