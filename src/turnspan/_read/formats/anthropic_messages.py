"""Anthropic's Messages API."""

import json
import re
from collections.abc import Iterator
from typing import Any

from turnspan._model.records import Message, Part, Reply, Request, Server, frozen, text_part
from turnspan._read.formats import fields, server_sent_events, wire
from turnspan._read.formats.usage import anthropic_usage
from turnspan._read.formats.wire import Body, count, dicts, mapping, string
from turnspan._read.formats.wire_format import Paths, WireFormat

_NOT_PARAMETERS = frozenset({"messages", "system", "model", "tools"})
_DELTA_KEYS = {"text": "text", "thinking": "thinking", "signature": "signature", "partial_json": "input"}
_SUMMARY_KEYS = ("content", "encrypted_content")  # of a compaction block; one delta has both in full
_LATE_KEYS = ("context_management", "input_transformations")  # sent only with `message_delta`


def _parts(content: Any) -> list[Part]:
    if type(content) is list:
        return [_part(block) if type(block) is dict else text_part(wire.as_text(block)) for block in content]
    return [] if content is None else [text_part(string(content) or wire.as_text(content))]


def _part(block: Body) -> Part:
    kind = string(block.get("type")) or ""
    if kind == "text":
        return text_part(wire.as_text(block.get("text")))
    if kind == "thinking":
        return {"type": "reasoning", "content": wire.as_text(block.get("thinking"))}
    if kind.endswith(("tool_use", "tool_result")):
        return _tool_part(kind, block)
    if kind == "tool_addition":
        added = dicts([mapping(block.get("tool")).get("definition")])
        return wire.adding_tools(wire.other(kind), list(map(_read_tool, added)))
    if kind == "tool_reference":
        return text_part(wire.as_text(block.get("tool_name")))
    if kind == "search_result":
        return _passages(block.get("content"), block.get("title"), block.get("source"))
    if kind == "container_upload":
        return {"type": "file", "modality": "document", "file_id": wire.as_text(block.get("file_id"))}
    return (
        _attachment(kind, mapping(block.get("source"))) if kind in ("image", "document") else wire.other(kind)
    )


def _tool_part(kind: str, block: Body) -> Part:
    if kind == "tool_use":
        call = wire.tool_call(block.get("id"), block.get("name"), block.get("input"))
        return wire.vouched_for(call) if block.get("toolset_name") else call
    if kind.endswith("tool_use"):
        name = string(block.get("name")) or kind
        return wire.server_call(block.get("id"), name, kind, {"input": block.get("input")})
    failure = {"is_error": True} if block.get("is_error") or block.get("status") == "failed" else {}
    if kind == "tool_result":
        return {**wire.tool_result(block.get("tool_use_id"), _parts(block.get("content"))), **failure}
    return wire.server_result(block.get("tool_use_id"), kind, {"content": block.get("content"), **failure})


def _attachment(kind: str, source: Body) -> Part:
    match source.get("type"):
        case "base64":
            return wire.blob(kind, source.get("data"), source.get("media_type"))
        case "url":
            return wire.linked(kind, source.get("url"))
        case "text":
            return text_part(wire.as_text(source.get("data")))
        case "content":
            return _passages(source.get("content"))
        case "file":
            return {"type": "file", "modality": kind, "file_id": wire.as_text(source.get("file_id"))}
    return wire.other(kind)


def _passages(content: Any, *headings: Any) -> Part:
    """Text that is given in citable passages, as one text."""
    texts = [part["content"] for part in _parts(content) if part["type"] == "text"]
    return text_part("\n".join([*filter(None, map(string, headings)), *texts]))


def _read_message(item: Any) -> Message:
    message = mapping(item)
    parts = _parts(message.get("content"))
    if len(parts) > 1 and any(type(block.get("citations")) is list for block in dicts(message["content"])):
        parts = wire.with_texts_joined(parts)
    return fields.message(string(message.get("role")) or "user", parts)


def _read_tool(tool: Body) -> Body:
    kind = tool.get("type")
    return wire.definition("function" if kind in (None, "custom") else kind, tool, "input_schema")


