"""`Run`: a run in progress. It joins the state machine to threads, streams and spans."""

import json
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Protocol

from opentelemetry.context import Context

from turnspan._base.faults import contained
from turnspan._base.locks import RLock
from turnspan._checks.specs import AgentSpec
from turnspan._model.sizes import size_of
from turnspan._model.values import Snapshot, printed
from turnspan._read.failures.exceptions import awaits_a_person, outcome_of, signal_of
from turnspan._record.outbox import Backlog, Outbox
from turnspan._record.run_span import write_run
from turnspan._record.turn_span import write_turn
from turnspan._record.writer import RunWriter
from turnspan._runs.budgets import Spending, note_unenforced, note_unwrapped_action
from turnspan._runs.opening_calls import OpeningCall
from turnspan._runs.principal import Principal
from turnspan._turns import notes
from turnspan._turns.guesses.endings import Departure
from turnspan._turns.inputs import Interruption
from turnspan._turns.outputs import Ending
from turnspan._turns.run_state import RunState
from turnspan._turns.states import RunKind, RunPhase
from turnspan._turns.turn import Turn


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

    `state` may be read at any time, and is changed only inside `changing`. No code of the user's runs in
    there: what needs it is done before, or is queued with `write_later`.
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
        listener: RunListener,
        backlog: Backlog | None = None,
    ) -> None:
        self.spec, self.principal, self.spending = spec, principal, spending
        self.parent = parent
        self.outer = outer  # the OpenTelemetry context that it started in
        self.state, self.writer = state, writer
        self.id, self.settings, self.sanitizer = writer.run_id, writer.settings, writer.sanitizer
        self.nested, self.is_nested = NestedRuns(), parent is not None
        self.policy_grant: frozenset[str] | None = None  # for a run of this agent's name
        self.loop_watch: object = None  # keeps alive the callback that ends a held run
        self.opening_calls: tuple[OpeningCall, ...] = ()  # tools that ran before its first turn
        self.conversation_key: str | None = None  # what another process would call its conversation
        self.streams: dict[OpenStream, Turn | None] = {}
        self.active_at = time.monotonic()
        self.llm_functions_called = 0  # such a call may be under way before its turn has opened
        self._listener = listener
        # Reentrant, since a signal handler or a finalizer may interrupt the thread that holds it.
        self._lock = RLock()
        self._outbox = Outbox(backlog)
        self._answer_is_in_stream = False
        self._checked_turn: Turn | None = None

    @property
    def kind(self) -> RunKind:
        """How the run came to exist."""
        return self.state.options.kind

    @property
    def ended(self) -> bool:
        """Whether the run is over."""
        return self.state.phase is RunPhase.ENDED

    def changing(self) -> AbstractContextManager[RunState]:
        """Lock the state for a transition. Afterwards, and unlocked, write the spans that it finished."""
        return self

    def __enter__(self) -> RunState:
        self._lock.acquire()
        self.active_at = time.monotonic()
        return self.state

    def __exit__(self, *_: object) -> None:
        try:
            self._queue_closed_turns()
        finally:
            self._lock.release()
            self._outbox.hand_on()

    def write_promptly(self) -> None:
        """From now on, write spans on the program's thread: they will call its code, or hold its objects."""
        self._outbox.backlog = None

    def write_later(self, job: Callable[[], None]) -> None:
        """From inside `changing`, queue the writing of a span, after all that finished before it."""
        self._queue_closed_turns()
        self._outbox.add(job)

    def _queue_closed_turns(self) -> None:
        for turn in self.state.take_closed():
            self._outbox.add(partial(self._write_turn, turn))

    def _write_turn(self, turn: Turn) -> None:
        if guards := self.principal.guards:
            for action in turn.unwrapped_actions(self.state.style):
                note_unwrapped_action(guards, action)
            if self.state.for_rules is not None and not self.state.for_rules.is_whole:
                note_unenforced(guards, ["rules"], "the run is longer than the history that is kept for them")
        write_turn(self.writer, turn, self.principal.grants)

    def _write_end(self, ending: Ending, now: int, result: Any, error: BaseException | None) -> None:
        # A guard's own run lists what the runs nested in it could not enforce, unless it is over by then.
        inherited = [held.spending for held in self.principal.guards] if self.parent is None else []
        unmeasured = self.spending.unmeasured.union(*[spending.unmeasured for spending in inherited])
        write_run(self.writer, self.state, ending, now, result, error, sorted(unmeasured))

    def wait_until_written(self, timeout: float) -> bool:
        """Wait for spans that another thread is writing. False if time runs out."""
        return self._outbox.wait(timeout)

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
                text = self.state_text(self.spec.state())
            with self.changing() as state:
                state.on_agent_state(text)

    def state_text(self, state: Any) -> str:
        """An agent's state as sanitized JSON."""
        return json.dumps(self.sanitizer.value(Snapshot(state).value), ensure_ascii=False)

    def interruption(self, error: BaseException | None) -> Interruption | None:
        """What an exception does to a turn or a run. None if it is only control flow."""
        if error is None or (outcome := outcome_of(error, self.settings.control_flow)) is None:
            return None
        return Interruption(outcome, error, printed(error) if self.writer.capture.shows_all_text else None)

    def end_streams(self, turn: Turn | None = None, *, only_paused: bool = False) -> None:
        """End the open streams of one turn, or of all. `only_paused` spares those still being read."""
        for stream, its_turn in list(self.streams.items()):
            if turn in (None, its_turn) and (stream.paused_at or not only_paused):
                stream.end()

    def check_answer_when_streamed(self) -> None:
        """Leave the guards' check of the answer until the stream that the agent returns has been read."""
        self._answer_is_in_stream = True

    @property
    def checks_streamed_answer(self) -> bool:
        """Whether the answer in the run's last stream is still to be checked."""
        return self._answer_is_in_stream

    def answer_was_checked(self, turn: Turn) -> None:
        """Note that the guards have seen this turn's answer."""
        self._checked_turn = turn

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

    def finish(self, reason: str, *, result: Any = None, error: BaseException | None = None) -> None:
        """End the run, after the runs nested in it and its streams. A second call does nothing."""
        for nested in self.nested.still_open():
            nested.end(reason)
        with self.changing() as state:
            state.on_ending()
        was_streaming = any(stream.paused_at is None for stream in list(self.streams))
        self.end_streams()
        departure, is_paused, answer = Departure(), False, result if type(result) is str else None
        if error is not None:
            self.write_promptly()
        with contained("reading an agent's result"):
            is_paused = awaits_a_person(result)
            departure = self._departure(None if is_paused else result, error)
        interruption = None if departure.signals_success else self.interruption(error)
        with self.changing() as state:
            if self.ended:
                return
            now, self.loop_watch, self.opening_calls = time.time_ns(), None, ()
            if is_paused:
                state.on_pause()
            if self.conversation_key and (state.is_paused or (state.turn and state.turn.actions)):
                self.writer.join_conversation(self.conversation_key)  # another run may take it up
            ending = state.on_end(now, reason, departure, error, interruption, was_streaming=was_streaming)
            self._note_unchecked_answer(ending)
            self._listener.run_ended(self)
            self.write_later(partial(self._write_end, ending, now, answer, error))
            self.write_later(partial(self._listener.run_written, self))

    def _departure(self, result: Any, error: BaseException | None) -> Departure:
        signal, turn = None if error is None else signal_of(error), self.state.turn
        if type(result) is not str:  # it matters only if it may be what an action was given
            result = Snapshot(result).value if turn is not None and turn.actions else None
        return Departure(result, signals_success=signal is not None and signal.is_named_success)

    def _note_unchecked_answer(self, ending: Ending) -> None:
        checked, self._checked_turn = self._checked_turn, None
        is_unchecked = (
            self.state.is_inferred and ending.outcome == "final" and ending.last_turn is not checked
        )
        if is_unchecked and any(g.check_answer and s is self.spending for g, s in self.principal.guards):
            self.spending.unmeasured.add("check_answer")

    def held_bytes(self) -> int:
        """Roughly the memory that the run's text holds."""
        state, turn = self.state, self.state.turn
        held = state.history.held_bytes + (0 if state.for_rules is None else state.for_rules.held_bytes)
        if (prompt := state.prompts.current) is not None and prompt.is_long:
            held += size_of(prompt.raw)
        if turn is not None:
            said = [turn.reply_text, *[[action.input, action.observation] for action in turn.actions]]
            held += size_of(said) + self.writer.held_bytes(turn)
        return held

    def shrink(self, *, is_growing: bool) -> bool:
        """Give up the text that the next request will bring again. False if the run is not idle."""
        self._outbox.drain()  # a span that waits holds its text
        prompts, hashes = self.state.prompts, {}
        for prompt in {prompts.first, prompts.current}:
            if prompt is not None and prompt.is_long and not self.writer.owes_text_of(prompt):
                hashes[prompt] = self.writer.hashed_prompt(prompt).hash
        with self._lock:  # not `changing`, since this is no sign of life
            if self.state.work_under_way or not self.state.takes_requests:
                return False
            self.state.on_shortage_of_memory(hashes, is_growing=is_growing)
        self.writer.forget_texts()
        return True

    def after_fork(self) -> None:
        """In a forked child, drop the run, which is the parent's to end."""
        self._outbox, self.streams = Outbox(), {}
        self.state.on_fork()
