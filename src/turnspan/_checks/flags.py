"""The rules that flag a turn. A reason names tools and fields, and never quotes content."""

import math
import re
from collections import deque
from collections.abc import Mapping
from typing import Any

from turnspan._model.facts import ActionFacts, TurnFacts

# Each rule, with its default threshold if it has one.
THRESHOLDS: dict[str, float | None] = {
    "unknown_tool": None,
    "invalid_arguments": None,
    "unparsed_output": None,
    "empty_thought": None,
    "repeated_action": 2,  # occurrences
    "too_many_turns": 25,
    "tool_error": None,
    "tool_timeout": math.inf,  # seconds after which a call that did return is flagged too
    "empty_observation": None,
    "observation_schema": None,
    "invented_observation": None,
    "history_dropped": None,
    "missing_permission": None,
    "excess_permission": None,
}
OPT_IN: frozenset[str] = frozenset()
BLOCKED = "Blocked"  # the error type of a refused tool, which is no failure of the tool
EMPTY = frozenset({"", "null", "None"})

_LONGEST_CYCLE = 4
_REMEMBERED_RESULTS = 256
_DEEPEST_COMPARED = 32
_SCRATCHPAD = "think"  # the usual name of a tool that takes a thought and is meant to return nothing
_TIMEOUT = re.compile(r"time(?:d[ _]?)?out|deadline[ _]?exceeded|超时", re.IGNORECASE)


def tuned(
    changes: Mapping[str, Any], thresholds: Mapping[str, float | None] = THRESHOLDS
) -> dict[str, float]:
    """The rules in force, each with its threshold."""
    rules = {name: threshold or 0 for name, threshold in thresholds.items() if name not in OPT_IN}
    for name, change in changes.items():
        if name not in thresholds:
            raise ValueError(f"there is no rule {name!r}; the rules are {', '.join(thresholds)}")
        default = thresholds[name]
        if type(change) is not bool and default is not None:
            rules[name] = _threshold(name, change)
        elif change not in (True, False):
            raise ValueError(f"{name} can only be on or off")
        elif change:
            rules[name] = default or 0
        else:
            rules.pop(name, None)
    return rules


def _threshold(name: str, value: Any) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    least = 1 if name == "too_many_turns" else 2
    if name == "tool_timeout":
        if not number > 0:
            raise ValueError(f"{name} takes a number of seconds above 0")
    elif not (number.is_integer() and number >= least):
        raise ValueError(f"{name} takes a whole number from {least}")
    return number


def _canonical(value: Any, depth: int = 0) -> Any:
    """Hashable, and blind to the order of keys."""
    kind = type(value)
    if kind is not dict and kind is not list:
        # Not the number itself: -1 and -2 have one hash, as have 1 and True.
        return value if kind is str else (repr(value),)
    if depth > _DEEPEST_COMPARED:
        return None
    if kind is list:
        return tuple([item if type(item) is str else _canonical(item, depth + 1) for item in value])
    return frozenset(
        [(key, item if type(item) is str else _canonical(item, depth + 1)) for key, item in value.items()]
    )


