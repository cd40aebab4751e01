"""A worker does each job as its sender or as nobody, and never as the user who happened to start it."""

import asyncio
import collections
import copy
import multiprocessing
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from opentelemetry import trace
from opentelemetry.context import Context
from support.loops import native_loop
from support.model import Model

import turnspan
from turnspan import Blocked, Guard, context

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")
guarded = turnspan.agent(name="desk", guard=Guard(allow=["search"]))
refund = turnspan.tool(lambda: "ran", name="refund")
QUEUES = {
    "queue": lambda: queue.Queue(),
    "simple": lambda: queue.SimpleQueue(),
    "priority": lambda: queue.PriorityQueue(),
    "multiprocessing": lambda: multiprocessing.Queue(),
}


def attempt():
    try:
        return refund()
    except Blocked:
        return "refused"


def converse(*_):
    native_loop(Model("Done.").client())


def users(traced):
    return [run.get("user.id") for run in traced.final_spans().runs]


def in_thread(work):
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    return thread


class Service:
    """A thread that calls `handle` with each item of a queue."""

    def __init__(self, handle, jobs):
        self.jobs, self._handle, self._done = jobs, handle, threading.Semaphore(0)
        self.outcomes, self._thread = [], in_thread(self._work)

    def _take(self):
        return self.jobs.get()

    def _work(self):
        for job in iter(self._take, "stop"):
            self.outcomes.append(self._handle(job))
            self._done.release()

    def ask(self, job="question"):
        self.jobs.put(job)
        assert self._done.acquire(timeout=30)

    def stop(self):
        self.jobs.put("stop")
        self._thread.join()


@pytest.mark.parametrize("kind", QUEUES)
@pytest.mark.parametrize("is_wrapped", [True, False])
def test_a_job_is_its_senders_or_nobodys(traced, kind, is_wrapped):
    jobs = QUEUES[kind]()
    with context(user_id="alice", conversation_id="a", tags={"tenant": "acme"}):
        service = Service(turnspan.agent(converse) if is_wrapped else converse, jobs)
        service.ask()
    with context(user_id="bob"):
        service.ask()
    service.ask()
    service.stop()

    runs = traced.final_spans().runs
    assert [(run.get("user.id"), run.get("react.tag.tenant")) for run in runs] == [
        ("alice", "acme"),
        ("bob", None),
        (None, None),
    ]
    assert [run.get("gen_ai.conversation.id") == "a" for run in runs] == [True, False, False]


def test_a_job_joins_its_senders_trace_while_the_starter_is_still_at_work(traced):
    tracer, jobs = trace.get_tracer("web", tracer_provider=traced.tracer_provider), queue.Queue()

    def trace_id():
        return trace.get_current_span().get_span_context().trace_id

    def as_bob():
        with tracer.start_as_current_span("bob's request", Context()), context(user_id="bob"):
            bobs.append(trace_id())
            service.ask()

    bobs = []
    with tracer.start_as_current_span("alice's request"), context(user_id="alice"):
        service = Service(turnspan.agent(lambda _: trace_id()), jobs)
        in_thread(as_bob).join()
    service.stop()
    assert (users(traced), service.outcomes) == (["bob"], bobs)


@pytest.mark.parametrize("kind", QUEUES)
def test_a_guard_goes_with_one_job_only(traced, kind):
    service = Service(lambda _: attempt(), QUEUES[kind]())
    guarded(service.ask)()
    service.ask()
    service.stop()
    assert service.outcomes == ["refused", "ran"]


def test_a_guarded_helper_does_not_shed_its_guard_by_taking_a_job(traced):
    jobs = queue.Queue()
    service = guarded(lambda: Service(lambda _: attempt(), jobs))()
    with context(user_id="bob"):
        service.ask()
    service.stop()
    assert service.outcomes == ["refused"]


@pytest.mark.parametrize("take", [lambda jobs: jobs.get(), lambda jobs: asyncio.wait_for(jobs.get(), 30)])
@pytest.mark.parametrize("has_task_per_job", [False, True])
def test_a_task_works_for_each_sender(traced, take, has_task_per_job):
    outcomes = []

    async def handle():
        converse()
        outcomes.append(attempt())

    async def work(jobs):
        while await take(jobs):
            await (asyncio.create_task(handle()) if has_task_per_job else handle())
            jobs.task_done()

    async def send(jobs):
        await jobs.put("question")
        await jobs.join()

    async def main():
        jobs = asyncio.Queue()
        with context(user_id="alice"):
            worker = asyncio.create_task(work(jobs))
            await send(jobs)
        with context(user_id="bob"):
            await guarded(send)(jobs)
        await send(jobs)
        jobs.put_nowait(None)
        await worker

    asyncio.run(main())
    assert (users(traced), outcomes) == (["alice", "bob", None], ["ran", "refused", "ran"])


