"""Runs that no wrapper marks: finding the one that a request or a tool call continues.

Every key holds the run's owner, so work never finds a run of another user, conversation or agent.

After each reply, a run is listed under the keys that its next request may have. The keys come first in this
file, then what is kept of each run, then the index. Where several runs fit equally, a new run starts and
keeps their guard's budget. With no user declared, a retry of a first request from another thread, task or
call starts a new run too, since it could be another person's.
"""

import time
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any, NamedTuple

from turnspan._base.locks import RLock
from turnspan._base.workers import Worker
from turnspan._checks.permissions import Grant
from turnspan._model.call_paths import LiveCall
from turnspan._model.records import Message, Reply, Request, parts_of, text_of
from turnspan._model.values import size_of
from turnspan._read import grammar
from turnspan._runs.budgets import Spending
from turnspan._runs.matching.growing_prompts import SNIPPET, GrowingPrompts, growing_text, line_with
from turnspan._runs.principal import Owner
from turnspan._runs.run import Run
from turnspan._turns.actions import Action, input_key
from turnspan._turns.history import fingerprint, last_reply
from turnspan._turns.prompts import SYSTEM_ROLES, system_of
from turnspan._turns.run_state import RunState
from turnspan._turns.states import ReadAs
from turnspan._turns.turn import Turn

Key = tuple[Hashable, ...]

_LOOKBACK = 8  # how many messages before a reply are searched for the end of the previous request
_SAID = ("content", "name", "arguments", "response")
_ASKED = ("content", "name", "arguments")  # a loop may give calls new ids, and wrap results, for a format
_RESULT_START = 48  # characters of a tool's result that are looked for in a request
MOST_OPEN = 4096
MOST_REMEMBERED = 4096  # ended runs, for their follow-up questions
GRACE_SECONDS = 30.0  # for a run that has probably ended: its last call failed, or held code
HOLD_SECONDS = 2.0  # for a run that has answered, in case its loop goes straight on
_MOST_COMPARED = 64
_ONLY_WHILE_OPEN = ("retry", "fallback", "line", "prompt")


class HistoryPosition(NamedTuple):
    """Where a history stands: whose it is, how it began, how long it is, and its last message."""

    owner: Owner
    opening: int  # the hash of its first message after the system's
    length: int
    last: int  # the hash of its last message


def _opening(request: Request) -> int:
    for position in range(len(request.items)):
        if (message := request.message(position))["role"] not in SYSTEM_ROLES:
            return fingerprint(message)
    return 0


def position_of(request: Request, owner: Owner) -> HistoryPosition:
    """Where a request's history stands."""
    length = len(request.items)
    return HistoryPosition(
        owner, _opening(request), length, fingerprint(request.message(length - 1)) if length else 0
    )


def _echo(messages: Sequence[Message]) -> Hashable:
    """A hash of a reply that stays the same when a loop sends the reply back."""
    calls = [part for message in messages for part in message["parts"] if part["type"] == "tool_call"]
    if calls:
        return hash(tuple([(call.get("id"), call["name"], repr(call.get("arguments"))) for call in calls]))
    # A loop that parses a reply and prints it again chooses its own quotes and spacing.
    text = grammar.split_reasoning(text_of(messages[-1]))[1]
    return hash("".join(text.replace('"', "").replace("'", "").split()))


def _outline(messages: Iterable[Message], keys: Sequence[str]) -> list[Any]:
    """What a conversation says under these keys, however a wire format cuts it into messages."""
    parts = [part for message in messages if message["role"] not in SYSTEM_ROLES for part in message["parts"]]
    said = [part for part in parts if part["type"] in ("text", "tool_call", "tool_call_response")]
    return [
        part[key]
        for part in said
        for key in keys
        if part.get(key) and not (key == "name" and "response" in part)
    ]


