"""Telling a model call from the other requests that a program sends."""

import pytest

from turnspan._read.formats import format_of_request, formats_at

SAID = [{"role": "user", "content": "Hello"}]
BLOCKS = [{"role": "user", "content": [{"text": "Hello"}]}]
CHAT = {"model": "m", "messages": SAID}
HOSTED = {"anthropic_version": "v", "messages": SAID}
VERTEX = "/v1/projects/p/locations/l/publishers/x/models/m"


@pytest.mark.parametrize(
    ("url", "body", "api"),
    [
        ("/openai/deployments/d/chat/completions?api-version=1", {"messages": SAID}, "chat_completions"),
        ("/chat/completions", {"model": "m", "messages": iter(SAID)}, "chat_completions"),
        ("/chat/completions", {"model": "m", "messages": (object(),)}, "chat_completions"),
        ("/openai/deployments/d/completions", {"prompt": "Once"}, "chat_completions"),
        ("/completions", {"prompt": "Once", "n_predict": 5, "cache_prompt": True}, "chat_completions"),
        ("/v1/fim/completions", {"model": "m", "prompt": "def", "min_tokens": 1}, "chat_completions"),
        ("/v1/responses", {"model": "m", "input": "Hello", "provider": {}}, "responses"),
        ("/v1/responses", {"model": "m"}, "responses"),
        ("/v1/responses", {"prompt": {"id": "pmpt_1"}, "user": "ann"}, "responses"),
        ("/v1/responses", {"previous_response_id": "r1"}, "responses"),
        ("/v1/responses", {"previous_response_id": "resp_1", "service_tier": "flex"}, "responses"),
        ("/v1/responses", {"input": SAID, "custom_inputs": {}}, "responses"),
        ("/v1/responses", {"input": "Hello", "conversation": "c", "agent": {"name": "a"}}, "responses"),
        ("/v1/messages", CHAT, "messages"),
        ("/v1/messages", {"messages": SAID, "max_tokens": 5}, "messages"),
        ("/v1beta/models/m:generateContent?key=k", {"contents": []}, "gemini"),
        (f"{VERTEX}%3AstreamGenerateContent", {"contents": {}}, "gemini"),
        ("/model/m/converse", {"messages": BLOCKS}, "converse"),
        ("/model/arn%3Aprompt%2Fp/converse-stream", {"promptVariables": {}}, "converse"),
        ("/model/m/invoke", HOSTED, "bedrock_messages"),
        ("/model/m/invoke-with-response-stream", {"messages": BLOCKS}, "bedrock_nova"),
        ("/model/m/invoke", {"messages": SAID}, "bedrock_chat"),
        (f"{VERTEX}:streamRawPredict", HOSTED, "vertex_messages"),
        (f"{VERTEX}:rawPredict", CHAT, "vertex_chat"),
        ("/api/chat", CHAT, "ollama_chat"),
        ("/api/generate", {"model": "m", "prompt": "Once"}, "ollama_generate"),
        ("/v2/chat", CHAT, "cohere_chat"),
        ("/v1/chat", {"model": "command-r", "message": "Hello"}, "cohere_chat_v1"),
        ("/v1/chat", {"message": "Hello", "preamble": "Be brief."}, "cohere_chat_v1"),
    ],
)
def test_a_model_call_is_known(url, body, api):
    assert format_of_request(f"https://host.test{url}", body).api_names[0] == api


@pytest.mark.parametrize(
    ("url", "body"),
    [
        ("/Accounts/a/messages", {"To": "+15550100", "Body": "Hello"}),
        ("/channels/1/messages", {"content": "Hello", "tts": False}),
        ("/threads/t/messages", {"role": "user", "content": "Hello"}),
        ("/sms/messages", {"messages": [{"to": "+15550100", "body": "Hello"}]}),
        ("/devices/messages", {"model": "TH-2", "messages": [{"celsius": 21}]}),
        ("/devices/messages", {"model": "TH-2", "messages": ["low battery"]}),
        ("/queues/q/messages", {"messages": []}),
        ("/memory/threads/t/messages", {"messages": SAID}),
        ("/surveys/1/responses", {"answers": [1, 2]}),
        ("/surveys/1/responses", {"question": 3, "input": "Very good"}),
        ("/surveys/1/responses", {"prompt": "How was it?"}),
        ("/surveys/1/responses", {"prompt": {"id": "q1"}, "answer": "Good"}),
        ("/surveys/1/responses", {"model": "Estate", "rating": 5}),
        ("/surveys/1/responses", {"input": {"age": 40}}),
        ("/tickets/1/responses", {"conversation": "c1", "text": "Sorry"}),
        ("/orders/1/responses", {"instructions": "Ring twice", "accepted": True}),
        ("/todos/1/completions", {"done": True}),
        ("/todos/1/completions", {"prompt": "Water the plants", "completed_at": "today"}),
        ("/todos/1/completions", {"messages": ["Well done"]}),
        ("/api/chat", {"message": "Hello", "visitor": "v1"}),
        ("/api/chat", {"messages": SAID}),
        ("/api/chat", {"model": "m", "messages": [{"role": "user", "parts": []}]}),
        ("/api/chat", {"model": "m", "messages": []}),  # only loads the model
        ("/api/generate", {"model": "m", "prompt": "A cat", "width": 512}),
        ("/v1/chat", {"message": "Hello", "stream": True}),
        ("/v1/chat", {"message": "Hello", "model": "support", "stream": False, "chat_history": SAID}),
        ("/v2/chat", {"model": "support", "messages": [{"from": "ann", "text": "Hello"}]}),
        ("/v1beta/models/m:countTokens", {"contents": []}),
        ("/v1/publishers/anthropic/models/count-tokens:rawPredict", HOSTED),
    ],
)
def test_another_api_is_not_taken_for_a_model(url, body):
    assert format_of_request(f"https://host.test{url}", body) is None


@pytest.mark.parametrize(
    "path", ["/v1/autocompletions", "/v1/completions/7", "/converse", "/model/m/invoked"]
)
def test_a_path_needs_both_its_ending_and_what_comes_before(path):
    assert formats_at(path) == []


def test_a_query_is_no_part_of_the_path():
    assert formats_at("/login?next=/v1/messages") == []
