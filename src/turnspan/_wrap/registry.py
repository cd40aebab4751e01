"""`tools`: wrapping every tool in a dict or list, in place."""

import inspect
from collections.abc import Callable, MutableMapping, MutableSequence
from typing import Any, TypeVar

from turnspan._base.errors import UsageError
from turnspan._base.faults import warn_once
from turnspan._wrap.decorators import has_role, tool

Registry = TypeVar("Registry", bound=MutableMapping[Any, Any] | MutableSequence[Any])
_HANDLER_KEYS = (
    *("handler", "function", "func", "fn", "callable", "impl", "tool"),
    *("forward", "run", "execute", "use", "call", "invoke", "_run"),
)
_ASYNC_KEYS = ("coroutine", "arun", "aexecute", "acall", "ainvoke", "_arun")
# Writes a wrapped function in place of another, as `holder[key] = wrapped` or by `setattr`.
Write = Callable[[Any, Any, Any], None]


def tools(registry: Registry) -> Registry:
    """Wrap each tool of a dict or list, and return the same registry.

    An entry is a function, a dict or object that holds one, such as `{"handler": f}`, a tuple
    with one in it, or a class with a static or class method such as `invoke`. One that is already
    wrapped stays as it is, and one with no function gets a warning.
    """
    wrap_registry(registry, write_entry)
    return registry


def write_entry(holder: Any, key: Any, wrapped: Any) -> None:
    if isinstance(holder, MutableMapping | MutableSequence):
        holder[key] = wrapped
    elif isinstance(holder, type):
        setattr(holder, key, wrapped)
    else:
        object.__setattr__(holder, key, wrapped)  # frozen dataclasses and pydantic models too


def wrap_registry(registry: Any, write: Write = write_entry) -> None:
    if not isinstance(registry, MutableMapping | MutableSequence):
        raise UsageError(f"tools() wraps a dict or a list in place, not a {type(registry).__name__}.")
    is_named = isinstance(registry, MutableMapping)
    entries = registry.items() if isinstance(registry, MutableMapping) else enumerate(registry)
    # A subclass goes before its base, or it would inherit a method that is wrapped under the base's name.
    for key, entry in sorted(entries, key=lambda pair: -len(pair[1].__mro__) if _is_class(pair[1]) else 0):
        name = str(getattr(key, "value", key)) if is_named else None
        if isinstance(entry, tuple):
            at = next((at for at, item in enumerate(entry) if _is_bare(item)), None)
            if at is not None and not any(has_role(item, "tool") for item in entry):
                label = name or (entry[0] if isinstance(entry[0], str) else None)
                items = [*entry[:at], tool(label)(entry[at]), *entry[at + 1 :]]
                write(registry, key, getattr(entry, "_make", tuple)(items))
        elif not inspect.isroutine(entry) and _wrap_inside(entry, name, write):
            continue
        elif _is_bare(entry):
            write(registry, key, tool(name)(entry))
        elif not has_role(entry, "tool"):
            warn_once(
                f"tools {key}", f"the tools' entry {key!r} holds no function, so it is not traced or guarded."
            )


def _is_bare(value: Any) -> bool:
    return callable(value) and not isinstance(value, type) and not has_role(value, "tool")


def _field(entry: Any, key: str) -> Any:
    return entry.get(key) if isinstance(entry, MutableMapping) else getattr(entry, key, None)


def _wrap_inside(entry: Any, name: str | None, write: Write) -> bool:
    if isinstance(entry, type):
        return _is_class(entry) and _wrap_class(entry, name, write)
    keys = [key for key in _HANDLER_KEYS if callable(_field(entry, key))][:1]
    if isinstance(entry, MutableMapping):
        keys = keys or [key for key, value in entry.items() if inspect.isroutine(value)][:1]
    else:
        keys += [key for key in _ASYNC_KEYS if callable(_field(entry, key))][:1]
    label = name or _field(entry, "name") or _field(_field(entry, "function"), "name")
    for key in keys:
        if _is_bare(function := _field(entry, key)):
            decorate = tool(label if isinstance(label, str) else None, requires=_field(entry, "requires"))
            write(entry, key, decorate(function))
    return bool(keys)


def _is_class(entry: Any) -> bool:
    """Whether this is a class itself, and not a proxy for one."""
    return issubclass(type(entry), type)


def _wrap_class(kind: type, name: str | None, write: Write) -> bool:
    """Wrap the static or class methods that do a tool's work. The class stays the same object."""
    keys: list[str] = []
    for group in (_HANDLER_KEYS, _ASYNC_KEYS):
        keys += [key for key in group if isinstance(_member(kind, key), staticmethod | classmethod)][:1]
    for key in keys:
        if not has_role(method := _member(kind, key), "tool"):
            requires = _member(kind, "requires")
            decorate = tool(name or _name_of_class(kind), requires=None if callable(requires) else requires)
            write(kind, key, decorate(method))
    return bool(keys)


def _member(kind: type, name: str) -> Any:
    return inspect.getattr_static(kind, name, None)


def _name_of_class(kind: type) -> str:
    """The name by which the model knows a class, found without running any of its code."""
    schemas = [member.get("function", member) for member in vars(kind).values() if type(member) is dict]
    declared = [_member(kind, "name"), *(each.get("name") for each in schemas if type(each) is dict)]
    return next((each for each in declared if isinstance(each, str)), kind.__name__)
