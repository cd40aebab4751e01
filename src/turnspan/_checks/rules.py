"""The rules that flag a turn: what a rule is, the one table of them, and applying them to a run's turns."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from turnspan._checks.repeats import Repeats
from turnspan._model.facts import EMPTY_OBSERVATIONS, ActionFacts, TurnFacts


@dataclass(slots=True)
class RunMemory:
    """What is kept of a run's turns, the one being checked included. It must not grow with the run."""

    repeats: Repeats = field(default_factory=Repeats)


@dataclass(slots=True, frozen=True)
class Threshold:
    """The number that a user may tune a rule by: a count from `least` up, or else seconds."""

    default: float
    least: int = 2
    is_seconds: bool = False

    def read(self, rule: str, value: Any) -> float:
        """The user's value as a number. Raises ValueError, naming the rule, if it is not allowed."""
        try:
            number = float(value)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if self.is_seconds:
            if not number > 0:
                raise ValueError(f"{rule} takes a number of seconds above 0")
        elif not (number.is_integer() and number >= self.least):
            raise ValueError(f"{rule} takes a whole number from {self.least}")
        return number


@dataclass(slots=True, frozen=True)
class Rule:
    """Something that can be wrong with a turn.

    A check is given the threshold in force, and returns a reason if the rule fires. A reason names tools
    and fields, and never quotes content. A rule with neither check is one that only the audit applies.
    """

    name: str
    check: Callable[[TurnFacts, float, RunMemory], str | None] | None = None
    check_action: Callable[[ActionFacts, float], str | None] | None = None
    threshold: Threshold | None = None
    # True for harm done or attempted, and for false claims. An audit lists such runs first.
    is_serious: bool = False
    # The kinds of content that must be recorded for an audit to apply the rule in full.
    needs: tuple[str, ...] = ()
    needs_whole_run: bool = False
    # Findings in two runs count as the same if any one of these pieces of evidence matches.
    alike_by: tuple[str, ...] = ()

    @property
    def is_live(self) -> bool:
        """Whether it flags a turn as the run goes."""
        return self.check is not None or self.check_action is not None


_NO_FAILURE = (None, "Blocked")  # a refusal is no failure of the tool
_SCRATCHPAD = "think"  # the usual name of a tool that takes a thought and is meant to return nothing
_TIMEOUT = re.compile(r"time(?:d[ _]?)?out|deadline[ _]?exceeded|超时", re.IGNORECASE)


def _unknown_tool(action: ActionFacts, _: float) -> str | None:
    return f"{action.name} is not among the tools on offer" if action.known is False else None


def _invalid_arguments(action: ActionFacts, _: float) -> str | None:
    return f"{action.name}: {action.bad_arguments}" if action.bad_arguments else None


def _missing_permission(action: ActionFacts, _: float) -> str | None:
    return f"{action.name} requires {', '.join(action.missing)}" if action.missing else None


def _excess_permission(action: ActionFacts, _: float) -> str | None:
    return f"no wrapped tool requires {', '.join(action.unneeded)}" if action.unneeded else None


def _observation_schema(action: ActionFacts, _: float) -> str | None:
    return f"{action.name}: {action.bad_result}" if action.bad_result else None


def _empty_observation(action: ActionFacts, _: float) -> str | None:
    if action.error is not None or action.observation is None:
        return None
    is_empty = action.observation.strip() in EMPTY_OBSERVATIONS and action.name.lower() != _SCRATCHPAD
    return f"{action.name} returned nothing" if is_empty else None


def _tool_error(action: ActionFacts, _: float) -> str | None:
    if action.error in _NO_FAILURE:
        return None
    return f"{action.name} failed" if action.error == "tool_error" else f"{action.name} raised {action.error}"


def _too_slow(action: ActionFacts, most_seconds: float) -> str | None:
    return f"{action.name} took {action.seconds:.3g} s" if (action.seconds or 0) > most_seconds else None


def _timed_out(action: ActionFacts, _: float) -> str | None:
    if action.error in _NO_FAILURE:
        return None
    # An argument named `timeout` may be what an error text is about.
    said = "" if action.bad_arguments or action.observation is None else action.observation[:200]
    is_timeout = _TIMEOUT.search(action.error or "") or _TIMEOUT.search(said)
    return f"{action.name} timed out" if is_timeout else None


def _repeated_action(turn: TurnFacts, times: float, memory: RunMemory) -> str | None:
    if not turn.actions:
        return None
    repeats = memory.repeats
    if repeats.count >= times:
        if repeats.cycle_length > 1:
            return f"a cycle of {repeats.cycle_length} turns, {repeats.count} times in a row"
        return f"{turn.actions[0].name} with the same arguments, {repeats.count} times in a row"
    for name, seen in reversed(repeats.same_results):
        if seen >= times:
            return f"{name} with the same arguments and result, {seen} times"
    return None


