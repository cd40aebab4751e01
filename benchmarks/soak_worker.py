"""The worker process of soak.py: turnspan under a long load, and among many open runs."""

import contextvars
import gc
import os
import random
import time
from collections import Counter
from pathlib import Path
from statistics import median

import contenders
import workload
from worker import Contender, Invalid, exported_spans, serve

import turnspan
from turnspan._runs.matching.inferred_runs import InferredRunIndex

TEMPLATE = (
    f"{workload.SYSTEM_PROMPT}\n\nThe tools are get_order, search_help and refund. Reply with a Thought, "
    "an Action and an Action Input, or with a Thought and a Final Answer.\n\nQuestion: "
)
LARGE_BYTES = 200_000


def large_history(shape, text, number):
    """A request's messages, which hold a copy of `text` that no other run shares."""
    if shape == "a task":
        return workload.opening(f"{number} {text}")
    messages, size = workload.opening(f"Where is order {number}?"), len(text)
    size //= {"one result": 1, "100 results": 100}[shape]
    for at in range(0, len(text), size):
        call_id, arguments = f"call_{number:012x}{at:012x}", f'{{"query": "page {at}"}}'
        call = {
            "id": call_id,
            "type": "function",
            "function": {"name": "search_help", "arguments": arguments},
        }
        messages.append({"role": "assistant", "content": None, "tool_calls": [call]})
        messages.append(
            {"role": "tool", "tool_call_id": call_id, "content": f"{number} {text[at : at + size]}"}
        )
    return messages


def message_list(agent, script):
    """Makes one request each time that it is resumed."""
    messages = workload.opening(script.question)
    for turn in script.turns:
        agent.turns = iter([turn])
        yield agent.step(messages)


def growing_prompt(agent, script):
    prompt = f"{TEMPLATE}{script.question}\n"
    for turn in script.turns:
        workload.Stage.turn = turn
        messages = [{"role": "user", "content": prompt}]
        reply = agent.client.chat.completions.create(model=workload.MODEL, messages=messages)
        prompt += f"{reply.choices[0].message.content}\nObservation: {turn.observation}\n"
        yield


LOOPS = {"message list": message_list, "growing prompt": growing_prompt}


def request_from_nowhere(loop):
    """In an empty context, so that only the request itself says which run it continues."""
    contextvars.Context().run(next, loop)


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


class Soaked(Contender):
    def __init__(self, name):
        super().__init__(name)
        self.outcomes = Counter()
        self.turns_exported = 0

    def drain(self):
        """Counts what has been exported and lets go of it."""
        payloads = contenders.received["spans"]
        for span in exported_spans([payloads.pop() for _ in range(len(payloads))]):
            self.turns_exported += span.name.startswith("turn")
            if span.name.startswith("invoke_agent"):
                outcome = next(pair.value for pair in span.attributes if pair.key == "react.run.outcome")
                self.outcomes[outcome.string_value] += 1
        contenders.received["metrics"].clear()

    def soak(self, play, runs, readings):
        """`play` makes one run and returns its number of turns."""
        resident, turns = [resident_bytes()], 0
        for reading in range(readings):
            for number in range(runs * reading // readings, runs * (reading + 1) // readings):
                turns += play(number)
                self.drain()
            self.flush()
            self.drain()
            gc.collect()
            resident.append(resident_bytes())
        turnspan.uninstrument()
        self.flush()
        self.drain()
        if (self.outcomes.total(), self.turns_exported) != (runs, turns):
            raise Invalid(
                f"{runs} runs of {turns} turns gave {self.outcomes} and {self.turns_exported} turns"
            )
        return {"resident": resident, "outcomes": self.outcomes}

    def soak_turns(self, runs, turns, readings):
        rng = random.Random("turns")

        def play(_):
            self.agent.play(workload.make_script(rng, turns))
            return turns

        return self.soak(play, runs, readings)

    def soak_inferred(self, runs, readings):
        rng = random.Random("inferred")

        def play(number):
            # Answered at once, answered after a tool call, or abandoned at a tool call.
            planned, taken = [(1, 1), (2, 2), (2, 1)][number % 3]
            loop = self.begin(list(LOOPS)[number % 2], rng, planned)
            for _ in range(taken):
                request_from_nowhere(loop)
            return taken

        return self.soak(play, runs, readings)

    def begin(self, style, rng, turns):
        return LOOPS[style](self.agent, workload.make_script(rng, turns, as_text=style == "growing prompt"))

    def leave_open(self, style, runs):
        rng = random.Random("open")
        for number in range(runs):
            loop = self.begin(style, rng, 4)
            for _ in range(1 + number % 3):
                request_from_nowhere(loop)
        self.flush()
        self.drain()
        if self.outcomes:
            raise Invalid(f"runs that should be open have ended: {self.outcomes}")

    def hold_large(self, shape, runs, is_wrapped):
        """The resident bytes that these open runs add."""
        rng = random.Random("large")
        text, held = workload.words(rng, LARGE_BYTES // 4)[:LARGE_BYTES], []

        def loop(number):
            workload.Stage.turn = workload.make_turn(rng, 0, final=False)
            self.agent.ask(messages := large_history(shape, text, number))
            yield messages

        def resident():
            self.flush()
            self.drain()
            gc.collect()
            return resident_bytes()

        self.agent.play(workload.make_script(rng, 3))
        before, start = resident(), turnspan.agent(loop) if is_wrapped else loop
        self.outcomes.clear()
        for number in range(runs):
            request_from_nowhere(begun := start(number))
            if is_wrapped:
                held.append(begun)
            self.drain()
        added = resident() - before
        if self.outcomes:
            raise Invalid(f"runs that should be open have ended: {self.outcomes}")
        return added

    def find_runs(self, style, runs, turns, seed):
        rng = random.Random(seed)
        loops = [self.begin(style, rng, turns) for _ in range(runs)]
        claim, found, new = InferredRunIndex.claim, [], []

        def timed_claim(*arguments):
            start = time.perf_counter()
            run = claim(*arguments)
            (new if run is None else found).append(time.perf_counter() - start)
            return run

        InferredRunIndex.claim = timed_claim
        whole = self.timed(
            lambda: [request_from_nowhere(loop) for loop in loops for _ in range(turns)], runs * turns
        )
        InferredRunIndex.claim = claim
        self.check(runs=runs, turns=turns, marks=[])
        return {"found": median(found), "new": median(new), "turn": whole["cpu"]}


if __name__ == "__main__":
    serve(Soaked)
