"""LangChain and LangGraph: a graph is an agent, and a middleware's own model call is a side call."""

import inspect
import re
import sys
from collections.abc import Container
from functools import partial
from typing import Any

from turnspan._base.patching import when_imported
from turnspan._runs import active, pauses, scope
from turnspan._wrap.declared import (
    AgentFacts,
    DeclaredAgent,
    Failed,
    FrameworkPatches,
    Role,
    ToolFacts,
    patch_agent,
    patch_tool,
)

_UNNAMED_GRAPH = "LangGraph"
# The nodes in which a prebuilt agent runs its middleware and hooks.
_HOOK_NODE = re.compile(r".+\.(?:before|after)_(?:agent|model)|(?:pre|post)_model_hook")
_HANDOFF_KEY = "__handoff_destination"  # in a tool's metadata, from langgraph-supervisor and langgraph-swarm
_HANDOFF_MODULES = ("langgraph_supervisor.handoff", "langgraph_swarm.handoff")


def _configs(args: Any, kwargs: Any, own: Any = None) -> list[Any]:
    """The configs that apply to `method(input, config)`, strongest first. The last is the caller's."""
    inherited = sys.modules["langchain_core.runnables.config"].ensure_config()
    return [args[1] or {} if len(args) > 1 else kwargs.get("config") or {}, own or {}, inherited]


def _setting(configs: list[Any], *keys: str) -> Any:
    """The first of these keys that a config has, in any of the places where programs put them."""
    places = [place for c in configs for place in (c.get("configurable"), c.get("metadata"), c) if place]
    return next((place[key] for key in keys for place in places if place.get(key) not in (None, "")), None)


def _graph_name(graph: Any, configs: list[Any]) -> str | None:
    if graph.name != _UNNAMED_GRAPH:
        return str(graph.name)
    if len(graph.nodes) == 1:  # an `@entrypoint`, since any other graph also has a node to start from
        return str(*graph.nodes)
    # An agent that is a node of another graph is known by that node's name.
    node = _setting(configs, "langgraph_node") if scope.live().tool is None else None
    name: str | None = _setting(configs[:2], "run_name") or node
    return name


def _describe_graph(graph: Any, args: Any, kwargs: Any) -> AgentFacts:
    configs, nodes = _configs(args, kwargs, graph.config), graph.nodes.values()
    tools = [tool for node in nodes for tool in getattr(node.bound, "tools_by_name", {}).values()]
    return AgentFacts(
        _graph_name(graph, configs),
        user_id=_setting(configs, "user_id"),
        conversation_id=_setting(configs, "thread_id", "session_id"),
        role=Role.GROUP if any(node.subgraphs for node in nodes) else Role.AGENT,
        guarded_tools=_guarded(tools),
        is_resumed=getattr(args[0] if args else kwargs.get("input"), "resume", None) is not None,
        read_item=partial(_read_item, {tool.name: tool.return_direct for tool in tools}),
    )


def _read_item(returns_directly: dict[str, bool], agent: DeclaredAgent, item: Any) -> None:
    """Take an answer that is not the model's text: a structured one, or that of a `return_direct` tool."""
    if type(item) is dict and {"ns", "data"} <= item.keys():
        item = item["data"]
    elif type(item) is tuple and item and type(item[0]) in (str, tuple):  # after its namespace and mode
        item = item[-1]
    if type(item) is tuple and len(item) == 2 and type(item[1]) is dict:  # a message, and where it is from
        if not _HOOK_NODE.fullmatch(str(item[1].get("langgraph_node"))):
            structured = _structured_answer(returns_directly, agent, item[0])
            agent.answer = _answer_in(returns_directly, item[0], structured)
    elif type(item) is dict:
        for state in (item, *item.values()):  # the whole state, or each node's update
            if type(state) is dict and type(messages := state.get("messages")) is list and messages:
                agent.answer = _answer_in(returns_directly, messages[-1], state.get("structured_response"))


def _answer_in(returns_directly: dict[str, bool], last: Any, structured: Any) -> Any:
    if getattr(last, "type", None) != "tool":
        return None
    return last.content if returns_directly.get(last.name) else structured


def _structured_answer(tools: Container[str], agent: DeclaredAgent, message: Any) -> Any:
    """The arguments of the call that this message accepts, if the call is of no tool but of a schema."""
    turn = agent.run.state.turn if agent.run else None
    if turn is None or getattr(message, "status", None) != "success" or message.name in tools:
        return None
    return next((a.input for a in turn.actions if a.call_id == message.tool_call_id and not a.ran), None)


def _describe_executor(executor: Any, args: Any, kwargs: Any) -> AgentFacts:
    configs = _configs(args, kwargs)
    return AgentFacts(
        executor.name or _setting(configs[:1], "run_name"),
        user_id=_setting(configs, "user_id"),
        conversation_id=_setting(configs, "thread_id", "session_id"),
        guarded_tools=_guarded(executor.tools),
        read_result=lambda result: result.get("output"),
    )


