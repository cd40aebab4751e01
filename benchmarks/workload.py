"""The agent that every contender traces, and the model and tools that it talks to."""

import json
import re
import time
from contextvars import ContextVar
from dataclasses import dataclass

import httpx2
import openai
from openai._base_client import AsyncAPIClient, SyncAPIClient
from openai.resources.chat.completions import completions
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from shop import SYSTEM_PROMPT, TOOLS

MODEL = "gpt-4o"
OBSERVATION_BYTES = range(1948, 2149)
REPLY_WORDS = 100
WORDS = re.findall(
    r"\w+",
    """the a of to and in is that for it as with was on be by at this from or an are not will may when
    after before within each any all our your their customer order parcel delivery return refund item
    warehouse carrier address invoice payment policy days weeks business original packaging damaged
    missing replacement exchange label tracking number confirm request receive arrive ship cancel
    change contact support store credit discount warranty covers defects purchase date proof required
    international customs charges apply standard express collection point signature weekend holiday
    delay stock supplier size colour condition unused inspect approve process account balance notice
    jacket kettle lamp cable monitor blanket backpack charger notebook speaker bottle helmet""",
)
STATES = ("packed", "shipped", "delivered", "returned", "on_hold")
# Every thought, observation and answer holds one, by which it is found in the exported bytes.
MARK = re.compile(rb"ref-[toa]\d{9}")


def words(rng, count):
    return " ".join(rng.choices(WORDS, k=count))


def prose(rng, count):
    """This many words, in sentences of 16."""
    return " ".join(f"{words(rng, min(left, 16)).capitalize()}." for left in range(count, 0, -16))


def order_json(rng, order_id, mark):
    order = {
        "order_id": order_id,
        "reference": mark,
        "placed_at": f"2026-{rng.randint(1, 12):02}-{rng.randint(1, 28):02}T09:{rng.randint(0, 59):02}:00Z",
        "customer": {"id": rng.randrange(10**7), "email": f"buyer{rng.randrange(10**5)}@example.com"},
        "tracking_url": f"https://track.example.com/parcels/{rng.getrandbits(64):016x}?lang=en",
        "items": [
            {
                "sku": f"SKU-{rng.randrange(10**6):06}",
                "title": words(rng, 4).title(),
                "quantity": rng.randint(1, 4),
                "price": rng.randrange(100, 20000) / 100,
                "state": rng.choice(STATES),
                "gift": rng.random() < 0.2,
            }
            for _ in range(11)
        ],
        "note": "",
    }
    order["note"] = words(rng, 120)[: rng.choice(OBSERVATION_BYTES) - len(json.dumps(order))]
    return json.dumps(order)


def help_passage(rng, mark):
    """Half of the passages have a character outside ASCII, as text from the web does."""
    sentences = [
        words(rng, rng.randint(9, 20)).capitalize() + rng.choice([". ", ". ", ".\n"]) for _ in range(36)
    ]
    apostrophe = rng.choice("’'")
    title = f"Article {mark}: the customer{apostrophe}s guide\n\n"
    return (title + "".join(sentences))[: rng.choice(OBSERVATION_BYTES)]


@dataclass
class Turn:
    body: dict
    reply: ChatCompletion
    observation: str | None
    marks: list[str]
    stream: "StreamedReply | None" = None


