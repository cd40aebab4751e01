"""What the loop's next request does with a reply that may have been the answer."""

import re
from collections.abc import Sequence
from enum import Enum, auto
from itertools import pairwise

from turnspan._model.records import Message, Request, text_of
from turnspan._read import grammar
from turnspan._turns.guesses import observations
from turnspan._turns.guesses.quotations import after_quotation, share_quoted
from turnspan._turns.history import (
    History,
    Trail,
    asked_in,
    has_history,
    insertion,
    last_reply,
    prompt_text,
    task_of,
)
from turnspan._turns.prompts import SYSTEM_ROLES, PromptState, system_of
from turnspan._turns.states import ReadAs
from turnspan._turns.turn import Turn

_DEMANDS_A_CALL = re.compile(
    r"\b(?:tool|function)[ _-]?(?:calls?|use)\b"
    r"|\b(?:use|call|using|calling) (?:an?|any|one of the|the) (?:\S+ )?"
    r"(?:tool|function)s?\b|\bno (?:tool|function|action|command|code)\b|\bexactly one\b",
    re.IGNORECASE,
)
_SPEAKER = re.compile(r"^\W{0,3}(?:user|human|customer|q|question|you|用户)\W{0,3}[:：]", re.I | re.MULTILINE)
_SHORTEST_REPEAT = 24  # people repeat short messages, so only long repeats are the loop's
_MESSAGES_SEARCHED = 32  # how far back a repeated message is looked for
_MOST_ADDED_TO_A_QUOTATION = 24


class Verdict(Enum):
    """What a request shows a reply to have been, if not an answer."""

    PASSED = auto()  # the loop asks again and says nothing
    URGED_ON = auto()  # it answers with its usual reminder, or with a critic's comment
    REJECTED = auto()  # it complains, or drops the reply
    RAN = auto()  # it quotes the action, in a prompt that it has rebuilt, with the result
    QUOTED = auto()  # it builds the next stage's prompt round the reply


def can_act(prompts: PromptState, trail: Trail) -> bool:
    """Whether the run's conversation is one in which the model can act."""
    return bool(prompts.tools or trail.answered_tools) or grammar.teaches_a_loop(prompts.teaching)


def verdict_on(
    turn: Turn, request: Request, history: History, prompts: PromptState, trail: Trail
) -> Verdict | None:
    """None if the request accepts the reply as it was read. Ask before `history` takes the request."""
    if _is_sent_back_unread(turn, request, history):
        return Verdict.REJECTED
    may_be_answer = turn.answered or (turn.unconfirmed and not turn.is_cut_off)
    if not (may_be_answer and request.items and history.messages) or turn.explicit or turn.stated_answer:
        return None
    if turn.answered_by_call and _ends_in_a_result(request):
        return Verdict.REJECTED  # the answer was a tool call, and no person has spoken since its result
    if result_beside_quotation(turn, request) is not None:
        return Verdict.RAN
    if request.chained or (history.is_outgrown_by(request) and not _starts_afresh(request, history)):
        return _in_same_conversation(turn, request, history, prompts, trail)
    if len(request.items) == len(history.messages) and not history.is_edited_in(request):
        return Verdict.REJECTED if turn.is_prose and trail.answered_tools else None
    if has_history(request) and _echoes(request, turn):
        return _in_same_conversation(turn, request, history, prompts, trail)  # its history is trimmed
    return _in_new_prompt(turn, request, history, prompts, trail)


def _ends_in_a_result(request: Request) -> bool:
    parts = request.message(len(request.items) - 1)["parts"]
    return bool(parts) and parts[-1]["type"] == "tool_call_response"


def _is_sent_back_unread(turn: Turn, request: Request, history: History) -> bool:
    """Whether the loop has dropped a reply that we read as an action, and says that it could not read it."""
    if not turn.actions or turn.explicit or any(action.native or action.ran for action in turn.actions):
        return False
    is_dropped = len(request.items) == len(history.messages) + 1 and not request.chained
    return is_dropped and observations.complains_of_form(task_of(request))


def result_beside_quotation(turn: Turn, request: Request) -> str | None:
    """The labelled result that follows the loop's own copy of a doubtful action, such as a block of code."""
    given = turn.actions[0].input if turn.actions else None
    if type(given) is not str or not given.strip() or _echoes(request, turn):
        return None
    for text in reversed(asked_in(request)):
        if given.strip() in text:
            return grammar.labelled_result(after_quotation(given, text))
    return None


def _starts_afresh(request: Request, history: History) -> bool:
    return not has_history(request) and history.is_edited_in(request)


def _echoes(request: Request, turn: Turn) -> bool:
    start, end = last_reply(request)
    said = turn.reply_text.strip()[:64]
    return bool(said) and any(said in text_of(request.message(at)) for at in range(start, end))


