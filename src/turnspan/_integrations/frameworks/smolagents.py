"""smolagents: its agents, their tools and managed agents, and their plans."""

import time
from functools import partial
from typing import Any

import smolagents
from smolagents.memory import ActionStep, CallbackRegistry, FinalAnswerStep
from smolagents.remote_executors import RemotePythonExecutor

from turnspan._model.values import Snapshot
from turnspan._turns import notes
from turnspan._wrap.declared import (
    AgentFacts,
    DeclaredTool,
    FrameworkPatches,
    Role,
    ToolFacts,
    current_agent,
    patch_agent,
    patch_tool,
)


def install(patches: FrameworkPatches) -> None:
    """Wrap the methods that run an agent and a tool."""
    patch_agent(patches, smolagents.MultiStepAgent, "run", partial(_agent, patches))
    patch_tool(patches, smolagents.MultiStepAgent, "__call__", _managed_agent)
    patch_tool(patches, smolagents.Tool, "__call__", _tool)
    for executor in (smolagents.LocalPythonExecutor, RemotePythonExecutor):
        _patch_executor(patches, executor)
    call_back = CallbackRegistry.callback

    @patches.replacing(CallbackRegistry, "callback")
    def callback(self: Any, memory_step: Any, **kwargs: Any) -> Any:
        patches.ask(_note_step, memory_step)
        return call_back(self, memory_step, **kwargs)


def _patch_executor(patches: FrameworkPatches, executor: Any) -> None:
    run_code = executor.__call__

    @patches.replacing(executor, "__call__")
    def __call__(self: Any, code_action: str) -> Any:
        start = time.time_ns()
        try:
            output = run_code(self, code_action)
        except Exception as error:
            patches.ask(_record_code, patches, code_action, start, None, error)
            raise
        patches.ask(_record_code, patches, code_action, start, output, None)
        return output


def _record_code(
    patches: FrameworkPatches, code: str, start: int, output: Any, error: Exception | None
) -> None:
    """The tools that code calls are its turn's actions. It is one itself if it calls none, or fails alone."""
    if (agent := current_agent()) is None or agent.run is None or (turn := agent.run.state.turn) is None:
        return
    called = [action for action in turn.actions if action.ran]
    if any(action.error for action in called) or (error is None and (called or output.is_final_answer)):
        return
    DeclaredTool(patches, "code", code if called else None, start=start).end(error=error)


def _note_step(step: Any) -> None:
    """Tell the turn what its reply does not show: that it was unreadable, or the value of its answer."""
    if not isinstance(step, ActionStep) or (agent := current_agent()) is None or (run := agent.run) is None:
        return
    if (turn := run.state.turn) is None:
        return
    if isinstance(step.error, smolagents.AgentParsingError):
        run.note(turn, notes.Unparsed())
    elif step.is_final_answer and step.code_action:
        value = Snapshot(_plain(step.action_output)).value
        run.note(turn, notes.Answer(run.writer.result_text(value, is_pieces=False)))


def _agent(patches: FrameworkPatches, agent: Any, *_: object) -> AgentFacts:
    """Describe an agent. The classes of its model and tools may be the program's own, so are wrapped here."""
    for method in ("generate", "generate_stream"):
        if hasattr(type(agent.model), method):
            patch_agent(patches, type(agent.model), method, _plan)
    tools = {name: tool for name, tool in agent.tools.items() if isinstance(tool, smolagents.Tool)}
    for tool in tools.values():
        patch_tool(patches, type(tool), "__call__", _tool)
    executor = getattr(agent, "python_executor", None)
    runs_tools_here = executor is None or isinstance(executor, smolagents.LocalPythonExecutor)
    return AgentFacts(
        agent.name,
        guarded_tools={*tools, *agent.managed_agents} - {"final_answer"} if runs_tools_here else (),
        read_result=_answer,
        read_item=_take_step,
    )


def _answer(result: Any) -> Any:
    output = result.output if isinstance(result, smolagents.RunResult | FinalAnswerStep) else result
    return _plain(output)


def _plain(value: Any) -> Any:
    return str(value) if isinstance(value, smolagents.AgentText) else value


def _take_step(agent: Any, step: Any) -> None:
    if isinstance(step, FinalAnswerStep):
        agent.answer = _answer(step)


def _plan(_model: Any, _args: Any, kwargs: dict[str, Any]) -> AgentFacts | None:
    """No public method makes a plan, but only a request for one has this stop sequence."""
    is_plan = "<end_plan>" in (kwargs.get("stop_sequences") or ())
    return AgentFacts("planning", role=Role.SIDE_JOB) if is_plan else None


def _tool(tool: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ToolFacts | None:
    if tool.name == "final_answer":  # the run's answer, and no action
        return None
    named = {name: value for name, value in kwargs.items() if name != "sanitize_inputs_outputs"}
    if len(args) == 1 and not named and isinstance(args[0], dict) and args[0].keys() <= tool.inputs.keys():
        named, args = args[0], ()
    return ToolFacts(tool.name, dict(zip(tool.inputs, args, strict=False)) | named, read_result=_plain)


def _managed_agent(agent: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ToolFacts | None:
    return ToolFacts(agent.name, dict(zip(["task"], args, strict=False)) | kwargs) if agent.name else None
