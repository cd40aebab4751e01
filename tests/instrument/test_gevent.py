"""Programs under gevent's patches, whenever those are applied. Each runs in a process of its own."""

import pytest
from support import programs
from support.model import Model
from support.wire import call

from turnspan._offline.journal.verify import verify

PATCH = "from gevent import monkey; monkey.patch_all()\n"
INSTRUMENT = "import turnspan; turnspan.instrument()\n"
WARM_UP = """
@turnspan.agent
def warm_up():
    with turnspan.turn() as turn:
        turn.answer("ready")
warm_up()
assert turnspan.flush()
"""
FORK = """
import os, sys, warnings
warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)  # Python 3.12 counts our threads
if os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""
AGENT = """
import json, time
import gevent, openai, turnspan

client = openai.OpenAI()

@turnspan.tool
def lookup(order):
    time.sleep(2 if order == "stuck" else 0.01)
    return "shipped"

async def approve(name, arguments):
    return arguments["order"] != "secret"

@turnspan.agent(guard=turnspan.Guard(tool_timeout=1, risky=["lookup"], approve=approve, on_block="return"))
def solve(order):
    messages = [{"role": "user", "content": order}]
    while True:
        reply = client.chat.completions.create(model="gpt-4o", messages=messages).choices[0].message
        if not reply.tool_calls:
            return reply.content
        result = lookup(**json.loads(reply.tool_calls[0].function.arguments))
        messages += [reply, {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": result}]

for job in [gevent.spawn(solve, order) for order in ("7", "stuck", "secret")]:
    print(job.get())
"""
AFTERWARDS = """
import urllib3
urllib3.util.create_urllib3_context()
assert turnspan.flush()
gevent.wait()  # returns only if no greenlet of ours is left
"""
ANSWERS = [
    "shipped",
    "Error: the call was refused: lookup gave no result within 1 s.",
    "Error: the call was refused: lookup was not approved.",
]


@pytest.fixture
def model():
    def decide(request):
        last = request["messages"][-1]
        return last["content"] if last["role"] == "tool" else call("lookup", order=last["content"])

    with Model(decide=decide) as model:
        yield model


@pytest.mark.parametrize(
    "start",
    [
        pytest.param(PATCH + INSTRUMENT, id="patched first"),
        pytest.param(INSTRUMENT + PATCH, id="instrumented first"),
        pytest.param(INSTRUMENT + WARM_UP + PATCH, id="patched while our threads run"),
        pytest.param(INSTRUMENT + WARM_UP + FORK + PATCH, id="patched in a forked worker"),
        pytest.param(PATCH + INSTRUMENT + WARM_UP + FORK, id="patched before the fork"),
    ],
)
def test_guarded_runs_in_greenlets_are_all_delivered(start, model, receiver, tmp_path):
    source = start + AGENT + AFTERWARDS
    environment = {**model.environment, **receiver.environment, "TURNSPAN_JOURNAL": "journal"}
    done = programs.python(programs.write("app.py", source), env=environment)
    assert (done.returncode, done.stderr, done.stdout.splitlines()) == (0, "", ANSWERS)
    runs = [run for run in receiver.spans().runs if run.name.endswith("solve")]
    assert [len(run.under("turn")) for run in runs] == [2, 2, 2]
    checked = verify(tmp_path / "journal")
    assert (checked.problems, checked.turns) == ([], 6 + (WARM_UP in start))


def test_a_run_in_a_greenlet_is_replayed(model):
    app = programs.write("app.py", PATCH + AGENT.replace('"7", "stuck", "secret"', '"7",'))
    recorded = programs.turnspan("run", app, env=model.environment)
    replayed = programs.turnspan("replay", "last", app, env=model.environment)
    assert (recorded.stdout, replayed.stdout, replayed.returncode) == ("shipped\n", "shipped\n", 0)
    assert len(model.requests) == 2


def test_other_greenlets_run_while_flush_waits(receiver):
    receiver.delay = 0.3
    source = PATCH + INSTRUMENT + "import gevent\nother = gevent.spawn_later(0.1, int)" + WARM_UP
    done = programs.python("-c", source + "print(other.ready())", env=receiver.environment)
    assert (done.stdout, done.stderr) == ("True\n", "")


def test_the_programs_own_exporter_is_called_only_on_the_thread_that_owns_its_sockets(model, receiver):
    provider = """
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
import turnspan

thread_id, threads = monkey.get_original("_thread", "get_ident"), set()

class Processor(SimpleSpanProcessor):
    def on_end(self, span):
        threads.add(thread_id())
        super().on_end(span)

    def force_flush(self, timeout_millis=0):
        threads.add(thread_id())
        return True

provider = TracerProvider()
provider.add_span_processor(Processor(OTLPSpanExporter()))
turnspan.instrument(tracer_provider=provider)
"""
    source = PATCH + provider + AGENT + "assert turnspan.flush() and threads == {thread_id()}"
    done = programs.python("-c", source, env={**model.environment, **receiver.environment})
    assert (done.returncode, done.stderr) == (0, "")
    assert len(receiver.spans().runs) == 3


def test_no_greenlet_runs_on_in_the_child_of_a_subprocess(receiver):
    source = """
import gevent, os, subprocess
other = gevent.spawn(os.write, 1, b"once")
subprocess.run(["true"])
other.join()
"""
    done = programs.python("-c", PATCH + INSTRUMENT + WARM_UP + source, env=receiver.environment)
    assert (done.stdout, done.stderr) == ("once", "")


def test_a_reentrant_lock_keeps_out_another_greenlet():
    source = """
import gevent
from turnspan._base.locks import RLock
lock, steps = RLock(), []
def work(name):
    with lock, lock:
        steps.append(name)
        gevent.sleep(0.01)
        steps.append(name)
gevent.joinall([gevent.spawn(work, name) for name in "ab"])
print(*steps)
"""
    assert programs.python("-c", PATCH + source).stdout == "a a b b\n"
