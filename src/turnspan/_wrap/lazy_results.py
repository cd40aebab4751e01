"""Finding the work that is still to be run in what an agent returns."""

import io
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from turnspan._wrap.bodies import Body
from turnspan._wrap.call_hooks import DEFERRED, CallHooks, keep_open
from turnspan._wrap.returned_streams import is_iterator

OpenBody = Callable[[], CallHooks]
# Added by integrations. Each returns whether it knows this kind of result, and has followed its lazy parts.
followers: list[Callable[[Any, OpenBody], bool]] = []

_MOST_ITEMS_SEARCHED = 100
_DEEPEST_SEARCH = 3

# How to make an iterator of each type that gives just the items of another.
_SAME_TYPE: dict[type, Callable[[Iterator[Any]], Any]] = {
    map: lambda items: map(lambda item: item, items),  # noqa: C417 - it must be a map
    filter: lambda items: filter(lambda _: True, items),
    itertools.chain: itertools.chain,
    itertools.islice: lambda items: itertools.islice(items, None),
    itertools.starmap: lambda items: itertools.starmap(lambda item: item, zip(items)),  # noqa: RUF058
    itertools.takewhile: lambda items: itertools.takewhile(lambda _: True, items),
    itertools.dropwhile: lambda items: itertools.dropwhile(lambda _: False, items),
    itertools.filterfalse: lambda items: itertools.filterfalse(lambda _: False, items),
    itertools.accumulate: lambda items: itertools.accumulate(items, lambda _, item: item),
}


def follow(result: Any, open_body: OpenBody, passed_over: list[Any]) -> Any:
    """The result, with each lazy part run in hooks from `open_body`. The other parts join `passed_over`."""
    kind = type(result)
    if kind in DEFERRED:
        return keep_open(open_body(), result)
    if kind in _SAME_TYPE:
        return _SAME_TYPE[kind](Body(open_body(), result))
    if kind is tuple or (issubclass(kind, tuple) and hasattr(kind, "_make")):
        parts = [follow(part, open_body, passed_over) for part in result]
        if any(new is not old for new, old in zip(parts, result, strict=True)):
            return tuple.__new__(kind, parts)
    elif not any(follower(result, open_body) for follower in followers):
        passed_over.append(result)
    return result


def holds_lazy_work(value: Any, depth: int = _DEEPEST_SEARCH) -> bool:
    """Whether this is, or holds near its surface, an iterator that may run code of the program's."""
    kind = type(value)
    if is_iterator(value):
        # The iterators of lists and the like know their length, and only give what is there already.
        return not (issubclass(kind, io.IOBase) or hasattr(kind, "__length_hint__"))
    if depth == 0:
        return False
    if issubclass(kind, list | tuple):
        parts = value
    elif issubclass(kind, dict):
        parts = value.values()
    else:
        attributes = getattr(value, "__dict__", {}) if depth == _DEEPEST_SEARCH else {}
        parts = [part for name, part in attributes.items() if name[:1] != "_" or _is_iterable(kind)]
    return any(holds_lazy_work(part, depth - 1) for part in itertools.islice(parts, _MOST_ITEMS_SEARCHED))


def _is_iterable(kind: type) -> bool:
    return hasattr(kind, "__iter__") or hasattr(kind, "__aiter__")
