"""Finding the run whose one prompt has grown, by a reply and its observation, into a new prompt."""

import bisect
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from operator import attrgetter
from typing import Generic, Protocol, TypeVar

from turnspan._model.records import Request
from turnspan._read import grammar
from turnspan._runs.principal import Owner
from turnspan._turns.guesses.quotations import has_whole
from turnspan._turns.history import common_prefix, insertion, prompt_text

SNIPPET = 48  # how many characters of a reply, or of an argument, are looked for
_MOST_TRIES = 64
_BEFORE_PARTING, _AFTER_PARTING = 512, 8192  # characters round the first difference of two prompts
_MOST_COMPARED = 64
_SHORTEST_TELLING_REPLY = 16  # a shorter one may be in anybody's prompt
_NUMBER = re.compile(r"\d+")
_text = attrgetter("text")


class Candidate(Protocol):
    """What the search reads of a run. `RunMatchState` explains each field."""

    text: str
    opening: str
    line: str
    expected_snippets: list[str]

    @property
    def owner(self) -> Owner: ...

    @property
    def last_reply(self) -> str: ...


_Match = TypeVar("_Match", bound=Candidate)


class GrowingPrompts(Generic[_Match]):
    """The open runs whose next prompt may be their last one grown, sorted by that prompt. It has no lock."""

    def __init__(self) -> None:
        self._by_owner: dict[Owner, list[_Match]] = {}
        self._listed: set[_Match] = set()

    def __len__(self) -> int:
        return len(self._listed)

    def __contains__(self, match: object) -> bool:
        return match in self._listed

    def add(self, match: _Match) -> None:
        """List a run. Its `text` must not change until it is discarded."""
        if match not in self._listed:
            self._listed.add(match)
            bisect.insort(self._by_owner.setdefault(match.owner, []), match, key=_text)

    def discard(self, match: _Match) -> None:
        """Take a run off the list, if it is on it."""
        if match in self._listed:
            self._listed.remove(match)
            listed = self._by_owner[match.owner]
            del listed[listed.index(match, bisect.bisect_left(listed, match.text, key=_text))]
            if not listed:
                del self._by_owner[match.owner]

    def find(
        self,
        text: str,
        owner: Owner,
        hint: _Match | None,
        with_line: Callable[[str], Iterable[_Match]],
    ) -> list[_Match]:
        """This owner's runs that `text` is likeliest to have grown from. `with_line` finds runs by `line`."""
        if (listed := self._by_owner.get(owner)) is None:
            return []
        hint = hint if hint in self._listed else None
        rebuilt: list[_Match] = []
        seen: set[_Match] = set()
        for match in chain(_likely(listed, text, hint, with_line), _rivals(rebuilt, with_line)):
            if match in seen or len(text) <= len(match.text) // 2:
                continue
            seen.add(match)
            start, added, kept = insertion(match.text, text)
            if not (added.strip() and all(holds(added, each) for each in match.expected_snippets)):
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


def _rivals(found: list[_Match], with_line: Callable[[str], Iterable[_Match]]) -> Iterator[_Match]:
    """The runs whose last reply has the same line as one of these, so that it cannot tell them apart."""
    for line in {match.line for match in found}:
        yield from islice(with_line(line), _MOST_COMPARED)


def _likely(
    listed: list[_Match],
    text: str,
    hint: _Match | None,
    with_line: Callable[[str], Iterable[_Match]],
) -> Iterator[_Match]:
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
    around = _window(text, parting)
    lines = set(map(str.strip, around.split("\n")))
    closest = beside if hint is None else [hint, *beside]
    quoted = [match for match in closest if match.line in lines]
    for line in lines:
        quoted += islice(with_line(line), _MOST_COMPARED)
    # A history holds earlier replies too, so the run that has come furthest is tried first.
    yield from sorted(quoted, key=lambda match: -len(match.text))
    yield from [match for match in closest if match.expected_snippets[-1] in text]
    if text.find("\n", parting, -1) >= 0:  # a reply and its observation take more than a line
        near = listed[max(at - _MOST_COMPARED, 0) : at + 2]
        yield from [match for match in reversed(near) if match.expected_snippets[-1] in around]


def _gained_its_reply(match: Candidate, text: str) -> bool:
    """Whether `text` has the run's last action more often than the template has it, as in a list of tools."""
    return all(text.count(snippet) > match.opening.count(snippet) for snippet in match.expected_snippets)


def _keeps_opening(match: Candidate, text: str) -> bool:
    """Whether `text` still has all of the run's first prompt, and so the same question and name."""
    return _has_lines(text, match.opening)


def _keeps_opening_but_for_numbers(match: Candidate, text: str) -> bool:
    """The same, for a prompt that shows a clock or counts its steps."""
    return _has_lines(_NUMBER.sub("0", text), _NUMBER.sub("0", match.opening))


def _quotes_whole_reply(match: Candidate, text: str) -> bool:
    """Whether `text` has all of the run's last reply, which is the proof when the opening has changed."""
    reply = match.last_reply
    return len(reply) >= _SHORTEST_TELLING_REPLY and text.count(reply) > match.opening.count(reply)


def _has_lines(text: str, earlier: str) -> bool:
    """Whether `text` has each line of `earlier`. A line may have grown, as `Thought:` does."""
    changed = set(earlier.split("\n")).difference(text.split("\n"))
    return len(changed) <= _MOST_COMPARED and all(has_whole(text, line) for line in changed)


def _grew_at_all(match: Candidate, text: str) -> bool:
    """Whether `text` is the run's prompt with a step added. A longer question adds no line and no label."""
    start, added, kept = insertion(match.text, text)
    is_new_line = start == len(match.text) and "\n" in text[start - 1 :]
    return kept and bool(added.strip()) and (is_new_line or grammar.has_labels(added))


def growing_text(request: Request) -> str:
    """The prompt in which a scratchpad may be growing. The instructions may say whose it is."""
    text = prompt_text(request)
    return f"{request.instructions}\n{text}" if request.instructions else text


def holds(text: str, snippet: str) -> bool:
    """Whether the text has the snippet as whole words, so that `2-0` is not found in `22-0`."""
    opens, closes = _is_word(snippet[:1]), len(snippet) < SNIPPET and _is_word(snippet[-1:])
    at = -1
    for _ in range(_MOST_TRIES):
        if (at := text.find(snippet, at + 1)) < 0:
            return False
        # The letter of an escape, as in `\\nsearch`, is no part of a word.
        joined = opens and at > 0 and _is_word(text[at - 1]) and text[max(at - 2, 0)] != "\\"
        if not (joined or (closes and _is_word(text[at + len(snippet) : at + len(snippet) + 1]))):
            return True
    return False


def _is_word(character: str) -> bool:
    return character.isascii() and character.isalnum()


def line_with(reply: str, snippet: str) -> str:
    """The last line of a reply that holds the snippet, or else its last line."""
    reply = reply.strip()
    at = reply.rfind(snippet) % (len(reply) + 1)
    return reply[reply.rfind("\n", 0, at) + 1 :].partition("\n")[0].strip()


def _window(text: str, parting: int) -> str:
    """The text round the point where a prompt first differs from its nearest. The last reply is there."""
    return text[max(parting - _BEFORE_PARTING, 0) : parting + _AFTER_PARTING]
