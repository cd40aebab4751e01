"""Finding the run, turn or tool that a model call, a tool call or a nested agent belongs to."""

import time
from typing import TYPE_CHECKING, Any

from opentelemetry import context as otel_context
from opentelemetry import trace
from opentelemetry.context import Context

from turnspan import _grammar as grammar
from turnspan._export.spans import OpenSpan, new_id
from turnspan._loop import match_keys
from turnspan._loop.actions import Step, input_key, running_functions
from turnspan._loop.forwarding import ForwardingSpan, settled
from turnspan._loop.history import insertion
from turnspan._loop.inferred_runs import RunMatchState
from turnspan._loop.model_call import Call
from turnspan._loop.observations import reports_failure, sends_back, starts_anew
from turnspan._loop.prompts import system_text
from turnspan._loop.run import Run
from turnspan._loop.scope import Scope, last_trail
from turnspan._loop.specs import AgentSpec, ToolSpec, wrapped_tools
from turnspan._loop.tool_call import Execution
from turnspan._loop.tool_spans import open_inferred
from turnspan._loop.turn import Turn
from turnspan._model.records import Request, text_of
from turnspan._model.values import Snapshot

if TYPE_CHECKING:
    from turnspan._runtime import Runtime

_SHORTEST_TASK = 12


def hinted_run() -> Run | None:
    """The inferred run that this task or thread last called a model for, if it is still open."""
    trail = last_trail.get()
    run = None if trail is None else trail.run
    return None if run is None or run.ended else run


def begin_call(runtime: "Runtime", scope: Scope, request: Request, start: int | None = None) -> Call:
    """Raises `Blocked` if a guard refuses the call."""
    tool = scope.tool
    if tool is not None and not tool.ended:
        if not (
            tool.run.hollow
            or any(not run.ended for run in tool.nested)
            or match_keys.looks_like_agent_request(request)
        ):
            return tool.run.begin_call_in_tool(request, tool.turn, tool.span, start)
        return _begin_inferred(runtime, scope, request, start, tool.nested)
    run = scope.run
    if run is None:
        return _begin_inferred(runtime, scope, request, start, None)
    if run.streams:
        run.end_streams(only_paused=True)
    if run.nested:
        place = match_keys.place_of(request, scope.ambient.conversation_id)
        run.nested = [nested for nested in run.nested if not nested.ended]
        if run.nested and not _answers_own_calls(run, request):
            trail = runtime.trails.claim(request, place, last_trail.get())
            if trail is not None and trail.run is not None:
                return _continue(trail, trail.run, request, place, start)
    return _begin_for_tool(runtime, scope, run, request, start) or run.begin_call(request, scope.turn, start)


def _answers_own_calls(run: Run, request: Request) -> bool:
    return run.history.is_outgrown_by(request) and not run.history.changes(request)


def _continue(
    trail: RunMatchState, run: Run, request: Request, place: match_keys.HistoryPosition, start: int | None
) -> Call:
    trail.note(request, place)
    last_trail.set(trail)
    if run.nested:
        for nested in run.nested:
            if nested.turn is not None and (nested.turn.tentative or nested.turn.ends_itself):
                nested.end("returned")  # its caller has the answer
        run.nested = [nested for nested in run.nested if not nested.ended]
    return run.begin_call(request, None, start)


