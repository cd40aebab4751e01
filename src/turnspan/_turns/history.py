"""What a run remembers of its requests, and what is new in the next one."""

from array import array
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import compress, islice, repeat
from itertools import count as counting
from operator import eq, itemgetter, ne, not_
from typing import Any, Literal, NamedTuple

from turnspan._model.call_paths import CallPath
from turnspan._model.records import Message, Request, text_message, text_of
from turnspan._model.values import comparable_copy, size_of
from turnspan._read.grammar import SideRole
from turnspan._turns.prompts import SYSTEM_ROLES

LONGEST_QUOTED = 2000  # how many characters of a reply are kept, to look for in later requests
_MOST_REMEMBERED = 64
_PROMPT_MESSAGES = 4
_LONGEST_REPLY = 128  # in messages
_OPENING = 4  # the first messages, among which the question is
_LIKENESS = 40  # two prompts are alike if they start with this many of the same characters
_GROWING = 4  # the last messages, in which a prompt may be growing
_KEPT_OF_A_MESSAGE = 256
_WIRE_BYTES, _HASH_BYTES = 300, 24


class Loss(NamedTuple):
    """What became of a history from which replies were dropped."""

    before: list[Message]
    gone: list[Message]
    unseen: list[int]  # the positions of the messages that were not sent before
    window: int | None  # how many replies remain, if they are the latest and a new one follows them


@dataclass(slots=True)
class Delta:
    """How a request differs from the one before it."""

    shape: Literal["first", "extended", "grown", "rewritten"]
    new: list[Message]
    offset: int  # how many messages are left out of `new`
    added: str | None = None  # the text that a growing or rebuilt prompt gained
    text_offset: int | None = None
    dropped: int = 0  # earlier turns' messages that are no longer sent
    # Stretches of the previous request that are sent again: [position, earlier position, length].
    carried: list[list[int]] = field(default_factory=list)
    loss: Loss | None = None  # if replies were dropped from a list of messages


def _all_but(changed: Iterable[int], count: int) -> list[list[int]]:
    """The stretches of unchanged messages, in the form of `Delta.carried`."""
    starts = [0, *(position + 1 for position in changed)]
    return [[a, a, b - a] for a, b in zip(starts, [*changed, count], strict=True) if a < b]


def common_prefix(first: str, second: str) -> int:
    """The length of the start that two texts share. Halving lets the characters be compared in C."""
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        if second.startswith(first[low:middle], low):
            low = middle
        else:
            high = middle - 1
    return low


def insertion(before: str, after: str) -> tuple[int, str, bool]:
    """Where two texts first differ, what the second has there, and whether all of the first is kept."""
    if after.startswith(before):
        return len(before), after[len(before) :], True
    start = common_prefix(before, after)
    tail = common_prefix(before[start:][::-1], after[start:][::-1])
    return start, after[start : len(after) - tail], start + tail == len(before)


