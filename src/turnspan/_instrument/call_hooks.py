"""Opening and closing something around a call, whatever kind of function it is."""

import functools
import inspect
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import TYPE_CHECKING, Any

from opentelemetry import context as otel_context

from turnspan._asyncgen import first_step
from turnspan._errors import Blocked
from turnspan._faults import contained, report
from turnspan._loop import scope
from turnspan._loop.scope import Activation

if TYPE_CHECKING:
    from turnspan._runtime import Runtime


class CallHooks:
    """What surrounds one call of a wrapped function."""

    runtime: "Runtime"
    activation: Activation
    intercepts = False  # whether `call` has anything to do
    deferred: str | None = None  # the kind of coroutine or generator that the function returned

    def call(self, body: Callable[[], Any]) -> Any:
        """May raise, or give another result, without running `body`."""
        return body()

    async def call_async(self, body: Callable[[], Awaitable[Any]]) -> Any:
        return await body()

    def check(self, result: Any) -> Any:
        """A `Check` of the result, if there is one to make."""

    def take(self, item: Any) -> None:
        """Sees each item of a generator."""

    def finish(self, result: Any) -> None:
        raise NotImplementedError

    def fail(self, error: BaseException) -> None:
        raise NotImplementedError


Begin = Callable[[], CallHooks | None]


def _open(begin: Begin) -> CallHooks | None:
    try:
        return begin()
    except Blocked:
        raise
    except Exception as error:
        report("starting a span", error)
        return None


def _fail(bracket: CallHooks, error: BaseException) -> None:
    bracket.runtime.reaper.run_outside_gc(functools.partial(bracket.fail, error))


def _finish(bracket: CallHooks, result: Any) -> None:
    try:
        bracket.finish(result)
    except Blocked:
        raise
    except Exception as error:
        report("ending a span", error)


def _conclude(bracket: CallHooks, result: Any) -> Any:
    """A result that is itself still to be run keeps the bracket open."""
    bracket.intercepts, bracket.deferred = False, bracket.deferred or type(result).__name__
    outer = _drive(result, _Held(result), lambda: bracket)
    # If it is dropped unstarted, no code of it ever runs.
    weakref.finalize(outer, _fail, bracket, GeneratorExit()).atexit = False
    return outer


def _checked(bracket: CallHooks, result: Any) -> None:
    if (check := bracket.check(result)) is not None:
        from turnspan._loop.enforcement import enforce

        with Activation(scope.Scope(checking=True), bracket.activation.context):
            enforce(check)


async def _checked_async(bracket: CallHooks, result: Any) -> None:
    if (check := bracket.check(result)) is not None:
        from turnspan._loop.enforcement import enforce_async

        with Activation(scope.Scope(checking=True), bracket.activation.context):
            await enforce_async(check)


_DEFERRED = (CoroutineType, GeneratorType, AsyncGeneratorType)


def call_plain(begin: Begin, function: Any, args: Any, kwargs: Any) -> Any:
    bracket = _open(begin)
    if bracket is None:
        return function(*args, **kwargs)
    try:
        with bracket.activation:
            if bracket.intercepts:
                result = bracket.call(functools.partial(function, *args, **kwargs))
            else:
                result = function(*args, **kwargs)
        if type(result) in _DEFERRED:
            return _conclude(bracket, result)
        _checked(bracket, result)
    except BaseException as error:
        _fail(bracket, error)
        raise
    _finish(bracket, result)
    return result


def call_deferred(begin: Begin, function: Any, args: Any, kwargs: Any) -> Any:
    """For a coroutine or generator function: nothing opens until its result is first run."""
    try:
        inner = function(*args, **kwargs)
    except TypeError as error:
        return _call_misfit(begin, function, error)
    if type(inner) not in _DEFERRED:
        return call_plain(begin, lambda: inner, (), {})
    if type(inner) is not CoroutineType:
        # A generator belongs where it was made, not wherever it is first read.
        begin = functools.partial(_within, Activation(scope.current.get(), otel_context.get_current()), begin)
    return _drive(inner, _Held(inner), begin)


def _within(activation: Activation, begin: Begin) -> CallHooks | None:
    with activation:
        return begin()


