"""`Principal`: who a piece of work is for, and what it may do."""

from typing import NamedTuple, TypeVar

from turnspan._base.workers import Worker, current_worker
from turnspan._checks.guard import Guard
from turnspan._checks.permissions import Grant
from turnspan._checks.specs import AgentSpec
from turnspan._model.tags import Tags, joined
from turnspan._runs.budgets import GuardInForce, Spending

Item = TypeVar("Item")


class Owner(NamedTuple):
    """Whose work it is. Work joins an inferred run only if both have the same owner."""

    user_id: str | None
    conversation_id: str | None
    agent: object  # stands for the call of an `@agent` that the work was begun in, if any
    is_traced: bool = True

    @property
    def is_declared(self) -> bool:
        """Whether the program has said whose work it is."""
        return self[:3] != (None, None, None)


class Block:
    """One entry into a `context` block that says whose work it is."""

    def __init__(self) -> None:
        self.worker, self.is_open = current_worker(), True


class Principal(NamedTuple):
    """The user, conversation, grants and guards in force. It never changes, and travels with the work.

    It holds only what the program declared round the work: a run that is found by inference lends no grant.
    Work may do what every one of its grants allows, and must pass every one of its guards.
    """

    user_id: str | None = None
    conversation_id: str | None = None
    agent: object = None  # see `Owner`
    context_grants: tuple[Grant, ...] = ()  # from `context` blocks
    agent_grants: tuple[Grant, ...] = ()  # from every `@agent` round the work
    # Grants of a caller, or of the user who started this thread. They only restrict.
    ceilings: tuple[Grant, ...] = ()
    guards: tuple[GuardInForce, ...] = ()
    tags: Tags = ()
    is_traced: bool = True  # or else nothing is recorded, though the guards apply
    is_checking: bool = False  # inside a guard's check of an answer, which must not guard itself
    block: Block | None = None  # the one that named the user, or else the conversation, or else a tag
    outer: "Principal | None" = None  # what held outside the innermost `context` block

    @property
    def owner(self) -> Owner:
        """Whose work this is."""
        return Owner(self.user_id, self.conversation_id, self.agent, self.is_traced)

    @property
    def grants(self) -> tuple[Grant, ...]:
        """Every source of permissions, once."""
        own = _union(self.agent_grants, self.context_grants)
        return own and _union(own, self.ceilings)

    def differs_from(self, other: "Principal") -> bool:
        """Whether the two declare different users or conversations, or only one is recorded."""
        pairs = ((self.user_id, other.user_id), (self.conversation_id, other.conversation_id))
        is_anothers = any(ours and theirs and ours != theirs for ours, theirs in pairs)
        return is_anothers or self.is_traced != other.is_traced

    def is_left_by_another(self, user_id: str | None) -> bool:
        """Whether this came along from the thread or task of a user other than `user_id`.

        That is so in a shared worker that happened to be started during someone's request.
        """
        is_another = bool(user_id and self.user_id) and user_id != self.user_id
        return is_another and not self.is_declared_by(current_worker())

    def is_declared_by(self, worker: Worker) -> bool:
        """Whether that very thread or task said whose work this is."""
        return self.block is not None and self.block.worker == worker

    def in_context(
        self,
        user_id: str | None,
        conversation_id: str | None,
        grant: Grant | None,
        tags: Tags = (),
        *,
        is_traced: bool = True,
    ) -> "Principal":
        """The principal inside a `context` block."""
        base = self.for_nobody() if self.is_left_by_another(user_id) else self
        names_owner = user_id or (
            not base.user_id and (conversation_id or (tags and not base.conversation_id))
        )
        return base._replace(
            user_id=user_id or base.user_id,
            conversation_id=conversation_id or base.conversation_id,
            context_grants=base.context_grants if grant is None else _union(base.context_grants, (grant,)),
            tags=joined(base.tags, tags) if tags else base.tags,
            is_traced=is_traced and base.is_traced,
            block=Block() if names_owner else base.block,
            outer=self,
        )

    def for_nobody(self) -> "Principal":
        """This principal without its user and conversation. Its guards and grants still restrict it."""
        base: Principal | None = self
        while base is not None and (
            base.user_id or base.conversation_id or (base.block and base.block is self.block)
        ):
            base = base.outer
        return (base or Principal())._replace(agent=None, block=None).limited_by(self)

    def limited_by(self, other: "Principal") -> "Principal":
        """This principal, able to do nothing that the other could not."""
        ceilings = _union(self.ceilings, _union(other.grants, other.ceilings))
        return self._replace(ceilings=ceilings, guards=_union(other.guards, self.guards))

    def working_for(self, run: "Principal") -> "Principal":
        """The principal of work that is done here for a run: its guards and agent's grants limit it."""
        if run.guards is self.guards and run.agent_grants is self.agent_grants:
            return self
        return self._replace(
            guards=_union(run.guards, self.guards), ceilings=_union(self.ceilings, run.agent_grants)
        )

    def inside(self, run: "Principal") -> "Principal":
        """The principal of work in a run that started after this one was put in force."""
        return self._replace(
            user_id=self.user_id or run.user_id,
            agent=run.agent,
            agent_grants=_union(run.agent_grants, self.agent_grants),
            ceilings=_union(run.ceilings, self.ceilings),
            guards=run.guards,
        )

    def with_grant(self, grant: Grant | None) -> "Principal":
        """The principal that also has, and is also limited by, what its agent is granted."""
        return self if grant is None else self._replace(agent_grants=_union(self.agent_grants, (grant,)))

    def for_run(
        self, spec: AgentSpec, general: tuple[Guard, ...], spending: Spending, *, is_agent: bool
    ) -> "Principal":
        """The principal of a run that starts here. `general` has the guards for every top-level run."""
        general = () if self.is_checking else general
        own = [GuardInForce(guard, spending) for guard in dict.fromkeys((*general, spec.guard)) if guard]
        return self._replace(
            agent=object() if is_agent else self.agent,
            agent_grants=self.with_grant(spec.permissions).agent_grants,
            guards=(*[held for held in self.guards if held.guard not in general], *own),
        )

    def for_answer_check(self) -> "Principal":
        """The principal of a guard's check of an answer: the same user, free of the run and its guards."""
        return self._replace(agent=None, agent_grants=(), guards=(), is_checking=True)


def _union(first: tuple[Item, ...], second: tuple[Item, ...]) -> tuple[Item, ...]:
    return (*first, *[item for item in second if item not in first]) if first and second else first or second
