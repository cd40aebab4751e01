"""The journal's cost, size and speed, against their targets. Exits 1 if one is missed.

Runs are recorded by turnspan itself from an OpenAI client whose `request` is a stub, since building
and sending requests would hide the figures. Observations are 2 KB of JSON, and all differ.
"""

import argparse
import hashlib
import json
import os
import random
import shutil
import statistics
import string
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import openai
from openai._base_client import SyncAPIClient
from openai.types.chat import ChatCompletion
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF, ALWAYS_ON

import turnspan

MOST_OF_THE_FLOOR = 0.7
TURNS_IN_A_ROUND = 1000
TURNS_IN_A_SAMPLE = 200  # short, so that the load is much the same with the journal and without
TURNS_IN_A_RUN = 20
RUNS_OF_A_USER = 5
HEAVY_USER = "user-heavy"  # has every other run of a large journal
TOOLS = [{"type": "function", "function": {"name": "lookup", "parameters": {"type": "object"}}}]

rng = random.Random(0)
WORDS = ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(3, 9))) for _ in range(5000)]

# The peak is read in the child: what the parent learns of it starts from the parent's own size.
MEASURED_COMMAND = """
import sys
from turnspan._offline.cli import main
status = main(sys.argv[1:])
with open("/proc/self/status") as file:
    print(next(line.split()[1] for line in file if line.startswith("VmHWM")))
sys.exit(status)
"""


class EncodeOnly(SpanExporter):
    def export(self, spans):
        encode_spans(spans).SerializeToString()
        return SpanExportResult.SUCCESS


def provider(sampler=ALWAYS_ON):
    made = TracerProvider(sampler=sampler, shutdown_on_exit=False)
    made.add_span_processor(BatchSpanProcessor(EncodeOnly(), max_queue_size=100_000))
    return made


def observation(number):
    note = " ".join(rng.choices(WORDS, k=320))[:1980]
    return json.dumps({"order": f"ORD-{number:07d}", "status": "shipped", "note": note})


def reply(number, *, final):
    arguments = json.dumps({"order": number})
    calls = [
        {"id": f"call_{number}", "type": "function", "function": {"name": "lookup", "arguments": arguments}}
    ]
    text = f"Order {number} comes next, so I will look it up."
    message = {"role": "assistant", "content": text, **({} if final else {"tool_calls": calls})}
    choice = {"index": 0, "finish_reason": "stop" if final else "tool_calls", "message": message}
    usage = {"prompt_tokens": 900, "completion_tokens": 40, "total_tokens": 940}
    head = {"id": f"chatcmpl-{number}", "object": "chat.completion", "created": 1, "model": "gpt-4o"}
    return message, ChatCompletion.model_validate({**head, "choices": [choice], "usage": usage})


class Script:
    """One run's replies and observations, made before any clock starts."""

    playing = None

    def __init__(self, first, turns, user=None):
        self.user = user
        numbers = range(first, first + turns + 1)
        self.replies = {number: reply(number, final=number == numbers[-1]) for number in numbers[1:]}
        self.observations = {number: observation(number) for number in numbers}
        self.number = first


def stub_request(self, cast_to, options, **_):
    return Script.playing.replies[Script.playing.number][1]


SyncAPIClient.request = stub_request
client = openai.OpenAI(api_key="unused")


@turnspan.tool
def lookup(order):
    return Script.playing.observations[order]


@turnspan.agent
def solve(script):
    Script.playing = script
    messages = [{"role": "system", "content": "You track orders."}, {"role": "user", "content": "Any news?"}]
    for number, (message, _) in script.replies.items():
        script.number = number
        body = {"model": "gpt-4o", "messages": messages, "tools": TOOLS}
        client.post("/chat/completions", cast_to=ChatCompletion, body=body)
        if "tool_calls" in message:
            result = {
                "role": "tool",
                "tool_call_id": f"call_{number}",
                "content": lookup(number),
            }
            messages += [message, result]


