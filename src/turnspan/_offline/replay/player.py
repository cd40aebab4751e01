"""What answers in place of models and wrapped tools, and notes the first thing that does not match."""

import time
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType
from typing import NoReturn

from turnspan._base.locks import RLock
from turnspan._base.steps import Steps, run_steps_async
from turnspan._deliver.journal.layout import MALFORMED
from turnspan._model import evidence, names
from turnspan._model.entries import Entry
from turnspan._model.recorded import RecordedRun, assemble
from turnspan._model.records import Request
from turnspan._offline.diff.requests import message_difference
from turnspan._offline.diff.text import Difference, Ignoring
from turnspan._offline.replay import responses
from turnspan._offline.replay.actions import ActionPool, turn_of, was_withheld, written
from turnspan._offline.replay.bare_functions import Tripwires
from turnspan._offline.replay.live import ReplyCheck, guard_change, provider_effect
from turnspan._offline.replay.matching import Mismatch, ModelCallMatcher, ToolCallMatcher, left_undone
from turnspan._offline.replay.recording import Recording, ReplayStep, is_billed_only, was_refused
from turnspan._offline.replay.results import RecordedResult, Unrestorable, restore_exception
from turnspan._offline.replay.selection import Recordings
from turnspan._offline.replay.unwrapped import ALLOW, Danger, ToolCheck, Watch
from turnspan._offline.replay.verdict import Halt, Refusal, answer_of, describe
from turnspan._record.chat_span import whole_request
from turnspan._runs import active, scope
from turnspan._runs.model_call import ModelCall
from turnspan._runs.run import Run
from turnspan._runs.tool_call import ToolCall
from turnspan._turns.actions import Action
from turnspan._turns.states import RunKind
from turnspan._wrap.requests.exchanges import Exchange

# A parallel call waits for those that once finished before it, unless they seem not to be coming.
_LONGEST_WAIT_SECONDS = 1.0
_GAP_SECONDS = 0.02

_Taken = tuple[Recording, ReplayStep, RecordedResult]


