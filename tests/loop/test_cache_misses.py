"""Misses of the prompt cache, and the growth and fill of the context, as a backend receives them."""

import time
from contextlib import suppress

import anthropic
import openai
import pytest
from support import wire
from support.model import Model, Raw
from support.wire import Say

import turnspan

TOOLS = [{"type": "function", "function": {"name": name, "parameters": {}}} for name in ("fetch", "save")]
MARKER = {"type": "ephemeral"}
PAGE = "word " * 800
GPT_SAVING = (2.5 - 1.25) / 1e6  # for each token that gpt-4o reads from its cache


def misses(traced):
    found = [turn for turn in traced.spans().turns if "react.cache.miss_cause" in turn]
    assert not any(flag for turn in found for flag in turn.flags if "cache" in flag)
    return [
        (turn["react.turn.index"], turn["react.cache.miss_cause"], turn["react.cache.missed_tokens"])
        for turn in found
    ]


def gpt_loop(counts, change=lambda turn, request: None, *, model="gpt-4o", served_by=None, **client_options):
    """One turn for each (input, cached). A cached count of None is left out of the usage."""
    replies = []
    for turn, (tokens, cached) in enumerate(counts, 1):
        say = Say(calls=[(None, "fetch", {"page": turn})], usage=(tokens, 10), cached=cached)
        named = served_by[turn - 1] if served_by else model
        replies.append(Raw(wire.chat(say, {"messages": [], "model": named}, turn)))
        if cached is None:
            del replies[-1].body["usage"]["prompt_tokens_details"]
    client = Model(*replies).client(**client_options)

    @turnspan.agent
    def research():
        messages = [{"role": "system", "content": PAGE}, {"role": "user", "content": "Look it up."}]
        for turn in range(1, len(counts) + 1):
            request = {"model": model, "messages": messages, "tools": TOOLS}
            change(turn, request)
            said = client.chat.completions.create(**request).choices[0].message
            result = {"role": "tool", "tool_call_id": said.tool_calls[0].id, "content": f"{turn} {PAGE}"}
            messages += [said, result]

    research()


def claude_loop(counts, marker=MARKER, *, model="claude-sonnet-4-5", before=lambda turn: None, **extra):
    """One turn for each (uncached, read, written). `extra` goes in each reply."""
    replies = []
    for turn, (uncached, read, written) in enumerate(counts, 1):
        say = Say(calls=[(None, "fetch", {"page": turn})], usage=(uncached + read, 10), cached=read)
        replies.append(Raw(wire.messages(say, {"model": model}, turn) | extra))
        replies[-1].body["usage"]["cache_creation_input_tokens"] = written
    client = Model(*replies).client(anthropic.Anthropic, base_url="https://api.anthropic.com")

    @turnspan.agent
    def research():
        blocks = [("user", {"type": "text", "text": "Look it up."})]
        for turn in range(1, len(counts) + 1):
            before(turn)
            messages = [{"role": role, "content": [dict(block)]} for role, block in blocks]
            if marker:
                messages[-1]["content"][0]["cache_control"] = marker
            tools = [{"name": "fetch", "input_schema": {"type": "object"}}]
            reply = client.messages.create(
                model=model, max_tokens=9, system=PAGE, messages=messages, tools=tools
            )
            use = reply.content[0]
            result = {"type": "tool_result", "tool_use_id": use.id, "content": PAGE}
            blocks += [("assistant", use.to_dict()), ("user", result)]

    research()


def stamp(turn, request):
    request["messages"][0] = {"role": "system", "content": f"It is 10:0{turn}.\n{PAGE}"}


def edit(request):
    request["messages"][1] = {"role": "user", "content": "Look it up again."}


@pytest.fixture
def wait(monkeypatch):
    """Moves the clock on by some seconds."""
    real, waited = time.time_ns, []
    monkeypatch.setattr(time, "time_ns", lambda: real() + sum(waited) * 10**9)
    return waited.append


def test_a_healthy_run_has_growth_and_fill_and_no_miss(traced):
    gpt_loop([(2000, 0), (3050, 1920), (6400, 2944)])
    turns = traced.spans().turns
    assert misses(traced) == []
    assert [turn.get("react.context.added_tokens") for turn in turns] == [None, 1050, 3350]
    assert turns[2]["react.context.fill"] == 6400 / 128_000


