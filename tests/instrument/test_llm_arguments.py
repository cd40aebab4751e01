"""The arguments of an `llm` function are read in whichever format they are given."""

import json

import pytest

import turnspan

RESULT = "order 7 has shipped"
HISTORIES = {
    "gemini": {
        "contents": [
            {"role": "user", "parts": [{"text": "Where is order 7?"}]},
            {"role": "model", "parts": [{"functionCall": {"name": "lookup", "args": {"order": "7"}}}]},
            {"role": "user", "parts": [{"functionResponse": {"name": "lookup", "response": {"a": RESULT}}}]},
        ]
    },
    "bedrock": {
        "messages": [
            {"role": "user", "content": [{"text": "Where is order 7?"}]},
            {
                "role": "assistant",
                "content": [{"toolUse": {"toolUseId": "a", "name": "lookup", "input": {}}}],
            },
            {"role": "user", "content": [{"toolResult": {"toolUseId": "a", "content": [{"text": RESULT}]}}]},
        ]
    },
}


@pytest.mark.parametrize("as_one_body", [False, True])
@pytest.mark.parametrize("arguments", HISTORIES.values(), ids=HISTORIES)
def test_a_history_keeps_its_calls_and_results(traced, arguments, as_one_body):
    @turnspan.llm
    def ask(body=None, **fields):
        return "It has shipped."

    ask(arguments) if as_one_body else ask(**arguments)

    [chat] = traced.spans().chats
    parts = [message["parts"][0] for message in json.loads(chat["gen_ai.input.messages"])]
    assert [part["type"] for part in parts] == ["text", "tool_call", "tool_call_response"]
    assert RESULT in str(parts[2]["response"])
