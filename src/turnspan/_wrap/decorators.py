"""`@agent`, `@tool` and `@llm`. This module stays light: the rest loads at the first traced call."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeVar, overload

import wrapt

from turnspan._base.errors import Blocked, UsageError
from turnspan._base.faults import warn_once
from turnspan._checks.guard import Guard
from turnspan._checks.permissions import as_grant, as_set
from turnspan._checks.specs import AgentSpec, CallHistory, ToolSpec, wrapped_tools
from turnspan._runs import active, scope
from turnspan._wrap import call_hooks, shipping
from turnspan._wrap.shipping import Decoration
from turnspan._wrap.signatures import Parameters, code_version, name_of

if TYPE_CHECKING:
    from turnspan._runs.runtime import Runtime

Function = TypeVar("Function", bound=Callable[..., Any])
Permissions = Iterable[str] | Callable[..., Iterable[str] | None]
# (runtime, the function as called, its instance, args, kwargs)
Opener = Callable[["Runtime", Any, Any, tuple[Any, ...], dict[str, Any]], call_hooks.CallHooks | None]


class BoundWrapper(wrapt.BoundFunctionWrapper):  # type: ignore[type-arg]
    """A wrapped method, bound to its instance. It pickles and copies as the bare method does."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        owner = getattr(self.__wrapped__, "__self__", None)
        return (
            self.__wrapped__.__qualname__ if owner is None else (getattr, (owner, self.__wrapped__.__name__))
        )

    def __copy__(self) -> Any:
        return self

    def __deepcopy__(self, memo: Any) -> Any:
        import copy

        owner = getattr(self.__wrapped__, "__self__", None)
        return self if owner is None else getattr(copy.deepcopy(owner, memo), self.__wrapped__.__name__)


class Wrapper(wrapt.FunctionWrapper):  # type: ignore[type-arg]
    """A proxy for a wrapped function, which shows the function's own signature, hints and `__code__`."""

    __bound_function_wrapper__ = BoundWrapper

    def __init__(
        self, function: Any, around: Any, decoration: Decoration, listeners: list[Callable[[], None]]
    ) -> None:
        # No annotations on the class: they would hide the function's own.
        super().__init__(function, around)
        self._self_decoration = decoration
        self._self_role = decoration.decorator.__name__
        self._self_listeners = listeners  # told of each traced call

    def __reduce_ex__(self, protocol: Any) -> Any:
        if shipping.is_found_by_name(self):
            return self.__wrapped__.__qualname__
        # Wrapped in a registry only: the name still leads to the bare function.
        return shipping.by_value(self) if shipping.is_restricted(self) else (_itself, (self.__wrapped__,))

    def __copy__(self) -> Any:
        return self

    def __deepcopy__(self, memo: Any) -> Any:
        return self


class ClassWrapper(Wrapper):
    """A proxy for a wrapped class, whose constructor is the call. It still serves as the class."""

    @property
    def _self_class(self) -> Any:
        return self.__wrapped__

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self  # a class is not bound, as a function would be

    def __mro_entries__(self, bases: Any) -> tuple[type, ...]:
        return (self._self_class,)

    def __instancecheck__(self, instance: Any) -> bool:
        return isinstance(instance, self._self_class)

    def __subclasscheck__(self, kind: Any) -> bool:
        return issubclass(kind._self_class if type(kind) is ClassWrapper else kind, self._self_class)


def _itself(value: Any) -> Any:
    return value


def has_role(function: Any, role: str) -> bool:
    """Whether a function is already wrapped as an agent, a tool or an llm."""
    while isinstance(function, Wrapper | BoundWrapper):
        wrapper = function._self_parent if isinstance(function, BoundWrapper) else function
        if wrapper._self_role == role:
            return True
        function = wrapper.__wrapped__
    return False


def is_deferred(function: Any) -> bool:
    function = getattr(function, "__func__", function)
    checks = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
    return any(check(target) for target in (function, type(function).__call__) for check in checks)


