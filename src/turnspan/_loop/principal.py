"""`Principal`: who a piece of work is for, and what it may do."""

from typing import NamedTuple, TypeVar

from turnspan._checks.guard import Guard
from turnspan._checks.permissions import Grant
from turnspan._loop.budgets import GuardInForce, Spending
from turnspan._loop.specs import AgentSpec

Item = TypeVar("Item")


class Principal(NamedTuple):
    """The user, conversation, grants and guards in force. It never changes, and travels with the work.

    It holds only what the program declared. Work may do what every one of its grants allows, and must pass
    every one of its guards.
    """

    user_id: str | None = None
    conversation_id: str | None = None
    context_grants: tuple[Grant, ...] = ()  # from `context` blocks
    agent_grants: tuple[Grant, ...] = ()  # from the nearest `@agent` that declares permissions
    guards: tuple[GuardInForce, ...] = ()
    is_checking: bool = False  # inside a guard's check of an answer, which must not guard itself
    outer: "Principal | None" = None  # what held outside the innermost `context` block

    @property
    def grants(self) -> tuple[Grant, ...]:
        """Every source of permissions, once."""
        return _union(self.agent_grants, self.context_grants)

    def in_context(
        self, user_id: str | None, conversation_id: str | None, grant: Grant | None
    ) -> "Principal":
        """The principal inside a `context` block."""
        return self._replace(
            user_id=user_id or self.user_id,
            conversation_id=conversation_id or self.conversation_id,
            context_grants=self.context_grants if grant is None else _union(self.context_grants, (grant,)),
            outer=self,
        )

    def working_for(self, run: "Principal") -> "Principal":
        """The principal of work that is done here for a run: the limits of both apply."""
        if run is self:
            return self
        return self._replace(
            agent_grants=_union(run.grants, self.agent_grants), guards=_union(run.guards, self.guards)
        )

    def for_run(self, spec: AgentSpec, general: Guard | None, spending: Spending) -> "Principal":
        """The principal of a run that starts here. `general` is the `guard` setting, for a top-level run."""
        general = None if self.is_checking else general
        own = [GuardInForce(guard, spending) for guard in dict.fromkeys((general, spec.guard)) if guard]
        return self._replace(
            agent_grants=self.agent_grants if spec.permissions is None else (spec.permissions,),
            guards=(*[held for held in self.guards if held.guard is not general], *own),
        )


def _union(first: tuple[Item, ...], second: tuple[Item, ...]) -> tuple[Item, ...]:
    return (*first, *[item for item in second if item not in first]) if first and second else first or second
