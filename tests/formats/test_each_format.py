"""What each wire format reads from a request, a reply and a stream."""

import struct
from zlib import crc32

import pytest
from support import format_samples as samples
from support.format_samples import (
    COHERE,
    COHERE_V1,
    CONVERSE,
    GEMINI,
    INTERACTION,
    LLAMA,
    OLLAMA,
    OLLAMA_PROMPT,
    TITAN,
)
from support.frames import events_in, joined, meaning, replayed

from turnspan._model import names
from turnspan._model.records import Server, parts_of, text_of
from turnspan._read.formats import aws_frames, format_of_events, format_of_reply
from turnspan._read.formats.cost import call_cost

EACH = pytest.mark.parametrize("sample", samples.WITH_TOOLS, ids=lambda sample: sample.url)


def request_of(sample, url=None, **changes):
    return sample.format.read_request(url or sample.url, {**sample.request, **changes}, Server())


def reply_of(sample, body):
    """The reply, which must be the same when it is replayed as a stream."""
    reply = meaning(sample.format, body)
    assert meaning(sample.format, replayed(sample.format, body)) == reply
    return reply


def streamed(sample, *events):
    return reply_of(sample, joined(sample.format, events))


def said(reply):
    return [(part["type"], part.get("content", part.get("arguments"))) for part in reply.outputs[0]["parts"]]


def gemini(*parts, **candidate):
    return {"candidates": [{"content": {"role": "model", "parts": list(parts)}, **candidate}]}


def converse(*blocks, **reply):
    return {"output": {"message": {"content": list(blocks)}}, "stopReason": "end_turn", **reply}


@EACH
def test_a_request(sample):
    request = request_of(sample)
    *system, question, asked, answered = request.messages()
    [call], [result], [tool] = asked["parts"], answered["parts"], map(request.convert_tool, request.tools)

    assert request.model == "m"
    assert (request.instructions or text_of(system[0])) == samples.SYSTEM
    assert [each["role"] for each in (question, asked, answered)] == ["user", "assistant", "tool"]
    assert text_of(question) == samples.QUESTION
    assert (call["name"], call["arguments"]) == ("find", samples.FIRST)
    assert samples.RESULT in result["response"]
    assert result["id"] == call["id"] if "id" in call else result["name"] == "find"
    assert (tool["name"], tool["parameters"]) == ("find", samples.SCHEMA)
    assert (request.sampling[names.MAX_TOKENS], request.sampling[names.TOP_P]) == (50, 0.5)


@EACH
def test_a_reply(sample):
    reply = reply_of(sample, sample.reply)
    thought = [] if sample.reply is COHERE_V1.reply else [("reasoning", samples.THOUGHT)]

    assert said(reply) == [*thought, ("text", samples.TEXT), ("tool_call", samples.SECOND)]
    assert reply.outputs[0]["finish_reason"] == "tool_call"
    assert (reply.usage.input, reply.usage.output) == (30, 12)
    assert meaning(format_of_reply(sample.reply), sample.reply) == reply


@pytest.mark.parametrize("sample", [GEMINI, INTERACTION, CONVERSE, OLLAMA, COHERE, COHERE_V1])
def test_a_stream_is_known_by_its_events(sample):
    frames = sample.format.write_stream(sample.reply, {}, True)
    assert format_of_events(events_in(sample.format.framing, frames)) is sample.format


@pytest.mark.parametrize("sample", [GEMINI, INTERACTION, CONVERSE])
def test_a_failed_tool_is_marked(sample):
    assert request_of(sample).messages()[-1]["parts"][0]["is_error"] is True