def _expected_keys(where: HistoryPosition, reply: Reply, server_conversation: str | None) -> list[Key]:
    """The keys that the request which follows this reply may have."""
    keys: list[Key] = [("place", where)]
    for echo in {_echo([choice]) for choice in reply.outputs or [reply.message]}:
        keys += [("exact", where, echo), ("echo", where.owner, where.opening, echo)]
        keys.append(("trimmed", where.owner, echo))
    if reply.id:
        keys.append(("response", where.owner, reply.id))
    if server_conversation:
        keys.append(("conversation", where.owner, server_conversation))
    return keys


def _cut_at(request: Request, where: HistoryPosition, length: int) -> HistoryPosition:
    """Where the request's history stood when it had only so many messages."""
    return HistoryPosition(where.owner, where.opening, length, fingerprint(request.message(length - 1)))


def _echo_in(request: Request, start: int, end: int) -> Hashable:
    return _echo([request.message(position) for position in range(start, end)])


def _sure_keys(request: Request, where: HistoryPosition) -> Iterator[Key]:
    """The keys of a run that the request names, or whose whole history and reply it repeats."""
    if request.previous_response_id:
        yield ("response", where.owner, request.previous_response_id)
    if request.server_conversation:
        yield ("conversation", where.owner, request.server_conversation)
    start, end = (0, 0) if request.chained else last_reply(request)
    if start:
        yield ("exact", _cut_at(request, where, start), _echo_in(request, start, end))


def _earlier_positions(request: Request, where: HistoryPosition) -> Iterator[HistoryPosition]:
    """Where a run may have stood, if the loop has reworded its reply or left it out. Latest first."""
    start, end = last_reply(request)
    for length in range(where.length - 1, max((start if end else where.length) - _LOOKBACK, 0), -1):
        yield _cut_at(request, where, length)


def _reply_keys(request: Request, where: HistoryPosition) -> Iterator[Key]:
    """The keys of a run whose reply the request repeats, though the history before that has changed."""
    start, end = last_reply(request)
    if end:
        echo = _echo_in(request, start, end)
        yield ("echo", where.owner, where.opening, echo)
        yield ("trimmed", where.owner, echo)


class LatestMessages:
    """The end of a request, where its run's last reply and results are. It is read only when asked."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._read: tuple[str, frozenset[str]] | None = None

    @property
    def text(self) -> str:
        """All that the messages say, with the names and arguments of their calls."""
        return self._read_once()[0]

    @property
    def call_ids(self) -> frozenset[str]:
        """The ids of their native tool calls."""
        return self._read_once()[1]

    def _read_once(self) -> tuple[str, frozenset[str]]:
        if self._read is None:
            request, length = self._request, len(self._request.items)
            start, end = last_reply(request)
            first = max((start if end else length) - _LOOKBACK, 0)
            parts = [part for at in range(first, length) for part in request.message(at)["parts"]]
            said = [str(part[key]) for part in parts for key in _SAID if key in part]
            ids = [part["id"] for part in parts if part["type"] == "tool_call" and part.get("id")]
            self._read = "\n".join(said), frozenset(ids)
        return self._read


def _expected_snippets(actions: list[Action], reply: str) -> list[str]:
    """What the next request will hold if it follows this reply, however the loop words its copy."""
    if not actions or actions[0].name == "code":
        return [reply.strip()[:SNIPPET]]
    values = _values_in(actions[0].input)
    # Quoting and escapes differ between a reply and a loop's copy of it.
    plain = [v[:SNIPPET] for v in values if type(v) is str and v.isascii() and v.isprintable()]
    return [actions[0].name, *[value for value in plain if not set(value) & set("\\\"'")]]


def _values_in(given: Any) -> list[Any]:
    """The values of an action's arguments, with the first item standing for each list."""
    values = given.values() if type(given) is dict else [given]
    return [value[0] if type(value) is list and value else value for value in values]


