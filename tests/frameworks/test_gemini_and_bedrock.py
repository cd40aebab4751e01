"""Gemini's interactions and continued replies, and Bedrock models' own bodies, on the real clients."""

import asyncio
import json

import boto3
import pytest
from google import genai
from loop import conftest as both_providers
from support.format_samples import LLAMA, TEXT, TITAN
from support.model import Model, Raw
from test_clients import NO_LOOKUPS

import turnspan
from turnspan.testing import replay

provider, traced = both_providers.provider, both_providers.traced

MODEL, ANSWER = "gemini-2.5-flash", "It has shipped."
TOOLS = [{"type": "function", "name": "lookup", "parameters": {"type": "object"}}]
CALL = {"type": "function_call", "id": "c1", "name": "lookup", "arguments": {"order": 7}}
SAID = {"type": "model_output", "content": [{"type": "text", "text": ANSWER}]}
USAGE = {"total_input_tokens": 100, "total_output_tokens": 10, "total_thought_tokens": 5}
BOTH_WAYS = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture(autouse=True)
def no_lookups(monkeypatch):
    for name, value in NO_LOOKUPS.items():
        monkeypatch.setenv(name, value)


def gemini(model):
    return genai.Client(
        api_key="unused", vertexai=False, http_options={"base_url": model.url.removesuffix("/v1")}
    )


def events(*given):
    return Raw([f"data: {json.dumps(event)}\n\n".encode() for event in given])


def interaction(name, step, stream):
    head = {"id": name, "model": MODEL, "status": "requires_action" if step is CALL else "completed"}
    if not stream:
        return Raw({**head, "steps": [step], "usage": USAGE})
    if step is CALL:
        start = {**CALL, "arguments": {}}
        deltas = [{"type": "arguments_delta", "arguments": text} for text in ('{"order"', ": 7}")]
    else:
        start = {"type": "model_output"}
        deltas = [{"type": "text", "text": text} for text in ("It has ", "shipped.")]
    return events(
        {"event_type": "interaction.created", "interaction": {**head, "status": "in_progress"}},
        {"event_type": "step.start", "index": 0, "step": start},
        *[{"event_type": "step.delta", "index": 0, "delta": delta} for delta in deltas],
        {"event_type": "step.stop", "index": 0},
        {"event_type": "interaction.completed", "interaction": {**head, "usage": USAGE}},
    )


def loop(model, stream, *, keeps_history=False):
    question = {"type": "user_input", "content": [{"type": "text", "text": "Where is order 7?"}]}
    client, asked = gemini(model), {"input": [question]}
    while True:
        reply = client.interactions.create(model=MODEL, tools=TOOLS, stream=stream, **asked)
        if stream:
            seen = list(reply)
            reply = seen[-1].interaction
            text = "".join(
                e.delta.text for e in seen if e.event_type == "step.delta" and e.delta.type == "text"
            )
        if reply.status == "completed":
            return text if stream else reply.output_text
        result = {"type": "function_result", "call_id": "c1", "name": "lookup", "result": "shipped"}
        if keeps_history:
            asked = {"input": [*asked["input"], CALL, result]}
        else:
            asked = {"input": [result], "previous_interaction_id": reply.id}


@BOTH_WAYS
@pytest.mark.parametrize("keeps_history", [False, True])
def test_a_loop_of_interactions(traced, stream, keeps_history):
    with Model(interaction("i1", CALL, stream), interaction("i2", SAID, stream)) as model:
        assert loop(model, stream, keeps_history=keeps_history) == ANSWER
    spans = traced.final_spans()
    [run], [first, _] = spans.runs, spans.turns

    assert (first["react.action.name"], first["react.observation.text"]) == ("lookup", "shipped")
    assert first.json("react.action.input") == {"order": 7}
    assert run["react.answer"] == ANSWER
    assert (run["react.run.input_tokens"], run["react.run.output_tokens"]) == (200, 30)


