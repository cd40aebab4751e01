"""A planner whose tool starts a clerk. There are three model calls, and each uses USAGE and costs COST."""

import json

import httpx2
import openai

import turnspan

USAGE = {
    "prompt_tokens": 1000,
    "completion_tokens": 100,
    "prompt_tokens_details": {"cached_tokens": 400, "cache_write_tokens": 250},
    "completion_tokens_details": {"reasoning_tokens": 30},
}
PRICES = {"large-1": {"input": 100.0, "output": 200.0}}
COST = 0.12

# The input and output that a backend should show, by the span's agent and name.
SHOWN = {
    ("planner", "invoke_agent planner"): ("Where is order 7?", "It has shipped."),
    ("planner", "turn ask_clerk"): (
        'Thought: The clerk knows.\nAction: ask_clerk {"order": "7"}',
        "Shipped.",
    ),
    ("planner", "turn"): (None, "It has shipped."),
    ("clerk", "invoke_agent clerk"): ("Find order 7.", "Shipped."),
    ("clerk", "turn"): (None, "Shipped."),
}


def ask(messages, **reply):
    choice = {"index": 0, "message": {"role": "assistant", **reply}, "finish_reason": "stop"}
    body = {"id": "reply", "created": 0, "model": "large-1", "choices": [choice], "usage": USAGE}
    transport = httpx2.MockTransport(lambda _: httpx2.Response(200, json=body))
    client = openai.OpenAI(
        api_key="none", base_url="http://127.0.0.1/v1", http_client=httpx2.Client(transport=transport)
    )
    return client.chat.completions.create(model="large-1", messages=messages).choices[0].message


def clerk(order):
    return ask([{"role": "user", "content": f"Find order {order}."}], content="Shipped.").content


def planner():
    ask_clerk = turnspan.tool("ask_clerk")(lambda order: turnspan.agent("clerk")(clerk)(order))
    messages = [{"role": "user", "content": "Where is order 7?"}]
    function = {"name": "ask_clerk", "arguments": json.dumps({"order": "7"})}
    calls = [{"id": "call_1", "type": "function", "function": function}]
    messages.append(ask(messages, content="The clerk knows.", tool_calls=calls))
    messages.append({"role": "tool", "tool_call_id": "call_1", "content": ask_clerk("7")})
    return ask(messages, content="It has shipped.").content


if __name__ == "__main__":
    turnspan.instrument(prices=PRICES, journal="off")
    turnspan.agent("planner")(planner)()
    assert turnspan.flush(30)