def record(scripts, journal, sampler=ALWAYS_ON):
    """Seconds of process time, on every thread, until all is encoded and stored."""
    spans = provider(sampler)
    turnspan.instrument(journal=journal, tracer_provider=spans, flags="too_many_turns=off")
    started = time.process_time()
    for count, script in enumerate(scripts, 1):
        with turnspan.context(user_id=script.user):
            solve(script)
        if count % 100 == 0:  # a stub answers far faster than any model
            turnspan.flush(60)
    assert turnspan.flush(60)
    turnspan.uninstrument()
    spans.shutdown()
    return time.process_time() - started


def floor(turns):
    """The bare SDK making three spans of 15 attributes for each turn."""
    spans = provider()
    tracer = spans.get_tracer("floor")
    attributes = {f"attribute.{number}": number if number % 2 else "some text" for number in range(15)}
    started = time.process_time()
    for _ in range(turns):
        with tracer.start_as_current_span("turn", attributes=attributes):
            for name in ("chat", "tool"):
                with tracer.start_as_current_span(name, attributes=attributes):
                    pass
    spans.shutdown()
    return time.process_time() - started


def size(journal):
    return sum(path.stat().st_size for path in journal.glob("*.jsonl"))


def judge(figure, target, met):
    print(f"{figure}  (target: {target}; {'met' if met else 'MISSED'})", flush=True)
    return met