class History:
    """The messages of a run's previous request."""

    __slots__ = (
        *("_first_growth", "_hashes", "_is_weighed", "_marks", "_on_server", "_wire"),
        *("__weakref__", "held_bytes", "messages"),
    )

    def __init__(self, *, is_weighed: bool = True) -> None:
        self._is_weighed = is_weighed  # if not, `held_bytes` stays 0
        self.messages: list[Message] = []
        self._wire: list[Any] = []  # the same messages, as they were sent
        self._on_server = 0  # how many earlier messages the provider keeps for the conversation
        self._first_growth: str | None = None  # the first text added to a growing prompt
        self._hashes: array[int] | None = None  # of the messages, while it is shrunk
        self._marks: list[tuple[int, int]] = []  # the fingerprint and bytes of those that a rewrite has met
        self.held_bytes = 0

    def shrink(self, *, keeps_latest: bool) -> None:
        """Keep only each message's hash, the question and the start of the last, until the next request."""
        if self._hashes is None:
            messages, self._marks = self.messages, []
            self._hashes = array("q", map(fingerprint, messages))
            count = max(len(messages) - _GROWING, 0) if keeps_latest else len(messages)
            blanks = {role: text_message(role, "") for role in {message["role"] for message in messages}}
            for at, message in enumerate(messages[:count]):
                role, text = message["role"], text_of(message)
                is_question = role == "user" and len(text) <= _KEPT_OF_A_MESSAGE and at < _OPENING
                is_kept = is_question or at == len(messages) - 1
                messages[at] = text_message(role, text[:_KEPT_OF_A_MESSAGE]) if is_kept else blanks[role]
            self._wire[:count] = [None] * count
            self.held_bytes = self._bytes_of(messages[count:]) + _HASH_BYTES * count

    def _restore(self, request: Request) -> None:
        """Take back from a request each message that was shrunk. One that it lacks has left the history."""
        hashes, self._hashes = self._hashes or (), None
        sent = {fingerprint(request.message(at)): at for at in range(len(request.items))}
        for at, known in enumerate(hashes):
            if known in sent:
                self._wire[at], self.messages[at] = _read(request, sent[known])
        self.held_bytes = self._bytes_of(self.messages)

    def is_edited_in(self, request: Request) -> bool:
        """Whether any message differs from the one last sent at the same position."""
        return next(self._changes(request), None) is not None

    def _changes(self, request: Request) -> Iterator[int]:
        """The positions of such messages. The whole history is compared, so that part runs in C."""
        differing = compress(counting(), map(ne, self._wire, request.items))
        return (position for position in differing if self._differs(request, position))

    def _differs(self, request: Request, position: int) -> bool:
        message = request.message(position)
        is_shrunk_copy = self._hashes is not None and fingerprint(message) == self._hashes[position]
        return message != self.messages[position] and not is_shrunk_copy

    def is_outgrown_by(self, request: Request) -> bool:
        """Whether the request has more messages than the last one."""
        return len(request.items) > len(self._wire)

    def is_added_to_by(self, request: Request) -> bool:
        """Whether the request is the last one with more messages, and none changed."""
        return self.is_outgrown_by(request) and not self.is_edited_in(request)

    def is_extended_by(self, request: Request) -> bool:
        """Whether the request is the last one with more messages, or with more text in its last message."""
        changed, last = list(islice(self._changes(request), 2)), len(self.messages) - 1
        if changed == [last]:
            return text_of(request.message(last)).startswith(text_of(self.messages[last]) + "\n")
        return not changed and self.is_outgrown_by(request)

    def resembles(self, request: Request) -> bool:
        """Whether the request may be this history again, or its prompt grown or rebuilt."""
        if not (self.messages and request.items):
            return False
        before, after = text_of(self.messages[-1]), text_of(request.message(len(request.items) - 1))
        return after.startswith(before[:_LIKENESS]) and bool(before)

    def advance(self, request: Request) -> Delta:
        """Make the request the latest one, and say what is new in it."""
        if self._hashes is not None:
            self._restore(request)
        if request.chained and self.messages:
            self._on_server += len(self.messages) + 1
            self.messages, self._wire, self._marks, self.held_bytes = [], [], [], 0
            return Delta("extended", self._append(request), self._on_server)
        known, count = len(self.messages), len(request.items)
        if not known:
            return Delta("first", self._append(request), 0)
        changed: dict[int, Message] = {}
        for position in compress(counting(), map(ne, self._wire, request.items)):
            if not self._differs(request, position):
                # A moved cache marker changes the wire form and nothing else, and need not be read again.
                self._wire[position] = _read(request, position)[0]
                continue
            changed[position] = request.message(position)
            if len(changed) == 2 and (count <= known or self._differs(request, known - 1)):
                return self._rewrite(request, min(changed))  # the rest may only have moved
        if count == known and len(changed) == 1:
            delta = self._text_change(request, *next(iter(changed.items())))
            if delta is not None:
                delta.carried = _all_but(changed, known)
                return delta
        if count < known or known - 1 in changed or (changed and count == known):
            return self._rewrite(request, min(changed, default=count))
        for position, message in changed.items():
            self._replace(request, position, message)
        new = [*changed.values(), *self._append(request)]
        return Delta("extended", new, count - len(new), carried=_all_but(changed, known))

    def _append(self, request: Request) -> list[Message]:
        known = len(self._wire)
        for position in range(known, len(request.items)):
            wire, message = _read(request, position)
            self._wire.append(wire)
            self.messages.append(message)
        self.held_bytes += self._bytes_of(new := self.messages[known:])
        return new

    def _replace(self, request: Request, position: int, message: Message) -> None:
        wire = _read(request, position)[0]
        self.held_bytes += self._bytes_of([message]) - self._bytes_of([self.messages[position]])
        self._wire[position], self.messages[position] = wire, message
        if position < len(self._marks):
            self._marks[position] = self._mark(message)

    def _mark(self, message: Message) -> tuple[int, int]:
        return fingerprint(message), self._bytes_of([message])

    def _bytes_of(self, messages: list[Message]) -> int:
        """The memory that messages hold, with their wire forms, which share their texts."""
        return sum(map(size_of, messages)) + _WIRE_BYTES * len(messages) if self._is_weighed else 0

    def _text_change(self, request: Request, position: int, message: Message) -> Delta | None:
        previous = self.messages[position]
        before, after = text_of(previous), text_of(message)
        if not before or previous["role"] != message["role"]:
            return None
        start, added, kept = insertion(before, after)
        self._replace(request, position, message)
        offset = len(self.messages) - 1
        dropped = int(not kept and self._first_growth is not None and self._first_growth not in after)
        if dropped or self._first_growth is None:
            self._first_growth = added.strip() if kept else None
        if kept:
            return Delta("grown", [text_message(message["role"], added)], offset, added, start)
        # With little in common it is another prompt, and not the same one rebuilt.
        rebuilt = len(after) - len(added) >= min(len(before) // 2, 200) > 8
        return Delta("rewritten", [message], offset, added if rebuilt else None, dropped=dropped)

    def _rewrite(self, request: Request, unchanged: int) -> Delta:
        """Take a request that keeps only its first `unchanged` messages in their places."""
        before = self.messages
        self._marks += map(self._mark, before[len(self._marks) :])
        earlier = list(map(itemgetter(0), self._marks))
        stretches, unseen = self._align(request, unchanged, earlier)
        messages, self._on_server = self.messages, 0
        self.held_bytes = sum(map(itemgetter(1), self._marks))
        # The latest exchange is new even if a loop has sent the very same one before.
        start, end = reply_group(messages)
        latest = start if end else len(messages)
        new = [messages[at] for at in unseen if at < latest] + messages[latest:]
        carried = [[at, source, min(length, latest - at)] for at, source, length in stretches if at < latest]
        delta = Delta("rewritten", new, len(messages) - len(new), carried=carried)
        sent = set(now := list(map(itemgetter(0), self._marks)))
        gone = list(compress(before, map(not_, map(sent.__contains__, earlier))))
        delta.dropped = sum(message["role"] == "assistant" for message in gone)
        if delta.dropped:
            earlier, now = _of_replies(earlier, before), _of_replies(now, messages)
            kept = list(filter(sent.__contains__, earlier))
            is_window = kept == earlier[len(earlier) - len(kept) :] == now[: len(kept)] != now
            delta.loss = Loss(before, gone, unseen, len(kept) if is_window else None)
        return delta

    def _align(self, request: Request, unchanged: int, known: list[int]) -> tuple[list[list[int]], list[int]]:
        """Take the request's messages, and read only those that begin a stretch or are in none.

        Returns the stretches, as in `Delta.carried`, and the positions of the rest. `known` are fingerprints.
        """
        before, wire, marks, items = self.messages, self._wire, self._marks, request.items
        self.messages, self._wire, self._marks = before[:unchanged], wire[:unchanged], marks[:unchanged]
        first_at = dict(zip(reversed(known), reversed(range(len(known))), strict=True))
        stretches, unseen, source = [[0, 0, unchanged]] if unchanged else [], [], unchanged
        while (at := len(self.messages)) < len(items):
            copy, message = _read(request, at)
            self.messages.append(message)
            self._wire.append(copy)
            self._marks.append(mark := self._mark(message))
            if mark[0] not in first_at:
                unseen.append(at)
                continue
            source = source if known[source : source + 1] == [mark[0]] else first_at[mark[0]]
            differs = map(ne, islice(wire, source + 1, None), islice(items, at + 1, None))
            length = next(compress(counting(1), differs), min(len(wire) - source, len(items) - at))
            rest = slice(source + 1, source + length)
            self.messages += before[rest]
            self._wire += wire[rest]
            self._marks += marks[rest]
            if stretches and stretches[-1][:2] == [at - stretches[-1][2], source - stretches[-1][2]]:
                stretches[-1][2] += length
            else:
                stretches.append([at, source, length])
            source += length
        return stretches, unseen


def _of_replies(values: list[int], messages: list[Message]) -> list[int]:
    """Of one value for each message, those of the model's messages."""
    return list(compress(values, map(eq, repeat("assistant"), map(itemgetter("role"), messages))))


def _read(request: Request, position: int) -> tuple[Any, Message]:
    """One message in wire form and as it is read. Of images and the like, both have only a hash."""
    wire, message = request.read(position)
    parts, item = message["parts"], request.items[position]
    is_plain = len(parts) == 1 and parts[0]["type"] == "text" and wire == item
    return (wire if is_plain else comparable_copy(item)), message


def fingerprint(message: Message) -> int:
    """A hash of what a message says, which is stable within this process."""
    said: list[object] = [message["role"]]
    for part in message["parts"]:
        arguments = repr(part["arguments"]) if "arguments" in part else None
        said.append(
            (part.get("content") or part.get("response"), part.get("id"), part.get("name"), arguments)
        )
    return hash(tuple(said))


def reply_group(messages: Sequence[Message]) -> tuple[int, int]:
    """The start and end of the last stretch of assistant messages; (0, 0) if there is none."""
    end = len(messages)
    while end and messages[end - 1]["role"] != "assistant":
        end -= 1
    start = end
    while start and messages[start - 1]["role"] == "assistant":
        start -= 1
    return start, end


def last_reply(request: Request) -> tuple[int, int]:
    """The start and end of the last stretch of assistant messages; (0, 0) if there is none."""
    end = len(request.items)
    while end and request.message(end - 1)["role"] != "assistant":
        end -= 1
    start = end
    while start and end - start < _LONGEST_REPLY and request.message(start - 1)["role"] == "assistant":
        start -= 1
    return start, end


def has_history(request: Request) -> bool:
    """Whether the model has spoken in this conversation before."""
    return request.chained or last_reply(request)[1] > 0


def task_of(request: Request) -> str:
    """What a fresh conversation was asked."""
    return text_of(request.message(len(request.items) - 1)).strip() if request.items else ""


def prompt_text(request: Request) -> str:
    """The text of the last few messages, in which a scratchpad may be growing."""
    length = len(request.items)
    positions = range(max(length - _PROMPT_MESSAGES, 0), length)
    return "\n".join([text_of(request.message(position)) for position in positions])


@dataclass(slots=True)
class Trail:
    """A bounded summary of a run's earlier requests. Only the run's own transitions change it."""

    requests: int = 0  # not counting side calls
    path: CallPath = field(default_factory=CallPath)  # the calls that made the latest request
    loop: CallPath = field(default_factory=CallPath)  # the calls that all of them came through, still running
    opener: CallPath = field(default_factory=CallPath)  # the latest `path` that was known
    opening: list[str] = field(default_factory=list)  # what the first one asked
    plan: str = ""  # the first stage's reply
    stage_replies: deque[str] | None = None  # the latest ones, if the loop works in stages
    side_reply: str = ""  # of the latest side call since the loop's last request
    side_role: SideRole | None = None
    has_refused_prose: bool = False  # the loop has gone on after prose that looked like an answer
    answered_tools: set[str] = field(default_factory=set)  # those whose results the loop has sent back

    @property
    def is_staged(self) -> bool:
        """Whether the loop has built a new prompt round an earlier reply."""
        return self.stage_replies is not None

    def on_request(self, request: Request) -> None:
        """Take the loop's next request."""
        self.loop = self.loop.within(request.path) if self.requests else request.path
        self.opening = self.opening if self.requests else asked_in(request)
        self.opener = request.path if request.path.calls else self.opener
        self.requests += 1
        self.path, self.side_reply, self.side_role = request.path, "", None

    def on_side_request(self, request: Request, role: SideRole | None) -> None:
        """Take a side call. If it comes before the loop's first request, it shows where the loop is."""
        self.side_role, self.loop = role, self.loop if self.requests else request.path

    def on_stage(self, reply: str) -> None:
        """The loop has begun another stage after this reply."""
        if self.stage_replies is None:
            self.plan, self.stage_replies = reply[:LONGEST_QUOTED], deque(maxlen=3)
        else:
            self.stage_replies.append(reply[:LONGEST_QUOTED])

    def on_answered(self, tool: str) -> None:
        """The loop has gone on after a call of this tool."""
        if len(self.answered_tools) < _MOST_REMEMBERED:
            self.answered_tools.add(tool[:_MOST_REMEMBERED])

    def shares_a_call(self, request: Request) -> bool:
        """Whether the request comes from the same running function call as the loop's earlier ones."""
        if self.requests > 1:
            return bool(self.loop.calls) and self.loop.calls[0] in request.path.calls
        return bool(self.loop.within(request.path).calls)


def asked_in(request: Request) -> list[str]:
    """The texts of a request's last few messages, without the system messages."""
    length = len(request.items)
    messages = map(request.message, range(max(length - _PROMPT_MESSAGES, 0), length))
    return [
        text for message in messages if message["role"] not in SYSTEM_ROLES and (text := text_of(message))
    ]
