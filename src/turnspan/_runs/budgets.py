"""Counting what a run spends against its guards' budgets.

A run that begins after its guarded parent has ended may have `max_turns` turns of its own. The first call
of an `@llm` function counts as a turn only when it returns.
"""

import time
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary

from turnspan._base.errors import Blocked
from turnspan._base.faults import warn_once
from turnspan._base.locks import Lock
from turnspan._checks.guard import Guard
from turnspan._model.records import Usage

if TYPE_CHECKING:  # decorators import this module, and must not load the rest
    from turnspan._turns.actions import Action

RULES = ("max_turns", "max_repeats", "max_seconds", "max_tokens", "max_cost_usd")
_adding = Lock()
# The guards that let each action run when the model asked for it, before any wrapper saw it.
admitted_by: "WeakKeyDictionary[Action, tuple[Guard, ...]]" = WeakKeyDictionary()


class Spending:
    """What one run has used, with all the work that it started. Many threads may add to it."""

    def __init__(self) -> None:
        self.started = time.monotonic()
        self.tokens = 0
        self.usd = 0.0
        self.has_been_charged = False
        self.largest_call, self.dearest_call = 0, 0.0
        self.in_flight: dict[Any, None] = {}  # the `Claim` of each model call under way
        self.turns_before = 0  # of earlier runs that this one carries on
        self.turns = 0  # of the run, and of the other agents whose turns count as its own
        self.unmeasured: set[str] = set()  # the rules that could not be enforced

    def add(self, tokens: int, usd: float) -> None:
        """Count one model call."""
        with _adding:
            self.tokens += tokens
            self.usd += usd
            self.largest_call, self.dearest_call = max(self.largest_call, tokens), max(self.dearest_call, usd)
            self.has_been_charged = True

    def add_turns(self, turns: int) -> None:
        """Count turns that have begun."""
        with _adding:
            self.turns += turns

    def carry_on(self, earlier: "Spending", turns: int) -> None:
        """Start from what an earlier run spent, since this one only goes on with its loop."""
        self.tokens, self.usd, self.started = earlier.tokens, earlier.usd, earlier.started
        self.turns_before = earlier.turns_before + turns


class GuardInForce(NamedTuple):
    """A guard, and the spending of the run that it was put on."""

    guard: Guard
    spending: Spending


def over_budget(
    guards: Sequence[GuardInForce], own: Sequence[Spending], new_turns: int, repeats: int, *, takes_over: bool
) -> Blocked | None:
    """The refusal of a model call, if any guard's budget is used up.

    Turns and repeats count against the guards whose spending is in `own`, which has the run's first. They
    count against every guard if the run `takes_over` the loop of a guarded run that it is not a part of.
    """
    for guard, spending in guards:
        if spending in own or takes_over:
            counted = spending if spending in own else own[0]
            if (
                guard.max_turns is not None
                and counted.turns_before + counted.turns + new_turns > guard.max_turns
            ):
                return Blocked(f"the run has reached turn {guard.max_turns}, its limit", "max_turns")
            if guard.max_repeats is not None and repeats > guard.max_repeats:
                return Blocked(f"the same action came {repeats} times in a row", "max_repeats")
        seconds = time.monotonic() - spending.started
        if guard.max_seconds is not None and seconds >= guard.max_seconds:
            return Blocked(f"the run has taken {seconds:.3g} s of {guard.max_seconds:g}", "max_seconds")
        if guard.max_tokens is not None and spending.tokens >= guard.max_tokens:
            return Blocked(f"the run has used {spending.tokens} tokens of {guard.max_tokens}", "max_tokens")
        if guard.max_cost_usd is not None and spending.usd >= guard.max_cost_usd:
            return Blocked(f"the run has cost ${spending.usd:.4g} of ${guard.max_cost_usd:g}", "max_cost_usd")
    return None


def charge(guards: Sequence[GuardInForce], usage: Usage, cost: float | None, known: float = 0.0) -> None:
    """Count a model call against every guard, and warn of a budget that it cannot be counted against.

    For a call with no `cost`, `known` is what those of its parts that have a price come to.
    """
    for spending in {spending for _, spending in guards}:
        spending.add((usage.input or 0) + (usage.output or 0), known if cost is None else cost)
    has_usage = usage.input is not None or usage.output is not None
    for guard, spending in guards:
        for rule, measured in (("max_tokens", has_usage), ("max_cost_usd", cost is not None)):
            if getattr(guard, rule) is not None and not measured:
                spending.unmeasured.add(rule)
                missed = f"a model call that has no {'price: set prices' if has_usage else 'token counts'}"
                if known and rule == "max_cost_usd":
                    missed = "all of a model call: only the part that has a price is counted"
                warn_once(rule, f"the Guard's {rule} cannot count {missed}.")


def note_unwrapped_action(guards: Sequence[GuardInForce], action: "Action") -> None:
    """Say which rules could not stand before an action that the loop ran without a wrapper."""
    if action.error == Blocked.__name__ and not action.is_inferred:
        return  # it was stopped at the reply
    for held in guards:
        guard, name = held.guard, action.name
        rules = guard._rules_for(name)
        if guard in admitted_by.get(action, ()):
            rules = [rule for rule in rules if rule == "tool_timeout"]
            if action.is_inferred:
                guard._ledger.settle(name, failed=action.error is not None)
        why = (
            "the loop runs a tool that is not wrapped. Wrap its tools with @turnspan.tool, --tool or --tools"
        )
        note_unenforced([held], rules, why)


def note_unenforced(guards: Sequence[GuardInForce], rules: Collection[str] | None, why: str) -> None:
    """Say that some of the guards' rules do not hold: warn once, and list them on each guard's run.

    `rules` are names of a Guard's arguments, or None for all. Those that a guard lacks are passed over.
    """
    for guard, spending in guards:
        if named := [rule for rule in guard._rules_in_use() if rules is None or rule in rules]:
            spending.unmeasured.update(named)
            rules_named = ", ".join(named)
            warn_once(f"unenforced {rules_named}", f"the Guard's {rules_named} cannot be enforced: {why}.")
