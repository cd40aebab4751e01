"""Finding the run, turn or tool that a model call or a nested agent belongs to."""

from opentelemetry import trace
from opentelemetry.context import Context

from turnspan._base.workers import current_worker
from turnspan._checks.specs import AgentSpec
from turnspan._deliver.spans import OpenSpan
from turnspan._model.call_paths import LiveCall
from turnspan._model.records import UNREAD_CALL, Request
from turnspan._runs import active, budgets, unwrapped_tools
from turnspan._runs.call_stack import call_path
from turnspan._runs.enforcing.claims import Claim
from turnspan._runs.forwarding import ForwardingSpan, with_real_span
from turnspan._runs.matching import inferred_runs
from turnspan._runs.matching.follow_ups import carries_on, is_follow_up
from turnspan._runs.matching.inferred_runs import Found, HistoryPosition, Origin, RunMatchState, Sender
from turnspan._runs.model_call import ModelCall, begin_loop_call, begin_side_call
from turnspan._runs.run import NestedRuns, Run
from turnspan._runs.scope import Scope, last_inferred
from turnspan._runs.tracker import RunTracker
from turnspan._turns.guesses.observations import sends_back
from turnspan._turns.guesses.side_calls import looks_like_agent_request
from turnspan._turns.history import has_history, task_of
from turnspan._turns.states import RunKind
from turnspan._turns.turn import Turn


def sender_in(scope: Scope, calls: tuple[LiveCall, ...] = ()) -> Sender:
    """The trace, thread and latest inferred run of this scope. Another user's latest run is ignored."""
    hint, principal = last_inferred.get(), scope.principal
    origin = Origin(_trace_id(), current_worker(), principal.context_grants, calls)
    return Sender(origin, hint if hint is not None and hint.position.owner == principal.owner else None)


def hinted_run(scope: Scope) -> Run | None:
    """The inferred run that this task or thread last served, if it is unanswered and the same user's."""
    hint = last_inferred.get()
    run = None if hint is None or hint.position.owner != scope.principal.owner else hint.run
    return None if run is None or run.ended or run.state.has_answered else run


def outer_context(scope: Scope) -> Context:
    """The OpenTelemetry context for a run that starts here. It is never in a trace left by another user."""
    context = with_real_span(scope.trace_context())
    other = None if scope.left is None or scope.is_still_inside else scope.left.run
    is_others = other is not None and other.writer.span.data.trace_id == _trace_id(context)
    return Context() if is_others else context


def _trace_id(context: Context | None = None) -> int:
    return trace.get_current_span(context).get_span_context().trace_id


def claim_budgets(tracker: RunTracker, scope: Scope, request: Request) -> Claim | None:
    """The hold that a model call must take before it begins, if a budget of tokens or cost is in force."""
    principal, run = scope.principal, scope.run or hinted_run(scope)
    guards = principal.guards if run is None else principal.working_for(run.principal).guards
    return Claim.of(guards, request, tracker.settings.prices) if guards else None


def begin_call(
    tracker: RunTracker, scope: Scope, request: Request, start: int | None = None, claim: Claim | None = None
) -> ModelCall:
    """Begin a model call in its run, or in a new one. Raises `Blocked` if it is refused.

    The call releases `claim` when it ends.
    """
    try:
        # Skip the stack walk for a tool-calling loop's next request inside `@agent`, whose run is known.
        is_known = scope.run is not None and scope.tool is None and not scope.run.nested.still_open()
        if not (is_known and request.tools and has_history(request)):
            request.path = call_path()
        call = _RunSearch(tracker, request, start).begin(scope)
    except BaseException:
        if claim is not None:
            claim.release()
        raise
    call.claim = claim
    return call


