"""SIGTERM delivers, and the process then dies as it would have."""

import os
import signal
import subprocess
import sys
import textwrap
import time

import pytest
from support import programs, signed
from support.model import Model

from turnspan._process.sigterm import watchdog

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot catch SIGTERM")

KILLED = -signal.SIGTERM
# With so long a delay, only the last delivery can bring a span.
PATIENT = {"OTEL_BSP_SCHEDULE_DELAY": "600000"}
PRELUDE = """
import atexit, os, sys, threading, time, turnspan
from signal import SIG_DFL, SIG_IGN, SIGTERM, getsignal, raise_signal, signal

@turnspan.agent
def solve(then=lambda: None):
    with turnspan.turn():
        then()
    return "Done."

def terminate(*_):
    os.kill(os.getpid(), SIGTERM)

def say(*words):
    print(*words, flush=True)
"""


@pytest.fixture
def program(receiver):
    """Runs source that follows `instrument`, and returns its status and the words that it printed."""

    def run(source, *, before="", **env):
        parts = [PRELUDE, textwrap.dedent(before), "turnspan.instrument()", textwrap.dedent(source)]
        path = programs.write("app.py", "\n".join(parts))
        done = programs.python(path, env=receiver.environment | PATIENT | env)
        assert "Traceback" not in done.stderr, done.stderr
        return done.returncode, done.stdout.split()

    return run


def endings(receiver):
    return [(run["react.run.outcome"], run["react.run.end_reason"]) for run in receiver.spans().runs]


FINISHED, CUT_OFF = ("final", "returned"), ("unfinished", "exit")


def test_it_delivers_and_seals_and_nothing_more_of_the_program_runs(program, receiver):
    source = """
        atexit.register(say, "atexit")
        solve()
        try:
            solve(terminate)
        finally:
            say("finally")
    """
    assert program(source, **signed.environment()) == (KILLED, [])
    assert endings(receiver) == [FINISHED, CUT_OFF]
    assert receiver.metrics()
    signed.assert_verifies()


def test_a_run_cut_off_after_the_models_answer_is_not_final(program, receiver):
    source = """
        import openai

        def ask(**options):
            messages = [{"role": "user", "content": "?"}]
            return openai.OpenAI().chat.completions.create(model="gpt-4o", messages=messages, **options)

        @turnspan.agent
        def answer():
            ask()
            terminate()

        ask()
        for number, _ in enumerate(ask(stream=True)):
            if number == 3:
                answer()
    """
    with Model(*["Final Answer: The order has shipped, and will be with you soon."] * 3) as model:
        assert program(source, **model.environment) == (KILLED, [])
    assert endings(receiver) == [FINISHED, CUT_OFF, CUT_OFF]


def test_the_applications_providers_are_flushed(program, receiver):
    before = """
        from opentelemetry import metrics, trace
        from opentelemetry.exporter.otlp.proto.http import metric_exporter, trace_exporter
        from opentelemetry.sdk.metrics import MeterProvider
        from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        provider = TracerProvider()
        provider.add_span_processor(BatchSpanProcessor(trace_exporter.OTLPSpanExporter()))
        trace.set_tracer_provider(provider)
        reader = PeriodicExportingMetricReader(metric_exporter.OTLPMetricExporter())
        metrics.set_meter_provider(MeterProvider([reader]))
    """
    assert program("solve(); solve(terminate)", before=before) == (KILLED, [])
    assert endings(receiver) == [FINISHED, CUT_OFF]
    assert receiver.metrics()


@pytest.mark.parametrize(
    "wait",
    [
        "time.sleep(600)",
        "import hashlib; hashlib.pbkdf2_hmac('sha256', b'', b'', 2**31 - 1)",
        "with turnspan._runs.active.runtime.runs.open_runs()[0].changing(): time.sleep(600)",
    ],
    ids=["asleep", "in a C call", "holding a run's lock"],
)
def test_neither_a_silent_backend_nor_more_signals_put_off_the_end(receiver, wait):
    receiver.delay = 600
    source = f"{PRELUDE}def wait():\n say('ready')\n {wait}\nturnspan.instrument(); solve(); solve(wait)"
    env = {**os.environ, **receiver.environment, **signed.environment()}
    command = [sys.executable, programs.write("app.py", source)]
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        for _ in range(40):
            if process.poll() is None:
                time.sleep(0.5)
                process.terminate()
        process.kill()
    assert process.returncode == KILLED
    signed.assert_verifies()


