"""Facts about a turn that are told to the state machine, and that no request or reply shows."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from turnspan._checks.permissions import Permissions

if TYPE_CHECKING:  # `turnspan.turn` imports this module, and must not load the rest
    from turnspan._turns.actions import Action
    from turnspan._turns.inputs import Refusal, Spent


class Thought(NamedTuple):
    """The thought, as the program states it."""

    text: str


class StatedAction(NamedTuple):
    """An action that the program states. The first one replaces those that were read from text."""

    name: str
    input: Any
    at: int


class Observation(NamedTuple):
    """What the next action that lacks a result returned, as the program states it."""

    text: str


class Answer(NamedTuple):
    """The answer, as the program states it."""

    text: str


class AgentState(NamedTuple):
    """The agent's own state before or after the turn, as sanitized JSON."""

    before: str | None = None
    after: str | None = None


class Approval(NamedTuple):
    """A decision on an action, and who made it."""

    approved: bool
    by: str | None


class ModelName(NamedTuple):
    """The model that replied, learnt after its call began."""

    name: str


class UnseenCall(NamedTuple):
    """A model call that only the program saw."""

    spent: Spent
    model: str | None


class ToolRefused(NamedTuple):
    """A guard refused one of the turn's tools."""

    refusal: Refusal
    withholds_reply: bool = False  # it was refused as the model asked for it, with no wrapper


class PolicyApplied(NamedTuple):
    """What a policy says of an action's tool, which may not be wrapped."""

    action: Action
    permissions: Permissions
    writes: bool


class ToolDeclared(NamedTuple):
    """How a running tool's declared permissions compare with those granted."""

    action: Action
    missing: tuple[str, ...]
    unneeded: tuple[str, ...]
    is_dispatcher: bool


class Unparsed(NamedTuple):
    """The framework could not read the reply, and will ask again."""


class WorkInside(NamedTuple):
    """A model call or a run was made by this action's unwrapped tool."""

    action: Action


Note = (
    Thought
    | StatedAction
    | Observation
    | Answer
    | AgentState
    | Approval
    | ModelName
    | UnseenCall
    | ToolRefused
    | PolicyApplied
    | ToolDeclared
    | Unparsed
    | WorkInside
)
