"""An agent of OpenAI's SDK whose tool needs approval. Each process is one step: `ask`, then `approve`."""

import asyncio
import sys
from pathlib import Path

from agents import Agent, Runner, RunState, function_tool
from shop import QUESTION, refund

STORE = Path("state.json")


async def solve(step):
    agent, given = Agent("clerk", model=step, tools=[function_tool(refund, needs_approval=True)]), QUESTION
    if step == "approve":
        given = await RunState.from_string(agent, STORE.read_text())
        given.approve(*given.get_interruptions())
    return await Runner.run(agent, given)


STORE.write_text(asyncio.run(solve(sys.argv[1])).to_state().to_string())
