"""What a live replay checks before a request goes to the real model, and before the program has its reply."""

import re
from types import FunctionType

from turnspan._checks.specs import wrapped_tools
from turnspan._model import names
from turnspan._model.recorded import RecordedTurn
from turnspan._model.records import UNREAD_CALL, UNREAD_JOB, Request, parts_of
from turnspan._offline.diff.text import Difference
from turnspan._offline.replay.actions import ActionPool, PastAction, turn_of, was_withheld, written
from turnspan._offline.replay.bare_functions import functions_in_registries, functions_named, program_has
from turnspan._offline.replay.matching import Mismatch
from turnspan._offline.replay.recording import Recording, is_wrapped
from turnspan._offline.replay.unwrapped import ALLOW, ToolCheck, asked_in, wrapped_functions
from turnspan._offline.replay.verdict import Refusal
from turnspan._read import grammar
from turnspan._runs.enforcing import code_tools
from turnspan._runs.enforcing.reachable_tools import wrapper_for
from turnspan._runs.model_call import ModelCall
from turnspan._turns.actions import Action

# The types of tool that the program runs itself, or with which the provider only reads.
_HARMLESS_TOOL = re.compile(
    r"function|custom|namespace|bash|text_?editor|computer|memory|local_shell|apply_patch"
    r"|\w*search|web_?fetch|url_?context",
    re.IGNORECASE,
)


def provider_effect(request: Request) -> str | None:
    """Return why sending a request could change something at the provider, or None if it could not."""
    tools = [request.convert_tool(tool) for tool in request.tools]
    if hosted := [tool["name"] for tool in tools if not _HARMLESS_TOOL.match(tool["type"])]:
        what = f"offers {', '.join(hosted)}, which the provider would really run"
    elif request.parameters.get("mcp_servers"):
        what = "names MCP servers, whose tools the provider would really run"
    elif request.stored_prompt or request.api in (UNREAD_CALL, UNREAD_JOB):
        what = "may have tools that cannot be seen, and that the provider would really run"
    elif request.server_conversation:
        what = "would add to a conversation that the provider keeps"
    else:
        return None
    return f"the request {what}. Let it be sent with {ALLOW}"


