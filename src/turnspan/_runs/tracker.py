"""`RunTracker`: starts runs, knows which are open, and ends those that the program has left."""

import time
from collections.abc import Callable, Sequence

from opentelemetry.context import Context

from turnspan._base.faults import contained
from turnspan._base.gevent import yielding_greenlet
from turnspan._base.threads import DelayedJobs
from turnspan._checks.specs import AgentSpec
from turnspan._deliver.destinations import NOWHERE, Destinations
from turnspan._deliver.spans import new_id
from turnspan._model.records import Message
from turnspan._record.recorder import Recorder
from turnspan._record.writer import PromptHashes, RunIdentity, RunWriter, sanitizer_for
from turnspan._runs.budgets import Spending
from turnspan._runs.conversations import Conversations
from turnspan._runs.matching.inferred_runs import InferredRunIndex
from turnspan._runs.matching.memory import MemoryLimit
from turnspan._runs.principal import Principal
from turnspan._runs.reaper import Reaper
from turnspan._runs.run import Run
from turnspan._settings import Settings
from turnspan._turns.inputs import RunOptions
from turnspan._turns.prompts import ToolLists
from turnspan._turns.run_state import RunState
from turnspan._turns.states import RunKind

# A program that peeks at a stream comes back to it at once. One that broke out does not.
_PAUSE_SECONDS = 2.0
_CLOSING_SECONDS = 2.2
# Time for a client to send its request, before the writing of spans competes with it for the GIL.
_SENDING_SECONDS = 0.005


