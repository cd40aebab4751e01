"""Cohere's Chat API, version 2."""

from collections.abc import Iterator
from typing import Any

from turnspan._model.records import Message, Part, Reply, Request, Server, Usage
from turnspan._read.formats import fields, server_sent_events, wire
from turnspan._read.formats.wire import Body, count, dicts, mapping, string
from turnspan._read.formats.wire_format import Paths, WireFormat

SAMPLING = {"p": "top_p", "k": "top_k"}
FINISH_REASONS = {
    "COMPLETE": "stop",
    "STOP_SEQUENCE": "stop",
    "TOOL_CALL": "tool_call",
    "MAX_TOKENS": "length",
    "ERROR_LIMIT": "length",
    "ERROR_TOXIC": "content_filter",
    "ERROR": "error",
    "TIMEOUT": "error",
}
_EVENTS = ("message-start", "content-delta", "tool-plan-delta", "tool-call-start", "message-end")


def _content_parts(content: Any) -> list[Part]:
    if type(content) is not list:
        return fields.texts(content)
    parts: list[Part] = []
    for block in dicts(content):
        kind = block.get("type") or "text"
        if kind == "text":
            parts += fields.texts(block.get("text"))
        elif kind == "thinking":
            parts += fields.texts(block.get("thinking"), "reasoning")
        elif kind == "document":
            parts += fields.texts(mapping(block.get("document")).get("data"))
        elif kind == "image_url":
            parts.append(wire.linked("image", mapping(block.get("image_url")).get("url")))
        else:
            parts.append(wire.other(kind))
    return parts


def _parts(message: Body) -> list[Part]:
    parts = fields.texts(message.get("tool_plan"), "reasoning") + _content_parts(message.get("content"))
    for call in dicts(message.get("tool_calls")):
        function = mapping(call.get("function"))
        given = function.get("arguments")
        # A tool that takes nothing is called with "null".
        parts.append(
            wire.tool_call(call.get("id"), function.get("name"), "" if given in (None, "null") else given)
        )
    return parts


def _read_message(item: Any) -> Message:
    message = mapping(item)
    role, parts = string(message.get("role")) or "user", _parts(message)
    return fields.message(
        role, [wire.tool_result(message.get("tool_call_id"), parts)] if role == "tool" else parts
    )


def _read_request(url: str, body: Body, server: Server) -> Request:
    parameters = wire.without(body, "model", "messages", "tools")
    if choice := string(body.get("tool_choice")):
        parameters["tool_choice"] = choice.lower()  # as most formats write it
    return Request(
        "cohere_chat",
        string(body.get("model")),
        wire.sequence(body.get("messages")),
        _read_message,
        server,
        tools=dicts(body.get("tools")),
        convert_tool=lambda tool: wire.definition("function", mapping(tool.get("function"))),
        sampling=fields.sampling(body, SAMPLING, is_streamed=body.get("stream") is True),
        parameters=parameters,
    )


def read_usage(reported: Any) -> Usage:
    """The billed tokens, if they are reported. The other counts include Cohere's own free prompt."""
    usage = mapping(reported)
    billed = mapping(usage.get("billed_units"))
    found = Usage(count(billed.get("input_tokens")), count(billed.get("output_tokens")))
    if found.input is not None or found.output is not None:
        return found
    used = mapping(usage.get("tokens"))
    return Usage(
        count(used.get("input_tokens")), count(used.get("output_tokens")), count(usage.get("cached_tokens"))
    )


def _read_reply(body: Body) -> Reply:
    reason = string(body.get("finish_reason"))
    return Reply(
        [fields.output(_parts(mapping(body.get("message"))), reason, FINISH_REASONS)],
        string(body.get("id")),
        finish_reasons=[reason] if reason else [],
        usage=read_usage(body.get("usage")),
        error=wire.error_of(body),
        wire=body,
    )


def _is_reply(body: Body) -> bool:
    # A choice of Chat Completions has the same two keys, and its reasons are in lower case.
    return type(body.get("message")) is dict and (string(body.get("finish_reason")) or "").isupper()


