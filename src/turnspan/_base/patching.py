"""Replacing attributes of other people's classes, and putting them back."""

import functools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any

import wrapt

from turnspan._base.faults import contained

_MISSING = object()


class Patches:
    """A list of changes that can be undone together."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []

    def replace(self, owner: Any, name: str, replacement: Any) -> None:
        """Set an attribute of a class, module or object until `undo`."""
        original = vars(owner).get(name, _MISSING)
        setattr(owner, name, replacement)

        def restore() -> None:
            # If someone has patched over us since, ours stays in their chain and calls through.
            if vars(owner).get(name) is replacement:
                delattr(owner, name) if original is _MISSING else setattr(owner, name, original)

        self._undo.append(restore)

    def replacing(self, owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
        """A decorator that puts a function in place of this one, with the same name and signature."""
        return lambda new: self.replace(owner, name, functools.wraps(getattr(owner, name))(new))

    def replace_copies(self, name: str, original: Any, replacement: Any) -> None:
        """Replace a function in every module that has it under this name, as `from x import name` gives."""
        for module in list(sys.modules.values()):
            if type(module) is ModuleType and module.__dict__.get(name) is original:
                self.replace(module, name, replacement)

    def fitting(self, library: str = "a library") -> AbstractContextManager[None]:
        """A block that relies on a library's shape. Its errors are kept from the program."""
        return contained(f"patching {library}")

    def on_undo(self, undo: Callable[[], object]) -> None:
        """Have `undo` called with the rest, for a change that is not one attribute."""
        self._undo.append(undo)

    def undo(self) -> None:
        """Undo every change, newest first."""
        while self._undo:
            self._undo.pop()()


def when_imported(patches: Patches, name: str, patch: Callable[[Patches, Any], None]) -> None:
    """Call `patch` with a module once the program has imported it, unless the patches are undone by then."""
    pending = [patches]
    patches.on_undo(pending.clear)

    def hook(module: ModuleType) -> None:
        if pending:
            with patches.fitting(name):
                patch(pending[0], module)

    wrapt.register_post_import_hook(hook, name)
