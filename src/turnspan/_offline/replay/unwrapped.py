"""Deciding, before a reply is given, whether a tool that it asks for could really run."""

import builtins
import json
import re
from collections.abc import Iterable, Iterator
from enum import Enum
from types import FunctionType
from typing import NamedTuple

from turnspan._checks.specs import IN_CODE, wrapped_tools
from turnspan._model import evidence, mcp, names
from turnspan._model.actions import RecordedAction, is_run_by_provider
from turnspan._model.entries import SpanData
from turnspan._model.recorded import RecordedTurn
from turnspan._offline.replay.bare_functions import functions_behind, functions_named, program_has
from turnspan._offline.replay.recording import Recording, is_wrapped
from turnspan._read import grammar
from turnspan._read.failures.results import looks_failed, says_no_such_tool
from turnspan._runs import active
from turnspan._runs.replies import read_message

ALLOW = "--allow-unwrapped (in Python, allow_unwrapped=True)"
_REWIRE = "Make the loop call the wrapped function, as turnspan.tools(registry) or --tools does"


class Danger(Enum):
    """Why a tool may really run, and what to do about it."""

    NOT_WRAPPED = (
        "{tools} {is_or_are} not wrapped, and would really run. "
        f"Wrap tools with @turnspan.tool, --tool or --tools, or let them run with {ALLOW}"
    )
    BYPASSED = (
        "the recorded program answered a call of {tools} without going through a wrapper, so it would "
        f"really run. {_REWIRE}, and record again, or let it run with {ALLOW}"
    )
    UNKNOWN = (
        "the recording does not show that the program reaches {tools} through a wrapper, so it could really "
        f"run. Record a run in which the wrapped tool is called, or let it run with {ALLOW}"
    )
    STOPPED = (
        "the program calls {tools} without going through a wrapper, and was stopped before it ran. "
        f"{_REWIRE}, or let it run with {ALLOW}"
    )

    def told_of(self, tools: list[str]) -> str:
        return self.value.format(tools=", ".join(tools), is_or_are="is" if len(tools) == 1 else "are")


class Watch(NamedTuple):
    """Functions that must not run while a call of their tool is awaited."""

    name: str
    functions: list[FunctionType]
    until: SpanData | None = None  # the recorded call; with None, they wait for the next turn