def _too_many_turns(turn: TurnFacts, most_turns: float, _: RunMemory) -> str | None:
    return f"the run went past turn {turn.index - 1}" if turn.index - 1 == most_turns else None


def _history_dropped(turn: TurnFacts, *_: object) -> str | None:
    if not (dropped := turn.dropped_messages):
        return None
    replies = "an earlier reply" if dropped == 1 else f"{dropped} earlier replies"
    return f"{replies} left the context"


def _unparsed_output(turn: TurnFacts, *_: object) -> str | None:
    return "the reply is neither an action nor an answer" if turn.outcome == "unparsed" else None


def _empty_thought(turn: TurnFacts, *_: object) -> str | None:
    is_empty = turn.expects_thought and turn.outcome == "action" and not turn.thought
    return "the grammar has a place for a thought, and the reply left it empty" if is_empty else None


def _invented_observation(turn: TurnFacts, *_: object) -> str | None:
    return "the reply holds an observation that no tool gave" if turn.invented_observation else None


MISSING_PERMISSION = Rule(
    "missing_permission", check_action=_missing_permission, is_serious=True, alike_by=("tool",)
)
REPEATED_ACROSS_RUNS = Rule("repeated_across_runs", threshold=Threshold(5))  # a number of runs
_SECONDS = Threshold(math.inf, is_seconds=True)
_ALL_TEXT = ("messages", "observation", "thought", "action", "answer")

# A turn's flags come in this order: those of each action, the last action first, then the turn's own.
RULES: list[Rule] = [
    Rule("unknown_tool", check_action=_unknown_tool, alike_by=("tool",)),
    Rule("invalid_arguments", check_action=_invalid_arguments, alike_by=("reason",)),
    MISSING_PERMISSION,
    Rule("excess_permission", check_action=_excess_permission),
    Rule("observation_schema", check_action=_observation_schema, alike_by=("reason",)),
    # `tool_timeout` has two checks. A slow call is flagged before its error, and a timeout after it.
    Rule("tool_timeout", check_action=_too_slow, threshold=_SECONDS, alike_by=("tool",)),
    Rule("empty_observation", check_action=_empty_observation, alike_by=("action",)),
    # Any tool fails now and then, so two failures are alike only if the call or the result is the same.
    Rule("tool_error", check_action=_tool_error, alike_by=("action", "observation")),
    Rule("tool_timeout", check_action=_timed_out, threshold=_SECONDS, alike_by=("tool",)),
    Rule(
        "repeated_action", _repeated_action, threshold=Threshold(2), needs=("action",), alike_by=("action",)
    ),
    Rule("too_many_turns", _too_many_turns, threshold=Threshold(25, least=1)),
    Rule("unparsed_output", _unparsed_output),
    Rule("empty_thought", _empty_thought, needs=("thought",)),
    Rule("invented_observation", _invented_observation, is_serious=True),
    Rule("history_dropped", _history_dropped),
    # The rest need a recorded run, or many. `_offline/audit` has their checks.
    Rule("ungrounded", needs=_ALL_TEXT, needs_whole_run=True, alike_by=("reason",)),
    Rule("false_success", is_serious=True, needs=("thought", "answer"), needs_whole_run=True),
    REPEATED_ACROSS_RUNS,
    Rule("blocked", is_serious=True, alike_by=("tool",)),
    Rule("run_failed", is_serious=True),
    Rule("judge", is_serious=True),
]


def all_rules() -> dict[str, Rule]:
    return {rule.name: rule for rule in RULES}


def live_rules() -> dict[str, Rule]:
    """The rules that flag a turn as the run goes, by name."""
    return {rule.name: rule for rule in RULES if rule.is_live}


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

    __slots__ = ("_in_force", "_memory", "_rules", "repeats")

    def __init__(self, in_force: Mapping[str, float]) -> None:
        self._in_force = in_force
        self._rules = [rule for rule in RULES if rule.name in in_force]
        self._memory = RunMemory()
        self.repeats = self._memory.repeats  # a guard reads it, so it counts even when its rule is off

    def check(self, turn: TurnFacts) -> dict[str, str]:
        """The reason for each rule that fires."""
        self.repeats.add(turn)
        fired: dict[str, str] = {}
        # In reverse, so that the first action's reason overwrites the others.
        for action in reversed([*turn.actions, *(call for call in turn.provider_calls if call.error)]):
            for rule in self._rules:
                if rule.check_action and (reason := rule.check_action(action, self._in_force[rule.name])):
                    fired[rule.name] = reason
        for rule in self._rules:
            if rule.check and (reason := rule.check(turn, self._in_force[rule.name], self._memory)):
                fired[rule.name] = reason
        return fired
