"""Telling that a model call or an agent was started by a tool that is not wrapped."""

from turnspan._checks.specs import wrapped_tools
from turnspan._deliver.spans import OpenSpan
from turnspan._model.records import Request
from turnspan._record.tool_span import inferred_span
from turnspan._runs.call_stack import running_functions
from turnspan._runs.run import Run
from turnspan._turns import notes
from turnspan._turns.actions import Action, input_key
from turnspan._turns.history import has_history, prompt_text
from turnspan._turns.turn import Turn


def span_behind_request(run: Run, turn: Turn, request: Request) -> OpenSpan | None:
    """The span of the turn's unwrapped tool that is sending this fresh conversation, if one is."""
    if not turn.actions or has_history(request) or run.state.history.resembles(request):
        return None
    return _span_of(run, turn, None if turn.closed else _sender(run, turn, request))


def span_behind_agent(run: Run, turn: Turn, agent_name: str, *, is_inside_run: bool) -> OpenSpan | None:
    """The span of the turn's unwrapped tool that is calling this agent, if one is."""
    actions = _pending_unwrapped(turn)
    if not actions:
        return None
    running = running_functions() | {agent_name.casefold()}
    named = next((action for action in actions if action.name.casefold() in running), None)
    is_only_one = is_inside_run and len(actions) == 1 and actions[0].native
    return _span_of(run, turn, named or (actions[0] if is_only_one else None))


def _span_of(run: Run, turn: Turn, action: Action | None) -> OpenSpan | None:
    if action is None or run.note(turn, notes.WorkInside(action)) is None:
        return None
    return inferred_span(run.writer, turn, action)


def _pending_unwrapped(turn: Turn) -> list[Action]:
    return [action for action in turn.pending() if action.name not in wrapped_tools]


def _sender(run: Run, turn: Turn, request: Request) -> Action | None:
    """The action whose tool is on the stack, or whose input the request quotes."""
    state, actions = run.state, _pending_unwrapped(turn)
    if not actions:
        return None
    running = running_functions() - {run.spec.name.casefold()}
    actions = [action for action in actions if action.name.casefold() in running] or actions
    text = prompt_text(request)
    quoted = [a for a in actions if any(len(value) > 3 and value in text for value in input_key(a.input))]
    action = (quoted or actions)[0]
    if action.name.casefold() in running:
        return action
    offers_same_tools = turn.tools is None or turn.tools.wire == request.tools
    if not action.native or offers_same_tools or state.style.tool_choice == "forced":
        return None
    return action if quoted or not state.is_inferred else None
