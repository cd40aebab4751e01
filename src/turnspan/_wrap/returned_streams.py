"""Following an iterator that an `llm` function returns. The program keeps the very same object."""

import functools
import time
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from turnspan._base.faults import contained
from turnspan._runs.model_call import ModelCall
from turnspan._runs.runtime import Runtime
from turnspan._wrap.call_hooks import CallHooks

_followers: dict[int, "Follower"] = {}
_NO_SCOPE = nullcontext()
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


def is_iterator(result: Any) -> bool:
    """Whether the result is a sync or async iterator."""
    return hasattr(type(result), "__next__") or hasattr(type(result), "__anext__")


def can_follow(iterator: Any) -> bool:
    """Whether the iterator's class can be patched, and the iterator weakly referred to."""
    kind = type(iterator)
    return kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE and bool(kind.__weakrefoffset__)


class Follower:
    """Reads an iterator's items as the program does. To its run, it is an `OpenStream`."""

    paused_at = None

    def __init__(
        self,
        runtime: Runtime,
        iterator: Any,
        call: ModelCall,
        hooks: CallHooks,
        conclude: Callable[[BaseException | None], None],
    ) -> None:
        """The first step may send the request, so it runs in the function's scope, which `hooks` has."""
        self.step_scope: AbstractContextManager[None] = hooks.activation
        self.items: deque[Any] = deque()  # read, and not yet given to the program
        self._is_over = False
        self._key, self._call, self._hooks, self._conclude = id(iterator), call, hooks, conclude
        self.read_at, self.is_waiting = time.monotonic(), False
        kind = type(iterator)
        for name, watch in (("__next__", _watched), ("__anext__", _watched_async)):
            if hasattr(kind, name) and not hasattr(method := getattr(kind, name), "_turnspan_watches"):
                runtime.patches.replace(kind, name, watch(method))
                getattr(kind, name)._turnspan_watches = True
        _followers[self._key] = self
        self._dropped = weakref.finalize(iterator, runtime.runs.reaper.run_outside_gc, self.end)
        self._dropped.atexit = False
        call.keep_open(self)

    @property
    def must_read(self) -> bool:
        """Whether the iterator must give more before the program may have an item."""
        return not self._is_over and (not self.items or self._hooks.holds_back())

    def saw(self, item: Any) -> None:
        self.read_at, self.step_scope = time.monotonic(), _NO_SCOPE
        self.items.append(item)
        with contained("reading a stream"):
            self._hooks.take(item)

    def next_item(self) -> Any:
        item = self.items.popleft()
        if self._is_over and not self.items:
            self._forget()
        return item

    def stopped(self, error: BaseException) -> None:
        """The iterator has raised. This raises too, unless items that the guards have passed are left."""
        is_whole = isinstance(error, StopIteration | StopAsyncIteration)
        self._close(None if is_whole else error)
        if not (is_whole and self.items and self._call.refusal is None):
            self._forget()
            if self._call.refusal is not None:
                raise self._call.refusal from None
            raise error

    def end(self) -> None:
        self._forget()
        self._close(GeneratorExit())

    def _forget(self) -> None:
        self._dropped.detach()
        if _followers.get(self._key) is self:
            del _followers[self._key]

    def _close(self, error: BaseException | None) -> None:
        self._is_over = True
        if not self._call.ended:
            with contained("reading a reply", self._call.on_fault):
                self._conclude(error)


def _watched(original: Any) -> Any:
    @functools.wraps(original)
    def __next__(self: Any) -> Any:
        if (follower := _followers.get(id(self))) is None:
            return original(self)
        while follower.must_read:
            try:
                with follower.step_scope:
                    follower.saw(original(self))
            except BaseException as error:
                follower.stopped(error)
        return follower.next_item() if follower.items else original(self)

    return __next__


def _watched_async(original: Any) -> Any:
    async def following(follower: Follower, iterator: Any) -> Any:
        while follower.must_read:
            try:
                with follower.step_scope:
                    follower.saw(await original(iterator))
            except BaseException as error:
                follower.stopped(error)
        return follower.next_item() if follower.items else await original(iterator)

    @functools.wraps(original)
    def __anext__(self: Any) -> Any:
        follower = _followers.get(id(self))
        return original(self) if follower is None else following(follower, self)

    return __anext__