class Origin(NamedTuple):
    """Where a request or a tool call comes from, besides whom it is declared for."""

    trace_id: int = 0  # 0 outside any trace
    worker: Worker | None = None
    grants: tuple[Grant, ...] = ()  # of the `context` blocks round it
    calls: tuple[LiveCall, ...] = ()  # of the program's functions, that a request was made from

    def could_follow(self, earlier: "Origin") -> bool:
        """False if this is in another trace or call than `earlier`, or outside its `context`'s grants."""
        is_other_trace = self.trace_id and earlier.trace_id and self.trace_id != earlier.trace_id
        is_other_call = self.calls and earlier.calls and not any(c in earlier.calls for c in self.calls[::-1])
        return not (is_other_trace or is_other_call) and self.grants[: len(earlier.grants)] == earlier.grants


@dataclass(slots=True, eq=False, repr=False)
class RunMatchState:
    """What is kept of an inferred run to know its next request, even after it has ended."""

    run: Run | None  # None once it has ended
    position: HistoryPosition  # of its last request
    conversation_id: str | None
    began_mid_loop: bool  # its first request already followed a reply
    keys: list[Key] = field(default_factory=list)  # what the index lists it under, but for its tools
    tool_keys: dict[Action, tuple[Key, Key]] = field(default_factory=dict)  # of each unclaimed action
    origin: Origin = field(default_factory=Origin)  # of its last request
    shares_worker: bool = False  # its thread or task has served another open run between its requests
    server_conversation: str | None = None
    spent: tuple[Spending, int] | None = None  # of a guarded run that has ended, with its turns
    user_id: str | None = None  # as its requests name it
    text: str = ""  # its last prompt, if a scratchpad may be growing in that
    opening: str = ""  # the first of the prompts that have grown into `text`
    system_hash: int = 0  # of its last request's system prompt
    # What a request will hold if it follows the last reply
    call_ids: frozenset[str] = frozenset()
    expected_snippets: list[str] = field(default_factory=list)
    line: str = ""  # the line of that reply which holds its action

    @property
    def owner(self) -> Owner:
        """The user, conversation and agent that its requests are made for."""
        return self.position.owner

    @property
    def is_at_opening(self) -> bool:
        """Whether its last request was a conversation's first, which another person might send too."""
        return not self.began_mid_loop and self.run is not None and self.run.state.turn_count <= 1

    @property
    def last_reply(self) -> str:
        """The text of the run's last reply, while the run is open."""
        turn = None if self.run is None else self.run.state.turn
        return "" if turn is None else turn.reply_text.strip()

    def is_repeated_in(self, request: Request) -> bool:
        """Whether the request repeats the run's last one unchanged. Of an ended run, its system prompt."""
        run = self.run
        is_edited = run is not None and not request.chained and run.state.history.is_edited_in(request)
        return not is_edited and self.system_hash == hash(system_of(request))

    def could_be_for(self, request: Request) -> bool:
        """False if the request and the run's requests name different users."""
        return self.user_id is None or request.user_id in (None, self.user_id)

    def spending(self) -> tuple[Spending, int] | None:
        """What the run has spent against its guards, and in how many turns."""
        run = self.run
        return self.spent if run is None else (run.spending, run.state.turn_count)

    def is_echoed_in(self, latest: LatestMessages) -> bool:
        """Whether the messages hold the run's last reply, however the loop has reworded it."""
        if self.call_ids and latest.call_ids:
            return not self.call_ids.isdisjoint(latest.call_ids)
        is_named = any(call_id in latest.text for call_id in self.call_ids)
        return is_named or all(snippet in latest.text for snippet in self.expected_snippets)

    def is_quoted_in(self, latest: LatestMessages) -> bool:
        """Whether the messages hold the whole text of the run's last reply, as far as that is kept."""
        return self.last_reply in latest.text

    def has_results_in(self, latest: LatestMessages) -> bool:
        """Whether wrapped tools ran for the run's last reply, and the messages hold their results."""
        turn = None if self.run is None else self.run.state.turn
        results = [a.observation for a in turn.actions if a.ran and a.observation] if turn is not None else []
        return bool(results) and all(result[:_RESULT_START] in latest.text for result in results)


