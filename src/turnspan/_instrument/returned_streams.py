"""Following an iterator that an `llm` function returns. The program keeps the very same object."""

import functools
import time
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from turnspan._faults import contained
from turnspan._loop.model_call import ModelCall
from turnspan._loop.scope import Activation
from turnspan._runtime import Runtime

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
        take: Callable[[Any], None],
        conclude: Callable[[BaseException | None], None],
        activation: Activation,
    ) -> None:
        """`activation` is the function's scope. The first step may send the request, so it runs in that."""
        self.step_scope: AbstractContextManager[None] = activation
        self._key, self._call, self._take, self._conclude = id(iterator), call, take, conclude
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

    def saw(self, item: Any) -> None:
        self.read_at, self.step_scope = time.monotonic(), _NO_SCOPE
        self._call.has_shown_actions = True
        with contained("reading a stream"):
            self._take(item)

    def stopped(self, error: BaseException) -> None:
        self._close(None if isinstance(error, StopIteration | StopAsyncIteration) else error)
        if self._call.refusal is not None:
            raise self._call.refusal from None

    def end(self) -> None:
        self._close(GeneratorExit())

    def _close(self, error: BaseException | None) -> None:
        self._dropped.detach()
        if _followers.get(self._key) is self:
            del _followers[self._key]
        if not self._call.ended:
            with contained("reading a reply"):
                self._conclude(error)


def _watched(original: Any) -> Any:
    @functools.wraps(original)
    def __next__(self: Any) -> Any:
        if (follower := _followers.get(id(self))) is None:
            return original(self)
        try:
            with follower.step_scope:
                item = original(self)
        except BaseException as error:
            follower.stopped(error)
            raise
        follower.saw(item)
        return item

    return __next__


def _watched_async(original: Any) -> Any:
    async def following(follower: Follower, step: Any) -> Any:
        try:
            with follower.step_scope:
                item = await step
        except BaseException as error:
            follower.stopped(error)
            raise
        follower.saw(item)
        return item

    @functools.wraps(original)
    def __anext__(self: Any) -> Any:
        follower = _followers.get(id(self))
        return original(self) if follower is None else following(follower, original(self))

    return __anext__
