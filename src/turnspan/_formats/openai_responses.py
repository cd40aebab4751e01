"""The Responses API."""

import re
from collections.abc import Iterator
from typing import Any

from turnspan._formats import server_sent_events, wire
from turnspan._formats.openai_chat import content_parts
from turnspan._formats.usage import openai_usage
from turnspan._formats.wire import Body, count, dicts, mapping, string
from turnspan._formats.wire_format import WireFormat
from turnspan._model import names
from turnspan._model.records import Message, Part, Reply, Request, Server

_NOT_PARAMETERS = frozenset({"input", "instructions", "model", "tools"})
# No field is required, but a request has at least one of these.
_REQUEST_FIELDS = frozenset(
    {"input", "instructions", "model", "prompt", "previous_response_id", "conversation"}
)
# Calls that the program runs, each with the key of its input. The server runs the others.
_LOCAL_CALLS = {
    "computer_call": "action",
    "local_shell_call": "action",
    "shell_call": "action",
    "apply_patch_call": "operation",
}
_LOCAL_TOOLS = {"computer_use_preview": "computer"}
_TERMINAL_EVENTS = ("response.completed", "response.incomplete", "response.failed")


def _read_item(item: Any) -> Message:
    if type(item) is not dict:
        return {"role": "user", "parts": content_parts(item)}
    kind = string(item.get("type")) or "message"
    if kind == "message":
        return {"role": string(item.get("role")) or "user", "parts": content_parts(item.get("content"))}
    if kind.endswith("_output"):
        return {
            "role": "tool",
            "parts": [wire.tool_result(item.get("call_id"), _output_parts(item.get("output")))],
        }
    return {"role": "user" if kind.endswith("_response") else "assistant", "parts": _model_parts(kind, item)}


def _output_parts(output: Any) -> list[Part]:
    if "image_url" in mapping(output):
        return [wire.linked("image", output["image_url"])]
    typed = type(output) is list and all("type" in mapping(part) for part in output)
    return content_parts(output if typed else wire.as_text(output))


def _model_parts(kind: str, item: Body) -> list[Part]:
    call_id = item.get("call_id")
    if kind == "function_call":
        return [wire.tool_call(call_id, item.get("name"), item.get("arguments"))]
    if kind == "custom_tool_call":
        return [wire.tool_call(call_id, item.get("name"), item.get("input"), is_json=False)]
    if kind in _LOCAL_CALLS:
        return [wire.tool_call(call_id, kind.removesuffix("_call"), item.get(_LOCAL_CALLS[kind]))]
    if kind == "reasoning":
        pieces = dicts(item.get("content")) or dicts(item.get("summary"))
        text = "\n".join(wire.as_text(piece.get("text")) for piece in pieces)
        return [{"type": "reasoning", "content": text}] if text else []
    if kind.endswith("_call"):
        given = {key: item[key] for key in ("action", "arguments", "queries", "code") if item.get(key)}
        name = string(item.get("name")) or kind.removesuffix("_call")
        return [{"type": "server_tool_call", "name": name, "server_tool_call": {"type": kind, **given}}]
    return [wire.other(kind)]


def _read_tool(tool: Body) -> Body:
    found = wire.definition(tool.get("type"), tool)
    return {**found, "name": _LOCAL_TOOLS.get(found["name"], found["name"])}


def _read_request(url: str, body: Body, server: Server) -> Request:
    given, conversation = body.get("input"), body.get("conversation")
    sampling = {**wire.sampling(body), names.OPENAI_API_TYPE: "responses"}
    if previous := string(body.get("previous_response_id")):
        sampling[names.PREVIOUS_RESPONSE_ID] = previous
    tools = wire.sequence(body.get("tools"))
    if any(mapping(tool).get("type") == "namespace" for tool in tools):
        tools = [inner for tool in tools for inner in dicts(mapping(tool).get("tools")) or [tool]]
    return Request(
        "responses",
        string(body.get("model")),
        [{"role": "user", "content": given}] if isinstance(given, str) else wire.sequence(given),
        _read_item,
        server,
        instructions=string(body.get("instructions")),
        tools=tools,
        convert_tool=_read_tool,
        sampling=sampling,
        parameters={key: value for key, value in body.items() if key not in _NOT_PARAMETERS},
        previous_response_id=previous,
        server_conversation=string(conversation) or string(mapping(conversation).get("id")),
    )


def read_reply(body: Body) -> Reply:
    parts = [part for item in dicts(body.get("output")) for part in _read_item(item)["parts"]]
    reason = string(mapping(body.get("incomplete_details")).get("reason"))
    if reason is None and body.get("status") in ("completed", None):
        reason = "tool_calls" if any(part["type"] == "tool_call" for part in parts) else "stop"
    return Reply(
        [{"role": "assistant", "parts": parts, "finish_reason": wire.finish_reason(reason)}],
        string(body.get("id")),
        string(body.get("model")),
        [reason] if reason else [],
        openai_usage(body),
        string(body.get("service_tier")),
        error=wire.error_of(body),
        wire=body,
    )