def _call_misfit(begin: Begin, function: Any, error: TypeError) -> Any:
    """The arguments do not fit. That is raised at once, as without us, unless a guard answers for it."""

    def body() -> Any:
        raise error

    result = call_plain(begin, body, (), {})
    return _ready(result) if inspect.iscoroutinefunction(function) else iter([result])


async def _ready(value: Any) -> Any:
    return value


class _Held:
    """Closes a coroutine that never starts, so that only its wrapper is reported as never awaited."""

    __slots__ = ("inner",)

    def __init__(self, inner: Any) -> None:
        self.inner = inner

    def close(self) -> None:
        if (
            type(self.inner) is CoroutineType
            and inspect.getcoroutinestate(self.inner) == inspect.CORO_CREATED
        ):
            self.inner.close()

    __del__ = close


def _drive(inner: Any, held: _Held, begin: Begin) -> Any:
    outer: Any
    if type(inner) is CoroutineType:
        outer = _await(held, begin)
    else:
        outer = _iterate(inner, begin) if type(inner) is GeneratorType else _iterate_async(inner, begin)
    outer.__name__, outer.__qualname__ = inner.__name__, inner.__qualname__
    return outer


async def _await(held: _Held, begin: Begin) -> Any:
    bracket = _open(begin)
    if bracket is None:
        return await held.inner
    try:
        with bracket.activation:
            result = await (bracket.call_async(lambda: held.inner) if bracket.intercepts else held.inner)
        if type(result) in _DEFERRED:
            return _conclude(bracket, result)
        await _checked_async(bracket, result)
    except BaseException as error:
        held.close()  # the traceback puts it in a cycle, where it might be collected first
        _fail(bracket, error)
        raise
    _finish(bracket, result)
    return result


def _items(substitute: Any) -> Generator[Any, Any, None]:
    """What a generator gives when a guard or a replay answers in its place."""
    for item in [substitute] if type(substitute) is str else substitute or ():  # noqa: UP028 - it is sent to
        yield item


async def _items_async(substitute: Any) -> AsyncGenerator[Any, Any]:
    for item in _items(substitute):
        yield item


def _take(bracket: CallHooks, item: Any) -> None:
    with contained("reading a generator's item"):
        bracket.take(item)


def _iterate(inner: Generator[Any, Any, Any], begin: Begin) -> Generator[Any, Any, Any]:
    bracket = _open(begin)
    if bracket is None:
        return (yield from inner)
    try:
        if bracket.intercepts:
            with bracket.activation:
                given = bracket.call(lambda: inner)
            inner = inner if given is inner else _items(given)
        resume: Callable[[Any], Any] = inner.send
        value = None
        while True:
            try:
                with bracket.activation:
                    item = resume(value)
            except StopIteration as stop:
                result = stop.value
                break
            _take(bracket, item)
            try:
                resume, value = inner.send, (yield item)
            except GeneratorExit:
                with bracket.activation:
                    inner.close()
                raise
            except BaseException as thrown:
                resume, value = inner.throw, thrown
        _checked(bracket, result)
    except BaseException as error:
        _fail(bracket, error)
        raise
    _finish(bracket, result)
    return result


async def _iterate_async(inner: AsyncGenerator[Any, Any], begin: Begin) -> AsyncGenerator[Any, Any]:
    bracket = _open(begin) or _Untraced()
    try:
        if bracket.intercepts:
            with bracket.activation:
                given = await bracket.call_async(lambda: _ready(inner))
            inner = inner if given is inner else _items_async(given)
        step = first_step(inner)
        while True:
            try:
                with bracket.activation:
                    item = await step
            except StopAsyncIteration:
                break
            _take(bracket, item)
            try:
                step = inner.asend((yield item))
            except GeneratorExit:
                with bracket.activation:
                    await inner.aclose()
                raise
            except BaseException as thrown:
                step = inner.athrow(thrown)
        await _checked_async(bracket, None)
    except BaseException as error:
        if not isinstance(bracket, _Untraced):
            _fail(bracket, error)
        raise
    _finish(bracket, None)


class _Untraced(CallHooks):
    """An async generator has no `yield from` with which to step aside."""

    def __init__(self) -> None:
        self.activation = Activation(scope.current.get(), otel_context.get_current())

    def finish(self, result: Any) -> None:
        """There is no span to end."""