class Repeats:
    """Counts how often a run has come round to the same actions."""

    __slots__ = ("_recent", "_results", "_streaks", "count")

    def __init__(self) -> None:
        self._recent: deque[list[int]] = deque(maxlen=_LONGEST_CYCLE)
        self._streaks = [0] * _LONGEST_CYCLE
        self._results: dict[int, int] = {}
        self.count = 0  # rounds in a row, up to the latest turn

    def add(self, turn: TurnFacts, threshold: float) -> str | None:
        """Takes the next turn in, and says how it repeats if that has happened `threshold` times."""
        if not turn.actions:
            if turn.outcome == "final":
                # After an answer, the same lookup serves a new question.
                self._recent.clear()
                self._results.clear()
                self._streaks, self.count = [0] * _LONGEST_CYCLE, 0
            return None
        reason, calls, results = None, [], self._results
        for action in turn.actions:
            calls.append(call := hash((action.name, _canonical(action.input))))
            # Coming back to a call later is sound if its result has changed meanwhile.
            if action.observation is not None or action.error is not None:
                key = hash((call, action.observation, action.error))
                seen = results[key] = results.pop(key, 0) + 1
                if seen >= threshold:
                    reason = f"{action.name} with the same arguments and result, {seen} times"
                elif len(results) > _REMEMBERED_RESULTS:
                    del results[next(iter(results))]
        calls.sort()  # parallel calls in another order are the same calls
        length = self._count_rounds(calls)
        if self.count < threshold:
            return reason
        if length > 1:
            return f"a cycle of {length} turns, {self.count} times in a row"
        return f"{turn.actions[0].name} with the same arguments, {self.count} times in a row"

    def _count_rounds(self, calls: list[int]) -> int:
        """Sets `count`, and returns the length of the cycle that it refers to."""
        self.count, length = 1, 0
        if calls not in self._recent:
            self._streaks = [0] * _LONGEST_CYCLE
        else:
            for back, earlier in enumerate(self._recent):
                streak = self._streaks[back] = self._streaks[back] + 1 if earlier == calls else 0
                if (rounds := 1 + streak // (back + 1)) > self.count:
                    self.count, length = rounds, back + 1
        self._recent.appendleft(calls)
        return length


class Checker:
    """Flags the turns of one run, which it must be given in order."""

    __slots__ = ("_rules", "repeats")

    def __init__(self, rules: Mapping[str, float]) -> None:
        self._rules = rules
        self.repeats = Repeats()  # a guard reads it, so it counts even when its rule is off

    def check(self, turn: TurnFacts) -> dict[str, str]:
        """The reason for each rule that fires."""
        rules = self._rules
        fired: dict[str, str] = {}
        # The last action goes first, so that the reason which stays is the first action's.
        for action in reversed(turn.actions):
            self._check_action(action, fired)
        if reason := self.repeats.add(turn, rules.get("repeated_action", math.inf)):
            fired["repeated_action"] = reason
        if turn.index - 1 == rules.get("too_many_turns"):
            fired["too_many_turns"] = f"the run went past turn {turn.index - 1}"
        if turn.outcome == "unparsed":
            fired["unparsed_output"] = "the reply is neither an action nor an answer"
        if turn.expects_thought and turn.outcome == "action" and not turn.thought:
            fired["empty_thought"] = "the grammar has a place for a thought, and the reply left it empty"
        if turn.invented_observation:
            fired["invented_observation"] = "the reply holds an observation that no tool gave"
        if dropped := turn.dropped_messages:
            replies = "an earlier reply" if dropped == 1 else f"{dropped} earlier replies"
            fired["history_dropped"] = f"{replies} left the context"
        return {name: reason for name, reason in fired.items() if name in rules} if fired else fired

    def _check_action(self, action: ActionFacts, fired: dict[str, str]) -> None:
        name, error, observation = action.name, action.error, action.observation
        if action.known is False:
            fired["unknown_tool"] = f"{name} is not among the tools on offer"
        if action.bad_arguments:
            fired["invalid_arguments"] = f"{name}: {action.bad_arguments}"
        if action.missing:
            fired["missing_permission"] = f"{name} requires {', '.join(action.missing)}"
        if action.unneeded:
            fired["excess_permission"] = f"no wrapped tool requires {', '.join(action.unneeded)}"
        if action.bad_result:
            fired["observation_schema"] = f"{name}: {action.bad_result}"
        if (action.seconds or 0) > self._rules.get("tool_timeout", math.inf):
            fired["tool_timeout"] = f"{name} took {action.seconds:.3g} s"
        if error is None:
            if observation is not None and observation.strip() in EMPTY and name.lower() != _SCRATCHPAD:
                fired["empty_observation"] = f"{name} returned nothing"
        elif error != BLOCKED:
            fired["tool_error"] = f"{name} failed" if error == "tool_error" else f"{name} raised {error}"
            # An argument named `timeout` may be what an error text is about.
            said = "" if action.bad_arguments or observation is None else observation[:200]
            if _TIMEOUT.search(error) or _TIMEOUT.search(said):
                fired["tool_timeout"] = f"{name} timed out"