def begin_billed_call(
    tracker: RunTracker, scope: Scope, request: Request, claim: Claim | None = None
) -> ModelCall | None:
    """Begin a call that is no step of a loop, in the run that pays for it. Outside any run it stands alone.

    Raises `Blocked` if it is refused. `claim` is released when the call ends, or now if there is no call,
    as there is none outside the runs of a replay, but for an embedding or a reranking.
    """
    call = None
    try:
        if (payer := _payer(scope)) is not None:
            run, turn, parent = payer
            is_in_tool = (scope.tool is not None and not scope.tool.ended) or bool(turn and turn.pending())
            is_step = request.api == UNREAD_CALL and not is_in_tool
            call = begin_side_call(tracker, run, request, turn, parent, None, is_step=is_step)
            if is_step:
                budgets.note_unenforced(run.principal.guards, ["max_repeats"], "a model call is not read")
        elif active.replayer is None or request.query is not None:
            outer = outer_context(scope)
            host = tracker.start_run(RunKind.TOOL_ONLY, tracker.unnamed_agent, scope.principal, None, outer)
            call = begin_side_call(tracker, host, request, None, outer, None)
            if request.api == UNREAD_CALL:
                why = "a model call that is not read belongs to no run. Wrap its loop with @turnspan.agent"
                budgets.note_unenforced(host.principal.guards, budgets.RULES, why)
        if call is not None:
            call.claim = claim
    finally:
        if call is None and claim is not None:
            claim.release()
    return call


def _payer(scope: Scope) -> tuple[Run, Turn | None, OpenSpan] | None:
    """The run and the turn that a billed call counts in, and the span that it goes under."""
    tool = None if scope.tool is None or scope.tool.ended else scope.tool
    run, hinted, around = scope.run, hinted_run(scope), tool or scope.run
    if hinted is not None and (around is None or hinted in around.nested.still_open()):
        run = hinted
    elif tool is not None:
        return tool.run, tool.turn, tool.span
    if run is None:
        return None
    turn = run.state.turn_for(scope.turn if run is scope.run else None)
    # Like an agent, such a call belongs to an unwrapped tool whose function is on the stack.
    unwrapped = (
        None if turn is None else unwrapped_tools.span_behind_agent(run, turn, "", is_inside_run=False)
    )
    return run, turn, unwrapped or run.writer.turn_span(turn)


