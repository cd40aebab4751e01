"""Pydantic AI. Every way to run an agent goes through `Agent.iter`."""

import inspect
import json
import re
import sys
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import is_dataclass, replace
from functools import partial
from types import FrameType
from typing import Any

import wrapt
from opentelemetry import trace

from turnspan._checks.specs import wrapped_tools
from turnspan._model import evidence
from turnspan._model.values import Snapshot
from turnspan._runs import active, scope
from turnspan._runs.forwarding import WaitingSpan
from turnspan._runs.scope import Activation
from turnspan._wrap.declared import (
    AgentFacts,
    DeclaredAgent,
    DeclaredTool,
    FrameworkPatches,
    Outcome,
    Role,
    ToolFacts,
    current_agent,
    patch_agent,
    patch_tool,
)

# How a `Snapshot` shows an object that it cannot copy. That may be an iterator, which writing would use up.
_UNKNOWN_OBJECT = re.compile(r"'<\w+>'")


def install(patches: FrameworkPatches) -> None:
    """Declare Pydantic AI's runs, tools, rejected answers and summaries."""
    library = sys.modules["pydantic_ai"]
    _patch_runs(patches, library)
    _patch_tools(patches, library)
    capabilities = library.capabilities
    for owner, method in [
        (capabilities.ProcessHistory, "process_history"),
        (capabilities.Hooks, "process_history"),
        (capabilities.CombinedCapability, "compact_history"),
    ]:
        patch_agent(patches, owner, method, lambda *_: AgentFacts(None, role=Role.SIDE_JOB))


