"""Guards and users follow a run's work into threads, pools, callbacks, greenlets and processes."""

import _thread
import asyncio
import contextvars
import multiprocessing
import queue
import threading
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing.pool import Pool, ThreadPool

import anyio
import pytest
import trio
from support import programs
from support.loops import ask
from support.model import Model
from support.wire import call

import turnspan
from turnspan._runs import carrying, scope

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")
guarded = turnspan.agent(name="desk", guard=turnspan.Guard(allow=["search"]))


def attempt(*_):
    try:
        return turnspan.tool(lambda: "ran", name="refund")()
    except turnspan.Blocked:
        return "refused"


def in_subclass(job):
    type("Worker", (threading.Thread,), {"run": lambda _: job()})().start()


def when_done(job):
    future = Future()
    future.add_done_callback(job)
    contextvars.Context().run(future.set_result, None)


async def in_executor(job):
    await asyncio.get_running_loop().run_in_executor(None, job)


def in_thread(start):
    return lambda job, _: threading.Thread(target=start, args=[job]).start()


WAYS = {
    "subclass": lambda job, _: in_subclass(job),
    "timer": lambda job, _: threading.Timer(0, job).start(),
    "start_new_thread": lambda job, _: _thread.start_new_thread(job, ()),
    "executor": lambda job, _: ThreadPoolExecutor(1).submit(job),
    "initializer": lambda job, _: ThreadPoolExecutor(1, initializer=job).submit(int),
    "done_callback": in_thread(when_done),
    "run_in_executor": in_thread(lambda job: asyncio.run(in_executor(job))),
    "to_thread": in_thread(lambda job: asyncio.run(asyncio.to_thread(job))),
    "anyio": in_thread(lambda job: anyio.run(anyio.to_thread.run_sync, job)),
    "trio": in_thread(lambda job: trio.run(trio.to_thread.run_sync, job)),
    "trio_lowlevel": lambda job, _: trio.lowlevel.start_thread_soon(job, id),
    "apply_async": lambda job, pool: pool.apply_async(func=job),
    "map": lambda job, pool: in_subclass(lambda: pool.map(job, [1])),
    "starmap_async": lambda job, pool: pool.starmap_async(job, [()]),
    "imap": lambda job, pool: pool.imap_unordered(job, [1]),
    "imap_inputs": lambda job, pool: pool.imap(id, (job() for _ in [1])),
    "callback": lambda job, pool: pool.map_async(id, [1], None, job),
    "error_callback": lambda job, pool: pool.apply_async(int, ["x"], error_callback=job),
}


@pytest.mark.parametrize("way", WAYS)
def test_work_is_refused_after_its_run_has_ended(traced, way):
    over, outcomes = threading.Event(), queue.Queue()

    def job(*_):
        over.wait(30)
        outcomes.put(attempt())

    with ThreadPool(1) as pool:
        guarded(lambda: WAYS[way](job, pool) and None)()
        over.set()
        assert outcomes.get(timeout=30) == "refused"
        # Leaving the block ends the pool at once, and a thread still in `map` would wait for ever.
        pool.close()
        pool.join()


def test_a_callback_runs_for_whoever_added_it(traced):
    future, outcomes = Future(), []
    future.add_done_callback(lambda _: outcomes.append(attempt()))
    guarded(lambda: future.set_result(None))()
    assert outcomes == ["ran"]


@pytest.mark.parametrize("kind", [ThreadPoolExecutor, ThreadPool])
def test_a_worker_keeps_nothing_of_its_starter_or_its_last_job(traced, kind):
    def run(job):
        return pool.submit(job).result() if kind is ThreadPoolExecutor else pool.apply(job)

    @guarded
    def start():
        nonlocal pool
        pool = kind(1)
        assert run(attempt) == "refused"

    pool = None
    start()
    with pool:
        run(lambda: ask(Model(call("lookup")).client(), "Where is order 7?"))
        assert run(lambda: (scope.current.get(), scope.last_inferred.get())) == (scope.EMPTY, None)
        assert run(attempt) == "ran"


