"""The time that a run spent in its model and in its tools."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.model import Model
from support.wire import Say

import turnspan
from turnspan._profile.busy_time import BusyTime, busy_seconds


@pytest.mark.parametrize("is_wrapped", [True, False])
def test_tools_that_overlap_are_counted_once(traced, is_wrapped):
    client = Model(Say(calls=[(name, "fetch", {"page": name}) for name in "ab"]), "Done.").client()
    both = threading.Barrier(2, timeout=30)

    def fetch(page):
        both.wait()
        return page

    tool = turnspan.tool(fetch) if is_wrapped else fetch

    @turnspan.agent
    def research():
        messages = [{"role": "user", "content": "Look it up."}]
        messages.append(client.chat.completions.create(model="gpt-4o", messages=messages).choices[0].message)
        with ThreadPoolExecutor(2) as pool:
            messages += [
                {"role": "tool", "tool_call_id": page, "content": page} for page in pool.map(tool, "ab")
            ]
        client.chat.completions.create(model="gpt-4o", messages=messages)

    research()
    spans = traced.spans()
    [run], tools = spans.runs, spans.tools
    assert len(tools) == 2
    assert run["react.run.tool_seconds"] == round(
        (max(t.end for t in tools) - min(t.start for t in tools)) / 1e9, 6
    )
    assert run["react.run.model_seconds"] == round(
        sum(chat.end - chat.start for chat in spans.chats) / 1e9, 6
    )


@pytest.mark.parametrize("seed", range(10))
def test_the_union_is_what_the_intervals_cover(seed):
    chance = random.Random(seed)
    intervals = [(start, start + chance.randrange(12)) for start in chance.choices(range(3000), k=400)]
    covered = len({moment for interval in intervals for moment in range(*interval)}) / 1e9
    busy = BusyTime()
    for interval in sorted(intervals, key=lambda interval: interval[1]):
        busy.add(*interval)
    assert busy.seconds == busy_seconds(intervals) == covered
    busy.add(0, 4000)  # a call in the background, which outlasts all the others
    assert busy.seconds == 4000 / 1e9
