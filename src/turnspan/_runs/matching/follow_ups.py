"""Telling the loop's next request from a person's next question, and from other work."""

from collections.abc import Iterable

from turnspan._model.records import Message, Request, text_of
from turnspan._read import grammar
from turnspan._turns.actions import Action, input_key
from turnspan._turns.guesses import side_calls
from turnspan._turns.guesses.observations import asks_for_the_rest, reports_failure, sends_back, starts_anew
from turnspan._turns.guesses.quotations import has_whole, share_quoted
from turnspan._turns.guesses.verdicts import is_next_stage
from turnspan._turns.history import asked_in, has_history, insertion, prompt_text, task_of
from turnspan._turns.prompts import SYSTEM_ROLES, system_of
from turnspan._turns.run_state import RunState
from turnspan._turns.states import ReadAs
from turnspan._turns.turn import Turn

_MOST_READ = 16  # messages at the start of a request, where a loop that compacts keeps its task
_LONGEST_PLACEHOLDER = 32  # such as "none yet", which the first notes replace


def is_follow_up(state: RunState, request: Request) -> bool:
    """Whether the run's last reply may have been an answer, and it is a person who follows it."""
    turn, messages = state.turn, state.history.messages
    if turn is None or turn.is_plain_tool_call or not request.items or state.verdict_on(request) is not None:
        return False
    if state.has_answered:
        return True
    if not turn.may_have_ended_run or turn.read_as is ReadAs.FRAGMENT:
        return False
    last = request.message(len(request.items) - 1)
    if last["role"] != "user":
        return False
    if state.trail.side_role == "user" and state.trail.side_reply.strip() == text_of(last).strip():
        return True
    if turn.read_as is ReadAs.CUT_OFF and asks_for_the_rest(text_of(last)):
        return False
    if not has_history(request):
        is_prose = turn.read_as in (ReadAs.MAYBE_ANSWER, ReadAs.CUT_OFF) and bool(messages)
        return is_prose and _grew_by_a_question(text_of(messages[-1]), text_of(last), turn.reply_text)
    if turn.read_as is ReadAs.SELF_ENDING_CODE:
        return not reports_failure(text_of(last))
    return starts_anew(turn.actions, text_of(last), runs_code=state.style.runs_code)


def _grew_by_a_question(before: str, after: str, reply: str) -> bool:
    added = insertion(before, after)[1].replace(reply.strip(), "", 1).strip()
    return bool(added) and not (grammar.has_labels(added) or sends_back(added))


def carries_on(state: RunState, request: Request) -> bool:
    """Whether a request that extends no run's history is this run's next all the same.

    It must come from the same function call as the run's other requests, and quote something of the run.
    """
    turn, trail = state.turn, state.trail
    if state.work_under_way or not trail.shares_a_call(request):
        return False
    if turn is None:
        is_reply_used = bool(trail.side_reply) and trail.side_reply.strip() in prompt_text(request)
        return not state.turn_count and (is_reply_used or side_calls.opens_as_simulated_user(request))
    if not turn.replied or turn.explicit:
        return False
    if state.verdict_on(request) is not None:
        return True
    if trail.is_staged:
        return not (state.has_answered and has_history(request)) and is_next_stage(
            turn.reply_text, request, state.history, state.prompts, trail
        )
    return not state.has_answered and _is_rebuilt(state, turn, request)


def _is_rebuilt(state: RunState, turn: Turn, request: Request) -> bool:
    """Whether the loop has replaced its history in mid-task, as with a summary."""
    trail, asked = state.trail, asked_in(request)
    if asked == trail.opening:
        return False  # the same opening again is another try, or another person's
    start = map(request.message, range(min(len(request.items), _MOST_READ)))
    texts = dict.fromkeys([system_of(request), *_texts_of(start), task_of(request)])
    text = "\n".join(texts)
    if share_quoted(trail.side_reply, text):
        return True
    may_have_ended = turn.may_have_ended_run and not (turn.actions and state.style.runs_code)
    if not request.path.has_site_of(trail.path):
        return False
    if turn.actions and _gained_argument(state, turn.actions[0], request):
        return True
    if may_have_ended:
        return False
    if turn.actions and _gained_action(state, turn.actions[0], set(texts)):
        return True
    keeps_task = bool(trail.opening) and all(has_whole(text, each.strip()) for each in trail.opening)
    return trail.requests > 1 and keeps_task


def _gained_argument(state: RunState, action: Action, request: Request) -> bool:
    """Whether the last prompt has had notes put into it, which quote one of the action's named arguments."""
    if type(action.input) is not dict or action.native or len(request.items) != len(state.history.messages):
        return False
    before, after = text_of(state.history.messages[-1]).strip(), task_of(request)
    added = insertion(before, after)[1]
    is_same_prompt = len(before) - (len(after) - len(added)) <= _LONGEST_PLACEHOLDER
    return is_same_prompt and any(share_quoted(value, added) for value in input_key(action.input))


def _gained_action(state: RunState, action: Action, texts: set[str]) -> bool:
    """Whether the texts have the action's name and values more often than the run's template had them."""
    system, said = state.prompts.system, [action.name, *input_key(action.input)]
    new = "\n".join(texts - {system, *_texts_of(state.history.messages[:_MOST_READ])})
    template = "\n".join({system, *map(str.strip, state.trail.opening)} - texts)
    return len(said) > 1 and all(new.count(piece) > template.count(piece) for piece in said)


def _texts_of(messages: Iterable[Message]) -> list[str]:
    return [text_of(message).strip() for message in messages if message["role"] not in SYSTEM_ROLES]
