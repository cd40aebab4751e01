"""What our threads and locks need to know of gevent, which may patch Python's at any time.

Ours are always the operating system's, so they behave the same before and after `monkey.patch_all`. Only a
greenlet's way of waiting for them differs: it must let the other greenlets run.
"""

import _thread
import sys
import time
from collections.abc import Callable
from typing import Any

_FIRST_PAUSE_SECONDS = 0.001
_LONGEST_PAUSE_SECONDS = 0.02


def _unpatched(name: str) -> Any:
    monkey = sys.modules.get("gevent.monkey")
    return getattr(_thread, name) if monkey is None else monkey.get_original("_thread", name)


native_lock: Callable[[], _thread.LockType] = _unpatched("allocate_lock")
native_rlock: Callable[[], Any] = _unpatched("RLock")
native_thread_id: Callable[[], int] = _unpatched("get_ident")
start_native_thread: Callable[..., int] = _unpatched("start_new_thread")

own_thread_ids: set[int] = set()  # no greenlet of the program runs on these


def yielding_greenlet() -> Any:
    """The running greenlet, if others wait for it to yield. None without gevent's patches, or in its hub."""
    if "gevent.monkey" not in sys.modules:
        return None
    is_patched = getattr(sys.modules["gevent.monkey"], "is_module_patched", None)  # it may be half imported
    if is_patched is None or not is_patched("socket") or native_thread_id() in own_thread_ids:
        return None
    greenlet = sys.modules["gevent"].getcurrent()
    return None if isinstance(greenlet, sys.modules["gevent.hub"].Hub) else greenlet


def sleep_without_yielding(seconds: float) -> None:
    """Sleep without letting other greenlets run, as a fork's handlers must."""
    with (lock := native_lock()):
        lock.acquire(timeout=seconds)


def main_hub() -> Any:
    """The hub that runs the program's greenlets, if the caller is one of those on the main thread."""
    hub = None if yielding_greenlet() is None else sys.modules["gevent"].get_hub()
    return hub if hub is not None and hub.main_hub else None


def poll(is_done: Callable[[], bool], timeout: float) -> bool:
    """Let other greenlets run until `is_done`. False after `timeout` seconds, unless that is negative."""
    deadline, pause = time.monotonic() + timeout, _FIRST_PAUSE_SECONDS
    while not is_done():
        if timeout >= 0 and time.monotonic() >= deadline:
            return False
        sys.modules["gevent"].sleep(pause)
        pause = min(pause * 2, _LONGEST_PAUSE_SECONDS)
    return True
