"""Runs of several agents, and parallel calls. Each function fills a journal."""

import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor

from browser.scenes import recording
from support.loops import native_loop, offer, opening
from support.model import Model, Raw
from support.wire import Say, responses

import turnspan

PRICES = {"gpt-4o": {"input": 1, "output": 1}}  # so that 1,000 tokens cost $0.001


def costing(usd, text=None, *tools):
    return Say(text, [(None, name, {}) for name in tools], usage=(round(usd * 1e6) - 10, 10))


def agent(name, usd, *tools, model="gpt-4o"):
    """An agent that calls each tool in one turn and then answers. Each model call costs `usd`."""
    registry = {tool.__name__: turnspan.tool(tool) for tool in tools}
    replies = [costing(usd, None, *registry)] if tools else []
    client = Model(*replies, costing(usd, f"{name} is done.")).client()
    return turnspan.agent(name)(lambda: native_loop(client, registry or None, model=model))()


def planner(folder, checker_model="gpt-4o"):
    """A request of $0.995, of which the planner's own is $0.125, and then a lone run of $0.705."""

    def check_fare():
        return agent("checker", 0.12, model=checker_model)

    def find_flights():
        return agent("flights", 0.245, check_fare)

    def find_hotels():
        return agent("hotels", 0.26)

    with recording(folder, prices=PRICES):
        agent("planner", 0.0625, find_flights, find_hotels)
        agent("loner", 0.705)
    return folder


def parallel(folder):
    """Three calls at once: two ask a model, and one fails at its start."""
    together = threading.Barrier(2)

    def ask(usd):
        together.wait(30)
        reply = (
            Model(costing(usd, "Fine.")).client().chat.completions.create(model="gpt-4o", messages=opening())
        )
        together.wait(30)
        return reply.choices[0].message.content

    def visa():
        raise ConnectionError("the visa service is down")

    work = {"reviews": lambda: ask(0.3), "visa": visa, "weather": lambda: ask(0.02)}

    @turnspan.agent("analyst")
    def analyst():
        create = Model(costing(0.001, None, *work), costing(0.001, "Go.")).client().chat.completions.create
        asked = create(model="gpt-4o", messages=opening(), tools=offer(*work)).choices[0].message
        with ThreadPoolExecutor(3) as pool:
            done = [
                pool.submit(contextvars.copy_context().run, turnspan.tool(name=name)(tool))
                for name, tool in work.items()
            ]
        results = [
            {"role": "tool", "tool_call_id": call.id, "content": str(each.exception() or each.result())}
            for call, each in zip(asked.tool_calls, done, strict=True)
        ]
        create(model="gpt-4o", messages=[*opening(), asked, *results], tools=offer(*work))

    with recording(folder, prices=PRICES):
        analyst()
    return folder


def unwatched(folder):
    """A tool that has no wrapper, and one that the provider runs."""
    body = responses(Say("Cold."), {"model": "gpt-4o"}, 1)
    search = {"type": "web_search_call", "id": "ws_1", "status": "completed", "action": {"type": "search"}}

    @turnspan.agent("forecaster")
    def forecaster():
        native_loop(Model(costing(0.01, None, "locate"), "Oslo.").client(), {"locate": lambda: "Oslo"})
        client = Model(Raw({**body, "output": [search, *body["output"]]})).client()
        client.responses.create(model="gpt-4o", input="How cold is Oslo?")

    with recording(folder):
        forecaster()
    return folder