def test_a_trio_worker_does_not_inherit_the_run_that_started_it(traced):
    start_soon, release, seen = trio.lowlevel.start_thread_soon.__wrapped__, threading.Event(), queue.Queue()

    def job():
        seen.put(carrying.is_anything_in_force())
        release.wait(30)

    guarded(lambda: [start_soon(job, id) for _ in range(4)])()  # more than there are idle workers
    inherited = [seen.get(timeout=30) for _ in range(4)]
    release.set()
    assert not any(inherited)


def test_the_programs_own_variables_do_not_travel(traced):
    own = contextvars.ContextVar("own", default="unset")
    with ThreadPoolExecutor(1, initializer=own.set, initargs=["the worker's"]) as pool:
        own.set("the caller's")
        assert guarded(lambda: pool.submit(own.get).result())() == "the worker's"


def test_uninstrument_puts_everything_back():
    def patched():
        return [_thread.start_new_thread, Future.add_done_callback, Pool.imap, ProcessPoolExecutor.submit]

    before = patched()
    turnspan.instrument(journal="off")
    assert not set(before) & set(patched())
    turnspan.uninstrument()
    assert patched() == before


def test_a_forked_worker_is_guarded_job_by_job(traced, caplog):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        for _ in range(2):
            assert guarded(lambda: pool.submit(attempt).result())() == "refused"
            assert pool.submit(attempt).result() == "ran"
    assert "cannot be enforced" not in caplog.text


GREENLETS = """
import turnspan
{setup}
import gevent, gevent.pool, gevent.queue, gevent.threadpool, queue, threading
from gevent.event import Event

refund, outcomes, over = turnspan.tool(lambda: "ran", name="refund"), {{}}, Event()

def job(name):
    def attempt(*_):
        try:
            outcomes[name] = refund()
        except turnspan.Blocked:
            outcomes[name] = "refused"
    return attempt

outsider, threads = gevent.spawn(over.wait), gevent.threadpool.ThreadPool(1)

def serve(jobs):
    for job in jobs:
        job()

gevent.spawn(serve, jobs := gevent.queue.Queue())
threading.Thread(target=serve, args=[iter((plain := queue.Queue()).get, None)], daemon=True).start()
assert isinstance(gevent.queue.PriorityQueue(), gevent.queue.Queue)

@turnspan.agent(guard=turnspan.Guard(allow=["search"]))
def solve():
    jobs.put(job("queue"))
    plain.put_nowait(job("plain queue"))
    gevent.spawn(job("spawn"))
    gevent.spawn_later(0.01, job("later"))
    gevent.spawn_raw(job("raw"))
    gevent.pool.Pool(2).apply_async(job("pool"), callback=job("callback"))
    list(gevent.pool.Pool(2).imap(job("imap"), [1]))
    outsider.link_value(job("link"))
    outsider.rawlink(job("rawlink"))
    outsider.link(removed := job("removed"))
    outsider.unlink(removed)
    threads.spawn(job("threadpool")).get()
    gevent.threadpool.ThreadPoolExecutor(1).submit(int).add_done_callback(job("done"))
    threading.Thread(target=job("thread")).start()

solve()
outsider.link(job("outside link"))
over.set()
jobs.put(job("outside queue"))
threads.apply(job("outside job"))
gevent.get_hub().loop.run_callback(job("outside hub"))
with gevent.Timeout(60):
    while len(outcomes) < 17:
        gevent.sleep(0.01)
assert all((outcome == "ran") == name.startswith("outside") for name, outcome in outcomes.items()), outcomes
assert "removed" not in outcomes
"""
INSTRUMENT, MONKEY = "turnspan.instrument(journal='off')", "from gevent import monkey; monkey.patch_all()"


@pytest.mark.parametrize("setup", [INSTRUMENT, f"{MONKEY}; {INSTRUMENT}", f"{INSTRUMENT}; {MONKEY}"])
def test_a_guard_follows_greenlets_and_leaves_the_hub_alone(setup):
    done = programs.python("-c", GREENLETS.format(setup=setup))
    assert done.returncode == 0, done.stderr
    assert "cannot be enforced" not in done.stderr


def test_a_link_that_cannot_be_followed_is_not_silent():
    source = f"""
import gevent, turnspan
{INSTRUMENT}
@turnspan.agent(guard=turnspan.Guard(allow=["search"]))
def solve():
    greenlet = gevent.Greenlet(int)
    greenlet.link(id)
    greenlet.start()
solve()
"""
    assert "before it was started" in programs.python("-c", source).stderr
