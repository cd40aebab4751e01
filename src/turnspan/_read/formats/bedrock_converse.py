"""Amazon Bedrock's Converse API."""

import json
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from turnspan._model.records import Message, Part, Reply, Request, Server, Usage, text_of
from turnspan._read.formats import aws_frames, fields, wire
from turnspan._read.formats.usage import details_of
from turnspan._read.formats.wire import Body, count, dicts, mapping, string
from turnspan._read.formats.wire_format import Paths, WireFormat

_MODEL_ARN = re.compile(r"^arn:[^/]*:(?:foundation-model|inference-profile)/")
_SAMPLING = {
    "maxTokens": "max_tokens",
    "max_new_tokens": "max_tokens",
    "topP": "top_p",
    "topK": "top_k",
    "stopSequences": "stop",
}
_FINISH_REASONS = {
    "guardrail_intervened": "content_filter",
    "content_filtered": "content_filter",
    "malformed_model_output": "error",
    "malformed_tool_use": "error",
    "model_context_window_exceeded": "length",
}
_EVENTS = ("messageStart", "contentBlockStart", "contentBlockDelta", "messageStop")
_ENDING = ("stopReason", "additionalModelResponseFields")


def model_and_streaming(url: str) -> tuple[str | None, bool]:
    """The model in a Bedrock URL, and whether it streams. An ARN that ends in a model gives that model."""
    model, _, action = url.partition("?")[0].rstrip("/").partition("/model/")[2].rpartition("/")
    return _MODEL_ARN.sub("", unquote(model)) or None, action.endswith("-stream")


def _parts(content: Any) -> list[Part]:
    return [part for block in dicts(content) for part in _block_parts(block)]


def _block_parts(block: Body) -> list[Part]:
    # A block is an object with one key, which says what it holds.
    kind, value = next(((key, value) for key, value in block.items() if value is not None), ("", None))
    inner = mapping(value)
    if kind in ("text", "json"):
        return fields.texts(wire.as_text(value))
    if kind == "reasoningContent" and "redactedContent" not in inner:
        return fields.texts(mapping(inner.get("reasoningText")).get("text"), "reasoning")
    if kind == "toolUse":
        if inner.get("type") == "server_tool_use":
            name, given = string(inner.get("name")) or "tool", {"input": inner.get("input")}
            return [wire.server_call(inner.get("toolUseId"), name, name, given)]
        return [wire.tool_call(inner.get("toolUseId"), inner.get("name"), inner.get("input", {}))]
    if kind == "toolResult":
        blocks = [each for each in dicts(inner.get("content")) if "toolResult" not in each]
        result = wire.tool_result(inner.get("toolUseId"), _parts(blocks))
        return [{**result, "is_error": True} if inner.get("status") == "error" else result]
    if kind == "citationsContent":
        return fields.texts("".join(wire.as_text(each.get("text")) for each in dicts(inner.get("content"))))
    if kind == "searchResult":
        lines = [
            inner.get("title"),
            inner.get("source"),
            *[p.get("text") for p in dicts(inner.get("content"))],
        ]
        return fields.texts("\n".join(filter(None, map(string, lines))))
    if kind == "guardContent" and "text" in inner:
        return fields.texts(mapping(inner["text"]).get("text"))
    if kind in ("image", "document", "video", "audio"):
        return _media(kind, inner)
    return [] if kind in ("", "cachePoint") else [wire.other(kind)]


def _media(kind: str, media: Body) -> list[Part]:
    source, ending = mapping(media.get("source")), string(media.get("format"))
    if "s3Location" in source:
        return [wire.linked(kind, mapping(source["s3Location"]).get("uri"))]
    if "bytes" in source:
        return [
            wire.blob(kind, source["bytes"], f"{kind}/{ending}" if ending and kind != "document" else None)
        ]
    return fields.texts(source.get("text")) or [wire.other(kind)]


def _reply_parts(content: Any) -> list[Part]:
    """The parts of an assistant's message. A tool result there is from a tool that the server ran."""
    parts = [
        wire.server_result(part.get("id"), "tool", wire.without(part, "type", "id"))
        if part["type"] == "tool_call_response"
        else part
        for part in _parts(content)
    ]
    return (
        wire.with_texts_joined(parts) if any("citationsContent" in each for each in dicts(content)) else parts
    )


def _read_message(item: Any) -> Message:
    message = mapping(item)
    role = string(message.get("role")) or "user"
    return fields.message(role, (_reply_parts if role == "assistant" else _parts)(message.get("content")))


