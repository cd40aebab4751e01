"""`turn`, `current_turn` and `score`: saying by hand what cannot be inferred."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from types import TracebackType
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec

from opentelemetry import trace

from turnspan._base.errors import Blocked
from turnspan._base.faults import contained, report, warn_once
from turnspan._model.records import Usage
from turnspan._model.scores import checked_score, full_run_id
from turnspan._model.values import Snapshot, printed, result_snapshot
from turnspan._runs import active, scope, silence
from turnspan._runs.scope import Activation, Scope
from turnspan._turns import notes
from turnspan._turns.states import RunKind

if TYPE_CHECKING:  # a program that never calls `instrument` need not load the loop's machinery
    from turnspan._runs.run import Run
    from turnspan._runs.tracker import RunTracker
    from turnspan._turns.turn import Turn

Arguments = ParamSpec("Arguments")
_UNSET: Any = object()
_APPROVALS = (True, "approved")


def _recording(
    method: Callable[Concatenate[TurnHandle, Arguments], None],
) -> Callable[Concatenate[TurnHandle, Arguments], None]:
    """Make a method do nothing where nothing is traced, and never raise into the program."""

    @functools.wraps(method)
    def record(self: TurnHandle, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
        if self._known_run is not None:
            with contained(f"recording a turn's {method.__name__}"):
                if self._turn is None:
                    self._known_run.read_agent_state()
                method(self, *args, **kwargs)

    return record


def _text(value: object) -> str:
    return value if type(value) is str else printed(value)


class TurnHandle:
    """Records facts about one turn. What is recorded here overrides what was read from the conversation."""

    def __init__(self, run: Run | None = None, turn: Turn | None = None) -> None:
        self._known_run, self._turn = run, turn

    @property
    def _run(self) -> Run:
        assert self._known_run is not None
        return self._known_run

    def _note(self, note: notes.Note) -> None:
        self._turn = self._run.note(self._turn, note) or self._turn

    @property
    def index(self) -> int | None:
        """The turn's number, from 1 in each run. None outside a turn."""
        return None if self._turn is None else self._turn.facts.index

    @property
    def run_id(self) -> str | None:
        """The run's id, by which `score` finds it later. None where no run is recorded."""
        if (
            self._known_run is None
            or self._run.kind is RunKind.TOOL_ONLY
            or not self._run.principal.is_traced
        ):
            return None
        writer = self._run.writer
        from turnspan._wrap import late_scores

        late_scores.remember_run(writer.run_id, writer.span.data)
        return writer.run_id

    @_recording
    def thought(self, text: str) -> None:
        """Record what the model was thinking."""
        self._note(notes.Thought(_text(text)))

    @_recording
    def action(self, name: str, input: Any = None) -> None:
        """Record a tool that the turn calls. Call it again for each further one."""
        self._note(notes.StatedAction(_text(name), Snapshot(input).value, time.time_ns()))

    @_recording
    def observation(self, value: Any) -> None:
        """Record the result of the first action that has none yet."""
        copy = result_snapshot(value).value
        self._note(notes.Observation(copy if type(copy) is str else self._run.writer.as_text(copy)))

    @_recording
    def answer(self, text: str) -> None:
        """Record the run's answer."""
        self._note(notes.Answer(_text(text)))

    @_recording
    def state(self, before: Any = _UNSET, after: Any = _UNSET) -> None:
        """Record the agent's own state before the turn, after it, or both."""
        run = self._run
        given = (before, after) if "state" in run.writer.capture.kinds else ()
        self._note(
            notes.AgentState(*[None if state is _UNSET else run.writer.state_text(state) for state in given])
        )

    @_recording
    def approval(self, approved: bool, by: str | None = None) -> None:
        """Record whether a person approved the turn's action, and who did."""
        # Not its truth: a reply such as "no" is truthy.
        approval = notes.Approval(approved in _APPROVALS, None if by is None else _text(by))
        self._note(approval)
        is_recorded = self._turn is not None and not self._turn.closed
        if is_recorded and (tool := scope.in_force().tool) is not None and not tool.ended:
            tool.approval = approval

    def usage(
        self,
        input_tokens: int | None = None,
        output_tokens: int | None = None,
        cost_usd: float | None = None,
        model: str | None = None,
    ) -> None:
        """Add a model call that turnspan cannot see. Inside an `@llm` function, it is that call's."""
        with contained("recording a turn's usage"):
            usage = Usage(
                None if input_tokens is None else int(input_tokens),
                None if output_tokens is None else int(output_tokens),
                cost=None if cost_usd is None else float(cost_usd),
            )
            if (function_call := scope.in_force().llm) is not None:
                function_call.set_usage(usage, model)
            else:
                self._add_usage(usage, model)

    @_recording
    def _add_usage(self, usage: Usage, model: str | None) -> None:
        from turnspan._runs.model_call import add_unseen_call

        self._turn = add_unseen_call(self._run, self._turn, usage, model) or self._turn