def test_an_unknown_model_has_no_fill(traced):
    gpt_loop([(2000, 0), (3000, 0)], model="our-own", base_url="http://127.0.0.1:1/v1")
    assert not any("react.context.fill" in turn for turn in traced.spans().turns)
    assert misses(traced) == []


@pytest.mark.parametrize("content", ["all", "none"])
def test_a_timestamp_is_found_though_the_run_shows_no_cached_token(traced, content):
    turnspan.instrument(content=content)
    gpt_loop([(2000, 0), (3000, 0), (4000, 0)], stamp)
    assert misses(traced) == [(2, "system", 2000), (3, "system", 3000)]
    assert traced.spans().turns[2]["react.cache.wasted_usd"] == pytest.approx(3000 * GPT_SAVING)
    [(labels, point)] = traced.receiver.metrics()["react.cache.wasted_usd"][1]
    assert labels["react.cache.miss_cause"] == "system"
    assert point.as_double == pytest.approx(5000 * GPT_SAVING)


@pytest.mark.parametrize(
    ("counts", "model"),
    [
        pytest.param([(2000, None), (3000, None)], "gpt-4o", id="the server never reports cached tokens"),
        pytest.param([(2000, 0), (3000, 0)], "gpt-4-turbo", id="the model has no cache"),
        pytest.param([(900, 0), (3000, 0)], "gpt-4o", id="the prompt is too short"),
    ],
)
def test_what_could_not_be_cached_is_no_miss(traced, counts, model):
    gpt_loop(counts, stamp, model=model)
    assert misses(traced) == []


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda request: request.update(model="gpt-4.1", tools=TOOLS[:1]), "model"),
        (lambda request: (request.update(tools=TOOLS[::-1]), stamp(3, request)), "tools"),
        (lambda request: (stamp(3, request), edit(request)), "system"),
        (edit, "history"),
        (lambda request: request.update(tool_choice="required"), "settings"),
        (lambda request: request.update(reasoning_effort="low"), "settings"),
        (lambda request: request.update(service_tier="default"), "settings"),
        (lambda request: request.update(prompt_cache_key="other"), "settings"),
        (lambda request: request.update(temperature=0.5), "unknown"),
    ],
)
def test_the_cause_is_the_first_change_in_the_prefix(traced, change, cause):
    gpt_loop([(2000, 0), (3000, 1920), (4000, 0)], lambda turn, request: turn == 3 and change(request))
    [(turn, found, tokens)] = misses(traced)
    assert (turn, found) == (3, cause)
    assert tokens == pytest.approx(3000, rel=0.05)


def test_a_gateways_fallback_is_a_change_of_model(traced):
    gpt_loop([(2000, 0), (3000, 0)], served_by=["gpt-4o-2024-08-06", "gpt-4.1"])
    assert misses(traced) == [(2, "model", 2000)]


def test_a_change_that_the_cache_survives_is_no_miss(traced):
    gpt_loop([(2000, 0), (3000, 1920)], lambda turn, request: request.update(prompt_cache_key=str(turn)))
    assert misses(traced) == []


def test_a_summary_in_place_of_the_history_is_no_miss(traced):
    def compact(turn, request):
        if turn == 4:
            request["messages"][1:] = [{"role": "user", "content": f"So far: {PAGE * 2}"}]

    gpt_loop([(1150, 0), (2170, 1024), (3190, 2048), (3150, 1024)], compact)
    assert misses(traced) == []


def test_after_a_trim_only_the_messages_that_are_still_sent_are_missed(traced):
    def trim(turn, request):
        if turn == 5:
            del request["messages"][2:6]

    gpt_loop([(1030, 0), (2050, 1024), (3070, 2048), (4090, 2944), (3070, 1024)], trim)
    assert misses(traced) == [(5, "history", pytest.approx(1020, rel=0.1))]


