"""What is kept of an inferred run to know its next request, and how runs that fit alike are told apart.

With no user declared, a retry of a first request from another thread, task or call starts a new run, since
it could be another person's. A run that is started because several fit keeps their guard's budget.
"""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from turnspan._base.workers import Worker
from turnspan._checks.permissions import Grant
from turnspan._model.call_paths import LiveCall
from turnspan._model.records import Request
from turnspan._runs.budgets import Spending
from turnspan._runs.matching.match_keys import HistoryPosition, Key, LatestMessages
from turnspan._runs.run import Run
from turnspan._turns.prompts import system_of

_RESULT_START = 48  # characters of a tool's result that are looked for in a request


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


class RunMatchState:
    """What is kept of an inferred run to know its next request, even after it has ended."""

    __slots__ = (
        "began_mid_loop",
        "call_ids",
        "conversation_id",
        "expected_snippets",
        "keys",
        "line",
        "opening",
        "origin",
        "position",
        "run",
        "server_conversation",
        "shares_worker",
        "spent",
        "system_hash",
        "text",
        "thread_id",
        "user_id",
    )

    def __init__(self, run: Run, *, began_mid_loop: bool) -> None:
        self.began_mid_loop = began_mid_loop  # its first request already followed a reply
        self.run: Run | None = run  # None once it has ended
        self.conversation_id = run.writer.identity.conversation_id
        self.keys: list[Key] = []  # what the index lists it under
        self.origin = Origin()  # of its last request
        self.shares_worker = False  # its thread or task has served another open run between its requests
        self.position = HistoryPosition(run.principal.owner, 0, 0, 0)
        self.server_conversation: str | None = None
        self.spent: tuple[Spending, int] | None = None  # of a guarded run that has ended, with its turns
        self.thread_id: str | None = None  # LangGraph's
        self.user_id: str | None = None  # as its requests name it
        self.text = ""  # its last prompt, if a scratchpad may be growing in that
        self.opening = ""  # the first of the prompts that have grown into `text`
        self.system_hash = 0  # of its last request's system prompt
        # What a request will hold if it follows the last reply
        self.call_ids: frozenset[str] = frozenset()
        self.expected_snippets: list[str] = []
        self.line = ""  # the line of that reply which holds its action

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
        is_edited = run is not None and not request.chained and bool(run.state.history.changes(request))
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
        """Pick the one run that the work belongs to. None if several fit equally: a guess could be a leak.

        Each test of `evidence` keeps the candidates that pass it, if any do. So do the trace and the grants.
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
