"""Workers that run side by side inside one wrapped agent."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.loops import LOOKUP, lookup, native_loop, opening
from support.model import Model
from support.wire import call

import turnspan

TOPICS = ["iron", "tin", "zinc"]


def researcher(request):
    topic = request["messages"][1]["content"]
    return f"Done with {topic}." if request["messages"][-1]["role"] == "tool" else call("lookup", order=topic)


def in_threads(model, tool):
    all_have_asked, in_turn = threading.Barrier(len(TOPICS), timeout=30), threading.Semaphore(0)

    def waiting(order):
        in_turn.release()
        all_have_asked.wait()
        return tool(order)

    with ThreadPoolExecutor(len(TOPICS)) as pool:
        for topic in TOPICS:
            pool.submit(native_loop, model.client(), {"lookup": waiting}, opening(topic))
            assert in_turn.acquire(timeout=30)


def in_tasks(model, tool):
    async def work(topic):
        client, messages = model.async_client(), opening(topic)
        while True:
            reply = await client.chat.completions.create(model="gpt-4o", messages=messages, tools=[LOOKUP])
            await all_have_asked.wait()
            if not (calls := reply.choices[0].message.tool_calls):
                return
            result = {"role": "tool", "tool_call_id": calls[0].id, "content": tool(topic)}
            messages += [reply.choices[0].message, result]

    async def everything():
        await asyncio.gather(*map(work, TOPICS))

    all_have_asked = asyncio.Barrier(len(TOPICS))
    asyncio.run(everything())


@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.parametrize("lead", [in_threads, in_tasks])
def test_workers_side_by_side_keep_their_own_turns(traced, lead, is_wrapped):
    turnspan.agent(lead)(Model(decide=researcher), turnspan.tool(lookup) if is_wrapped else lookup)

    spans = traced.spans()
    seen = [
        (turn["react.action.input"], turn["react.observation.text"], len(turn.under("tool")))
        for turn in spans.turns
        if turn["react.turn.outcome"] == "action"
    ]
    assert sorted(seen) == [(f'{{"order": "{topic}"}}', lookup(topic), 1) for topic in TOPICS]
    assert [(run["react.run.turns"], run["react.run.outcome"]) for run in spans.runs] == [(2, "final")] * 3
    assert sum("react.run.parent_id" in run for run in spans.runs) == 2


def test_the_turns_of_workers_count_against_their_leads_limit(traced):
    model = Model(decide=researcher)
    with pytest.raises(turnspan.Blocked, match="turn 4"):
        turnspan.agent(in_tasks, guard=turnspan.Guard(max_turns=4))(model, lookup)

    assert len(model.requests) == 4
