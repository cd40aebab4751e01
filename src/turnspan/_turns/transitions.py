"""How an open turn changes: on a reply, a tool, the next request, or a note."""

from collections.abc import Sequence
from typing import Any

from turnspan._checks.specs import IN_CODE
from turnspan._read import grammar
from turnspan._turns import notes, observations
from turnspan._turns.actions import Action, action_for, is_named_in, is_passed_whole
from turnspan._turns.guesses.verdicts import Verdict
from turnspan._turns.history import Delta
from turnspan._turns.inputs import ReadReply, ToolStart
from turnspan._turns.options import RunOptions
from turnspan._turns.states import ReadAs, Standing, TurnPhase
from turnspan._turns.style import LoopStyle
from turnspan._turns.turn import Turn


def on_reply(
    turn: Turn, reply: ReadReply, at: int, style: LoopStyle, options: RunOptions, *, is_partial: bool
) -> None:
    """Take the thought, actions or answer of a reply."""
    facts, text, reading, asked = turn.facts, reply.text, reply.reading, reply.actions
    if turn.replied and not (asked or turn.explicit or turn.continuations):
        return  # of calls that overlap, the first to answer speaks for the turn
    thought = reading.thought
    goes_on = asked or (turn.read_as is ReadAs.MAYBE_ANSWER and turn.tools is not None)
    if turn.replied and not turn.actions and goes_on and not (thought or facts.thought):
        thought = facts.answer if turn.is_prose else None  # the thought had a call of its own
    if turn.phase is TurnPhase.AWAITING_REPLY:
        turn.phase = TurnPhase.REPLIED
    turn.replied_at, turn.reply_text, turn.failure = at, text, None
    turn.read_as, turn.standing = _first_impression(reply)
    if turn.read_as is ReadAs.PAUSED:
        said = dict.fromkeys(filter(None, (reading.thought, text.strip())))
        turn.paused_thoughts += said
        facts.outcome = "incomplete"  # unless the loop sends it back
        return
    facts.thought = facts.thought or thought or None
    facts.expects_thought |= reading.expects_thought
    facts.invented_observation |= reading.invented_observation
    if turn.stated_answer is None:
        facts.answer = reading.answer
    if not turn.stated_actions:
        _add_actions(turn, asked)
    if turn.is_cut_off:
        facts.outcome = "incomplete"
    elif any(action.asked_name is not None for action in turn.actions):
        facts.outcome = "action"
    elif is_partial and (reading.outcome != "final" or turn.is_prose):
        facts.outcome = "cancelled"
        turn.standing = Standing.GOES_ON if turn.answered else turn.standing
    else:
        facts.outcome = reading.outcome
    if turn.answered and turn.is_prose and _may_go_on_after_prose(turn, style, options):
        facts.outcome, turn.read_as, turn.standing = "unparsed", ReadAs.MAYBE_ANSWER, Standing.UNCONFIRMED


def on_choices(
    turn: Turn,
    choices: Sequence[ReadReply],
    at: int,
    style: LoopStyle,
    options: RunOptions,
    *,
    is_partial: bool,
) -> None:
    """Take a reply. Of several choices, one that acts is assumed, since it keeps the run open."""
    assumed = next((choice for choice in choices if choice.actions), choices[0])
    is_only_reply = not (turn.replied or turn.actions or is_partial)
    turn.choices, turn.choice = (choices, assumed) if len(choices) > 1 and is_only_reply else ((), None)
    on_reply(turn, assumed, at, style, options, is_partial=is_partial)


def on_choice_taken(turn: Turn, taken: ReadReply | None, style: LoopStyle, options: RunOptions) -> None:
    """The loop has shown which choice it took, if any. The turn is read again if it assumed another."""
    assumed = turn.choice
    if taken is None or assumed is None or taken is assumed or turn.refusal is not None:
        return
    if turn.stated_actions or any(action.ran or action.inferred_start for action in turn.actions):
        return
    turn.actions.clear()
    turn.choice, turn.read_as, turn.facts.invented_observation = taken, ReadAs.NO_REPLY, False
    if turn.facts.thought == assumed.reading.thought:
        turn.facts.thought = None
    on_reply(turn, taken, turn.replied_at, style, options, is_partial=False)


