"""How one turn changes: on a reply, a tool call, the next request or a note, and as it closes."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from turnspan._model.records import parts_of
from turnspan._read import grammar
from turnspan._read.failures.exceptions import TOOL_ERROR
from turnspan._read.failures.results import looks_failed, says_no_such_tool
from turnspan._text.messages import TURN_KINDS
from turnspan._turns import notes
from turnspan._turns.actions import (
    Action,
    action_for,
    is_named_in,
    is_passed_whole,
    match_results,
    native_action,
)
from turnspan._turns.guesses import observations
from turnspan._turns.guesses.endings import Departure, closing_action, may_go_on_after_prose
from turnspan._turns.guesses.verdicts import Verdict
from turnspan._turns.history import LONGEST_QUOTED, Delta, Trail, reply_group
from turnspan._turns.inputs import EarlierCall, ReadReply, RunOptions, ToolStart
from turnspan._turns.prompts import PromptState
from turnspan._turns.states import ReadAs, Standing, TurnPhase
from turnspan._turns.turn import LoopStyle, Turn

_MOST_TOOLS_SOUGHT = 64


def on_reply(
    turn: Turn, reply: ReadReply, at: int, style: LoopStyle, options: RunOptions, *, is_partial: bool
) -> None:
    """Take the thought, actions or answer of a reply."""
    facts, text, reading, asked = turn.facts, reply.text, reply.reading, reply.actions
    if turn.replied and not (asked or turn.explicit or turn.continuations):
        return  # when calls overlap, the first reply is the turn's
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
    if turn.answered and turn.is_prose and may_go_on_after_prose(turn, style, options):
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
    turn.drop_actions()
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
        if (same := action_for(asked, early.name, early.input, turn.wrapped_tools)) is not None:
            asked.remove(same)
            early.call_id, early.native, early.asked_name = same.call_id, same.native, same.name
    for action in asked:
        action.known = True if action.name == "code" and turn.tools is None else turn.knows(action.name)
    turn.actions += asked
    turn.on_actions_changed()


def on_resume(turn: Turn, actions: list[Action], earlier: Sequence[EarlierCall]) -> None:
    """Give a new turn the actions of an earlier run's reply, with the calls already made for them."""
    turn.phase, turn.read_as, turn.facts.outcome = TurnPhase.REPLIED, ReadAs.ACTION, "action"
    turn.actions += actions
    for asked, done, permissions in earlier:
        done.call_id, done.native, done.asked_name = asked.call_id, True, asked.name
        done.known, done.missing, done.unneeded = True, tuple(sorted(permissions.missing)), ()
        turn.actions[actions.index(asked)] = done
        turn.permissions = turn.permissions.joined(permissions)


def on_tool(turn: Turn | None, call: ToolStart) -> Action:
    """Give a call of a wrapped tool the action that asked for it, or a new one."""
    name, arguments = call.name, call.arguments
    action = None
    if turn is not None and call.is_action and not (grammar.is_finish(name) or _delivers_answer(turn, call)):
        action = next(turn.waiting.having("id", call.call_id), None) if call.call_id else None
        action = action or _tried_again(turn, call)
        action = action or turn.waiting.for_call(name, arguments, turn.wrapped_tools, call.running_functions)
        if action is None:
            turn.actions.append(action := Action(name, arguments))
        _confirm(turn)
    action = action or Action(name, arguments)
    action.call_id = action.call_id or call.call_id
    is_other_name = action.asked_name is not None and action.name.casefold() != name.casefold()
    passes_it_on = is_other_name and is_named_in(action, arguments)
    # A function wrapped by `--tool` need not be named after the action, so the model's name is kept.
    keeps_name = passes_it_on or (action.asked_name is not None and call.is_target)
    action.ran, action.is_paused, action.is_dispatched = True, False, call.is_dispatcher
    action.name = action.name if keeps_name else name
    if passes_it_on or (keeps_name and is_other_name):
        action.known = action.known if action.native else action.known or None
    elif not call.is_dispatcher:
        action.known = True
    elif turn is not None:
        action.known = turn.knows(name)
    if not (passes_it_on or _has_models_input(action, arguments)):
        # What really ran overrides what was parsed.
        if turn is not None and action.asked_name is not None:
            action.bad_arguments = action.bad_arguments or turn.argument_problem(action)
        action.input, action.written = arguments, None
    if call.name_on_server is not None:
        # Only a name that the model gave can be an invented one.
        action.name, given = call.name_on_server, action.asked_name
        action.known = True if turn is None or given is None else turn.knows(given)
    return action