class Sender(NamedTuple):
    """Work that is looking for its run: its origin, and the run that its thread or task served last."""

    origin: Origin
    hint: RunMatchState | None

    @property
    def likely_run(self) -> RunMatchState | None:
        """The hint, unless the origin shows that the thread has moved on to other work."""
        return self.hint if self.hint is not None and self.origin.could_follow(self.hint.origin) else None

    def choose(
        self, candidates: Collection[RunMatchState], evidence: Sequence[Callable[[RunMatchState], bool]] = ()
    ) -> RunMatchState | None:
        """Pick the one run that the work belongs to. None if several fit, as a guess could mix two users.

        Each test of `evidence` narrows the candidates, unless none passes it. So do the trace and the grants.
        """
        origin, left, tests = self.origin, list(candidates), list(evidence)
        if origin.trace_id:
            tests.append(lambda match: match.origin.trace_id == origin.trace_id)
        if origin.grants:
            tests.append(lambda match: match.origin.grants == origin.grants)
        for test in tests:
            if len(left) > 1:
                left = [match for match in left if test(match)] or left
        if len(left) == 1:
            return left[0]
        hint = self.likely_run
        if hint is None or hint.shares_worker or hint not in left:
            return None
        # A thread that has served two of them may be taking them in turn.
        is_shared = any(match is not hint and match.origin.worker == hint.origin.worker for match in left)
        return None if is_shared else hint


class Found(NamedTuple):
    """The run that a request continues, or, if it is not `certain`, one of several that fit equally."""

    match: RunMatchState
    certain: bool = True
    keys: list[Key] | None = None  # the keys that it was listed under, for `give_back`
    had_tools: bool = False  # it was listed under actions too