class _RunSearch:
    """Tries the places where a request may belong, in order, and begins its call in the first that fits."""

    def __init__(self, tracker: RunTracker, request: Request, start: int | None) -> None:
        self._tracker, self._request, self._start = tracker, request, start
        self._found_sender: Sender | None = None

    def begin(self, scope: Scope) -> ModelCall:
        tool, run, request = scope.tool, scope.run, self._request
        if (declared := scope.declared) is not None:
            declared.refuse_if_stopped()
            if declared.is_side_job and (payer := _payer(scope)) is not None:
                return begin_side_call(self._tracker, payer[0], request, *payer[1:], self._start)
        if tool is not None and not tool.ended:
            is_own_run = tool.run.kind is RunKind.TOOL_ONLY or tool.nested.still_open()
            if is_own_run or looks_like_agent_request(request):
                return self._in_inferred_run(scope, tool.nested)
            return begin_side_call(self._tracker, tool.run, request, tool.turn, tool.span, self._start)
        call = None if run is None else self._in_run(scope, run)
        return call or self._in_inferred_run(scope._replace(run=None, turn=None, tool=None), None)

    def _sender(self, scope: Scope) -> Sender:
        self._found_sender = self._found_sender or sender_in(scope, self._request.path.calls)
        return self._found_sender

    def _position(self, scope: Scope) -> HistoryPosition:
        return inferred_runs.position_of(self._request, scope.principal.owner)

    def _in_run(self, scope: Scope, run: Run) -> ModelCall | None:
        """Begin the call in the run in scope, or in one nested in it. None if that run has just ended."""
        run.end_streams(only_paused=True)
        if run.nested.still_open() and not run.state.history.is_added_to_by(self._request):
            position = self._position(scope)
            found = self._tracker.inferred.claim(self._request, position, self._sender(scope))
            if found is not None and not found.certain:
                return self._in_new_run(scope, outer_context(scope), position, found, run.nested, run)
            if found is not None and (call := self._continue(scope, found.match, position)) is not None:
                return call
        if (call := self._under_unwrapped_tool(scope, run)) is not None:
            return call
        if scope.turn is not None or not run.state.is_worker(self._request):
            call = begin_loop_call(self._tracker, run, self._request, scope.turn, self._start)
            if call is not None or not run.state.takes_requests:
                return call
        outer = trace.set_span_in_context(run.writer.span.span, scope.trace_context())
        call = self._in_new_run(scope, outer, self._position(scope), None, run.nested, run)
        call.run.answers_for = run.answers_for
        return call

    def _in_inferred_run(self, scope: Scope, siblings: NestedRuns | None) -> ModelCall:
        """Begin the call in the inferred run that it continues, or in a new one, which joins `siblings`."""
        request, position = self._request, self._position(scope)
        if (hinted := hinted_run(scope)) is not None and hinted.streams:
            hinted.end_streams(only_paused=not hinted.state.history.is_added_to_by(request))
        found = self._tracker.inferred.claim(request, position, self._sender(scope))
        if found is not None and found.certain and (run := found.match.run) is not None:
            if run.state.is_side_call(request):
                self._tracker.inferred.give_back(found)
                return self._beside_loop(run) or self._in_new_run(
                    scope, outer_context(scope), position, None, siblings
                )
            turn = run.state.turn
            if not (turn and turn.is_plain_tool_call) and is_follow_up(run.state, request):
                run.end("returned")
            elif (call := self._continue(scope, found.match, position)) is not None:
                return call
        if (
            found is None
            and siblings is None
            and (call := self._under_tool_of_inferred_run(scope)) is not None
        ):
            return call
        if (call := self._in_run_of_same_function(scope, position, found)) is not None:
            return call
        return self._in_new_run(scope, outer_context(scope), position, found, siblings)

    def _beside_loop(self, run: Run) -> ModelCall | None:
        return begin_loop_call(self._tracker, run, self._request, None, self._start)

    def _in_run_of_same_function(
        self, scope: Scope, position: HistoryPosition, found: Found | None
    ) -> ModelCall | None:
        """Begin the call in the run that this call of the program's function last served, if it fits."""
        index, request, sender = self._tracker.inferred, self._request, self._sender(scope)
        match = sender.likely_run
        if (
            match is None
            or (run := match.run) is None
            or run.kind is not RunKind.INFERRED
            or not match.could_be_for(request)
        ):
            return None
        state = run.state
        if state.trail.shares_a_call(request) and state.turn is not None and state.is_side_call(request):
            return self._beside_loop(run)
        if found is None and carries_on(state, request):
            index.take(match)
            return self._continue(scope, match, position)
        if state.has_answered and match.origin.worker == sender.origin.worker and not state.work_under_way:
            run.end("returned")  # its thread has moved on
        return None

    def _under_tool_of_inferred_run(self, scope: Scope) -> ModelCall | None:
        """Begin the call under the unwrapped tool of an inferred run, if such a tool is making it."""
        caller = hinted_run(scope)
        return None if caller is None else self._under_unwrapped_tool(Scope(scope.principal, caller), caller)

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
        earlier: Found | None,
        siblings: NestedRuns | None,
        lead: Run | None = None,
    ) -> ModelCall:
        """Begin the call as the first of a new inferred run. `earlier` is a run that the request follows."""
        request, spent = self._request, None
        conversation = request.server_conversation
        if earlier is not None and earlier.certain:
            conversation = earlier.match.conversation_id
        # A loop that goes on in a new run must not get new budgets.
        if earlier is not None and (sends_back(task_of(request)) or _is_mid_loop(earlier, request)):
            spent = earlier.match.spending()
        name = lead.spec.name if lead is not None and lead.declared is not None else None
        while True:  # once, unless another thread ends the new run before it has its call
            run = start_inferred(
                self._tracker, RunKind.INFERRED, scope, outer, conversation, self._start, name
            )
            match = self._tracker.inferred.add(
                run, began_mid_loop=earlier is not None or has_history(request)
            )
            if (
                lead is not None
            ):  # a worker's turns count against the `max_turns` of the run that it works for
                run.answers_to, run.takes_over = (run.spending, *lead.answers_to), lead.takes_over
            if spent is not None:
                run.spending.carry_on(*spent)
            if siblings is not None:
                siblings.add(run)
            if (call := self._continue(scope, match, position)) is not None:
                return call

    def _continue(self, scope: Scope, match: RunMatchState, position: HistoryPosition) -> ModelCall | None:
        """Begin the call as the next of an inferred run. None if that run has just ended."""
        if (run := match.run) is None:
            return None
        self._tracker.inferred.take_request(match, self._request, position, self._sender(scope))
        last_inferred.set(match)
        for nested in run.nested.still_open():
            if (turn := nested.state.turn) is not None and turn.may_have_ended_run:
                nested.end("returned")  # its caller has the answer
        call = begin_loop_call(self._tracker, run, self._request, None, self._start)
        if call is not None and call.turn is not None:
            run.set_grants(call.turn, scope.principal.with_grant(run.policy_grant).grants)
        return call