class RunTracker:
    """The open runs of this process, and what they share."""

    def __init__(
        self,
        settings: Settings,
        destinations: Destinations,
        program_name: str,
        is_replaying: Callable[[], bool],
    ) -> None:
        self.unnamed_agent = AgentSpec(program_name)  # for runs that no `@agent` names
        self.before_run: list[Callable[[], None]] = []
        self._is_replaying = is_replaying
        self._tool_lists = ToolLists()
        self._retired: set[Destinations] = set()  # of earlier settings, until their runs are written
        self._begin_process()
        self.destinations = destinations
        self.configure(settings, destinations)

    def _begin_process(self) -> None:
        self.inferred = InferredRunIndex()
        self.conversations = Conversations()
        self.memory = MemoryLimit(self.inferred)
        self.reaper = Reaper(self._sweep, lambda: min(self.settings.idle_timeout / 2, 1.0))
        self._background = DelayedJobs("recorder", _SENDING_SECONDS)
        self.has_begun = False  # whether this process has started a run
        self._runs: dict[Run, Destinations] = {}  # until their spans are written

    def configure(self, settings: Settings, destinations: Destinations) -> None:
        """Use these for the runs that start from here on. An open run keeps those that it began with."""
        self.settings, self.sanitizer, self._hashes = settings, sanitizer_for(settings), PromptHashes()
        earlier, self.destinations = self.destinations, destinations
        if earlier is not destinations:
            self._retired.add(earlier)
            self._close_retired()

    def all_destinations(self) -> list[Destinations]:
        """Those in force, and those that runs from before a change of settings still go to."""
        return [self.destinations, *self._retired]

    def _close_retired(self) -> None:
        for destinations in list(self._retired):
            if destinations not in list(self._runs.values()):
                destinations.close(_CLOSING_SECONDS)
                self._retired.discard(destinations)

    def after_fork(self) -> None:
        """Start afresh in a forked child."""
        for run in self._runs:
            run.after_fork()
        self._begin_process()

    def start_run(
        self,
        kind: RunKind,
        spec: AgentSpec,
        principal: Principal,
        parent: Run | None,
        outer: Context,
        *,
        conversation_id: str | None = None,
        start: int | None = None,
        is_declared: bool = False,
    ) -> Run:
        """Start a run for `principal`. `conversation_id` is used if neither that nor `parent` has one."""
        settings, destinations, spending = self.settings, self.destinations, Spending()
        # A run detached from its parent keeps the parent's turn limit.
        takes_over = parent is None or (
            kind is not RunKind.WRAPPED and principal.differs_from(parent.principal)
        )
        general = settings.guards if parent is None else ()
        principal = principal if parent is None else principal.working_for(parent.principal)
        principal = principal.for_run(spec, general, spending, is_agent=kind is RunKind.WRAPPED)
        program = self.unnamed_agent.name if is_declared else None
        grant = None if settings.policy is None else settings.policy.grant(spec.name, program)
        principal = principal.with_grant(grant)
        rules = [
            *settings.flagging_rules.values(),
            *[r for guard, _ in principal.guards for r in guard.rules],
        ]
        inherited = None if parent is None else parent.writer.identity.conversation_id
        if is_declared and conversation_id and parent and not parent.writer.identity.is_conversation_known:
            inherited = None  # the parent's is made up
        known = principal.conversation_id or inherited or conversation_id
        needs_id = kind in (RunKind.INFERRED, RunKind.MARKED_TURNS) or (is_declared and parent is None)
        made_up = f"{new_id(128):032x}" if needs_id else None
        identity = RunIdentity(
            kind, spec.name, principal.user_id, known or made_up, bool(known), principal.tags, program
        )
        route = destinations.current() if principal.is_traced else NOWHERE
        if parent is not None:  # the journal and the limit on the trace's size take its spans first
            parent.recorder.write_queued()
        writer = RunWriter(
            settings,
            self.sanitizer.for_run(),
            self._hashes,
            route,
            identity,
            None if parent is None else parent.writer,
            outer,
            start or time.time_ns(),
            is_replay=self._is_replaying(),
        )
        options = RunOptions(
            kind,
            spec.prompt,
            settings.flags,
            settings.content,
            settings.full_history,
            checks_answers=any(guard.check_answer for guard, _ in principal.guards),
            must_end_promptly=kind is RunKind.INFERRED and destinations.is_ephemeral_process(),
            keeps_history=bool(rules),
            is_declared=is_declared,
            tool_lists=self._tool_lists,
        )
        # The user's own functions stay on the program's thread, and so does everything under gevent.
        calls_program = rules or principal.guards or settings.redactor or any(map(callable, principal.grants))
        may_wait = route.may_wait and not calls_program and yielding_greenlet() is None
        recorder = Recorder(writer, self._background if may_wait else None)
        run = Run(spec, principal, spending, parent, outer, RunState(options), writer, recorder, self)
        run.policy_grant, run.takes_over = grant, takes_over
        if (
            is_declared
        ):  # it began before its first model call, and its turns are part of its caller's request
            spending.started -= (time.time_ns() - writer.span.data.start) / 1e9
            run.answers_to += () if parent is None else parent.answers_to
        self.has_begun = True
        if kind is not RunKind.TOOL_ONLY:
            self._runs[run] = destinations
            self.reaper.start()
            for hook in self.before_run:
                with contained("wrapping tools"):
                    hook()
        return run

    def run_ended(self, run: Run) -> None:
        """Stop offering a run that has ended to new requests."""
        self.inferred.retire(run)
        self.memory.forget(run)

    def run_left_off(self, run: Run, messages: Sequence[Message], reply: str) -> None:
        """Keep what a follow-up needs to find the conversation of a framework's run."""
        if (conversation := run.writer.identity.conversation_id) is not None:
            self.conversations.remember(run.principal.owner[:2], messages, reply, conversation)

    def run_written(self, run: Run) -> None:
        """Forget a run whose spans have all been handed on."""
        destinations = self._runs.pop(run, self.destinations)
        if run.parent is None:
            destinations.after_run()

    def open_runs(self) -> list[Run]:
        """The runs that have not ended, newest first."""
        return [run for run in reversed(list(self._runs)) if not run.ended]

    def settle(self, timeout: float) -> bool:
        """End the streams and inferred runs that the program has left, without the usual delay.

        False if another thread was still writing spans after `timeout` seconds.
        """
        self.reaper.catch_up()
        self._sweep(impatient=True)
        return self._wait_until_written(timeout)

    def hand_on_finished(self, timeout: float, *, is_last_chance: bool) -> bool:
        """End and write the inferred runs that have answered. False if time runs out.

        With `is_last_chance`, every idle inferred run is ended, answered or not.
        """
        self.reaper.catch_up()
        if is_last_chance:
            self._sweep(impatient=True)
        for run in self.open_runs():
            state = run.state
            if state.is_inferred and not state.work_under_way and (is_last_chance or state.has_answered):
                run.end("exit")
        return self._wait_until_written(timeout)

    def stop(self, timeout: float) -> None:
        """End every open run."""
        self.reaper.stop()
        self._background.stop()
        self.reaper.catch_up()
        for run in self.open_runs():
            with contained("ending a run"):
                run.end("exit")
        self._wait_until_written(timeout)

    def _wait_until_written(self, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        written = [run.recorder.wait_until_written(deadline - time.monotonic()) for run in list(self._runs)]
        return all(written)

    def _sweep(self, *, impatient: bool = False) -> None:
        now, idle_timeout = time.monotonic(), self.settings.idle_timeout
        for run in list(self._runs):
            for stream in list(run.streams):
                paused_at = stream.paused_at
                is_left = paused_at is not None and (impatient or now - paused_at >= _PAUSE_SECONDS)
                if is_left or (now - stream.read_at >= idle_timeout and not stream.is_waiting):
                    stream.end()
        for run in self.inferred.overdue(idle_timeout, impatient=impatient):
            run.end("idle_timeout")
        if not impatient:
            for run in list(self._runs):
                if run.recorder.may_wait:  # a tool may take long
                    run.recorder.write_meanwhile()
            self._close_retired()
