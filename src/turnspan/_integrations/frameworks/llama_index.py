"""LlamaIndex: its agents and their handoffs, workflows of agents, tools, and summaries."""

import asyncio
from functools import partial
from inspect import BoundArguments
from typing import Any

from llama_index.core import instrumentation, memory, tools
from llama_index.core.agent.workflow import (
    AgentOutput,
    AgentSetup,
    AgentWorkflow,
    BaseWorkflowAgent,
    CodeActAgent,
    FunctionAgent,
    ReActAgent,
    base_agent,
    multi_agent_workflow,
)
from llama_index.core.instrumentation.span_handlers import NullSpanHandler
from llama_index.core.tools.types import BaseToolAsyncAdapter
from llama_index.core.workflow import Workflow

from turnspan._runs import active
from turnspan._turns import notes
from turnspan._wrap.declared import (
    AgentFacts,
    DeclaredAgent,
    Failed,
    FrameworkPatches,
    Role,
    ToolFacts,
    current_agent,
    patch_agent,
    patch_tool,
)


def install(patches: FrameworkPatches) -> None:
    """Watch workflows, whose `run` returns before they begin, and wrap tools and side jobs."""
    watcher, dispatcher = _Watcher(patches), instrumentation.get_dispatcher()

    class Handler(NullSpanHandler):  # type: ignore[misc]
        def span_enter(self, *args: Any, **kwargs: Any) -> None:
            patches.ask(partial(watcher.begin, *args, **kwargs))

        def span_exit(self, *args: Any, **kwargs: Any) -> None:
            patches.ask(partial(watcher.end, *args, **kwargs))

        span_drop = span_exit

    dispatcher.add_span_handler(Handler())

    @patches.on_undo
    def remove() -> None:
        dispatcher.span_handlers = [each for each in dispatcher.span_handlers if type(each) is not Handler]

    for kind in (tools.FunctionTool, tools.QueryEngineTool, tools.RetrieverTool, BaseToolAsyncAdapter):
        _patch_tools(patches, kind)
    for kind in (FunctionAgent, ReActAgent, CodeActAgent):
        _patch_replayed_handoffs(patches, kind)
    for owner, method in (
        (base_agent, "generate_structured_response"),
        (multi_agent_workflow, "generate_structured_response"),
        (memory.BaseMemoryBlock, "aput"),
        (memory.ChatSummaryMemoryBuffer, "get"),
    ):
        patch_agent(patches, owner, method, lambda *_: AgentFacts(None, role=Role.SIDE_JOB))


def _patch_replayed_handoffs(patches: FrameworkPatches, kind: Any) -> None:
    """A replay runs no tool, but a handoff must still tell the workflow who is next."""
    handle = kind.handle_tool_call_results

    @patches.replacing(kind, "handle_tool_call_results")
    async def handle_results(self: Any, ctx: Any, results: Any, *args: Any, **kwargs: Any) -> Any:
        for result in results if active.replayer is not None else ():
            if result.tool_name == "handoff" and result.return_direct and not result.tool_output.is_error:
                await multi_agent_workflow.handoff(ctx, **result.tool_kwargs)
        return await handle(self, ctx, results, *args, **kwargs)


class _Watcher:
    """Hears of each workflow and step as it begins and ends, inside the task that runs it."""

    def __init__(self, patches: FrameworkPatches) -> None:
        self._patches = patches
        self._open: dict[str, DeclaredAgent] = {}

    def begin(self, id_: str, bound_args: BoundArguments, instance: Any = None, **_: object) -> None:
        event = bound_args.arguments.get("ev")
        if isinstance(instance, Workflow) and id_.startswith(f"{type(instance).__name__}.run-"):
            self._open[id_] = agent = DeclaredAgent(self._patches, self._facts(instance))
            agent.enter()
        elif isinstance(event, AgentSetup) and (running := current_agent()) is not None:
            running.hand_over(_name(event.current_agent_name))
        elif isinstance(event, AgentOutput) and event.retry_messages and (running := current_agent()):
            run = running.started()
            if (turn := run.state.turn) is not None:
                run.note(turn, notes.Unparsed())

    def end(self, id_: str, result: Any = None, err: BaseException | None = None, **_: object) -> None:
        if (declared := self._open.pop(id_, None)) is None:
            return
        declared.leave()
        if result is None:
            declared.end(error=err or asyncio.CancelledError())
        else:
            declared.end(_answer(result.result))

    def _facts(self, workflow: Any) -> AgentFacts:
        if isinstance(workflow, AgentWorkflow):
            name, agents = workflow.root_agent, workflow.agents.values()
        elif isinstance(workflow, BaseWorkflowAgent):
            name, agents = workflow.name, [workflow]
        else:
            return AgentFacts(type(workflow).__name__, role=Role.GROUP, key=workflow)
        offered = [tool for agent in agents for tool in agent.tools or () if isinstance(tool, tools.BaseTool)]
        for tool in offered:
            if isinstance(tool, tools.AsyncBaseTool):  # its class may be the program's own
                _patch_tools(self._patches, type(tool))
        names = {tool.metadata.name for tool in offered}
        return AgentFacts(_name(name), key=workflow, guarded_tools=names)


def _name(name: str) -> str | None:
    return None if name == base_agent.DEFAULT_AGENT_NAME else name


def _answer(result: Any) -> Any:
    return result.response.content if isinstance(result, AgentOutput) else result


def _patch_tools(patches: FrameworkPatches, kind: type) -> None:
    for method in ("call", "acall"):
        patch_tool(patches, kind, method, _tool)


def _tool(tool: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ToolFacts | None:
    if (name := tool.metadata.name) is None:
        return None
    given = {key: value for key, value in kwargs.items() if key != getattr(tool, "ctx_param_name", None)}
    if args:
        given = dict(zip(tool.metadata.get_parameters_dict()["properties"], args, strict=False)) | given

    def make_result(value: Any, is_error: bool) -> Any:
        return tools.ToolOutput(name, str(value), raw_input=given, raw_output=value, is_error=is_error)

    return ToolFacts(name, given, read_result=_tool_result, make_result=make_result)


def _tool_result(output: Any) -> Any:
    """What the model is told. That is the function's own value, if it is only that value as text."""
    if not isinstance(output, tools.ToolOutput):
        return output
    if output.is_error:
        return output.exception or Failed(output.content)
    is_plain = type(output.raw_output) in (dict, list) and str(output.raw_output) == output.content
    return output.raw_output if is_plain else output.content
