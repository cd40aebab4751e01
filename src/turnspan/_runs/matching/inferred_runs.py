"""Runs that no wrapper marks: finding the one that a request or a tool call continues.

Every key holds the run's owner, so work never finds a run of another user, conversation or agent.
"""

import time
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from turnspan._base.locks import RLock
from turnspan._model.records import Reply, Request, parts_of, text_of
from turnspan._model.sizes import size_of
from turnspan._read.failures.results import looks_failed
from turnspan._runs.matching import match_keys
from turnspan._runs.matching.growing_prompts import GrowingPrompts
from turnspan._runs.matching.match_keys import HistoryPosition, Key, LatestMessages
from turnspan._runs.matching.match_state import RunMatchState, Sender
from turnspan._runs.principal import Owner
from turnspan._runs.run import Run
from turnspan._turns.actions import Action, input_key
from turnspan._turns.call_stack import running_functions
from turnspan._turns.guesses.requests import has_history, task_of
from turnspan._turns.prompts import system_of
from turnspan._turns.run_state import RunState
from turnspan._turns.states import ReadAs
from turnspan._turns.turn import Turn

MOST_OPEN = 4096
MOST_REMEMBERED = 4096  # ended runs, for their follow-up questions
GRACE_SECONDS = 30.0  # for a run that has probably ended: its last call failed, or held code
HOLD_SECONDS = 2.0  # for a run that has answered, in case its loop goes straight on
_MOST_COMPARED = 64
_SHORTEST_TASK = 8
_TOOL_KEYS = ("tool", "tool call", "task")
_ONLY_WHILE_OPEN = (*_TOOL_KEYS, "retry", "line", "prompt", "action", "thread")


class Found(NamedTuple):
    """The run that a request continues, or, if it is not `certain`, one of several that fit equally."""

    match: RunMatchState
    certain: bool = True
    keys: list[Key] | None = None  # those that claiming it took away


