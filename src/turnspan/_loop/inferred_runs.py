"""Runs that no wrapper marks: finding the one that a request or a tool call continues."""

import bisect
import threading
import time
from collections.abc import Iterable, Iterator
from itertools import islice
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from opentelemetry import trace

from turnspan import _grammar as grammar
from turnspan._loop import match_keys
from turnspan._loop.actions import input_key, running_functions
from turnspan._loop.failures import looks_failed
from turnspan._loop.history import common_prefix, insertion
from turnspan._loop.match_keys import HistoryPosition, Key
from turnspan._model.records import Reply, Request, text_of

if TYPE_CHECKING:
    from turnspan._loop.model_call import Call
    from turnspan._loop.run import Run
    from turnspan._loop.totals import Totals

MOST_OPEN = 4096
MOST_REMEMBERED = 4096  # ended runs, for their follow-up questions
GRACE_SECONDS = 30.0  # for a run that has probably ended: its last call failed, or held code
_MOST_COMPARED = 64
_SHORTEST_TASK = 8
_ONLY_WHILE_OPEN = ("tool", "retry", "line", "action")
_text = attrgetter("text")


def _origin() -> tuple[int, int]:
    return trace.get_current_span().get_span_context().trace_id, threading.get_ident()


class RunMatchState:
    """What is kept of an inferred run to know its next request, even after it has ended."""

    __slots__ = (
        "by_hand",
        "conversation_id",
        "keys",
        "line",
        "origin",
        "place",
        "run",
        "server_conversation",
        "signs",
        "spent",
        "text",
    )

    def __init__(self, run: "Run") -> None:
        self.run: Run | None = run
        self.conversation_id = run.conversation_id
        self.by_hand = False
        self.keys: list[Key] = []
        self.origin = (0, 0)
        self.place = HistoryPosition(None, 0, 0, 0)
        self.server_conversation: str | None = None
        self.spent: tuple[Totals, int] | None = None  # of a guarded run that has ended, with its turns
        self.text = ""
        self.signs: list[str] = []  # what a growing prompt will hold if it follows the last reply
        self.line = ""  # the line of that reply which holds its action

    def note(self, request: Request, place: HistoryPosition) -> None:
        self.origin, self.place, self.server_conversation = _origin(), place, request.server_conversation
        self.text = "" if request.chained or request.tools else match_keys.prompt_text(request)