def test_a_tools_own_call_of_a_model_is_no_miss(traced):
    asks = [Say(calls=[(f"c{n}", "fetch", {"page": n})], usage=(n * 3000, 10)) for n in (1, 2)]
    asks[1].cached = 2944
    client = Model(asks[0], Say("Short.", usage=(9000, 10)), asks[1]).client()

    @turnspan.tool
    def fetch(page):
        client.chat.completions.create(model="gpt-4o", messages=[{"role": "user", "content": PAGE}])
        return PAGE

    @turnspan.agent
    def research():
        messages = [{"role": "user", "content": "Look it up."}]
        request = {"model": "gpt-4o", "messages": messages, "tools": TOOLS}
        said = client.chat.completions.create(**request).choices[0].message
        messages += [said, {"role": "tool", "tool_call_id": "c1", "content": fetch(1)}]
        client.chat.completions.create(**request)

    research()
    assert misses(traced) == []
    assert traced.spans().turns[1]["react.context.added_tokens"] == 3000


def test_an_edit_in_a_request_that_failed_explains_the_miss_of_its_retry(traced):
    says = [Say(calls=[(f"c{n}", "fetch", {"page": n})], usage=(n * 3000, 10)) for n in (1, 2)]
    client = Model(says[0], Raw({"error": {"message": "busy"}}, 500), says[1]).client()

    @turnspan.agent
    def research():
        messages = [{"role": "system", "content": PAGE * 3}, {"role": "user", "content": "Look it up."}]
        request = {"model": "gpt-4o", "messages": messages, "tools": TOOLS}
        said = client.chat.completions.create(**request).choices[0].message
        messages += [said, {"role": "tool", "tool_call_id": "c1", "content": PAGE * 3}]
        edit(request)
        for _ in range(2):
            with suppress(openai.InternalServerError):
                client.chat.completions.create(**request)

    research()
    assert [miss[:2] for miss in misses(traced)] == [(2, "history")]


@pytest.mark.parametrize(("instructions", "cause"), [("Be brief.", "unknown"), ("Be quick.", "system")])
def test_history_on_the_server_can_be_missed(traced, instructions, cause):
    says = [Say(calls=[(f"c{n}", "fetch", {"page": n})], usage=(n * 3000, 10)) for n in (1, 2)]
    client = Model(*says).client()

    @turnspan.agent
    def research():
        first = client.responses.create(model="gpt-4o", instructions="Be brief.", input="Look it up.")
        result = [{"type": "function_call_output", "call_id": "c1", "output": PAGE}]
        client.responses.create(
            model="gpt-4o", instructions=instructions, input=result, previous_response_id=first.id
        )

    research()
    assert misses(traced) == [(2, cause, 3000)]


def test_a_moving_marker_is_no_miss(traced):
    claude_loop([(3, 0, 2000), (3, 2000, 1500), (3, 3500, 1500)])
    assert misses(traced) == []


@pytest.mark.parametrize("counts", [[(2000, 0, 0), (3000, 0, 0)], [(2000, 0, 1100), (3000, 1100, 0)]])
def test_claude_caches_only_what_is_marked(traced, counts):
    claude_loop(counts, marker=None)
    assert misses(traced) == [(2, "not_requested", 2000)]
    assert traced.spans().turns[1]["react.cache.wasted_usd"] == pytest.approx(2000 * (3 - 0.3) / 1e6)


@pytest.mark.parametrize(("marker", "model"), [(MARKER, "claude-sonnet-4-5"), (None, "claude-haiku-4-5")])
def test_a_prompt_that_claude_would_not_store_is_no_miss(traced, marker, model):
    claude_loop([(2000, 0, 0), (3000, 0, 0)], marker, model=model)
    assert misses(traced) == []


@pytest.mark.parametrize(
    ("marker", "idle", "cause"),
    [(MARKER, 400, "expired"), (MARKER, 200, "unknown"), (MARKER | {"ttl": "1h"}, 400, "unknown")],
)
def test_an_idle_gap_is_the_cause_beyond_the_lifetime_that_was_asked_for(traced, wait, marker, idle, cause):
    claude_loop([(3, 0, 2000), (3, 0, 3000)], marker, before=lambda turn: wait(idle))
    assert misses(traced) == [(2, cause, 2000)]
    assert traced.spans().turns[1]["react.cache.wasted_usd"] == pytest.approx(2000 * (3.75 - 0.3) / 1e6)


def test_the_providers_own_diagnosis_is_believed(traced):
    reason = {"type": "tools_changed", "cache_missed_input_tokens": 2000}
    claude_loop([(3, 0, 2000), (3, 0, 3000)], diagnostics={"cache_miss_reason": reason})
    assert misses(traced) == [(2, "tools", 2000)]
