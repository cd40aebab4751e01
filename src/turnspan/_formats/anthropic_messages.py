"""Anthropic's Messages API."""

import json
import re
from collections.abc import Iterator
from typing import Any

from turnspan._formats import server_sent_events, wire
from turnspan._formats.usage import anthropic_usage
from turnspan._formats.wire import Body, count, dicts, mapping, string
from turnspan._formats.wire_format import WireFormat
from turnspan._model.records import Message, Part, Reply, Request, Server, frozen, text_part

_NOT_PARAMETERS = frozenset({"messages", "system", "model", "tools"})
_DELTA_KEYS = {"text": "text", "thinking": "thinking", "signature": "signature", "partial_json": "input"}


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
    if kind == "tool_use":
        return wire.tool_call(block.get("id"), block.get("name"), block.get("input"))
    if kind == "tool_result":
        result = wire.tool_result(block.get("tool_use_id"), _parts(block.get("content")))
        return {**result, "is_error": True} if block.get("is_error") else result
    if kind.endswith("tool_use"):
        details = {"type": kind, "input": block.get("input")}
        return {
            "type": "server_tool_call",
            "name": string(block.get("name")) or kind,
            "server_tool_call": details,
        }
    if kind in ("image", "document"):
        source = mapping(block.get("source"))
        if source.get("type") == "base64":
            return wire.blob(kind, source.get("data"), source.get("media_type"))
        if source.get("type") == "url":
            return wire.linked(kind, source.get("url"))
        if source.get("type") == "text":
            return text_part(wire.as_text(source.get("data")))
    return wire.other(kind)


def _read_message(item: Any) -> Message:
    message = mapping(item)
    parts = _parts(message.get("content"))
    only_results = parts and all(part["type"] == "tool_call_response" for part in parts)
    return {"role": "tool" if only_results else string(message.get("role")) or "user", "parts": parts}


def _read_tool(tool: Body) -> Body:
    kind = tool.get("type")
    return wire.definition("function" if kind in (None, "custom") else kind, tool, "input_schema")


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
                "parts": _parts(body.get("content")),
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


class _Accumulator:
    """Joins a stream's events into a message."""

    def __init__(self) -> None:
        self.complete = False
        self._message: Body = {}
        self._blocks: dict[int, tuple[Body, dict[str, list[str]]]] = {}

    def add(self, event: Body) -> bool:
        kind, index = event.get("type"), count(event.get("index")) or 0
        if kind == "content_block_delta" and index in self._blocks:
            for key, piece in mapping(event.get("delta")).items():
                if key in _DELTA_KEYS and type(piece) is str and piece:
                    self._blocks[index][1].setdefault(_DELTA_KEYS[key], []).append(piece)
        elif kind == "content_block_start":
            self._blocks[index] = (mapping(event.get("content_block")), {})
        elif kind == "message_start":
            self._message = dict(mapping(event.get("message")))
        elif kind == "message_delta":
            totals = {key: value for key, value in mapping(event.get("usage")).items() if value is not None}
            self._message.update(
                mapping(event.get("delta")), usage={**mapping(self._message.get("usage")), **totals}
            )
            self.complete = True
        elif kind == "error":
            self._message["error"] = event.get("error")
        return kind in ("message_stop", "error")

    def body(self) -> Body:
        content = dicts(self._message.get("content"))
        for block, pieces in self._blocks.values():
            whole: Body = {**block, **{key: "".join(texts) for key, texts in pieces.items()}}
            if "input" in pieces:
                whole["input"] = wire.tool_call(None, None, whole["input"])["arguments"]
            content.append(whole)
        body = {**self._message, "content": content}
        if not self.complete and "usage" in body:
            # The first event's output count is a placeholder.
            body["usage"] = {**mapping(body["usage"]), "output_tokens": None}
        return body


def _write_stream(reply: Body, request: Body, is_whole: bool) -> Iterator[bytes]:
    """A recorded reply as events. Each text comes in one piece."""
    return map(server_sent_events.named_frame, _events(reply))


def _events(reply: Body) -> Iterator[Body]:
    usage, is_complete = mapping(reply.get("usage")), bool(reply.get("stop_reason"))
    ending = {key: reply.get(key) for key in ("stop_reason", "stop_sequence")}
    if "id" in reply or reply.get("content"):
        start = {**wire.without(reply, "error"), "content": [], **dict.fromkeys(ending)}
        yield {"type": "message_start", "message": {**start, "usage": {**usage, "output_tokens": 0}}}
    blocks = dicts(reply.get("content"))
    for index, block in enumerate(blocks):
        empty, deltas = _block_pieces(block)
        yield {"type": "content_block_start", "index": index, "content_block": {**block, **empty}}
        for delta in deltas:
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        if is_complete or type(block.get("input")) is dict or index < len(blocks) - 1:
            yield {"type": "content_block_stop", "index": index}
    if reply.get("error"):
        yield {"type": "error", "error": reply["error"]}
    elif is_complete:
        yield {"type": "message_delta", "delta": ending, "usage": usage}
        yield {"type": "message_stop"}


def _block_pieces(block: Body) -> tuple[Body, list[Body]]:
    """What a content block starts with, and the deltas that fill it."""
    texts = [key for key in ("text", "thinking", "signature") if type(block.get(key)) is str]
    empty: Body = dict.fromkeys(texts, "")
    deltas = [{"type": f"{key}_delta", key: block[key]} for key in texts if block[key]]
    if given := block.get("input"):
        empty["input"] = {}
        text = given if type(given) is str else json.dumps(given, ensure_ascii=False)
        deltas.append({"type": "input_json_delta", "partial_json": text})
    return empty, deltas


FORMAT = WireFormat(
    api_names=("messages",),
    provider="anthropic",
    key_variable="ANTHROPIC_API_KEY",
    path=re.compile(r"(?:^|/)messages$"),
    is_request=lambda body: "messages" in body,
    read_request=_read_request,
    is_reply=lambda body: "stop_reason" in body and type(body.get("content")) is list,
    read_reply=read_reply,
    framing=server_sent_events.FRAMING,
    accumulator=_Accumulator,
    write_stream=_write_stream,
)
