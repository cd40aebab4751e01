"""`Run`: a run in progress. It locks the state machine, and passes what that decides to the recorder."""

import time
from collections.abc import Container, Sequence
from contextlib import AbstractContextManager
from enum import Enum
from functools import partial
from typing import Any, Protocol

from opentelemetry.context import Context

from turnspan._base.errors import Blocked
from turnspan._base.faults import contained
from turnspan._base.locks import RLock
from turnspan._checks.permissions import Grant
from turnspan._checks.specs import AgentSpec, ToolSpec, wrapped_tools
from turnspan._model.records import Message, Request
from turnspan._model.values import Snapshot, printed, size_of
from turnspan._read.failures.exceptions import awaits_a_person, outcome_of, signal_of
from turnspan._record.recorder import Recorder
from turnspan._record.records import RunEnded, TurnClosed
from turnspan._record.writer import RunWriter
from turnspan._runs.budgets import Spending, note_unenforced, note_unwrapped_action, over_budget
from turnspan._runs.opening_calls import OpeningCall
from turnspan._runs.principal import Principal
from turnspan._turns import notes
from turnspan._turns.guesses.endings import Departure
from turnspan._turns.inputs import Failure, Interruption, Refusal
from turnspan._turns.run_state import Ending, Placement, RunState
from turnspan._turns.states import RunKind, RunPhase
from turnspan._turns.turn import Turn

_PROFILED_BYTES, _PACKED_BYTES = 400, 16  # what the profiler holds for a message, as it is and once packed


class Outcome(Enum):
    """Stands in for the answer of a framework's agent that has returned without one."""

    PAUSED = "paused"  # it waits for a person
    UNFINISHED = "unfinished"  # it ran out of steps
    DONE = "final"  # it has done its part, such as by handing over


class FrameworkAgent(Protocol):
    """A `DeclaredRun`, as its run sees it."""

    name: str | None
    user_id: str | None
    ended: bool
    guarded_tools: Container[str]
    checks_result: bool

    @property
    def is_resumed(self) -> bool:
        """Whether it takes up a run that paused."""

    def stop(self, refusal: Blocked) -> None:
        """Refuse every later model call of the request."""


class OpenStream(Protocol):
    """A reply that the program is still reading. Times are from `time.monotonic`."""

    @property
    def paused_at(self) -> float | None:
        """When the program left its loop over the stream, if it has."""

    @property
    def read_at(self) -> float:
        """When the program last read from it."""

    @property
    def is_waiting(self) -> bool:
        """Whether the program is waiting for the server's next bytes."""

    def end(self) -> None:
        """End its model call with what has been read so far."""


class RunListener(Protocol):
    """What keeps the list of open runs."""

    def run_ended(self, run: "Run") -> None:
        """The run takes no more work."""

    def run_left_off(self, run: "Run", messages: Sequence[Message], reply: str) -> None:
        """A framework's top-level run ends, after this request and reply."""

    def run_written(self, run: "Run") -> None:
        """All of the run's spans have been handed on."""


class NestedRuns:
    """The inferred runs that began inside a run or a tool call. Any thread may use it."""

    __slots__ = ("_runs",)

    def __init__(self) -> None:
        self._runs: dict[Run, None] = {}

    def add(self, run: "Run") -> None:
        """Keep a run until it has ended."""
        self._runs[run], run.is_nested = None, True

    def still_open(self) -> "list[Run]":
        """Those that have not ended, oldest first."""
        for run in list(self._runs):
            if run.ended:
                self._runs.pop(run, None)
        return list(self._runs)


