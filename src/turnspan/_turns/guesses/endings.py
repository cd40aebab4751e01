"""Whether a loop has finished: when it stops after an action, and when the model replies in prose."""

from typing import Any, NamedTuple

from turnspan._read import grammar
from turnspan._turns.actions import Action
from turnspan._turns.history import Trail
from turnspan._turns.inputs import RunOptions
from turnspan._turns.prompts import PromptState
from turnspan._turns.turn import LoopStyle, Turn


class Departure(NamedTuple):
    """How the program left a run, as far as a wrapper saw."""

    result: Any = None  # what the agent returned, in JSON types
    is_unseen: bool = False  # the run is inferred, so no wrapper saw it end
    raised: bool = False  # it left by an exception, even one that is only control flow
    signals_success: bool = False  # the name of that exception says that it had finished
    stopped_reading: bool = False  # the agent is a generator, and its caller closed it

    @property
    def text(self) -> str | None:
        """What the agent returned, if that is text."""
        return self.result.strip() if type(self.result) is str else None


def closing_action(
    turn: Turn, prompts: PromptState, trail: Trail, style: LoopStyle, departure: Departure
) -> Action | None:
    """The action by which the loop ended in success, given that no request followed this turn."""
    for action in reversed(turn.actions):
        has_failed = (action.error and action.signal is None) or grammar.admits_failure(action.input)
        if not (has_failed or action.is_paused) and _closes(turn, action, prompts, trail, style, departure):
            return action
    return None


def _closes(
    turn: Turn, action: Action, prompts: PromptState, trail: Trail, style: LoopStyle, departure: Departure
) -> bool:
    if action.signal is not None and (action.signal.is_named_success or _was_returned(action, departure)):
        return True
    if departure.signals_success or grammar.holds_sentinel(action.input, prompts.teaching):
        return True
    closing = () if turn.tools is None else turn.tools.closing
    if action.name in closing or grammar.is_closing_tool(action.name):
        return True
    if grammar.is_closing_command(action.name, action.input):
        return True
    if action.name in trail.answered_tools or action.error:
        return False  # the loop has gone on after this tool before, so this time it ran out of steps
    return (action.native and style.tool_choice == "forced") or _was_returned(action, departure)


def _was_returned(action: Action, departure: Departure) -> bool:
    """Whether the agent's result is the action's input, one of its arguments, or its tool's result."""
    if departure.result in (None, "", False, True, [], {}):
        return False
    given = list(action.input.values()) if type(action.input) is dict else []
    return departure.result in [action.input, *given, *([action.result] if action.ran else [])]


def may_go_on_after_prose(turn: Turn, style: LoopStyle, options: RunOptions) -> bool:
    """Whether prose may not be the answer: the loop wants answers marked, or asked only for a thought."""
    prompt, tools = turn.prompt, turn.tools
    if turn.explicit or prompt is None or options.checks_answers:
        return False
    if prompt.is_reused and ("final_answer" in tools.schemas if tools else "final_answer(" in prompt.raw):
        return True
    is_hinted = style.tool_choice == "barred" if tools else grammar.teaches_an_ending(prompt.raw)
    return is_hinted and not options.must_end_promptly  # most such loops do stop
