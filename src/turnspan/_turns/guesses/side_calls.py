"""Telling a call that stands beside the loop, such as a critic's, from one of the loop's own."""

from turnspan._model.records import Request, parts_of, text_of
from turnspan._read import grammar
from turnspan._read.grammar import SideRole
from turnspan._turns.actions import input_key
from turnspan._turns.guesses.quotations import share_quoted
from turnspan._turns.guesses.verdicts import can_act
from turnspan._turns.history import History, Trail, has_history, prompt_text, task_of
from turnspan._turns.prompts import PromptState, system_of
from turnspan._turns.turn import Turn

MOST_IN_A_TURN = 4  # any further ones are taken for turns, so that `max_turns` limits them


def role_of(request: Request) -> SideRole | None:
    """The role that the request's system prompt names. With none, its task may ask for a summary."""
    if system := system_of(request):
        return grammar.side_role(system)
    return "summariser" if grammar.side_role(task_of(request)) == "summariser" else None


def opens_as_simulated_user(request: Request) -> bool:
    """Whether a run's first call only makes up the message that the agent will be given."""
    return not (request.tools or has_history(request)) and role_of(request) == "user"


def is_side_call(
    turn: Turn, request: Request, history: History, prompts: PromptState, trail: Trail, is_inside: bool
) -> bool:
    """Whether a request that offers no tools belongs to another conversation, which is about this one.

    `is_inside` says that it was made inside the run's `@agent`.
    """
    if turn.explicit or turn.side_requests >= MOST_IN_A_TURN:
        return False
    if not (turn.replied and _is_other_conversation(request, history, prompts)):
        return False
    role, awaits_results = role_of(request), turn.awaits_results
    # A loop with no system prompt and no tools may simply build a new prompt at each step.
    may_be_the_loops = not (prompts.system or prompts.tools or system_of(request))
    if role is None and (
        may_be_the_loops or _has_our_opening(request, history) or looks_like_agent_request(request)
    ):
        return False
    if awaits_results:
        # After only one reply, this may as well be a pipeline's second step, which writes the answer.
        is_beside = role is not None or trail.requests > 1
        is_ours = is_inside or (role is not None and trail.requests > 1)
        return is_beside and (is_ours or _is_about(turn, request, history, trail))
    is_conversation = can_act(prompts, trail) and not trail.is_staged
    if role == "summariser":
        is_conversation = is_conversation or any(m["role"] == "assistant" for m in history.messages[-4:])
    return (is_conversation or role in ("user", "critic")) and _is_about(turn, request, history, trail)


def lacks_system_prompt(request: Request, history: History, prompts: PromptState) -> bool:
    """Whether a request neither has the loop's system prompt nor looks like its last request rebuilt."""
    return not history.resembles(request) and _is_other_conversation(request, history, prompts)


def _is_other_conversation(request: Request, history: History, prompts: PromptState) -> bool:
    ours, theirs = prompts.system, system_of(request)
    if ours or theirs:
        return not (ours and theirs.startswith(ours[: len(ours) // 2]))
    return not (has_history(request) or history.resembles(request))


def _has_our_opening(request: Request, history: History) -> bool:
    """Whether it carries the run's own history on under another prompt, as after a hand-off."""
    first = next((message for message in history.messages[:4] if message["role"] == "user"), None)
    return has_history(request) and any(
        request.message(at) == first for at in range(min(len(request.items), 4))
    )


def _is_about(turn: Turn, request: Request, history: History, trail: Trail) -> bool:
    """Whether the request quotes the run's task, its latest reply or calls, or its latest results."""
    text, latest = prompt_text(request), history.messages[-2:]
    if turn.reply_text.strip() == task_of(request) != "":
        return True
    results = [str(part["response"]) for m in latest for part in parts_of(m, "tool_call_response")]
    arguments = [value for action in turn.actions[:4] for value in input_key(action.input)]
    sources = [turn.reply_text, *trail.opening[-1:], *map(text_of, latest[1:]), *results[:4], *arguments[:8]]
    return any(share_quoted(source, text) for source in sources)


def looks_like_agent_request(request: Request) -> bool:
    """Whether a fresh conversation can act: it offers tools, or its prompt teaches a text loop."""
    return bool(request.tools) or grammar.teaches_a_loop(f"{request.instructions}\n{prompt_text(request)}")