class _Accumulator:
    """Joins a stream's events into a reply."""

    def __init__(self) -> None:
        self.complete = False
        self._reply: Body = {}
        self._plan: list[str] = []
        self._blocks: dict[int, list[Body]] = {}
        self._calls: dict[int, list[Body]] = {}
        self._citations: list[Body] = []

    def add(self, event: Body) -> bool:
        kind, index, delta = event.get("type"), count(event.get("index")) or 0, mapping(event.get("delta"))
        said = mapping(delta.get("message"))
        if kind in ("content-start", "content-delta"):
            self._blocks.setdefault(index, []).append(mapping(said.get("content")))
        elif kind in ("tool-call-start", "tool-call-delta"):
            self._calls.setdefault(index, []).append(mapping(said.get("tool_calls")))
        elif kind == "tool-plan-delta":
            self._plan.append(wire.as_text(said.get("tool_plan")))
        elif kind == "citation-start":
            self._citations.append(mapping(said.get("citations")))
        elif kind == "message-start":
            self._reply["id"] = event.get("id")
        elif kind == "message-end":
            self._reply.update(delta)
            self.complete = True
        return self.complete

    def body(self) -> Body:
        said = {
            "role": "assistant",
            "tool_plan": "".join(self._plan),
            "content": [_joined_block(pieces) for pieces in self._blocks.values()],
            "tool_calls": [_joined_call(pieces) for pieces in self._calls.values()],
            "citations": self._citations,
        }
        return {**self._reply, "message": {key: value for key, value in said.items() if value}}


def _joined_block(pieces: list[Body]) -> Body:
    kind = "thinking" if any(piece.get("thinking") is not None for piece in pieces) else "text"
    return {"type": kind, kind: "".join(wire.as_text(piece.get(kind)) for piece in pieces)}


def _joined_call(pieces: list[Body]) -> Body:
    functions = [mapping(piece.get("function")) for piece in pieces]
    arguments = "".join(wire.as_text(function.get("arguments")) for function in functions)
    return {**pieces[0], "function": {**functions[0], "arguments": arguments}}


def _events(reply: Body) -> Iterator[Body]:
    """A recorded reply as events. Each text comes in one piece."""

    def event(kind: str, index: int, **said: Any) -> Body:
        return {"type": kind, "index": index, **({"delta": {"message": said}} if said else {})}

    message = mapping(reply.get("message"))
    yield {"type": "message-start", "id": reply.get("id"), "delta": {"message": {"role": "assistant"}}}
    if message.get("tool_plan"):
        yield {"type": "tool-plan-delta", "delta": {"message": {"tool_plan": message["tool_plan"]}}}
    for index, block in enumerate(dicts(message.get("content"))):
        kind = "thinking" if block.get("type") == "thinking" else "text"
        yield event("content-start", index, content={"type": kind, kind: ""})
        yield event("content-delta", index, content={kind: block.get(kind)})
        yield event("content-end", index)
    for index, call in enumerate(dicts(message.get("tool_calls"))):
        function = mapping(call.get("function"))
        yield event("tool-call-start", index, tool_calls={**call, "function": {**function, "arguments": ""}})
        yield event(
            "tool-call-delta", index, tool_calls={"function": {"arguments": function.get("arguments")}}
        )
        yield event("tool-call-end", index)
    for index, citation in enumerate(dicts(message.get("citations"))):
        yield event("citation-start", index, citations=citation)
        yield event("citation-end", index)
    if reply.get("finish_reason") or reply.get("error"):
        yield {"type": "message-end", "delta": wire.without(reply, "id", "message")}


FORMAT = WireFormat(
    api_names=("cohere_chat",),
    provider="cohere",
    key_variable="CO_API_KEY",
    paths=Paths("v2/chat"),
    is_request=fields.is_chat,
    read_request=_read_request,
    is_reply=_is_reply,
    read_reply=_read_reply,
    framing=server_sent_events.FRAMING,
    accumulator=_Accumulator,
    is_event=lambda event: event.get("type") in _EVENTS and type(event.get("delta")) is dict,
    write_stream=lambda reply, request, is_whole: map(server_sent_events.named_frame, _events(reply)),
)
