"""`turn`, `current_turn` and `score`: saying by hand what cannot be inferred."""

import functools
import math
import re
import time
from collections.abc import Callable
from types import TracebackType
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec

from opentelemetry import context as otel_context
from opentelemetry import trace

from turnspan import _active
from turnspan._errors import Blocked
from turnspan._faults import contained, report, warn_once
from turnspan._formats.cost import call_cost
from turnspan._loop import dispatch, scope
from turnspan._loop.actions import Step
from turnspan._loop.failures import outcome_of
from turnspan._loop.forwarding import settled
from turnspan._loop.model_call import count_usage
from turnspan._loop.scope import Activation
from turnspan._loop.turn import Turn
from turnspan._model import names
from turnspan._model.records import Usage
from turnspan._model.values import Snapshot, printed, result_snapshot

if TYPE_CHECKING:
    from turnspan._loop.run import Run

Arguments = ParamSpec("Arguments")
_UNSET: Any = object()
_APPROVALS = (True, "approved")
_MOST_SCORES = 32


def _recording(
    method: Callable[Concatenate["TurnHandle", Arguments], None],
) -> Callable[Concatenate["TurnHandle", Arguments], None]:
    """Does nothing where nothing is traced, and never raises into the program."""

    @functools.wraps(method)
    def record(self: "TurnHandle", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
        if (run := self._run) is None:
            return
        if self._known is None:
            run.read_state()
        with contained(f"recording a turn's {method.__name__}"), run.lock:
            if self._known is None and not run.ended:
                self._known = run.turn or run.open_turn(time.time_ns(), explicit=False)
            if self._known is not None and not self._known.closed:
                method(self, *args, **kwargs)

    return record


def _text(value: object) -> str:
    return value if type(value) is str else printed(value)


class TurnHandle:
    """What is recorded here overrides what was read from the conversation."""

    def __init__(self, run: "Run | None" = None, turn: Turn | None = None) -> None:
        self._run, self._known = run, turn

    @property
    def _turn(self) -> Turn:
        assert self._known is not None
        return self._known

    @property
    def index(self) -> int | None:
        """From 1 in each run. None outside a turn."""
        return None if self._known is None else self._known.facts.index

    @_recording
    def thought(self, text: str) -> None:
        self._turn.facts.thought = _text(text)

    @_recording
    def action(self, name: str, input: Any = None) -> None:
        turn, name = self._turn, _text(name)
        same = next((step for step in turn.steps if step.name == name and step not in turn.named), None)
        if "action" not in turn.by_hand:
            turn.by_hand.add("action")
            turn.steps[:] = [step for step in turn.steps if step is same or step.execution or step.native]
        step = same or Step(name, asked_name=name, known=turn.knows(name))
        if input is not None:
            step.input, step.written = Snapshot(input).value, None
        if same is None:
            turn.steps.append(step)
        turn.named.append(step)
        turn.tentative = False
        if not turn.replied:
            turn.replied_at = time.time_ns()

    @_recording
    def observation(self, value: Any) -> None:
        turn = self._turn
        copy = result_snapshot(value).value
        text = copy if type(copy) is str else turn.run.sanitizer.rendered(copy)
        steps = turn.named or turn.steps
        if not steps:
            turn.complaint = text
            return
        step = next((step for step in steps if step.observation is None), steps[-1])
        step.observation, turn.tentative = text, False

    @_recording
    def answer(self, text: str) -> None:
        turn = self._turn
        turn.by_hand.add("answer")
        turn.facts.answer, turn.concluded, turn.tentative = _text(text), True, False

    @_recording
    def state(self, before: Any = _UNSET, after: Any = _UNSET) -> None:
        turn = self._turn
        if "state" in turn.run.kinds:
            if before is not _UNSET:
                turn.state_before = turn.run.state_text(before)
            if after is not _UNSET:
                turn.state_after = turn.run.state_text(after)

    @_recording
    def approval(self, approved: bool, by: str | None = None) -> None:
        turn = self._turn
        # Not its truth: a reply such as "no" is truthy.
        approval = {names.APPROVAL_DECISION: "approved" if approved in _APPROVALS else "denied"}
        if by is not None:
            approval[names.APPROVAL_BY] = turn.run.sanitizer.identifier(_text(by))
        turn.record_approval(approval)
        if (tool := scope.current.get().tool) is not None and not tool.ended:
            tool.span.data.attributes.update(approval)

    def usage(
        self,
        input_tokens: int | None = None,
        output_tokens: int | None = None,
        cost_usd: float | None = None,
        model: str | None = None,
    ) -> None:
        """Adds a model call that turnspan cannot see. Inside an `@llm` function, it is that call's."""
        with contained("recording a turn's usage"):
            usage = Usage(
                None if input_tokens is None else int(input_tokens),
                None if output_tokens is None else int(output_tokens),
                cost=None if cost_usd is None else float(cost_usd),
            )
            if (function_call := scope.current.get().llm) is not None:
                function_call.set_usage(usage, model)
            else:
                self._add_usage(usage, model)

    @_recording
    def _add_usage(self, usage: Usage, model: str | None) -> None:
        turn, run = self._turn, self._turn.run
        turn.model = turn.model if model is None else run.sanitizer.name(model)
        labels = (run.agent_label, (names.OPERATION, "chat"), (names.REQUEST_MODEL, turn.model))
        cost = call_cost(usage, (turn.model,), run.settings.prices)
        count_usage(run, turn, usage, cost, turn.model, labels, turn.span)


def _current_run() -> "Run | None":
    return None if _active.runtime is None else scope.live().run or dispatch.hinted_run()


def current_turn() -> TurnHandle:
    """The turn that is open here. Where there is none, a handle that records nothing."""
    run, explicit = _current_run(), scope.live().turn
    return TurnHandle(run, None if run is None else explicit or run.turn)


class turn:
    """Marks one turn, with `with` or `async with`. Every call inside belongs to it."""

    def __init__(self) -> None:
        self._open: list[tuple[Turn, Activation] | None] = []

    def __enter__(self) -> TurnHandle:
        opened = None
        try:
            opened = _open_turn()
        except Blocked:
            raise
        except Exception as error:
            report("starting a turn", error)
        self._open.append(opened)
        if opened is None:
            return TurnHandle()
        opened[1].__enter__()
        return TurnHandle(opened[0].run, opened[0])

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if (opened := self._open.pop()) is not None:
            opened[1].__exit__()
            opened[0].run.runtime.reaper.run_outside_gc(functools.partial(_close_turn, opened[0], error))

    async def __aenter__(self) -> TurnHandle:
        return self.__enter__()

    async def __aexit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.__exit__(kind, error, traceback)


def _open_turn() -> tuple[Turn, Activation] | None:
    if (runtime := _active.runtime) is None:
        return None
    here = scope.live()
    run = here.run
    if run is None:
        # With no agent around them, the turns that follow one another here make a run.
        run = dispatch.hinted_run()
        if run is None or run.trail is None or not run.trail.by_hand:
            run = dispatch.begin_inferred_run(runtime, here, settled(otel_context.get_current()), None)
            assert run.trail is not None
            run.trail.by_hand = True
            scope.last_trail.set(run.trail)
    run.read_state()
    with run.lock:
        opened = run.open_turn(time.time_ns(), explicit=True)
        run.busy += 1
        try:
            run.enforce_budget(opened)
        except Blocked as refusal:
            _close_turn(opened, refusal)
            raise
    inside = here._replace(run=run, turn=opened, tool=None)
    return opened, Activation(inside, trace.set_span_in_context(opened.span.span))


def _close_turn(opened: Turn, error: BaseException | None) -> None:
    run = opened.run
    run.read_state()
    with run.lock:
        run.busy -= 1
        run.active_at = time.monotonic()
        if error is not None and (outcome := outcome_of(error, run.settings.control_flow)) is not None:
            opened.interrupt(outcome, error, printed(error) if run.shows_all_text else None)
        if not opened.closed:
            run.seal(opened)
        if run.trail is not None and run.trail.by_hand and opened.concluded:
            run.end("returned")


def score(name: str, value: float) -> None:
    """Record a measure of success on the run: True or False for pass or fail, or a number."""
    if _active.runtime is None:
        return
    with contained("recording a score"):
        if not re.fullmatch(r"[\w.-]{1,64}", name) or not math.isfinite(value):
            warn_once(
                "score", "a score needs a finite value and a name of up to 64 letters, digits, _, . or -."
            )
        elif (run := _current_run()) is None:
            warn_once(
                "score outside",
                f"score({name!r}) was called outside a run. Call it inside an @agent, "
                "or in a test use captured.run.score().",
            )
        elif len(run.scores) < _MOST_SCORES or names.SCORE_PREFIX + name in run.scores:
            run.scores[names.SCORE_PREFIX + run.sanitizer.name(name)] = (
                value if type(value) is bool else float(value)
            )
