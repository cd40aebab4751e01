"""Whether a turn costs more late in a run, or a tool call in a wide turn. Exits 1 if one costs twice as much.

The agent, the stubs and the providers are those of overhead.py, with an instant model, in one process. A
figure is the CPU of all threads, encoding included, less that of the same loop untraced. A turn's is the mean
of the ten turns that end with it. A call's is that of a whole run with one wide turn, for each call. Each is
the least of a few samples.
"""

import argparse
import json
import random
import sys
import time

import contenders
import httpx
import workload
from harness import Targets, positive, print_machine, print_table
from openai.types.chat import ChatCompletion
from worker import Contender, Invalid, exported_spans

import turnspan

TURNS, TURNS_IN_A_MEAN = (20, 500), 10
CALLS = (100, 1000)
MOST_GROWTH = 2.0


class RemindingAgent(workload.Agent):
    """Each request ends with a message that the history does not keep."""

    def ask(self, messages):
        reminder = {"role": "user", "content": f"You have used {len(messages) // 2} steps. Be brief."}
        return super().ask([*messages, reminder])


class HttpxAgent(workload.Agent):
    def __init__(self):
        transport = httpx.MockTransport(lambda _: httpx.Response(200, json=workload.Stage.turn.body))
        super().__init__(httpx.Client(transport=transport, trust_env=False))

    def ask(self, messages):
        body = {"model": workload.MODEL, "messages": messages, "tools": workload.TOOLS}
        response = self.client.post("http://model.invalid/v1/chat/completions", json=body)
        return ChatCompletion.model_validate_json(response.content)


LOOPS = {
    "an ordinary loop": workload.Agent,
    "a temporary last message": RemindingAgent,
    "plain httpx": HttpxAgent,
}


def play(contender, agent, script, spans):
    contenders.received["spans"].clear()
    agent.play(script)
    contender.flush()
    ended = time.process_time()
    exported = sum(1 for _ in exported_spans(contenders.received["spans"]))
    if contender.name != "untraced" and exported != spans:
        raise Invalid(f"it exported {exported} spans, not {spans}")
    return ended


def seconds_a_turn(contender, agent, rng):
    script, clock = workload.make_script(rng, max(TURNS) + 1), {}

    def timed(turns):
        for number, turn in enumerate(turns):
            if number in TURNS or number + TURNS_IN_A_MEAN in TURNS:
                contender.flush()
                clock[number] = time.process_time()
            yield turn

    play(contender, agent, workload.Script(script.question, timed(script.turns)), 3 * len(script.turns))
    return [(clock[number] - clock[number - TURNS_IN_A_MEAN]) / TURNS_IN_A_MEAN for number in TURNS]


def wide_script(rng, calls):
    script = workload.make_script(rng, 2)
    turn = script.turns[0]
    functions = [
        {"name": "get_order", "arguments": json.dumps({"order_id": f"ORD-{n:07}"})} for n in range(calls)
    ]
    turn.body["choices"][0]["message"]["tool_calls"] = [
        {"id": f"call_{n}", "type": "function", "function": function} for n, function in enumerate(functions)
    ]
    turn.reply = ChatCompletion.model_validate(turn.body)
    return script


def seconds_a_call(contender, agent, rng):
    def seconds(calls):
        script, started = wide_script(rng, calls), time.process_time()
        return (play(contender, agent, script, calls + 5) - started) / calls

    return list(map(seconds, CALLS))


def measure(contender, as_agent, as_tool, samples):
    """The small and the large case's seconds, for each row."""
    rows = {f"turn {TURNS[0]} and {TURNS[1]}, {loop}": (kind, seconds_a_turn) for loop, kind in LOOPS.items()}
    rows[f"a call among {CALLS[0]} and {CALLS[1]:,}"] = workload.Agent, seconds_a_call
    least = {}
    for row, (kind, seconds) in rows.items():
        contenders.wrap(agent := kind(), as_agent, as_tool)
        agent.play(workload.make_script(random.Random("warm"), 3))
        contender.flush()
        contender.freeze()
        taken = [seconds(contender, agent, random.Random(f"{row} {number}")) for number in range(samples)]
        least[row] = list(map(min, zip(*taken, strict=True)))
    return least


def unwrapped(function):
    return function


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--samples", type=positive, default=2, metavar="N", help="samples of each (2)")
    samples, targets, rows = parser.parse_args().samples, Targets(), []
    print_machine()
    contender = Contender("untraced")
    bare = measure(contender, unwrapped, unwrapped, samples)
    contender.trace("turnspan_inferred", contender.agent)
    for kind, as_agent in {"@agent": turnspan.agent, "inferred": unwrapped}.items():
        for row, traced in measure(contender, as_agent, turnspan.tool, samples).items():
            small, large = (own - untraced for own, untraced in zip(traced, bare[row], strict=True))
            rows.append((f"{kind}: {row}", f"{small * 1e3:.2f}", f"{large * 1e3:.2f}"))
            growth = large / small
            targets.add(rows[-1][0], f"{growth:.2f}x", f"at most {MOST_GROWTH}x", met=growth <= MOST_GROWTH)
    print_table(("Added CPU, with wrapped tools", "first, ms", "second, ms"), *rows)
    return targets.report()


if __name__ == "__main__":
    sys.exit(main())
