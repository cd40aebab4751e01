"""Chat Completions, and the older Completions, as OpenAI and compatible servers speak them."""

import re
from collections.abc import Iterator
from typing import Any

from turnspan._model import names
from turnspan._model.records import Message, Part, Reply, Request, Server, text_part
from turnspan._read.formats import fields, server_sent_events, wire
from turnspan._read.formats.openai_chunks import ChunkAccumulator, join_alike
from turnspan._read.formats.usage import openai_usage
from turnspan._read.formats.wire import Body, dicts, mapping, string
from turnspan._read.formats.wire_format import Paths, UsageOption, WireFormat

_NOT_PARAMETERS = frozenset({"messages", "prompt", "model", "tools", "functions"})
_REASONING_TEXTS = ("reasoning_content", "reasoning", "reasoning_text")
_REASONING_KEYS = frozenset({*_REASONING_TEXTS, "reasoning_details", "thinking_blocks"})
_PROMPT_SETTINGS = frozenset({"max_tokens", "n_predict", "temperature", "top_p", "logprobs", "logit_bias"})
_PLAIN_PROMPT_KEYS = frozenset({"prompt", "suffix", "stream", "stream_options", "stop", "n", "seed", "echo"})


def content_parts(content: Any) -> list[Part]:
    if type(content) is str:
        return [{"type": "text", "content": content}]
    if type(content) is list:
        return [_part(part) if type(part) is dict else text_part(wire.as_text(part)) for part in content]
    return [] if content is None else [text_part(string(content) or wire.as_text(content))]


def _part(part: Body) -> Part:
    kind = part.get("type")
    if kind in ("text", "input_text", "output_text", "refusal"):
        return text_part(wire.as_text(part.get("text") or part.get("refusal")))
    if kind in ("thinking", "reasoning", "reasoning_text"):
        thinking = part.get("thinking") or part.get("text")
        pieces = [wire.as_text(piece.get("text")) for piece in dicts(thinking)]
        return {"type": "reasoning", "content": string(thinking) or "".join(pieces)}
    if kind in ("image_url", "input_image") and (image := part.get("image_url")):
        return wire.linked("image", mapping(image).get("url", image))
    if kind == "input_audio":
        audio = mapping(part.get("input_audio"))
        return wire.blob("audio", audio.get("data"), f"audio/{audio.get('format')}")
    if kind in ("file", "input_file", "input_image"):
        file, modality = mapping(part.get("file")) or part, "image" if kind == "input_image" else "document"
        if data := string(file.get("file_data")):
            return wire.linked(modality, data) if data.startswith("data:") else wire.blob(modality, data)
        if file.get("file_url"):
            return wire.linked(modality, file["file_url"])
        return {"type": "file", "modality": modality, "file_id": string(file.get("file_id")) or ""}
    return wire.other(kind)


def is_refusal(message: Body) -> bool:
    """Whether the model declined, in the message's own field for that or in a part of its content."""
    for holder in (message, *dicts(message.get("content"))):
        if (refusal := holder.get("refusal")) and string(refusal):
            return True
    return False


def _reasoning(message: Body) -> str:
    """The reasoning, under whichever name the server has for it. Some send the same text under two."""
    for key in _REASONING_TEXTS:
        if text := string(message.get(key)):
            return text
    details = dicts(message.get("reasoning_details")) or dicts(message.get("thinking_blocks"))
    for key in ("text", "thinking", "summary"):
        if texts := [text for detail in details if (text := string(detail.get(key)))]:
            return "\n".join(texts)
    return ""


def _tool_call(call: Body) -> Part:
    if "custom" in call and not wire.is_blank(custom := mapping(call["custom"])):
        return wire.tool_call(call.get("id"), custom.get("name"), custom.get("input"), is_json=False)
    function = mapping(call.get("function"))
    return wire.tool_call(call.get("id"), function.get("name"), function.get("arguments"))


def read_message(item: Any) -> Message:
    if type(item) is not dict:
        return {"role": "user", "parts": content_parts(item)}
    role, parts = string(item.get("role")) or "assistant", content_parts(item.get("content"))
    if role == "tool" or role == "function":
        result = wire.tool_result(item.get("tool_call_id"), parts)
        if type(item.get("name")) is str:
            result["name"] = item["name"]
        return {"role": "tool", "parts": [result]}
    if len(item) == 2 and parts:
        return {"role": role, "parts": parts}
    if parts and parts[0].get("content") == "" and parts[0]["type"] == "text":
        del parts[0]
    if not _REASONING_KEYS.isdisjoint(item) and (reasoning := _reasoning(item)):
        parts.insert(0, {"type": "reasoning", "content": reasoning})
    spoken = item.get("refusal") or ("audio" in item and mapping(item["audio"]).get("transcript"))
    if spoken and (spoken := string(spoken)):
        parts.append(text_part(spoken))
    parts += [_tool_call(call) for call in dicts(item.get("tool_calls")) if not wire.is_blank(call)]
    if "function_call" in item and not wire.is_blank(function := mapping(item["function_call"])):
        parts.append(wire.tool_call(None, function.get("name"), function.get("arguments")))
    message = {"role": role, "parts": parts}
    return {**message, "name": item["name"]} if type(item.get("name")) is str else message


