"""Anthropic's Messages API."""

from typing import Any

from turnspan._formats import wire
from turnspan._formats.wire import Api, Body, count, dicts, mapping, string
from turnspan._model.records import Message, Part, Reply, Request, Server, Usage, frozen, text_part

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


def _read_request(body: Body, server: Server) -> Request:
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


def _read_usage(usage: Body) -> Usage:
    fresh = count(usage.get("input_tokens"))
    read, written = (
        count(usage.get("cache_read_input_tokens")),
        count(usage.get("cache_creation_input_tokens")),
    )
    return Usage(
        None if fresh is None else fresh + (read or 0) + (written or 0),
        count(usage.get("output_tokens")),
        read,
        written,
        count(mapping(usage.get("output_tokens_details")).get("thinking_tokens")),
        count(mapping(usage.get("cache_creation")).get("ephemeral_1h_input_tokens")),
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
        _read_usage(mapping(body.get("usage"))),
        error=wire.error_of(body),
        wire=body,
    )


class _Accumulator:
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


API = Api(_read_request, read_reply, _Accumulator)