def _in_same_conversation(
    turn: Turn, request: Request, history: History, prompts: PromptState, trail: Trail
) -> Verdict | None:
    last = request.message(len(request.items) - 1)
    text = text_of(last)
    if trail.side_role == "critic" and share_quoted(trail.side_reply, text):
        return Verdict.URGED_ON
    if trail.side_role == "user" and trail.side_reply.strip() in text:
        return None
    if turn.actions:
        return Verdict.REJECTED if observations.complains_of_form(text) else None
    if not turn.is_prose:
        return Verdict.REJECTED if turn.answered and observations.faults_the_form(text) else None
    if last["role"] == "assistant":
        return Verdict.PASSED
    is_acting, is_question = can_act(prompts, trail), text.rstrip().endswith(("?", "？"))
    if observations.is_complaint(text):
        return Verdict.REJECTED
    if last["role"] in SYSTEM_ROLES:
        before = request.message(len(request.items) - 2) if len(request.items) > 1 else last
        return Verdict.URGED_ON if before["role"] == "assistant" else None
    if _is_loops_reminder(text, history.messages):
        return Verdict.URGED_ON
    if is_question or not is_acting:
        return None
    is_dropped = not request.chained and last_reply(request)[1] <= len(history.messages)
    is_dropped = is_dropped and bool(trail.answered_tools) and not _echoes(request, turn)
    if is_dropped or _DEMANDS_A_CALL.search(text, 0, 400):
        return Verdict.REJECTED
    if share_quoted(turn.reply_text, text) >= 0.5:
        return Verdict.URGED_ON  # a person would not quote most of the reply
    if observations.is_person_speaking(text) and not observations.asks_for_the_rest(text):
        return None
    if prompts.tools and prompts.tools.closing:
        return Verdict.REJECTED  # the loop has its own way to end
    return Verdict.URGED_ON if trail.has_refused_prose else None


def _is_loops_reminder(text: str, messages: Sequence[Message]) -> bool:
    """Whether the loop has sent this before, at a point where no person would have spoken."""
    recent = messages[-_MESSAGES_SEARCHED:]
    return len(text) >= _SHORTEST_REPEAT and any(
        message["role"] == "user" and before["role"] in ("tool", "user") and text_of(message) == text
        for before, message in pairwise(recent)
    )


def _in_new_prompt(
    turn: Turn, request: Request, history: History, prompts: PromptState, trail: Trail
) -> Verdict | None:
    reply, last = turn.reply_text, text_of(request.message(len(request.items) - 1))
    if history.resembles(request):
        _, added, is_grown = insertion(text_of(history.messages[-1]), last)
        rest = added.replace(reply.strip(), "", 1).strip()
        if is_grown and rest and observations.is_complaint(rest):
            return Verdict.REJECTED if turn.is_prose and not turn.actions else None
        if is_grown and not trail.is_staged and trail.side_role != "critic":
            return None  # a scratchpad, or a chat in one text
    has_ended_a_loop = can_act(prompts, trail) or not (turn.is_prose or turn.read_as is ReadAs.MAYBE_ACTION)
    is_answer = turn.answered or turn.read_as is ReadAs.SELF_ENDING_CODE
    if has_ended_a_loop and not trail.is_staged and (is_answer or history.resembles(request)):
        return None
    return Verdict.QUOTED if is_next_stage(reply, request, history, prompts, trail) else None


def _sent_before(history: History, prompts: PromptState) -> str:
    """The system prompt and the latest messages of the loop's previous request."""
    return "\n".join([prompts.system, *map(text_of, history.messages[-4:])])


def is_next_stage(reply: str, request: Request, history: History, prompts: PromptState, trail: Trail) -> bool:
    """Whether a new prompt quotes what earlier stages said, and is not the next question of a chat."""
    text = f"{system_of(request)}\n{prompt_text(request)}"
    if _SPEAKER.match(after_quotation(reply, text).lstrip()):
        return False
    if trail.side_role == "critic" and share_quoted(trail.side_reply, text):
        return True
    share = share_quoted(reply, text, _sent_before(history, prompts))
    if trail.stage_replies is not None:
        opening = "\n".join(trail.opening)
        return bool(share) or any(share_quoted(r, text, opening) for r in (trail.plan, *trail.stage_replies))
    if request.path.calls and not request.path.has_site_of(trail.path):
        return share > 0
    if not history.resembles(request) or system_of(request) != prompts.system:
        return share >= 0.5
    # It has the same call site and template. A batch or a chat would add more than the reply to that.
    added = insertion(text_of(history.messages[-1]), text_of(request.message(len(request.items) - 1)))[1]
    return share >= 0.5 and len(added) <= len(reply) + _MOST_ADDED_TO_A_QUOTATION