def test_a_job_that_outlasts_the_function_that_took_it_is_nobodys_and_not_silent(traced, caplog):
    class Indirect(Service):
        def _take(self):
            return super()._take()

    with context(user_id="alice"):
        service = Indirect(converse, queue.Queue())
    with context(user_id="bob"):
        guarded(service.ask)()
    service.stop()

    assert users(traced) == ["bob", None]
    assert "allow cannot be enforced" in caplog.text


def test_a_batch_of_several_users_jobs_is_nobodys(traced):
    jobs = queue.Queue()
    for user in ("alice", "bob", "bob"):
        with context(user_id=user):
            jobs.put(user)

    def work():
        while not jobs.empty():
            jobs.get_nowait()
        converse()

    in_thread(work).join()
    assert users(traced) == [None]


def test_a_result_does_not_change_who_collects_it(traced, caplog):
    results = queue.Queue()

    def work():
        with context(user_id="alice"):
            guarded(results.put)("a token")

    in_thread(work)
    assert (results.get(timeout=30), attempt()) == ("a token", "ran")
    assert "cannot be enforced" not in caplog.text


@pytest.mark.parametrize("kind", [queue.Queue, queue.LifoQueue])
def test_a_borrowed_connection_brings_nothing_of_its_last_user(traced, kind):
    pool = kind()
    pool.put(type("Connection", (), {})())

    def borrow():
        connection = pool.get()
        converse()
        pool.put(connection)

    with context(user_id="alice"):
        borrow()
    in_thread(borrow).join()
    with context(user_id="bob"):
        in_thread(borrow).join()
    assert users(traced) == ["alice", None, "bob"]


def test_the_program_sees_the_same_queue(traced):
    jobs, items = queue.Queue(2), [object(), object()]
    with context(user_id="alice"):
        for item in items:
            jobs.put(item=item)
        with pytest.raises(queue.Full):
            jobs.put_nowait(items[0])
        assert copy.deepcopy(asyncio.Queue(3)).maxsize == 3
    assert list(jobs.queue) == [jobs.get(), jobs.get(timeout=30)] == items
    assert asyncio.iscoroutinefunction(asyncio.Queue().get)


@pytest.mark.parametrize("is_wrapped", [True, False])
def test_a_worker_with_an_unknown_channel_is_nobodys_once_its_starter_has_left(traced, caplog, is_wrapped):
    jobs, ready, done = collections.deque(), threading.Semaphore(0), threading.Semaphore(0)

    def work():
        for _ in range(3):
            ready.acquire()
            jobs.popleft()()
            done.release()

    def ask():
        jobs.append(turnspan.agent(converse) if is_wrapped else converse)
        ready.release()
        assert done.acquire(timeout=30)

    with context(user_id="alice"):
        in_thread(work)
        ask()
    with context(user_id="bob"):
        ask()
        ask()
    assert users(traced) == ["alice", None, None]
    assert "outlived the context" in caplog.text


def test_helpers_and_jobs_stay_their_users(traced):
    over = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        with context(user_id="alice"):
            in_thread(lambda: [converse(), converse()]).join()
            late = in_thread(lambda: over.wait(30) and converse())
            pool.submit(lambda: [late.join(), converse(), converse()])
        over.set()
    assert users(traced) == ["alice"] * 5


def test_a_helper_that_outlives_an_unrecorded_block_stays_unrecorded(traced):
    over = threading.Event()
    with context(user_id="alice", trace=False):
        late = in_thread(lambda: over.wait(30) and [turnspan.agent(converse)(), converse()])
    over.set()
    late.join()
    assert users(traced) == []


@pytest.mark.parametrize("inner", [["write"], lambda: ["read", "write"]])
def test_a_nested_agent_has_no_permission_that_its_caller_lacks(traced, inner):
    write = turnspan.tool(lambda: "ran", name="write", requires=["write"])
    helper = turnspan.agent(lambda: write(), permissions=inner)
    guard = Guard(enforce_permissions=True)

    assert turnspan.agent(lambda: helper(), permissions=["read", "write"], guard=guard)() == "ran"
    with pytest.raises(Blocked, match="requires write"):
        turnspan.agent(lambda: helper(), permissions=["read"], guard=guard)()
