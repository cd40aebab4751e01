"""`context`: facts that apply to the runs inside it."""

from collections.abc import Callable, Iterable
from typing import Self

from turnspan._checks.permissions import as_grant, granted
from turnspan._loop import scope
from turnspan._loop.specs import Ambient, Grant


class context:
    """Use with `with` or `async with`. What is left out is inherited from an outer block.

    Permissions only narrow: a run has those that every block around it and its `@agent` grant.
    """

    def __init__(
        self,
        conversation_id: object = None,
        user_id: object = None,
        permissions: Iterable[str] | Callable[[], Iterable[str] | None] | None = None,
    ) -> None:
        self._own = Ambient(
            None if conversation_id is None else str(conversation_id),
            None if user_id is None else str(user_id),
            as_grant(permissions),
        )

    def __enter__(self) -> Self:
        here, own = scope.current.get(), self._own
        outer = here.ambient
        ambient = Ambient(
            own.conversation_id or outer.conversation_id,
            own.user_id or outer.user_id,
            _both(outer.permissions, own.permissions),
            outer,
        )
        scope.current.set(here._replace(ambient=ambient))
        return self

    def __exit__(self, *_: object) -> None:
        # No token is kept, so one instance can serve many tasks, and a generator may close elsewhere.
        here = scope.current.get()
        if here.ambient.outer is not None:
            scope.current.set(here._replace(ambient=here.ambient.outer))

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *_: object) -> None:
        self.__exit__()


def _both(outer: Grant | None, inner: Grant | None) -> Grant | None:
    if outer is None or inner is None:
        return outer if inner is None else inner
    if isinstance(outer, frozenset) and isinstance(inner, frozenset):
        return outer & inner
    return lambda: granted((outer, inner))
