"""CrewAI: its flows and crews, agents by their roles, tools, and the calls that plan, check and remember."""

from functools import partial
from typing import Any

from crewai import Agent, BaseLLM, Crew, CrewOutput, Flow, LLMGuardrail
from crewai.agents.planner_observer import PlannerObserver
from crewai.lite_agent import LiteAgent
from crewai.lite_agent_output import LiteAgentOutput
from crewai.tools.base_tool import BaseTool, Tool
from crewai.tools.structured_tool import CrewStructuredTool
from crewai.tools.tool_failure import ToolFailure
from crewai.utilities.converter import Converter
from crewai.utilities.reasoning_handler import AgentReasoning
from crewai.utilities.string_utils import sanitize_tool_name

from turnspan._base.patching import when_imported
from turnspan._wrap.declared import (
    AgentFacts,
    Failed,
    FrameworkPatches,
    Role,
    ToolFacts,
    patch_agent,
    patch_tool,
)

_SIDE_JOB = AgentFacts(None, role=Role.SIDE_JOB)
_PLANNER = "Task Execution Planner"  # the role of the agent that a crew makes to write its plan


def install(patches: FrameworkPatches) -> None:
    """Wrap public methods. CrewAI's events would not do, since their handlers run later, on other threads."""
    agent = partial(_agent, patches)
    for owner, methods, describe in (
        (Flow, ("kickoff_async", "resume_async"), _flow),
        (Crew, ("kickoff", "akickoff", "replay"), _crew),
        (Agent, ("execute_task", "aexecute_task", "kickoff", "kickoff_async"), agent),
        (LiteAgent, ("kickoff",), agent),
        (AgentReasoning, ("handle_agent_reasoning",), _side_job),
        (PlannerObserver, ("observe",), _side_job),
        (LLMGuardrail, ("__call__",), _side_job),
        (Converter, ("to_pydantic", "ato_pydantic", "to_json", "ato_json"), _side_job),
        (BaseLLM, ("summarize_messages",), _side_job),
    ):
        for method in methods:
            patch_agent(patches, owner, method, describe)
    when_imported(
        patches,
        "crewai.memory.unified_memory",
        lambda _, module: patch_agent(patches, module.Memory, "extract_memories", _side_job),
    )
    for kind in (BaseTool, Tool):
        patch_tool(patches, kind, "run", _tool)
        patch_tool(patches, kind, "arun", _tool)
    for method in ("invoke", "ainvoke"):
        patch_tool(patches, CrewStructuredTool, method, _tool_from_text)


def _side_job(*_: object) -> AgentFacts:
    return _SIDE_JOB


def _flow(flow: Any, *_: object) -> AgentFacts | None:
    """CrewAI's own flows are no groups: one is an agent's loop, and others keep its memory."""
    if type(flow).__module__.startswith("crewai.memory."):
        return _SIDE_JOB
    if flow.is_crewai_internal or flow.stream:
        return None
    return AgentFacts(flow.name or type(flow).__name__, role=Role.GROUP, read_result=_answer)


def _crew(crew: Any, *_: object) -> AgentFacts | None:
    """A crew that streams returns at once, and kicks itself off again when the stream is read."""
    return None if crew.stream else AgentFacts(crew.name, role=Role.GROUP, read_result=_answer)


def _agent(patches: FrameworkPatches, agent: Any, args: Any, kwargs: dict[str, Any]) -> AgentFacts:
    if agent.role == _PLANNER:
        return _SIDE_JOB
    tools = [tool for tool in kwargs.get("tools") or agent.tools or () if isinstance(tool, BaseTool)]
    for tool in tools:  # its class may be the program's own
        patch_tool(patches, type(tool), "run", _tool)
    names = {sanitize_tool_name(tool.name) for tool in tools}
    return AgentFacts(" ".join(agent.role.split()), guarded_tools=names, read_result=_answer)


def _answer(result: Any) -> Any:
    return result.raw if isinstance(result, CrewOutput | LiteAgentOutput) else result


def _tool(tool: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ToolFacts:
    given = dict(zip(tool.args_schema.model_fields, args, strict=False)) | kwargs if args else kwargs
    return ToolFacts(sanitize_tool_name(tool.name), given, read_result=_tool_result)


def _tool_from_text(tool: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ToolFacts:
    given = args[0] if args else kwargs.get("input")
    return ToolFacts(sanitize_tool_name(tool.name), given, read_result=_tool_result)


def _tool_result(result: Any) -> Any:
    return Failed(result.message) if isinstance(result, ToolFailure) else result
