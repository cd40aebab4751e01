"""Locks, conditions and events that survive a fork and gevent's patches. Use them, not `threading`'s.

In a forked child, the thread that held a lock does not exist, so nothing would ever release it.
"""

import os
import sys
import time
import weakref
from collections.abc import Callable
from threading import TIMEOUT_MAX
from typing import Any

from turnspan._base.gevent import native_lock, native_rlock, poll, yielding_greenlet

_living: "weakref.WeakSet[Lock]" = weakref.WeakSet()


def _wait_for(lock: Any, timeout: float) -> bool:
    """Take a native lock that is held. A greenlet yields meanwhile, since another may be the holder."""
    if yielding_greenlet() is None:
        return bool(lock.acquire(True, min(timeout, TIMEOUT_MAX)))
    return poll(lambda: lock.acquire(False), timeout)


class Lock:
    """Like `threading.Lock`, but free in a forked child."""

    __slots__ = ("__weakref__", "_inner", "_was_renewed")

    def __init__(self) -> None:
        self._make()
        self._was_renewed = False
        _living.add(self)

    def _make(self) -> None:
        self._inner: Any = native_lock()

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        """Take the lock. False if it could not be had at once, or within `timeout` seconds."""
        return self._inner.acquire(False) or (blocking and _wait_for(self._inner, timeout))

    def release(self, *_: object) -> None:
        """Give the lock back."""
        try:
            self._inner.release()
        except RuntimeError:
            if not self._was_renewed:  # otherwise, the caller took it before the fork
                raise

    __enter__, __exit__ = acquire, release

    def _renew_if_held(self) -> None:
        if self._inner.acquire(False):
            self._inner.release()
        else:
            self._make()
            self._was_renewed = True


class RLock(Lock):
    """Like `threading.RLock`, but free in a forked child, unless the thread that forked holds it."""

    __slots__ = ("_holders",)

    def _make(self) -> None:
        self._inner = native_rlock()
        self._holders: list[Any] = []  # the greenlet or None, for each time that it is held

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        if "gevent.monkey" in sys.modules and (greenlet := yielding_greenlet()) is not None:
            return poll(lambda: self._take_for(greenlet), timeout if blocking else 0)
        if taken := bool(self._inner.acquire(blocking, timeout)):
            self._holders.append(None)
        return taken

    def _take_for(self, greenlet: Any) -> bool:
        if not self._inner.acquire(False):
            return False
        # The native lock lets in every greenlet of the thread that holds it.
        if self._holders and self._holders[0] not in (None, greenlet):
            self._inner.release()
            return False
        self._holders.append(greenlet)
        return True

    def release(self, *_: object) -> None:
        if self._holders:
            self._holders.pop()
            self._inner.release()
        else:  # it was taken before a fork, or not at all
            super().release()

    __enter__, __exit__ = acquire, release


class Condition(RLock):
    """Like `threading.Condition`, with a re-entrant lock of its own."""

    __slots__ = ("_waiters",)

    def __init__(self) -> None:
        super().__init__()
        self._waiters: list[Any] = []

    def wait(self, timeout: float | None = None) -> bool:
        """Let go of the lock until `notify_all` is called. False if `timeout` seconds pass first."""
        waiter, depth = native_lock(), len(self._holders)
        waiter.acquire()
        self._waiters.append(waiter)
        for _ in range(depth):
            self.release()
        try:
            return _wait_for(waiter, -1 if timeout is None else max(timeout, 0))
        finally:
            for _ in range(depth):
                self.acquire()
            self._waiters = [other for other in self._waiters if other is not waiter]

    def wait_for(self, is_ready: Callable[[], object], timeout: float | None = None) -> bool:
        """Wait until `is_ready`. False if `timeout` seconds pass first."""
        deadline = time.monotonic() + (TIMEOUT_MAX if timeout is None else timeout)
        while not is_ready():
            if (seconds_left := deadline - time.monotonic()) <= 0:
                return False
            self.wait(seconds_left)
        return True

    def notify_all(self) -> None:
        """Wake all who wait. The caller holds the lock."""
        while self._waiters:
            self._waiters.pop().release()


class Event:
    """Like `threading.Event`, but it stays set."""

    __slots__ = ("_changed", "_is_set")

    def __init__(self) -> None:
        self._changed, self._is_set = Condition(), False

    def is_set(self) -> bool:
        return self._is_set

    def set(self) -> None:
        with self._changed:
            self._is_set = True
            self._changed.notify_all()

    def wait(self, timeout: float | None = None) -> bool:
        """Wait until it is set. False if `timeout` seconds pass first."""
        with self._changed:
            return self._changed.wait_for(self.is_set, timeout)


def _renew_held_locks() -> None:
    for lock in list(_living):
        lock._renew_if_held()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_held_locks)
