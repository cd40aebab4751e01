"""Declaring a framework's tool calls, by a hook or by wrapping a method."""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

from turnspan._base.errors import Blocked
from turnspan._base.steps import Steps
from turnspan._checks.specs import ToolSpec
from turnspan._model import evidence
from turnspan._model.values import Snapshot
from turnspan._runs import scope, tool_dispatch
from turnspan._runs.declared import DeclaredRun
from turnspan._runs.model_call import unread
from turnspan._runs.scope import Scope
from turnspan._runs.tool_call import ToolCall
from turnspan._turns.actions import Action, action_for
from turnspan._wrap.call_hooks import CallHooks
from turnspan._wrap.declared.patches import Declaration, FrameworkPatches, scope_under
from turnspan._wrap.tool_calls import ToolHooks, watched_call


class ToolFacts(NamedTuple):
    """What a framework knows of a tool's call as it begins."""

    name: str
    arguments: Any
    call_id: str | None = None
    read_result: Callable[[Any], Any] | None = None  # gives the value to record, an exception, or `Failed`
    make_result: Callable[[Any, bool], Any] | None = None  # from a value, and whether that is an error's


def _begin(patches: FrameworkPatches, here: Scope, facts: ToolFacts, start: int = 0) -> ToolCall:
    name, arguments, call_id = facts.name, Snapshot(facts.arguments).value, facts.call_id
    if arguments is None and (action := _asked(here, facts)) is not None:
        arguments = action.input
    return tool_dispatch.begin_tool(
        patches.runtime.runs, here, ToolSpec(name, is_declared=True), name, arguments, start, call_id
    )


def _actions(here: Scope) -> list[Action]:
    turn = None if here.run is None or here.tool is not None else here.turn or here.run.state.turn
    return [] if turn is None else list(turn.actions)


def _asked(here: Scope, facts: ToolFacts) -> Action | None:
    """The model's action that this call is for."""
    named = [action for action in _actions(here) if action.name.casefold() == facts.name.casefold()]
    same_id = next((action for action in named if facts.call_id and action.call_id == facts.call_id), None)
    return same_id or action_for(named, facts.name, facts.arguments)


def _call_round(here: Scope, facts: ToolFacts) -> ToolCall | None:
    """The call in scope, if these facts only declare it again."""
    call = here.tool
    if (
        call is None
        or call.ended
        or facts.name.casefold() not in (call.name.casefold(), call.action.name.casefold())
    ):
        return None
    return (
        call if None in (facts.call_id, call.action.call_id) or facts.call_id == call.action.call_id else None
    )


def _calls_itself(call: ToolCall, facts: ToolFacts, owner: object, method: str) -> bool:
    """Whether a call with no id is a new one, and not the same call on its way through the framework.

    That passes each method once, and a method hands its async twin the same arguments.
    """
    if facts.call_id is not None or not any(earlier is owner for earlier, _ in tuple(call.methods)):
        return False
    return (owner, method) in call.methods or Snapshot(facts.arguments).value != call.arguments


def current_tool_failed(error: BaseException) -> None:
    """Note an exception that the framework is about to turn into the result of the tool in scope."""
    if (call := scope.in_force().tool) is not None and not call.ended:
        call.inner_error, call.caught = type(error).__name__, error


class DeclaredTool(Declaration):
    """A tool's call that a hook only watches, so the guards have checked its action at the reply.

    If it `is_repeat`, a wrapper or another hook has the same call, and this records nothing.
    """

    def __init__(
        self,
        patches: FrameworkPatches,
        name: str,
        arguments: Any = None,
        call_id: str | None = None,
        parent: Declaration | Scope | None = None,
        start: int = 0,
    ) -> None:
        super().__init__()
        facts, outside = ToolFacts(name, arguments, call_id), scope_under(parent)
        here = scope.resolved(outside, start=True)
        self.call, self.scope = _call_round(here, facts), outside
        action = _asked(here, facts)
        has_run = action is not None and action.ran and not action.is_paused
        if action is None and start:  # a hook may hear of a call after its wrapper has ended it
            has_run = any(a.ran and a.name == name and a.input == arguments for a in _actions(here))
        self.is_repeat = self.call is not None or has_run
        if self.is_repeat:
            return
        self.call = call = _begin(patches, here, facts, start)
        call.run.watched_calls[call] = None
        if call.guards:
            call.record_start()
        self.scope = Scope(outside.principal, here.run, here.turn, call, declared=outside.declared)

    def end(self, result: Any = None, error: BaseException | None = None, at: int = 0) -> None:
        """End the call with its result, which may be `Failed`, or with its exception.

        With no result, the next request to the model gives it.
        """
        if self.call is not None and not self.is_repeat:
            self.call.end_watched(result if error is None else error, at)


def patch_tool(
    patches: FrameworkPatches, owner: Any, method: str, describe: Callable[..., ToolFacts | None]
) -> None:
    """Make each call of a method a tool's. `describe(instance, args, kwargs)` may give None to pass."""

    def begin(instance: Any, args: Any, kwargs: Any) -> CallHooks | None:
        if (facts := patches.ask(describe, instance, args, kwargs)) is None:
            agent = None if patches.fits else cast("DeclaredRun | None", scope.in_force().declared)
            if agent is not None and agent.guarded_tools and agent.run and agent.run.principal.guards:
                agent.stop(refusal := unread("the tool's call"))
                raise refusal
            return None
        here = scope.live(start=True)
        call = _call_round(here, facts) or (None if here.tool else watched_call(here, *facts[:2]))
        if call is None or _calls_itself(call, facts, owner, method):
            call, is_wrapped = _begin(patches, here, facts), False
        else:
            is_wrapped = bool(call.run.watched_calls.pop(call, True))  # further out
        call.methods.add((owner, method))
        return None if is_wrapped else _ToolHooks(patches, call, facts, here)

    patches.wrap(owner, method, begin)
    if patches.fits:
        patches.runtime.tool_frameworks.add(patches.name)


class _ToolHooks(ToolHooks):
    """One call of a method that runs a tool, and whose result is of the framework's own kind."""

    def __init__(self, patches: FrameworkPatches, call: ToolCall, facts: ToolFacts, here: Scope) -> None:
        given = call.arguments if facts.arguments is None else facts.arguments
        super().__init__(patches.runtime, call, given if type(given) is dict else {"input": given}, here)
        self._patches, self._facts = patches, facts
        evidence.FRAMEWORK.write(call.span.data, patches.name)

    def _made(self, value: Any, is_error: bool) -> Any:
        make = self._facts.make_result
        return value if make is None else self._patches.ask(make, value, is_error)

    def _replayed(self, steps: Steps) -> Steps:
        value = yield from steps
        self.tool_call.finish(value)
        return self._made(value, self.tool_call.action.error is not None)

    def _refused(self, refusal: Blocked) -> Any:
        return self._made(super()._refused(refusal), True)

    def finish(self, result: Any) -> None:
        read = self._facts.read_result
        if read is None:
            super().finish(result)
        elif not self.tool_call.ended:
            self.tool_call.end_with(self._patches.ask(read, result))
