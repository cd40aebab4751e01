"""Cohere's Chat API, version 1, which keeps the latest message apart from the history."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from turnspan._model.records import Message, Part, Reply, Request, Server
from turnspan._read.formats import cohere, fields, json_lines, wire
from turnspan._read.formats.wire import Body, dicts, mapping, string
from turnspan._read.formats.wire_format import Paths

_ROLES = {"CHATBOT": "assistant", "SYSTEM": "system", "TOOL": "tool"}
_TYPES = {
    "str": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
    "list": "array",
    "dict": "object",
}
_OWN_KEYS = frozenset({"preamble", "tool_results", "prompt_truncation", "force_single_step"})
_OWN_MODEL = re.compile(r"command|c4ai|aya-|-ft$")
_EVENTS = ("stream-start", "text-generation", "tool-calls-generation", "stream-end")


def _is_request(body: Body) -> bool:
    """Whether a body is for Cohere. Other chat apps also take a `message` at this path."""
    if type(body.get("message")) is not str and type(body.get("tool_results")) is not list:
        return False
    return (
        not _OWN_KEYS.isdisjoint(body)
        or _OWN_MODEL.search(string(body.get("model")) or "") is not None
        or any(each.get("role") == "CHATBOT" for each in dicts(body.get("chat_history")))
        or any("parameter_definitions" in tool for tool in dicts(body.get("tools")))
    )


def _parts(text: Any, calls: Any) -> list[Part]:
    made = [wire.tool_call(None, call.get("name"), call.get("parameters") or {}) for call in dicts(calls)]
    return fields.texts(text) + made


def _read_message(item: Any) -> Message:
    message = mapping(item)
    parts = _parts(message.get("message"), message.get("tool_calls"))
    for result in dicts(message.get("tool_results")):
        outputs = wire.sequence(result.get("outputs"))
        name = mapping(result.get("call")).get("name")
        parts.append(fields.result(None, name, outputs[0] if len(outputs) == 1 else outputs))
    return fields.message(_ROLES.get((string(message.get("role")) or "").upper(), "user"), parts)


def _read_tool(tool: Body) -> Body:
    given = {name: mapping(each) for name, each in mapping(tool.get("parameter_definitions")).items()}
    properties: Body = {}
    for name, each in given.items():
        kind = _TYPES.get((string(each.get("type")) or "").partition("[")[0].lower())
        properties[name] = {
            key: value for key, value in (("type", kind), ("description", each.get("description"))) if value
        }
    required = [name for name, each in given.items() if each.get("required")]
    schema = {"type": "object", "properties": properties, "required": required}
    return wire.definition("function", {**tool, "parameters": schema})


def _read_request(url: str, body: Body, server: Server) -> Request:
    latest = [
        {"role": role, key: body[key]}
        for role, key in (("USER", "message"), ("TOOL", "tool_results"))
        if body.get(key)
    ]
    return Request(
        "cohere_chat_v1",
        string(body.get("model")),
        wire.sequence(body.get("chat_history")) + latest,
        _read_message,
        server,
        instructions=string(body.get("preamble")) or None,
        tools=dicts(body.get("tools")),
        convert_tool=_read_tool,
        sampling=fields.sampling(body, cohere.SAMPLING, is_streamed=body.get("stream") is True),
        parameters=wire.without(
            body, "model", "message", "chat_history", "tool_results", "preamble", "tools"
        ),
        server_conversation=string(body.get("conversation_id")),
    )


def _read_reply(body: Body) -> Reply:
    reason = string(body.get("finish_reason"))
    return Reply(
        [fields.output(_parts(body.get("text"), body.get("tool_calls")), reason, cohere.FINISH_REASONS)],
        string(body.get("response_id")) or string(body.get("generation_id")),
        finish_reasons=[reason] if reason else [],
        usage=cohere.read_usage(body.get("meta")),
        wire=body,
    )


class _Accumulator:
    """Keeps what a stream has said, until its last event gives the whole reply."""

    def __init__(self) -> None:
        self.complete = False
        self._reply: Body = {}
        self._texts: list[str] = []

    def add(self, event: Body) -> bool:
        kind = event.get("event_type")
        if kind == "text-generation":
            self._texts.append(wire.as_text(event.get("text")))
        elif kind in ("stream-start", "tool-calls-generation"):
            self._reply.update(wire.without(event, "event_type", "is_finished"))
        elif kind == "stream-end":
            self._reply.update(mapping(event.get("response")), finish_reason=event.get("finish_reason"))
            self.complete = True
        return self.complete

    def body(self) -> Body:
        return {"generation_id": None, "text": "".join(self._texts), **self._reply}


def _write_stream(reply: Body, request: Body, is_whole: bool) -> Iterator[bytes]:
    def line(kind: str, **given: Any) -> bytes:
        return json_lines.frame({"is_finished": kind == "stream-end", "event_type": kind, **given})

    yield line("stream-start", generation_id=reply.get("generation_id"))
    if reply.get("tool_calls"):
        yield line("tool-calls-generation", text=reply.get("text"), tool_calls=reply["tool_calls"])
    elif reply.get("text"):
        yield line("text-generation", text=reply["text"])
    if reply.get("finish_reason"):
        yield line("stream-end", finish_reason=reply["finish_reason"], response=reply)


FORMAT = replace(
    cohere.FORMAT,
    api_names=("cohere_chat_v1",),
    paths=Paths("v1/chat"),
    is_request=_is_request,
    read_request=_read_request,
    is_reply=lambda body: "generation_id" in body and type(body.get("text")) is str,
    read_reply=_read_reply,
    framing=replace(json_lines.FRAMING, content_type="application/stream+json"),
    accumulator=_Accumulator,
    is_event=lambda event: event.get("event_type") in _EVENTS,
    write_stream=_write_stream,
)