def test_a_main_thread_in_a_c_call_loses_nothing(program, receiver):
    source = """
        import hashlib
        solve()
        threading.Timer(0.5, terminate).start()
        solve(lambda: hashlib.pbkdf2_hmac("sha256", b"", b"", 2**31 - 1))
    """
    assert program(source) == (KILLED, [])
    assert endings(receiver) == [FINISHED, CUT_OFF]


needs_watchdog = pytest.mark.skipif(not watchdog.is_possible(), reason="it needs glibc")
# The signal comes from outside, once the call has begun.
HOLD_THE_GIL = """
import subprocess

def crunch():
    subprocess.Popen(["sh", "-c", "sleep 0.5; kill $PPID"])
    sum(range(10**10))
"""


@needs_watchdog
def test_a_c_call_that_holds_the_gil_does_not_keep_the_process_alive(program):
    assert program("solve(); solve(crunch); say('went on')", before=HOLD_THE_GIL) == (KILLED, [])


@needs_watchdog
@pytest.mark.parametrize("work", ["crunch", "lambda: solve(crunch)"], ids=["at once", "in a run"])
def test_nor_does_it_keep_a_worker_alive(program, work):
    source = f"""
        import multiprocessing
        ours, theirs = multiprocessing.Pipe()
        write = ctypes.PyDLL(None).write  # which keeps the GIL
        crunch = lambda: (write(theirs.fileno(), b".", 1), sum(range(10**10)))
        worker = multiprocessing.get_context("fork").Process(target={work})
        worker.start(), os.read(ours.fileno(), 1), worker.terminate(), worker.join()
        say(worker.exitcode)
    """
    assert program(source, before="import ctypes") == (0, [str(KILLED)])


@pytest.mark.parametrize("source", ["os.closerange(3, 256)", "turnspan.uninstrument()"])
def test_the_watchdog_kills_nobody_without_a_signal(program, source):
    hold_the_gil = "import ctypes; sleep = ctypes.PyDLL(None).usleep"
    assert program(f"{source}; sleep(1_500_000); say('alive')", before=hold_the_gil) == (0, ["alive"])


def test_it_delivers_though_the_main_thread_never_calls_turnspan(receiver):
    source = "t = threading.Thread(target=lambda: (turnspan.instrument(), solve())); t.start(); t.join()"
    path = programs.write("app.py", f"{PRELUDE}{source}; terminate(); time.sleep(60)")
    assert programs.python(path, env=receiver.environment | PATIENT).returncode == KILLED
    assert endings(receiver) == [FINISHED]


def test_a_signal_inside_our_locks_loses_nothing(program, receiver):
    source = """
        def interrupt(frame, event, called):
            is_queueing = frame.f_code.co_qualname == "Delivery.on_end"
            if is_queueing and event == "c_call" and called.__name__ == "append":  # under the queue's lock
                sys.setprofile(None)
                terminate()

        solve()
        sys.setprofile(interrupt)
        solve()
        say("went on")
    """
    # With a journal, spans are written on the program's own thread.
    assert program(source, TURNSPAN_JOURNAL="journal") == (KILLED, [])
    assert (len(receiver.spans().runs), len(receiver.spans().turns)) == (2, 2)


def test_other_threads_finish_no_run_that_is_not_delivered(program, receiver):
    source = """
        def serve():
            while True:
                solve()
                os.write(1, b"answered ")
                time.sleep(0.005)

        for _ in range(4):
            threading.Thread(target=serve).start()
        time.sleep(0.5)
        terminate()
    """
    status, answers = program(source, **signed.environment())
    assert status == KILLED
    assert 0 < len(answers) <= len(receiver.spans().runs)
    signed.assert_verifies()


PATCH = "from gevent import monkey; monkey.patch_all()"


@pytest.mark.parametrize(
    ("before", "after"), [(PATCH, ""), ("", PATCH)], ids=["patched first", "patched later"]
)
def test_under_gevent_no_other_greenlet_runs_meanwhile(program, receiver, before, after):
    source = f"""
        {after}
        import gevent, signal
        signal.signal(SIGTERM, signal.signal(SIGTERM, SIG_IGN))
        solve()
        solve(lambda: (gevent.spawn(say, "went on"), terminate()))
    """
    assert program(source, before=before, **signed.environment()) == (KILLED, [])
    assert endings(receiver) == [FINISHED, CUT_OFF]
    signed.assert_verifies()


