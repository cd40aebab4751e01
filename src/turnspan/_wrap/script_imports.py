"""Foreseeing the modules that a script can import once it has extended `sys.path`. Nothing is run."""

import ast
import os
import pkgutil
import warnings
from collections.abc import Iterator
from pathlib import Path

_PARENTS_TRIED = 3
_LONGEST_PATH = 512


def foreseen_modules(script: str) -> set[str]:
    """The top-level names that a script imports and, if it changes the path, those in folders it names."""
    try:
        with warnings.catch_warnings(action="ignore"):  # Python gives them when it runs the script
            tree = ast.parse(Path(script).read_bytes())
    except (OSError, SyntaxError, ValueError, RecursionError):
        return set()  # running the script says what is wrong with it
    nodes = list(ast.walk(tree))
    names = {name.partition(".")[0] for node in nodes for name in _imported(node)}
    if any(map(_changes_path, nodes)):
        bases = {Path.cwd(), *Path(script).resolve().parents[:_PARENTS_TRIED]}
        named = {"", *(path for node in nodes for path in _paths(node))}
        folders = {os.path.normpath(base / path) for base in bases for path in named}
        names.update(module.name for module in pkgutil.iter_modules(filter(os.path.isdir, folders)))
    return names


def _imported(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    return [node.module] if isinstance(node, ast.ImportFrom) and node.module and not node.level else []


def _changes_path(node: ast.AST) -> bool:
    if isinstance(node, ast.ImportFrom):
        return node.module in ("sys", "site") and any(a.name in ("path", "addsitedir") for a in node.names)
    if not (isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name)):
        return False
    return (node.value.id, node.attr) in (("sys", "path"), ("site", "addsitedir"))


def _paths(node: ast.AST) -> Iterator[str]:
    """A statement's strings, each alone and all joined, as `root / "vendor" / "lib"` joins them."""
    if isinstance(node, ast.Expr | ast.Assign | ast.AnnAssign | ast.AugAssign | ast.For):
        inside = ast.walk(node.iter if isinstance(node, ast.For) else node)
        strings = sorted(
            (each.lineno, each.col_offset, each.value)
            for each in inside
            if isinstance(each, ast.Constant) and isinstance(each.value, str)
        )
        parts = [text for _, _, text in strings]
        for path in (*parts, "/".join(parts).lstrip("/")):
            if len(path) <= _LONGEST_PATH:
                yield path