def _begin_inferred(
    runtime: "Runtime", scope: Scope, request: Request, start: int | None, siblings: list[Run] | None
) -> Call:
    hinted = hinted_run()
    if hinted is not None and hinted.streams:
        hinted.end_streams(only_paused=True)
        if hinted.streams and hinted.history.is_outgrown_by(request) and not hinted.history.changes(request):
            hinted.end_streams()
    place = match_keys.place_of(request, scope.ambient.conversation_id)
    trail = runtime.trails.claim(request, place, last_trail.get())
    run = None if trail is None else trail.run
    if trail is not None and run is not None:
        with run.lock:
            if not run.ended and not _is_follow_up(run, request):
                return _continue(trail, run, request, place, start)
        run.end("returned")
    if trail is None and siblings is None:
        # A framework that gives each step a context of its own leaves no hint, or a stale one.
        for find in (hinted_run, lambda: runtime.trails.for_fresh_request(request, place)):
            if (caller := find()) is not None and not caller.ended:
                inside = Scope(scope.ambient, caller)
                if (call := _begin_for_tool(runtime, inside, caller, request, start)) is not None:
                    return call
    conversation = request.server_conversation if trail is None else trail.conversation_id
    run = begin_inferred_run(runtime, scope, settled(otel_context.get_current()), conversation, start)
    if trail is not None and trail.spent is not None and sends_back(match_keys.task_of(request)):
        run.totals.carry_on(*trail.spent)
    if siblings is not None:
        siblings.append(run)
    assert run.trail is not None
    return _continue(run.trail, run, request, place, start)


def _is_follow_up(run: Run, request: Request) -> bool:
    """The last reply may have been an answer, and it is a person who follows it."""
    turn = run.turn
    if turn is None or not request.items:
        return False
    if not (turn.ends_itself or (turn.tentative and (turn.steps or turn.doubted))):
        return False
    last = request.message(len(request.items) - 1)
    if last["role"] != "user":
        return False
    if not match_keys.has_history(request):
        return turn.doubted and _grew_by_a_question(turn, text_of(last))
    if turn.ends_itself:
        return not reports_failure(text_of(last))
    return starts_anew(turn.steps, text_of(last), runs_code=run.runs_code)


def _grew_by_a_question(turn: Turn, prompt: str) -> bool:
    before = text_of(turn.run.history.messages[-1])
    added = insertion(before, prompt)[1].replace(turn.reply_text.strip(), "", 1).strip()
    return bool(added) and not (grammar.has_labels(added) or sends_back(added))


def begin_inferred_run(
    runtime: "Runtime", scope: Scope, outer: Context, conversation: str | None, start: int | None = None
) -> Run:
    conversation = conversation or f"{new_id(128):032x}"
    spec = AgentSpec(runtime.program_name)
    run = Run(runtime, spec, scope, outer, inferred=True, conversation_id=conversation, start=start)
    runtime.trails.start(run)
    return run


def _begin_for_tool(
    runtime: "Runtime", scope: Scope, run: Run, request: Request, start: int | None
) -> Call | None:
    """A fresh conversation, begun while an unwrapped tool is due, is that tool's doing."""
    turn = scope.turn or run.turn
    if turn is None or not turn.steps or match_keys.has_history(request) or run.history.resembles(request):
        return None
    with run.lock:
        step = None if turn.closed else _tool_behind(run, turn, request)
        if step is None:
            return None
        span = open_inferred(turn, step)
    if not match_keys.looks_like_agent_request(request):
        return run.begin_call_in_tool(request, turn, span, start)
    nested = begin_inferred_run(runtime, scope, span.context, None, start)
    run.nested.append(nested)
    assert nested.trail is not None
    return _continue(
        nested.trail, nested, request, match_keys.place_of(request, scope.ambient.conversation_id), start
    )


def _unwrapped(turn: Turn) -> list[Step]:
    return [step for step in turn.pending() if step.name not in wrapped_tools]


def _tool_behind(run: Run, turn: Turn, request: Request) -> Step | None:
    steps = _unwrapped(turn)
    if not steps:
        return None
    running = running_functions() - {run.spec.name.casefold()}
    steps = [step for step in steps if step.name.casefold() in running] or steps
    text = match_keys.prompt_text(request)
    quoted = [
        step for step in steps if any(len(value) > 3 and value in text for value in input_key(step.input))
    ]
    step = (quoted or steps)[0]
    if step.name == "code" and not step.native and type(step.input) is str:
        return step if _is_called_by(step.input, turn, request, running) else None
    if step.name.casefold() in running:
        return step
    if not step.native or turn.offer is None or turn.offer.wire == request.tools or run.forces_tool:
        return None
    return step if quoted or not run.inferred else None


