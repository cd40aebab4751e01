"""Finding the program's own functions behind a tool, and stopping them from running."""

import functools
import gc
import inspect
import sysconfig
from collections.abc import Callable, Hashable, Iterator, Mapping, Set
from pathlib import Path
from types import CodeType, FunctionType, MethodType
from typing import Any, NoReturn

_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    str(Path(__file__).parents[2]),
    "<frozen",
)
_PLACEHOLDER = "the tripwire"


def functions_behind(tool: Any) -> Iterator[FunctionType]:
    """Yield the Python functions that a call of `tool` enters, through decorators, methods and partials."""
    seen = set()
    while callable(tool := getattr(tool, "__func__", tool)) and id(tool) not in seen:
        seen.add(id(tool))
        if type(tool) is FunctionType:
            yield tool
        if isinstance(tool, functools.partial):
            tool = tool.func
        elif hasattr(tool, "__wrapped__") or inspect.isroutine(tool):
            tool = getattr(tool, "__wrapped__", None)
        else:
            tool = type(tool).__call__


def functions_named(name: str) -> list[FunctionType]:
    """Return the functions of this name that the program has now, less those of installed packages."""
    folded = name.casefold()
    return [
        each
        for each in gc.get_objects()
        if type(each) is FunctionType
        and each.__name__.casefold() == folded
        and not each.__code__.co_filename.startswith(_LIBRARIES)
    ]


def program_has(name: str) -> bool:
    """Whether the program has a function of this name, or a dict that holds one under it."""
    return bool(functions_named(name)) or any(
        type(each) is dict and callable(each.get(name)) and not ("__name__" in each or "__module__" in each)
        for each in gc.get_objects()
    )


def functions_in_registries(names: Set[str]) -> dict[FunctionType, str]:
    """Return the program's own functions that a dict holds under one of these names, each with its name."""
    return {
        function: name
        for each in gc.get_objects()
        if type(each) is dict and not ("__name__" in each or "__module__" in each)
        for name in each.keys() & names
        if type(tool := each.get(name)) in (FunctionType, MethodType, functools.partial)
        for function in functions_behind(tool)
        if not function.__code__.co_filename.startswith(_LIBRARIES)
    }


class Tripwires:
    """Swaps the bodies of functions for one that calls `on_trip` with a tool's name.

    The function object itself is changed, so this holds whoever has a reference to it, in any thread.
    """

    def __init__(self, on_trip: Callable[[str], NoReturn]) -> None:
        self._on_trip = on_trip
        self._wanted: dict[Hashable, Mapping[FunctionType, str]] = {}
        self._originals: dict[FunctionType, CodeType] = {}

    def set(self, owner: Hashable, functions: Mapping[FunctionType, str]) -> None:
        """Replace the functions that `owner` wants stopped. Each comes with its tool's name."""
        self._wanted[owner] = functions
        wanted = {function: name for each in self._wanted.values() for function, name in each.items()}
        for function in self._originals.keys() - wanted.keys():
            function.__code__ = self._originals.pop(function)
        for function in wanted.keys() - self._originals.keys():
            self._originals[function] = function.__code__
            function.__code__ = _calling(functools.partial(self._on_trip, wanted[function]), function)

    def remove_all(self) -> None:
        self._wanted.clear()
        self.set(None, {})


def _calling(callback: Callable[[], NoReturn], function: FunctionType) -> CodeType:
    """Compile a body that only calls `callback`, with the function's parameters, closure and kind."""
    code = function.__code__
    declared = inspect.signature(FunctionType(code, {}, closure=function.__closure__))
    is_async = code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR)
    yields = code.co_flags & (inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR)
    closure = ", ".join(code.co_freevars)
    source = (
        f"def outer({closure}):\n"
        f"    {'async ' if is_async else ''}def body{declared}:\n"
        f"        ({_PLACEHOLDER!r}).__call__()\n"
        f"        {'yield' if yields else 'return'} [{closure}]\n"
    )
    body = _inner_code(_inner_code(compile(source, code.co_filename, "exec")))
    return body.replace(
        co_consts=tuple(callback if each == _PLACEHOLDER else each for each in body.co_consts),
        co_name=code.co_name,
        co_firstlineno=code.co_firstlineno,
    )


def _inner_code(code: CodeType) -> CodeType:
    return next(each for each in code.co_consts if type(each) is CodeType)