OWN = "signal(SIGTERM, lambda *_: say('own'))"
ON_A_LOOP = """
    import asyncio

    async def main():
        heard = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(SIGTERM, heard.set)
        terminate()
        await heard.wait()
        say("own")

    asyncio.run(main())
"""
CHAINING = """
    def handle(*arguments):
        say("own")
        if callable(previous):
            previous(*arguments)

    previous = signal(SIGTERM, handle)
    terminate()
"""


@pytest.mark.parametrize(
    ("before", "source"),
    [
        (OWN, "terminate()"),
        ("", f"{OWN}; terminate()"),
        ("", f"{OWN}; turnspan.uninstrument(); terminate()"),
        ("", f"if getsignal(SIGTERM) is SIG_DFL: {OWN}\nterminate()"),
        ("", CHAINING),
        ("", ON_A_LOOP),
        ("signal(SIGTERM, SIG_IGN)", "terminate(); say('own')"),
    ],
    ids=["before", "after", "uninstrumented", "if there is none", "chaining", "event loop", "ignored"],
)
def test_the_programs_own_handler_wins(program, before, source):
    assert program(textwrap.dedent(source) + "\ntime.sleep(0.3)", before=before) == (0, ["own"])


@pytest.mark.parametrize(
    ("before", "source"),
    [
        ("", f"saved = {OWN}; solve(); signal(SIGTERM, saved); raise_signal(SIGTERM)"),
        (f"saved = {OWN}", "solve(); signal(SIGTERM, saved); raise_signal(SIGTERM)"),
        ("", "signal(SIGTERM, lambda *_: (signal(SIGTERM, SIG_DFL), terminate())); solve(); terminate()"),
        ("", "turnspan.instrument(idle_timeout=9); solve(); terminate()"),
        ("t = threading.Thread(target=turnspan.instrument); t.start(); t.join()", "solve(); terminate()"),
        ("", "solve(); os.closerange(3, 256); time.sleep(0.3); terminate()"),
    ],
    ids=["restored", "saved before", "reset", "new settings", "off the main thread", "descriptors closed"],
)
def test_it_delivers_whenever_the_default_action_is_in_force(program, receiver, before, source):
    assert program(f"{source}; say('went on')", before=before) == (KILLED, [])
    assert endings(receiver) == [FINISHED]


def test_process_1_gets_no_handler(program):
    source = "solve(); say(real(SIGTERM) is SIG_DFL)"
    before = "os.getpid = lambda: 1; real = (lambda function=getsignal: lambda number: function(number))()"
    assert program(source, before=before) == (0, ["True"])


@pytest.mark.parametrize(
    ("source", "env"),
    [
        ("", {"TURNSPAN_SIGTERM": "off"}),
        ("turnspan.uninstrument()", {}),
        ("t = threading.Thread(target=turnspan.uninstrument); t.start(); t.join()", {}),
    ],
    ids=["off", "uninstrumented", "uninstrumented off the main thread"],
)
def test_without_it_the_default_action_is_in_force(program, source, env):
    # Only the default action can end a call that holds the GIL.
    stuck = "import subprocess; subprocess.Popen(['sh', '-c', 'sleep 0.5; kill $PPID']); sum(range(10**10))"
    assert program(f"{source}\n{stuck}; say('went on')", **env) == (KILLED, [])


def test_a_forked_child_delivers_its_own_runs_and_its_parent_lives(program, receiver):
    source = """
        import multiprocessing
        forking = multiprocessing.get_context("fork")
        for _ in range(10):  # terminated before they have got going
            child = forking.Process(target=time.sleep, args=[600])
            child.start(), child.terminate(), child.join()
            assert child.exitcode == -SIGTERM

        begun = forking.Event()

        def work():
            solve(lambda: (begun.set(), time.sleep(600)))

        with forking.Pool(2) as pool:
            pool.apply_async(work)
            begun.wait()
        solve()
    """
    assert program(source) == (0, [])
    assert endings(receiver) == [CUT_OFF, FINISHED]
