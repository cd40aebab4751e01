"""What a tool requires, set against what its run was granted."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from turnspan._base.errors import UsageError
from turnspan._base.faults import contained
from turnspan._model import names
from turnspan._model.entries import Attributes

# What one source grants: a fixed set, or a callable that is asked at each action.
Grant = frozenset[str] | Callable[[], Iterable[str] | None]

_MOST_LISTED = 256


def as_set(permissions: Any, argument: str) -> frozenset[str]:
    """Read one name, or a list of names, as a set. `argument` names the value in an error."""
    if isinstance(permissions, str):
        return frozenset({permissions})
    if isinstance(permissions, Iterable):
        chosen = frozenset(permissions)
        if all(isinstance(permission, str) for permission in chosen):
            return chosen
    raise UsageError(f"{argument} must be a list of strings, not {permissions!r:.100}.")


def as_grant(permissions: Any) -> Grant | None:
    """Read a `permissions` argument."""
    if permissions is None or callable(permissions):
        return permissions  # type: ignore[no-any-return]
    return as_set(permissions, "permissions")


def granted(grants: Iterable[Grant]) -> frozenset[str] | None:
    """The permissions that every source grants. None if there is no source, or one's answer is unknown."""
    agreed = None
    for grant in grants:
        answer = None
        with contained("the permissions callable"):
            given = grant() if callable(grant) else grant
            answer = None if given is None else as_set(given, "permissions")
        if answer is None:
            return None
        agreed = answer if agreed is None else agreed & answer
    return agreed


class Permissions(NamedTuple):
    """What a tool call, or a whole turn, required and was granted. None is unknown."""

    required: frozenset[str] | None = None
    granted: frozenset[str] | None = None
    missing: frozenset[str] = frozenset()

    @classmethod
    def of(cls, required: frozenset[str] | None, granted: frozenset[str] | None) -> "Permissions":
        """Compare what one call requires with what is granted."""
        if required is None or granted is None:
            return cls(required, granted)
        return cls(required, granted, required - granted)

    def joined(self, later: "Permissions") -> "Permissions":
        """Combine two calls. A permission that either lacked when it ran counts as missing."""
        required = self.required if later.required is None else later.required.union(self.required or ())
        granted = self.granted if later.granted is None else later.granted
        return Permissions(required, granted, self.missing | later.missing)

    @property
    def excess(self) -> frozenset[str]:
        """What was granted and not required."""
        return frozenset() if self.required is None or self.granted is None else self.granted - self.required

    @property
    def verdict(self) -> str:
        """`ok`, `missing`, `excess` or `unknown`."""
        if self.required is None or self.granted is None:
            return "unknown"
        return "missing" if self.missing else "excess" if self.excess else "ok"

    def write(self, attributes: Attributes, sanitizer: Callable[[str], str]) -> None:
        """Add the lists that are known to a span's attributes."""
        if self.required is None and self.granted is None:
            return
        listed = {
            names.PERMISSIONS_REQUIRED: self.required,
            names.PERMISSIONS_GRANTED: self.granted,
            names.PERMISSIONS_MISSING: self.missing or None,
            names.PERMISSIONS_EXCESS: self.excess or None,
        }
        for name, permissions in listed.items():
            if permissions is not None:
                attributes[name] = tuple(map(sanitizer, sorted(permissions)[:_MOST_LISTED]))


UNKNOWN = Permissions()
