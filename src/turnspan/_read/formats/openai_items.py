"""The items of the Responses API, read as messages and parts."""

from typing import Any

from turnspan._model.records import APPROVED, Message, Part, text_part
from turnspan._read.formats import wire
from turnspan._read.formats.openai_chat import content_parts
from turnspan._read.formats.wire import Body, dicts, mapping, string

# Built-in calls that the program runs, each with the keys that may hold its input.
_LOCAL_CALLS = {
    "computer_call": ("actions", "action"),
    "local_shell_call": ("action",),
    "shell_call": ("action",),
    "apply_patch_call": ("operation",),
}
_LOCAL_TOOLS = {"computer_use_preview": "computer"}
_SERVER_OUTPUTS = ("clock_call_output", "program_output")
_INPUT_KEYS = ("action", "arguments", "input", "queries", "code", "revised_prompt", "file_id", "video_id")
_RESULT_KEYS = ("output", "outputs", "result", "results", "error")
_BOOKKEEPING = ("type", "id", "call_id", "status", "execution", "created_by")
_SETTINGS = ("additional_tools", "configuration_update", "compaction_trigger")


def read_item(item: Any) -> Message:
    """One item of a request's input."""
    if type(item) is not dict:
        return {"role": "user", "parts": content_parts(item)}
    kind = string(item.get("type")) or "message"
    if kind == "message":
        return {"role": string(item.get("role")) or "user", "parts": _message_parts(item)}
    if kind == "mcp_approval_response":
        return {"role": "tool", "parts": [_approval(item)]}
    if kind.endswith("_output") and not _is_run_by_server(kind, item):
        return {"role": "tool", "parts": [_result(kind, item)]}
    if kind in _SETTINGS:
        return {"role": string(item.get("role")) or "developer", "parts": _model_parts(kind, item)}
    return {"role": "user" if kind.endswith("_response") else "assistant", "parts": _model_parts(kind, item)}


def read_output(items: list[Body]) -> list[Part]:
    """All the items of a response. A call whose output is among them was run by the server."""
    kinds = [string(item.get("type")) or "message" for item in items]
    outputs = [item for kind, item in zip(kinds, items, strict=True) if kind.endswith("_output")]
    answered = {string(item.get("call_id")) for item in outputs} - {None}
    parts: list[Part] = []
    for kind, item in zip(kinds, items, strict=True):
        if kind == "message":
            parts += wire.with_texts_joined(_message_parts(item))
        elif kind.endswith("_output") or string(item.get("call_id")) in answered:
            parts += _server_parts(kind, item)
        else:
            parts += _model_parts(kind, item)
    if all(part["type"] == "reasoning" for part in parts):
        # If the reply is only commentary, that is its text and not its reasoning.
        remarks = [item for item in items if item.get("phase") == "commentary"]
        if remarks:
            others = read_output([item for item in items if item.get("phase") != "commentary"])
            return others + [part for item in remarks for part in content_parts(item.get("content"))]
    return parts


def flat_tools(tools: list[Any]) -> list[Any]:
    """The tools, with each namespace replaced by the tools in it."""
    if not any(mapping(tool).get("type") == "namespace" for tool in tools):
        return tools
    return [inner for tool in tools for inner in dicts(mapping(tool).get("tools")) or [tool]]


def read_tool(tool: Body) -> Body:
    found = wire.definition(tool.get("type"), tool)
    return {**found, "name": _LOCAL_TOOLS.get(found["name"], found["name"])}


def _message_parts(item: Body) -> list[Part]:
    parts = content_parts(item.get("content"))
    if item.get("phase") != "commentary" and not _is_sub_agents(item):
        return parts
    return [{**part, "type": "reasoning"} if part["type"] == "text" else part for part in parts]


def _is_sub_agents(item: Body) -> bool:
    """Whether a sub-agent wrote it. Agents are named by paths, such as `/root` and `/root/researcher`."""
    return "/" in (string(mapping(item.get("agent")).get("agent_name")) or "").strip("/")


def _is_run_by_server(kind: str, item: Body) -> bool:
    is_hosted = mapping(item.get("environment")).get("type") == "container_reference"
    return is_hosted or item.get("execution") == "server" or kind in _SERVER_OUTPUTS