def _first_impression(reply: ReadReply) -> tuple[ReadAs, Standing]:
    if reply.stopped_short is not None:
        is_paused = reply.stopped_short is ReadAs.PAUSED
        return reply.stopped_short, Standing.GOES_ON if is_paused else Standing.UNCONFIRMED
    if reply.reading.outcome == "final":
        return ReadAs.ANSWER, Standing.ANSWERED
    if not reply.reading.tentative:
        return ReadAs.ACTION if reply.actions else ReadAs.UNREADABLE, Standing.GOES_ON
    if observations.ends_itself(reply.actions):
        return ReadAs.SELF_ENDING_CODE, Standing.UNCONFIRMED
    return ReadAs.MAYBE_ACTION if reply.actions else ReadAs.FRAGMENT, Standing.UNCONFIRMED


def _add_actions(turn: Turn, asked: list[Action]) -> None:
    asked = list(asked)
    # A loop may run a tool as soon as the stream has named it.
    for early in [action for action in turn.actions if action.asked_name is None and action.ran]:
        if (same := action_for(asked, early.name, early.input)) is not None:
            asked.remove(same)
            early.call_id, early.native, early.asked_name = same.call_id, same.native, same.name
    for action in asked:
        action.known = True if action.name == "code" and turn.tools is None else turn.knows(action.name)
    turn.actions += asked


def on_resume(turn: Turn, actions: list[Action]) -> None:
    """Give a turn the actions of a reply that an earlier run had."""
    turn.phase, turn.read_as, turn.facts.outcome = TurnPhase.REPLIED, ReadAs.ACTION, "action"
    turn.actions += actions


def _may_go_on_after_prose(turn: Turn, style: LoopStyle, options: RunOptions) -> bool:
    """Whether the loop wants its answers marked, or asked for a thought alone."""
    prompt, tools = turn.prompt, turn.tools
    if turn.explicit or prompt is None or options.checks_answers:
        return False
    if prompt.is_reused and ("final_answer" in tools.schemas if tools else "final_answer(" in prompt.raw):
        return True
    is_hinted = style.tool_choice == "barred" if tools else grammar.teaches_an_ending(prompt.raw)
    return is_hinted and not options.must_end_promptly  # most such loops do stop


def on_tool(turn: Turn | None, call: ToolStart) -> Action:
    """Give a call of a wrapped tool the action that asked for it, or a new one."""
    name, arguments = call.name, call.arguments
    action = None
    if turn is not None and call.is_action and not (grammar.is_finish(name) or _delivers_answer(turn, call)):
        action = action_for(turn.actions, name, arguments)
        if action is None:
            turn.actions.append(action := Action(name, arguments))
        _confirm(turn)
    action = action or Action(name, arguments)
    is_other_name = action.asked_name is not None and action.name.casefold() != name.casefold()
    passes_it_on = is_other_name and is_named_in(action, arguments)
    # A target is the operator's choice of what to wrap, and says nothing of what the action is called.
    keeps_name = passes_it_on or (action.asked_name is not None and call.tool.origin != IN_CODE)
    action.ran, action.is_paused, action.tool = True, False, call.tool
    action.name = action.name if keeps_name else name
    if passes_it_on or (keeps_name and is_other_name):
        action.known = action.known if action.native else action.known or None
    elif not call.tool.dispatcher:
        action.known = True
    elif turn is not None:
        action.known = turn.knows(name)
    if not (passes_it_on or _has_models_input(action, arguments)):
        # What really ran overrides what was parsed.
        if turn is not None and action.asked_name is not None:
            action.bad_arguments = action.bad_arguments or turn.argument_problem(action)
        action.input, action.written = arguments, None
    return action


def _delivers_answer(turn: Turn, call: ToolStart) -> bool:
    """Whether a target that every reply passes through is only being handed the answer."""
    is_target = call.tool.origin != IN_CODE
    return (
        is_target
        and turn.answered
        and not turn.actions
        and is_passed_whole(turn.facts.answer, call.arguments)
    )