def _read_tool(tool: Body) -> Body:
    if "systemTool" in tool:
        return wire.definition(mapping(tool["systemTool"]).get("name"), {})
    spec = mapping(tool.get("toolSpec"))
    return wire.definition("function", {**spec, "parameters": mapping(spec.get("inputSchema")).get("json")})


def _read_request(url: str, body: Body, server: Server) -> Request:
    model, is_streamed = model_and_streaming(url)
    tools = mapping(body.get("toolConfig"))
    parameters = wire.without(body, "messages", "system", "toolConfig")
    if choice := mapping(tools.get("toolChoice")):
        # The state machine reads a forced call from `tool_choice`, as most formats write it.
        parameters["tool_choice"] = choice.get("tool") or ("required" if "any" in choice else "auto")
    settings = {**mapping(body.get("additionalModelRequestFields")), **mapping(body.get("inferenceConfig"))}
    output = mapping(body.get("outputConfig"))
    settings.setdefault("reasoning_effort", output.get("effort"))
    wants_json = "textFormat" in output
    return Request(
        "converse",
        model,
        wire.sequence(body.get("messages")),
        _read_message,
        server,
        instructions=text_of({"parts": _parts(body.get("system"))}) or None,
        tools=[tool for tool in dicts(tools.get("tools")) if "cachePoint" not in tool],
        convert_tool=_read_tool,
        sampling=fields.sampling(settings, _SAMPLING, is_streamed=is_streamed, wants_json=wants_json),
        parameters=parameters,
    )


def _usage(usage: Body) -> Usage:
    # Nova's own format, which is otherwise this one, has the names that end in "Count".
    read = count(usage.get("cacheReadInputTokens", usage.get("cacheReadInputTokenCount")))
    written = count(usage.get("cacheWriteInputTokens", usage.get("cacheWriteInputTokenCount")))
    for_an_hour = [
        each.get("inputTokens") for each in dicts(usage.get("cacheDetails")) if each.get("ttl") == "1h"
    ]
    return Usage(
        fields.total(usage.get("inputTokens"), read, written),
        count(usage.get("outputTokens")),
        read,
        written,
        cache_write_1h=fields.total(*for_an_hour),
    )


def _content(reply: Body) -> list[Body]:
    return dicts(mapping(mapping(reply.get("output")).get("message")).get("content"))


def _read_reply(body: Body) -> Reply:
    reason = string(body.get("stopReason"))
    routed_to = string(mapping(mapping(body.get("trace")).get("promptRouter")).get("invokedModelId"))
    parts, usage = _reply_parts(_content(body)), _usage(mapping(body.get("usage")))
    is_low_latency = mapping(body.get("performanceConfig")).get("latency") == "optimized"
    is_grounded = any(part.get("name") == "nova_grounding" for part in parts)
    cached = dicts(mapping(body.get("usage")).get("cacheDetails"))
    has_other_lifetime = any(each.get("ttl") not in ("5m", "1h") for each in cached)
    if is_low_latency or is_grounded or has_other_lifetime:  # the table has no price for these
        details_of(usage).has_unknown_charge = True
    return Reply(
        [fields.output(parts, reason, _FINISH_REASONS)],
        model=routed_to and _MODEL_ARN.sub("", routed_to),
        finish_reasons=[reason] if reason else [],
        usage=usage,
        service_tier=string(mapping(body.get("serviceTier")).get("type")),
        error=wire.error_of(body),
        wire=body,
    )


class _Accumulator:
    """Joins a stream's events into a reply."""

    def __init__(self) -> None:
        self.complete = False
        self._reply: Body = {}
        self._blocks: dict[int, list[Body]] = {}  # each block's start and deltas

    def add(self, event: Body) -> bool:
        for kind, value in event.items():
            given = mapping(value)
            if kind in ("contentBlockStart", "contentBlockDelta"):
                pieces = self._blocks.setdefault(count(given.get("contentBlockIndex")) or 0, [])
                pieces.append(mapping(given.get("start") or given.get("delta")))
            elif kind in ("messageStop", "metadata"):
                self._reply.update(wire.without(given, "p"))  # padding, which hides a frame's length
                self.complete |= kind == "messageStop"
            elif kind == "error":
                self._reply["error"] = value
        return "error" in event or (self.complete and "usage" in self._reply)

    def body(self) -> Body:
        content = [block for pieces in self._blocks.values() for block in _joined(pieces)]
        return {**self._reply, "output": {"message": {"role": "assistant", "content": content}}}


