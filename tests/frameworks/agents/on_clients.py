"""The usual tool loop on each provider's own client. Its arguments: a client, and `whole` or `streamed`."""

import asyncio
import json
import os
import sys

URL, QUESTION = os.environ["MODEL_URL"], "Where is order 7?"
ORDER = {"type": "object", "properties": {"order": {"type": "string"}}, "required": ["order"]}
TOOLS = [
    {"type": "function", "function": {"name": "lookup", "description": "Finds it.", "parameters": ORDER}}
]


def lookup(order: str) -> str:
    """Finds an order."""
    return f"order {order} has shipped"


def chat_loop(ask):
    """`ask` gives the reply's text, and its calls as (id, arguments)."""
    messages = [{"role": "user", "content": QUESTION}]
    while True:
        text, calls = ask(messages)
        if not calls:
            return text
        for call_id, arguments in calls:
            call = {"id": call_id, "type": "function", "function": {"name": "lookup", "arguments": arguments}}
            messages.append({"role": "assistant", "tool_calls": [call]})
            messages.append(
                {"role": "tool", "tool_call_id": call_id, "content": lookup(**json.loads(arguments))}
            )


def from_message(message):
    return message.content, [(call.id, call.function.arguments) for call in message.tool_calls or ()]


def from_chunks(chunks):
    deltas = [choice.delta for chunk in chunks for choice in chunk.choices]
    pieces = [call for delta in deltas for call in delta.tool_calls or ()]
    calls = [(pieces[0].id, "".join(piece.function.arguments or "" for piece in pieces))] if pieces else []
    return "".join(delta.content or "" for delta in deltas), calls


def gemini(stream, is_async=False):
    from google import genai

    client = genai.Client(api_key="unused", http_options={"base_url": URL})
    request = {"model": "gemini-2.5-flash", "contents": QUESTION, "config": {"tools": [lookup]}}

    async def awaited():
        async with client.aio as aio:
            if not stream:
                return [await aio.models.generate_content(**request)]
            return [chunk async for chunk in await aio.models.generate_content_stream(**request)]

    if is_async:
        replies = asyncio.run(awaited())
    else:
        models = client.models
        replies = (
            models.generate_content_stream(**request) if stream else [models.generate_content(**request)]
        )
    return "".join(part.text or "" for reply in replies for part in reply.parts or ())


def gemini_async(stream):
    return gemini(stream, is_async=True)


def bedrock(stream):
    import boto3

    client = boto3.client("bedrock-runtime", "us-east-1", endpoint_url=URL)
    tools = {"tools": [{"toolSpec": {"name": "lookup", "inputSchema": {"json": ORDER}}}]}
    messages = [{"role": "user", "content": [{"text": QUESTION}]}]
    while True:
        request = {"modelId": "amazon.nova-pro-v1:0", "messages": messages, "toolConfig": tools}
        if stream:
            events = list(client.converse_stream(**request)["stream"])
            deltas = [event["contentBlockDelta"]["delta"] for event in events if "contentBlockDelta" in event]
            block = {"text": "".join(delta.get("text", "") for delta in deltas)}
            if start := events[1].get("contentBlockStart"):
                given = json.loads("".join(delta["toolUse"]["input"] for delta in deltas))
                block = {"toolUse": {**start["start"]["toolUse"], "input": given}}
        else:
            (block,) = client.converse(**request)["output"]["message"]["content"]
        if (use := block.get("toolUse")) is None:
            return block["text"]
        result = {"toolUseId": use["toolUseId"], "content": [{"text": lookup(**use["input"])}]}
        messages += [
            {"role": "assistant", "content": [block]},
            {"role": "user", "content": [{"toolResult": result}]},
        ]


def claude_loop(client, model, stream):
    messages = [{"role": "user", "content": QUESTION}]
    while True:
        tools = [{"name": "lookup", "input_schema": ORDER}]
        request = {"model": model, "max_tokens": 99, "messages": messages, "tools": tools}
        if stream:
            with client.messages.stream(**request) as events:
                (block,) = events.get_final_message().content
        else:
            (block,) = client.messages.create(**request).content
        if block.type == "text":
            return block.text
        result = {"type": "tool_result", "tool_use_id": block.id, "content": lookup(**block.input)}
        messages += [{"role": "assistant", "content": [block]}, {"role": "user", "content": [result]}]


def claude_on_bedrock(stream):
    import anthropic

    client = anthropic.AnthropicBedrock(aws_region="us-east-1", base_url=URL)
    return claude_loop(client, "us.anthropic.claude-sonnet-4-5-20250929-v1:0", stream)


def claude_on_vertex(stream):
    import anthropic

    client = anthropic.AnthropicVertex(
        region="us-east5", project_id="shop", access_token="unused", base_url=URL
    )
    return claude_loop(client, "claude-sonnet-4-5", stream)


