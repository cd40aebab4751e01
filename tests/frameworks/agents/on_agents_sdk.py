import asyncio

from agents import Agent, OpenAIChatCompletionsModel, Runner, SQLiteSession, function_tool
from openai import AsyncOpenAI
from shop import QUESTION, lookup, main, refund

TOOLS = [function_tool(lookup), function_tool(refund)]


def clerk(model):
    return Agent("clerk", instructions="You run a shop.", model=model, tools=TOOLS)


def over_chat(model):
    return OpenAIChatCompletionsModel(model, AsyncOpenAI())


async def answer(agent, question=QUESTION, **options):
    return (await Runner.run(agent, question, **options)).final_output


def plain(model):
    return Runner.run_sync(clerk(model), QUESTION).final_output


def chat(model):
    return answer(clerk(over_chat(model)))


async def streamed(model):
    result = Runner.run_streamed(clerk(model), QUESTION)
    return [event.type async for event in result.stream_events()], result.final_output


def chat_streamed(model):
    return streamed(over_chat(model))


def chained(model):
    return answer(clerk(model), auto_previous_response_id=True)


def as_tool(model):
    tools = [clerk(model).as_tool("clerk", "Knows the orders.")]
    return answer(Agent("manager", instructions="You delegate.", model=model, tools=tools))


async def in_tasks(model):
    return await asyncio.gather(*[answer(clerk(model), f"Order {n}?") for n in range(6)])


async def follow_up(model):
    session = SQLiteSession("1")
    return [await answer(clerk(model), question, session=session) for question in (QUESTION, "And order 8?")]


def parallel(model):
    return answer(clerk(model))


failing = parallel

if __name__ == "__main__":
    main(globals())
