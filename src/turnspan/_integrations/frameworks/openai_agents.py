"""The OpenAI Agents SDK. Nothing here depends on its own tracing, or turns that on."""

import asyncio
import copy
import functools
import json
import sys
import weakref
from contextlib import nullcontext, suppress
from typing import Any

import wrapt

from turnspan._base.errors import Blocked
from turnspan._model.values import Snapshot, printed
from turnspan._runs import scope
from turnspan._wrap.declared import (
    AgentFacts,
    DeclaredAgent,
    FrameworkPatches,
    Outcome,
    Role,
    ToolFacts,
    current_agent,
    current_tool_failed,
    patch_agent,
    patch_tool,
)

# The `group_id` of each of the SDK's traces. With its tracing off, a trace does not keep its own.
_groups: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


class _Invoker(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """Stands in for a tool's `on_invoke_tool`, which is no method, so that there is one to patch.

    It is a proxy because the SDK reads that callable's type and signature.
    """

    def __init__(self, tool: Any) -> None:
        super().__init__(tool.on_invoke_tool)
        self._self_name = tool.name

    async def invoke(self, context: Any, arguments: str) -> Any:
        return await self.__wrapped__(context, arguments)

    async def __call__(self, context: Any, arguments: str) -> Any:
        try:
            return await self.invoke(context, arguments)
        except Blocked as refusal:
            raise _sdk_refusal()(refusal.reason, refusal.rule) from refusal

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.__wrapped__, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return copy.copy, (self.__wrapped__,)


@functools.cache
def _sdk_refusal() -> type[Blocked]:
    """A `Blocked` that reaches the program. The SDK turns any exception but its own into a `UserError`."""
    members = {"__module__": "turnspan", "__reduce__": lambda self: (Blocked, (self.reason, self.rule))}
    return type("Blocked", (Blocked, sys.modules["agents"].AgentsException), members)


def install(patches: FrameworkPatches) -> None:
    """Declare the SDK's runs, handoffs, guardrails and function tools."""
    sdk = sys.modules["agents"]
    if "agents.run_context" not in sys.modules or not hasattr(sdk, "set_default_openai_key"):
        return  # a package of the program's own
    for method in ("run", "run_sync"):
        patch_agent(patches, sdk.Runner, method, _describe_run)
    _patch_streamed_runs(patches, sdk)
    for guardrail in (sdk.InputGuardrail, sdk.OutputGuardrail):
        patch_agent(patches, guardrail, "run", lambda it, *_: AgentFacts(it.get_name(), role=Role.SIDE_JOB))
    _patch_tools(patches, sdk)
    # A handoff's result goes to the next agent, so no request of this one would show it.
    patch_tool(patches, sdk.Handoff, "get_transfer_message", functools.partial(_describe_handoff, patches))
    _keep_groups(patches, sdk)


def _describe_handoff(patches: FrameworkPatches, handoff: Any, *_: Any) -> ToolFacts | None:
    return None if _own_agent(patches) is None else ToolFacts(handoff.tool_name, None)


def _own_agent(patches: FrameworkPatches) -> DeclaredAgent | None:
    """The agent in scope, if this is the SDK's own loop and not a tool or some other framework."""
    agent = None if scope.in_force().tool else current_agent()
    return agent if agent is not None and agent.declared.framework == patches.name else None


def _keep_groups(patches: FrameworkPatches, sdk: Any) -> None:
    create_trace = sdk.tracing.provider.DefaultTraceProvider.create_trace

    @patches.replacing(sdk.tracing.provider.DefaultTraceProvider, "create_trace")
    def create_and_keep_group(*args: Any, **kwargs: Any) -> Any:
        trace = create_trace(*args, **kwargs)
        with patches.fitting():
            if group := kwargs.get("group_id"):
                _groups[trace] = group
        return trace


def _describe_run(_runner: Any, args: Any, kwargs: Any) -> AgentFacts | None:
    agent = args[0] if args else kwargs.get("starting_agent")
    sdk, config = sys.modules["agents"], kwargs.get("run_config")
    if not isinstance(agent, sdk.Agent):
        return None  # the SDK refuses it
    trace = sdk.get_current_trace()
    conversation = (
        (config.get("group_id") if isinstance(config, dict) else getattr(config, "group_id", None))
        or (None if trace is None else _groups.get(trace))
        or kwargs.get("conversation_id")
        or _session_id(kwargs.get("session"))
    )
    return AgentFacts(agent.name, conversation_id=conversation, key=agent, read_result=_answer)


def _session_id(session: Any) -> Any:
    with suppress(AttributeError, ValueError):  # a session on OpenAI's servers has none until it is used
        return session.session_id


def _answer(result: Any) -> Any:
    return Outcome.PAUSED if result.interruptions else result.final_output


def _patch_streamed_runs(patches: FrameworkPatches, sdk: Any) -> None:
    """A streamed run goes on in a task, whether or not the program reads its events."""
    run_streamed = sdk.Runner.run_streamed.__func__

    def end(agent: DeclaredAgent, result: Any, task: "asyncio.Task[Any]") -> None:
        with patches.fitting():
            error = asyncio.CancelledError() if task.cancelled() else task.exception()
            if error is None and result.max_turns is not None and result.current_turn > result.max_turns:
                # The task just returns. The program gets this exception from `stream_events`.
                overrun = sdk.MaxTurnsExceeded(f"Max turns ({result.max_turns}) exceeded")
                error = overrun if result.final_output is None else None
            agent.end(None if error else _answer(result), error)

    @functools.wraps(run_streamed)
    def run_declared(cls: Any, *args: Any, **kwargs: Any) -> Any:
        agent = None
        with patches.fitting():
            if (facts := _describe_run(cls, args, kwargs)) is not None:
                agent = DeclaredAgent(patches, facts)
        with agent or nullcontext():
            result = run_streamed(cls, *args, **kwargs)
        with patches.fitting():
            if agent is not None:
                result.run_loop_task.add_done_callback(functools.partial(end, agent, result))
        return result

    patches.replace(sdk.Runner, "run_streamed", classmethod(run_declared))


def _patch_tools(patches: FrameworkPatches, sdk: Any) -> None:
    get_all_tools, describe_failure = (
        sdk.Agent.get_all_tools,
        sdk.tool.maybe_invoke_function_tool_failure_error_function,
    )
    patch_tool(patches, _Invoker, "invoke", _describe_tool)

    @patches.replacing(sdk.Agent, "get_all_tools")
    async def start_turn(agent: Any, *args: Any, **kwargs: Any) -> Any:
        """The SDK asks for the tools of whichever agent is about to take a turn, with its MCP servers'."""
        tools = await get_all_tools(agent, *args, **kwargs)
        with patches.fitting():
            functions = [tool for tool in tools if isinstance(tool, sdk.FunctionTool)]
            for tool in functions:
                if type(tool.on_invoke_tool) is not _Invoker:
                    tool.on_invoke_tool = _Invoker(tool)
            if (declared := _own_agent(patches)) is not None:
                declared.hand_over(agent.name)
                declared.guarded_tools = {tool.name for tool in functions}
        return tools

    @patches.replacing(sdk.tool, "maybe_invoke_function_tool_failure_error_function")
    def keep_exception(**kwargs: Any) -> Any:
        with patches.fitting():
            current_tool_failed(kwargs["error"])
        return describe_failure(**kwargs)


def _describe_tool(invoker: _Invoker, args: Any, _kwargs: Any) -> ToolFacts:
    context, arguments = args
    with suppress(ValueError, TypeError, RecursionError):  # the SDK tells the model of its bad JSON
        arguments = json.loads(arguments or "{}")
    return ToolFacts(invoker._self_name, arguments, getattr(context, "tool_call_id", None), _as_sent)


def _as_sent(result: Any) -> Any:
    """The model reads a result that is not plain JSON as its `str`, which a replay can give back."""
    parts = result if type(result) in (list, tuple) else [result]
    is_the_sdks = any(type(part).__module__.startswith("agents.") for part in parts)
    return (
        result if is_the_sdks or isinstance(result, Exception) or Snapshot(result).exact else printed(result)
    )
