"""One support agent on each of three frameworks, for retesting."""

import asyncio
import os

import agents
import openai
import pydantic_ai
from langchain.agents import create_agent
from langchain.agents.structured_output import ToolStrategy
from langchain_openai import ChatOpenAI
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

agents.set_trace_processors([])
PROMPT = os.environ.get("PROMPT", "Help the customer.")


def note(line):
    with open("ran.txt", "a") as file:
        print(line, file=file)


def lookup(order: str) -> str:
    """Find an order."""
    note(f"lookup {order}")
    return f"order {order} is late"


def refund(order: str) -> str:
    """Refund an order."""
    note(f"refund {order}")
    return "refunded"


def on_langchain(question, prompt=PROMPT, tools=(lookup, refund), way="sync", output=None, **options):
    model = ChatOpenAI(model="gpt-4o", max_retries=0, stream_usage=True, use_responses_api=False)
    output = output and ToolStrategy(output)
    agent = create_agent(model, list(tools), system_prompt=prompt, response_format=output, **options)
    asked = {"messages": [("user", question)]}

    async def read():
        # A client that is shared between event loops would keep a connection of a closed one.
        async with openai.AsyncOpenAI(max_retries=0) as client:
            model.root_async_client, model.async_client = client, client.chat.completions
            if way == "async":
                return await agent.ainvoke(asked)
            items = agent.astream(asked, stream_mode=["messages", "values"])
            return [item async for mode, item in items if mode == "values"][-1]

    state = agent.invoke(asked) if way == "sync" else asyncio.run(read())
    return state["structured_response"] if output else state["messages"][-1].text


def sdk_agent(client, name, prompt, tools, **options):
    tools = [tool if isinstance(tool, agents.FunctionTool) else agents.function_tool(tool) for tool in tools]
    model = agents.OpenAIResponsesModel("gpt-4o", client)
    return agents.Agent(name, instructions=prompt, tools=tools, model=model, **options)


def on_agents_sdk(question, prompt=PROMPT, tools=(lookup, refund), way="sync", output=None, **options):
    client = openai.AsyncOpenAI(max_retries=0)
    agent = sdk_agent(client, "support", prompt, tools, output_type=output, **options)

    async def read():
        async with client:
            if way == "async":
                return await agents.Runner.run(agent, question)
            result = agents.Runner.run_streamed(agent, question)
            async for _ in result.stream_events():
                pass
            return result

    return (agents.Runner.run_sync(agent, question) if way == "sync" else asyncio.run(read())).final_output


def on_pydantic_ai(question, prompt=PROMPT, tools=(lookup, refund), way="sync", output=None, **options):
    client = openai.AsyncOpenAI(max_retries=0)
    model = OpenAIChatModel("gpt-4o", provider=OpenAIProvider(openai_client=client))
    agent = pydantic_ai.Agent(
        model, name="support", instructions=prompt, tools=list(tools), output_type=output or str, **options
    )

    async def read():
        async with client:
            if way == "async":
                return (await agent.run(question)).output
            async with agent.run_stream(question) as result:
                return await result.get_output()

    return agent.run_sync(question).output if way == "sync" else asyncio.run(read())