class Run:
    """One run of an agent, while it lasts.

    `state` may be read at any time, but is changed only inside `changing`, where none of the user's code
    may run. Records are queued in there, to keep their order. `recorder.hand_on` writes them afterwards.
    """

    def __init__(
        self,
        spec: AgentSpec,
        principal: Principal,
        spending: Spending,
        parent: "Run | None",
        outer: Context,
        state: RunState,
        writer: RunWriter,
        recorder: Recorder,
        listener: RunListener,
    ) -> None:
        self.spec, self.principal, self.spending = spec, principal, spending
        self.parent = parent
        self.outer = outer  # the OpenTelemetry context that it started in
        self.state, self.writer, self.recorder = state, writer, recorder
        self.id, self.settings, self.sanitizer = writer.run_id, writer.settings, writer.sanitizer
        self.nested, self.is_nested = NestedRuns(), parent is not None
        self.policy_grant: frozenset[str] | None = None  # what the policy grants this agent
        self.loop_watch: object = None  # keeps alive the callback that ends a held run
        self.opening_calls: tuple[OpeningCall, ...] = ()  # tools that ran before its first turn
        self.conversation_key: str | None = None  # the id that a resuming process would work out
        self.takes_over = False  # it carries on a guarded run's loop, so that run's `max_turns` limits it
        self.answers_to: tuple[Spending, ...] = (spending,)  # its turns count against each one's `max_turns`
        self._turns_counted = 0
        self._total_cost: float | None = None  # of the runs that have ended, among it and those under it
        self.declared: FrameworkAgent | None = None  # the framework's agent that it is the run of
        self.answers_for: Run | None = None  # the run whose guards check this one's answer at the reply
        self.delegate: Run | None = None  # the latest member of its group, or agent that it handed over to
        self.told: Any = None  # the answer or the `Outcome` that its framework gave
        self.outcome: str | None = None  # once it has ended
        self.watched_calls: dict[Any, None] = {}  # each `ToolCall` under way that only a hook has seen
        self.tools_called: set[ToolSpec] = set()  # kept alive, and so listed as wrapped, until a turn closes
        self.streams: dict[OpenStream, Turn | None] = {}
        self.active_at = time.monotonic()
        self.llm_functions_called = 0  # such a call may be under way before its turn has opened
        self.checks_streamed_answer = False  # the guards have yet to see the answer in its last stream
        self.checked_turn: Turn | None = None  # the guards have seen this turn's answer
        self._listener = listener
        # Reentrant, since a signal handler or a finalizer may interrupt the thread that holds it.
        self._lock = RLock()

    @property
    def kind(self) -> RunKind:
        """How the run came to exist."""
        return self.state.options.kind

    @property
    def ended(self) -> bool:
        """Whether the run is over."""
        return self.state.phase is RunPhase.ENDED

    @property
    def leads_framework(self) -> bool:
        """Whether it is a top-level run that a framework declared, with no `@agent` round it."""
        return self.parent is None and self.writer.identity.program is not None

    def changing(self) -> AbstractContextManager[RunState]:
        """Lock the state for a transition. The turns that it closes are queued for the recorder."""
        return self

    def __enter__(self) -> RunState:
        self._lock.acquire()
        self.active_at = time.monotonic()
        self.state.on_wrapped_tools(wrapped_tools.names())
        return self.state

    def __exit__(self, *_: object) -> None:
        try:
            self._queue_closed_turns()
        finally:
            self._lock.release()

    def _queue_closed_turns(self) -> None:
        for turn in self.state.take_closed():
            self.tools_called.clear()
            if self.principal.guards:
                self.recorder.add(partial(self._note_unenforced_in, turn))
            self.recorder.add(TurnClosed(turn, self.principal.grants))

    def _note_unenforced_in(self, turn: Turn) -> None:
        guards = self.principal.guards
        for action in turn.unwrapped_actions(self.state.style):
            note_unwrapped_action(guards, action)
        if self.state.for_rules is not None and not self.state.for_rules.is_whole:
            note_unenforced(guards, ["rules"], "the run is longer than the history that is kept for them")

    def set_grants(self, turn: Turn, grants: tuple[Grant, ...]) -> None:
        """Say which grants were in force at a turn's request, since an inferred run's may vary."""
        self.writer.spans_of(turn).grants = grants
        if any(map(callable, grants)):
            self.recorder.may_wait = False  # they are the user's code, which stays on its thread

    def start_call(self, placement: Placement, request: Request, now: int, *, is_step: bool = False) -> None:
        """From inside `changing`, let a placed request go ahead. Raises `Blocked` if a budget is used up.

        With `is_step`, it counts against `max_turns` though it opens no turn.
        """
        if (
            self.principal.guards
            and (refusal := self._over_budget(placement.turns_used, is_step)) is not None
        ):
            if self.declared is not None:
                self.declared.stop(refusal)
            self.state.on_call_refused(placement, Refusal.of(refusal), now)
            raise refusal
        self.state.on_call_start(placement, request)

    def _over_budget(self, turns_used: int, unread: int = 0) -> Blocked | None:
        """The refusal of a turn, if any. A turn that may go ahead is counted."""
        guards, repeats = self.principal.guards, self.state.repeats
        new = max(turns_used - self._turns_counted, 0)
        refusal = over_budget(guards, self.answers_to, new + unread, repeats, takes_over=self.takes_over)
        if refusal is None:
            self._turns_counted += new
            for spending in self.answers_to:
                spending.add_turns(new + unread)
        return refusal

    def begin_block(self) -> Turn:
        """Open the turn of a `turn()` block. Raises `Blocked` if a guard's budget is used up."""
        self.read_agent_state()
        with self.changing() as state:
            turn = state.on_block_start(now := time.time_ns())
            if (refusal := self._over_budget(state.turns_used(turn))) is not None:
                said = Refusal.of(refusal)
                state.on_block_end(turn, now, Interruption("blocked", Failure(said.type, None), said))
        self.recorder.hand_on()
        if refusal is not None:
            raise refusal
        return turn

    def end_block(self, turn: Turn, error: BaseException | None) -> None:
        """Leave a `turn()` block."""
        self.read_agent_state()
        self.end_streams(turn, only_paused=True)
        interruption = self.interruption(error)
        with self.changing() as state:
            state.on_block_end(turn, time.time_ns(), interruption)
        self.recorder.hand_on()

    def note(self, turn: Turn | None, note: notes.Note) -> Turn | None:
        """Tell a turn something. See `RunState.on_note`."""
        with self.changing() as state:
            noted = state.on_note(turn, note, time.time_ns())
        if noted is not None and turn is None:
            self.writer.turn_span(noted)
        return noted

    def read_agent_state(self) -> None:
        """Ask the agent's `state` callable, if it has one, what to record between turns."""
        if self.spec.state is not None and "state" in self.writer.capture.kinds:
            text = None
            with contained("the state callable"):
                text = self.writer.state_text(self.spec.state())
            with self.changing() as state:
                state.on_agent_state(text)

    def interruption(self, error: BaseException | None) -> Interruption | None:
        """What an exception does to a turn or a run. None if it is only control flow."""
        if error is None or (outcome := outcome_of(error, self.settings.control_flow)) is None:
            return None
        failure = Failure(
            type(error).__name__, printed(error) if self.writer.capture.shows_all_text else None
        )
        return Interruption(outcome, failure, Refusal.of(error) if isinstance(error, Blocked) else None)

    def end_streams(self, turn: Turn | None = None, *, only_paused: bool = False) -> None:
        """End the open streams of one turn, or of all. `only_paused` spares those still being read."""
        for _ in range(2):  # a background response's stream leaves a wait for its reply behind
            for stream, its_turn in list(self.streams.items()):
                if turn in (None, its_turn) and (stream.paused_at or not only_paused):
                    stream.end()

    def check_answer_when_streamed(self) -> None:
        """Leave the guards' check of the answer until the stream that the agent returns has been read."""
        self.checks_streamed_answer = True

    def leave(self, result: Any) -> None:
        """The agent has returned. If it has handed a stream to its caller, the run goes on."""
        self.read_agent_state()
        self.end_streams(only_paused=type(result) is not str and result is not None)
        with self.changing() as state:
            if self.streams:
                state.on_return_of_stream()
                return
        self.finish("returned", result=result)

    def end(self, reason: str, *, error: BaseException | None = None) -> None:
        """Read the agent's state once more, and end the run."""
        if not self.ended:
            self.read_agent_state()
        self.finish(reason, error=error)

    def finish(
        self, reason: str, *, result: Any = None, error: BaseException | None = None, at: int = 0
    ) -> None:
        """End the nested runs, the streams and the run, now or `at` a time. A second call does nothing."""
        for nested in self.nested.still_open():
            nested.end(reason)
        with self.changing() as state:
            state.on_ending()
        was_streaming = any(stream.paused_at is None for stream in list(self.streams))
        self.end_streams()
        departure, is_paused, answer = Departure(), False, result if type(result) is str else None
        stated = None
        self.recorder.write_queued()  # these hold its task, which a run above it may take
        with contained("reading an agent's result"):
            is_paused = awaits_a_person(result)
            if self.declared is not None and error is None:
                stated, told = self._as_told()
                self.told = told
                is_paused = is_paused or stated is Outcome.PAUSED
                if answer is None and told is not None:
                    result, answer = told, self.writer.result_text(Snapshot(told).value, is_pieces=False)
            departure = self._departure(None if is_paused else result, error)
        departure = departure._replace(
            raised=error is not None, stopped_reading=isinstance(error, GeneratorExit)
        )
        interruption = None if departure.signals_success else self.interruption(error)
        may_be_resumed = is_paused or state.is_paused or ((turn := state.turn) is not None and turn.actions)
        if self.conversation_key and may_be_resumed and not self.ended:
            self.writer.join_conversation(self.conversation_key)
        with self.changing() as state:
            if self.ended:
                return
            now, self.loop_watch, self.opening_calls = at or time.time_ns(), None, ()
            if is_paused:
                state.on_pause()
            if self.leads_framework and state.last_turn is not None and state.history.messages:
                self._listener.run_left_off(self, state.history.messages, state.last_turn.reply_text)
            ending = state.on_end(now, reason, departure, interruption, was_streaming=was_streaming)
            if stated is not None and ending.outcome in ("final", "unfinished") and not is_paused:
                ending = ending._replace(outcome=stated.value)
            self.outcome, self.delegate = ending.outcome, None
            if self.declared is not None and self.told is None and ending.last_turn is not None:
                self.told = ending.last_turn.facts.answer  # for the run that it answers for
            self._note_unchecked_answer(ending)
            self._listener.run_ended(self)
            self._queue_closed_turns()
            # A nested run leaves its parent's guards for the parent to report.
            guards = self.principal.guards if self.parent is None else ()
            unenforced = [self.spending.unmeasured, *[held.spending.unmeasured for held in guards]]
            self._add_cost(cost := state.totals.cost)
            summary = (state.turn_count, state.totals, self._total_cost, state.prompts.first)
            self.recorder.add(RunEnded(ending, now, *summary, answer, error, unenforced))
            self.recorder.add(partial(self._listener.run_written, self))
        self._report_upwards(cost)
        self.recorder.hand_on()

    def _add_cost(self, cost: float | None) -> None:
        if cost is not None:
            self._total_cost = round((self._total_cost or 0.0) + cost, 12)

    def _report_upwards(self, cost: float | None) -> None:
        """Give this run's own cost to each run above it, and its task to a group that has none."""
        above, task = self.parent, self.writer.packed_task
        while above is not None:
            with above._lock:
                above._add_cost(cost)
                # A crew or a graph asks no model itself, so only its members' requests show its task.
                if task and above.declared is not None and not (above.state.turn_count or above.ended):
                    above.writer.packed_task = above.writer.packed_task or task
            above = above.parent

    def last_answer(self) -> Any:
        """The answer so far: the one that its framework gave, or else its last turn's."""
        told, turn = self._as_told()[1], self.state.last_turn
        return turn.facts.answer if told is None and turn is not None else told

    def _as_told(self) -> tuple[Outcome | None, Any]:
        """How the framework says that the run ended, and its answer. A delegate that spoke last decides."""
        told, delegate, turn = self.told, self.delegate, self.state.turn
        if (
            told is None
            and delegate is not None
            and (turn is None or turn.start < delegate.writer.span.data.start)
        ):
            if delegate.outcome != "final":
                return Outcome.PAUSED if delegate.outcome == "paused" else Outcome.UNFINISHED, None
            told = Outcome.DONE if delegate.told is None else delegate.told
        if isinstance(told, Outcome):
            return told, None
        return None if told is None else Outcome.DONE, told

    def _departure(self, result: Any, error: BaseException | None) -> Departure:
        signal, turn = None if error is None else signal_of(error), self.state.turn
        # Structured output comes as a call of a tool that nothing runs.
        is_output = self.declared is not None and result is not None and result is self.told
        if is_output and self.delegate is None and type(result) is not str and turn and turn.pending():
            return Departure(Snapshot(result).value, signals_success=True)
        if type(result) is not str:  # needed only to compare it with the input of the last action
            result = Snapshot(result).value if turn is not None and turn.actions else None
        return Departure(result, signals_success=signal is not None and signal.is_named_success)

    def _note_unchecked_answer(self, ending: Ending) -> None:
        checked, self.checked_turn = self.checked_turn, None
        is_unchecked = self.state.is_inferred and ending.last_turn is not checked
        if self.answers_for is self and self.declared is not None and not self.declared.checks_result:
            is_unchecked = checked is None
        is_unchecked = is_unchecked and ending.outcome == "final"
        if is_unchecked and any(g.check_answer and s is self.spending for g, s in self.principal.guards):
            self.spending.unmeasured.add("check_answer")

    def held_bytes(self, *, is_shrunk: bool) -> int:
        """Roughly the memory that the run's text and its profiler hold."""
        state, turn = self.state, self.state.turn
        held = state.history.held_bytes + (0 if state.for_rules is None else state.for_rules.held_bytes)
        # The profiler is not asked, since another thread may have yet to fill it or pack it.
        messages = max(len(state.history.messages), 2 * state.turn_count)  # a server may keep the history
        held += messages * (_PACKED_BYTES if is_shrunk else _PROFILED_BYTES)
        if (prompt := state.prompts.current) is not None and prompt.is_long:
            held += size_of(prompt.raw)
        if turn is not None:
            said = [turn.reply_text, *[[action.input, action.observation] for action in turn.actions]]
            held += size_of(said)
        return held + self.writer.held_bytes(turn)

    def shrink(self, *, is_growing: bool) -> bool:
        """Drop the text that the next request will bring again. False if the run is not idle."""
        self.recorder.write_queued()  # a queued record holds its text
        prompts, hashes = self.state.prompts, {}
        for prompt in {prompts.first, prompts.current}:
            if prompt is not None and prompt.is_long and not self.writer.needs_text_of(prompt):
                hashes[prompt] = self.writer.hashed_prompt(prompt).hash
        with self._lock:  # `changing` would count as activity, and delay the idle timeout
            if self.state.work_under_way or not self.state.takes_requests:
                return False
            self.state.on_shortage_of_memory(hashes, is_growing=is_growing)
            self.recorder.add(self.writer.shrink)
        self.recorder.write_queued()
        return True

    def after_fork(self) -> None:
        """In a forked child, drop the run, which is the parent's to end."""
        self.recorder, self.streams = Recorder(self.writer), {}
        self.state.on_fork()
