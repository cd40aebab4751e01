"""Real requests and replies of every format, sent by bare HTTP."""

import base64
import json
import re
from contextlib import suppress
from urllib.parse import unquote

import genai_prices
import httpx
import pytest
from support import corpora

import turnspan

# Where a row's stated values are not what its reply means.
CORRECTED = {
    20: (5296, 387, None),  # the whole call's usage; the row has that of the last model in it
    234: (1148, 59, "final_result"),  # the row names a tool that the server ran
    235: (1002, 59, "final_result"),
    348: (15, 2, None),  # thinking is output
    490: (234, 36, "tool_search"),  # a search that the client runs is an action
}


def send(row):
    content = base64.b64decode(row["body_base64"]) if "body_base64" in row else row["body"].encode()
    response = httpx.Response(200, headers={"content-type": row["content_type"]}, content=content)
    client = httpx.Client(transport=httpx.MockTransport(lambda _: response))
    assert client.post(f"https://{row['host']}{row['path']}", json=row["request"]).content == content


def first_tool(chat):
    parts = [
        part
        for message in json.loads(chat.get("gen_ai.output.messages") or "[]")[:1]
        for part in message["parts"]
    ]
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
    misses = {at: read.get(at) for at in stated if read.get(at) != stated[at]}
    assert misses == CORRECTED


def price_by_genai_prices(row):
    """Its own reading of a whole reply, or None if it has none."""
    body, url = json.loads(row["body"]), f"https://{row['host']}{row['path']}"
    body.setdefault("model", row["request"].get("model"))
    if "/model/" in row["path"]:
        body["model"] = unquote(row["path"].split("/model/")[1].rpartition("/")[0])
    for flavor in (row["api"].replace("messages", "anthropic"), "default"):
        with suppress(LookupError, ValueError, AssertionError):
            read = genai_prices.extract_usage(body, provider_api_url=url, api_flavor=flavor)
            return float(read.calc_price().total_price)
    return None


def test_costs_agree_with_genai_prices(traced):
    # It passes over what these replies are billed by, so they are tested in test_cost.py.
    unread = re.compile(
        r'"cost":|_search_call|interpreter_call|webSearchQueries|num_cached_tokens|_FLEX|"provisioned"'
    )
    rows = [
        row
        for row in corpora.load("recorded-replies.jsonl")
        if row["content_type"].startswith("application/json")
        and "body" in row
        and not unread.search(row["body"])
        and not (row["api"] == "chat" and "googleapis" in row["host"])  # its thinking is only in the total
    ]
    theirs = {at: price for at, row in enumerate(rows) if (price := price_by_genai_prices(row)) is not None}
    for at in theirs:
        turnspan.agent(str(at))(send)(rows[at])

    ours = {int(chat["gen_ai.agent.name"]): chat.get("react.call.cost_usd") for chat in traced.spans().chats}
    assert {rows[at]["api"] for at in theirs} == {
        "chat",
        "responses",
        "messages",
        "gemini",
        "converse",
        "cohere",
    }
    assert ours == pytest.approx(theirs)
