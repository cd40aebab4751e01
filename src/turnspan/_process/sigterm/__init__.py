"""Doing some last work where SIGTERM would kill the process, and then dying of it all the same.

Our handler stands in for the default action, and the program is shown `SIG_DFL` in its place. It only halts
the main thread. The work is done from a thread that `faulthandler` wakes through a pipe, because a main
thread that is in a C call runs no Python handler. If that call holds the GIL, `watchdog.py` ends the process.
"""

import ctypes
import faulthandler
import functools
import os
import signal
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from signal import SIG_DFL, SIGTERM
from types import FrameType, ModuleType
from typing import Any, NoReturn

from turnspan._base.faults import contained
from turnspan._base.gevent import native_thread_id
from turnspan._base.patching import Patches
from turnspan._base.threads import Thread, join_briefly, start_thread
from turnspan._process.sigterm.watchdog import Watchdog, is_possible

_LONGEST_SECONDS = 3
# Code that may hold a lock which the last work needs. The main thread is let out of it before it is halted.
_LOCKING_CODE = (
    "opentelemetry.sdk.",
    "turnspan._base.locks",
    "turnspan._checks",
    "turnspan._deliver",
    "turnspan._integrations.last_chances",
    "turnspan._process.lifecycle",
    "turnspan._record",
    "turnspan._runs",
    "turnspan._turns",
    "turnspan._wrap.manual",
)

# Python's C API sees handlers that `signal` does not, and works on any thread.
_native_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_set_native_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(
    ("PyOS_setsig", ctypes.pythonapi)
)
_python_handler, _set_python_handler = signal.getsignal, signal.signal
# The modules that hold neither function. A later `instrument` searches one again only if it has grown.
_sizes_when_searched: weakref.WeakKeyDictionary[ModuleType, int] = weakref.WeakKeyDictionary()


class _StandIn:
    """This process's stand-in for the default action of SIGTERM."""

    def __init__(self) -> None:
        self.last_work: Callable[[], None] | None = None  # none unless it is installed
        self._armed_handler: int | None = None
        self._pipe: tuple[int, int] | None = None
        self._watcher: Thread | None = None
        self._watchdog: Watchdog | None = None
        self._dying_process: int | None = None  # an id, since a forked child lives on
        self._forking: set[int] = set()  # the threads in which we have blocked the signal

    @property
    def is_dying(self) -> bool:
        """Whether the signal has come."""
        return os.getpid() == self._dying_process

    def arm(self) -> None:
        """Take the place of the default action, if that is in force and would kill the process."""
        native = _native_handler(SIGTERM)
        lacks_handler = native == self._armed_handler and _python_handler(SIGTERM) is not _handle
        if self.last_work is None or not (native is None or lacks_handler) or os.getpid() == 1:
            return
        with contained("handling SIGTERM"):
            try:
                _set_python_handler(SIGTERM, _handle)
                self._forget_faulthandler()
            except ValueError:  # only the main thread may, which until then will not be halted
                if native is not None:
                    return
            if self._pipe is None:
                pipe = os.pipe()
                os.set_blocking(pipe[1], False)
                self._watchdog = watchdog = Watchdog(pipe[0]) if is_possible() else None
                self._watcher = start_thread("sigterm", functools.partial(self._watch, pipe, watchdog))
                self._pipe = pipe  # last, since `on_signal` may interrupt this, and needs a reader
            halts = _python_handler(SIGTERM) is _handle
            faulthandler.register(SIGTERM, self._pipe[1], all_threads=False, chain=halts)
            self._armed_handler = _native_handler(SIGTERM)

    def disarm(self) -> None:
        """Put the default action back, unless the program has a handler of its own."""
        if self._armed_handler is not None and _native_handler(SIGTERM) == self._armed_handler:
            self._armed_handler = None
            faulthandler.unregister(SIGTERM)
            try:
                _set_python_handler(SIGTERM, SIG_DFL)
            except ValueError:
                _set_native_handler(SIGTERM, None)

    def set_handler(self, handler: Any, set_signal: Callable[[int, Any], Any]) -> Any:
        """Do the program's `signal.signal(SIGTERM, handler)`."""
        previous = set_signal(SIGTERM, _as_shown(handler))
        self._forget_faulthandler()
        self.arm()
        return previous

    def _forget_faulthandler(self) -> None:
        """Undo our `faulthandler.register`. That puts an older handler back, so the new one is set again."""
        if self._armed_handler is not None:
            self._armed_handler, handler = None, _python_handler(SIGTERM)
            faulthandler.unregister(SIGTERM)
            _set_python_handler(SIGTERM, handler)

    def remove(self) -> None:
        """Disarm for good, and end the thread."""
        self.disarm()
        self.last_work = None
        pipe, self._pipe = self._pipe, None
        if pipe is not None:
            if self._watchdog is not None:
                self._watchdog.call_off()
            os.write(pipe[1], b"..")  # one for each thread. The watcher closes the pipe.
            join_briefly(self._watcher)

    def _watch(self, pipe: tuple[int, int], watchdog: Watchdog | None) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        heard = b""
        with suppress(OSError):
            heard = os.read(pipe[0], 1)
        if not heard:  # the program has closed every descriptor, as a daemon does, and may reuse ours
            if watchdog is not None:
                watchdog.call_off()
            if self._pipe is pipe:
                self._pipe = None
                if self._armed_handler == _native_handler(SIGTERM):
                    faulthandler.unregister(SIGTERM)
        elif heard != b".":
            if watchdog is not None:
                watchdog.allow(_LONGEST_SECONDS)
            self.die()
        else:
            if watchdog is not None:
                watchdog.join()
            os.close(pipe[0])
            os.close(pipe[1])

    def on_signal(self) -> None:
        """See that the last work is under way."""
        if self.is_dying:
            return
        self._dying_process = os.getpid()
        if self._pipe is None:
            try:
                start_thread("sigterm", self.die)
            except RuntimeError:
                _die_now()
        else:
            with suppress(OSError):  # it is full of what `faulthandler` wrote
                os.write(self._pipe[1], b"SIGTERM")

    def die(self) -> None:
        """Do the last work, and then die."""
        self._dying_process = os.getpid()
        try:
            if self.last_work is not None:
                self.last_work()
        finally:
            _die_now()

    def before_fork(self) -> None:
        """Hold the signal back, or one that is meant for the child would wake the parent's thread."""
        if self.last_work and SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, [SIGTERM]):
            self._forking.add(native_thread_id())

    def after_fork(self) -> None:
        """Undo `before_fork`."""
        if native_thread_id() in self._forking:
            self._forking.discard(native_thread_id())
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [SIGTERM])

    def after_fork_in_child(self) -> None:
        """Give a forked child a pipe and a thread of its own."""
        with contained("handling SIGTERM"):
            self.disarm()
            pipe, self._pipe = self._pipe, None
            for descriptor in pipe or ():
                os.close(descriptor)
            self.arm()
        self.after_fork()
        self._forking.clear()


