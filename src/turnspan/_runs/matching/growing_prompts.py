"""Finding the run whose one prompt has grown, by a reply and its observation, into a new prompt."""

import bisect
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from operator import attrgetter

from turnspan._read import grammar
from turnspan._runs.matching import match_keys
from turnspan._runs.matching.match_state import RunMatchState
from turnspan._runs.principal import Owner
from turnspan._turns.guesses.quotations import has_whole
from turnspan._turns.history import common_prefix, insertion

_MOST_COMPARED = 64
_SHORTEST_TELLING_REPLY = 16  # a shorter one may be in anybody's prompt
_NUMBER = re.compile(r"\d+")
_text = attrgetter("text")


class GrowingPrompts:
    """The open runs whose next prompt may be their last one grown, sorted by that prompt. It has no lock."""

    def __init__(self) -> None:
        self._by_owner: dict[Owner, list[RunMatchState]] = {}
        self._listed: set[RunMatchState] = set()

    def __len__(self) -> int:
        return len(self._listed)

    def __contains__(self, match: object) -> bool:
        return match in self._listed

    def add(self, match: RunMatchState) -> None:
        """List a run. Its `text` must not change until it is discarded."""
        if match not in self._listed:
            self._listed.add(match)
            bisect.insort(self._by_owner.setdefault(match.position.owner, []), match, key=_text)

    def discard(self, match: RunMatchState) -> None:
        """Take a run off the list, if it is on it."""
        if match in self._listed:
            self._listed.remove(match)
            listed = self._by_owner[match.position.owner]
            del listed[listed.index(match, bisect.bisect_left(listed, match.text, key=_text))]
            if not listed:
                del self._by_owner[match.position.owner]

    def find(
        self,
        text: str,
        owner: Owner,
        hint: RunMatchState | None,
        with_line: Callable[[str], Iterable[RunMatchState]],
    ) -> list[RunMatchState]:
        """This owner's runs that `text` is likeliest to have grown from. `with_line` finds runs by `line`."""
        if (listed := self._by_owner.get(owner)) is None:
            return []
        hint = hint if hint in self._listed else None
        rebuilt: list[RunMatchState] = []
        seen: set[RunMatchState] = set()
        for match in chain(_likely(listed, text, hint, with_line), _rivals(rebuilt, with_line)):
            if match in seen or len(text) <= len(match.text) // 2:
                continue
            seen.add(match)
            start, added, kept = insertion(match.text, text)
            if not (added.strip() and all(match_keys.holds(added, each) for each in match.expected_snippets)):
                continue
            if kept:
                return [match]
            shares_enough = len(text) - len(added) >= min(len(match.text) // 2, 200)
            if shares_enough and (match is hint or start >= 200) and _gained_its_reply(match, text):
                rebuilt.append(match)
        if hint is not None and _grew_at_all(hint, text):
            return [hint]
        for is_theirs in (_keeps_opening, _keeps_opening_but_for_numbers, _quotes_whole_reply):
            if found := [match for match in rebuilt if is_theirs(match, text)]:
                return found
        return []


def _rivals(
    found: list[RunMatchState], with_line: Callable[[str], Iterable[RunMatchState]]
) -> Iterator[RunMatchState]:
    """The runs whose last reply has the same line as one of these, so that it cannot tell them apart."""
    for line in {match.line for match in found}:
        yield from islice(with_line(line), _MOST_COMPARED)


def _likely(
    listed: list[RunMatchState],
    text: str,
    hint: RunMatchState | None,
    with_line: Callable[[str], Iterable[RunMatchState]],
) -> Iterator[RunMatchState]:
    """The runs that a prompt may have grown from, the likeliest first."""
    if len(listed) == 1:
        yield listed[0]
        return
    # In sorted order, the prompts that share the most with this one stand next to it.
    at = bisect.bisect_right(listed, text, key=_text)
    beside = listed[max(at - 1, 0) : at + 1]
    nearest = hint if hint is not None and hint.text == beside[0].text else beside[0]
    if text.startswith(nearest.text) and text.find(f"{nearest.line}\n", len(nearest.text)) >= 0:
        yield nearest
    parting = max([common_prefix(match.text, text) for match in beside])
    window = match_keys.window(text, parting)
    lines = set(map(str.strip, window.split("\n")))
    closest = beside if hint is None else [hint, *beside]
    quoted = [match for match in closest if match.line in lines]
    for line in lines:
        quoted += islice(with_line(line), _MOST_COMPARED)
    # A history holds earlier replies too, so the run that has come furthest is tried first.
    yield from sorted(quoted, key=lambda match: -len(match.text))
    yield from [match for match in closest if match.expected_snippets[-1] in text]
    if text.find("\n", parting, -1) >= 0:  # a reply and its observation take more than a line
        near = listed[max(at - _MOST_COMPARED, 0) : at + 2]
        yield from [match for match in reversed(near) if match.expected_snippets[-1] in window]


def _gained_its_reply(match: RunMatchState, text: str) -> bool:
    """Whether `text` has the run's last action more often than the template has it, as in a list of tools."""
    return all(text.count(snippet) > match.opening.count(snippet) for snippet in match.expected_snippets)


def _keeps_opening(match: RunMatchState, text: str) -> bool:
    """Whether `text` still has all of the run's first prompt, and so the same question and name."""
    return _has_lines(text, match.opening)


def _keeps_opening_but_for_numbers(match: RunMatchState, text: str) -> bool:
    """The same, for a prompt that shows a clock or counts its steps."""
    return _has_lines(_NUMBER.sub("0", text), _NUMBER.sub("0", match.opening))


def _quotes_whole_reply(match: RunMatchState, text: str) -> bool:
    """Whether `text` has all of the run's last reply. Nothing less will do where other words have changed."""
    reply = match.last_reply
    return len(reply) >= _SHORTEST_TELLING_REPLY and text.count(reply) > match.opening.count(reply)


def _has_lines(text: str, earlier: str) -> bool:
    """Whether `text` has each line of `earlier`. A line may have grown, as `Thought:` does."""
    changed = set(earlier.split("\n")).difference(text.split("\n"))
    return len(changed) <= _MOST_COMPARED and all(has_whole(text, line) for line in changed)


def _grew_at_all(match: RunMatchState, text: str) -> bool:
    """Whether `text` is the run's prompt with a step added. A longer question adds no line and no label."""
    start, added, kept = insertion(match.text, text)
    is_new_line = start == len(match.text) and "\n" in text[start - 1 :]
    return kept and bool(added.strip()) and (is_new_line or grammar.has_labels(added))
