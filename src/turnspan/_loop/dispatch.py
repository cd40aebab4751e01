"""Finding the run, turn or tool that a model call, a tool call or a nested agent belongs to."""

from typing import Any

from opentelemetry import context as otel_context
from opentelemetry import trace
from opentelemetry.context import Context

from turnspan._export.spans import new_id
from turnspan._loop import match_keys, unwrapped_tools
from turnspan._loop.forwarding import ForwardingSpan, with_real_span
from turnspan._loop.inferred_runs import RunMatchState
from turnspan._loop.machine.follow_ups import is_follow_up
from turnspan._loop.machine.observations import sends_back
from turnspan._loop.machine.requests import looks_like_agent_request, task_of
from turnspan._loop.machine.states import RunKind
from turnspan._loop.match_keys import HistoryPosition
from turnspan._loop.model_call import ModelCall, begin_loop_call, begin_side_call
from turnspan._loop.run import NestedRuns, Run
from turnspan._loop.scope import Scope, last_inferred
from turnspan._loop.specs import AgentSpec, ToolSpec
from turnspan._loop.tool_call import ToolCall
from turnspan._loop.tracker import RunTracker
from turnspan._model.records import Request
from turnspan._model.values import Snapshot


def hinted_run() -> Run | None:
    """The inferred run that this task or thread last called a model for, if it is still open."""
    hint = last_inferred.get()
    run = None if hint is None else hint.run
    return None if run is None or run.ended else run


def begin_call(tracker: RunTracker, scope: Scope, request: Request, start: int | None = None) -> ModelCall:
    """Begin a model call in its run, or in a new one. Raises `Blocked` if it is refused."""
    return _RequestDispatch(tracker, request, start).begin(scope)


class _RequestDispatch:
    """The search for one request's run."""

    def __init__(self, tracker: RunTracker, request: Request, start: int | None) -> None:
        self._tracker, self._request, self._start = tracker, request, start

    def begin(self, scope: Scope) -> ModelCall:
        tool, run, request = scope.tool, scope.run, self._request
        if tool is not None and not tool.ended:
            is_own_run = tool.run.kind is RunKind.TOOL_ONLY or tool.nested.still_open()
            if is_own_run or looks_like_agent_request(request):
                return self._in_inferred_run(scope, tool.nested)
            return begin_side_call(self._tracker, tool.run, request, tool.turn, tool.span, self._start)
        call = None if run is None else self._in_run(scope, run)
        return call or self._in_inferred_run(Scope(scope.principal), None)

    def _position(self, scope: Scope) -> HistoryPosition:
        return match_keys.position_of(self._request, scope.principal.conversation_id)

    def _in_run(self, scope: Scope, run: Run) -> ModelCall | None:
        """Begin the call in the run in scope, or in one nested in it. None if that run has just ended."""
        run.end_streams(only_paused=True)
        if run.nested.still_open() and not _extends_history(run, self._request):
            position = self._position(scope)
            match = self._tracker.inferred.claim(self._request, position, last_inferred.get())
            if match is not None and (call := self._continue(match, position)) is not None:
                return call
        return self._under_unwrapped_tool(scope, run) or begin_loop_call(
            self._tracker, run, self._request, scope.turn, self._start
        )

    def _in_inferred_run(self, scope: Scope, siblings: NestedRuns | None) -> ModelCall:
        """Begin the call in the inferred run that it continues, or in a new one, which joins `siblings`."""
        request, position = self._request, self._position(scope)
        if (hinted := hinted_run()) is not None and hinted.streams:
            hinted.end_streams(only_paused=not _extends_history(hinted, request))
        match = self._tracker.inferred.claim(request, position, last_inferred.get())
        if match is not None and (run := match.run) is not None:
            if is_follow_up(run.state, request):
                run.end("returned")
            elif (call := self._continue(match, position)) is not None:
                return call
        if match is None and siblings is None and (call := self._for_caller(scope, position)) is not None:
            return call
        return self._in_new_run(scope, with_real_span(otel_context.get_current()), position, match, siblings)

    def _for_caller(self, scope: Scope, position: HistoryPosition) -> ModelCall | None:
        """Begin the call under the unwrapped tool of an inferred run, if such a tool is making it."""
        # A framework that gives each step a context of its own leaves no hint, or a stale one.
        for find in (hinted_run, lambda: self._tracker.inferred.for_fresh_request(self._request, position)):
            if (caller := find()) is not None and not caller.ended:
                call = self._under_unwrapped_tool(Scope(scope.principal, caller), caller)
                if call is not None:
                    return call
        return None

    def _under_unwrapped_tool(self, scope: Scope, run: Run) -> ModelCall | None:
        """If an unwrapped tool is pending and sent this request, begin the call under that tool's span."""
        turn = scope.turn or run.state.turn
        span = None if turn is None else unwrapped_tools.span_behind_request(run, turn, self._request)
        if span is None:
            return None
        if looks_like_agent_request(self._request):
            return self._in_new_run(scope, span.context, self._position(scope), None, run.nested)
        return begin_side_call(self._tracker, run, self._request, turn, span, self._start)

    def _in_new_run(
        self,
        scope: Scope,
        outer: Context,
        position: HistoryPosition,
        earlier: RunMatchState | None,
        siblings: NestedRuns | None,
    ) -> ModelCall:
        """Begin the call as the first of a new inferred run, in the conversation of `earlier` if given."""
        conversation = self._request.server_conversation if earlier is None else earlier.conversation_id
        while True:  # once, unless another thread ends the new run before it has its call
            run, match = _start_inferred(
                self._tracker, RunKind.INFERRED, scope, outer, conversation, self._start
            )
            if earlier is not None and earlier.spent is not None and sends_back(task_of(self._request)):
                run.spending.carry_on(*earlier.spent)
            if siblings is not None:
                siblings.add(run)
            if (call := self._continue(match, position)) is not None:
                return call

    def _continue(self, match: RunMatchState, position: HistoryPosition) -> ModelCall | None:
        """Begin the call as the next of an inferred run. None if that run has just ended."""
        if (run := match.run) is None:
            return None
        match.take_request(self._request, position)
        last_inferred.set(match)
        for nested in run.nested.still_open():
            if (turn := nested.state.turn) is not None and turn.may_have_ended_run:
                nested.end("returned")  # its caller has the answer
        return begin_loop_call(self._tracker, run, self._request, None, self._start)


