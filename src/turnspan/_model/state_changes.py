"""What changed between a turn's two snapshots of the agent's state."""

from collections.abc import Iterator
from typing import Any

from turnspan._model.values import from_json

Change = dict[str, Any]  # "path", and "before" and "after" where there was a value
_ABSENT = object()


def _decoded(snapshot: str | None) -> Any:
    """The value in a snapshot. A plain string, or JSON that was cut, stays text."""
    return _ABSENT if snapshot is None else from_json(snapshot, snapshot)


def state_changes(before: str | None, after: str | None) -> list[Change]:
    """Return each value that differs between two snapshots, with its path, such as `cart[1]`."""
    return list(_changes("", _decoded(before), _decoded(after)))


def _changes(path: str, before: Any, after: Any) -> Iterator[Change]:
    if isinstance(before, dict) and isinstance(after, dict):
        for key in before | after:
            inner = f"{path}.{key}" if path else key
            yield from _changes(inner, before.get(key, _ABSENT), after.get(key, _ABSENT))
    elif isinstance(before, list) and isinstance(after, list):
        for position in range(max(len(before), len(after))):
            old, new = (items[position] if position < len(items) else _ABSENT for items in (before, after))
            yield from _changes(f"{path}[{position}]", old, new)
    elif before != after or isinstance(before, bool) != isinstance(after, bool):
        values = {"before": before, "after": after}
        yield {"path": path} | {side: value for side, value in values.items() if value is not _ABSENT}
