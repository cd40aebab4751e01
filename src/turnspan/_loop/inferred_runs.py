"""Runs that no wrapper marks: finding the one that a request or a tool call continues."""

import bisect
import threading
import time
from collections.abc import Iterable, Iterator
from itertools import islice
from operator import attrgetter
from typing import Any

from opentelemetry import trace

from turnspan import _grammar as grammar
from turnspan._loop import match_keys
from turnspan._loop.budgets import Spending
from turnspan._loop.call_stack import running_functions
from turnspan._loop.failures import looks_failed
from turnspan._loop.machine.actions import Action, input_key
from turnspan._loop.machine.history import common_prefix, insertion
from turnspan._loop.machine.requests import has_history, prompt_text, task_of
from turnspan._loop.machine.states import ReadAs
from turnspan._loop.machine.turn import Turn
from turnspan._loop.match_keys import HistoryPosition, Key
from turnspan._loop.run import Run
from turnspan._model.records import Reply, Request, text_of

MOST_OPEN = 4096
MOST_REMEMBERED = 4096  # ended runs, for their follow-up questions
GRACE_SECONDS = 30.0  # for a run that has probably ended: its last call failed, or held code
_MOST_COMPARED = 64
_SHORTEST_TASK = 8
_ONLY_WHILE_OPEN = ("tool", "retry", "line", "action")
_text = attrgetter("text")


def _origin() -> tuple[int, int]:
    """The current trace and thread."""
    return trace.get_current_span().get_span_context().trace_id, threading.get_ident()


class RunMatchState:
    """What is kept of an inferred run to know its next request, even after it has ended."""

    __slots__ = (
        "conversation_id",
        "expected_snippets",
        "keys",
        "line",
        "origin",
        "position",
        "run",
        "server_conversation",
        "spent",
        "text",
    )

    def __init__(self, run: Run) -> None:
        self.run: Run | None = run  # None once it has ended
        self.conversation_id = run.writer.identity.conversation_id
        self.keys: list[Key] = []  # what the index lists it under
        self.origin = (0, 0)  # the trace and thread of its last request
        self.position = HistoryPosition(None, 0, 0, 0)
        self.server_conversation: str | None = None
        self.spent: tuple[Spending, int] | None = None  # of a guarded run that has ended, with its turns
        self.text = ""  # its last prompt, if a scratchpad may be growing in that
        self.expected_snippets: list[str] = []  # what that prompt will hold if it follows the last reply
        self.line = ""  # the line of that reply which holds its action

    def take_request(self, request: Request, position: HistoryPosition) -> None:
        """Remember the run's latest request."""
        self.origin, self.position = _origin(), position
        self.server_conversation = request.server_conversation
        self.text = "" if request.chained or request.tools else prompt_text(request)