class InferredRunIndex:
    """Lists each inferred run under the keys that its next request, or its next tool call, may have.

    Its lock may be taken while a run's is held, and never the other way round.
    """

    def __init__(self) -> None:
        self._lock = RLock()
        self._by_key: dict[Key, dict[RunMatchState, int]] = {}  # with how often each is listed there
        self._growing: GrowingPrompts[RunMatchState] = GrowingPrompts()
        self._open: dict[Run, RunMatchState] = {}  # the least lately used first
        self._ended: dict[RunMatchState, None] = {}

    def add(self, run: Run, *, began_mid_loop: bool = False) -> RunMatchState:
        """List a new run. If too many are open, end the one that has been idle longest."""
        start, conversation = (
            HistoryPosition(run.principal.owner, 0, 0, 0),
            run.writer.identity.conversation_id,
        )
        with self._lock:
            match = self._open[run] = RunMatchState(run, start, conversation, began_mid_loop)
            oldest = next(iter(self._open)) if len(self._open) > MOST_OPEN else None
        if oldest is not None:
            oldest.end("evicted")
        return match

    def retire(self, run: Run) -> None:
        """Keep of a run that has ended only what a follow-up question needs to find its conversation."""
        with self._lock:
            if (match := self._open.pop(run, None)) is None:
                return
            self._growing.discard(match)
            match.spent = match.spending() if run.principal.guards else None
            match.conversation_id = run.writer.identity.conversation_id
            match.run, match.text, match.opening, match.line = None, "", "", ""
            self._list(match, _once_ended(match.keys))
            if match.keys:
                self._ended[match] = None
                if len(self._ended) > MOST_REMEMBERED:
                    self._take(next(iter(self._ended)))

    def claim(self, request: Request, position: HistoryPosition, sender: Sender) -> Found | None:
        """Find the run that this request continues. If that is certain, no other request can claim it."""
        with self._lock:
            latest = LatestMessages(request)
            groups = self._candidates(request, position, sender, latest)
            if request.user_id is not None:
                groups = ([match for match in group if match.could_be_for(request)] for group in groups)
            candidates = next(filter(None, groups), ())
            retried = self._retried(request, position, sender)
            if not (retried or any(match.run for match in candidates)):
                retried = self._fallen_back(request, position, sender)
            if retried:
                # One user's retry has the same text as another user's first try.
                candidates = dict.fromkeys([*retried, *[match for match in candidates if match.run]])
                match = sender.choose(candidates)
            elif candidates:
                evidence = [lambda m: m.is_quoted_in(latest), lambda m: m.has_results_in(latest)]
                match = sender.choose(candidates, [*evidence, lambda m: m.is_repeated_in(request)])
            else:
                return None
            if match is None:
                return Found(next(iter(candidates)), certain=False)
            keys, had_tools = match.keys, bool(match.tool_keys)
            return Found(self._take(match), keys=keys, had_tools=had_tools)

    def give_back(self, found: Found) -> None:
        """Undo a claim, for a request that turned out to be a side call."""
        with self._lock:
            run, keys = found.match.run, found.keys or []
            turn = run.state.turn if run is not None and found.had_tools else None
            self._list(found.match, keys, () if turn is None else turn.pending())

    def _candidates(
        self, request: Request, position: HistoryPosition, sender: Sender, latest: LatestMessages
    ) -> Iterator[Collection[RunMatchState]]:
        """Groups of runs whose last reply the request may follow, the best fit first."""
        hint = sender.hint
        for key in _sure_keys(request, position):
            yield self._open_or_ended(key, hint)
        if request.chained:
            return
        for earlier in _earlier_positions(request, position):
            is_reworded = request.message(earlier.length)["role"] == "assistant"
            alike = self._open_or_ended(("place", earlier), hint, with_ended=is_reworded)
            # Many users may have come this far, and only the reply tells their runs apart.
            if echoed := [match for match in alike if match.is_echoed_in(latest)]:
                yield echoed
                continue
            alike = [match for match in alike if position.owner.is_declared or match.is_repeated_in(request)]
            if (likely := sender.likely_run) is not None and likely in alike:
                yield [likely]
            elif not is_reworded or position.owner.conversation_id is not None:
                yield alike
        for key in _reply_keys(request, position):
            yield self._open_or_ended(key, hint, with_ended=key[0] != "trimmed")
        if self._growing:
            owner, text = position.owner, growing_text(request)
            grown = self._growing.find(text, owner, hint, lambda line: self._with(("line", owner, line)))
            yield dict.fromkeys([twin for match in grown for twin in self._with(_prompt_key(match))])

    def _with(self, key: Key) -> Collection[RunMatchState]:
        return self._by_key.get(key, ())

    def _open_or_ended(
        self, key: Key, hint: RunMatchState | None, *, with_ended: bool = True
    ) -> list[RunMatchState]:
        """The open runs under a key, or failing those the ended ones, which many conversations may share."""
        still_open, ended = self._with(key), self._with(("ended", *key))
        if with_ended and not still_open:
            return list(ended)
        return [*still_open, hint] if hint is not None and hint in ended else list(still_open)

    def _retried(self, request: Request, position: HistoryPosition, sender: Sender) -> list[RunMatchState]:
        """The runs that this very request has been sent for before, and that may send it again."""
        if not (listed := self._by_key.get(("retry", position))):
            return []
        failed = [match for match in listed if match.could_be_for(request)]
        if position.owner.is_declared:
            return failed
        # The same opening from elsewhere is as likely to be another person's first request.
        return [
            match
            for match in failed
            if not match.is_at_opening or (match is sender.likely_run and match.is_repeated_in(request))
        ]

    def _fallen_back(
        self, request: Request, position: HistoryPosition, sender: Sender
    ) -> list[RunMatchState]:
        """The runs whose request has failed, and is being sent again in another provider's format."""
        if not (failed := self._with(("fallback", position.owner, position.opening))):
            return []
        messages, hint = [request.message(at) for at in range(len(request.items))], sender.likely_run

        def fits(match: RunMatchState) -> bool:
            if match.run is None or not match.could_be_for(request):
                return False
            sent = match.run.state.history.messages
            if match is hint and match.system_hash == hash(system_of(request)):
                return _outline(sent, _ASKED) == _outline(messages, _ASKED)
            is_told_apart = position.owner.is_declared or not match.is_at_opening
            return is_told_apart and _outline(sent, (*_SAID, "id")) == _outline(messages, (*_SAID, "id"))

        return (
            [hint]
            if hint in failed and hint and fits(hint)
            else list(filter(fits, islice(failed, _MOST_COMPARED)))
        )

    def for_tool(self, name: str, arguments: Any, owner: Owner, sender: Sender) -> Run | None:
        """Find the open run that asked for this call of a wrapped tool, or that this thread is serving."""
        name, given, hint = name.casefold(), input_key(arguments), sender.likely_run
        with self._lock:
            askers = self._with(("tool call", owner, name, given))
            if not askers and hint not in (named := self._with(("tool", owner, name))):
                askers = [match for match in named if _asked_with(match, name, given)]
            match = sender.choose(askers) if askers else hint
            return None if match is None else match.run

    def take_request(
        self, match: RunMatchState, request: Request, position: HistoryPosition, sender: Sender
    ) -> None:
        """Remember a run's latest request, and where it came from."""
        with self._lock:
            if match.text:
                self._growing.discard(match)
            match.origin, match.position = sender.origin, position
            match.user_id = match.user_id or request.user_id
            match.server_conversation = request.server_conversation
            match.system_hash = hash(system_of(request))
            match.text = "" if request.chained or request.tools else growing_text(request)
            match.opening = match.text and (match.opening or match.text)
            other = sender.hint
            if (
                other is not None
                and other.origin.worker == sender.origin.worker
                and _are_strangers(match, other)
            ):
                match.shares_worker = other.shares_worker = True

    def tool_taken(self, run: Run, action: Action) -> None:
        """List a run under only those of its actions that no tool call has claimed."""
        with self._lock:
            match, turn = self._open.get(run), run.state.turn
            if match is None or turn is None or not match.keys:
                return
            if action in match.tool_keys:
                self._unlist(match, match.tool_keys.pop(action))
            elif action.asked_name is not None:  # the turn's actions have changed since its reply
                self._list(match, match.keys, turn.pending())

    def expect_retry(self, run: Run) -> None:
        """List a run whose last request failed under that same request."""
        with self._lock:
            if (match := self._open.get(run)) is not None:
                self._growing.discard(match)
                self._list(
                    match,
                    [("retry", position := match.position), ("fallback", position.owner, position.opening)],
                )

    def expect_next(self, run: Run, turn: Turn, reply: Reply) -> None:
        """List a run under all that may follow its latest reply."""
        pending = turn.pending()
        with self._lock:
            if (match := self._open.get(run)) is None:
                return
            position = match.position
            calls = [
                call for each in reply.outputs or [reply.message] for call in parts_of(each, "tool_call")
            ]
            match.call_ids = frozenset([call["id"] for call in calls if call.get("id")])
            match.expected_snippets = _expected_snippets(pending, turn.reply_text)
            keys = _expected_keys(position, reply, match.server_conversation)
            # The same opening again, after prose, is more likely another person's than a retry.
            is_opening_prose = turn.read_as is ReadAs.MAYBE_ANSWER and run.state.turn_count == 1
            # The rest of a continued reply is asked for with the same history.
            is_continued = reply.message.get("finish_reason") == "continuation"
            if is_continued or (turn.unconfirmed and not pending and not is_opening_prose):
                keys.append(("retry", position))
            if match.text and not turn.answered and not any(action.native for action in pending):
                match.line = line_with(turn.reply_text, match.expected_snippets[-1])
                keys += [("line", position.owner, match.line), _prompt_key(match)]
                self._growing.add(match)
            elif match.text and match not in self._growing:
                match.text = match.opening = ""
            if turn.answered:  # it is listed as an ended run, so that open runs are preferred
                keys, pending = _once_ended(keys), []
            self._list(match, keys, pending)

    def take(self, match: RunMatchState) -> None:
        """Claim a run for a request that none of its keys found."""
        with self._lock:
            self._take(match)

    def is_growing(self, run: Run) -> bool:
        """Whether the run's next prompt may be its last one grown."""
        return self._open.get(run) in self._growing

    def held_bytes(self, run: Run) -> int:
        """The memory that is held to know the run's next prompt."""
        return 0 if (match := self._open.get(run)) is None else sum(map(size_of, {match.text, match.opening}))

    def overdue(self, idle_timeout: float, *, impatient: bool = False) -> list[Run]:
        """The runs that have been idle too long. `impatient` adds those that have probably ended."""
        now, grace = time.monotonic(), 0.0 if impatient else min(GRACE_SECONDS, idle_timeout)
        with self._lock:
            idle = [run for run in self._open if not run.state.work_under_way]
        return [run for run in idle if now - run.active_at >= _idle_limit(run.state, grace, idle_timeout)]

    def _take(self, match: RunMatchState) -> RunMatchState:
        """Remove a run from under all its keys, and count it as just used."""
        self._list(match, [])
        if match.text:
            self._growing.discard(match)
        self._ended.pop(match, None)
        if (run := match.run) is not None:
            self._open[run] = self._open.pop(run)
            run.active_at = time.monotonic()
        return match

    def _list(self, match: RunMatchState, keys: list[Key], actions: Iterable[Action] = ()) -> None:
        self._unlist(match, chain(match.keys, *match.tool_keys.values()))
        match.keys, match.tool_keys = keys, {action: _tool_keys(match.owner, action) for action in actions}
        for key in chain(keys, *match.tool_keys.values()):
            holders = self._by_key.setdefault(key, {})
            holders[match] = holders.get(match, 0) + 1

    def _unlist(self, match: RunMatchState, keys: Iterable[Key]) -> None:
        for key in keys:
            holders = self._by_key[key]
            holders[match] -= 1
            if not holders[match]:
                del holders[match]
                if not holders:
                    del self._by_key[key]


