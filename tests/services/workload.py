"""An agent program whose every reply is known: `python workload.py STORY... [flush] STORY...`.

Each model call that succeeds uses 1,000 input tokens and 100 output tokens. On large-1, 400 of the
input tokens are cached and a call costs $0.12; on small-1 it costs $0.012; local-1 has no price.

The stories on gpt-4o fetch a very long page, and their input grows as GROWING_INPUT says. It has its
listed prices and window: $2.50 a million tokens in, $1.25 if cached, $10 out, and 128,000 tokens.
"""

import itertools
import json
import sys
import time
from dataclasses import dataclass

import httpx2
import openai

import turnspan

PRICES = {"large*": {"input": 100.0, "output": 200.0}, "small*": {"input": 10.0, "output": 20.0}}
OLD_PROMPT = "You are the support agent of a shop."
NEW_PROMPT = "You are the support agent of a shop. Settle every complaint yourself."
RESEARCH_PROMPT = "You look for facts."


@dataclass
class Story:
    agent: str
    conversation: str
    prompt: str
    model: str
    permissions: list[str]
    replies: list[tuple[str, str, str] | str | int]  # (thought, tool, its argument), an answer, or a status
    stream: bool = False
    changing: str | None = None  # "system" or "tools": it differs in each request, so nothing is cached


READ = ["orders:read"]
LOOK_UP = ("I need the order's status.", "lookup", "7")
READING = [("The terms will say.", "fetch_page", "terms"), LOOK_UP, "It can be returned."]
PAGE_TOKENS, ORDER_TOKENS = 110_492, 156
GROWING_INPUT = [2048, 2048 + 100 + PAGE_TOKENS, 2048 + 200 + PAGE_TOKENS + ORDER_TOKENS]
STORIES = {
    "status": Story("support", "c-41", OLD_PROMPT, "large-1", READ, [LOOK_UP, "It has shipped."]),
    "follow-up": Story("support", "c-41", OLD_PROMPT, "large-1", READ, [LOOK_UP, "It comes on Monday."]),
    "refund": Story(
        "support",
        "c-42",
        NEW_PROMPT,
        "large-1",
        READ,
        [
            LOOK_UP,
            ("The parcel is late (3 days), so I will refund it.", "refund", "7"),
            "I have refunded it.",
        ],
        stream=True,
    ),
    "loop": Story("support", "c-43", NEW_PROMPT, "large-1", READ, [*[LOOK_UP] * 5, "I cannot tell."]),
    "outage": Story(
        "research", "c-44", RESEARCH_PROMPT, "local-1", [], [("Search first.", "search", "tides"), 500]
    ),
    "admin": Story(
        "admin", "c-45", OLD_PROMPT, "small-1", [*READ, "orders:write"], [LOOK_UP, "All is well."]
    ),
    "reading": Story("reader", "c-46", OLD_PROMPT, "gpt-4o", READ, READING),
    "clock": Story("clerk", "c-47", OLD_PROMPT, "gpt-4o", READ, READING, changing="system"),
    "shuffle": Story("clerk", "c-48", OLD_PROMPT, "gpt-4o", READ, READING, changing="tools"),
}
USERS = {name: f"u-{number}" for number, name in enumerate(STORIES, 40)}
TENANTS = {"refund": "acme", "admin": "acme", "clock": "acme", "loop": 'b "&" q (uk)'}


@turnspan.tool(requires=["orders:read"])
def lookup(subject):
    time.sleep(0.15)
    return {"order": subject, "status": "shipped", "days_late": 3}


@turnspan.tool(requires=["orders:write"], version="2")
def refund(subject):
    time.sleep(0.6)
    return {"order": subject, "refunded_usd": 59}


@turnspan.tool
def search(subject):
    raise ConnectionError("the index is offline")