class InferredRunIndex:
    def __init__(self) -> None:
        # Never held while a run's lock is taken.
        self._lock = threading.RLock()
        self._by_key: dict[Key, dict[RunMatchState, None]] = {}
        self._by_text: list[RunMatchState] = []
        self._open: dict[RunMatchState, None] = {}
        self._ended: dict[RunMatchState, None] = {}

    def start(self, run: "Run") -> RunMatchState:
        run.trail = trail = RunMatchState(run)
        with self._lock:
            self._open[trail] = None
            oldest = next(iter(self._open)).run if len(self._open) > MOST_OPEN else None
        if oldest is not None:
            oldest.end("evicted")
        return trail

    def retire(self, trail: RunMatchState) -> None:
        with self._lock:
            self._unlist_text(trail)
            if trail.run is not None and trail.run.guards:
                trail.spent = (trail.run.totals, trail.run.turns)
            trail.run, trail.text, trail.line = None, "", ""
            self._open.pop(trail, None)
            self._index(trail, [key for key in trail.keys if key[0] not in _ONLY_WHILE_OPEN])
            if trail.keys:
                self._ended[trail] = None
                if len(self._ended) > MOST_REMEMBERED:
                    self._take(next(iter(self._ended)))

    def claim(
        self, request: Request, place: HistoryPosition, hint: RunMatchState | None
    ) -> RunMatchState | None:
        """The trail that this request continues. No other request can then claim it."""
        keys = match_keys.request_keys(request, place)
        with self._lock:
            if hint is not None and hint.place.length == place.length > 0 and _reports_failure(hint, request):
                return self._take(hint)
            for key in keys:
                if (candidates := self._by_key.get(key)) is None:
                    continue
                trail = self._choose(candidates, hint)
                # An ended run is known less surely, since many conversations share an answer.
                if trail.run is not None or trail is hint or self._follows_up(key, request):
                    return self._take(trail)
            if self._by_text and not request.chained:
                return self._claim_by_text(match_keys.prompt_text(request), place, hint)
        return None

    @staticmethod
    def _follows_up(key: Key, request: Request) -> bool:
        if key[0] == "place":
            assert isinstance(key[1], HistoryPosition)
            return bool(request.message(key[1].length)["role"] == "assistant")
        return key[0] != "trimmed"

    @staticmethod
    def _choose(candidates: dict[RunMatchState, None], hint: RunMatchState | None) -> RunMatchState:
        """Histories that are the same so far are told apart by task, then by trace and thread."""
        if hint in candidates:
            assert hint is not None
            return hint
        if len(candidates) == 1:
            return next(iter(candidates))
        trace_id, thread = _origin()
        latest = islice(reversed(candidates), _MOST_COMPARED)
        return max(latest, key=lambda t: (t.origin[0] == trace_id, t.origin[1] == thread, t.run is not None))

    def _claim_by_text(
        self, text: str, place: HistoryPosition, hint: RunMatchState | None
    ) -> RunMatchState | None:
        if hint is not None and not (hint.signs and hint.place.conversation == place.conversation):
            hint = None
        for trail in self._likely(text, hint):
            if trail.place.conversation == place.conversation and _grew(trail, text, surely=trail is hint):
                return self._take(trail)
        return self._take(hint) if hint is not None and _grew_at_all(hint, text) else None

    def _likely(self, text: str, hint: RunMatchState | None) -> Iterator[RunMatchState]:
        """The trails that a prompt may have grown from, the likeliest first."""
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
        parting = max([common_prefix(trail.text, text) for trail in beside])
        window = match_keys.window(text, parting)
        lines = set(map(str.strip, window.split("\n")))
        quoted = [trail for trail in (hint, *beside) if trail is not None and trail.line in lines]
        for line in lines:
            if holders := self._by_key.get(("line", line)):
                quoted += islice(holders, _MOST_COMPARED)
        # A history holds earlier replies too, so the trail that has come furthest is tried first.
        yield from sorted(quoted, key=lambda trail: -len(trail.text))
        yield from [trail for trail in (hint, *beside) if trail is not None and trail.signs[-1] in text]
        if text.find("\n", parting, -1) >= 0:  # a reply and its observation take more than a line
            near = listed[max(at - _MOST_COMPARED, 0) : at + 2]
            yield from [trail for trail in reversed(near) if trail.signs[-1] in window]

    def for_tool(self, name: str, arguments: Any, hint: RunMatchState | None) -> "Run | None":
        """The open run that asked for this call of a wrapped tool."""
        with self._lock:
            exact = self._by_key.get(("tool", name.casefold(), input_key(arguments)))
            named = self._by_key.get(("tool", name.casefold()))
            if exact:
                trail = self._choose(exact, hint)
            elif named and (hint in named or len(named) == 1):
                trail = self._choose(named, hint)
            else:
                return None if hint is None else hint.run
            return trail.run

    def for_fresh_request(self, request: Request, place: HistoryPosition) -> "Run | None":
        """The open run whose tool may be making this request, for when no hint has reached the tool."""
        if not self._open or match_keys.has_history(request):
            return None
        task, trace_id = match_keys.task_of(request), _origin()[0]
        with self._lock:
            for trail in self._askers_of(task):
                run, here = trail.run, (trail.origin[0], trail.place.conversation)
                if (
                    run is not None
                    and here == (trace_id, place.conversation)
                    and _may_call(run, request, task)
                ):
                    return run
        return None

    def _askers_of(self, task: str) -> Iterator[RunMatchState]:
        """Those that gave a tool this very task, then those whose tool is on the stack and is quoted."""
        yield from islice(self._by_key.get(("tool", None, task), ()), _MOST_COMPARED)
        for name in running_functions():
            for trail in islice(reversed(self._by_key.get(("tool", name), {})), _MOST_COMPARED):
                if any(key[:2] == ("tool", None) and str(key[2]) in task for key in trail.keys):
                    yield trail

    def tool_taken(self, trail: RunMatchState) -> None:
        run = trail.run
        turn = run and run.turn
        if turn:
            with self._lock:
                if trail.keys:
                    self._index(
                        trail, [key for key in trail.keys if key[0] != "tool"] + _tool_keys(turn.pending())
                    )

    def expect_retry(self, trail: RunMatchState) -> None:
        with self._lock:
            self._index(trail, [("retry", trail.place)])

    def after_call(self, trail: RunMatchState, call: "Call", reply: Reply | None) -> None:
        run, turn = call.run, call.turn
        if turn is None or turn.calls_in_flight or turn.explicit:
            return
        if reply is None:
            self.expect_retry(trail)
            return
        pending = turn.pending()
        with self._lock:
            keys = match_keys.expected_keys(trail.place, reply, trail.server_conversation)
            # The same opening again, after prose, is more likely another person's than a retry.
            if turn.tentative and not pending and not (turn.doubted and run.turns == 1):
                keys.append(("retry", trail.place))
            if pending and not pending[0].native:
                keys += match_keys.action_keys(
                    trail.place, trail.place.length, pending[0].name, pending[0].input
                )
            if trail.text and not turn.concluded and not any(step.native for step in pending):
                trail.signs = match_keys.signs_of(pending, turn.reply_text)
                trail.line = match_keys.line_with(turn.reply_text, trail.signs[-1])
                keys.append(("line", trail.line))
                bisect.insort(self._by_text, trail, key=_text)
            self._index(trail, keys + _tool_keys(pending))
        if turn.concluded:
            run.end_with_answer(call, checked=True)
        elif run.guards and turn.facts.answer is not None and not _acts_in_code(run):
            # No wrapper will say whether this was the answer, and afterwards is too late.
            run.check_answer(call)
            if call.refusal is not None:
                run.end("returned", error=call.refusal)

    def overdue(self, idle_timeout: float, *, impatient: bool = False) -> list["Run"]:
        """`impatient` also gives the runs that would otherwise have their grace."""
        now, grace = time.monotonic(), 0.0 if impatient else min(GRACE_SECONDS, idle_timeout)
        with self._lock:
            runs = [trail.run for trail in self._open if trail.run is not None and not trail.run.busy]
        return [
            run
            for run in runs
            if now - run.active_at >= (grace if (turn := run.turn) and turn.is_unsettled else idle_timeout)
        ]

    def _take(self, trail: RunMatchState) -> RunMatchState:
        self._index(trail, [])
        self._unlist_text(trail)
        self._ended.pop(trail, None)
        if trail in self._open:
            del self._open[trail]
            self._open[trail] = None
        if trail.run is not None:
            trail.run.active_at = time.monotonic()
        return trail

    def _unlist_text(self, trail: RunMatchState) -> None:
        if trail.signs:
            trail.signs = []
            first = bisect.bisect_left(self._by_text, trail.text, key=_text)
            del self._by_text[self._by_text.index(trail, first)]

    def _index(self, trail: RunMatchState, keys: list[Key]) -> None:
        for key in trail.keys:
            if (holders := self._by_key.get(key)) is not None:
                holders.pop(trail, None)
                if not holders:
                    del self._by_key[key]
        trail.keys = keys
        for key in keys:
            self._by_key.setdefault(key, {})[trail] = None


