"""A recorded run as the steps that a program has yet to take."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

from turnspan._deliver.journal.layout import MALFORMED
from turnspan._model import evidence, names
from turnspan._model.entries import SpanData
from turnspan._model.recorded import RecordedRun, RecordedTurn, RunSource
from turnspan._model.records import BILLED_ONLY, RETRIEVALS
from turnspan._offline.diff.requests import RequestRebuilder
from turnspan._offline.printing.tables import SHORT_ID
from turnspan._offline.replay.results import RecordedResult, Unrestorable
from turnspan._text.messages import TURN_KINDS


@dataclass(eq=False, slots=True)
class ReplayStep:
    """One recorded model call or tool call, and how far the replay has come with it."""

    span: SpanData
    turn: int | None
    is_due: bool  # False once taken, and for a call that a replay is not asked to answer
    is_taken: bool = False
    given_at: float | None = None  # by the monotonic clock

    @property
    def name(self) -> str:
        return str(self.span.attributes.get(names.TOOL_NAME))

    @property
    def is_chat(self) -> bool:
        """Whether it is a model call that a replay can answer."""
        return self.span.role == "chat" and not is_billed_only(self.span)

    @property
    def title(self) -> str:
        what = "the model call" if self.is_chat else f"the tool {self.name}"
        if is_billed_only(self.span):
            what = f"the {self.span.attributes[names.OPERATION]} call"
        return what if self.turn is None else f"at turn {self.turn}, {what}"


def is_wrapped(span: SpanData) -> bool:
    """True for the span of a wrapped tool, as against one that was only watched or inferred."""
    return span.role == "tool" and not (span.attributes.get(names.INFERRED) or evidence.WATCHED.read(span))


def is_billed_only(span: SpanData) -> bool:
    """True for a call such as an embedding, which is no step of the loop."""
    return span.attributes.get(names.OPERATION) in BILLED_ONLY


def was_refused(span: SpanData) -> bool:
    """True if a guard stopped the call before the tool ran."""
    return span.attributes.get(names.GUARD_RULE) not in (None, "tool_timeout")


def _must_be_repeated(span: SpanData) -> bool:
    return not is_billed_only(span) if span.role == "chat" else is_wrapped(span) and not was_refused(span)


class Recording:
    """A recorded run during a replay: which of its steps are taken, and which may come next."""

    def __init__(self, run: RecordedRun, parent: "Recording | None" = None) -> None:
        self.run, self.parent = run, parent
        self.nested: list[Recording] = []
        self.is_begun = False
        self.is_skipped = False  # it ran inside a tool that is wrapped by now
        self.turn: int | None = None  # of the latest step taken
        self._turns = {turn.index: turn for turn in run.turns}
        self._wrapped = {span.span_id: span for span in run.spans() if is_wrapped(span)}
        self.wrapped_names = {span.attributes.get(names.TOOL_NAME) for span in self._wrapped.values()}
        self.has_dispatcher = any(map(evidence.DISPATCHED.read, self._wrapped.values()))
        self._span_ids = {span.span_id for span in run.spans()}
        self._groups = deque(self._steps(turn.children, turn.index) for turn in run.turns)
        self._loose = self._steps(run.loose, None)
        self.steps = [*chain(*self._groups), *self._loose]
        self.requests = RequestRebuilder(span for span in run.spans() if span.role == "chat")

    def _steps(self, spans: list[SpanData], turn: int | None) -> list[ReplayStep]:
        return [
            ReplayStep(span, turn, _must_be_repeated(span))
            for span in sorted(spans, key=lambda span: span.start)
            if span.parent_id not in self._wrapped
        ]

    @property
    def name(self) -> str:
        return f"run {self.run.id[:SHORT_ID]}"

    @property
    def outermost(self) -> "Recording":
        return self if self.parent is None else self.parent.outermost

    def load_nested(self, source: RunSource) -> "Recording":
        """Load the nested runs, less those inside a wrapped tool, since that tool will not run."""
        self.nested = [
            Recording(run, self).load_nested(source)
            for run in source.nested_in(self.run)
            if not self._is_in_wrapped_tool(run.span)
        ]
        return self

    def _is_in_wrapped_tool(self, span: SpanData) -> bool:
        if span.parent_id in self._span_ids:
            return span.parent_id in self._wrapped
        # Another instrumentation's span lies between the two.
        return any(tool.start <= span.start <= tool.end for tool in self._wrapped.values())

    def family(self) -> Iterator["Recording"]:
        """Yield this recording and those nested in it, unless they are skipped."""
        if not self.is_skipped:
            yield self
            for nested in self.nested:
                yield from nested.family()

    def open_steps(self) -> list[ReplayStep]:
        """Return what may come next: the rest of this turn, in any order, or a call in no turn."""
        found = []
        for group in self._groups:
            found += [step for step in group if not step.is_taken]
            if any(step.is_due for step in group):
                break
        return found + [step for step in self._loose if not step.is_taken]

    def due_step(self) -> ReplayStep | None:
        """Return the earliest step that the program has yet to take, if there is one."""
        due = (step for step in self.open_steps() if step.is_due)
        return min(due, key=lambda step: step.span.start, default=None)

    def take(self, step: ReplayStep, *, in_order: bool = True) -> None:
        """Mark a step as taken. If steps are taken `in_order`, move on to its turn."""
        step.is_taken, step.is_due = True, False
        if step.turn is not None and in_order:
            self.turn = step.turn
            while step not in self._groups[0]:
                self._groups.popleft()
        if step.span.attributes.get(names.INFERRED):
            for inner in self.steps:
                inner.is_due &= inner.span.parent_id != step.span.span_id
            for nested in self.nested:
                nested.is_skipped |= nested.run.span.parent_id == step.span.span_id

    def overtaken(self, step: ReplayStep) -> list[ReplayStep]:
        """Return the tool calls that ran beside this one and finished first."""
        span, group = step.span, self._loose if step.turn is None else self._groups[0]
        return [
            other
            for other in group
            if is_wrapped(other.span)
            and not was_refused(other.span)
            and span.start < other.span.end < span.end
        ]

    def obstacle(self) -> str | None:
        """Return why the run cannot be replayed, whatever the program, or None if it can."""
        run = self.run
        if not run.whole:
            return "some of its records are lost, pruned or damaged; `turnspan verify` says which"
        if run.is_lone_call:
            return "it is a tool's call outside any run"
        if not run.finished:
            return "it has not ended, so its last turn is not in the journal"
        if run.process is not None and (lacking := (TURN_KINDS | {"messages"}) - run.process.content):
            return (
                f"its content was not recorded ({', '.join(sorted(lacking))}). "
                "Record it again with TURNSPAN_CONTENT=all"
            )
        tools = {span.span_id for span in run.spans() if span.role == "tool"}
        for step in self.steps:
            # A tool that made such a call may be wrapped by now, and then it will not run.
            is_needed = is_billed_only(step.span) and step.span.parent_id not in tools
            try:
                if step.is_due or (is_needed and step.span.attributes[names.OPERATION] not in RETRIEVALS):
                    RecordedResult(step.span)
            except Unrestorable as problem:
                return f"{step.title} {problem}"
            except MALFORMED:
                return f"{step.title} has a record that is not as turnspan writes it"
        return None

    def is_in_wrapped_call(self, span: SpanData) -> bool:
        return span.parent_id in self._wrapped

    def turns_led_to(self, index: int) -> list[RecordedTurn]:
        """Return a turn, and those after it that act without a model call of their own."""
        turns = [self._turns[index]]
        while (later := self._turns.get(turns[-1].index + 1)) is not None and not later.own_chats:
            turns.append(later)
        return turns
