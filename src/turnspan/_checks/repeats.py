"""Counting how often a run repeats the same actions."""

from collections import deque
from typing import Any

from turnspan._model.facts import TurnFacts

_LONGEST_CYCLE = 4
_REMEMBERED_RESULTS = 256
_DEEPEST_COMPARED = 32


def _canonical(value: Any, depth: int = 0) -> Any:
    """A hashable form of a JSON value, the same whatever the order of its keys."""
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
    """How the latest turn of a run repeats earlier ones. It keeps a bounded number of hashes."""

    __slots__ = ("_recent", "_results", "_streaks", "count", "cycle_length", "same_results")

    def __init__(self) -> None:
        self._recent: deque[list[int]] = deque(maxlen=_LONGEST_CYCLE)
        self._streaks = [0] * _LONGEST_CYCLE
        self._results: dict[int, int] = {}
        self.count = 0  # rounds in a row, up to the latest turn
        self.cycle_length = 0  # the turns in each of those rounds
        # The latest turn's tools that have given the same result for the same arguments, and how often.
        self.same_results: list[tuple[str, int]] = []

    def add(self, turn: TurnFacts) -> None:
        """Count the next turn."""
        self.same_results = []
        if not turn.actions:
            if turn.outcome == "final":
                # After an answer, the same lookup serves a new question.
                self._recent.clear()
                self._results.clear()
                self._streaks, self.count = [0] * _LONGEST_CYCLE, 0
            return
        calls, results = [], self._results
        for action in turn.actions:
            calls.append(call := hash((action.name, _canonical(action.input))))
            # Repeating an earlier call is no fault if its result has changed.
            if action.observation is not None or action.error is not None:
                key = hash((call, action.observation, action.error))
                seen = results[key] = results.pop(key, 0) + 1
                if seen > 1:
                    self.same_results.append((action.name, seen))
                elif len(results) > _REMEMBERED_RESULTS:
                    del results[next(iter(results))]
        calls.sort()  # parallel calls in another order are the same calls
        self._count_rounds(calls)

    def _count_rounds(self, calls: list[int]) -> None:
        self.count, self.cycle_length = 1, 0
        if calls not in self._recent:
            self._streaks = [0] * _LONGEST_CYCLE
        else:
            for back, earlier in enumerate(self._recent):
                streak = self._streaks[back] = self._streaks[back] + 1 if earlier == calls else 0
                if (rounds := 1 + streak // (back + 1)) > self.count:
                    self.count, self.cycle_length = rounds, back + 1
        self._recent.appendleft(calls)
