"""`patch`: wrapping functions by name, in code that the user cannot edit."""

import functools
import gc
import importlib
import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Iterable, MutableMapping, MutableSequence
from dataclasses import dataclass, field
from pathlib import Path
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

import wrapt

from turnspan._base.errors import UsageError, nearest
from turnspan._base.faults import warn_once
from turnspan._base.patching import Patches
from turnspan._wrap import decorators
from turnspan._wrap.registry import wrap_registry, write_entry

if TYPE_CHECKING:
    from turnspan._settings import Settings

ROLES = ("agent", "tool", "tools", "llm")
Targets = str | Iterable[str] | None

# Set by `turnspan run`: the names under which the script could also be imported.
script_aliases: set[str] = set()
# Set by `turnspan run`: the script's source file, before it has become `__main__`.
script_file = ""
# These outlive a change of settings, and end at `uninstrument`.
_targets: dict[tuple[str, str], "Target"] = {}
_patches = Patches()


@dataclass(eq=False)
class Target:
    """A function or a registry that is to be wrapped by its name."""

    role: str
    text: str
    found: bool = False
    found_in: str | None = None  # the module's own name
    called: bool = False
    is_empty: bool = False  # it is a registry with no entry
    is_reported: bool = True
    # What held a tool's bare function when it was wrapped, such as a table or a framework's object.
    holders: list[tuple[Any, Any]] = field(default_factory=list)

    @property
    def module(self) -> str:
        module = self.text.rpartition(":")[0]
        return "__main__" if not module or module in script_aliases else module

    @property
    def path(self) -> list[str]:
        return self.text.rpartition(":")[2].split(".")

    def missing(self, name: str, known: Iterable[str]) -> UsageError:
        public = [candidate for candidate in known if not candidate.startswith("__")]
        hint = nearest(name, public)
        return UsageError(f"The {self.role} target {self.text} does not exist: there is no {name!r}.{hint}")

    def apply(self, module: ModuleType) -> None:
        owner: Any = module
        for name in self.path[:-1]:
            owner = self._get(owner, name)
        name = self.path[-1]
        value = self._get(owner, name)
        if self.role == "tools":
            if not self.found and (functions := _functions_in(value)):
                self._note_holders(functions.pop())  # one stands for all, since each search reads the heap
            wrap_registry(value, self._write_entry)
            self.is_empty = not value
        elif not callable(value):
            raise UsageError(
                f"The {self.role} target {self.text} is a {type(value).__name__}, not a function."
            )
        elif not decorators.has_role(value, self.role):
            self._wrap(owner, name, inspect.getattr_static(owner, name) if isinstance(owner, type) else value)
        elif not self.found:
            self.called = True  # it has a decorator of its own, which we do not watch
        self.found, self.found_in = True, module.__name__

    def _get(self, owner: Any, name: str) -> Any:
        try:
            return getattr(owner, name)
        except AttributeError:
            raise self.missing(name, dir(owner)) from None

    def _wrap(self, owner: Any, name: str, function: Any) -> None:
        if self.role == "tool":
            self._note_holders(function)
        is_lambda = getattr(function, "__name__", None) == "<lambda>" and self.role != "llm"
        decorate = getattr(decorators, self.role)
        wrapped = decorate(name)(function) if is_lambda else decorate(function)
        self._watch(wrapped)
        _patches.replace(owner, name, wrapped)
        if isinstance(owner, ModuleType) and owner.__name__ not in ("__main__", "__mp_main__"):
            _patches.replace_copies(name, function, wrapped)

    def _watch(self, wrapped: Any) -> None:
        """Hear of a wrapper's calls, and tell a tool which target made it. An entry may be a tuple."""
        for each in wrapped if isinstance(wrapped, tuple) else (wrapped,):
            if decorators.has_role(each, self.role.removesuffix("s")):
                each._self_listeners.append(self._note_call)
                if self.role in ("tool", "tools"):
                    each._self_spec.origin = f"{self.role} {self.module}:{'.'.join(self.path)}"

    def _note_holders(self, function: Any) -> None:
        """Call this before the function is wrapped, since its wrapper holds it too."""
        bare = function.__func__ if isinstance(function, staticmethod | classmethod) else function
        if id(bare) in [id(known) for target in _targets.values() for _, known in target.holders]:
            return  # another target has wrapped it, and looks out for it
        for holder in gc.get_referrers(bare):  # a comprehension would hold it too, in a cell
            if holder is not function:
                self.holders.append((holder, bare))

    def _is_bypassed(self) -> bool:
        """Whether the program can still reach the bare function, in a place that no name of ours changed."""
        return any(held is bare for holder, bare in self.holders for held in gc.get_referents(holder))

    def _note_call(self) -> None:
        self.called = True

    def _write_entry(self, holder: Any, key: Any, wrapped: Any) -> None:
        if isinstance(holder, type):
            self._watch(wrapped)
            _patches.replace(holder, key, wrapped)
            return
        is_container = isinstance(holder, MutableMapping | MutableSequence)

        def read() -> Any:
            return holder[key] if is_container else getattr(holder, key)

        def restore() -> None:
            try:
                if read() is wrapped:
                    write_entry(holder, key, original)
            except LookupError:
                pass  # the program has removed the entry

        original = read()
        self._watch(wrapped)
        write_entry(holder, key, wrapped)
        _patches.on_undo(restore)
        if inspect.isfunction(original) and (home := sys.modules.get(original.__module__)) is not None:
            # The program may compare an entry with the function's own name, as in `tool is refund`.
            for name in [name for name, value in list(vars(home).items()) if value is original]:
                _patches.replace(home, name, wrapped)

    def warn_if_unreached(self) -> None:
        if not self.found:
            what = "defined" if self.module == "__main__" else f"reached: {self.module} was not imported"
            warn_once(self.text, f"the {self.role} target {self.text} was never {what}.")
        elif not self.called and self.role in ("agent", "llm"):
            warn_once(self.text, f"the {self.role} target {self.text} was never called.")
        elif self.is_empty:
            warn_once(self.text, f"the tools target {self.text} was empty, so it wrapped nothing.")
        elif not self.called and self._is_bypassed():
            warn_once(
                self.text,
                f"the {self.role} target {self.text} was never called. The program had already put the "
                "function in a table or handed it to a framework, and calls from there are not timed or "
                "guarded. Name that table with --tools, or use @turnspan.tool.",
            )