def _tools_in(item: Body) -> list[Body]:
    """The definitions of the tools that an item adds to those on offer."""
    tools = item.get("tools")
    return list(map(read_tool, flat_tools(dicts(mapping(tools).get("add", tools)))))


def _approval(item: Body) -> Part:
    is_approved, reason = item.get("approve") is True, string(item.get("reason"))
    said = ("approved" if is_approved else "denied") + (f": {reason}" if reason else "")
    return {
        **wire.tool_result(item.get("approval_request_id"), [text_part(said)]),
        APPROVED: is_approved,
    }


def _result(kind: str, item: Body) -> Part:
    """What the program sends back for a call that it ran."""
    call_id = item.get("id" if kind == "local_shell_call_output" and "call_id" not in item else "call_id")
    if kind == "tool_search_output":
        tools = _tools_in(item)
        found = text_part(wire.as_text([tool["name"] for tool in tools]))
        return wire.adding_tools(wire.tool_result(call_id, [found]), tools)
    result = wire.tool_result(call_id, _output_parts(item.get("output")))
    return {**result, "is_error": True} if item.get("status") == "failed" else result


def _output_parts(output: Any) -> list[Part]:
    if "image_url" in mapping(output):
        return [wire.linked("image", output["image_url"])]
    typed = type(output) is list and all("type" in mapping(part) for part in output)
    return content_parts(output if typed else wire.as_text(output))


def _model_parts(kind: str, item: Body) -> list[Part]:
    if kind == "reasoning":
        pieces = dicts(item.get("content")) or dicts(item.get("summary"))
        text = "\n".join(wire.as_text(piece.get("text")) for piece in pieces)
        return [{"type": "reasoning", "content": text}] if text else []
    if not _is_run_by_server(kind, item) and (call := _local_call(kind, item)) is not None:
        return [call]
    if kind.endswith(("_call", "_output")) or kind == "program":
        return _server_parts(kind, item)
    if item.get("error"):  # such as a list of tools that could not be fetched
        return [wire.server_result(item.get("id"), kind, {"error": item["error"]})]
    return [wire.adding_tools(wire.other(kind), _tools_in(item) if kind in _SETTINGS else [])]


def _local_call(kind: str, item: Body) -> Part | None:
    """The item as a call that waits for the program, if it is one."""
    call_id, name = item.get("call_id"), kind.removesuffix("_call")
    if kind == "function_call":
        return wire.tool_call(call_id, item.get("name"), item.get("arguments"))
    if kind == "custom_tool_call":
        return wire.tool_call(call_id, item.get("name"), item.get("input"), is_json=False)
    if kind == "mcp_approval_request":
        return wire.vouched_for(wire.tool_call(item.get("id"), item.get("name"), item.get("arguments")))
    if kind in _LOCAL_CALLS:
        return wire.tool_call(call_id, name, next(filter(None, map(item.get, _LOCAL_CALLS[kind])), None))
    if item.get("execution") == "client":
        given = {key: value for key, value in wire.without(item, *_BOOKKEEPING).items() if value is not None}
        return wire.vouched_for(wire.tool_call(call_id, name, given.get("arguments", given)))
    return None


def _server_parts(kind: str, item: Body) -> list[Part]:
    """A call that the server ran, its result, or both."""
    call_id = item.get("call_id") or item.get("id")
    result = {key: item[key] for key in _RESULT_KEYS if item.get(key)}
    if item.get("status") in ("failed", "incomplete"):
        result["status"] = item["status"]
    if kind.endswith("_output"):
        if tools := _tools_in(item):
            result["tools"] = [tool["name"] for tool in tools]
        return [wire.adding_tools(wire.server_result(call_id, kind, result), tools)]
    given = {key: item[key] for key in _INPUT_KEYS if item.get(key)}
    parts = [wire.server_call(call_id, string(item.get("name")) or kind.removesuffix("_call"), kind, given)]
    if item.get("approval_request_id"):
        parts[0][APPROVED] = True
    if kind == "image_generation_call" and "result" in result:
        result["result"] = wire.blob("image", result["result"])
    return [*parts, wire.server_result(call_id, kind, result)] if result else parts