def _idle_limit(state: RunState, grace: float, idle_timeout: float) -> float:
    """How long a run may be idle. One that has probably ended gets the shorter `grace`."""
    turn = state.turn
    if state.has_answered or (turn is None and state.trail.side_reply):
        return min(HOLD_SECONDS, grace)
    is_paused = state.is_paused or (turn is not None and any(action.is_paused for action in turn.actions))
    return grace if is_paused or (turn is not None and turn.is_unsettled) else idle_timeout


def _once_ended(keys: list[Key]) -> list[Key]:
    """The keys by which a follow-up question can find a run that has ended."""
    return [key if key[0] == "ended" else ("ended", *key) for key in keys if key[0] not in _ONLY_WHILE_OPEN]


def _prompt_key(match: RunMatchState) -> Key:
    """The key that runs share if they have the same prompt and have asked for the same action."""
    return "prompt", match.owner, hash((match.text, *match.expected_snippets))


def _tool_keys(owner: Owner, action: Action) -> tuple[Key, Key]:
    name = action.name.casefold()
    return ("tool", owner, name), ("tool call", owner, name, input_key(action.input))


def _asked_with(match: RunMatchState, name: str, given: frozenset[str]) -> bool:
    """Whether the run asked for this tool with some of these values. The loop may have added others."""
    asked = (key[3] for _, key in match.tool_keys.values() if key[2] == name)
    return any(isinstance(values, frozenset) and values <= given for values in asked)


def _are_strangers(first: RunMatchState, second: RunMatchState) -> bool:
    """Whether these are two open runs, and neither was started by the other."""
    one, other = first.run, second.run
    if one is None or other is None or other.state.has_answered:
        return False
    return one not in (other, other.parent) and one.parent is not other
