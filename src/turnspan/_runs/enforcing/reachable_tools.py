"""Telling whether the loop that has just been given a reply holds a wrapper for one of its tools.

That a wrapper of the name exists proves nothing: it may be another agent's. So the search starts from the
functions that wait for the reply, and follows what their code refers to. It runs none of the program's code.
"""

import dis
import gc
import inspect
import sys
import sysconfig
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from itertools import islice, pairwise
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import wrapt

from turnspan._base.faults import contained
from turnspan._checks.specs import ToolSpec, wrapped_tools
from turnspan._checks.tool_names import tool_key
from turnspan._runs.call_stack import SERVERS

if TYPE_CHECKING:
    from turnspan._runs.run import Run

_MOST_OBJECTS = 20_000
_MOST_ITEMS = 2_000  # of one container
_LEVELS_PAST_A_WRAPPER = 2  # in which a bare function of the same name puts it in doubt
_LIBRARY_FOLDERS = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_NEVER_THE_PROGRAMS = frozenset({"turnspan", *sys.builtin_module_names})
_HOLD_NO_TOOLS = frozenset(
    {"turnspan", "opentelemetry", "openai", "anthropic", "httpx", "logging", "asyncio", "threading"}
)
_MCP_CLIENTS = (("mcp.client.session", "ClientSession"), ("mcp.client.client", "Client"))
_LOOK_UP_GLOBALS = ("globals", "eval", "exec")
_WRAPPERS = (wrapt.FunctionWrapper, wrapt.BoundFunctionWrapper)
_TOOL_CALLS = "turnspan._wrap.tool_calls"
# What a framework calls on a tool. Its code is not read.
_HANDLERS = ("forward", "_run", "_arun", "run", "call", "acall", "invoke", "ainvoke")
_MCP = ToolSpec("call_tool", dispatcher=True, on_mcp_server=True)

# The function and arguments of each guarded `@agent` call, since a framework may call the model elsewhere.
agent_calls: "weakref.WeakKeyDictionary[Run, tuple[Any, ...]]" = weakref.WeakKeyDictionary()
_found: "weakref.WeakKeyDictionary[Run, dict[str, ToolSpec | None]]" = weakref.WeakKeyDictionary()
_mcp_kinds: dict[int, type] = {}  # mcp's client classes and their subclasses, by id

# An object, and the name or key that it was found under.
_Held = tuple[str, Any]


def wrapper_for(run: "Run", name: str) -> ToolSpec | None:
    """The wrapped tool or dispatcher that the loop will call for this name. None if that is in doubt."""
    if not (wrapped_tools.names() or wrapped_tools.dispatchers or "mcp" in sys.modules):
        return None
    known = _found.setdefault(run, {})
    if name not in known:
        with contained("looking for a tool's wrapper"):
            _list_mcp_kinds()
            known[name] = _seek(agent_calls.get(run, ()), name)
    return known.get(name)


def _seek(call: tuple[Any, ...], name: str) -> ToolSpec | None:
    for frame in _waiting_frames(call[0] if call else None):
        is_script = not frame.f_code.co_flags & inspect.CO_NEWLOCALS
        names = _names_in(frame.f_code, frame.f_lasti if is_script else None)
        # A function is often defined beside the table that holds its wrapper, so its own name says nothing.
        roots = [] if is_script else [("", value) for value in list(frame.f_locals.values())]
        # A table that the loop was handed outranks a global, which may be only its default.
        if tool_key(name) not in names.compared and names.used.isdisjoint(_LOOK_UP_GLOBALS):
            found = _Search(name, names).verdict(roots)
            if found is not None and not found.dispatcher:
                return found
        search = _Search(name, names)
        found = search.verdict([*roots, *search.globals_in(frame.f_globals, names)])
        if found is not None or search.has_met_bare_tool:
            return found
    return _Search(name).verdict([("", value) for value in call])


def _waiting_frames(agent: Any) -> list[FrameType]:
    """The calls that are under way here, innermost first, as far as the agent's or a tool's."""
    last = getattr(inspect.unwrap(agent), "__code__", None)
    frames: list[FrameType] = []
    in_task = None  # how many of them the event loop called
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and (module := str(frame.f_globals.get("__name__"))) != _TOOL_CALLS:
        if module == "asyncio.events" and in_task is None:
            in_task = len(frames)
        if (package := module.partition(".")[0]) in SERVERS:
            break  # what called the server is no part of the loop
        if package not in _HOLD_NO_TOOLS:
            frames.append(frame)
        if frame.f_code is last:
            return frames
        frame = frame.f_back
    return frames if agent is None else frames[:in_task]


