"""Chat Completions, and the older Completions, as OpenAI and compatible servers speak them."""

import re
from collections.abc import Iterator
from typing import Any

from turnspan._formats import server_sent_events, wire
from turnspan._formats.usage import openai_usage
from turnspan._formats.wire import Body, count, dicts, mapping, string
from turnspan._formats.wire_format import UsageOption, WireFormat
from turnspan._model import names
from turnspan._model.records import Message, Part, Reply, Request, Server, text_part

_NOT_PARAMETERS = frozenset({"messages", "prompt", "model", "tools", "functions"})


def content_parts(content: Any) -> list[Part]:
    if type(content) is str:
        return [{"type": "text", "content": content}]
    if type(content) is list:
        return [_part(part) if type(part) is dict else text_part(wire.as_text(part)) for part in content]
    return [] if content is None else [text_part(string(content) or wire.as_text(content))]


def _part(part: Body) -> Part:
    kind = part.get("type")
    if kind in ("text", "input_text", "output_text", "refusal"):
        return text_part(wire.as_text(part.get("text", part.get("refusal"))))
    if kind == "thinking":
        thinking = part.get("thinking")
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
    if reasoning := string(item.get("reasoning_content") or item.get("reasoning")):
        parts.insert(0, {"type": "reasoning", "content": reasoning})
    if spoken := string(item.get("refusal") or mapping(item.get("audio")).get("transcript")):
        parts.append(text_part(spoken))
    for call in dicts(item.get("tool_calls")):
        if custom := mapping(call.get("custom")):
            parts.append(
                wire.tool_call(call.get("id"), custom.get("name"), custom.get("input"), is_json=False)
            )
        else:
            function = mapping(call.get("function"))
            parts.append(wire.tool_call(call.get("id"), function.get("name"), function.get("arguments")))
    if function := mapping(item.get("function_call")):
        parts.append(wire.tool_call(None, function.get("name"), function.get("arguments")))
    message = {"role": role, "parts": parts}
    return {**message, "name": item["name"]} if type(item.get("name")) is str else message


def read_tool(tool: Body) -> Body:
    kind = string(tool.get("type")) or "function"
    return wire.definition(kind, mapping(tool.get(kind)) or tool)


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
        message = read_message(
            mapping(choice.get("message")) or {"role": "assistant", "content": choice.get("text")}
        )
        reason = choice.get("finish_reason")
        outputs.append(
            {"role": "assistant", "parts": message["parts"], "finish_reason": wire.finish_reason(reason)}
        )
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


class _Choice:
    """One choice of a streamed reply, as far as it has come."""

    def __init__(self) -> None:
        self.texts: dict[str, list[str]] = {}
        self.calls: list[Body] = []
        self.by_index: dict[Any, Body] = {}
        self.function: Body | None = None
        self.finish_reason: Any = None
        self.is_text = False

    def add(self, choice: Body) -> None:
        self.finish_reason = choice.get("finish_reason") or self.finish_reason
        if type(choice.get("text")) is str:
            self.is_text = True
            self.texts.setdefault("content", []).append(choice["text"])
        for key, value in mapping(choice.get("delta")).items():
            if not value or key == "role":
                continue
            if type(value) is str:
                self.texts.setdefault(key, []).append(value)
            elif key == "tool_calls":
                for fragment in dicts(value):
                    self._join(self._call_for(fragment), mapping(fragment.get("function")))
            elif key == "function_call":
                self.function = self.function or {"name": "", "arguments": []}
                self._join(self.function, mapping(value))

    def _call_for(self, fragment: Body) -> Body:
        index, call_id = count(fragment.get("index")), fragment.get("id")
        call = self.by_index.get(index)
        if index is None and call_id:
            call = next((known for known in self.calls if known["id"] == call_id), call)
        named_again = index is None and not call_id and mapping(fragment.get("function")).get("name")
        if (
            call is None
            or (call_id and call["id"] and call_id != call["id"])
            or (named_again and call["name"])
        ):
            self.calls.append(call := {"id": None, "name": "", "arguments": []})
        self.by_index[index] = call
        call["id"] = call_id or call["id"]
        return call

    @staticmethod
    def _join(call: Body, function: Body) -> None:
        name = string(function.get("name"))
        if name and name != call["name"]:
            call["name"] += name
        if function.get("arguments"):
            call["arguments"].append(wire.as_text(function["arguments"]))

    def body(self, index: int) -> Body:
        def function(call: Body) -> Body:
            return {"name": call["name"], "arguments": "".join(call["arguments"])}

        message: Body = {"role": "assistant", **{key: "".join(pieces) for key, pieces in self.texts.items()}}
        if self.calls:
            message["tool_calls"] = [
                {"id": c["id"], "type": "function", "function": function(c)} for c in self.calls
            ]
        if self.function is not None:
            message["function_call"] = function(self.function)
        said = {"text": message["content"]} if self.is_text else {"message": message}
        return {"index": index, "finish_reason": self.finish_reason, **said}


class _Accumulator:
    """Joins a stream's chunks into a completion."""

    def __init__(self) -> None:
        self._head: Body = {}
        self._choices: dict[int, _Choice] = {}

    @property
    def complete(self) -> bool:
        return bool(self._choices) and all(choice.finish_reason for choice in self._choices.values())

    def add(self, event: Body) -> bool:
        for key, value in event.items():
            if key == "choices":
                for choice in dicts(value):
                    index = count(choice.get("index")) or 0
                    (self._choices.get(index) or self._choices.setdefault(index, _Choice())).add(choice)
            elif value:
                self._head[key] = value  # the last one holds, where totals are repeated
        return "error" in self._head

    def body(self) -> Body:
        return {
            **self._head,
            "choices": [self._choices[index].body(index) for index in sorted(self._choices)],
        }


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
    path=re.compile(r"(?:^|/)completions$"),
    is_request=lambda body: "messages" in body or "prompt" in body,
    read_request=_read_request,
    is_reply=lambda body: "choices" in body,
    read_reply=read_reply,
    framing=server_sent_events.FRAMING,
    accumulator=_Accumulator,
    is_event=lambda event: "choices" in event,
    usage_option=UsageOption(
        _usage_fields, lambda event: bool(event.get("usage")) and not event.get("choices")
    ),
    write_stream=_write_stream,
)