@pytest.mark.parametrize(
    ("sample", "body", "ending"),
    [
        (GEMINI, gemini({"text": "Hi"}, finishReason="STOP"), "stop"),
        (GEMINI, gemini({"text": "Hi"}, finishReason=1), "stop"),
        (GEMINI, gemini(finishReason="MAX_TOKENS"), "length"),
        (GEMINI, gemini(finishReason=2), "length"),
        (GEMINI, gemini(finishReason="IMAGE_SAFETY"), "content_filter"),
        (GEMINI, gemini(finishReason="MALFORMED_FUNCTION_CALL"), "error"),
        (GEMINI, gemini(finishReason=9), "error"),
        (GEMINI, gemini(finishReason="ESCALATION"), "content_filter"),
        (GEMINI, gemini(finishReason="PUP_LIMITED_DISABLED"), "content_filter"),
        (GEMINI, gemini(finishReason="NEXT_YEARS_REASON"), "error"),
        (INTERACTION, {"status": "completed"}, "stop"),
        (INTERACTION, {"status": "incomplete"}, "length"),
        (INTERACTION, {"status": "cancelled"}, "error"),
        (INTERACTION, {"status": "failed", "errors": [{"code": "busy", "message": "Busy"}]}, "error"),
        (LLAMA, {**LLAMA.reply, "stop_reason": "length"}, "length"),
        (LLAMA, {**LLAMA.reply, "amazon-bedrock-guardrailAction": "INTERVENED"}, "content_filter"),
        (TITAN, {"results": [{"outputText": "", "completionReason": "CONTENT_FILTERED"}]}, "content_filter"),
        (GEMINI, {"promptFeedback": {"blockReason": "OTHER"}}, "content_filter"),
        (GEMINI, {"promptFeedback": {"blockReason": 2}}, "content_filter"),
        (CONVERSE, converse(stopReason="stop_sequence"), "stop"),
        (CONVERSE, converse(stopReason="max_tokens"), "length"),
        (CONVERSE, converse(stopReason="guardrail_intervened"), "content_filter"),
        (CONVERSE, converse(stopReason="malformed_tool_use"), "error"),
        (OLLAMA, {**OLLAMA.reply, "done_reason": "length"}, "length"),
        (OLLAMA_PROMPT, OLLAMA_PROMPT.reply, "stop"),
        (COHERE, {**COHERE.reply, "finish_reason": "MAX_TOKENS"}, "length"),
        (COHERE, {**COHERE.reply, "finish_reason": "TIMEOUT"}, "error"),
        (COHERE_V1, {**COHERE_V1.reply, "finish_reason": "ERROR_TOXIC"}, "content_filter"),
    ],
)
def test_why_a_reply_ended(sample, body, ending):
    assert reply_of(sample, body).outputs[0]["finish_reason"] == ending


@pytest.mark.parametrize(
    ("sample", "event", "kind"),
    [
        (GEMINI, {"error": {"code": 503, "status": "UNAVAILABLE", "message": "Busy"}}, "UNAVAILABLE"),
        (CONVERSE, {"error": {"type": "throttlingException", "message": "Busy"}}, "throttlingException"),
        (INTERACTION, {"event_type": "error", "error": {"code": "busy", "message": "Busy"}}, "busy"),
        (LLAMA, {"error": {"type": "throttlingException", "message": "Busy"}}, "throttlingException"),
        (OLLAMA, {"error": "Busy"}, "provider_error"),
        (
            COHERE,
            {"type": "message-end", "delta": {"finish_reason": "ERROR", "error": "Busy"}},
            "provider_error",
        ),
    ],
)
def test_an_error_in_a_stream(sample, event, kind):
    assert streamed(sample, event).error == (kind, "Busy")


@pytest.mark.parametrize(
    ("sample", "changes", "choice"),
    [
        (GEMINI, {"toolConfig": {"functionCallingConfig": {"mode": 3}}}, "none"),
        (
            GEMINI,
            {"toolConfig": {"function_calling_config": {"mode": "ANY", "allowed_function_names": ["find"]}}},
            {"name": "find"},
        ),
        (CONVERSE, {"toolConfig": {"toolChoice": {"tool": {"name": "find"}}}}, {"name": "find"}),
        (INTERACTION, {"generation_config": {"tool_choice": "any"}}, "required"),
        (COHERE, {"tool_choice": "NONE"}, "none"),
    ],
)
def test_a_barred_or_forced_call(sample, changes, choice):
    assert request_of(sample, **changes).parameters["tool_choice"] == choice


@pytest.mark.parametrize(
    ("sample", "changes"),
    [
        (GEMINI, {"generationConfig": {"responseMimeType": "application/json"}}),
        (CONVERSE, {"outputConfig": {"textFormat": {"type": "json_schema"}}}),
        (OLLAMA, {"format": samples.SCHEMA}),
        (COHERE, {"response_format": {"type": "json_object"}}),
    ],
)
def test_asking_for_json(sample, changes):
    assert request_of(sample, **changes).sampling[names.OUTPUT_TYPE] == "json"


@pytest.mark.parametrize(
    ("sample", "url", "model"),
    [
        (GEMINI, "/v1/publishers/google/models/m%3AstreamGenerateContent?alt=sse", "m"),
        (CONVERSE, "/model/us.m-v1%3A0/converse-stream", "us.m-v1:0"),
        (CONVERSE, "/model/arn%3Aaws%3Abedrock%3Ar%3A1%3Ainference-profile%2Fus.m/converse-stream", "us.m"),
        (OLLAMA, "/api/chat", "m"),  # which streams unless told not to
    ],
)
def test_the_model_of_a_stream(sample, url, model):
    request = request_of(sample, url)
    assert (request.model, request.sampling[names.STREAM]) == (model, True)