def _wrap(function: Any, decoration: Decoration, opener: Opener, *, is_guarded: bool = False) -> Any:
    role = decoration.decorator.__name__
    if not (callable(function) or isinstance(function, classmethod)):
        raise UsageError(f"@{role} wraps a function, not {function!r:.100}. Give its options by keyword.")
    if type(function) in (Wrapper, ClassWrapper) and function._self_role == role:
        function = function.__wrapped__  # the later options hold
    call = call_hooks.call_deferred if is_deferred(function) else call_hooks.call_plain
    listeners: list[Callable[[], None]] = []

    def around(wrapped: Any, instance: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        runtime = active.for_guards() if is_guarded else active.runtime
        if runtime is None:
            return wrapped(*args, **kwargs)
        for listener in listeners:
            listener()
        return call(
            functools.partial(opener, runtime, wrapped, instance, args, kwargs), wrapped, args, kwargs
        )

    if isinstance(function, type):
        _warn_of_class(function, role)
        # An agent with methods works in those. One with a guard keeps its run, so that the guard holds.
        is_idle = role == "agent" and not decoration.restricts and _methods_of(function)
        return ClassWrapper(function, _untraced if is_idle else around, decoration, listeners)
    shipping.prepare(decoration)
    return Wrapper(function, around, decoration, listeners)


def _untraced(wrapped: Any, instance: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return wrapped(*args, **kwargs)


def _methods_of(kind: type) -> list[str]:
    """The names of a class's public methods, its own before those that it inherits."""
    members = (member for base in kind.__mro__ for member in vars(base).items())
    return [
        name
        for name, value in members
        if inspect.isfunction(value) and (name == "__call__" or name[0] != "_")
    ]


def _warn_of_class(kind: type, role: str) -> None:
    methods = _methods_of(kind)
    method = "run" if "run" in methods or not methods else methods[0]
    warn_once(
        f"@{role} on {kind.__qualname__}",
        f"@{role} is on the class {kind.__name__}, so it does not trace or guard the class's methods. "
        f"Put it on the method that does the work, such as {kind.__name__}.{method}.",
    )


def _check(argument: str, value: Any, sound: bool, accepts: str) -> None:
    if value is not None and not sound:
        raise UsageError(f"{argument} must be {accepts}, not {value!r:.100}.")


def _function_and_name(first: Any, keyword: str, name: str | None) -> tuple[Any, str | None]:
    """Reads `@tool`, `@tool("x")`, `@tool(name="x")` and `tool(function, name="x")`."""
    _check(keyword, name, isinstance(name, str), "text")
    if not isinstance(first, str):
        return first, name
    if name is not None:
        raise UsageError(f"{keyword} was given twice: {first!r:.100} and {name!r:.100}.")
    return None, first


@overload
def agent(
    function: Function,
    /,
    *,
    name: str | None = None,
    prompt: str | None = None,
    permissions: Permissions | None = None,
    state: Callable[..., Any] | None = None,
    guard: Guard | None = None,
) -> Function: ...
@overload
def agent(
    function_or_name: str | None = None,
    /,
    *,
    name: str | None = None,
    prompt: str | None = None,
    permissions: Permissions | None = None,
    state: Callable[..., Any] | None = None,
    guard: Guard | None = None,
) -> Callable[[Function], Function]: ...
def agent(
    function_or_name: Any = None,
    /,
    *,
    name: str | None = None,
    prompt: str | None = None,
    permissions: Permissions | None = None,
    state: Callable[..., Any] | None = None,
    guard: Guard | None = None,
) -> Any:
    """Make each call of the function one run. The loop inside needs no edit.

    `prompt` is the template whose hash the turns carry. `permissions` lists what the run may do.
    `state` gives what to record before and after each turn. A callable `permissions` or `state`
    may take any of the function's own arguments, `self` included, by their names.
    """
    given, name = _function_and_name(function_or_name, "name", name)
    _check("prompt", prompt, isinstance(prompt, str), "the template's text")
    _check("state", state, callable(state), "a callable")
    _check("guard", guard, isinstance(guard, Guard), "a Guard")
    grant = as_grant(permissions)
    decoration = Decoration(
        agent, {"name": name, "prompt": prompt, "permissions": grant, "state": state, "guard": guard}
    )

    def decorate(function: Any) -> Any:
        spec = AgentSpec(name_of(function) if name is None else name, prompt, grant, state, guard)
        parameters = Parameters()

        def opener(
            runtime: "Runtime", wrapped: Any, instance: Any, args: Any, kwargs: Any
        ) -> call_hooks.CallHooks:
            from turnspan._wrap.agent_calls import AgentHooks

            if state is None and not callable(grant):
                return AgentHooks(runtime, spec, wrapped, (*args, *kwargs.values()))
            bind = functools.partial(parameters.lend, wrapped, instance, args, kwargs)
            bound = AgentSpec(
                spec.name, prompt, bind(grant) if callable(grant) else grant, bind(state), guard
            )
            return AgentHooks(runtime, bound, wrapped, (*args, *kwargs.values()))

        return _wrap(function, decoration, failing_closed(opener, guard), is_guarded=guard is not None)

    return decorate if given is None else decorate(given)


def failing_closed(opener: Opener, guard: Guard | None) -> Opener:
    """Turn an error of ours into a refusal where a guard is in force, so that nothing runs unguarded."""

    def open_or_refuse(runtime: "Runtime", *call: Any) -> call_hooks.CallHooks | None:
        try:
            return opener(runtime, *call)
        except Blocked:
            raise
        except Exception as error:
            if guard or runtime.settings.guards or active.replayer or scope.live().principal.guards:
                raise Blocked(f"the Guard failed with {type(error).__name__}", "guard") from error
            raise

    return open_or_refuse


def mcp_opener(declared: ToolSpec | None) -> Opener:
    """The opener for mcp's `call_tool`. `declared` is from a wrapper that the program puts on it."""

    def opener(runtime: "Runtime", *call: Any) -> call_hooks.CallHooks | None:
        from turnspan._wrap.mcp_calls import open_mcp_call

        return open_mcp_call(declared, runtime, *call)

    return failing_closed(opener, None)


def _calls_mcp_server(function: Any) -> bool:
    place = (getattr(function, "__module__", None), getattr(function, "__name__", None))
    return place in (("mcp.client.session", "call_tool"), ("mcp.client.client", "call_tool"))


@overload
def tool(
    function: Function,
    /,
    *,
    name: str | None = None,
    requires: Iterable[str] | None = None,
    version: str | int | None = None,
    returns: Any = None,
    failed: Callable[[Any], object] | None = None,
    writes: bool = False,
) -> Function: ...
@overload
def tool(
    function_or_name: str | None = None,
    /,
    *,
    name: str | None = None,
    requires: Iterable[str] | None = None,
    version: str | int | None = None,
    returns: Any = None,
    failed: Callable[[Any], object] | None = None,
    writes: bool = False,
) -> Callable[[Function], Function]: ...
def tool(
    function_or_name: Any = None,
    /,
    *,
    name: str | None = None,
    requires: Iterable[str] | None = None,
    version: str | int | None = None,
    returns: Any = None,
    failed: Callable[[Any], object] | None = None,
    writes: bool = False,
) -> Any:
    """Record each call of a tool, or of one dispatcher such as `execute(name, arguments)`.

    `requires` lists the permissions that it needs. `returns` is a JSON Schema or a type for its
    result. `failed` is given the result, and says whether that is a failure. `writes` says that it
    changes something.
    """
    given, name = _function_and_name(function_or_name, "name", name)
    _check("failed", failed, callable(failed), "a callable")
    _check("writes", writes, type(writes) is bool, "True or False")
    required = None if requires is None else as_set(requires, "requires")
    decoration = Decoration(
        tool,
        {
            "name": name,
            "requires": required,
            "version": version,
            "returns": returns,
            "failed": failed,
            "writes": writes,
        },
    )

    def decorate(function: Any) -> Any:
        parameters = Parameters()
        spec = ToolSpec(
            name_of(function) if name is None else name,
            required,
            code_version(function) if version is None else str(version),
            returns,
            failed,
            dispatcher=name is None and parameters.suit_a_dispatcher(function),
            function=function,
            writes=writes,
        )
        is_mcp = name is None and _calls_mcp_server(function)
        if not is_mcp:
            wrapped_tools.add(spec)

        def opener(
            runtime: "Runtime", wrapped: Any, instance: Any, args: Any, kwargs: Any
        ) -> call_hooks.CallHooks | None:
            from turnspan._wrap.tool_calls import open_tool

            return open_tool(runtime, spec, parameters, wrapped, args, kwargs)

        wrapper = _wrap(function, decoration, mcp_opener(spec) if is_mcp else failing_closed(opener, None))
        wrapper._self_spec = spec
        return wrapper

    return decorate if given is None else decorate(given)


@overload
def llm(function: Function, /, *, model: str | None = None) -> Function: ...
@overload
def llm(
    function_or_model: str | None = None, /, *, model: str | None = None
) -> Callable[[Function], Function]: ...
def llm(function_or_model: Any = None, /, *, model: str | None = None) -> Any:
    """Record a function that takes a prompt or messages and gives the model's reply."""
    given, model = _function_and_name(function_or_model, "model", model)

    def decorate(function: Any) -> Any:
        parameters, history = Parameters(), CallHistory()

        def opener(
            runtime: "Runtime", wrapped: Any, instance: Any, args: Any, kwargs: Any
        ) -> call_hooks.CallHooks | None:
            from turnspan._wrap.llm_calls import open_function_call

            arguments = parameters.bind(wrapped, args, kwargs, with_defaults=True)[0]
            if not arguments and type(messages := getattr(instance, "__dict__", {}).get("messages")) is list:
                arguments = {"messages": messages}  # a chat bot that keeps its own
            return open_function_call(runtime, model, arguments, history)

        return _wrap(function, Decoration(llm, {"model": model}), opener)

    return decorate if given is None else decorate(given)