@BOTH_WAYS
@pytest.mark.parametrize(("guard", "sent"), [({"max_turns": 2}, 2), ({"allow": ["refund"]}, 1)])
def test_a_guard_holds_on_interactions(traced, stream, guard, sent):
    turnspan.instrument(guard=turnspan.Guard(**guard))
    replies = [interaction(f"i{number}", CALL, stream) for number in range(5)]
    with Model(*replies) as model, pytest.raises(turnspan.Blocked):
        loop(model, stream)

    assert len(model.requests) == sent


def test_a_guard_refuses_calls_in_a_shape_that_is_not_read(traced):
    turnspan.instrument(guard=turnspan.Guard(allow=["refund"]))
    reply = Raw({"id": "i1", "model": MODEL, "status": "requires_action", "outputs": [CALL], "usage": USAGE})
    with Model(reply) as model, pytest.raises(turnspan.Blocked, match="could not be read"):
        loop(model, stream=False)


@BOTH_WAYS
def test_interactions_are_replayed(tmp_path, stream):
    turnspan.instrument(journal=tmp_path / "journal")
    with Model(interaction("i1", CALL, stream), interaction("i2", SAID, stream)) as model:
        loop(model, stream)
        turnspan.uninstrument()
        with replay("last", journal=tmp_path / "journal", allow_unwrapped=True):
            assert loop(model, stream) == ANSWER

    assert len(model.requests) == 2


def piece(text, reason, stream=False, **more):
    candidate = {"content": {"role": "model", "parts": [{"text": text}]}, "finishReason": reason, **more}
    usage = {"promptTokenCount": 100, "candidatesTokenCount": 10, "totalTokenCount": 110}
    return (events if stream else Raw)({"candidates": [candidate], "usageMetadata": usage})


@pytest.mark.parametrize("way", ["whole", "streamed", "async"])
def test_a_continued_reply_is_one_answer(traced, way):
    stream, asked = way == "streamed", {"model": MODEL, "contents": "Where is order 7?"}
    with Model(
        piece("It ", "CONTINUATION", stream, continuationToken="YWJj"),
        piece("has ", "CONTINUATION", stream, continuationToken="ZGVm"),
        piece("shipped.", "STOP", stream),
    ) as model:
        client = gemini(model)

        async def ask():
            async with client.aio as aio:
                return await aio.models.generate_content(**asked)

        if stream:
            replies = list(client.models.generate_content_stream(**asked))
        else:
            replies = [asyncio.run(ask()) if way == "async" else client.models.generate_content(**asked)]
    spans = traced.final_spans()
    [run], [turn] = spans.runs, spans.turns

    assert "".join(reply.text for reply in replies) == run["react.answer"] == ANSWER
    assert (turn["react.turn.outcome"], turn.get("react.thought")) == ("final", None)
    assert run["react.run.input_tokens"] == 300


@pytest.mark.parametrize("reason", ["CONTINUATION", "ESCALATION"])
def test_a_reply_that_stops_short_is_no_answer(traced, reason):
    with Model(piece("It has", reason)) as model:
        client = gemini(model)
        client.models.generate_content(model=MODEL, contents="Where is order 7?")

    assert [run["react.run.outcome"] for run in traced.final_spans().runs] == ["incomplete"]


@pytest.mark.parametrize("sample", [LLAMA, TITAN], ids=["llama", "titan"])
def test_a_bedrock_models_own_body(traced, sample):
    with Model(Raw(sample.reply)) as model:
        client = boto3.client("bedrock-runtime", region_name="us-east-1", endpoint_url=model.url)
        assert (
            json.load(client.invoke_model(modelId="m", body=json.dumps(sample.request))["body"])
            == sample.reply
        )
    [run] = traced.final_spans().runs

    assert (run["react.answer"], run["react.run.input_tokens"], run["react.run.output_tokens"]) == (
        TEXT,
        30,
        12,
    )