class InferredRunIndex:
    """Lists each inferred run under the keys that its next request, or its next tool call, may have.

    Its lock may be taken while a run's is held, and never the other way round.
    """

    def __init__(self) -> None:
        self._lock = RLock()
        self._by_key: dict[Key, dict[RunMatchState, None]] = {}
        self._growing = GrowingPrompts()
        self._open: dict[Run, RunMatchState] = {}  # the least lately used first
        self._ended: dict[RunMatchState, None] = {}

    def add(self, run: Run, *, began_mid_loop: bool = False) -> RunMatchState:
        """List a new run. If too many are open, end the one that has been idle longest."""
        with self._lock:
            match = self._open[run] = RunMatchState(run, began_mid_loop=began_mid_loop)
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
            hint = sender.likely_run
            if (
                hint is not None
                and hint.position.length == position.length
                and hint.could_be_for(request)
                and _reports_failure(hint, request)
            ):
                return Found(self._take(hint))
            latest = LatestMessages(request)
            groups = self._candidates(request, position, sender, latest)
            if request.user_id is not None:
                groups = ([match for match in group if match.could_be_for(request)] for group in groups)
            candidates = next(filter(None, groups), ())
            if retried := self._retried(request, position, sender):
                # One user's second try is another's first, and its text cannot tell the two apart.
                candidates = dict.fromkeys([*retried, *[match for match in candidates if match.run]])
                match = sender.choose(candidates)
            elif candidates:
                evidence = [lambda m: m.is_quoted_in(latest), lambda m: m.has_results_in(latest)]
                match = sender.choose(candidates, [*evidence, lambda m: m.is_repeated_in(request)])
            else:
                return None
            if match is None:
                return Found(next(iter(candidates)), certain=False)
            keys = match.keys
            return Found(self._take(match), keys=keys)

    def give_back(self, found: Found) -> None:
        """Undo a claim, for a request that turned out to stand beside the run's loop."""
        with self._lock:
            self._list(found.match, found.keys or [])

    def _candidates(
        self, request: Request, position: HistoryPosition, sender: Sender, latest: LatestMessages
    ) -> Iterator[Collection[RunMatchState]]:
        """Groups of runs whose last reply the request may follow, the best fit first."""
        hint = sender.hint
        for key in match_keys.sure_keys(request, position):
            yield self._open_or_ended(key, hint)
        if request.chained:
            return
        for earlier in match_keys.earlier_positions(request, position):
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
        for key in match_keys.reply_keys(request, position):
            yield self._open_or_ended(key, hint, with_ended=key[0] != "trimmed")
        if self._growing:
            owner, text = position.owner, match_keys.growing_text(request)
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
        failed = [match for match in self._with(("retry", position)) if match.could_be_for(request)]
        if position.owner.is_declared:
            return failed
        # The same opening from elsewhere is as likely to be another person's first request.
        return [
            match
            for match in failed
            if not match.is_at_opening or (match is sender.likely_run and match.is_repeated_in(request))
        ]

    def for_tool(self, name: str, arguments: Any, owner: Owner, sender: Sender) -> Run | None:
        """Find the open run that asked for this call of a wrapped tool, or that this thread is serving."""
        name, given, hint = name.casefold(), input_key(arguments), sender.likely_run
        with self._lock:
            askers = self._with(("tool call", owner, name, given))
            if not askers and hint not in (named := self._with(("tool", owner, name))):
                askers = [match for match in named if _asked_with(match, name, given)]
            match = sender.choose(askers) if askers else hint
            return None if match is None else match.run

    def for_fresh_request(self, request: Request, owner: Owner, sender: Sender) -> Run | None:
        """Find the open run whose tool may be making this request, for when no hint has reached the tool."""
        if not self._open or has_history(request):
            return None
        task = task_of(request)
        with self._lock:
            for askers in self._askers_of(task, owner):
                here = [match for match in askers if match.origin.trace_id == sender.origin.trace_id]
                if here := [match for match in here if _may_have_sent(match, request, task)]:
                    return None if (match := sender.choose(here)) is None else match.run
        return None

    def _askers_of(self, task: str, owner: Owner) -> Iterator[Iterable[RunMatchState]]:
        """The runs that gave a tool this very task, then those whose tool is on the stack and is quoted."""
        yield islice(self._with(("task", owner, task)), _MOST_COMPARED)
        for name in running_functions():
            named = islice(reversed(self._by_key.get(("tool", owner, name), {})), _MOST_COMPARED)
            yield [m for m in named if any(key[0] == "task" and str(key[2]) in task for key in m.keys)]

    def take_request(
        self, match: RunMatchState, request: Request, position: HistoryPosition, sender: Sender
    ) -> None:
        """Remember a run's latest request, and where it came from."""
        with self._lock:
            self._growing.discard(match)
            match.origin, match.position = sender.origin, position
            match.user_id = match.user_id or request.user_id
            match.server_conversation = request.server_conversation
            match.system_hash = hash(system_of(request))
            match.text = "" if request.chained or request.tools else match_keys.growing_text(request)
            match.opening = match.text and (match.opening or match.text)
            other = sender.hint
            if (
                other is not None
                and other.origin.worker == sender.origin.worker
                and _are_strangers(match, other)
            ):
                match.shares_worker = other.shares_worker = True

    def tool_taken(self, run: Run) -> None:
        """List a run under only those of its actions that no tool call has claimed."""
        with self._lock:
            match, turn = self._open.get(run), run.state.turn
            if match is not None and turn is not None and match.keys:
                kept = [key for key in match.keys if key[0] not in _TOOL_KEYS]
                self._list(match, kept + _tool_keys(match.position.owner, turn.pending()))

    def expect_retry(self, run: Run) -> None:
        """List a run whose last request failed under that same request."""
        with self._lock:
            if (match := self._open.get(run)) is not None:
                self._growing.discard(match)
                self._list(match, [("retry", match.position)])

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
            match.expected_snippets = match_keys.expected_snippets(pending, turn.reply_text)
            keys = match_keys.expected_keys(position, reply, match.server_conversation)
            # The same opening again, after prose, is more likely another person's than a retry.
            is_opening_prose = turn.read_as is ReadAs.MAYBE_ANSWER and run.state.turn_count == 1
            if turn.unconfirmed and not pending and not is_opening_prose:
                keys.append(("retry", position))
            if pending and not pending[0].native:
                keys += match_keys.action_keys(position, position.length, pending[0].name, pending[0].input)
            if match.text and not turn.answered and not any(action.native for action in pending):
                match.line = match_keys.line_with(turn.reply_text, match.expected_snippets[-1])
                keys += [("line", position.owner, match.line), _prompt_key(match)]
                self._growing.add(match)
            elif match not in self._growing:
                match.text = match.opening = ""
            if match.thread_id is not None:
                keys.append(("thread", position.owner, match.thread_id))
            keys += _tool_keys(position.owner, pending)
            # A run that has answered is no likelier to be followed than one that has ended.
            self._list(match, _once_ended(keys) if turn.answered else keys)

    def take(self, match: RunMatchState) -> None:
        """Claim a run for a request that none of its keys found."""
        with self._lock:
            self._take(match)

    def expect_in_thread(self, match: RunMatchState, thread_id: str) -> None:
        """List a run that has had no request under the LangGraph thread that it works for."""
        with self._lock:
            match.thread_id = thread_id
            self._list(match, [("thread", match.position.owner, thread_id)])

    def in_thread(self, owner: Owner, thread_id: str | None) -> RunMatchState | None:
        """The one open run of a LangGraph thread, if there is just one."""
        with self._lock:
            found = list(islice(self._with(("thread", owner, thread_id)), 2))
        return found[0] if len(found) == 1 else None

    def is_growing(self, run: Run) -> bool:
        """Whether the run's next prompt may be its last one grown."""
        return self._open.get(run) in self._growing

    def held_bytes(self, run: Run) -> int:
        """The memory that is held to know the run's next prompt."""
        return 0 if (match := self._open.get(run)) is None else sum(map(size_of, {match.text, match.opening}))

    def overdue(self, idle_timeout: float, *, impatient: bool = False) -> list[Run]:
        """The runs that have been idle too long. `impatient` adds those that are only having their grace."""
        now, grace = time.monotonic(), 0.0 if impatient else min(GRACE_SECONDS, idle_timeout)
        with self._lock:
            idle = [run for run in self._open if not run.state.work_under_way]
        return [run for run in idle if now - run.active_at >= _patience(run.state, grace, idle_timeout)]

    def _take(self, match: RunMatchState) -> RunMatchState:
        """Remove a run from under all its keys, and count it as just used."""
        self._list(match, [])
        self._growing.discard(match)
        self._ended.pop(match, None)
        if (run := match.run) is not None:
            self._open[run] = self._open.pop(run)
            run.active_at = time.monotonic()
        return match

    def _list(self, match: RunMatchState, keys: list[Key]) -> None:
        for key in match.keys:
            if (holders := self._by_key.get(key)) is not None:
                holders.pop(match, None)
                if not holders:
                    del self._by_key[key]
        match.keys = keys
        for key in keys:
            self._by_key.setdefault(key, {})[match] = None


