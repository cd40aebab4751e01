"""Locks that a forked child never inherits in a held state.

The thread that held a lock does not exist in the child, so nothing would ever release it.
"""

import os
import threading
import weakref
from typing import Any

_living: "weakref.WeakSet[Lock]" = weakref.WeakSet()


class Lock:
    """A `threading.Lock` that is free in a forked child."""

    __slots__ = ("__weakref__", "_inner", "_was_renewed")

    def __init__(self) -> None:
        self._inner = self._make()
        self._was_renewed = False
        _living.add(self)

    @staticmethod
    def _make() -> Any:
        return threading.Lock()

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        """Take the lock. False if it could not be had at once, or within `timeout` seconds."""
        taken: bool = self._inner.acquire(blocking, timeout)
        return taken

    def release(self) -> None:
        """Give the lock back."""
        try:
            self._inner.release()
        except RuntimeError:
            if not self._was_renewed:  # otherwise, the caller took it before the fork
                raise

    def __enter__(self) -> None:
        self._inner.acquire()

    def __exit__(self, *_: object) -> None:
        self.release()

    def _renew_if_held(self) -> None:
        if self._inner.acquire(False):
            self._inner.release()
        else:
            self._inner, self._was_renewed = self._make(), True


class RLock(Lock):
    """A `threading.RLock` that is free in a forked child, unless the thread that forked holds it."""

    __slots__ = ()

    @staticmethod
    def _make() -> Any:
        return threading.RLock()


def _renew_held_locks() -> None:
    for lock in list(_living):
        lock._renew_if_held()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_held_locks)