class _Accumulator:
    """Joins a stream's events into a response."""

    def __init__(self) -> None:
        self.complete = False
        self._response: Body = {}
        self._items: dict[int, Body] = {}
        self._pieces: dict[int, list[str]] = {}

    def add(self, event: Body) -> bool:
        kind, index = string(event.get("type")) or "", count(event.get("output_index")) or 0
        if kind.endswith(".delta"):
            if type(event.get("delta")) is str and "audio" not in kind:
                self._pieces.setdefault(index, []).append(event["delta"])
        elif kind in ("response.output_item.added", "response.output_item.done"):
            self._items[index] = mapping(event.get("item"))
            self._pieces.pop(index, None)
        elif type(event.get("response")) is dict:
            self._response = event["response"]
            self.complete = kind in _TERMINAL_EVENTS
        elif kind == "error" or event.get("error"):
            self._response = {**self._response, "error": event.get("error") or event}
            return True
        return self.complete

    def body(self) -> Body:
        if self.complete and self._response.get("output"):
            return self._response
        indexes = sorted(self._items.keys() | self._pieces.keys())
        return {"status": "in_progress", **self._response, "output": [self._item(index) for index in indexes]}

    def _item(self, index: int) -> Body:
        item = self._items.get(index) or {"type": "message", "role": "assistant"}
        if index not in self._pieces:
            return item
        text, kind = "".join(self._pieces[index]), item.get("type")
        if kind == "message":
            return {**item, "content": [{"type": "output_text", "text": text, "annotations": []}]}
        if kind == "reasoning":
            return {**item, "summary": [{"type": "summary_text", "text": text}]}
        return {**item, "input" if kind == "custom_tool_call" else "arguments": text}


def _write_stream(reply: Body, request: Body, is_whole: bool) -> Iterator[bytes]:
    """A recorded reply as numbered events. Each text comes in one piece."""
    for number, event in enumerate(_events(reply)):
        yield server_sent_events.named_frame({**event, "sequence_number": number})


def _events(reply: Body) -> Iterator[Body]:
    status = reply.get("status")
    if "id" in reply:
        begun: Body = {**wire.without(reply, "error"), "status": "in_progress", "output": [], "usage": None}
        yield {"type": "response.created", "response": begun}
        yield {"type": "response.in_progress", "response": begun}
    for index, item in enumerate(dicts(reply.get("output"))):
        yield from _item_events(item, index)
    if status in ("completed", "incomplete", "failed"):
        yield {"type": f"response.{status}", "response": reply}
    elif error := mapping(reply.get("error")):
        yield error if error.get("type") == "error" else {"type": "error", "error": error}


# For each list in an output item: the stem of its part events, and the key that numbers the parts.
_PART_LISTS = {
    "content": ("response.content_part", "content_index"),
    "summary": ("response.reasoning_summary_part", "summary_index"),
}
_CALL_INPUTS = {"function_call": "arguments", "custom_tool_call": "input", "mcp_call": "arguments"}


def _item_events(item: Body, index: int) -> Iterator[Body]:
    kind, place = item.get("type", ""), {"output_index": index, "item_id": item.get("id", "")}
    lists = [key for key in _PART_LISTS if type(item.get(key)) is list]
    empty: dict[str, Any] = {key: [] for key in lists}
    if (input_key := _CALL_INPUTS.get(kind)) is not None:
        empty[input_key] = ""
    yield {"type": "response.output_item.added", "output_index": index, "item": {**item, **empty}}
    if input_key is not None:
        stem, text = f"response.{kind}_{input_key}", item.get(input_key, "")
        yield {"type": f"{stem}.delta", **place, "delta": text}
        yield {"type": f"{stem}.done", **place, "name": item.get("name"), input_key: text}
    for key in lists:
        stem, index_key = _PART_LISTS[key]
        for number, part in enumerate(dicts(item[key])):
            yield from _part_events(part, stem, {**place, index_key: number})
    yield {"type": "response.output_item.done", "output_index": index, "item": item}


def _part_events(part: Body, stem: str, place: Body) -> Iterator[Body]:
    kind = part.get("type")
    key = "refusal" if kind == "refusal" else "text"
    name = "reasoning_summary_text" if kind == "summary_text" else kind
    yield {"type": f"{stem}.added", **place, "part": {**part, key: ""}}
    yield {"type": f"response.{name}.delta", **place, "delta": part.get(key, ""), "logprobs": []}
    yield {"type": f"response.{name}.done", **place, key: part.get(key, ""), "logprobs": []}
    yield {"type": f"{stem}.done", **place, "part": part}


FORMAT = WireFormat(
    api_names=("responses",),
    provider="openai",
    key_variable="OPENAI_API_KEY",
    path=re.compile(r"(?:^|/)responses$"),
    is_request=lambda body: not _REQUEST_FIELDS.isdisjoint(body),
    read_request=_read_request,
    is_reply=lambda body: type(body.get("output")) is list,
    read_reply=read_reply,
    framing=server_sent_events.FRAMING,
    accumulator=_Accumulator,
    write_stream=_write_stream,
)
