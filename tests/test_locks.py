"""A forked child never waits for a lock that a thread of its parent held."""

import contextlib
import os
import signal
import threading

import pytest
from support.loops import ask
from support.model import Model

import turnspan
from turnspan._base import locks as _locks
from turnspan._process import lifecycle
from turnspan._runs import active

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")


@contextlib.contextmanager
def held_by_another_thread(locks):
    held, done = threading.Event(), threading.Event()

    def hold():
        with contextlib.ExitStack() as stack:
            for lock in locks:
                stack.enter_context(lock)
            held.set()
            done.wait()

    thread = threading.Thread(target=hold)
    thread.start()
    held.wait()
    try:
        yield
    finally:
        done.set()
        thread.join()


def passes_in_a_child(check):
    if (pid := os.fork()) == 0:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(20)
        passed = False
        try:
            passed = check()
        finally:
            os._exit(0 if passed else 1)
    return os.waitpid(pid, 0)[1] == 0


@pytest.mark.parametrize("kind", [_locks.Lock, _locks.RLock])
def test_a_lock_is_free_in_the_child_and_still_held_in_the_parent(kind):
    lock = kind()
    with held_by_another_thread([lock]):
        assert passes_in_a_child(lambda: lock.acquire(blocking=False))
        assert not lock.acquire(blocking=False)


@pytest.mark.parametrize("kind", [_locks.Lock, _locks.RLock])
def test_the_thread_that_forked_may_release_what_it_held(kind):
    lock = kind()
    with lock:
        assert passes_in_a_child(lambda: lock.release() or lock.acquire(blocking=False))


def test_a_child_traces_and_stays_guarded_though_every_lock_was_held(traced, tmp_path):
    turnspan.instrument(journal=tmp_path / "journal", console=True)
    search, refund = turnspan.tool(lambda: "found", name="search"), turnspan.tool(lambda: "", name="refund")
    guard = turnspan.Guard(allow=["search"], rate_limit=(9, 60), on_block="return")

    @turnspan.agent(name="child")
    def work():
        ask(Model("Done.").client(), "Hello")
        return search() == "found" and "refused" in refund()

    @turnspan.agent(guard=guard)
    def solve():
        assert work() and turnspan.flush()
        destinations = active.runtime.destinations
        queues = [destinations._journal, *destinations._defaults._deliveries]
        locks = list(_locks._living)
        assert {lifecycle._lock, *(queue._changed for queue in queues)} <= set(locks)
        with held_by_another_thread(locks):
            return passes_in_a_child(lambda: work() and turnspan.flush())

    assert solve()