def _has_models_input(action: Action, arguments: Any) -> bool:
    """Whether the tool got all that the model gave, whatever the loop has added."""
    given = action.input
    if given == arguments or (action.native and arguments == {}):
        return True
    if given is None or type(arguments) is not dict:
        return given is None and not arguments
    if type(given) is dict and given.keys() <= arguments.keys():
        return all(arguments[key] == value for key, value in given.items())
    return is_passed_whole(given, arguments)


def _confirm(turn: Turn) -> None:
    """The loop has acted on the reply, so it was not the answer that it might have been."""
    if turn.unconfirmed:
        turn.standing = Standing.GOES_ON


def on_next_request(
    turn: Turn, delta: Delta, style: LoopStyle, verdict: Verdict | None = None, *, is_fresh: bool
) -> bool:
    """Read what the loop's next request says of the turn. True if it only asks for the rest of the reply.

    `is_fresh` says that the request begins another conversation.
    """
    actions = turn.actions
    if verdict is Verdict.RAN:
        return False  # `on_result_in_prompt` has taken it
    if turn.read_as is ReadAs.PAUSED:
        return not is_fresh and _resume(turn)
    if turn.read_as is ReadAs.SELF_ENDING_CODE:
        turn.read_as = ReadAs.MAYBE_ACTION  # it did not end the run
    if any(action.native for action in actions) and observations.match_results(actions, delta):
        for action in actions:
            if action.approved is not None:
                on_note(turn, notes.Approval(action.approved, None))
        _confirm(turn)
        return False
    if turn.is_cut_off and any(action.native for action in actions):
        return False
    # Prose where a thought was asked for may still be continued by the next call.
    is_continued = verdict is Verdict.PASSED and turn.read_as is ReadAs.MAYBE_ANSWER
    if verdict is not None and not is_continued and not any(a.ran or a.inferred_start for a in actions):
        _overrule(turn, delta, style, verdict)
        return False
    if is_fresh and not actions and (turn.answered or turn.read_as is ReadAs.MAYBE_ANSWER):
        return False  # a critic may quote the answer, but is not sending it back
    found, marked = observations.text_observations(delta, turn.reply_text, acted=bool(actions))
    was_unconfirmed = turn.unconfirmed
    _confirm(turn)
    if not actions:
        if was_unconfirmed:
            return _after_unclear_reply(turn, delta, style, found, marked=marked)
        if found and (turn.facts.outcome == "unparsed" or (marked and turn.answered and turn.is_prose)):
            turn.facts.outcome, turn.facts.answer, turn.standing = "unparsed", None, Standing.GOES_ON
            turn.complaint = "\n".join(found)
        return False
    if was_unconfirmed:
        if not (marked or style.runs_code) and (not found or observations.is_person_speaking(found[0])):
            take_as_answer(turn)
            return False
        style.runs_code, turn.facts.answer = True, None
    observations.share([action for action in actions if action.shown is None], found)
    return False


def on_result_in_prompt(turn: Turn, result: str, style: LoopStyle) -> None:
    """The loop has shown the model its doubtful action again, with what came of it."""
    observations.share([action for action in turn.actions if action.shown is None], [result])
    turn.standing, turn.facts.answer, style.runs_code = Standing.GOES_ON, None, True


def _overrule(turn: Turn, delta: Delta, style: LoopStyle, verdict: Verdict) -> None:
    """The loop has shown that the reply was not its answer."""
    facts = turn.facts
    turn.actions.clear()
    turn.standing, answer, facts.answer = Standing.GOES_ON, facts.answer, None
    if verdict is Verdict.REJECTED:
        facts.outcome, style.rejects_prose = "unparsed", True
        turn.complaint = (
            "\n".join(observations.text_observations(delta, turn.reply_text, acted=True)[0]) or None
        )
        return
    facts.outcome = "thought"
    is_part_of_it = facts.thought is None or facts.thought in (answer or "")
    facts.thought = (answer or facts.thought) if is_part_of_it else f"{facts.thought}\n{answer or ''}".strip()


def _resume(turn: Turn) -> bool:
    """The loop has sent a paused reply back, so the turn awaits the rest. False if its time is over."""
    if turn.phase is not TurnPhase.REPLIED:
        return False
    turn.phase, turn.read_as, turn.facts.outcome = TurnPhase.AWAITING_REPLY, ReadAs.NO_REPLY, None
    return True