def _extends_history(run: Run, request: Request) -> bool:
    """Whether the request is the run's last one with more messages added."""
    history = run.state.history
    return history.is_outgrown_by(request) and not history.changes(request)


def _start_inferred(
    tracker: RunTracker,
    kind: RunKind,
    scope: Scope,
    outer: Context,
    conversation: str | None,
    start: int | None,
) -> tuple[Run, RunMatchState]:
    conversation = conversation or f"{new_id(128):032x}"
    run = tracker.start_run(
        kind,
        tracker.unnamed_agent,
        scope.principal,
        scope.run,
        outer,
        conversation_id=conversation,
        start=start,
    )
    return run, tracker.inferred.add(run)


def run_for_marked_turn(tracker: RunTracker, scope: Scope) -> Run:
    """The run of a `turn()` block. With no agent round them, blocks that follow one another make a run."""
    if scope.run is not None:
        return scope.run
    if (run := hinted_run()) is None or run.kind is not RunKind.MARKED_TURNS:
        outer = with_real_span(otel_context.get_current())
        run, match = _start_inferred(tracker, RunKind.MARKED_TURNS, scope, outer, None, None)
        last_inferred.set(match)
    return run


def begin_run(tracker: RunTracker, scope: Scope, spec: AgentSpec) -> tuple[Run, Context]:
    """Start the run of a wrapped agent. Returns it, and the OpenTelemetry context for its inside."""
    current = otel_context.get_current()
    outer, parent = with_real_span(current), scope.run
    caller = parent or hinted_run()
    turn = scope.turn or (caller and caller.state.turn)
    if caller is not None and turn and scope.tool is None:
        span = unwrapped_tools.span_behind_agent(caller, turn, spec.name, is_inside_run=parent is not None)
        if span is not None:
            outer, parent = trace.set_span_in_context(span.span, current), caller
    elif parent is None and scope.tool is not None and scope.tool.run.kind is not RunKind.TOOL_ONLY:
        parent = scope.tool.run
    run = tracker.start_run(RunKind.WRAPPED, spec, scope.principal, parent, outer)
    return run, trace.set_span_in_context(ForwardingSpan(run), outer)


def begin_tool(tracker: RunTracker, scope: Scope, spec: ToolSpec, name: str, arguments: Any) -> ToolCall:
    """Begin a wrapped tool's call in the run that asked for it, under the tool that called it, or alone."""
    principal, caller = scope.principal, scope.tool
    if caller is not None and not caller.ended:
        run = _asker_inside_tool(tracker, caller, name, arguments)
        if run is None:
            return ToolCall(caller.run, caller.turn, caller.span, spec, name, arguments, principal)
    elif (run := _asker(tracker, scope.run, name, arguments)) is None:
        outer = with_real_span(otel_context.get_current())
        host = tracker.start_run(RunKind.TOOL_ONLY, tracker.unnamed_agent, principal, None, outer)
        return ToolCall(host, None, outer, spec, name, arguments, host.principal)
    run.end_streams(only_paused=True)
    turn = scope.turn if scope.run is run and scope.turn is not None else run.state.turn
    call = ToolCall(run, turn, None, spec, name, arguments, principal)
    if run.state.is_inferred:
        tracker.inferred.tool_taken(run)
    return call


def _asker_inside_tool(tracker: RunTracker, caller: ToolCall, name: str, arguments: Any) -> Run | None:
    """The run that asked for a tool, if it is one that began inside the tool that is calling."""
    nested, asker = caller.nested.still_open(), hinted_run()
    if nested and asker not in nested:
        asker = tracker.inferred.for_tool(name, arguments, None)
    return asker if asker in nested else None


def _asker(tracker: RunTracker, run: Run | None, name: str, arguments: Any) -> Run | None:
    """The run that asked for a tool: an inferred one that did, or else the run in scope."""
    if run is not None and not run.nested.still_open():
        return run
    if (hinted := hinted_run()) is not None:
        hinted.end_streams(only_paused=True)
    asker = tracker.inferred.for_tool(name, arguments, last_inferred.get())
    is_usable = asker is not None and not asker.ended and (run is None or asker.parent is run)
    return asker if is_usable else run


def knows_tool(tracker: RunTracker, scope: Scope, name: str, arguments: Any) -> bool:
    """Whether the model was offered a tool of this name, or has asked for one."""
    run = scope.run or tracker.inferred.for_tool(name, Snapshot(arguments).value, last_inferred.get())
    turn = scope.turn or (run and run.state.turn)
    if not turn:
        return False
    is_offered = turn.tools is not None and name in turn.tools.schemas
    return is_offered or any(action.asked_name == name for action in turn.actions)
