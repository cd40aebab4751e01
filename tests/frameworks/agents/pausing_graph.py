"""A graph that pauses for approval. Each process is one step: `ask`, then `approve`."""

import pickle
import sys
import warnings
from pathlib import Path

from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.prebuilt import create_react_agent
from langgraph.types import Command, interrupt

warnings.filterwarnings("ignore", "create_react_agent")
STORE = Path("checkpoints.pickle")


def refund(order: str) -> str:
    """Refund an order."""
    interrupt(order)
    return "Error: bank declined"


def solve(step):
    saver = InMemorySaver()
    if step == "approve":
        storage, writes, blobs = pickle.loads(STORE.read_bytes())
        saver.storage["ticket-9"].update(storage), saver.writes.update(writes), saver.blobs.update(blobs)
    graph = create_react_agent(ChatOpenAI(model=step), [refund], checkpointer=saver)
    given = Command(resume=True) if step == "approve" else {"messages": [("user", "Refund 7.")]}
    graph.invoke(given, {"configurable": {"thread_id": "ticket-9"}})
    STORE.write_bytes(pickle.dumps((dict(saver.storage["ticket-9"]), dict(saver.writes), dict(saver.blobs))))


solve(sys.argv[1])
