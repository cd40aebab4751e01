"""Replacing attributes of other people's classes, and putting them back."""

from collections.abc import Callable
from typing import Any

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

    def on_undo(self, undo: Callable[[], object]) -> None:
        """Have `undo` called with the rest, for a change that is not one attribute."""
        self._undo.append(undo)

    def undo(self) -> None:
        """Undo every change, newest first."""
        while self._undo:
            self._undo.pop()()