def _current_run() -> Run | None:
    if active.runtime is None:
        return None
    from turnspan._runs import dispatch

    here = scope.live()
    return here.run or dispatch.hinted_run(here)


def current_turn() -> TurnHandle:
    """The turn that is open here. Where there is none, a handle that records nothing."""
    run, marked = _current_run(), scope.live().turn
    return TurnHandle(run, None if run is None else marked or run.state.turn)


class turn:
    """Mark one turn, with `with` or `async with`. Every call inside belongs to it."""

    def __init__(self) -> None:
        self._open: list[_Block | None] = []

    def __enter__(self) -> TurnHandle:
        block = None
        try:
            block = None if (runtime := active.runtime) is None else _Block(runtime.runs)
        except Blocked:
            raise
        except Exception as error:
            report("starting a turn", error)
        self._open.append(block)
        if block is None:
            return TurnHandle()
        block.activation.__enter__()
        return TurnHandle(block.run, block.turn)

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if (block := self._open.pop()) is not None:
            block.activation.__exit__()
            block.reaper.run_outside_gc(functools.partial(block.close, error))

    async def __aenter__(self) -> TurnHandle:
        return self.__enter__()

    async def __aexit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.__exit__(kind, error, traceback)


class _Block:
    """One entry into a `turn()` block."""

    def __init__(self, tracker: RunTracker) -> None:
        from turnspan._runs import dispatch

        silence.suppress_no_calls_warning()  # the program says by itself what its model does
        here = scope.live(start=True)
        self.reaper = tracker.reaper
        self.run = run = dispatch.run_for_marked_turn(tracker, here)
        self.turn = run.begin_block()
        inside = Scope(
            here.principal.working_for(run.principal), run, self.turn, llm=here.llm, declared=here.declared
        )
        self.activation = Activation(inside, trace.set_span_in_context(run.writer.turn_span(self.turn).span))

    def close(self, error: BaseException | None) -> None:
        run = self.run
        run.end_block(self.turn, error)
        if run.kind is RunKind.MARKED_TURNS and self.turn.answered:
            run.end("returned")


def score(name: str, value: float, *, run: str | None = None) -> None:
    """Record a measure of success on a run: True or False for pass or fail, or a number.

    `run` is a `current_turn().run_id`. With it, any process can give the score, at any later time.
    """
    if active.runtime is None and run is None:
        return
    with contained("recording a score"):
        try:
            checked = checked_score(name, value)
        except ValueError:
            warn_once(
                "score", "a score needs a finite value and a name of up to 64 letters, digits, _, . or -."
            )
            return
        current, run_id = _current_run(), full_run_id(run)
        if current is not None and (run is None or run_id == current.writer.run_id):
            current.writer.add_score(name, checked)
        elif run_id is not None:
            from turnspan._wrap import late_scores

            late_scores.give_score(run_id, name, checked)
        elif run is not None:
            warn_once(
                "score's run",
                f"score({name!r}) was not recorded: run= takes the 32 hex digits of current_turn().run_id.",
            )
        else:
            warn_once(
                "score outside",
                f"score({name!r}) was called outside a run. Call it inside an @agent, give the run's id "
                "as run=, or in a test use captured.run.score().",
            )