class _Names(NamedTuple):
    used: frozenset[str]  # of globals and attributes
    compared: frozenset[str]  # the keys of the strings in tests such as `name == "refund"`


@lru_cache(maxsize=1024)
def _names_in(code: CodeType, in_loop_at: int | None = None) -> _Names:
    """What the code names. A script names all that it sets up, so only its running loop is read."""
    steps = list(dis.get_instructions(code))
    if in_loop_at is not None and not code.co_flags & inspect.CO_NEWLOCALS:
        loops = [(s.argval, s.offset) for s in steps if "JUMP_BACKWARD" in s.opname]
        running = [(start, end) for start, end in loops if start <= in_loop_at <= end]
        steps = [s for s in steps if any(start <= s.offset <= end for start, end in running)]
    used, compared = {s.argval for s in steps if s.opcode in dis.hasname}, set[str]()
    for step, following in pairwise(steps):
        if isinstance(step.argval, CodeType):
            inner = _names_in(step.argval)
            used, compared = used | inner.used, compared | inner.compared
        elif step.opname == "LOAD_CONST" and following.opname in ("COMPARE_OP", "CONTAINS_OP"):
            texts = step.argval if isinstance(step.argval, tuple | frozenset) else [step.argval]
            compared |= {tool_key(text) for text in texts if type(text) is str}
    return _Names(frozenset(used), frozenset(compared))


def _spec_of(value: Any) -> ToolSpec | None:
    """What a wrapped tool declares. An MCP client is a wrapped dispatcher."""
    kind = type(value)
    if issubclass(kind, wrapt.BoundFunctionWrapper):
        return _spec_of(value._self_parent)
    if issubclass(kind, wrapt.FunctionWrapper):
        spec: ToolSpec | None = getattr(value, "_self_spec", None)
        return spec and (spec.ordinary or spec)
    return _MCP if id(kind) in _mcp_kinds else None


def _list_mcp_kinds() -> None:
    """Fill `_mcp_kinds` before a search, which would be slow if it walked the bases of each object."""
    kinds = [kind for module, name in _MCP_CLIENTS if (kind := getattr(sys.modules.get(module), name, None))]
    for kind in kinds:
        _mcp_kinds[id(kind)] = kind
        kinds += kind.__subclasses__()


def _own_name(value: Any) -> str:
    function = value.__func__ if type(value) is MethodType else value
    return function.__name__ if type(function) is FunctionType else ""


def _members_of(owner: Any) -> Mapping[str, Any]:
    try:
        return vars(owner) if isinstance(owner, type) else dict(object.__getattribute__(owner, "__dict__"))
    except AttributeError:  # a compiled class may keep its attributes out of sight
        return {}


def _is_library(module: object) -> bool:
    """Whether a module is installed. An installed package that has wrapped tools is the program's own."""
    if type(module) is not str or module.partition(".")[0] in _NEVER_THE_PROGRAMS:
        return True
    path = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
    is_installed = type(path) is str and path.startswith(_LIBRARY_FOLDERS)
    return is_installed and module.partition(".")[0] not in wrapped_tools.packages


