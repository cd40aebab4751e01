"""Keeping an inferred run open for a moment after its answer, in case the loop rejects it and goes on."""

import weakref

from turnspan._runs.call_stack import CallMark
from turnspan._runs.reaper import Reaper
from turnspan._runs.run import Run
from turnspan._turns.run_state import RunState
from turnspan._turns.states import RunKind


def should_hold(run: Run) -> bool:
    """Whether the loop may go on, and the run's spans can safely wait to see."""
    state, trail = run.state, run.state.trail
    if run.kind is not RunKind.INFERRED or run.is_nested or state.options.must_end_promptly:
        return False
    loop = _loop_call(state)
    if trail.requests > 1 and trail.loop.calls and loop is None:
        return False  # the loop's function has returned
    tools, turn = state.prompts.tools, state.turn
    ends_by_a_tool = tools is not None and bool(tools.closing) and turn is not None and turn.is_prose
    if trail.is_staged or trail.has_refused_prose or ends_by_a_tool:
        return True
    return trail.requests <= 1 or (loop is not None and loop.is_function)


def end_with_loop(run: Run, reaper: Reaper) -> None:
    """End a held run as soon as the function that made its requests returns."""

    def end_if_held() -> None:
        if run.state.has_answered and not run.state.work_under_way:
            run.end("returned")

    if (loop := _loop_call(run.state)) is not None:
        run.loop_watch = weakref.ref(loop, lambda _: reaper.run_outside_gc(end_if_held))


def _loop_call(state: RunState) -> CallMark | None:
    """The innermost call that all of the run's requests came through. One request cannot show it."""
    calls = state.trail.loop.calls if state.trail.requests > 1 else ()
    mark = calls[0]() if calls else None
    return mark if isinstance(mark, CallMark) else None
