"""`context`: facts that apply to the runs inside it."""

from collections.abc import Callable, Iterable, Mapping
from typing import Self

from turnspan._base.faults import warn_once
from turnspan._checks.permissions import as_grant
from turnspan._model.tags import Tags, is_tag_key
from turnspan._model.values import printed
from turnspan._runs import scope


def _read_tags(given: object) -> Tags:
    """Tags often come from a request, so a bad one is left out and never stops the program."""
    if not isinstance(given, Mapping):
        warn_once("tags", f"tags must be a dict, not a {type(given).__name__}, so they are left out.")
        return ()
    if not all(map(is_tag_key, given)):
        warn_once("tag key", "a tag is left out, since its key is not up to 64 letters, digits, _, . or -.")
    usable = ((key, value) for key, value in given.items() if is_tag_key(key) and value is not None)
    return tuple((str(key), value if type(value) is str else printed(value)) for key, value in usable)


class context:
    """Say whose runs these are, and what they may do. Use with `with` or `async with`.

    What is left out is inherited from an outer block. Permissions only narrow: a run has those that every
    block around it and its `@agent` grant. `tags` add to those of outer blocks. With `trace=False` nothing
    inside is recorded, and guards still apply.
    """

    def __init__(
        self,
        conversation_id: object = None,
        user_id: object = None,
        permissions: Iterable[str] | Callable[[], Iterable[str] | None] | None = None,
        tags: Mapping[str, object] | None = None,
        trace: bool = True,
    ) -> None:
        self._conversation_id = None if conversation_id is None else str(conversation_id)
        self._user_id = None if user_id is None else str(user_id)
        self._grant = as_grant(permissions)
        self._tags, self._is_traced = () if tags is None else _read_tags(tags), bool(trace)

    def __enter__(self) -> Self:
        here = scope.in_force()
        inside = here.principal.in_context(
            self._user_id, self._conversation_id, self._grant, self._tags, is_traced=self._is_traced
        )
        if here.principal.is_left_by_another(self._user_id):
            here = here.for_nobody()
        scope.current.set(here._replace(principal=inside, before_block=scope.inherited()))
        return self

    def __exit__(self, *_: object) -> None:
        # No token is kept, so one instance can serve many tasks, and a generator may close elsewhere.
        here = scope.inherited()
        if here.before_block is not None and (outer := here.principal.outer) is not None:
            if (block := here.principal.block) is not None and block is not outer.block:
                block.is_open = False
            scope.current.set(here.before_block)

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *_: object) -> None:
        self.__exit__()