def measure_writing(folder, rounds):
    bytes_a_turn = []
    for turns in (10, 100, 1000):
        sampled = max(turns, TURNS_IN_A_SAMPLE)
        scripts = [Script(first, turns) for first in range(0, sampled, turns)]
        floors, added = [], []
        for number in range(rounds * TURNS_IN_A_ROUND // sampled):
            journal = folder / f"{turns}-{number}"
            floors.append(floor(sampled))
            added.append(record(scripts, journal) - record(scripts, "off"))
        assert command(journal, "verify")[0]["turns"] == sampled
        base, cost = (statistics.median(seconds) / sampled * 1e6 for seconds in (floors, added))
        bytes_a_turn.append(size(journal) / sampled)
        figure = (
            f"runs of {turns} turns: adds {cost:.0f} us a turn, {cost / base:.2f}x the floor of {base:.0f} us"
        )
        yield judge(figure, f"at most {MOST_OF_THE_FLOOR}x", cost <= MOST_OF_THE_FLOOR * base)
    figure = "bytes a turn in those runs: " + ", ".join(f"{count:,.0f}" for count in bytes_a_turn)
    yield judge(figure, "linear in turns", max(bytes_a_turn) < min(bytes_a_turn) * 1.15)


def command(journal, *words):
    """The output, wall and process seconds of a whole command, and its peak memory in MB on Linux."""
    start = ["-c", MEASURED_COMMAND] if sys.platform == "linux" else ["-m", "turnspan"]
    before, started = os.times(), time.perf_counter()
    done = subprocess.run(
        [sys.executable, *start, *words, "--json", "--journal", journal], capture_output=True, check=True
    )
    wall, after = time.perf_counter() - started, os.times()
    cpu = after.children_user + after.children_system - before.children_user - before.children_system
    printed, end = json.JSONDecoder().raw_decode(text := done.stdout.decode())
    return printed, wall, cpu, int(text[end:].strip() or 0) / 1000


def parse_and_hash(journal):
    started = time.process_time()
    for path in journal.glob("*.jsonl"):
        with path.open("rb", buffering=1 << 16) as file:
            for line in file:
                json.loads(line)
                hashlib.sha256(line).hexdigest()
    return time.process_time() - started


def large_journal(journal, turns):
    light_users = turns // TURNS_IN_A_RUN // 2 // RUNS_OF_A_USER

    def scripts():
        for run, first in enumerate(range(0, turns, TURNS_IN_A_RUN)):
            user = HEAVY_USER if run % 2 else f"user-{run // 2 % light_users}"
            script = Script(first, TURNS_IN_A_RUN, user)
            if first == 0:
                script.observations[1] += " 订单已退款"
            yield script

    record(scripts(), journal, ALWAYS_OFF)
    return journal


def erase_from_a_copy(journal, user):
    """The turns that are left, and the process seconds and peak memory of erasing."""
    copy = shutil.copytree(journal, journal.with_name("erased"))
    _, _, cpu, peak = command(copy, "erase", "--user", user)
    left = command(copy, "verify")[0]["turns"]
    shutil.rmtree(copy)
    return left, cpu, peak


def measure_erasing(journal, small, turns):
    _, _, base, base_peak = command(journal, "verify")
    print(f"verify before erasing: {base:.1f} s and {base_peak:.0f} MB")
    for what, user, erased in [
        (f"one user's {RUNS_OF_A_USER} runs", "user-0", RUNS_OF_A_USER * TURNS_IN_A_RUN),
        ("every other run", HEAVY_USER, turns // 2),
    ]:
        left, cpu, peak = erase_from_a_copy(journal, user)
        assert left == turns - erased
        yield judge(
            f"erasing {what}: {cpu:.1f} s, {cpu / base:.2f}x verify", "at most 1.5x", cpu <= 1.5 * base
        )
        if peak:
            small_peak = erase_from_a_copy(small, user)[2]
            figure = f"its peak memory: {peak:.0f} MB, and {small_peak:.0f} MB on a tenth of the turns"
            yield judge(figure, "flat", peak < small_peak * 1.25)


def measure_reading(journal, small, turns):
    print(f"{turns:,} turns take {size(journal) / 1e6:,.0f} MB")
    rounds = [(parse_and_hash(journal), *command(journal, "verify")) for _ in range(3)]
    assert all(printed["turns"] == turns for _, printed, *_ in rounds)
    base, cpu, peak = (statistics.median(column[at] for column in rounds) for at in (0, 3, 4))
    figure = f"verify: {cpu:.1f} s, {cpu / base:.2f}x the {base:.1f} s to parse and hash"
    yield judge(figure, "at most 3x", cpu <= 3 * base)
    if peak:
        small_peak = command(small, "verify")[3]
        figure = f"verify's peak memory: {peak:.0f} MB, and {small_peak:.0f} MB on a tenth of the turns"
        yield judge(figure, "flat", peak < small_peak * 1.25)
    print(f"building the index: {command(journal, 'runs')[2]:.0f} s", end="")
    print(f", and {command(journal, 'search', 'shipped')[2]:.0f} s more at the first search", end="")
    print(f"; it takes {(journal / 'index.sqlite').stat().st_size / 1e6:,.0f} MB")
    for what, text, hits in [
        ("an id in the oldest run", "ORD-0000007", 1),
        ("a Chinese word of two characters", "退款", 1),
        ("a word in every turn", "shipped", 20),
        ("two characters in no turn, which reads all the text", "@#", 0),
    ]:
        rounds = [command(journal, "search", text) for _ in range(5)]
        assert all(len(printed) == hits for printed, *_ in rounds)
        wall = statistics.median(wall for _, wall, *_ in rounds)
        yield judge(f"search for {what}: {wall:.2f} s", "under 1 s", wall < 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=100_000, help="the size of the large journal")
    parser.add_argument("--rounds", type=int, default=7, help="rounds of writing, about 12 s of CPU each")
    parser.add_argument("--writing-only", action="store_true", help="leave out reading and erasing")
    options = parser.parse_args()
    turns = max(options.turns // 2000, 1) * 2000
    for name in [name for name in os.environ if name.startswith(("TURNSPAN_", "OTEL_"))]:
        del os.environ[name]
    with tempfile.TemporaryDirectory() as folder:
        met = [*measure_writing(Path(folder), options.rounds)]
        if options.writing_only:
            return not all(met)
        large = large_journal(Path(folder, "large"), turns)
        small = large_journal(Path(folder, "small"), turns // 10)
        return not all([*met, *measure_erasing(large, small, turns), *measure_reading(large, small, turns)])


if __name__ == "__main__":
    sys.exit(main())