def _is_called_by(code: str, turn: Turn, request: Request, running: set[str]) -> bool:
    """Whether the code calls a tool that is on the stack, or hands the request its task."""
    run = turn.run
    tools = [n for n in grammar.called_names(code) if not grammar.is_finish(n) and run.prompt_mentions(n)]
    if not tools or (turn.tentative and not turn.ends_itself):
        return False
    if any(name.casefold() in running for name in tools):
        return True
    if system_text(request, request.messages()) == (run.prompt and run.prompt.raw):
        return False  # the same agent, with its next task
    # A pipeline hands the answer itself to its next agent.
    answer = turn.facts.answer or ""
    is_computed = any(f"{name}(" in answer for name in tools)
    handed = [text for text in grammar.string_literals(code) if is_computed or text not in answer]
    task = match_keys.task_of(request)
    return any(len(text) >= _SHORTEST_TASK and text in task for text in handed)


def begin_run(runtime: "Runtime", scope: Scope, spec: AgentSpec) -> tuple[Run, Context]:
    """The run of a wrapped agent, and the context to put in force inside it."""
    current = otel_context.get_current()
    outer = settled(current)
    caller = scope.run or hinted_run()
    turn = scope.turn or (caller and caller.turn)
    if caller is not None and turn and scope.tool is None and turn.steps:
        with caller.lock:
            steps, running = _unwrapped(turn), running_functions() | {spec.name.casefold()}
            named = [step for step in steps if step.name.casefold() in running]
            if (named or (scope.run and len(steps) == 1 and steps[0].native)) and not turn.closed:
                outer = trace.set_span_in_context(open_inferred(turn, (named or steps)[0]).span, current)
                scope = scope._replace(run=caller)
    elif scope.run is None and scope.tool is not None and not scope.tool.run.hollow:
        scope = scope._replace(run=scope.tool.run)
    run = Run(runtime, spec, scope, outer)
    return run, trace.set_span_in_context(ForwardingSpan(run), outer)


def begin_tool(runtime: "Runtime", scope: Scope, spec: ToolSpec, name: str, arguments: Any) -> Execution:
    outer: OpenSpan | Context | None = None
    run, caller = scope.run, scope.tool
    if caller is not None and not caller.ended:
        asker = hinted_run()
        if caller.nested and asker not in caller.nested:
            asker = runtime.trails.for_tool(name, arguments, None)
        if asker is None or asker not in caller.nested:
            return Execution(
                caller.run, caller.turn, caller.span, spec, name, arguments, scope.ambient.permissions
            )
        run = asker
    elif run is None or run.nested:
        if (hinted := hinted_run()) is not None and hinted.streams:
            hinted.end_streams(only_paused=True)
        asker = runtime.trails.for_tool(name, arguments, last_trail.get())
        if asker is not None and not asker.ended and (run is None or asker.parent is run):
            run = asker
    if run is None:
        outer = settled(otel_context.get_current())
        run = Run(runtime, AgentSpec(runtime.program_name), scope, outer, hollow=True)
    elif run.streams:
        run.end_streams(only_paused=True)
    run.active_at = time.monotonic()
    turn = scope.turn if scope.run is run and scope.turn is not None else run.turn
    execution = Execution(run, turn, outer, spec, name, arguments, scope.ambient.permissions)
    if run.trail is not None:
        runtime.trails.tool_taken(run.trail)
    return execution


def knows_tool(runtime: "Runtime", scope: Scope, name: str, arguments: Any) -> bool:
    """Whether the model was offered a tool of this name, or has asked for one."""
    run = scope.run or runtime.trails.for_tool(name, Snapshot(arguments).value, last_trail.get())
    turn = scope.turn or (run and run.turn)
    if not turn:
        return False
    return any(step.asked_name == name for step in turn.steps) or name in (
        turn.offer.schemas if turn.offer else ()
    )
