"""What answers in place of models and wrapped tools, and notes the first thing that does not match."""

import time
from collections.abc import Callable, Iterable, Iterator
from typing import NoReturn

from turnspan._base.locks import RLock
from turnspan._base.steps import Steps, run_steps_async
from turnspan._deliver.journal.layout import MALFORMED
from turnspan._model import evidence, names
from turnspan._model.entries import Entry
from turnspan._model.records import Request
from turnspan._offline.diff.requests import message_difference
from turnspan._offline.diff.text import Difference, Ignoring
from turnspan._offline.replay import responses
from turnspan._offline.replay.bare_functions import Tripwires
from turnspan._offline.replay.matching import Mismatch, ModelCallMatcher, ToolCallMatcher, left_undone
from turnspan._offline.replay.recording import Recording, ReplayStep, was_refused
from turnspan._offline.replay.results import RecordedResult, Unrestorable, restore_exception
from turnspan._offline.replay.selection import Recordings
from turnspan._offline.replay.unwrapped import Danger, ToolCheck, Watch
from turnspan._offline.replay.verdict import Halt, Refusal, describe
from turnspan._record.chat_span import whole_request
from turnspan._runs import active, scope
from turnspan._runs.model_call import ModelCall
from turnspan._runs.tool_call import ToolCall
from turnspan._turns.states import RunKind
from turnspan._wrap.requests.exchanges import Exchange

# A parallel call waits for those that once finished before it, unless they seem not to be coming.
_LONGEST_WAIT_SECONDS = 1.0
_GAP_SECONDS = 0.02


class Player:
    """Answers model and tool calls from recordings. It is also a `Sink`, to hear when a run ends."""

    def __init__(self, recordings: Recordings, ignoring: Ignoring, *, allow_unwrapped: bool) -> None:
        self.recordings = recordings
        self.trouble: Mismatch | Refusal | None = None
        self.came_after = False  # the trouble is no part of the wanted run, which was over and the same
        self.on_halt: Callable[[], None] = lambda: None
        self._ignoring, self._allow_unwrapped = ignoring, allow_unwrapped
        self._lock = RLock()
        self._open: dict[str, Recording] = {}  # by the id of the program's run
        self._watches: dict[Recording, list[Watch]] = {}
        self.tripwires = Tripwires(lambda name: self.refuse(Danger.STOPPED.told_of([name])))

    def is_playing(self, run_id: str) -> bool:
        return run_id in self._open

    def _note(self, trouble: Mismatch | Refusal, *, is_extra: bool = False) -> None:
        with self._lock:
            if self.trouble is None:
                ours = list(self.recordings.wanted.family())
                is_over = not any(each.due_step() or each in self._open.values() for each in ours)
                self.trouble, self.came_after = (
                    trouble,
                    is_over and not is_extra and trouble.recording not in ours,
                )

    def _halt(self, trouble: Mismatch | Refusal, *, is_extra: bool = False) -> NoReturn:
        self._note(trouble, is_extra=is_extra)
        self.on_halt()
        raise Halt(describe(self.trouble or trouble, self.recordings.wanted))

    def refuse(self, reason: str) -> NoReturn:
        self._halt(Refusal(reason))

    def conclude(self) -> None:
        """Once the program has ended, note the first recorded step that it never took."""
        with self._lock:
            undone = filter(None, map(left_undone, self.recordings.wanted.family()))
            if (mismatch := next(undone, None)) is not None:
                self._note(mismatch)

    def _take(
        self, asked: ModelCallMatcher | ToolCallMatcher
    ) -> tuple[Recording, ReplayStep, RecordedResult]:
        try:
            return self._match(asked)
        except MALFORMED as error:  # as an Exception, the program would take it for its model's or tool's
            self.refuse(f"a record is not as turnspan writes it ({type(error).__name__}: {error})")

    def _match(
        self, asked: ModelCallMatcher | ToolCallMatcher
    ) -> tuple[Recording, ReplayStep, RecordedResult]:
        with self._lock:
            if self.trouble is not None:
                self._halt(self.trouble)
            recording = self._open.get(asked.run.id) or self._begin(asked)
            step = asked.match(recording)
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
            recording.take(step)
            self._watch_awaited_tools(recording, step)
            return recording, step, outcome

    def _begin(self, asked: ModelCallMatcher | ToolCallMatcher) -> Recording:
        parent = None if asked.run.parent is None else self._open.get(asked.run.parent.id)
        recording = self.recordings.find(asked, parent)
        if recording is None:
            last = parent or self.recordings.wanted
            mismatch = Mismatch(
                last, last.turn, "the program starts one more run than is recorded", [asked.shown()]
            )
            self._halt(mismatch, is_extra=True)
        if not self.recordings.is_wanted(recording) and (obstacle := recording.obstacle()) is not None:
            self._halt(Refusal(obstacle, recording))
        recording.is_begun, self._open[asked.run.id] = True, recording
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
        outcome = self._take(ModelCallMatcher(exchange.call, exchange.request, self._ignoring))[2]
        return responses.respond(exchange, outcome)

    def function(self, request: Request) -> Callable[[ModelCall, bool], Steps] | None:
        def answer(call: ModelCall, is_async: bool) -> Steps:
            outcome = self._take(ModelCallMatcher(call, request, self._ignoring))[2]
            return _give(outcome, (), is_async=is_async)

        return answer if self._answers_function(request) else None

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
            recording, step, outcome = self._take(ToolCallMatcher(call, self._ignoring))
            if was_refused(step.span):
                call.admitted = False  # the tool that the dispatcher chose was refused
            return _give(outcome, _pauses(step, recording.overtaken(step)), is_async=is_async)

    def write(self, entry: Entry) -> None:
        if entry.kind != "end":
            return
        with self._lock:
            if (recording := self._open.pop(entry.run_id, None)) is None:
                return
            mismatch, live = left_undone(recording), entry.spans[0]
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
