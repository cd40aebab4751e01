"""A wrapped tool's call from start to end.

`open_tool` reads its arguments and finds its run. `ToolHooks.steps` asks the guards, and runs or replays it.
`ToolHooks.finish` or `fail` ends it. `call_hooks` calls these in turn, whatever kind of function it is.
"""

import contextvars
import json
import threading
from collections.abc import Awaitable, Callable
from functools import partial
from types import CoroutineType
from typing import Any

from opentelemetry import trace

from turnspan._base.errors import Blocked
from turnspan._base.steps import Steps
from turnspan._base.workers import within
from turnspan._checks.specs import IN_CODE, ToolSpec, wrapped_tools
from turnspan._model.values import MAX_ITEMS, Snapshot, model_fields
from turnspan._runs import active, scope, tool_dispatch
from turnspan._runs.budgets import note_unenforced
from turnspan._runs.enforcing.enforcement import admit_tool, enforce, enforce_async
from turnspan._runs.runtime import Runtime
from turnspan._runs.scope import Activation, Scope
from turnspan._runs.tool_call import ToolCall
from turnspan._turns.states import RunKind
from turnspan._wrap.call_hooks import CallHooks
from turnspan._wrap.signatures import Parameters


def open_tool(
    runtime: Runtime, spec: ToolSpec, parameters: Parameters, function: Any, args: Any, kwargs: Any
) -> CallHooks | None:
    """Begin tracing a call of a wrapped tool, or of the tool that a dispatcher is asked for."""
    if spec.origin != IN_CODE and _place_of(function) in runtime.needless_targets:
        return None
    here = scope.live(start=True)
    arguments, argument_error = parameters.bind(function, args, kwargs)
    name, given = spec.name, arguments
    if spec.dispatcher and tool_dispatch.knows_tool(runtime.runs, here, name, arguments):
        spec = wrapped_tools.make_ordinary(spec)
    elif spec.dispatcher:
        name, given, argument_error = *_dispatched(spec.name, arguments), None
    outer = here.tool or watched_call(here, name, arguments)
    is_twin = outer is not None and not spec.dispatcher and outer.hands_over_to(spec)
    if outer is not None and (is_twin or outer.is_carried_out_by(spec, name, given)):
        arguments = given if type(given) is dict else {"input": given}
        outer.adopt(spec)
        outer.argument_error = argument_error
        if outer.run.watched_calls.pop(outer, True) is None:  # no guard or replay has had its say yet
            return ToolHooks(runtime, outer, arguments, here)
        return DispatchedToolHooks(runtime, outer, arguments, here)
    tool_call = tool_dispatch.begin_tool(runtime.runs, here, spec, name, Snapshot(given).value)
    tool_call.argument_error = argument_error
    return ToolHooks(runtime, tool_call, given if type(given) is dict else {"input": given}, here)


def _place_of(function: Any) -> str:
    return f"{getattr(function, '__module__', '')}:{getattr(function, '__qualname__', '')}"


def watched_call(here: Scope, name: str, arguments: Any) -> ToolCall | None:
    """The call of this tool that a framework's hook has announced, without putting it in scope."""
    if here.run is None or not here.run.watched_calls:
        return None
    named = [call for call in list(here.run.watched_calls) if call.name.casefold() == name.casefold()]
    return next((call for call in named if call.arguments == arguments), named[0] if named else None)


def _dispatched(fallback: str, arguments: dict[str, Any]) -> tuple[str, Any]:
    """The tool that a dispatcher was asked for, and its arguments."""
    name, *rest = arguments.values() or [None]
    given: Any = dict(list(arguments.items())[1:])
    if not isinstance(name, str):
        call = Snapshot(name).value if type(name) is dict or model_fields(name) is not None else None
        call = call.get("function") or call if type(call) is dict else {}
        name, given = (
            call.get("name"),
            next((call[k] for k in ("arguments", "input", "args") if k in call), {}),
        )
    elif (
        rest and (len(rest) == 1 or type(rest[0]) is dict) and Parameters.holds_arguments(list(arguments)[1])
    ):
        given = rest[0]
    if type(given) is str and given.lstrip().startswith("{"):
        try:
            given = json.loads(given)
        except (ValueError, RecursionError):
            return name if type(name) is str else fallback, given
    return Snapshot(name).value if isinstance(name, str) else fallback, given


