"""Runs that stop to wait for a person, and the runs that take their conversations up again."""

import time

from turnspan._model.records import Message, Request, parts_of
from turnspan._record.records import ToolJoinedTurn
from turnspan._runs import graph_threads, scope
from turnspan._runs.opening_calls import OpeningCall, take_outside_runs
from turnspan._runs.run import Run
from turnspan._runs.tracker import RunTracker
from turnspan._turns.actions import Action, action_for, is_passed_whole
from turnspan._turns.inputs import EarlierCall
from turnspan._turns.resuming import calls_answered_by, conversation_key


def note_pause(tracker: RunTracker, here: scope.Scope) -> None:
    """Tell the run in scope, or the running graph's, that it waits for a person."""
    match = tracker.inferred.in_thread(here.principal.owner, graph_threads.current_thread_id())
    if (run := here.run or (None if match is None else match.run)) is not None:
        with run.changing() as state:
            state.on_pause()


def resume(run: Run, actions: list[Action], conversation_id: str | None = None) -> None:
    """Open a run's first turn, for actions that the model asked an earlier run for."""
    if conversation_id is not None:
        run.writer.join_conversation(conversation_id)
    with run.changing() as state:
        if not state.turn_count:
            state.on_resume(actions, time.time_ns())


def take_first_request(run: Run, request: Request, now: int) -> str | None:
    """From inside `changing`, give a run's opening tools a turn. Returns the conversation to join, if any."""
    thread_id, asked = graph_threads.current_thread_id(), calls_answered_by(request)
    opening, run.opening_calls = run.opening_calls or take_outside_runs(run.principal.owner), ()
    ran = _carried_out(asked, opening)
    if asked and not run.state.turn_count and (ran or thread_id):
        earlier = [EarlierCall(action, call.action, call.permissions) for action, call in ran.items()]
        turn = run.state.on_resume(asked, min([now, *[call.span.start for call in ran.values()]]), earlier)
        for call in ran.values():
            run.recorder.add(ToolJoinedTurn(turn, call.span))
    run.conversation_key = thread_id or conversation_key(request.messages(), run.principal.user_id)
    return run.conversation_key if run.state.is_inferred or asked or thread_id else None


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
