"""Reading a function's name, parameters and code."""

import functools
import inspect
import re
from collections.abc import Callable
from inspect import Parameter
from types import CodeType
from typing import Any

from turnspan._model.hashing import outline, sha256

_TOOL_NAME_PARAMETERS = (
    "name",
    "tool",
    "tool_name",
    "action",
    "action_name",
    "function_name",
    "fn_name",
    "func_name",
)
_ARGUMENTS_PARAMETER = re.compile(r"(?:\w+_)?(?:args?|arguments?|kwargs|params|parameters|inputs?|payload)")
_CALL_PARAMETERS = ("call", "tool_call", "tool_use", "function_call")
_DISPATCHING = re.compile(r"exec|dispatch|tool|invoke|^_*(?:act|step|run|call|handle)$|action|function")
_PLAIN_TYPES: dict[Any, tuple[type, ...]] = {
    kind: accepted
    for plain, accepted in {
        str: (str,),
        int: (int,),
        float: (int, float),
        bool: (bool,),
        list: (list, tuple),
        dict: (dict,),
    }.items()
    for kind in (plain, plain.__name__)
}


def name_of(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    name = getattr(function, "__name__", None) or getattr(function, "name", None)
    if name in ("__call__", "forward", "_run"):
        # Such a method says less than its class does.
        owner = getattr(function, "__qualname__", "").rpartition(".")[0].rpartition(".")[2]
        name = owner if owner.isidentifier() else name
    return name if isinstance(name, str) else type(function).__name__


def code_version(function: Any) -> str | None:
    """A hash that moving the function or editing its comments leaves alone."""
    while isinstance(function, functools.partial):
        function = function.func
    target = inspect.unwrap(getattr(function, "__func__", function))
    code = getattr(target, "__code__", None) or getattr(type(target).__call__, "__code__", None)
    if not isinstance(code, CodeType):
        return None
    # A default text may be a password from the environment.
    plain_defaults = [
        outline(default) if type(default) is str else default
        for default in getattr(target, "__defaults__", None) or ()
        if type(default) in (str, int, float, bool)
    ]
    return sha256(ascii((_substance(code), plain_defaults)))[:12]


def _substance(value: Any) -> Any:
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, value.co_varnames, list(map(_substance, value.co_consts))
    return sorted(map(ascii, value)) if isinstance(value, frozenset) else value


def _signature(function: Any) -> inspect.Signature | None:
    try:
        return inspect.signature(function)
    except (TypeError, ValueError):
        return None


class Parameters:
    """One function's signature, read at its first call, when a method is already bound."""

    def __init__(self) -> None:
        self._signature: inspect.Signature | None = None
        self._names: tuple[str, ...] | None = None  # set if all can be given by position or name
        self._required: frozenset[str] = frozenset()
        self._types: dict[str, tuple[type, ...]] = {}
        self._is_read = False
        self._wanted: dict[int, list[Parameter]] = {}

    def _read(self, function: Any) -> None:
        self._signature = _signature(function)
        if self._signature is not None:
            listed = list(self._signature.parameters.values())
            if all(parameter.kind is Parameter.POSITIONAL_OR_KEYWORD for parameter in listed):
                self._required = frozenset(p.name for p in listed if p.default is Parameter.empty)
                self._names = tuple(parameter.name for parameter in listed)
            self._types = {
                p.name: _PLAIN_TYPES[p.annotation] + (type(p.default),)
                for p in listed
                if type(p.annotation) in (type, str)
                and p.annotation in _PLAIN_TYPES
                and p.kind.name[:3] != "VAR"
            }
        self._is_read = True

    def bind(
        self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], *, with_defaults: bool = False
    ) -> tuple[dict[str, Any], str | None]:
        """The arguments by name, and why they do not fit, if they do not."""
        if not self._is_read:
            self._read(function)
        if (names := self._names) is not None and len(args) <= len(names) and not with_defaults:
            named = dict(zip(names, args, strict=False), **kwargs)
            if len(named) == len(args) + len(kwargs) and self._required <= named.keys() <= set(names):
                return named, self._wrong_type(named)
        problem = None
        if self._signature is not None:
            try:
                bound = self._signature.bind(*args, **kwargs)
            except TypeError as error:
                problem = str(error)
            else:
                if with_defaults:
                    bound.apply_defaults()
                named = {}
                for name, value in bound.arguments.items():
                    spread = self._signature.parameters[name].kind is Parameter.VAR_KEYWORD
                    named.update(value if spread else {name: value})
                return named, self._wrong_type(named)
        positional = dict(zip(self._names or (), args, strict=False))
        rest = {"args": list(args[len(positional) :])} if len(args) > len(positional) else {}
        return {**positional, **rest, **kwargs}, problem

    def _wrong_type(self, named: dict[str, Any]) -> str | None:
        for name, accepted in self._types.items():
            if name in named and not issubclass(type(named[name]), accepted):
                return f"{name} is {type(named[name]).__name__}, not {accepted[-2].__name__}"
        return None

    @staticmethod
    def suit_a_dispatcher(function: Any) -> bool:
        """`execute(name, arguments)`, `execute(name, **arguments)` or `execute(tool_call)`."""
        signature = _signature(getattr(function, "__func__", function))
        listed = (
            [p for p in signature.parameters.values() if p.name not in ("self", "cls")] if signature else []
        )
        if not listed:
            return False
        if listed[0].name in _CALL_PARAMETERS:
            return listed[0].name != "call" or bool(_DISPATCHING.search(name_of(function).lower()))
        if listed[0].name not in _TOOL_NAME_PARAMETERS or len(listed) < 2:
            return False
        takes_arguments = listed[1].kind is Parameter.VAR_KEYWORD or _ARGUMENTS_PARAMETER.fullmatch(
            listed[1].name
        )
        is_plain = listed[0].name in ("name", "action")  # `greet(name, **options)` is an ordinary tool
        dispatching = _DISPATCHING.search(name_of(function).lower())
        if listed[1].name in ("args", "arguments") and listed[1].kind is not Parameter.VAR_POSITIONAL:
            return True
        return bool(takes_arguments and dispatching if is_plain else takes_arguments or dispatching)

    @staticmethod
    def holds_arguments(name: str) -> bool:
        return _ARGUMENTS_PARAMETER.fullmatch(name) is not None

    def lend(
        self, function: Any, instance: Any, args: Any, kwargs: Any, callback: Callable[..., Any] | None
    ) -> Callable[[], Any] | None:
        """`callback`, given those of this call's arguments that it names."""
        if callback is None:
            return None
        if id(callback) not in self._wanted:
            signature = _signature(callback)
            listed = signature.parameters.values() if signature else ()
            self._wanted[id(callback)] = [
                p for p in listed if p.default is p.empty and p.kind.name[:3] != "VAR"
            ]
        if not (wanted := self._wanted[id(callback)]):
            return callback
        available = self.bind(function, args, kwargs, with_defaults=True)[0]
        if instance is not None:
            available["self"] = instance
        # A name that the function lacks stands for its first argument, as in `lambda s: s.cart`.
        first = instance if instance is not None else next(iter(available.values()), None)
        values = {parameter: available.get(parameter.name, first) for parameter in wanted}
        named = {p.name: value for p, value in values.items() if p.kind is Parameter.KEYWORD_ONLY}
        return functools.partial(callback, *[v for p, v in values.items() if p.name not in named], **named)
