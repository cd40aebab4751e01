"""The worker process of stalls.py: many conversations on one event loop, with every step timed."""

import asyncio
import gc
import random
import selectors
import time

import contenders
import openai
import workload
from worker import Contender, marks_in, serve

KINDS = ("cpu", "first_call", "wall", "others", "collection", "late")
TURNS = 3
MODEL_SECONDS = (1.0, 2.0)
ARRIVAL_SECONDS = 1.5
TIMER_SECONDS = 0.005


class Watch:
    """Keeps the longest of each kind of wait, with a word on when it came."""

    def __init__(self):
        self.longest = dict.fromkeys(KINDS, (0.0, "never"))
        self.has_first_call_left = False
        self._began = time.perf_counter()
        self._collection_began = 0.0
        self._collected = 0.0

    def note(self, kind, seconds, remark=""):
        if seconds > self.longest[kind][0]:
            self.longest[kind] = (seconds, f"{time.perf_counter() - self._began:.2f} s{remark}")

    def stalling(self, function, *arguments, allowed=0.0):
        """Calls the function, in which the loop may rightly spend `allowed` seconds."""
        is_first, collected = not self.has_first_call_left, self._collected
        wall, process, thread = time.perf_counter(), time.process_time(), time.thread_time()
        result = function(*arguments)
        own = time.thread_time() - thread
        others, stall = time.process_time() - process - own, time.perf_counter() - wall - allowed
        remark = ", mostly collecting" if self._collected - collected > max(stall, own) / 2 else ""
        self.note("cpu", own, remark)
        self.note("wall", stall, remark)
        self.note("others", min(others - allowed, stall))
        if is_first:
            self.note("first_call", own)
        return result

    def on_collection(self, phase, details):
        if phase == "start":
            self._collection_began = time.thread_time()
        else:
            seconds = time.thread_time() - self._collection_began
            self._collected += seconds
            self.note("collection", seconds, f", generation {details['generation']}")

    def make_loop(self):
        watch, run_step = self, asyncio.Handle._run

        class Selector(selectors.DefaultSelector):
            def select(self, timeout=None):
                return watch.stalling(super().select, timeout, allowed=timeout or 0.0)

        # asyncio's own timing of steps needs its debug mode, which slows them.
        workload.replace(asyncio.Handle, "_run", lambda handle: watch.stalling(run_step, handle))
        return asyncio.SelectorEventLoop(Selector())

    async def keep_time(self):
        while True:
            due = time.perf_counter() + TIMER_SECONDS
            await asyncio.sleep(TIMER_SECONDS)
            self.note("late", time.perf_counter() - due)


async def warm_client(client):
    """One run before any tracing, since the client's own first call would hide a tracer's."""

    async def model():
        return workload.AsyncAgent.turn.get().reply

    workload.stub_async_openai(model)
    await workload.AsyncAgent(client).play(workload.make_script(random.Random("warm"), TURNS))


class Conversing(Contender):
    def __init__(self, name):
        contenders.forbid_network()
        client = openai.AsyncOpenAI(api_key="unused")
        asyncio.run(warm_client(client))
        self.trace(name, workload.AsyncAgent(client))

    def converse(self, conversations, seed):
        rng = random.Random(seed)
        scripts = [workload.make_script(rng, TURNS) for _ in range(conversations)]
        gc.collect()
        gc.freeze()
        watch = Watch()

        async def model():
            watch.has_first_call_left = True
            await asyncio.sleep(rng.uniform(*MODEL_SECONDS))
            return self.agent.turn.get().reply

        async def hold_all():
            timer = asyncio.create_task(watch.keep_time())
            async with asyncio.TaskGroup() as group:
                for number, script in enumerate(scripts):
                    await asyncio.sleep(began + ARRIVAL_SECONDS * number / conversations - time.monotonic())
                    group.create_task(self.agent.play(script))
            timer.cancel()

        workload.stub_async_openai(model)
        gc.callbacks.append(watch.on_collection)
        began = time.monotonic()
        watch.make_loop().run_until_complete(hold_all())
        gc.callbacks.remove(watch.on_collection)
        self.flush()
        self.check(runs=conversations, turns=TURNS, marks=marks_in(scripts))
        return watch.longest


if __name__ == "__main__":
    serve(Conversing)
