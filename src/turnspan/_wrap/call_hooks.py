"""Opening and closing something around a call, whatever kind of function it is."""

import functools
import inspect
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import TYPE_CHECKING, Any

from turnspan._base.async_generators import first_step
from turnspan._base.errors import Blocked
from turnspan._base.faults import contained, report
from turnspan._base.steps import Steps, run_steps, run_steps_async
from turnspan._runs import scope
from turnspan._runs.scope import Activation

if TYPE_CHECKING:
    from turnspan._runs.runtime import Runtime


class CallHooks:
    """What is done round one call of a wrapped agent, tool or `llm` function."""

    runtime: "Runtime"
    activation: Activation
    intercepts = False  # whether `steps` does more than run the function
    deferred: str | None = None  # the kind of coroutine or generator that the function returned

    def steps(self, body: Callable[[], Any], *, is_async: bool) -> Steps:
        """Run the function. These may raise, or give another result, without running `body`."""
        return (yield body)

    def call(self, body: Callable[[], Any]) -> Any:
        return run_steps(self.steps(body, is_async=False))

    async def call_async(self, body: Callable[[], Awaitable[Any]]) -> Any:
        return await run_steps_async(self.steps(body, is_async=True))

    def follow(self, result: Any) -> Any:
        """What to return in place of a result, which may hold work that is still to be run."""
        return result

    def check(self, result: Any) -> Any:
        """A `Check` of the result, if there is one to make."""

    def take(self, item: Any) -> None:
        """See an item that the generator gives."""

    def holds_back(self) -> bool:
        """Whether that item, and all after it, must be kept from the program until the call has finished."""
        return False

    def finish(self, result: Any) -> None:
        """The function has returned."""
        raise NotImplementedError

    def fail(self, error: BaseException) -> None:
        """The function has raised, or was closed early."""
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


def _fail(hooks: CallHooks, error: BaseException) -> None:
    hooks.runtime.runs.reaper.run_outside_gc(functools.partial(hooks.fail, error))


def _finish(hooks: CallHooks, result: Any) -> None:
    try:
        hooks.finish(result)
    except Blocked:
        raise
    except Exception as error:
        report("ending a span", error)


def abandon(hooks: CallHooks) -> None:
    """End a call whose result will not be read any further."""
    _fail(hooks, GeneratorExit())


def keep_open(hooks: CallHooks, result: Any) -> Any:
    """Wrap a result that is itself still to be run, so that the call stays open until it has."""
    hooks.intercepts, hooks.deferred = False, hooks.deferred or type(result).__name__
    outer = _drive(result, _Held(result), lambda: hooks)
    # If it is dropped unstarted, no code of it ever runs.
    weakref.finalize(outer, abandon, hooks).atexit = False
    return outer


def _checked(hooks: CallHooks, result: Any) -> None:
    if (check := hooks.check(result)) is not None:
        from turnspan._runs.enforcing.enforcement import enforce

        with Activation(scope.for_answer_check(), hooks.activation.context):
            enforce(check)


async def _checked_async(hooks: CallHooks, result: Any) -> None:
    if (check := hooks.check(result)) is not None:
        from turnspan._runs.enforcing.enforcement import enforce_async

        with Activation(scope.for_answer_check(), hooks.activation.context):
            await enforce_async(check)


DEFERRED = (CoroutineType, GeneratorType, AsyncGeneratorType)


def call_plain(begin: Begin, function: Any, args: Any, kwargs: Any) -> Any:
    """Call an ordinary function inside the hooks that `begin` opens."""
    hooks = _open(begin)
    if hooks is None:
        return function(*args, **kwargs)
    try:
        with hooks.activation:
            if hooks.intercepts:
                result = hooks.call(functools.partial(function, *args, **kwargs))
            else:
                result = function(*args, **kwargs)
        if type(result) in DEFERRED:
            return keep_open(hooks, result)
        returned = hooks.follow(result)
        _checked(hooks, result)
    except BaseException as error:
        _fail(hooks, error)
        raise
    _finish(hooks, result)
    return returned