def _is_mid_loop(found: Found, request: Request) -> bool:
    """Whether the request is the next step of some open run, though it is not certain of which."""
    run = found.match.run
    return not found.certain and run is not None and not is_follow_up(run.state, request)


def start_inferred(
    tracker: RunTracker,
    kind: RunKind,
    scope: Scope,
    outer: Context,
    conversation: str | None,
    start: int | None,
    name: str | None = None,
) -> Run:
    parent = scope.left.run if scope.left is not None and scope.is_still_inside else scope.run
    return tracker.start_run(
        kind,
        tracker.unnamed_agent if name is None else AgentSpec(name),
        scope.principal,
        parent,
        outer,
        conversation_id=conversation,
        start=start,
    )


def run_for_marked_turn(tracker: RunTracker, scope: Scope) -> Run:
    """The run of a `turn()` block. With no agent round them, blocks that follow one another make a run."""
    if scope.run is not None:
        return scope.run
    if (run := hinted_run(scope)) is None or run.kind is not RunKind.MARKED_TURNS:
        outer = outer_context(scope)
        run = start_inferred(tracker, RunKind.MARKED_TURNS, scope, outer, None, None)
        last_inferred.set(tracker.inferred.add(run))
    return run


def begin_run(tracker: RunTracker, scope: Scope, spec: AgentSpec) -> tuple[Run, Context]:
    """Start the run of a wrapped agent. Returns it, and the OpenTelemetry context for its inside."""
    if scope.left is not None and scope.is_still_inside:
        scope = scope.left  # an agent with a conversation of its own is still nested in its caller
    parent, outer = place_run(scope, spec.name, outer_context(scope))
    run = tracker.start_run(RunKind.WRAPPED, spec, scope.principal, parent, outer)
    return run, trace.set_span_in_context(ForwardingSpan(run), outer)


def place_run(scope: Scope, name: str, outer: Context) -> tuple[Run | None, Context]:
    """The parent of an agent's run that starts in this scope, and the context that its span starts in."""
    if scope.left is not None and scope.is_still_inside:
        scope = scope.left
    if (tool := scope.tool) is not None:
        return scope.run or (None if tool.run.kind is RunKind.TOOL_ONLY else tool.run), outer
    parent = scope.run
    caller = parent or hinted_run(scope)
    if caller is not None and (turn := scope.turn or caller.state.turn) is not None:
        watched = [call for call in list(caller.watched_calls) if call.turn is turn]
        named = [call for call in watched if call.name.casefold() == name.casefold()] or watched
        span = named[0].span if len(named) == 1 else None
        span = span or unwrapped_tools.span_behind_agent(caller, turn, name, is_inside_run=parent is not None)
        if span is not None:
            return caller, trace.set_span_in_context(span.span, outer)
    if parent is not None and scope.declared is not None:
        turn = parent.state.turn
        span = parent.writer.turn_span(turn if turn is not None and turn.actions else None)
        outer = trace.set_span_in_context(span.span, outer)
    return parent, outer
