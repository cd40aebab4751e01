"""Finding the run and the turn that a call of a wrapped tool belongs to."""

from typing import Any

from turnspan._checks.specs import ToolSpec
from turnspan._model.values import Snapshot
from turnspan._runs import pauses
from turnspan._runs.dispatch import hinted_run, outer_context, sender_in
from turnspan._runs.matching import growing_prompts
from turnspan._runs.run import Run
from turnspan._runs.scope import Scope
from turnspan._runs.tool_call import ToolCall
from turnspan._runs.tracker import RunTracker
from turnspan._turns.actions import Action
from turnspan._turns.states import RunKind


def begin_tool(
    tracker: RunTracker,
    scope: Scope,
    spec: ToolSpec,
    name: str,
    arguments: Any,
    start: int = 0,
    call_id: str | None = None,
) -> ToolCall:
    """Begin a wrapped tool's call in the run that asked for it, under the tool that called it, or alone."""
    principal, caller = scope.principal, scope.tool
    if caller is not None and not caller.ended:
        run = _asker_inside_tool(tracker, scope, caller, name, arguments)
        if run is None:
            return ToolCall(caller.run, caller.turn, caller.span, spec, name, arguments, principal, start)
    elif scope.declared is not None and scope.declared.is_side_job and (run := scope.run) is not None:
        turn = run.state.turn
        return ToolCall(run, turn, run.writer.turn_span(turn), spec, name, arguments, principal, start)
    elif (run := _asker(tracker, scope, name, arguments)) is None:
        outer = outer_context(scope)
        host = tracker.start_run(RunKind.TOOL_ONLY, tracker.unnamed_agent, principal, None, outer)
        return ToolCall(host, None, outer, spec, name, arguments, host.principal, start)
    run.end_streams(only_paused=True)
    if not run.state.turn_count and call_id is not None:  # an earlier run's model asked for it
        pauses.resume(run, [Action(name, arguments, call_id=call_id, native=True, asked_name=name)])
    turn = scope.turn if scope.run is run and scope.turn is not None else run.state.turn
    call = ToolCall(run, turn, None, spec, name, arguments, principal, start, call_id)
    if run.state.is_inferred:
        tracker.inferred.tool_taken(run, call.action)
    return call


def _asker_inside_tool(
    tracker: RunTracker, scope: Scope, caller: ToolCall, name: str, arguments: Any
) -> Run | None:
    """The run that asked for a tool, if it is one that began inside the tool that is calling."""
    nested, asker = caller.nested.still_open(), hinted_run(scope)
    if nested and asker not in nested:
        asker = tracker.inferred.for_tool(
            name, arguments, scope.principal.owner, sender_in(scope)._replace(hint=None)
        )
    return asker if asker in nested else None


def _asker(tracker: RunTracker, scope: Scope, name: str, arguments: Any) -> Run | None:
    """The run that asked for a tool: an inferred one that did, or else the run in scope."""
    if (run := scope.run) is not None and not run.nested.still_open():
        return run
    if (hinted := hinted_run(scope)) is not None:
        hinted.end_streams(only_paused=True)
    asker = tracker.inferred.for_tool(name, arguments, scope.principal.owner, sender_in(scope))
    is_usable = asker is not None and not asker.ended and (run is None or asker.parent is run)
    if asker is not None and asker.state.has_answered and (turn := asker.state.turn) is not None:
        is_usable = is_usable and growing_prompts.holds(turn.reply_text, name)  # it may be an unparsed action
    return asker if is_usable else run


def knows_tool(tracker: RunTracker, scope: Scope, name: str, arguments: Any) -> bool:
    """Whether the model was offered a tool of this name, or has asked for one."""
    owner = scope.principal.owner
    run = scope.run or tracker.inferred.for_tool(name, Snapshot(arguments).value, owner, sender_in(scope))
    turn = scope.turn or (run and run.state.turn)
    if not turn:
        return False
    is_offered = turn.tools is not None and name in turn.tools.schemas
    return is_offered or any(action.asked_name == name for action in turn.actions)