def call_deferred(begin: Begin, function: Any, args: Any, kwargs: Any) -> Any:
    """Call a coroutine or generator function. Nothing opens until its result is first run."""
    try:
        inner = function(*args, **kwargs)
    except TypeError as error:
        return _call_with_wrong_arguments(begin, function, error)
    if type(inner) not in DEFERRED:
        return call_plain(begin, lambda: inner, (), {})
    if type(inner) is not CoroutineType:
        # A generator belongs where it was made, not wherever it is first read.
        begin = functools.partial(_within, Activation(here := scope.in_force(), here.trace_context()), begin)
    return _drive(inner, _Held(inner), begin)


def _within(activation: Activation, begin: Begin) -> CallHooks | None:
    with activation:
        return begin()


def _call_with_wrong_arguments(begin: Begin, function: Any, error: TypeError) -> Any:
    """Trace a call whose arguments do not fit. It raises at once, unless a guard answers for it."""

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
    hooks = _open(begin)
    if hooks is None:
        return await held.inner
    try:
        with hooks.activation:
            result = await (hooks.call_async(lambda: held.inner) if hooks.intercepts else held.inner)
        held.close()  # a guard or a replay may have answered in its place
        if type(result) in DEFERRED:
            return keep_open(hooks, result)
        returned = hooks.follow(result)
        await _checked_async(hooks, result)
    except BaseException as error:
        held.close()  # the traceback puts it in a cycle, where it might be collected first
        _fail(hooks, error)
        raise
    _finish(hooks, result)
    return returned


def _items(substitute: Any) -> Generator[Any, Any, None]:
    """What a generator gives when a guard or a replay answers in its place."""
    for item in [substitute] if type(substitute) is str else substitute or ():  # noqa: UP028 - it is sent to
        yield item


async def _items_async(substitute: Any) -> AsyncGenerator[Any, Any]:
    for item in _items(substitute):
        yield item


def _take(hooks: CallHooks, item: Any) -> None:
    with contained("reading a generator's item"):
        hooks.take(item)


def _iterate(inner: Generator[Any, Any, Any], begin: Begin) -> Generator[Any, Any, Any]:
    hooks = _open(begin)
    if hooks is None:
        return (yield from inner)
    held = []
    try:
        if hooks.intercepts:
            with hooks.activation:
                given = hooks.call(lambda: inner)
            inner = inner if given is inner else _items(given)
        resume: Callable[[Any], Any] = inner.send
        value = None
        while True:
            try:
                with hooks.activation:
                    item = resume(value)
            except StopIteration as stop:
                result = stop.value
                break
            _take(hooks, item)
            if hooks.holds_back():
                held.append(item)
                resume, value = inner.send, None
                continue
            try:
                resume, value = inner.send, (yield item)
            except GeneratorExit:
                with hooks.activation:
                    inner.close()
                raise
            except BaseException as thrown:
                resume, value = inner.throw, thrown
        _checked(hooks, result)
    except BaseException as error:
        _fail(hooks, error)
        raise
    _finish(hooks, result)
    yield from _items(held)
    return result


async def _iterate_async(inner: AsyncGenerator[Any, Any], begin: Begin) -> AsyncGenerator[Any, Any]:
    hooks = _open(begin) or _Untraced()
    held = []
    try:
        if hooks.intercepts:
            with hooks.activation:
                given = await hooks.call_async(lambda: _ready(inner))
            inner = inner if given is inner else _items_async(given)
        step = first_step(inner)
        while True:
            try:
                with hooks.activation:
                    item = await step
            except StopAsyncIteration:
                break
            _take(hooks, item)
            if hooks.holds_back():
                held.append(item)
                step = inner.asend(None)
                continue
            try:
                step = inner.asend((yield item))
            except GeneratorExit:
                with hooks.activation:
                    await inner.aclose()
                raise
            except BaseException as thrown:
                step = inner.athrow(thrown)
        await _checked_async(hooks, None)
    except BaseException as error:
        if not isinstance(hooks, _Untraced):
            _fail(hooks, error)
        raise
    _finish(hooks, None)
    for item in held:
        yield item


class _Untraced(CallHooks):
    """Hooks that do nothing, for an async generator, which has no `yield from` with which to step aside."""

    def __init__(self) -> None:
        self.activation = Activation(here := scope.in_force(), here.trace_context())

    def finish(self, result: Any) -> None:
        """There is no span to end."""