def _patch_runs(patches: FrameworkPatches, library: Any) -> None:
    iterate = library.Agent.iter

    @patches.replacing(library.Agent, "iter")
    def iterate_declared(self: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("infer_name", True) and self.name is None:
            # The library would look for the agent's variable in our frame, and not in its caller's.
            self.name, kwargs["infer_name"] = _variable_holding(self, sys._getframe(1)), False
        if (replayer := active.replayer) is not None:
            for name in _output_functions(kwargs.get("output_type") or self.output_type):
                if name not in wrapped_tools:
                    replayer.before_running(f"the output function {name}, which is not wrapped,")
        return declared_run(self, iterate(self, *args, **kwargs), kwargs.get("user_id"))

    @asynccontextmanager
    async def declared_run(agent: Any, manager: Any, user_id: object) -> AsyncIterator[Any]:
        declared = DeclaredAgent(patches, facts := AgentFacts(agent.name, user_id, key=agent))
        ours = declared.declared
        # The library's own span opens before any model call, and must start the run to be in its trace.
        outer = declared.scope.trace_context()
        span = WaitingSpan(lambda: None if ours.ended or ours.is_side_job else declared.started(), outer)
        with Activation(declared.scope, trace.set_span_in_context(span, outer)):
            try:
                async with manager as run:
                    with patches.fitting():  # the id may be given, made up, or taken from the history
                        ours.learn(replace(facts, conversation_id=run.conversation_id))
                        if ours.run is not None:
                            ours.run.writer.join_conversation(run.conversation_id)
                    yield run
            except BaseException as error:
                declared.end(error=error)
                raise
            with patches.fitting():
                answer = None if run.result is None else run.result.output
                declared.end(Outcome.PAUSED if isinstance(answer, library.DeferredToolRequests) else answer)


def _output_functions(output: Any) -> list[str]:
    """The names of the functions in an `output_type`. The model calls them, and no toolset sees that."""
    if isinstance(choices := getattr(output, "values", None), Mapping):
        output = list(choices.values())
    if isinstance(output, list | tuple):
        return [name for each in output for name in _output_functions(each)]
    if isinstance(output, partial):
        return _output_functions(output.func)
    if inspect.isroutine(output):
        return [output.__name__]
    inner = not isinstance(output, type) and (
        getattr(output, "output", None) or getattr(output, "outputs", None)
    )
    return _output_functions(inner) if inner else []


def _variable_holding(agent: Any, frame: FrameType | None) -> str | None:
    while frame is not None and (
        frame.f_locals.get("self") is agent or frame.f_globals.get("__name__") == "contextlib"
    ):
        frame = frame.f_back
    variables = [] if frame is None else [*frame.f_locals.items(), *frame.f_globals.items()]
    return next((name for name, value in variables if value is agent), None)


def _patch_tools(patches: FrameworkPatches, library: Any) -> None:
    manager = library.tool_manager.ToolManager
    prepare, execute = manager.for_run_step, manager.execute_output_tool_call
    patch_tool(patches, library.toolsets.CombinedToolset, "call_tool", _describe_tool)

    def reject(validated: Any, error: BaseException | None) -> None:
        if error is not None and not validated.ctx.partial_output:  # half an answer is not expected to fit
            tool = DeclaredTool(patches, validated.call.tool_name, call_id=validated.call.tool_call_id)
            if not tool.is_repeat and tool.call is not None:
                evidence.FRAMEWORK.write(tool.call.span.data, patches.name)  # a replay need not fear it
            tool.end(error=error)

    async def validate(original: Any, *args: Any, **kwargs: Any) -> Any:
        validated = await original(*args, **kwargs)
        with patches.fitting():
            reject(validated, validated.validation_error)
        return validated

    for name in ("validate_tool_call", "validate_output_tool_call"):
        checked = wrapt.FunctionWrapper(getattr(manager, name), lambda f, _, a, k: validate(f, *a, **k))
        patches.replace(manager, name, checked)

    @patches.replacing(manager, "for_run_step")
    async def start_turn(*args: Any, **kwargs: Any) -> Any:
        prepared = await prepare(*args, **kwargs)
        with patches.fitting():
            if (agent := current_agent()) is not None:
                agent.guarded_tools = _guarded_tools(prepared)
        return prepared

    @patches.replacing(manager, "execute_output_tool_call")
    async def accept_answer(self: Any, validated: Any, **kwargs: Any) -> Any:
        try:
            answer = await execute(self, validated, **kwargs)
        except Exception as error:
            with patches.fitting():
                reject(validated, error)
            raise
        with patches.fitting():
            if not validated.ctx.partial_output and (agent := current_agent()) is not None:
                await agent.accept(answer)
        return answer


def _guarded_tools(manager: Any) -> set[str]:
    """The output tools, and those in the agent's toolsets. A capability may run others by itself."""
    kinds = {tool.name: tool.kind for tool in manager.tool_defs if tool.kind != "external"}
    combined = {name for name in kinds if hasattr(manager.tools[name], "source_toolset")}
    return combined | {name for name, kind in kinds.items() if kind == "output"}


def _describe_tool(_toolset: Any, args: Any, kwargs: Any) -> ToolFacts | None:
    given = dict(zip(("name", "tool_args", "ctx"), args, strict=False)) | kwargs
    call_id, outer = given["ctx"].tool_call_id, scope.in_force().tool
    if outer is not None and outer.action.call_id in (None, call_id):
        return None  # a toolset inside another, which may know the tool by another name
    return ToolFacts(given["name"], given["tool_args"], call_id, _as_sent)


def _as_sent(result: Any) -> Any:
    """The model reads a program's own objects as JSON, which a replay can give back."""
    kinds, copy = set(map(type, result if type(result) in (list, tuple) else [result])), Snapshot(result)
    if copy.exact or any(kind.__module__.startswith("pydantic_ai.") for kind in kinds):
        return result
    is_record = all(is_dataclass(kind) or hasattr(kind, "model_fields") for kind in kinds)
    if is_record or not _UNKNOWN_OBJECT.search(repr(copy.value)):
        with suppress(ValueError):  # the library raises it again
            text = sys.modules["pydantic_ai"].ToolReturnPart("", result).model_response_str()
            return json.loads(text) if type(copy.value) in (dict, list) else text
    return result