def _describe_model_call(model: Any, args: Any, kwargs: Any) -> AgentFacts | None:
    configs = _configs(args, kwargs)
    in_hook = _HOOK_NODE.fullmatch(str(_setting(configs, "langgraph_node")))
    return AgentFacts(None, role=Role.SIDE_JOB) if in_hook or _setting(configs, "lc_source") else None


def _guarded(tools: Any) -> set[str]:
    """The names of the tools that have not replaced the methods which are wrapped here."""
    base = sys.modules["langchain_core.tools.base"].BaseTool
    own = lambda kind: kind is not base and vars(kind).keys() & {"run", "arun"}  # noqa: E731
    return {tool.name for tool in tools if not any(map(own, type(tool).__mro__))}


def _describe_tool(tool: Any, args: Any, kwargs: Any) -> ToolFacts:
    call_id = kwargs.get("tool_call_id")
    arguments = _without_injected(tool, args[0] if args else kwargs.get("tool_input"))

    def make_result(value: Any, is_error: bool) -> Any:
        if not is_error and _HANDOFF_KEY in (tool.metadata or ()):
            # It only moves the graph on, which its recorded text cannot do, so it runs in a replay too.
            module = getattr(getattr(tool, "func", None), "__module__", "")
            if active.replayer is not None and module not in _HANDOFF_MODULES:
                active.replayer.before_running(f"the program's own handoff tool {tool.name}")
            return inspect.unwrap(type(tool).run)(tool, *args, **kwargs)
        if call_id is None:
            return value
        message = sys.modules["langchain_core.messages.tool"].ToolMessage
        return message(value, tool_call_id=call_id, name=tool.name, status="error" if is_error else "success")

    return ToolFacts(tool.name, arguments, call_id, partial(_read_result, call_id), make_result)


def _without_injected(tool: Any, given: Any) -> Any:
    """A call's arguments, less the graph's state and the like, which the model did not write."""
    if not isinstance(given, dict):
        return given
    declared, offered = (getattr(s, "model_fields", {}) for s in (tool.args_schema, tool.tool_call_schema))
    return {
        key: value
        for key, value in given.items()
        if (key in offered or key not in declared) and type(value).__name__ != "ToolRuntime"
    }


def _read_result(call_id: str | None, result: Any) -> Any:
    """What the model is told: the message for this call, which may be inside a `Command`."""
    if call_id is None:
        return result
    for part in result if isinstance(result, list) else [result]:
        update = getattr(part, "update", None)
        messages = update.get("messages") if isinstance(update, dict) else update
        for message in reversed(messages if isinstance(messages, list) else [messages or part]):
            fields = message if isinstance(message, dict) else getattr(message, "__dict__", {})
            if fields.get("tool_call_id") == call_id:
                content = fields.get("content")
                return Failed(content) if fields.get("status") == "error" else content
    return result


def install(patches: FrameworkPatches) -> None:
    """Wrap the methods that every other way to call a graph, a tool or a model goes through."""

    def wrap(patch: Any, describe: Any, module: str, owner: str, *methods: str) -> None:
        def wrap_methods(_: object, imported: Any) -> None:
            for method in methods:
                patch(patches, getattr(imported, owner), method, describe)

        when_imported(patches, module, wrap_methods)

    def notice_pauses(_: object, errors: Any) -> None:
        """A graph catches its own exception, so a pause is noticed when that is made."""
        original = errors.GraphInterrupt.__init__

        @patches.replacing(errors.GraphInterrupt, "__init__")
        def initialise(self: Any, /, *args: Any, **kwargs: Any) -> None:
            original(self, *args, **kwargs)
            patches.ask(pauses.note_pause, scope.live())

    runs, calls = ("stream", "astream"), ("invoke", "ainvoke")
    wrap(patch_agent, _describe_graph, "langgraph.pregel", "Pregel", *runs)
    wrap(patch_agent, _describe_executor, "langchain_classic.agents.agent", "AgentExecutor", *runs, *calls)
    wrap(
        patch_agent,
        _describe_model_call,
        "langchain_core.language_models.chat_models",
        "BaseChatModel",
        *calls,
    )
    wrap(patch_tool, _describe_tool, "langchain_core.tools.base", "BaseTool", "run", "arun")
    when_imported(patches, "langgraph.errors", notice_pauses)
    # A target on one of these would take the tool's message for its result, and could not replay it.
    targets = {f"langchain_core.tools.base:BaseTool.{method}" for method in calls}
    patches.runtime.needless_targets |= targets
    patches.on_undo(partial(patches.runtime.needless_targets.difference_update, targets))
