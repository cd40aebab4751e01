"""One call of a tool on an MCP server, as the action that asked for it.

Under a wrapped tool of the same name, the two share one span. Under one of another name, the call is a
child span and no action, though guards still check it.
"""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from turnspan._base.errors import Blocked
from turnspan._base.faults import contained
from turnspan._checks.specs import ToolSpec
from turnspan._model import mcp, names
from turnspan._model.values import Snapshot
from turnspan._read.failures.exceptions import TOOL_ERROR
from turnspan._runs import dispatch, scope, tool_dispatch
from turnspan._runs.run import Run
from turnspan._runs.runtime import Runtime
from turnspan._runs.scope import Scope
from turnspan._runs.tool_call import ToolCall
from turnspan._turns.actions import Action
from turnspan._wrap import mcp_servers
from turnspan._wrap.call_hooks import CallHooks
from turnspan._wrap.tool_calls import DispatchedToolHooks, ToolHooks


def open_mcp_call(
    declared: ToolSpec | None, runtime: Runtime, function: Any, client: Any, args: Any, kwargs: Any
) -> CallHooks | None:
    """Begin tracing `call_tool`. `declared` is from a wrapper that the program put on that method."""
    given = dict(zip(("name", "arguments"), args, strict=False)) | kwargs
    name, arguments = given.get("name"), given.get("arguments")
    if not isinstance(name, str):
        return None  # mcp refuses it, and sends nothing
    name, recorded = Snapshot(name).value, {} if arguments is None else Snapshot(arguments).value
    spec = replace(declared or ToolSpec(name), name=name, version=None, dispatcher=True, on_mcp_server=True)
    arguments = arguments if type(arguments) is dict else recorded
    arguments = arguments if type(arguments) is dict else {"input": arguments}
    here = scope.live(start=True)
    outer = here.tool
    hooks: ToolHooks
    if outer is not None and not outer.ended and mcp.is_name_for(outer.name, name):
        outer.aliases.add(name)
        if declared is not None:
            outer.adopt(spec)
        is_unguarded = outer.run.watched_calls.pop(outer, True) is None
        hooks = (_CallHooks if is_unguarded else _CallInsideToolHooks)(runtime, outer, arguments, here)
    else:
        asked = _name_asked_for(runtime, here, name, recorded)
        call = tool_dispatch.begin_tool(runtime.runs, here, spec, asked, recorded)
        hooks = _CallHooks(runtime, call, arguments, here)
    with contained("describing an MCP server"):
        hooks.tool_call.details.update(mcp_servers.attributes(client))
    return hooks


def _name_asked_for(runtime: Runtime, here: Scope, name: str, arguments: Any) -> str:
    """The name by which the model asked for this call, which a framework may have given a prefix."""

    def waiting(run: Run | None) -> list[Action]:
        turn = None if run is None else (here.run is run and here.turn) or run.state.turn
        return [action for action in turn.pending() if mcp.is_name_for(action.name, name)] if turn else []

    def best(actions: list[Action]) -> str:
        return min(actions, key=lambda action: ((action.input or {}) != arguments, len(action.name))).name

    if own := waiting(here.run) or waiting(dispatch.hinted_run(here)):
        return best(own)
    if here.run is not None and not here.run.nested.still_open():
        return name
    # The model was called from another task. This only proposes a name: `begin_tool` chooses the run.
    runs = (run for run in runtime.runs.open_runs() if run.principal.owner == here.principal.owner)
    same = [action for run in runs for action in waiting(run) if (action.input or {}) == arguments]
    return best(same) if same else name


def _note_error(call: ToolCall, error: BaseException) -> str | None:
    """Record the code of a JSON-RPC error, and return it."""
    if (data := mcp.error_data(error)) is None:
        return None
    call.details[names.RPC_STATUS_CODE] = code = str(data.code)
    return code


class _RefusingByResult(ToolHooks):
    """Gives a returned refusal the type that the caller of `call_tool` expects."""

    def _refused(self, refusal: Blocked) -> Any:
        return mcp.text_result(super()._refused(refusal), is_error=True)


class _CallHooks(_RefusingByResult):
    """A call that has a span of its own."""

    async def call_async(self, body: Callable[[], Awaitable[Any]]) -> Any:
        result = await super().call_async(body)
        # A recording in which the tool was read from the conversation has only its text.
        return mcp.text_result(result, is_error=False) if type(result) is str else result

    def fail(self, error: BaseException) -> None:
        self.tool_call.fail(error, error_type=_note_error(self.tool_call, error))


class _CallInsideToolHooks(_RefusingByResult, DispatchedToolHooks):
    """A call that carries out a wrapped tool's action. That tool's span is already its span."""

    def finish(self, result: Any) -> None:
        if not self.tool_call.ended:  # as a refusal leaves it
            self.tool_call.inner_error = TOOL_ERROR if mcp.is_error_result(result) else None
            self.tool_call.details.pop(names.RPC_STATUS_CODE, None)  # of an earlier try

    def fail(self, error: BaseException) -> None:
        if not self.tool_call.ended:
            self.tool_call.inner_error = _note_error(self.tool_call, error) or type(error).__name__