_stand_in = _StandIn()


def install(last_work: Callable[[], None], patches: Patches) -> None:
    """Do `last_work` before SIGTERM kills the process, until `remove`."""
    if sys.platform == "win32":  # where it cannot be caught
        return
    _hook_forks()
    if _stand_in.last_work is None:
        _hide_handler(patches)
    _stand_in.last_work = last_work
    _stand_in.arm()


def remove() -> None:
    """Put the default action back. If the signal has come meanwhile, wait for it to take effect."""
    if _stand_in.is_dying:
        _halt()
    _stand_in.remove()


def before_run() -> None:
    """Halt a thread that starts a run too late for delivery. Otherwise, arm if that was not possible yet."""
    if _stand_in.is_dying:
        _halt()
    _stand_in.arm()


@functools.cache
def _hook_forks() -> None:
    os.register_at_fork(
        before=_stand_in.before_fork,
        after_in_parent=_stand_in.after_fork,
        after_in_child=_stand_in.after_fork_in_child,
    )


def _hide_handler(patches: Patches) -> None:
    """Patch `signal.signal` and `signal.getsignal`, also where a module has imported them by name."""
    set_signal, get_signal = signal.signal, signal.getsignal

    @functools.wraps(set_signal)
    def set_hiding(signalnum: int, handler: Any) -> Any:
        if signalnum != SIGTERM:
            return set_signal(signalnum, handler)
        return _as_shown(_stand_in.set_handler(handler, set_signal))

    @functools.wraps(get_signal)
    def get_hiding(signalnum: int) -> Any:
        return _as_shown(get_signal(signalnum))

    hiding = {id(set_signal): set_hiding, id(get_signal): get_hiding}
    for module in list(sys.modules.values()):
        if type(module) is not ModuleType or module.__name__ == __name__:  # a lazy one would load if asked
            continue
        if _sizes_when_searched.get(module) == len(variables := module.__dict__):
            continue
        # Nearly every module has neither function, and this finds that out without a loop in Python.
        if hiding.keys().isdisjoint(map(id, list(variables.values()))):
            _sizes_when_searched[module] = len(variables)
            continue
        for name, value in list(variables.items()):
            if id(value) in hiding:
                patches.replace(module, name, hiding[id(value)])


def _as_shown(handler: Any) -> Any:
    return SIG_DFL if handler is _handle else handler


def _handle(_signal: int, frame: FrameType | None) -> None:
    """Halt the main thread, as soon as it holds none of our locks."""
    if _python_handler(SIGTERM) is not _handle:  # the program's handler has chained to it
        return
    _stand_in.on_signal()
    if not _may_hold_lock(frame):
        _halt()
    sys.setprofile(_halt_when_free)


def _halt_when_free(frame: FrameType, event: str, _: object) -> None:
    if event == "return" and not _may_hold_lock(frame.f_back):
        _halt()


def _may_hold_lock(frame: FrameType | None) -> bool:
    while frame is not None:
        if str(frame.f_globals.get("__name__")).startswith(_LOCKING_CODE):
            return True
        frame = frame.f_back
    return False


def _halt() -> NoReturn:
    """Block this thread for good. Unlike a sleep, this lets no other greenlet or signal handler run."""
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    while True:
        signal.sigwait([SIGTERM])


def _die_now() -> None:
    _set_native_handler(SIGTERM, None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [SIGTERM])
    signal.raise_signal(SIGTERM)
