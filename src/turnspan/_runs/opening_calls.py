"""Calls of wrapped tools that belonged to no turn. The next request may show that they resumed one."""

from contextvars import ContextVar
from typing import NamedTuple

from turnspan._checks.permissions import Permissions
from turnspan._model.entries import SpanData
from turnspan._runs.principal import Owner
from turnspan._turns.actions import Action

_MOST_KEPT = 8


class OpeningCall(NamedTuple):
    """A finished call, and whose it was."""

    action: Action
    span: SpanData
    permissions: Permissions
    owner: Owner


# The latest that were made from this thread or task outside any run.
outside_runs: ContextVar[tuple[OpeningCall, ...]] = ContextVar("turnspan.opening_calls", default=())


def with_call(calls: tuple[OpeningCall, ...], call: OpeningCall) -> tuple[OpeningCall, ...]:
    """The latest few of these calls, and one more."""
    return (*calls[1 - _MOST_KEPT :], call)


def take_outside_runs(owner: Owner) -> tuple[OpeningCall, ...]:
    """Hand over this owner's calls that were made here outside any run, and forget them all."""
    if calls := outside_runs.get():
        outside_runs.set(())
    return tuple(call for call in calls if call.owner == owner)
