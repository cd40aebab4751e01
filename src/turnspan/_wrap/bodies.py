"""Stand-ins for the body of a streamed response, which read it inside the call that returned it."""

from collections.abc import AsyncGenerator, Generator
from types import AsyncGeneratorType, GeneratorType
from typing import Any

from turnspan._base.async_generators import first_step
from turnspan._wrap.call_hooks import CallHooks, abandon, keep_open


class _StandIn:
    """What the two kinds of body share. Whatever else the original offers is still there."""

    def __init__(self, hooks: CallHooks, source: Any, items: Any) -> None:
        self._source, self._hooks, self._items = source, hooks, keep_open(hooks, items)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_source"), name)


class Body(_StandIn):
    """An iterator over any iterable. Unlike a generator, it passes `close` on even if it was never read."""

    def __init__(self, hooks: CallHooks, source: Any) -> None:
        super().__init__(hooks, source, _each(source))
        self._has_raised = False

    def __iter__(self) -> "Body":
        return self

    def __next__(self) -> Any:
        if self._has_raised and hasattr(self._source, "__next__"):  # a `map` may go on after an error
            with self._hooks.activation:
                return next(self._source)
        try:
            return next(self._items)
        except Exception:
            self._has_raised = True
            raise

    def close(self) -> None:
        """Close the original, and end the call."""
        try:
            if hasattr(self._source, "close"):
                with self._hooks.activation:
                    self._source.close()
        finally:
            self._items.close()
            abandon(self._hooks)


class AsyncBody(_StandIn):
    """The same, for any async iterable."""

    def __init__(self, hooks: CallHooks, source: Any) -> None:
        super().__init__(hooks, source, _each_async(source))

    def __aiter__(self) -> "AsyncBody":
        return self

    def __anext__(self) -> Any:
        return self._items.__anext__()

    async def aclose(self) -> None:
        """Close the original, and end the call."""
        try:
            if hasattr(self._source, "aclose"):
                with self._hooks.activation:
                    await self._source.aclose()
        finally:
            await self._items.aclose()
            abandon(self._hooks)


def _each(source: Any) -> Generator[Any, None, None]:
    iterator = iter(source)
    try:
        for item in iterator:  # noqa: UP028 - that would close a file too
            yield item
    finally:
        if type(iterator) is GeneratorType:
            iterator.close()


async def _each_async(source: Any) -> AsyncGenerator[Any, None]:
    iterator = aiter(source)
    is_generator = type(iterator) is AsyncGeneratorType
    try:
        step = first_step(iterator) if is_generator else anext(iterator)
        while True:
            try:
                item = await step
            except StopAsyncIteration:
                return
            yield item
            step = anext(iterator)
    finally:
        if is_generator:
            await iterator.aclose()