def _text(pieces: list[Body], key: str) -> str:
    return "".join(wire.as_text(piece.get(key)) for piece in pieces)


def _joined(pieces: list[Body]) -> Iterator[Body]:
    """The block that a start and its deltas make."""
    given: dict[str, list[Any]] = {}
    for piece in pieces:
        for kind, value in piece.items():
            given.setdefault(kind, []).append(value)
    if thoughts := dicts(given.get("reasoningContent")):
        if hidden := _text(thoughts, "redactedContent"):
            yield {"reasoningContent": {"redactedContent": hidden}}
        else:
            signed = {"signature": signature} if (signature := _text(thoughts, "signature")) else {}
            yield {"reasoningContent": {"reasoningText": {"text": _text(thoughts, "text"), **signed}}}
    if "citation" in given:
        yield {
            "citationsContent": {"content": [{"text": _text(pieces, "text")}], "citations": given["citation"]}
        }
    elif "text" in given:
        yield {"text": _text(pieces, "text")}
    if call := dicts(given.get("toolUse")):
        yield {"toolUse": {**call[0], "input": wire.tool_call(None, None, _text(call, "input"))["arguments"]}}
    if image := dicts(given.get("image")):
        sources = [mapping(each.get("source")) for each in image]
        source = {"bytes": data} if (data := _text(sources, "bytes")) else sources[-1]
        yield {"image": {**image[0], "source": source}}
    if result := given.get("toolResult"):
        content = [block for delta in result for block in dicts(delta)]
        yield {"toolResult": {**mapping(result[0]), "content": content}}


def _events(reply: Body) -> Iterator[Body]:
    """A recorded reply as events. Each text comes in one piece."""
    blocks, is_complete = _content(reply), bool(reply.get("stopReason"))
    if blocks or is_complete:
        yield {"messageStart": {"role": "assistant"}}
    for index, block in enumerate(blocks):
        start, deltas = _block_pieces(block)
        if start:
            yield {"contentBlockStart": {"contentBlockIndex": index, "start": start}}
        for delta in deltas:
            yield {"contentBlockDelta": {"contentBlockIndex": index, "delta": delta}}
        if is_complete or index < len(blocks) - 1:
            yield {"contentBlockStop": {"contentBlockIndex": index}}
    if is_complete:
        yield {"messageStop": {key: reply[key] for key in _ENDING if key in reply}}
    if "usage" in reply:
        yield {"metadata": wire.without(reply, "output", "error", *_ENDING)}
    if reply.get("error"):
        yield {"error": reply["error"]}


def _block_pieces(block: Body) -> tuple[Body, list[Body]]:
    """What a content block starts with, and the deltas that fill it."""
    if call := mapping(block.get("toolUse")):
        given = call.get("input", {})
        text = given if type(given) is str else json.dumps(given, ensure_ascii=False)
        return {"toolUse": wire.without(call, "input")}, [{"toolUse": {"input": text}}]
    if result := mapping(block.get("toolResult")):
        return {"toolResult": wire.without(result, "content")}, [{"toolResult": dicts(result.get("content"))}]
    if image := mapping(block.get("image")):
        return {"image": wire.without(image, "source")}, [{"image": {"source": image.get("source")}}]
    if thought := mapping(block.get("reasoningContent")):
        pieces = mapping(thought.get("reasoningText")) or thought
        return {}, [{"reasoningContent": {key: value}} for key, value in pieces.items()]
    if cited := mapping(block.get("citationsContent")):
        citations = [{"citation": each} for each in dicts(cited.get("citations"))]
        return {}, [{"text": _text(dicts(cited.get("content")), "text")}, *citations]
    return {}, [{"text": block["text"]}] if "text" in block else []


FORMAT = WireFormat(
    api_names=("converse",),
    provider="aws.bedrock",
    key_variable="AWS_BEARER_TOKEN_BEDROCK",
    paths=Paths("converse", "converse-stream", after="/model/.+/"),
    is_request=lambda body: type(body.get("messages")) is list or "promptVariables" in body,
    read_request=_read_request,
    is_reply=lambda body: "content" in mapping(mapping(body.get("output")).get("message")),
    read_reply=_read_reply,
    framing=aws_frames.FRAMING,
    accumulator=_Accumulator,
    is_event=lambda event: any(type(event.get(kind)) is dict for kind in _EVENTS),
    write_stream=lambda reply, request, is_whole: map(aws_frames.frame, _events(reply)),
)