def _acts_in_code(run: "Run") -> bool:
    taught = run.prompt is not None and run.prompt.source != "first_message" and run.prompt.raw
    return run.runs_code or bool(taught and ("```" in taught or "<code>" in taught))


def _tool_keys(steps: Iterable[Any]) -> list[Key]:
    named = [(step.name.casefold(), step.input) for step in steps]
    keys: list[Key] = []
    for name, given in named:
        values = input_key(given)
        keys += [("tool", name), ("tool", name, values)]
        keys += [("tool", None, value.strip()) for value in values if len(value) >= _SHORTEST_TASK]
    return keys


def _may_call(run: "Run", request: Request, task: str) -> bool:
    """Not if the request is another user's of the same agent, or a side call about the run's question."""
    if run.offer is not None and run.offer.wire == request.tools:
        return False
    messages = run.history.messages
    asked = [text_of(m).strip() for m in (*messages[:4], *messages[-8:]) if m["role"] == "user"]
    return task not in asked


def _reports_failure(trail: RunMatchState, request: Request) -> bool:
    """The loop left a failed call out of the history, and added the error to the last message."""
    run = trail.run
    turn = run and run.turn
    if trail.text or not (run and turn and turn.steps and trail.keys and run.history.messages):
        return False
    before, after = text_of(run.history.messages[-1]), text_of(request.message(len(request.items) - 1))
    return bool(before) and after.startswith(before) and looks_failed(after[len(before) :])


def _grew(trail: RunMatchState, text: str, *, surely: bool) -> bool:
    """`surely` says that the request comes from the task that made the trail's last one."""
    if len(text) <= len(trail.text) // 2:
        return False
    start, added, kept = insertion(trail.text, text)
    if not (added.strip() and all(match_keys.holds(added, sign) for sign in trail.signs)):
        return False
    return kept or (len(text) - len(added) >= min(len(trail.text) // 2, 200) and (surely or start >= 200))


def _grew_at_all(trail: RunMatchState, text: str) -> bool:
    start, added, kept = insertion(trail.text, text)
    return kept and bool(added.strip()) and (start == len(trail.text) or grammar.has_labels(added))
