"""Killing the process after SIGTERM, even if a C call holds the GIL and so no Python code can run.

A thread waits for the signal, sleeps, and raises it again with the default action. It cannot return to Python
between those steps, so they are C functions that `makecontext` has chained together. That needs glibc.
"""

import ctypes
import os
import signal
from contextlib import suppress
from typing import Any

from turnspan._base.threads import join_briefly, start_thread

_FIRST_SECONDS = 1  # Python has this long to show that it can run
_FIRST_STEP_AFTER_SIGNAL = 3
_CONTEXT_BYTES, _STACK_BYTES = 8192, 65536


class _Context(ctypes.Structure):
    """A `ucontext_t`. Only its first fields are ours to set."""

    _fields_ = (
        ("flags", ctypes.c_ulong),
        ("next", ctypes.c_void_p),
        ("stack", ctypes.c_void_p),
        ("stack_flags", ctypes.c_int),
        ("stack_bytes", ctypes.c_size_t),
        ("rest", ctypes.c_char * _CONTEXT_BYTES),
    )


def is_possible() -> bool:
    """Whether the C library is one whose layout `_Context` describes."""
    with suppress(ValueError, OSError):
        return bool(os.confstr("CS_GNU_LIBC_VERSION")) and os.uname().machine in ("x86_64", "aarch64")
    return False


class Watchdog:
    """Kills the process with SIGTERM, a second after it has read a letter from a pipe."""

    def __init__(self, pipe: int) -> None:
        self._libc = libc = ctypes.CDLL(None)
        # A semaphore. The byte that is read becomes its count, so a pipe that is only closed kills nobody.
        self._heard = (ctypes.c_long * 4)()
        self._begun = (ctypes.c_long * 4)()  # another semaphore
        self._extra_time = (ctypes.c_long * 2)()  # a `timespec`
        self._no_signals = (ctypes.c_long * 16)()  # an empty `sigset_t`
        steps: list[tuple[Any, ...]] = [
            (libc.sem_post, ctypes.addressof(self._begun)),
            (libc.read, pipe, ctypes.addressof(self._heard), 1),
            (libc.sem_wait, ctypes.addressof(self._heard)),
            (libc.sleep, _FIRST_SECONDS),
            (libc.nanosleep, ctypes.addressof(self._extra_time), 0),
            (libc.signal, signal.SIGTERM, signal.SIG_DFL),
            (libc["raise"], signal.SIGTERM),
            (libc.sigprocmask, signal.SIG_SETMASK, ctypes.addressof(self._no_signals), 0),
        ]
        self._python, self._chain = _Context(), [_Context() for _ in steps]
        self._stacks = [ctypes.create_string_buffer(_STACK_BYTES) for _ in steps]
        # Each step runs under the signal mask that it was made under, and none may be interrupted.
        usual_mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            for index, following in enumerate([*self._chain[1:], self._python]):
                self._set_step(index, following, *steps[index])
            self._thread = start_thread("watchdog", self._run)
            libc.sem_wait(self._begun)  # the thread needs the GIL to get that far
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, usual_mask)

    def allow(self, seconds: int) -> None:
        """Python can run, so give it this long after the signal."""
        self._extra_time[0] = seconds - _FIRST_SECONDS

    def call_off(self) -> None:
        """Have the thread end, without a kill, when the pipe is next written to or closed."""
        self._set_step(_FIRST_STEP_AFTER_SIGNAL, self._python, self._libc.getpid)
        self._libc.sem_post(self._heard)

    def join(self) -> None:
        """Wait for the thread, once it has been called off and woken."""
        join_briefly(self._thread)

    def _run(self) -> None:
        self._libc.swapcontext(ctypes.byref(self._python), ctypes.byref(self._chain[0]))

    def _set_step(self, index: int, following: _Context, function: Any, *arguments: int) -> None:
        context = self._chain[index]
        self._libc.getcontext(ctypes.byref(context))
        context.next = ctypes.addressof(following)
        context.stack, context.stack_bytes = ctypes.addressof(self._stacks[index]), _STACK_BYTES
        self._libc.makecontext(
            ctypes.byref(context), function, len(arguments), *map(ctypes.c_long, arguments)
        )
