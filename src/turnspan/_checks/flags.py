"""Choosing the rules in force, and applying them to the turns of a run."""

from collections.abc import Mapping
from typing import Any

from turnspan._checks.rule import Rule, RunMemory
from turnspan._checks.rules import RULES, live_rules
from turnspan._model.facts import TurnFacts


def tuned(changes: Mapping[str, Any], known: Mapping[str, Rule] | None = None) -> dict[str, float]:
    """The rules in force after a user's changes, with their thresholds. `known` defaults to live rules."""
    known = live_rules() if known is None else known
    in_force = {name: rule.threshold.default if rule.threshold else 0 for name, rule in known.items()}
    for name, change in changes.items():
        if name not in known:
            raise ValueError(f"there is no rule {name!r}; the rules are {', '.join(sorted(known))}")
        if type(change) is not bool and (threshold := known[name].threshold) is not None:
            in_force[name] = threshold.read(name, change)
        elif change not in (True, False):
            raise ValueError(f"{name} can only be on or off")
        elif not change:
            del in_force[name]
    return in_force


class Checker:
    """Flags the turns of one run, which it must be given in order."""

    __slots__ = ("_action_checks", "_memory", "_turn_checks", "repeats")

    def __init__(self, in_force: Mapping[str, float]) -> None:
        rules = [(rule, in_force[rule.name]) for rule in RULES if rule.name in in_force]
        self._action_checks = [
            (rule.name, rule.check_action, limit) for rule, limit in rules if rule.check_action
        ]
        self._turn_checks = [(rule.name, rule.check, limit) for rule, limit in rules if rule.check]
        self._memory = RunMemory()
        self.repeats = self._memory.repeats  # a guard reads it, so it counts even when its rule is off

    def check(self, turn: TurnFacts) -> dict[str, str]:
        """The reason for each rule that fires."""
        self.repeats.add(turn)
        fired: dict[str, str] = {}
        # In reverse, so that the first action's reason overwrites the others.
        for action in reversed(turn.actions):
            for name, check_action, threshold in self._action_checks:
                if reason := check_action(action, threshold):
                    fired[name] = reason
        for name, check, threshold in self._turn_checks:
            if reason := check(turn, threshold, self._memory):
                fired[name] = reason
        return fired