class _Search:
    """One breadth-first walk in search of a tool."""

    def __init__(self, name: str, names: _Names | None = None) -> None:
        self._name, self._key = name, tool_key(name)
        self._used = {"__call__"}
        self._unused: dict[str, list[_Held]] = defaultdict(list)  # members that no code has named yet
        self._next: list[_Held] = []
        self._is_compared = False
        self.has_met_bare_tool = False
        if names is not None:
            self._learn(names)

    def verdict(self, roots: list[_Held]) -> ToolSpec | None:
        """The wrapper that every route to the tool passes through, if one is found."""
        dispatchers: list[ToolSpec] = []
        routes: list[ToolSpec | None] = []
        further = _LEVELS_PAST_A_WRAPPER
        for level in self._levels(roots):
            specs = [(label, value, _spec_of(value)) for label, value in level]
            dispatchers += [spec for _, _, spec in specs if spec and spec.dispatcher]
            routes += [
                spec or self._wrapper_round(value, dispatchers)
                for label, value, spec in specs
                if self._is_named(label, callable(value)) or (spec and self._is_named(spec.name))
            ]
            further -= bool(routes)
            if not all(routes) or further < 0:
                break
        # A loop that tests for this name has a branch for it, which may go round its dispatcher.
        self.has_met_bare_tool = not all(routes) if routes else self._is_compared
        return None if self.has_met_bare_tool else next(iter([*routes, *dispatchers]), None)

    def _is_named(self, label: str, is_callable: bool = True) -> bool:
        return is_callable and 0 < len(label) <= 256 and tool_key(label) == self._key

    def _wrapper_round(self, function: Any, dispatchers: list[ToolSpec]) -> ToolSpec | None:
        """The wrapper that an unwrapped function hands its call to, or the dispatcher that calls it."""
        for _, value in _Search(self._name).walk(function):
            if (spec := _spec_of(value)) and (spec.dispatcher or self._is_named(spec.name)):
                return spec
        for spec in dispatchers:
            is_method = "." in getattr(spec.function, "__qualname__", "").rpartition("<locals>.")[2]
            if is_method or any(value is function for _, value in _Search(self._name).walk(spec.function)):
                return spec
        return None

    def walk(self, root: Any) -> Iterator[_Held]:
        return (held for level in self._levels([("", root)]) for held in level)

    def _levels(self, roots: list[_Held]) -> Iterator[list[_Held]]:
        self._next += roots
        seen: dict[int, Any] = {}
        while self._next and len(seen) < _MOST_OBJECTS:
            level, self._next = self._next[:_MOST_OBJECTS], []
            yield level
            for _, value in level:
                if id(value) not in seen and len(self._next) < _MOST_OBJECTS:
                    seen[id(value)] = value
                    self._open(value)

    def _learn(self, names: _Names) -> None:
        self._is_compared |= self._key in names.compared
        self._used |= names.used
        for name in names.used & self._unused.keys():
            self._next += self._unused.pop(name)

    def globals_in(self, space: dict[str, Any], names: _Names) -> list[_Held]:
        """The globals that some of the program's code names, or may look up by the tool's name."""
        if _is_library(space.get("__name__")):
            return []
        sought = [] if names.used.isdisjoint(_LOOK_UP_GLOBALS) else filter(self._is_named, list(space))
        return [(name, space[name]) for name in names.used.union(sought) if name in space]

    def _open(self, value: Any) -> None:
        """Queue what an object leads to. A wrapped tool or agent leads nowhere."""
        kind = type(value)
        if (
            issubclass(kind, _WRAPPERS)
            or _spec_of(value)
            or str(kind.__module__).split(".")[0] in _HOLD_NO_TOOLS
        ):
            return
        if kind is FunctionType:
            if not _is_library(value.__globals__.get("__name__")):
                self._learn(names := _names_in(value.__code__))
                self._next += self.globals_in(value.__globals__, names)
            self._add([value.__closure__, value.__defaults__, value.__kwdefaults__])
        elif kind is MethodType:
            self._add([value.__func__, value.__self__])
        elif issubclass(kind, dict):
            is_globals = dict.__contains__(value, "__builtins__")
            items = [] if is_globals else list(islice(dict.copy(value).items(), _MOST_ITEMS))
            self._next += [(key, item) for key, item in items if type(key) is str and self._is_named(key)]
            self._add(item for _, item in items)
        elif issubclass(kind, type):
            self._add_members(c for c in value.__mro__ if not _is_library(c.__module__))
        elif issubclass(kind, ModuleType):
            self._add_members([] if _is_library(vars(value).get("__name__")) else [value])
        elif not _is_library(kind.__module__) and kind.__dictoffset__:
            self._add_members([value, *[c for c in kind.__mro__ if not _is_library(c.__module__)]])
        elif kind not in (FrameType, CodeType):
            self._add(gc.get_referents(value)[:_MOST_ITEMS])

    def _add(self, values: Iterable[Any]) -> None:
        self._next += [(_own_name(value), value) for value in values if gc.is_tracked(value)]

    def _add_members(self, owners: Iterable[Any]) -> None:
        """Queue the attributes of the program's objects, each once some code is seen to use it."""
        for owner in owners:
            for name, value in list(_members_of(owner).items()):
                use = "getattr" if self._is_named(name) else name
                is_used = name in self._used or use in self._used or (name in _HANDLERS and _spec_of(value))
                (self._next if is_used else self._unused[use]).append((name, value))