def _is_request(body: Body) -> bool:
    # Stores of chat history take messages with roles at this path too.
    is_for_a_model = fields.names_model(body) or "max_tokens" in body or "anthropic_version" in body
    return is_for_a_model and fields.has_messages(body)


def _read_request(url: str, body: Body, server: Server) -> Request:
    system = body.get("system")
    if system is not None and type(system) is not str:
        system = "\n".join(part["content"] for part in _parts(frozen(system)) if part["type"] == "text")
    previous = string(mapping(body.get("thread")).get("previous_message_id"))
    return Request(
        "messages",
        string(body.get("model")),
        wire.sequence(body.get("messages")),
        _read_message,
        server,
        instructions=system or None,
        tools=wire.sequence(body.get("tools")),
        convert_tool=_read_tool,
        sampling=wire.sampling(body),
        parameters={key: value for key, value in body.items() if key not in _NOT_PARAMETERS},
        previous_response_id=previous,
        keeps_tools=previous is not None,
    )


def read_reply(body: Body) -> Reply:
    reason = string(body.get("stop_reason"))
    return Reply(
        [
            {
                "role": "assistant",
                "parts": wire.with_texts_joined(_parts(body.get("content"))),
                "finish_reason": wire.finish_reason(reason),
            }
        ],
        string(body.get("id")),
        string(body.get("model")),
        [reason] if reason else [],
        anthropic_usage(body),
        error=wire.error_of(body),
        wire=body,
    )


class _Block:
    """One content block of a stream, as far as it has come."""

    def __init__(self, start: Body) -> None:
        self._fields = dict(start)
        self._pieces: dict[str, list[str]] = {}
        self._citations: list[Body] = []

    def add(self, delta: Body) -> None:
        if delta.get("type") == "compaction_delta":
            self._fields.update({key: delta[key] for key in _SUMMARY_KEYS if key in delta})
        for key, piece in delta.items():
            if key in _DELTA_KEYS and type(piece) is str and piece:
                self._pieces.setdefault(_DELTA_KEYS[key], []).append(piece)
            elif key == "citation" and type(piece) is dict:
                self._citations.append(piece)

    def body(self, *, is_whole: bool = True) -> Body:
        block = dict(self._fields)
        for key, pieces in self._pieces.items():
            block[key] = (string(block.get(key)) or "") + "".join(pieces)
        if self._citations:
            block["citations"] = dicts(block.get("citations")) + self._citations
        if "input" in self._pieces and is_whole:
            block["input"] = wire.tool_call(None, None, block["input"])["arguments"]
        return block


class _Accumulator:
    """Joins a stream's events into a message."""

    def __init__(self) -> None:
        self.complete = False
        self._message: Body = {}
        self._blocks: dict[int, _Block] = {}

    def add(self, event: Body) -> bool:
        kind, index = event.get("type"), count(event.get("index")) or 0
        if kind == "content_block_delta" and index in self._blocks:
            self._blocks[index].add(mapping(event.get("delta")))
        elif kind == "content_block_start":
            self._start_block(index, mapping(event.get("content_block")))
        elif kind == "content_block_stop" and event.get("incomplete") and index in self._blocks:
            self._message["incomplete_content"] = [
                _as_incomplete(self._blocks.pop(index).body(is_whole=False))
            ]
        elif kind == "message_start":
            self._message = dict(mapping(event.get("message")))
        elif kind == "message_delta":
            late = {**mapping(event.get("delta")), **{key: event.get(key) for key in _LATE_KEYS}}
            usage = {**mapping(self._message.get("usage")), **_without_nulls(mapping(event.get("usage")))}
            self._message.update(_without_nulls(late), usage=usage)
            self.complete = True
        elif kind == "error":
            self._message["error"] = event.get("error")
        return kind in ("message_stop", "error")

    def _start_block(self, index: int, block: Body) -> None:
        self._blocks[index] = _Block(block)
        if self._message.get("incomplete_content"):
            self._message["incomplete_content"] = []  # another model has taken over
        if block.get("type") == "fallback" and (model := mapping(block.get("to")).get("model")):
            self._message["model"] = model

    def body(self) -> Body:
        content = dicts(self._message.get("content")) + [block.body() for block in self._blocks.values()]
        body = {**self._message, "content": content}
        if not self.complete and "usage" in body:
            # The first event's output count is a placeholder.
            body["usage"] = {**mapping(body["usage"]), "output_tokens": None}
        return body