def groq(stream):
    from groq import Groq

    create = Groq(api_key="unused", base_url=URL).chat.completions.create

    def ask(messages):
        reply = create(model="llama-3.3-70b-versatile", messages=messages, tools=TOOLS, stream=stream)
        return from_chunks(reply) if stream else from_message(reply.choices[0].message)

    return chat_loop(ask)


def mistral(stream):
    from mistralai.client import Mistral

    client = Mistral(api_key="unused", server_url=URL)

    def ask(messages):
        request = {"model": "mistral-large-latest", "messages": messages, "tools": TOOLS}
        if stream:
            return from_chunks(event.data for event in client.chat.stream(**request))
        return from_message(client.chat.complete(**request).choices[0].message)

    return chat_loop(ask)


def ollama(stream):
    from ollama import Client

    messages = [{"role": "user", "content": QUESTION}]
    while True:
        reply = Client(host=URL).chat("llama3.1", messages, tools=[lookup], stream=stream)
        said = [part.message for part in (reply if stream else [reply])]
        if not (calls := [call for message in said for call in message.tool_calls or ()]):
            return "".join(message.content for message in said)
        result = {"role": "tool", "tool_name": "lookup", "content": lookup(**calls[0].function.arguments)}
        messages += [{"role": "assistant", "tool_calls": calls}, result]


def cohere(stream):
    from cohere import ClientV2

    client = ClientV2(api_key="unused", base_url=URL)

    def ask(messages):
        request = {"model": "command-a-03-2025", "messages": messages, "tools": TOOLS}
        if not stream:
            text, calls = from_message(client.chat(**request).message)
            return text and text[0].text, calls
        events = list(client.chat_stream(**request))
        pieces = [
            e.delta.message.tool_calls for e in events if e.type in ("tool-call-start", "tool-call-delta")
        ]
        calls = [(pieces[0].id, "".join(piece.function.arguments for piece in pieces))] if pieces else []
        return "".join(e.delta.message.content.text for e in events if e.type == "content-delta"), calls

    return chat_loop(ask)


def through_litellm(model, base="", is_async=False):
    def solve(stream):
        import litellm

        litellm.telemetry, litellm.disable_hf_tokenizer_download = False, True
        litellm.suppress_debug_info = True
        request = {
            "model": model,
            "tools": TOOLS,
            "stream": stream,
            "api_base": URL + base,
            "api_key": "unused",
        }

        async def awaited(messages):
            reply = await litellm.acompletion(messages=messages, **request)
            return [chunk async for chunk in reply] if stream else reply

        def ask(messages):
            reply = (
                runner.run(awaited(messages))
                if is_async
                else litellm.completion(messages=messages, **request)
            )
            return from_chunks(reply) if stream else from_message(reply.choices[0].message)

        with asyncio.Runner() as runner:
            return chat_loop(ask)

    return solve


litellm_anthropic = through_litellm("anthropic/claude-sonnet-4-5")
litellm_gemini = through_litellm("gemini/gemini-2.5-flash", "/v1beta")
litellm_gemini_async = through_litellm("gemini/gemini-2.5-flash", "/v1beta", is_async=True)
litellm_bedrock = through_litellm("bedrock/amazon.nova-pro-v1:0")
litellm_groq = through_litellm("groq/llama-3.3-70b-versatile")
litellm_ollama = through_litellm("ollama_chat/llama3.1")  # one that it knows, and so does not ask about


def dspy(stream, is_async=False):
    import dspy

    lm = dspy.LM("openai/gpt-4o", api_base=f"{URL}/v1", api_key="unused", cache=False, model_type="chat")

    tools = (dspy.lm15.FunctionTool(name="lookup", description="Finds it.", parameters=ORDER),)

    class Ask(dspy.Module):
        def forward(self, request):
            return dspy.Prediction(reply=lm(request))

        async def aforward(self, request):
            return dspy.Prediction(reply=await lm.acall(request))

    async def streamed(request):
        return [item async for item in dspy.streamify(Ask(), is_async_program=is_async)(request)][-1]

    messages = [dspy.lm15.Message.user(QUESTION)]
    while True:
        request = dspy.lm15.Request(model=lm.model, messages=tuple(messages), tools=tools)
        if stream or is_async:
            reply = asyncio.run(streamed(request) if stream else Ask().acall(request)).reply
        else:
            reply = Ask()(request).reply
        if not reply.tool_calls:
            return reply.text
        results = {call.id: lookup(**call.input) for call in reply.tool_calls}
        messages += [reply.message, dspy.lm15.Message.tool(results)]


def dspy_async(stream):
    return dspy(stream, is_async=True)


if __name__ == "__main__":
    for case in sys.argv[1:]:
        name, _, way = case.partition(":")
        try:
            print(case, globals()[name](way == "streamed"))
        except Exception as error:
            # LiteLLM and DSPy raise an exception of their own, which quotes the guard's.
            if "has reached turn 1, its limit" not in str(error):
                raise
            print(case, "Blocked")