def read_tool(tool: Body) -> Body:
    kind = string(tool.get("type")) or "function"
    return wire.definition(kind, mapping(tool.get(kind)) or tool)


def _is_request(body: Body) -> bool:
    if "messages" in body:
        return fields.has_messages(body)
    # Azure names the model in the URL, and a local server may have only one.
    is_for_a_model = body.keys() <= _PLAIN_PROMPT_KEYS or not _PROMPT_SETTINGS.isdisjoint(body)
    return "prompt" in body and (is_for_a_model or fields.names_model(body))


def _read_request(url: str, body: Body, server: Server) -> Request:
    sampling = wire.sampling(body)
    if "messages" in body:
        api, items = "chat_completions", wire.sequence(body["messages"])
        sampling[names.OPENAI_API_TYPE] = api
    else:
        api, prompt = "completions", body.get("prompt")
        items = [
            {"role": "user", "content": text}
            for text in wire.sequence(prompt) or [prompt]
            if type(text) is str
        ]
    return Request(
        api,
        string(body.get("model")),
        items,
        read_message,
        server,
        tools=wire.sequence(body.get("tools") or body.get("functions")),
        convert_tool=read_tool,
        sampling=sampling,
        parameters={key: value for key, value in body.items() if key not in _NOT_PARAMETERS},
    )


def read_reply(body: Body) -> Reply:
    outputs, reasons = [], []
    for choice in dicts(body.get("choices")):
        said, reason = mapping(choice.get("message")), choice.get("finish_reason")
        if not said or (choice.get("text") and wire.is_blank(wire.without(said, "role"))):
            said = {"role": "assistant", "content": choice.get("text")}
        parts = wire.with_texts_joined(read_message(said)["parts"])
        ending = "content_filter" if is_refusal(said) else wire.finish_reason(reason)
        outputs.append({"role": "assistant", "parts": parts, "finish_reason": ending})
        if type(reason) is str and reason:
            reasons.append(reason)
    return Reply(
        outputs,
        string(body.get("id")),
        string(body.get("model")),
        reasons,
        openai_usage(body),
        string(body.get("service_tier")),
        string(body.get("system_fingerprint")),
        wire.error_of(body),
        body,
    )


def _asks_for_usage(request: Body) -> bool:
    return bool(mapping(request.get("stream_options")).get("include_usage"))


def _usage_fields(request: Body) -> Body:
    if _asks_for_usage(request):
        return {}
    return {"stream_options": {**mapping(request.get("stream_options")), "include_usage": True}}


def _write_stream(reply: Body, request: Body, is_whole: bool) -> Iterator[bytes]:
    """A recorded reply as chunks. Each text comes in one piece."""
    yield from map(server_sent_events.frame, _chunks(reply, _asks_for_usage(request)))
    if is_whole and not reply.get("error"):
        yield server_sent_events.END_FRAME


def _chunks(reply: Body, usage_apart: bool) -> Iterator[Body]:
    head = wire.without(reply, "choices", "usage", "error")
    chunks = [
        {**head, "choices": [piece]}
        for choice in dicts(reply.get("choices"))
        for piece in _choice_pieces(choice)
    ]
    if usage := reply.get("usage"):
        # A loop that did not ask for usage may take `choices[0]` of every chunk.
        if usage_apart or not chunks:
            chunks.append({**head, "choices": []})
        chunks[-1]["usage"] = usage
    yield from chunks
    if reply.get("error"):
        yield {"error": reply["error"]}


def _choice_pieces(choice: Body) -> Iterator[Body]:
    place, reason = {"index": choice.get("index", 0)}, choice.get("finish_reason")
    if "message" not in choice:
        yield {**place, "text": choice.get("text", ""), "finish_reason": reason}
        return
    message = mapping(choice["message"])
    deltas: list[Body] = [{key: value} for key, value in wire.without(message, "role", "tool_calls").items()]
    deltas += [
        {"tool_calls": [{"index": at, **call}]} for at, call in enumerate(dicts(message.get("tool_calls")))
    ]
    for delta in [{"role": "assistant"}, *deltas]:
        yield {**place, "delta": delta, "finish_reason": None}
    if reason:
        yield {**place, "delta": {}, "finish_reason": reason}


FORMAT = WireFormat(
    api_names=("chat_completions", "completions"),
    provider="openai",
    key_variable="OPENAI_API_KEY",
    paths=Paths("completions"),
    is_request=_is_request,
    read_request=_read_request,
    is_reply=lambda body: "choices" in body,
    read_reply=read_reply,
    framing=server_sent_events.FRAMING,
    accumulator=ChunkAccumulator,
    is_event=lambda event: "choices" in event,
    usage_option=UsageOption(
        _usage_fields, lambda event: bool(event.get("usage")) and not event.get("choices"), "api.openai.com"
    ),
    urgent_mark=re.compile(rb'"(?:error"|usage"\s*:\s*\{)'),
    condense=lambda frames, next_event: join_alike(frames),
    write_stream=_write_stream,
)