def _functions_in(registry: Any) -> list[Any]:
    """The first plain function in a registry, if it has one."""
    entries = registry.values() if type(registry) is dict else registry if type(registry) is list else ()
    return [entry for entry in entries if type(entry) is FunctionType][:1]


def patch(*, agent: Targets = None, tool: Targets = None, tools: Targets = None, llm: Targets = None) -> None:
    """Wrap functions by name, as the decorators would: `"pkg.mod:Class.method"`, or a list of such.

    A bare name is one in the main script. A target that does not exist raises `ValueError`.
    """
    from turnspan import _settings

    for role, given in zip(ROLES, (agent, tool, tools, llm), strict=True):
        for text in () if given is None else _settings.read(role, given, f"patch's {role}"):
            target = _targets.get((role, text)) or Target(role, text)
            _require_module(target)
            try:
                module = _script() if target.module == "__main__" else importlib.import_module(target.module)
            except ModuleNotFoundError as error:
                raise _no_module(target, error.name or target.module) from None
            target.apply(module)
            _targets[role, text] = target


def _script() -> ModuleType:
    """The main script, which a worker of `multiprocessing` imports under another name."""
    in_worker = sys.modules.get("__mp_main__")
    return in_worker if in_worker and in_worker.__name__ == "__mp_main__" else sys.modules["__main__"]


def script_path() -> str:
    """The real path of the main script, or nothing."""
    path = getattr(_script(), "__file__", None) or ""
    return path and os.path.realpath(path)


