"""Real requests and replies of every format, sent by bare HTTP."""

import base64
import json

import httpx
from support import corpora

import turnspan


def send(row):
    content = base64.b64decode(row["body_base64"]) if "body_base64" in row else row["body"].encode()
    response = httpx.Response(200, headers={"content-type": row["content_type"]}, content=content)
    client = httpx.Client(transport=httpx.MockTransport(lambda _: response))
    assert client.post(f"https://{row['host']}{row['path']}", json=row["request"]).content == content


def first_tool(chat):
    parts = [part for message in json.loads(chat["gen_ai.output.messages"])[:1] for part in message["parts"]]
    return next((part["name"] for part in parts if part["type"] == "tool_call"), None)


def test_tokens_and_tools(traced):
    rows = corpora.load("recorded-replies.jsonl")
    for number, row in enumerate(rows):
        turnspan.agent(str(number))(send)(row)
        if number % 100 == 0:
            turnspan.flush()

    read = {
        int(chat["gen_ai.agent.name"]): (
            chat.get("gen_ai.usage.input_tokens"),
            chat.get("gen_ai.usage.output_tokens"),
            first_tool(chat),
        )
        for chat in traced.spans().chats
    }
    stated = {
        at: (row["input_tokens"], row["output_tokens"], row["first_tool"]) for at, row in enumerate(rows)
    }
    misses = {at: (read.get(at), stated[at]) for at in stated if read.get(at) != stated[at]}
    assert len(misses) <= len(rows) / 100, misses