def _as_incomplete(block: Body) -> Body:
    """A block that was cut off, in the form that an unstreamed reply gives it."""
    item = {**wire.without(block, "id", "input", "signature"), "type": f"incomplete_{block.get('type')}"}
    if "input" in block:
        item |= {"tool_use_id": block.get("id"), "partial_json": string(block["input"]) or ""}
    return item


def _as_streamed(item: Body) -> Body:
    """The reverse of `_as_incomplete`."""
    kind = wire.as_text(item.get("type")).removeprefix("incomplete_")
    block = {**wire.without(item, "tool_use_id", "partial_json"), "type": kind}
    if "partial_json" in item:
        block |= {"id": item.get("tool_use_id"), "input": item["partial_json"] or {}}
    return block


def _without_nulls(body: Body) -> Body:
    return {key: value for key, value in body.items() if value is not None}


def _write_stream(reply: Body, request: Body, is_whole: bool) -> Iterator[bytes]:
    """A recorded reply as events. Each text comes in one piece."""
    return map(server_sent_events.named_frame, _events(reply))


def _events(reply: Body) -> Iterator[Body]:
    usage, is_complete = mapping(reply.get("usage")), bool(reply.get("stop_reason"))
    ending = {key: reply.get(key) for key in ("stop_reason", "stop_sequence")}
    ending |= _without_nulls({key: reply.get(key) for key in ("stop_details", "container")})
    if "id" in reply or reply.get("content"):
        start = {**wire.without(reply, "error", "incomplete_content"), "content": [], **dict.fromkeys(ending)}
        yield {"type": "message_start", "message": {**start, "usage": {**usage, "output_tokens": 0}}}
    blocks = dicts(reply.get("content"))
    for index, block in enumerate([*blocks, *map(_as_streamed, dicts(reply.get("incomplete_content")))]):
        empty, deltas = _block_pieces(block)
        yield {"type": "content_block_start", "index": index, "content_block": {**block, **empty}}
        for delta in deltas:
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        if index >= len(blocks):
            yield {"type": "content_block_stop", "index": index, "incomplete": True}
        elif is_complete or type(block.get("input")) is dict or index < len(blocks) - 1:
            yield {"type": "content_block_stop", "index": index}
    if reply.get("error"):
        yield {"type": "error", "error": reply["error"]}
    elif is_complete:
        late = _without_nulls({key: reply.get(key) for key in _LATE_KEYS})
        yield {"type": "message_delta", "delta": ending, "usage": usage, **late}
        yield {"type": "message_stop"}


def _block_pieces(block: Body) -> tuple[Body, list[Body]]:
    """What a content block starts with, and the deltas that fill it."""
    texts = [key for key in ("text", "thinking", "signature") if type(block.get(key)) is str]
    empty: Body = dict.fromkeys(texts, "")
    deltas = [{"type": f"{key}_delta", key: block[key]} for key in texts if block[key]]
    if citations := dicts(block.get("citations")):
        empty["citations"] = []
        deltas += [{"type": "citations_delta", "citation": citation} for citation in citations]
    if block.get("type") == "compaction":
        summary = {key: block[key] for key in _SUMMARY_KEYS if key in block}
        empty |= dict.fromkeys(summary)
        deltas.append({"type": "compaction_delta", **summary})
    if given := block.get("input"):
        empty["input"] = {}
        text = given if type(given) is str else json.dumps(given, ensure_ascii=False)
        deltas.append({"type": "input_json_delta", "partial_json": text})
    return empty, deltas


FORMAT = WireFormat(
    api_names=("messages",),
    provider="anthropic",
    key_variable="ANTHROPIC_API_KEY",
    paths=Paths("messages"),
    is_request=_is_request,
    read_request=_read_request,
    is_reply=lambda body: "stop_reason" in body and type(body.get("content")) is list,
    read_reply=read_reply,
    framing=server_sent_events.FRAMING,
    accumulator=_Accumulator,
    urgent_mark=re.compile(rb'"(?:message_stop|error)"'),
    write_stream=_write_stream,
)
