"""Telling a person's next question from the loop's next step."""

from turnspan import _grammar as grammar
from turnspan._loop.machine.history import insertion
from turnspan._loop.machine.observations import asks_for_the_rest, reports_failure, sends_back, starts_anew
from turnspan._loop.machine.requests import has_history
from turnspan._loop.machine.run import RunState
from turnspan._loop.machine.states import ReadAs
from turnspan._model.records import Request, text_of


def is_follow_up(state: RunState, request: Request) -> bool:
    """Whether the run's last reply may have been an answer, and it is a person who follows it."""
    turn, messages = state.turn, state.history.messages
    if turn is None or not (request.items and turn.may_have_ended_run) or turn.read_as is ReadAs.FRAGMENT:
        return False
    last = request.message(len(request.items) - 1)
    if last["role"] != "user":
        return False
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