def completion(rng, message, prompt_tokens):
    finish_reason = "tool_calls" if "tool_calls" in message else "stop"
    output_tokens = rng.randint(130, 160)
    return {
        "id": f"chatcmpl-{rng.getrandbits(112):028x}",
        "object": "chat.completion",
        "created": 1_790_000_000,
        "model": f"{MODEL}-2024-08-06",
        "service_tier": "default",
        "system_fingerprint": "fp_7c1d2a90be",
        "choices": [{"index": 0, "finish_reason": finish_reason, "logprobs": None, "message": message}],
        "usage": {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": output_tokens,
            "total_tokens": prompt_tokens + output_tokens,
            "prompt_tokens_details": {"cached_tokens": max(prompt_tokens - 700, 0) // 128 * 128},
            "completion_tokens_details": {"reasoning_tokens": 0},
        },
    }


def labelled(message):
    """The same reply from a model without native tool calls."""
    text = f"Thought: I know enough now.\nFinal Answer: {message['content']}"
    for call in message.get("tool_calls", ()):
        name, arguments = call["function"].values()
        text = f"Thought: {message['content']}\nAction: {name}\nAction Input: {arguments}"
    return {"role": "assistant", "content": text}


def make_turn(rng, index, *, final, as_text=False, streamed=False):
    number = rng.randrange(10**9)
    said, seen = f"ref-{'a' if final else 't'}{number:09}", f"ref-o{number:09}"
    message = {"role": "assistant", "refusal": None, "annotations": []}
    if final:
        message["content"], observation = f"Your case is {said}. {prose(rng, REPLY_WORDS - 4)}", None
    else:
        if index % 2:
            name, arguments = "search_help", {"query": words(rng, 5), "limit": 1}
            observation = help_passage(rng, seen)
        else:
            name, arguments = "get_order", {"order_id": f"ORD-{number % 10**7:07}"}
            observation = order_json(rng, arguments["order_id"], seen)
        function = {"name": name, "arguments": json.dumps(arguments)}
        message["content"] = f"I must check {said}. {prose(rng, REPLY_WORDS - 4)}"
        message["tool_calls"] = [
            {"id": f"call_{rng.getrandbits(96):024x}", "type": "function", "function": function}
        ]
    if as_text:
        message = labelled(message)
    body = completion(rng, message, 3000 + 700 * index)
    marks, stream = [said] if final else [said, seen], StreamedReply(body) if streamed else None
    return Turn(body, ChatCompletion.model_validate(body), observation, marks, stream)


@dataclass
class Script:
    """One run's question, replies and observations, made before any clock starts."""

    question: str
    turns: list[Turn]


def make_script(rng, turns, **style):
    question = f"Order ORD-{rng.randrange(10**7):07} has not come. {words(rng, 20).capitalize()}?"
    return Script(
        question, [make_turn(rng, index, final=index == turns - 1, **style) for index in range(turns)]
    )


def _word_by_word(text):
    return re.findall(r"\s*\S+", text)


class StreamedReply:
    """A completion in chunks of one word, as bytes on the wire and as the client parses them."""

    def __init__(self, body):
        head = {key: body[key] for key in ("id", "created", "model", "service_tier", "system_fingerprint")}
        head["object"] = "chat.completion.chunk"
        message, finish_reason = (body["choices"][0][key] for key in ("message", "finish_reason"))
        deltas = [{"role": "assistant", "content": "", "refusal": None}]
        deltas += [{"content": word} for word in _word_by_word(message["content"])]
        for index, call in enumerate(message.get("tool_calls", ())):
            pieces = [{**call, "function": {**call["function"], "arguments": ""}}]
            pieces += [
                {"function": {"arguments": word}} for word in _word_by_word(call["function"]["arguments"])
            ]
            deltas += [{"tool_calls": [{"index": index, **piece}]} for piece in pieces]
        choices = [{"index": 0, "delta": delta, "finish_reason": None} for delta in deltas]
        choices.append({"index": 0, "delta": {}, "finish_reason": finish_reason})
        events = [{**head, "choices": [choice]} for choice in choices]
        events.append({**head, "choices": [], "usage": body["usage"]})
        self.lines = [f"data: {json.dumps(event)}\n\n".encode() for event in events] + [b"data: [DONE]\n\n"]
        self.chunks = iter([ChatCompletionChunk.model_validate(event) for event in events])


class Stage:
    """What the stubs and the tools hand out next, and the seconds that the model takes to start its reply."""

    turn: Turn
    model_wait = 0.0


_REQUEST = httpx2.Request("POST", "https://api.openai.com/v1/chat/completions")
_RESPONSE = httpx2.Response(200, request=_REQUEST)


def _given_values(body, _):
    return {key: value for key, value in body.items() if not isinstance(value, openai.Omit | openai.NotGiven)}


def _answer(self, cast_to, options, *, stream, stream_cls, observation):
    if Stage.model_wait:
        time.sleep(Stage.model_wait)
    if not stream:
        return Stage.turn.reply, _RESPONSE
    headers = {"content-type": "text/event-stream"}
    response = httpx2.Response(200, headers=headers, content=iter(Stage.turn.stream.lines), request=_REQUEST)
    return stream_cls(cast_to=cast_to, response=response, client=self, options=options), response


def _parsed_chunk(self, *, data, cast_to, response):
    return next(Stage.turn.stream.chunks)


def replace(owner, name, stub):
    getattr(owner, name)  # a stub for a name that has gone would leave the real thing running
    setattr(owner, name, stub)


def stub_request_building():
    replace(completions, "maybe_transform", _given_values)


def stub_openai():
    """Beneath `Completions.create` and `request`, which are what the contenders patch."""
    stub_request_building()
    replace(SyncAPIClient, "_request_with_retries", _answer)
    replace(SyncAPIClient, "_process_response_data", _parsed_chunk)


def stub_async_openai(model):
    """The same for the async client. `model` is awaited for each reply."""

    async def given_values(body, expected):
        return _given_values(body, expected)

    async def answer(*_, **__):
        return await model(), _RESPONSE

    replace(completions, "async_maybe_transform", given_values)
    replace(AsyncAPIClient, "_request_with_retries", answer)


def get_order(order_id: str) -> str:
    return Stage.turn.observation


def search_help(query: str, limit: int = 1) -> str:
    return Stage.turn.observation


def unused_tool(name):
    def tool(**arguments):
        raise AssertionError(f"no script calls {name}")

    tool.__name__ = tool.__qualname__ = name
    return tool


def opening(question):
    return [{"role": "system", "content": SYSTEM_PROMPT}, {"role": "user", "content": question}]


def _tool_call(call):
    function = {"name": call.function.name, "arguments": call.function.arguments}
    return {"id": call.id, "type": "function", "function": function}


class Agent:
    """An ordinary tool-calling loop. A contender may replace any of its parts."""

    def __init__(self, client=None):
        self.client = client or openai.OpenAI(api_key="unused")
        self.tools = {tool["function"]["name"]: unused_tool(tool["function"]["name"]) for tool in TOOLS}
        self.tools |= {"get_order": get_order, "search_help": search_help}
        self.turns = iter(())

    def play(self, script):
        self.turns = iter(script.turns)
        return self.solve(script.question)

    def solve(self, question):
        messages = opening(question)
        while (answer := self.step(messages)) is None:
            pass
        return answer

    def step(self, messages):
        Stage.turn = next(self.turns)
        if Stage.turn.stream:
            return self.carry_out(*self.listen(messages), messages)
        return self.follow(self.ask(messages), messages)

    def follow(self, reply, messages):
        message = reply.choices[0].message
        calls = [_tool_call(call) for call in message.tool_calls or ()]
        return self.carry_out(message.content, calls, messages)

    def carry_out(self, text, calls, messages):
        """The answer, or None once the reply's tools have been called."""
        if not calls:
            return text
        messages.append({"role": "assistant", "content": text, "tool_calls": calls})
        for call in calls:
            result = self.act(call["function"]["name"], json.loads(call["function"]["arguments"]))
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
        return None

    def ask(self, messages, **options):
        return self.client.chat.completions.create(
            model=MODEL, messages=messages, tools=TOOLS, temperature=0, **options
        )

    def act(self, name, arguments):
        return self.tools[name](**arguments)

    def listen(self, messages):
        """The text and the tool calls of a streamed reply."""
        text, calls = [], []
        for chunk in self.ask(messages, stream=True, stream_options={"include_usage": True}):
            for choice in chunk.choices:
                text.append(choice.delta.content or "")
                for piece in choice.delta.tool_calls or ():
                    if piece.id:
                        calls.append(_tool_call(piece))
                    else:
                        calls[piece.index]["function"]["arguments"] += piece.function.arguments
        return "".join(text), calls


class AsyncAgent(Agent):
    """The same loop for many conversations at once, each in a task of its own."""

    script = ContextVar("script")
    turn = ContextVar("turn")

    async def play(self, script):
        self.script.set(script)
        return await self.solve(script.question)

    async def solve(self, question):
        messages = opening(question)
        for turn in self.script.get().turns:
            self.turn.set(turn)
            reply = await self.ask(messages)
            Stage.turn = turn
            answer = self.follow(reply, messages)
        return answer