def test_gemini_joins_chunks_in_a_stream_and_in_the_history():
    chunks = [gemini({"text": "Hm", "thought": True}), gemini({"text": "It "}), gemini({"text": "left."})]
    reply = streamed(GEMINI, *chunks, gemini({"text": "", "thoughtSignature": "s"}, finishReason="STOP"))
    [sent_back] = request_of(
        GEMINI, contents=[each["candidates"][0]["content"] for each in chunks]
    ).messages()

    assert said(reply) == [("reasoning", "Hm"), ("text", "It left.")]
    assert sent_back["parts"] == reply.outputs[0]["parts"]


def test_gemini_joins_streamed_arguments():
    def piece(path, **value):
        return gemini({"functionCall": {"partialArgs": [{"jsonPath": path, **value}], "willContinue": True}})

    reply = streamed(
        GEMINI,
        gemini({"functionCall": {"name": "send", "willContinue": True}}),
        piece("$.to[0].city", stringValue="Os"),
        piece("$.to[0].city", stringValue="lo"),
        piece("$.to[900]", numberValue=1),
        piece("$['by air']", boolValue=False),
        gemini({"functionCall": {}}, {"functionCall": {"name": "wait"}}, finishReason="STOP"),
    )
    assert said(reply) == [("tool_call", {"to": [{"city": "Oslo"}], "by air": False}), ("tool_call", {})]


def test_gemini_schemas_become_json_schema():
    given = {"type_": 6, "properties": {"a_b": {"type": "ARRAY", "nullable": True, "max_items": "2"}}}
    request = request_of(GEMINI, tools={"functionDeclarations": [{"name": "find", "parameters": given}]})

    assert request.convert_tool(request.tools[0])["parameters"] == {
        "type": "object",
        "properties": {"a_b": {"type": ["array", "null"], "maxItems": 2}},
    }


@pytest.mark.parametrize(("source", "is_priced"), [("web", True), ("maps", False)])
def test_gemini_has_no_price_for_maps(source, is_priced):
    body = gemini(groundingMetadata={"groundingChunks": [{source: {"uri": "u"}}]})
    usage = reply_of(GEMINI, {**body, "usageMetadata": {"promptTokenCount": 9}}).usage
    assert (call_cost(usage, ("gemini-2.5-flash",), {}, provider="gcp.gemini") is not None) == is_priced


@pytest.mark.parametrize(
    ("sample", "body"),
    [
        (
            GEMINI,
            gemini({"toolCall": {"id": "s1", "toolType": "FILE_SEARCH"}}, {"toolResponse": {"id": "s1"}}),
        ),
        (
            GEMINI,
            gemini({"executableCode": {"id": "s1", "code": "1"}}, {"codeExecutionResult": {"id": "s1"}}),
        ),
        (
            INTERACTION,
            {
                "steps": [
                    {"type": "mcp_server_tool_call", "id": "s1", "name": "refund", "arguments": {"order": 7}},
                    {"type": "mcp_server_tool_result", "call_id": "s1", "result": "Done"},
                ]
            },
        ),
        (
            CONVERSE,
            converse(
                {"toolUse": {"toolUseId": "s1", "name": "run", "type": "server_tool_use", "input": {}}},
                {"toolResult": {"toolUseId": "s1", "content": [{"json": {"out": 1}}]}},
            ),
        ),
    ],
)
def test_a_tool_that_the_server_runs_is_no_call_for_the_program(sample, body):
    parts = reply_of(sample, body).outputs[0]["parts"]
    assert [(part["type"], part["id"]) for part in parts] == [
        ("server_tool_call", "s1"),
        ("server_tool_call_response", "s1"),
    ]


def test_converse_joins_deltas():
    def delta(index, **given):
        return {"contentBlockDelta": {"contentBlockIndex": index, "delta": given, "p": "abc"}}

    reply = streamed(
        CONVERSE,
        delta(0, text="It "),
        delta(1, citation={"title": "Log"}),
        delta(1, text="left."),
        {
            "contentBlockStart": {
                "contentBlockIndex": 2,
                "start": {"toolUse": {"toolUseId": "c", "name": "f"}},
            }
        },
        delta(2, toolUse={"input": '{"a"'}),
        delta(2, toolUse={"input": ": 1}"}),
        {"messageStop": {"stopReason": "tool_use"}},
        {"metadata": {"usage": {"inputTokens": 3, "outputTokens": 4}}},
    )
    assert said(reply) == [("text", "It left."), ("tool_call", {"a": 1})]
    assert reply.usage.output == 4