class Player:
    """Answers model and tool calls from recordings. It is also a `Sink`, to hear when a run ends.

    If it is `live`, the real model answers from the first request that differs, and the recorded tool
    calls may come in any order.
    """

    def __init__(
        self, recordings: Recordings, ignoring: Ignoring, *, allow_unwrapped: bool, live: bool = False
    ) -> None:
        self.recordings, self.live = recordings, live
        self.trouble: Mismatch | Refusal | None = None
        self.came_after = False  # the trouble is no part of the wanted run, which was over and the same
        self.on_halt: Callable[[], None] = lambda: None
        self._ignoring, self._allow_unwrapped = ignoring, allow_unwrapped
        self._lock = RLock()
        self._open: dict[str, Recording] = {}  # by the id of the program's run
        self._originals: dict[str, Recording] = {}  # likewise, and kept once the run has ended
        self._watches: dict[Recording, list[Watch]] = {}
        self._entries: list[Entry] = []
        self._pool = ActionPool(ignoring)
        self._departed: set[Recording] = set()  # the outermost runs in which the model is live
        self._asked_model: set[Recording] = set()
        self._stopped: dict[FunctionType, str] = {}  # the bare functions that a live reply could reach
        self._sent: set[ModelCall] = set()  # to the real model, and not yet answered
        self.tripwires = Tripwires(lambda name: self.refuse(Danger.STOPPED.told_of([name])))

    def is_playing(self, run_id: str) -> bool:
        return run_id in self._open

    def awaits_model(self) -> bool:
        """Whether a request is on its way to the real model, so that connections must be let through."""
        return bool(self._sent)

    @property
    def new_runs(self) -> list[RecordedRun]:
        """The runs that the program has made in a live replay, in the order they started."""
        return assemble(list(self._entries))

    def original_of(self, run_id: str) -> str | None:
        """Return the id of the recorded run that one of the program's runs tries again."""
        return self._originals[run_id].run.id if run_id in self._originals else None

    def _note(self, trouble: Mismatch | Refusal, *, is_extra: bool = False) -> None:
        with self._lock:
            if self.trouble is None:
                ours = list(self.recordings.wanted.family())
                is_over = not (self._left_undone() or any(each in self._open.values() for each in ours))
                self.trouble, self.came_after = (
                    trouble,
                    is_over and not is_extra and trouble.recording not in ours,
                )

    def _halting(self, trouble: Mismatch | Refusal, *, is_extra: bool = False) -> Halt:
        self._note(trouble, is_extra=is_extra)
        self.on_halt()
        return Halt(describe(self.trouble or trouble, self.recordings.wanted))

    def _halt(self, trouble: Mismatch | Refusal, *, is_extra: bool = False) -> NoReturn:
        raise self._halting(trouble, is_extra=is_extra)

    def refuse(self, reason: str) -> NoReturn:
        self._halt(Refusal(reason))

    def before_running(self, what: str) -> None:
        if self.live and not self._allow_unwrapped:
            self.refuse(f"{what} would really run. Let it run with {ALLOW}")

    def conclude(self) -> None:
        """Once the program has ended, note the first recorded step that it never took."""
        with self._lock:
            if (trouble := self._left_undone()) is not None:
                self._note(trouble)

    def _left_undone(self) -> Mismatch | Refusal | None:
        wanted = self.recordings.wanted
        if not self.live:
            return next(filter(None, map(left_undone, wanted.family())), None)
        if not any(each in self._asked_model for each in wanted.family()):
            return Refusal("the program never calls its model. A live replay needs the model's real API key")
        return self._missed_action(wanted)

    def _missed_action(self, recording: Recording) -> Mismatch | None:
        """Return the first recorded action that a live replay has not taken, against the new answer."""
        for turn, action in self._pool.undone(recording):
            tries = (run for run in self.new_runs if self._originals.get(run.id) is recording)
            change = Difference("action", action, next(map(answer_of, tries), None))
            return Mismatch(recording, turn, "the run ends without a recorded action", [change])
        return None

    def _take(self, asked: ModelCallMatcher | ToolCallMatcher) -> _Taken | None:
        """Return the recorded step that answers a call, or None if the real model must."""
        try:
            return self._match(asked)
        except MALFORMED as error:  # as an Exception, the program would take it for its model's or tool's
            self.refuse(f"a record is not as turnspan writes it ({type(error).__name__}: {error})")

    def _match(self, asked: ModelCallMatcher | ToolCallMatcher) -> _Taken | None:
        with self._lock:
            if self.trouble is not None:
                self._halt(self.trouble)
            recording = self._open.get(asked.run.id) or self._begin(asked)
            if not self.live:
                step = asked.match(recording)
            elif isinstance(asked, ToolCallMatcher):
                recording, step = self._find_tool(recording, asked.call, is_refused=False)
            elif (found := self._find_reply(recording, asked)) is not None:
                step = found
            else:
                return None
            if isinstance(step, Mismatch):
                self._halt(step)
            if step.is_chat and step.turn is not None:
                self._require_wrapped(recording, step.turn)
            try:
                outcome = RecordedResult(step.span)
                is_function = evidence.API.read(step.span) in (None, evidence.FUNCTION_API)
                if outcome.failure is not None and is_function and not outcome.was_cancelled:
                    restore_exception(outcome.failure)
            except Unrestorable as problem:
                self._halt(Refusal(f"{step.title} {problem}", recording))
            recording.take(step, in_order=step.is_chat or not (self.live or is_billed_only(step.span)))
            self._watch_awaited_tools(recording, step)
            return recording, step, outcome

    def _find_reply(self, recording: Recording, asked: ModelCallMatcher) -> ReplayStep | None:
        """Return the step that has a live replay's reply, or else make ready to send the request."""
        self._asked_model.add(recording)
        outermost = recording.outermost
        if asked.request.is_billed_only or outermost not in self._departed:
            step = asked.match(recording)
            if isinstance(step, Mismatch):
                if not (self.recordings.is_wanted(recording) or self._left_undone()):
                    self._halt(step)  # the wanted run is over, so a later one is not worth paying for
            elif asked.request.query is None or evidence.REPLY.read(step.span) is not None:
                is_own = step.is_chat and not evidence.ASIDE.read(step.span)
                turns = recording.turns_led_to(step.turn) if is_own and step.turn is not None else []
                if not any(map(was_withheld, turns)):  # or else the guards must withhold it again
                    asked.call.screener = None
                    self._pool.asked.update(action for turn in turns for action in turn.actions)
                return step
        if not self._allow_unwrapped and (effect := provider_effect(asked.request)) is not None:
            self._halt(Refusal(effect, recording))
        if not asked.request.is_billed_only:
            self._departed.add(outermost)
        self._sent.add(asked.call)
        return None

    def _find_tool(
        self, recording: Recording, call: ToolCall, *, is_refused: bool
    ) -> tuple[Recording, ReplayStep]:
        """Return the recorded call that a live replay's is. Halt if there is none, or a guard differs."""
        turn, shown = turn_of(call), written(call.run, call.name, call.arguments)
        if (found := self._pool.step_for(recording, call)) is None:
            self._halt(self._pool.lacks(recording, turn, shown))
        span = found[1].span
        is_left_to_guard = evidence.DISPATCHED.read(span) and call.run.principal.guards and not is_refused
        if is_refused != was_refused(span) and not is_left_to_guard:
            self._halt(guard_change(recording, turn, shown, is_refused=is_refused))
        return found

    def tool_refused(self, call: ToolCall) -> None:
        if self.live and call.run.kind is not RunKind.TOOL_ONLY:
            with self._lock:
                recording = self._open.get(call.run.id) or self._begin(ToolCallMatcher(call, self._ignoring))
                recording, step = self._find_tool(recording, call, is_refused=True)
                recording.take(step, in_order=False)

    def screen(self, call: ModelCall, outcome: list[Action] | str) -> Halt | None:
        with self._lock:
            self._sent.discard(call)
            trouble = self.trouble
            if trouble is None and isinstance(outcome, str):
                trouble = Refusal(f"the model's call failed: {call.run.sanitizer.text(outcome).rstrip('.')}")
            elif trouble is None and isinstance(outcome, list):
                recording = (
                    self._open.get(call.run.id) or self._recording_round(call.run) or self.recordings.wanted
                )
                check = ReplyCheck(self._pool, recording, call, allow_unwrapped=self._allow_unwrapped)
                trouble = check.trouble_in(outcome)
                self._stopped |= check.to_stop
                self.tripwires.set(self, self._stopped)
            return None if trouble is None else self._halting(trouble)

    def _recording_round(self, run: Run) -> Recording | None:
        """Return the recording of the nearest open run that this one is nested in."""
        parent = run.parent
        return None if parent is None else self._open.get(parent.id) or self._recording_round(parent)

    def _begin(self, asked: ModelCallMatcher | ToolCallMatcher) -> Recording:
        parent = None if asked.run.parent is None else self._open.get(asked.run.parent.id)
        recording = self.recordings.find(asked, parent)
        around = self._recording_round(asked.run) if self.live else None
        if around is not None and (recording is None or recording.outermost is not around.outermost):
            self._departed.add(around.outermost)  # a new nested run, which may take the recorded actions too
            self._open[asked.run.id] = around
            return around
        if recording is None:
            last = parent or self.recordings.wanted
            mismatch = Mismatch(
                last, last.turn, "the program starts one more run than is recorded", [asked.shown()]
            )
            self._halt(mismatch, is_extra=True)
        if not self.recordings.is_wanted(recording) and (obstacle := recording.obstacle()) is not None:
            self._halt(Refusal(obstacle, recording))
        recording.is_begun, self._open[asked.run.id] = True, recording
        self._originals[asked.run.id] = recording
        return recording

    def _require_wrapped(self, recording: Recording, turn: int) -> None:
        """Halt if the turn's reply asks for a tool that would really run.

        This is checked before each reply, since a program may wrap its tools as late as that.
        """
        if self._allow_unwrapped:
            return
        checks = [ToolCheck(recording, each) for each in recording.turns_led_to(turn)]
        if danger := next((found for check in checks for found in check.dangers.values()), None):
            # The later turns' tools are named too, so that all can be mended at once.
            checks += (ToolCheck(recording, each) for each in recording.run.turns if each.index > turn)
            tools = (name for check in checks for name, found in check.dangers.items() if found is danger)
            self._halt(Refusal(danger.told_of(list(dict.fromkeys(tools))), recording))
        self._watches[recording] = [watch for check in checks for watch in check.watches]

    def _watch_awaited_tools(self, recording: Recording, taken: ReplayStep) -> None:
        """Keep the bare functions from running until their wrappers have been called."""
        watches = [watch for watch in self._watches.get(recording, ()) if watch.until is not taken.span]
        self._watches[recording] = watches
        self.tripwires.set(recording, {each: watch.name for watch in watches for each in watch.functions})

    def request(self, exchange: Exchange) -> Steps | None:
        if not exchange.is_traced:
            if (what := responses.unrecorded_request(exchange)) is not None:
                self.refuse(f"the program sends {what}, and only chat requests are recorded")
            return None
        if exchange.call.run.kind is RunKind.TOOL_ONLY:
            if not self.live:
                self.refuse(
                    f"the program makes a call for {exchange.request.operation} outside any run, where "
                    "nothing is recorded. Wrap the function that makes it with @turnspan.agent or --agent"
                )
            if self.trouble is not None:
                self._halt(self.trouble)
            if not self._allow_unwrapped and (effect := provider_effect(exchange.request)) is not None:
                self.refuse(effect)
            self._sent.add(exchange.call)
            return None
        taken = self._take(ModelCallMatcher(exchange.call, exchange.request, self._ignoring))
        return taken and responses.respond(exchange, taken[2])

    def function(self, request: Request) -> Callable[[ModelCall, bool], Steps | None] | None:
        def answer(call: ModelCall, is_async: bool) -> Steps | None:
            taken = self._take(ModelCallMatcher(call, request, self._ignoring))
            return taken and _give(taken[2], (), is_async=is_async)

        return answer if self._departed or self._answers_function(request) else None

    def _answers_function(self, request: Request) -> bool:
        """True if an `llm` function is answered from the recording, and need not run.

        One that called a client must run, so that the client's request is compared.
        """
        with self._lock:
            if self.trouble is not None or (runtime := active.runtime) is None:
                return True
            run = scope.live().run
            here = None if run is None else self._open.get(run.id)
            near = [here] if here is not None else [*self._open.values(), *self.recordings.waiting()]
            chats = [(each, step.span) for each in near for step in each.open_steps() if step.is_chat]
            direct = [
                (each, chat) for each, chat in chats if evidence.API.read(chat) == evidence.FUNCTION_API
            ]
            if len(direct) in (0, len(chats)):
                return len(direct) == len(chats)
            messages = whole_request(request, runtime.runs.sanitizer)["messages"]
            return any(
                message_difference(each.requests.whole(chat).messages, messages, self._ignoring) is None
                for each, chat in direct
            )

    def tool(self, call: ToolCall, *, is_async: bool) -> Steps:
        if call.run.kind is RunKind.TOOL_ONLY:
            self.refuse(f"the program calls the tool {call.name} outside any run, where nothing is recorded")
        with self._lock:
            taken = self._take(ToolCallMatcher(call, self._ignoring))
            assert taken is not None  # only a model is ever live
            recording, step, outcome = taken
            if was_refused(step.span):
                call.admitted = False  # the tool that the dispatcher chose was refused
            earlier = [] if recording.outermost in self._departed else recording.overtaken(step)
            return _give(outcome, _pauses(step, earlier), is_async=is_async)

    def write(self, entry: Entry) -> None:
        if self.live:
            self._entries.append(entry)
        if entry.kind != "end":
            return
        with self._lock:
            if (recording := self._open.pop(entry.run_id, None)) is None:
                return
            mismatch, live = None if self.live else left_undone(recording), entry.spans[0]
            if self.live and recording not in self._asked_model and live.error is not None:
                return  # it may lack its key, which `conclude` says
            if self.live and recording.parent is None and self._originals.get(entry.run_id) is recording:
                mismatch = self._missed_action(recording)
            kind = live.attributes.get(names.ERROR_TYPE)
            if live.error is not None and recording.run.span.error is None:
                failure = Difference("failure", None, f"{kind}: {live.error}")
                summary = f"the run fails with {kind}, and the recorded one did not"
                mismatch = Mismatch(recording, (mismatch or recording).turn, summary, [failure])
            if mismatch is not None:
                self._note(mismatch)

    def flush(self, timeout: float) -> bool:
        return True

    def close(self, timeout: float) -> None:
        """Nothing is stored."""


def _give(outcome: RecordedResult, pauses: Iterable[float], *, is_async: bool) -> Steps:
    """Return or raise as a recorded function did, after some pauses."""
    if outcome.deferred == "coroutine" and not is_async:  # a plain function that returned a coroutine
        return run_steps_async(_give(outcome, pauses, is_async=True))
    yield from pauses
    if is_async and outcome.pieces is None:
        yield outcome.wait_if_cancelled
    return (yield outcome.give)


def _pauses(step: ReplayStep, earlier: list[ReplayStep]) -> Iterator[float]:
    """Yield seconds to sleep until it is this step's turn, so parallel calls finish in the recorded order."""
    deadline = time.monotonic() + _LONGEST_WAIT_SECONDS + _GAP_SECONDS * len(earlier)
    while (now := time.monotonic()) < deadline and any(
        other.given_at is None or now - other.given_at < _GAP_SECONDS for other in earlier
    ):
        yield _GAP_SECONDS / 4
    step.given_at = now