def _after_unclear_reply(
    turn: Turn, delta: Delta, style: LoopStyle, found: list[str], *, marked: bool
) -> bool:
    """Settle prose or a lone thought: it was the answer, is to be continued, or was sent back."""
    is_prose = turn.read_as is ReadAs.MAYBE_ANSWER
    if turn.is_cut_off and style.cue != "action":
        sent_back = [text for text in found if marked or observations.sends_back(text)]
        turn.complaint = "\n".join(sent_back) or None
    elif is_prose and observations.moves_on(delta, found, marked=marked):
        take_as_answer(turn)
    elif style.cue == "action" or not (found or (is_prose and turn.tools is None)):
        turn.continuations += 1
        return turn.continuations == 1
    else:
        turn.complaint = "\n".join(found) or None
        style.rejects_prose |= is_prose
    return False


def take_as_answer(turn: Turn) -> None:
    """Make an unclear reply the answer, and drop the actions that were read into it."""
    turn.actions.clear()
    if turn.is_cut_off:
        return  # the loop may take it for one, but it is no answer
    turn.answer_is_whole_reply = True
    turn.facts.outcome, turn.standing = "final", Standing.ANSWERED
    if turn.read_as is not ReadAs.MAYBE_ANSWER:
        turn.facts.thought = None  # it was a part of what is now the answer


def on_note(turn: Turn, note: notes.Note) -> None:
    """Take a fact that no request or reply shows. It overrides what was read from them."""
    match note:
        case notes.Thought(text):
            turn.facts.thought, turn.paused_thoughts = text, []
        case notes.StatedAction():
            _state_action(turn, note)
        case notes.Observation(text):
            _state_observation(turn, text)
        case notes.Answer(text):
            turn.stated_answer, turn.facts.answer, turn.standing = text, text, Standing.ANSWERED
        case notes.AgentState(before, after):
            turn.state_before, turn.state_after = before or turn.state_before, after or turn.state_after
        case notes.Approval():
            if turn.approval is None or turn.approval.approved:  # a denial stands
                turn.approval = note
        case notes.ModelName(name):
            turn.model = name
        case notes.UnseenCall(spent, model):
            turn.model = turn.model if model is None else model
            turn.totals.on_call(spent)
        case notes.ToolRefused(error, withholds_reply):
            turn.refusal = turn.refusal or error
            if withholds_reply:
                _confirm(turn)
                for action in turn.pending():  # the program never gets the reply, so none of them runs
                    action.error = type(error).__name__
        case notes.PolicyApplied(action, permissions, writes):
            action.permissions, action.writes = permissions, writes
            action.missing = tuple(sorted(permissions.missing))
        case notes.ActionAdmitted(action, guards):
            action.admitted_by = guards
        case notes.ToolDeclared(action, missing, unneeded, is_dispatcher):
            action.missing, action.unneeded = missing, unneeded
            action.known = action.known if is_dispatcher else True
        case notes.EarlierTool(permissions):
            turn.permissions = turn.permissions.joined(permissions)
        case notes.WorkInside(action):
            action.inferred_start = action.inferred_start or turn.replied_at


def _state_action(turn: Turn, note: notes.StatedAction) -> None:
    stated = turn.stated_actions
    same = next(
        (action for action in turn.actions if action.name == note.name and action not in stated), None
    )
    if not stated:
        turn.actions[:] = [action for action in turn.actions if action is same or action.ran or action.native]
    action = same or Action(note.name, asked_name=note.name, known=turn.knows(note.name))
    if note.input is not None:
        action.input, action.written = note.input, None
    if same is None:
        turn.actions.append(action)
    stated.append(action)
    _confirm(turn)
    if not turn.replied:
        turn.replied_at = note.at


def _state_observation(turn: Turn, text: str) -> None:
    actions = turn.stated_actions or turn.actions
    if not actions:
        turn.complaint = text
        return
    next((action for action in actions if action.observation is None), actions[-1]).observation = text
    _confirm(turn)