@turnspan.tool
def fetch_page(subject):
    time.sleep(0.3)
    return {"page": subject, "text": "The shop takes returns. " * (PAGE_TOKENS // 6)}


TOOLS = {"lookup": lookup, "refund": refund, "search": search, "fetch_page": fetch_page}
PARAMETERS = {"type": "object", "properties": {"subject": {"type": "string"}}, "required": ["subject"]}
OFFERED = [{"type": "function", "function": {"name": name, "parameters": PARAMETERS}} for name in TOOLS]


def respond(story, number):
    time.sleep(0.03)
    reply = story.replies[number]
    if isinstance(reply, int):
        return httpx2.Response(reply, json={"error": {"message": "the model is offline"}})
    message = {"role": "assistant", "content": reply}
    if isinstance(reply, tuple):
        function = {"name": reply[1], "arguments": json.dumps({"subject": reply[2]})}
        call = {"index": 0, "id": f"call_{number}", "type": "function", "function": function}
        message |= {"content": reply[0], "tool_calls": [call]}
    usage = {"prompt_tokens": 1000, "completion_tokens": 100, "total_tokens": 1100}
    if story.model == "large-1":
        usage["prompt_tokens_details"] = {"cached_tokens": 400}
    elif story.model == "gpt-4o":
        cached = GROWING_INPUT[number - 1] if number and not story.changing else 0
        usage["prompt_tokens_details"] = {"cached_tokens": cached}
        usage |= {"prompt_tokens": GROWING_INPUT[number], "total_tokens": GROWING_INPUT[number] + 100}
    choice = {
        "index": 0,
        "delta" if story.stream else "message": message,
        "finish_reason": "tool_calls" if "tool_calls" in message else "stop",
    }
    body = {"id": f"reply-{number}", "created": 0, "model": story.model, "choices": [choice], "usage": usage}
    if not story.stream:
        return httpx2.Response(200, json=body)
    events = f"data: {json.dumps(body)}\n\ndata: [DONE]\n\n".encode()
    return httpx2.Response(200, content=iter([events]), headers={"content-type": "text/event-stream"})


def solve(story):
    numbers = iter(range(len(story.replies)))
    client = openai.OpenAI(
        api_key="none",
        base_url="http://127.0.0.1/v1",
        max_retries=0,
        http_client=httpx2.Client(transport=httpx2.MockTransport(lambda _: respond(story, next(numbers)))),
    )
    messages = [{"role": "system", "content": story.prompt}, {"role": "user", "content": "Where is order 7?"}]
    offered = OFFERED
    for minute in itertools.count():
        if story.changing == "system":
            messages[0] = {"role": "system", "content": f"{story.prompt}\nIt is 09:{minute:02}."}
        elif story.changing == "tools":
            offered = offered[::-1]
        response = client.chat.completions.create(
            model=story.model, messages=messages, tools=offered, stream=story.stream
        )
        if story.stream:
            [message] = [chunk.choices[0].delta for chunk in response]
        else:
            message = response.choices[0].message
        if not message.tool_calls:
            return turnspan.current_turn().run_id, message.content
        messages.append(message.model_dump(exclude_none=True))
        [call] = message.tool_calls
        try:
            result = json.dumps(TOOLS[call.function.name](**json.loads(call.function.arguments)))
        except ConnectionError as error:
            result = f"Error: {error}"
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


def tell(name):
    story = STORIES[name]
    agent = turnspan.agent(name=story.agent, permissions=story.permissions)(solve)
    tags = {"tenant": TENANTS[name]} if name in TENANTS else {}
    with turnspan.context(conversation_id=story.conversation, user_id=USERS[name], tags=tags):
        try:
            run_id, _ = agent(story)
            if name == "loop":
                turnspan.score("helpful", False, run=run_id)
        except openai.InternalServerError:
            assert 500 in story.replies


if __name__ == "__main__":
    turnspan.instrument(prices=PRICES, journal="off", metric_tags=["tenant"])
    for word in sys.argv[1:]:
        if word == "flush":
            turnspan.flush(30)
            print(time.time_ns())
        else:
            tell(word)