class ToolHooks(CallHooks):
    """Records one call of a wrapped tool, and lets its guards or a replay answer in its place."""

    def __init__(self, runtime: Runtime, tool_call: ToolCall, arguments: dict[str, Any], here: Scope) -> None:
        self.runtime, self.tool_call, self._arguments = runtime, tool_call, arguments
        run = None if tool_call.run.kind is RunKind.TOOL_ONLY else tool_call.run
        inside = Scope(here.principal.working_for(tool_call.run.principal), run, here.turn, tool_call)
        inside = inside if here.declared is None else inside._replace(declared=here.declared)
        self.activation = Activation(inside, trace.set_span_in_context(tool_call.span.span))
        self.intercepts = bool(tool_call.guards) or active.replayer is not None
        self._items: list[Any] | None = None

    def steps(self, body: Callable[[], Any], *, is_async: bool) -> Steps:
        """Ask the guards, then run the tool or replay it. `finish` or `fail` then ends the call."""
        call, replayer, replayed = self.tool_call, active.replayer, None
        try:
            yield partial(enforce_async if is_async else enforce, admit_tool(call, self._arguments))
            if replayer is not None and (replayed := replayer.tool(call, is_async=is_async)) is not None:
                return (yield from self._replayed(replayed))
            seconds = min((guard.tool_timeout for guard in call.guards if guard.tool_timeout), default=None)
            if seconds is None:
                return (yield body)
            return (yield partial(self._within_async if is_async else self._within, seconds, body))
        except Blocked as refusal:
            if replayer is not None and replayed is None:
                replayer.tool_refused(call)
            return self._refused(refusal)

    def _replayed(self, steps: Steps) -> Steps:
        return steps

    def _overdue(self, seconds: float) -> Blocked:
        return Blocked(f"{self.tool_call.name} gave no result within {seconds:g} s", "tool_timeout")

    def _within(self, seconds: float, body: Callable[[], Any]) -> Any:
        """Run a sync tool with a timeout. Python cannot stop a thread, so an overdue one ends late."""
        outcome: list[tuple[Any, BaseException | None]] = []
        settled = threading.Lock()  # taken by whichever comes first: the tool's end, or the end of the wait

        def run() -> None:
            try:
                outcome.append((body(), None))
            except BaseException as error:
                outcome.append((None, error))
            if not settled.acquire(blocking=False):
                self.tool_call.finish_late(*outcome.pop())

        thread = threading.Thread(target=contextvars.copy_context().run, args=(run,), daemon=True)
        thread.start()
        try:
            thread.join(seconds)
        finally:
            is_overdue = settled.acquire(blocking=False)
        if is_overdue:
            raise self._overdue(seconds)
        result, error = outcome.pop()
        if error is not None:
            raise error
        return self._within_async(seconds, lambda: result) if type(result) is CoroutineType else result

    async def _within_async(self, seconds: float, body: Callable[[], Awaitable[Any]]) -> Any:
        return await within(seconds, body(), lambda: self._overdue(seconds))

    def _refused(self, refusal: Blocked) -> Any:
        tool_call = self.tool_call
        if tool_call.admitted and refusal.rule != "tool_timeout":
            raise refusal  # it comes from inside the tool
        returns = all(guard.on_block == "return" for guard in tool_call.guards)
        message = f"Error: the call was refused: {refusal.reason}."
        tool_call.refuse(refusal, message if returns else None)
        if not returns:
            if (agent := tool_call.run.declared) is not None:
                agent.stop(refusal)
            raise refusal
        return message

    def take(self, item: Any) -> None:
        if self._items is None:
            self._items = []
            note_unenforced(self.tool_call.principal.guards, ["tool_timeout"], "the tool is a generator")
        if len(self._items) <= MAX_ITEMS:
            self._items.append(Snapshot(item))

    def _pieces(self) -> tuple[list[Any] | None, bool]:
        """The items that a generator gave, and whether they are all there, as plain JSON."""
        if (items := self._items) is None:
            return None, True
        return [item.value for item in items], len(items) <= MAX_ITEMS and all(item.exact for item in items)

    def finish(self, result: Any) -> None:
        self.tool_call.deferred = self.deferred
        pieces, exact = self._pieces()
        if pieces is None:
            self.tool_call.finish(result)
        else:
            whole = "".join(pieces) if all(type(piece) is str for piece in pieces) else pieces
            self.tool_call.finish(whole, pieces=pieces, exact=exact and result is None)

    def fail(self, error: BaseException) -> None:
        self.tool_call.deferred = self.deferred
        pieces, exact = self._pieces()
        self.tool_call.fail(error, pieces=pieces, exact=exact)


class DispatchedToolHooks(ToolHooks):
    """The tool that a dispatcher chose. It shares the dispatcher's span, and only asks the guards again."""

    def steps(self, body: Callable[[], Any], *, is_async: bool) -> Steps:
        self.tool_call.admitted = False
        try:
            check = admit_tool(self.tool_call, self._arguments, counted=True)
            yield partial(enforce_async if is_async else enforce, check)
        except Blocked as refusal:
            return self._refused(refusal)
        return (yield body)

    def finish(self, result: Any) -> None:
        """The dispatcher's own result is the one that the loop gets."""

    def fail(self, error: BaseException) -> None:
        self.tool_call.inner_error = type(error).__name__