def _no_module(target: Target, name: str) -> UsageError:
    import pkgutil

    package, _, last = name.rpartition(".")
    siblings = pkgutil.iter_modules(getattr(sys.modules.get(package), "__path__", []) if package else None)
    return target.missing(last, (module.name for module in siblings))


def _require_module(target: Target, script: str = "") -> None:
    """Raise if the target's package cannot be imported, unless `script` imports it or changes the path."""
    package = target.module.partition(".")[0]
    if package not in sys.modules and importlib.util.find_spec(package) is None:
        source = Path(script).read_text(errors="replace") if os.path.isfile(script) else ""
        if not re.search(rf"sys\.path|addsitedir|(import|from)\s+{re.escape(package)}\b", source):
            raise _no_module(target, package)


def apply_settings(settings: "Settings") -> None:
    """Unlike `patch`, this imports nothing: the program's own order of imports must hold."""
    for role in ROLES:
        for text in getattr(settings, role):
            if (role, text) in _targets:
                continue
            _require_module(target := Target(role, text), script_file or script_path())
            if target.module != "__main__" and target.module in sys.modules:
                target.apply(sys.modules[target.module])
            _targets[role, text] = target
            if not (target.found or (target.module == "__main__" and script_aliases)):
                wrapt.register_post_import_hook(functools.partial(_apply_or_warn, target), target.module)


def inherit(named: Iterable[tuple[str, str]], aliases: Iterable[str]) -> None:
    """Take over a parent's targets. This process may never reach them, so it does not warn of that."""
    script_aliases.update(aliases)
    for role, text in named:
        if (role, text) in _targets:
            continue
        target = _targets[role, text] = Target(role, text, is_reported=False)
        hook = functools.partial(_apply_or_warn, target)
        # Another program may import the parent's script as a module.
        if (module := text.rpartition(":")[0]) not in ("", "__main__"):
            wrapt.register_post_import_hook(hook, module)


def apply_to_imported_script() -> None:
    """Wrap the targets in a script that a fork server had imported before this worker began."""
    script = _script()
    for target in script_targets():
        if not target.found and (original := vars(script).get(name := target.path[0])) is not None:
            _apply_or_warn(target, script)
            # The module is a copy of the names that the script's functions see.
            for function in filter(inspect.isfunction, list(vars(script).values())):
                if function.__module__ == script.__name__ and function.__globals__.get(name) is original:
                    function.__globals__[name] = vars(script)[name]


def _apply_or_warn(target: Target, module: ModuleType) -> None:
    """Apply a target while the program is running, when a bad one must not raise."""
    if _targets.get((target.role, target.text)) is target:
        try:
            target.apply(module)
        except UsageError as error:
            warn_once(target.text, str(error))


def wrap_new_entries() -> None:
    """Wrap the tools that have been added to a registry since it was wrapped."""
    for target in list(_targets.values()):
        if target.role == "tools" and target.found_in is not None:
            is_script = target.found_in in ("__main__", "__mp_main__")
            if module := _script() if is_script else sys.modules.get(target.found_in):
                _apply_or_warn(target, module)


def all_targets() -> list[Target]:
    return list(_targets.values())


def script_targets() -> list[Target]:
    return [target for target in _targets.values() if target.module == "__main__"]


def after_statement() -> None:
    """The script has run one more top-level statement, which may have bound a target's name."""
    script = _script()
    for target in script_targets():
        if vars(script).get(target.path[0]) is not None:
            _apply_or_warn(target, script)


def suppress_target_warnings() -> None:
    """Do not warn of unreached targets, as suits a script that did not start or a forked worker."""
    for target in _targets.values():
        target.is_reported = False


def undo() -> None:
    try:
        while _targets:
            if (target := _targets.pop(next(iter(_targets)))).is_reported:
                target.warn_if_unreached()
    finally:
        _patches.undo()