class ToolCheck:
    """The tools that a turn's reply asks for: those that would really run, and those to watch."""

    def __init__(self, recording: Recording, turn: RecordedTurn) -> None:
        self._recording, self._turn = recording, turn
        self.dangers: dict[str, Danger] = {}
        self.watches: list[Watch] = []
        self._calls = [
            call
            for outer in (*turn.actions, *turn.other_calls)
            for call in (outer, *outer.inner_calls)
            if not is_run_by_provider(call.span)
        ]
        # A handoff or a structured answer is a call that the framework takes for itself, and no tool runs.
        run = recording.run.span
        is_own_business = _is_patched(run) and run.attributes.get(names.RUN_OUTCOME) == "final"
        for call in self._calls:
            if call.span is None and is_own_business:
                continue
            if call.span is not None and _is_patched(call.span) and not is_wrapped(call.span):
                continue  # the framework rejected it, and ran nothing
            if call.span is None or not is_wrapped(call.span):
                self._check_unwrapped(call)
            elif not (recording.is_in_wrapped_call(call.span) or mcp.IS_CALL.read(call.span)):
                self._check_wrapped(call.name, call.span)
        self._check_reply()

    def _check_wrapped(self, name: str, span: SpanData) -> None:
        dispatchers = list(wrapped_tools.dispatchers) if evidence.DISPATCHED.read(span) else []
        if name not in wrapped_tools and not (dispatchers or _is_patched(span)):
            self.dangers.setdefault(name, Danger.NOT_WRAPPED)
        behind = [function for spec in dispatchers for function in functions_behind(spec.function)]
        self.watches.append(Watch(name, behind + wrapped_functions(name), span))

    def _check_unwrapped(self, call: RecordedAction) -> None:
        """Check an action that no wrapper took. One with no span counts too, as a loop may stop early."""
        name = call.name
        if name not in wrapped_tools:
            is_unreached = call.span is None or self._was_not_reached(call)
            if not (self._is_invented(call) or (is_unreached and self._is_on_mcp_server(name))):
                gone_round = Danger.UNKNOWN if call.span is None else Danger.BYPASSED
                is_dispatched = wrapped_tools.dispatchers and self._recording.has_dispatcher
                self.dangers.setdefault(name, gone_round if is_dispatched else Danger.NOT_WRAPPED)
            return
        # The recording cannot prove the wrapper is reached, so the bare function must be one we can stop.
        can_stop = all(any(functions_behind(spec.function)) for spec in wrapped_tools.named(name))
        if can_stop and (self._is_newly_wrapped(name) or self._was_not_reached(call)):
            self.watches.append(Watch(name, wrapped_functions(name) + functions_named(name), call.span))
        else:
            is_sure = can_stop and call.span is not None and self._wrapped_then(name) is not None
            self.dangers.setdefault(name, Danger.BYPASSED if is_sure else Danger.UNKNOWN)

    def _is_on_mcp_server(self, name: str, spans: Iterable[SpanData | None] | None = None) -> bool:
        """Whether one of the spans, by default the run's, is of a call of this tool on an MCP server."""
        return any(
            span
            and mcp.IS_CALL.read(span)
            and mcp.is_name_for(name, str(span.attributes.get(names.TOOL_NAME)))
            for span in (self._recording.run.spans() if spans is None else spans)
        )

    def _wrapped_then(self, name: str) -> list[str] | None:
        return (evidence.WRAPPED_BY.read(self._turn.span) or {}).get(name)

    def _is_newly_wrapped(self, name: str) -> bool:
        """Whether the tool had no wrapper when it was recorded, or has gained one from a target since."""
        then, now = self._wrapped_then(name), {spec.origin for spec in wrapped_tools.named(name)}
        if then is None:  # an older recording, which does not say
            return bool(now - {IN_CODE}) and name not in self._recording.wrapped_names
        return not then or bool(now - {IN_CODE, *then})

    def _was_not_reached(self, call: RecordedAction) -> bool:
        """Whether the recording shows why the loop never got as far as the wrapper."""
        if call.span is not None:
            is_native = names.TOOL_CALL_ID in call.span.attributes
            return is_native and looks_failed(call.result) and _is_broken_json(call.input)
        return (
            call.name in self._recording.wrapped_names
            or self._turn.span.attributes.get(names.TURN_OUTCOME) == "blocked"
            or any(each.span and evidence.EXCEPTION.read(each.span) for each in self._calls)
        )

    def _is_invented(self, call: RecordedAction) -> bool:
        """Whether the loop said that it has no such tool, and nothing else says that it has one."""
        if call.span is None or call.span.name != "execute_tool":  # the span of a known tool bears its name
            return False
        said = call.result or ""
        is_failed_lookup = looks_failed(said) and said.rstrip('")} \n').endswith(f"'{call.name}'")
        return (says_no_such_tool(said) or is_failed_lookup) and not (
            self._wrapped_then(call.name) or self._is_in_prompt(call.name) or program_has(call.name)
        )

    def _is_in_prompt(self, name: str) -> bool:
        word = re.compile(rf"(?<!\w){re.escape(name)}(?!\w)", re.IGNORECASE)
        return any(map(word.search, self._recording.run.prompts.values()))

    def _check_reply(self) -> None:
        """Check what the reply asks for and the turn does not list, since a wrapped call took its place."""
        listed = {call.name.casefold() for call in self._calls}
        for name, given in asked_in(self._turn):
            if name == "code" and type(given) is str:
                if not any(_is_given(given, call) for call in self._calls):
                    self._check_code(given)
            elif self._is_on_mcp_server(name, (call.span for call in self._calls)):
                continue
            elif name.casefold() not in listed and (self._calls or self._is_in_prompt(name)):
                self.watches.append(Watch(name, wrapped_functions(name) + functions_named(name)))

    def _check_code(self, code: str) -> None:
        """Check the calls in code that the program may run itself. Code in an answer is only watched."""
        is_run = bool(self._calls) or grammar.always_answers(code)
        for name in sorted(grammar.called_names(code)):
            if name in wrapped_tools:
                self.watches.append(Watch(name, wrapped_functions(name)))
            elif (
                grammar.is_finish(name)
                or f"def {name}(" in code
                or any(call.name == name and call.span and _is_patched(call.span) for call in self._calls)
                or self._is_on_mcp_server(name, (call.span for call in self._calls))
            ):
                continue
            elif is_run and (
                functions_named(name)
                if hasattr(builtins, name)
                else self._is_in_prompt(name) or program_has(name)
            ):
                self.dangers.setdefault(name, Danger.NOT_WRAPPED)
            elif self._is_in_prompt(name):
                self.watches.append(Watch(name, functions_named(name)))


def asked_in(turn: RecordedTurn) -> Iterator[tuple[str, object]]:
    """Yield the name and input of each action as the turn's reply has it, whatever call took its place."""
    for chat in turn.own_chats:
        if not evidence.ASIDE.read(chat):
            for message in chat.content.get(names.OUTPUT_MESSAGES, ())[:1]:
                yield from ((action.name, action.input) for action in read_message(message).actions)


def _is_patched(span: SpanData) -> bool:
    """Whether the span came from a framework whose tools are wrapped in this process too."""
    return active.runtime is not None and evidence.FRAMEWORK.read(span) in active.runtime.tool_frameworks


def wrapped_functions(name: str) -> list[FunctionType]:
    return [function for spec in wrapped_tools.named(name) for function in functions_behind(spec.function)]


def _is_given(code: str, call: RecordedAction) -> bool:
    """Whether the call has the code for an argument, and so is what runs it."""
    code, given = code.strip(), call.input or ""
    return code in given or json.dumps(code, ensure_ascii=False)[1:-1] in given


def _is_broken_json(text: str | None) -> bool:
    try:
        json.loads(text or "{}")
    except (ValueError, RecursionError):
        return True
    return False
