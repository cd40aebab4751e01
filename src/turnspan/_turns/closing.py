"""Closing a turn: settling its outcome and its actions, now that nothing more will be learnt."""

from turnspan._checks.specs import wrapped_tools
from turnspan._read import grammar
from turnspan._read.failures.exceptions import TOOL_ERROR
from turnspan._read.failures.results import looks_failed, says_no_such_tool
from turnspan._text.messages import TURN_KINDS
from turnspan._turns.actions import Action
from turnspan._turns.guesses.endings import Departure, closing_action
from turnspan._turns.guesses.quotations import LONGEST_QUOTED
from turnspan._turns.guesses.trail import Trail
from turnspan._turns.prompts import PromptState
from turnspan._turns.states import ReadAs, Standing
from turnspan._turns.style import LoopStyle
from turnspan._turns.transitions import take_as_answer
from turnspan._turns.turn import Turn

_MOST_TOOLS_SOUGHT = 64


def settle_outcome(
    turn: Turn, style: LoopStyle, prompts: PromptState, trail: Trail, departure: Departure | None
) -> None:
    """Decide what the turn was. There is a `departure` only if it is the run's last."""
    facts, is_last = turn.facts, departure is not None
    returned = None if departure is None else departure.text
    was_returned = returned is not None and returned == (facts.answer or "").strip()
    if turn.is_cut_off:
        _settle_cut_off(turn)
    else:
        _settle_unconfirmed(turn, style, trail, was_returned=was_returned)
    if turn.paused_thoughts:
        facts.thought = "\n".join(filter(None, [*turn.paused_thoughts, facts.thought]))
    has_closing_tool = turn.tools is not None and bool(turn.tools.closing)
    turn.is_uncertain |= is_last and has_closing_tool and turn.answered and turn.is_prose and not was_returned
    has_run_a_tool = any(action.ran for action in turn.actions)
    is_answer = was_returned or not turn.is_prose or (departure is not None and departure.is_unseen)
    if has_run_a_tool and facts.outcome == "final" and is_last and is_answer:
        turn.actions.clear()  # the tool stored or sent the answer
    elif has_run_a_tool:
        style.runs_wrapped_tools = True
        style.has_dispatcher |= any(action.tool and action.tool.dispatcher for action in turn.actions)
        _prefer_what_ran(turn)
    if turn.read_as is ReadAs.SELF_ENDING_CODE and is_last and turn.actions and turn.interruption is None:
        turn.standing = Standing.GOES_ON if any(a.error for a in turn.actions) else Standing.ANSWERED
    _prefer_what_was_stated(turn, has_run_a_tool=has_run_a_tool)
    if departure is not None and facts.outcome == "action" and not (turn.interruption or turn.refusal):
        _settle_last_action(turn, style, prompts, trail, departure)
    if not turn.answered:
        turn.is_uncertain |= any(map(_is_only_read, turn.actions)) and not any(
            a.answered for a in turn.actions
        )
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
        turn.standing, turn.facts.answer = Standing.ANSWERED, None  # another prompt worded the answer


def _settle_cut_off(turn: Turn) -> None:
    """Keep only the actions that the loop took up. If one of those was whole, the turn acted after all."""
    turn.actions[:] = [
        action
        for action in turn.actions
        if action.ran
        or action.answered
        or action.inferred_start
        or action.observation is not None
        or action in turn.stated_actions
    ]
    if any(turn.argument_problem(action) is None for action in turn.actions):
        turn.facts.outcome = "action"


def _settle_unconfirmed(turn: Turn, style: LoopStyle, trail: Trail, *, was_returned: bool) -> None:
    """A reply that may have been the answer was one, if the loop did nothing more with it."""
    facts, is_prose = turn.facts, turn.read_as is ReadAs.MAYBE_ANSWER
    # A loop that rejects prose did not accept this one either, but ran out of turns.
    is_open = turn.unconfirmed and not (is_prose and style.rejects_prose)
    # Nor is code the answer of a loop that has run the like before.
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
    turn.actions[:] = [
        action
        for action in turn.actions
        if action.ran or action.native or action.inferred_start or action.observation is not None
    ]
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
            turn.actions.clear()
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
        if not action.ran and (action.observation is not None or action.inferred_start or action.answered):
            _infer_tool_call(turn, action, end)
    for action in turn.actions:
        action.tool = None
        if not action.ran:
            turn.permissions = turn.permissions.joined(action.permissions)


def _is_invented(turn: Turn, action: Action, style: LoopStyle, prompts: PromptState) -> bool:
    """Whether no such tool exists. With none on offer, only the loop or the wrapped tools can tell."""
    if action.observation is not None and says_no_such_tool(action.observation):
        return True
    if action.ran or turn.stated_actions or turn.answered:
        return False
    return style.runs_wrapped_tools or any(map(prompts.mentions, wrapped_tools.names()[:_MOST_TOOLS_SOUGHT]))


def _withhold_quotations(action: Action, allowed: frozenset[str]) -> None:
    action.name = action.label(allowed)
    # These name the keys of the value.
    action.bad_arguments = action.bad_arguments and "the arguments do not fit"
    action.bad_result = action.bad_result and "the result does not fit"


def _infer_tool_call(turn: Turn, action: Action, end: int) -> None:
    """An unwrapped tool is taken to run from the reply that asked for it to the request that answered."""
    action.inferred_start = start = action.inferred_start or turn.replied_at
    action.inferred_end, action.seconds = end, max(end - start, 0) / 1e9
    turn.last_child_end = max(turn.last_child_end, start, end)
    if action.error is None and (action.known is False or looks_failed(action.observation)):
        action.error = TOOL_ERROR
