"""Finding the run whose one prompt has grown, by a reply and its observation, into a new prompt."""

import bisect
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from operator import attrgetter

from turnspan import _grammar as grammar
from turnspan._loop import match_keys
from turnspan._loop.machine.history import common_prefix, insertion
from turnspan._loop.match_state import RunMatchState
from turnspan._loop.principal import Owner

_MOST_COMPARED = 64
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
    ) -> RunMatchState | None:
        """A run of this owner that `text` may have grown from. `with_line` finds runs by their `line`."""
        if (listed := self._by_owner.get(owner)) is None:
            return None
        hint = hint if hint in self._listed else None
        for match in _likely(listed, text, hint, with_line):
            if _grew(match, text, surely=match is hint):
                return match
        return hint if hint is not None and _grew_at_all(hint, text) else None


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


def _grew(match: RunMatchState, text: str, *, surely: bool) -> bool:
    """Whether `text` is the run's prompt with its last reply added. `surely`: it comes from the same task."""
    if len(text) <= len(match.text) // 2:
        return False
    start, added, kept = insertion(match.text, text)
    if not (added.strip() and all(match_keys.holds(added, snippet) for snippet in match.expected_snippets)):
        return False
    return kept or (len(text) - len(added) >= min(len(match.text) // 2, 200) and (surely or start >= 200))


def _grew_at_all(match: RunMatchState, text: str) -> bool:
    start, added, kept = insertion(match.text, text)
    return kept and bool(added.strip()) and (start == len(match.text) or grammar.has_labels(added))
