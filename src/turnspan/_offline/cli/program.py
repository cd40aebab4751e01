"""Running a script or module as `python` would, and wrapping its targets as they are defined."""

import ast
import builtins
import importlib.machinery
import os
import pkgutil
import runpy
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, ModuleType, TracebackType
from typing import Any

from turnspan._base.errors import ProgramError, UsageError
from turnspan._wrap import targets

_PACKAGE = str(Path(__file__).parents[2]) + os.sep
_AFTER_STATEMENT = "__import__('sys').modules['turnspan._wrap.targets'].after_statement()"
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_HAS_CACHED = sys.version_info < (3, 15)  # whether Python gives a module `__cached__`


class _NotFound(Exception):
    """What `runpy` is asked to raise when there is no such module."""


class Program:
    """The user's script or module, run in this process as `__main__`."""

    def __init__(self, words: list[str], *, is_module: bool) -> None:
        """Sets `sys.argv` and the import path, since settings may name the program's own modules."""
        self._name, self._is_module = words[0], is_module
        self._is_packed = not is_module and pkgutil.get_importer(self._name) is not None
        first = os.getcwd() if is_module else os.path.dirname(os.path.realpath(self._name))
        if not sys.flags.safe_path:
            del sys.path[0]
        if self._is_packed or not sys.flags.safe_path:
            sys.path.insert(0, os.path.abspath(self._name) if self._is_packed else first)
        sys.argv = list(words)
        targets.script_aliases.update({"__main__", self._name if is_module else Path(self._name).stem})
        targets.script_file = self._source_file()

    def _source_file(self) -> str:
        """Where the program's source should be. Asking `runpy` would import a module's packages."""
        path = self._name.replace(".", os.sep) if self._is_module else self._name
        if os.path.isdir(path):
            return os.path.join(path, "__main__.py")
        return f"{path}.py" if self._is_module else path

    def run(self) -> None:
        main = ModuleType("__main__")
        namespace = vars(main)
        namespace["__builtins__"] = builtins
        if _HAS_CACHED:
            namespace["__cached__"] = None
        if sys.version_info < (3, 14):
            namespace["__annotations__"] = {}
        try:
            code = (
                self._load_module(namespace)
                if self._is_module or self._is_packed
                else self._load_script(namespace)
            )
        except Exception as error:
            targets.suppress_target_warnings()
            if isinstance(error, UsageError):
                raise
            raise ProgramError(error) from None  # a syntax error, or one from a package's __init__
        sys.modules["__main__"] = main
        if "__mp_main__" in sys.modules:  # the name under which workers send back the script's objects
            sys.modules["__mp_main__"] = main
        try:
            exec(code, namespace)
        except SystemExit:
            raise
        except BaseException as error:
            raise ProgramError(error) from None

    def _load_script(self, namespace: dict[str, Any]) -> CodeType:
        path = os.path.join(os.getcwd(), self._name)
        namespace.update(__file__=path, __loader__=importlib.machinery.SourceFileLoader("__main__", path))
        try:
            source = Path(path).read_bytes()
        except OSError as error:
            raise UsageError(f"Cannot read {self._name}: {error.strerror}.") from None
        return _compile(source, path)

    def _load_module(self, namespace: dict[str, Any]) -> CodeType:
        try:
            if self._is_packed:
                _, spec, code = runpy._get_main_module_details(_NotFound)  # type: ignore[attr-defined]
            else:
                _, spec, code = runpy._get_module_details(self._name, _NotFound)  # type: ignore[attr-defined]
                sys.argv[0] = spec.origin
        except _NotFound as error:
            raise UsageError(f"{error}.") from None
        namespace.update(__file__=spec.origin, __loader__=spec.loader, __package__=spec.parent, __spec__=spec)
        if _HAS_CACHED:
            namespace["__cached__"] = spec.cached
        source = spec.loader.get_source(spec.name) if targets.script_targets() else None
        return code if source is None else _compile(source, spec.origin)


def _compile(source: str | bytes, path: str) -> CodeType:
    if not (wanted := targets.script_targets()):
        return compile(source, path, "exec", dont_inherit=True)
    tree = compile(source, path, "exec", ast.PyCF_ONLY_AST, dont_inherit=True)
    assert isinstance(tree, ast.Module)
    bound = set(_bound_names(tree))
    for target in wanted:
        if target.path[0] not in bound and "*" not in bound:
            raise target.missing(target.path[0], bound)
    _watch(tree)
    return compile(tree, path, "exec", dont_inherit=True)


def _bound_names(node: ast.AST) -> Iterator[str]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, _SCOPES):
            yield child.name
            yield from (
                name for inner in ast.walk(child) if isinstance(inner, ast.Global) for name in inner.names
            )
        elif isinstance(child, ast.alias):
            yield child.asname or child.name.partition(".")[0]
        elif isinstance(child, ast.Name) and isinstance(child.ctx, ast.Store):
            yield child.id
        else:
            yield from _bound_names(child)


def _watch(node: ast.AST) -> None:
    """Add a hook after each top-level statement, which wraps the target names as they appear.

    A script defines its loop and calls it in one go, so there is no later moment.
    """
    for field in ("body", "orelse", "finalbody", "handlers", "cases"):
        statements = getattr(node, field, None)
        if not isinstance(statements, list):
            continue
        watched: list[ast.AST] = []
        for statement in statements:
            watched.append(statement)
            if not isinstance(statement, _SCOPES):
                _watch(statement)
            is_future = isinstance(statement, ast.ImportFrom) and statement.module == "__future__"
            is_docstring = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
            if isinstance(statement, ast.stmt) and not (is_future or is_docstring):
                hook = ast.parse(_AFTER_STATEMENT).body[0]
                for part in ast.walk(hook):
                    ast.copy_location(part, statement)
                watched.append(hook)
        setattr(node, field, watched)


def without_our_frames(error: BaseException) -> BaseException:
    """Take our frames out of the tracebacks of an exception and its causes, and return it."""
    seen: set[int] = set()
    waiting: list[BaseException | None] = [error]
    while waiting:
        if (current := waiting.pop()) is None or id(current) in seen:
            continue
        seen.add(id(current))
        entries, entry = [], current.__traceback__
        while entry is not None:
            filename = entry.tb_frame.f_code.co_filename
            if not filename.startswith(_PACKAGE) and f"{os.sep}wrapt{os.sep}" not in filename:
                entries.append(entry)
            entry = entry.tb_next
        kept = None
        for entry in reversed(entries):
            kept = TracebackType(kept, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
        current.__traceback__ = kept
        waiting += [current.__cause__, current.__context__, *getattr(current, "exceptions", ())]
    return error


def as_uncaught(carrier: ProgramError) -> BaseException:
    """Return the exception to leave `main` with, so that Python picks the exit code or dies by SIGINT."""
    error = without_our_frames(carrier.args[0])
    traceback, hook = error.__traceback__, sys.excepthook

    def report(kind: type[BaseException], value: BaseException, _: TracebackType | None) -> None:
        hook(kind, value.with_traceback(traceback), traceback)

    sys.excepthook = report
    return error