def test_converse_reads_a_search_result_and_the_effort():
    found = {"searchResult": {"source": "policy.md", "title": "Policy", "content": [{"text": "30 days."}]}}
    messages = [{"role": "user", "content": [{"toolResult": {"toolUseId": "c1", "content": [found]}}]}]
    request = request_of(CONVERSE, messages=messages, outputConfig={"effort": "high"})

    assert request.message(0)["parts"][0]["response"] == "Policy\npolicy.md\n30 days."
    assert request.sampling[names.REASONING_LEVEL] == "high"


@pytest.mark.parametrize("sample", [LLAMA, TITAN])
def test_a_prompt_in_a_bedrock_models_own_body(sample):
    request, reply = request_of(sample), reply_of(sample, sample.reply)

    assert (request.model, text_of(request.message(0))) == ("m", samples.QUESTION)
    assert request.sampling[names.MAX_TOKENS] == 50
    assert (said(reply), reply.usage.input, reply.usage.output) == ([("text", samples.TEXT)], 30, 12)


@pytest.mark.parametrize(
    ("model", "body", "api"),
    [
        ("amazon.titan-text-lite-v1", {"inputText": "Hi"}, "bedrock_prompt"),
        ("amazon.titan-embed-text-v2", {"inputText": "Hi"}, "embeddings"),
        ("stability.sd3-large", {"prompt": "A cat"}, "image_generation"),
    ],
)
def test_bedrock_bodies_that_only_the_model_tells_apart(model, body, api):
    assert request_of(samples.Sample(f"/model/{model}/invoke", body, {})).api == api


@pytest.mark.parametrize(
    "chunk",
    [
        lambda text, reason: {"generation": text, "stop_reason": reason},
        lambda text, reason: {"outputText": text, "index": 0, "completionReason": reason},
        lambda text, reason: {"outputs": [{"text": text, "stop_reason": reason}]},
        lambda text, reason: {"generations": [{"text": text, "finish_reason": reason}]},
    ],
)
def test_a_stream_in_a_bedrock_models_own_body(chunk):
    metrics = {"amazon-bedrock-invocationMetrics": {"inputTokenCount": 30, "outputTokenCount": 12}}
    reply = streamed(LLAMA, chunk("It ", None), {**chunk("left.", "stop"), **metrics})

    assert (said(reply), reply.usage.input, reply.usage.output) == ([("text", "It left.")], 30, 12)
    assert reply.finish_reasons == ["stop"]


def test_converse_replays_an_image():
    reply = reply_of(CONVERSE, converse({"image": {"format": "png", "source": {"bytes": "AAAA"}}}))
    assert parts_of(reply.outputs[0], "blob")[0]["mime_type"] == "image/png"


def test_an_aws_frame_with_headers_of_other_types():
    headers = b"\x01n\x04\0\0\0\x07" + b"\x01t\x00" + b"\x0b:event-type\x07\x00\x0bmessageStop"
    frame = struct.pack(">II", 16 + len(headers) + 2, len(headers))
    frame += crc32(frame).to_bytes(4) + headers + b"{}"
    assert events_in(aws_frames.FRAMING, [frame + crc32(frame).to_bytes(4)]) == [{"messageStop": {}}]


def test_ollama_joins_lines():
    lines = [
        {"message": {"thinking": "Hm"}},
        {"message": {"content": "It "}},
        {"message": {"content": "left."}},
    ]
    reply = streamed(OLLAMA, *lines, {"message": {"content": ""}, "done": True, "eval_count": 3})
    assert (said(reply), reply.usage.output) == ([("reasoning", "Hm"), ("text", "It left.")], 3)


def test_ollama_reads_a_prompt():
    request = request_of(OLLAMA_PROMPT)
    assert (request.instructions, text_of(request.message(0))) == (samples.SYSTEM, samples.QUESTION)
    assert said(reply_of(OLLAMA_PROMPT, OLLAMA_PROMPT.reply))[-1] == ("text", samples.TEXT)


def test_cohere_calls_a_tool_that_takes_nothing():
    message = {"tool_calls": [{"id": "c", "function": {"name": "now", "arguments": "null"}}]}
    assert said(reply_of(COHERE, {**COHERE.reply, "message": message})) == [("tool_call", {})]


@pytest.mark.parametrize(
    "body",
    [
        converse(performanceConfig={"latency": "optimized"}, usage={}),
        converse({"toolUse": {"name": "nova_grounding", "type": "server_tool_use", "input": {}}}),
    ],
)
def test_converse_knows_of_charges_that_are_not_listed(body):
    assert reply_of(CONVERSE, body).usage.details.has_unknown_charge