def _patience(state: RunState, grace: float, idle_timeout: float) -> float:
    """How long a run may be idle. One that has probably ended has only its grace."""
    turn = state.turn
    if state.has_answered or (turn is None and state.trail.side_reply):
        return min(HOLD_SECONDS, grace)
    is_paused = state.is_paused or (turn is not None and any(action.is_paused for action in turn.actions))
    return grace if is_paused or (turn is not None and turn.is_unsettled) else idle_timeout


def _once_ended(keys: list[Key]) -> list[Key]:
    return [key if key[0] == "ended" else ("ended", *key) for key in keys if key[0] not in _ONLY_WHILE_OPEN]


def _prompt_key(match: RunMatchState) -> Key:
    """The key that runs share if they have the same prompt and have asked for the same action."""
    return "prompt", match.position.owner, hash((match.text, *match.expected_snippets))


def _tool_keys(owner: Owner, actions: Iterable[Action]) -> list[Key]:
    keys: list[Key] = []
    for action in actions:
        name, values = action.name.casefold(), input_key(action.input)
        keys += [("tool", owner, name), ("tool call", owner, name, values)]
        keys += [("task", owner, value.strip()) for value in values if len(value) >= _SHORTEST_TASK]
    return keys


def _asked_with(match: RunMatchState, name: str, given: frozenset[str]) -> bool:
    """Whether the run asked for this tool with some of these values. The loop may have added others."""
    asked = [key[3] for key in match.keys if key[0] == "tool call" and key[2] == name]
    return any(isinstance(values, frozenset) and values <= given for values in asked)


def _are_strangers(first: RunMatchState, second: RunMatchState) -> bool:
    """Whether these are two open runs, and neither was started by the other."""
    one, other = first.run, second.run
    if one is None or other is None or other.state.has_answered:
        return False
    return one not in (other, other.parent) and one.parent is not other


def _may_have_sent(match: RunMatchState, request: Request, task: str) -> bool:
    """True if one of the run's tools may have sent the request.

    False if it offers the same tools, as another user's would, or repeats the run's own question.
    """
    if (run := match.run) is None or not match.could_be_for(request):
        return False
    tools, messages = run.state.prompts.tools, run.state.history.messages
    if tools is not None and tools.wire == request.tools:
        return False
    return task not in [text_of(m).strip() for m in (*messages[:4], *messages[-8:]) if m["role"] == "user"]


def _reports_failure(match: RunMatchState, request: Request) -> bool:
    """Whether the loop left a failed call out of the history, and added the error to the last message."""
    if match.text or not (match.keys and request.items) or match.run is None:
        return False
    turn, messages = match.run.state.turn, match.run.state.history.messages
    if not (turn and turn.actions and messages):
        return False
    before, after = text_of(messages[-1]), text_of(request.message(len(request.items) - 1))
    return bool(before) and after.startswith(before) and looks_failed(after[len(before) :])