def _tried_again(turn: Turn, call: ToolStart) -> Action | None:
    """The action that a framework tries once more. It is a copy, as the earlier try's span needs its own."""
    for at, action in enumerate(turn.actions if call.call_id else ()):
        is_same = (action.call_id, action.name) == (call.call_id, call.name)
        if is_same and action.seconds is not None and _has_models_input(action, call.arguments):
            turn.actions[at] = replace(action, observation=None, error=None, seconds=None)
            return turn.actions[at]
    return None


def _delivers_answer(turn: Turn, call: ToolStart) -> bool:
    """Whether a function wrapped by `--tool`, which sees every reply, is only being handed the answer."""
    return (
        call.is_target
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
    if verdict is Verdict.REJECTED and turn.answered_by_call and _fail_answering_call(turn, delta):
        return False
    calls = [action for action in actions if action.native]
    if calls and match_results(calls, delta):
        for action in actions:
            if action.approved is not None:
                on_note(turn, notes.Approval(action.approved, None))
        _confirm(turn)
        return False
    if turn.is_cut_off and calls:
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
    observations.share([a for a in actions if a.shown is None and not (a.native and a.ran)], found)
    return False


def _fail_answering_call(turn: Turn, delta: Delta) -> bool:
    """The loop has sent back a call such as `final_result`, so that is an action which failed."""
    start, end = reply_group(delta.new)
    calls = [
        native_action(call) for message in delta.new[start:end] for call in parts_of(message, "tool_call")
    ]
    if not (calls and match_results(calls, delta)):
        return False
    for action in calls:
        action.error = TOOL_ERROR
    _add_actions(turn, calls)
    turn.read_as, turn.standing = ReadAs.ACTION, Standing.GOES_ON
    turn.facts.outcome, turn.facts.answer = "action", None
    return True


def on_result_in_prompt(turn: Turn, result: str, style: LoopStyle) -> None:
    """The loop has shown the model its doubtful action again, with what came of it."""
    observations.share([action for action in turn.actions if action.shown is None], [result])
    turn.standing, turn.facts.answer, style.runs_code = Standing.GOES_ON, None, True


def _overrule(turn: Turn, delta: Delta, style: LoopStyle, verdict: Verdict) -> None:
    """The loop has shown that the reply was not its answer."""
    facts = turn.facts
    turn.drop_actions()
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
    turn.drop_actions()
    if turn.is_cut_off:
        return  # a reply that was cut off is no answer, even if the loop uses it as one
    turn.answer_is_whole_reply = True
    turn.facts.outcome, turn.standing = "final", Standing.ANSWERED
    if turn.read_as is not ReadAs.MAYBE_ANSWER:
        turn.facts.thought = None  # the answer includes it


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
            turn.totals = turn.totals.plus(spent)
        case notes.ToolRefused(refusal, withholds_reply):
            turn.refusal = turn.refusal or refusal
            if withholds_reply:
                _confirm(turn)
                for action in turn.pending():  # the program never gets the reply, so none of them runs
                    action.error = refusal.type
        case notes.PolicyApplied(action, permissions, writes):
            action.permissions, action.writes = permissions, writes
            action.missing = tuple(sorted(permissions.missing))
        case notes.ToolDeclared(action, missing, unneeded, is_dispatcher):
            action.missing, action.unneeded = missing, unneeded
            action.known = action.known if is_dispatcher else True
        case notes.Unparsed():
            turn.drop_actions()
            turn.read_as, turn.standing = ReadAs.UNREADABLE, Standing.GOES_ON
            turn.facts.outcome, turn.facts.answer = "unparsed", None
        case notes.WorkInside(action):
            action.inferred_start = action.inferred_start or turn.replied_at


def _state_action(turn: Turn, note: notes.StatedAction) -> None:
    stated = turn.stated_actions
    same = next(
        (action for action in turn.actions if action.name == note.name and action not in stated), None
    )
    if not stated:
        turn.drop_actions(action for action in turn.actions if action is same or action.ran or action.native)
    action = same or Action(note.name, asked_name=note.name, known=turn.knows(note.name))
    if note.input is not None:
        action.input, action.written = note.input, None
    if same is None:
        turn.actions.append(action)
    stated.append(action)
    turn.on_actions_changed()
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


def settle_outcome(
    turn: Turn, style: LoopStyle, prompts: PromptState, trail: Trail, departure: Departure | None
) -> None:
    """Decide what the turn was. There is a `departure` only if it is the run's last."""
    facts, is_last = turn.facts, departure is not None
    returned = None if departure is None else departure.text
    was_returned = returned is not None and returned == (facts.answer or "").strip()
    if turn.is_cut_off:
        _settle_cut_off(turn)
    elif turn.read_as is not ReadAs.ACTION:
        _settle_unconfirmed(turn, style, trail, was_returned=was_returned)
    if turn.paused_thoughts:
        facts.thought = "\n".join(filter(None, [*turn.paused_thoughts, facts.thought]))
    has_closing_tool = turn.tools is not None and bool(turn.tools.closing)
    turn.is_uncertain |= is_last and has_closing_tool and turn.answered and turn.is_prose and not was_returned
    has_run_a_tool = any(action.ran for action in turn.actions)
    is_answer = departure is not None and (was_returned or not turn.is_prose or departure.is_unseen)
    if has_run_a_tool and facts.outcome == "final" and is_answer:
        turn.drop_actions()  # the tool stored or sent the answer
    elif has_run_a_tool:
        style.runs_wrapped_tools = True
        style.has_dispatcher |= any(action.is_dispatched for action in turn.actions)
        _prefer_what_ran(turn)
    if turn.read_as is ReadAs.SELF_ENDING_CODE and is_last and turn.actions and turn.interruption is None:
        turn.standing = Standing.GOES_ON if any(a.error for a in turn.actions) else Standing.ANSWERED
    if turn.stated_actions or turn.stated_answer is not None:
        _prefer_what_was_stated(turn, has_run_a_tool=has_run_a_tool)
    if departure is not None and facts.outcome == "action" and not (turn.interruption or turn.refusal):
        _settle_last_action(turn, style, prompts, trail, departure)
    if not turn.answered:
        turn.is_uncertain |= any(map(_is_only_read, turn.actions))
        turn.standing, facts.answer = Standing.GOES_ON, None
    if turn.refusal is not None:
        facts.outcome = "blocked"
    elif turn.interruption is not None:
        facts.outcome = turn.interruption.outcome
    elif any(action.is_paused for action in turn.actions):
        facts.outcome = "paused"


def _is_only_read(action: Action) -> bool:
    """Whether the action was read out of text, and the loop has shown no sign of running it."""
    is_confirmed = action.ran or action.inferred_start or action.observation is not None
    return not (action.native or is_confirmed) and action.asked_name is not None


def _settle_last_action(
    turn: Turn, style: LoopStyle, prompts: PromptState, trail: Trail, departure: Departure
) -> None:
    """A loop that stopped after an action had finished, if that action is how it ends."""
    if turn.answered:
        return
    if (action := closing_action(turn, prompts, trail, style, departure)) is not None:
        turn.standing, turn.facts.answer = Standing.ANSWERED, grammar.closing_answer(action.input)
        if action.signal is not None:
            action.error = None
    elif trail.side_reply and trail.side_reply.strip() == (departure.text or "")[:LONGEST_QUOTED]:
        turn.standing, turn.facts.answer = Standing.ANSWERED, None  # a side call wrote the answer


def _settle_cut_off(turn: Turn) -> None:
    """Keep only the actions that the loop took up. If one of those was whole, the turn acted after all."""
    turn.drop_actions(
        action
        for action in turn.actions
        if action.ran
        or action.inferred_start
        or action.observation is not None
        or action in turn.stated_actions
    )
    if any(turn.argument_problem(action) is None for action in turn.actions):
        turn.facts.outcome = "action"


def _settle_unconfirmed(turn: Turn, style: LoopStyle, trail: Trail, *, was_returned: bool) -> None:
    """A reply that may have been the answer was one, if the loop did nothing more with it."""
    facts, is_prose = turn.facts, turn.read_as is ReadAs.MAYBE_ANSWER
    # If the loop has rejected prose before, it stopped here only because it ran out of turns.
    is_open = turn.unconfirmed and not (is_prose and style.rejects_prose)
    # Code is no answer either, if the loop has run code before.
    name = turn.actions[0].name if turn.actions and turn.read_as is ReadAs.MAYBE_ACTION else None
    is_run = name in trail.answered_tools or (name is not None and grammar.is_closing_tool(name))
    is_open = is_open and (was_returned or not is_run or name == "submit")
    if is_open and facts.answer is not None and not any(a.inferred_start for a in turn.actions):
        turn.is_uncertain = not (was_returned or turn.read_as is ReadAs.SELF_ENDING_CODE)
        thought = facts.thought if is_prose or facts.answer != turn.reply_text.strip() else None
        take_as_answer(turn)
        facts.thought = thought
    elif is_prose and was_returned:
        facts.outcome, turn.standing = "final", Standing.ANSWERED


def _prefer_what_ran(turn: Turn) -> None:
    """A wrapped tool ran, so the turn acted, and any other action read out of its text was a misreading."""
    facts = turn.facts
    turn.drop_actions(
        action
        for action in turn.actions
        if action.ran or action.native or action.inferred_start or action.observation is not None
    )
    if facts.outcome != "action":
        facts.thought = facts.thought or (facts.answer if turn.is_prose else None)
        facts.outcome = "action" if turn.failure is None else facts.outcome
        turn.standing = Standing.GOES_ON


def _prefer_what_was_stated(turn: Turn, *, has_run_a_tool: bool) -> None:
    facts = turn.facts
    if turn.stated_actions and facts.outcome not in ("error", "cancelled"):
        facts.outcome, turn.standing = "action", Standing.GOES_ON
    if turn.stated_answer is not None:
        turn.standing = Standing.ANSWERED
        if not (has_run_a_tool or turn.stated_actions):
            turn.drop_actions()
            facts.outcome = "final"


def settle_actions(
    turn: Turn, end: int, style: LoopStyle, prompts: PromptState, content: frozenset[str]
) -> None:
    """Decide of each action whether its tool exists, its arguments fit, and an unwrapped tool ran for it."""
    for action in turn.actions:
        if action.known is None and _is_invented(turn, action, style, prompts):
            action.known = False
        if action.bad_arguments is None and action.asked_name is not None and action.known is not False:
            is_overridden = action.ran and action.written is None and action.native
            action.bad_arguments = None if is_overridden else turn.argument_problem(action)
        if not content >= TURN_KINDS:
            _withhold_quotations(action, content)
        if not action.ran and (action.observation is not None or action.inferred_start):
            _infer_tool_call(turn, action, end)
        if not action.ran:
            turn.permissions = turn.permissions.joined(action.permissions)


def _is_invented(turn: Turn, action: Action, style: LoopStyle, prompts: PromptState) -> bool:
    """Whether the tool does not exist, for a request that lists no tools to check its name against."""
    if action.observation is not None and says_no_such_tool(action.observation):
        return True
    if action.ran or turn.stated_actions or turn.answered:
        return False
    return style.runs_wrapped_tools or any(
        map(prompts.mentions, islice(turn.wrapped_tools, _MOST_TOOLS_SOUGHT))
    )


def _withhold_quotations(action: Action, allowed: frozenset[str]) -> None:
    action.name = action.label(allowed)
    # The detailed reasons would quote keys of the input or the result.
    action.bad_arguments = action.bad_arguments and "the arguments do not fit"
    action.bad_result = action.bad_result and "the result does not fit"


def _infer_tool_call(turn: Turn, action: Action, end: int) -> None:
    """An unwrapped tool ran at some time between the reply and the next request, so it has no `seconds`."""
    action.inferred_start = start = action.inferred_start or turn.replied_at
    action.inferred_end = end
    turn.last_child_end = max(turn.last_child_end, start, end)
    if action.error is None and (action.known is False or looks_failed(action.observation)):
        action.error = TOOL_ERROR