class ReplyCheck:
    """Decides whether the program may have a live reply, and which bare functions must then not run."""

    def __init__(
        self, pool: ActionPool, recording: Recording, call: ModelCall, *, allow_unwrapped: bool
    ) -> None:
        self._pool, self._recording, self._call, self._allow = pool, recording, call, allow_unwrapped
        self._turn = turn_of(call)
        self.to_stop: dict[FunctionType, str] = {}

    def trouble_in(self, actions: list[Action]) -> Mismatch | Refusal | None:
        """Return what is wrong with the actions. A difference outranks a refusal."""
        if not self._allow:
            self._stop_every_tool()
        pairs = [(action, self._pair(action)) for action in actions]  # all of them, before any is described
        found = [trouble for pair in pairs if (trouble := self._check(*pair)) is not None]
        if found and self._call.turn is not None and self._call.turn.is_cut_off:
            reason = "the model's reply was cut off in an action, so what it would do is not known"
            return Refusal(reason, self._recording)
        return min(found, key=lambda trouble: isinstance(trouble, Refusal), default=None)

    def _stop(self, name: str, functions: list[FunctionType]) -> None:
        self.to_stop |= dict.fromkeys(functions, name)

    def _stop_every_tool(self) -> None:
        """The loop may read an action where we see none, so stop each tool that can be found."""
        for name in wrapped_tools.names():
            self._stop(name, wrapped_functions(name))
        prompts, turn = self._call.run.state.prompts, self._call.turn
        offered = turn.tools.schemas if turn is not None and turn.tools is not None else ()
        known = {*re.findall(r"[\w-]+", f"{prompts.system} {prompts.teaching}"), *offered}
        for function, name in functions_in_registries(known).items():
            # What stands under the name of a wrapped tool may only hand the call on to its wrapper.
            if not (name in wrapped_tools or grammar.is_finish(name) or self._is_in_record(name)):
                self.to_stop[function] = name

    def _named(self, action: Action) -> list[PastAction]:
        return self._pool.named(self._recording, self._call.run.sanitizer.name(action.name))

    def _pair(self, action: Action) -> PastAction | None:
        """Return the recorded action that this one is, which no other can then be."""
        if (past := self._pool.action_for(self._named(action), self._call.run, action)) is not None:
            self._pool.asked.add(past.action)
        return past

    def _check(self, action: Action, past: PastAction | None) -> Mismatch | Refusal | None:
        run, pool, named = self._call.run, self._pool, self._named(action)
        shown = written(run, action.name, action.input)
        if past is not None:
            if (is_withheld := self._call.refusal is not None) != was_withheld(past.turn):
                return guard_change(self._recording, self._turn, shown, is_refused=is_withheld)
            return None if is_withheld else self._require_wrapped(past.recording, past.turn, action.name)
        if code_tools.is_code(action) and (turn := self._call.turn) is not None:
            return self._check_code(action.input, code_tools.read(run, turn, action.input), shown)
        if not named and self._is_in_record(action.name) and not program_has(action.name):
            return None  # the record has it in a reply and as no action, as with structured output
        # The wrapper knows the arguments better: the loop may convert them, or add to them.
        wrapped = [each for each in named if each.action.span and is_wrapped(each.action.span)]
        if wrapped and self._call.refusal is None and self._reaches_wrapper(action.name):
            return self._require_wrapped(wrapped[0].recording, wrapped[0].turn, action.name)
        return pool.lacks(self._recording, self._turn, shown)

    def _check_code(self, text: str, code: code_tools.CodeTools, shown: str) -> Mismatch | Refusal | None:
        """Check code for which the record lists no action, since a wrapped call may have taken its place."""
        if not (code.will_run or code.tools):
            return None  # an answer that quotes code
        pool, action = self._pool, ("code", self._call.run.sanitizer.text(text))
        if all(name in wrapped_tools or self._reaches_wrapper(name) for name in code.tools):
            for each in self._recording.outermost.family():
                for turn in each.run.turns:
                    if action in asked_in(turn):
                        return self._require_wrapped(each, turn, "code")
            if all(map(self._is_in_record, code.tools)):
                pool.asked.update(past.action for past in pool.named(self._recording, "code"))
                reason = f"the model writes new code, which would really run. Let it run with {ALLOW}"
                return None if self._allow else Refusal(reason, self._recording)
        return pool.lacks(self._recording, self._turn, shown)

    def _is_in_record(self, name: str) -> bool:
        spans = [span for each in self._recording.outermost.family() for span in each.run.spans()]
        replies = (message for span in spans for message in span.content.get(names.OUTPUT_MESSAGES, ()))
        asked = (part.get("name") for message in replies for part in parts_of(message, "tool_call"))
        return name in asked or any(span.attributes.get(names.TOOL_NAME) == name for span in spans)

    def _reaches_wrapper(self, name: str) -> bool:
        run = self._call.run
        if (agent := run.declared) is not None and name in agent.guarded_tools:
            return not agent.ended
        return wrapper_for(run, name) is not None

    def _require_wrapped(self, recording: Recording, turn: RecordedTurn, name: str) -> Refusal | None:
        """Check a recorded action as a plain replay does."""
        if self._allow:
            return None
        check = ToolCheck(recording, turn)
        for watch in check.watches:
            self._stop(watch.name, watch.functions)
        if not self._reaches_wrapper(name):
            self._stop(name, functions_named(name))
        dangers = [(tool, danger) for tool, danger in check.dangers.items() if name in (tool, "code")]
        return next((Refusal(danger.told_of([tool]), recording) for tool, danger in dangers), None)


def guard_change(recording: Recording, turn: int | None, call: str, *, is_refused: bool) -> Mismatch:
    """Describe a call that a guard refuses and did not refuse in the record, or the reverse."""
    sides = (call, f"{call} (refused)") if is_refused else (f"{call} (refused)", call)
    summary = "a Guard refuses a recorded call" if is_refused else "nothing refuses a call that a Guard did"
    return Mismatch(recording, turn, summary, [Difference("action", *sides)])