class InferredRunIndex:
    """Lists each inferred run under the keys that its next request, or its next tool call, may have.

    Its lock may be taken while a run's is held, and never the other way round.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._by_key: dict[Key, dict[RunMatchState, None]] = {}
        self._by_text: list[RunMatchState] = []  # sorted by `text`
        self._open: dict[Run, RunMatchState] = {}  # the least lately used first
        self._ended: dict[RunMatchState, None] = {}

    def add(self, run: Run) -> RunMatchState:
        """List a new run. If too many are open, end the one that has been idle longest."""
        with self._lock:
            match = self._open[run] = RunMatchState(run)
            oldest = next(iter(self._open)) if len(self._open) > MOST_OPEN else None
        if oldest is not None:
            oldest.end("evicted")
        return match

    def retire(self, run: Run) -> None:
        """Keep of a run that has ended only what a follow-up question needs to find its conversation."""
        with self._lock:
            if (match := self._open.pop(run, None)) is None:
                return
            self._unlist_text(match)
            if run.principal.guards:
                match.spent = (run.spending, run.state.turn_count)
            match.run, match.text, match.line = None, "", ""
            self._list(match, [key for key in match.keys if key[0] not in _ONLY_WHILE_OPEN])
            if match.keys:
                self._ended[match] = None
                if len(self._ended) > MOST_REMEMBERED:
                    self._take(next(iter(self._ended)))

    def claim(
        self, request: Request, position: HistoryPosition, hint: RunMatchState | None
    ) -> RunMatchState | None:
        """Find the run that this request continues. No other request can then claim it."""
        keys = match_keys.request_keys(request, position)
        with self._lock:
            if (
                hint is not None
                and hint.position.length == position.length > 0
                and _reports_failure(hint, request)
            ):
                return self._take(hint)
            for key in keys:
                if (candidates := self._by_key.get(key)) is None:
                    continue
                match = _choose(candidates, hint)
                # An ended run is known less surely, since many conversations share an answer.
                if match.run is not None or match is hint or _follows_up(key, request):
                    return self._take(match)
            if self._by_text and not request.chained:
                return self._claim_by_text(prompt_text(request), position, hint)
        return None

    def _claim_by_text(
        self, text: str, position: HistoryPosition, hint: RunMatchState | None
    ) -> RunMatchState | None:
        """Find the run whose prompt has grown into `text`."""
        conversation = position.conversation
        if hint is not None and not (hint.expected_snippets and hint.position.conversation == conversation):
            hint = None
        for match in self._likely(text, hint):
            if match.position.conversation == conversation and _grew(match, text, surely=match is hint):
                return self._take(match)
        return self._take(hint) if hint is not None and _grew_at_all(hint, text) else None

    def _likely(self, text: str, hint: RunMatchState | None) -> Iterator[RunMatchState]:
        """The runs that a prompt may have grown from, the likeliest first."""
        listed = self._by_text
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
            if holders := self._by_key.get(("line", line)):
                quoted += islice(holders, _MOST_COMPARED)
        # A history holds earlier replies too, so the run that has come furthest is tried first.
        yield from sorted(quoted, key=lambda match: -len(match.text))
        yield from [match for match in closest if match.expected_snippets[-1] in text]
        if text.find("\n", parting, -1) >= 0:  # a reply and its observation take more than a line
            near = listed[max(at - _MOST_COMPARED, 0) : at + 2]
            yield from [match for match in reversed(near) if match.expected_snippets[-1] in window]

    def for_tool(self, name: str, arguments: Any, hint: RunMatchState | None) -> Run | None:
        """Find the open run that asked for this call of a wrapped tool."""
        with self._lock:
            exact = self._by_key.get(("tool", name.casefold(), input_key(arguments)))
            named = self._by_key.get(("tool", name.casefold()))
            if exact:
                return _choose(exact, hint).run
            if named and (hint in named or len(named) == 1):
                return _choose(named, hint).run
            return None if hint is None else hint.run

    def for_fresh_request(self, request: Request, position: HistoryPosition) -> Run | None:
        """Find the open run whose tool may be making this request, for when no hint has reached the tool."""
        if not self._open or has_history(request):
            return None
        task, here = task_of(request), (_origin()[0], position.conversation)
        with self._lock:
            for match in self._askers_of(task):
                run = match.run
                is_here = (match.origin[0], match.position.conversation) == here
                if run is not None and is_here and _may_have_sent(run, request, task):
                    return run
        return None

    def _askers_of(self, task: str) -> Iterator[RunMatchState]:
        """The runs that gave a tool this very task, then those whose tool is on the stack and is quoted."""
        yield from islice(self._by_key.get(("tool", None, task), ()), _MOST_COMPARED)
        for name in running_functions():
            for match in islice(reversed(self._by_key.get(("tool", name), {})), _MOST_COMPARED):
                if any(key[:2] == ("tool", None) and str(key[2]) in task for key in match.keys):
                    yield match

    def tool_taken(self, run: Run) -> None:
        """List a run under only those of its actions that no tool call has claimed."""
        with self._lock:
            match, turn = self._open.get(run), run.state.turn
            if match is not None and turn is not None and match.keys:
                self._list(
                    match, [key for key in match.keys if key[0] != "tool"] + _tool_keys(turn.pending())
                )

    def expect_retry(self, run: Run) -> None:
        """List a run whose last request failed under that same request."""
        with self._lock:
            if (match := self._open.get(run)) is not None:
                self._list(match, [("retry", match.position)])

    def expect_next(self, run: Run, turn: Turn, reply: Reply) -> None:
        """List a run under all that may follow its latest reply."""
        pending = turn.pending()
        with self._lock:
            if (match := self._open.get(run)) is None:
                return
            position = match.position
            keys = match_keys.expected_keys(position, reply, match.server_conversation)
            # The same opening again, after prose, is more likely another person's than a retry.
            is_opening_prose = turn.read_as is ReadAs.MAYBE_ANSWER and run.state.turn_count == 1
            if turn.unconfirmed and not pending and not is_opening_prose:
                keys.append(("retry", position))
            if pending and not pending[0].native:
                keys += match_keys.action_keys(position, position.length, pending[0].name, pending[0].input)
            if match.text and not turn.answered and not any(action.native for action in pending):
                match.expected_snippets = match_keys.expected_snippets(pending, turn.reply_text)
                match.line = match_keys.line_with(turn.reply_text, match.expected_snippets[-1])
                keys.append(("line", match.line))
                bisect.insort(self._by_text, match, key=_text)
            self._list(match, keys + _tool_keys(pending))

    def overdue(self, idle_timeout: float, *, impatient: bool = False) -> list[Run]:
        """The runs that have been idle too long. `impatient` adds those that are only having their grace."""
        now, grace = time.monotonic(), 0.0 if impatient else min(GRACE_SECONDS, idle_timeout)
        with self._lock:
            idle = [run for run in self._open if not run.state.work_under_way]
        return [
            run
            for run in idle
            if now - run.active_at
            >= (grace if (turn := run.state.turn) and turn.is_unsettled else idle_timeout)
        ]

    def _take(self, match: RunMatchState) -> RunMatchState:
        """Remove a run from under all its keys, and count it as just used."""
        self._list(match, [])
        self._unlist_text(match)
        self._ended.pop(match, None)
        if (run := match.run) is not None:
            self._open[run] = self._open.pop(run)
            run.active_at = time.monotonic()
        return match

    def _unlist_text(self, match: RunMatchState) -> None:
        if match.expected_snippets:
            match.expected_snippets = []
            first = bisect.bisect_left(self._by_text, match.text, key=_text)
            del self._by_text[self._by_text.index(match, first)]

    def _list(self, match: RunMatchState, keys: list[Key]) -> None:
        for key in match.keys:
            if (holders := self._by_key.get(key)) is not None:
                holders.pop(match, None)
                if not holders:
                    del self._by_key[key]
        match.keys = keys
        for key in keys:
            self._by_key.setdefault(key, {})[match] = None


def _follows_up(key: Key, request: Request) -> bool:
    """Whether a key is sure enough to tie a request to a run that has ended."""
    if key[0] == "place":
        assert isinstance(key[1], HistoryPosition)
        return bool(request.message(key[1].length)["role"] == "assistant")
    return key[0] != "trimmed"


def _choose(candidates: dict[RunMatchState, None], hint: RunMatchState | None) -> RunMatchState:
    """Tell apart histories that are the same so far: by task, then by trace and thread."""
    if hint is not None and hint in candidates:
        return hint
    if len(candidates) == 1:
        return next(iter(candidates))
    trace_id, thread = _origin()
    latest = islice(reversed(candidates), _MOST_COMPARED)
    return max(latest, key=lambda m: (m.origin[0] == trace_id, m.origin[1] == thread, m.run is not None))


def _tool_keys(actions: Iterable[Action]) -> list[Key]:
    keys: list[Key] = []
    for action in actions:
        name, values = action.name.casefold(), input_key(action.input)
        keys += [("tool", name), ("tool", name, values)]
        keys += [("tool", None, value.strip()) for value in values if len(value) >= _SHORTEST_TASK]
    return keys


def _may_have_sent(run: Run, request: Request, task: str) -> bool:
    """True if one of the run's tools may have sent the request.

    False if it offers the same tools, as another user's would, or repeats the run's own question.
    """
    tools, messages = run.state.prompts.tools, run.state.history.messages
    if tools is not None and tools.wire == request.tools:
        return False
    return task not in [text_of(m).strip() for m in (*messages[:4], *messages[-8:]) if m["role"] == "user"]


def _reports_failure(match: RunMatchState, request: Request) -> bool:
    """Whether the loop left a failed call out of the history, and added the error to the last message."""
    if match.text or not match.keys or match.run is None:
        return False
    turn, messages = match.run.state.turn, match.run.state.history.messages
    if not (turn and turn.actions and messages):
        return False
    before, after = text_of(messages[-1]), text_of(request.message(len(request.items) - 1))
    return bool(before) and after.startswith(before) and looks_failed(after[len(before) :])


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
