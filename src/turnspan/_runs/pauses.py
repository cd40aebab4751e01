"""Runs that stop to wait for a person, and the runs that take their conversations up again."""

import time

from turnspan._model.records import Message, Request, parts_of
from turnspan._record.records import ToolJoinedTurn
from turnspan._runs import scope
from turnspan._runs.opening_calls import OpeningCall, take_outside_runs
from turnspan._runs.run import Run
from turnspan._turns.actions import Action, action_for, is_passed_whole
from turnspan._turns.inputs import EarlierCall
from turnspan._turns.resuming import calls_answered_by, conversation_key


def note_pause(here: scope.Scope) -> None:
    """Tell the run in scope that it waits for a person."""
    if (run := here.run) is not None:
        with run.changing() as state:
            state.on_pause()


def resume(run: Run, actions: list[Action]) -> None:
    """Open a run's first turn, for actions that the model asked an earlier run for."""
    with run.changing() as state:
        if not state.turn_count:
            state.on_resume(actions, time.time_ns())


def take_first_request(run: Run, request: Request, now: int) -> str | None:
    """From inside `changing`, give a run's opening tools a turn. Returns the conversation to join, if any."""
    asked, is_resumed = calls_answered_by(request), run.declared is not None and run.declared.is_resumed
    opening, run.opening_calls = run.opening_calls or take_outside_runs(run.principal.owner), ()
    ran = _carried_out(asked, opening)
    if asked and not run.state.turn_count and (ran or is_resumed):
        earlier = [EarlierCall(action, call.action, call.permissions) for action, call in ran.items()]
        turn = run.state.on_resume(asked, min([now, *[call.span.start for call in ran.values()]]), earlier)
        for call in ran.values():
            run.recorder.add(ToolJoinedTurn(turn, call.span))
    run.conversation_key = conversation_key(request.messages(), run.principal.user_id)
    return run.conversation_key if run.state.is_inferred or asked else None


def take_reply(run: Run, reply: Message) -> None:
    """Give a conversation that has no key one from its first tool call, as a resuming process will."""
    if not run.state.trail.answered_tools and parts_of(reply, "tool_call"):
        run.conversation_key = conversation_key([*run.state.history.messages, reply], run.principal.user_id)
        if run.conversation_key is not None and run.state.is_inferred and run.state.turn_count == 1:
            run.writer.join_conversation(run.conversation_key)


def _carried_out(asked: list[Action], opening: tuple[OpeningCall, ...]) -> dict[Action, OpeningCall]:
    """The actions that have already run, each with its call."""
    ran: dict[Action, OpeningCall] = {}
    for call in opening:
        done = call.action
        same = [a for a in asked if a not in ran and a.name == done.name and _was_given(a, done)]
        if (action := action_for(same, done.name, done.input)) is not None:
            ran[action] = call
    return ran


def _was_given(asked: Action, done: Action) -> bool:
    """Whether a call had the arguments asked for. A framework may add defaults, and convert or nest them."""
    return asked.input in (done.input, {}) or is_passed_whole(asked.input, done.input)
